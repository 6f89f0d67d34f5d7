//! `nvidia-cuda-mps-control`, which is the daemon with `-f` and its client without.

use std::io;

use anyhow::{Context, bail};
use tessera_simulator::Machine;
use tessera_simulator::mps::{self, send};

use crate::mps_daemon;

pub fn run(arguments: &[&str]) -> anyhow::Result<()> {
    match arguments {
        [] => forward_commands(),
        ["-f"] => mps_daemon::run(false),
        ["-f", "-multiuser-server" | "-M"] | ["-multiuser-server" | "-M", "-f"]
            if mps::has_multiuser(&Machine::from_env())? =>
        {
            mps_daemon::run(true)
        }
        _ => bail!("usage: nvidia-cuda-mps-control [-f [-multiuser-server]]"),
    }
}

fn forward_commands() -> anyhow::Result<()> {
    let ask = |command: &str| send(command).ok().context("Cannot find MPS control daemon process");
    // A missing daemon is an error even when there are no commands.
    ask("")?;
    for line in io::stdin().lines() {
        print!("{}", ask(&line?)?);
    }
    Ok(())
}
