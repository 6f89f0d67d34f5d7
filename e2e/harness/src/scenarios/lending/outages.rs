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
fn kill_at_every_step(c: &Cluster, last: &str) -> Result<usize> {
    let mut seen = BTreeSet::new();
    loop {
        let mut command = Local::find(&c.machine)?.command("tessera-kubelet-plugin");
        command.args(["serve", "--lend", "--node", c.node(), "--driver-root", DRIVER_DIR, "--container-files"]);
        let mut plugin =
            NodeProcess(command.arg(c.machine.container_files()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
        let log = BufReader::new(plugin.0.stdout.take().context("the plugin has no output")?);
        let (sender, steps) = mpsc::channel();
        let step_in = |line: String| Some(line.split_once("step: ")?.1.to_owned());
        std::thread::spawn(move || {
            log.lines().map_while(Result::ok).filter_map(step_in).try_for_each(|step| sender.send(step))
        });
        let pid = eventually("the plugin", || plugin.pid())?;
        let step = loop {
            let step = steps.recv_timeout(LONGEST_PAUSE).with_context(|| format!("no step follows {seen:?}"))?;
            ensure!(!step.starts_with("End") && !step.starts_with("Kill"), "{step} follows {seen:?}");
            if seen.insert(step.clone()) {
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
fn demand_on_node(c: &Cluster) -> Result<()> {
    let pid = Local::find(&c.machine)?.pids("gpu-load\0--memory\x002Gi").pop().context("the owner is not running")?;
    c.shell(&format!("touch /proc/{pid}/root{DEMAND}")).map(drop)
}

fn has_finished_on_node(c: &Cluster, round: u32) -> Result<()> {
    let words = format!("round {round} with 2048 MiB");
    eventually(&words, || holds!(c.shell("cat /var/log/pods/default_owner_*/main/*.log")?.contains(&words)))
}

pub fn a_loan_outlasts_a_plugin_that_is_killed_at_every_step(c: &Cluster) -> Result<()> {
    lend(c, "suspend", "1Gi")?;
    c.without_plugins(|| {
        // The plugin has restored the owner as it stopped.
        c.demand("owner", 1)?;
        let mut kills = kill_at_every_step(c, "Record(Guest, Present)")?;
        demand_on_node(c)?;
        kills += kill_at_every_step(c, "Record(Owner, Present)")?;
        has_finished_on_node(c, 2)?;
        holds!(kills >= 12, "the plugin was killed only {kills} times")
    })?;
    c.stands("owner", "suspended")?;
    c.stands(GUEST, "running")?;
    ensure!(!c.logged(GUEST, "holding")?.contains("ended"));
    c.end(GUEST)?;
    c.demand("owner", 3).map(drop)
}

pub fn an_owner_returns_without_the_control_plane_and_after_a_reboot(c: &Cluster) -> Result<()> {
    lend(c, "suspend", "1Gi")?;
    c.kill_leader()?;
    let api_server = Local::find(&c.machine)?.pids("kube-apiserver").pop().context("there is no API server")?;
    c.shell(&format!("kill -STOP {api_server}"))?;
    let returned = demand_on_node(c).and_then(|()| has_finished_on_node(c, 1));
    c.shell(&format!("kill -CONT {api_server}"))?;
    returned?;
    c.wait_until_serving()?;
    c.told(GUEST, &["GpuSuspended"])?;
    c.stands(GUEST, "running")?;

    c.backend.reboot(c.node())?;
    c.told(GUEST, &["its node has restarted"])?;
    c.gone(GUEST)?;
    c.stands("owner", "lendable")?;
    eventually("the owner to run again", || c.exec("owner", "", "gpu-load --memory 70Gi --seconds 0")).map(drop)
}
