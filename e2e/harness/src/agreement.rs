//! The one checker: the API, a node's records, its CDI specs and its hardware agree. Nothing leaked, and nothing is
//! shared that should not be. It reads device names by itself, and shares no code with the product.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use serde_json::Value;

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

impl Device {
    pub fn named(name: &str) -> Device {
        let words: Vec<&str> = name.split('-').collect();
        let number = |from_end: usize| words[words.len() - from_end].parse().unwrap_or(0);
        // The sizes that NVIDIA's profile IDs have on every eight-slice GPU.
        let slice = |id: u32, start: u32| {
            start..start + [(0, 8), (5, 4), (9, 4), (14, 2), (15, 2)].iter().find(|it| it.0 == id).map_or(1, |it| it.1)
        };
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
}

/// Two of these devices, of different claims, that cannot both be in use on GPUs with `usable_mib`.
pub fn clash(devices: &[Device], usable_mib: u32) -> Option<String> {
    devices.iter().enumerate().find_map(|(index, a)| {
        let beside = || devices[..index].iter().filter(|b| b.gpu == a.gpu);
        let overlaps = |b: &&Device| match (a.is_mig(), b.is_mig()) {
            (true, true) => a.extent.start < b.extent.end && b.extent.start < a.extent.end,
            _ if a.kind == "vgpu" && b.kind == "vgpu" => a.extent == b.extent,
            _ => {
                a.kind != b.kind
                    || a.extent.is_empty()
                    || beside().map(|it| it.extent.end).sum::<u32>() + a.extent.end > usable_mib
            }
        };
        beside().find(overlaps).map(|b| format!("{a:?} and {b:?}"))
    })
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

/// Checks that exactly `claims` are prepared on the node, and that the rest of it is as it was found. Of GPUs with
/// an administrator's instances, only Tessera's own are checked.
pub fn check_claims(cluster: &Cluster, node: &str, claims: &[Value]) -> anyhow::Result<()> {
    let wanted: BTreeMap<String, Vec<String>> =
        claims.iter().map(|claim| (text(&claim["metadata"]["uid"]).into(), devices(claim))).collect();
    let records = files(cluster, node, &format!("{0}/claims/*.json {0}/claims/*.tmp", cluster.plugin_dir()))?;
    let specs = files(cluster, node, "/var/run/cdi/tessera*")?;
    let recorded =
        |record: &Value| items(&record["record"]["devices"]).iter().map(|it| text(&it["id"]).to_owned()).collect();
    let stored: BTreeMap<String, Vec<String>> =
        records.iter().map(|(uid, record)| (uid.clone(), recorded(record))).collect();
    ensure!(stored == wanted, "the records are {stored:?}, and the claims {wanted:?}");
    ensure!(specs.keys().eq(wanted.keys()), "the specs are {:?}, and the claims {wanted:?}", specs.keys());

    let held =
        || records.values().flat_map(|it| items(&it["record"]["devices"])).filter(|it| it["adminAccess"] != true);
    let daemons: BTreeSet<&str> = held().filter_map(|device| device["mps"]["daemon"].as_str()).collect();
    let running = cluster.backend.shell(node, "ls /run/tessera/mps 2>/dev/null || true")?;
    ensure!(
        running.lines().collect::<BTreeSet<_>>() == daemons,
        "MPS daemons run for {running:?}, and are wanted for {daemons:?}"
    );
    if cluster.options.is_real() {
        return Ok(());
    }
    let status = cluster.gpu_node(node)?;
    for gpu in cluster.backend.gpus(node)?.gpus.iter().filter(|gpu| !gpu.lost && !gpu.hung) {
        let listed =
            items(&status["gpus"]).iter().find(|it| it["uuid"] == gpu.uuid).context("a GPU is not in the GpuNode")?;
        let here = || held().filter(|device| text(&device["id"]).starts_with(text(&listed["name"])));
        let (guests, owners): (Vec<&str>, _) =
            here().map(|device| text(&device["id"])).partition(|name| name.ends_with("-lent"));
        ensure!(guests.len() <= 1, "a GPU has the guests {guests:?}");
        let in_use: Vec<Device> = owners.into_iter().map(Device::named).collect();
        ensure!(
            clash(&in_use, listed["usableMiB"].as_u64().unwrap_or(0) as u32).is_none(),
            "these overlap: {in_use:?}"
        );

        let statics = items(&listed["mig"]["instances"]).iter().map(|it| it["start"].as_u64().unwrap_or(0) as u32);
        let ours = in_use.iter().filter(|it| it.kind == "mig").map(|it| it.extent.start);
        let (expected, found) =
            (BTreeSet::from_iter(ours.chain(statics)), BTreeSet::from_iter(gpu.instances.iter().map(|it| it.start)));
        ensure!(
            found == expected && gpu.instances.iter().all(|it| it.compute.len() == 1),
            "{} has {:?}, not {expected:?}",
            listed["name"],
            gpu.instances
        );
        let setting = |name: &str| here().find_map(|device| device["settings"][name].as_u64()).unwrap_or(0) as u32;
        let settings = (gpu.compute_mode, gpu.time_slice, gpu.mig_pending);
        ensure!(
            settings == (setting("computeMode"), setting("timeSlice"), gpu.mig_enabled),
            "{} is left at {settings:?}",
            listed["name"]
        );
        let count = |kind: &str| in_use.iter().filter(|it| it.kind == kind).count();
        let (driver, forced) = if count("vfio") > 0 { ("vfio-pci", Some("vfio-pci")) } else { ("nvidia", None) };
        ensure!(
            (gpu.driver.as_deref(), gpu.driver_override.as_deref(), gpu.persistence)
                == (Some(driver), forced, forced.is_none())
                && gpu.audio.iter().all(|it| it.driver.is_some() && it.driver_override.as_deref() == forced)
                && gpu.vgpus.len() == count("vgpu"),
            "for {in_use:?} the GPU is {gpu:?}"
        );
        for (uid, names) in wanted.iter().filter(|_| count("vfio") + count("vgpu") == 0) {
            for (index, _) in names.iter().enumerate().filter(|(_, name)| name.starts_with(text(&listed["name"]))) {
                let node = &specs[uid]["devices"][index]["containerEdits"]["deviceNodes"][0];
                ensure!(
                    node["minor"] == gpu.minor,
                    "the spec of {uid} has {node}, and the GPU has minor {}",
                    gpu.minor
                );
            }
        }
    }
    Ok(())
}

/// Waits until every node has prepared exactly the claims that are reserved on it.
pub fn settle(cluster: &Cluster) -> anyhow::Result<()> {
    eventually("the API, records, specs and hardware to agree", || {
        let claims = cluster.api.list("/apis/resource.k8s.io/v1/resourceclaims")?;
        for node in cluster.nodes() {
            let here = |it: &&Value| {
                it["status"]["allocation"]["devices"]["results"][0]["pool"] == *node
                    && !items(&it["status"]["reservedFor"]).is_empty()
            };
            check_claims(cluster, node, &claims.iter().filter(here).cloned().collect::<Vec<_>>())?;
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
