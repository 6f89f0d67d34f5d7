//! The cluster's GPUs and who has them, read once and put into the controller's own allocator.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use tessera_allocator::pod::{NodeFacts, Resources};
use tessera_allocator::policy::Policy;
use tessera_allocator::{Allocator, Catalog};
use tessera_api::device_id::{DeviceId, Part};
use tessera_api::gpunode::{Gpu, GpuNode, GpuNodeStatus, why_offline};
use tessera_api::lending::{lent_device, lent_name};
use tessera_api::names::{DRIVER, LABEL_HEARTBEAT, LABEL_HOLDER};
use tessera_scheduler::{ReservationRecord, taints_on};

use crate::cluster::{Cluster, list, list_if_allowed};
use crate::loans::Loans;
use crate::{output, reservations, taint_rules};

/// Well over the controller's own limit, since this machine's clock may be off.
const SILENT_SECONDS: i64 = 120;

/// One device of one claim.
#[derive(Clone, Debug)]
pub struct Holding {
    pub node: String,
    pub device: DeviceId,
    pub namespace: String,
    pub claim: String,
    pub pods: Vec<String>,
    /// Whether the claim is a holder of Tessera's own.
    pub is_holder: bool,
    pub admin: bool,
    /// Whether the claim is a guest's.
    pub is_lent: bool,
}

impl Holding {
    /// As the allocation has it.
    pub fn device_name(&self) -> String {
        if self.is_lent { lent_name(&self.device) } else { self.device.to_string() }
    }

    /// A guest keeps all others off its GPU, whatever it has asked for.
    fn part_taken(&self) -> Part {
        if self.is_lent { Part::Whole } else { self.device.part }
    }
}

pub struct Snapshot {
    pub statuses: BTreeMap<String, GpuNodeStatus>,
    /// By node, without holders and admin access.
    pub holdings: HashMap<String, Vec<Holding>>,
    pub allocator: Allocator,
    pub reservations: Vec<ReservationRecord>,
    pub loans: Loans,
}

/// Tessera's devices in a claim.
pub fn held(claim: &ResourceClaim) -> Vec<Holding> {
    let status = claim.status.clone().unwrap_or_default();
    let pods =
        Vec::from_iter(status.reserved_for.into_iter().flatten().filter(|it| it.resource == "pods").map(|it| it.name));
    let results =
        status.allocation.and_then(|it| it.devices?.results).into_iter().flatten().filter(|it| it.driver == DRIVER);
    let holding = |result: k8s_openapi::api::resource::v1::DeviceRequestAllocationResult| {
        let lent = lent_device(&result.device);
        Some(Holding {
            is_lent: lent.is_some(),
            device: lent.or_else(|| result.device.parse().ok())?,
            node: result.pool,
            namespace: claim.namespace()?,
            claim: claim.name_any(),
            pods: pods.clone(),
            is_holder: claim.labels().contains_key(LABEL_HOLDER) && pods.is_empty(),
            admin: result.admin_access == Some(true),
        })
    };
    results.filter_map(holding).collect()
}

pub async fn holdings(claims: &Api<ResourceClaim>) -> anyhow::Result<Vec<Holding>> {
    Ok(list(claims, ListParams::default(), |claim| Some(held(&claim))).await?.concat())
}

pub async fn statuses(cluster: &Cluster) -> anyhow::Result<BTreeMap<String, GpuNodeStatus>> {
    let nodes = list(&cluster.all(), ListParams::default(), |it: GpuNode| Some((it.name_any(), it.status?))).await?;
    Ok(nodes.into_iter().collect())
}

/// The node of a heartbeat that has stopped.
pub fn silent_node(heartbeat: &Lease) -> Option<String> {
    let spec = heartbeat.spec.as_ref()?;
    let now = Timestamp::now().as_second();
    let is_silent = spec.renew_time.as_ref().is_none_or(|time| now - time.0.as_second() > SILENT_SECONDS);
    if is_silent { spec.holder_identity.clone() } else { None }
}

