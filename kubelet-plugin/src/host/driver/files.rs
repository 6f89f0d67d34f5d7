//! Which of the driver's files a container gets, and where.
//!
//! Each library is mounted under its soname in the folders that the loaders of Debian and Red Hat images search by
//! themselves, so it is found with no link and no cache. Those folders are searched last, so the libraries are also in
//! [`FIRST_FOLDER`].

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::AnyEndian;

use super::Root;
use crate::host::cdi::Mount;

/// The folder that most CUDA images have in `LD_LIBRARY_PATH`, and that the hook puts first in the loader's cache.
pub const FIRST_FOLDER: &str = "/usr/local/nvidia/lib64";

/// Libraries that are versioned on their own.
const OTHER_LIBRARIES: [&str; 2] = ["libnvidia-nvvm70.so.", "libnvidia-egl-"];

/// Further names under which programs open a library, by its soname.
const ALIASES: [(&str, &str); 7] = [
    ("libcuda.so.1", "libcuda.so"),
    ("libnvidia-ml.so.1", "libnvidia-ml.so"),
    ("libnvcuvid.so.1", "libnvcuvid.so"),
    ("libnvidia-opticalflow.so.1", "libnvidia-opticalflow.so"),
    ("libGLX_nvidia.so.0", "libGLX_indirect.so.0"),
    ("libnvidia-allocator.so.1", "gbm/nvidia-drm_gbm.so"),
    ("libvdpau_nvidia.so.1", "vdpau/libvdpau_nvidia.so.1"),
];

/// What CUDA and NVML need. musl's loader searches neither of glibc's folders.
const FOR_MUSL: [&str; 4] =
    ["libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"];

const PROGRAMS: [&str; 4] = ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];

/// Data files, each with the folder under which containers expect it.
const DATA: [(&str, &str); 13] = [
    ("/usr/share", "glvnd/egl_vendor.d/10_nvidia.json"),
    ("/usr/share", "egl/egl_external_platform.d/09_nvidia_wayland2.json"),
    ("/usr/share", "egl/egl_external_platform.d/10_nvidia_wayland.json"),
    ("/usr/share", "egl/egl_external_platform.d/15_nvidia_gbm.json"),
    ("/usr/share", "egl/egl_external_platform.d/20_nvidia_xcb.json"),
    ("/usr/share", "egl/egl_external_platform.d/20_nvidia_xlib.json"),
    ("/usr/share", "nvidia/nvoptix.bin"),
    ("/etc", "vulkan/icd.d/nvidia_icd.json"),
    ("/etc", "vulkan/icd.d/nvidia_icd.x86_64.json"),
    ("/etc", "vulkan/icd.d/nvidia_icd.aarch64.json"),
    ("/etc", "vulkan/icd.d/nvidia_layers.json"),
    ("/etc", "vulkan/implicit_layer.d/nvidia_layers.json"),
    ("/etc", "OpenCL/vendors/nvidia.icd"),
];

const SOCKETS: [&str; 2] = ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"];

/// The folder in which a container finds the libraries, beside `/usr/lib64`.
pub fn container_library_dir() -> String {
    format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH)
}

fn soname(file: &Path) -> Option<String> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(file).ok()?).ok()?;
    let offset = elf.dynamic().ok()??.iter().find(|entry| entry.d_tag == elf::abi::DT_SONAME)?.d_val();
    let dynamic = elf.section_headers().iter().find(|section| section.sh_type == elf::abi::SHT_DYNAMIC)?;
    let strings = *elf.section_headers().get(dynamic.sh_link as usize)?;
    let name = elf.section_data_as_strtab(&strings).ok()?.get(offset as usize).ok()?.to_owned();
    (!name.contains('/')).then_some(name)
}

/// The driver's libraries by soname.
pub fn libraries(root: &Root) -> BTreeMap<String, PathBuf> {
    let suffix = format!(".so.{}", root.version());
    let ours = |name: &String| name.ends_with(&suffix) || OTHER_LIBRARIES.iter().any(|prefix| name.starts_with(prefix));
    let folders = [root.nvml.parent().unwrap_or(&root.library_dir), &root.library_dir];
    let mut libraries = BTreeMap::new();
    for folder in folders.into_iter().flat_map(|folder| [folder.to_owned(), folder.join("vdpau")]) {
        for name in root.names_in(&folder).into_iter().filter(ours) {
            let path = folder.join(&name);
            let Ok(relative) = path.strip_prefix(&root.path) else { continue };
            let Some(file) = root.file(relative) else { continue };
            match soname(&root.visible(&file)) {
                Some(soname) => {
                    libraries.entry(soname).or_insert(file);
                }
                None => tracing::warn!("containers will not get {}: it has no soname", file.display()),
            }
        }
    }
    libraries
}

/// The absolute path by which a loader's manifest names its library, if it does not go by the soname.
fn library_path(manifest: &Path) -> Option<String> {
    let manifest: serde_json::Value = serde_json::from_slice(&std::fs::read(manifest).ok()?).ok()?;
    Some(manifest["ICD"]["library_path"].as_str()?.to_owned()).filter(|path| path.starts_with('/'))
}

