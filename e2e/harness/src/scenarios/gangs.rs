//! Pods that start together or not at all.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::names::{ANNOTATION_GANG_SIZE, ANNOTATION_SAME, LABEL_CLIQUE, LABEL_GANG, LABEL_PLACEHOLDER};
use tessera_simulator::Spec;

use super::priorities::{PREEMPTING, apply_example};
use super::{Scenario, scenario};
use crate::cluster::local::Local;
use crate::cluster::stall::Write;
use crate::cluster::{Cluster, NAMESPACE, hollow, items, text};
use crate::machine::eventually;
use crate::workloads::{collection, devices, is_ready, nics, pod, pod_of};

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(two_jobs_that_arrive_interleaved_both_finish, "h100:6"),
        scenario!(the_leader_is_killed_at_each_step_of_a_gang, "h100:3", local_only),
        scenario!(a_gang_with_nics_starts_whole_in_one_clique, "h100:2", local_only),
        scenario!(other_projects_groups_are_gangs, "h100:2"),
    ]
}

fn join(pod: &mut Value, gang: &str, size: usize) {
    pod["metadata"]["labels"][LABEL_GANG] = gang.into();
    pod["metadata"]["annotations"][ANNOTATION_GANG_SIZE] = size.to_string().into();
}

fn holds_nothing(cluster: &Cluster, name: &str) -> Result<()> {
    ensure!(!items(&cluster.pod(name)?["spec"]["schedulingGates"]).is_empty(), "{name} has lost its gate");
    let claim = eventually("a claim", || cluster.claim_of(name))?;
    holds!(devices(&claim).is_empty(), "{name} holds GPUs")
}

fn name_of(pod: &Value) -> &str {
    text(&pod["metadata"]["name"])
}

/// Both are the Job of docs/multi-node-training.md. Each gets three of its four pods before either gets the last.
fn two_jobs_that_arrive_interleaved_both_finish(cluster: &Cluster) -> Result<()> {
    let example = cluster.example("multi-node-training/job.yaml")?;
    let names = ["train", "rival"];
    for name in names {
        let manifest = example.replace("train", name).replace("parallelism: 4", "parallelism: 3");
        cluster.apply_with_stand_in("default", &manifest, "nvidia-smi -L && sleep 5")?;
    }
    for name in names {
        cluster
            .says(&format!("gpu why job/{name}"), &["GangIncomplete", "starts only with 4 pods, and has 3 ready"])?;
        for pod in &cluster.pods_of(name, 3)? {
            holds_nothing(cluster, name_of(pod))?;
        }
    }
    for name in names {
        cluster.api.patch(&format!("{JOBS}/{name}"), &json!({"spec": {"parallelism": 4}}))?;
    }
    let mut starts = Vec::new();
    for name in names {
        eventually(&format!("job {name} to finish"), || {
            holds!(cluster.api.get(&format!("{JOBS}/{name}"))?["status"]["succeeded"] == 4)
        })?;
        let pods = cluster.pods_of(name, 4)?;
        let scheduled = pods
            .iter()
            .flat_map(|pod| items(&pod["status"]["conditions"]))
            .filter(|condition| condition["type"] == "PodScheduled");
        starts.push(BTreeSet::from_iter(scheduled.map(|condition| text(&condition["lastTransitionTime"]).to_owned())));
    }
    starts.sort();
    holds!(starts[0].last() < starts[1].first(), "the Jobs did not start one after the other: {starts:?}")
}

fn submit_gang(cluster: &Cluster, gang: &str, size: usize, class: &str) -> Result<()> {
    for member in 0..size {
        cluster.submit_with(&format!("{gang}-{member}"), &whole(1), |pod| {
            join(pod, gang, size);
            pod["spec"]["priorityClassName"] = class.into();
        })?;
    }
    Ok(())
}

