//! Runs a share's libraries on glibc 2.17, the oldest that NVIDIA's driver runs on, in front of a stand-in for the driver.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use tessera_kubelet_plugin::{write_front_library, write_gated_library};

use crate::machine::{CONTAINER_FILES, Machine, Run};

const ACCOUNT: &str = "GPU-11111111-1111-1111-1111-111111111111.10240.enforce.claim";

pub fn check(machine: &Machine) -> Result<()> {
    let sysroot = machine.tools.join("libc/oldest").canonicalize()?;
    let compile = |source: &str| {
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Wextra", "-Werror", "--sysroot"]).arg(&sysroot).arg("-B").arg(sysroot.join("usr/lib64"));
        cc.arg("-L").arg(sysroot.join("lib64")).arg(machine.repo.join("e2e/libc").join(source));
        cc
    };
    let folder = tempfile::tempdir()?;
    let view = folder.path();
    let shim = view.join(CONTAINER_FILES[0]);
    fs::copy(machine.container_files().join(CONTAINER_FILES[0]), &shim)?;
    for name in ["accounts", "driver"] {
        fs::create_dir(view.join(name))?;
    }
    fs::write(view.join("accounts").join(ACCOUNT), "")?;

    let mut program = compile("program.c");
    for soname in ["libcuda.so.1", "libnvidia-ml.so.1"] {
        let driver = view.join("driver").join(soname);
        compile("driver.c")
            .args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}"), "-o"])
            .arg(&driver)
            .output_of()?;
        let needed = [shim.display().to_string(), driver.display().to_string()];
        fs::write(view.join(soname), write_front_library(&driver, soname, &[&needed[0], &needed[1]])?)?;
        program.arg(view.join(soname));
    }
    program.args(["-Wl,--no-as-needed", "-o"]).arg(view.join("program")).output_of()?;

    run(&sysroot, view, &[view], "")?;

    if cfg!(target_arch = "x86_64") {
        let front = view.join("libcuda.so.1");
        let driver = view.join("driver/libcuda.so.1");
        let needed = [shim.display().to_string(), driver.display().to_string()];
        let plain = fs::read(&front)?;
        fs::write(&front, write_gated_library(&driver, "libcuda.so.1", &[&needed[0], &needed[1]])?)?;
        fs::write(view.join("gate"), "o")?;
        run(&sysroot, view, &[view], "")?;
        fs::write(&front, plain)?;
    }

    // With an image's own libcuda, a program can still reach the share's library through NVML's front.
    let own = view.join("image");
    fs::create_dir(&own)?;
    fs::rename(view.join("driver/libcuda.so.1"), own.join("libcuda.so.1"))?;
    run(&sysroot, view, &[&own, view], &shim.display().to_string())
}

fn run(sysroot: &Path, view: &Path, libraries: &[&Path], preload: &str) -> Result<()> {
    let libc = sysroot.join("lib64");
    let mut loader = Command::new(libc.join("ld-2.17.so"));
    loader.arg("--library-path").arg(std::env::join_paths([libraries, &[&libc]].concat())?).arg(view.join("program"));
    // Every symbol must be found, not only those that this program gets to.
    let said = loader.env("LD_BIND_NOW", "1").env("LD_PRELOAD", preload).output_of()?;
    ensure!(said == "version 13000, total 10, error 2 after 10, used 10\n", "on glibc 2.17 the program says: {said}");
    Ok(())
}
