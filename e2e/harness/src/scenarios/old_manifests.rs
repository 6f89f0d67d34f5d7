//! Manifests that were written for the device plugin and for HAMi.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::names::{ANNOTATION_CUDA, GATE};

use super::{Scenario, scenario};
use crate::cluster::{Cluster, text};
use crate::images::IDLE;
use crate::machine::eventually;
use crate::workloads::{by_controller, collection, is_ready};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(old_manifests_run_unchanged, "h100:8"),
        scenario!(quotas_hold_on_old_names_and_on_classes, "h100:8"),
        scenario!(a_pod_that_the_webhook_missed_is_replaced, "h100:8"),
        scenario!(a_pod_is_kept_off_a_driver_too_old_for_it, "h100:8"),
        scenario!(the_class_maps_the_old_name_with_no_label, "h100:8", beta),
    ]
}

fn container(name: &str, script: &str, limits: Value) -> Value {
    json!({
        "name": name,
        "image": "nvidia/cuda:12.4.1-base-ubuntu22.04",
        "command": ["sh", "-c", script],
        "resources": {"limits": limits},
    })
}

/// The spec of a pod for the first node.
fn spec(cluster: &Cluster, script: &str, limits: Value) -> Value {
    json!({
        "containers": [container("main", script, limits)],
        "nodeSelector": {"kubernetes.io/hostname": cluster.node()},
        "terminationGracePeriodSeconds": 2,
    })
}

fn one_gpu() -> Value {
    json!({"nvidia.com/gpu": 1})
}

fn create(cluster: &Cluster, name: &str, spec: Value) -> Result<Value> {
    cluster.api.create(&collection("pods", name), &json!({"metadata": {"name": name}, "spec": spec}))
}

fn deploy(cluster: &Cluster) -> Result<Value> {
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec(cluster, IDLE, one_gpu())});
    let deployment = json!({"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template}});
    cluster.api.create("/apis/apps/v1/namespaces/default/deployments", &deployment)
}

fn old_manifests_run_unchanged(cluster: &Cluster) -> Result<()> {
    cluster.translate("default", true)?;
    cluster.kubectl(&["taint", "node", cluster.node(), "nvidia.com/gpu=present:NoSchedule"])?;
    create(cluster, "plain", spec(cluster, IDLE, one_gpu()))?;
    deploy(cluster)?;
    let mut once = spec(cluster, "nvidia-smi -L", one_gpu());
    once["restartPolicy"] = "Never".into();
    cluster.api.create(
        "/apis/batch/v1/namespaces/default/jobs",
        &json!({"metadata": {"name": "once"}, "spec": {"template": {"spec": once}}}),
    )?;
    create(cluster, "mig", spec(cluster, IDLE, json!({"nvidia.com/mig-1g.10gb": 1})))?;
    let load = format!("gpu-load --memory 4Gi; gpu-load --memory 2Gi & {IDLE}");
    create(
        cluster,
        "hami",
        spec(cluster, &load, json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30})),
    )?;
    let mut staged = spec(cluster, IDLE, json!({"nvidia.com/gpu": 2}));
    staged["initContainers"] = json!([container("init", "nvidia-smi -L", one_gpu())]);
    staged["nodeName"] = cluster.node().into();
    create(cluster, "staged", staged)?;

    for pod in ["plain", &cluster.pod_labelled("app=web", is_ready)?] {
        ensure!(cluster.sees(pod)?.len() == 1 && by_controller(&cluster.claim_of(pod)?));
    }
    ensure!(cluster.exec("plain", "", "echo $NVIDIA_VISIBLE_DEVICES")? == "void\n");
    let job = cluster.pod_labelled("job-name=once", |pod| pod["status"]["phase"] == "Succeeded")?;
    ensure!(cluster.logged(&job, "GPU 0")?.lines().count() == 1);
    ensure!(matches!(&cluster.sees("mig")?[..], [_, slice] if slice.contains("1g.10gb")));
    ensure!(cluster.logged("hami", "(MPS, 30% of threads)")?.contains("out of memory"));
    let later = cluster.sees("staged")?.concat();
    let first = cluster.kubectl(&["logs", "staged", "-c", "init"])?;
    let uuid = first.trim().split_once("UUID").unwrap_or_default().1;
    ensure!(
        first.lines().count() == 1 && later.matches("UUID").count() == 2 && later.contains(uuid),
        "{first} {later}"
    );

    let refused = create(cluster, "bytes", spec(cluster, IDLE, json!({"nvidia.com/gpumem": "4Gi"})));
    ensure!(
        refused.as_ref().is_err_and(|error| format!("{error:#}").contains("gpumem]: 4Gi is not allowed")),
        "{refused:?}"
    );
    cluster.kubectl(&["taint", "node", cluster.node(), "nvidia.com/gpu-"])?;
    Ok(())
}

