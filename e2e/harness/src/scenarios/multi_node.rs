//! What takes two nodes with kubelets, and so runs on kind.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};

use super::{Scenario, scenario};
use crate::cluster::kind::Kind;
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::machine::eventually;
use crate::workloads::{by_controller, is_ready, pod_of, set_script};

const HOSTNAME: &str = "kubernetes.io/hostname";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_pod_that_fails_a_filter_runs_on_another_worker, "h100:2", multi_node),
        scenario!(a_dead_workers_pods_get_gpus_on_the_other, "h100:2", multi_node),
        scenario!(an_upgrade_restarts_no_pod_on_either_worker, "h100:2", multi_node),
        scenario!(a_worker_whose_plugin_is_stopped_is_avoided, "h100:2", multi_node),
    ]
}

/// Only the controller can allocate this.
fn small_share() -> Value {
    share(json!({"memory": "2Gi"}), &[])
}

fn pin(pod: &mut Value, node: &str) {
    pod["spec"]["nodeSelector"] = json!({HOSTNAME: node});
}

/// Lets the pod run on any node, and has it prefer this one.
fn prefer(pod: &mut Value, node: &str) {
    let preference = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node]}]});
    let terms = json!([{"weight": 100, "preference": preference}]);
    pod["spec"]["affinity"] = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}});
    pod["spec"]["nodeSelector"] = Value::Null;
}

/// Waits until the pod runs, and checks that it is on `node` and can open one of that node's GPUs.
fn runs_on(cluster: &Cluster, name: &str, node: &str) -> Result<()> {
    let pod = cluster.running(name)?;
    ensure!(pod["spec"]["nodeName"] == node, "{name} runs on {}, not {node}", pod["spec"]["nodeName"]);
    let seen = cluster.sees(name)?;
    let gpus = cluster.backend.gpus(node)?.gpus;
    holds!(seen.len() == 1 && gpus.iter().any(|gpu| seen[0].contains(&gpu.uuid)), "{name} sees {seen:?}")
}

fn a_pod_that_fails_a_filter_runs_on_another_worker(cluster: &Cluster) -> Result<()> {
    let first = cluster.node();
    let second = &cluster.nodes()[1];
    // But for the port, the second share would be packed onto the GPU that has one already.
    let take_port = |pod: &mut Value| {
        pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": 8080}]);
    };
    cluster.submit_with("resident", &small_share(), take_port)?;
    runs_on(cluster, "resident", first)?;
    cluster.submit_with("newcomer", &small_share(), |pod| {
        take_port(pod);
        pod["spec"]["nodeSelector"] = Value::Null;
    })?;
    runs_on(cluster, "newcomer", second)?;
    let events = cluster.events("newcomer")?;
    ensure!(!events.iter().any(|event| event.contains("free ports")), "the first worker was tried: {events:?}");
    holds!(by_controller(&cluster.claim_of("newcomer")?))
}

fn a_dead_workers_pods_get_gpus_on_the_other(cluster: &Cluster) -> Result<()> {
    // The leader's worker dies, unless the standby is there too.
    let leader = eventually("a leader", || cluster.leader())?;
    let controllers = cluster.own_pods("tessera-controller")?;
    let standby = controllers.iter().find(|pod| pod["metadata"]["name"] != leader).context("there is no standby")?;
    let survivor = text(&standby["spec"]["nodeName"]);
    let victim = cluster.nodes().iter().find(|node| *node != survivor).context("there is one worker")?;

    for (name, devices, replicas) in [("whole", whole(1), 1), ("shares", small_share(), 2)] {
        cluster.template(name, &devices)?;
        let mut pod = pod_of(name, name);
        prefer(&mut pod, victim);
        pod["metadata"] = json!({"labels": {"app": name}});
        pod["spec"]["tolerations"] = json!([
            {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}
        ]);
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": pod});
        let deployment = json!({"metadata": {"name": name}, "spec": spec});
        cluster.api.create("/apis/apps/v1/namespaces/default/deployments", &deployment)?;
    }
    let all_run_on = |node: &str| {
        let names = eventually(&format!("three pods to run on {node}"), || {
            let pods = cluster.api.list("/api/v1/namespaces/default/pods")?;
            let ready = pods.iter().filter(|pod| is_ready(pod) && pod["spec"]["nodeName"] == node);
            let names: Vec<String> = ready.map(|pod| text(&pod["metadata"]["name"]).into()).collect();
            ensure!(names.len() == 3, "{}", cluster.kubectl(&["get", "pods,events", "-o", "wide"])?);
            Ok(names)
        })?;
        for name in &names {
            runs_on(cluster, name, node)?;
        }
        Ok(())
    };
    all_run_on(victim)?;
    Kind::find(&cluster.machine)?.without_node(victim, || all_run_on(survivor))?;

    // Once it is back, it lets go of what the old pods had and takes work again.
    eventually("the old pods to go", || holds!(cluster.api.list("/api/v1/namespaces/default/pods")?.len() == 3))?;
    cluster.wait_until_serving()?;
    cluster.submit_with("later", &whole(2), |pod| pin(pod, victim))?;
    holds!(cluster.sees("later")?.len() == 2)
}

