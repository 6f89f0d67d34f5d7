//! The cluster's GPUs and who has them, read once and put into the controller's own allocator.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_allocator::pod::{NodeFacts, Resources};
use tessera_allocator::policy::Policy;
use tessera_allocator::{Allocator, Catalog};
use tessera_api::device_id::Part;
use tessera_api::gpunode::{Gpu, GpuNode, GpuNodeStatus, why_offline};
use tessera_api::names::LABEL_HEARTBEAT;
use tessera_scheduler::{ReservationRecord, taints_on};

use crate::cluster::{Cluster, list, list_if_allowed};
use crate::holdings::{self, Holding};
use crate::loans::Loans;
use crate::output::warn_once;
use crate::{heartbeats, output, reservations, taint_rules};

pub struct Snapshot {
    pub statuses: BTreeMap<String, GpuNodeStatus>,
    /// By node, without holders and admin access.
    pub holdings: HashMap<String, Vec<Holding>>,
    pub allocator: Allocator,
    pub reservations: Vec<ReservationRecord>,
    pub loans: Loans,
}

/// What each node's plugin reports, by node.
pub async fn statuses(cluster: &Cluster) -> anyhow::Result<BTreeMap<String, GpuNodeStatus>> {
    let named_status = |node: GpuNode| Some((node.name_any(), node.status?));
    let nodes = list(&cluster.all(), ListParams::default(), named_status).await?;
    Ok(nodes.into_iter().collect())
}

pub async fn catalog(cluster: &Cluster) -> anyhow::Result<Catalog> {
    let classes: Vec<DeviceClass> = list(&cluster.all(), ListParams::default(), Some).await?;
    let mut catalog = Catalog::default();
    for class in &classes {
        catalog.set_class(class);
    }
    Ok(catalog)
}

/// A part in a word or two, such as `1g.10gb` or `10Gi 25%`.
pub fn size(gpu: &Gpu, part: Part) -> String {
    match (part, gpu.profile_name(part)) {
        (Part::Share(share), _) if share.compute > 0 => {
            format!("{} {}%", output::memory(share.memory_mib), share.compute)
        }
        (Part::Share(share), _) => output::memory(share.memory_mib),
        (Part::Vfio, _) => "passthrough".into(),
        (_, name) => name.unwrap_or(if part == Part::Whole { "whole" } else { "slice" }).into(),
    }
}

/// A bound pod's node, and what the pod requests of it.
fn requests_on_node(pod: Pod) -> Option<(String, Resources)> {
    let spec = pod.spec?;
    Some((spec.node_name.clone()?, Resources::of_pod(&spec)))
}

/// Marks the held parts as taken. A holder on a GPU that is otherwise free reserves it for a waiting pod.
fn take_parts(node: &mut tessera_allocator::Node, holdings: &[Holding], holders: &[Holding]) {
    for holding in holdings {
        if let Some(gpu) = node.gpu_of(&holding.device) {
            node.take(gpu, holding.part_taken());
        }
    }
    let mut reserved = 0;
    for holder in holders {
        if let Some(gpu) = node.gpu_of(&holder.device)
            && node.usage[gpu].is_free()
        {
            reserved |= 1 << gpu;
        }
    }
    node.saved = reserved;
}

impl Snapshot {
    pub async fn read(cluster: &Cluster) -> anyhow::Result<Snapshot> {
        let claims = cluster.all();
        let nodes = cluster.all();
        let pods = cluster.all();
        let running = ListParams::default().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
        let leases = cluster.within(&cluster.own_namespace);
        let of_plugins = ListParams::default().labels(LABEL_HEARTBEAT);
        let (statuses, holdings, facts, requests, expired, reservations) = tokio::try_join!(
            statuses(cluster),
            holdings::read(&claims),
            list(&nodes, ListParams::default(), |node: Node| Some((node.name_any(), NodeFacts::from(&node)))),
            list(&pods, running, requests_on_node),
            list_if_allowed(&leases, of_plugins, |lease| heartbeats::expired_node(&lease)),
            reservations::read(cluster),
        )?;
        if expired.is_none() {
            warn_once(&format!(
                "you may not list Leases in {}, so this shows neither silent nodes nor for whom GPUs are saved",
                cluster.own_namespace
            ));
        }
        let expired = expired.unwrap_or_default();
        let mut snapshot = Snapshot::of(statuses, holdings, facts.into_iter().collect(), &expired);
        snapshot.reservations = reservations.unwrap_or_default();
        snapshot.loans = Loans::read(cluster).await?.unwrap_or_default();
        for (node, resources) in requests {
            snapshot.allocator.fleet.update(&node, |node| node.requested += resources);
        }
        snapshot.apply_taint_rules(cluster).await?;
        Ok(snapshot)
    }

    async fn apply_taint_rules(&mut self, cluster: &Cluster) -> anyhow::Result<()> {
        let Some(rules) = taint_rules::read(cluster).await? else {
            warn_once("you may not list DeviceTaintRules, so this shows no taints on GPUs");
            return Ok(());
        };
        if rules.is_empty() {
            return Ok(());
        }
        let rules = rules.into_iter().map(|rule| (rule.name_any(), rule)).collect();
        let mut classes = catalog(cluster).await?;
        for name in self.statuses.keys() {
            self.allocator.fleet.update(name, |node| node.set_taints(taints_on(node, &rules, &mut classes)));
        }
        Ok(())
    }

    /// `expired` are the nodes whose heartbeat has expired.
    pub fn of(
        statuses: BTreeMap<String, GpuNodeStatus>,
        all: Vec<Holding>,
        mut facts: HashMap<String, NodeFacts>,
        expired: &[String],
    ) -> Snapshot {
        let mut allocator = Allocator::new(Policy::Tessera);
        let mut holdings: HashMap<String, Vec<Holding>> = HashMap::new();
        for holding in all.into_iter().filter(|holding| !holding.admin) {
            holdings.entry(holding.node.clone()).or_default().push(holding);
        }
        for (name, status) in &statuses {
            let on_node = holdings.entry(name.clone()).or_default();
            let holders = Vec::from_iter(on_node.extract_if(.., |holding| holding.is_holder));
            allocator.fleet.set_gpus(name, status);
            allocator.fleet.update(name, |node| {
                take_parts(node, on_node, &holders);
                let node_facts = facts.remove(name);
                let in_cluster = node_facts.is_some();
                if let Some(node_facts) = node_facts {
                    node.facts = node_facts;
                }
                let withdrawn = if status.is_withdrawn() { Some(status.summary.as_str()) } else { None };
                node.offline =
                    why_offline(in_cluster, withdrawn, expired.contains(name), !status.slices_were_refused());
            });
        }
        Snapshot { statuses, holdings, allocator, reservations: Vec::new(), loans: Loans::default() }
    }
}
