//! What a filter has against a node, and the words for it. They name no object outside the pod's namespace.

use std::fmt;

use tessera_allocator::Reason;
use tessera_allocator::pod::Shortage;
use tessera_api::quantity::format_bytes;

use crate::cache::pod::{HostPort, Spread};
use crate::explanation::{Obstacle, Outlook};
use crate::object::Key;
use crate::snapshot::Excess;

#[derive(Clone, Copy, Debug)]
pub enum Block<'a> {
    /// This ResourceClaim is allocated on other nodes.
    ClaimElsewhere(&'a Key),
    OtherDevicesMissing(&'a Key),
    OtherDevicesBusy(&'a Key),
    Short(Shortage),
    TooLittle {
        name: &'a str,
        wanted: i64,
        all: i64,
    },
    TooLittleFree {
        name: &'a str,
        wanted: i64,
        free: i64,
    },
    PortTaken(&'a HostPort),
    VolumeClaimMissing(&'a Key),
    VolumeClaimUnbound(&'a Key),
    VolumeClaimUnusable(&'a Key, &'static str),
    VolumeClaimInUse(&'a Key),
    VolumeElsewhere(&'a Key),
    VolumeBeingMade(&'a Key),
    NoVolume(&'a Key),
    DiskInUse(&'a str),
    TooManyVolumes {
        driver: &'a str,
        limit: usize,
        fits_alone: bool,
    },
    NoSpreadLabel(&'a str),
    Skew {
        spread: &'a Spread,
        domain: &'a str,
        count: i32,
        lowest: i32,
    },
    TooFewDomains {
        spread: &'a Spread,
        domains: usize,
    },
    UnreachableDomain {
        spread: &'a Spread,
        domain: &'a str,
    },
    /// These hold the topology key.
    NoAffinityLabel(&'a str),
    FarFromPods(&'a str),
    NearUnwantedPod(&'a str),
    Unwelcome(&'a str),
    NoPodToJoin,
    OverBudget(Excess<'a>),
}

impl Block<'_> {
    pub fn obstacle(&self) -> Obstacle {
        use Block::*;
        match self {
            ClaimElsewhere(_) => Obstacle::Gpus(Reason::NodeExcluded),
            Short(_) => Obstacle::Gpus(Reason::NoCpuOrMemory),
            OtherDevicesMissing(_) | OtherDevicesBusy(_) => Obstacle::OtherDevices,
            TooLittle { .. } | TooLittleFree { .. } => Obstacle::NoResource,
            PortTaken(_) => Obstacle::HostPort,
            VolumeClaimMissing(_) | VolumeClaimUnbound(_) | VolumeClaimUnusable(..) | VolumeClaimInUse(_) => {
                Obstacle::Volume
            }
            VolumeElsewhere(_) | VolumeBeingMade(_) | NoVolume(_) | DiskInUse(_) | TooManyVolumes { .. } => {
                Obstacle::Volume
            }
            NoSpreadLabel(_) | Skew { .. } | TooFewDomains { .. } | UnreachableDomain { .. } => {
                Obstacle::TopologySpread
            }
            NoAffinityLabel(_) | FarFromPods(_) | NoPodToJoin => Obstacle::PodAffinity,
            NearUnwantedPod(_) | Unwelcome(_) => Obstacle::PodAntiAffinity,
            OverBudget(_) => Obstacle::Budget,
        }
    }

    pub fn outlook(&self) -> Outlook {
        use Block::*;
        match self {
            ClaimElsewhere(_) | OtherDevicesMissing(_) | TooLittle { .. } | VolumeElsewhere(_) => {
                Outlook::Never("change the pod or the nodes")
            }
            TooManyVolumes { fits_alone: false, .. } => Outlook::Never("use fewer volumes"),
            NoSpreadLabel(_) | NoAffinityLabel(_) => Outlook::Never("correct the topologyKey, or label the nodes"),
            TooFewDomains { .. } => Outlook::OnlyIf("a pod that the spread counts ends, or another domain appears"),
            UnreachableDomain { .. } => {
                Outlook::OnlyIf("a pod that the spread counts ends, or a node there comes to suit this one")
            }
            VolumeClaimMissing(_) => Outlook::Never("create the claim, or correct its name"),
            VolumeClaimUnusable(..) => Outlook::Never("make the claim anew"),
            VolumeClaimUnbound(_) | NoVolume(_) => Outlook::OnlyIf("a volume is made for the claim"),
            NoPodToJoin => Outlook::OnlyIf("such a pod starts"),
            FarFromPods(_) => Outlook::OnlyIf("such a pod starts there"),
            OtherDevicesBusy(_) | Short(_) | TooLittleFree { .. } | PortTaken(_) | VolumeClaimInUse(_) => {
                Outlook::Helps
            }
            VolumeBeingMade(_) | DiskInUse(_) | TooManyVolumes { .. } | Skew { .. } => Outlook::Helps,
            NearUnwantedPod(_) | Unwelcome(_) => Outlook::Helps,
            OverBudget(excess) if excess.can_pass() => Outlook::Helps,
            OverBudget(Excess::Limit { .. }) => {
                Outlook::Never("ask for less, or ask an administrator for a higher limit")
            }
            OverBudget(Excess::Guarantees { .. }) => Outlook::Never("ask an administrator for a GpuBudget"),
        }
    }

    /// What to do about it, where that is not its obstacle's usual next step.
    pub fn fix(&self) -> Option<&'static str> {
        match (self, self.outlook()) {
            (Block::TooFewDomains { .. }, _) => Some("lower minDomains, or add nodes"),
            (Block::UnreachableDomain { .. }, _) => Some(
                "if that domain has no GPUs, give the pod a nodeSelector for GPU nodes or set nodeTaintsPolicy to Honor",
            ),
            (_, Outlook::Never(fix)) => Some(fix),
            (_, Outlook::OnlyIf(_) | Outlook::Helps) => None,
        }
    }

    /// Whether its words follow a node's name.
    pub fn is_about_node(&self) -> bool {
        use Block::*;
        !matches!(
            self,
            VolumeClaimMissing(_)
                | VolumeClaimUnbound(_)
                | VolumeClaimUnusable(..)
                | VolumeClaimInUse(_)
                | TooFewDomains { .. }
                | UnreachableDomain { .. }
                | NoPodToJoin
                | OverBudget(_)
        )
    }
}

fn amount(resource: &str, units: i64) -> String {
    let is_in_bytes = resource == "ephemeral-storage" || resource.starts_with("hugepages-");
    if is_in_bytes && units > 0 { format_bytes(units as u64) } else { units.to_string() }
}

impl fmt::Display for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Block::*;
        let pvc = |key: &Key| format!("PersistentVolumeClaim {}", key.name());
        match *self {
            ClaimElsewhere(claim) => write!(f, "cannot reach the devices that claim {} has already", claim.name()),
            OtherDevicesMissing(claim) => write!(f, "has too few devices that match claim {}", claim.name()),
            OtherDevicesBusy(claim) => write!(f, "has too few free devices for claim {}", claim.name()),
            Short(shortage) => write!(f, "has the GPUs but {shortage}, since a pod that is preempting needs the rest"),
            TooLittle { name, wanted, all } => {
                write!(
                    f,
                    "has {} of the {} of {name} requested, even when empty",
                    amount(name, all),
                    amount(name, wanted)
                )
            }
            TooLittleFree { name, wanted, free } => {
                write!(f, "has {} free of the {} of {name} requested", amount(name, free), amount(name, wanted))
            }
            PortTaken(port) => write!(f, "has a pod on host port {}/{}", port.port, port.protocol),
            VolumeClaimMissing(claim) => write!(f, "there is no {}", pvc(claim)),
            VolumeClaimUnbound(claim) => write!(f, "{} is not bound yet", pvc(claim)),
            VolumeClaimUnusable(claim, why) => write!(f, "{} {why}", pvc(claim)),
            VolumeClaimInUse(claim) => write!(f, "{} is ReadWriteOncePod, and another pod has it", pvc(claim)),
            VolumeElsewhere(claim) => write!(f, "cannot reach the volume of {}", pvc(claim)),
            VolumeBeingMade(claim) => write!(f, "is not where the volume of {} is being made", pvc(claim)),
            NoVolume(claim) => write!(f, "has no available volume for {}, and none can be made there", pvc(claim)),
            DiskInUse(disk) => write!(f, "has a pod that uses the disk {disk}"),
            TooManyVolumes { driver, limit, .. } => write!(f, "would pass its limit of {limit} volumes of {driver}"),
            NoSpreadLabel(key) => write!(f, "lacks the label {key}, which the pod's topology spread constraint names"),
            Skew { spread, domain, count, lowest } => write!(
                f,
                "would break the topology spread over {}: {domain} has {count} of the pods, the emptiest has {lowest}, and maxSkew is {}",
                spread.topology_key, spread.max_skew
            ),
            TooFewDomains { spread, domains } => write!(
                f,
                "the topology spread over {} has minDomains {}, and the nodes have only {domains} values of that label",
                spread.topology_key, spread.min_domains
            ),
            UnreachableDomain { spread, domain } => write!(
                f,
                "the topology spread over {} needs the next pod in {domain}, where no node could run it",
                spread.topology_key
            ),
            NoAffinityLabel(key) => write!(f, "lacks the label {key}, which the pod's affinity names"),
            FarFromPods(key) => write!(f, "shares its {key} with no pod that the pod's affinity asks for"),
            NearUnwantedPod(key) => write!(f, "shares its {key} with a pod that the pod's anti-affinity rules out"),
            Unwelcome(key) => write!(f, "shares its {key} with a pod whose anti-affinity rules this one out"),
            NoPodToJoin => f.write_str("no pod that matches the pod's affinity has a node"),
            OverBudget(excess) => excess.fmt(f),
        }
    }
}
