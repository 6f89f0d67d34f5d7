//! Decides which function a program gets when it asks for one of CUDA's: the driver's, an override, or a stub of the
//! [`relay`] in front of either.
//!
//! The CUDA runtime takes every function from `cuGetProcAddress`, which answers with the driver's own. So that is
//! overridden here.

mod relay;

use core::ffi::{CStr, c_char, c_void};

use crate::driver::{SUCCESS, Status};
use crate::{cuda, share};

/// The function that a program gets for the driver's function at this address.
fn in_place_of(address: *mut c_void) -> *mut c_void {
    match cuda::override_of(address) {
        Some(ours) if share::exist() => ours,
        _ => replacement(address).unwrap_or(address),
    }
}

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
