//! The pods of a chaos run: short ones with claims of all kinds, and in a full run also gangs, priorities, teams and loans.

use anyhow::Result;
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tessera_allocator::requests::{share, slice, whole};
use tessera_api::names::{ANNOTATION_GANG_SIZE, LABEL_GANG};

use crate::cluster::Cluster;
use crate::workloads::loans::{DEMAND, NOTEBOOK, agree_to_borrow, agree_to_lend, confine};
use crate::workloads::{GPU_BUDGETS, pod};

/// How the command line of each ordinary pod starts.
pub const PROGRAM: &str = "sleep\x001.0";
/// The same for the process that has the GPU in an owner or a guest.
pub const LOAN_PROGRAM: &str = "gpu-load\0";
/// A label that keeps the gate off a pod.
pub const UNGATED: &str = "chaos-ungated";
/// A label of the pods that must end well.
pub const OWNER: &str = "chaos-owner";
pub const NAMESPACES: [&str; 2] = ["default", "other"];
pub const GPUS: u32 = 12;

/// The templates of a pod's claims, of which it takes the first few. Each list fits on two GPUs.
const SHAPES: [&[&str]; 5] = [
    &["whole", "small", "small"],
    &["small"; 10],
    &["large", "medium", "small", "medium", "small", "small"],
    &["mps"; 12],
    &["time-sliced"; 12],
];

#[derive(Clone, Copy, PartialEq)]
pub enum Mix {
    /// Ordinary pods in one namespace, of which this part skip the gate.
    Plain {
        ungated: f64,
    },
    Full,
}

/// Makes what the pods need.
pub fn prepare(cluster: &Cluster, mix: Mix) -> Result<()> {
    let templates = [
        ("whole", whole(1)),
        ("small", slice("1g.10gb")),
        ("medium", slice("2g.20gb")),
        ("large", slice("3g.40gb")),
        ("mps", share(json!({"memory": "3Gi"}), &[])),
        ("time-sliced", share(json!({"memory": "3Gi", "strategy": "TimeSlicing"}), &[])),
    ];
    for namespace in NAMESPACES {
        for (name, devices) in &templates {
            cluster.template(&format!("{namespace}/{name}"), devices)?;
        }
        if mix == Mix::Full {
            let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
            let spec = json!({"namespaceSelector": selector, "guaranteed": GPUS / 2});
            let metadata = json!({"name": namespace});
            cluster.api.create(
                GPU_BUDGETS,
                &json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuBudget", "metadata": metadata, "spec": spec}),
            )?;
            cluster.allow_guests(namespace, true)?;
        }
    }
    if mix == Mix::Full {
        cluster.api.create(
            "/apis/scheduling.k8s.io/v1/priorityclasses",
            &json!({"metadata": {"name": "urgent"}, "value": 1000}),
        )?;
    }
    Ok(())
}

fn sleeper(namespace: &str, name: &str, templates: &[&str], more_seconds: u32) -> Value {
    let claim = |(index, template)| json!({"name": format!("c{index}"), "resourceClaimTemplateName": template});
    let mut pod = pod(name, Value::from_iter(templates.iter().enumerate().map(claim)));
    pod["metadata"]["namespace"] = namespace.into();
    pod["spec"]["containers"][0]["command"] =
        PROGRAM.split('\0').map(String::from).chain([more_seconds.to_string()]).collect();
    pod["spec"]["restartPolicy"] = "Never".into();
    pod["spec"]["hostNetwork"] = true.into();
    pod
}

/// An ungated pod asks for one whole GPU, which kube-scheduler can allocate too.
fn ordinary(namespace: &str, name: &str, random: &mut StdRng, ungated_part: f64) -> Value {
    if random.random_bool(ungated_part) {
        let mut pod = sleeper(namespace, name, &["whole"], 0);
        pod["metadata"]["labels"][UNGATED] = "true".into();
        return pod;
    }
    let shape = SHAPES[random.random_range(0..SHAPES.len())];
    sleeper(namespace, name, &shape[..random.random_range(shape.len() / 2..=shape.len())], 0)
}

/// It idles, calls CUDA, and ends well only if it then still has its memory.
fn owner(namespace: &str, name: &str) -> Value {
    let mut pod = sleeper(namespace, name, &["whole"], 0);
    confine(&mut pod, "");
    let script = format!(
        "{NOTEBOOK} >/tmp/log & sleep 25; touch {DEMAND}; until grep -q round /tmp/log; do kill -0 $! || exit 1; sleep 0.2; done; \
         grep -q 'round 1 with 2048 MiB' /tmp/log"
    );
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod["metadata"]["labels"][OWNER] = "true".into();
    agree_to_lend(&mut pod);
    pod
}

/// The next pod, or all pods of the next gang.
pub fn next_pods(mix: Mix, name: &str, random: &mut StdRng) -> Vec<Value> {
    if let Mix::Plain { ungated } = mix {
        return vec![ordinary(NAMESPACES[0], name, random, ungated)];
    }
    // The first team asks for more than its guarantee, so that it borrows.
    let namespace = if random.random_bool(0.3) { NAMESPACES[1] } else { NAMESPACES[0] };
    let mut pod = ordinary(namespace, name, random, 0.2);
    match random.random_range(0..100) {
        0..6 => {
            let size = random.random_range(2..=3);
            let member = |number| {
                let mut pod = sleeper(namespace, &format!("{name}-{number}"), &["whole"], 3);
                pod["metadata"]["labels"][LABEL_GANG] = name.into();
                pod["metadata"]["annotations"][ANNOTATION_GANG_SIZE] = size.to_string().into();
                pod
            };
            return (0..size).map(member).collect();
        }
        6..14 => pod["spec"]["priorityClassName"] = "urgent".into(),
        14..20 => pod = sleeper(namespace, name, &["whole"], 20),
        20..26 => pod = owner(namespace, name),
        26..34 => {
            pod = sleeper(namespace, name, &["whole"], 0);
            pod["spec"]["containers"][0]["command"] = json!(["gpu-load", "--memory", "1Gi", "--seconds", "15"]);
            agree_to_borrow(&mut pod, if random.random_bool(0.5) { "suspend" } else { "evict" });
        }
        _ => {}
    }
    vec![pod]
}
