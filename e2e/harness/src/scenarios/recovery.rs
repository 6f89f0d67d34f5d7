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
pub fn run_one_of_each(c: &Cluster) -> Result<Vec<Value>> {
    let claims = [whole(1), slice("2g.20gb"), share(json!({"memory": "4Gi"}), &[])];
    PODS.into_iter()
        .zip(&claims)
        .try_for_each(|(name, devices)| c.submit_running(name, devices, "gpu-load --memory 1Gi &"))?;
    containers(c)
}

/// The containers of those pods, once each has its program on the GPU.
pub fn containers(c: &Cluster) -> Result<Vec<Value>> {
    let container = |name| {
        eventually("the pod's program", || c.exec(name, "", "pidof gpu-load"))?;
        Ok(c.running(name)?["status"]["containerStatuses"][0]["containerID"].take())
    };
    PODS.into_iter().map(container).collect()
}

fn specs_records_and_slices_come_back(c: &Cluster) -> Result<()> {
    let (before, hardware) = (run_one_of_each(c)?, c.gpus()?.gpus);
    c.shell("rm -r /var/run/cdi")?;
    agreement::settle(c)?;

    let record = |pod| {
        Ok::<_, anyhow::Error>(format!("{}/claims/{}.json", c.plugin_dir(), text(&c.claim_of(pod)?["metadata"]["uid"])))
    };
    let damage = format!(
        "truncate -s 100 {}; sed -i s/gpu-/gpv-/ {}; rm {}",
        record("slice")?,
        record("share")?,
        record("whole")?
    );
    c.without_plugins(|| c.shell(&damage))?;
    PODS.into_iter().try_for_each(|pod| c.told(pod, &["GpuRecordRebuilt"]).map(drop))?;
    agreement::settle(c)?;

    let slice = c.slices(c.node())?.remove(0);
    c.backend.restart_kubelet(c.node())?;
    eventually("new slices", || {
        holds!(c.slices(c.node())?.first().is_some_and(|it| it["metadata"]["uid"] != slice["metadata"]["uid"]))
    })?;
    c.submit("later", &whole(1))?;
    c.running("later")?;
    ensure!(containers(c)? == before && c.gpus()?.gpus == hardware, "a workload was disturbed");
    c.clear()?;
    agreement::settle(c).and_then(|()| check_whole(c))
}

fn pods_end_with_no_driver_and_no_claim(c: &Cluster) -> Result<()> {
    run_one_of_each(c)?;
    c.shell(&format!("mv {DRIVER_DIR}/usr {DRIVER_DIR}/away"))?;
    eventually("the driver to be missed", || {
        holds!(text(&c.gpu_node(c.node())?["summary"]).contains("no GPU driver found"))
    })?;
    eventually("the devices to be withdrawn", || holds!(c.devices(c.node())?.is_empty()))?;
    // A forced delete takes the claim away before the kubelet unprepares it.
    c.api.delete("/api/v1/namespaces/default/pods/slice?gracePeriodSeconds=0")?;
    c.clear()?;
    eventually("the specs to go", || holds!(c.shell("ls /var/run/cdi")?.is_empty()))?;
    c.shell(&format!("mv {DRIVER_DIR}/away {DRIVER_DIR}/usr"))?;
    c.wait_until_serving()?;
    agreement::settle(c).and_then(|()| check_whole(c))
}

fn a_claim_that_the_kubelet_forgot_makes_way(c: &Cluster) -> Result<()> {
    let claim = direct::allocate(c, "forgotten", c.node(), &whole(1), &direct::gpu_names(c)?[0])?;
    c.api.runtime.block_on(Kubelet::connect(c)?.prepare(&claim))?;
    c.api.delete(&path("resourceclaims", "forgotten"))?;
    c.submit("next", &whole(4))?;
    c.told("next", &["FailedPrepareDynamicResources", "claim forgotten"])?;
    ensure!(c.sees("next")?.len() == 4);
    agreement::settle(c)
}

/// The pod is slow to stop, and its owner loses patience. Within a minute the kubelet asks to release the claim.
fn a_pod_that_is_deleted_by_force_keeps_its_gpus_until_it_stops(c: &Cluster) -> Result<()> {
    const SAVING: &str = "sleep\x00987";
    c.submit_with("old", &whole(4), |pod| {
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "trap '' TERM; sleep 987; true"]);
        pod["spec"]["terminationGracePeriodSeconds"] = 200.into();
    })?;
    c.running("old")?;
    let local = Local::find(&c.machine)?;
    c.end("old")?;
    c.told("old", &["Killing"])?;
    c.api.delete(&format!("{}?gracePeriodSeconds=0", path("pods", "old")))?;
    c.submit("next", &whole(4))?;
    c.told("next", &["FailedPrepareDynamicResources", "claim old-"])?;
    eventually("the kubelet to try to release the claim", || {
        let plugin = c.own_pods("tessera-kubelet-plugin")?.remove(0);
        let log = c.kubectl(&["logs", "-n", NAMESPACE, text(&plugin["metadata"]["name"])])?;
        holds!(log.contains("the claim keeps its devices while") || is_ready(&c.pod("next")?))
    })?;
    let saving = local.pids(SAVING);
    ensure!(saving.len() == 1, "the old container has stopped by itself");
    ensure!(!is_ready(&c.pod("next")?), "both pods have the GPUs");
    c.shell(&format!("kill -KILL {}", saving[0]))?;
    ensure!(c.sees("next")?.len() == 4);
    agreement::settle(c)
}

