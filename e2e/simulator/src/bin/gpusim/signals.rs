//! Ending on a signal, which a container's first process does only if it has a handler.

#![allow(unsafe_code)]

use libc::c_int;

extern "C" fn exit(signal: c_int) {
    // SAFETY: `_exit` may be called from a signal handler.
    unsafe { libc::_exit(128 + signal) }
}

pub fn exit_on_termination() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the handler has the signature that `signal` expects, and touches no memory.
        unsafe { libc::signal(signal, exit as extern "C" fn(c_int) as libc::sighandler_t) };
    }
}
