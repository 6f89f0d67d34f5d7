//! CDI specs: one file for each claim, holding device nodes, read-only mounts, environment and at most one hook.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;

use crate::record::ClaimUid;
use crate::storage;

/// The lowest version. It suffices because nodes carry their numbers instead of a host path, mounts have no type,
/// and names start with a letter.
const VERSION: &str = "0.3.0";
const KIND: &str = "tessera.dev/claim";
const FILE_PREFIX: &str = "tessera.dev-claim-";
/// How the names of the specs of NVIDIA's DRA driver start.
pub const NVIDIAS_SPECS: &str = "k8s.gpu.nvidia.com-claim_";

/// Where a container has an empty file for each of its claims. The mount tells which claim a process belongs to.
pub const CLAIM_MARKS: &str = "/run/tessera/claims";
/// The same for each of its devices, if their claim has several requests.
pub const DEVICE_MARKS: &str = "/run/tessera/devices";

/// A character device for a container.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNode {
    pub path: String,
    pub major: u32,
    pub minor: u32,
}

/// A file of the node that a container sees read-only.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub host: PathBuf,
    pub container: PathBuf,
}

/// What to add to a container.
#[derive(Clone, Debug, Default)]
pub struct Edits {
    pub nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    pub env: Vec<String>,
    /// A program of the container and its arguments, which runs in it before its command.
    pub hook: Option<Vec<String>>,
}

impl Edits {
    /// What every container of a claim gets. `mark` is the claim's empty file on the node.
    pub fn bare(uid: &ClaimUid, mark: PathBuf) -> Edits {
        let mark = Mount { host: mark, container: format!("{CLAIM_MARKS}/{uid}").into() };
        // The variable stops NVIDIA's container runtime, where it is installed, from adding more GPUs.
        Edits { mounts: vec![mark], env: vec!["NVIDIA_VISIBLE_DEVICES=void".into()], ..Default::default() }
    }
}

/// The mark of the claim's device at `position`. `file` is any empty file of the node.
pub fn device_mark(uid: &ClaimUid, position: usize, file: PathBuf) -> Mount {
    Mount { host: file, container: format!("{DEVICE_MARKS}/{uid}.{position}").into() }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    cdi_version: &'a str,
    kind: &'a str,
    devices: Vec<Device<'a>>,
    container_edits: WrittenEdits<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Device<'a> {
    name: String,
    container_edits: WrittenEdits<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenEdits<'a> {
    env: &'a [String],
    device_nodes: Vec<WrittenNode<'a>>,
    mounts: Vec<WrittenMount<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hooks: Vec<WrittenHook<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenNode<'a> {
    path: &'a str,
    r#type: &'a str,
    major: u32,
    minor: u32,
    file_mode: u32,
    permissions: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenMount<'a> {
    host_path: &'a Path,
    container_path: &'a Path,
    options: [&'a str; 4],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenHook<'a> {
    hook_name: &'a str,
    path: &'a str,
    args: &'a [String],
}

impl<'a> From<&'a Edits> for WrittenEdits<'a> {
    fn from(edits: &'a Edits) -> Self {
        let node = |DeviceNode { path, major, minor }: &'a DeviceNode| WrittenNode {
            path,
            r#type: "c",
            major: *major,
            minor: *minor,
            file_mode: 0o666,
            permissions: "rw",
        };
        let mount = |Mount { host, container }: &'a Mount| WrittenMount {
            host_path: host,
            container_path: container,
            options: ["ro", "nosuid", "nodev", "bind"],
        };
        let hook = |args: &'a Vec<String>| Some(WrittenHook { hook_name: "startContainer", path: args.first()?, args });
        WrittenEdits {
            env: &edits.env,
            device_nodes: edits.nodes.iter().map(node).collect(),
            mounts: edits.mounts.iter().map(mount).collect(),
            hooks: edits.hook.iter().filter_map(hook).collect(),
        }
    }
}