/// The kubelet does this to a claim that two pods share, if one of them is deleted by force.
fn a_claim_in_use_outlasts_an_unprepare_and_can_be_prepared_again(c: &Cluster) -> Result<()> {
    let before = run_one_of_each(c)?;
    let hardware = c.gpus()?.gpus;
    let kubelet = Kubelet::connect(c)?;
    for pod in PODS {
        c.api.runtime.block_on(kubelet.clone().unprepare(&c.claim_of(pod)?))?;
    }
    ensure!(c.shell("ls /var/run/cdi")?.is_empty(), "a new container could start with an unprepared claim");
    ensure!(c.shell(&format!("ls {}/claims", c.plugin_dir()))?.lines().count() == PODS.len(), "a record has gone");
    for pod in PODS {
        c.api.runtime.block_on(kubelet.clone().prepare(&c.claim_of(pod)?))?;
    }
    agreement::settle(c)?;
    holds!(containers(c)? == before && c.gpus()?.gpus == hardware, "a workload was disturbed")
}

fn the_driver_is_replaced_under_a_running_plugin(c: &Cluster) -> Result<()> {
    let plugins = || {
        Ok::<_, anyhow::Error>(
            c.own_pods("tessera-kubelet-plugin")?
                .iter()
                .map(|it| it["status"]["containerStatuses"][0]["containerID"].clone())
                .collect::<Vec<_>>(),
        )
    };
    let before = plugins()?;
    c.kubectl(&["cordon", c.node()])?;
    eventually("the plugin to let go", || holds!(text(&c.gpu_node(c.node())?["summary"]).contains("has let go")))?;
    c.backend.install_gpus(&Spec {
        driver_version: "590.48.01".into(),
        cuda_version: 13010,
        ..Spec::parse(c.node(), "h100:4")?
    })?;
    c.kubectl(&["uncordon", c.node()])?;
    eventually("the new version", || {
        let devices = c.devices(c.node())?;
        holds!(devices.len() == 4 && devices[0]["attributes"]["driverVersion"]["version"] == "590.48.1")
    })?;
    c.submit("a", &whole(1))?;
    c.sees("a")?;
    ensure!(c.exec("a", "", "ls /lib/firmware/nvidia")?.trim() == "590.48.01" && plugins()? == before);
    Ok(())
}

fn pods_come_back_after_a_reboot(c: &Cluster) -> Result<()> {
    let before = run_one_of_each(c)?;
    let look = |script: &str| PODS.into_iter().map(|pod| c.exec(pod, "", script)).collect::<Result<Vec<_>>>();
    let (gpu, numbers) = ("nvidia-smi -L | grep -o 'GPU-.*'", "stat -c '%n %t:%T' /dev/nvidia[0-9]* /dev/nvidia-uvm");
    let (gpus, old_numbers) = (look(gpu)?, look(numbers)?);
    c.backend.reboot(c.node())?;
    eventually("new containers", || holds!(containers(c)?.iter().zip(&before).all(|(new, old)| new != old)))?;
    ensure!(look(gpu)? == gpus, "a pod has another GPU");
    ensure!(
        look(numbers)?.concat().lines().zip(old_numbers.concat().lines()).all(|(new, old)| new != old),
        "the numbers did not change"
    );
    ensure!(c.sees("slice")?[1].contains("2g.20gb"));
    c.logged("share", "(MPS")?;
    c.wait_until_serving()
}

fn a_time_slice_comes_back_though_the_first_repair_fails(c: &Cluster) -> Result<()> {
    let is_set = || anyhow::Ok(c.gpus()?.gpus.iter().any(|gpu| gpu.time_slice == 3));
    c.submit("a", &configured(whole(1), long_time_slice()))?;
    c.running("a")?;
    c.without_plugins(|| {
        c.backend.reboot(c.node())?;
        ensure!(!is_set()?);
        c.fault(Fault::Fail { call: "nvmlDeviceGetMinorNumber".into(), times: 1 })
    })?;
    eventually("the time slice", || holds!(is_set()?))
}
