//! `kubectl gpu top`: each pod's use against its allocation, as the nodes' plugins measure it.

mod lending;
mod smaller;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;
use tessera_api::activity::{self, Activity};
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::lending::{Participant, Role, Standing, lent_device};
use tessera_api::names::{METRICS_HEADER, METRICS_SECRET, PLUGIN};

use self::smaller::Smaller;
use crate::cluster::{Cluster, list, said};
use crate::loans::Loans;
use crate::output::{GREEN, Output, RED, YELLOW, age, count, duration, memory, paint, plain, table};
use crate::snapshot::{self, Holding, size};

const AT_ONCE: usize = 32;
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Arguments {
    /// Show only these pods
    #[arg(value_name = "POD")]
    pods: Vec<String>,
    /// Show only pods that are idle, for at least this long if a time is given
    #[arg(long, value_name = "TIME", value_parser = duration, num_args = 0..=1, default_missing_value = "0")]
    idle: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: String,
    pod: String,
    node: String,
    /// The GPU's position on the node.
    gpu: usize,
    device: String,
    size: String,
    #[serde(rename = "allocatedMiB")]
    allocated_mib: u32,
    /// What is wrong with the GPU.
    fault: Option<String>,
    /// Absent for a virtual machine, a pod that has not started, a GPU with a fault, or a node that did not answer.
    activity: Option<Activity>,
    /// For an idle pod, what would have covered its peak.
    smaller: Option<Smaller>,
    /// For an owner that has agreed to lend its GPU, and for a guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    lending: Option<Participant>,
    /// For any other pod, whether it could lend its GPU.
    #[serde(skip)]
    prospect: Option<String>,
}

impl Row {
    fn idle_seconds(&self) -> Option<u64> {
        self.activity.as_ref()?.idle_seconds
    }

    fn cells(&self, wide: bool) -> Vec<String> {
        let known =
            |cell: &dyn Fn(&Activity) -> Option<String>| self.activity.as_ref().and_then(cell).unwrap_or("-".into());
        let percent = |it: Option<u32>| it.map(|it| format!("{it}%"));
        let state = |it: &Activity| {
            let own = it.idle_seconds.map_or(paint(GREEN, "busy"), |idle| paint(YELLOW, format!("idle {}", age(idle))));
            Some(match self.lending.as_ref().map(|pod| (pod.role, pod.standing)) {
                None | Some((Role::Owner, Standing::Running)) => own,
                Some((Role::Owner, standing)) => format!("{own}, {standing}"),
                Some((_, Standing::Running)) => format!("guest, {own}"),
                Some((_, standing)) => format!("guest, {standing}"),
            })
        };
        let mut cells = vec![
            self.namespace.clone(),
            self.pod.clone(),
            format!("{}/{}", self.node, self.gpu),
            self.size.clone(),
            known(&|it| percent(it.utilization)),
            format!("{}/{}", known(&|it| Some(memory(it.memory_mib))), memory(self.allocated_mib)),
            known(&|it| Some(memory(it.peak_memory_mib))),
            if self.fault.is_some() { paint(RED, "unhealthy") } else { known(&state) },
            self.smaller.as_ref().map(ToString::to_string).unwrap_or_default(),
        ];
        cells.extend(
            wide.then(|| {
                [
                    known(&|it| percent(it.peak_utilization)),
                    known(&|it| Some(age(it.watched_seconds))),
                    self.device.clone(),
                ]
            })
            .into_iter()
            .flatten(),
        );
        cells
    }
}

fn rows(
    holdings: &[Holding],
    statuses: &BTreeMap<String, GpuNodeStatus>,
    activity: &BTreeMap<String, Vec<Activity>>,
    loans: Option<&Loans>,
) -> Vec<Row> {
    let mut devices: BTreeMap<(&String, &String), usize> = BTreeMap::new();
    for pod in holdings.iter().flat_map(|holding| holding.pods.iter().map(|pod| (&holding.namespace, pod))) {
        *devices.entry(pod).or_default() += 1;
    }
    let row = |it: &Holding, pod: &String| {
        let (position, gpu) =
            statuses.get(&it.node)?.gpus.iter().enumerate().find(|(_, gpu)| gpu.name == it.device.gpu)?;
        let is_of_pod = |own: &&Activity| (&own.namespace, &own.claim, &own.pod) == (&it.namespace, &it.claim, pod);
        let of_pod = || activity.get(&it.node).into_iter().flatten().filter(is_of_pod);
        let activity = of_pod().find(|own| own.device == it.device);
        // The plugin leaves out a device of a shared claim that only the other pods have.
        if activity.is_none() && it.pods.len() > 1 && gpu.fault().is_none() && of_pod().next().is_some() {
            return None;
        }
        let activity = if gpu.fault().is_none() { activity.cloned() } else { None };
        Some(Row {
            namespace: it.namespace.clone(),
            pod: pod.clone(),
            node: it.node.clone(),
            gpu: position,
            device: it.device_name(),
            lending: loans.and_then(|loans| loans.of(it)).cloned(),
            prospect: match loans {
                Some(loans) if loans.is_switched_off(&it.node) => Some(lending::SWITCHED_OFF.into()),
                Some(_) if !it.is_lent => Some(lending::prospect(
                    it.device.part,
                    devices[&(&it.namespace, pod)],
                    gpu,
                    &statuses[&it.node].driver,
                )),
                _ => None,
            },
            size: size(gpu, it.device.part),
            allocated_mib: gpu.memory_of(it.device.part),
            fault: gpu.fault().map(String::from),
            // A pod that has held no memory may be failing for lack of it.
            smaller: activity
                .as_ref()
                .filter(|it| it.idle_seconds.is_some() && it.peak_memory_mib > 0)
                .and_then(|it| smaller::than(gpu, it)),
            activity,
        })
    };
    let mut rows = Vec::from_iter(holdings.iter().flat_map(|it| it.pods.iter().filter_map(move |pod| row(it, pod))));
    rows.sort_by(|a, b| (&a.namespace, &a.pod, &a.device).cmp(&(&b.namespace, &b.pod, &b.device)));
    rows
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

/// Asks a plugin through the API server's proxy.
async fn ask(cluster: &Cluster, plugin: Option<&Pod>, token: Option<&[u8]>) -> anyhow::Result<Vec<Activity>> {
    let plugin = plugin.with_context(|| format!("it has no plugin in namespace {}", cluster.own_namespace))?;
    let mut ports = plugin.spec.iter().flat_map(|spec| &spec.containers).flat_map(|it| it.ports.iter().flatten());
    let port = ports
        .find(|it| it.name.as_deref() == Some("metrics"))
        .context("its plugin has no metrics port")?
        .container_port;
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}:{port}/proxy{}",
        cluster.own_namespace,
        plugin.name_any(),
        activity::PATH
    );
    let mut request = http::Request::get(path);
    if let Some(token) = token {
        request = request.header(METRICS_HEADER, token);
    }
    let answer = tokio::time::timeout(ANSWER_LIMIT, cluster.client.request(request.body(Vec::new())?)).await;
    let answer =
        answer.with_context(|| format!("its plugin does not answer; let the API server reach port {port} of pods"))?;
    answer.map_err(|error| match crate::cluster::code(&error) {
        Some(403) => {
            anyhow::anyhow!("you may not ask its plugin; the Role tessera-top in {} allows that", cluster.own_namespace)
        }
        _ => said(error),
    })
}

