//! The Leases that kubelets would renew. Without them Kubernetes taints a hollow node after some 50 seconds.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::LABEL;
use crate::cluster::{Cluster, text};

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const PERIOD: Duration = Duration::from_secs(10);

fn renew_all(cluster: &Cluster) -> Result<()> {
    let leases = cluster.api.list(LEASES)?;
    for node in cluster.api.list(&format!("/api/v1/nodes?labelSelector={LABEL}"))? {
        let name = text(&node["metadata"]["name"]);
        let lease = json!({
            "metadata": {"name": name, "labels": {LABEL: "true"}},
            "spec": {"holderIdentity": name, "renewTime": MicroTime(Timestamp::now())},
        });
        if leases.iter().any(|known| known["metadata"]["name"] == name) {
            cluster.api.patch(&format!("{LEASES}/{name}"), &lease)?;
        } else {
            cluster.api.create(LEASES, &lease)?;
        }
    }
    Ok(())
}

fn renew_until(cluster: &Cluster, stopped: Receiver<()>) -> Result<()> {
    while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        renew_all(cluster)?;
    }
    Ok(())
}

/// Keeps all hollow nodes ready while `work` runs. It may add some, but must remove none.
pub fn with_heartbeats<T>(cluster: &Cluster, work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::thread::scope(|scope| {
        let (stop, stopped) = mpsc::channel();
        let renewing = scope.spawn(|| renew_until(cluster, stopped));
        let result = work();
        drop(stop);
        renewing.join().map_err(|panic| anyhow!("renewing the nodes' Leases panicked: {panic:?}"))??;
        result
    })
}
