//! The one checker: the API, a node's records, its CDI specs and its hardware agree. Nothing leaked, and nothing is
//! shared that should not be. It reads device names by itself, and shares no code with the product.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use serde_json::Value;
use tessera_simulator::GpuState;

use crate::cluster::{Cluster, items, text};
use crate::machine::eventually;
use crate::workloads::devices;

/// What a device name stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub gpu: String,
    /// `whole`, `mig`, `static`, `mps`, `timeslice`, `vfio` or `vgpu`.
    pub kind: String,
    /// The memory slices of a MIG device, the slot of a vGPU, or the MiB of a share as `0..MiB`.
    pub extent: std::ops::Range<u32>,
}

/// The size that one of NVIDIA's MIG profile IDs has on every eight-slice GPU.
fn memory_slices(profile_id: u32) -> u32 {
    match profile_id {
        0 => 8,
        5 | 9 => 4,
        14 | 15 => 2,
        _ => 1,
    }
}

impl Device {
    pub fn named(name: &str) -> Device {
        let words: Vec<&str> = name.split('-').collect();
        let number = |from_end: usize| words[words.len() - from_end].parse().unwrap_or(0);
        let slice = |profile_id: u32, start: u32| start..start + memory_slices(profile_id);
        let kind = words.get(5).copied().unwrap_or("whole");
        let extent = match kind {
            "whole" | "vfio" | "lent" => 0..0,
            "vgpu" => number(1)..number(1) + 1,
            "mig" => slice(number(2), number(1)),
            "static" => slice(number(3), number(2)),
            _ => 0..number(2),
        };
        Device { gpu: words[..5].join("-"), kind: kind.into(), extent }
    }

    fn is_mig(&self) -> bool {
        self.kind == "mig" || self.kind == "static"
    }

    /// Whether it cannot be in use beside `other`, which is on the same GPU.
    fn conflicts_with(&self, other: &Device, is_memory_exceeded: bool) -> bool {
        if self.is_mig() && other.is_mig() {
            self.extent.start < other.extent.end && other.extent.start < self.extent.end
        } else if self.kind == "vgpu" && other.kind == "vgpu" {
            self.extent == other.extent
        } else {
            self.kind != other.kind || self.extent.is_empty() || is_memory_exceeded
        }
    }
}

/// Two of these devices, of different claims, that cannot both be in use on GPUs with `usable_mib`.
pub fn clash(devices: &[Device], usable_mib: u32) -> Option<String> {
    for (index, device) in devices.iter().enumerate() {
        let beside = Vec::from_iter(devices[..index].iter().filter(|other| other.gpu == device.gpu));
        let shared_mib = beside.iter().map(|other| other.extent.end).sum::<u32>() + device.extent.end;
        if let Some(other) = beside.iter().find(|other| device.conflicts_with(other, shared_mib > usable_mib)) {
            return Some(format!("{device:?} and {other:?}"));
        }
    }
    None
}

/// The JSON files of a folder on the node, by name. Any other file is a leak.
fn files(cluster: &Cluster, node: &str, pattern: &str) -> anyhow::Result<BTreeMap<String, Value>> {
    let listing = cluster
        .backend
        .shell(node, &format!("for f in {pattern}; do [ ! -e $f ] || echo ${{f##*/}} $(cat $f); done"))?;
    let file = |line: &str| {
        let (name, content) = line.split_once(".json ").with_context(|| format!("a stray file: {line:.80}"))?;
        Ok((name.trim_start_matches("tessera.dev-claim-").to_owned(), serde_json::from_str(content)?))
    };
    listing.lines().map(file).collect()
}

/// The names of each claim's devices, by the claim's UID.
type DevicesByClaim = BTreeMap<String, Vec<String>>;

fn recorded_devices(record: &Value) -> &[Value] {
    items(&record["record"]["devices"])
}

fn number(value: &Value) -> u32 {
    value.as_u64().unwrap_or(0) as u32
}