fn text(cluster: &Cluster, rows: &[Row], wide: bool) -> String {
    let header = [
        "NAMESPACE",
        "POD",
        "GPU",
        "PIECE",
        "USE",
        "MEMORY",
        "PEAK",
        "STATE",
        "WOULD FIT IN",
        "PEAK USE",
        "WATCHED",
        "DEVICE",
    ];
    let (first, idle) = (usize::from(!cluster.all_namespaces), || {
        rows.iter().filter(|row| row.idle_seconds().is_some() && lent_device(&row.device).is_none())
    });
    let devices = BTreeMap::from_iter(
        idle()
            .filter_map(|row| Some(((&row.namespace, &row.activity.as_ref()?.claim, &row.device), row.allocated_mib))),
    );
    let sum = format!(
        "\nIdle: {} with {} of GPU memory.\n",
        count(BTreeSet::from_iter(idle().map(|row| (&row.namespace, &row.pod))).len(), "pod"),
        memory(devices.values().sum())
    );
    table(&header[first..if wide { 12 } else { 9 }], rows.iter().map(|row| row.cells(wide).split_off(first)))
        + if devices.is_empty() { "" } else { &sum }
        + &lending::text(rows, cluster.all_namespaces)
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<()> {
    let (claims, pods) = (cluster.scoped(), cluster.within(&cluster.own_namespace));
    let of_plugins =
        ListParams::default().labels(&format!("app.kubernetes.io/name={PLUGIN}")).fields("status.phase=Running");
    let by_node = |pod: Pod| Some((pod.spec.as_ref()?.node_name.clone()?, pod));
    let (mut holdings, statuses, plugins) =
        tokio::try_join!(snapshot::holdings(&claims), snapshot::statuses(cluster), list(&pods, of_plugins, by_node))?;
    let is_wanted = |pod: &String| arguments.pods.is_empty() || arguments.pods.contains(pod);
    holdings.retain(|holding| !holding.admin && holding.pods.iter().any(is_wanted));
    let token = token(cluster, &plugins).await?;
    let token = token.as_deref();
    let (plugins, nodes) = (&BTreeMap::from_iter(plugins), BTreeSet::from_iter(holdings.iter().map(|it| &it.node)));
    let asked =
        futures::stream::iter(nodes).map(|node| async move { (node, ask(cluster, plugins.get(node), token).await) });
    let (mut activity, mut failures) = (BTreeMap::new(), Vec::new());
    for (node, answer) in asked.buffered(AT_ONCE).collect::<Vec<_>>().await {
        match answer {
            Ok(answer) => drop(activity.insert(node.clone(), answer)),
            Err(error) => failures.push(format!("node {node}: {error}")),
        }
    }
    if let Some(first) = failures.first() {
        let message = format!("no figures from {}, such as {first}", count(failures.len(), "node"));
        anyhow::ensure!(!activity.is_empty(), message);
        eprintln!("warning: {}", plain(&message));
    }
    let loans = Loans::read(cluster).await?;
    if loans.is_none() {
        eprintln!("warning: you may not list Leases in {}, so this shows no loans", cluster.own_namespace);
    }
    let mut rows = rows(&holdings, &statuses, &activity, loans.as_ref());
    rows.retain(|row| is_wanted(&row.pod));
    rows.retain(|row| arguments.idle.is_none_or(|least| row.idle_seconds() >= Some(least.as_secs())));
    arguments.output.format.show(&serde_json::json!({"items": rows}), |wide| match rows.is_empty() {
        true => format!(
            "No {}pod has a GPU in {}.\n",
            if arguments.idle.is_some() || !arguments.pods.is_empty() { "such " } else { "" },
            cluster.scope()
        ),
        false => text(cluster, &rows, wide),
    })
}