/// The daemons' sockets. A daemon deletes its own when it stops, so they are looked up for each spec.
pub fn sockets(root: &Root) -> impl Iterator<Item = Mount> {
    SOCKETS
        .iter()
        .filter_map(|socket| Some(Mount { host: root.kernel_file(socket)?, container: format!("/{socket}").into() }))
}

/// The libraries among `mounts` once more, in [`FIRST_FOLDER`]. No image can hide one whose name has the driver's version.
pub fn first_mounts(mounts: &[Mount], version: &str) -> Vec<Mount> {
    let moved = |Mount { host, container }: &Mount| {
        let name = container.strip_prefix("/usr/lib64").ok()?.to_str()?;
        let can_be_hidden = !name.contains('/') && !name.ends_with(&format!(".so.{version}"));
        if can_be_hidden {
            Some(Mount { host: host.clone(), container: Path::new(FIRST_FOLDER).join(name) })
        } else {
            None
        }
    };
    mounts.iter().filter_map(moved).collect()
}

/// Everything that a container needs of the driver, apart from device nodes and sockets.
pub fn mounts(root: &Root) -> Vec<Mount> {
    let mut mounts = Vec::new();
    let mut add = |host: Option<PathBuf>, container: String| {
        if mounts.iter().all(|mount: &Mount| mount.container != Path::new(&container)) {
            mounts.extend(host.map(|host| Mount { host, container: container.into() }));
        }
    };
    let libraries = libraries(root);
    for folder in [container_library_dir(), "/usr/lib64".into()] {
        for (soname, file) in &libraries {
            add(Some(file.clone()), format!("{folder}/{soname}"));
        }
        for (soname, alias) in ALIASES {
            add(libraries.get(soname).cloned(), format!("{folder}/{alias}"));
        }
    }
    for soname in FOR_MUSL {
        add(libraries.get(soname).cloned(), format!("/usr/local/lib/{soname}"));
    }
    for name in PROGRAMS {
        add(root.program(name), format!("/usr/bin/{name}"));
    }
    for (folder, file) in DATA {
        let installed = ["etc", "usr/share", "share", ""].iter().find_map(|dir| root.file(format!("{dir}/{file}")));
        let beside_libraries = || root.node_file(root.library_dir.join(Path::new(file).file_name()?));
        let found = installed.or_else(beside_libraries);
        if file.ends_with(".json")
            && let Some(path) = found.as_ref().and_then(|manifest| library_path(&root.visible(manifest)))
        {
            add(path.rsplit('/').next().and_then(|soname| libraries.get(soname)).cloned(), path);
        }
        add(found, format!("{folder}/{file}"));
    }
    let version = root.version();
    let firmware = ["lib/firmware/updates", "lib/firmware", "usr/lib/firmware", "firmware"];
    if let Some(folder) = firmware.iter().find_map(|dir| root.file(format!("{dir}/nvidia/{version}"))) {
        for name in root.names_in(&folder).into_iter().filter(|name| name.starts_with("gsp")) {
            add(root.node_file(folder.join(&name)), format!("/lib/firmware/nvidia/{version}/{name}"));
        }
    }
    mounts
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;
    use crate::settings::Host;

    #[test]
    fn an_rpm_hosts_vulkan_manifest_is_mounted_with_the_library_that_it_names() {
        let node = tempfile::tempdir().unwrap();
        let libraries = node.path().join("usr/lib64");
        let manifests = node.path().join("usr/share/vulkan/icd.d");
        for folder in [&libraries, &manifests] {
            fs::create_dir_all(folder).unwrap();
        }
        for (name, soname) in [("libnvidia-ml.so", "libnvidia-ml.so.1"), ("libGLX_nvidia.so", "libGLX_nvidia.so.0")] {
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-nostdlib", "-x", "c", "/dev/null", &format!("-Wl,-soname,{soname}"), "-o"]);
            assert!(cc.arg(libraries.join(format!("{name}.580.65.06"))).status().unwrap().success());
            std::os::unix::fs::symlink(format!("{name}.580.65.06"), libraries.join(soname)).unwrap();
        }
        let host = Host { host_root: node.path().into(), driver_root: None, run_dir: node.path().into() };
        for path in ["/usr/lib64/libGLX_nvidia.so.0", "/opt/nvidia/libGLX_nvidia.so.0"] {
            let manifest = serde_json::json!({"ICD": {"library_path": path}});
            fs::write(manifests.join("nvidia_icd.x86_64.json"), manifest.to_string()).unwrap();
            let mounts = mounts(&Root::find(&host).unwrap());
            let sources = |at: &str| {
                let here = mounts.iter().filter(|mount| mount.container == Path::new(at));
                Vec::from_iter(here.map(|mount| mount.host.to_str().unwrap()))
            };
            assert_eq!(sources(path), ["/usr/lib64/libGLX_nvidia.so.580.65.06"]);
            let manifest = "vulkan/icd.d/nvidia_icd.x86_64.json";
            assert_eq!(sources(&format!("/etc/{manifest}")), [format!("/usr/share/{manifest}")]);
        }
    }
}
