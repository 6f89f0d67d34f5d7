//! The driver once it is loaded: its NVML session, its programs, and what containers get of it.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tessera_api::gpunode::{CHECK_DRIVER_RELEASED, CHECK_NO_DRIVER, Check, DRIVER_RELEASED};

use crate::host::cdi::{Edits, Mount};
use crate::host::container_files::{ContainerFiles, Folders, View};
use crate::host::driver::{Root, Tools, files};
use crate::host::mps::{self, MpsSupport, Users};
use crate::host::nvml::Nvml;
use crate::settings::Host;

const CLOSE_LIMIT: Duration = Duration::from_secs(5);

/// A driver that was found and loaded.
pub struct Driver {
    pub root: Root,
    /// Absent after [`Driver::without_nvml`], until it is next needed.
    session: Mutex<Option<Nvml>>,
    pub info: tessera_api::gpunode::Driver,
    /// What every container gets.
    mounts: Vec<Mount>,
    /// What puts the node's libraries before an image's own.
    first_mounts: Vec<Mount>,
    pub container_files: ContainerFiles,
    pub tools: Tools,
    pub mps: MpsSupport,
}

/// Why no driver is loaded.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoDriver {
    /// The plugin has let go of it, so that it can be replaced.
    #[error("{DRIVER_RELEASED}")]
    Released,
    /// With the fix, if one is known, after a semicolon.
    #[error("{0}")]
    Unavailable(String),
}

impl NoDriver {
    /// The check that carries this state in the `GpuNode`.
    pub fn check(&self) -> Check {
        match self {
            NoDriver::Released => Check::warning(CHECK_DRIVER_RELEASED, DRIVER_RELEASED, "uncordon the node"),
            NoDriver::Unavailable(why) => {
                let (message, fix) = why.rsplit_once("; ").unwrap_or((why, "see the plugin's log"));
                Check::error(CHECK_NO_DRIVER, message, fix)
            }
        }
    }
}

fn mps_support(tools: &Tools, host: &Host) -> MpsSupport {
    if !tools.has_mps() {
        return MpsSupport::Absent;
    }
    match mps::probe(tools, &host.run_dir) {
        Ok(Users::OneAtATime) => MpsSupport::SingleUser,
        Ok(Users::All) => MpsSupport::Full,
        // The cause may pass, and until then each share's pod is told of it.
        Err(error) => {
            tracing::warn!("trying MPS: {error:#}");
            MpsSupport::Full
        }
    }
}

fn start_nvml(root: &Root) -> anyhow::Result<Nvml> {
    Nvml::open(&root.visible(&root.nvml))
        .with_context(|| format!("starting NVML from {}; is the kernel module loaded?", root.nvml.display()))
}

impl Driver {
    /// Finds the driver and starts an NVML session.
    pub fn open(host: &Host, folders: &Folders) -> anyhow::Result<Driver> {
        let root = Root::find(host)?;
        let nvml = start_nvml(&root)?;
        let info = nvml.driver()?;
        let mounts = files::mounts(&root);
        let tools = Tools::new(&root, &host.run_dir)?;
        Ok(Driver {
            session: Mutex::new(Some(nvml)),
            info,
            first_mounts: files::first_mounts(&mounts, root.version()),
            container_files: ContainerFiles::install(folders, &root, &mounts)?,
            mps: mps_support(&tools, host),
            mounts,
            tools,
            root,
        })
    }

    /// Puts Tessera's own files for containers back on the node, if something has removed one.
    pub fn restore_container_files(&self, folders: &Folders) -> anyhow::Result<()> {
        if self.container_files.is_incomplete() {
            ContainerFiles::install(folders, &self.root, &self.mounts)?;
        }
        Ok(())
    }

    /// Gives a container the driver's files. With `is_first` they come before any copy in its image.
    pub fn add_to(&self, edits: &mut Edits, view: Option<&View>, is_first: bool) {
        let first_mounts = if is_first { &self.first_mounts[..] } else { &[] };
        for Mount { host, container } in self.mounts.iter().chain(first_mounts) {
            let host = view.map_or(host.as_path(), |view| view.in_place_of(host));
            edits.mounts.push(Mount { host: host.into(), container: container.clone() });
        }
        edits.mounts.extend(view.iter().flat_map(|view| &view.mounts).cloned());
        edits.mounts.extend(files::sockets(&self.root));
        // Triton would otherwise look for the driver in ld.so.cache.
        edits.env.push(format!("TRITON_LIBCUDA_PATH={}", files::container_library_dir()));
        if is_first && let Some(hook) = self.container_files.hook() {
            edits.hook = Some(vec![hook.container.display().to_string(), files::FIRST_FOLDER.into()]);
            edits.mounts.push(hook.clone());
        }
    }

    /// The NVML session. This blocks while a GPU is changing its kernel driver.
    pub fn nvml(&self) -> anyhow::Result<Nvml> {
        let mut session = self.session.lock();
        match &*session {
            Some(nvml) => Ok(nvml.clone()),
            None => Ok(session.insert(start_nvml(&self.root)?).clone()),
        }
    }

    /// Runs `work` with NVML shut down. A session keeps every GPU open, and does not see one that comes back.
    pub fn without_nvml<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let mut session = self.session.lock();
        let start = Instant::now();
        while session.as_ref().is_some_and(Nvml::is_shared) {
            if start.elapsed() > CLOSE_LIMIT {
                bail!("NVML cannot be shut down while a call to another GPU is under way; this will be retried");
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        *session = None;
        work()
    }
}

#[cfg(test)]
mod tests {
    use tessera_api::gpunode::GpuNodeStatus;

    use super::*;

    #[test]
    fn the_check_and_the_summary_tell_the_same_state() {
        for why in [NoDriver::Released, NoDriver::Unavailable("no GPU driver found; install it".into())] {
            let by_summary = GpuNodeStatus { summary: why.to_string(), ..Default::default() };
            let by_check = GpuNodeStatus { checks: vec![why.check()], ..Default::default() };
            assert_eq!(by_check.problem().0, by_summary.problem().0);
            for status in [by_summary, by_check] {
                assert_eq!(status.driver_is_released(), why == NoDriver::Released);
            }
        }
    }
}
