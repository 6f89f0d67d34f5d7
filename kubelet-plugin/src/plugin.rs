//! Wiring: opens each part of the plugin's state, and answers the questions that need several parts.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tessera_api::device_id::Part;
use tessera_api::gpunode::Gpu;
use tokio::sync::watch;

use crate::host::cdi;
use crate::host::container_files::Folders;
use crate::host::loaded_driver::{Driver, NoDriver};
use crate::record::{ClaimUid, Store};
use crate::settings::{Options, Settings};
use crate::state::activity::Tracker;
use crate::state::check_results::CheckResults;
use crate::state::deferred_releases::DeferredReleases;
use crate::state::events::EventRecorder;
use crate::state::evictions::Evictions;
use crate::state::health::FaultMarks;
use crate::state::inventory::Inventory;
use crate::state::loans::Board;
use crate::state::locks::Locks;
use crate::state::metrics::Metrics;
use crate::state::node_objects::NodeObjects;
use crate::state::node_pods::NodePods;
use crate::state::usage;

/// The lock of the inventory may be held while the records or the fault marks are read, and never the other way round.
pub struct Plugin {
    pub settings: Settings,
    pub options: Options,
    pub client: kube::Client,
    pub records: Store,
    pub deferred_releases: DeferredReleases,
    pub locks: Locks,
    pub fault_marks: FaultMarks,
    /// The driver, or why there is none.
    pub driver: Mutex<Result<Arc<Driver>, NoDriver>>,
    pub inventory: Mutex<Inventory>,
    /// Signals that something that is published may have changed.
    pub changed: watch::Sender<()>,
    /// Whether the kubelet has accepted the plugin.
    pub registered: watch::Sender<bool>,
    /// Whether it leaves the kubelet to NVIDIA's DRA driver, which has the same name. Unknown at first.
    pub yields_kubelet: watch::Sender<Option<bool>>,
    pub node_objects: Mutex<NodeObjects>,
    pub checks: CheckResults,
    pub activity: Tracker,
    pub loans: Board,
    pub pods: NodePods,
    pub usage: usage::Counters,
    pub metrics: Metrics,
    pub events: EventRecorder,
    pub evictions: Evictions,
    /// Locked for as long as this process owns the records.
    _owner: File,
}

impl Plugin {
    pub fn open(settings: Settings, options: Options, client: kube::Client) -> anyhow::Result<Plugin> {
        usage::check_label_keys(&options.usage_labels)?;
        let state = settings.state_dir();
        for folder in [&state, &settings.host.run_dir] {
            fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
        }
        let owner = File::create(state.join("tessera.lock"))?;
        owner.try_lock().context("another Tessera plugin is running on this node")?;
        let changed = watch::Sender::new(());
        let plugin = Plugin {
            records: Store::open(state.join("claims"))?,
            deferred_releases: DeferredReleases::default(),
            locks: Locks::default(),
            fault_marks: FaultMarks::open(state.join("health.json")),
            driver: Mutex::new(Err(NoDriver::Unavailable("the plugin is starting".into()))),
            inventory: Mutex::default(),
            registered: watch::Sender::new(false),
            yields_kubelet: watch::Sender::new(None),
            node_objects: Mutex::default(),
            checks: CheckResults::default(),
            activity: Tracker::open(settings.host.run_dir.join("activity.json")),
            loans: Board::open(settings.host.run_dir.join("lending.json")),
            pods: NodePods::default(),
            usage: usage::Counters::open(settings.host.run_dir.join("usage.json")),
            metrics: Metrics::default(),
            events: EventRecorder::new(client.clone()),
            evictions: Evictions::new(changed.clone()),
            _owner: owner,
            changed,
            client,
            settings,
            options,
        };
        fs::write(plugin.empty_file(), "")?;
        Ok(plugin)
    }

    /// The file that is mounted to mark a container's devices. Specs of version 0.1 mark its claims with it.
    pub fn empty_file(&self) -> PathBuf {
        self.settings.state_dir().join("mark")
    }

    pub fn container_folders(&self) -> Folders {
        Folders { in_image: self.options.container_files.clone(), on_node: self.settings.container_dir() }
    }

    pub fn driver(&self) -> anyhow::Result<Arc<Driver>> {
        Ok(self.driver.lock().clone()?)
    }

    fn read_gpu<T>(&self, name: &str, read: impl FnOnce(&Gpu) -> T) -> anyhow::Result<T> {
        let inventory = self.inventory.lock();
        Ok(read(&inventory.gpus.get(name).with_context(|| format!("this node has no GPU {name}"))?.observed.gpu))
    }

    /// The GPU as it was last seen.
    pub fn known_gpu(&self, name: &str) -> anyhow::Result<Gpu> {
        self.read_gpu(name, Gpu::clone)
    }

    pub fn address_of(&self, name: &str) -> anyhow::Result<String> {
        self.read_gpu(name, |gpu| gpu.pci_bus_id.clone())
    }

    /// Returns once the first look for the driver and its GPUs is over.
    pub async fn scanned(&self) {
        let mut changed = self.changed.subscribe();
        while !self.inventory.lock().scanned && changed.changed().await.is_ok() {}
    }

    /// Starts to follow the node's pods, if loans or the recorded labels need them.
    pub async fn follow_pods(&self) -> anyhow::Result<()> {
        if !self.options.lend && self.options.usage_labels.is_empty() {
            return Ok(());
        }
        // A node without GPUs costs the API server nothing.
        let mut changed = self.changed.subscribe();
        while self.inventory.lock().gpus.is_empty() {
            changed.changed().await?;
        }
        self.pods.start(&self.client, &self.settings.node, &self.options.usage_labels).await
    }

    /// The claims that have no record, though a damaged one or a spec shows that they were prepared here.
    pub fn lost_records(&self) -> BTreeSet<ClaimUid> {
        let known = cdi::claims(&self.settings.cdi_dir).into_iter().chain(self.records.damaged());
        known.filter(|uid| self.records.get(uid).is_none()).collect()
    }

    /// Why `gpu` takes no new work, if it does not.
    pub fn unhealthy(&self, gpu: &str) -> Option<String> {
        self.fault_marks
            .get(gpu)
            .map(|mark| mark.reason)
            .or_else(|| self.inventory.lock().gpus.get(gpu)?.why_unresponsive.clone())
    }

    /// Whether `gpu` is away from NVIDIA's driver for a virtual machine, or on its way there or back.
    pub fn is_passed_through(&self, gpu: &str) -> bool {
        self.records.all().iter().any(|record| record.held_on(gpu).any(|device| device.id.part == Part::Vfio))
    }
}