/// Checks that an MPS daemon runs for the recorded devices that name one, and that no other runs.
fn check_mps_daemons(cluster: &Cluster, node: &str, held: &[&Value]) -> anyhow::Result<()> {
    let daemons: BTreeSet<&str> = held.iter().filter_map(|device| device["mps"]["daemon"].as_str()).collect();
    let running = cluster.backend.shell(node, "ls /run/tessera/mps 2>/dev/null || true")?;
    ensure!(
        running.lines().collect::<BTreeSet<_>>() == daemons,
        "MPS daemons run for {running:?}, and are wanted for {daemons:?}"
    );
    Ok(())
}

/// One simulated GPU, with what the `GpuNode` and the records say of it.
struct GpuCheck<'a> {
    gpu: &'a GpuState,
    /// Its entry in the `GpuNode`.
    listed: &'a Value,
    /// The records' devices on it.
    held: Vec<&'a Value>,
    /// The same, without those of guests.
    in_use: Vec<Device>,
}

impl<'a> GpuCheck<'a> {
    fn new(gpu: &'a GpuState, listed: &'a Value, held_on_node: &[&'a Value]) -> Self {
        let is_here = |device: &&Value| text(&device["id"]).starts_with(text(&listed["name"]));
        let held = Vec::from_iter(held_on_node.iter().copied().filter(is_here));
        let names = held.iter().map(|device| text(&device["id"]));
        let in_use = names.filter(|name| !name.ends_with("-lent")).map(Device::named).collect();
        GpuCheck { gpu, listed, held, in_use }
    }

    fn count(&self, kind: &str) -> usize {
        self.in_use.iter().filter(|device| device.kind == kind).count()
    }

    fn check_no_overlap(&self) -> anyhow::Result<()> {
        let names = self.held.iter().map(|device| text(&device["id"]));
        let guests = Vec::from_iter(names.filter(|name| name.ends_with("-lent")));
        ensure!(guests.len() <= 1, "a GPU has the guests {guests:?}");
        ensure!(clash(&self.in_use, number(&self.listed["usableMiB"])).is_none(), "these overlap: {:?}", self.in_use);
        Ok(())
    }

    fn check_mig_instances(&self) -> anyhow::Result<()> {
        let instances = &self.gpu.instances;
        let statics = items(&self.listed["mig"]["instances"]).iter().map(|instance| number(&instance["start"]));
        let ours = self.in_use.iter().filter(|device| device.kind == "mig").map(|device| device.extent.start);
        let expected = BTreeSet::from_iter(ours.chain(statics));
        let found = BTreeSet::from_iter(instances.iter().map(|instance| instance.start));
        ensure!(
            found == expected && instances.iter().all(|instance| instance.compute.len() == 1),
            "{} has {instances:?}, not {expected:?}",
            self.listed["name"]
        );
        Ok(())
    }

    fn check_settings(&self) -> anyhow::Result<()> {
        let recorded =
            |name: &str| self.held.iter().find_map(|device| device["settings"][name].as_u64()).unwrap_or(0) as u32;
        let found = (self.gpu.compute_mode, self.gpu.time_slice, self.gpu.mig_pending);
        let expected = (recorded("computeMode"), recorded("timeSlice"), self.gpu.mig_enabled);
        ensure!(found == expected, "{} is left at {found:?}", self.listed["name"]);
        Ok(())
    }

    /// Checks the kernel driver of the GPU and of its audio function, and its vGPUs.
    fn check_virtualization(&self) -> anyhow::Result<()> {
        let gpu = self.gpu;
        let is_passed_through = self.count("vfio") > 0;
        let forced_driver = if is_passed_through { Some("vfio-pci") } else { None };
        let has_right_driver = gpu.driver.as_deref() == Some(forced_driver.unwrap_or("nvidia"))
            && gpu.driver_override.as_deref() == forced_driver
            && gpu.persistence != is_passed_through;
        let has_right_audio =
            gpu.audio.iter().all(|audio| audio.driver.is_some() && audio.driver_override.as_deref() == forced_driver);
        ensure!(
            has_right_driver && has_right_audio && gpu.vgpus.len() == self.count("vgpu"),
            "for {:?} the GPU is {gpu:?}",
            self.in_use
        );
        Ok(())
    }

    /// Checks that the CDI specs have the GPU's present minor number, unless it serves virtual machines.
    fn check_device_nodes(&self, wanted: &DevicesByClaim, specs: &BTreeMap<String, Value>) -> anyhow::Result<()> {
        if self.count("vfio") + self.count("vgpu") > 0 {
            return Ok(());
        }
        let minor = self.gpu.minor;
        for (uid, names) in wanted {
            for (index, name) in names.iter().enumerate() {
                if name.starts_with(text(&self.listed["name"])) {
                    let node = &specs[uid]["devices"][index]["containerEdits"]["deviceNodes"][0];
                    ensure!(node["minor"] == minor, "the spec of {uid} has {node}, and the GPU has minor {minor}");
                }
            }
        }
        Ok(())
    }
}

/// Checks that exactly `claims` are prepared on the node, and that the rest of it is as it was found. Of GPUs with
/// an administrator's instances, only Tessera's own are checked.
pub fn check_claims(cluster: &Cluster, node: &str, claims: &[Value]) -> anyhow::Result<()> {
    let wanted: DevicesByClaim =
        claims.iter().map(|claim| (text(&claim["metadata"]["uid"]).into(), devices(claim))).collect();
    let records = files(cluster, node, &format!("{0}/claims/*.json {0}/claims/*.tmp", cluster.plugin_dir()))?;
    let specs = files(cluster, node, "/var/run/cdi/tessera*")?;
    let names_in =
        |record: &Value| recorded_devices(record).iter().map(|device| text(&device["id"]).to_owned()).collect();
    let stored: DevicesByClaim = records.iter().map(|(uid, record)| (uid.clone(), names_in(record))).collect();
    ensure!(stored == wanted, "the records are {stored:?}, and the claims {wanted:?}");
    ensure!(specs.keys().eq(wanted.keys()), "the specs are {:?}, and the claims {wanted:?}", specs.keys());

    let held =
        Vec::from_iter(records.values().flat_map(recorded_devices).filter(|device| device["adminAccess"] != true));
    check_mps_daemons(cluster, node, &held)?;
    if cluster.options.is_real() {
        return Ok(());
    }
    let status = cluster.gpu_node(node)?;
    for gpu in cluster.backend.gpus(node)?.gpus.iter().filter(|gpu| !gpu.lost && !gpu.hung) {
        let listed = items(&status["gpus"])
            .iter()
            .find(|entry| entry["uuid"] == gpu.uuid)
            .context("a GPU is not in the GpuNode")?;
        let check = GpuCheck::new(gpu, listed, &held);
        check.check_no_overlap()?;
        check.check_mig_instances()?;
        check.check_settings()?;
        check.check_virtualization()?;
        check.check_device_nodes(&wanted, &specs)?;
    }
    Ok(())
}

/// Waits until every node has prepared exactly the claims that are reserved on it.
pub fn settle(cluster: &Cluster) -> anyhow::Result<()> {
    eventually("the API, records, specs and hardware to agree", || {
        let claims = cluster.api.list("/apis/resource.k8s.io/v1/resourceclaims")?;
        for node in cluster.nodes() {
            let is_reserved_here = |claim: &&Value| {
                claim["status"]["allocation"]["devices"]["results"][0]["pool"] == *node
                    && !items(&claim["status"]["reservedFor"]).is_empty()
            };
            check_claims(cluster, node, &claims.iter().filter(is_reserved_here).cloned().collect::<Vec<_>>())?;
        }
        Ok(())
    })
}

/// Checks that no GPU is in MIG mode or has an instance, for nodes where no administrator set that.
pub fn check_whole(cluster: &Cluster) -> anyhow::Result<()> {
    let gpus = cluster.gpus()?.gpus;
    ensure!(gpus.iter().all(|gpu| !gpu.mig_enabled && gpu.instances.is_empty()), "MIG was left behind: {gpus:?}");
    Ok(())
}