/// In each round an urgent gang of two evicts a gang of two, beside a more important pod. Each stalled write is a step.
fn the_leader_is_killed_at_each_step_of_a_gang(cluster: &Cluster) -> Result<()> {
    cluster.install(&PREEMPTING)?;
    apply_example(cluster, "priority.yaml")?;
    cluster
        .api
        .create("/apis/scheduling.k8s.io/v1/priorityclasses", &json!({"metadata": {"name": "spared"}, "value": 5}))?;
    cluster.submit_with("spared", &whole(1), |pod| pod["spec"]["priorityClassName"] = "spared".into())?;
    cluster.running("spared")?;
    let ungates = "has(oldObject.spec.schedulingGates) && size(object.spec.?schedulingGates.orValue([])) == 0";
    let ungates_last = format!("{ungates} && request.name == 'low-1'");
    let commit = [
        Write {
            resource: "resourceclaims/status",
            operation: "UPDATE",
            condition: "request.name.startsWith('low-1-')",
        },
        Write { resource: "pods", operation: "UPDATE", condition: ungates },
        Write { resource: "pods", operation: "UPDATE", condition: &ungates_last },
    ];
    let preemption = [
        Write {
            resource: "pods",
            operation: "UPDATE",
            condition: "'tessera.dev/gang-evicted' in object.metadata.annotations",
        },
        Write {
            resource: "pods/eviction",
            operation: "CREATE",
            condition: "!request.dryRun && request.name == 'low-0'",
        },
        Write {
            resource: "pods/eviction",
            operation: "CREATE",
            condition: "!request.dryRun && request.name == 'low-1'",
        },
    ];
    for (of_commit, of_preemption) in commit.iter().zip(&preemption) {
        cluster.stall(of_commit, || submit_gang(cluster, "low", 2, ""), || cluster.kill_leader())?;
        for name in ["low-0", "low-1"] {
            cluster.running(name)?;
        }
        cluster.wait_until_serving()?;

        cluster.stall(of_preemption, || submit_gang(cluster, "high", 2, "urgent"), || cluster.kill_leader())?;
        for name in ["high-0", "high-1"] {
            cluster.running(name)?;
        }
        for name in ["low-0", "low-1"] {
            cluster.gone(name)?;
        }
        ensure!(is_ready(&cluster.pod("spared")?), "a needless victim after {}", of_preemption.condition);
        cluster.delete_all(&format!("{}?labelSelector={LABEL_GANG}", collection("pods", "")))?;
        cluster.delete_all(&collection("resourceclaimtemplates", ""))?;
        cluster.wait_until_serving()?;
    }
    cluster.api.delete("/apis/scheduling.k8s.io/v1/priorityclasses/spared")
}

fn wait_for_placeholders(cluster: &Cluster, count: usize) -> Result<()> {
    let query = format!("/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={LABEL_PLACEHOLDER}");
    eventually(&format!("{count} placeholders"), || {
        let pods = cluster.api.list(&query)?;
        let is_refused = |pod: &Value| {
            items(&pod["status"]["conditions"]).iter().any(|condition| condition["reason"] == "Unschedulable")
        };
        holds!(pods.len() == count && pods.iter().all(is_refused), "{pods:?}")
    })
}

