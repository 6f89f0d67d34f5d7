//! What the plugin knows of the node's GPUs, and what it may offer of them.

mod findings;
mod no_slices;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tessera_api::gpunode::{CORDONED, Check, Gpu, GpuNodeSpec, MAX_GPUS, Use};

use crate::host::mps::MpsSupport;
use crate::host::nvml::{COMPUTE_DEFAULT, Observed, Virtualization};
use crate::record::{ClaimUid, Record};
use crate::state::unclaimed::Unclaimed;

/// How long only the current MIG mode is offered after a switch failed.
const MIG_SWITCH_BACKOFF: Duration = Duration::from_secs(600);
/// How long a release may keep failing before other claims stop waiting for it.
const RELEASE_PATIENCE: Duration = Duration::from_secs(30);
/// The first compute capability at which an MPS server takes clients of several users.
const MPS_CAPABILITY: u32 = 7;

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub observed: Observed,
    /// Why the GPU does not answer now.
    pub why_unresponsive: Option<String>,
    pub mig_switch_failed: Option<Instant>,
    pub has_mps_fault: bool,
    /// Memory that no claim accounts for, once two looks in a row have found some.
    pub unclaimed: Option<Unclaimed>,
    /// Whether the last look found some. A process that is ending can look so for a moment.
    pub had_unclaimed: bool,
}

/// A release in which a step keeps failing.
pub struct FailedRelease {
    pub since: Instant,
    pub record: Record,
    pub error: String,
}

impl FailedRelease {
    fn is_overdue(&self) -> bool {
        self.since.elapsed() >= RELEASE_PATIENCE
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Monitoring {
    #[default]
    Running,
    /// The plugin has let go of all GPUs, so that a drained one can be reset.
    Paused,
}

#[derive(Default)]
pub struct Inventory {
    /// By device name.
    pub gpus: BTreeMap<String, Entry>,
    /// Whether the first look for the driver and its GPUs is over.
    pub scanned: bool,
    /// Whether the node is cordoned, in which case an idle plugin lets go of the driver.
    pub cordoned: bool,
    /// The claims whose settings this run of the plugin has applied.
    pub converged: BTreeSet<ClaimUid>,
    /// The GPUs that the `GpuNode` cordons, by any of their names.
    pub cordon: Vec<String>,
    /// When `kubectl gpu drain` last emptied one of them.
    pub drained_at: Option<Timestamp>,
    pub monitoring: Monitoring,
    /// The GPUs that have a fault in the last status, for whatever cause.
    pub reported_faulty: BTreeSet<String>,
    /// The GPUs whose uses in the last status lack time-slicing, and that are therefore never lent.
    pub never_lent: BTreeSet<String>,
    /// Why each GPU that the driver lists and that is not in `gpus` could not be described.
    pub undescribed: BTreeMap<String, String>,
    pub failed_releases: BTreeMap<ClaimUid, FailedRelease>,
    /// The last step that a release had to leave out on some GPUs, and when.
    pub left_behind: BTreeMap<Vec<String>, (String, Instant)>,
}

/// What limits the uses of all of the node's GPUs.
pub struct Policy<'a> {
    pub spec: &'a GpuNodeSpec,
    /// The uses of a GPU for which the `GpuNode` names none.
    pub default_uses: &'a [Use],
    pub read_only: bool,
    pub mps: MpsSupport,
    /// The unclaimed memory from which a GPU takes no new claims. With 0 it always does.
    pub occupied_mib: u32,
}

impl Entry {
    /// Whether a switch of the MIG mode failed a short while ago.
    fn has_failed_mig_switch(&self) -> bool {
        self.mig_switch_failed.is_some_and(|when| when.elapsed() < MIG_SWITCH_BACKOFF)
    }

    pub fn supports_mps(&self) -> bool {
        let major = self.observed.gpu.compute_capability.split('.').next().and_then(|major| major.parse().ok());
        major >= Some(MPS_CAPABILITY)
    }

    /// Whether the GPU is in this MIG mode, or can be switched to it.
    fn can_have_mig_mode(&self, enabled: bool, policy: &Policy) -> bool {
        match &self.observed.gpu.mig {
            Some(mig) if mig.enabled == enabled => true,
            Some(mig) => {
                self.observed.switches_mig_live
                    && !policy.read_only
                    && !self.has_failed_mig_switch()
                    && mig.instances.is_empty()
            }
            None => !enabled,
        }
    }

