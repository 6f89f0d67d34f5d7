//! The order in which pods are served, and the two allocators side by side.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::names::GATE;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, hollow, text};
use crate::direct;
use crate::machine::eventually;
use crate::workloads::{by_controller, collection, devices, path, pod, volumes};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(nodes_fill_one_at_a_time, "h100:2"),
        scenario!(a_higher_priority_goes_first, "h100:2"),
        scenario!(gpus_are_saved_for_a_large_pod, "h100:2"),
        scenario!(a_double_allocation_is_refused_or_its_loser_evicted, "h100:2"),
        scenario!(a_pod_whose_list_of_claims_flaps_runs, "h100:2"),
        scenario!(no_gate_or_allocation_is_left_for_good, "h100:2"),
    ]
}

fn nodes_fill_one_at_a_time(cluster: &Cluster) -> Result<()> {
    for name in ["hollow-0", "hollow-1", "hollow-2"] {
        hollow::add(cluster, name, &h100_node(name, 4))?;
    }
    let mut nodes = Vec::new();
    for name in (0..6).map(|number| format!("pod-{number}")) {
        cluster.submit_with(&name, &whole(1), |pod| {
            pod["spec"]["nodeSelector"] = hollow::selector();
            pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
            pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        })?;
        nodes.push(eventually("a binding", || {
            Ok(serde_json::from_value::<String>(cluster.pod(&name)?["spec"]["nodeName"].take())?)
        })?);
    }
    let pods_per_node = Vec::from_iter(nodes.chunk_by(PartialEq::eq).map(|run| run.len()));
    ensure!(pods_per_node == [4, 2], "{nodes:?}");
    Ok(())
}

fn a_higher_priority_goes_first(cluster: &Cluster) -> Result<()> {
    let classes = "/apis/scheduling.k8s.io/v1/priorityclasses";
    cluster.api.create(classes, &json!({"metadata": {"name": "urgent"}, "value": 1000}))?;
    cluster.submit("holding", &whole(2))?;
    cluster.running("holding")?;
    // kube-scheduler cannot allocate shares, so the order is the controller's alone.
    let large = share(json!({"memory": "60Gi"}), &[]);
    for (name, class) in [("oldest", ""), ("other/older", ""), ("urgent", "urgent")] {
        cluster.submit_with(name, &large, |pod| pod["spec"]["priorityClassName"] = class.into())?;
        let event = cluster.told(name, &["GpuPending"])?;
        ensure!(!event.contains("holding"), "{event}");
    }
    cluster.end("holding")?;
    cluster.running("urgent")?;
    cluster.running("oldest")?;
    ensure!(devices(&cluster.claim_of("other/older")?).is_empty());
    cluster.api.delete(&format!("{classes}/urgent"))
}

fn gpus_are_saved_for_a_large_pod(cluster: &Cluster) -> Result<()> {
    for name in ["one", "two"] {
        cluster.submit(name, &whole(1))?;
        cluster.running(name)?;
    }
    cluster.submit_with("large", &whole(2), |pod| {
        pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": 8080}]);
    })?;
    cluster.told("large", &["2 GPUs are being saved for it"])?;
    cluster.end("one")?;
    cluster.gone("one")?;
    cluster.submit("small", &whole(1))?;
    cluster.told("small", &["being saved for a pod that is ahead"])?;
    cluster.told("small", &["FailedScheduling"])?;
    ensure!(cluster.holders()?.len() == 1);
    cluster.end("two")?;
    ensure!(cluster.sees("large")?.len() == 2 && by_controller(&cluster.claim_of("large")?));
    Ok(())
}

