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
    json!({"name": name, "image": "nvidia/cuda:12.4.1-base-ubuntu22.04", "command": ["sh", "-c", script], "resources": {"limits": limits}})
}

/// The spec of a pod for the first node.
fn spec(c: &Cluster, script: &str, limits: Value) -> Value {
    json!({"containers": [container("main", script, limits)], "nodeSelector": {"kubernetes.io/hostname": c.node()}, "terminationGracePeriodSeconds": 2})
}

fn one_gpu() -> Value {
    json!({"nvidia.com/gpu": 1})
}

fn create(c: &Cluster, name: &str, spec: Value) -> Result<Value> {
    c.api.create(&collection("pods", name), &json!({"metadata": {"name": name}, "spec": spec}))
}

fn deploy(c: &Cluster) -> Result<Value> {
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec(c, IDLE, one_gpu())});
    let deployment = json!({"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template}});
    c.api.create("/apis/apps/v1/namespaces/default/deployments", &deployment)
}

fn old_manifests_run_unchanged(c: &Cluster) -> Result<()> {
    c.translate("default", true)?;
    c.kubectl(&["taint", "node", c.node(), "nvidia.com/gpu=present:NoSchedule"])?;
    create(c, "plain", spec(c, IDLE, one_gpu()))?;
    deploy(c)?;
    let mut once = spec(c, "nvidia-smi -L", one_gpu());
    once["restartPolicy"] = "Never".into();
    c.api.create(
        "/apis/batch/v1/namespaces/default/jobs",
        &json!({"metadata": {"name": "once"}, "spec": {"template": {"spec": once}}}),
    )?;
    create(c, "mig", spec(c, IDLE, json!({"nvidia.com/mig-1g.10gb": 1})))?;
    let load = format!("gpu-load --memory 4Gi; gpu-load --memory 2Gi & {IDLE}");
    create(
        c,
        "hami",
        spec(c, &load, json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30})),
    )?;
    let mut staged = spec(c, IDLE, json!({"nvidia.com/gpu": 2}));
    (staged["initContainers"], staged["nodeName"]) =
        (json!([container("init", "nvidia-smi -L", one_gpu())]), c.node().into());
    create(c, "staged", staged)?;

    for pod in ["plain", &c.pod_labelled("app=web", is_ready)?] {
        ensure!(c.sees(pod)?.len() == 1 && by_controller(&c.claim_of(pod)?));
    }
    ensure!(c.exec("plain", "", "echo $NVIDIA_VISIBLE_DEVICES")? == "void\n");
    let job = c.pod_labelled("job-name=once", |pod| pod["status"]["phase"] == "Succeeded")?;
    ensure!(c.logged(&job, "GPU 0")?.lines().count() == 1);
    ensure!(matches!(&c.sees("mig")?[..], [_, slice] if slice.contains("1g.10gb")));
    ensure!(c.logged("hami", "(MPS, 30% of threads)")?.contains("out of memory"));
    let (later, first) = (c.sees("staged")?.concat(), c.kubectl(&["logs", "staged", "-c", "init"])?);
    let uuid = first.trim().split_once("UUID").unwrap_or_default().1;
    ensure!(
        first.lines().count() == 1 && later.matches("UUID").count() == 2 && later.contains(uuid),
        "{first} {later}"
    );

    let refused = create(c, "bytes", spec(c, IDLE, json!({"nvidia.com/gpumem": "4Gi"})));
    ensure!(
        refused.as_ref().is_err_and(|error| format!("{error:#}").contains("gpumem]: 4Gi is not allowed")),
        "{refused:?}"
    );
    c.kubectl(&["taint", "node", c.node(), "nvidia.com/gpu-"]).map(drop)
}

fn quotas_hold_on_old_names_and_on_classes(c: &Cluster) -> Result<()> {
    c.translate("default", true)?;
    c.kubectl(&["create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1"])?;
    c.kubectl(&[
        "create",
        "quota",
        "shares",
        "-n",
        "other",
        "--hard=shared.tessera.dev.deviceclass.resource.k8s.io/devices=0",
    ])?;
    eventually("the quota to be counted", || create(c, "first", spec(c, IDLE, one_gpu())))?;
    c.running("first")?;
    create(c, "second", spec(c, IDLE, json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1000})))?;
    c.told("second", &["GpuPending", "exceed quota gpus", "1 of 1 are in use"])?;
    c.submit("other/share", &share(json!({"memory": "1Gi"}), &[]))?;
    c.told("other/share", &["exceeded quota: shares"])?;
    // The gate of a pod whose claim cannot be made comes off at the deadline, which the older pod has passed too.
    eventually("the deadline", || holds!(c.pod("other/share")?["spec"]["schedulingGates"].is_null()))?;
    ensure!(
        c.pod("second")?["spec"]["schedulingGates"][0]["name"] == GATE
            && c.claim_of("second")?["status"]["allocation"].is_null()
    );
    c.end("first")?;
    holds!(c.sees("second")?.len() == 1)
}

fn a_pod_that_the_webhook_missed_is_replaced(c: &Cluster) -> Result<()> {
    c.translate("default", true)?;
    let missed = c.without_controller(|| {
        deploy(c)?;
        create(c, "bare", spec(c, IDLE, one_gpu()))?;
        c.told("bare", &["FailedScheduling", "Insufficient nvidia.com/gpu"])?;
        c.pod_labelled("app=web", |pod| pod["spec"]["resourceClaims"].is_null())
    })?;
    ensure!(c.pod_labelled("app=web", is_ready)? != missed);
    c.told("bare", &["GpuNotTranslated", "Create it again"]).map(drop)
}

fn a_pod_is_kept_off_a_driver_too_old_for_it(c: &Cluster) -> Result<()> {
    let needing = |name: &str, version: &str| {
        c.submit_with(name, &whole(1), |pod| pod["metadata"]["annotations"] = json!({ANNOTATION_CUDA: version}))
    };
    needing("old", "12.4")?;
    needing("same", "13.0.2")?;
    needing("new", "13.1")?;
    ["old", "same"].into_iter().try_for_each(|pod| c.running(pod).map(drop))?;
    c.told("new", &["GpuPending", "has a driver for CUDA 13.0, and the pod needs 13.1"])?;
    c.told("new", &["FailedScheduling", "node affinity"])?;
    holds!(needing("bad", "latest").is_err_and(|error| format!("{error:#}").contains("not a CUDA version")))
}

fn the_class_maps_the_old_name_with_no_label(c: &Cluster) -> Result<()> {
    create(c, "plain", spec(c, IDLE, one_gpu()))?;
    ensure!(c.sees("plain")?.len() == 1);
    let pod = c.pod("plain")?;
    holds!(
        pod["spec"]["resourceClaims"].is_null()
            && !text(&pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"]).is_empty()
    )
}
