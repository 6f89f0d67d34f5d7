//! Checks Kubernetes itself, and that the chart's parts are there and running.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::PodSpec;
use tessera_allocator::Catalog;
use tessera_api::gpunode::Check;
use tessera_api::names::{CLASSES, CONTROLLER, PLUGIN};

use crate::cluster::{Cluster, code, said};
use crate::snapshot;

/// The feature gates that change what Tessera does. It needs none.
const GATES: [&str; 5] = [
    "DRAPartitionableDevices",
    "DRADeviceTaints",
    "DRAConsumableCapacity",
    "DRAExtendedResource",
    "ResourceHealthStatus",
];

async fn api_server_metrics(cluster: &Cluster) -> anyhow::Result<String> {
    let request = http::Request::get("/metrics").body(Vec::new())?;
    match cluster.client.request_text(request).await {
        Err(error) if code(&error) == Some(403) => anyhow::bail!("you may not read /metrics"),
        answer => answer.map_err(said),
    }
}

async fn features(cluster: &Cluster) -> Check {
    let metrics = match api_server_metrics(cluster).await {
        Ok(metrics) => metrics,
        Err(error) => return Check::ok("features", format!("not known, since {error}; Tessera needs no gate")),
    };
    let enabled = Vec::from_iter(
        metrics.lines().filter(|line| line.starts_with("kubernetes_feature_enabled") && line.ends_with(" 1")),
    );
    let is_on = |gate: &&str| enabled.iter().any(|line| line.contains(&format!("\"{gate}\"")));
    let on = Vec::from_iter(GATES.into_iter().filter(is_on));
    if on.is_empty() {
        Check::ok("features", "no optional DRA gate is on, and none is needed")
    } else {
        Check::ok("features", format!("on: {}", on.join(", ")))
    }
}

fn controller(deployment: Option<Deployment>, namespace: &str) -> Check {
    let wanted = deployment.as_ref().and_then(|deployment| deployment.spec.replicas).unwrap_or(0);
    let ready = deployment.and_then(|deployment| deployment.status?.ready_replicas).unwrap_or(0);
    let message = format!("{ready} of {wanted} replicas are ready");
    let fix = format!("see `kubectl -n {namespace} describe pods -l app.kubernetes.io/name={CONTROLLER}`");
    if wanted == 0 {
        Check::warning(
            "controller",
            "it is off, so there are no shares and no explanations",
            "set the Helm value controller.replicas to 2",
        )
    } else if ready == 0 {
        Check::error("controller", message, fix)
    } else if ready < wanted {
        Check::warning("controller", message, fix)
    } else {
        Check::ok("controller", message)
    }
}

fn plugin(set: &DaemonSet, namespace: &str) -> Check {
    let status = set.status.clone().unwrap_or_default();
    let message = format!("{} of {} pods are ready", status.number_ready, status.desired_number_scheduled);
    if status.desired_number_scheduled == 0 {
        Check::error(
            "plugin",
            "it is meant for no node",
            "widen the Helm values kubeletPlugin.nodeSelector and kubeletPlugin.tolerations",
        )
    } else if status.current_number_scheduled == 0 {
        Check::error(
            "plugin",
            "it has no pods",
            format!(
                "run `kubectl label namespace {namespace} pod-security.kubernetes.io/enforce=privileged`, or see its DaemonSet's events"
            ),
        )
    } else if status.number_ready < status.desired_number_scheduled {
        Check::warning(
            "plugin",
            message,
            format!("see `kubectl -n {namespace} describe pods -l app.kubernetes.io/name={PLUGIN}`"),
        )
    } else {
        Check::ok("plugin", message)
    }
}

fn classes(catalog: &Catalog) -> Check {
    let is_missing = |name: &&str| catalog.class_names().all(|existing| existing != *name);
    let missing = Vec::from_iter(CLASSES.iter().map(|(name, _)| *name).filter(is_missing));
    if missing.is_empty() {
        return Check::ok("classes", format!("all {} DeviceClasses exist", CLASSES.len()));
    }
    Check::warning(
        "classes",
        format!("missing: {}", missing.join(", ")),
        "run `helm upgrade` with your values, which makes them again",
    )
}

/// The specs of Tessera's pods.
pub struct Installed {
    pub plugin: PodSpec,
    /// None if it is turned off.
    pub controller: Option<PodSpec>,
}

pub async fn check(cluster: &Cluster) -> anyhow::Result<(Vec<Check>, Option<Installed>)> {
    let version = cluster.client.apiserver_version().await.map_err(said)?;
    let namespace = &cluster.own_namespace;
    if let Err(error) = cluster.client.list_api_group_resources("resource.k8s.io/v1").await {
        if code(&error) != Some(404) {
            return Err(said(error));
        }
        return Ok((
            vec![Check::error(
                "version",
                format!("Kubernetes {} has no resource.k8s.io/v1", version.git_version),
                "upgrade to 1.34 or later",
            )],
            None,
        ));
    }
    let mut checks = vec![Check::ok("version", format!("Kubernetes {}", version.git_version)), features(cluster).await];
    let Some(set) = cluster.within::<DaemonSet>(namespace).get_opt(PLUGIN).await.map_err(said)? else {
        checks.push(Check::error(
            "plugin",
            format!("Tessera is not installed in namespace {namespace}"),
            "install the chart, or pass --tessera-namespace",
        ));
        return Ok((checks, None));
    };
    let deployment = cluster.within::<Deployment>(namespace).get_opt(CONTROLLER).await.map_err(said)?;
    checks.push(controller(deployment.clone(), namespace));
    checks.push(plugin(&set, namespace));
    checks.push(classes(&snapshot::catalog(cluster).await?));
    let controller = deployment
        .filter(|deployment| deployment.spec.replicas != Some(0))
        .and_then(|deployment| deployment.spec.template.spec);
    Ok((checks, set.spec.template.spec.map(|plugin| Installed { plugin, controller })))
}
