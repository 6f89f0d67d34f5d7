//! The order in which pods are served, and the two allocators side by side.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::names::GATE;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, text};
use crate::machine::eventually;
use crate::workloads::{by_controller, collection, devices, path, pod, volumes};
use crate::{direct, hollow};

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

fn nodes_fill_one_at_a_time(c: &Cluster) -> Result<()> {
    ["hollow-0", "hollow-1", "hollow-2"].into_iter().try_for_each(|name| hollow::add(c, name, &h100_node(name, 4)))?;
    let mut nodes = Vec::new();
    for name in (0..6).map(|number| format!("pod-{number}")) {
        c.submit_with(&name, &whole(1), |pod| {
            (pod["spec"]["nodeSelector"], pod["spec"]["terminationGracePeriodSeconds"]) =
                (hollow::selector(), 0.into());
            pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        })?;
        nodes.push(eventually("a binding", || {
            Ok(serde_json::from_value::<String>(c.pod(&name)?["spec"]["nodeName"].take())?)
        })?);
    }
    ensure!(nodes.chunk_by(PartialEq::eq).map(<[_]>::len).eq([4, 2]), "{nodes:?}");
    Ok(())
}

fn a_higher_priority_goes_first(c: &Cluster) -> Result<()> {
    let classes = "/apis/scheduling.k8s.io/v1/priorityclasses";
    c.api.create(classes, &json!({"metadata": {"name": "urgent"}, "value": 1000}))?;
    c.submit("holding", &whole(2))?;
    c.running("holding")?;
    // kube-scheduler cannot allocate shares, so the order is the controller's alone.
    let large = share(json!({"memory": "60Gi"}), &[]);
    for (name, class) in [("oldest", ""), ("other/older", ""), ("urgent", "urgent")] {
        c.submit_with(name, &large, |pod| pod["spec"]["priorityClassName"] = class.into())?;
        let event = c.told(name, &["GpuPending"])?;
        ensure!(!event.contains("holding"), "{event}");
    }
    c.end("holding")?;
    c.running("urgent")?;
    c.running("oldest")?;
    ensure!(devices(&c.claim_of("other/older")?).is_empty());
    c.api.delete(&format!("{classes}/urgent"))
}

fn gpus_are_saved_for_a_large_pod(c: &Cluster) -> Result<()> {
    ["one", "two"]
        .into_iter()
        .try_for_each(|name| c.submit(name, &whole(1)).and_then(|()| c.running(name).map(drop)))?;
    c.submit_with("large", &whole(2), |pod| {
        pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": 8080}]);
    })?;
    c.told("large", &["2 GPUs are being saved for it"])?;
    c.end("one")?;
    c.gone("one")?;
    c.submit("small", &whole(1))?;
    c.told("small", &["being saved for a pod that is ahead"])?;
    c.told("small", &["FailedScheduling"])?;
    ensure!(c.holders()?.len() == 1);
    c.end("two")?;
    ensure!(c.sees("large")?.len() == 2 && by_controller(&c.claim_of("large")?));
    Ok(())
}

fn a_double_allocation_is_refused_or_its_loser_evicted(c: &Cluster) -> Result<()> {
    c.submit("owner", &whole(1))?;
    let (seen, gpu) = (c.sees("owner")?, devices(&c.claim_of("owner")?).remove(0));
    // The API server picks a replica for each connection, and a standby forwards to the leader.
    let refused =
        direct::allocate(c, "refused", c.node(), &whole(1), &gpu).map(drop).map_err(|error| format!("{error:#}"));
    ensure!(refused.as_ref().is_err_and(|message| message.contains("is taken")), "{refused:?}");

    c.without_controller(|| direct::allocate(c, "slipped", c.node(), &whole(1), &gpu))?;
    let mut loser = pod("loser", json!([{"name": "gpu", "resourceClaimName": "slipped"}]));
    loser["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": c.node()});
    c.api.create(&collection("pods", "loser"), &loser)?;
    c.told("loser", &["FailedPrepareDynamicResources", "overlaps", text(&c.claim_of("owner")?["metadata"]["name"])])?;
    c.told("loser", &["GpuEvicted", "overlaps"])?;
    c.gone("loser")?;
    ensure!(c.sees("owner")? == seen);
    Ok(())
}

fn a_pod_whose_list_of_claims_flaps_runs(c: &Cluster) -> Result<()> {
    c.template("one", &whole(1))?;
    let mut it = pod("a", json!(["x", "y"].map(|name| json!({"name": name, "resourceClaimTemplateName": "one"}))));
    it["spec"]["schedulingGates"] = json!([{"name": "example.com/hold"}]);
    c.api.create(&collection("pods", "a"), &it)?;
    let listed = eventually("both claims", || {
        Ok(serde_json::from_value::<[Value; 2]>(c.pod("a")?["status"]["resourceClaimStatuses"].take())?)
    })?;
    // The list as kube-controller-manager leaves it when it has been cut off between two claims.
    c.api
        .patch(&format!("{}/status", path("pods", "a")), &json!({"status": {"resourceClaimStatuses": [listed[0]]}}))?;
    c.api.patch(&path("pods", "a"), &json!({"spec": {"schedulingGates": [{"name": GATE}]}}))?;
    holds!(c.sees("a")?.len() == 2)
}

fn no_gate_or_allocation_is_left_for_good(c: &Cluster) -> Result<()> {
    c.api.create(
        &collection("pods", "orphan"),
        &pod("orphan", json!([{"name": "gpu", "resourceClaimName": "never"}])),
    )?;

    // This pod is allocated, but kube-scheduler waits for a volume that nobody makes.
    let class = json!({"metadata": {"name": "slow"}, "provisioner": "example.com/slow", "volumeBindingMode": "WaitForFirstConsumer"});
    c.api.create("/apis/storage.k8s.io/v1/storageclasses", &class)?;
    let wanted = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "slow", "resources": {"requests": {"storage": "1Gi"}}});
    c.api.create(
        &collection("persistentvolumeclaims", "slow"),
        &json!({"metadata": {"name": "slow"}, "spec": wanted}),
    )?;
    let claim = json!({"metadata": {"name": "named"}, "spec": {"devices": share(json!({"memory": "1Gi"}), &[])}});
    c.api.create(&collection("resourceclaims", "named"), &claim)?;
    let mut stuck = pod("stuck", json!([{"name": "gpu", "resourceClaimName": "named"}]));
    stuck["spec"]["volumes"] = json!([volumes::of_claim("slow")]);
    c.api.create(&collection("pods", "stuck"), &stuck)?;
    c.told("stuck", &["GpuAllocated"])?;
    c.end("stuck")?;
    eventually("the allocation to be collected", || {
        holds!(devices(&c.api.get(&path("resourceclaims", "named"))?).is_empty())
    })?;
    c.api.delete("/apis/storage.k8s.io/v1/storageclasses/slow")?;
    eventually("the gate to come off", || holds!(c.pod("orphan")?["spec"]["schedulingGates"].is_null()))
}