fn a_double_allocation_is_refused_or_its_loser_evicted(cluster: &Cluster) -> Result<()> {
    cluster.submit("owner", &whole(1))?;
    let seen = cluster.sees("owner")?;
    let gpu = devices(&cluster.claim_of("owner")?).remove(0);
    // The API server picks a replica for each connection, and a standby forwards to the leader.
    let refused =
        direct::allocate(cluster, "refused", cluster.node(), &whole(1), &gpu).map_err(|error| format!("{error:#}"));
    ensure!(refused.as_ref().is_err_and(|message| message.contains("is taken")), "{refused:?}");

    cluster.without_controller(|| direct::allocate(cluster, "slipped", cluster.node(), &whole(1), &gpu))?;
    let mut loser = pod("loser", json!([{"name": "gpu", "resourceClaimName": "slipped"}]));
    loser["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    cluster.api.create(&collection("pods", "loser"), &loser)?;
    cluster.told(
        "loser",
        &["FailedPrepareDynamicResources", "overlaps", text(&cluster.claim_of("owner")?["metadata"]["name"])],
    )?;
    cluster.told("loser", &["GpuEvicted", "overlaps"])?;
    cluster.gone("loser")?;
    ensure!(cluster.sees("owner")? == seen);
    Ok(())
}

fn a_pod_whose_list_of_claims_flaps_runs(cluster: &Cluster) -> Result<()> {
    cluster.template("one", &whole(1))?;
    let mut flapping =
        pod("a", json!(["x", "y"].map(|name| json!({"name": name, "resourceClaimTemplateName": "one"}))));
    flapping["spec"]["schedulingGates"] = json!([{"name": "example.com/hold"}]);
    cluster.api.create(&collection("pods", "a"), &flapping)?;
    let listed = eventually("both claims", || {
        Ok(serde_json::from_value::<[Value; 2]>(cluster.pod("a")?["status"]["resourceClaimStatuses"].take())?)
    })?;
    // The list as kube-controller-manager leaves it when it has been cut off between two claims.
    cluster
        .api
        .patch(&format!("{}/status", path("pods", "a")), &json!({"status": {"resourceClaimStatuses": [listed[0]]}}))?;
    cluster.api.patch(&path("pods", "a"), &json!({"spec": {"schedulingGates": [{"name": GATE}]}}))?;
    holds!(cluster.sees("a")?.len() == 2)
}

fn no_gate_or_allocation_is_left_for_good(cluster: &Cluster) -> Result<()> {
    cluster.api.create(
        &collection("pods", "orphan"),
        &pod("orphan", json!([{"name": "gpu", "resourceClaimName": "never"}])),
    )?;

    // This pod is allocated, but kube-scheduler waits for a volume that nobody makes.
    let class = json!({"metadata": {"name": "slow"}, "provisioner": "example.com/slow", "volumeBindingMode": "WaitForFirstConsumer"});
    cluster.api.create("/apis/storage.k8s.io/v1/storageclasses", &class)?;
    let wanted = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "slow", "resources": {"requests": {"storage": "1Gi"}}});
    cluster.api.create(
        &collection("persistentvolumeclaims", "slow"),
        &json!({"metadata": {"name": "slow"}, "spec": wanted}),
    )?;
    let claim = json!({"metadata": {"name": "named"}, "spec": {"devices": share(json!({"memory": "1Gi"}), &[])}});
    cluster.api.create(&collection("resourceclaims", "named"), &claim)?;
    let mut stuck = pod("stuck", json!([{"name": "gpu", "resourceClaimName": "named"}]));
    stuck["spec"]["volumes"] = json!([volumes::of_claim("slow")]);
    cluster.api.create(&collection("pods", "stuck"), &stuck)?;
    cluster.told("stuck", &["GpuAllocated"])?;
    cluster.end("stuck")?;
    eventually("the allocation to be collected", || {
        holds!(devices(&cluster.api.get(&path("resourceclaims", "named"))?).is_empty())
    })?;
    cluster.api.delete("/apis/storage.k8s.io/v1/storageclasses/slow")?;
    eventually("the gate to come off", || holds!(cluster.pod("orphan")?["spec"]["schedulingGates"].is_null()))
}
