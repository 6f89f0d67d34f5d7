//! Tells the cluster what this node has: its `GpuNode`, its ResourceSlices, a heartbeat and a few labels.
//!
//! All are watched or rewritten on a timer, because the kubelet deletes a node's slices whenever it starts.

pub mod heartbeat;
mod node;
mod slices;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{Api, PostParams};
use kube::runtime::reflector::Store;
use kube::runtime::watcher;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tessera_api::devices::is_published;
use tessera_api::gpunode::{Check, GpuNode, GpuNodeSpec, GpuNodeStatus, SLICES_REFUSED, Use};
use tessera_api::names::{ANNOTATION_DRAINED_AT, DRIVER, LABEL_CLIQUE, LABEL_PUBLISHED};
use tessera_api::slices::{Layout, pool};
use tokio::time::{Instant, sleep, timeout};

use crate::host::driver::Root;
use crate::host::loaded_driver::NoDriver;
use crate::host::mps::MpsSupport;
use crate::host::nvml::Observed;
use crate::plugin::Plugin;
use crate::state::cache;
use crate::state::inventory::{self, Entry, Policy};
use crate::state::node_objects::NodeObjects;

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const RESYNC_EVERY: Duration = Duration::from_secs(30);
const PROBE_EVERY: Duration = Duration::from_secs(300);
/// A burst of changes is published as one.
const SETTLE: Duration = Duration::from_millis(200);

/// A cache of the objects that `fields` selects. Each change signals `plugin.changed`.
fn follow<K>(plugin: &Arc<Plugin>, fields: &str) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let events = watcher(Api::<K>::all(plugin.client.clone()), watcher::Config::default().fields(fields));
    cache::follow(events, plugin.changed.clone())
}

struct Publisher {
    plugin: Arc<Plugin>,
    nodes: Store<Node>,
    gpu_nodes: Store<GpuNode>,
    slices: Store<ResourceSlice>,
    probed: Option<(slices::Features, Instant)>,
    /// Why the API server refused the slices.
    rejected: Option<String>,
}

pub async fn run(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    let name = &plugin.settings.node;
    let mut publisher = Publisher {
        nodes: follow(&plugin, &format!("metadata.name={name}")),
        gpu_nodes: follow(&plugin, &format!("metadata.name={name}")),
        slices: follow(&plugin, &format!("spec.nodeName={name},spec.driver={DRIVER}")),
        plugin: plugin.clone(),
        probed: None,
        rejected: None,
    };
    tokio::try_join!(
        publisher.nodes.wait_until_ready(),
        publisher.gpu_nodes.wait_until_ready(),
        publisher.slices.wait_until_ready()
    )?;
    plugin.scanned().await;
    publisher.recall_missing_gpus();
    let nodes = publisher.nodes.clone();
    let gpu_nodes = publisher.gpu_nodes.clone();
    let registered = plugin.registered.subscribe();
    let owner = move || {
        // A node with no GpuNode has no GPUs, and sends no heartbeat.
        if gpu_nodes.is_empty() || !*registered.borrow() {
            return None;
        }
        nodes.state().pop()?.owner_ref(&())
    };
    // The task ends with this function, so that no renewal follows `heartbeat::stop`.
    let mut tasks = tokio::task::JoinSet::new();
    tasks.spawn(heartbeat::renew(plugin.clone(), owner));
    let mut changed = plugin.changed.subscribe();
    loop {
        changed.mark_unchanged();
        match publisher.publish().await {
            Ok(()) => tokio::select! {
                () = sleep(RESYNC_EVERY) => {}
                _ = changed.changed() => {}
            },
            Err(error) => {
                tracing::warn!("{error:#}");
                sleep(Duration::from_secs(1)).await;
            }
        }
        sleep(SETTLE).await;
    }
}

