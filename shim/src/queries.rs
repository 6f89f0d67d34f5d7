//! For the calls that this library makes of CUDA on its own behalf.

use crate::driver::{SUCCESS, Status};

const CAPTURE_MODE_RELAXED: u32 = 2;

declare! { CUDA:
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32);
}

/// What a call of the driver writes through its one pointer, if it succeeds.
pub fn query<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Option<T> {
    let mut value = T::default();
    (call(&raw mut value) == SUCCESS).then_some(value)
}

/// Makes calls that the program did not ask for, without spoiling a graph that it is capturing.
pub fn outside_capture<T>(calls: impl FnOnce() -> T) -> T {
    let mut mode = CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a value that outlives the call.
    let is_exchanged = unsafe { cuThreadExchangeStreamCaptureMode(&mut mode) } == SUCCESS;
    let result = calls();
    if is_exchanged {
        // SAFETY: as above. It cannot fail, since the mode is the one that the driver gave.
        unsafe { cuThreadExchangeStreamCaptureMode(&mut mode) };
    }
    result
}
