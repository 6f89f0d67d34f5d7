//! Pods that stand in each other's way: by priority, by quota, and by GPUs that are reserved for one of them.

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

fn a_share_preempts_for_cpu(cluster: &Cluster) -> Result<()> {
    let classes = "/apis/scheduling.k8s.io/v1/priorityclasses";
    cluster.api.create(classes, &json!({"metadata": {"name": "urgent"}, "value": 1000}))?;
    let node = cluster.api.get(&format!("/api/v1/nodes/{}", cluster.node()))?;
    let cpus: u32 = text(&node["status"]["allocatable"]["cpu"]).parse()?;
    let over_half = json!({"cpu": format!("{}m", cpus * 500 + 1)});

    let mut batch = pod("batch", Value::Null);
    batch["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    batch["spec"]["containers"][0]["resources"]["requests"] = over_half.clone();
    cluster.api.create(&collection("pods", "batch"), &batch)?;
    cluster.running("batch")?;

    cluster.submit_with("urgent", &share(json!({"memory": "10Gi"}), &[]), |pod| {
        pod["spec"]["priorityClassName"] = "urgent".into();
        pod["spec"]["containers"][0]["resources"]["requests"] = over_half;
    })?;
    ensure!(cluster.sees("urgent")?.len() == 1);
    cluster.told("batch", &["Preempted"])?;
    cluster.api.delete(&format!("{classes}/urgent"))
}

fn old_style(name: &str) -> Value {
    let mut pod = pod(name, Value::Null);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": "1"}});
    pod
}

/// Tessera enforces the quota on the old name, and Kubernetes the one on the class.
fn two_quotas_do_not_deadlock(cluster: &Cluster) -> Result<()> {
    cluster.translate("default", true)?;
    cluster.set_quota("old-name", json!({"requests.nvidia.com/gpu": "1"}))?;
    cluster.set_quota("class", json!({format!("{CLASS_GPU}.deviceclass.resource.k8s.io/devices"): "1"}))?;
    eventually("pods to be translated", || {
        let admitted = cluster.api.create(&format!("{}?dryRun=All", collection("pods", "")), &old_style("trial"))?;
        holds!(admitted["spec"]["resourceClaims"].is_array())
    })?;

    let mut first = old_style("first");
    first["spec"]["schedulingGates"] = foreign_gate();
    cluster.api.create(&collection("pods", "first"), &first)?;
    eventually("the first pod's claim", || cluster.claim_of("first"))?;
    cluster.api.create(&collection("pods", "second"), &old_style("second"))?;
    cluster.told("second", &["FailedResourceClaimCreation", "exceeded quota"])?;

    cluster.lift_foreign_gate("first")?;
    ensure!(cluster.sees("first")?.len() == 1);
    cluster.end("first")?;
    holds!(cluster.sees("second")?.len() == 1)
}

fn saved_gpus_are_shown_and_can_be_released(cluster: &Cluster) -> Result<()> {
    for name in ["leaving", "staying"] {
        cluster.submit(name, &whole(1))?;
    }
    for name in ["leaving", "staying"] {
        cluster.running(name)?;
    }
    cluster.submit("large", &whole(2))?;
    cluster.told("large", &["being saved for it"])?;
    cluster.end("leaving")?;
    cluster.gone("leaving")?;
    cluster.submit("small", &whole(1))?;
    cluster.hindered_by("small", "Saved")?;
    cluster.says("gpu status", &["saved for default/large"])?;

    cluster.kubectl(&["gpu", "release", cluster.node()])?;
    ensure!(cluster.sees("small")?.len() == 1);
    holds!(devices(&cluster.claim_of("large")?).is_empty())
}
