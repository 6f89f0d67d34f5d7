//! One node from plain processes, as `e2e/cluster/node.sh` runs them.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tessera_simulator::{Condition, Fault, Spec, State};

use super::{Backend, DRIVER_DIR, KERNEL_DIR, Options};
use crate::machine::{Machine, Run, eventually, is_root, require};

const NODE: &str = "node-1";

pub struct Local {
    machine: Machine,
    /// The first process of the cluster's namespaces.
    pid: i32,
}

pub fn check_machine() -> anyhow::Result<()> {
    ensure!(
        is_root(),
        "a cluster from plain processes needs root: run `sudo -E env PATH=\"$PATH\" ./dev ...`, or use --kind"
    );
    require(&[
        ("unshare", "util-linux"),
        ("nsenter", "util-linux"),
        ("mount", "mount"),
        ("openssl", "openssl"),
        ("tar", "tar"),
    ])
}

fn cgroup_name(machine: &Machine) -> String {
    let mut hasher = DefaultHasher::new();
    machine.state.hash(&mut hasher);
    format!("tessera-dev-{:08x}", hasher.finish() as u32)
}

/// containerd's default runtime spec. With simulated GPUs every container also sees the simulated kernel.
pub fn base_spec(machine: &Machine, simulated: bool) -> anyhow::Result<Value> {
    let mut spec: Value = serde_json::from_str(&machine.command("ctr").args(["oci", "spec"]).output_of()?)?;
    // Raising a limit needs CAP_SYS_RESOURCE, and the CRI sets none by default.
    spec["process"]["rlimits"] = json!([]);
    let mounts = spec["mounts"].as_array_mut().context("the runtime spec has no mounts")?;
    mounts.retain(|mount| mount["destination"] != "/run");
    if simulated {
        mounts
            .push(json!({"destination": KERNEL_DIR, "source": KERNEL_DIR, "type": "bind", "options": ["bind", "rw"]}));
    }
    Ok(spec)
}

/// kube-scheduler's configuration, with this way of scoring CPU and memory.
pub fn write_scheduler_config(machine: &Machine, options: &Options, scoring: &str) -> anyhow::Result<()> {
    // Zero stands for the default.
    let rate = if options.strict { 0 } else { 1000 };
    let fit = json!({"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": scoring}}});
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": false},
        "clientConnection": {"kubeconfig": "scheduler.kubeconfig", "qps": rate, "burst": rate},
        "profiles": [{"schedulerName": "default-scheduler", "pluginConfig": [fit]}],
    });
    Ok(fs::write(machine.state.join("scheduler.json"), config.to_string())?)
}

pub fn start(machine: &Machine, options: &Options) -> anyhow::Result<()> {
    let state = &machine.state;
    fs::write(state.join("base-spec.json"), base_spec(machine, !options.is_real())?.to_string())?;
    write_scheduler_config(machine, options, "LeastAllocated")?;
    if options.audited {
        super::audit::write_policy(machine)?;
    }
    if !options.is_real() {
        Local { machine: machine.clone(), pid: 0 }.install_gpus(&Spec::parse(NODE, &options.gpus)?)?;
    }
    let script = machine.repo.join("e2e/cluster/node.sh");
    let cgroup = cgroup_name(machine);
    let environment = [
        ("GATES", options.feature_gates.as_str()),
        ("CGROUP", &cgroup),
        ("PROFILE", if options.strict { "strict" } else { "fast" }),
        ("KUBELET_DIR", &options.kubelet_dir),
        ("POD_SECURITY", &options.pod_security),
        // Nothing renews the Leases of hollow nodes, so nothing must mind that.
        ("CONTROLLERS", if options.hollow_nodes > 0 { "*,-node-lifecycle-controller" } else { "*" }),
    ];
    super::namespaces::launch(machine, &cgroup, &[script.as_os_str()], &environment, || {
        holds!(state.join("started").exists())
    })?;
    super::enter(machine, |cluster| {
        eventually("the node", || {
            cluster.api.get("/api/v1/namespaces/default/serviceaccounts/default")?;
            let node = cluster.api.get(&format!("/api/v1/nodes/{NODE}"))?;
            let conditions = super::items(&node["status"]["conditions"]);
            ensure!(conditions.iter().any(|condition| condition["type"] == "Ready" && condition["status"] == "True"));
            cluster.api.patch(&format!("/api/v1/nodes/{NODE}"), &json!({"spec": {"taints": null}}))?;
            Ok(())
        })
    })
}

