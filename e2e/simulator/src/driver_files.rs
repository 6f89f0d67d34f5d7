//! The files of a driver installation: libraries, programs, firmware and loader manifests.
//!
//! Names, sonames and links are those of driver 580.178.04 on a real host. Except for NVML and CUDA, each library is an
//! empty but loadable ELF object. Every user can read all of it, whatever the umask.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::json;

const NVML: &str = "libnvidia-ml";
const CUDA: &str = "libcuda";

/// Each library, and the number that ends its soname. Without one, the soname ends in the driver version.
const LIBRARIES: [(&str, Option<u32>); 27] = [
    ("libEGL_nvidia", Some(0)),
    ("libGLESv1_CM_nvidia", Some(1)),
    ("libGLESv2_nvidia", Some(2)),
    ("libGLX_nvidia", Some(0)),
    (CUDA, Some(1)),
    ("libcudadebugger", Some(1)),
    ("libnvcuvid", Some(1)),
    ("libnvidia-allocator", Some(1)),
    ("libnvidia-cfg", Some(1)),
    ("libnvidia-eglcore", None),
    ("libnvidia-encode", Some(1)),
    ("libnvidia-fbc", Some(1)),
    ("libnvidia-glcore", None),
    ("libnvidia-glsi", None),
    ("libnvidia-glvkspirv", None),
    ("libnvidia-gpucomp", None),
    (NVML, Some(1)),
    ("libnvidia-nvvm", Some(4)),
    ("libnvidia-opencl", Some(1)),
    ("libnvidia-opticalflow", Some(1)),
    ("libnvidia-pkcs11", None),
    ("libnvidia-pkcs11-openssl3", None),
    ("libnvidia-ptxjitcompiler", Some(1)),
    ("libnvidia-rtcore", None),
    ("libnvidia-tls", None),
    ("libnvoptix", Some(1)),
    ("libvdpau_nvidia", Some(1)),
];

/// A library that shares the folder but is no part of the driver, and so must never reach a container.
const DECOY: (&str, Option<u32>) = ("libdecoy", Some(1));

pub(crate) fn install(root: &Path, version: &str, library: &Path, program: &Path) -> anyhow::Result<()> {
    install_libraries(&root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)), version, library)?;
    install_programs(&root.join("usr/bin"), program)?;

    for name in ["gsp_ga10x.bin", "gsp_tu10x.bin"] {
        write(&root.join("lib/firmware/nvidia").join(version).join(name), "simulated firmware\n")?;
    }
    for daemon in ["nvidia-persistenced", "nvidia-fabricmanager"] {
        let folder = root.join("run").join(daemon);
        make_folder(&folder)?;
        mknodat(CWD, folder.join("socket"), FileType::Socket, Mode::from(0o777), 0)
            .context("make a daemon's socket")?;
    }
    let share = root.join("usr/share");
    write(&share.join("nvidia/nvoptix.bin"), "simulated denoiser weights\n")?;
    let vulkan = json!({"library_path": "libGLX_nvidia.so.0", "api_version": "1.4.312"});
    let layer = json!({"name": "VK_LAYER_NV_optimus", "type": "INSTANCE", "library_path": "libGLX_nvidia.so.0"});
    for (path, key, value) in [
        ("glvnd/egl_vendor.d/10_nvidia.json", "ICD", json!({"library_path": "libEGL_nvidia.so.0"})),
        ("vulkan/icd.d/nvidia_icd.json", "ICD", vulkan),
        ("vulkan/implicit_layer.d/nvidia_layers.json", "layers", json!([layer])),
    ] {
        write(&share.join(path), format!("{:#}\n", json!({"file_format_version": "1.0.0", key: value})))?;
    }
    Ok(())
}

fn install_libraries(folder: &Path, version: &str, nvml: &Path) -> anyhow::Result<()> {
    make_folder(folder)?;
    let object = folder.join("empty.o");
    run(Command::new("cc").args(["-c", "-fPIC", "-x", "c", "/dev/null", "-o"]).arg(&object))?;

    let install = |(name, major): (&str, Option<u32>), version: &str| {
        let file = format!("{name}.so.{version}");
        let soname = major.map_or_else(|| file.clone(), |major| format!("{name}.so.{major}"));
        if soname != file {
            link(&folder.join(&soname), &file)?;
        }
        link(&folder.join(format!("{name}.so")), &soname)?;
        let path = folder.join(file);
        if name == NVML {
            return copy(nvml, &path);
        }
        if name == CUDA {
            return copy_as_cuda(nvml, &path);
        }
        let flag = format!("-Wl,-soname,{soname}");
        run(Command::new("cc").args(["-shared", "-nostdlib", &flag, "-o"]).arg(&path).arg(&object))?;
        set_mode(&path, 0o755)
    };
    std::thread::scope(|scope| {
        let jobs = LIBRARIES.map(|library| scope.spawn(move || install(library, version)));
        install(DECOY, "1.2.3")?;
        for job in jobs {
            job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        anyhow::Ok(())
    })?;
    fs::remove_file(&object).with_context(|| format!("remove {}", object.display()))
}

/// The one library has both interfaces, so a copy of it with another soname is `libcuda.so.1`.
pub(crate) fn copy_as_cuda(library: &Path, to: &Path) -> anyhow::Result<()> {
    let old = b"\0libnvidia-ml.so.1\0";
    let new = b"\0libcuda.so.1\0";
    let mut bytes = fs::read(library).with_context(|| format!("read {}", library.display()))?;
    // The dynamic strings come before any other data.
    let start = bytes.windows(old.len()).position(|window| window == old).context("the library has no soname")?;
    bytes[start..start + new.len()].copy_from_slice(new);
    write(to, bytes)?;
    set_mode(to, 0o755)
}

fn install_programs(folder: &Path, program: &Path) -> anyhow::Result<()> {
    make_folder(folder)?;
    let first = folder.join("nvidia-smi");
    copy(program, &first)?;
    for name in ["nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-debugdump"] {
        fs::hard_link(&first, folder.join(name)).with_context(|| format!("link {name} to {}", first.display()))?;
    }
    Ok(())
}

fn run(cc: &mut Command) -> anyhow::Result<()> {
    let output = cc.output().context("run cc, which builds the stub libraries")?;
    ensure!(output.status.success(), "{cc:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    fs::copy(from, to).with_context(|| format!("copy {} to {}", from.display(), to.display()))?;
    set_mode(to, 0o755)
}

pub(crate) fn write(path: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
    make_parent(path)?;
    fs::write(path, content).with_context(|| format!("write {}", path.display()))?;
    set_mode(path, 0o644)
}

pub(crate) fn link(path: &Path, target: impl AsRef<Path>) -> anyhow::Result<()> {
    make_parent(path)?;
    symlink(target, path).with_context(|| format!("make the link {}", path.display()))
}

fn make_parent(path: &Path) -> anyhow::Result<()> {
    path.parent().map_or(Ok(()), make_folder)
}

pub(crate) fn make_folder(path: &Path) -> anyhow::Result<()> {
    if path.is_dir() || path.as_os_str().is_empty() {
        return Ok(());
    }
    make_parent(path)?;
    fs::create_dir_all(path).with_context(|| format!("create {}", path.display()))?;
    set_mode(path, 0o755)
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> anyhow::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).with_context(|| format!("chmod {}", path.display()))
}
