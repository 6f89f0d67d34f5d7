//! The part of a reservation that says which pods are evicted for it, and on what grounds.

use std::sync::Arc;

use tessera_allocator::Placement;
use tessera_api::device_id::DeviceId;

use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::explanation::count_pods;
use crate::object::Version;
use crate::snapshot::Charge;

/// Why pods may be evicted for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grounds {
    /// The victims run on lent GPUs. Such pods also go on all other grounds but a move.
    Guests,
    /// The victims agree to it, and fit elsewhere.
    Move,
    /// The pod is within its team's guarantee, and the victims' teams have borrowed.
    Reclaim(Extent, DisruptionBudgets),
    Priority,
    /// Nobody is evicted. The victims are the pods whose end a gang waits for.
    Starving,
}

/// What may be taken from a team that has borrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    /// Any of its work, for as long as it keeps its guarantee.
    Surplus,
    /// The work that does not fit in its guarantee, even if only a part of that is borrowed.
    BorrowedWork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DisruptionBudgets {
    Heeded,
    Overridden,
}

impl Grounds {
    pub fn overrides_budgets(self) -> bool {
        matches!(self, Grounds::Reclaim(_, DisruptionBudgets::Overridden))
    }

    /// Such as `2 pods of a lower priority`.
    pub fn describe(self, victims: usize) -> String {
        let which = match self {
            Grounds::Guests => " on lent GPUs",
            Grounds::Move => " that can run elsewhere",
            Grounds::Reclaim(..) => " on borrowed GPUs",
            Grounds::Priority => " of a lower priority",
            Grounds::Starving => "",
        };
        count_pods(victims) + which
    }
}

/// How room is being made for a pod on one node.
#[derive(Clone)]
pub struct Plan {
    pub pod: Version,
    pub node: Arc<str>,
    pub grounds: Grounds,
    /// What the pod will get.
    pub devices: Vec<DeviceId>,
    /// What that will add to the accounts, once the freed claims are taken off.
    pub charges: Vec<Charge>,
    /// The pods that are evicted for it. There are none if pods that end anyway make enough room.
    pub victims: Vec<Version>,
    /// The UIDs of the claims that are to be freed.
    pub freed_claims: Vec<Arc<str>>,
}

impl Plan {
    /// With no victims yet.
    pub fn new(
        pod: &PodInfo,
        placement: &Placement,
        grounds: Grounds,
        freed_claims: Vec<Arc<str>>,
        cluster: &Cluster,
    ) -> Plan {
        let mut charges = cluster.snapshot.charges(pod.key().namespace(), placement);
        let freed =
            cluster.snapshot.pods.on(&placement.node).held.iter().filter(|held| freed_claims.contains(&held.claim));
        for mut freed in freed.filter_map(|held| held.charge.as_deref().copied()) {
            for charge in charges.iter_mut().filter(|charge| charge.account == freed.account) {
                let offset = charge.amount.min(freed.amount);
                charge.amount -= offset;
                freed.amount -= offset;
            }
        }
        Plan {
            pod: pod.version.clone(),
            node: placement.node.as_str().into(),
            grounds,
            devices: placement.picks.iter().filter(|pick| !pick.admin).map(|pick| placement.device_id(pick)).collect(),
            charges,
            victims: Vec::new(),
            freed_claims,
        }
    }
}
