//! CDI specs: one file for each claim, holding device nodes, read-only mounts and environment, and no hooks.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use crate::driver::{DeviceNode, Mount, container_library_dir};
use crate::record::ClaimUid;
use crate::storage;

/// The lowest version. It suffices because nodes carry their numbers instead of a host path, mounts have no type,
/// and names start with a letter.
const VERSION: &str = "0.3.0";
const KIND: &str = "tessera.dev/claim";
const FILE_PREFIX: &str = "tessera.dev-claim-";

/// Where a container has an empty file for each of its claims. The mount tells which claim a process belongs to.
pub const CLAIM_MARKS: &str = "/run/tessera/claims";

/// What to add to a container.
#[derive(Clone, Debug, Default)]
pub struct Edits {
    pub nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    pub env: Vec<String>,
}

impl Edits {
    /// What every container of a claim gets. `mark` is any empty file of the node.
    pub fn bare(uid: &ClaimUid, mark: PathBuf) -> Edits {
        let mark = Mount { host: mark, container: format!("{CLAIM_MARKS}/{uid}").into() };
        // The variable stops NVIDIA's container runtime, where it is installed, from adding more GPUs.
        Edits { nodes: Vec::new(), mounts: vec![mark], env: vec!["NVIDIA_VISIBLE_DEVICES=void".into()] }
    }

    /// The same, with the driver's common nodes and its files.
    pub fn common(uid: &ClaimUid, nodes: Vec<DeviceNode>, driver: &[Mount], mark: PathBuf) -> Edits {
        let Edits { mounts, mut env, .. } = Edits::bare(uid, mark);
        // Triton would otherwise look for the driver in ld.so.cache.
        env.push(format!("TRITON_LIBCUDA_PATH={}", container_library_dir()));
        Edits { nodes, mounts: [driver, &mounts].concat(), env }
    }

    fn json(&self) -> Value {
        let node = |it: &DeviceNode| json!({"path": it.path, "type": "c", "major": it.major, "minor": it.minor, "fileMode": 0o666, "permissions": "rw"});
        let mount = |it: &Mount| json!({"hostPath": it.host, "containerPath": it.container, "options": ["ro", "nosuid", "nodev", "bind"]});
        let (nodes, mounts) =
            (Vec::from_iter(self.nodes.iter().map(node)), Vec::from_iter(self.mounts.iter().map(mount)));
        Value::from_iter([
            ("env", Value::from(self.env.clone())),
            ("deviceNodes", nodes.into()),
            ("mounts", mounts.into()),
        ])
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
pub fn spec(uid: &ClaimUid, common: &Edits, devices: &[Edits]) -> String {
    let device =
        |(index, edits): (usize, &Edits)| json!({"name": device_name(uid, index), "containerEdits": edits.json()});
    let mut spec =
        json!({"cdiVersion": VERSION, "kind": KIND, "devices": Vec::from_iter(devices.iter().enumerate().map(device))});
    spec["containerEdits"] = common.json();
    spec.to_string()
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
        let common = Edits::common(&uid, vec![node("/dev/nvidiactl", 255)], &[library], "/run/tessera/mark".into());
        let gpu = Edits { nodes: vec![node("/dev/nvidia0", 0)], ..Default::default() };
        write(folder.path(), &uid, &spec(&uid, &common, &[gpu])).unwrap();

        let file = path(folder.path(), &uid);
        assert!(read_spec(&file, 0).unwrap().get_device(&device_name(&uid, 0)).is_some());
        let lowest = minimum_required_version(&parse_spec(&file).unwrap()).unwrap().to_string();
        assert_eq!(lowest.trim_start_matches('v'), VERSION);
        assert_eq!(claims(folder.path()), [uid]);
    }
}
