//! `kubectl gpu status`: who has what, and what is free.

mod budgets;
mod layout;
mod lending;
mod render;
mod watch;

use std::collections::BTreeMap;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use tessera_allocator::Node;
use tessera_allocator::capacity::Capacity;
use tessera_api::gpunode::{CHECK_UNCLAIMED, CHECK_UNDESCRIBED, GpuNodeStatus, OCCUPIED};
use tessera_api::lending::Participant;
use tessera_scheduler::ReservationRecord;

use self::budgets::BudgetView;
use self::layout::Column;
use self::lending::LendingView;
use crate::cluster::Cluster;
use crate::holdings::Holding;
use crate::loans::Loans;
use crate::output::{Output, print};
use crate::snapshot::{Snapshot, size};

#[derive(Args)]
#[command(
    after_help = "Many nodes are summed up; name some, or use -o wide, to see their GPUs. With -n, only the GPUs that the namespace uses are shown."
)]
pub struct Arguments {
    /// Show only these nodes
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Keep running, and show the status again whenever it has changed
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Piece {
    device: String,
    r#type: &'static str,
    size: String,
    /// How much of the GPU it is.
    #[serde(serialize_with = "tessera_allocator::capacity::rounded")]
    gpus: f64,
    namespace: String,
    claim: String,
    pods: Vec<String>,
    /// Whether it is a guest's. That counts only for what the owners leave of the GPU.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    lent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    lending: Option<Participant>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GpuView {
    index: usize,
    name: String,
    uuid: String,
    model: String,
    /// `ok`, `saved`, `cordoned`, `occupied`, `tainted`, `excluded`, `offline` or `unhealthy`.
    state: &'static str,
    /// The pod that it is reserved for, as `NAMESPACE/POD`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "savedFor")]
    reserved_for: Option<String>,
    fault: Option<String>,
    capacity: Capacity,
    allocations: Vec<Piece>,
    /// Where the allocations lie, if they are MIG slices.
    #[serde(skip)]
    columns: Option<Vec<Column>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeView {
    name: String,
    driver_version: String,
    cuda_version: String,
    /// Why it takes no new claims.
    offline: Option<String>,
    capacity: Capacity,
    gpus: Vec<GpuView>,
    /// Memory that no claim accounts for, and GPUs that are not listed because they could not be described.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    /// The models of the GPUs that `-n` has left out, one entry for each GPU.
    #[serde(skip)]
    left_out: Vec<String>,
}

impl GpuView {
    fn concerns(&self, namespace: &str) -> bool {
        let reserved_in =
            self.reserved_for.as_deref().and_then(|pod| pod.split_once('/')).map(|(namespace, _)| namespace);
        reserved_in == Some(namespace) || self.allocations.iter().any(|piece| piece.namespace == namespace)
    }
}

#[derive(Default, Serialize)]
struct Report {
    capacity: Capacity,
    models: BTreeMap<String, Capacity>,
    nodes: Vec<NodeView>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    budgets: Vec<BudgetView>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lending: Option<LendingView>,
}

fn gpu_view(
    node: &Node,
    status: &GpuNodeStatus,
    index: usize,
    holdings: &[Holding],
    reservations: &[ReservationRecord],
    loans: &Loans,
) -> GpuView {
    let gpu = &status.gpus[index];
    let capacity = node.capacity_of(index);
    let mut here = Vec::from_iter(holdings.iter().filter(|holding| holding.device.gpu == gpu.name));
    here.sort_by_key(|holding| {
        (holding.is_lent, &holding.namespace, &holding.pods, &holding.claim, holding.device.part)
    });
    let owners = here.iter().filter(|holding| !holding.is_lent);
    let owned: f64 = owners.map(|holding| node.size_of(index, holding.device.part)).sum();
    let piece = |holding: &Holding| Piece {
        device: holding.device_name(),
        r#type: holding.device.part.kind(),
        size: size(gpu, holding.device.part),
        gpus: if holding.is_lent { (1.0 - owned).max(0.0) } else { node.size_of(index, holding.device.part) },
        namespace: holding.namespace.clone(),
        claim: holding.claim.clone(),
        pods: holding.pods.clone(),
        lent: holding.is_lent,
        lending: loans.of(holding).cloned(),
    };
    let reservation = reservations.iter().find(|record| record.node == node.name && record.gpus.contains(&gpu.name));
    let state = if gpu.fault().is_some() {
        "unhealthy"
    } else if gpu.unhealthy.as_deref() == Some(OCCUPIED) {
        "occupied"
    } else if gpu.unhealthy.is_some() {
        "cordoned"
    } else if node.is_tainted(index) {
        "tainted"
    } else if node.offline.is_some() {
        "offline"
    } else if gpu.is_excluded() {
        "excluded"
    } else if reservation.is_some() || node.saved & (1 << index) != 0 {
        "saved"
    } else {
        "ok"
    };
    GpuView {
        index,
        name: gpu.name.clone(),
        uuid: gpu.uuid.clone(),
        model: gpu.product_name.clone(),
        state,
        reserved_for: reservation.map(crate::reservations::pod_of),
        fault: gpu.fault().map(String::from),
        capacity,
        columns: layout::columns(gpu, &Vec::from_iter(here.iter().map(|holding| holding.device.part))),
        allocations: here.into_iter().map(piece).collect(),
    }
}

fn report(snapshot: &Snapshot, only: &[String], namespace: Option<&str>) -> Report {
    let mut report = Report::default();
    for (name, status) in snapshot.statuses.iter().filter(|(name, _)| only.is_empty() || only.contains(name)) {
        let Some(node) = snapshot.allocator.fleet.node(name) else { continue };
        let holdings = snapshot.holdings.get(name).map_or(&[][..], Vec::as_slice);
        let views = (0..node.gpus().len())
            .map(|index| gpu_view(node, status, index, holdings, &snapshot.reservations, &snapshot.loans));
        let (gpus, left_out): (Vec<_>, Vec<_>) =
            views.partition(|gpu| namespace.is_none_or(|namespace| gpu.concerns(namespace)));
        let mut capacity = Capacity::default();
        for gpu in &gpus {
            capacity += gpu.capacity;
            *report.models.entry(gpu.model.clone()).or_default() += gpu.capacity;
        }
        report.capacity += capacity;
        if namespace.is_none() || !gpus.is_empty() {
            let noted =
                status.checks.iter().filter(|check| [CHECK_UNCLAIMED, CHECK_UNDESCRIBED].contains(&&*check.name));
            report.nodes.push(NodeView {
                notes: noted.map(|check| check.message.clone()).collect(),
                name: name.clone(),
                driver_version: status.driver.version.clone(),
                cuda_version: status.driver.cuda_version.clone(),
                offline: node.offline.clone(),
                capacity,
                gpus,
                left_out: left_out.into_iter().map(|gpu| gpu.model).collect(),
            });
        }
    }
    let is_shown = |name: &String| report.nodes.iter().any(|node| node.name == *name);
    report.lending =
        LendingView::of(snapshot.loans.0.iter().filter(|(name, _)| is_shown(name)).map(|(_, loans)| loans));
    report
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<()> {
    if arguments.watch {
        watch::run(arguments.output.format, async || read(cluster, arguments).await).await
    } else {
        print(&read(cluster, arguments).await?)
    }
}

/// The status now, as it is to be printed.
async fn read(cluster: &Cluster, arguments: &Arguments) -> anyhow::Result<String> {
    let snapshot = Snapshot::read(cluster).await?;
    for name in &arguments.nodes {
        ensure!(snapshot.statuses.contains_key(name), "there is no GPU node {name}; see `kubectl get gpunodes`");
    }
    let mut report = report(&snapshot, &arguments.nodes, cluster.named_namespace.then_some(&cluster.namespace));
    report.budgets = budgets::read(cluster).await?;
    arguments.output.format.render(&report, |wide| {
        let gpus = if !report.nodes.is_empty() {
            render::report(&report, wide, !arguments.nodes.is_empty())
        } else if cluster.named_namespace {
            format!("No pod of {} has a GPU.\n", cluster.scope())
        } else {
            "No node reports GPUs. Run `kubectl gpu doctor`.\n".into()
        };
        gpus + &report.lending.as_ref().map(LendingView::text).unwrap_or_default() + &budgets::text(&report.budgets)
    })
}

#[cfg(test)]
mod tests {
    use tessera_allocator::pod::{NodeFacts, Resources};
    use tessera_api::device_id::Part;
    use tessera_api::fixtures::h100_node;

    use super::*;
    use crate::reservations::tests::record;

    /// A node with eight H100s, on whose first GPU namespace `a` has these parts.
    fn with_parts(parts: &[Part]) -> Snapshot {
        let status = h100_node("n", 8);
        let holding = |part: &Part| Holding {
            is_lent: false,
            node: "n".into(),
            device: status.gpus[0].device_id(*part),
            namespace: "a".into(),
            claim: "claim".into(),
            pods: vec!["pod".into()],
            is_holder: false,
            admin: false,
        };
        let holdings = parts.iter().map(holding).collect();
        let allocatable = Resources { cpu_millis: 8000, memory_bytes: 1 << 40, pods: 9 };
        let facts = NodeFacts { allocatable, ..Default::default() };
        Snapshot::of([("n".into(), status)].into(), holdings, [("n".into(), facts)].into(), &[])
    }

    fn drawn(snapshot: &Snapshot, namespace: Option<&str>) -> String {
        anstream::adapter::strip_str(&render::report(&report(snapshot, &[], namespace), false, false)).to_string()
    }

    #[test]
    fn slices_are_drawn_where_they_lie() {
        let slice = |profile, start| Part::Slice { profile, start };
        for (parts, bar) in [
            (vec![slice(19, 1), slice(19, 5)], "[....aaaa............bbbb....]"),
            (vec![slice(9, 0)], "[aaaaaaaaaaaa~~~~............]"),
            (vec![slice(9, 4)], "[................aaaaaaaaaaaa]"),
            (vec![slice(5, 0), slice(14, 4)], "[aaaaaaaaaaaaaaaabbbbbbbb....]"),
        ] {
            let text = drawn(&with_parts(&parts), None);
            assert!(text.contains(bar), "{text}");
        }
    }

    #[test]
    fn a_namespace_sees_how_many_of_the_gpus_are_shown() {
        let snapshot = with_parts(&[Part::Whole]);
        assert!(drawn(&snapshot, Some("a")).starts_with("n: 1 of 8 x NVIDIA H100"));
        assert!(drawn(&snapshot, None).starts_with("n: 8 x NVIDIA H100"));
    }

    #[test]
    fn reserved_gpus_name_their_pod() {
        let mut snapshot = with_parts(&[Part::Whole]);
        let gpus = &snapshot.statuses["n"].gpus;
        let names = [gpus[0].name.as_str(), gpus[1].name.as_str()];
        snapshot.reservations = vec![record("n", &names, "b/large"), record("other", &[&gpus[2].name], "b/far")];
        let text = drawn(&snapshot, Some("b"));
        assert!(text.starts_with("n: 2 of 8") && !text.contains("b/far"), "{text}");
        assert_eq!(text.matches("saved for b/large").count(), 2, "{text}");
    }

    #[test]
    fn a_thousand_nodes_fit_on_a_screen_and_the_sick_one_is_there() {
        let names = || (0..1000).map(|number| format!("node-{number:03}"));
        let mut statuses = BTreeMap::from_iter(names().map(|name| (name.clone(), h100_node(&name, 8))));
        statuses.get_mut("node-777").unwrap().gpus[3].unhealthy = Some("XID 79".into());
        let facts = NodeFacts {
            allocatable: Resources { cpu_millis: 8000, memory_bytes: 1 << 40, pods: 9 },
            ..Default::default()
        };
        let snapshot = Snapshot::of(statuses, Vec::new(), names().map(|name| (name, facts.clone())).collect(), &[]);
        let text =
            anstream::adapter::strip_str(&render::report(&report(&snapshot, &[], None), false, false)).to_string();
        assert!(text.lines().count() <= 40 && text.lines().all(|line| line.len() <= 120), "{text}");
        assert!(text.lines().nth(1).unwrap().contains("node-777  ...!....") && text.contains("7999"), "{text}");
    }
}
