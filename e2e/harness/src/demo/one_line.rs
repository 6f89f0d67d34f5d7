//! The examples that ask in one line: a Deployment with a volume and a spread, and a Job.

use anyhow::{Context, Result};

use crate::cluster::{Cluster, text};
use crate::workloads::volumes;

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
    volumes::provision_folder(cluster, "models")?;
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
