//! Teams that lend each other GPUs, and pods that are moved to make room.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{slice, whole};
use tessera_api::names::{ANNOTATION_GPU, ANNOTATION_MOVABLE, ANNOTATION_PLACEMENT};

use super::{Scenario, scenario};
use crate::cluster::Cluster;
use crate::golden::output;
use crate::machine::eventually;
use crate::workloads::{GPU_BUDGETS, collection, is_ready, pod};

const EXAMPLES: &str = "deploy/examples/teams";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_team_borrows_idle_gpus_and_gives_them_back, "h100:4"),
        scenario!(pods_are_moved_to_free_a_gpu, "h100:2"),
    ]
}

fn set_teams(c: &Cluster, teams: [Option<&str>; 2]) -> Result<()> {
    ["default", "other"].iter().zip(teams).try_for_each(|(namespace, team)| {
        c.api
            .patch(&format!("/api/v1/namespaces/{namespace}"), &json!({"metadata": {"labels": {"team": team}}}))
            .map(drop)
    })
}

fn running(c: &Cluster, namespace: &str, count: usize) -> Result<()> {
    eventually(&format!("{count} running pods in {namespace}"), || {
        let pods = c.api.list(&collection("pods", &format!("{namespace}/")))?;
        let ready = pods.iter().filter(|pod| is_ready(pod)).count();
        holds!(ready == count, "there are {ready}: {}", output(c, "gpu why -A")?)
    })
}

/// The steps of docs/teams.md, and then borrowed work under a disruption budget.
fn a_team_borrows_idle_gpus_and_gives_them_back(c: &Cluster) -> Result<()> {
    c.set_quota("old", json!({"requests.nvidia.com/gpu": "9"}))?;
    set_teams(c, [Some("research"), Some("serving")])?;
    c.says(&format!("apply -f {EXAMPLES}/budgets.yaml"), &["serving"])?;
    c.says("gpu doctor", &["leaves other forms open: default (whole GPUs, slices, shares)"])?;
    c.says(r#"patch gpubudget serving --type=merge -p {"spec":{"limit":1}}"#, &["spec.limit", "raise it"])?;

    c.says(&format!("apply -f {EXAMPLES}/sweep.yaml"), &["sweep"])?;
    running(c, "default", 4)?;
    c.says("get gpubudgets", &["research   2                    4      2          0         Ready"])?;
    c.says(&format!("apply -n other -f {EXAMPLES}/chat.yaml"), &["chat"])?;
    running(c, "other", 2)?;
    running(c, "default", 3)?;
    c.says("get events --field-selector reason=GpuPreempted", &["its team has borrowed GPUs"])?;
    c.says("gpu status -n other", &["serving  2           3      0.76  0         0"])?;

    let protection = json!({"minAvailable": 4, "selector": {"matchLabels": {"app": "sweep"}}});
    c.api.create(
        "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
        &json!({"metadata": {"name": "sweep"}, "spec": protection}),
    )?;
    c.submit("other/slice", &slice("7g.80gb"))?;
    c.told("other/slice", &["deleted only after 4 s"])?;
    c.running("other/slice")?;
    running(c, "default", 2)?;

    c.submit("other/over", &whole(2))?;
    c.says("gpu why -n other over", &["(Budget)", "GpuBudget serving has a limit of 3, with 1.76 in use"])?;
    c.says("gpu fit -n other 2", &["GpuBudget serving has a limit of 3"])?;
    c.clear()?;
    ensure!(c.api.list(GPU_BUDGETS)?.is_empty());
    set_teams(c, [None, None])
}

/// Two small replicas, each on a GPU of its own.
fn scatter(c: &Cluster, is_movable: bool) -> Result<()> {
    let mut replica = pod("small", Value::Null);
    replica["metadata"]["annotations"] = json!({ANNOTATION_GPU: "10Gi", ANNOTATION_PLACEMENT: "spread"});
    if is_movable {
        replica["metadata"]["annotations"][ANNOTATION_MOVABLE] = "true".into();
    }
    c.deploy(&replica, 2)?;
    running(c, "default", 2)?;
    c.says("gpu fit 1", &["No room now"]).map(drop)
}

fn pods_are_moved_to_free_a_gpu(c: &Cluster) -> Result<()> {
    scatter(c, false)?;
    c.says("gpu defrag 2", &["No moves can free 2 whole GPUs", "[exit 1]"])?;
    c.says("gpu defrag 1", &["1 move would free 1 whole GPU", "default/small-", "Nothing was changed"])?;
    let applied = output(c, "gpu defrag 1 --apply")?;
    ensure!(applied.ends_with("now has room for 1 whole GPU\n"), "{applied}");
    c.submit("large", &whole(1))?;
    running(c, "default", 3)?;
    c.clear()?;

    scatter(c, true)?;
    c.submit("large", &whole(1))?;
    running(c, "default", 3)?;
    c.says("get events --field-selector reason=GpuMoved", &["it is movable and fits elsewhere"]).map(drop)
}
