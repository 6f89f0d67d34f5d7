//! Lays a pod's containers out over claims, so that init containers reuse the devices of those that follow them.
//!
//! For each kind, the pod's devices stand in a row. Sidecars and app containers take one stretch after another. An
//! init container's stretch starts after the sidecars that are running by then, and is free again afterwards. The row
//! is cut wherever a stretch starts or ends, and each piece is one claim.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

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
        for ask in &self.claims {
            ask.charge(&mut amounts);
        }
        amounts
    }
}

/// What one container asks for.
struct ContainerAsks {
    /// Whether it runs until the pod ends, as sidecars and app containers do.
    keeps_running: bool,
    asks: Vec<Ask>,
}

/// The pod's devices of one kind.
#[derive(Default)]
struct Row {
    /// How many the containers that keep running have taken so far.
    taken: u32,
    /// Where stretches start or end.
    cuts: BTreeSet<u32>,
}

/// The part of a row that one container uses.
struct Stretch {
    container: usize,
    /// Names the row.
    unit: Ask,
    range: Range<u32>,
}

/// Whether an init container that asks for `small` can use the share `large` instead.
fn covers(large: &Ask, small: &Ask) -> bool {
    let Kind::Share(has, compute) = &large.kind else { return false };
    let Kind::Share(wants, wanted_compute) = &small.kind else { return false };
    let comparable = matches!(has, Memory::Mib(_)) == matches!(wants, Memory::Mib(_));
    large.count == small.count && comparable && has >= wants && (*compute == 0 || compute >= wanted_compute)
}

/// The least share that can serve `share`'s container, and an init container that asks for `init`.
fn widened(share: &Ask, init: &Ask) -> Option<Ask> {
    let Kind::Share(has, compute) = &share.kind else { return None };
    let Kind::Share(wants, wanted_compute) = &init.kind else { return None };
    let compute = if *compute == 0 { 0 } else { *compute.max(wanted_compute) };
    let wider = Ask { kind: Kind::Share(*has.max(wants), compute), count: share.count };
    (covers(&wider, share) && covers(&wider, init)).then_some(wider)
}

/// A share that grows for one init container may be that of another, so all shares grow before any is chosen.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Grow,
    Choose,
}

/// Has an init container that asks for `share` use one of `others`, which grows if it must. Failing that, it uses their
/// whole GPUs.
fn reuse_share(share: &mut Ask, others: &mut [&mut Ask], pass: Pass) {
    if let Some(large) = others.iter().find(|other| covers(other, share)) {
        if pass == Pass::Choose {
            *share = Ask::clone(large);
        }
        return;
    }
    let largest = others.iter_mut().rev().filter(|other| widened(other, share).is_some()).max();
    if let Some(largest) = largest
        && let Some(wider) = widened(largest, share)
    {
        **largest = wider;
    } else if others.iter().any(|other| other.kind == Kind::Whole && other.count >= share.count) {
        share.kind = Kind::Whole;
    }
}

/// Has each init container use the devices of the containers that follow it in place of its own shares.
fn reuse_shares(containers: &mut [ContainerAsks], first_app: usize) {
    for pass in [Pass::Grow, Pass::Choose] {
        for position in (0..first_app).rev() {
            let (earlier, later) = containers.split_at_mut(position + 1);
            let init = &mut earlier[position];
            if init.keeps_running {
                continue;
            }
            // An app container's share comes first. A sidecar that starts later has no use for its own yet, either.
            let (inits, apps) = later.split_at_mut(first_app - position - 1);
            let followers = apps.iter_mut().chain(inits.iter_mut().rev());
            let mut others = Vec::from_iter(followers.flat_map(|container| &mut container.asks));
            for share in init.asks.iter_mut().filter(|ask| matches!(ask.kind, Kind::Share(..))) {
                reuse_share(share, &mut others, pass);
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
    for (index, container) in spec.init_containers.iter().flatten().enumerate() {
        let asks = read::asks(&format!("{path}.initContainers[{index}]"), container, replicas)?;
        containers.push(ContainerAsks { keeps_running: container.restart_policy.as_deref() == Some("Always"), asks });
    }
    let first_app = containers.len();
    for (index, container) in spec.containers.iter().enumerate() {
        let asks = read::asks(&format!("{path}.containers[{index}]"), container, replicas)?;
        containers.push(ContainerAsks { keeps_running: true, asks });
    }
    reuse_shares(&mut containers, first_app);
    Ok(lay_out(&containers))
}

/// Gives each ask a stretch of its row, and cuts the rows into claims.
fn lay_out(containers: &[ContainerAsks]) -> Plan {
    let mut rows: BTreeMap<Ask, Row> = BTreeMap::new();
    let mut stretches = Vec::new();
    for (position, container) in containers.iter().enumerate() {
        for ask in &container.asks {
            let (unit, length) = measure(ask);
            let row = rows.entry(unit.clone()).or_default();
            let range = row.taken..row.taken + length;
            row.cuts.extend([range.start, range.end]);
            if container.keeps_running {
                row.taken = range.end;
            }
            stretches.push(Stretch { container: position, unit, range });
        }
    }
    let mut plan = Plan { claims: Vec::new(), users: vec![Vec::new(); containers.len()] };
    for (unit, Row { cuts, .. }) in rows {
        for (start, end) in cuts.iter().zip(cuts.iter().skip(1)) {
            for stretch in stretches.iter().filter(|stretch| stretch.unit == unit && stretch.range.contains(start)) {
                plan.users[stretch.container].push(plan.claims.len());
            }
            plan.claims.push(Ask { kind: unit.kind.clone(), count: unit.count * (end - start) });
        }
    }
    plan
}
