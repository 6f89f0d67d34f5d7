//! How a GPU is connected: PCI, NUMA and NVLink.

use nvml_wrapper_sys::bindings::{
    NVML_DEVICE_ARCH_HOPPER, NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_IN_PROGRESS, NVML_NVLINK_MAX_LINKS,
    nvmlGpuFabricInfo_t, nvmlGpuLevel_enum_NVML_TOPOLOGY_INTERNAL as SAME_BOARD,
    nvmlGpuLevel_enum_NVML_TOPOLOGY_NODE as SAME_NUMA_NODE, nvmlGpuLevel_enum_NVML_TOPOLOGY_SINGLE as SAME_SWITCH,
    nvmlGpuLevel_enum_NVML_TOPOLOGY_SYSTEM as SAME_SYSTEM,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_GPU as REMOTE_GPU,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as REMOTE_SWITCH, nvmlPciInfo_t,
};

use super::handle::{Handle, Target};
use super::pointers::{Out, chars};
use crate::error::{Error, Result};
use crate::model::PciIds;
use crate::state::{Fabric, GpuState};
use crate::topology::{Address, NVSWITCH, Peer, Slot};

/// That of the one fabric which spans simulated nodes.
const FABRIC_UUID: u128 = 0x7e55e7a0_0000_4000_8000_00000000000f;
const NVSWITCH_IDS: PciIds = PciIds { device: 0x22a3_10de, subsystem: 0 };

/// NVML writes bus ids in upper case, and the newer one with a domain of eight digits.
fn pci_info(address: Address, ids: PciIds) -> nvmlPciInfo_t {
    let legacy = address.to_string().to_uppercase();
    nvmlPciInfo_t {
        busIdLegacy: chars(&legacy),
        domain: 0,
        bus: address.bus,
        device: address.device,
        pciDeviceId: ids.device,
        pciSubSystemId: ids.subsystem,
        busId: chars(&format!("0000{legacy}")),
    }
}

fn gpu_pci_info(gpu: &GpuState) -> nvmlPciInfo_t {
    pci_info(gpu.slot.address, gpu.sheet().pci_info)
}

fn common_ancestor(first: &Slot, second: &Slot) -> u32 {
    if first.address == second.address {
        SAME_BOARD
    } else if first.root_bus == second.root_bus {
        SAME_SWITCH
    } else if first.numa_node == second.numa_node {
        SAME_NUMA_NODE
    } else {
        SAME_SYSTEM
    }
}

fn peer(target: &Target, link: u32) -> Result<Peer> {
    if link >= NVML_NVLINK_MAX_LINKS {
        return Err(Error::InvalidArgument);
    }
    let gpu = target.gpu();
    if link >= gpu.model.nvlinks() {
        return Err(Error::NotSupported);
    }
    gpu.slot.nvlink.ok_or(Error::NotSupported)
}

export!(
    fn nvmlDeviceGetPciInfo_v3(device: Handle, out: Out<nvmlPciInfo_t>) {
        out.put(gpu_pci_info(device.gpu()?.gpu()))
    }

    fn nvmlDeviceGetMaxPcieLinkGeneration(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.max_pcie_link_generation)
    }

    fn nvmlDeviceGetMaxPcieLinkWidth(device: Handle, out: Out<u32>) {
        out.put(device.sheet()?.max_pcie_link_width)
    }

    fn nvmlDeviceGetNumaNodeId(device: Handle, out: Out<u32>) {
        out.put(*device.sheet()?.numa_node_id.get()?)
    }

    fn nvmlDeviceGetTopologyCommonAncestor(first: Handle, second: Handle, out: Out<u32>) {
        let first = first.gpu()?;
        let second = second.gpu()?;
        out.put(common_ancestor(&first.gpu().slot, &second.gpu().slot))
    }

    fn nvmlDeviceGetGpuFabricInfo(device: Handle, out: Out<nvmlGpuFabricInfo_t>) {
        let target = device.gpu()?;
        if target.gpu().slot.nvlink != Some(Peer::Switch) {
            return Err(Error::NotSupported);
        }
        if target.sheet().architecture < NVML_DEVICE_ARCH_HOPPER {
            return Err(Error::NotSupported);
        }
        let clique = target.state.clique;
        let (state, status) = match target.state.conditions.fabric {
            Fabric::Up => (NVML_GPU_FABRIC_STATE_COMPLETED, 0),
            Fabric::InProgress => (NVML_GPU_FABRIC_STATE_IN_PROGRESS, 0),
            Fabric::Failed => (NVML_GPU_FABRIC_STATE_COMPLETED, Error::Unknown as u32),
        };
        out.put(nvmlGpuFabricInfo_t {
            clusterUuid: if clique.is_some() { FABRIC_UUID.to_be_bytes() } else { [0; 16] },
            status,
            cliqueId: clique.unwrap_or(0),
            state: state as u8,
        })
    }

    fn nvmlDeviceGetNvLinkState(device: Handle, link: u32, active: Out<u32>) {
        peer(&device.gpu()?, link)?;
        active.put(1)
    }

    fn nvmlDeviceGetNvLinkRemoteDeviceType(device: Handle, link: u32, out: Out<u32>) {
        out.put(match peer(&device.gpu()?, link)? {
            Peer::Switch => REMOTE_SWITCH,
            Peer::Gpu(_) => REMOTE_GPU,
        })
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: Handle, link: u32, out: Out<nvmlPciInfo_t>) {
        let target = device.gpu()?;
        out.put(match peer(&target, link)? {
            Peer::Switch => pci_info(NVSWITCH, NVSWITCH_IDS),
            Peer::Gpu(index) => gpu_pci_info(&target.state.gpus[index]),
        })
    }
);
