//! The real node, under the locks of one claim's GPUs.

use anyhow::{Context, ensure};

use super::{Devices, NodeState, Step, containers, machines};
use crate::host::mps;
use crate::plugin::Plugin;
use crate::record::Record;
use crate::state::locks::HeldLocks;

pub struct Node<'a> {
    pub plugin: &'a Plugin,
    pub held: &'a mut HeldLocks,
}

impl Devices for Node<'_> {
    fn observe(&mut self, record: &Record) -> anyhow::Result<NodeState> {
        if record.is_for_vm() {
            machines::observe(self.plugin, record)
        } else {
            containers::observe(self.plugin, record)
        }
    }

    fn perform(&mut self, record: &Record, step: &Step) -> anyhow::Result<()> {
        let plugin = self.plugin;
        ensure!(!plugin.settings.read_only || !step.changes_gpu(), "this node's GPUs are read-only");
        let machine = |position: &usize| {
            let device = record.devices.get(*position).context("the record has no such device")?;
            machines::Machine::new(plugin, record, device)
        };
        match step {
            Step::SetMig { gpu, enabled } => containers::switch_mig(plugin, self.held, gpu, *enabled),
            Step::SetComputeMode { gpu, mode } => containers::set_compute_mode(plugin, gpu, *mode),
            Step::SetTimeSlice { gpu, interval } => containers::set_time_slice(plugin, gpu, *interval),
            Step::CreateSlice { gpu, profile, start } => {
                self.held.forget_instances(gpu);
                containers::create_slice(plugin, gpu, *profile, *start)
            }
            Step::DestroySlice { gpu, profile, start } => {
                self.held.forget_instances(gpu);
                containers::with_gpu(plugin, gpu, |_, gpu| gpu.destroy_instance(*profile, *start))
            }
            Step::StartMps { daemon } => {
                mps::ensure(&plugin.settings.host.run_dir, containers::daemon(plugin, record, daemon)?)
            }
            Step::StopMps { daemon } => mps::stop(&plugin.settings.host.run_dir, daemon),
            Step::SetPersistence { device, enabled } => machine(device)?.set_persistence(*enabled),
            Step::BindToVfio { device } => machine(device)?.bind_to_vfio(self.held),
            Step::BindToNvidia { device } => machine(device)?.bind_to_nvidia(self.held),
            Step::CreateVgpu { device } => machine(device)?.create_vgpu(),
            Step::RemoveVgpu { device } => machine(device)?.remove_vgpu(),
        }
    }
}
