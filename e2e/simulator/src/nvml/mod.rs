//! NVML's C interface.
//!
//! Only the shared library exports these functions. A program that links this crate keeps them out of its dynamic
//! symbol table, and none calls another by its exported name, so they never stand in for those of a real NVML.

#![allow(unsafe_code, non_snake_case)]

/// Exports functions whose bodies give a `Result<()>`, which becomes the return code, and lists them in `EXPORTS`.
/// Each needs NVML to be initialised, and fails when a fault says so.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        pub(super) const EXPORTS: &[&str] = &[$(stringify!($name)),*];
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $type),*) -> u32 {
                crate::error::code(super::session::enter(stringify!($name)).and_then(|()| $body))
            }
        )*
    };
}

mod compute_instances;
mod device;
mod event_sets;
mod events;
mod gpm;
mod gpu_instances;
mod handle;
mod links;
mod mig_devices;
pub(crate) mod pointers;
mod session;
mod system;
mod usage;
mod vgpus;

/// The name that all versions of a function share, under which a fault finds it.
pub(crate) fn family(function: &str) -> &str {
    let unversioned = function.split_once("_v").map_or(function, |(name, _)| name);
    unversioned.trim_end_matches("WithFlags").trim_end_matches('V')
}

pub(crate) fn can_fail(function: &str) -> bool {
    let modules = [
        &[session::INIT],
        compute_instances::EXPORTS,
        device::EXPORTS,
        events::EXPORTS,
        gpm::EXPORTS,
        gpu_instances::EXPORTS,
        links::EXPORTS,
        mig_devices::EXPORTS,
        system::EXPORTS,
        usage::EXPORTS,
        vgpus::EXPORTS,
    ];
    modules.into_iter().flatten().any(|export| family(export) == family(function))
}
