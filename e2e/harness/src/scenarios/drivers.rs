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

fn impose(c: &Cluster, condition: Condition) -> Result<()> {
    Local::find(&c.machine)?.impose(&condition)
}

fn containers_get_the_sockets_and_devices_that_the_node_has_now(c: &Cluster) -> Result<()> {
    const EXTRAS: &str = "/dev/gdrdrv /dev/infiniband/uverbs0 /dev/nvidia-fs0";
    let has = |name, paths: &str| {
        c.running(name)?;
        anyhow::Ok(c.exec(name, "", &format!("ls {paths} 2>/dev/null | xargs"))?.trim().to_owned())
    };
    let socket = "/run/nvidia-persistenced/socket";
    let small = share(json!({"memory": "1Gi", "strategy": "TimeSlicing"}), &[]);
    c.shell(&format!(
        "mkdir {DRIVER_DIR}/dev/infiniband; for path in {EXTRAS}; do mknod {DRIVER_DIR}$path c 1 3; done"
    ))?;
    c.submit_with("before", &small, |pod| pod["spec"]["containers"][0]["command"][2] = "sleep 86400".into())?;
    ensure!(has("before", &format!("{socket} {EXTRAS}"))? == socket);

    c.shell(&format!("rm -r {DRIVER_DIR}/run/nvidia-persistenced"))?;
    c.submit("after", &small)?;
    ensure!(has("after", socket)?.is_empty());
    eventually("the earlier spec to follow", || holds!(!c.shell("cat /run/cdi/tessera*")?.contains(socket)))?;

    // A pod with a user namespace gets its device nodes from the node's /dev.
    c.submit("slice", &slice("1g.10gb"))?;
    let numbers = format!("stat -c '%n %t:%T' {}", has("slice", "/dev/nvidia[0-9c]* /dev/nvidia-caps/*")?);
    ensure!(numbers.contains("nvidia-cap") && c.shell(&numbers)? == c.exec("slice", "", &numbers)?);

    c.install(&["gpus.extraDevices={GDS,GDRCopy,MOFED}"])?;
    c.submit("asked", &small)?;
    ensure!(has("asked", EXTRAS)? == EXTRAS);
    c.shell(&format!("rm {DRIVER_DIR}/dev/gdrdrv /dev/gdrdrv"))?;
    c.says("gpu doctor", &["gpus.extraDevices asks for gdrdrv", "modprobe gdrdrv"]).map(drop)
}

fn gpus_wait_for_fabric_manager(c: &Cluster) -> Result<()> {
    c.submit("before", &whole(1))?;
    c.running("before")?;
    for (state, words) in [(Fabric::InProgress, "has yet to register"), (Fabric::Failed, "has failed to register")] {
        impose(c, Condition::Fabric { state })?;
        c.says("gpu doctor", &[words, "start nvidia-fabricmanager"])?;
    }
    let smoke = c.exec("before", "", "nvidia-smi -L && cuda-probe info 2>&1; true")?;
    ensure!(smoke.contains("GPU 0") && smoke.contains("CUDA error 802"), "{smoke}");
    c.submit("waiting", &whole(1))?;
    c.told("waiting", &["GpuPending", "Fabric Manager"])?;

    // A GPU that cannot tell its state is offered, and only CUDA finds out.
    c.end("waiting")?;
    impose(c, Condition::Unsupported { call: "nvmlDeviceGetGpuFabricInfoV".into() })?;
    c.says("gpu doctor --smoke", &["CUDA failed in a pod", "error 802", "start nvidia-fabricmanager"])?;
    impose(c, Condition::Fabric { state: Fabric::Up })?;
    c.says("gpu doctor --smoke", &["CUDA made a context"]).map(drop)
}

