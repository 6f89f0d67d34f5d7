//! The pointers that C callers pass.
//!
//! These types have no constructor: a value only ever arrives as an argument of an exported function. NVML's contract
//! then makes it either null, or valid for that call and as large as the function documents.

use std::ffi::{CStr, c_char};

use crate::error::{Error, Result};

/// Where to write a result, or an array of them.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn put(&self, value: T) -> Result<()> {
        self.put_all(&[value])
    }

    /// Writes an array, for the calls whose contract says that the caller has left enough room.
    pub fn put_all(&self, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        if self.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: the pointer is not null, so the caller has made room for the values, apart from our own memory.
        unsafe { self.0.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(())
    }

    /// Writes an array whose capacity comes in through `count`. Its length goes out there, even if it does not fit.
    pub fn put_counted(&self, count: &InOut<u32>, values: &[T]) -> Result<()> {
        let capacity = count.get()?;
        count.put(values.len() as u32)?;
        if values.len() > capacity as usize { Err(Error::InsufficientSize) } else { self.put_all(values) }
    }
}

impl Out<u8> {
    pub fn put_text(&self, capacity: u32, text: &str) -> Result<()> {
        if text.len() >= capacity as usize {
            return Err(Error::InsufficientSize);
        }
        self.put_all(&[text.as_bytes(), &[0]].concat())
    }
}

/// A value that the caller has initialised, and that may be overwritten.
#[repr(transparent)]
pub(crate) struct InOut<T>(*mut T);

impl<T: Copy> InOut<T> {
    pub fn get(&self) -> Result<T> {
        In(self.0).get()
    }

    pub fn put(&self, value: T) -> Result<()> {
        Out(self.0).put(value)
    }
}

/// A result structure that starts with a `version` field, which the caller has filled in.
#[repr(transparent)]
pub(crate) struct Versioned<T>(*mut T);

impl<T: Copy> Versioned<T> {
    /// Writes what `make` builds from the version field, if that field names version `number` of `T`.
    pub fn put(&self, number: u32, make: impl FnOnce(u32) -> T) -> Result<()> {
        let version = In(self.0.cast::<u32>()).get()?;
        if version != (number << 24) | size_of::<T>() as u32 {
            return Err(Error::ArgumentVersionMismatch);
        }
        Out(self.0).put(make(version))
    }
}

/// An argument passed by address.
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(&self) -> Result<T> {
        // SAFETY: unless it is null, the pointer is to a value that the caller has initialised.
        unsafe { self.0.as_ref() }.copied().ok_or(Error::InvalidArgument)
    }
}

impl In<c_char> {
    pub fn text(&self) -> Result<&str> {
        self.get()?;
        // SAFETY: the pointer is not null, so it is to a terminated string that outlives the call.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| Error::InvalidArgument)
    }
}

/// A terminated string in a structure's array, cut to fit.
pub(super) fn chars<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    for (slot, byte) in array[..N - 1].iter_mut().zip(text.bytes()) {
        *slot = c_char::from_ne_bytes([byte]);
    }
    array
}
