//! CUDA's driver API, as far as it is about contexts, memory and checkpoints. No kernel computes anything.
//!
//! Like the real driver it rounds allocations up, charges for contexts and modules, keeps memory in pools and for graphs
//! after it is freed, leaves managed memory out of what NVML reports, and refuses the child of a `fork`.

#![allow(unsafe_code, non_snake_case)]

/// Exports functions whose bodies have the process's [`Driver`](driver::Driver) and give a `Result<()>`. `lookup` finds
/// them by name.
macro_rules! export {
    ($driver:ident; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        pub(super) fn lookup(name: &str) -> Option<usize> {
            $(if name == stringify!($name) {
                return Some($name as *const () as usize);
            })*
            None
        }
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $type),*) -> u32 {
                super::entry::enter(stringify!($name), |#[allow(unused_variables)] $driver| $body)
            }
        )*
    };
}

mod checkpoint;
mod contexts;
mod driver;
mod entry;
mod graphs;
mod memory;
mod pools;

use std::ffi::c_char;

use crate::cuda_error::{self, Failure};
use crate::nvml::pointers::{In, Out};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;

fn lookup(name: &str) -> Option<usize> {
    match name {
        "cuInit" => Some(cuInit as *const () as usize),
        "cuGetProcAddress_v2" => Some(cuGetProcAddress_v2 as *const () as usize),
        _ => [contexts::lookup, graphs::lookup, memory::lookup, pools::lookup].iter().find_map(|lookup| lookup(name)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    cuda_error::code(entry::start())
}

/// Gives the latest version of a function, which is asked for by its plain name.
#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress_v2(
    name: In<c_char>,
    out: Out<usize>,
    _version: i32,
    flags: u64,
    _outcome: usize,
) -> u32 {
    let find = || {
        let name = name.text()?;
        let suffixes = if flags & PER_THREAD != 0 { &["_ptsz", "_v2", ""][..] } else { &["_v2", ""] };
        let found = suffixes.iter().find_map(|suffix| lookup(&format!("{name}{suffix}")));
        Ok(out.put(found.ok_or(Failure::NotFound)?)?)
    };
    cuda_error::code(find())
}
