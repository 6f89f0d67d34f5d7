//! Tessera's own files for containers: the libraries of a share's view and of a gate, and the hook that refreshes the
//! loader's cache. A view makes a share look like a small GPU, and a gate holds back the calls of a suspended pod.
//!
//! The runtime mounts files of the node, so the plugin copies them from its image into its own folder there. A file is
//! replaced by a rename, and running containers keep the one that they have.

pub mod accounts;
pub mod front;
mod library_file;
pub mod marks;
pub mod relay_front;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use tessera_api::gpunode::Check;

use crate::host::cdi::Mount;
use crate::host::driver::Root;
use crate::host::selinux;
use crate::storage;

/// Where a container with a view has the share's library, and beside it `driver` and `accounts`.
pub const VIEW: &str = "/run/tessera/view";
const SHIM: &str = "libtessera_shim.so";
const HOOK: &str = "tessera-ldconfig";

/// A file that takes the place of one of the driver's libraries.
struct Front {
    soname: &'static str,
    /// Its name on the node.
    file: &'static str,
    write: fn(&Path, &str, &[&str]) -> anyhow::Result<Vec<u8>>,
}

const CUDA: Front = Front { soname: "libcuda.so.1", file: "libcuda.so.1", write: front::write };
const GATED_CUDA: Front = Front { soname: "libcuda.so.1", file: "libcuda-gated.so.1", write: relay_front::write };
const NVML: Front = Front { soname: "libnvidia-ml.so.1", file: "libnvidia-ml.so.1", write: front::write };

/// Where the files come from, and where they go on the node.
#[derive(Clone)]
pub struct Folders {
    pub in_image: PathBuf,
    pub on_node: PathBuf,
}

pub struct ContainerFiles {
    view: anyhow::Result<View>,
    /// For a pod that lends or borrows a GPU, with a share's view and without.
    gated_share: anyhow::Result<View>,
    gated: anyhow::Result<View>,
    hook: anyhow::Result<Mount>,
}

pub struct View {
    /// What it needs in the container.
    pub mounts: Vec<Mount>,
    /// Each library of the driver that it overrides, and the file that takes its place.
    fronts: Vec<(PathBuf, PathBuf)>,
}

impl View {
    /// What a container gets in place of a file of the driver.
    pub fn in_place_of<'a>(&'a self, file: &'a Path) -> &'a Path {
        self.fronts.iter().find(|(library, _)| library == file).map_or(file, |(_, front)| front)
    }

    /// The folder of the container that has the driver's own libraries.
    pub fn driver_folder(&self) -> String {
        format!("{VIEW}/driver")
    }
}

fn put(path: PathBuf, content: &[u8]) -> anyhow::Result<PathBuf> {
    let write = || {
        if fs::read(&path).ok().as_deref() != Some(content) {
            storage::replace(&path, content)?;
        }
        fs::set_permissions(&path, Permissions::from_mode(0o755))
    };
    write().with_context(|| format!("writing {}", path.display()))?;
    Ok(path)
}

fn copy(folders: &Folders, name: &str, container: String) -> anyhow::Result<Mount> {
    let source = folders.in_image.join(name);
    let content = fs::read(&source).with_context(|| format!("reading {}", source.display()))?;
    Ok(Mount { host: put(folders.on_node.join(name), &content)?, container: container.into() })
}

fn install_view(folders: &Folders, root: &Root, driver: &[Mount], fronts: &[Front]) -> anyhow::Result<View> {
    let shim = format!("{VIEW}/{SHIM}");
    let mut view = View { mounts: vec![copy(folders, SHIM, shim.clone())?], fronts: Vec::new() };
    for Front { soname, file, write } in fronts {
        let library = driver.iter().find(|mount| mount.container.ends_with(soname));
        let library = library.with_context(|| format!("the driver has no {soname}"))?.host.clone();
        let own = format!("{}/{soname}", view.driver_folder());
        let front = write(&root.visible(&library), soname, &[&shim, &own])?;
        let front = put(folders.on_node.join(file), &front)?;
        view.fronts.push((library.clone(), front.clone()));
        view.mounts.push(Mount { host: front, container: format!("{VIEW}/{soname}").into() });
        view.mounts.push(Mount { host: library, container: own.into() });
    }
    Ok(view)
}

impl ContainerFiles {
    /// `driver` has the driver's files as a container gets them.
    pub fn install(folders: &Folders, root: &Root, driver: &[Mount]) -> anyhow::Result<ContainerFiles> {
        fs::create_dir_all(&folders.on_node).with_context(|| format!("creating {}", folders.on_node.display()))?;
        selinux::open_to_containers(root, &folders.on_node);
        let hook = copy(folders, HOOK, format!("/run/tessera/{HOOK}"));
        Ok(ContainerFiles {
            view: install_view(folders, root, driver, &[CUDA, NVML]),
            gated_share: install_view(folders, root, driver, &[GATED_CUDA, NVML]),
            gated: install_view(folders, root, driver, &[GATED_CUDA]),
            hook,
        })
    }

    pub fn gated_view(&self, has_share: bool) -> anyhow::Result<&View> {
        let view = if has_share { &self.gated_share } else { &self.gated };
        view.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn view(&self) -> Option<&View> {
        self.view.as_ref().ok()
    }

    pub fn hook(&self) -> Option<&Mount> {
        self.hook.as_ref().ok()
    }

    /// Whether something has removed one of the files from the node.
    pub fn is_incomplete(&self) -> bool {
        let mut files = Vec::new();
        for view in [&self.view, &self.gated].into_iter().flatten() {
            files.extend(view.fronts.iter().map(|(_, front)| front));
            files.extend(view.mounts.first().map(|shim| &shim.host));
        }
        files.extend(self.hook().map(|hook| &hook.host));
        files.iter().any(|file| !file.exists())
    }

    /// A finding if containers go without one of them.
    pub fn check(&self) -> Option<Check> {
        let message = match (&self.view, &self.hook) {
            (Err(error), _) => format!("shares get no view: {error:#}"),
            (_, Err(error)) => format!("containers' loader caches are not refreshed: {error:#}"),
            _ => return None,
        };
        Some(Check::warning(
            "container-files",
            message,
            "use an image that deploy/Dockerfile built, and a whole driver",
        ))
    }
}
