//! Whether a pod's RAM can take what it has on the GPU. A suspended process keeps that as memory of its own, and would be
//! killed for going over its limit.

use std::collections::BTreeMap;

use crate::host::ram_census::{Census, Container};
use crate::record::Allowance;

const GIB: u64 = 1 << 30;

/// The RAM that so much GPU memory takes, with room for what the driver needs to move it and the program does meanwhile.
pub fn with_margin(gpu_bytes: u64) -> u64 {
    if gpu_bytes == 0 { 0 } else { gpu_bytes + gpu_bytes / 16 + GIB / 4 }
}

fn whose(allowance: &Allowance) -> String {
    allowance.container.as_ref().map_or("the pod".into(), |name| format!("container {name}"))
}

/// The memory of the containers under an allowance.
struct Usage {
    /// Their RAM.
    held_bytes: u64,
    /// What their processes have, or had, on the GPU.
    gpu_bytes: u64,
}

/// `sizes` has the GPU memory of the pod's processes, by PID.
fn usage(allowance: &Allowance, pod: &str, sizes: &BTreeMap<u32, u64>, census: &Census) -> Usage {
    // A container whose name is not known may be any of them.
    let is_covered = |container: &&Container| {
        allowance.container.is_none() || container.name.is_none() || container.name == allowance.container
    };
    let (covered, others): (Vec<_>, Vec<_>) =
        census.containers.iter().filter(|container| container.pod == pod).partition(is_covered);
    let own = sizes.iter().filter(|(pid, _)| !others.iter().any(|other| other.pids.contains(pid)));
    Usage {
        held_bytes: covered.iter().map(|container| container.held_bytes).sum(),
        gpu_bytes: own.map(|(_, bytes)| bytes).sum(),
    }
}

fn shortfall(allowance: &Allowance, Usage { held_bytes, gpu_bytes }: Usage) -> Option<String> {
    let needed = held_bytes + with_margin(gpu_bytes);
    let is_short = |amount: Option<u64>| gpu_bytes > 0 && amount.is_some_and(|bytes| bytes < needed);
    let mut fields = Vec::new();
    if is_short(allowance.request) {
        fields.push("resources.requests.memory");
    }
    if is_short(allowance.limit) {
        fields.push("resources.limits.memory");
    }
    if fields.is_empty() {
        return None;
    }
    let fields = fields.join(" and ");
    Some(format!(
        "its RAM could not hold its {}Gi of GPU memory; raise {fields} of {} to {}Gi",
        gpu_bytes.div_ceil(GIB),
        whose(allowance),
        needed.div_ceil(GIB)
    ))
}

/// `on_gpu` has what each of the pod's processes would move. `others_bytes` is what other pods are about to.
pub fn hindrance(
    pod: &str,
    allowances: &[Allowance],
    on_gpu: &BTreeMap<u32, u64>,
    others_bytes: u64,
    census: &Census,
) -> Option<String> {
    if let Some(reason) =
        allowances.iter().find_map(|allowance| shortfall(allowance, usage(allowance, pod, on_gpu, census)))
    {
        return Some(reason);
    }
    let Usage { held_bytes, gpu_bytes } = usage(&Allowance::default(), pod, on_gpu, census);
    if gpu_bytes == 0 || with_margin(gpu_bytes) + others_bytes <= census.available_bytes {
        return None;
    }
    Some(format!(
        "the node has too little free RAM for its {}Gi of GPU memory; set resources.requests.memory to {}Gi, and free RAM on the node",
        gpu_bytes.div_ceil(GIB),
        (held_bytes + with_margin(gpu_bytes)).div_ceil(GIB)
    ))
}

/// A suspended program can go on filling its RAM. Once half of the margin is used up, its GPU memory has to go back.
pub fn pressure(
    pod: &str,
    allowances: &[Allowance],
    suspended: &BTreeMap<u32, u64>,
    census: &Census,
) -> Option<String> {
    let half_margin = |gpu_bytes| (with_margin(gpu_bytes) - gpu_bytes) / 2;
    let is_tight = |allowance: &&Allowance| {
        let Usage { held_bytes, gpu_bytes } = usage(allowance, pod, suspended, census);
        gpu_bytes > 0 && allowance.limit.is_some_and(|limit| held_bytes + half_margin(gpu_bytes) > limit)
    };
    if let Some(tight) = allowances.iter().find(is_tight) {
        return Some(format!(
            "its RAM ran short while it was suspended; raise resources.limits.memory of {}",
            whose(tight)
        ));
    }
    if census.available_bytes < half_margin(suspended.values().sum()) {
        return Some("the node's RAM ran short while it was suspended".into());
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a process with 16Gi on the GPU, in a container that holds 2Gi, beside one that holds 1Gi.
    fn advice(stated: &[(Option<&str>, Option<u64>, Option<u64>)], available: u64, others: u64) -> Option<String> {
        let container = |name: &str, pid, gib| Container {
            pod: "p".into(),
            name: Some(name.into()),
            pids: vec![pid],
            held_bytes: gib * GIB,
        };
        let census = Census {
            containers: vec![container("main", 1, 2), container("side", 2, 1)],
            available_bytes: available * GIB,
        };
        let allowances = Vec::from_iter(stated.iter().map(|(container, request, limit)| Allowance {
            container: container.map(String::from),
            request: request.map(|gib| gib * GIB),
            limit: limit.map(|gib| gib * GIB),
        }));
        hindrance("p", &allowances, &[(1, 16 * GIB)].into(), others * GIB, &census)
    }

    #[test]
    fn the_advice_names_what_to_raise_and_is_enough() {
        let ends_with = |stated, words: &str| advice(&[stated], 100, 0).is_some_and(|advice| advice.ends_with(words));
        assert!(ends_with(
            (Some("main"), Some(19), Some(19)),
            "memory and resources.limits.memory of container main to 20Gi"
        ));
        assert!(ends_with(
            (Some("main"), Some(4), Some(64)),
            "raise resources.requests.memory of container main to 20Gi"
        ));
        assert!(ends_with((None, None, Some(20)), "raise resources.limits.memory of the pod to 21Gi"));
        assert_eq!(
            advice(
                &[(Some("main"), Some(20), Some(20)), (Some("side"), Some(1), Some(1)), (None, None, Some(21))],
                100,
                0
            ),
            None
        );
    }

    #[test]
    fn a_suspended_pod_whose_ram_fills_up_is_called_back() {
        let limit = [Allowance { container: None, request: None, limit: Some(20 * GIB) }];
        let with = |held_mib: u64, available_bytes| {
            let container = Container { pod: "p".into(), held_bytes: held_mib << 20, ..Default::default() };
            pressure("p", &limit, &[(1, 16 * GIB)].into(), &Census { containers: vec![container], available_bytes })
                .is_some()
        };
        assert_eq!([with(19_000, 9 * GIB), with(20_000, 9 * GIB), with(19_000, GIB / 2)], [false, true, true]);
    }

    #[test]
    fn the_node_must_have_room_beside_the_others_that_are_being_suspended() {
        assert_eq!(advice(&[], 18, 0), None);
        assert!(advice(&[], 17, 0).is_some() && advice(&[], 18, 1).is_some());
        assert!(advice(&[(Some("main"), Some(20), None)], 17, 0).is_some());
    }
}
