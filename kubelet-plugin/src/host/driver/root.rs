//! Finds the driver and resolves paths inside it.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::bail;

use crate::settings::Host;
use crate::storage::names_in;

const MAX_LINKS: usize = 40;

/// Where drivers are installed: GPU Operator's container, the node itself (which covers Talos), GKE and its like,
/// and Bottlerocket.
fn usual_roots() -> Vec<PathBuf> {
    let bottlerocket = format!("/{}-bottlerocket-linux-gnu/sys-root", std::env::consts::ARCH);
    ["/run/nvidia/driver", "/", "/home/kubernetes/bin/nvidia", "/usr/local/nvidia", &bottlerocket]
        .map(Into::into)
        .into()
}

fn library_dirs(arch: &str) -> Vec<String> {
    let multiarch = [format!("usr/lib/{arch}-linux-gnu"), format!("lib/{arch}-linux-gnu")];
    let others =
        ["usr/lib64", "lib64", "usr/lib/nvidia/tesla", "usr/local/glibc/usr/lib", "usr/local/lib", "usr/lib", "lib"];
    multiarch.into_iter().chain(others.map(String::from)).collect()
}

const PROGRAM_DIRS: [&str; 7] =
    ["usr/bin", "bin", "usr/local/bin", "usr/libexec/nvidia/tesla/bin", "opt/bin", "usr/sbin", "sbin"];

/// An installed driver. Its paths are as the node sees them, with no links in them.
#[derive(Clone, Debug, PartialEq)]
pub struct Root {
    host_root: PathBuf,
    pub path: PathBuf,
    /// The NVML library's file.
    pub nvml: PathBuf,
    /// The folder in which NVML's soname was found.
    pub library_dir: PathBuf,
}

fn under(base: &Path, path: &Path) -> PathBuf {
    base.join(path.strip_prefix("/").unwrap_or(path))
}

