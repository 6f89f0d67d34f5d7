//! A node converges by itself after it has lost something.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, share, slice, whole};
use tessera_simulator::{Fault, Spec};

use super::{Scenario, scenario};
use crate::agreement::{self, check_whole};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, DRIVER_DIR, NAMESPACE, text};
use crate::direct::{self, Kubelet};
use crate::machine::eventually;
use crate::workloads::{is_ready, long_time_slice, path};

const PODS: [&str; 3] = ["whole", "slice", "share"];

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(specs_records_and_slices_come_back, "h100:4"),
        scenario!(pods_end_with_no_driver_and_no_claim, "h100:4"),
        scenario!(a_claim_that_the_kubelet_forgot_makes_way, "h100:4", local_only),
        scenario!(a_pod_that_is_deleted_by_force_keeps_its_gpus_until_it_stops, "h100:4", local_only),
        scenario!(a_claim_in_use_outlasts_an_unprepare_and_can_be_prepared_again, "h100:4", local_only),
        scenario!(the_driver_is_replaced_under_a_running_plugin, "h100:4"),
        scenario!(pods_come_back_after_a_reboot, "h100:4"),
        scenario!(a_time_slice_comes_back_though_the_first_repair_fails, "h100:4", local_only),
    ]
}

/// Runs a pod on a whole GPU, a slice and a share, and returns each one's containers.
pub fn run_one_of_each(cluster: &Cluster) -> Result<Vec<Value>> {
    let claims = [whole(1), slice("2g.20gb"), share(json!({"memory": "4Gi"}), &[])];
    for (name, devices) in PODS.into_iter().zip(&claims) {
        cluster.submit_running(name, devices, "gpu-load --memory 1Gi &")?;
    }
    containers(cluster)
}

/// The containers of those pods, once each has its program on the GPU.
pub fn containers(cluster: &Cluster) -> Result<Vec<Value>> {
    let container = |name| {
        eventually("the pod's program", || cluster.exec(name, "", "pidof gpu-load"))?;
        Ok(cluster.running(name)?["status"]["containerStatuses"][0]["containerID"].take())
    };
    PODS.into_iter().map(container).collect()
}

fn specs_records_and_slices_come_back(cluster: &Cluster) -> Result<()> {
    let before = run_one_of_each(cluster)?;
    let hardware = cluster.gpus()?.gpus;
    cluster.shell("rm -r /var/run/cdi")?;
    agreement::settle(cluster)?;

    let record = |pod| {
        anyhow::Ok(format!("{}/claims/{}.json", cluster.plugin_dir(), text(&cluster.claim_of(pod)?["metadata"]["uid"])))
    };
    let damage = format!(
        "truncate -s 100 {}; sed -i s/gpu-/gpv-/ {}; rm {}",
        record("slice")?,
        record("share")?,
        record("whole")?
    );
    cluster.without_plugins(|| cluster.shell(&damage))?;
    for pod in PODS {
        cluster.told(pod, &["GpuRecordRebuilt"])?;
    }
    agreement::settle(cluster)?;

    let slice = cluster.slices(cluster.node())?.remove(0);
    cluster.backend.restart_kubelet(cluster.node())?;
    eventually("new slices", || {
        holds!(
            cluster
                .slices(cluster.node())?
                .first()
                .is_some_and(|new| new["metadata"]["uid"] != slice["metadata"]["uid"])
        )
    })?;
    cluster.submit("later", &whole(1))?;
    cluster.running("later")?;
    ensure!(containers(cluster)? == before && cluster.gpus()?.gpus == hardware, "a workload was disturbed");
    cluster.clear()?;
    agreement::settle(cluster)?;
    check_whole(cluster)
}

fn pods_end_with_no_driver_and_no_claim(cluster: &Cluster) -> Result<()> {
    run_one_of_each(cluster)?;
    cluster.shell(&format!("mv {DRIVER_DIR}/usr {DRIVER_DIR}/away"))?;
    eventually("the driver to be missed", || {
        holds!(text(&cluster.gpu_node(cluster.node())?["summary"]).contains("no GPU driver found"))
    })?;
    eventually("the devices to be withdrawn", || holds!(cluster.devices(cluster.node())?.is_empty()))?;
    // A forced delete takes the claim away before the kubelet unprepares it.
    cluster.api.delete("/api/v1/namespaces/default/pods/slice?gracePeriodSeconds=0")?;
    cluster.clear()?;
    eventually("the specs to go", || holds!(cluster.shell("ls /var/run/cdi")?.is_empty()))?;
    cluster.shell(&format!("mv {DRIVER_DIR}/away {DRIVER_DIR}/usr"))?;
    cluster.wait_until_serving()?;
    agreement::settle(cluster)?;
    check_whole(cluster)
}

fn a_claim_that_the_kubelet_forgot_makes_way(cluster: &Cluster) -> Result<()> {
    let claim = direct::allocate(cluster, "forgotten", cluster.node(), &whole(1), &direct::gpu_names(cluster)?[0])?;
    cluster.api.runtime.block_on(Kubelet::connect(cluster)?.prepare(&claim))?;
    cluster.api.delete(&path("resourceclaims", "forgotten"))?;
    cluster.submit("next", &whole(4))?;
    cluster.told("next", &["FailedPrepareDynamicResources", "claim forgotten"])?;
    ensure!(cluster.sees("next")?.len() == 4);
    agreement::settle(cluster)
}

