//! A kind cluster: a control plane with no GPUs, and two workers with different ones.
//!
//! Each node's simulated kernel and driver are in `nodes/NAME` of the state folder, and mounted into the node. So they
//! can be read and given faults from here, and changed while the node is off.

mod config;
mod engine;

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
pub use engine::{Engine, has_docker};
use itertools::Itertools;
use serde_json::json;
use tessera_simulator::{Fault, Spec, State};

use super::local::{self, Local};
use super::{Backend, Options, is_ready};
use crate::machine::{Machine, Run, eventually, is_root};

const SECOND_WORKERS_GPUS: &str = "t4:2";
const ARCHIVES: [&str; 2] = ["tessera.tar", "workload.tar"];

pub struct Kind {
    machine: Machine,
    engine: Engine,
    /// Differs between state folders, since their clusters may share an engine.
    name: String,
}

fn engine_file(machine: &Machine) -> PathBuf {
    machine.state.join("engine.json")
}

pub fn check_options(options: &Options) -> anyhow::Result<()> {
    ensure!(!options.is_real(), "kind's nodes have only simulated GPUs; leave out --kind or --gpus real");
    config::feature_gates(&options.feature_gates)?;
    Ok(())
}

pub fn start(machine: &Machine, options: &Options, engine: Engine) -> anyhow::Result<()> {
    fs::write(engine_file(machine), serde_json::to_vec(&engine)?)?;
    fs::write(machine.state.join("base-spec.json"), local::base_spec(machine, true)?.to_string())?;
    let kind = Kind::find(machine)?;
    for node in kind.all_nodes() {
        for part in ["kernel", "root"] {
            fs::create_dir_all(kind.folder(&node).join(part))?;
        }
    }
    engine.start(machine, &kind.name)?;
    for (node, gpus) in kind.workers().iter().zip([&options.gpus, SECOND_WORKERS_GPUS]) {
        kind.install_gpus(&Spec::parse(node, gpus)?)?;
    }
    let config = config::cluster(&kind, options)?.to_string();
    kind.command("kind")?.args(["create", "cluster", "--retain", "--config", "-"]).output_with(&config)?;
    if engine == Engine::Installed {
        for archive in ARCHIVES.map(|name| machine.state.join("images").join(name)) {
            kind.command("kind")?.args(["load", "image-archive", "--name", &kind.name]).arg(archive).output_of()?;
        }
    }
    super::enter(machine, |cluster| {
        if engine == Engine::Private {
            // There is no image for it.
            cluster.api.delete("/apis/apps/v1/namespaces/kube-system/deployments/coredns")?;
        }
        eventually("the workers", || {
            cluster.api.get("/api/v1/namespaces/default/serviceaccounts/default")?;
            for node in cluster.nodes() {
                let path = format!("/api/v1/nodes/{node}");
                ensure!(is_ready(&cluster.api.get(&path)?), "{node} is not ready");
                cluster.api.patch(&path, &json!({"spec": {"taints": null}}))?;
            }
            Ok(())
        })
    })
}

impl Kind {
    pub fn find(machine: &Machine) -> anyhow::Result<Kind> {
        let engine = serde_json::from_slice(&fs::read(engine_file(machine)).context("the cluster is not on kind")?)?;
        let mut hasher = DefaultHasher::new();
        machine.state.hash(&mut hasher);
        Ok(Kind { machine: machine.clone(), engine, name: format!("tessera-{:06x}", hasher.finish() >> 40) })
    }

    /// As [`Kind::find`], but fails if the cluster's private engine has ended.
    pub fn reach(machine: &Machine) -> anyhow::Result<Kind> {
        let kind = Kind::find(machine)?;
        kind.command("docker")?;
        Ok(kind)
    }

    fn control_plane(&self) -> String {
        format!("{}-control-plane", self.name)
    }

    fn workers(&self) -> [String; 2] {
        ["worker", "worker2"].map(|role| format!("{}-{role}", self.name))
    }

    fn all_nodes(&self) -> impl Iterator<Item = String> {
        self.workers().into_iter().chain([self.control_plane()])
    }

    /// Holds `kernel` and `root`, as `gpusim install` lays them out.
    fn folder(&self, node: &str) -> PathBuf {
        self.machine.state.join("nodes").join(node)
    }

    fn hardware(&self, node: &str) -> tessera_simulator::Machine {
        tessera_simulator::Machine::open(&self.folder(node).join("kernel"))
    }

    fn command(&self, program: &str) -> anyhow::Result<Command> {
        self.engine.command(&self.machine, program)
    }

