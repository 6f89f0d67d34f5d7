//! Shares, and NVIDIA's ways of sharing within one claim.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, request, share, slice, whole};
use tessera_api::names::{CLASS_SHARED, DRIVER};
use tessera_simulator::Fault;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, items};
use crate::machine::eventually;
use crate::workloads::devices;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_fifth_share_waits_for_one_to_end, "h100:2"),
        scenario!(a_fifth_share_waits_for_one_to_end, "h100:2", beta),
        scenario!(capacity_requests_size_a_share, "h100:2", beta),
        scenario!(strategies_never_meet_and_mps_outlives_the_plugin, "h100:2"),
        scenario!(an_overrun_is_stopped_and_its_neighbour_is_not, "h100:2"),
        scenario!(an_overrun_can_be_only_reported, "h100:2"),
        scenario!(nvidias_configs_work_under_a_classs_ceiling, "h100:2"),
        scenario!(a_failing_mps_daemon_is_named_and_undone, "h100:2"),
    ]
}

fn a_fifth_share_waits_for_one_to_end(cluster: &Cluster) -> Result<()> {
    let names = ["a", "other/b", "c", "other/d"];
    let thirty = share(json!({"memory": "30Gi"}), &[]);
    for name in names {
        cluster.submit_running(name, &thirty, "gpu-load --memory 29Gi &")?;
    }
    for name in names {
        cluster.logged(name, "holding 29696 MiB")?;
    }
    cluster.submit("fifth", &thirty)?;
    cluster.told("fifth", &["GpuPending", "Waiting can help"])?;
    ensure!(cluster.holders()?.len() == 2);
    cluster.without_controller(|| {
        cluster.submit("whole", &whole(1))?;
        cluster.told("whole", &["FailedScheduling", "cannot allocate"])?;
        holds!(devices(&cluster.claim_of("whole")?).is_empty(), "kube-scheduler got a carved GPU")
    })?;
    let freed = cluster.sees("other/b")?;
    cluster.end("other/b")?;
    ensure!(cluster.sees("fifth")? == freed);
    for name in ["a", "c", "other/d"] {
        cluster.exec(name, "", "pidof gpu-load")?;
    }
    Ok(())
}

fn capacity_requests_size_a_share(cluster: &Cluster) -> Result<()> {
    let mut sized = request(CLASS_SHARED, 1, &[]);
    sized["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": "4Gi", "compute": "30"}});
    cluster.submit_running("a", &sized, "gpu-load --memory 5Gi; gpu-load --memory 3Gi &")?;
    ensure!(cluster.logged("a", "30% of threads")?.contains("out of memory"));
    Ok(())
}

fn strategies_never_meet_and_mps_outlives_the_plugin(cluster: &Cluster) -> Result<()> {
    let mps = share(json!({"memory": "4Gi", "compute": 25}), &[]);
    cluster.submit_with("mps", &mps, |pod| {
        crate::workloads::set_script(pod, "gpu-load --memory 5Gi; gpu-load --memory 3Gi &");
        pod["spec"]["securityContext"] = json!({"runAsUser": 1000});
    })?;
    cluster.submit_running(
        "sliced",
        &share(json!({"memory": "4Gi", "strategy": "TimeSlicing"}), &[]),
        "gpu-load --memory 3Gi &",
    )?;
    ensure!(cluster.logged("mps", "(MPS, 25% of threads)")?.contains("out of memory"));
    cluster.logged("sliced", "(no MPS)")?;
    ensure!(cluster.sees("mps")? != cluster.sees("sliced")?);
    let shm = |pod| cluster.exec(pod, "", "grep ' /dev/shm ' /proc/mounts");
    ensure!(shm("mps")? == shm("sliced")?, "the pod's /dev/shm was replaced");

    let server = || cluster.exec("mps", "", "pidof gpu-load; echo get_server_list | nvidia-cuda-mps-control");
    let before = server()?;
    cluster.restart_plugins()?;
    cluster.submit_running("later", &mps, "gpu-load --memory 3Gi &")?;
    cluster.logged("later", "(MPS")?;
    ensure!(server()? == before && before.lines().count() == 2, "{before}");
    Ok(())
}

