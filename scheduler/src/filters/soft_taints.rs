//! TaintToleration's score: taints with the effect `PreferNoSchedule`.

use tessera_allocator::pod::PREFERENCE;

use super::Context;
use crate::cache::nodes::NodeInfo;

/// kube-scheduler's weight for this score.
const WEIGHT: i32 = 3;

pub fn penalty(context: Context, node: &NodeInfo) -> i32 {
    let untolerated = node.soft_taints.iter().filter(|taint| !context.pending.rules.tolerates(taint));
    WEIGHT * PREFERENCE * untolerated.count().min(100) as i32
}
