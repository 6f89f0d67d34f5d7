//! Lays a pod's containers out over claims, so that init containers reuse the devices of those that follow them.
//!
//! For each kind, the pod's devices stand in a row. Sidecars and app containers take one stretch after another. An
//! init container's stretch starts after the sidecars that are running by then, and is free again afterwards. The row
//! is cut wherever a stretch starts or ends, and each piece is one claim.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::PodSpec;

use super::{Amounts, Ask, Kind, read};
use crate::config::{ConfigError, Memory};

/// The claims that stand for a pod's old resource names.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub claims: Vec<Ask>,
    /// For each init container and then each app container, the positions of its claims.
    pub users: Vec<Vec<usize>>,
}

impl Plan {
    /// What a quota is charged for the pod.
    pub fn amounts(&self) -> Amounts {
        let mut amounts = Amounts::new();
        self.claims.iter().for_each(|ask| ask.charge(&mut amounts));
        amounts
    }
}

/// Whether an init container that asks for `small` can use the share `large` instead.
fn covers(large: &Ask, small: &Ask) -> bool {
    let (Kind::Share(has, compute), Kind::Share(wants, wanted_compute)) = (&large.kind, &small.kind) else {
        return false;
    };
    let comparable = matches!(has, Memory::Mib(_)) == matches!(wants, Memory::Mib(_));
    large.count == small.count && comparable && has >= wants && (*compute == 0 || compute >= wanted_compute)
}

/// The least share that can serve `share`'s container, and an init container that asks for `init`.
fn widened(share: &Ask, init: &Ask) -> Option<Ask> {
    let (Kind::Share(has, compute), Kind::Share(wants, wanted_compute)) = (&share.kind, &init.kind) else {
        return None;
    };
    let compute = if *compute == 0 { 0 } else { *compute.max(wanted_compute) };
    let wider = Ask { kind: Kind::Share(*has.max(wants), compute), count: share.count };
    (covers(&wider, share) && covers(&wider, init)).then_some(wider)
}

/// Has each init container use a share of a container that follows it, which grows if it must. Failing that, it uses their
/// whole GPUs.
fn reuse_shares(containers: &mut [(bool, Vec<Ask>)], first_app: usize) {
    // A share that grows for one init container may be that of another, so the shares are chosen last.
    for chooses in [false, true] {
        for position in (0..first_app).rev() {
            let (earlier, later) = containers.split_at_mut(position + 1);
            let (stays, asks) = &mut earlier[position];
            for ask in asks.iter_mut().filter(|ask| !*stays && matches!(ask.kind, Kind::Share(..))) {
                // An app container's comes first. A sidecar that starts later has no use for its share yet, either.
                let (inits, apps) = later.split_at_mut(first_app - position - 1);
                let others = apps.iter_mut().chain(inits.iter_mut().rev());
                let mut others = Vec::from_iter(others.flat_map(|(_, asks)| asks));
                let has_whole = others.iter().any(|other| other.kind == Kind::Whole && other.count >= ask.count);
                if let Some(large) = others.iter().find(|large| covers(large, ask)) {
                    if chooses {
                        *ask = Ask::clone(large);
                    }
                } else if let Some(largest) =
                    others.iter_mut().rev().filter(|other| widened(other, ask).is_some()).max()
                    && let Some(wider) = widened(largest, ask)
                {
                    **largest = wider;
                } else if has_whole {
                    ask.kind = Kind::Whole;
                }
            }
        }
    }
}

/// The unit of an ask's row, and the length of its stretch. A container's shares stay in one claim, which is what
/// keeps them on different GPUs.
fn measure(ask: &Ask) -> (Ask, u32) {
    match ask.kind {
        Kind::Share(..) | Kind::Replica(_) => (ask.clone(), 1),
        Kind::Whole | Kind::Slice(_) => (Ask { count: 1, ..ask.clone() }, ask.count),
    }
}

/// The plan for a pod. Errors name their field below `path`, which leads to `spec`.
pub fn plan(path: &str, spec: &PodSpec, replicas: u32) -> Result<Plan, ConfigError> {
    let mut containers = Vec::new();
    for (index, it) in spec.init_containers.iter().flatten().enumerate() {
        let stays = it.restart_policy.as_deref() == Some("Always");
        containers.push((stays, read::asks(&format!("{path}.initContainers[{index}]"), it, replicas)?));
    }
    let first_app = containers.len();
    for (index, it) in spec.containers.iter().enumerate() {
        containers.push((true, read::asks(&format!("{path}.containers[{index}]"), it, replicas)?));
    }

    reuse_shares(&mut containers, first_app);

    let mut rows: BTreeMap<Ask, (u32, BTreeSet<u32>)> = BTreeMap::new();
    let mut stretches = Vec::new();
    for (container, (stays, asks)) in containers.iter().enumerate() {
        for ask in asks {
            let (unit, length) = measure(ask);
            let (taken, cuts) = rows.entry(unit.clone()).or_default();
            cuts.extend([*taken, *taken + length]);
            stretches.push((container, unit, *taken..*taken + length));
            *taken += if *stays { length } else { 0 };
        }
    }
    let mut plan = Plan { claims: Vec::new(), users: vec![Vec::new(); containers.len()] };
    for (unit, (_, cuts)) in rows {
        for (start, end) in cuts.iter().zip(cuts.iter().skip(1)) {
            for (container, ..) in stretches.iter().filter(|(_, of, stretch)| *of == unit && stretch.contains(start)) {
                plan.users[*container].push(plan.claims.len());
            }
            plan.claims.push(Ask { kind: unit.kind.clone(), count: unit.count * (end - start) });
        }
    }
    Ok(plan)
}