    fn docker(&self, arguments: &[&str]) -> anyhow::Result<String> {
        self.command("docker")?.args(arguments).output_of()
    }

    /// A program of this machine that the engine runs as root, for a user who may not make device nodes or remove
    /// root's files. It sees the machine's files read-only, apart from the nodes' folders.
    fn as_root(&self, program: &Path) -> anyhow::Result<Command> {
        let nodes = self.machine.state.join("nodes").canonicalize()?;
        let mut docker = self.command("docker")?;
        docker.args(["run", "--rm", "--privileged", "--network", "none", "--entrypoint", "chroot"]);
        docker.args(["--volume", "/:/host:ro", "--volume", &format!("{0}:/host{0}", nodes.display())]);
        docker.args(["--env", &format!("TMPDIR={}", nodes.display()), self.engine.image(), "/host"]).arg(program);
        Ok(docker)
    }

    /// Cuts a node's power while `work` runs, and then boots it with its GPUs reset.
    pub fn without_node<T>(&self, node: &str, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.docker(&["kill", node])?;
        self.docker(&["wait", node])?;
        let result = work();
        let folder = self.folder(node);
        if is_root() {
            tessera_simulator::reboot(&folder.join("kernel"), &folder.join("root"))?;
        } else {
            self.as_root(&self.machine.programs.join("gpusim"))?.arg("reboot").arg(folder).output_of()?;
        }
        self.docker(&["start", node])?;
        result
    }

    /// Copies each node's logs into `folder`, as far as they can be had.
    pub fn copy_logs(&self, folder: &Path) {
        for node in self.all_nodes() {
            let _ = self.docker(&["cp", &format!("{node}:/var/log"), &folder.join(&node).to_string_lossy()]);
            if let Ok(mut docker) = self.command("docker")
                && let Ok(console) = docker.args(["logs", &node]).output()
            {
                let _ = fs::write(folder.join(format!("{node}.log")), [console.stdout, console.stderr].concat());
            }
        }
    }

    /// Removes the nodes, and what this user could not remove from the state folder.
    pub fn stop(&self) -> anyhow::Result<()> {
        self.engine.remove(&self.machine, &self.name)?;
        if !is_root() && self.machine.state.join("nodes").exists() {
            self.as_root(Path::new("rm"))?
                .arg("-rf")
                .args(self.all_nodes().map(|node| self.folder(&node)))
                .output_of()?;
        }
        Ok(())
    }
}

impl Backend for Kind {
    fn nodes(&self) -> Vec<String> {
        self.workers().into()
    }

    fn network(&self) -> Option<PathBuf> {
        Local::find(&self.machine).ok()?.network()
    }

    fn shell(&self, node: &str, script: &str) -> anyhow::Result<String> {
        self.docker(&["exec", node, "sh", "-ec", script])
    }

    fn install_gpus(&self, spec: &Spec) -> anyhow::Result<()> {
        let folder = self.folder(&spec.node);
        let gpusim = self.machine.programs.join("gpusim");
        if is_root() {
            let library = self.machine.programs.join("libtessera_simulator.so");
            return tessera_simulator::install(spec, &folder.join("kernel"), &folder.join("root"), &library, &gpusim);
        }
        // `gpusim install` has no flag for the CUDA version, so that stays the default.
        let gpus = spec.gpus.iter().join(",");
        let mut install = self.as_root(&gpusim)?;
        install.arg("install").arg(folder).args([
            &gpus,
            "--node",
            &spec.node,
            "--driver-version",
            &spec.driver_version,
        ]);
        install.args(["--virtualization", &format!("{:?}", spec.virtualization).to_lowercase()]);
        if spec.nvlink_pairs {
            install.arg("--nvlink-pairs");
        }
        install.output_of()?;
        Ok(())
    }

    fn gpus(&self, node: &str) -> anyhow::Result<State> {
        self.hardware(node).read()
    }

    fn fault(&self, node: &str, fault: &Fault) -> anyhow::Result<()> {
        self.hardware(node).apply(fault)
    }

    fn restart_kubelet(&self, node: &str) -> anyhow::Result<()> {
        let script = match self.engine {
            Engine::Installed => "systemctl restart kubelet",
            Engine::Private => "kill -9 $(cat /run/kubelet.pid)",
        };
        self.shell(node, script)?;
        Ok(())
    }

    fn reboot(&self, node: &str) -> anyhow::Result<()> {
        self.without_node(node, || Ok(()))
    }
}
