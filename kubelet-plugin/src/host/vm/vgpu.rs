//! Makes and removes vGPUs, in each of the three ways that NVIDIA's vGPU manager has.
//!
//! | GPU | Parent of a vGPU | Interface |
//! |---|---|---|
//! | Before Ampere | The GPU | mdev |
//! | With SR-IOV | The virtual function of its slot | mdev |
//! | With SR-IOV, on newer kernels | The same | The function's `nvidia/current_vgpu_type` |

use std::path::PathBuf;

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};
use tessera_api::device_id::DeviceId;
use tessera_api::gpunode::{Check, Gpu};
use tessera_api::vgpu::short_name;

use super::Handover;
use crate::host::driver::Sysfs;
use crate::record::{ClaimUid, Vm};

const NAME: &str = "vgpu";

/// The addresses of the GPU's virtual functions, in order.
pub fn functions(sysfs: &Sysfs, address: &str) -> Vec<String> {
    (0..).map_while(|index| sysfs.target(Sysfs::device(address).join(format!("virtfn{index}")))).collect()
}

fn parent(sysfs: &Sysfs, address: &str, slot: u32) -> String {
    sysfs.target(Sysfs::device(address).join(format!("virtfn{slot}"))).unwrap_or(address.into())
}

fn mdev_types(parent: &str) -> PathBuf {
    Sysfs::device(parent).join("mdev_supported_types")
}

fn current_type(parent: &str) -> PathBuf {
    Sysfs::device(parent).join("nvidia/current_vgpu_type")
}

fn count_on(sysfs: &Sysfs, parent: &str) -> usize {
    match sysfs.read(current_type(parent)) {
        Some(id) if id == "0" => 0,
        Some(_) => 1,
        // Each mediated device is a folder of its parent's, named by its UUID.
        None => sysfs
            .names(Sysfs::device(parent))
            .iter()
            .filter(|name| name.len() == 36 && name.matches('-').count() == 4)
            .count(),
    }
}

/// A device's UUID follows from its claim, so it is the same after a crash or a reboot.
pub fn uuid(claim: &ClaimUid, id: &DeviceId) -> String {
    let hex = format!("{:x}", Sha256::digest(format!("{claim}/{id}")));
    format!("{}-{}-8{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}

/// What keeps the GPU from having vGPUs.
pub fn obstacle(sysfs: &Sysfs, gpu: &Gpu) -> Option<Check> {
    if gpu.vgpu_types.is_empty() {
        return Some(Check::warning(
            NAME,
            "the node's driver is not NVIDIA's vGPU manager",
            "install that, or take VGPU out of this node's uses",
        ));
    }
    let first = parent(sysfs, &gpu.pci_bus_id, 0);
    if sysfs.has(mdev_types(&first)) || sysfs.has(current_type(&first)) {
        return None;
    }
    let address = &gpu.pci_bus_id;
    Some(Check::warning(
        NAME,
        format!("{address} has no virtual functions"),
        format!("run `/usr/lib/nvidia/sriov-manage -e {address}` at each boot"),
    ))
}

/// A finding if the GPU has more vGPUs than the `own` ones.
pub fn foreign(sysfs: &Sysfs, address: &str, own: usize) -> Option<Check> {
    let count: usize = functions(sysfs, address)
        .iter()
        .map(String::as_str)
        .chain([address])
        .map(|parent| count_on(sysfs, parent))
        .sum();
    if count <= own {
        return None;
    }
    Some(Check::warning(
        NAME,
        format!("{address} has vGPUs that Tessera did not make"),
        "remove them, or exclude the GPU in its GpuNode",
    ))
}

/// The mediated device with this UUID, or the virtual function of the slot if that is a vGPU itself.
pub fn find(sysfs: &Sysfs, address: &str, slot: u32, uuid: &str) -> Option<Handover> {
    let parent = parent(sysfs, address, slot);
    match sysfs.read(current_type(&parent)) {
        Some(id) if id == "0" => None,
        Some(_) => Some(Handover::Function(parent)),
        None => Some(Handover::Mediated(uuid.into())).filter(|handover| sysfs.has(handover.folder())),
    }
}

/// Whether the virtual function of a slot has a vGPU.
pub fn is_taken(sysfs: &Sysfs, address: &str, slot: u32) -> bool {
    let parent = parent(sysfs, address, slot);
    let is_virtual_function = parent != address;
    is_virtual_function && count_on(sysfs, &parent) > 0
}

/// The ID of a type in `creatable_vgpu_types`, whose lines have a number and a name in either order.
fn creatable(listing: &str, name: &str) -> Option<u32> {
    const SEPARATORS: [char; 3] = [' ', '\t', ':'];
    let last_word = name.rsplit(' ').next().unwrap_or(name);
    let line = listing.lines().find(|line| line.split(SEPARATORS).any(|word| word == last_word))?;
    let is_in_name = |word: &str| name.split(' ').any(|part| part == word);
    line.split(SEPARATORS).filter(|word| !is_in_name(word)).find_map(|word| word.parse().ok())
}

/// Makes the vGPU, unless it exists.
pub fn create(sysfs: &Sysfs, vm: &Vm, slot: u32, uuid: &str) -> anyhow::Result<()> {
    let parent = parent(sysfs, &vm.address, slot);
    let name = &vm.vgpu_type;
    let no_room = || format!("the GPU can make no {name} now");
    if let Some(current) = sysfs.read(current_type(&parent)) {
        if current == "0" {
            let listing = sysfs.read(Sysfs::device(&parent).join("nvidia/creatable_vgpu_types")).unwrap_or_default();
            sysfs.write(current_type(&parent), &creatable(&listing, name).with_context(no_room)?.to_string())?;
        }
        return Ok(());
    }
    if !sysfs.has(Handover::Mediated(uuid.into()).folder()) {
        let mut types = sysfs.names(mdev_types(&parent)).into_iter().map(|entry| mdev_types(&parent).join(entry));
        let folder = types
            .find(|folder| sysfs.read(folder.join("name")).is_some_and(|full_name| short_name(&full_name) == name));
        let folder =
            folder.with_context(|| format!("{parent} has no vGPU type {name}; are the GPU's virtual functions on?"))?;
        ensure!(sysfs.read(folder.join("available_instances")).as_deref() != Some("0"), no_room());
        sysfs.write(folder.join("create"), uuid)?;
    }
    Ok(())
}

/// Removes the vGPU, if it exists.
pub fn remove(sysfs: &Sysfs, address: &str, slot: u32, uuid: &str) -> anyhow::Result<()> {
    let mediated = Handover::Mediated(uuid.into()).folder();
    let current = current_type(&parent(sysfs, address, slot));
    if sysfs.has(&mediated) {
        sysfs.write(mediated.join("remove"), "1")
    } else if sysfs.read(&current).is_some_and(|id| id != "0") {
        sysfs.write(current, "0")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_type_is_found_by_its_whole_name_in_either_layout() {
        let listing = "ID    : vGPU Name\n917   : NVIDIA L4-24Q\n913   : NVIDIA L4-2Q\nNVIDIA A40-2Q    558";
        assert_eq!(
            ["L4-2Q", "A40-2Q", "L4-2"].map(|name| super::creatable(listing, name)),
            [Some(913), Some(558), None]
        );
    }
}