/// One member has its NIC in a claim of its own, one in that of its GPUs, and one has no claim.
fn a_gang_with_nics_starts_whole_in_one_clique(cluster: &Cluster) -> Result<()> {
    let clique_of_node = || {
        let mut node = cluster.api.get(&format!("/api/v1/nodes/{}", cluster.node()))?;
        anyhow::Ok(node["metadata"]["labels"][LABEL_CLIQUE].take())
    };
    ensure!(clique_of_node()?.is_null());
    Local::find(&cluster.machine)?.join_clique(7)?;
    eventually("the clique's label", || holds!(clique_of_node()? == "7e55e7a0-0000-4000-8000-00000000000f.7"))?;

    hollow::add_copies(cluster, 0..3)?;
    for (node, clique) in [("hollow-0", "a"), ("hollow-1", "b"), ("hollow-2", "b")] {
        cluster
            .api
            .patch(&format!("/api/v1/nodes/{node}"), &json!({"metadata": {"labels": {LABEL_CLIQUE: clique}}}))?;
    }
    nics::with_class(cluster, || {
        nics::publish(cluster, "hollow-0", &[400])?;
        nics::publish(cluster, "hollow-1", &[400])?;
        cluster.template("gpus", &whole(2))?;
        cluster.template("nic", &json!({"requests": [nics::request(1, 400)]}))?;
        cluster.template("both", &json!({"requests": [whole(2)["requests"][0], nics::request(1, 400)]}))?;
        let apart = json!([{"name": "gpu", "resourceClaimTemplateName": "gpus"}, {"name": "nic", "resourceClaimTemplateName": "nic"}]);
        for mut member in [pod("apart", apart), pod_of("together", "both"), pod("launcher", Value::Null)] {
            join(&mut member, "g", 3);
            member["metadata"]["annotations"][ANNOTATION_SAME] = LABEL_CLIQUE.into();
            member["spec"]["nodeSelector"] = hollow::selector();
            member["spec"]["terminationGracePeriodSeconds"] = 0.into();
            cluster.api.create(&collection("pods", ""), &member)?;
        }
        cluster.says("gpu why launcher", &["Gang g starts only with 3 pods", "there is room for 1 of the 3"])?;
        for name in ["apart", "together"] {
            holds_nothing(cluster, name)?;
        }
        nics::publish(cluster, "hollow-2", &[400])?;
        let nodes = BTreeSet::from([cluster.bound("apart")?, cluster.bound("together")?, cluster.bound("launcher")?]);
        ensure!(nodes.iter().eq(["hollow-1", "hollow-2"]), "{nodes:?}");
        cluster.clear()
    })?;
    cluster.set_gpus(&Spec::parse(cluster.node(), "h100:2")?)?;
    eventually("the clique's label to go", || holds!(clique_of_node()?.is_null()))
}

/// The PodGroup's kind is installed while the controller runs.
fn other_projects_groups_are_gangs(cluster: &Cluster) -> Result<()> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let crd = json!({
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {
            "group": "scheduling.volcano.sh",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
        },
    });
    cluster.api.create(CRDS, &crd)?;
    let group = json!({"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "v"}, "spec": {"minMember": 2}});
    eventually("a PodGroup", || {
        cluster.api.create("/apis/scheduling.volcano.sh/v1beta1/namespaces/default/podgroups", &group)
    })?;
    let of_volcano = |pod: &mut Value| pod["metadata"]["annotations"] = json!({"scheduling.k8s.io/group-name": "v"});
    cluster.submit_with("v-0", &whole(1), of_volcano)?;
    cluster.hindered_by("v-0", "GangIncomplete")?;
    let mut without_gpu = pod("v-1", Value::Null);
    of_volcano(&mut without_gpu);
    cluster.api.create(&collection("pods", ""), &without_gpu)?;
    for name in ["v-0", "v-1"] {
        cluster.running(name)?;
    }

    for name in ["k-0", "k-1"] {
        cluster.submit_with(name, &whole(1), |pod| {
            pod["metadata"]["labels"] = json!({"kueue.x-k8s.io/pod-group-name": "k"});
            pod["metadata"]["annotations"] = json!({"kueue.x-k8s.io/pod-group-total-count": "2"});
        })?;
    }
    cluster.hindered_by("k-1", "Gang")?;
    holds_nothing(cluster, "k-0")?;
    wait_for_placeholders(cluster, 1)?;
    cluster.end("v-0")?;
    for name in ["k-0", "k-1"] {
        cluster.running(name)?;
    }
    wait_for_placeholders(cluster, 0)?;
    cluster.api.delete(&format!("{CRDS}/podgroups.scheduling.volcano.sh"))
}
