//! What keeps a GPU, or one of its uses, from being offered, and the checks that say so.

use std::time::Duration;

use tessera_api::config::quoted;
use tessera_api::device_id::Part;
use tessera_api::devices::in_words;
use tessera_api::gpunode::{
    CHECK_MPS, CHECK_PAUSED, CHECK_UNCLAIMED, CHECK_UNDESCRIBED, Check, Gpu, NO_FABRIC, OCCUPIED, Use,
};
use tessera_api::mig::StaticInstance;

use super::{Entry, FailedRelease, Inventory, Policy};
use crate::host::mps::MpsSupport;
use crate::host::nvml::Fabric;
use crate::state::unclaimed::Unclaimed;

/// For how long a setting that could not be put back is shown.
const LEFT_BEHIND_FOR: Duration = Duration::from_secs(3600);

impl Entry {
    /// The unclaimed memory, if it is enough to keep claims away.
    fn occupant(&self, policy: &Policy) -> Option<&Unclaimed> {
        self.unclaimed.as_ref().filter(|unclaimed| policy.occupied_mib > 0 && unclaimed.mib >= policy.occupied_mib)
    }

    fn unclaimed_check(&self, index: usize, policy: &Policy) -> Option<Check> {
        let unclaimed = self.unclaimed.as_ref()?;
        let holder = match &unclaimed.holder {
            Some((name, pid)) => format!("{} (PID {pid})", quoted(name)),
            None => "a process that the plugin cannot see".into(),
        };
        let message =
            format!("{} of GPU {index} is held with no claim, most of it by {holder}", in_words(unclaimed.mib));
        let withheld = match self.occupant(policy) {
            None => return Some(Check::ok(CHECK_UNCLAIMED, message)),
            Some(occupant) if occupant.starts.is_empty() => "the GPU",
            Some(_) => "its MIG instance",
        };
        let fix = "stop that process or give its pod a claim, or raise the Helm value gpus.occupiedMiB";
        Some(Check::warning(CHECK_UNCLAIMED, format!("{message}, so {withheld} takes no new claims"), fix))
    }

    fn mps_check(&self, index: usize) -> Option<Check> {
        if !self.has_mps_fault {
            return None;
        }
        let message = format!("the MPS server of GPU {index} has a fault, and takes no new shares");
        Some(Check::warning(CHECK_MPS, message, "see the plugin's log if that lasts more than a few seconds"))
    }

    fn fabric_check(&self, index: usize) -> Option<Check> {
        let state = match self.observed.fabric {
            Fabric::Absent | Fabric::Ready => return None,
            Fabric::Waiting => "has yet to register",
            Fabric::Failed => "has failed to register",
        };
        let message = format!("GPU {index} {state} with Fabric Manager, so CUDA cannot use it");
        Some(Check::warning("fabric", message, "start nvidia-fabricmanager on the node, in the driver's version"))
    }
}

impl Inventory {
    /// The parts of this GPU that are still taken by releases that have failed for long.
    fn stuck_parts<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = Part> {
        let stuck = self.failed_releases.values().filter(|failed| failed.is_overdue());
        stuck.flat_map(move |failed| failed.record.held_on(gpu)).map(|device| device.id.part)
    }

