//! Sick GPUs.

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
fn sick(c: &Cluster, expected: &[usize]) -> Result<()> {
    eventually(&format!("GPUs {expected:?} to be out of service"), || {
        let (status, devices) = (c.gpu_node(c.node())?, c.devices(c.node())?);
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

fn on_gpu(c: &Cluster, name: &str, index: usize) -> Result<()> {
    c.submit(name, &request(CLASS_GPU, 1, &[&one_of("uuid", &[&c.gpus()?.gpus[index].uuid])]))?;
    c.running(name).map(drop)
}

fn xid_79_takes_one_of_eight_gpus_out_until_it_recovers(c: &Cluster) -> Result<()> {
    on_gpu(c, "victim", 3)?;
    c.fault(Fault::Xid { gpu: 3, code: 79 })?;
    c.told("victim", &["GpuUnhealthy", "XID 79"])?;
    sick(c, &[3])?;
    if !c.options.feature_gates.is_empty() {
        ensure!(c.devices(c.node())?.iter().any(|device| device["taints"][0]["key"] == "tessera.dev/unhealthy"));
        // Kubelet 1.34 does not show the health of a claim from a template in the pod's status, but it does store it.
        eventually("the kubelet's word", || {
            let stored = c.shell(&format!("cat {}/dra_health_state", c.options.kubelet_dir))?;
            holds!(stored.contains("\"Unhealthy\"") && stored.contains(&gpu_names(c)?[3]), "{stored}")
        })?;
    }
    c.end("victim")?;
    c.gone("victim")?;
    c.restart_plugins()?;
    c.submit("seven", &whole(7))?;
    ensure!(c.sees("seven")?.len() == 7);
    c.submit("eighth", &whole(1))?;
    c.told("eighth", &["GpuPending", "unhealthy", "XID 79"])?;

    let plugins = c.own_pods("tessera-kubelet-plugin")?;
    c.fault(Fault::Recover { gpu: 3 })?;
    ensure!(c.sees("eighth")?[0].contains(&c.gpus()?.gpus[3].uuid));
    ensure!(c.own_pods("tessera-kubelet-plugin")? == plugins, "the plugin restarted");
    Ok(())
}

fn only_faults_of_the_gpu_mark_it_and_they_reach_every_share(c: &Cluster) -> Result<()> {
    let (pods, gpus) = (["a", "b", "other/c"], c.gpus()?.gpus);
    let on_first = share(json!({"memory": "1Gi"}), &[&one_of("parentUUID", &[&gpus[0].uuid])]);
    pods.into_iter().try_for_each(|pod| c.submit(pod, &on_first))?;
    pods.into_iter().try_for_each(|pod| c.running(pod).map(drop))?;
    for (gpu, code) in [(1, 43), (2, 94), (0, 109)] {
        c.fault(Fault::Xid { gpu, code })?;
    }
    c.fault(Fault::Ecc { gpu: 4 })?;
    pods.into_iter().try_for_each(|pod| c.told(pod, &["GpuUnhealthy", "XID 109"]).map(drop))?;
    sick(c, &[0, 4])?;
    [0, 4].into_iter().try_for_each(|gpu| c.fault(Fault::Recover { gpu }))?;
    c.told("a", &["GpuRecovered"])?;
    sick(c, &[])
}

fn each_xid_that_needs_a_reset_takes_its_gpu_out(c: &Cluster) -> Result<()> {
    let codes = [110, 136, 155, 156, 158];
    codes.into_iter().enumerate().try_for_each(|(gpu, code)| c.fault(Fault::Xid { gpu, code }))?;
    sick(c, &[0, 1, 2, 3, 4])?;
    for (gpu, code) in codes.into_iter().enumerate() {
        c.says("gpu doctor", &[&format!("GPU {gpu}: XID {code}")])?;
        c.fault(Fault::Recover { gpu })?;
    }
    sick(c, &[])
}

fn lost_and_hung_gpus_leave_the_others_in_service(c: &Cluster) -> Result<()> {
    let names = gpu_names(c)?;
    on_gpu(c, "victim", 0)?;
    c.fault(Fault::Lose { gpu: 0 })?;
    c.fault(Fault::Hang { gpu: 1 })?;
    c.told("victim", &["GpuUnhealthy"])?;
    sick(c, &[0, 1])?;
    c.restart_plugins()?;
    c.submit("rest", &whole(6))?;
    c.running("rest")?;
    sick(c, &[0, 1])?;
    ensure!(gpu_names(c)? == names, "a GPU has another name");
    c.end("victim")?;
    c.gone("victim")?;
    [0, 1].into_iter().try_for_each(|gpu| c.fault(Fault::Recover { gpu }))?;
    sick(c, &[])
}

/// The replicas name their claim, so a replacement could keep that on the lost GPU.
fn a_replica_that_crashes_on_a_lost_gpu_moves_to_a_sound_one(c: &Cluster) -> Result<()> {
    let claim = json!({"metadata": {"name": "server"}, "spec": {"devices": whole(1)}});
    c.api.create(&collection("resourceclaims", "server"), &claim)?;
    let mut server = pod("server", json!([{"name": "gpu", "resourceClaimName": "server"}]));
    let script = "while gpu-load --memory 1Gi --seconds 1; do :; done; exit 1";
    server["spec"]["containers"][0]["command"][2] = script.into();
    server["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": c.node()});
    c.deploy(&server, 1)?;
    let first = c.pod_labelled("app=server", is_ready)?;
    let device = devices(&c.claim_of(&first)?).remove(0);
    let gpu = gpu_names(c)?.iter().position(|name| *name == device).context("the claim has no whole GPU")?;

    c.fault(Fault::Lose { gpu })?;
    c.told(&first, &["GpuEvicted", &device, "has a fault"])?;
    c.gone(&first)?;
    let second = c.pod_labelled("app=server", is_ready)?;
    ensure!(devices(&c.claim_of(&second)?) != [device], "the replacement has the lost GPU");
    c.fault(Fault::Recover { gpu })?;
    sick(c, &[])
}
