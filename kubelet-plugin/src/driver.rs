//! The GPU driver's files on the node.
//!
//! Three things stay apart: a path as the node sees it, which goes into CDI specs; the same path under the plugin's
//! mount of the node's root, which the plugin opens; and the path in a container.

mod files;
mod nodes;
mod root;
mod tools;

pub use files::{Mount, container_library_dir};
pub use nodes::{DeviceNode, Nodes};
pub use root::Root;
pub use tools::Tools;

use anyhow::Context;

use crate::nvml::Nvml;
use crate::settings::Host;

/// A driver that was found and loaded.
pub struct Driver {
    pub root: Root,
    pub nvml: Nvml,
    pub info: tessera_api::gpunode::Driver,
    /// What every container gets.
    pub mounts: Vec<Mount>,
    pub tools: Tools,
}

impl Driver {
    /// Finds the driver and starts an NVML session.
    pub fn open(host: &Host) -> anyhow::Result<Driver> {
        let root = Root::find(host)?;
        let nvml = Nvml::open(&root.visible(&root.nvml))
            .with_context(|| format!("starting NVML from {}; is the kernel module loaded?", root.nvml.display()))?;
        let info = nvml.driver()?;
        let mounts = files::mounts(&root);
        let tools = Tools::new(&root, &host.run_dir)?;
        Ok(Driver { root, nvml, info, mounts, tools })
    }
}
