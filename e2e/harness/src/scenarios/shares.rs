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

fn a_fifth_share_waits_for_one_to_end(c: &Cluster) -> Result<()> {
    let (names, thirty) = (["a", "other/b", "c", "other/d"], share(json!({"memory": "30Gi"}), &[]));
    names.into_iter().try_for_each(|name| c.submit_running(name, &thirty, "gpu-load --memory 29Gi &"))?;
    names.into_iter().try_for_each(|name| c.logged(name, "holding 29696 MiB").map(drop))?;
    c.submit("fifth", &thirty)?;
    c.told("fifth", &["GpuPending", "Waiting can help"])?;
    ensure!(c.holders()?.len() == 2);
    c.without_controller(|| {
        c.submit("whole", &whole(1))?;
        c.told("whole", &["FailedScheduling", "cannot allocate"])?;
        holds!(devices(&c.claim_of("whole")?).is_empty(), "kube-scheduler got a carved GPU")
    })?;
    let freed = c.sees("other/b")?;
    c.end("other/b")?;
    ensure!(c.sees("fifth")? == freed);
    ["a", "c", "other/d"].into_iter().try_for_each(|name| c.exec(name, "", "pidof gpu-load").map(drop))
}

fn capacity_requests_size_a_share(c: &Cluster) -> Result<()> {
    let mut sized = request(CLASS_SHARED, 1, &[]);
    sized["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": "4Gi", "compute": "30"}});
    c.submit_running("a", &sized, "gpu-load --memory 5Gi; gpu-load --memory 3Gi &")?;
    ensure!(c.logged("a", "30% of threads")?.contains("out of memory"));
    Ok(())
}

fn strategies_never_meet_and_mps_outlives_the_plugin(c: &Cluster) -> Result<()> {
    let mps = share(json!({"memory": "4Gi", "compute": 25}), &[]);
    c.submit_with("mps", &mps, |pod| {
        crate::workloads::set_script(pod, "gpu-load --memory 5Gi; gpu-load --memory 3Gi &");
        pod["spec"]["securityContext"] = json!({"runAsUser": 1000});
    })?;
    c.submit_running(
        "sliced",
        &share(json!({"memory": "4Gi", "strategy": "TimeSlicing"}), &[]),
        "gpu-load --memory 3Gi &",
    )?;
    ensure!(c.logged("mps", "(MPS, 25% of threads)")?.contains("out of memory"));
    c.logged("sliced", "(no MPS)")?;
    ensure!(c.sees("mps")? != c.sees("sliced")?);
    let shm = |pod| c.exec(pod, "", "grep ' /dev/shm ' /proc/mounts");
    ensure!(shm("mps")? == shm("sliced")?, "the pod's /dev/shm was replaced");

    let server = || c.exec("mps", "", "pidof gpu-load; echo get_server_list | nvidia-cuda-mps-control");
    let before = server()?;
    c.restart_plugins()?;
    c.submit_running("later", &mps, "gpu-load --memory 3Gi &")?;
    c.logged("later", "(MPS")?;
    ensure!(server()? == before && before.lines().count() == 2, "{before}");
    Ok(())
}

/// Each process keeps to the limit, and together they do not.
const OVERRUN: &str = "gpu-load --memory 3Gi & gpu-load --memory 3Gi &";

fn an_overrun_is_stopped_and_its_neighbour_is_not(c: &Cluster) -> Result<()> {
    for strategy in ["MPS", "TimeSlicing"] {
        let four = share(json!({"memory": "4Gi", "strategy": strategy}), &[]);
        let [calm, greedy] = ["calm", "greedy"].map(|name| format!("{name}-{}", strategy.to_lowercase()));
        c.submit_running(&calm, &four, "gpu-load --memory 4Gi &")?;
        c.logged(&calm, "holding")?;
        c.submit_running(&greedy, &four, OVERRUN)?;
    }
    for strategy in ["mps", "timeslicing"] {
        let greedy = format!("greedy-{strategy}");
        c.told(&greedy, &["GpuMemoryExceeded", "used 6144 MiB", "share of 4096 MiB", "were stopped"])?;
        c.told(&greedy, &["GpuEvicted"])?;
        c.gone(&greedy)?;
        c.exec(&format!("calm-{strategy}"), "", "pidof gpu-load")?;
    }
    Ok(())
}

fn an_overrun_can_be_only_reported(c: &Cluster) -> Result<()> {
    c.install(&["shares.onOverrun=Report"])?;
    c.submit_running("greedy", &share(json!({"memory": "4Gi"}), &[]), OVERRUN)?;
    c.told("greedy", &["GpuMemoryExceeded", "used 6144 MiB", "keeps running"])?;
    ensure!(c.exec("greedy", "", "pidof gpu-load")?.split_whitespace().count() == 2);
    ensure!(items(&c.gpu_node(c.node())?["evictions"]).is_empty());
    Ok(())
}

fn mps_config(kind: &str, threads: u32, memory: &str) -> Value {
    let limits = json!({"defaultActiveThreadPercentage": threads, "defaultPinnedDeviceMemoryLimit": memory});
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": {"strategy": "MPS", "mpsConfig": limits}})
}

fn nvidias_configs_work_under_a_classs_ceiling(c: &Cluster) -> Result<()> {
    let selectors = json!([{"cel": {"expression": format!("device.attributes['{DRIVER}'].type == 'gpu'")}}]);
    let config = configured(json!({}), mps_config("GpuConfig", 40, "2Gi"))["config"].take();
    c.api.create(
        "/apis/resource.k8s.io/v1/deviceclasses",
        &json!({"metadata": {"name": "capped"}, "spec": {"selectors": selectors, "config": config}}),
    )?;
    let script = "gpu-load --memory 3Gi; gpu-load --memory 1Gi &";
    c.submit_running("capped", &configured(request("capped", 1, &[]), mps_config("GpuConfig", 100, "50Gi")), script)?;
    c.submit_running("slice", &configured(slice("2g.20gb"), mps_config("MigDeviceConfig", 60, "2Gi")), script)?;
    ensure!(c.logged("capped", "(MPS, 40% of threads)")?.contains("out of memory"));
    let log = c.logged("slice", "(MPS, 60% of threads)")?;
    ensure!(log.contains("out of memory") && log.contains("on MIG-"), "{log}");
    c.api.delete("/apis/resource.k8s.io/v1/deviceclasses/capped")
}

fn a_failing_mps_daemon_is_named_and_undone(c: &Cluster) -> Result<()> {
    c.fault(Fault::MpsFails { on: true })?;
    c.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    c.told("a", &["FailedPrepareDynamicResources", "starting MPS", "the daemon ended"])?;
    eventually("the roll-back", || crate::agreement::check_claims(c, c.node(), &[]))?;
    c.clear()?;
    c.fault(Fault::MpsFails { on: false })
}
