//! Images whose loader cache lists a `libcuda.so.1` of their own, as vLLM's do, and which library their programs get.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::cluster::local::Local;
use crate::images;
use crate::machine::Run;
use crate::workloads::set_script;

const IMAGE: &str = "localhost/decoy:dev";
const COMPAT: &str = "/usr/local/cuda/compat";
/// What most CUDA images have in `LD_LIBRARY_PATH`.
const USUAL_PATH: &str = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64";
/// What a compatibility library answers to a driver that is newer than itself.
const MISMATCH: &str = "CUDA error 803";

fn compile(source: &str, library: &Path) -> Result<()> {
    let soname = format!("-Wl,-soname,{}", library.file_name().unwrap_or_default().display());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-nostdlib", "-x", "c", "-", &soname, "-o"]).arg(library).output_with(source)?;
    Ok(())
}

fn add_decoy(root: &Path) -> Result<()> {
    let inside = |path: &str| root.join(path.trim_start_matches('/'));
    for folder in [COMPAT, "/opt/own", "/sbin"] {
        fs::create_dir_all(inside(folder))?;
    }
    compile("int cuInit(int flags) { return 803; }", &inside(COMPAT).join("libcuda.so.1"))?;
    compile("", &inside("/opt/own/libown.so.1"))?;
    fs::write(inside("/etc/ld.so.conf"), COMPAT)?;
    // Ubuntu's `ldconfig` is a script around this.
    let ldconfig = if Path::new("/sbin/ldconfig.real").exists() { "/sbin/ldconfig.real" } else { "/sbin/ldconfig" };
    fs::copy(ldconfig, inside("/sbin/ldconfig"))?;
    // Only the cache knows of this folder.
    Command::new(ldconfig).arg("-r").arg(root).arg("/opt/own").output_of()?;
    Ok(())
}

pub fn import_image(cluster: &Cluster) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    images::write_workload(&cluster.machine, &[IMAGE], archive.path(), add_decoy)?;
    Local::find(&cluster.machine)?.import(archive.path())
}

/// Whose `libcuda` a program gets: the node's, or the image's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    Nodes,
    Images,
}

/// One way to run the image.
pub struct Case {
    pub pod: &'static str,
    pub security_context: Value,
    /// Its `LD_LIBRARY_PATH`, which is not set if this is empty.
    pub library_path: &'static str,
    pub expected: Library,
}

pub fn cases() -> Vec<Case> {
    let case = |pod, security_context, library_path, expected| Case { pod, security_context, library_path, expected };
    let user = json!({"runAsUser": 1000});
    let read_only = json!({"readOnlyRootFilesystem": true});
    vec![
        case("root", json!({}), "", Library::Nodes),
        case("root-path", json!({}), USUAL_PATH, Library::Nodes),
        case("user-path", user.clone(), USUAL_PATH, Library::Nodes),
        case("read-only-path", read_only.clone(), USUAL_PATH, Library::Nodes),
        case("user", user, "", Library::Images),
        case("read-only", read_only, "", Library::Images),
        case("compat-first", json!({}), COMPAT, Library::Images),
    ]
}

/// Runs a pod of the image for each case, and returns the logs of those that get the node's library.
pub fn check(cluster: &Cluster, devices: &Value, cases: &[Case]) -> Result<Vec<String>> {
    for case in cases {
        cluster.submit_with(case.pod, devices, |pod| {
            set_script(pod, "cuda-probe info; /sbin/ldconfig -p; echo done");
            let container = &mut pod["spec"]["containers"][0];
            container["image"] = IMAGE.into();
            container["securityContext"] = case.security_context.clone();
            if !case.library_path.is_empty() {
                container["env"] = json!([{"name": "LD_LIBRARY_PATH", "value": case.library_path}]);
            }
        })?;
    }
    let mut logs = Vec::new();
    for Case { pod: name, expected: library, .. } in cases {
        let log = cluster.logged(name, "done")?;
        ensure!(log.contains("/opt/own/libown.so.1"), "{name} lost a library of its own: {log}");
        let words = if *library == Library::Nodes { "nvml:" } else { MISMATCH };
        ensure!(log.contains(words), "{name} did not get {library:?} library: {log}");
        if *library == Library::Nodes {
            logs.push(log);
        }
    }
    cluster.clear()?;
    Ok(logs)
}
