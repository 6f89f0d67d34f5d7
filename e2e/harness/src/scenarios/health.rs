//! GPUs that become unhealthy, and recover.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tessera_allocator::requests::{one_of, request, share, whole};
use tessera_api::names::CLASS_GPU;
use tessera_simulator::Fault;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, items, text};
use crate::direct::gpu_names;
use crate::machine::eventually;
use crate::workloads::{collection, devices, is_ready, pod};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(xid_79_takes_one_of_eight_gpus_out_until_it_recovers, "h100:8"),
        scenario!(xid_79_takes_one_of_eight_gpus_out_until_it_recovers, "h100:8", beta),
        scenario!(only_faults_of_the_gpu_mark_it_and_they_reach_every_share, "h100:8"),
        scenario!(each_xid_that_needs_a_reset_takes_its_gpu_out, "h100:8"),
        scenario!(lost_and_hung_gpus_leave_the_others_in_service, "h100:8"),
        scenario!(a_replica_that_crashes_on_a_lost_gpu_moves_to_a_sound_one, "h100:8"),
    ]
}

/// Waits until exactly the GPUs at these indexes are unhealthy, and are tainted or withdrawn.
fn wait_for_unhealthy(cluster: &Cluster, expected: &[usize]) -> Result<()> {
    eventually(&format!("GPUs {expected:?} to be out of service"), || {
        let status = cluster.gpu_node(cluster.node())?;
        let devices = cluster.devices(cluster.node())?;
        ensure!(items(&status["gpus"]).len() == 8, "{}", status["summary"]);
        for (index, gpu) in items(&status["gpus"]).iter().enumerate() {
            let mut own = devices.iter().filter(|device| text(&device["name"]).starts_with(text(&gpu["name"])));
            let offered = own.any(|device| device["taints"].is_null());
            ensure!(
                offered != expected.contains(&index) && offered == gpu["unhealthy"].is_null(),
                "{}",
                status["summary"]
            );
        }
        Ok(())
    })
}

fn on_gpu(cluster: &Cluster, name: &str, index: usize) -> Result<()> {
    cluster.submit(name, &request(CLASS_GPU, 1, &[&one_of("uuid", &[&cluster.gpus()?.gpus[index].uuid])]))?;
    cluster.running(name)?;
    Ok(())
}

fn xid_79_takes_one_of_eight_gpus_out_until_it_recovers(cluster: &Cluster) -> Result<()> {
    on_gpu(cluster, "victim", 3)?;
    cluster.fault(Fault::Xid { gpu: 3, code: 79 })?;
    cluster.told("victim", &["GpuUnhealthy", "XID 79"])?;
    wait_for_unhealthy(cluster, &[3])?;
    if !cluster.options.feature_gates.is_empty() {
        ensure!(
            cluster.devices(cluster.node())?.iter().any(|device| device["taints"][0]["key"] == "tessera.dev/unhealthy")
        );
        // Kubelet 1.34 does not show the health of a claim from a template in the pod's status, but it does store it.
        eventually("the kubelet's word", || {
            let stored = cluster.shell(&format!("cat {}/dra_health_state", cluster.options.kubelet_dir))?;
            holds!(stored.contains("\"Unhealthy\"") && stored.contains(&gpu_names(cluster)?[3]), "{stored}")
        })?;
    }
    cluster.end("victim")?;
    cluster.gone("victim")?;
    cluster.restart_plugins()?;
    cluster.submit("seven", &whole(7))?;
    ensure!(cluster.sees("seven")?.len() == 7);
    cluster.submit("eighth", &whole(1))?;
    cluster.told("eighth", &["GpuPending", "unhealthy", "XID 79"])?;

    let plugins = cluster.own_pods("tessera-kubelet-plugin")?;
    cluster.fault(Fault::Recover { gpu: 3 })?;
    ensure!(cluster.sees("eighth")?[0].contains(&cluster.gpus()?.gpus[3].uuid));
    ensure!(cluster.own_pods("tessera-kubelet-plugin")? == plugins, "the plugin restarted");
    Ok(())
}

