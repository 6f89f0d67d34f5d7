//! Says why no MIG slice can be made on a node whose GPUs have MIG.
//!
//! The messages go into what waiting pods are told, so they name no node. A setting that someone chose is no warning.

use tessera_api::device_id::Part;
use tessera_api::gpunode::{CHECK_MIG, Check, Gpu, Use};
use tessera_api::mig::Mig;

use super::{Entry, Inventory, MIG_SWITCH_BACKOFF, Policy};
use crate::host::nvml::Virtualization;

/// A reason that is no warning, since it comes from a setting or from the hardware.
fn chosen(message: &str, fix: &str) -> Check {
    Check { fix: fix.into(), ..Check::ok(CHECK_MIG, message) }
}

/// The setting that leaves MIG out of the uses of `gpu`.
fn not_allowed(gpu: &Gpu, policy: &Policy) -> Check {
    let fix = match policy.spec.gpus.iter().rfind(|wish| wish.names(gpu)) {
        Some(wish) if wish.exclude => {
            return chosen(
                "the GPU is excluded, so no slices are made",
                "remove exclude from spec.gpus of the GpuNode",
            );
        }
        Some(wish) if wish.uses.is_some() => "add MIG to the GPU's uses in spec.gpus of the GpuNode",
        _ if policy.spec.uses.is_some() => "add MIG to spec.uses of the GpuNode",
        _ => "add MIG to the Helm value gpus.uses",
    };
    chosen("MIG is not among the GPU's allowed uses, so no slices are made", fix)
}

impl Entry {
    /// Why the GPU, whose MIG state is `mig`, cannot have the use `MIG`.
    fn why_impossible(&self, mig: &Mig, policy: &Policy) -> Check {
        match self.observed.virtualization {
            Virtualization::Guest => chosen(
                "the GPU is a vGPU, on which Tessera makes no slices",
                "pass a whole GPU through to this virtual machine",
            ),
            Virtualization::Host => chosen(
                "the GPU is under NVIDIA's vGPU manager, so no slices are made",
                "install NVIDIA's data center driver in its place",
            ),
            Virtualization::None if self.observed.gpu.usable_mib == 0 => chosen(
                "the driver reports no memory for the GPU, so it is offered only whole",
                "see what `nvidia-smi -q -d MEMORY` says on the node",
            ),
            Virtualization::None if policy.read_only && mig.enabled => chosen(
                "hardware.readOnly keeps Tessera from making slices, so it offers only those that an administrator made",
                "set the Helm value hardware.readOnly to false, or make the slices with nvidia-smi",
            ),
            Virtualization::None if policy.read_only => chosen(
                "the GPU has MIG off, and hardware.readOnly keeps Tessera from switching it or making slices",
                "set the Helm value hardware.readOnly to false, or switch MIG on and make the slices with nvidia-smi",
            ),
            Virtualization::None if self.observed.switches_mig_live && self.has_failed_mig_switch() => Check::warning(
                CHECK_MIG,
                "the GPU has MIG off, and switching it on failed a short while ago",
                format!(
                    "stop the programs that have the GPU open; slices are offered again within {} minutes",
                    MIG_SWITCH_BACKOFF.as_secs() / 60
                ),
            ),
            Virtualization::None => chosen(
                "the GPU has MIG off, and this model needs a reset to switch it on",
                "drain the GPU, run `nvidia-smi -mig 1` for it, and reset it",
            ),
        }
    }

    /// Why no slice can be made on the GPU, if none can.
    fn why_no_slices(&self, mig: &Mig, policy: &Policy) -> Option<Check> {
        let gpu = &self.observed.gpu;
        if !policy.spec.allowed(gpu, policy.default_uses).contains(&Use::Mig) {
            return Some(not_allowed(gpu, policy));
        }
        if !self.is_possible(policy, Use::Mig) {
            return Some(self.why_impossible(mig, policy));
        }
        let parts = Gpu { uses: vec![Use::Mig], ..gpu.clone() }.offered_parts();
        if parts.iter().any(|part| matches!(part, Part::Slice { .. })) {
            None
        } else if mig.instances.is_empty() {
            let fix = "see what `nvidia-smi mig -lgip` lists on the node";
            Some(Check::warning(CHECK_MIG, "the driver lists no MIG profiles for the GPU", fix))
        } else {
            Some(chosen(
                "slices that an administrator made fill the GPU, so no others can be made",
                "destroy those that are not needed with nvidia-smi",
            ))
        }
    }
}

