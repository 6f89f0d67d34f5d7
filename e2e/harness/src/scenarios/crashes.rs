//! Kills the plugin at every step of prepare and unprepare.
//!
//! The plugin has no test hooks. strace kills it as it enters its Nth call of one kind, for every N that is reached,
//! and for every kind of call by which it changes a file, a simulated GPU or an MPS daemon.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, share, slice, whole};

use super::{Scenario, scenario};
use crate::agreement::{check_claims, check_whole};
use crate::cluster::local::{Local, NodeProcess};
use crate::cluster::{Cluster, DRIVER_DIR};
use crate::direct::{self, Kubelet};
use crate::machine::eventually;
use crate::workloads::long_time_slice;

const STEPS: [&str; 7] = [
    "fsync",
    "pwrite64",
    "fdatasync",
    "?rename,?renameat,?renameat2",
    "?unlink,?unlinkat",
    "connect",
    "?vfork,?clone3",
];
/// Only the writes to sysfs count.
pub const SYSFS: &str = "write";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(the_plugin_is_killed_at_every_step, "h100:4", local_only),
        scenario!(a_short_chaos_run_leaves_nothing_behind, "h100:4", local_only),
    ]
}

fn a_short_chaos_run_leaves_nothing_behind(cluster: &Cluster) -> Result<()> {
    crate::bench::chaos::short_run(cluster)
}

/// One of the kubelet's calls.
#[derive(Clone, Copy, PartialEq)]
enum Call {
    Prepare,
    Unprepare,
}

/// A claim on which the plugin is killed.
pub struct Case {
    pub name: &'static str,
    /// The claim's `spec.devices`.
    pub devices: Value,
    /// The name of the device that it is allocated.
    pub device: String,
}

/// The shipped plugin as a plain process of the node, which restarts in a moment.
struct Plugin<'a> {
    cluster: &'a Cluster,
    process: NodeProcess,
    kubelet: Kubelet,
}

impl<'a> Plugin<'a> {
    fn start(cluster: &'a Cluster) -> Result<Plugin<'a>> {
        let mut command = Local::find(&cluster.machine)?.command("tessera-kubelet-plugin");
        let process = command
            .args(["serve", "--node", cluster.node(), "--driver-root", DRIVER_DIR, "--log-level=off"])
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Plugin {
            cluster,
            process: NodeProcess(process),
            kubelet: eventually("the plugin", || Kubelet::connect(cluster))?,
        })
    }

    fn call(&self, claim: &Value, call: Call) -> Result<()> {
        let runtime = &self.cluster.api.runtime;
        let kubelet = self.kubelet.clone();
        match call {
            Call::Prepare => runtime.block_on(kubelet.prepare(claim)),
            Call::Unprepare => runtime.block_on(kubelet.unprepare(claim)),
        }
    }

    /// Makes a call under strace. If that killed the plugin, starts it again and returns true.
    fn call_and_kill(&mut self, claim: &Value, call: Call, step: &str, count: u32) -> Result<bool> {
        let mut strace = self.cluster.machine.command("strace");
        strace.args([
            "-f",
            "-o",
            "/dev/null",
            "-b",
            "execve",
            "-p",
            &self.process.pid()?.to_string(),
            "-e",
            &format!("trace={step}"),
        ]);
        if step == SYSFS {
            let controls = self.cluster.shell(&format!("find {DRIVER_DIR}/sys -type f -perm -u+w"))?;
            strace.args(controls.lines().flat_map(|path| ["-P", path]));
        }
        let mut strace =
            strace.args(["-e", &format!("inject={step}:signal=KILL:when={count}")]).stderr(Stdio::piped()).spawn()?;
        let mut output = BufReader::new(strace.stderr.take().context("no output")?);
        let mut line = String::new();
        output.read_line(&mut line)?;
        ensure!(line.contains("attached"), "{line}");
        let result = self.call(claim, call);
        let _ = strace.kill();
        let _ = strace.wait();
        let killed = result.as_ref().is_err_and(|error| error.is::<tonic::Status>());
        if killed {
            self.process.0.wait()?;
            *self = Plugin::start(self.cluster)?;
        } else {
            result?;
        }
        Ok(killed)
    }

    /// Checks that the node converges after a kill, and releases the claim. The kubelet repeats a prepare or gives the
    /// pod up, and always ends with an unprepare.
    fn recover(&self, claim: &Value, repeats_prepare: bool) -> Result<()> {
        let cluster = self.cluster;
        let prepared = || check_claims(cluster, cluster.node(), std::slice::from_ref(claim));
        let clean = || {
            check_claims(cluster, cluster.node(), &[])?;
            check_whole(cluster)
        };
        // With no further call, the claim is either all there or all gone.
        eventually("the restarted plugin to converge", || prepared().or_else(|_| clean()))?;
        if repeats_prepare {
            self.call(claim, Call::Prepare)?;
            prepared()?;
        }
        self.call(claim, Call::Unprepare)?;
        eventually("the release", clean)
    }

    /// Kills the plugin at each of `steps` that one call reaches, and returns how often that was.
    fn kill_throughout(&mut self, name: &str, claim: &Value, call: Call, steps: &[&str]) -> Result<u32> {
        let is_prepare = call == Call::Prepare;
        let mut kills = 0;
        for step in steps {
            for count in 1.. {
                if !is_prepare {
                    self.call(claim, Call::Prepare)?;
                }
                let killed = self.call_and_kill(claim, call, step, count)?;
                self.recover(claim, is_prepare && count % 2 == 1)
                    .with_context(|| format!("{name}, prepare {is_prepare}, killed at {step} number {count}"))?;
                if !killed {
                    break;
                }
                kills += 1;
            }
        }
        Ok(kills)
    }
}

fn the_plugin_is_killed_at_every_step(cluster: &Cluster) -> Result<()> {
    let gpus = direct::gpu_names(cluster)?;
    let time_sliced = configured(whole(1), long_time_slice());
    let cases = [
        Case { name: "whole", devices: whole(1), device: gpus[0].clone() },
        Case { name: "time-sliced", devices: time_sliced, device: gpus[1].clone() },
        Case { name: "slice", devices: slice("2g.20gb"), device: format!("{}-mig-2g20gb-14-0", gpus[2]) },
        Case {
            name: "share",
            devices: share(json!({"memory": "1Gi"}), &[]),
            device: format!("{}-mps-1024-0", gpus[3]),
        },
    ];
    kill_at_every_step(cluster, &cases, &STEPS, 4)
}

/// `steps` are system calls, as strace names them. Each prepare and each unprepare must be killed at `least` times.
pub fn kill_at_every_step(cluster: &Cluster, cases: &[Case], steps: &[&str], least: u32) -> Result<()> {
    let mut claims = Vec::new();
    for case in cases {
        claims.push(direct::allocate(cluster, case.name, cluster.node(), &case.devices, &case.device)?);
    }
    cluster.without_plugins(|| {
        let mut plugin = Plugin::start(cluster)?;
        for (Case { name, .. }, claim) in cases.iter().zip(&claims) {
            let in_prepare = plugin.kill_throughout(name, claim, Call::Prepare, steps)?;
            let in_unprepare = plugin.kill_throughout(name, claim, Call::Unprepare, steps)?;
            println!("        {name}: killed at {in_prepare} steps of prepare and {in_unprepare} of unprepare");
            ensure!(in_prepare >= least && in_unprepare >= least, "strace did not reach the steps");
        }
        Ok(())
    })
}
