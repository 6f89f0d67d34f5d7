//! MPS after a client's fault, and with the drivers and packages that people have.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, share};
use tessera_simulator::{Condition, Fault};

use super::{Scenario, scenario};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, DRIVER_DIR};
use crate::machine::eventually;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_fault_under_mps_is_told_and_repaired, "h100:2", local_only),
        scenario!(mps_copes_with_debians_layout_selinux_and_an_old_driver, "h100:2", local_only),
        scenario!(a_gpu_that_was_found_with_mig_on_gets_it_back_after_mps, "h100:2"),
    ]
}

fn on_gpu(cluster: &Cluster, index: usize) -> Result<Value> {
    let uuid = cluster.gpus()?.gpus.swap_remove(index).uuid;
    Ok(share(json!({"memory": "4Gi", "strategy": "MPS"}), &[&one_of("parentUUID", &[&uuid])]))
}

fn run_client(cluster: &Cluster, name: &str, devices: &Value) -> Result<()> {
    cluster.submit_running(name, devices, "until gpu-load --memory 1Gi; do sleep 1; done &")?;
    cluster.logged(name, "(MPS")?;
    Ok(())
}

fn a_fault_under_mps_is_told_and_repaired(cluster: &Cluster) -> Result<()> {
    let first = on_gpu(cluster, 0)?;
    run_client(cluster, "elsewhere", &on_gpu(cluster, 1)?)?;
    cluster.submit("bystander", &first)?;
    cluster.submit("culprit", &first)?;
    cluster.running("culprit")?;
    for (idle, later) in [("other/idle", "later"), ("other/idle-again", "later-again")] {
        // It calls nothing, so it would never notice, and would keep the server from taking new clients.
        cluster.submit_running(
            idle,
            &first,
            "until cuda-probe take=0; do sleep 1; done; cuda-probe info wait; echo ended with $?",
        )?;
        cluster.logged(idle, "nvml:")?;
        ensure!(cluster.exec("culprit", "", "cuda-probe stray 2>&1; true")?.contains("illegal memory access"));
        cluster.told(idle, &["GpuMpsFault", "illegal memory access", "were stopped"])?;
        cluster.logged(idle, "ended with 137")?;
        run_client(cluster, later, &first)?;
        cluster.end(later)?;
        cluster.gone(later)?;
        // The second time only a new daemon helps.
        Local::find(&cluster.machine)?.impose(&Condition::MpsStaysFaulted)?;
    }
    for name in ["bystander", "elsewhere"] {
        ensure!(cluster.events(name)?.iter().all(|event| !event.contains("GpuMpsFault")), "{name} was not harmed");
    }
    ensure!(cluster.exec("bystander", "", "gpu-load --memory 1Gi --seconds 0")?.contains("(MPS"));
    cluster.says("gpu doctor", &["0 errors, 0 warnings"])?;
    Ok(())
}

fn mps_copes_with_debians_layout_selinux_and_an_old_driver(cluster: &Cluster) -> Result<()> {
    let local = Local::find(&cluster.machine)?;
    let changes = format!(
        "cd {DRIVER_DIR}; mkdir -p usr/sbin sys/fs/selinux; echo 1 >sys/fs/selinux/enforce
         cp -L usr/bin/nvidia-cuda-mps-server usr/sbin; rm usr/bin/nvidia-cuda-mps-server"
    );
    cluster.without_plugins(|| cluster.shell(&changes))?;
    run_client(cluster, "a", &on_gpu(cluster, 0)?)?;
    let pipes = cluster.shell("dirname $(find /run/tessera -name control -type s)")?;
    let mut label = [0; 64];
    let length = rustix::fs::getxattr(local.file(pipes.trim()), "security.selinux", &mut label)?;
    ensure!(&label[..length] == b"system_u:object_r:container_file_t:s0");
    cluster.clear()?;

    local.impose(&Condition::NoMultiuserMps)?;
    cluster.restart_plugins()?;
    cluster.says("gpu doctor", &["serves one user at a time", "TimeSlicing"])?;
    cluster.submit("refused", &on_gpu(cluster, 0)?)?;
    cluster.told("refused", &["GpuPending", "serves one user at a time", "strategy TimeSlicing"])?;
    cluster.submit_running(
        "sliced",
        &share(json!({"memory": "4Gi", "strategy": "TimeSlicing"}), &[]),
        "gpu-load --memory 1Gi &",
    )?;
    cluster.logged("sliced", "(no MPS)")?;
    Ok(())
}

fn a_gpu_that_was_found_with_mig_on_gets_it_back_after_mps(cluster: &Cluster) -> Result<()> {
    cluster.fault(Fault::Mig { gpu: 0, on: true })?;
    for name in ["first", "second"] {
        run_client(cluster, name, &on_gpu(cluster, 0)?)?;
        cluster.clear()?;
        eventually("the GPU's settings", || {
            let gpu = cluster.gpus()?.gpus.swap_remove(0);
            holds!(gpu.mig_enabled && gpu.compute_mode == 0)
        })?;
    }
    Ok(())
}
