//! Finds the driver's own functions, and declares those that override or call them.

use alloc::ffi::CString;
use alloc::format;
use core::ffi::{CStr, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering};

use crate::system;

/// A `CUresult` or an `nvmlReturn_t`.
pub type Status = u32;
pub const SUCCESS: Status = 0;
/// CUDA's error.
pub const OUT_OF_MEMORY: Status = 2;

/// A `CUdevice`.
pub type Device = i32;
/// An `nvmlDevice_t`.
pub type NvmlDevice = usize;

/// One of the driver's libraries, loaded when it is first needed.
pub struct Library {
    soname: &'static str,
    /// What a call gives if this driver lacks the function.
    pub not_found: Status,
    handle: AtomicPtr<c_void>,
}

pub static CUDA: Library = Library { soname: "libcuda.so.1", not_found: 500, handle: AtomicPtr::new(null_mut()) };
pub static NVML: Library = Library { soname: "libnvidia-ml.so.1", not_found: 13, handle: AtomicPtr::new(null_mut()) };

/// What `cell` holds, or else what `find` gives. Threads that race all find the same.
#[inline]
fn remembered(cell: &AtomicPtr<c_void>, find: impl FnOnce() -> Option<*mut c_void>) -> Option<*mut c_void> {
    let mut pointer = cell.load(Ordering::Acquire);
    if pointer.is_null() {
        pointer = find()?;
        cell.store(pointer, Ordering::Release);
    }
    if pointer.is_null() { None } else { Some(pointer) }
}

fn open(name: &CStr, flags: c_int) -> Option<*mut c_void> {
    // SAFETY: the name is a terminated string, and the library is a driver's or has no code.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
    if handle.is_null() { None } else { Some(handle) }
}

impl Library {
    fn find(&self) -> Option<*mut c_void> {
        let front = system::beside_this_library(self.soname)?;
        // A program with an image's own libcuda can get here through NVML's front, and must stay with that one.
        if open(&front, libc::RTLD_NOLOAD).is_none()
            && let Some(of_image) = open(&CString::new(self.soname).ok()?, libc::RTLD_NOLOAD)
        {
            return Some(of_image);
        }
        // Both have one soname, and a program that asks for that gets the one that was loaded first.
        open(&front, 0)?;
        open(&system::beside_this_library(&format!("driver/{}", self.soname))?, 0)
    }

    /// The address of one of its functions.
    pub fn symbol(&self, name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the handle is never closed, and the name is a terminated string.
        let address = unsafe { libc::dlsym(remembered(&self.handle, || self.find())?, name.as_ptr()) };
        if address.is_null() { None } else { Some(address) }
    }
}

/// One function of the driver.
pub struct Function {
    library: &'static Library,
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Function {
    /// `name` ends with a NUL.
    pub const fn new(library: &'static Library, name: &'static str) -> Function {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("the name has no NUL") };
        Function { library, name, address: AtomicPtr::new(null_mut()) }
    }

    #[inline]
    pub fn address(&self) -> Option<*mut c_void> {
        remembered(&self.address, || self.library.symbol(self.name))
    }
}

/// Declares functions of `$library`. Each has a module of its own name too, with its `FUNCTION`.
macro_rules! declare {
    ($library:ident: $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {$(
        pub mod $name {
            pub static FUNCTION: $crate::driver::Function =
                $crate::driver::Function::new(&$crate::driver::$library, concat!(stringify!($name), "\0"));
        }

        /// # Safety
        /// The arguments must be as the driver's manual says.
        #[inline]
        pub unsafe fn $name($($argument: $type),*) -> $crate::driver::Status {
            let Some(address) = $name::FUNCTION.address() else { return $crate::driver::$library.not_found };
            // SAFETY: the driver's function of this name has this signature, and the caller vouches for the arguments.
            unsafe {
                let function: unsafe extern "C" fn($($type),*) -> $crate::driver::Status = core::mem::transmute(address);
                function($($argument),*)
            }
        }
    )*};
}

/// Exports functions in place of those of `$library`, and declares the driver's own in a module `real`.
///
/// A body gets the closure that it names, which calls the driver's function with the caller's arguments. It may rely on
/// the arguments being as the driver's manual says. `replacement` maps the driver's addresses to these functions.
macro_rules! overrides {
    ($library:ident: $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) = |$call:ident| $body:expr;)*) => {
        pub mod real {
            #[allow(unused_imports)]
            use super::*;
            declare!($library: $(fn $name($($argument: $type),*);)*);
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $crate::driver::Status {
                // SAFETY: the caller follows the driver's manual.
                let $call = || unsafe { real::$name($($argument),*) };
                // SAFETY: as above.
                #[allow(unused_unsafe)]
                unsafe { $body }
            }
        )*

        #[allow(dead_code)]
        pub fn replacement(address: *mut core::ffi::c_void) -> Option<*mut core::ffi::c_void> {
            $(if real::$name::FUNCTION.address() == Some(address) {
                return Some($name as *mut core::ffi::c_void);
            })*
            None
        }
    };
}