impl Inventory {
    /// Each reason once, or none if a slice can be made on any GPU. A GPU that does not answer is not judged.
    pub fn why_no_slices(&self, policy: &Policy) -> Vec<Check> {
        let mut checks = Vec::new();
        for entry in self.gpus.values().filter(|entry| entry.why_unresponsive.is_none()) {
            let Some(mig) = &entry.observed.gpu.mig else { continue };
            let Some(check) = entry.why_no_slices(mig, policy) else { return Vec::new() };
            if !checks.contains(&check) {
                checks.push(check);
            }
        }
        checks
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use tessera_api::fixtures;
    use tessera_api::gpunode::{GpuNodeSpec, GpuWish, Level};
    use tessera_api::mig::StaticInstance;

    use super::*;
    use crate::host::nvml::Observed;

    /// The checks of a node with two H100s, both changed in the same way.
    fn checks(spec: &GpuNodeSpec, read_only: bool, change: impl Fn(&mut Entry)) -> Vec<Check> {
        let mut inventory = Inventory::default();
        for gpu in fixtures::h100_node("n", 2).gpus {
            let observed = Observed { gpu, switches_mig_live: true, ..Default::default() };
            let mut entry = Entry { observed, ..Default::default() };
            change(&mut entry);
            inventory.gpus.insert(entry.observed.gpu.name.clone(), entry);
        }
        inventory.why_no_slices(&crate::state::inventory::tests::policy(spec, read_only))
    }

    fn mig(entry: &mut Entry) -> &mut Mig {
        entry.observed.gpu.mig.as_mut().unwrap()
    }

    #[test]
    fn a_gpu_with_no_memory_figure_is_not_said_to_need_a_reset() {
        let found = checks(&GpuNodeSpec::default(), false, |entry| entry.observed.gpu.usable_mib = 0);
        assert!(found.len() == 1 && found[0].message.contains("reports no memory"), "{found:?}");
    }

    #[test]
    fn each_reason_is_told_once_with_its_fix() {
        let plain = GpuNodeSpec::default();
        let whole = GpuNodeSpec { uses: Some(vec![Use::Whole]), ..Default::default() };
        let filled = |entry: &mut Entry| {
            mig(entry).enabled = true;
            mig(entry).instances.push(StaticInstance::default());
        };
        let failed = |entry: &mut Entry| entry.mig_switch_failed = Some(Instant::now());
        let guest = |entry: &mut Entry| entry.observed.virtualization = Virtualization::Guest;
        let ampere = |entry: &mut Entry| entry.observed.switches_mig_live = false;
        for (found, level, message, fix) in [
            (checks(&plain, true, |_| ()), Level::Ok, "MIG off, and hardware.readOnly", "readOnly to false"),
            (checks(&plain, true, filled), Level::Ok, "only those that an administrator made", "readOnly to false"),
            (checks(&whole, false, |_| ()), Level::Ok, "allowed uses", "spec.uses"),
            (checks(&plain, false, ampere), Level::Ok, "needs a reset", "-mig 1"),
            (checks(&plain, false, guest), Level::Ok, "is a vGPU", "whole GPU"),
            (checks(&plain, false, filled), Level::Ok, "fill the GPU", "destroy"),
            (checks(&plain, false, failed), Level::Warning, "switching it on failed", "10 minutes"),
        ] {
            let [check] = &found[..] else { panic!("{found:?}") };
            assert!(check.level == level && check.message.contains(message) && check.fix.contains(fix), "{check:?}");
        }
    }

    #[test]
    fn nothing_is_said_where_slices_can_be_made_or_there_is_no_mig() {
        let one_excluded = vec![GpuWish { gpu: "GPU-n-0".into(), uses: None, exclude: true }];
        assert_eq!(checks(&GpuNodeSpec::default(), false, |_| ()), []);
        assert_eq!(checks(&GpuNodeSpec { gpus: one_excluded, ..Default::default() }, false, |_| ()), []);
        assert_eq!(checks(&GpuNodeSpec::default(), true, |entry| entry.observed.gpu.mig = None), []);
    }
}
