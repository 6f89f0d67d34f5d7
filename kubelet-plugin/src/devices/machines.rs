//! Reads and changes the devices of virtual machines, through sysfs.
//!
//! Only persistence mode needs a loaded driver. So a GPU can be taken back even if NVML does not start, as when all
//! GPUs are passed through.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tessera_api::device_id::Part;

use super::{MachineState, NodeState, Refusal};
use crate::host::driver::{Nodes, Root, Sysfs};
use crate::host::processes::holder_of;
use crate::host::vm::{passthrough, vgpu};
use crate::plugin::Plugin;
use crate::record::{Device, Record, Vm};
use crate::state::locks::HeldLocks;

/// How long another process may take to close a GPU.
const HOLDER_LIMIT: Duration = Duration::from_secs(5);

/// One device of a record.
pub struct Machine<'a> {
    plugin: &'a Plugin,
    root: Root,
    sysfs: Sysfs,
    vm: &'a Vm,
    /// The slot and the UUID, if it is a vGPU.
    vgpu: Option<(u32, String)>,
}

pub fn observe(plugin: &Plugin, record: &Record) -> anyhow::Result<NodeState> {
    let mut state = NodeState::default();
    for (position, device) in record.devices.iter().enumerate() {
        let machine = Machine::new(plugin, record, device)?;
        if machine.sysfs.has(Sysfs::device(&machine.vm.address)) {
            state.machines.insert(position, machine.read()?);
        }
    }
    Ok(state)
}

impl<'a> Machine<'a> {
    pub fn new(plugin: &'a Plugin, record: &Record, device: &'a Device) -> anyhow::Result<Self> {
        let root = Root::find(&plugin.settings.host)?;
        let vgpu = match device.id.part {
            Part::Vgpu { slot, .. } => Some((slot, vgpu::uuid(&record.uid, &device.id))),
            _ => None,
        };
        let vm = device.vm.as_ref().context("the device is not for a virtual machine")?;
        Ok(Machine { plugin, sysfs: Sysfs::of(&root), root, vm, vgpu })
    }

    fn read(&self) -> anyhow::Result<MachineState> {
        let address = &self.vm.address;
        Ok(match &self.vgpu {
            Some((slot, uuid)) => match vgpu::find(&self.sysfs, address, *slot, uuid) {
                None if vgpu::is_taken(&self.sysfs, address, *slot) => MachineState::Taken,
                found => MachineState::Vgpu { exists: found.is_some() },
            },
            None if passthrough::is_bound(&self.sysfs, address) => MachineState::OnVfio,
            None if passthrough::is_on_nvidia(&self.sysfs, address) => {
                MachineState::OnNvidia { is_persistent: self.plugin.driver()?.nvml()?.gpu(address)?.is_persistent()? }
            }
            None => MachineState::Between,
        })
    }

    pub fn set_persistence(&self, enabled: bool) -> anyhow::Result<()> {
        passthrough::reach_persistence_daemon(&self.root, &self.plugin.settings.host)?;
        self.plugin.driver()?.nvml()?.gpu(&self.vm.address)?.set_persistent(enabled)
    }

    fn without_nvml(&self, held: &mut HeldLocks, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        held.close_all();
        match self.plugin.driver() {
            Ok(driver) => driver.without_nvml(work),
            Err(_) => work(),
        }
    }

    /// The device nodes by which a process can have the GPU open.
    fn nodes(&self) -> anyhow::Result<Vec<String>> {
        if !passthrough::is_on_nvidia(&self.sysfs, &self.vm.address) {
            return Ok(Vec::new());
        }
        let minor = self.plugin.driver()?.nvml()?.gpu(&self.vm.address)?.minor()?;
        let graphics = Nodes::read(&self.root)?.graphics(&self.vm.address).into_iter().map(|node| node.path);
        Ok(graphics.chain([format!("/dev/nvidia{minor}")]).collect())
    }

    pub fn bind_to_vfio(&self, held: &mut HeldLocks) -> anyhow::Result<()> {
        if let Some(obstacle) = passthrough::obstacle(&self.sysfs, &self.vm.address, self.root.version()) {
            bail!(Refusal::new(format!("{}; {}", obstacle.message, obstacle.fix)));
        }
        let nodes = self.nodes()?;
        self.without_nvml(held, || {
            // NVIDIA's driver does not refuse to let go of a GPU that is open: it waits for good.
            let start = Instant::now();
            while let Some(holder) = holder_of(&nodes) {
                ensure!(
                    start.elapsed() < HOLDER_LIMIT,
                    "{holder} has the GPU open; keep it off GPUs that are for passthrough"
                );
                std::thread::sleep(Duration::from_millis(250));
            }
            passthrough::bind(&self.sysfs, &self.vm.address)
        })
    }

    pub fn bind_to_nvidia(&self, held: &mut HeldLocks) -> anyhow::Result<()> {
        self.without_nvml(held, || passthrough::unbind(&self.sysfs, &self.vm.address))
    }

    pub fn create_vgpu(&self) -> anyhow::Result<()> {
        let (slot, uuid) = self.vgpu.as_ref().context("the device is no vGPU")?;
        vgpu::create(&self.sysfs, self.vm, *slot, uuid)
    }

    pub fn remove_vgpu(&self) -> anyhow::Result<()> {
        let (slot, uuid) = self.vgpu.as_ref().context("the device is no vGPU")?;
        vgpu::remove(&self.sysfs, &self.vm.address, *slot, uuid)
    }
}
