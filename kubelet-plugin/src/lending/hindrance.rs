//! Why a claim cannot be suspended. Each reason is told to its pod, and ends with the fix if there is one.

use std::time::Duration;

use tessera_api::device_id::Part;
use tessera_api::lending::FIRST_DRIVER;
use tessera_lending::{Call, Pace};

use super::gate::{MANAGED, Meter, SHARED, UNGUARDED};
use crate::host::cuda::checkpoint::{NOT_READY, NOT_SUPPORTED};
use crate::host::nvml::{COMPUTE_DEFAULT, Virtualization};
use crate::plugin::Plugin;
use crate::record::Record;
use crate::state::inventory::Inventory;

fn of_devices(record: &Record, driver_release: u32) -> Option<String> {
    let reason = match record.devices.as_slice() {
        [device] if device.admin_access => "it has admin access to a GPU of others",
        [device] if device.id.part.is_for_vm() => "its GPU belongs to a virtual machine",
        [device] if matches!(device.id.part, Part::Slice { .. } | Part::Static { .. }) => {
            "CUDA cannot suspend a process on a MIG slice; ask for a whole GPU, or a share with strategy TimeSlicing"
        }
        [device] if device.mps.is_some() => {
            "CUDA cannot suspend an MPS client; ask for a whole GPU, or a share with strategy TimeSlicing"
        }
        [_] if driver_release < FIRST_DRIVER => {
            return Some(format!(
                "driver {driver_release} cannot suspend a process; upgrade to {FIRST_DRIVER} or later"
            ));
        }
        [_] => return None,
        _ => "it has several GPUs, and only a pod with one can be suspended",
    };
    Some(reason.into())
}

/// What is known when the claim is prepared. Such a claim gets no gate.
pub fn of_claim(plugin: &Plugin, record: &Record) -> Option<String> {
    if !plugin.options.lend {
        return Some("lending is switched off; set the Helm value lending.enabled".into());
    }
    let driver = match plugin.driver() {
        Ok(driver) => driver,
        Err(error) => return Some(format!("{error:#}")),
    };
    let has_view = record.devices.iter().any(|device| device.view);
    let lacks_libraries = || driver.container_files.gated_view(has_view).err().map(|error| format!("{error:#}"));
    of_devices(record, driver.tools.driver_release()[0]).or_else(lacks_libraries)
}

/// What keeps a loan from starting on this GPU.
pub fn of_gpu(inventory: &Inventory, gpu: &str) -> Option<String> {
    let entry = inventory.gpus.get(gpu)?;
    let reason = if entry.observed.virtualization != Virtualization::None {
        "its GPU is a vGPU, on which suspending has not been tried"
    } else if entry.observed.compute_mode.is_some_and(|mode| mode != COMPUTE_DEFAULT) {
        "the GPU's compute mode admits no second process; set it to Default"
    } else if inventory.never_lent.contains(gpu) {
        "the GPU's uses lack TimeSlicing; add it to the Helm value gpus.uses or to the GpuNode"
    } else if inventory.cordoned_gpus().contains(gpu) {
        "the GPU is cordoned"
    } else {
        return of_strangers(inventory, gpu);
    };
    Some(reason.into())
}

/// A stranger is a process on the GPU that has no claim.
pub fn of_strangers(inventory: &Inventory, gpu: &str) -> Option<String> {
    let reason =
        "a process with no claim is on the GPU, and could take the room for its return; `kubectl gpu status` names it";
    if inventory.gpus.get(gpu)?.unclaimed.is_some() { Some(reason.into()) } else { None }
}

/// What its processes have done.
pub fn of_processes(meters: &[Meter], has_strays: bool, has_stopped: bool) -> Option<String> {
    let marks = meters.iter().fold(0, |all, meter| all | meter.marks);
    let reason = if marks & MANAGED != 0 {
        "it uses managed memory, which CUDA cannot suspend; use ordinary device memory"
    } else if marks & SHARED != 0 {
        "it shares GPU memory with another process or device, which would not survive; use no CUDA IPC or interop"
    } else if has_strays || marks & UNGUARDED != 0 {
        "one of its processes uses the GPU other than through the node's libcuda, as graphics or an image's own copy does"
    } else if has_stopped {
        "a signal or a debugger has stopped one of its processes; let it go on"
    } else {
        return None;
    };
    Some(reason.into())
}

