//! Pods that stand in each other's way: by priority, by quota, and by GPUs that are saved for one of them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::names::CLASS_GPU;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, text};
use crate::machine::eventually;
use crate::workloads::{collection, devices, foreign_gate, pod};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_share_preempts_for_cpu, "h100:2"),
        scenario!(two_quotas_do_not_deadlock, "h100:2"),
        scenario!(saved_gpus_are_shown_and_can_be_released, "h100:2"),
    ]
}

fn a_share_preempts_for_cpu(c: &Cluster) -> Result<()> {
    let classes = "/apis/scheduling.k8s.io/v1/priorityclasses";
    c.api.create(classes, &json!({"metadata": {"name": "urgent"}, "value": 1000}))?;
    let node = c.api.get(&format!("/api/v1/nodes/{}", c.node()))?;
    let cpus: u32 = text(&node["status"]["allocatable"]["cpu"]).parse()?;
    let over_half = json!({"cpu": format!("{}m", cpus * 500 + 1)});

    let mut batch = pod("batch", Value::Null);
    batch["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": c.node()});
    batch["spec"]["containers"][0]["resources"]["requests"] = over_half.clone();
    c.api.create(&collection("pods", "batch"), &batch)?;
    c.running("batch")?;

    c.submit_with("urgent", &share(json!({"memory": "10Gi"}), &[]), |pod| {
        pod["spec"]["priorityClassName"] = "urgent".into();
        pod["spec"]["containers"][0]["resources"]["requests"] = over_half;
    })?;
    ensure!(c.sees("urgent")?.len() == 1);
    c.told("batch", &["Preempted"])?;
    c.api.delete(&format!("{classes}/urgent"))
}

fn old_style(name: &str) -> Value {
    let mut pod = pod(name, Value::Null);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": "1"}});
    pod
}

/// Tessera enforces the quota on the old name, and Kubernetes the one on the class.
fn two_quotas_do_not_deadlock(c: &Cluster) -> Result<()> {
    c.translate("default", true)?;
    c.set_quota("old-name", json!({"requests.nvidia.com/gpu": "1"}))?;
    c.set_quota("class", json!({format!("{CLASS_GPU}.deviceclass.resource.k8s.io/devices"): "1"}))?;
    eventually("pods to be translated", || {
        let admitted = c.api.create(&format!("{}?dryRun=All", collection("pods", "")), &old_style("trial"))?;
        holds!(admitted["spec"]["resourceClaims"].is_array())
    })?;

    let mut first = old_style("first");
    first["spec"]["schedulingGates"] = foreign_gate();
    c.api.create(&collection("pods", "first"), &first)?;
    eventually("the first pod's claim", || c.claim_of("first"))?;
    c.api.create(&collection("pods", "second"), &old_style("second"))?;
    c.told("second", &["FailedResourceClaimCreation", "exceeded quota"])?;

    c.lift_foreign_gate("first")?;
    ensure!(c.sees("first")?.len() == 1);
    c.end("first")?;
    holds!(c.sees("second")?.len() == 1)
}

fn saved_gpus_are_shown_and_can_be_released(c: &Cluster) -> Result<()> {
    for name in ["leaving", "staying"] {
        c.submit(name, &whole(1))?;
    }
    for name in ["leaving", "staying"] {
        c.running(name)?;
    }
    c.submit("large", &whole(2))?;
    c.told("large", &["being saved for it"])?;
    c.end("leaving")?;
    c.gone("leaving")?;
    c.submit("small", &whole(1))?;
    c.hindered_by("small", "Saved")?;
    c.says("gpu status", &["saved for default/large"])?;

    c.kubectl(&["gpu", "release", c.node()])?;
    ensure!(c.sees("small")?.len() == 1);
    holds!(devices(&c.claim_of("large")?).is_empty())
}
