//! `kubectl gpu top`: each pod's use against its allocation, as the nodes' plugins measure it.

mod lending;
mod plugins;
mod smaller;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use tessera_api::activity::Activity;
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::lending::{Participant, Role, Standing, lent_device};

use self::smaller::Smaller;
use crate::cluster::Cluster;
use crate::holdings::{self, Holding};
use crate::loans::Loans;
use crate::output::{GREEN, Output, RED, YELLOW, age, count, duration, memory, paint, table, warn};
use crate::snapshot::{self, size};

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

    fn state(&self) -> Option<String> {
        if self.fault.is_some() {
            return Some(paint(RED, "unhealthy"));
        }
        let usage = match self.activity.as_ref()?.idle_seconds {
            Some(seconds) => paint(YELLOW, format!("idle {}", age(seconds))),
            None => paint(GREEN, "busy"),
        };
        Some(match self.lending.as_ref().map(|pod| (pod.role, pod.standing)) {
            None | Some((Role::Owner, Standing::Running)) => usage,
            Some((Role::Owner, standing)) => format!("{usage}, {standing}"),
            Some((_, Standing::Running)) => format!("guest, {usage}"),
            Some((_, standing)) => format!("guest, {standing}"),
        })
    }

    fn cells(&self, with_namespace: bool, wide: bool) -> Vec<String> {
        let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
        let percent = |number: u32| format!("{number}%");
        let activity = self.activity.as_ref();
        let used = or_dash(activity.map(|activity| memory(activity.memory_mib)));
        let mut cells = Vec::new();
        if with_namespace {
            cells.push(self.namespace.clone());
        }
        cells.extend([
            self.pod.clone(),
            format!("{}/{}", self.node, self.gpu),
            self.size.clone(),
            or_dash(activity.and_then(|activity| activity.utilization).map(percent)),
            format!("{used}/{}", memory(self.allocated_mib)),
            or_dash(activity.map(|activity| memory(activity.peak_memory_mib))),
            or_dash(self.state()),
            self.smaller.as_ref().map(ToString::to_string).unwrap_or_default(),
        ]);
        if wide {
            cells.extend([
                or_dash(activity.and_then(|activity| activity.peak_utilization).map(percent)),
                or_dash(activity.map(|activity| age(activity.watched_seconds))),
                self.device.clone(),
            ]);
        }
        cells
    }
}

/// What the rows are made from.
struct Readings<'a> {
    holdings: &'a [Holding],
    /// By node.
    statuses: &'a BTreeMap<String, GpuNodeStatus>,
    /// By node.
    activity: &'a BTreeMap<String, Vec<Activity>>,
    loans: Option<&'a Loans>,
}

impl Readings<'_> {
    /// The row for one device of one pod, which has `devices` of them in all.
    fn row(&self, holding: &Holding, pod: &String, devices: usize) -> Option<Row> {
        let status = self.statuses.get(&holding.node)?;
        let (position, gpu) = status.gpus.iter().enumerate().find(|(_, gpu)| gpu.name == holding.device.gpu)?;
        let is_of_pod = |activity: &&Activity| {
            activity.namespace == holding.namespace && activity.claim == holding.claim && activity.pod == *pod
        };
        let of_pod = Vec::from_iter(self.activity.get(&holding.node).into_iter().flatten().filter(is_of_pod));
        let activity = of_pod.iter().copied().find(|activity| activity.device == holding.device);
        // The plugin leaves out a device of a shared claim that only the other pods have.
        if activity.is_none() && holding.pods.len() > 1 && gpu.fault().is_none() && !of_pod.is_empty() {
            return None;
        }
        let activity = if gpu.fault().is_none() { activity } else { None };
        let prospect = match self.loans {
            Some(loans) if loans.is_switched_off(&holding.node) => Some(lending::SWITCHED_OFF.into()),
            Some(_) if !holding.is_lent => Some(lending::prospect(holding.device.part, devices, gpu, &status.driver)),
            _ => None,
        };
        // A pod that has held no memory may be failing for lack of it.
        let idle = activity.filter(|activity| activity.idle_seconds.is_some() && activity.peak_memory_mib > 0);
        Some(Row {
            namespace: holding.namespace.clone(),
            pod: pod.clone(),
            node: holding.node.clone(),
            gpu: position,
            device: holding.device_name(),
            lending: self.loans.and_then(|loans| loans.of(holding)).cloned(),
            prospect,
            size: size(gpu, holding.device.part),
            allocated_mib: gpu.memory_of(holding.device.part),
            fault: gpu.fault().map(String::from),
            smaller: idle.and_then(|activity| smaller::than(gpu, activity)),
            activity: activity.cloned(),
        })
    }

    fn rows(&self) -> Vec<Row> {
        let mut devices_of_pod: BTreeMap<(&String, &String), usize> = BTreeMap::new();
        for holding in self.holdings {
            for pod in &holding.pods {
                *devices_of_pod.entry((&holding.namespace, pod)).or_default() += 1;
            }
        }
        let mut rows = Vec::new();
        for holding in self.holdings {
            for pod in &holding.pods {
                rows.extend(self.row(holding, pod, devices_of_pod[&(&holding.namespace, pod)]));
            }
        }
        rows.sort_by_cached_key(|row| (row.namespace.clone(), row.pod.clone(), row.device.clone()));
        rows
    }
}