/// An owner that calls just as it is being suspended waits for both moves, and may fail its probes meanwhile.
pub fn of_liveness(tolerated_seconds: Option<u64>, sizes: impl Iterator<Item = u64>, pace: Pace) -> Option<String> {
    let both_ways = |bytes| pace.time_for(Call::Checkpoint, bytes) + pace.time_for(Call::Restore, bytes);
    let needed = sizes.map(both_ways).sum::<Duration>().as_secs().next_multiple_of(10);
    if needed <= tolerated_seconds? {
        return None;
    }
    Some(format!(
        "a return can take {needed} s, in which its liveness probe could have it killed; raise livenessProbe.failureThreshold or periodSeconds to cover that"
    ))
}

pub fn of_refusal(call: Call, status: u32) -> String {
    match status {
        NOT_READY => "its kernels were still running when it was to be suspended".into(),
        NOT_SUPPORTED => "CUDA does not support suspending it, as with managed memory".into(),
        _ => format!("cuCheckpointProcess{call:?} gave error {status}; see the node's kernel log"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prepare::planned;
    use crate::state::inventory::tests::h100;

    fn says(hindrance: Option<String>, words: &str) -> bool {
        hindrance.is_some_and(|reason| reason.contains(words))
    }

    #[test]
    fn only_one_whole_gpu_or_time_sliced_share_on_a_recent_driver_can_be_suspended() {
        let of = |part, release| of_devices(&planned('a', "one", part, false), release);
        assert_eq!([of("", 580), of("-timeslice-1024-0", 590)], [None, None]);
        assert!(says(of("", 575), "upgrade to 580"));
        assert!(says(of("-mps-1024-0", 580), "MPS"));
        assert!(says(of("-mig-3g40gb-9-4", 580), "MIG"));
        assert!(says(of("-vfio", 580), "virtual machine"));
        let mut two = planned('a', "one", "", false);
        two.devices.push(two.devices[0].clone());
        assert!(says(of_devices(&two, 580), "several GPUs"));
    }

    #[test]
    fn a_gpu_that_is_not_for_time_slicing_or_has_a_stranger_is_not_lent() {
        let gpu = h100().gpus.into_keys().next().unwrap();
        assert_eq!(of_gpu(&h100(), &gpu), None);
        assert!(says(of_gpu(&Inventory { never_lent: [gpu.clone()].into(), ..h100() }, &gpu), "TimeSlicing"));
        assert!(says(of_gpu(&Inventory { cordon: vec![gpu.clone()], ..h100() }, &gpu), "cordoned"));
        let mut occupied = h100();
        for entry in occupied.gpus.values_mut() {
            entry.unclaimed = Some(Default::default());
        }
        assert!(says(of_gpu(&occupied, &gpu), "no claim"));
    }

    #[test]
    fn what_a_process_has_done_can_rule_it_out() {
        let marked = |marks| of_processes(&[Meter::default(), Meter { marks, ..Default::default() }], false, false);
        assert_eq!(marked(1), None);
        assert!(says(marked(MANAGED), "managed") && says(marked(SHARED), "IPC") && says(marked(UNGUARDED), "libcuda"));
        assert!(says(of_processes(&[], true, false), "libcuda") && says(of_processes(&[], false, true), "stopped"));
    }

    #[test]
    fn a_probe_must_outlast_both_moves() {
        let with = |seconds| of_liveness(seconds, [40 << 30].into_iter(), Pace::default());
        assert!(says(with(Some(21)), "can take 40 s"));
        assert_eq!([with(Some(40)), with(None)], [None, None]);
    }
}
