//! Upgrades, leader changes, privileges and uninstalling.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tessera_allocator::requests::{share, whole};
use tessera_api::names::{DRIVER, GATE};

use super::recovery::{containers, run_one_of_each};
use super::{Scenario, scenario};
use crate::cluster::{Api, Cluster, NAMESPACE, hollow, text};
use crate::machine::{Run, eventually};
use crate::workloads::{by_controller, collection, path};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(an_upgrade_and_a_rollback_restart_no_workload, "h100:4", strict),
        scenario!(a_standby_takes_over_and_a_deposed_leader_is_refused, "h100:4", strict),
        scenario!(a_plugin_can_write_only_its_own_nodes_objects, "h100:4", strict),
        scenario!(settings_outlive_their_node, "h100:4", strict, local_only),
        scenario!(uninstalling_waits_for_claims_and_leaves_nothing, "h100:4", strict),
    ]
}

pub fn an_upgrade_and_a_rollback_restart_no_workload(cluster: &Cluster) -> Result<()> {
    let before = run_one_of_each(cluster)?;
    let image = || {
        let plugins = cluster.own_pods("tessera-kubelet-plugin")?;
        anyhow::Ok(text(&plugins[0]["spec"]["containers"][0]["image"]).to_owned())
    };
    cluster.install(&["image.tag=next"])?;
    ensure!(image()?.ends_with(":next") && containers(cluster)? == before);
    cluster.command("helm").args(["rollback", "tessera", "-n", NAMESPACE]).args(cluster.helm_flags()).output_of()?;
    cluster.wait_until_serving()?;
    ensure!(image()?.ends_with(":dev") && containers(cluster)? == before);

    // As after a plugin that ends when the next one has started.
    let socket = format!("{}/tessera.sock", cluster.plugin_dir());
    cluster.shell(&format!("rm {socket} {}/plugins_registry/gpu.nvidia.com*", cluster.options.kubelet_dir))?;
    eventually("a new socket", || cluster.shell(&format!("test -S {socket}")))?;
    cluster.submit("later", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.running("later")?;

    let supervisors = || {
        anyhow::Ok(Vec::from_iter(
            cluster.own_pods("tessera-mps")?.into_iter().map(|mut pod| pod["metadata"]["uid"].take()),
        ))
    };
    let outdated = supervisors()?;
    cluster.clear()?;
    cluster.wait_for_mps_pods()?;
    holds!(supervisors()? != outdated, "the supervisor of an unused node was not replaced")
}

fn settings_outlive_their_node(cluster: &Cluster) -> Result<()> {
    let gpu_node = format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", cluster.node());
    let is_owned = || anyhow::Ok(!cluster.api.get(&gpu_node)?["metadata"]["ownerReferences"].is_null());
    let uuid = cluster.gpu_node(cluster.node())?["gpus"][0]["uuid"].take();
    cluster.api.patch(&gpu_node, &json!({"spec": {"gpus": [{"gpu": uuid, "exclude": true}]}}))?;
    eventually("the GpuNode to be freed", || holds!(!is_owned()?))?;

    cluster.api.delete(&format!("/api/v1/nodes/{}", cluster.node()))?;
    eventually("the slices to be collected", || holds!(cluster.slices(cluster.node())?.is_empty()))?;
    cluster.says("gpu doctor", &["kept for a node that is not in the cluster"])?;
    cluster.backend.restart_kubelet(cluster.node())?;
    cluster.wait_until_serving()?;
    eventually("three GPUs to be offered", || holds!(cluster.devices(cluster.node())?.len() == 3))?;

    cluster.api.patch(&gpu_node, &json!({"spec": {"gpus": null}}))?;
    eventually("the GpuNode to be handed back", || holds!(is_owned()?))
}

fn a_standby_takes_over_and_a_deposed_leader_is_refused(cluster: &Cluster) -> Result<()> {
    let leader = eventually("a leader", || cluster.leader())?;
    cluster.api.delete(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{leader}"))?;
    eventually("another leader", || holds!(cluster.leader()? != leader))?;
    cluster.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.running("a")?;
    ensure!(by_controller(&cluster.claim_of("a")?));
    cluster.wait_until_serving()?;

    // A write under the controller's account that the leader did not plan, as a deposed one would send it.
    cluster.api.create(
        &collection("resourceclaims", "b"),
        &json!({"metadata": {"name": "b"}, "spec": {"devices": whole(1)}}),
    )?;
    let free = crate::direct::gpu_names(cluster)?.pop().context("there is no GPU")?;
    let result = json!({"request": "gpu", "driver": DRIVER, "pool": cluster.node(), "device": free});
    let status = json!({"status": {"allocation": {"devices": {"results": [result]}}}});
    let request = http::Request::patch(format!("{}/status", path("resourceclaims", "b")))
        .header("content-type", "application/merge-patch+json")
        .header("impersonate-user", format!("system:serviceaccount:{NAMESPACE}:tessera-controller"));
    let result =
        cluster.api.runtime.block_on(cluster.api.client.request_text(request.body(status.to_string().into_bytes())?));
    ensure!(
        result.as_ref().is_err_and(|error| error.to_string().contains("not the leading controller's")),
        "{result:?}"
    );
    Ok(())
}

fn a_plugin_can_write_only_its_own_nodes_objects(cluster: &Cluster) -> Result<()> {
    hollow::add_copies(cluster, 0..1)?;
    let pod = cluster
        .own_pods("tessera-kubelet-plugin")?
        .into_iter()
        .find(|pod| pod["spec"]["nodeName"] == cluster.node())
        .context("no plugin")?;
    let bound = format!("--bound-object-name={}", text(&pod["metadata"]["name"]));
    let token = cluster.kubectl(&[
        "create",
        "token",
        "tessera-kubelet-plugin",
        "-n",
        NAMESPACE,
        "--bound-object-kind=Pod",
        &bound,
    ])?;
    let mut config: serde_json::Value =
        serde_json::from_str(&cluster.kubectl(&["config", "view", "--raw", "-o", "json"])?)?;
    config["users"][0]["user"] = json!({"token": token.trim()});
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, config.to_string())?;
    let as_plugin = |arguments: &[&str], input: &str| {
        cluster.command("kubectl").env("KUBECONFIG", file.path()).args(arguments).output_with(input)
    };
    let replace = |path: String, subresource: &str| {
        as_plugin(
            &["replace", "--raw", &format!("{path}{subresource}?dryRun=All"), "-f", "-"],
            &cluster.api.get(&path)?.to_string(),
        )
    };
    let gpu_node = |node: &str| format!("/apis/tessera.dev/v1alpha1/gpunodes/{node}");
    let slice = |node: &str| {
        anyhow::Ok(format!(
            "/apis/resource.k8s.io/v1/resourceslices/{}",
            text(&cluster.slices(node)?[0]["metadata"]["name"])
        ))
    };

    replace(gpu_node(cluster.node()), "/status")?;
    replace(slice(cluster.node())?, "")?;
    let api = Api::connect(file.path())?;
    let patch = |node: &str, patch: &str| {
        anyhow::Ok(api.patch(&format!("/api/v1/nodes/{node}?dryRun=All"), &patch.parse()?)?.to_string())
    };
    patch(cluster.node(), r#"{"metadata": {"labels": {"nvidia.com/gpu.count": "1"}}}"#)?;
    for (result, words) in [
        (replace(gpu_node("hollow-0"), "/status"), "only the objects of its own node"),
        (replace(slice("hollow-0")?, ""), "only the objects of its own node"),
        (as_plugin(&["delete", "--raw", &slice("hollow-0")?], ""), "only the objects of its own node"),
        (replace(gpu_node(cluster.node()), ""), "cannot update"),
        (
            patch("hollow-0", r#"{"metadata": {"labels": {"tessera.dev/cuda": "1"}}}"#),
            "only the objects of its own node",
        ),
        (patch(cluster.node(), r#"{"metadata": {"labels": {"team": "a"}}}"#), "only its own labels"),
        (patch(cluster.node(), r#"{"metadata": {"labels": {"kubernetes.io/os": null}}}"#), "only its own labels"),
        (patch(cluster.node(), r#"{"spec": {"unschedulable": true}}"#), "only its own labels"),
    ] {
        ensure!(result.as_ref().is_err_and(|error| format!("{error:#}").contains(words)), "{result:?}");
    }

    // The controller's pod is admitted where the restricted profile is enforced.
    let enforce = |level: &str| cluster.label_namespace("other", json!({"pod-security.kubernetes.io/enforce": level}));
    let mut spec = cluster.own_pods("tessera-controller")?.remove(0)["spec"].take();
    spec["serviceAccountName"] = "default".into();
    spec["serviceAccount"] = "default".into();
    spec["priorityClassName"].take();
    spec["priority"].take();
    enforce("restricted")?;
    cluster.api.create(
        &format!("{}?dryRun=All", collection("pods", "other/")),
        &json!({"metadata": {"name": "controller"}, "spec": spec}),
    )?;
    enforce("privileged")?;
    Ok(())
}

fn uninstalling_waits_for_claims_and_leaves_nothing(cluster: &Cluster) -> Result<()> {
    let uninstall = || cluster.command("helm").args(["uninstall", "tessera", "-n", NAMESPACE]).output_of();
    cluster.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.running("a")?;
    let refused = uninstall().map_err(|error| error.to_string());
    ensure!(
        refused.as_ref().is_err_and(|message| message.contains("claims hold GPUs, 1 in all: default/a-gpu-")),
        "{refused:?}"
    );
    cluster.running("a")?;
    let refusal = refused.err().unwrap_or_default();
    let way_back = refusal.split_once("To keep it, run `helm ").and_then(|(_, rest)| rest.split('`').next());
    cluster.command("helm").args(way_back.context("the refusal has no way back")?.split(' ')).output_of()?;
    cluster.upgrade(&[])?;

    // A crashed controller leaves a holder and a gate.
    cluster.scale_controller(0)?;
    cluster.clear()?;
    cluster.submit_with("gated", &whole(1), |pod| {
        pod["spec"]["schedulingGates"] = json!([{"name": GATE}, {"name": "example.com/other"}])
    })?;
    ensure!(cluster.holders()?.len() == 1);
    uninstall()?;
    ensure!(
        cluster.holders()?.is_empty()
            && cluster.api.get(&path("pods", "gated"))?["spec"]["schedulingGates"]
                == json!([{"name": "example.com/other"}])
    );
    let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,clusterroles,deviceclasses,pods,leases";
    eventually("everything to go", || {
        let left = cluster.kubectl(&["get", kinds, "-n", NAMESPACE, "-o", "name"])?;
        holds!(
            !left.contains("tessera") && !left.contains(".plugin"),
            "{}",
            left.lines().filter(|line| !line.contains("system:")).collect::<String>()
        )
    })?;
    ensure!(!cluster.kubectl(&["get", "nodes", "--show-labels"])?.contains("tessera.dev/cuda"));
    cluster.install(&[])
}