impl Publisher {
    /// A GPU that was lost before the plugin started has no address that NVML would give. The last report has it.
    fn recall_missing_gpus(&self) {
        let mut inventory = self.plugin.inventory.lock();
        for gpu in self.gpu_nodes.state().iter().flat_map(|node| &node.status).flat_map(|status| &status.gpus) {
            let observed = Observed { gpu: gpu.clone(), ..Default::default() };
            let why_unresponsive =
                if self.plugin.is_passed_through(&gpu.name) { None } else { Some("the GPU does not answer".into()) };
            let entry = Entry { observed, why_unresponsive, ..Default::default() };
            inventory.undescribed.remove(&gpu.name);
            inventory.gpus.entry(gpu.name.clone()).or_insert(entry);
        }
    }

    fn status(&self, spec: &GpuNodeSpec, layout: Layout) -> GpuNodeStatus {
        let Plugin { settings, fault_marks, .. } = &*self.plugin;
        let driver = self.plugin.driver.lock().clone();
        let mps = driver.as_ref().map_or(MpsSupport::Absent, |driver| driver.mps);
        let occupied_mib = self.plugin.options.occupied_mib;
        let policy = Policy { spec, default_uses: &settings.uses, read_only: settings.read_only, mps, occupied_mib };
        let mut checks = self.plugin.checks.all();
        let blocker = self.plugin.checks.blocker().map(|check| GpuNodeStatus::summary_of(&check));
        let withdrawn = driver.as_ref().err().map(ToString::to_string).or(blocker);
        let mut gpus = {
            let inventory = self.plugin.inventory.lock();
            checks.extend(inventory.obstacles(&policy));
            if withdrawn.is_none() {
                checks.extend(inventory.why_no_slices(&policy));
                checks.extend(inventory.findings(&policy));
            }
            inventory.report(&policy, |gpu| fault_marks.get(gpu).map(|mark| mark.reason))
        };
        checks.extend(driver.as_ref().err().map(NoDriver::check));
        checks.extend(self.rejected.as_ref().map(Check::slices_refused));
        if withdrawn.is_some() {
            for gpu in &mut gpus {
                gpu.uses.clear();
                gpu.offers_instances = false;
            }
        }
        let summary = withdrawn.or(self.rejected.clone());
        let summary =
            summary.unwrap_or_else(|| inventory::summary(&gpus, &self.plugin.inventory.lock().undescribed, spec));
        let driver = driver.map(|driver| driver.info.clone()).unwrap_or_default();
        GpuNodeStatus {
            summary,
            driver,
            partitionable: layout != Layout::Plain,
            gpus,
            evictions: self.plugin.evictions.pending(),
            checks,
        }
    }

    /// Asks the API server which features it has, unless that was done a short while ago.
    async fn probe_features(&mut self, node: &Node) -> anyhow::Result<()> {
        if self.probed.is_some_and(|(_, when)| when.elapsed() < PROBE_EVERY) {
            return Ok(());
        }
        let features = in_time(slices::probe(&self.plugin.client, node, self.plugin.options.counters)).await?;
        self.probed = Some((features, Instant::now()));
        Ok(())
    }

