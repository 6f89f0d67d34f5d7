//! The Docker engine that runs kind's nodes, and the image that they start from.
//!
//! The machine's engine is used if it can get kind's own node image. Otherwise `e2e/cluster/kind-engine.sh` runs a
//! private one, and the image is made from packages. A private engine leaves the same marks in the state folder as a
//! local cluster does, so [`Local::find`] finds its namespaces and [`local::stop`] removes it.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use crate::cluster::local::{self, Local};
use crate::machine::{Machine, Run, eventually, is_root, require};

const KINDS_IMAGE: &str = "kindest/node:v1.34.3";
const BUILT_IMAGE: &str = "localhost/node:dev";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Engine {
    Installed,
    Private,
}

fn docker_succeeds(arguments: &[&str]) -> bool {
    Command::new("docker").args(arguments).output_of().is_ok()
}

/// Whether this user can reach a Docker engine.
pub fn has_docker() -> bool {
    docker_succeeds(&["version"])
}

impl Engine {
    /// Picks the engine, and fetches what its node image needs.
    pub fn choose(machine: &Machine) -> anyhow::Result<Engine> {
        let pull = || {
            println!("Pulling {KINDS_IMAGE}");
            docker_succeeds(&["pull", KINDS_IMAGE])
        };
        if has_docker() && (docker_succeeds(&["image", "inspect", KINDS_IMAGE]) || pull()) {
            return Ok(Engine::Installed);
        }
        ensure!(
            is_root(),
            "kind needs a Docker engine that can pull {KINDS_IMAGE}, or root: run `sudo -E env PATH=\"$PATH\" ./dev ...`"
        );
        require(&[("unshare", "util-linux"), ("mount", "mount"), ("tar", "tar")])?;
        machine.fetch("kind").map(|()| Engine::Private)
    }

    pub fn image(self) -> &'static str {
        match self {
            Engine::Installed => KINDS_IMAGE,
            Engine::Private => BUILT_IMAGE,
        }
    }

    /// A command, such as `docker` or `kind`, that talks to this engine.
    pub fn command(self, machine: &Machine, program: &str) -> anyhow::Result<Command> {
        let mut command = machine.command(program);
        command.env("KIND_EXPERIMENTAL_PROVIDER", "docker").env("KUBECONFIG", machine.state.join("kubeconfig"));
        if self == Engine::Private {
            let folders = [machine.tools.join("kind/bin"), machine.tools.join("bin"), "/usr/bin".into(), "/bin".into()];
            command
                .env("PATH", std::env::join_paths(folders)?)
                .env("DOCKER_HOST", format!("unix://{}", Local::find(machine)?.file("/run/docker.sock").display()))
                .env("DOCKER_CONFIG", machine.state.join("docker-client"))
                .env_remove("DOCKER_CONTEXT")
                .env_remove("DOCKER_TLS_VERIFY");
        }
        Ok(command)
    }

    /// Starts a private engine in the cgroup `name`, and gives it the node image.
    pub fn start(self, machine: &Machine, name: &str) -> anyhow::Result<()> {
        if self == Engine::Installed {
            return Ok(());
        }
        let (state, scripts) = (&machine.state, machine.repo.join("e2e/cluster"));
        fs::create_dir_all(state.join("log"))?;
        fs::write(state.join("cgroups.json"), serde_json::to_vec(&crate::cluster::local::cgroup_folders(name)?)?)?;
        let log = File::create(state.join("log/engine.log"))?;
        let mut child = Command::new("unshare")
            .args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
            .args([scripts.join("in-cgroup.sh"), PathBuf::from(name), scripts.join("kind-engine.sh")])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .envs([("TOOLS", &machine.tools), ("HOME", state)])
            .current_dir(state)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()?;
        fs::write(state.join("unshare.pid"), child.id().to_string())?;
        let running = eventually("the Docker engine", || match child.try_wait()? {
            Some(_) => Ok(false),
            None => self.command(machine, "docker")?.arg("version").output_of().map(|_| true),
        })?;
        ensure!(running, "the Docker engine did not start: {}", fs::read_to_string(state.join("log/engine.log"))?);
        std::thread::spawn(move || child.wait());

        let import = r#"tar -c -C "$1" . -C "$2" kind-node.sh |
            docker import -c 'ENTRYPOINT ["/kind-node.sh"]' -c 'ENV PATH=/usr/bin:/usr/sbin' - "$3""#;
        let mut bash = self.command(machine, "bash")?;
        bash.args(["-o", "pipefail", "-c", import, "import"]).args([machine.tools.join("kind/root"), scripts]);
        bash.arg(BUILT_IMAGE).output_of().map(drop)
    }

    /// Removes the kind cluster `name`, and a private engine with it.
    pub fn remove(self, machine: &Machine, name: &str) -> anyhow::Result<()> {
        match self {
            Engine::Installed => {
                self.command(machine, "kind")?.args(["delete", "cluster", "--name", name]).output_of().map(drop)
            }
            Engine::Private => local::stop(machine),
        }
    }
}