fn remove_cgroup(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove_cgroup(&entry.path())?;
    }
    fs::remove_dir(folder)
}

fn remove_cgroups(machine: &Machine) -> anyhow::Result<()> {
    let folders: Vec<PathBuf> = fs::read(machine.state.join("cgroups.json"))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default();
    for folder in folders.iter().filter(|folder| folder.exists()) {
        eventually("its cgroups to empty", || Ok(remove_cgroup(folder)?))?;
    }
    Ok(())
}

/// Ends the first process, which ends all the others and their mounts, and then removes their cgroups.
pub fn stop(machine: &Machine) -> anyhow::Result<()> {
    if let Ok(local) = Local::find(machine) {
        kill_process(Pid::from_raw(local.pid).context("no PID")?, Signal::KILL)?;
        eventually("the cluster to end", || holds!(!Path::new(&format!("/proc/{}", local.pid)).exists()))?;
    }
    remove_cgroups(machine)
}

/// A watcher that removes the cluster if this process ends, however that happens, before it is dropped.
pub struct Cleaner(Child);

impl Drop for Cleaner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn clean_up_on_exit(machine: &Machine) -> anyhow::Result<Cleaner> {
    let mut watcher = Command::new("sh");
    watcher
        .args(["-c", "read -r _; exec \"$0\" down"])
        .arg(std::env::current_exe()?)
        .env("TESSERA_STATE", &machine.state);
    Ok(Cleaner(watcher.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?))
}

/// A program that [`Local::command`] started on the node. It is asked to end when this is dropped.
pub struct NodeProcess(pub Child);

impl NodeProcess {
    /// The program is the only child of nsenter.
    pub fn pid(&self) -> anyhow::Result<i32> {
        Ok(fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.0.id()))?.trim().parse()?)
    }
}

impl Drop for NodeProcess {
    fn drop(&mut self) {
        if let Some(pid) = self.pid().ok().and_then(Pid::from_raw) {
            let _ = kill_process(pid, Signal::TERM);
        }
        let _ = self.0.wait();
    }
}

/// The first process of the cluster's namespaces, which is the only child of `unshare`.
fn first_process(machine: &Machine) -> Option<i32> {
    let unshare = fs::read_to_string(machine.state.join("unshare.pid")).ok()?;
    // The number may have gone to another process since.
    let working_folder = fs::read_link(format!("/proc/{unshare}/cwd")).ok()?;
    if working_folder != machine.state.canonicalize().ok()? {
        return None;
    }
    fs::read_to_string(format!("/proc/{unshare}/task/{unshare}/children")).ok()?.trim().parse().ok()
}

impl Local {
    pub fn find(machine: &Machine) -> anyhow::Result<Local> {
        let pid = first_process(machine)
            .context("the cluster has stopped, or is root's; run ./dev down and ./dev up, as root")?;
        Ok(Local { machine: machine.clone(), pid })
    }