fn quotas_hold_on_old_names_and_on_classes(cluster: &Cluster) -> Result<()> {
    cluster.translate("default", true)?;
    cluster.kubectl(&["create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1"])?;
    cluster.kubectl(&[
        "create",
        "quota",
        "shares",
        "-n",
        "other",
        "--hard=shared.tessera.dev.deviceclass.resource.k8s.io/devices=0",
    ])?;
    eventually("the quota to be counted", || create(cluster, "first", spec(cluster, IDLE, one_gpu())))?;
    cluster.running("first")?;
    create(cluster, "second", spec(cluster, IDLE, json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1000})))?;
    cluster.told("second", &["GpuPending", "exceed quota gpus", "1 of 1 are in use"])?;
    cluster.submit("other/share", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.told("other/share", &["exceeded quota: shares"])?;
    // The gate of a pod whose claim cannot be made comes off at the deadline, which the older pod has passed too.
    eventually("the deadline", || holds!(cluster.pod("other/share")?["spec"]["schedulingGates"].is_null()))?;
    ensure!(
        cluster.pod("second")?["spec"]["schedulingGates"][0]["name"] == GATE
            && cluster.claim_of("second")?["status"]["allocation"].is_null()
    );
    cluster.end("first")?;
    holds!(cluster.sees("second")?.len() == 1)
}

fn a_pod_that_the_webhook_missed_is_replaced(cluster: &Cluster) -> Result<()> {
    cluster.translate("default", true)?;
    let missed = cluster.without_controller(|| {
        deploy(cluster)?;
        create(cluster, "bare", spec(cluster, IDLE, one_gpu()))?;
        cluster.told("bare", &["FailedScheduling", "Insufficient nvidia.com/gpu"])?;
        cluster.pod_labelled("app=web", |pod| pod["spec"]["resourceClaims"].is_null())
    })?;
    ensure!(cluster.pod_labelled("app=web", is_ready)? != missed);
    cluster.told("bare", &["GpuNotTranslated", "Create it again"])?;
    Ok(())
}

fn a_pod_is_kept_off_a_driver_too_old_for_it(cluster: &Cluster) -> Result<()> {
    let needing = |name: &str, version: &str| {
        cluster.submit_with(name, &whole(1), |pod| pod["metadata"]["annotations"] = json!({ANNOTATION_CUDA: version}))
    };
    needing("old", "12.4")?;
    needing("same", "13.0.2")?;
    needing("new", "13.1")?;
    for pod in ["old", "same"] {
        cluster.running(pod)?;
    }
    cluster.told("new", &["GpuPending", "has a driver for CUDA 13.0, and the pod needs 13.1"])?;
    cluster.told("new", &["FailedScheduling", "node affinity"])?;
    holds!(needing("bad", "latest").is_err_and(|error| format!("{error:#}").contains("not a CUDA version")))
}

fn the_class_maps_the_old_name_with_no_label(cluster: &Cluster) -> Result<()> {
    create(cluster, "plain", spec(cluster, IDLE, one_gpu()))?;
    ensure!(cluster.sees("plain")?.len() == 1);
    let pod = cluster.pod("plain")?;
    holds!(
        pod["spec"]["resourceClaims"].is_null()
            && !text(&pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"]).is_empty()
    )
}
