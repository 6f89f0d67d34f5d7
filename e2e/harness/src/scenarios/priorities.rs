//! Pods that take GPUs from pods of a lower priority.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};

use super::{Scenario, scenario};
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::machine::eventually;
use crate::workloads::{is_ready, path};

const EXAMPLES: &str = "deploy/examples/urgent-work";
const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
pub const PREEMPTING: [&str; 1] = ["controller.preemption=On"];

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(urgent_work_preempts_once_that_is_turned_on, "h100:1"),
        scenario!(preemption_heeds_budgets_and_outlives_its_leader, "h100:3"),
    ]
}

pub fn apply_example(cluster: &Cluster, file: &str) -> Result<()> {
    cluster.kubectl(&["apply", "-f", &cluster.machine.repo.join(EXAMPLES).join(file).to_string_lossy()])?;
    Ok(())
}

/// The steps of docs/urgent-work.md. The Job allows no failure, so its second pod shows that the first had the condition
/// `DisruptionTarget`.
fn urgent_work_preempts_once_that_is_turned_on(cluster: &Cluster) -> Result<()> {
    apply_example(cluster, "priority.yaml")?;
    apply_example(cluster, "batch.yaml")?;
    let batch = cluster.pod_labelled("app=batch", is_ready)?;
    apply_example(cluster, "urgent.yaml")?;
    let urgent = text(&cluster.pods_of("urgent", 1)?[0]["metadata"]["name"]).to_owned();
    cluster.says("gpu why job/urgent", &["Evicting 1 pod of a lower priority", "controller.preemption to On"])?;
    ensure!(is_ready(&cluster.pod(&batch)?));

    cluster.install(&PREEMPTING)?;
    cluster.told(&batch, &["GpuPreempted", &urgent])?;
    cluster.logged(&urgent, "H100")?;
    ensure!(cluster.pod_labelled("app=batch", is_ready)? != batch);
    Ok(())
}

fn is_being_evicted(pod: &Value) -> bool {
    items(&pod["status"]["conditions"]).iter().any(|condition| condition["type"] == "DisruptionTarget")
}

fn preemption_heeds_budgets_and_outlives_its_leader(cluster: &Cluster) -> Result<()> {
    cluster.install(&PREEMPTING)?;
    apply_example(cluster, "priority.yaml")?;
    let names = ["spared", "first", "second"];
    for name in names {
        cluster.submit_with(name, &whole(1), |pod| {
            pod["metadata"]["labels"] = json!({"app": "web"});
            // It ends when the scenario lets it, so that the leader can go meanwhile.
            pod["spec"]["containers"][0]["command"][2] =
                "trap '' TERM; until [ -e /dev/shm/end ]; do sleep 1; done".into();
            pod["spec"]["terminationGracePeriodSeconds"] = if name == "spared" { 1 } else { 600 }.into();
        })?;
        cluster.running(name)?;
    }
    let spec = json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}});
    cluster.api.create(BUDGETS, &json!({"metadata": {"name": "web"}, "spec": spec}))?;
    eventually("the budget's status", || {
        holds!(cluster.api.get(&format!("{BUDGETS}/web"))?["status"]["disruptionsAllowed"] == 1)
    })?;
    let urgent = |pod: &mut Value| pod["spec"]["priorityClassName"] = "urgent".into();
    cluster.submit_with("other/urgent", &whole(2), urgent)?;
    cluster.told("other/urgent", &["a PodDisruptionBudget protects them"])?;
    let evicted = || names.iter().map(|name| Ok(is_being_evicted(&cluster.pod(name)?))).collect::<Result<Vec<bool>>>();
    ensure!(evicted()? == [false; 3]);

    cluster.api.patch(&format!("{BUDGETS}/web"), &json!({"spec": {"minAvailable": 1}}))?;
    eventually("two victims", || holds!(evicted()? == [false, true, true], "{:?}", evicted()))?;
    cluster.told("first", &["GpuPreempted", "a pod of another namespace"])?;
    cluster.api.delete(&format!("{BUDGETS}/web"))?;

    let leader = cluster.leader()?;
    cluster.api.delete(&path("pods", &format!("{NAMESPACE}/{leader}")))?;
    cluster.told("other/urgent", &["pods are ending"])?;
    cluster.submit("replacement", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.exec("first", "", ": >/dev/shm/end")?;
    cluster.gone("first")?;
    cluster.hindered_by("replacement", "Saved")?;
    cluster.exec("second", "", ": >/dev/shm/end")?;
    ensure!(cluster.sees("other/urgent")?.len() == 2);
    ensure!(is_ready(&cluster.pod("spared")?), "the new leader took a further victim");
    cluster.wait_until_serving()
}
