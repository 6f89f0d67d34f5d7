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

fn on_gpu(c: &Cluster, index: usize) -> Result<Value> {
    let uuid = c.gpus()?.gpus.swap_remove(index).uuid;
    Ok(share(json!({"memory": "4Gi", "strategy": "MPS"}), &[&one_of("parentUUID", &[&uuid])]))
}

fn run_client(c: &Cluster, name: &str, devices: &Value) -> Result<()> {
    c.submit_running(name, devices, "until gpu-load --memory 1Gi; do sleep 1; done &")?;
    c.logged(name, "(MPS").map(drop)
}

fn a_fault_under_mps_is_told_and_repaired(c: &Cluster) -> Result<()> {
    let first = on_gpu(c, 0)?;
    run_client(c, "elsewhere", &on_gpu(c, 1)?)?;
    c.submit("bystander", &first)?;
    c.submit("culprit", &first)?;
    c.running("culprit")?;
    for (idle, later) in [("other/idle", "later"), ("other/idle-again", "later-again")] {
        // It calls nothing, so it would never notice, and would keep the server from taking new clients.
        c.submit_running(
            idle,
            &first,
            "until cuda-probe take=0; do sleep 1; done; cuda-probe info wait; echo ended with $?",
        )?;
        c.logged(idle, "nvml:")?;
        ensure!(c.exec("culprit", "", "cuda-probe stray 2>&1; true")?.contains("illegal memory access"));
        c.told(idle, &["GpuMpsFault", "illegal memory access", "were stopped"])?;
        c.logged(idle, "ended with 137")?;
        run_client(c, later, &first)?;
        c.end(later)?;
        c.gone(later)?;
        // The second time only a new daemon helps.
        Local::find(&c.machine)?.impose(&Condition::MpsStaysFaulted)?;
    }
    for name in ["bystander", "elsewhere"] {
        ensure!(c.events(name)?.iter().all(|event| !event.contains("GpuMpsFault")), "{name} was not harmed");
    }
    ensure!(c.exec("bystander", "", "gpu-load --memory 1Gi --seconds 0")?.contains("(MPS"));
    c.says("gpu doctor", &["0 errors, 0 warnings"]).map(drop)
}

fn mps_copes_with_debians_layout_selinux_and_an_old_driver(c: &Cluster) -> Result<()> {
    let local = Local::find(&c.machine)?;
    let changes = format!(
        "cd {DRIVER_DIR}; mkdir -p usr/sbin sys/fs/selinux; echo 1 >sys/fs/selinux/enforce
         cp -L usr/bin/nvidia-cuda-mps-server usr/sbin; rm usr/bin/nvidia-cuda-mps-server"
    );
    c.without_plugins(|| c.shell(&changes))?;
    run_client(c, "a", &on_gpu(c, 0)?)?;
    let pipes = c.shell("dirname $(find /run/tessera -name control -type s)")?;
    let mut label = [0; 64];
    let length = rustix::fs::getxattr(local.file(pipes.trim()), "security.selinux", &mut label)?;
    ensure!(&label[..length] == b"system_u:object_r:container_file_t:s0");
    c.clear()?;

    local.impose(&Condition::NoMultiuserMps)?;
    c.restart_plugins()?;
    c.says("gpu doctor", &["serves one user at a time", "TimeSlicing"])?;
    c.submit("refused", &on_gpu(c, 0)?)?;
    c.told("refused", &["GpuPending", "serves one user at a time", "strategy TimeSlicing"])?;
    c.submit_running(
        "sliced",
        &share(json!({"memory": "4Gi", "strategy": "TimeSlicing"}), &[]),
        "gpu-load --memory 1Gi &",
    )?;
    c.logged("sliced", "(no MPS)").map(drop)
}

fn a_gpu_that_was_found_with_mig_on_gets_it_back_after_mps(c: &Cluster) -> Result<()> {
    c.fault(Fault::Mig { gpu: 0, on: true })?;
    for name in ["first", "second"] {
        run_client(c, name, &on_gpu(c, 0)?)?;
        c.clear()?;
        eventually("the GPU's settings", || {
            let gpu = c.gpus()?.gpus.swap_remove(0);
            holds!(gpu.mig_enabled && gpu.compute_mode == 0)
        })?;
    }
    Ok(())
}
