//! Kills the plugin at every step of prepare and unprepare.
//!
//! The plugin has no test hooks. strace kills it as it enters its Nth call of one kind, for every N that is reached,
//! and for every kind of call by which it changes a file, a simulated GPU or an MPS daemon.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, share, slice, whole};

use super::{Scenario, scenario};
use crate::agreement::{check_claims, check_whole};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, DRIVER_DIR};
use crate::direct::{self, Kubelet};
use crate::machine::eventually;

const STEPS: [&str; 5] = ["fsync", "?rename,?renameat,?renameat2", "?unlink,?unlinkat", "connect", "?vfork,?clone3"];

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(the_plugin_is_killed_at_every_step, "h100:4", local_only),
        scenario!(a_short_chaos_run_leaves_nothing_behind, "h100:4", local_only),
    ]
}

fn a_short_chaos_run_leaves_nothing_behind(c: &Cluster) -> Result<()> {
    crate::bench::chaos::short_run(c)
}

/// The shipped plugin as a plain process of the node, which restarts in a moment.
struct Plugin<'a> {
    cluster: &'a Cluster,
    /// nsenter, whose only child is the plugin.
    process: Child,
    kubelet: Kubelet,
}

fn only_child(process: &Child) -> Result<String> {
    Ok(std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.id()))?.trim().into())
}

impl<'a> Plugin<'a> {
    fn start(cluster: &'a Cluster) -> Result<Plugin<'a>> {
        let mut command = Local::find(&cluster.machine)?.command("tessera-kubelet-plugin");
        let process = command
            .args(["serve", "--node", cluster.node(), "--driver-root", DRIVER_DIR, "--log-level=off"])
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Plugin { cluster, process, kubelet: eventually("the plugin", || Kubelet::connect(cluster))? })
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
            &only_child(&self.process)?,
            "-e",
            &format!("trace={step}"),
        ]);
        let mut strace =
            strace.args(["-e", &format!("inject={step}:signal=KILL:when={count}")]).stderr(Stdio::piped()).spawn()?;
        let (mut output, mut line) = (BufReader::new(strace.stderr.take().context("no output")?), String::new());
        output.read_line(&mut line)?;
        ensure!(line.contains("attached"), "{line}");
        let result = self.call(claim, prepare);
        let _ = (strace.kill(), strace.wait());
        let killed = result.as_ref().is_err_and(|error| error.is::<tonic::Status>());
        if killed {
            self.process.wait()?;
            *self = Plugin::start(self.cluster)?;
        }
        if killed { Ok(true) } else { result.map(|()| false) }
    }
}

impl Drop for Plugin<'_> {
    fn drop(&mut self) {
        if let Some(pid) =
            only_child(&self.process).ok().and_then(|pid| rustix::process::Pid::from_raw(pid.parse().ok()?))
        {
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
        }
        let _ = self.process.wait();
    }
}

fn the_plugin_is_killed_at_every_step(c: &Cluster) -> Result<()> {
    let gpus = direct::gpu_names(c)?;
    let sharing = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    let time_sliced = configured(
        whole(1),
        json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing}),
    );
    let kinds = [
        ("whole", whole(1), gpus[0].clone()),
        ("time-sliced", time_sliced, gpus[1].clone()),
        ("slice", slice("2g.20gb"), format!("{}-mig-2g20gb-14-0", gpus[2])),
        ("share", share(json!({"memory": "1Gi"}), &[]), format!("{}-mps-1024-0", gpus[3])),
    ];
    let claims: Vec<Value> = kinds
        .iter()
        .map(|(name, devices, device)| direct::allocate(c, name, c.node(), devices, device))
        .collect::<Result<_>>()?;
    c.without_plugins(|| {
        let mut plugin = Plugin::start(c)?;
        for ((name, ..), claim) in kinds.iter().zip(&claims) {
            let prepared = || check_claims(c, c.node(), std::slice::from_ref(claim));
            let clean = || check_claims(c, c.node(), &[]).and_then(|()| check_whole(c));
            let mut kills = [0, 0];
            for (prepare, step) in [true, false].into_iter().flat_map(|prepare| STEPS.map(|step| (prepare, step))) {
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
            ensure!(kills.iter().all(|&count| count >= 4), "strace did not reach the steps");
        }
        Ok(())
    })
}
