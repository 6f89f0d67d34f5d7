//! The examples that ask in one line: a Deployment with a volume and a spread, and a Job.

use anyhow::{Context, Result};
use serde_json::json;

use crate::cluster::{Cluster, text};
use crate::workloads::{path, volumes};

pub const FOLDER: &str = "deploy/examples/one-line";

/// Where a pod went.
#[derive(Debug)]
pub struct Placed {
    pub name: String,
    /// Its `tessera.dev/gpu`.
    pub request: String,
    pub node: String,
    /// The lines of its `nvidia-smi -L`.
    pub gpus: Vec<String>,
}

/// A real cluster would have a provisioner of shared storage. Here a folder of each node stands in.
fn supply_volume(cluster: &Cluster, claim: &str) -> Result<()> {
    let folder = json!({"hostPath": {"path": format!("/var/lib/demo/{claim}"), "type": "DirectoryOrCreate"}});
    volumes::provision(cluster, &cluster.api.get(&path("persistentvolumeclaims", claim))?, folder)
}

fn placed(cluster: &Cluster, name: &str) -> Result<Placed> {
    let log = cluster.logged(name, "UUID")?;
    let pod = cluster.pod(name)?;
    Ok(Placed {
        name: name.into(),
        request: text(&pod["metadata"]["annotations"]["tessera.dev/gpu"]).into(),
        node: text(&pod["spec"]["nodeName"]).into(),
        gpus: log.lines().map(|line| line.trim().into()).collect(),
    })
}

/// Applies them, and waits until the Deployment runs and the Job is complete.
pub fn run(cluster: &Cluster) -> Result<Vec<Placed>> {
    cluster.kubectl(&["apply", "-f", &cluster.machine.repo.join(FOLDER).to_string_lossy()])?;
    supply_volume(cluster, "models")?;
    let mut pods = Vec::new();
    for pod in [cluster.pods_of("chat", 2)?, cluster.pods_of("evaluate", 1)?].concat() {
        pods.push(placed(cluster, text(&pod["metadata"]["name"]))?);
    }
    for (workload, condition) in [("deployment/chat", "Available"), ("job/evaluate", "Complete")] {
        cluster
            .kubectl(&["wait", workload, &format!("--for=condition={condition}"), "--timeout=150s"])
            .with_context(|| format!("waiting for {workload}"))?;
    }
    Ok(pods)
}
