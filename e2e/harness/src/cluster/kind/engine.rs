//! The Docker engine that runs kind's nodes, and the image that they start from.
//!
//! The machine's engine is used if it can get kind's own node image. Otherwise `e2e/cluster/kind-engine.sh` runs a
//! private one, and the image is made from packages. A private engine leaves the same marks in the state folder as a
//! local cluster does, so [`Local::find`] finds its namespaces and [`local::stop`] removes it.

use std::process::Command;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use crate::cluster::local::{self, Local};
use crate::cluster::namespaces;
use crate::machine::{Machine, Run, is_root, require};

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

/// Pulls kind's node image unless the installed engine has it. Returns whether it is there now.
fn fetch_kinds_image() -> bool {
    if docker_succeeds(&["image", "inspect", KINDS_IMAGE]) {
        return true;
    }
    println!("Pulling {KINDS_IMAGE}");
    docker_succeeds(&["pull", KINDS_IMAGE])
}

impl Engine {
    /// Picks the engine, and fetches what its node image needs.
    pub fn choose(machine: &Machine) -> anyhow::Result<Engine> {
        if has_docker() && fetch_kinds_image() {
            return Ok(Engine::Installed);
        }
        ensure!(
            is_root(),
            "kind needs a Docker engine that can pull {KINDS_IMAGE}, or root: run `sudo -E env PATH=\"$PATH\" ./dev ...`"
        );
        require(&[("unshare", "util-linux"), ("mount", "mount"), ("tar", "tar")])?;
        machine.fetch("kind")?;
        Ok(Engine::Private)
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
        let scripts = machine.repo.join("e2e/cluster");
        let words = [scripts.join("in-cgroup.sh"), name.into(), scripts.join("kind-engine.sh")];
        let answers = || {
            self.command(machine, "docker")?.arg("version").output_of()?;
            Ok(())
        };
        namespaces::launch(machine, name, &words.each_ref().map(|word| word.as_os_str()), &[], answers)?;

        let import = r#"tar -c -C "$1" . -C "$2" kind-node.sh node-common.sh |
            docker import -c 'ENTRYPOINT ["/kind-node.sh"]' -c 'ENV PATH=/usr/bin:/usr/sbin' - "$3""#;
        let mut bash = self.command(machine, "bash")?;
        bash.args(["-o", "pipefail", "-c", import, "import"]).args([machine.tools.join("kind/root"), scripts]);
        bash.arg(BUILT_IMAGE).output_of()?;
        Ok(())
    }

    /// Removes the kind cluster `name`, and a private engine with it.
    pub fn remove(self, machine: &Machine, name: &str) -> anyhow::Result<()> {
        match self {
            Engine::Installed => {
                self.command(machine, "kind")?.args(["delete", "cluster", "--name", name]).output_of()?;
                Ok(())
            }
            Engine::Private => local::stop(machine),
        }
    }
}
