//! Reads what a GPU is.

use anyhow::Context;
use nvml_wrapper::enum_wrappers::device::GpuVirtualizationMode;
use nvml_wrapper_sys::bindings as sys;
use tessera_api::MIB;
use tessera_api::device_id::gpu_name;
use tessera_api::gpunode::{self, Check, Use};
use tessera_api::mig::Mig;
use tessera_api::vgpu::{VgpuType, short_name};

use super::{Gpu, optional, pci_address};

/// What NVML says of one GPU. The fields of `gpu` that depend on policy, health or other GPUs are empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    pub gpu: gpunode::Gpu,
    /// Hopper and later switch MIG mode with no reset.
    pub switches_mig_live: bool,
    pub compute_mode: Option<u32>,
    pub on_nvswitch: bool,
    /// The addresses of the GPUs at the other end of its NVLinks.
    pub nvlink_peers: Vec<String>,
    /// The GPUs, on any nodes, that reach this one over NVLink, as `<cluster UUID>.<clique ID>`.
    pub clique: Option<String>,
    pub fabric: Fabric,
    pub virtualization: Virtualization,
    /// What keeps the GPU from virtual machines.
    pub obstacles: Vec<(Use, Check)>,
}

/// How far the GPU has got in registering with Fabric Manager, without which CUDA does not start on an NVSwitch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fabric {
    /// It has no NVSwitch, or is older than Hopper and does not say.
    #[default]
    Absent,
    Waiting,
    Failed,
    Ready,
}

/// The GPU's part in NVIDIA's vGPU software.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Virtualization {
    #[default]
    None,
    /// The node runs the vGPU manager, which has no CUDA.
    Host,
    /// The node is a virtual machine, and this is its vGPU.
    Guest,
}

/// The spellings that NVIDIA's driver publishes, by NVML's number.
fn name(names: &[&str], number: u32) -> String {
    names.get(number as usize).filter(|name| !name.is_empty()).map_or("Unknown", |name| name).into()
}

const ARCHITECTURES: [&str; 11] =
    ["", "", "Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada Lovelace", "Hopper", "Blackwell"];

const BRANDS: [&str; 17] = [
    "",
    "Quadro",
    "Tesla",
    "NVS",
    "Grid",
    "GeForce",
    "Titan",
    "NvidiaVApps",
    "NvidiaVPC",
    "NvidiaVCS",
    "NvidiaVWS",
    "NvidiaCloudGaming",
    "QuadroRTX",
    "NvidiaRTX",
    "Nvidia",
    "GeForceRTX",
    "TitanRTX",
];

