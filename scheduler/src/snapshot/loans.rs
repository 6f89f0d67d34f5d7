//! Where a guest can go, and where one keeps ordinary pods out.

use std::collections::BTreeMap;
use std::sync::Arc;

use tessera_allocator::{GpuSet, Node};
use tessera_api::device_id::Part;

use super::HeldPart;
use crate::cache::claims::Tenure;
use crate::changes::Changes;

/// By node. A node that has no such GPU is left out.
#[derive(Default)]
pub struct Loans {
    pub lendable: BTreeMap<Arc<str>, GpuSet>,
    pub lent: BTreeMap<Arc<str>, GpuSet>,
    /// The GPUs that have a guest, and no owner of the whole GPU.
    pub exposed: BTreeMap<Arc<str>, GpuSet>,
}

/// Returns whether the node has a GPU that it did not have.
fn set(by_node: &mut BTreeMap<Arc<str>, GpuSet>, node: &Arc<str>, gpus: GpuSet) -> bool {
    let before = if gpus == 0 { by_node.remove(node) } else { by_node.insert(node.clone(), gpus) };
    gpus & !before.unwrap_or(0) != 0
}

impl Loans {
    pub fn sync_node(
        &mut self,
        name: &Arc<str>,
        node: Option<&Node>,
        held: &[HeldPart],
        can_be_lent: impl Fn(&str) -> bool,
    ) -> Changes {
        let gpus = node.iter().flat_map(|node| node.gpus()).enumerate();
        let lendable = gpus.filter(|(_, gpu)| can_be_lent(&gpu.name)).fold(0, |set, (position, _)| set | 1 << position);
        let whole = |tenure| {
            let parts = held.iter().filter(|held| held.tenure == tenure && held.part == Part::Whole);
            parts.fold(0, |set: GpuSet, held| set | 1 << held.gpu)
        };
        let has_more_lendable = set(&mut self.lendable, name, lendable);
        set(&mut self.lent, name, whole(Tenure::Lent));
        let has_more_exposed = set(&mut self.exposed, name, whole(Tenure::Lent) & !whole(Tenure::Own));
        if has_more_lendable || has_more_exposed { Changes::ROOM } else { Changes::empty() }
    }

    pub fn is_exposed(&self, node: &str, gpu: usize) -> bool {
        self.exposed.get(node).is_some_and(|gpus| gpus & 1 << gpu != 0)
    }
}
