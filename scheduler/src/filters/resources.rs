//! NodeResourcesFit, for what the allocator leaves out: ephemeral storage, huge pages, extended resources, and the room
//! that nominated pods need.

use super::{Block, Context};
use crate::cache::nodes::NodeInfo;

/// Every DeviceClass can be asked for as an extended resource with this prefix.
const CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

/// The pod's requests, but for those that the node lacks and that kube-scheduler then serves from a DeviceClass.
fn requests<'a>(context: Context<'a>, node: &NodeInfo) -> impl Iterator<Item = (&'a str, i64)> {
    let is_for_a_class = move |name: &str| {
        node.allocatable.other(name) == 0
            && (name.starts_with(CLASS_PREFIX)
                || context.cache.extended_resources.values().any(|served| served == name))
    };
    let all = context.pod.requests.others.iter().map(|(name, wanted)| (name.as_str(), *wanted));
    all.filter(move |(name, _)| !is_for_a_class(name))
}

/// Whether the node would have enough if it were empty.
pub fn check_size<'a>(context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
    match requests(context, node).find(|(name, wanted)| *wanted > node.allocatable.other(name)) {
        Some((name, wanted)) => Err(Block::TooLittle { name, wanted, all: node.allocatable.other(name) }),
        None => Ok(()),
    }
}

pub fn check_free<'a>(context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
    let requested = &context.pods.on(&node.name).requested;
    for (name, wanted) in requests(context, node) {
        let promised: i64 = context.nominated(node).map(|other| other.requests.other(name)).sum();
        let free = node.allocatable.other(name) - requested.other(name) - promised;
        if wanted > free {
            return Err(Block::TooLittleFree { name, wanted, free: free.max(0) });
        }
    }
    let taken = context.nominated(node).fold(requested.resources, |sum, other| sum + other.requests.resources);
    match (node.allocatable.resources - taken).lacks(context.pod.requests.resources) {
        Some(shortage) => Err(Block::Short(shortage)),
        None => Ok(()),
    }
}