    async fn publish(&mut self) -> anyhow::Result<()> {
        let plugin = self.plugin.clone();
        let node = self.nodes.state().pop().context("this node is not in the API; check --node")?;
        plugin.inventory.lock().cordoned = node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        let foreign = self.slices.state().into_iter().filter(|slice| !slice.labels().contains_key(LABEL_PUBLISHED));
        let foreign_slices = foreign.map(|slice| slice.name_any()).collect();
        *plugin.node_objects.lock() = NodeObjects { node: Some(node.clone()), foreign_slices };
        // Nothing is offered before the kubelet can have it prepared, or before the node has been checked.
        let is_ready = *plugin.registered.borrow() && (plugin.driver().is_err() || plugin.checks.are_complete());
        if !is_ready && plugin.checks.blocker().is_none() {
            return Ok(());
        }
        let api: Api<GpuNode> = Api::all(plugin.client.clone());
        let mut gpu_node = match self.gpu_nodes.state().pop() {
            Some(existing) => GpuNode::clone(&existing),
            None if plugin.driver().is_err() && !Root::node_has_gpus(&plugin.settings.host) => return Ok(()),
            None => {
                let mut new = GpuNode::new(&node.name_any(), GpuNodeSpec::default());
                new.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
                in_time(api.create(&PostParams::default(), &new)).await.context("creating the GpuNode")?
            }
        };
        plugin.inventory.lock().cordon.clone_from(&gpu_node.spec.cordoned);
        plugin.inventory.lock().drained_at =
            gpu_node.annotations().get(ANNOTATION_DRAINED_AT).and_then(|time| time.parse().ok());
        // A failed probe must not hold back the status, which carries health and says what was refused.
        let probed = self.probe_features(&node).await;
        if self.probed.is_none() {
            self.rejected = probed.as_ref().err().and_then(|error| refusal(error.downcast_ref()?));
        }
        let features = match self.probed {
            Some((features, _)) => features,
            None if self.rejected.is_some() => slices::Features::PLAIN,
            None => return probed,
        };

        let status = self.status(&gpu_node.spec, features.layout);
        let faulty = status.gpus.iter().filter(|gpu| gpu.fault().is_some());
        plugin.inventory.lock().reported_faulty = faulty.map(|gpu| gpu.name.clone()).collect();
        let never_lent = status.gpus.iter().filter(|gpu| !gpu.uses.contains(&Use::TimeSlicing));
        plugin.inventory.lock().never_lent = never_lent.map(|gpu| gpu.name.clone()).collect();
        let records = plugin.records.all();
        let prepared: BTreeSet<_> =
            records.iter().flat_map(|record| &record.devices).map(|device| device.id.known().clone()).collect();
        // NVIDIA's pool has the same name as ours, so even an empty slice would spoil it.
        let wanted = if plugin.checks.blocker().is_some() {
            Vec::new()
        } else {
            pool(&node, &status, features.layout, features.taints, &prepared)
        };
        let mut labels = node::labels(&status, plugin.settings.label_node);
        labels.extend(plugin.inventory.lock().clique().map(|clique| (LABEL_CLIQUE.into(), clique)));
        let has_unpublished_devices = prepared.iter().any(|id| !is_published(id.part, status.partitionable))
            || records.iter().any(|record| record.is_guest());
        if gpu_node.status.as_ref() != Some(&status) {
            gpu_node.status = Some(status);
            // The API server ignores the spec in this write, so a use that was left out in reading stays in it.
            let written = in_time(api.replace_status(&node.name_any(), &PostParams::default(), &gpu_node)).await;
            written.context("writing the GpuNode's status")?;
        }
        if self.probed.is_none() {
            return probed;
        }
        let synced = in_time(slices::sync(&plugin.client, self.slices.state(), wanted)).await;
        self.rejected = synced.as_ref().err().and_then(|error| refusal(error.downcast_ref()?));
        synced.context("publishing the ResourceSlices")?;
        let labelled = in_time(node::sync(
            &plugin.client,
            &node,
            labels,
            has_unpublished_devices && plugin.settings.protect_carved_node,
        ))
        .await;
        labelled.context("labelling the node").and(probed)
    }
}

/// One request that stalls must not freeze the GPUs' health and slices, while the heartbeat says that all is well.
async fn in_time<T, E: Into<anyhow::Error>>(request: impl Future<Output = Result<T, E>>) -> anyhow::Result<T> {
    timeout(REQUEST_LIMIT, request).await.context("the API server did not answer in time")?.map_err(Into::into)
}

/// The summary for slices that the API server will not take, however often they are sent.
fn refusal(error: &kube::Error) -> Option<String> {
    match error {
        kube::Error::Api(status) if status.is_invalid() || status.is_forbidden() => {
            Some(format!("{SLICES_REFUSED}: {}", status.message))
        }
        _ => None,
    }
}
