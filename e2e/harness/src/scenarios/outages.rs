//! Writes that the API server refuses, and objects of the release that someone deleted.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::share;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, NAMESPACE};
use crate::machine::eventually;
use crate::workloads::{collection, path, pod};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_share_runs_however_its_json_is_spelt, "h100:2"),
        scenario!(a_refused_write_is_told_to_the_pod_and_tried_again, "h100:2"),
        scenario!(a_deleted_lease_is_made_again, "h100:2"),
        scenario!(a_deleted_certificate_is_made_again, "h100:2"),
    ]
}

fn small_share() -> Value {
    share(json!({"memory": "1Gi"}), &[])
}

/// The API server keeps `parameters` byte for byte, and takes a patch that spells them anew for a change of the spec.
fn create_claim_with_spaces(cluster: &Cluster, name: &str) -> Result<()> {
    let claim = json!({"metadata": {"name": name}, "spec": {"devices": small_share()}});
    let request = http::Request::post(collection("resourceclaims", name))
        .header("content-type", "application/json")
        .body(serde_json::to_vec_pretty(&claim)?)?;
    cluster.api.runtime.block_on(cluster.api.client.request_text(request))?;
    Ok(())
}

fn a_share_runs_however_its_json_is_spelt(cluster: &Cluster) -> Result<()> {
    create_claim_with_spaces(cluster, "admitted")?;
    cluster.without_controller(|| create_claim_with_spaces(cluster, "unseen"))?;
    let names = ["admitted", "unseen"];
    for name in names {
        cluster
            .api
            .create(&collection("pods", name), &pod(name, json!([{"name": "gpu", "resourceClaimName": name}])))?;
    }
    for name in names {
        ensure!(cluster.sees(name)?.len() == 1);
    }
    Ok(())
}

fn a_refused_write_is_told_to_the_pod_and_tried_again(cluster: &Cluster) -> Result<()> {
    let quota = format!("{NAMESPACE}/no-holders");
    cluster.set_quota(&quota, json!({"count/resourceclaims.resource.k8s.io": "0"}))?;
    eventually("the quota to refuse claims", || {
        let claim = json!({"metadata": {"name": "trial"}, "spec": {"devices": small_share()}});
        let made = cluster.api.create(&format!("{}?dryRun=All", collection("resourceclaims", &quota)), &claim);
        holds!(made.is_err_and(|error| format!("{error:#}").contains("exceeded quota")))
    })?;
    cluster.submit("share", &small_share())?;
    let message = cluster.hindered_by("share", "WriteRefused")?;
    ensure!(message.contains("exceeded quota: no-holders"), "{message}");
    cluster.api.delete(&path("resourcequotas", &quota))?;
    holds!(cluster.sees("share")?.len() == 1)
}

fn a_deleted_lease_is_made_again(cluster: &Cluster) -> Result<()> {
    cluster.api.delete(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/tessera-controller"))?;
    // The old leader could serve a pod in the moments before it notices.
    eventually("a new Lease with a holder", || cluster.leader())?;
    cluster.submit("share", &small_share())?;
    holds!(cluster.sees("share")?.len() == 1)
}

fn a_deleted_certificate_is_made_again(cluster: &Cluster) -> Result<()> {
    cluster.api.delete(&path("secrets", &format!("{NAMESPACE}/tessera-webhook-tls")))?;
    // That ends with a wait until the new replicas are ready and a pod gets the gate.
    cluster.without_controller(|| Ok(()))?;
    cluster.submit("share", &small_share())?;
    holds!(cluster.sees("share")?.len() == 1)
}
