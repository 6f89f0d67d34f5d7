//! Asks the nodes' plugins what their pods do with their GPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_api::activity::{self, Activity};
use tessera_api::names::{METRICS_HEADER, METRICS_SECRET, PLUGIN};

use crate::cluster::{Cluster, code, list, said};
use crate::output::{count, warn};

const AT_ONCE: usize = 32;
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// The plugins' running pods, each with its node.
pub async fn running(cluster: &Cluster) -> anyhow::Result<Vec<(String, Pod)>> {
    let params =
        ListParams::default().labels(&format!("app.kubernetes.io/name={PLUGIN}")).fields("status.phase=Running");
    let with_node = |pod: Pod| Some((pod.spec.as_ref()?.node_name.clone()?, pod));
    list(&cluster.within(&cluster.own_namespace), params, with_node).await
}

/// The token for the plugins, if they need one.
async fn token(cluster: &Cluster, plugins: &[(String, Pod)]) -> anyhow::Result<Option<Vec<u8>>> {
    let volumes = plugins.iter().flat_map(|(_, pod)| &pod.spec).flat_map(|spec| spec.volumes.iter().flatten());
    if !volumes.flat_map(|volume| &volume.secret).any(|secret| secret.secret_name.as_deref() == Some(METRICS_SECRET)) {
        return Ok(None);
    }
    let secret = cluster.within::<Secret>(&cluster.own_namespace).get(METRICS_SECRET).await.map_err(said);
    let secret = secret.with_context(|| {
        format!("reading the plugins' token, as the Role tessera-top in {} allows", cluster.own_namespace)
    })?;
    Ok(secret.data.and_then(|mut data| data.remove("token")).map(|token| token.0))
}

fn metrics_port(plugin: &Pod) -> Option<i32> {
    let containers = plugin.spec.iter().flat_map(|spec| &spec.containers);
    let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
    ports.find(|port| port.name.as_deref() == Some("metrics")).map(|port| port.container_port)
}

/// Asks a plugin through the API server's proxy.
async fn ask(cluster: &Cluster, plugin: Option<&Pod>, token: Option<&[u8]>) -> anyhow::Result<Vec<Activity>> {
    let namespace = &cluster.own_namespace;
    let plugin = plugin.with_context(|| format!("it has no plugin in namespace {namespace}"))?;
    let port = metrics_port(plugin).context("its plugin has no metrics port")?;
    let path = format!("/api/v1/namespaces/{namespace}/pods/{}:{port}/proxy{}", plugin.name_any(), activity::PATH);
    let mut request = http::Request::get(path);
    if let Some(token) = token {
        request = request.header(METRICS_HEADER, token);
    }
    let answer = tokio::time::timeout(ANSWER_LIMIT, cluster.client.request(request.body(Vec::new())?)).await;
    let answer =
        answer.with_context(|| format!("its plugin does not answer; let the API server reach port {port} of pods"))?;
    answer.map_err(|error| match code(&error) {
        Some(403) => anyhow!("you may not ask its plugin; the Role tessera-top in {namespace} allows that"),
        _ => said(error),
    })
}

/// The answers of these nodes' plugins, by node. It warns if some do not answer, and fails if none does.
pub async fn activity(
    cluster: &Cluster,
    plugins: Vec<(String, Pod)>,
    nodes: BTreeSet<&String>,
) -> anyhow::Result<BTreeMap<String, Vec<Activity>>> {
    let token = token(cluster, &plugins).await?;
    let token = token.as_deref();
    let plugins = &BTreeMap::from_iter(plugins);
    let requests =
        futures::stream::iter(nodes).map(|node| async move { (node, ask(cluster, plugins.get(node), token).await) });
    let mut answers = BTreeMap::new();
    let mut failures = Vec::new();
    for (node, answer) in requests.buffered(AT_ONCE).collect::<Vec<_>>().await {
        match answer {
            Ok(answer) => {
                answers.insert(node.clone(), answer);
            }
            Err(error) => failures.push(format!("node {node}: {error}")),
        }
    }
    if let Some(first) = failures.first() {
        let message = format!("no figures from {}, such as {first}", count(failures.len(), "node"));
        ensure!(!answers.is_empty(), message);
        warn(&message);
    }
    Ok(answers)
}
