//! Teams that lend each other GPUs, and pods that are moved to make room.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{slice, whole};
use tessera_api::names::{ANNOTATION_GPU, ANNOTATION_MOVABLE, ANNOTATION_PLACEMENT};

use super::{Scenario, scenario};
use crate::cluster::Cluster;
use crate::golden::output;
use crate::images::IDLE;
use crate::machine::eventually;
use crate::workloads::{GPU_BUDGETS, collection, is_ready, pod};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_team_borrows_idle_gpus_and_gives_them_back, "h100:4"),
        scenario!(pods_are_moved_to_free_a_gpu, "h100:2"),
    ]
}

fn set_teams(cluster: &Cluster, teams: [Option<&str>; 2]) -> Result<()> {
    for (namespace, team) in ["default", "other"].into_iter().zip(teams) {
        cluster.label_namespace(namespace, json!({"team": team}))?;
    }
    Ok(())
}

fn wait_for_running(cluster: &Cluster, namespace: &str, count: usize) -> Result<()> {
    eventually(&format!("{count} running pods in {namespace}"), || {
        let pods = cluster.api.list(&collection("pods", &format!("{namespace}/")))?;
        let ready = pods.iter().filter(|pod| is_ready(pod)).count();
        holds!(ready == count, "there are {ready}: {}", output(cluster, "gpu why -A")?)
    })
}

/// The steps of docs/teams.md, and then borrowed work under a disruption budget.
fn a_team_borrows_idle_gpus_and_gives_them_back(cluster: &Cluster) -> Result<()> {
    cluster.set_quota("old", json!({"requests.nvidia.com/gpu": "9"}))?;
    set_teams(cluster, [Some("research"), Some("serving")])?;
    cluster.says("apply -f deploy/examples/teams/budgets.yaml", &["serving"])?;
    cluster.says("gpu doctor", &["leaves other forms open: default (whole GPUs, slices, shares)"])?;
    cluster.says(r#"patch gpubudget serving --type=merge -p {"spec":{"limit":1}}"#, &["spec.limit", "raise it"])?;

    cluster.apply_with_stand_in("default", &cluster.example("teams/sweep.yaml")?, IDLE)?;
    wait_for_running(cluster, "default", 4)?;
    cluster.says("get gpubudgets", &["research   2                    4      2          0         Ready"])?;
    cluster.apply_with_stand_in("other", &cluster.example("teams/chat.yaml")?, IDLE)?;
    wait_for_running(cluster, "other", 2)?;
    wait_for_running(cluster, "default", 3)?;
    cluster.says("get events --field-selector reason=GpuPreempted", &["its team has borrowed GPUs"])?;
    cluster.says("gpu status -n other", &["serving  2           3      0.76  0         0"])?;

    let protection = json!({"minAvailable": 4, "selector": {"matchLabels": {"app": "sweep"}}});
    cluster.api.create(
        "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
        &json!({"metadata": {"name": "sweep"}, "spec": protection}),
    )?;
    cluster.submit("other/slice", &slice("7g.80gb"))?;
    cluster.told("other/slice", &["deleted only after 4 s"])?;
    cluster.running("other/slice")?;
    wait_for_running(cluster, "default", 2)?;

    cluster.submit("other/over", &whole(2))?;
    cluster.says("gpu why -n other over", &["(Budget)", "GpuBudget serving has a limit of 3, with 1.76 in use"])?;
    cluster.says("gpu fit -n other 2", &["GpuBudget serving has a limit of 3"])?;
    cluster.clear()?;
    ensure!(cluster.api.list(GPU_BUDGETS)?.is_empty());
    set_teams(cluster, [None, None])
}

/// Two small replicas, each on a GPU of its own.
fn scatter(cluster: &Cluster, is_movable: bool) -> Result<()> {
    let mut replica = pod("small", Value::Null);
    replica["metadata"]["annotations"] = json!({ANNOTATION_GPU: "10Gi", ANNOTATION_PLACEMENT: "spread"});
    if is_movable {
        replica["metadata"]["annotations"][ANNOTATION_MOVABLE] = "true".into();
    }
    cluster.deploy(&replica, 2)?;
    wait_for_running(cluster, "default", 2)?;
    cluster.says("gpu fit 1", &["No room now"])?;
    Ok(())
}

fn pods_are_moved_to_free_a_gpu(cluster: &Cluster) -> Result<()> {
    scatter(cluster, false)?;
    cluster.says("gpu defrag 2", &["No moves can free 2 whole GPUs", "[exit 1]"])?;
    cluster.says("gpu defrag 1", &["1 move would free 1 whole GPU", "default/small-", "Nothing was changed"])?;
    let applied = output(cluster, "gpu defrag 1 --apply")?;
    ensure!(applied.ends_with("now has room for 1 whole GPU\n"), "{applied}");
    cluster.submit("large", &whole(1))?;
    wait_for_running(cluster, "default", 3)?;
    cluster.clear()?;

    scatter(cluster, true)?;
    cluster.submit("large", &whole(1))?;
    wait_for_running(cluster, "default", 3)?;
    cluster.says("get events --field-selector reason=GpuMoved", &["it is movable and fits elsewhere"])?;
    Ok(())
}