/// Sums up the idle pods, but for guests. A device that several pods share counts once.
fn idle_summary(rows: &[Row]) -> String {
    let mut pods = BTreeSet::new();
    let mut mib_of_device = BTreeMap::new();
    for row in rows {
        if let Some(activity) = &row.activity
            && activity.idle_seconds.is_some()
            && lent_device(&row.device).is_none()
        {
            pods.insert((&row.namespace, &row.pod));
            mib_of_device.insert((&row.namespace, &activity.claim, &row.device), row.allocated_mib);
        }
    }
    if pods.is_empty() {
        return String::new();
    }
    format!("\nIdle: {} with {} of GPU memory.\n", count(pods.len(), "pod"), memory(mib_of_device.values().sum()))
}

fn text(rows: &[Row], with_namespaces: bool, wide: bool) -> String {
    let mut header = Vec::new();
    if with_namespaces {
        header.push("NAMESPACE");
    }
    header.extend(["POD", "GPU", "PIECE", "USE", "MEMORY", "PEAK", "STATE", "WOULD FIT IN"]);
    if wide {
        header.extend(["PEAK USE", "WATCHED", "DEVICE"]);
    }
    let cells = rows.iter().map(|row| row.cells(with_namespaces, wide));
    table(&header, cells) + &idle_summary(rows) + &lending::text(rows, with_namespaces)
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<()> {
    let claims = cluster.scoped();
    let (mut holdings, statuses, plugins) =
        tokio::try_join!(holdings::read(&claims), snapshot::statuses(cluster), plugins::running(cluster))?;
    let is_wanted = |pod: &String| arguments.pods.is_empty() || arguments.pods.contains(pod);
    holdings.retain(|holding| !holding.admin && holding.pods.iter().any(is_wanted));
    let nodes = BTreeSet::from_iter(holdings.iter().map(|holding| &holding.node));
    let activity = plugins::activity(cluster, plugins, nodes).await?;
    let loans = Loans::read(cluster).await?;
    if loans.is_none() {
        warn(&format!("you may not list Leases in {}, so this shows no loans", cluster.own_namespace));
    }
    let readings = Readings { holdings: &holdings, statuses: &statuses, activity: &activity, loans: loans.as_ref() };
    let mut rows = readings.rows();
    rows.retain(|row| is_wanted(&row.pod));
    rows.retain(|row| arguments.idle.is_none_or(|least| row.idle_seconds() >= Some(least.as_secs())));
    arguments.output.format.show(&serde_json::json!({"items": rows}), |wide| {
        if rows.is_empty() {
            let such = if arguments.idle.is_some() || !arguments.pods.is_empty() { "such " } else { "" };
            return format!("No {such}pod has a GPU in {}.\n", cluster.scope());
        }
        text(&rows, cluster.all_namespaces, wide)
    })
}
