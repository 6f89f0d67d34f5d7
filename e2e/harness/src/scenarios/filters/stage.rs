//! Builds a generated cluster, and takes it away again.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_api::fixtures::h100_node;

use super::names::{NAMESPACES, name};
use super::nodes::{HOST, NIC_SPEEDS, Node};
use super::plan::Plan;
use super::pods::{self, Resident, State, full_name};
use super::storage::{self, ATTACHMENTS, CAPACITIES, CLASSES, CSI_NODES, DRIVERS};
use super::verdict::Comparison;
use crate::cluster::{Cluster, hollow, text};
use crate::images::WORKLOAD;
use crate::machine::eventually;
use crate::workloads::volumes::{self, VOLUMES};
use crate::workloads::{self, collection, nics, path};

const STORAGE: &str = "/apis/storage.k8s.io/v1";

pub fn create_namespaces(cluster: &Cluster) -> Result<()> {
    for (namespace, tier) in NAMESPACES {
        let labels = tier.map(|tier| json!({"tier": tier}));
        cluster.api.create("/api/v1/namespaces", &json!({"metadata": {"name": namespace, "labels": labels}}))?;
        for (template, devices) in pods::templates() {
            cluster.template(&format!("{namespace}/{template}"), &devices)?;
        }
        eventually("a service account", || cluster.api.get(&path("serviceaccounts", &format!("{namespace}/default"))))?;
    }
    Ok(())
}

pub fn remove_namespaces(cluster: &Cluster) -> Result<()> {
    for (namespace, _) in NAMESPACES {
        cluster.api.delete(&format!("/api/v1/namespaces/{namespace}"))?;
    }
    for (namespace, _) in NAMESPACES {
        let query = format!("/api/v1/namespaces?fieldSelector=metadata.name={namespace}");
        eventually(&format!("namespace {namespace} to go"), || holds!(cluster.api.list(&query)?.is_empty()))?;
    }
    Ok(())
}

fn create_storage_object(cluster: &Cluster, kind: &str, mut object: Value) -> Result<()> {
    object["metadata"]["labels"] = hollow::selector();
    cluster.api.create(&format!("{STORAGE}/{kind}"), &object)?;
    Ok(())
}

fn add_node(cluster: &Cluster, node: &Node) -> Result<()> {
    let created = hollow::create(cluster, node.object.clone())?;
    if node.gpus > 0 {
        hollow::publish_gpus(cluster, &created, &h100_node(&node.name, node.gpus))?;
    }
    if !node.nic_speeds.is_empty() {
        nics::publish(cluster, &node.name, &node.nic_speeds)?;
    }
    Ok(())
}

fn add_volumes(cluster: &Cluster, plan: &Plan) -> Result<()> {
    for volume in &plan.storage.volumes {
        cluster.api.create(VOLUMES, volume)?;
    }
    // A claim that Kubernetes sees before its volume is not looked at again for many seconds.
    eventually("the volumes to be available", || {
        holds!(cluster.api.list(VOLUMES)?.iter().all(|volume| volume["status"]["phase"] == "Available"))
    })?;
    for claim in &plan.storage.claims {
        cluster.api.create(&collection("persistentvolumeclaims", &full_name(claim)), claim)?;
    }
    for claim in plan.storage.claims.iter().filter(|claim| claim["spec"]["volumeName"].is_string()) {
        volumes::wait_until_bound(cluster, &full_name(claim))?;
    }
    Ok(())
}

fn add_resident(cluster: &Cluster, resident: &Resident) -> Result<()> {
    let name = full_name(&resident.pod);
    cluster.api.create(&collection("pods", &name), &resident.pod)?;
    let report =
        |status: Value| cluster.api.patch(&format!("{}/status", path("pods", &name)), &json!({"status": status}));
    match resident.state {
        State::Plain => {}
        // No kubelet ever confirms that it has ended.
        State::Terminating => cluster.end(&name)?,
        State::Succeeded => {
            report(json!({"phase": "Succeeded"}))?;
        }
        State::Shrinking => {
            let held = json!({"cpu": "6"});
            let container =
                json!({"name": "main", "image": WORKLOAD, "allocatedResources": held, "resources": {"requests": held}});
            report(json!({"phase": "Running", "containerStatuses": [container]}))?;
        }
    }
    Ok(())
}

