//! The machine that the harness runs on: where things are, and how programs are run.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;

const PROGRAMS: [&str; 6] = [
    "tessera-harness",
    "tessera-controller",
    "tessera-kubelet-plugin",
    "kubectl-gpu",
    "gpusim",
    "libtessera_simulator.so",
];
/// What `deploy/container-files.sh` builds.
pub const CONTAINER_FILES: [&str; 2] = ["libtessera_shim.so", "tessera-ldconfig"];
const BUNDLED_TOOLS: [&str; 12] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kubectl",
    "helm",
    "etcd",
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "runc",
    "busybox",
];

#[derive(Clone)]
pub struct Machine {
    pub repo: PathBuf,
    /// Tessera's own programs, as built.
    pub programs: PathBuf,
    /// Fetched programs, in `bin` and `cni`.
    pub tools: PathBuf,
    /// Everything of the running cluster.
    pub state: PathBuf,
    /// Whether the tools were brought along rather than fetched.
    provided: bool,
}

/// The absolute path in an environment variable, unless that is unset or empty.
fn path_from_env(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    std::path::absolute(value).ok()
}

impl Machine {
    pub fn find() -> anyhow::Result<Machine> {
        let repo = path_from_env("TESSERA_REPO").context("run the harness through ./dev")?;
        let provided =
            path_from_env("TESSERA_TOOLS").or(path_from_env("TESSERA_BUNDLE").map(|bundle| bundle.join("tools")));
        let cache = path_from_env("XDG_CACHE_HOME")
            .or(path_from_env("HOME").map(|home| home.join(".cache")))
            .unwrap_or(repo.join(".dev"));
        Ok(Machine {
            programs: env::current_exe()?.parent().context("the harness has no folder")?.into(),
            provided: provided.is_some(),
            tools: provided.unwrap_or(cache.join("tessera")),
            state: path_from_env("TESSERA_STATE").unwrap_or(repo.join(".dev/cluster")),
            repo,
        })
    }

    /// Fetches one part of the tools, unless this version of the script has done so.
    pub fn fetch(&self, part: &str) -> anyhow::Result<()> {
        let script = self.repo.join("e2e/cluster/tools.sh");
        let mark = self.tools.join(format!("{part}.done"));
        if !self.provided && fs::read(&mark).ok() != Some(fs::read(&script)?) {
            println!("Fetching the {part} programs into {}", self.tools.display());
            Command::new(&script).arg(&self.tools).arg(part).output_of()?;
            fs::copy(script, mark)?;
        }
        Ok(())
    }

    /// This machine with another tree of Tessera and its programs. That tree's script never replaces the tools.
    pub fn with_tree(&self, repo: PathBuf, programs: PathBuf) -> Machine {
        Machine { repo, programs, provided: true, ..self.clone() }
    }

    /// The folder that has the [`CONTAINER_FILES`].
    pub fn container_files(&self) -> PathBuf {
        self.programs.with_file_name("container")
    }

    /// A command that finds Tessera's programs and the fetched ones first.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = [self.programs.clone(), self.tools.join("bin")].into_iter().chain(env::split_paths(&inherited));
        let mut command = Command::new(program);
        command.env("PATH", env::join_paths(folders).unwrap_or(inherited.clone()));
        command
    }

    pub fn bundle(&self, folder: &Path) -> anyhow::Result<()> {
        self.fetch("cluster")?;
        for (from, to, names) in [
            (self.programs.clone(), "programs", &PROGRAMS[..]),
            (self.container_files(), "container", &CONTAINER_FILES),
            (self.tools.join("bin"), "tools/bin", &BUNDLED_TOOLS),
            (self.tools.join("cni"), "tools/cni", &["bridge", "host-local", "loopback"]),
        ] {
            fs::create_dir_all(folder.join(to))?;
            for name in names {
                fs::copy(from.join(name), folder.join(to).join(name))?;
            }
        }
        Ok(())
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn has_program(name: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(name).exists())
}

/// Says which of these programs is missing, and in which Debian package it is.
pub fn require(programs: &[(&str, &str)]) -> anyhow::Result<()> {
    match programs.iter().find(|(name, _)| !has_program(name)) {
        Some((name, package)) => bail!("{name} is missing: install it, for example with `apt-get install {package}`"),
        None => Ok(()),
    }
}

pub trait Run {
    /// Runs with `input` and returns standard output. The error has standard error.
    fn output_with(&mut self, input: &str) -> anyhow::Result<String>;

    fn output_of(&mut self) -> anyhow::Result<String> {
        self.output_with("")
    }

    /// Runs with this process's output.
    fn shown(&mut self) -> anyhow::Result<()>;
}

fn title(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args().take(4));
    words.map(|word| word.to_string_lossy().chars().take(80).collect::<String>()).join(" ")
}

impl Run for Command {
    fn output_with(&mut self, input: &str) -> anyhow::Result<String> {
        let child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("starting {}", title(self)))?;
        child.stdin.take().context("no standard input")?.write_all(input.as_bytes())?;
        let output = child.wait_with_output()?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{} failed ({}): {}{}",
            title(self),
            output.status,
            stdout.trim(),
            stderr.trim()
        );
        Ok(stdout.into())
    }

    fn shown(&mut self) -> anyhow::Result<()> {
        let status = self.status().with_context(|| format!("starting {}", title(self)))?;
        ensure!(status.success(), "{} failed ({status})", title(self));
        Ok(())
    }
}

/// Tries `attempt` until it succeeds. The limit is generous: it ends a hang, and measures nothing.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    within(Duration::from_secs(150), what, attempt)
}

pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let limit =
        env::var("TESSERA_PATIENCE").ok().and_then(|seconds| seconds.parse().ok()).map_or(limit, Duration::from_secs);
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > limit => return Err(error.context(format!("waiting for {what}"))),
            Err(_) => std::thread::sleep(Duration::from_millis(150)),
        }
    }
}
