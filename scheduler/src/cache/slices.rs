//! The ResourceSlices of other drivers.

use std::sync::Arc;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::ResourceSlice;
use rustc_hash::{FxHashMap, FxHashSet};
use tessera_api::names::DRIVER;

use crate::index::Index;
use crate::object::Key;

pub struct ForeignSlice {
    pub driver: String,
    pub pool: String,
    pub pool_generation: i64,
    pub node: Option<Arc<str>>,
    pub node_selector: Option<NodeSelector>,
    /// Each in JSON. Most are never asked for, and this takes a tenth of the memory.
    pub devices: Vec<Box<str>>,
    /// The value of [`ForeignSlices::generation`] when it was stored.
    pub stored_at: u64,
}

#[derive(Default)]
pub struct ForeignSlices {
    pub by_key: FxHashMap<Key, ForeignSlice>,
    /// By node. Slices that are not tied to one node are under `None`.
    by_node: Index<Option<Arc<str>>, Key>,
    /// Slices of NVIDIA's driver, which has the same name as Tessera's and may serve other nodes.
    namesakes: FxHashSet<Key>,
    /// Grows with each change.
    pub generation: u64,
}

impl ForeignSlices {
    pub fn set(&mut self, key: &Key, slice: Option<&ResourceSlice>) {
        self.generation += 1;
        self.namesakes.remove(key);
        if let Some(old) = self.by_key.remove(key) {
            self.by_node.set(old.node, key, false);
        }
        let Some(ResourceSlice { spec, .. }) = slice else { return };
        if spec.driver == DRIVER {
            self.namesakes.insert(key.clone());
            return;
        }
        let slice = ForeignSlice {
            driver: spec.driver.clone(),
            pool: spec.pool.name.clone(),
            pool_generation: spec.pool.generation,
            node: spec.node_name.as_deref().filter(|name| !name.is_empty()).map(Arc::from),
            node_selector: spec.node_selector.clone(),
            devices: spec.devices.iter().flatten().map(|device| serde_json::json!(device).to_string().into()).collect(),
            stored_at: self.generation,
        };
        self.by_node.set(slice.node.clone(), key, true);
        self.by_key.insert(key.clone(), slice);
    }

    /// The slices that are the node's own or not tied to any node, without those of a pool's earlier generations.
    pub fn near(&self, node: &Arc<str>) -> Vec<(&Key, &ForeignSlice)> {
        let keys = self.by_node.get(&Some(node.clone())).chain(self.by_node.get(&None));
        let mut slices = Vec::from_iter(keys.filter_map(|key| self.by_key.get_key_value(key)));
        slices.sort_by_key(|(key, slice)| (&slice.driver, &slice.pool, -slice.pool_generation, *key));
        let pools = slices.chunk_by(|(_, left), (_, right)| left.driver == right.driver && left.pool == right.pool);
        let current =
            pools.flat_map(|pool| pool.iter().filter(|(_, slice)| slice.pool_generation == pool[0].1.pool_generation));
        current.copied().collect()
    }

    /// Whether some node's GPUs are published by another driver of Tessera's name.
    pub fn has_namesake(&self) -> bool {
        !self.namesakes.is_empty()
    }
}
