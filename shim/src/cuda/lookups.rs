//! The CUDA runtime takes every function from `cuGetProcAddress`, which answers with the driver's own.

use core::ffi::{CStr, c_char, c_void};

use super::in_place_of;
use crate::driver::{SUCCESS, Status};
use crate::relay;

/// # Safety
/// After a success, `name` must be a terminated string and `function` must point to the answer.
unsafe fn replace(status: Status, name: *const c_char, function: *mut *mut c_void) -> Status {
    if status != SUCCESS {
        return status;
    }
    // SAFETY: the caller vouches for both.
    let (name, function) = unsafe { (CStr::from_ptr(name), &mut *function) };
    if !function.is_null() {
        let target = in_place_of(*function);
        *function = if relay::is_in_use() { relay::stub_for(name, target) } else { target };
    }
    status
}

overrides! { CUDA:
    fn cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: i32, flags: u64) = |call| {
        replace(call(), name, function)
    };

    fn cuGetProcAddress_v2(
        name: *const c_char,
        function: *mut *mut c_void,
        version: i32,
        flags: u64,
        outcome: *mut u32,
    ) = |call| replace(call(), name, function);
}