pub fn build(cluster: &Cluster, plan: &Plan) -> Result<()> {
    // A probe that fits cannot show that drivers, limits and attachments were seen, since those only keep pods out.
    // So they are created first.
    for (kind, object) in &plan.storage.objects {
        create_storage_object(cluster, kind, object.clone())?;
    }
    for node in &plan.nodes {
        add_node(cluster, node)?;
    }
    add_volumes(cluster, plan)?;
    for resident in &plan.residents {
        add_resident(cluster, resident)?;
    }
    Ok(())
}

/// Adds one more node with its GPU and NIC, a class with its capacity, and a bound volume. Returns a pod that needs
/// them all.
fn add_markers(cluster: &Cluster, seed: u64) -> Result<Value> {
    let marker = name(seed, "marker");
    let namespace = NAMESPACES[0].0;
    hollow::add(cluster, &marker, &h100_node(&marker, 1))?;
    nics::publish(cluster, &marker, &NIC_SPEEDS[..1])?;
    create_storage_object(cluster, CLASSES, storage::class(&marker, &name(seed, "measured"), "WaitForFirstConsumer"))?;
    let capacity =
        json!({"metadata": {"name": marker}, "storageClassName": marker, "capacity": "1Gi", "nodeTopology": {}});
    create_storage_object(cluster, CAPACITIES, capacity)?;
    volumes::bind_local(cluster, &format!("{namespace}/{marker}"), &marker)?;

    let claims = json!([
        {"name": "gpu", "resourceClaimTemplateName": "gpus-1"},
        {"name": "nic", "resourceClaimTemplateName": format!("nics-1-{}", NIC_SPEEDS[0])},
    ]);
    let scratch = json!({"volumeClaimTemplate": {"spec": storage::claim_spec(&marker, 1)}});
    let mut pod = workloads::pod(&marker, claims);
    pod["metadata"]["namespace"] = namespace.into();
    pod["spec"]["nodeSelector"] = json!({HOST: marker});
    pod["spec"]["volumes"] = json!([volumes::of_claim(&marker), {"name": "scratch", "ephemeral": scratch}]);
    Ok(pod)
}

/// Waits until the controller and kube-scheduler have both seen the cluster. Each watch keeps its order, so whoever
/// finds room for a pod that needs the newest object of each kind has seen the older ones.
pub fn wait_until_seen(cluster: &Cluster, comparison: &mut Comparison, plan: &Plan) -> Result<()> {
    let mut probe = add_markers(cluster, plan.seed)?;
    let mut attempts = 0;
    eventually("both to find room for a pod that has it", || {
        attempts += 1;
        probe["metadata"]["name"] = name(plan.seed, &format!("probe-{attempts}")).into();
        let verdicts = comparison.offer(&probe)?;
        let seen = verdicts.agree() && verdicts.is_bound();
        if !seen {
            withdraw(cluster, &probe)?;
        }
        ensure!(seen, "{verdicts:?}");
        Ok(())
    })
}

/// Removes a pod, and waits until nothing is allocated to it.
pub fn withdraw(cluster: &Cluster, pod: &Value) -> Result<()> {
    let name = full_name(pod);
    cluster.api.delete(&format!("{}?gracePeriodSeconds=0", path("pods", &name)))?;
    let holds_devices = |claim: &Value| {
        text(&claim["metadata"]["ownerReferences"][0]["name"]) == text(&pod["metadata"]["name"])
            && claim["status"]["allocation"].is_object()
    };
    eventually(&format!("the devices of {name} to be free"), || {
        holds!(!cluster.api.list(&collection("resourceclaims", &name))?.iter().any(holds_devices))
    })
}

/// Removes all that [`build`] and the offered pods made.
pub fn clear(cluster: &Cluster) -> Result<()> {
    for kind in ["pods", "resourceclaims", "persistentvolumeclaims"] {
        for (namespace, _) in NAMESPACES {
            cluster.delete_all(&format!("{}?gracePeriodSeconds=0", collection(kind, &format!("{namespace}/"))))?;
        }
    }
    for kind in [ATTACHMENTS, CAPACITIES, CLASSES, CSI_NODES, DRIVERS] {
        cluster.delete_all(&format!("{STORAGE}/{kind}?labelSelector={}", hollow::LABEL))?;
    }
    volumes::remove_all(cluster)?;
    hollow::remove_all(cluster)
}
