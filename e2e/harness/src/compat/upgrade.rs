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

fn ask_as_under_hami(cluster: &Cluster, name: &str) -> Result<()> {
    let mut pod = pod(name, Value::Null);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 10240}});
    set_script(&mut pod, LOAD);
    cluster.api.create(&collection("pods", name), &pod)?;
    cluster.logged(name, "holding")?;
    Ok(())
}

fn start_pods(cluster: &Cluster) -> Result<()> {
    cluster.clear()?;
    cluster.translate("default", true)?;
    cluster.submit_running("whole", &whole(1), LOAD)?;
    cluster.submit_running("mps", &share(json!({"memory": "4Gi"}), &[]), LOAD)?;
    cluster.submit_running("sliced", &share(json!({"memory": "4Gi", "strategy": "TimeSlicing"}), &[]), LOAD)?;
    cluster.submit_running("slice", &slice("1g.10gb"), LOAD)?;
    ask_as_under_hami(cluster, "hami")?;
    for name in PODS {
        cluster.logged(name, "holding")?;
    }
    Ok(())
}

/// For each pod its processes, what it sees, its warnings and its record, once the plugin has written its spec anew.
fn fingerprints(cluster: &Cluster) -> Result<Vec<String>> {
    let specs = cluster.shell("ls /run/cdi/tessera*")?;
    cluster.shell("rm /run/cdi/tessera*")?;
    eventually("the specs", || holds!(cluster.shell("ls /run/cdi/tessera*")? == specs))?;
    let of_pod = |name| {
        let uid = cluster.claim_of(name)?["metadata"]["uid"].take();
        let record = cluster.shell(&format!("cat {}/claims/{uid}*", cluster.plugin_dir()))?;
        let inside = cluster.exec(name, "", &format!("pidof gpu-load; {SIZE}; nvidia-smi -L"))?;
        let mut events = cluster.events(name)?;
        events.retain(|event| event.starts_with("Gpu"));
        let container = cluster.pod(name)?["status"]["containerStatuses"][0]["containerID"].take();
        Ok(format!("{container} {inside}{events:?} {record}"))
    };
    PODS.into_iter().map(of_pod).collect()
}

fn changes(cluster: &Cluster, before: &[String], step: &str) -> Result<Vec<Break>> {
    let mut breaks = Vec::new();
    for ((name, before), now) in PODS.iter().zip(before).zip(fingerprints(cluster)?) {
        if *before != now {
            breaks.push(format!("{step} changed pod {name} from {before} to {now}"));
        }
    }
    Ok(breaks)
}

fn roll_back(cluster: &Cluster) -> Result<String> {
    cluster.command("helm").args(["rollback", "tessera", "1", "-n", NAMESPACE]).args(cluster.helm_flags()).output_of()
}

/// Leaves a gang waiting and the last GPU on loan, and then does what the refusal of a rollback says.
fn follow_refused_rollback(cluster: &Cluster) -> Result<()> {
    cluster.allow_guests("other", true)?;
    cluster.submit_owner("owner", &whole(1), NOTEBOOK)?;
    cluster.logged("owner", "holding")?;
    cluster.submit_guest("other/guest", "suspend", "1Gi")?;
    cluster.logged("other/guest", "holding")?;
    cluster.submit_with("member", &whole(1), |pod| {
        pod["metadata"]["labels"][LABEL_GANG] = "pair".into();
        pod["metadata"]["annotations"][ANNOTATION_GANG_SIZE] = "2".into();
    })?;
    cluster.told("member", &["GpuPending"])?;

    let refusal = format!("{:#}", roll_back(cluster).err().context("the rollback was not refused")?);
    let commands = Vec::from_iter(refusal.split('`').filter_map(|piece| piece.strip_prefix("kubectl ")));
    ensure!(commands.len() == 2, "{refusal}");
    for command in commands {
        cluster.kubectl(&Vec::from_iter(command.split(' ')))?;
    }
    cluster.gone("other/guest")?;
    // The plugin must restore it by itself when it is replaced.
    cluster.says("gpu suspend owner", &["pod default/owner suspended"])?;
    Ok(())
}

pub fn check(machine: &Machine, tree: &ReleasedTree) -> Result<Vec<Break>> {
    let programs = tree.build()?;
    cluster::with(machine, &Options::of(&["--gpus=h100:5", "--bare", "--strict"]), |cluster| {
        let released = cluster.machine.with_tree(tree.source.clone(), programs);
        let archive = tempfile::NamedTempFile::new()?;
        images::write_tessera(&released, &[&format!("{}:released", images::TESSERA)], archive.path())?;
        Local::find(&cluster.machine)?.import(archive.path())?;
        // That chart makes the quota for critical pods only where Helm tells it of GKE.
        let scope = json!({"scopeName": "PriorityClass", "operator": "Exists"});
        let quota = json!({"hard": {"pods": "100"}, "scopeSelector": {"matchExpressions": [scope]}});
        cluster.kubectl(&["create", "namespace", NAMESPACE])?;
        cluster.api.create(
            &format!("/api/v1/namespaces/{NAMESPACE}/resourcequotas"),
            &json!({"metadata": {"name": "critical"}, "spec": quota}),
        )?;
        cluster::enter(&released, |old| old.install(&["image.tag=released"]))?;
        start_pods(cluster)?;
        let before = fingerprints(cluster)?;

        cluster.install(&[])?;
        let mut breaks = changes(cluster, &before, "the upgrade")?;
        // The release made this size's template, and still runs the MPS daemon.
        ask_as_under_hami(cluster, "newcomer")?;
        ensure!(cluster.exec("newcomer", "", SIZE)? == "10240\n", "a share that started after the upgrade has no view");

        follow_refused_rollback(cluster)?;
        roll_back(cluster)?;
        cluster.wait_until_serving()?;
        breaks.extend(changes(cluster, &before, "the rollback")?);
        ensure!(cluster.exec("newcomer", "", SIZE)? == "10240\n", "the rollback took a running share's view");
        ensure!(cluster.demand("owner", 1)?.contains("round 1 with 2048 MiB"), "the rollback cost an owner its state");
        ask_as_under_hami(cluster, "latecomer")?;
        cluster.clear()?;
        Ok(breaks)
    })
}