    /// A file of the node, as this process reaches it.
    pub fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.pid).into()
    }

    /// The node's processes whose command line starts with `words`, which are separated by NULs.
    pub fn pids(&self, words: &str) -> Vec<u32> {
        let all = fs::read_dir(self.file("/proc")).into_iter().flatten().flatten();
        let pids = all.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        pids.filter(|pid| {
            fs::read(self.file(&format!("/proc/{pid}/cmdline")))
                .is_ok_and(|command_line| command_line.starts_with(words.as_bytes()))
        })
        .collect()
    }

    /// A command that runs on the node.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.machine.command("nsenter");
        command.args(["-t", &self.pid.to_string(), "-n", "-m", "-p", "-u"]).arg(program);
        command.env("KUBECONFIG", self.machine.state.join("kubeconfig"));
        command
    }

    /// Gives the node a sysfs that reacts to writes, for as long as the result lives.
    pub fn mount_sysfs(&self) -> anyhow::Result<NodeProcess> {
        let folder = format!("{DRIVER_DIR}/sys");
        let daemon = NodeProcess(self.command("gpusim").args(["sysfs", "--kernel", KERNEL_DIR, &folder]).spawn()?);
        eventually("the sysfs", || self.shell(NODE, &format!("test -e {folder}/bus/pci/drivers_probe")))?;
        Ok(daemon)
    }

    pub fn join_clique(&self, id: u32) -> anyhow::Result<()> {
        tessera_simulator::Machine::open(&self.stored(KERNEL_DIR)).join_clique(id)
    }

    pub fn impose(&self, condition: &Condition) -> anyhow::Result<()> {
        tessera_simulator::Machine::open(&self.stored(KERNEL_DIR)).impose(condition)
    }

    /// Gives the node's containerd an image archive.
    pub fn import(&self, archive: &Path) -> anyhow::Result<()> {
        self.command("ctr")
            .args(["-n", "k8s.io", "images", "import", "-"])
            .stdin(fs::File::open(archive)?)
            .stdout(Stdio::null())
            .shown()
    }

    /// Mounts the simulated driver where GPU Operator's driver container mounts its own.
    pub fn mount_as_gpu_operator(&self) -> anyhow::Result<()> {
        self.shell(NODE, &format!("mkdir -p /run/nvidia/driver; mount --bind {DRIVER_DIR} /run/nvidia/driver"))?;
        Ok(())
    }

    /// Where the state folder keeps what the node has at `path`.
    fn stored(&self, path: &str) -> PathBuf {
        self.machine.state.join(path.trim_start_matches('/'))
    }

    /// Kills one of `node.sh`'s services and keeps it down while `work` runs.
    pub fn without<T>(&self, service: &str, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let hold = self.stored(&format!("hold/{service}"));
        let pid_file = self.stored(&format!("pid/{service}"));
        fs::write(&hold, "")?;
        eventually("the service to stop", || {
            let Ok(pid) = fs::read_to_string(&pid_file) else { return Ok(()) };
            self.shell(NODE, &format!("kill -9 {pid}"))?;
            anyhow::bail!("it is running")
        })?;
        let result = work();
        fs::remove_file(hold)?;
        result
    }
}

impl Backend for Local {
    fn nodes(&self) -> Vec<String> {
        vec![NODE.into()]
    }

    fn network(&self) -> Option<PathBuf> {
        Some(format!("/proc/{}/ns/net", self.pid).into())
    }

    fn shell(&self, _: &str, script: &str) -> anyhow::Result<String> {
        self.command("sh").args(["-ec", script]).output_of()
    }

    fn install_gpus(&self, spec: &Spec) -> anyhow::Result<()> {
        let programs = &self.machine.programs;
        let kernel = self.stored(KERNEL_DIR);
        let root = self.stored(DRIVER_DIR);
        fs::create_dir_all(&kernel)?;
        fs::create_dir_all(&root)?;
        tessera_simulator::install(
            spec,
            &kernel,
            &root,
            &programs.join("libtessera_simulator.so"),
            &programs.join("gpusim"),
        )
    }

    fn gpus(&self, _: &str) -> anyhow::Result<State> {
        tessera_simulator::Machine::open(&self.stored(KERNEL_DIR)).read()
    }

    fn fault(&self, _: &str, fault: &Fault) -> anyhow::Result<()> {
        tessera_simulator::Machine::open(&self.stored(KERNEL_DIR)).apply(fault)
    }

    fn restart_kubelet(&self, _: &str) -> anyhow::Result<()> {
        self.without("kubelet", || Ok(()))
    }

    fn reboot(&self, _: &str) -> anyhow::Result<()> {
        // Every container and shim is in the cluster's cgroup, and nothing else is.
        let members = format!("grep -ls {} /proc/[0-9]*/cgroup | cut -d/ -f3", cgroup_name(&self.machine));
        let script = format!(
            "while pids=$({members}) && [ -n \"$pids\" ]; do kill -9 $pids || true; sleep 0.1; done; umount -l /run; mount -t tmpfs tmpfs /run"
        );
        self.without("kubelet", || {
            self.without("containerd", || {
                self.shell(NODE, &script)?;
                // The kubelet would spend seconds on each cgroup that has no container.
                remove_cgroups(&self.machine)?;
                let simulated = self.stored(DRIVER_DIR).exists();
                if simulated {
                    tessera_simulator::reboot(&self.stored(KERNEL_DIR), &self.stored(DRIVER_DIR))?;
                }
                Ok(())
            })
        })
    }
}
