//! Calls the plugin as the kubelet does, on claims that are allocated by hand. It serves where a pod's start-up
//! would hide what is measured, or where the kubelet's retries would take minutes.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tessera_api::names::DRIVER;
use tessera_kubelet_plugin::kubelet::SOCKET;
use tessera_kubelet_plugin::kubelet::dra::dra_plugin_client::DraPluginClient;
use tessera_kubelet_plugin::kubelet::dra::{Claim, NodePrepareResourcesRequest, NodeUnprepareResourcesRequest};
use tonic::transport::Channel;

use crate::cluster::local::Local;
use crate::cluster::{Cluster, items, text};
use crate::workloads::{collection, path};

/// Creates a claim and allocates `device` of `node` to it.
pub fn allocate(cluster: &Cluster, name: &str, node: &str, devices: &Value, device: &str) -> anyhow::Result<Value> {
    cluster.api.create(
        &collection("resourceclaims", name),
        &json!({"metadata": {"name": name}, "spec": {"devices": devices}}),
    )?;
    let config = Value::from_iter(
        items(&devices["config"]).iter().map(|entry| json!({"source": "FromClaim", "opaque": entry["opaque"]})),
    );
    let results = json!([{"request": "gpu", "driver": DRIVER, "pool": node, "device": device}]);
    let allocation =
        json!({"devices": {"results": results, "config": config}, "allocationTimestamp": "2026-01-01T00:00:00Z"});
    cluster
        .api
        .patch(&format!("{}/status", path("resourceclaims", name)), &json!({"status": {"allocation": allocation}}))
}

/// The device names of the first node's GPUs.
pub fn gpu_names(cluster: &Cluster) -> anyhow::Result<Vec<String>> {
    Ok(items(&cluster.gpu_node(cluster.node())?["gpus"]).iter().map(|gpu| text(&gpu["name"]).into()).collect())
}

#[derive(Clone)]
pub struct Kubelet(DraPluginClient<Channel>);

fn claim_reference(claim: &Value) -> Vec<Claim> {
    let field = |name: &str| text(&claim["metadata"][name]).to_owned();
    vec![Claim { namespace: field("namespace"), uid: field("uid"), name: field("name") }]
}

impl Kubelet {
    pub fn connect(cluster: &Cluster) -> anyhow::Result<Kubelet> {
        let socket = Local::find(&cluster.machine)?.file(&cluster.plugin_dir()).join(SOCKET);
        Ok(Kubelet(cluster.api.runtime.block_on(DraPluginClient::connect(format!("unix://{}", socket.display())))?))
    }

    pub async fn prepare(mut self, claim: &Value) -> anyhow::Result<()> {
        let answer =
            self.0.node_prepare_resources(NodePrepareResourcesRequest { claims: claim_reference(claim) }).await?;
        let answer = answer.into_inner().claims.into_values().next().context("no answer for the claim")?;
        ensure!(answer.error.is_empty() && !answer.devices.is_empty(), "{}", answer.error);
        Ok(())
    }

    pub async fn unprepare(mut self, claim: &Value) -> anyhow::Result<()> {
        let answer =
            self.0.node_unprepare_resources(NodeUnprepareResourcesRequest { claims: claim_reference(claim) }).await?;
        let answer = answer.into_inner().claims.into_values().next().context("no answer for the claim")?;
        ensure!(answer.error.is_empty(), "{}", answer.error);
        Ok(())
    }
}
