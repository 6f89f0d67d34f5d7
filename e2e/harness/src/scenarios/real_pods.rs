//! Pods with a spread, a volume, another driver's device or a tainted GPU.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request, share, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::names::{CLASS_GPU, DRIVER};

use super::{Scenario, scenario};
use crate::cluster::{Cluster, NAMESPACE, hollow, items, text};
use crate::direct;
use crate::machine::eventually;
use crate::workloads::history::History;
use crate::workloads::{by_controller, devices, nics, pod_of, volumes};

const TAINT_RULES: &str = "/apis/resource.k8s.io/v1alpha3/devicetaintrules";
const TAINT: &str = "example.com/burn-in";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(shares_with_a_spread_or_a_volume_bind_where_they_are_first_put, "h100:2"),
        scenario!(a_claim_that_mixes_drivers_is_steered_to_the_fuller_node, "h100:2"),
        scenario!(a_taint_rule_keeps_pods_off_a_gpu, "h100:3", beta),
    ]
}

/// Sends a pod to hollow nodes, where no kubelet would confirm that it has ended.
fn for_hollow_nodes(pod: &mut Value) {
    pod["spec"]["nodeSelector"] = hollow::selector();
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
}

/// How many of the leader's allocations kube-scheduler has erased or left unbound.
fn scheduler_refusals(cluster: &Cluster) -> Result<f64> {
    let page = cluster
        .api
        .get_text(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{}:9400/proxy/metrics", cluster.leader()?))?;
    let value = page.lines().find_map(|line| line.strip_prefix("tessera_scheduler_refusals_total "));
    Ok(value.unwrap_or("0").parse()?)
}

/// Waits until the pod is bound with the first allocation that it got, and returns its node.
fn bound_at_first_try(cluster: &Cluster, history: &mut History, name: &str) -> Result<String> {
    let node = cluster.bound(name)?;
    let pod = cluster.pod(name)?;
    let first = eventually("the claim's reservation", || {
        history.first_allocation(&pod)?.filter(|first| first.reserved).context("the watch has not shown it")
    })?;
    ensure!(by_controller(&first.claim), "kube-scheduler allocated the claim of {name}");
    ensure!(!first.undone, "{name} was put on {} first, and bound to {node}", first.node());
    Ok(node)
}

fn shares_with_a_spread_or_a_volume_bind_where_they_are_first_put(cluster: &Cluster) -> Result<()> {
    hollow::with_heartbeats(cluster, || {
        hollow::add_copies(cluster, 0..6)?;
        volumes::bind_local(cluster, "data", "hollow-4")?;
        let refusals = scheduler_refusals(cluster)?;
        let mut history = History::start(cluster)?;
        let small = share(json!({"memory": "10Gi"}), &[]);

        cluster.submit_with("reader", &small, |pod| {
            for_hollow_nodes(pod);
            pod["spec"]["volumes"] = json!([volumes::of_claim("data")]);
        })?;
        ensure!(bound_at_first_try(cluster, &mut history, "reader")? == "hollow-4");

        cluster.template("web", &small)?;
        let mut web = pod_of("web", "web");
        for_hollow_nodes(&mut web);
        web["spec"]["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"app": "web"}},
        }]);
        cluster.deploy(&web, 12)?;
        let mut replicas: BTreeMap<String, u32> = BTreeMap::new();
        for pod in cluster.pods_of("web", 12)? {
            *replicas.entry(bound_at_first_try(cluster, &mut history, text(&pod["metadata"]["name"]))?).or_default() +=
                1;
        }
        ensure!(replicas.values().eq(&[2; 6]), "{replicas:?}");
        holds!(scheduler_refusals(cluster)? == refusals, "the controller counts a refusal by kube-scheduler")
    })
}

fn steer_a_mixed_claim(cluster: &Cluster) -> Result<()> {
    for node in ["hollow-0", "hollow-1", "hollow-2", "hollow-3"] {
        nics::publish(cluster, node, &[400])?;
        hollow::add(cluster, node, &h100_node(node, 4))?;
    }
    // Its CPUs make this the node that kube-scheduler likes least.
    cluster.submit_with("resident", &whole(2), |pod| {
        for_hollow_nodes(pod);
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "hollow-3"});
        pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "48", "memory": "512Gi"});
    })?;
    cluster.bound("resident")?;

    let mixed = json!({"requests": [whole(1)["requests"][0], nics::request(1, 400)]});
    cluster.submit_with("mixed", &mixed, for_hollow_nodes)?;
    cluster.told("mixed", &["GpuLeftToScheduler"])?;
    let node = cluster.bound("mixed")?;
    ensure!(node == "hollow-3", "it went to {node}, with the affinity {}", cluster.pod("mixed")?["spec"]["affinity"]);
    holds!(devices(&cluster.claim_of("mixed")?).len() == 2)
}

fn a_claim_that_mixes_drivers_is_steered_to_the_fuller_node(cluster: &Cluster) -> Result<()> {
    nics::with_class(cluster, || hollow::with_heartbeats(cluster, || steer_a_mixed_claim(cluster)))
}

fn tolerating(mut devices: Value) -> Value {
    devices["requests"][0]["exactly"]["tolerations"] = json!([{"key": TAINT, "operator": "Exists"}]);
    devices
}

/// Waits until the controller has decided on the pod, and checks that it gave it nothing.
fn is_kept_waiting(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.told(name, &["Gpu"])?;
    holds!(devices(&cluster.claim_of(name)?).is_empty(), "{name} got a tainted GPU: {:?}", cluster.events(name)?)
}

fn a_taint_rule_keeps_pods_off_a_gpu(cluster: &Cluster) -> Result<()> {
    let status = cluster.gpu_node(cluster.node())?;
    let uuids = Vec::from_iter(items(&status["gpus"]).iter().map(|gpu| text(&gpu["uuid"])));
    for gpu in &direct::gpu_names(cluster)?[..2] {
        let spec = json!({
            "deviceSelector": {"driver": DRIVER, "pool": cluster.node(), "device": gpu},
            "taint": {"key": TAINT, "effect": "NoSchedule"},
        });
        cluster.api.create(TAINT_RULES, &json!({"metadata": {"name": gpu}, "spec": spec}))?;
    }
    let share_of_first = share(json!({"memory": "10Gi"}), &[&one_of("parentUUID", &uuids[..1])]);
    let all_of_second = request(CLASS_GPU, 1, &[&one_of("uuid", &uuids[1..2])]);

    cluster.submit("tolerant-share", &tolerating(share_of_first.clone()))?;
    cluster.running("tolerant-share")?;
    cluster.submit("any-gpu", &whole(1))?;
    ensure!(cluster.sees("any-gpu")?[0].contains(uuids[2]), "a pod that could have any GPU got a tainted one");

    cluster.submit("whole", &all_of_second)?;
    is_kept_waiting(cluster, "whole")?;
    cluster.submit("share", &share_of_first)?;
    is_kept_waiting(cluster, "share")?;
    cluster.submit("tolerant-whole", &tolerating(all_of_second))?;
    cluster.running("tolerant-whole")?;
    ensure!(by_controller(&cluster.claim_of("tolerant-whole")?));

    is_kept_waiting(cluster, "share")?;
    cluster.delete_all(TAINT_RULES)?;
    cluster.running("share")?;
    Ok(())
}