/// Follows the links in `path` as a process confined to `jail` would. The result is absolute within the jail.
fn resolve(jail: &Path, path: &Path) -> Option<PathBuf> {
    let parts = |path: &Path| path.components().rev().map(|part| PathBuf::from(part.as_os_str())).collect::<Vec<_>>();
    let mut resolved = PathBuf::from("/");
    let mut pending = parts(path);
    let mut links = 0;
    while let Some(part) = pending.pop() {
        match part.components().next()? {
            Component::RootDir => resolved = part,
            Component::ParentDir => {
                resolved.pop();
            }
            Component::Normal(name) => {
                let file = under(jail, &resolved.join(name));
                if !fs::symlink_metadata(&file).ok()?.is_symlink() {
                    resolved.push(name);
                } else if links < MAX_LINKS {
                    links += 1;
                    pending.extend(parts(&fs::read_link(file).ok()?));
                } else {
                    return None;
                }
            }
            Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Some(resolved)
}

/// The path by which the plugin reaches a file of the node, if that exists.
pub fn on_node(host: &Host, path: impl AsRef<Path>) -> Option<PathBuf> {
    resolve(&host.host_root, path.as_ref()).map(|path| under(&host.host_root, &path))
}

/// The first two numbers of a driver's version, which order its releases. An unknown one counts as the newest.
pub fn release_of(version: &str) -> [u32; 2] {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    match (numbers.next().flatten(), numbers.next().flatten()) {
        (Some(major), Some(minor)) => [major, minor],
        _ => [u32::MAX; 2],
    }
}

impl Root {
    /// Looks for NVML in the configured root, or else in the usual ones. The error lists the paths tried.
    pub fn find(host: &Host) -> anyhow::Result<Root> {
        Self::find_for(host, std::env::consts::ARCH)
    }

    pub(super) fn find_for(host: &Host, arch: &str) -> anyhow::Result<Root> {
        let roots = host.driver_root.clone().map_or_else(usual_roots, |root| vec![root]);
        let dirs = library_dirs(arch);
        let installed = |path: PathBuf| {
            let root = Root { host_root: host.host_root.clone(), path, nvml: "".into(), library_dir: "".into() };
            let in_dir = |dir: &String| root.file(format!("{dir}/libnvidia-ml.so.1")).zip(root.file(dir));
            let (nvml, library_dir) = dirs.iter().find_map(in_dir)?;
            Some(Root { nvml, library_dir, ..root })
        };
        let mut found = roots.iter().filter_map(|root| resolve(&host.host_root, root)).filter_map(installed);
        if let Some(first) = found.next() {
            // A node may only have links to, and wrapper scripts for, a driver that lives in a folder of its own.
            return Ok(found.find(|other| other.nvml == first.nvml).unwrap_or(first));
        }
        let roots: Vec<_> = roots.iter().map(|root| root.display().to_string()).collect();
        bail!(
            "no GPU driver found: looked for libnvidia-ml.so.1 in {} under {}; install the driver or set the Helm \
             value nvidiaDriverRoot",
            dirs.join(", "),
            roots.join(", ")
        )
    }

    /// The path by which the plugin reaches a path of the node.
    pub fn visible(&self, path: &Path) -> PathBuf {
        under(&self.host_root, path)
    }

    /// The node's path of a file in the driver, if it exists. Absolute links are read as relative to the driver's
    /// root, as in a driver container, or else to the node's.
    pub fn file(&self, relative: impl AsRef<Path>) -> Option<PathBuf> {
        let inside = resolve(&self.visible(&self.path), relative.as_ref()).map(|path| under(&self.path, &path));
        inside.or_else(|| self.node_file(under(&self.path, relative.as_ref())))
    }

    /// A path of the node with its links followed, if it exists.
    pub fn node_file(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        resolve(&self.host_root, path.as_ref())
    }

    /// A file of the kernel's (`dev/…`, `proc/…`, `sys/…`): the driver root's if that has it, or else the node's.
    pub fn kernel_file(&self, relative: impl AsRef<Path>) -> Option<PathBuf> {
        self.file(&relative).or_else(|| self.node_file(&relative))
    }

    /// The names in a folder of the node.
    pub fn names_in(&self, folder: &Path) -> Vec<String> {
        names_in(&self.visible(folder))
    }

    /// One of the driver's programs.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        PROGRAM_DIRS.iter().find_map(|dir| self.file(format!("{dir}/{name}")))
    }

    /// The version in the name of NVML's file, which all of the driver's libraries share.
    pub fn version(&self) -> &str {
        let name = self.nvml.file_name().and_then(|name| name.to_str());
        name.and_then(|name| name.strip_prefix("libnvidia-ml.so.")).unwrap_or_default()
    }

    /// Whether the node has an NVIDIA display or 3D controller, with or without a driver.
    pub fn node_has_gpus(host: &Host) -> bool {
        let devices = host.host_root.join("sys/bus/pci/devices");
        let read = |name: &str, file: &str| fs::read_to_string(devices.join(name).join(file)).unwrap_or_default();
        names_in(&devices)
            .iter()
            .any(|address| read(address, "vendor").trim() == "0x10de" && read(address, "class").starts_with("0x03"))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn host(folder: &Path) -> Host {
        Host { host_root: folder.into(), driver_root: None, run_dir: folder.into() }
    }

    #[test]
    fn each_known_layout_is_found_with_no_setting() {
        let bottlerocket = usual_roots().pop().unwrap();
        for (arch, root, libraries, programs) in [
            ("x86_64", "/", "usr/lib/x86_64-linux-gnu", "usr/bin"),   // Ubuntu
            ("aarch64", "/", "usr/lib/aarch64-linux-gnu", "usr/bin"), // Ubuntu on Arm
            ("x86_64", "/", "usr/lib64", "usr/bin"),                  // Amazon Linux 2023
            ("x86_64", "/run/nvidia/driver", "usr/lib/x86_64-linux-gnu", "usr/bin"), // GPU Operator
            ("aarch64", "/run/nvidia/driver", "usr/lib64", "usr/bin"), // GPU Operator, Red Hat
            ("x86_64", "/home/kubernetes/bin/nvidia", "lib64", "bin"), // GKE
            ("x86_64", "/", "usr/local/glibc/usr/lib", "usr/local/bin"), // Talos
            ("x86_64", bottlerocket.to_str().unwrap(), "usr/lib/nvidia/tesla", "usr/libexec/nvidia/tesla/bin"),
        ] {
            let node = tempfile::tempdir().unwrap();
            let libraries = Path::new(root).join(libraries);
            let programs = Path::new(root).join(programs);
            for (folder, file) in [(&libraries, "libnvidia-ml.so.580.65.06"), (&programs, "nvidia-smi")] {
                fs::create_dir_all(under(node.path(), folder)).unwrap();
                fs::write(under(node.path(), folder).join(file), "").unwrap();
            }
            symlink("libnvidia-ml.so.580.65.06", under(node.path(), &libraries).join("libnvidia-ml.so.1")).unwrap();
            let found = Root::find_for(&host(node.path()), arch).unwrap();
            assert_eq!((found.version(), &found.library_dir), ("580.65.06", &libraries));
            assert_eq!(found.program("nvidia-smi"), Some(programs.join("nvidia-smi")));
        }
    }

    #[test]
    fn links_on_the_node_lead_to_the_drivers_own_folder() {
        let node = tempfile::tempdir().unwrap();
        for folder in ["usr/lib", "usr/local/nvidia/lib64"] {
            fs::create_dir_all(node.path().join(folder)).unwrap();
        }
        fs::write(node.path().join("usr/local/nvidia/lib64/libnvidia-ml.so.1"), "").unwrap();
        symlink("/usr/local/nvidia/lib64/libnvidia-ml.so.1", node.path().join("usr/lib/libnvidia-ml.so.1")).unwrap();
        assert_eq!(Root::find(&host(node.path())).unwrap().path, Path::new("/usr/local/nvidia"));
    }

    #[test]
    fn absolute_links_stay_inside_and_loops_end() {
        let jail = tempfile::tempdir().unwrap();
        fs::create_dir(jail.path().join("etc")).unwrap();
        fs::write(jail.path().join("etc/only-here"), "").unwrap();
        symlink("/../etc/only-here", jail.path().join("link")).unwrap();
        symlink("loop", jail.path().join("loop")).unwrap();
        assert_eq!(resolve(jail.path(), Path::new("link")), Some("/etc/only-here".into()));
        assert_eq!(resolve(jail.path(), Path::new("loop")), None);
    }

    #[test]
    fn a_missing_driver_lists_the_paths_tried() {
        let node = tempfile::tempdir().unwrap();
        let message = Root::find(&host(node.path())).unwrap_err().to_string();
        assert!(
            ["usr/lib64", "/run/nvidia/driver", "nvidiaDriverRoot"].iter().all(|path| message.contains(path)),
            "{message}"
        );
    }
}
