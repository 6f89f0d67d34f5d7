//! One look at a GPU's records, gates and processes.

use std::collections::BTreeMap;
use std::sync::Arc;

use tessera_lending::{Gate, Intent, Role};

use crate::host::processes;
use crate::lending::gate::{self, Meter};
use crate::plugin::Plugin;
use crate::record::{Lending, Record};

/// A display server's few MiB do not count.
const LEAST_OF_STRANGERS: u64 = 64 << 20;

/// One claim on the GPU.
pub struct Member {
    pub record: Arc<Record>,
    /// Empty for a claim that takes no part.
    pub lending: Lending,
    pub gate: Option<Gate>,
    pub meters: Vec<Meter>,
    /// Its processes that are on the GPU and have not come to its gate.
    pub strays: Vec<u32>,
}

#[derive(Default)]
pub struct Snapshot {
    pub owners: Vec<Member>,
    pub guest: Option<Member>,
    /// The bytes that each process holds, by PID.
    pub on_gpu: BTreeMap<u32, u64>,
    /// Whether processes of no claim hold a notable part of the GPU.
    pub has_strangers: bool,
    pub free_bytes: u64,
    /// Whether the GPU was left alone, so that a drained one can be reset.
    pub is_paused: bool,
}

impl Member {
    fn read(plugin: &Plugin, record: Arc<Record>) -> anyhow::Result<Member> {
        let found = if record.has_gate() { gate::read(&gate::path(&plugin.settings, &record.uid))? } else { None };
        let (gate, meters) = found.unzip();
        let mut meters = meters.unwrap_or_default();
        let lending = record.lending.clone().unwrap_or_default();
        // A suspended process must be restored even if it has lost its gate, or its lock on it.
        for &pid in lending.bytes.keys() {
            if meters.iter().all(|meter| meter.pid != pid)
                && processes::claims_of(pid).contains(&record.uid)
                && processes::is_alive(pid)
            {
                meters.push(Meter::presumed(pid));
            }
        }
        Ok(Member { record, lending, gate, meters, strays: Vec::new() })
    }

    pub fn role(&self) -> Role {
        if self.record.is_guest() { Role::Guest } else { Role::Owner }
    }

    /// Its processes that have started CUDA.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.meters.iter().filter(|meter| meter.has_started()).map(|meter| meter.pid)
    }
}

impl Snapshot {
    /// The order of the readings matters. A process comes to the gate before it is on the GPU, so the GPU's processes are
    /// read before the gates. The free memory is read last, so that it reflects all that was allocated before the gates
    /// showed no call under way.
    pub fn take(plugin: &Plugin, name: &str) -> anyhow::Result<Snapshot> {
        let mut records = plugin.records.all();
        records.retain(|record| !record.releasing && record.held_on(name).next().is_some());
        let is_needed = records.iter().any(|record| record.is_guest() || record.intent() != Intent::Present);
        let is_paused = plugin.inventory.lock().is_paused() && !is_needed;
        let nvml = if is_paused || !records.iter().any(|record| record.has_gate()) {
            None
        } else {
            Some(plugin.driver()?.nvml()?)
        };
        let gpu = nvml.as_ref().map(|nvml| nvml.gpu(&plugin.address_of(name)?)).transpose()?;
        let listed = gpu.as_ref().map(|gpu| gpu.processes()).transpose()?.unwrap_or_default();

        let mut members: Vec<Member> =
            records.into_iter().map(|record| Member::read(plugin, record)).collect::<Result<_, _>>()?;
        let drawing = gpu.as_ref().map(|gpu| gpu.graphics_pids()).unwrap_or_default();
        let mut strangers_bytes = 0;
        let mut has_unknown_claim = false;
        for process in &listed {
            let is_guarded =
                members.iter().flat_map(Member::pids).any(|pid| pid == process.pid) && !drawing.contains(&process.pid);
            if is_guarded {
                continue;
            }
            let claims = processes::claims_of(process.pid);
            match members.iter_mut().find(|member| claims.contains(&member.record.uid)) {
                Some(member) if processes::is_alive(process.pid) => member.strays.push(process.pid),
                _ => strangers_bytes += process.bytes,
            }
            // It may be a guest that runs on while its record is rebuilt, so no room is certain.
            has_unknown_claim |=
                claims.iter().any(|uid| plugin.records.get(uid).is_none() && gate::exists(&plugin.settings, uid));
        }
        let guest =
            members.iter().position(|member| member.role() == Role::Guest).map(|position| members.remove(position));
        Ok(Snapshot {
            owners: members,
            guest,
            on_gpu: listed.iter().map(|process| (process.pid, process.bytes)).collect(),
            has_strangers: strangers_bytes >= LEAST_OF_STRANGERS,
            free_bytes: if has_unknown_claim { 0 } else { gpu.map_or(Ok(0), |gpu| gpu.free_bytes())? },
            is_paused,
        })
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.owners.iter().chain(&self.guest)
    }

    /// Whether a process of an owner or of the guest has this PID, and has started CUDA through its gate.
    pub fn is_of_a_member(&self, pid: u32) -> bool {
        self.members().flat_map(Member::pids).any(|own| own == pid)
    }

    pub fn side(&self, role: Role) -> &[Member] {
        match role {
            Role::Owner => &self.owners,
            Role::Guest => self.guest.as_slice(),
        }
    }
}
