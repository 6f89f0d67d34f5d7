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
    cc.args(["-shared", "-nostdlib", "-x", "c", "-", &soname, "-o"]).arg(library).output_with(source).map(drop)
}

fn add_decoy(root: &Path) -> Result<()> {
    let inside = |path: &str| root.join(path.trim_start_matches('/'));
    [COMPAT, "/opt/own", "/sbin"].into_iter().try_for_each(|folder| fs::create_dir_all(inside(folder)))?;
    compile("int cuInit(int flags) { return 803; }", &inside(COMPAT).join("libcuda.so.1"))?;
    compile("", &inside("/opt/own/libown.so.1"))?;
    fs::write(inside("/etc/ld.so.conf"), COMPAT)?;
    // Ubuntu's `ldconfig` is a script around this.
    let ldconfig = if Path::new("/sbin/ldconfig.real").exists() { "/sbin/ldconfig.real" } else { "/sbin/ldconfig" };
    fs::copy(ldconfig, inside("/sbin/ldconfig"))?;
    // Only the cache knows of this folder.
    Command::new(ldconfig).arg("-r").arg(root).arg("/opt/own").output_of().map(drop)
}

pub fn import_image(cluster: &Cluster) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    images::write_workload(&cluster.machine, &[IMAGE], archive.path(), add_decoy)?;
    Local::find(&cluster.machine)?.import(archive.path())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    Nodes,
    Images,
}

/// A pod's name, its security context, its `LD_LIBRARY_PATH`, and the library that it must get.
pub type Case = (&'static str, Value, &'static str, Library);

pub fn cases() -> Vec<Case> {
    let (user, read_only) = (json!({"runAsUser": 1000}), json!({"readOnlyRootFilesystem": true}));
    vec![
        ("root", json!({}), "", Library::Nodes),
        ("root-path", json!({}), USUAL_PATH, Library::Nodes),
        ("user-path", user.clone(), USUAL_PATH, Library::Nodes),
        ("read-only-path", read_only.clone(), USUAL_PATH, Library::Nodes),
        ("user", user, "", Library::Images),
        ("read-only", read_only, "", Library::Images),
        ("compat-first", json!({}), COMPAT, Library::Images),
    ]
}

/// Runs a pod of the image for each case, and returns the logs of those that get the node's library.
pub fn check(cluster: &Cluster, devices: &Value, cases: &[Case]) -> Result<Vec<String>> {
    for (name, security, path, _) in cases {
        cluster.submit_with(name, devices, |pod| {
            set_script(pod, "cuda-probe info; /sbin/ldconfig -p; echo done");
            let container = &mut pod["spec"]["containers"][0];
            container["image"] = IMAGE.into();
            container["securityContext"] = security.clone();
            if !path.is_empty() {
                container["env"] = json!([{"name": "LD_LIBRARY_PATH", "value": path}]);
            }
        })?;
    }
    let mut logs = Vec::new();
    for (name, _, _, library) in cases {
        let log = cluster.logged(name, "done")?;
        ensure!(log.contains("/opt/own/libown.so.1"), "{name} lost a library of its own: {log}");
        let expected = if *library == Library::Nodes { "nvml:" } else { MISMATCH };
        ensure!(log.contains(expected), "{name} did not get {library:?} library: {log}");
        if *library == Library::Nodes {
            logs.push(log);
        }
    }
    cluster.clear().map(|()| logs)
}
