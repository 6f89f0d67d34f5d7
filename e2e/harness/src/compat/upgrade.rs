//! Upgrades a cluster from the release while shares run, and rolls it back. The simulator is the checkout's throughout.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, slice};

use super::Break;
use super::tree::ReleasedTree;
use crate::cluster::local::Local;
use crate::cluster::{self, Cluster, Options};
use crate::images;
use crate::machine::{Machine, eventually};
use crate::workloads::{collection, pod, set_script};

const LOAD: &str = "gpu-load --memory 2Gi &";
const PODS: [&str; 4] = ["mps", "sliced", "slice", "hami"];
const SIZE: &str = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits";

fn ask_as_under_hami(c: &Cluster, name: &str) -> Result<()> {
    let mut pod = pod(name, Value::Null);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 10240}});
    set_script(&mut pod, LOAD);
    c.api.create(&collection("pods", name), &pod)?;
    c.logged(name, "holding").map(drop)
}

fn start_pods(c: &Cluster) -> Result<()> {
    c.clear()?;
    c.translate("default", true)?;
    c.submit_running("mps", &share(json!({"memory": "4Gi"}), &[]), LOAD)?;
    c.submit_running("sliced", &share(json!({"memory": "4Gi", "strategy": "TimeSlicing"}), &[]), LOAD)?;
    c.submit_running("slice", &slice("1g.10gb"), LOAD)?;
    ask_as_under_hami(c, "hami")?;
    PODS.into_iter().try_for_each(|name| c.logged(name, "holding").map(drop))
}

/// For each pod its processes, what it sees, its warnings and its record, once the plugin has written its spec anew.
fn traces(c: &Cluster) -> Result<Vec<String>> {
    let specs = c.shell("ls /run/cdi/tessera*")?;
    c.shell("rm /run/cdi/tessera*")?;
    eventually("the specs", || holds!(c.shell("ls /run/cdi/tessera*")? == specs))?;
    let of_pod = |name| {
        let uid = c.claim_of(name)?["metadata"]["uid"].take();
        let record = c.shell(&format!("cat {}/claims/{uid}*", c.plugin_dir()))?;
        let inside = c.exec(name, "", &format!("pidof gpu-load; {SIZE}; nvidia-smi -L"))?;
        let mut events = c.events(name)?;
        events.retain(|event| event.starts_with("Gpu"));
        Ok(format!("{inside}{events:?} {record}"))
    };
    PODS.into_iter().map(of_pod).collect()
}

fn changes(c: &Cluster, before: &[String], step: &str) -> Result<Vec<Break>> {
    let pairs = PODS.iter().zip(before.iter().zip(traces(c)?));
    let changed = pairs.filter(|(_, (before, now))| *before != now);
    Ok(changed.map(|(name, (before, now))| format!("{step} changed pod {name} from {before} to {now}")).collect())
}

pub fn check(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    let programs = tree.build()?;
    cluster::with(machine, &Options::of(&["--gpus=h100:3", "--bare"]), |c| {
        let released = c.machine.with_tree(tree.source.clone(), programs);
        let archive = tempfile::NamedTempFile::new()?;
        images::write_tessera(&released, &[&format!("{}:released", images::TESSERA)], archive.path())?;
        Local::find(&c.machine)?.import(archive.path())?;
        let install_release = || cluster::enter(&released, |old| old.install(&["image.tag=released"]));

        install_release()?;
        start_pods(c)?;
        let before = traces(c)?;
        c.install(&[])?;
        let mut breaks = changes(c, &before, "the upgrade")?;
        // The release made this size's template, and still runs the MPS daemon.
        ask_as_under_hami(c, "newcomer")?;
        ensure!(c.exec("newcomer", "", SIZE)? == "10240\n", "a share that started after the upgrade has no view");

        install_release()?;
        breaks.extend(changes(c, &before, "the rollback")?);
        ensure!(c.exec("newcomer", "", SIZE)? == "10240\n", "the rollback took a running share's view");
        c.clear().map(|()| breaks)
    })
}
