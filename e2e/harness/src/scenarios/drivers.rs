//! The ways in which real drivers, their daemons and their GPUs differ from the usual one.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;
use tessera_allocator::requests::{configured, share, slice, whole};
use tessera_simulator::{Condition, Fabric, Fault, Spec};

use super::{Scenario, scenario};
use crate::cluster::local::Local;
use crate::cluster::stall::Write;
use crate::cluster::{Cluster, DRIVER_DIR, KERNEL_DIR, NAMESPACE, items};
use crate::machine::eventually;
use crate::workloads::{collection, gpu_config, long_time_slice, pod};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(containers_get_the_sockets_and_devices_that_the_node_has_now, "h100:2", local_only),
        scenario!(gpus_wait_for_fabric_manager, "h100:2", local_only),
        scenario!(a100s_on_an_nvswitch_are_warned_of_a_missing_fabric_manager, "a100:8"),
        scenario!(a_drained_gpu_can_be_reset_beside_one_in_use, "h100:3", local_only),
        scenario!(a_gpu_that_lacks_a_call_is_used_without_it_or_named, "h100:2", local_only),
        scenario!(what_cannot_be_undone_on_one_gpu_blocks_nothing_else, "h100:2", local_only),
        scenario!(a_stalled_write_does_not_freeze_a_nodes_health, "h100:2", local_only),
        scenario!(memory_that_no_claim_holds_is_shown_and_avoided, "h100:2"),
        scenario!(blackwells_slices_keep_its_rules_and_are_seldom_listed, "h100:1", local_only),
    ]
}

fn impose(cluster: &Cluster, condition: Condition) -> Result<()> {
    Local::find(&cluster.machine)?.impose(&condition)
}

fn containers_get_the_sockets_and_devices_that_the_node_has_now(cluster: &Cluster) -> Result<()> {
    const EXTRAS: &str = "/dev/gdrdrv /dev/infiniband/uverbs0 /dev/nvidia-fs0";
    let has = |name, paths: &str| {
        cluster.running(name)?;
        anyhow::Ok(cluster.exec(name, "", &format!("ls {paths} 2>/dev/null | xargs"))?.trim().to_owned())
    };
    let socket = "/run/nvidia-persistenced/socket";
    let small = share(json!({"memory": "1Gi", "strategy": "TimeSlicing"}), &[]);
    cluster.shell(&format!(
        "mkdir {DRIVER_DIR}/dev/infiniband; for path in {EXTRAS}; do mknod {DRIVER_DIR}$path c 1 3; done"
    ))?;
    cluster.submit_with("before", &small, |pod| pod["spec"]["containers"][0]["command"][2] = "sleep 86400".into())?;
    ensure!(has("before", &format!("{socket} {EXTRAS}"))? == socket);

    cluster.shell(&format!("rm -r {DRIVER_DIR}/run/nvidia-persistenced"))?;
    cluster.submit("after", &small)?;
    ensure!(has("after", socket)?.is_empty());
    eventually("the earlier spec to follow", || holds!(!cluster.shell("cat /run/cdi/tessera*")?.contains(socket)))?;

    // A pod with a user namespace gets its device nodes from the node's /dev.
    cluster.submit("slice", &slice("1g.10gb"))?;
    let numbers = format!("stat -c '%n %t:%T' {}", has("slice", "/dev/nvidia[0-9c]* /dev/nvidia-caps/*")?);
    ensure!(numbers.contains("nvidia-cap") && cluster.shell(&numbers)? == cluster.exec("slice", "", &numbers)?);

    cluster.install(&["gpus.extraDevices={GDS,GDRCopy,MOFED}"])?;
    cluster.submit("asked", &small)?;
    ensure!(has("asked", EXTRAS)? == EXTRAS);
    cluster.shell(&format!("rm {DRIVER_DIR}/dev/gdrdrv /dev/gdrdrv"))?;
    cluster.says("gpu doctor", &["gpus.extraDevices asks for gdrdrv", "modprobe gdrdrv"])?;
    Ok(())
}

fn gpus_wait_for_fabric_manager(cluster: &Cluster) -> Result<()> {
    cluster.submit("before", &whole(1))?;
    cluster.running("before")?;
    for (state, words) in [(Fabric::InProgress, "has yet to register"), (Fabric::Failed, "has failed to register")] {
        impose(cluster, Condition::Fabric { state })?;
        cluster.says("gpu doctor", &[words, "start nvidia-fabricmanager"])?;
    }
    let smoke = cluster.exec("before", "", "nvidia-smi -L && cuda-probe info 2>&1; true")?;
    ensure!(smoke.contains("GPU 0") && smoke.contains("CUDA error 802"), "{smoke}");
    cluster.submit("waiting", &whole(1))?;
    cluster.told("waiting", &["GpuPending", "Fabric Manager"])?;

    // A GPU that cannot tell its state is offered, and only CUDA finds out.
    cluster.end("waiting")?;
    impose(cluster, Condition::Unsupported { call: "nvmlDeviceGetGpuFabricInfoV".into() })?;
    cluster.says("gpu doctor --smoke", &["CUDA failed in a pod", "error 802", "start nvidia-fabricmanager"])?;
    impose(cluster, Condition::Fabric { state: Fabric::Up })?;
    cluster.says("gpu doctor --smoke", &["CUDA made a context"])?;
    Ok(())
}