/// The pod is slow to stop, and its owner loses patience. Within a minute the kubelet asks to release the claim.
fn a_pod_that_is_deleted_by_force_keeps_its_gpus_until_it_stops(cluster: &Cluster) -> Result<()> {
    const SLOW_PROGRAM: &str = "sleep\x00987";
    cluster.submit_with("old", &whole(4), |pod| {
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "trap '' TERM; sleep 987; true"]);
        pod["spec"]["terminationGracePeriodSeconds"] = 200.into();
    })?;
    cluster.running("old")?;
    let local = Local::find(&cluster.machine)?;
    cluster.end("old")?;
    cluster.told("old", &["Killing"])?;
    cluster.api.delete(&format!("{}?gracePeriodSeconds=0", path("pods", "old")))?;
    cluster.submit("next", &whole(4))?;
    cluster.told("next", &["FailedPrepareDynamicResources", "claim old-"])?;
    eventually("the kubelet to try to release the claim", || {
        let plugin = cluster.own_pods("tessera-kubelet-plugin")?.remove(0);
        let log = cluster.kubectl(&["logs", "-n", NAMESPACE, text(&plugin["metadata"]["name"])])?;
        holds!(log.contains("the claim keeps its devices while") || is_ready(&cluster.pod("next")?))
    })?;
    let still_running = local.pids(SLOW_PROGRAM);
    ensure!(still_running.len() == 1, "the old container has stopped by itself");
    ensure!(!is_ready(&cluster.pod("next")?), "both pods have the GPUs");
    cluster.shell(&format!("kill -KILL {}", still_running[0]))?;
    ensure!(cluster.sees("next")?.len() == 4);
    agreement::settle(cluster)
}

/// The kubelet does this to a claim that two pods share, if one of them is deleted by force.
fn a_claim_in_use_outlasts_an_unprepare_and_can_be_prepared_again(cluster: &Cluster) -> Result<()> {
    let before = run_one_of_each(cluster)?;
    let hardware = cluster.gpus()?.gpus;
    let kubelet = Kubelet::connect(cluster)?;
    for pod in PODS {
        cluster.api.runtime.block_on(kubelet.clone().unprepare(&cluster.claim_of(pod)?))?;
    }
    ensure!(cluster.shell("ls /var/run/cdi")?.is_empty(), "a new container could start with an unprepared claim");
    ensure!(
        cluster.shell(&format!("ls {}/claims", cluster.plugin_dir()))?.lines().count() == PODS.len(),
        "a record has gone"
    );
    for pod in PODS {
        cluster.api.runtime.block_on(kubelet.clone().prepare(&cluster.claim_of(pod)?))?;
    }
    agreement::settle(cluster)?;
    holds!(containers(cluster)? == before && cluster.gpus()?.gpus == hardware, "a workload was disturbed")
}

fn the_driver_is_replaced_under_a_running_plugin(cluster: &Cluster) -> Result<()> {
    let plugins = || {
        let pods = cluster.own_pods("tessera-kubelet-plugin")?;
        let containers = pods.iter().map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone());
        anyhow::Ok(Vec::from_iter(containers))
    };
    let before = plugins()?;
    cluster.kubectl(&["cordon", cluster.node()])?;
    eventually("the plugin to let go", || {
        holds!(text(&cluster.gpu_node(cluster.node())?["summary"]).contains("has let go"))
    })?;
    cluster.backend.install_gpus(&Spec {
        driver_version: "590.48.01".into(),
        cuda_version: 13010,
        ..Spec::parse(cluster.node(), "h100:4")?
    })?;
    cluster.kubectl(&["uncordon", cluster.node()])?;
    eventually("the new version", || {
        let devices = cluster.devices(cluster.node())?;
        holds!(devices.len() == 4 && devices[0]["attributes"]["driverVersion"]["version"] == "590.48.1")
    })?;
    cluster.submit("a", &whole(1))?;
    cluster.sees("a")?;
    ensure!(cluster.exec("a", "", "ls /lib/firmware/nvidia")?.trim() == "590.48.01" && plugins()? == before);
    Ok(())
}

fn pods_come_back_after_a_reboot(cluster: &Cluster) -> Result<()> {
    let before = run_one_of_each(cluster)?;
    let look = |script: &str| PODS.into_iter().map(|pod| cluster.exec(pod, "", script)).collect::<Result<Vec<_>>>();
    let gpu = "nvidia-smi -L | grep -o 'GPU-.*'";
    let numbers = "stat -c '%n %t:%T' /dev/nvidia[0-9]* /dev/nvidia-uvm";
    let gpus = look(gpu)?;
    let old_numbers = look(numbers)?;
    cluster.backend.reboot(cluster.node())?;
    eventually("new containers", || holds!(containers(cluster)?.iter().zip(&before).all(|(new, old)| new != old)))?;
    ensure!(look(gpu)? == gpus, "a pod has another GPU");
    ensure!(
        look(numbers)?.concat().lines().zip(old_numbers.concat().lines()).all(|(new, old)| new != old),
        "the numbers did not change"
    );
    ensure!(cluster.sees("slice")?[1].contains("2g.20gb"));
    cluster.logged("share", "(MPS")?;
    cluster.wait_until_serving()
}

fn a_time_slice_comes_back_though_the_first_repair_fails(cluster: &Cluster) -> Result<()> {
    let is_set = || anyhow::Ok(cluster.gpus()?.gpus.iter().any(|gpu| gpu.time_slice == 3));
    cluster.submit("a", &configured(whole(1), long_time_slice()))?;
    cluster.running("a")?;
    cluster.without_plugins(|| {
        cluster.backend.reboot(cluster.node())?;
        ensure!(!is_set()?);
        cluster.fault(Fault::Fail { call: "nvmlDeviceGetMinorNumber".into(), times: 1 })
    })?;
    eventually("the time slice", || holds!(is_set()?))
}
