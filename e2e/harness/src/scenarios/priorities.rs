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

pub fn apply_example(c: &Cluster, file: &str) -> Result<()> {
    c.kubectl(&["apply", "-f", &c.machine.repo.join(EXAMPLES).join(file).to_string_lossy()]).map(drop)
}

/// The steps of docs/urgent-work.md. The Job allows no failure, so its second pod shows that the first had the condition
/// `DisruptionTarget`.
fn urgent_work_preempts_once_that_is_turned_on(c: &Cluster) -> Result<()> {
    apply_example(c, "priority.yaml")?;
    apply_example(c, "batch.yaml")?;
    let batch = c.pod_labelled("app=batch", is_ready)?;
    apply_example(c, "urgent.yaml")?;
    let urgent = text(&c.pods_of("urgent", 1)?[0]["metadata"]["name"]).to_owned();
    c.says("gpu why job/urgent", &["Evicting 1 pod of a lower priority", "controller.preemption to On"])?;
    ensure!(is_ready(&c.pod(&batch)?));

    c.install(&PREEMPTING)?;
    c.told(&batch, &["GpuPreempted", &urgent])?;
    c.logged(&urgent, "H100")?;
    ensure!(c.pod_labelled("app=batch", is_ready)? != batch);
    Ok(())
}

fn is_being_evicted(pod: &Value) -> bool {
    items(&pod["status"]["conditions"]).iter().any(|condition| condition["type"] == "DisruptionTarget")
}

fn preemption_heeds_budgets_and_outlives_its_leader(c: &Cluster) -> Result<()> {
    c.install(&PREEMPTING)?;
    apply_example(c, "priority.yaml")?;
    let names = ["spared", "first", "second"];
    for name in names {
        c.submit_with(name, &whole(1), |pod| {
            pod["metadata"]["labels"] = json!({"app": "web"});
            // It ends when the scenario lets it, so that the leader can go meanwhile.
            pod["spec"]["containers"][0]["command"][2] =
                "trap '' TERM; until [ -e /dev/shm/end ]; do sleep 1; done".into();
            pod["spec"]["terminationGracePeriodSeconds"] = if name == "spared" { 1 } else { 600 }.into();
        })?;
        c.running(name)?;
    }
    let spec = json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}});
    c.api.create(BUDGETS, &json!({"metadata": {"name": "web"}, "spec": spec}))?;
    eventually("the budget's status", || {
        holds!(c.api.get(&format!("{BUDGETS}/web"))?["status"]["disruptionsAllowed"] == 1)
    })?;
    let urgent = |pod: &mut Value| pod["spec"]["priorityClassName"] = "urgent".into();
    c.submit_with("other/urgent", &whole(2), urgent)?;
    c.told("other/urgent", &["a PodDisruptionBudget protects them"])?;
    let evicted = || names.iter().map(|name| Ok(is_being_evicted(&c.pod(name)?))).collect::<Result<Vec<bool>>>();
    ensure!(evicted()? == [false; 3]);

    c.api.patch(&format!("{BUDGETS}/web"), &json!({"spec": {"minAvailable": 1}}))?;
    eventually("two victims", || holds!(evicted()? == [false, true, true], "{:?}", evicted()))?;
    c.told("first", &["GpuPreempted", "a pod of another namespace"])?;
    c.api.delete(&format!("{BUDGETS}/web"))?;

    let leader = c.leader()?;
    c.api.delete(&path("pods", &format!("{NAMESPACE}/{leader}")))?;
    c.told("other/urgent", &["pods are ending"])?;
    c.submit("replacement", &share(json!({"memory": "1Gi"}), &[]))?;
    c.exec("first", "", ": >/dev/shm/end")?;
    c.gone("first")?;
    c.hindered_by("replacement", "Saved")?;
    c.exec("second", "", ": >/dev/shm/end")?;
    ensure!(c.sees("other/urgent")?.len() == 2);
    ensure!(is_ready(&c.pod("spared")?), "the new leader took a further victim");
    c.wait_until_serving()
}