fn a100s_on_an_nvswitch_are_warned_of_a_missing_fabric_manager(cluster: &Cluster) -> Result<()> {
    cluster.says("gpu doctor", &["0 errors, 0 warnings"])?;
    cluster.shell(&format!("rm {DRIVER_DIR}/run/nvidia-fabricmanager/socket"))?;
    cluster.says("gpu doctor", &["no Fabric Manager was found", "0 errors, 1 warning"])?;
    cluster.submit("a", &whole(1))?;
    cluster.running("a")?;
    Ok(())
}

fn a_drained_gpu_can_be_reset_beside_one_in_use(cluster: &Cluster) -> Result<()> {
    let reset = || cluster.shell(&format!("{DRIVER_DIR}/usr/bin/nvidia-smi -r -i 0"));
    let unhealthy = || anyhow::Ok(cluster.gpu_node(cluster.node())?["gpus"][0]["unhealthy"].to_string());
    cluster.fault(Fault::Xid { gpu: 0, code: 158 })?;
    eventually("the fault", || holds!(unhealthy()?.contains("XID 158")))?;
    cluster.submit_running("beside", &whole(1), "gpu-load --memory 1Gi &")?;
    cluster.logged("beside", "holding")?;
    ensure!(reset().is_err(), "a GPU that the plugin has open was reset");

    ensure!(cluster.kubectl(&["gpu", "drain", cluster.node(), "0"])?.contains("it can be reset for 120 s"));
    reset()?;
    cluster.says("gpu doctor", &["keeps off this node's GPUs"])?;
    // The other GPUs go on taking claims.
    cluster.submit("meanwhile", &slice("1g.10gb"))?;
    cluster.running("meanwhile")?;
    eventually("the plugin to let go again", reset)?;
    cluster.kubectl(&["gpu", "uncordon", cluster.node(), "0"])?;
    cluster.submit("after", &whole(1))?;
    cluster.running("after")?;
    cluster.exec("beside", "", "pidof gpu-load")?;
    let seen = cluster.sees("beside")?;
    let gpu = cluster.gpus()?.gpus.iter().position(|gpu| seen[0].contains(&gpu.uuid)).context("it has no known GPU")?;
    cluster.fault(Fault::Xid { gpu, code: 110 })?;
    cluster.told("beside", &["GpuUnhealthy", "XID 110"])?;
    cluster.fault(Fault::Recover { gpu })?;
    cluster.told("beside", &["GpuRecovered"])?;
    Ok(())
}

fn a_gpu_that_lacks_a_call_is_used_without_it_or_named(cluster: &Cluster) -> Result<()> {
    impose(cluster, Condition::Unsupported { call: "compute-policy".into() })?;
    cluster.submit("sliced", &configured(whole(2), long_time_slice()))?;
    cluster.told("sliced", &["sharing.timeSlicingConfig.interval", "does not support a time slice"])?;
    cluster.clear()?;
    cluster.submit("plain", &whole(2))?;
    cluster.running("plain")?;
    cluster.clear()?;

    cluster.without_plugins(|| impose(cluster, Condition::Unsupported { call: "nvmlDeviceGetMemoryInfo".into() }))?;
    eventually("the GPUs to be offered whole only", || {
        let devices = cluster.devices(cluster.node())?;
        ensure!(items(&cluster.gpu_node(cluster.node())?["gpus"]).iter().all(|gpu| gpu["uses"] == json!(["Whole"])));
        holds!(devices.len() == 2 && devices.iter().all(|device| device["capacity"]["memory"].is_null()), "{devices:?}")
    })?;
    cluster.submit("whole", &whole(1))?;
    cluster.running("whole")?;
    cluster.clear()?;

    // The plugin that starts next has never seen these GPUs.
    let fail = |times| cluster.fault(Fault::Fail { call: "nvmlDeviceGetName".into(), times });
    let forget = || {
        fail(u32::MAX)?;
        cluster.api.delete("/apis/tessera.dev/v1alpha1/gpunodes")
    };
    std::thread::scope(|scope| {
        // It returns once the GPUs are offered again.
        let restart = scope.spawn(|| cluster.without_plugins(forget));
        cluster.says("gpu doctor", &["gpu-0000-", "is not offered", "name"])?;
        cluster.says("gpu status", &["is not offered"])?;
        fail(0)?;
        restart.join().map_err(|panic| anyhow!("the restart panicked: {panic:?}"))?
    })
}