    /// Whether the use works without a reset, and without a change where none is allowed.
    fn is_possible(&self, policy: &Policy, gpu_use: Use) -> bool {
        let Observed { gpu, compute_mode, virtualization, obstacles, .. } = &self.observed;
        let can_have_mig_off = self.can_have_mig_mode(false, policy);
        match gpu_use {
            Use::Vfio | Use::Vgpu => {
                !policy.read_only && can_have_mig_off && obstacles.iter().all(|(barred, _)| *barred != gpu_use)
            }
            _ if *virtualization != Virtualization::None => {
                *virtualization == Virtualization::Guest && gpu_use == Use::Whole
            }
            Use::Whole => can_have_mig_off,
            // A slice or a share is a part of the GPU's memory, so that must be known.
            Use::Mig | Use::Mps | Use::TimeSlicing if gpu.usable_mib == 0 => false,
            Use::Mig => self.can_have_mig_mode(true, policy) && !policy.read_only,
            Use::Mps => {
                can_have_mig_off && policy.mps == MpsSupport::Full && self.supports_mps() && !self.has_mps_fault
            }
            Use::TimeSlicing => {
                let needs_other_mode = compute_mode.is_some_and(|mode| mode != COMPUTE_DEFAULT);
                can_have_mig_off && !(policy.read_only && needs_other_mode)
            }
        }
    }
}

/// Numbers each set of GPUs that NVLink connects after the position of its first member.
fn nvlink_groups(gpus: &[&Observed]) -> Vec<Option<u32>> {
    let are_linked = |gpu: &Observed, peer: &Observed| {
        (gpu.on_nvswitch && peer.on_nvswitch) || gpu.nvlink_peers.contains(&peer.gpu.pci_bus_id)
    };
    let mut groups: Vec<usize> = (0..gpus.len()).collect();
    for gpu in 0..gpus.len() {
        for peer in (0..gpus.len()).filter(|&peer| are_linked(gpus[gpu], gpus[peer])) {
            let low = groups[gpu].min(groups[peer]);
            let high = groups[gpu].max(groups[peer]);
            for group in groups.iter_mut().filter(|group| **group == high) {
                *group = low;
            }
        }
    }
    let shared = |group: &usize| groups.iter().filter(|other| *other == group).count() > 1;
    groups.iter().map(|group| shared(group).then_some(*group as u32)).collect()
}

impl Inventory {
    /// Whether the claim's release has been failing for so long that nothing waits for it any more.
    pub fn is_stuck(&self, claim: &ClaimUid) -> bool {
        self.failed_releases.get(claim).is_some_and(FailedRelease::is_overdue)
    }

    /// A host of vGPUs has no CUDA.
    pub fn has_cuda(&self) -> bool {
        self.gpus.values().any(|entry| entry.observed.virtualization != Virtualization::Host)
    }

    pub fn is_paused(&self) -> bool {
        self.monitoring == Monitoring::Paused
    }

    /// Whether the plugin reads this GPU now, and the GPU answers.
    pub fn is_answering(&self, gpu: &str) -> bool {
        !self.is_paused() && self.gpus.get(gpu).is_some_and(|entry| entry.why_unresponsive.is_none())
    }

    pub fn cordoned_gpus(&self) -> BTreeSet<String> {
        let gpus = self.gpus.values().map(|entry| &entry.observed.gpu);
        gpus.filter(|gpu| self.cordon.iter().any(|id| gpu.answers_to(id))).map(|gpu| gpu.name.clone()).collect()
    }

    /// The GPUs as the `GpuNode` reports them. `mark` gives a GPU's standing fault.
    pub fn report(&self, policy: &Policy, mark: impl Fn(&str) -> Option<String>) -> Vec<Gpu> {
        let entries: Vec<&Entry> = self.gpus.values().take(MAX_GPUS).collect();
        let groups = nvlink_groups(&entries.iter().map(|entry| &entry.observed).collect::<Vec<_>>());
        let report = |(entry, nvlink_group): (&Entry, Option<u32>)| {
            let gpu = &entry.observed.gpu;
            let allowed = policy.spec.allowed(gpu, policy.default_uses);
            let mut unhealthy = mark(&gpu.name).or_else(|| entry.why_unresponsive.clone());
            if unhealthy.is_none() && policy.spec.cordoned.iter().any(|id| gpu.answers_to(id)) {
                unhealthy = Some(CORDONED.into());
            }
            let is_offered = |gpu_use: &Use| allowed.contains(gpu_use) && entry.is_possible(policy, *gpu_use);
            let mut reported = Gpu {
                nvlink_group,
                uses: Use::ALL.into_iter().filter(is_offered).collect(),
                offers_instances: allowed.contains(&Use::Mig),
                unhealthy,
                ..gpu.clone()
            };
            self.withhold(entry, policy, &mut reported);
            reported
        };
        entries.into_iter().zip(groups).map(report).collect()
    }

    /// The NVLink clique of the node. There is none if its GPUs are in different ones.
    pub fn clique(&self) -> Option<String> {
        let cliques = BTreeSet::from_iter(self.gpus.values().filter_map(|entry| entry.observed.clique.as_ref()));
        if cliques.len() == 1 { cliques.into_iter().next().cloned() } else { None }
    }

