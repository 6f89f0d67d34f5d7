//! The few calls of the C library that are about neither locks nor the driver. glibc 2.17 has them all.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::fmt::Arguments;
use core::mem::zeroed;
use core::ptr::null_mut;
use core::time::Duration;

/// Writes a line to standard error.
pub fn warn(message: Arguments) {
    let line = format!("tessera: {message}\n");
    // SAFETY: the pointer and the length are the string's. There is nobody to tell of a failure.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

pub fn pid() -> u32 {
    // SAFETY: it has no precondition.
    unsafe { libc::getpid() }.cast_unsigned()
}

/// The time since some moment in the past.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a value that outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A number that differs between processes that ask at the same moment.
pub fn jitter() -> u32 {
    now().subsec_nanos().wrapping_add(pid()).wrapping_mul(0x9e37_79b1) >> 8
}

pub fn sleep_micros(micros: u32) {
    let time = libc::timespec { tv_sec: 0, tv_nsec: libc::c_long::from(micros) * 1000 };
    // SAFETY: the pointer is to a value that outlives the call.
    unsafe { libc::nanosleep(&time, null_mut()) };
}

/// The path of `relative` in the folder that this library was loaded from.
pub fn beside_this_library(relative: &str) -> Option<CString> {
    // SAFETY: zero is a value of the structure, and its file name lives for as long as this library is loaded.
    let own = unsafe {
        let mut info: libc::Dl_info = zeroed();
        if libc::dladdr(beside_this_library as *const _, &mut info) == 0 {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    let (folder, _) = own.to_str().ok()?.rsplit_once('/')?;
    CString::new(format!("{folder}/{relative}")).ok()
}

/// The names in a folder, sorted. `None` if it cannot be read.
pub fn names_in(folder: &CStr) -> Option<Vec<String>> {
    let mut names = Vec::new();
    // SAFETY: the stream is open until it is closed here, and each entry is copied before the next is read.
    unsafe {
        let stream = libc::opendir(folder.as_ptr());
        if stream.is_null() {
            return None;
        }
        while let entry = libc::readdir(stream)
            && !entry.is_null()
        {
            names.push(CStr::from_ptr((&raw const (*entry).d_name).cast()).to_string_lossy().into_owned());
        }
        libc::closedir(stream);
    }
    names.sort_unstable();
    Some(names)
}
