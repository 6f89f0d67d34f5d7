//! The library that makes a share look like a small GPU, and that holds a suspended pod's calls.
//!
//! A share's container has a `libcuda.so.1` and a `libnvidia-ml.so.1` that the plugin wrote. They hold no code: each has
//! the loader load this library and then the driver's own. So the few functions that are defined here come first, and
//! all others, kernel launches among them, are the driver's.
//!
//! The rest is found beside this library's file:
//!
//! | Path | Holds |
//! |---|---|
//! | `libcuda.so.1`, `libnvidia-ml.so.1` | Those two files once more |
//! | `driver/` | The driver's two libraries |
//! | `accounts/` | An empty file for each share, whose name says what the share is. See `share` and `account` |
//! | `gate` | Only for a pod that lends or borrows a GPU. Its `libcuda.so.1` leads every call through `dispatch::relay` |
//!
//! `cuda` and `nvml` have the overriding functions, and `dispatch` hands them to programs that look functions up. They
//! take the `lock` on the `state`, which enters what the process holds in `holdings` and keeps the accounts in line with
//! that. Nothing runs until one of them is called, and no thread is started.
//!
//! `deploy/container-files.sh` builds it without Rust's standard library, so that it loads wherever the driver does.
#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code, non_snake_case)]

extern crate alloc;

#[macro_use]
mod driver;

mod account;
mod cuda;
mod dispatch;
mod gate_state;
mod holdings;
mod lock;
mod nvml;
mod queries;
#[cfg(panic = "abort")]
mod runtime;
mod share;
mod shortcut;
mod sizes;
mod state;
mod system;

#[cfg(not(panic = "abort"))]
#[doc(hidden)]
pub use share::room_in_account;