fn a100s_on_an_nvswitch_are_warned_of_a_missing_fabric_manager(c: &Cluster) -> Result<()> {
    c.says("gpu doctor", &["0 errors, 0 warnings"])?;
    c.shell(&format!("rm {DRIVER_DIR}/run/nvidia-fabricmanager/socket"))?;
    c.says("gpu doctor", &["no Fabric Manager was found", "0 errors, 1 warning"])?;
    c.submit("a", &whole(1))?;
    c.running("a").map(drop)
}

fn a_drained_gpu_can_be_reset_beside_one_in_use(c: &Cluster) -> Result<()> {
    let reset = || c.shell(&format!("{DRIVER_DIR}/usr/bin/nvidia-smi -r -i 0"));
    let unhealthy = || anyhow::Ok(c.gpu_node(c.node())?["gpus"][0]["unhealthy"].to_string());
    c.fault(Fault::Xid { gpu: 0, code: 158 })?;
    eventually("the fault", || holds!(unhealthy()?.contains("XID 158")))?;
    c.submit_running("beside", &whole(1), "gpu-load --memory 1Gi &")?;
    c.logged("beside", "holding")?;
    ensure!(reset().is_err(), "a GPU that the plugin has open was reset");

    ensure!(c.kubectl(&["gpu", "drain", c.node(), "0"])?.contains("it can be reset for 120 s"));
    reset()?;
    c.says("gpu doctor", &["keeps off this node's GPUs"])?;
    // The other GPUs go on taking claims.
    c.submit("meanwhile", &slice("1g.10gb"))?;
    c.running("meanwhile")?;
    eventually("the plugin to let go again", reset)?;
    c.kubectl(&["gpu", "uncordon", c.node(), "0"])?;
    c.submit("after", &whole(1))?;
    c.running("after")?;
    c.exec("beside", "", "pidof gpu-load")?;
    let seen = c.sees("beside")?;
    let gpu = c.gpus()?.gpus.iter().position(|gpu| seen[0].contains(&gpu.uuid)).context("it has no known GPU")?;
    c.fault(Fault::Xid { gpu, code: 110 })?;
    c.told("beside", &["GpuUnhealthy", "XID 110"])?;
    c.fault(Fault::Recover { gpu })?;
    c.told("beside", &["GpuRecovered"]).map(drop)
}

fn a_gpu_that_lacks_a_call_is_used_without_it_or_named(c: &Cluster) -> Result<()> {
    impose(c, Condition::Unsupported { call: "compute-policy".into() })?;
    c.submit("sliced", &configured(whole(2), long_time_slice()))?;
    c.told("sliced", &["sharing.timeSlicingConfig.interval", "does not support a time slice"])?;
    c.clear()?;
    c.submit("plain", &whole(2))?;
    c.running("plain")?;
    c.clear()?;

    c.without_plugins(|| impose(c, Condition::Unsupported { call: "nvmlDeviceGetMemoryInfo".into() }))?;
    eventually("the GPUs to be offered whole only", || {
        let devices = c.devices(c.node())?;
        ensure!(items(&c.gpu_node(c.node())?["gpus"]).iter().all(|gpu| gpu["uses"] == json!(["Whole"])));
        holds!(devices.len() == 2 && devices.iter().all(|device| device["capacity"]["memory"].is_null()), "{devices:?}")
    })?;
    c.submit("whole", &whole(1))?;
    c.running("whole")?;
    c.clear()?;

    // The plugin that starts next has never seen these GPUs.
    let fail = |times| c.fault(Fault::Fail { call: "nvmlDeviceGetName".into(), times });
    let forget = || fail(u32::MAX).and_then(|()| c.api.delete("/apis/tessera.dev/v1alpha1/gpunodes"));
    std::thread::scope(|scope| {
        // It returns once the GPUs are offered again.
        let restart = scope.spawn(|| c.without_plugins(forget));
        c.says("gpu doctor", &["gpu-0000-", "is not offered", "name"])?;
        c.says("gpu status", &["is not offered"])?;
        fail(0)?;
        restart.join().map_err(|panic| anyhow!("the restart panicked: {panic:?}"))?
    })
}

