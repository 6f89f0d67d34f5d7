//! A development cluster: bringing it up, reaching it, and taking it down.

mod api;
pub mod audit;
pub mod hollow;
pub mod kind;
pub mod local;
mod namespaces;
pub mod release;
pub mod stall;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, ensure};
pub use api::{Api, is_ready, items, text};
use clap::{Args, FromArgMatches};
use serde::{Deserialize, Serialize};
use tessera_simulator::{Fault, Spec, State};

use crate::images;
use crate::machine::{Machine, Run};

pub const NAMESPACE: &str = "tessera-system";
/// Where a node has the simulated kernel's state, which every container sees too, and the simulated driver.
pub const KERNEL_DIR: &str = "/var/lib/gpusim";
pub const DRIVER_DIR: &str = "/var/lib/gpu-driver";
const KUBELET_DIR: &str = "/var/lib/kubelet";

#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Simulated GPUs, such as h100:8,t4:2 (h100, h200, a100, a10g, l4, t4), or `real` for this machine's.
    #[arg(long, default_value = "h100:8")]
    pub gpus: String,
    /// Add nodes with the same GPUs, 192 CPUs and no kubelet.
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub hollow_nodes: u32,
    /// Kubernetes feature gates, such as DRAPartitionableDevices=true.
    #[arg(long, default_value = "", value_name = "A=true,...")]
    pub feature_gates: String,
    /// Use kind, with a control plane and two workers.
    #[arg(long)]
    pub kind: bool,
    /// Set a Helm value.
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The kubelet's folder, below /var/lib. Not on kind.
    #[arg(long, default_value = KUBELET_DIR, conflicts_with = "kind")]
    pub kubelet_dir: String,
    /// The Pod Security profile of namespaces that have no label, but for `default`. Not on kind.
    #[arg(long, default_value = "privileged", value_parser = ["privileged", "baseline", "restricted"], conflicts_with = "kind")]
    pub pod_security: String,
    /// Give each component its own identity and default rates, use containerd 2, and upgrade with --wait and no forcing.
    #[arg(long, conflicts_with_all = ["kind", "hollow_nodes"])]
    #[serde(default)]
    pub strict: bool,
    /// Do not install the chart.
    #[arg(long, conflicts_with = "hollow_nodes")]
    pub bare: bool,
    /// On kind, count a node as dead after 20 s of silence instead of 50.
    #[arg(skip)]
    #[serde(default)]
    pub watchful: bool,
    /// Keep an audit log of the writes to claims' statuses. Not on kind.
    #[arg(skip)]
    #[serde(default)]
    pub audited: bool,
}

impl Options {
    /// The options of `./dev up` with these flags.
    pub fn of(flags: &[&str]) -> Options {
        Options::from_arg_matches(
            &Options::augment_args(clap::Command::new("up").no_binary_name(true)).get_matches_from(flags),
        )
        .unwrap_or_else(|error| error.exit())
    }

    pub fn is_real(&self) -> bool {
        self.gpus.eq_ignore_ascii_case("real")
    }
}

/// What differs between a cluster of plain processes and one on kind.
pub trait Backend: Send + Sync {
    /// The nodes that have GPUs.
    fn nodes(&self) -> Vec<String>;
    /// The network namespace from which the API server can be reached, if it is not this one.
    fn network(&self) -> Option<PathBuf>;
    /// Runs a script as root on a node, and returns its output.
    fn shell(&self, node: &str, script: &str) -> anyhow::Result<String>;
    /// Replaces the simulated driver and GPUs of the node that `spec` names.
    fn install_gpus(&self, spec: &Spec) -> anyhow::Result<()>;
    fn gpus(&self, node: &str) -> anyhow::Result<State>;
    fn fault(&self, node: &str, fault: &Fault) -> anyhow::Result<()>;
    fn restart_kubelet(&self, node: &str) -> anyhow::Result<()>;
    fn reboot(&self, node: &str) -> anyhow::Result<()>;
}

pub struct Cluster {
    pub machine: Machine,
    pub options: Options,
    pub backend: Box<dyn Backend>,
    pub api: Api,
    nodes: Vec<String>,
}

fn options_file(machine: &Machine) -> PathBuf {
    machine.state.join("options.json")
}

/// Starts a cluster and installs the chart. A cluster that fails to start is removed.
pub fn up(machine: &Machine, options: &Options) -> anyhow::Result<()> {
    ensure!(!machine.state.exists(), "a cluster exists already; remove it with ./dev down");
    if !options.is_real() {
        Spec::parse("node", &options.gpus).context("--gpus")?;
    }
    if options.kind {
        kind::check_options(options)?;
    } else {
        local::check_machine()?;
    }
    machine.fetch("cluster")?;
    if options.strict {
        machine.fetch("strict")?;
    }
    let engine = if options.kind { Some(kind::Engine::choose(machine)?) } else { None };
    let started = start(machine, options, engine);
    if started.is_err() {
        keep_logs(machine);
        if let Err(error) = down(machine) {
            eprintln!("{error:#}");
        }
    }
    started
}