fn only_faults_of_the_gpu_mark_it_and_they_reach_every_share(cluster: &Cluster) -> Result<()> {
    let pods = ["a", "b", "other/c"];
    let gpus = cluster.gpus()?.gpus;
    let on_first = share(json!({"memory": "1Gi"}), &[&one_of("parentUUID", &[&gpus[0].uuid])]);
    for pod in pods {
        cluster.submit(pod, &on_first)?;
    }
    for pod in pods {
        cluster.running(pod)?;
    }
    for (gpu, code) in [(1, 43), (2, 94), (0, 109)] {
        cluster.fault(Fault::Xid { gpu, code })?;
    }
    cluster.fault(Fault::Ecc { gpu: 4 })?;
    for pod in pods {
        cluster.told(pod, &["GpuUnhealthy", "XID 109"])?;
    }
    wait_for_unhealthy(cluster, &[0, 4])?;
    for gpu in [0, 4] {
        cluster.fault(Fault::Recover { gpu })?;
    }
    cluster.told("a", &["GpuRecovered"])?;
    wait_for_unhealthy(cluster, &[])
}

fn each_xid_that_needs_a_reset_takes_its_gpu_out(cluster: &Cluster) -> Result<()> {
    let codes = [110, 136, 155, 156, 158];
    for (gpu, code) in codes.into_iter().enumerate() {
        cluster.fault(Fault::Xid { gpu, code })?;
    }
    wait_for_unhealthy(cluster, &[0, 1, 2, 3, 4])?;
    for (gpu, code) in codes.into_iter().enumerate() {
        cluster.says("gpu doctor", &[&format!("GPU {gpu}: XID {code}")])?;
        cluster.fault(Fault::Recover { gpu })?;
    }
    wait_for_unhealthy(cluster, &[])
}

fn lost_and_hung_gpus_leave_the_others_in_service(cluster: &Cluster) -> Result<()> {
    let names = gpu_names(cluster)?;
    on_gpu(cluster, "victim", 0)?;
    cluster.fault(Fault::Lose { gpu: 0 })?;
    cluster.fault(Fault::Hang { gpu: 1 })?;
    cluster.told("victim", &["GpuUnhealthy"])?;
    wait_for_unhealthy(cluster, &[0, 1])?;
    cluster.restart_plugins()?;
    cluster.submit("rest", &whole(6))?;
    cluster.running("rest")?;
    wait_for_unhealthy(cluster, &[0, 1])?;
    ensure!(gpu_names(cluster)? == names, "a GPU has another name");
    cluster.end("victim")?;
    cluster.gone("victim")?;
    for gpu in [0, 1] {
        cluster.fault(Fault::Recover { gpu })?;
    }
    wait_for_unhealthy(cluster, &[])
}

/// The replicas name their claim, so a replacement could keep that on the lost GPU.
fn a_replica_that_crashes_on_a_lost_gpu_moves_to_a_sound_one(cluster: &Cluster) -> Result<()> {
    let claim = json!({"metadata": {"name": "server"}, "spec": {"devices": whole(1)}});
    cluster.api.create(&collection("resourceclaims", "server"), &claim)?;
    let mut server = pod("server", json!([{"name": "gpu", "resourceClaimName": "server"}]));
    let script = "while gpu-load --memory 1Gi --seconds 1; do :; done; exit 1";
    server["spec"]["containers"][0]["command"][2] = script.into();
    server["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    cluster.deploy(&server, 1)?;
    let first = cluster.pod_labelled("app=server", is_ready)?;
    let device = devices(&cluster.claim_of(&first)?).remove(0);
    let gpu = gpu_names(cluster)?.iter().position(|name| *name == device).context("the claim has no whole GPU")?;

    cluster.fault(Fault::Lose { gpu })?;
    cluster.told(&first, &["GpuEvicted", &device, "has a fault"])?;
    cluster.gone(&first)?;
    let second = cluster.pod_labelled("app=server", is_ready)?;
    ensure!(devices(&cluster.claim_of(&second)?) != [device], "the replacement has the lost GPU");
    cluster.fault(Fault::Recover { gpu })?;
    wait_for_unhealthy(cluster, &[])
}