fn what_cannot_be_undone_on_one_gpu_blocks_nothing_else(c: &Cluster) -> Result<()> {
    c.submit("both", &configured(whole(2), gpu_config(json!({"strategy": "MPS"}))))?;
    c.running("both")?;
    c.fault(Fault::Lose { gpu: 0 })?;
    c.clear()?;
    c.submit("next", &share(json!({"memory": "1Gi"}), &[]))?;
    c.running("next")?;
    ensure!(Local::find(&c.machine)?.file("/run/tessera/mps").read_dir()?.count() == 1, "the first daemon is left");

    let fail = |times| c.fault(Fault::Fail { call: "nvmlDeviceSetComputeMode".into(), times });
    fail(u32::MAX)?;
    c.clear()?;
    c.says("gpu doctor", &["a setting could not be put back", "compute mode"])?;
    c.submit("last", &whole(1))?;
    c.running("last")?;
    c.clear()?;
    c.set_gpus(&Spec::parse(c.node(), "h100:2")?)
}

fn a_stalled_write_does_not_freeze_a_nodes_health(c: &Cluster) -> Result<()> {
    let is_first_fault = "has(object.status.gpus[0].unhealthy) && !has(object.status.gpus[1].unhealthy)";
    let write = Write { resource: "gpunodes/status", operation: "UPDATE", condition: is_first_fault };
    c.stall(
        &write,
        || c.fault(Fault::Xid { gpu: 0, code: 79 }),
        || {
            c.fault(Fault::Xid { gpu: 1, code: 79 })?;
            c.says("gpu doctor", &["GPU 1: XID 79"])?;
            let log = c.kubectl(&["logs", "-n", NAMESPACE, "daemonset/tessera-kubelet-plugin"])?;
            holds!(log.contains("the API server did not answer in time"), "{log}")
        },
    )?;
    c.set_gpus(&Spec::parse(c.node(), "h100:2")?)
}

fn memory_that_no_claim_holds_is_shown_and_avoided(c: &Cluster) -> Result<()> {
    // It stands in for a program on the host.
    let mut outsider = pod("outsider", json!([]));
    outsider["spec"]["containers"][0]["command"] = json!(["gpu-load", "--memory", "70Gi"]);
    outsider["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    outsider["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": c.node()});
    c.api.create(&collection("pods", "outsider"), &outsider)?;
    c.says("gpu status", &["occupied", "70Gi of GPU 0 is held with no claim", "gpu-load"])?;
    c.says("gpu doctor", &["70Gi of GPU 0 is held with no claim", "gpus.occupiedMiB"])?;
    c.submit_running("tenant", &whole(1), "gpu-load --memory 20Gi &")?;
    c.logged("tenant", "holding")?;
    c.submit("waiting", &share(json!({"memory": "20Gi"}), &[]))?;
    c.told("waiting", &["GpuPending", "no claim"])?;
    c.end("outsider")?;
    c.running("waiting").map(drop)
}

fn blackwells_slices_keep_its_rules_and_are_seldom_listed(c: &Cluster) -> Result<()> {
    c.without_plugins(|| impose(c, Condition::Blackwell { gpu: 0 }))?;
    c.submit("largest", &slice("4g.96gb+gfx"))?;
    c.running("largest")?;
    c.clear()?;
    c.submit("media", &slice("1g.24gb+me.all"))?;
    c.running("media")?;
    c.submit("plain", &slice("1g.24gb"))?;
    c.submit("bare", &slice("1g.24gb-me"))?;
    c.running("bare")?;
    c.told("plain", &["GpuPending", "Waiting can help"])?;
    c.end("media")?;
    c.running("plain")?;

    impose(c, Condition::CountCalls)?;
    let file = Local::find(&c.machine)?.file(&format!("{KERNEL_DIR}/calls"));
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
