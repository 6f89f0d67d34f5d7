//! The smaller slice and share that would have covered a pod's peak.

use std::fmt;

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
        let ways =
            self.share.iter().map(|it| format!("share {it}")).chain(self.slice.iter().map(|it| format!("slice {it}")));
        f.write_str(&Vec::from_iter(ways).join(" or "))
    }
}

/// A share can use all of the GPU's compute, so only its memory must cover the peak. A slice's compute must too.
pub fn than(gpu: &Gpu, it: &Activity) -> Option<Smaller> {
    let (needed, has) = (with_headroom(it.peak_memory_mib), gpu.memory_of(it.device.part).min(gpu.usable_mib));
    let offers_shares = gpu.offers_shares(Strategy::Mps)
        || gpu.offers_shares(Strategy::TimeSlicing)
        || gpu.profile_of(it.device.part).is_some();
    let share = Some(needed.div_ceil(1024).max(1) * 1024).filter(|&mib| mib < has && offers_shares);
    let slice = gpu.mig.as_ref().filter(|_| gpu.uses.contains(&Use::Mig)).and_then(|mig| {
        let now = gpu.profile_of(it.device.part).map_or(mig.compute_slices(), |it| it.compute_slices);
        let compute = (now * it.peak_utilization.unwrap_or(100)).div_ceil(100);
        let covering = mig
            .profiles
            .iter()
            .filter(|it| it.compute_slices >= compute && (needed..has).contains(&it.capacity.memory_mib));
        covering
            .filter(|it| it.compute_slices < mig.compute_slices())
            .min_by_key(|it| (it.memory_slices, it.compute_slices, it.capacity.ofa_engines))
    });
    (share.is_some() || slice.is_some())
        .then(|| Smaller { share: share.map(memory), slice: slice.map(|it| it.name.clone()) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tessera_api::fixtures::h100_node;

    use super::*;

    fn advice(part: &str, peak_mib: u32, peak_use: u32) -> String {
        let gpu = &h100_node("n", 1).gpus[0];
        let it = json!({"namespace": "", "pod": "", "claim": "", "device": format!("{}{part}", gpu.name), "memoryMiB": 0,
            "peakMemoryMiB": peak_mib, "peakUtilization": peak_use, "watchedSeconds": 1});
        than(gpu, &serde_json::from_value(it).unwrap()).map(|it| it.to_string()).unwrap_or_default()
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
