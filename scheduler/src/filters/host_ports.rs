//! NodePorts: two pods cannot have the same port of a node.

use super::{Block, Context};
use crate::cache::nodes::NodeInfo;

pub fn check<'a>(context: Context<'a>, node: &NodeInfo) -> Result<(), Block<'a>> {
    for port in &context.pod.ports {
        if context.neighbours(node).flat_map(|other| &other.ports).any(|taken| taken.conflicts_with(port)) {
            return Err(Block::PortTaken(port));
        }
    }
    Ok(())
}
