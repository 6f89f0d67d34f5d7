//! Upgrades a cluster from the release while pods run, and rolls it back, in the strict profile. The simulator is the
//! checkout's throughout.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, slice, whole};
use tessera_api::names::{ANNOTATION_GANG_SIZE, LABEL_GANG};

use super::Break;
use super::tree::ReleasedTree;
use crate::cluster::local::Local;
use crate::cluster::{self, Cluster, NAMESPACE, Options};
use crate::images;
use crate::machine::{Machine, Run, eventually};
use crate::workloads::loans::NOTEBOOK;
use crate::workloads::{collection, pod, set_script};

const LOAD: &str = "gpu-load --memory 2Gi &";
const PODS: [&str; 5] = ["whole", "mps", "sliced", "slice", "hami"];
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
    c.submit_running("whole", &whole(1), LOAD)?;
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
        let container = c.pod(name)?["status"]["containerStatuses"][0]["containerID"].take();
        Ok(format!("{container} {inside}{events:?} {record}"))
    };
    PODS.into_iter().map(of_pod).collect()
}

fn changes(c: &Cluster, before: &[String], step: &str) -> Result<Vec<Break>> {
    let pairs = PODS.iter().zip(before.iter().zip(traces(c)?));
    let changed = pairs.filter(|(_, (before, now))| *before != now);
    Ok(changed.map(|(name, (before, now))| format!("{step} changed pod {name} from {before} to {now}")).collect())
}

fn roll_back(c: &Cluster) -> Result<String> {
    c.command("helm").args(["rollback", "tessera", "1", "-n", NAMESPACE]).args(c.helm_flags()).output_of()
}

/// Leaves a gang waiting and the last GPU on loan, and then does what the refusal of a rollback says.
fn be_refused(c: &Cluster) -> Result<()> {
    c.allow_guests("other", true)?;
    c.submit_owner("owner", &whole(1), NOTEBOOK)?;
    c.logged("owner", "holding")?;
    c.submit_guest("other/guest", "suspend", "1Gi")?;
    c.logged("other/guest", "holding")?;
    c.submit_with("member", &whole(1), |pod| {
        pod["metadata"]["labels"][LABEL_GANG] = "pair".into();
        pod["metadata"]["annotations"][ANNOTATION_GANG_SIZE] = "2".into();
    })?;
    c.told("member", &["GpuPending"])?;

    let refusal = format!("{:#}", roll_back(c).err().context("the rollback was not refused")?);
    let commands = Vec::from_iter(refusal.split('`').filter_map(|piece| piece.strip_prefix("kubectl ")));
    ensure!(commands.len() == 2, "{refusal}");
    for command in commands {
        c.kubectl(&Vec::from_iter(command.split(' ')))?;
    }
    c.gone("other/guest")?;
    // The plugin must restore it by itself when it is replaced.
    c.says("gpu suspend owner", &["pod default/owner suspended"]).map(drop)
}

pub fn check(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    let programs = tree.build()?;
    cluster::with(machine, &Options::of(&["--gpus=h100:5", "--bare", "--strict"]), |c| {
        let released = c.machine.with_tree(tree.source.clone(), programs);
        let archive = tempfile::NamedTempFile::new()?;
        images::write_tessera(&released, &[&format!("{}:released", images::TESSERA)], archive.path())?;
        Local::find(&c.machine)?.import(archive.path())?;
        // That chart makes the quota for critical pods only where Helm tells it of GKE.
        let scope = json!({"scopeName": "PriorityClass", "operator": "Exists"});
        let quota = json!({"hard": {"pods": "100"}, "scopeSelector": {"matchExpressions": [scope]}});
        c.kubectl(&["create", "namespace", NAMESPACE])?;
        c.api.create(
            &format!("/api/v1/namespaces/{NAMESPACE}/resourcequotas"),
            &json!({"metadata": {"name": "critical"}, "spec": quota}),
        )?;
        cluster::enter(&released, |old| old.install(&["image.tag=released"]))?;
        start_pods(c)?;
        let before = traces(c)?;

        c.install(&[])?;
        let mut breaks = changes(c, &before, "the upgrade")?;
        // The release made this size's template, and still runs the MPS daemon.
        ask_as_under_hami(c, "newcomer")?;
        ensure!(c.exec("newcomer", "", SIZE)? == "10240\n", "a share that started after the upgrade has no view");

        be_refused(c)?;
        roll_back(c)?;
        c.wait_until_serving()?;
        breaks.extend(changes(c, &before, "the rollback")?);
        ensure!(c.exec("newcomer", "", SIZE)? == "10240\n", "the rollback took a running share's view");
        ensure!(c.demand("owner", 1)?.contains("round 1 with 2048 MiB"), "the rollback cost an owner its state");
        ask_as_under_hami(c, "latecomer")?;
        c.clear().map(|()| breaks)
    })
}