    /// Why GPUs are not offered to virtual machines where they should be, each reason once.
    pub fn obstacles(&self, policy: &Policy) -> Vec<Check> {
        let mut checks: Vec<Check> = Vec::new();
        for Observed { gpu, obstacles, virtualization, .. } in self.gpus.values().map(|entry| &entry.observed) {
            let allowed = policy.spec.allowed(gpu, policy.default_uses);
            let relevant = obstacles.iter().filter(|(barred, _)| allowed.contains(barred));
            let mut of_gpu = Vec::from_iter(relevant.map(|(_, check)| check.clone()));
            if *virtualization == Virtualization::Host && !allowed.is_empty() && !allowed.contains(&Use::Vgpu) {
                of_gpu.push(Check::warning(
                    "vgpu",
                    "the node runs NVIDIA's vGPU manager, which has no CUDA",
                    "add VGPU to the Helm value gpus.uses",
                ));
            }
            for check in of_gpu {
                if !checks.contains(&check) {
                    checks.push(check);
                }
            }
        }
        checks
    }
}

/// One line on how many GPUs are offered and what is amiss.
pub fn summary(gpus: &[Gpu], undescribed: &BTreeMap<String, String>, spec: &GpuNodeSpec) -> String {
    let offers = |gpu: &&Gpu| gpu.unhealthy.is_none() && !gpu.is_excluded();
    let mut line = format!("{} of {} GPUs offered", gpus.iter().filter(offers).count(), gpus.len() + undescribed.len());
    for (gpu, why) in gpus.iter().filter_map(|gpu| Some((&gpu.name, gpu.unhealthy.as_ref()?))).chain(undescribed) {
        line += &format!("; {gpu}: {why}");
    }
    for (index, _) in spec.gpus.iter().enumerate().filter(|(_, wish)| !gpus.iter().any(|gpu| wish.names(gpu))) {
        line += &format!("; spec.gpus[{index}].gpu matches no GPU, use a name, uuid or pciBusID from status.gpus");
    }
    line
}

#[cfg(test)]
pub mod tests {
    use tessera_api::fixtures;
    use tessera_api::mig::StaticInstance;

    use super::*;

    /// A node with one H100.
    pub fn h100() -> Inventory {
        let gpu = fixtures::h100_node("n", 1).gpus.remove(0);
        let name = gpu.name.clone();
        let observed = Observed { gpu, switches_mig_live: true, ..Default::default() };
        Inventory { gpus: [(name, Entry { observed, ..Default::default() })].into(), ..Default::default() }
    }

    pub fn policy(spec: &GpuNodeSpec, read_only: bool) -> Policy<'_> {
        Policy { spec, default_uses: &Use::CONTAINERS, read_only, mps: MpsSupport::Full, occupied_mib: 1024 }
    }

    fn uses(read_only: bool, change: impl Fn(&mut Entry)) -> Vec<Use> {
        let mut inventory = h100();
        for entry in inventory.gpus.values_mut() {
            change(entry);
        }
        inventory.report(&policy(&GpuNodeSpec::default(), read_only), |_| None).remove(0).uses
    }

    #[test]
    fn shares_need_a_memory_figure_and_mps_needs_volta_and_a_sound_server() {
        let no_mps = [Use::Whole, Use::Mig, Use::TimeSlicing];
        assert_eq!(uses(false, |entry| entry.observed.gpu.usable_mib = 0), [Use::Whole]);
        assert_eq!(uses(false, |entry| entry.observed.gpu.compute_capability = "6.1".into()), no_mps);
        assert_eq!(uses(false, |entry| entry.observed.gpu.compute_capability = "12.0".into()), Use::CONTAINERS);
        assert_eq!(uses(false, |entry| entry.has_mps_fault = true), no_mps);
    }

    #[test]
    fn only_what_works_without_a_reset_is_offered() {
        let no_mig = [Use::Whole, Use::Mps, Use::TimeSlicing];
        let mig_on = |entry: &mut Entry| entry.observed.gpu.mig.as_mut().unwrap().enabled = true;
        assert_eq!(uses(false, |_| ()), Use::CONTAINERS);
        assert_eq!(uses(false, mig_on), Use::CONTAINERS);
        assert_eq!(uses(true, |_| ()), no_mig);
        assert_eq!(uses(true, mig_on), []);
        assert_eq!(uses(false, |entry| entry.observed.gpu.mig = None), no_mig);
        assert_eq!(uses(false, |entry| entry.observed.switches_mig_live = false), no_mig);
        assert_eq!(uses(false, |entry| entry.mig_switch_failed = Some(Instant::now())), no_mig);
        assert_eq!(uses(false, |entry| entry.observed.virtualization = Virtualization::Guest), [Use::Whole]);
        assert_eq!(uses(false, |entry| entry.observed.virtualization = Virtualization::Host), []);
        let partitioned = |entry: &mut Entry| {
            mig_on(entry);
            entry.observed.gpu.mig.as_mut().unwrap().instances.push(StaticInstance::default());
        };
        assert_eq!(uses(false, partitioned), [Use::Mig]);
    }

    #[test]
    fn bridged_gpus_form_groups() {
        let gpu = |address: &str, peers: &[&str]| Observed {
            gpu: Gpu { pci_bus_id: address.into(), ..Default::default() },
            nvlink_peers: peers.iter().map(|&peer| peer.into()).collect(),
            ..Default::default()
        };
        let gpus = [gpu("a", &["c"]), gpu("b", &[]), gpu("c", &["a"]), gpu("d", &["e"]), gpu("e", &["d"])];
        assert_eq!(nvlink_groups(&gpus.each_ref()), [Some(0), None, Some(0), Some(3), Some(3)]);
    }
}