/// Each process keeps to the limit, and together they do not.
const OVERRUN: &str = "gpu-load --memory 3Gi & gpu-load --memory 3Gi &";

fn an_overrun_is_stopped_and_its_neighbour_is_not(cluster: &Cluster) -> Result<()> {
    for strategy in ["MPS", "TimeSlicing"] {
        let four = share(json!({"memory": "4Gi", "strategy": strategy}), &[]);
        let [calm, greedy] = ["calm", "greedy"].map(|name| format!("{name}-{}", strategy.to_lowercase()));
        cluster.submit_running(&calm, &four, "gpu-load --memory 4Gi &")?;
        cluster.logged(&calm, "holding")?;
        cluster.submit_running(&greedy, &four, OVERRUN)?;
    }
    for strategy in ["mps", "timeslicing"] {
        let greedy = format!("greedy-{strategy}");
        cluster.told(&greedy, &["GpuMemoryExceeded", "used 6144 MiB", "share of 4096 MiB", "were stopped"])?;
        cluster.told(&greedy, &["GpuEvicted"])?;
        cluster.gone(&greedy)?;
        cluster.exec(&format!("calm-{strategy}"), "", "pidof gpu-load")?;
    }
    Ok(())
}

fn an_overrun_can_be_only_reported(cluster: &Cluster) -> Result<()> {
    cluster.install(&["shares.onOverrun=Report"])?;
    cluster.submit_running("greedy", &share(json!({"memory": "4Gi"}), &[]), OVERRUN)?;
    cluster.told("greedy", &["GpuMemoryExceeded", "used 6144 MiB", "keeps running"])?;
    ensure!(cluster.exec("greedy", "", "pidof gpu-load")?.split_whitespace().count() == 2);
    ensure!(items(&cluster.gpu_node(cluster.node())?["evictions"]).is_empty());
    Ok(())
}

fn mps_config(kind: &str, threads: u32, memory: &str) -> Value {
    let limits = json!({"defaultActiveThreadPercentage": threads, "defaultPinnedDeviceMemoryLimit": memory});
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": {"strategy": "MPS", "mpsConfig": limits}})
}

fn nvidias_configs_work_under_a_classs_ceiling(cluster: &Cluster) -> Result<()> {
    let selectors = json!([{"cel": {"expression": format!("device.attributes['{DRIVER}'].type == 'gpu'")}}]);
    let config = configured(json!({}), mps_config("GpuConfig", 40, "2Gi"))["config"].take();
    cluster.api.create(
        "/apis/resource.k8s.io/v1/deviceclasses",
        &json!({"metadata": {"name": "capped"}, "spec": {"selectors": selectors, "config": config}}),
    )?;
    let script = "gpu-load --memory 3Gi; gpu-load --memory 1Gi &";
    cluster.submit_running(
        "capped",
        &configured(request("capped", 1, &[]), mps_config("GpuConfig", 100, "50Gi")),
        script,
    )?;
    cluster.submit_running("slice", &configured(slice("2g.20gb"), mps_config("MigDeviceConfig", 60, "2Gi")), script)?;
    ensure!(cluster.logged("capped", "(MPS, 40% of threads)")?.contains("out of memory"));
    let log = cluster.logged("slice", "(MPS, 60% of threads)")?;
    ensure!(log.contains("out of memory") && log.contains("on MIG-"), "{log}");
    cluster.api.delete("/apis/resource.k8s.io/v1/deviceclasses/capped")
}

fn a_failing_mps_daemon_is_named_and_undone(cluster: &Cluster) -> Result<()> {
    cluster.fault(Fault::MpsFails { on: true })?;
    cluster.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.told("a", &["FailedPrepareDynamicResources", "starting MPS", "the daemon ended"])?;
    eventually("the roll-back", || crate::agreement::check_claims(cluster, cluster.node(), &[]))?;
    cluster.clear()?;
    cluster.fault(Fault::MpsFails { on: false })
}
