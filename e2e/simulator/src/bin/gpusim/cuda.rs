//! Calls CUDA's driver API, for the programs that stand in for users' own. They run on the real driver too.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use libloading::Library;

pub const LIBRARY: &str = "libcuda.so.1";
const MOST_ARGUMENTS: usize = 11;
const OUT_OF_MEMORY: u32 = 2;
const KERNELS: &std::ffi::CStr = c".version 7.0
.target sm_50
.address_size 64
.visible .entry idle() { ret; }
.visible .entry stray() { .reg .u64 a; mov.u64 a, 8; st.global.u32 [a], 1; ret; }";

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failure(pub u32);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            OUT_OF_MEMORY => "out of memory",
            3 => "initialization error",
            46 => "the device is busy or unavailable",
            100 => "no CUDA-capable device is detected",
            700 => "an illegal memory access was encountered",
            719 => "unspecified launch failure",
            802 => "system not yet initialized",
            803 => "system has unsupported display driver / cuda driver combination",
            805..=810 => "the MPS server does not serve this client",
            _ => "see CUDA's manual",
        };
        write!(f, "CUDA error {}: {meaning}", self.0)
    }
}

impl std::error::Error for Failure {}

pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&Failure(OUT_OF_MEMORY))
}

/// The address of an argument.
pub fn at<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).cast::<u8>().expose_provenance() as u64
}

/// Where functions come from.
#[derive(Clone, Copy)]
pub enum Source {
    Symbols,
    /// `cuGetProcAddress` with these flags, as the CUDA runtime has it.
    ProcAddress(u64),
}

/// One function of the driver. All of its arguments are numbers or addresses.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Function(unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32);

impl Function {
    /// An address among the arguments must be of a value that is as the function's manual says.
    pub fn call(self, arguments: &[u64]) -> Result<(), Failure> {
        let mut all = [0; MOST_ARGUMENTS];
        all[..arguments.len()].copy_from_slice(arguments);
        // SAFETY: on x86-64 and AArch64 each such argument has a register or a word to itself, and spare ones are unread.
        match unsafe {
            (self.0)(all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7], all[8], all[9], all[10])
        } {
            0 => Ok(()),
            code => Err(Failure(code)),
        }
    }
}

pub struct Cuda {
    library: Library,
    pub source: Source,
}

impl Cuda {
    pub fn load(library: impl AsRef<Path>) -> Result<Cuda> {
        // SAFETY: it is a GPU driver, whose initialisers are fit to run.
        let library = unsafe { Library::new(library.as_ref()) }?;
        Ok(Cuda { library, source: Source::Symbols })
    }

    fn symbol(&self, name: &str) -> Result<Function> {
        // SAFETY: the library is never unloaded while its functions are used, and `Function::call` says why the type fits.
        Ok(Function(*unsafe { self.library.get(name.as_bytes()) }?))
    }

    /// `name` has the suffix of its version.
    pub fn function(&self, name: &str) -> Result<Function> {
        let Source::ProcAddress(flags) = self.source else { return self.symbol(name) };
        let mut plain = CString::new(name.trim_end_matches("_v2"))?.into_bytes_with_nul();
        let mut address = 0usize;
        // This version has the signatures that are used here.
        let version = if name == "cuCtxCreate_v2" { 11000 } else { 12000 };
        self.symbol("cuGetProcAddress_v2")?.call(&[at(&mut plain[..]), at(&mut address), version, flags])?;
        ensure!(address != 0, "the driver has no {name}");
        // SAFETY: the driver has given the address of this function.
        Ok(unsafe { std::mem::transmute::<usize, Function>(address) })
    }

    pub fn call(&self, name: &str, arguments: &[u64]) -> Result<()> {
        Ok(self.function(name)?.call(arguments)?)
    }

    /// Calls a function whose first argument is where it puts a handle, an address or a size.
    pub fn get(&self, name: &str, arguments: &[u64]) -> Result<u64> {
        let mut result = 0u64;
        self.call(name, &[&[at(&mut result)], arguments].concat())?;
        Ok(result)
    }

    /// Makes the primary context of a device the calling thread's.
    pub fn start(&self, device: u64) -> Result<()> {
        self.call("cuInit", &[0])?;
        self.call("cuCtxSetCurrent", &[self.get("cuDevicePrimaryCtxRetain", &[device])?])
    }

    /// Loads a module, and returns one of its kernels.
    pub fn kernel(&self, name: &str) -> Result<u64> {
        let module = self.get("cuModuleLoadData", &[KERNELS.as_ptr().expose_provenance() as u64])?;
        self.get("cuModuleGetFunction", &[module, at(&mut CString::new(name)?.into_bytes_with_nul()[..])])
    }
}

/// The arguments of `cuLaunchKernel` for a grid of this width.
pub fn launch(kernel: u64, width: u64) -> [u64; 7] {
    [kernel, width, 1, 1, 1, 1, 1]
}
