//! Starts the first process of a cluster's private namespaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::ensure;

use crate::machine::{Machine, eventually};

/// Where the cgroup `name` below this process's own is, in each hierarchy.
fn cgroup_folders(name: &str) -> anyhow::Result<Vec<PathBuf>> {
    let folder = |line: &str| {
        let (_hierarchy, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        Some(Path::new(&format!("/sys/fs/cgroup/{}{path}", controllers.trim_start_matches("name="))).join(name))
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(folder).collect())
}

/// Runs `words` in new network, mount and PID namespaces, in the state folder, and waits until `is_up`. It notes the
/// process and its cgroup there, so that they can be found and removed.
pub fn launch(
    machine: &Machine,
    cgroup: &str,
    words: &[&OsStr],
    environment: &[(&str, &str)],
    is_up: impl Fn() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let state = &machine.state;
    let log_file = machine.state.join("log/first.log");
    fs::create_dir_all(state.join("log"))?;
    fs::write(state.join("cgroups.json"), serde_json::to_vec(&cgroup_folders(cgroup)?)?)?;
    let log = File::create(&log_file)?;
    let mut child = Command::new("unshare")
        .args(["--net", "--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"])
        .args(words)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .envs(environment.iter().copied())
        .envs([("TOOLS", &machine.tools), ("HOME", state)])
        .current_dir(state)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .process_group(0)
        .spawn()?;
    fs::write(state.join("unshare.pid"), child.id().to_string())?;
    eventually("the cluster to start", || if child.try_wait()?.is_some() { Ok(()) } else { is_up() })?;
    ensure!(child.try_wait()?.is_none(), "the cluster did not start: {}", fs::read_to_string(log_file)?);
    std::thread::spawn(move || child.wait());
    Ok(())
}