fn an_upgrade_restarts_no_pod_on_either_worker(cluster: &Cluster) -> Result<()> {
    let mut names = Vec::new();
    for (index, node) in cluster.nodes().iter().enumerate() {
        for (name, devices) in [(format!("whole-{index}"), whole(1)), (format!("share-{index}"), small_share())] {
            cluster.submit_with(&name, &devices, |pod| {
                pin(pod, node);
                set_script(pod, "gpu-load --memory 1Gi &");
            })?;
            names.push(name);
        }
    }
    let container_and_program = |name: &String| {
        let container = cluster.running(name)?["status"]["containerStatuses"][0]["containerID"].take();
        Ok((container, eventually("the pod's program", || cluster.exec(name, "", "pidof gpu-load"))?))
    };
    let workloads = || names.iter().map(container_and_program).collect::<Result<Vec<_>>>();
    let before = workloads()?;
    cluster.install(&["image.tag=next"])?;
    for pod in [cluster.own_pods("tessera-kubelet-plugin")?, cluster.own_pods("tessera-controller")?].concat() {
        let upgraded =
            items(&pod["spec"]["containers"]).iter().all(|container| text(&container["image"]).ends_with(":next"));
        ensure!(upgraded, "{} was not upgraded", pod["metadata"]["name"]);
    }
    for (index, node) in cluster.nodes().iter().enumerate() {
        cluster.submit_with(&format!("later-{index}"), &small_share(), |pod| pin(pod, node))?;
        runs_on(cluster, &format!("later-{index}"), node)?;
    }
    let after = workloads()?;
    holds!(after == before, "{before:?} became {after:?}")
}

fn a_worker_whose_plugin_is_stopped_is_avoided(cluster: &Cluster) -> Result<()> {
    let stopped = cluster.node();
    let other = &cluster.nodes()[1];
    let place_plugins = |node: Value| {
        let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {HOSTNAME: node}}}}});
        cluster.api.patch(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/tessera-kubelet-plugin"), &patch)
    };
    place_plugins(other.as_str().into())?;
    // A plugin that stops takes the time out of its Lease.
    eventually("the plugin to stop", || {
        let leases = cluster.api.list(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"))?;
        ensure!(
            leases
                .iter()
                .any(|lease| lease["spec"]["holderIdentity"] == stopped && lease["spec"]["renewTime"].is_null())
        );
        holds!(cluster.own_pods("tessera-kubelet-plugin")?.iter().all(|pod| pod["spec"]["nodeName"] != stopped))
    })?;

    cluster.submit("pinned", &small_share())?;
    cluster.submit_with("free", &small_share(), |pod| prefer(pod, stopped))?;
    cluster.told("pinned", &["GpuPending", stopped, "has a plugin that stopped reporting"])?;
    runs_on(cluster, "free", other)?;
    ensure!(cluster.claim_of("pinned")?["status"]["allocation"].is_null(), "the pinned pod got a device");

    place_plugins(Value::Null)?;
    runs_on(cluster, "pinned", stopped)?;
    cluster.wait_until_serving()
}
