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

    fn call(&self, claim: &Value, prepare: bool) -> Result<()> {
        let (runtime, kubelet) = (&self.cluster.api.runtime, self.kubelet.clone());
        if prepare { runtime.block_on(kubelet.prepare(claim)) } else { runtime.block_on(kubelet.unprepare(claim)) }
    }

    /// Makes a call under strace. If that killed the plugin, starts it again and returns true.
    fn call_and_kill(&mut self, claim: &Value, prepare: bool, step: &str, count: u32) -> Result<bool> {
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
        let (mut output, mut line) = (BufReader::new(strace.stderr.take().context("no output")?), String::new());
        output.read_line(&mut line)?;
        ensure!(line.contains("attached"), "{line}");
        let result = self.call(claim, prepare);
        let _ = (strace.kill(), strace.wait());
        let killed = result.as_ref().is_err_and(|error| error.is::<tonic::Status>());
        if killed {
            self.process.0.wait()?;
            *self = Plugin::start(self.cluster)?;
        }
        if killed { Ok(true) } else { result.map(|()| false) }
    }
}

fn the_plugin_is_killed_at_every_step(cluster: &Cluster) -> Result<()> {
    let gpus = direct::gpu_names(cluster)?;
    let time_sliced = configured(whole(1), long_time_slice());
    let kinds = [
        ("whole", whole(1), gpus[0].clone()),
        ("time-sliced", time_sliced, gpus[1].clone()),
        ("slice", slice("2g.20gb"), format!("{}-mig-2g20gb-14-0", gpus[2])),
        ("share", share(json!({"memory": "1Gi"}), &[]), format!("{}-mps-1024-0", gpus[3])),
    ];
    kill_at_every_step(cluster, &kinds, &STEPS, 4)
}

/// Each kind is a name, a claim's `spec.devices` and its device. Each call must be killed at `least` steps.
pub fn kill_at_every_step(
    cluster: &Cluster,
    kinds: &[(&str, Value, String)],
    steps: &[&str],
    least: u32,
) -> Result<()> {
    let claims: Vec<Value> = kinds
        .iter()
        .map(|(name, devices, device)| direct::allocate(cluster, name, cluster.node(), devices, device))
        .collect::<Result<_>>()?;
    cluster.without_plugins(|| {
        let mut plugin = Plugin::start(cluster)?;
        for ((name, ..), claim) in kinds.iter().zip(&claims) {
            let prepared = || check_claims(cluster, cluster.node(), std::slice::from_ref(claim));
            let clean = || check_claims(cluster, cluster.node(), &[]).and_then(|()| check_whole(cluster));
            let mut kills = [0, 0];
            for (prepare, step) in
                [true, false].into_iter().flat_map(|prepare| steps.iter().map(move |&step| (prepare, step)))
            {
                for count in 1.. {
                    if !prepare {
                        plugin.call(claim, true)?;
                    }
                    let killed = plugin.call_and_kill(claim, prepare, step, count)?;
                    let recover = || {
                        // With no further call, the claim is either all there or all gone.
                        eventually("the restarted plugin to converge", || prepared().or_else(|_| clean()))?;
                        // The kubelet repeats a prepare or gives the pod up, and always ends with an unprepare.
                        if prepare && count % 2 == 1 {
                            plugin.call(claim, true).and_then(|()| prepared())?;
                        }
                        plugin.call(claim, false)?;
                        eventually("the release", clean)
                    };
                    recover().with_context(|| format!("{name}, prepare {prepare}, killed at {step} number {count}"))?;
                    if !killed {
                        break;
                    }
                    kills[usize::from(!prepare)] += 1;
                }
            }
            println!("        {name}: killed at {} steps of prepare and {} of unprepare", kills[0], kills[1]);
            ensure!(kills.iter().all(|&count| count >= least), "strace did not reach the steps");
        }
        Ok(())
    })
}
