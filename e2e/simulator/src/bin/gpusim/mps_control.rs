//! `nvidia-cuda-mps-control`, which is the daemon with `-f` and its client without.
//!
//! The two talk over the socket `control` in the pipe directory. A connection carries one line of command, and then
//! the reply until it closes.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, bail};

use crate::mps_daemon;

pub fn run(arguments: &[&str]) -> anyhow::Result<()> {
    match arguments {
        [] => forward_commands(),
        ["-f"] => mps_daemon::run(false),
        ["-f", "-multiuser-server" | "-M"] | ["-multiuser-server" | "-M", "-f"] => mps_daemon::run(true),
        _ => bail!("usage: nvidia-cuda-mps-control [-f [-multiuser-server]]"),
    }
}

pub fn socket_path() -> PathBuf {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
    PathBuf::from(folder).join("control")
}

/// Sends one command to the daemon and returns its reply.
pub fn send(command: &str) -> io::Result<String> {
    let mut stream = UnixStream::connect(socket_path())?;
    stream.write_all(format!("{command}\n").as_bytes())?;
    io::read_to_string(stream)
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
