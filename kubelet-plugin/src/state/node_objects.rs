//! What the API server has about this node. The task `publish` watches it, and `node_checks` reads it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;

/// Empty until the objects have been read.
#[derive(Clone, Default)]
pub struct NodeObjects {
    pub node: Option<Arc<Node>>,
    /// The names of the driver's ResourceSlices that Tessera did not publish.
    pub foreign_slices: Vec<String>,
}
