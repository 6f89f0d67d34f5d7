//! What pods say to HAMi, KAI and Volcano, and what Kubernetes itself does with `nvidia.com/gpu`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Scenario, scenario};
use crate::cluster::Cluster;
use crate::workloads::{self, collection};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(other_stacks_annotations_are_obeyed_or_named, "h100:1,t4:1"),
        scenario!(a_limit_range_holds_and_a_pod_can_be_applied_again, "h100:4"),
    ]
}

fn pod(cluster: &Cluster, name: &str, annotations: Value, limits: Value) -> Value {
    let mut pod = workloads::pod(name, Value::Null);
    pod["metadata"]["annotations"] = annotations;
    pod["spec"]["containers"][0]["resources"] = json!({"limits": limits});
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    pod
}

fn other_stacks_annotations_are_obeyed_or_named(cluster: &Cluster) -> Result<()> {
    for (key, value) in [
        ("nvidia.com/nouse-gputype", "T4"),
        ("tessera.dev/gpu-model", "H100"),
        ("tessera.dev/placement", "spread"),
        ("tessera.dev/opportunistic", "evict"),
    ] {
        let early = pod(cluster, "early", json!({key: value}), json!({"nvidia.com/gpu": 1}));
        let said = cluster.answer_for_pod("apply --dry-run=server", early)?;
        ensure!(said.contains("label the namespace tessera.dev/translate"), "{key}: {said}");
    }

    cluster.translate("default", true)?;
    let h100 = cluster.gpu_node(cluster.node())?["gpus"][0]["uuid"].take();
    let share = json!({"nvidia.com/gpumem": 2000});
    // Packing alone would put them all on the T4.
    for (name, annotations, limits, expected) in [
        ("packed", json!({}), &share, ["T4", "\n2000"]),
        ("refuses-t4", json!({"nvidia.com/nouse-gputype": "T4"}), &share, ["H100", "\n2000"]),
        ("refuses-h100", json!({"nvidia.com/nouse-gpuuuid": h100}), &share, ["T4", "\n2000"]),
        ("names-h100", json!({"nvidia.com/use-gpuuuid": h100}), &share, ["H100", "\n2000"]),
        ("kai", json!({"gpu-memory": "3000", "nvidia.com/use-gputype": "H100"}), &json!({}), ["H100", "\n3000"]),
    ] {
        let said = cluster.answer_for_pod("apply", pod(cluster, name, annotations, limits.clone()))?;
        cluster.running(name)?;
        let seen = cluster.exec(
            name,
            "",
            "nvidia-smi -L; nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits",
        )?;
        ensure!(
            expected.iter().all(|words| seen.contains(words)) && !said.contains("Warning"),
            "{name} sees {seen}; {said}"
        );
    }

    let volcano =
        pod(cluster, "volcano", json!({}), json!({"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 2000}));
    for command in ["apply", "gpu lint"] {
        let said = cluster.answer_for_pod(command, volcano.clone())?;
        ensure!(said.contains("not translated; write nvidia.com/gpumem"), "{command}: {said}");
    }
    cluster.says("gpu why", &["default/volcano", "write nvidia.com/gpumem"])?;

    let said = cluster.answer_for_pod(
        "apply",
        pod(cluster, "none", json!({}), json!({"nvidia.com/gpu": 0, "nvidia.com/gpumem": 2000})),
    )?;
    ensure!(said.contains("the container gets no GPU"), "{said}");
    cluster.running("none")?;
    Ok(())
}

fn a_limit_range_holds_and_a_pod_can_be_applied_again(cluster: &Cluster) -> Result<()> {
    cluster.translate("default", true)?;
    let mut asking = pod(cluster, "asking", json!({"tessera.dev/cuda-version": "12.4"}), json!({"nvidia.com/gpu": 1}));
    asking["spec"]["tolerations"] = json!([{"key": "team", "operator": "Exists"}]);
    let linux = json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]});
    asking["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
        json!({"nodeSelectorTerms": [linux]});
    let mut one_line = asking.clone();
    one_line["metadata"] = json!({"name": "one-line", "annotations": {"tessera.dev/gpu": "1Gi"}});
    one_line["spec"]["containers"][0]["resources"] = json!({});
    for manifest in [&asking, &one_line] {
        for command in ["apply", "apply", "apply --server-side --force-conflicts"] {
            let said = cluster.answer_for_pod(command, manifest.clone())?;
            ensure!(!said.contains("[exit"), "{command}: {said}");
        }
    }
    asking["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 2.into();
    ensure!(cluster.answer_for_pod("apply", asking)?.contains("pod updates may not change"));
    ensure!(cluster.sees("asking")?.len() == 1);

    // The maximum is also the default.
    let ranges = "/api/v1/namespaces/default/limitranges";
    let spec = json!({"limits": [{"type": "Container", "max": {"nvidia.com/gpu": 1}}]});
    cluster.api.create(ranges, &json!({"metadata": {"name": "one"}, "spec": spec}))?;
    let create =
        |name: &str, limits| cluster.api.create(&collection("pods", name), &pod(cluster, name, json!({}), limits));
    let refused = create("over", json!({"nvidia.com/gpu": 2}));
    let within = create("within", json!({"nvidia.com/gpu": 1})).and_then(|_| create("default", json!({})));
    cluster.api.delete(ranges)?;
    within?;
    ensure!(
        refused.as_ref().is_err_and(|error| format!("{error:#}").contains("LimitRange one allows 1")),
        "{refused:?}"
    );
    holds!(cluster.sees("within")?.len() == 1 && cluster.sees("default")?.len() == 1)
}
