//! Upgrades, leader changes, privileges and uninstalling.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tessera_allocator::requests::{share, whole};
use tessera_api::names::{DRIVER, GATE};

use super::recovery::{containers, run_one_of_each};
use super::{Scenario, scenario};
use crate::cluster::{Api, Cluster, NAMESPACE, text};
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

pub fn an_upgrade_and_a_rollback_restart_no_workload(c: &Cluster) -> Result<()> {
    let before = run_one_of_each(c)?;
    let image = || {
        Ok::<_, anyhow::Error>(
            text(&c.own_pods("tessera-kubelet-plugin")?[0]["spec"]["containers"][0]["image"]).to_owned(),
        )
    };
    c.install(&["image.tag=next"])?;
    ensure!(image()?.ends_with(":next") && containers(c)? == before);
    c.command("helm").args(["rollback", "tessera", "-n", NAMESPACE]).args(c.helm_flags()).output_of()?;
    c.wait_until_serving()?;
    ensure!(image()?.ends_with(":dev") && containers(c)? == before);

    // As after a plugin that ends when the next one has started.
    let socket = format!("{}/tessera.sock", c.plugin_dir());
    c.shell(&format!("rm {socket} {}/plugins_registry/gpu.nvidia.com*", c.options.kubelet_dir))?;
    eventually("a new socket", || c.shell(&format!("test -S {socket}")))?;
    c.submit("later", &share(json!({"memory": "1Gi"}), &[]))?;
    c.running("later")?;

    let supervisors = || {
        anyhow::Ok(Vec::from_iter(c.own_pods("tessera-mps")?.into_iter().map(|mut pod| pod["metadata"]["uid"].take())))
    };
    let outdated = supervisors()?;
    c.clear()?;
    c.wait_for_mps_pods()?;
    holds!(supervisors()? != outdated, "the supervisor of an unused node was not replaced")
}

fn settings_outlive_their_node(c: &Cluster) -> Result<()> {
    let gpu_node = format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", c.node());
    let is_owned = || anyhow::Ok(!c.api.get(&gpu_node)?["metadata"]["ownerReferences"].is_null());
    let uuid = c.gpu_node(c.node())?["gpus"][0]["uuid"].take();
    c.api.patch(&gpu_node, &json!({"spec": {"gpus": [{"gpu": uuid, "exclude": true}]}}))?;
    eventually("the GpuNode to be freed", || holds!(!is_owned()?))?;

    c.api.delete(&format!("/api/v1/nodes/{}", c.node()))?;
    eventually("the slices to be collected", || holds!(c.slices(c.node())?.is_empty()))?;
    c.says("gpu doctor", &["kept for a node that is not in the cluster"])?;
    c.backend.restart_kubelet(c.node())?;
    c.wait_until_serving()?;
    eventually("three GPUs to be offered", || holds!(c.devices(c.node())?.len() == 3))?;

    c.api.patch(&gpu_node, &json!({"spec": {"gpus": null}}))?;
    eventually("the GpuNode to be handed back", || holds!(is_owned()?))
}

