//! Whether the node has what CUDA programs need beside the GPU driver itself.

use parking_lot::Mutex;
use tessera_api::gpunode::Check;

use crate::host::driver::Nodes;
use crate::host::loaded_driver::Driver;
use crate::host::processes;
use crate::settings::Extra;
use crate::state::inventory::{Entry, Inventory};

/// NVML works without `nvidia-uvm`, and CUDA does not.
pub fn check_kernel_modules(driver: &Driver, inventory: &Mutex<Inventory>) -> Option<Check> {
    if !inventory.lock().has_cuda() {
        return None;
    }
    let why = Nodes::read(&driver.root).and_then(|nodes| nodes.common()).err()?.to_string();
    let (message, fix) = why.split_once("; ").unwrap_or((&why, "see the plugin's log"));
    Some(Check::error("modules", message, fix))
}

/// An A100 does not say whether it has its fabric, so the daemon is looked for.
fn check_fabric_manager(driver: &Driver, inventory: &Mutex<Inventory>) -> Option<Check> {
    let needs_it = |entry: &Entry| entry.observed.on_nvswitch && entry.observed.gpu.architecture == "Ampere";
    let is_needed = inventory.lock().gpus.values().any(needs_it);
    if !is_needed
        || driver.root.kernel_file("run/nvidia-fabricmanager/socket").is_some()
        || processes::any_is_named("nv-fabricmanage")
    {
        return None;
    }
    Some(Check::warning(
        "fabric",
        "the GPUs are on an NVSwitch and no Fabric Manager was found, so CUDA may fail with error 802",
        "start nvidia-fabricmanager on the node, unless the host of this virtual machine runs it",
    ))
}

/// Fabric Manager, Tessera's own files for containers, and the devices of other kernel modules.
pub fn check_extras(driver: &Driver, inventory: &Mutex<Inventory>, extra_devices: &[Extra]) -> Vec<Check> {
    let has_cuda = inventory.lock().has_cuda();
    let mut checks = Vec::from_iter(check_fabric_manager(driver, inventory));
    if has_cuda {
        checks.extend(driver.container_files.check());
    }
    checks.extend(extra_devices.iter().filter_map(|kind| kind.check(&driver.root)));
    checks
}
