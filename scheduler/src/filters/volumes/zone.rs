//! VolumeZone: a node must be in the zone and region that a volume's labels name.

use tessera_allocator::pod::ZONE_LABEL;

use crate::cache::labels::Labelled;
use crate::cache::nodes::NodeInfo;
use crate::cache::storage::Volume;

const REGION: &str = "topology.kubernetes.io/region";
/// Each label of a volume, and the label that a node may have in its place.
const LABELS: [(&str, &str); 4] = [
    ("failure-domain.beta.kubernetes.io/zone", ZONE_LABEL),
    ("failure-domain.beta.kubernetes.io/region", REGION),
    (ZONE_LABEL, ZONE_LABEL),
    (REGION, REGION),
];

pub fn agrees(volume: &Volume, node: &NodeInfo) -> bool {
    let allows = |(key, other_key): &(&str, &str)| {
        let Some(listed) = volume.labels.label(key) else { return true };
        let own = node.label(key).or(node.label(other_key));
        listed.split("__").any(|value| Some(value.trim()) == own)
    };
    // A cluster in one zone need not label its nodes.
    LABELS.iter().all(allows) || LABELS.iter().all(|(key, _)| node.label(key).is_none())
}