fn a_standby_takes_over_and_a_deposed_leader_is_refused(c: &Cluster) -> Result<()> {
    let leader = eventually("a leader", || c.leader())?;
    c.api.delete(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{leader}"))?;
    eventually("another leader", || holds!(c.leader()? != leader))?;
    c.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    c.running("a")?;
    ensure!(by_controller(&c.claim_of("a")?));
    c.wait_until_serving()?;

    // A write under the controller's account that the leader did not plan, as a deposed one would send it.
    c.api.create(
        &collection("resourceclaims", "b"),
        &json!({"metadata": {"name": "b"}, "spec": {"devices": whole(1)}}),
    )?;
    let free = crate::direct::gpu_names(c)?.pop().context("there is no GPU")?;
    let status = json!({"status": {"allocation": {"devices": {"results": [{"request": "gpu", "driver": DRIVER, "pool": c.node(), "device": free}]}}}});
    let request = http::Request::patch(format!("{}/status", path("resourceclaims", "b")))
        .header("content-type", "application/merge-patch+json")
        .header("impersonate-user", format!("system:serviceaccount:{NAMESPACE}:tessera-controller"));
    let result = c.api.runtime.block_on(c.api.client.request_text(request.body(status.to_string().into_bytes())?));
    ensure!(
        result.as_ref().is_err_and(|error| error.to_string().contains("not the leading controller's")),
        "{result:?}"
    );
    Ok(())
}

fn a_plugin_can_write_only_its_own_nodes_objects(c: &Cluster) -> Result<()> {
    crate::hollow::add_copies(c, 0..1)?;
    let pod = c
        .own_pods("tessera-kubelet-plugin")?
        .into_iter()
        .find(|pod| pod["spec"]["nodeName"] == c.node())
        .context("no plugin")?;
    let bound = format!("--bound-object-name={}", text(&pod["metadata"]["name"]));
    let token =
        c.kubectl(&["create", "token", "tessera-kubelet-plugin", "-n", NAMESPACE, "--bound-object-kind=Pod", &bound])?;
    let mut config: serde_json::Value = serde_json::from_str(&c.kubectl(&["config", "view", "--raw", "-o", "json"])?)?;
    config["users"][0]["user"] = json!({"token": token.trim()});
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, config.to_string())?;
    let as_plugin = |arguments: &[&str], input: &str| {
        c.command("kubectl").env("KUBECONFIG", file.path()).args(arguments).output_with(input)
    };
    let replace = |path: String, subresource: &str| {
        as_plugin(
            &["replace", "--raw", &format!("{path}{subresource}?dryRun=All"), "-f", "-"],
            &c.api.get(&path)?.to_string(),
        )
    };
    let gpu_node = |node: &str| format!("/apis/tessera.dev/v1alpha1/gpunodes/{node}");
    let slice = |node: &str| {
        Ok::<_, anyhow::Error>(format!(
            "/apis/resource.k8s.io/v1/resourceslices/{}",
            text(&c.slices(node)?[0]["metadata"]["name"])
        ))
    };

    replace(gpu_node(c.node()), "/status")?;
    replace(slice(c.node())?, "")?;
    let api = Api::connect(file.path())?;
    let patch = |node: &str, patch: &str| {
        anyhow::Ok(api.patch(&format!("/api/v1/nodes/{node}?dryRun=All"), &patch.parse()?)?.to_string())
    };
    patch(c.node(), r#"{"metadata": {"labels": {"nvidia.com/gpu.count": "1"}}}"#)?;
    for (result, words) in [
        (replace(gpu_node("hollow-0"), "/status"), "only the objects of its own node"),
        (replace(slice("hollow-0")?, ""), "only the objects of its own node"),
        (as_plugin(&["delete", "--raw", &slice("hollow-0")?], ""), "only the objects of its own node"),
        (replace(gpu_node(c.node()), ""), "cannot update"),
        (
            patch("hollow-0", r#"{"metadata": {"labels": {"tessera.dev/cuda": "1"}}}"#),
            "only the objects of its own node",
        ),
        (patch(c.node(), r#"{"metadata": {"labels": {"team": "a"}}}"#), "only its own labels"),
        (patch(c.node(), r#"{"metadata": {"labels": {"kubernetes.io/os": null}}}"#), "only its own labels"),
        (patch(c.node(), r#"{"spec": {"unschedulable": true}}"#), "only its own labels"),
    ] {
        ensure!(result.as_ref().is_err_and(|error| format!("{error:#}").contains(words)), "{result:?}");
    }

    // The controller's pod is admitted where the restricted profile is enforced.
    let enforce = |level: &str| {
        c.api.patch(
            "/api/v1/namespaces/other",
            &json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}),
        )
    };
    let mut spec = c.own_pods("tessera-controller")?.remove(0)["spec"].take();
    (spec["serviceAccountName"], spec["serviceAccount"]) = ("default".into(), "default".into());
    spec["priorityClassName"].take();
    spec["priority"].take();
    enforce("restricted")?;
    c.api.create(
        &format!("{}?dryRun=All", collection("pods", "other/")),
        &json!({"metadata": {"name": "controller"}, "spec": spec}),
    )?;
    enforce("privileged").map(drop)
}

fn uninstalling_waits_for_claims_and_leaves_nothing(c: &Cluster) -> Result<()> {
    let uninstall = || c.command("helm").args(["uninstall", "tessera", "-n", NAMESPACE]).output_of();
    c.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    c.running("a")?;
    let refused = uninstall().map_err(|error| error.to_string());
    ensure!(
        refused.as_ref().is_err_and(|message| message.contains("1 claims hold GPUs: default/a-gpu-")),
        "{refused:?}"
    );
    c.running("a")?;
    let refusal = refused.err().unwrap_or_default();
    let way_back = refusal.split_once("To keep it, run `helm ").and_then(|(_, rest)| rest.split('`').next());
    c.command("helm").args(way_back.context("the refusal has no way back")?.split(' ')).output_of()?;
    c.upgrade(&[])?;

    // A crashed controller leaves a holder and a gate.
    c.scale_controller(0)?;
    c.clear()?;
    c.submit_with("gated", &whole(1), |pod| {
        pod["spec"]["schedulingGates"] = json!([{"name": GATE}, {"name": "example.com/other"}])
    })?;
    ensure!(c.holders()?.len() == 1);
    uninstall()?;
    ensure!(
        c.holders()?.is_empty()
            && c.api.get(&path("pods", "gated"))?["spec"]["schedulingGates"] == json!([{"name": "example.com/other"}])
    );
    let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,clusterroles,deviceclasses,pods,leases";
    eventually("everything to go", || {
        let left = c.kubectl(&["get", kinds, "-n", NAMESPACE, "-o", "name"])?;
        holds!(
            !left.contains("tessera") && !left.contains(".plugin"),
            "{}",
            left.lines().filter(|it| !it.contains("system:")).collect::<String>()
        )
    })?;
    ensure!(!c.kubectl(&["get", "nodes", "--show-labels"])?.contains("tessera.dev/cuda"));
    c.install(&[])
}