fn device_name(uid: &ClaimUid, index: usize) -> String {
    format!("claim-{uid}-{index}")
}

/// The ID by which the kubelet asks the runtime for the claim's device at `index`.
pub fn device_id(uid: &ClaimUid, index: usize) -> String {
    format!("{KIND}={}", device_name(uid, index))
}

/// The spec of a claim.
pub fn spec(uid: &ClaimUid, common: &Edits, devices: &[Edits]) -> anyhow::Result<String> {
    let devices = devices.iter().enumerate();
    let devices = devices.map(|(index, edits)| Device { name: device_name(uid, index), container_edits: edits.into() });
    let spec = Spec { cdi_version: VERSION, kind: KIND, devices: devices.collect(), container_edits: common.into() };
    serde_json::to_string(&spec).context("writing the CDI spec")
}

fn path(folder: &Path, uid: &ClaimUid) -> PathBuf {
    folder.join(format!("{FILE_PREFIX}{uid}.json"))
}

/// Writes the spec unless it is there already, since the runtime reloads every spec on each change.
pub fn write(folder: &Path, uid: &ClaimUid, spec: &str) -> anyhow::Result<()> {
    if std::fs::read(path(folder, uid)).is_ok_and(|stored| stored == spec.as_bytes()) {
        return Ok(());
    }
    let written = std::fs::create_dir_all(folder).and_then(|()| storage::replace(&path(folder, uid), spec.as_bytes()));
    written.with_context(|| format!("writing the CDI spec in {}", folder.display()))
}

pub fn remove(folder: &Path, uid: &ClaimUid) -> anyhow::Result<()> {
    storage::remove(&path(folder, uid)).context("removing the CDI spec")
}

/// Once NVIDIA's DRA driver has gone, the kubelet unprepares its claims here.
pub fn remove_nvidias_spec(folder: &Path, uid: &ClaimUid) -> std::io::Result<()> {
    let spec = folder.join(format!("{NVIDIAS_SPECS}{uid}.yaml"));
    if spec.exists() { storage::remove(&spec) } else { Ok(()) }
}

/// The claims that have a spec.
pub fn claims(folder: &Path) -> Vec<ClaimUid> {
    let uid = |name: &String| name.strip_prefix(FILE_PREFIX)?.strip_suffix(".json")?.to_owned().try_into().ok();
    storage::names_in(folder).iter().filter_map(uid).collect()
}

#[cfg(test)]
mod tests {
    use container_device_interface::spec::{parse_spec, read_spec};
    use container_device_interface::version::minimum_required_version;

    use super::*;

    #[test]
    fn a_spec_is_valid_at_the_lowest_version_that_fits() {
        let folder = tempfile::tempdir().unwrap();
        let uid = ClaimUid::try_from("3f1c9a52-7b0e-4c1d-9a77-5d2e8f604b13".to_owned()).unwrap();
        let node = |path: &str, minor| DeviceNode { path: path.into(), major: 195, minor };
        let library = Mount { host: "/usr/lib64/libcuda.so.580".into(), container: "/usr/lib64/libcuda.so.1".into() };
        let mut common = Edits::bare(&uid, "/run/tessera/mark".into());
        common.nodes.push(node("/dev/nvidiactl", 255));
        common.mounts.push(library);
        common.hook = Some(vec!["/run/tessera/hook".into(), "/usr/local/nvidia/lib64".into()]);
        let gpu = Edits { nodes: vec![node("/dev/nvidia0", 0)], ..Default::default() };
        write(folder.path(), &uid, &spec(&uid, &common, &[gpu]).unwrap()).unwrap();

        let file = path(folder.path(), &uid);
        assert!(read_spec(&file, 0).unwrap().get_device(&device_name(&uid, 0)).is_some());
        let lowest = minimum_required_version(&parse_spec(&file).unwrap()).unwrap().to_string();
        assert_eq!(lowest.trim_start_matches('v'), VERSION);
        assert_eq!(claims(folder.path()), [uid]);
    }
}
