//! Runs the driver's own programs, with no shell and no chroot.
//!
//! They find the driver's libraries through a folder of links. Naming the driver's own folder instead would hand
//! them the node's C library, which need not match this image's loader.

use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use super::{Root, files, release_of};

const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
const MPS_SERVER: &str = "nvidia-cuda-mps-server";
/// The exit code of `nvidia-smi` for an operation that the GPU does not support.
const SMI_UNSUPPORTED: i32 = 3;

/// The GPU does not support what was asked, so asking again is of no use.
#[derive(Debug, thiserror::Error)]
#[error("the GPU does not support this")]
pub struct Unsupported;

/// A program that ended with an error.
#[derive(Debug, thiserror::Error)]
#[error("{output} ({status})")]
struct Failed {
    output: String,
    status: ExitStatus,
}

#[derive(Clone)]
pub struct Tools {
    root: Root,
    libraries: PathBuf,
}

impl Tools {
    pub fn new(root: &Root, run_dir: &Path) -> anyhow::Result<Tools> {
        let libraries = run_dir.join("lib").join(root.version());
        std::fs::create_dir_all(&libraries).with_context(|| format!("creating {}", libraries.display()))?;
        for (soname, file) in files::libraries(root) {
            let link = libraries.join(soname);
            let target = root.visible(&file);
            if std::fs::read_link(&link).ok().as_ref() != Some(&target) {
                crate::storage::remove(&link)?;
                // The plugin and the MPS supervisor both make these links.
                if let Err(error) = symlink(target, &link)
                    && !link.exists()
                {
                    return Err(error.into());
                }
            }
        }
        Ok(Tools { root: root.clone(), libraries })
    }

    pub fn driver_release(&self) -> [u32; 2] {
        release_of(self.root.version())
    }

    /// Whether the driver comes with MPS.
    pub fn has_mps(&self) -> bool {
        self.root.program(MPS_CONTROL).is_some()
    }

    fn command(&self, name: &str) -> anyhow::Result<Command> {
        let program = self.root.program(name).with_context(|| format!("the GPU driver has no {name}; install it"))?;
        let program = self.root.visible(&program);
        let mut command = Command::new(&program);
        command.env_clear().env("LD_LIBRARY_PATH", &self.libraries).env("PATH", program.parent().unwrap_or(&program));
        Ok(command)
    }

    /// The plugin's own program, where it finds CUDA and sees only the GPU with this UUID.
    pub fn own_program(&self, uuid: &str) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.env_clear().env("LD_LIBRARY_PATH", &self.libraries).env("CUDA_VISIBLE_DEVICES", uuid);
        command
    }

    /// The MPS control program, set to the daemon at `pipes`.
    pub fn mps(&self, pipes: &Path) -> anyhow::Result<Command> {
        let mut command = self.command(MPS_CONTROL)?;
        // The daemon finds its server through PATH, and Debian keeps the two in different folders.
        let programs = [MPS_SERVER, MPS_CONTROL].into_iter().filter_map(|name| self.root.program(name));
        let folders = programs.filter_map(|program| Some(self.root.visible(program.parent()?)));
        command.env("PATH", std::env::join_paths(folders)?).env("CUDA_MPS_PIPE_DIRECTORY", pipes);
        Ok(command)
    }

    /// Sends one line to the MPS daemon at `pipes` and returns its answer.
    pub fn send_to_mps(&self, pipes: &Path, line: &str, limit: Duration) -> anyhow::Result<String> {
        run(self.mps(pipes)?, &format!("{line}\n"), limit).with_context(|| format!("MPS command `{line}`"))
    }

    /// Sets a GPU's time slice, for which NVML has no public call.
    pub fn set_time_slice(&self, uuid: &str, interval: u32) -> anyhow::Result<()> {
        let mut command = self.command("nvidia-smi")?;
        command.args(["compute-policy", "-i", uuid, "--set-timeslice", &interval.to_string()]);
        let Err(error) = run(command, "", Duration::from_secs(20)) else { return Ok(()) };
        let exit_code = error.downcast_ref::<Failed>().and_then(|failed| failed.status.code());
        if exit_code == Some(SMI_UNSUPPORTED) {
            Err(error.context(Unsupported))
        } else {
            Err(error.context("running nvidia-smi"))
        }
    }
}

/// For programs whose output fits in a pipe.
fn run(mut command: Command, input: &str, limit: Duration) -> anyhow::Result<String> {
    let (mut output, writer) = std::io::pipe()?;
    let mut child = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    drop(command);
    // A program that has already failed takes no input, and its output says why.
    if let Some(mut stdin) = child.stdin.take() {
        let _ = stdin.write_all(input.as_bytes());
    }
    let start = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed() > limit {
            child.kill()?;
            child.wait()?;
            bail!("no answer within {limit:?}");
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    let mut text = String::new();
    output.read_to_string(&mut text)?;
    ensure!(status.success(), Failed { output: text.trim().into(), status });
    Ok(text)
}