/// With an `engine` the cluster is on kind, and otherwise of plain processes.
fn start(machine: &Machine, options: &Options, engine: Option<kind::Engine>) -> anyhow::Result<()> {
    images::write_all(machine, &machine.state.join("images"))?;
    fs::write(options_file(machine), serde_json::to_vec(options)?)?;
    match engine {
        Some(engine) => kind::start(machine, options, engine)?,
        None => local::start(machine, options)?,
    }
    if options.bare {
        return Ok(());
    }
    enter(machine, |cluster| {
        cluster.install(&[])?;
        hollow::add_copies(cluster, 0..options.hollow_nodes)
    })
}

/// Copies the cluster's logs to where they outlive it, as far as they can be had.
pub fn keep_logs(machine: &Machine) {
    let kept = machine.state.with_extension("logs");
    let _ = fs::remove_dir_all(&kept);
    let _ = fs::create_dir_all(&kept);
    let _ = Command::new("cp")
        .arg("-rL")
        .args(["log", "var/log/pods"].map(|folder| machine.state.join(folder)))
        .arg(&kept)
        .output();
    if let Ok(kind) = kind::Kind::find(machine) {
        kind.copy_logs(&kept);
    }
    eprintln!("The cluster's logs are in {}", kept.display());
}

pub fn down(machine: &Machine) -> anyhow::Result<()> {
    if machine.state.exists() {
        match kind::Kind::find(machine) {
            Ok(kind) => kind.stop()?,
            Err(_) => local::stop(machine)?,
        }
        fs::remove_dir_all(&machine.state).with_context(|| format!("removing {}", machine.state.display()))?;
    }
    Ok(())
}

/// Runs `work` on a thread from which the running cluster can be reached.
pub fn enter<T: Send>(machine: &Machine, work: impl FnOnce(&Cluster) -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    let options = fs::read(options_file(machine)).ok().context("no cluster is running; start one with ./dev up")?;
    let options: Options = serde_json::from_slice(&options)?;
    let backend: Box<dyn Backend> =
        if options.kind { Box::new(kind::Kind::reach(machine)?) } else { Box::new(local::Local::find(machine)?) };
    let inside = move || {
        if let Some(network) = backend.network() {
            let namespace = fs::File::open(network).context("entering the cluster needs root")?;
            rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&namespace), None)?;
        }
        let api = Api::connect(&machine.state.join("kubeconfig"))?;
        work(&Cluster { machine: machine.clone(), options, nodes: backend.nodes(), backend, api })
    };
    std::thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|_| anyhow::bail!("the harness panicked"))
}

/// Runs `work` in a cluster of its own, which is removed afterwards. One that `./dev up` left is not disturbed.
pub fn with<T: Send>(
    machine: &Machine,
    options: &Options,
    work: impl FnOnce(&Cluster) -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let mut machine = machine.clone();
    machine.state.as_mut_os_string().push("-run");
    down(&machine)?;
    let _cleaner = local::clean_up_on_exit(&machine)?;
    up(&machine, options)?;
    let result = enter(&machine, work);
    if result.is_err() {
        keep_logs(&machine);
    }
    down(&machine)?;
    result
}

impl Cluster {
    pub fn nodes(&self) -> &[String] {
        &self.nodes
    }

    /// The first node with GPUs.
    pub fn node(&self) -> &str {
        &self.nodes[0]
    }

    /// The plugin's own folder on a node.
    pub fn plugin_dir(&self) -> String {
        format!("{}/plugins/gpu.nvidia.com", self.options.kubelet_dir)
    }

    /// A command with `KUBECONFIG` set.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.machine.command(program);
        command
            .env("KUBECONFIG", self.machine.state.join("kubeconfig"))
            .env("KUBECACHEDIR", self.machine.state.join("cache"));
        command
    }

    pub fn kubectl(&self, arguments: &[&str]) -> anyhow::Result<String> {
        self.command("kubectl").args(arguments).output_of()
    }

    /// Runs a script on the first node.
    pub fn shell(&self, script: &str) -> anyhow::Result<String> {
        self.backend.shell(self.node(), script)
    }

    pub fn fault(&self, fault: Fault) -> anyhow::Result<()> {
        self.backend.fault(self.node(), &fault)
    }

    /// The simulated GPUs of the first node.
    pub fn gpus(&self) -> anyhow::Result<State> {
        self.backend.gpus(self.node())
    }
}
