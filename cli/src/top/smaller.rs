//! The smaller slice and share that would have covered a pod's peak.

use std::fmt;
use std::ops::Range;

use serde::Serialize;
use tessera_api::activity::Activity;
use tessera_api::device_id::Strategy;
use tessera_api::gpunode::{Gpu, Use};

use crate::output::memory;

/// Peaks are sampled, so a tenth is added for what came between two samples.
fn with_headroom(mib: u32) -> u32 {
    mib + mib / 10
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Smaller {
    /// The memory of a share.
    share: Option<String>,
    /// A MIG profile.
    slice: Option<String>,
}

impl fmt::Display for Smaller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = self.share.iter().map(|memory| format!("share {memory}"));
        let slice = self.slice.iter().map(|profile| format!("slice {profile}"));
        f.write_str(&Vec::from_iter(share.chain(slice)).join(" or "))
    }
}

/// A share can use all of the GPU's compute, so only its memory must cover the peak.
fn smaller_share(gpu: &Gpu, activity: &Activity, useful_mib: &Range<u32>) -> Option<String> {
    let offers_shares = gpu.offers_shares(Strategy::Mps)
        || gpu.offers_shares(Strategy::TimeSlicing)
        || gpu.profile_of(activity.device.part).is_some();
    let mib = useful_mib.start.div_ceil(1024).max(1) * 1024;
    if offers_shares && mib < useful_mib.end { Some(memory(mib)) } else { None }
}

/// A slice must cover the peak of compute too.
fn smaller_slice(gpu: &Gpu, activity: &Activity, useful_mib: &Range<u32>) -> Option<String> {
    if !gpu.uses.contains(&Use::Mig) {
        return None;
    }
    let mig = gpu.mig.as_ref()?;
    let held_compute =
        gpu.profile_of(activity.device.part).map_or(mig.compute_slices(), |profile| profile.compute_slices);
    let needed_compute = (held_compute * activity.peak_utilization.unwrap_or(100)).div_ceil(100);
    let useful_compute = needed_compute..mig.compute_slices();
    let covering = mig.profiles.iter().filter(|profile| {
        useful_compute.contains(&profile.compute_slices) && useful_mib.contains(&profile.capacity.memory_mib)
    });
    let smallest =
        covering.min_by_key(|profile| (profile.memory_slices, profile.compute_slices, profile.capacity.ofa_engines))?;
    Some(smallest.name.clone())
}

/// What would have covered the pod's peak with less memory than it has.
pub fn than(gpu: &Gpu, activity: &Activity) -> Option<Smaller> {
    let needed_mib = with_headroom(activity.peak_memory_mib);
    let held_mib = gpu.memory_of(activity.device.part).min(gpu.usable_mib);
    let useful_mib = needed_mib..held_mib;
    let share = smaller_share(gpu, activity, &useful_mib);
    let slice = smaller_slice(gpu, activity, &useful_mib);
    if share.is_none() && slice.is_none() { None } else { Some(Smaller { share, slice }) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tessera_api::fixtures::h100_node;

    use super::*;

    fn advice(part: &str, peak_mib: u32, peak_use: u32) -> String {
        let gpu = &h100_node("n", 1).gpus[0];
        let activity = json!({"namespace": "", "pod": "", "claim": "", "device": format!("{}{part}", gpu.name), "memoryMiB": 0,
            "peakMemoryMiB": peak_mib, "peakUtilization": peak_use, "watchedSeconds": 1});
        than(gpu, &serde_json::from_value(activity).unwrap()).map(|smaller| smaller.to_string()).unwrap_or_default()
    }

    #[test]
    fn the_advice_covers_the_peak_and_is_smaller() {
        assert_eq!(advice("", 3000, 10), "share 4Gi or slice 1g.10gb");
        assert_eq!(advice("", 9500, 10), "share 11Gi or slice 1g.20gb");
        assert_eq!(advice("", 3000, 40), "share 4Gi or slice 3g.40gb");
        assert_eq!(advice("", 3000, 100), "share 4Gi");
        assert_eq!(advice("-mig-3g40gb-9-4", 0, 30), "share 1Gi or slice 1g.10gb");
        assert_eq!([advice("", 75_000, 10), advice("-mps-4096-0", 3500, 10)], ["", ""]);
    }
}
