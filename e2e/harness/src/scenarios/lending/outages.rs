//! Loans while the plugin, the control plane or the node is down.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{GUEST, lend};
use crate::cluster::local::{Local, NodeProcess};
use crate::cluster::{Cluster, DRIVER_DIR};
use crate::machine::eventually;
use crate::workloads::loans::DEMAND;

const LONGEST_PAUSE: Duration = Duration::from_secs(90);

/// Runs the plugin as a plain process of the node, and kills it whenever it announces a step for the first time, up to the
/// step `last`. Returns how often that was.
fn kill_at_every_step(cluster: &Cluster, last: &str) -> Result<usize> {
    let mut seen = BTreeSet::new();
    loop {
        let mut command = Local::find(&cluster.machine)?.command("tessera-kubelet-plugin");
        command.args(["serve", "--lend", "--node", cluster.node(), "--driver-root", DRIVER_DIR, "--container-files"]);
        let mut plugin = NodeProcess(
            command.arg(cluster.machine.container_files()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
        );
        let log = BufReader::new(plugin.0.stdout.take().context("the plugin has no output")?);
        let (sender, steps) = mpsc::channel();
        let step_in = |line: String| Some(line.split_once("step: ")?.1.to_owned());
        std::thread::spawn(move || {
            for step in log.lines().map_while(Result::ok).filter_map(step_in) {
                let Ok(()) = sender.send(step) else { break };
            }
        });
        let pid = eventually("the plugin", || plugin.pid())?;
        let step = loop {
            let step = steps.recv_timeout(LONGEST_PAUSE).with_context(|| format!("no step follows {seen:?}"))?;
            ensure!(!step.starts_with("End") && !step.starts_with("Kill"), "{step} follows {seen:?}");
            let is_new = seen.insert(step.clone());
            if is_new {
                break step;
            }
        };
        kill_process(Pid::from_raw(pid).context("the plugin has no PID")?, Signal::KILL)?;
        drop(plugin);
        // It may have got further before it died.
        if steps.iter().chain([step]).any(|step| step == last) {
            return Ok(seen.len());
        }
    }
}

/// Has the owner call CUDA, with no help from the API server.
fn demand_on_node(cluster: &Cluster) -> Result<()> {
    let pid =
        Local::find(&cluster.machine)?.pids("gpu-load\0--memory\x002Gi").pop().context("the owner is not running")?;
    cluster.shell(&format!("touch /proc/{pid}/root{DEMAND}"))?;
    Ok(())
}

fn has_finished_on_node(cluster: &Cluster, round: u32) -> Result<()> {
    let words = format!("round {round} with 2048 MiB");
    eventually(&words, || holds!(cluster.shell("cat /var/log/pods/default_owner_*/main/*.log")?.contains(&words)))
}

pub fn a_loan_outlasts_a_plugin_that_is_killed_at_every_step(cluster: &Cluster) -> Result<()> {
    lend(cluster, "suspend", "1Gi")?;
    cluster.without_plugins(|| {
        // The plugin has restored the owner as it stopped.
        cluster.demand("owner", 1)?;
        let mut kills = kill_at_every_step(cluster, "Record(Guest, Present)")?;
        demand_on_node(cluster)?;
        kills += kill_at_every_step(cluster, "Record(Owner, Present)")?;
        has_finished_on_node(cluster, 2)?;
        holds!(kills >= 12, "the plugin was killed only {kills} times")
    })?;
    cluster.stands("owner", "suspended")?;
    cluster.stands(GUEST, "running")?;
    ensure!(!cluster.logged(GUEST, "holding")?.contains("ended"));
    cluster.end(GUEST)?;
    cluster.demand("owner", 3)?;
    Ok(())
}

pub fn an_owner_returns_without_the_control_plane_and_after_a_reboot(cluster: &Cluster) -> Result<()> {
    lend(cluster, "suspend", "1Gi")?;
    cluster.kill_leader()?;
    let api_server = Local::find(&cluster.machine)?.pids("kube-apiserver").pop().context("there is no API server")?;
    cluster.shell(&format!("kill -STOP {api_server}"))?;
    let returned = demand_on_node(cluster).and_then(|()| has_finished_on_node(cluster, 1));
    cluster.shell(&format!("kill -CONT {api_server}"))?;
    returned?;
    cluster.wait_until_serving()?;
    cluster.told(GUEST, &["GpuSuspended"])?;
    cluster.stands(GUEST, "running")?;

    cluster.backend.reboot(cluster.node())?;
    cluster.told(GUEST, &["its node has restarted"])?;
    cluster.gone(GUEST)?;
    cluster.stands("owner", "lendable")?;
    eventually("the owner to run again", || cluster.exec("owner", "", "gpu-load --memory 70Gi --seconds 0"))?;
    Ok(())
}