impl Gpu<'_> {
    /// Everything but the MIG instances. What is slow to read and cannot have changed is taken from `earlier`.
    pub fn describe(&self, earlier: Option<&Observed>) -> anyhow::Result<Observed> {
        let pci_bus_id = pci_address(&self.device.pci_info().context("reading the PCI address")?.bus_id);
        // A GPU that uses the node's memory has no figures of its own.
        let memory = optional(self.device.memory_info()).context("reading the GPU's memory")?;
        let total = memory.as_ref().map_or(0, |memory| memory.total);
        let reserved = memory.as_ref().map_or(0, |memory| memory.reserved);
        let uuid = self.uuid()?;
        let (fabric, clique) = self.fabric();
        let earlier = earlier.filter(|earlier| earlier.gpu.uuid == uuid && earlier.fabric == fabric);
        let capability = self.device.cuda_compute_capability().context("reading the compute capability")?;
        // The wrapper's enums refuse brands and architectures newer than itself.
        let mut brand = 0;
        let mut architecture = 0;
        // SAFETY: the handle is valid, and each pointer is to a number that outlives the call.
        unsafe {
            optional(raw!(self.nvml(), nvmlDeviceGetBrand(self.handle(), &mut brand)))?;
            optional(raw!(self.nvml(), nvmlDeviceGetArchitecture(self.handle(), &mut architecture)))?;
        }
        let virtualization = match self.device.virtualization_mode() {
            Ok(GpuVirtualizationMode::HostVgpu) => Virtualization::Host,
            Ok(GpuVirtualizationMode::Vgpu) => Virtualization::Guest,
            _ => Virtualization::None,
        };
        let mig = match self.mig_enabled()? {
            Some(enabled) if virtualization == Virtualization::None => {
                let known = earlier.and_then(|earlier| earlier.gpu.mig.as_ref()).filter(|mig| mig.enabled == enabled);
                let profiles = known.map_or_else(|| self.profiles(), |mig| Ok(mig.profiles.clone()))?;
                Some(Mig { enabled, profiles, instances: Vec::new() })
            }
            _ => None,
        };
        let gpu = gpunode::Gpu {
            name: gpu_name(&pci_bus_id),
            uuid,
            product_name: self.product_name()?,
            brand: name(&BRANDS, brand),
            architecture: name(&ARCHITECTURES, architecture),
            compute_capability: format!("{}.{}", capability.major, capability.minor),
            memory_mib: (total / MIB) as u32,
            usable_mib: (total.saturating_sub(reserved) / MIB) as u32,
            pci_bus_id,
            addressing_mode: self.addressing_mode(),
            mig,
            vgpu_types: if virtualization == Virtualization::Host { self.vgpu_types()? } else { Vec::new() },
            ..Default::default()
        };
        // Links are down while MIG is on and until they have been trained.
        let is_mig_on = |gpu: &gpunode::Gpu| gpu.mig.as_ref().is_some_and(|mig| mig.enabled);
        let (on_nvswitch, nvlink_peers) = match earlier {
            Some(Observed { gpu: before, on_nvswitch, nvlink_peers, .. })
                if (*on_nvswitch || !nvlink_peers.is_empty()) && is_mig_on(before) == is_mig_on(&gpu) =>
            {
                (*on_nvswitch, nvlink_peers.clone())
            }
            _ => self.nvlinks(),
        };
        let switches_mig_live = capability.major >= 9;
        Ok(Observed {
            gpu,
            switches_mig_live,
            compute_mode: self.compute_mode()?,
            on_nvswitch,
            nvlink_peers,
            clique,
            fabric,
            virtualization,
            obstacles: Vec::new(),
        })
    }

    /// The time-sliced types. Those that need a MIG instance are left out.
    fn vgpu_types(&self) -> anyhow::Result<Vec<VgpuType>> {
        let mut types = Vec::new();
        let supported = optional(self.device.vgpu_supported_types()).context("listing vGPU types")?;
        for vgpu_type in supported.unwrap_or_default() {
            if vgpu_type.instance_profile_id().ok().is_none_or(|id| id == u32::MAX) {
                types.push(VgpuType {
                    id: vgpu_type.id(),
                    name: short_name(&vgpu_type.name()?).into(),
                    memory_mib: (vgpu_type.framebuffer_size()? / MIB) as u32,
                    max_instances: vgpu_type.max_instances()?,
                });
            }
        }
        Ok(types)
    }

    fn addressing_mode(&self) -> Option<String> {
        let version = size_of::<sys::nvmlDeviceAddressingMode_t>() as u32 | 1 << 24;
        let mut mode = sys::nvmlDeviceAddressingMode_t { version, value: 0 };
        // SAFETY: the handle is valid, and `mode` is the structure that its version field announces.
        unsafe { raw!(self.nvml(), nvmlDeviceGetAddressingMode(self.handle(), &mut mode)) }.ok()?;
        ["None", "HMM", "ATS"].get(mode.value as usize).map(|&name| name.into())
    }

    /// With the clique, if the GPU has joined a fabric that spans nodes. A fabric within one node has no cluster UUID.
    fn fabric(&self) -> (Fabric, Option<String>) {
        let mut info = sys::nvmlGpuFabricInfo_t { clusterUuid: [0; 16], status: 0, cliqueId: 0, state: 0 };
        // SAFETY: the handle is valid, and the pointer is to a structure that outlives the call.
        let read = unsafe { raw!(self.nvml(), nvmlDeviceGetGpuFabricInfo(self.handle(), &mut info)) };
        let fabric = match u32::from(info.state) {
            _ if read.is_err() => Fabric::Absent,
            sys::NVML_GPU_FABRIC_STATE_NOT_STARTED | sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS => Fabric::Waiting,
            sys::NVML_GPU_FABRIC_STATE_COMPLETED if info.status == 0 => Fabric::Ready,
            sys::NVML_GPU_FABRIC_STATE_COMPLETED => Fabric::Failed,
            _ => Fabric::Absent,
        };
        let cluster = u128::from_be_bytes(info.clusterUuid);
        if fabric != Fabric::Ready || cluster == 0 {
            return (fabric, None);
        }
        let hex = format!("{cluster:032x}");
        let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        (fabric, Some(format!("{uuid}.{}", info.cliqueId)))
    }

    /// Whether the GPU is on an NVSwitch, and the addresses of the GPUs that it is linked to directly.
    fn nvlinks(&self) -> (bool, Vec<String>) {
        let mut on_switch = false;
        let mut peers = Vec::new();
        for index in 0..sys::NVML_NVLINK_MAX_LINKS {
            let link = self.device.link_wrapper_for(index);
            if !link.is_active().unwrap_or(false) {
                continue;
            }
            // The wrapper's call for this discards its result.
            let mut kind = 0;
            // SAFETY: the handle is valid, and the pointer is to a number that outlives the call.
            let known =
                unsafe { raw!(self.nvml(), nvmlDeviceGetNvLinkRemoteDeviceType(self.handle(), index, &mut kind)) };
            if known.is_ok() && kind == sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH {
                on_switch = true;
            } else if let Ok(peer) = link.remote_pci_info() {
                peers.push(pci_address(&peer.bus_id));
            }
        }
        peers.dedup();
        (on_switch, peers)
    }
}