    /// Takes from what `gpu` offers whatever is occupied, cannot be freed, or cannot run CUDA.
    pub(super) fn withhold(&self, entry: &Entry, policy: &Policy, gpu: &mut Gpu) {
        let mut why = None;
        if entry.fabric_check(0).is_some() {
            // A virtual machine runs a driver and a Fabric Manager of its own.
            if gpu.uses.iter().all(|kind| Use::CONTAINERS.contains(kind)) {
                why = Some(NO_FABRIC);
            } else {
                gpu.uses.retain(|kind| !Use::CONTAINERS.contains(kind));
                gpu.offers_instances = false;
            }
        }
        if let Some(occupant) = entry.occupant(policy) {
            let instances = gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances);
            for instance in instances.filter(|instance| occupant.starts.contains(&instance.start)) {
                instance.devices.clear();
            }
            if occupant.starts.is_empty() {
                why = why.or(Some(OCCUPIED));
            }
        }
        for part in self.stuck_parts(&entry.observed.gpu.name) {
            match (part, &mut gpu.mig) {
                (Part::Slice { profile, start }, Some(mig)) => {
                    mig.instances.push(StaticInstance { profile_id: profile, start, devices: Vec::new() });
                    gpu.uses.retain(|kind| *kind == Use::Mig);
                }
                _ if part.is_for_vm() => why = Some("it could not be taken back from a virtual machine"),
                _ => {}
            }
        }
        if let Some(why) = why
            && (gpu.unhealthy.is_none() || (why != OCCUPIED && gpu.fault().is_none()))
        {
            gpu.unhealthy = Some(why.into());
        }
    }

    /// The checks about single GPUs, their releases and MPS.
    pub fn findings(&self, policy: &Policy) -> Vec<Check> {
        let mut checks = Vec::new();
        if self.is_paused() {
            let message = "the plugin keeps off this node's GPUs for a moment, so that a drained one can be reset";
            checks.push(Check::warning(CHECK_PAUSED, message, "reset that GPU now, and uncordon it"));
        }
        for (index, entry) in self.gpus.values().enumerate().filter(|(_, entry)| entry.why_unresponsive.is_none()) {
            checks.extend(entry.unclaimed_check(index, policy));
            checks.extend(entry.fabric_check(index));
            checks.extend(entry.mps_check(index));
        }
        for (gpu, error) in &self.undescribed {
            let fix = "run nvidia-smi on the node, and see its kernel log";
            checks.push(Check::warning(CHECK_UNDESCRIBED, format!("{gpu} is not offered: {error}"), fix));
        }
        for FailedRelease { error, .. } in self.failed_releases.values().filter(|failed| failed.is_overdue()) {
            let fix = "stop what still uses it, or reset the GPU; the plugin keeps trying";
            checks.push(Check::warning("release", format!("a claim's device cannot be freed: {error}"), fix));
        }
        for (error, _) in self.left_behind.values().filter(|(_, when)| when.elapsed() < LEFT_BEHIND_FOR) {
            let message = format!("a setting could not be put back after a claim: {error}");
            checks.push(Check::warning("release", message, "set it with nvidia-smi, if it matters"));
        }
        if policy.mps == MpsSupport::SingleUser
            && policy.spec.uses.as_deref().unwrap_or(policy.default_uses).contains(&Use::Mps)
        {
            let message = "this driver's MPS serves one user at a time, so no MPS shares are offered";
            checks.push(Check::warning(
                CHECK_MPS,
                message,
                "upgrade the driver, or ask for shares with strategy TimeSlicing",
            ));
        }
        checks
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use tessera_api::gpunode::{GpuNodeSpec, Level};
    use tessera_api::mig::MigDevice;

    use super::*;
    use crate::prepare::planned;
    use crate::state::inventory::tests::{h100, policy};

    fn report(default_uses: &[Use], change: impl FnOnce(&mut Entry)) -> (Gpu, Vec<Level>) {
        let mut inventory = h100();
        change(inventory.gpus.values_mut().next().unwrap());
        let spec = GpuNodeSpec::default();
        let policy = Policy { default_uses, ..policy(&spec, false) };
        let levels = inventory.findings(&policy).iter().map(|check| check.level).collect();
        (inventory.report(&policy, |_| None).remove(0), levels)
    }

    #[test]
    fn unclaimed_memory_is_told_and_keeps_claims_away_from_a_threshold_on() {
        let holding =
            |mib| report(&Use::CONTAINERS, |entry| entry.unclaimed = Some(Unclaimed { mib, ..Default::default() }));
        let (gpu, levels) = holding(960);
        assert_eq!((gpu.unhealthy, levels), (None, vec![Level::Ok]));
        let (gpu, levels) = holding(1024);
        assert_eq!((gpu.unhealthy.as_deref(), gpu.fault(), levels), (Some(OCCUPIED), None, vec![Level::Warning]));
    }

    #[test]
    fn an_occupied_mig_instance_leaves_the_others_on_offer() {
        let (gpu, _) = report(&Use::CONTAINERS, |entry| {
            let instance = |start| StaticInstance { profile_id: 9, start, devices: vec![MigDevice::default()] };
            let mig = entry.observed.gpu.mig.as_mut().unwrap();
            mig.enabled = true;
            mig.instances = vec![instance(0), instance(4)];
            entry.unclaimed = Some(Unclaimed { mib: 4096, holder: None, starts: [0].into() });
        });
        assert_eq!(
            (gpu.offered_parts(), gpu.unhealthy),
            (vec![Part::Static { profile: 9, start: 4, compute: 0 }], None)
        );
    }

    #[test]
    fn a_gpu_without_its_fabric_serves_only_virtual_machines() {
        let waiting = |entry: &mut Entry| entry.observed.fabric = Fabric::Waiting;
        assert_eq!(report(&Use::CONTAINERS, waiting).0.fault(), Some(NO_FABRIC));
        assert_eq!(report(&[Use::Whole, Use::Vfio], waiting).0.offered_parts(), [Part::Vfio]);
    }

    #[test]
    fn a_slice_that_cannot_be_destroyed_takes_only_its_own_room() {
        let mut inventory = h100();
        let record = planned('a', "one", "-mig-4g40gb-5-0", false);
        let since = Instant::now() - crate::state::inventory::RELEASE_PATIENCE;
        inventory.failed_releases.insert(record.uid.clone(), FailedRelease { since, record, error: "in use".into() });
        let gpu = inventory.report(&policy(&GpuNodeSpec::default(), false), |_| None).remove(0);
        let parts = gpu.offered_parts();
        assert!(
            !parts.is_empty() && parts.iter().all(|part| matches!(part, Part::Slice { start: 4.., .. })),
            "{parts:?}"
        );
    }
}