fn what_cannot_be_undone_on_one_gpu_blocks_nothing_else(cluster: &Cluster) -> Result<()> {
    cluster.submit("both", &configured(whole(2), gpu_config(json!({"strategy": "MPS"}))))?;
    cluster.running("both")?;
    cluster.fault(Fault::Lose { gpu: 0 })?;
    cluster.clear()?;
    cluster.submit("next", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.running("next")?;
    ensure!(
        Local::find(&cluster.machine)?.file("/run/tessera/mps").read_dir()?.count() == 1,
        "the first daemon is left"
    );

    let fail = |times| cluster.fault(Fault::Fail { call: "nvmlDeviceSetComputeMode".into(), times });
    fail(u32::MAX)?;
    cluster.clear()?;
    cluster.says("gpu doctor", &["a setting could not be put back", "compute mode"])?;
    cluster.submit("last", &whole(1))?;
    cluster.running("last")?;
    cluster.clear()?;
    cluster.set_gpus(&Spec::parse(cluster.node(), "h100:2")?)
}

fn a_stalled_write_does_not_freeze_a_nodes_health(cluster: &Cluster) -> Result<()> {
    let is_first_fault = "has(object.status.gpus[0].unhealthy) && !has(object.status.gpus[1].unhealthy)";
    let write = Write { resource: "gpunodes/status", operation: "UPDATE", condition: is_first_fault };
    cluster.stall(
        &write,
        || cluster.fault(Fault::Xid { gpu: 0, code: 79 }),
        || {
            cluster.fault(Fault::Xid { gpu: 1, code: 79 })?;
            cluster.says("gpu doctor", &["GPU 1: XID 79"])?;
            let log = cluster.kubectl(&["logs", "-n", NAMESPACE, "daemonset/tessera-kubelet-plugin"])?;
            holds!(log.contains("the API server did not answer in time"), "{log}")
        },
    )?;
    cluster.set_gpus(&Spec::parse(cluster.node(), "h100:2")?)
}

fn memory_that_no_claim_holds_is_shown_and_avoided(cluster: &Cluster) -> Result<()> {
    // It stands in for a program on the host.
    let mut outsider = pod("outsider", json!([]));
    outsider["spec"]["containers"][0]["command"] = json!(["gpu-load", "--memory", "70Gi"]);
    outsider["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    outsider["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    cluster.api.create(&collection("pods", "outsider"), &outsider)?;
    cluster.says("gpu status", &["occupied", "70Gi of GPU 0 is held with no claim", "gpu-load"])?;
    cluster.says("gpu doctor", &["70Gi of GPU 0 is held with no claim", "gpus.occupiedMiB"])?;
    cluster.submit_running("tenant", &whole(1), "gpu-load --memory 20Gi &")?;
    cluster.logged("tenant", "holding")?;
    cluster.submit("waiting", &share(json!({"memory": "20Gi"}), &[]))?;
    cluster.told("waiting", &["GpuPending", "no claim"])?;
    cluster.end("outsider")?;
    cluster.running("waiting")?;
    Ok(())
}

fn blackwells_slices_keep_its_rules_and_are_seldom_listed(cluster: &Cluster) -> Result<()> {
    cluster.without_plugins(|| impose(cluster, Condition::Blackwell { gpu: 0 }))?;
    cluster.submit("largest", &slice("4g.96gb+gfx"))?;
    cluster.running("largest")?;
    cluster.clear()?;
    cluster.submit("media", &slice("1g.24gb+me.all"))?;
    cluster.running("media")?;
    cluster.submit("plain", &slice("1g.24gb"))?;
    cluster.submit("bare", &slice("1g.24gb-me"))?;
    cluster.running("bare")?;
    cluster.told("plain", &["GpuPending", "Waiting can help"])?;
    cluster.end("media")?;
    cluster.running("plain")?;

    impose(cluster, Condition::CountCalls)?;
    let file = Local::find(&cluster.machine)?.file(&format!("{KERNEL_DIR}/calls"));
    let count = |name: &str| anyhow::Ok(fs::read_to_string(&file)?.lines().filter(|call| call.contains(name)).count());
    // Each description of the GPU asks for its brand once, and each walk of its MIG devices for their number.
    eventually("seven descriptions of the GPU", || holds!(count("GetBrand")? >= 7))?;
    let walks = count("GetMaxMigDeviceCount")?;
    ensure!(2 * walks <= count("GetBrand")?, "the MIG devices were walked {walks} times");
    for fixed in ["GetGpuInstanceProfileInfo", "PossiblePlacements"] {
        ensure!(count(fixed)? == 0, "{fixed} is read again");
    }
    Ok(())
}
