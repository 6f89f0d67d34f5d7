//! `kubectl gpu why` and `fit` about workloads, and about rules other than GPUs.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};

use super::{Scenario, scenario};
use crate::cluster::{Cluster, hollow, text};
use crate::workloads::{is_ready, pod, pod_of, volumes};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(why_takes_a_deployment_or_a_job, "h100:2"),
        scenario!(why_knows_that_a_rollout_is_stuck, "h100:2"),
        scenario!(fit_counts_volumes_anti_affinity_and_spread, "h100:2"),
    ]
}

fn why_takes_a_deployment_or_a_job(cluster: &Cluster) -> Result<()> {
    cluster.template("huge", &share(json!({"memory": "100Gi"}), &[]))?;
    cluster.deploy(&pod_of("serve", "huge"), 1)?;
    cluster.start_job(&pod_of("train", "huge"))?;
    for (kind, name, other) in [("deployment", "serve", "train"), ("job", "train", "serve")] {
        let pods = cluster.pods_of(name, 1)?;
        let words = [text(&pods[0]["metadata"]["name"]), "TooLarge", "Waiting will not help"];
        let answer = cluster.says(&format!("gpu why {kind}/{name}"), &words)?;
        ensure!(!answer.contains(&format!("default/{other}-")), "it answers for {other} too: {answer}");
    }
    cluster.says("gpu why deployment/nobody", &["nobody", "[exit 2]"])?;
    Ok(())
}

fn why_knows_that_a_rollout_is_stuck(cluster: &Cluster) -> Result<()> {
    cluster.template("both", &whole(2))?;
    let mut model = pod_of("model", "both");
    model["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    cluster.deploy(&model, 1)?;
    let old = cluster.pod_labelled("app=model", is_ready)?;
    cluster.kubectl(&["rollout", "restart", "deployment/model"])?;
    let new = cluster.pod_labelled("app=model", |pod| pod["metadata"]["name"] != old)?;
    cluster.hindered_by(&new, "RolloutStuck")?;
    cluster.says("gpu why deployment/model", &[&new, "Waiting will not help", "Recreate", "maxSurge"])?;
    Ok(())
}

/// A pod with one GPU, for hollow nodes.
fn candidate() -> Value {
    let mut pod = pod("one", Value::Null);
    pod["metadata"]["labels"] = json!({"app": "one"});
    pod["spec"]["nodeSelector"] = hollow::selector();
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": "1"}});
    pod
}

/// Checks the answer to whether twelve copies of the pod fit, when `room` do.
fn has_room_for(cluster: &Cluster, room: u32, pod: Value) -> Result<()> {
    let answer = cluster.answer_for_pod("gpu fit --at-least 12", pod.clone())?;
    let headline = if room == 0 { "No room".into() } else { format!("Room for {room} more") };
    holds!(answer.starts_with(&headline) && answer.contains("[exit 1]") == (room < 12), "for {pod} it says: {answer}")
}

fn fit_counts_volumes_anti_affinity_and_spread(cluster: &Cluster) -> Result<()> {
    hollow::with_heartbeats(cluster, || {
        hollow::add_copies(cluster, 0..6)?;
        volumes::bind_local(cluster, "data", "hollow-5")?;
        has_room_for(cluster, 12, candidate())?;

        let mut with_volume = candidate();
        with_volume["spec"]["volumes"] = json!([volumes::of_claim("data")]);
        has_room_for(cluster, 2, with_volume)?;

        let own_kind = json!({"matchLabels": {"app": "one"}});
        let mut one_to_a_node = candidate();
        one_to_a_node["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": own_kind}]);
        has_room_for(cluster, 6, one_to_a_node)?;

        let mut spread_over_nothing = candidate();
        spread_over_nothing["spec"]["topologySpreadConstraints"] = json!([
            {"maxSkew": 1, "topologyKey": "absent", "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own_kind},
        ]);
        has_room_for(cluster, 0, spread_over_nothing)
    })
}
