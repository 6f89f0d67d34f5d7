//! Finds the nodes whose plugin has stopped renewing its Lease.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use tessera_api::names::LABEL_HEARTBEAT;

use crate::cluster::{Cluster, list};

/// Well over the controller's own limit, since this machine's clock may be off.
const EXPIRY_SECONDS: i64 = 120;

/// The heartbeat's node, if the heartbeat has expired.
pub fn expired_node(heartbeat: &Lease) -> Option<String> {
    let spec = heartbeat.spec.as_ref()?;
    let now = Timestamp::now().as_second();
    let has_expired = spec.renew_time.as_ref().is_none_or(|time| now - time.0.as_second() > EXPIRY_SECONDS);
    if has_expired { spec.holder_identity.clone() } else { None }
}

/// The nodes whose plugin has stopped reporting.
pub async fn expired_nodes(cluster: &Cluster) -> anyhow::Result<Vec<String>> {
    let heartbeats = ListParams::default().labels(LABEL_HEARTBEAT);
    list(&cluster.within(&cluster.own_namespace), heartbeats, |lease| expired_node(&lease)).await
}