/// The nodes whose plugin has stopped reporting.
pub async fn silent_nodes(cluster: &Cluster) -> anyhow::Result<Vec<String>> {
    let heartbeats = ListParams::default().labels(LABEL_HEARTBEAT);
    list(&cluster.within(&cluster.own_namespace), heartbeats, |lease| silent_node(&lease)).await
}

pub async fn catalog(cluster: &Cluster) -> anyhow::Result<Catalog> {
    let mut catalog = Catalog::default();
    list::<DeviceClass, _>(&cluster.all(), ListParams::default(), Some)
        .await?
        .iter()
        .for_each(|class| catalog.set_class(class));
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

impl Snapshot {
    pub async fn read(cluster: &Cluster) -> anyhow::Result<Snapshot> {
        let (claims, nodes, pods) = (cluster.all(), cluster.all(), cluster.all());
        let running = ListParams::default().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
        let leases = cluster.within(&cluster.own_namespace);
        let (statuses, all, facts, charges, silent, reservations) = tokio::try_join!(
            statuses(cluster),
            holdings(&claims),
            list(&nodes, ListParams::default(), |it: Node| Some((it.name_any(), NodeFacts::from(&it)))),
            list(&pods, running, |it: Pod| it
                .spec
                .and_then(|spec| Some((spec.node_name.clone()?, Resources::of_pod(&spec))))),
            list_if_allowed(&leases, ListParams::default().labels(LABEL_HEARTBEAT), |lease| silent_node(&lease)),
            reservations::read(cluster),
        )?;
        if silent.is_none() {
            eprintln!(
                "warning: you may not list Leases in {}, so this shows neither silent nodes nor for whom GPUs are saved",
                cluster.own_namespace
            );
        }
        let silent = silent.unwrap_or_default();
        let mut snapshot = Snapshot::of(statuses, all, facts.into_iter().collect(), &silent);
        snapshot.reservations = reservations.unwrap_or_default();
        snapshot.loans = Loans::read(cluster).await?.unwrap_or_default();
        for (node, resources) in charges {
            snapshot.allocator.fleet.update(&node, |node| node.requested += resources);
        }
        snapshot.apply_taint_rules(cluster).await?;
        Ok(snapshot)
    }

    async fn apply_taint_rules(&mut self, cluster: &Cluster) -> anyhow::Result<()> {
        let Some(rules) = taint_rules::read(cluster).await? else {
            eprintln!("warning: you may not list DeviceTaintRules, so this shows no taints on GPUs");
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

    pub fn of(
        statuses: BTreeMap<String, GpuNodeStatus>,
        all: Vec<Holding>,
        mut facts: HashMap<String, NodeFacts>,
        silent: &[String],
    ) -> Snapshot {
        let (mut allocator, mut holdings) = (Allocator::new(Policy::Tessera), HashMap::<String, Vec<Holding>>::new());
        all.into_iter().filter(|it| !it.admin).for_each(|it| holdings.entry(it.node.clone()).or_default().push(it));
        for (name, status) in &statuses {
            let here = holdings.entry(name.clone()).or_default();
            let holders = Vec::from_iter(here.extract_if(.., |it| it.is_holder));
            allocator.fleet.set_gpus(name, status);
            allocator.fleet.update(name, |node| {
                here.iter()
                    .for_each(|it| node.gpu_of(&it.device).into_iter().for_each(|gpu| node.take(gpu, it.part_taken())));
                // A holder on a GPU with no piece keeps it for a waiting pod.
                node.saved = holders
                    .iter()
                    .filter_map(|it| node.gpu_of(&it.device))
                    .filter(|&gpu| node.usage[gpu].is_free())
                    .fold(0, |set, gpu| set | 1 << gpu);
                let in_cluster = facts.remove(name).map(|it| node.facts = it).is_some();
                let withdrawn = status.is_withdrawn().then_some(&*status.summary);
                node.offline = why_offline(in_cluster, withdrawn, silent.contains(name), !status.slices_were_refused());
            });
        }
        Snapshot { statuses, holdings, allocator, reservations: Vec::new(), loans: Loans::default() }
    }
}
