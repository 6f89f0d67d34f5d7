//! What the plugin's tasks share.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, Patch, PatchParams};
use parking_lot::Mutex;
use tessera_api::device_id::Part;
use tessera_api::event::PodEvent;
use tessera_api::gpunode::{Check, Eviction, Gpu, Level};
use tessera_api::names::{ANNOTATION_TOLD_AT, PLUGIN};
use tokio::sync::watch;

use crate::activity::Tracker;
use crate::container_files::Folders;
use crate::driver::{Driver, NoDriver};
use crate::health::Marks;
use crate::inventory::Inventory;
use crate::lending::Board;
use crate::locks::Locks;
use crate::metrics::Metrics;
use crate::node_pods::NodePods;
use crate::prepare::Leaving;
use crate::record::{ClaimUid, Record, Store};
use crate::settings::{Options, Settings};
use crate::usage;

const EVICTION_LIFE: Duration = Duration::from_secs(300);

pub struct Plugin {
    pub settings: Settings,
    pub options: Options,
    pub client: kube::Client,
    pub records: Store,
    pub leaving: Leaving,
    pub locks: Locks,
    pub marks: Marks,
    /// The driver, or why there is none.
    pub driver: Mutex<Result<Arc<Driver>, NoDriver>>,
    pub inventory: Mutex<Inventory>,
    /// Signals that something that is published may have changed.
    pub changed: watch::Sender<()>,
    /// Whether the kubelet has accepted the plugin.
    pub registered: watch::Sender<bool>,
    /// Whether it leaves the kubelet to NVIDIA's DRA driver, which has the same name. Unknown at first.
    pub yields: watch::Sender<Option<bool>>,
    /// The node's object and the ResourceSlices on it that another driver published, once they have been read.
    pub surroundings: Mutex<crate::checks::Surroundings>,
    /// The outcome of the checks of the node.
    pub checks: Mutex<Vec<Check>>,
    pub activity: Tracker,
    pub loans: Board,
    pub pods: NodePods,
    pub usage: usage::Counters,
    pub metrics: Metrics,
    evictions: Mutex<BTreeMap<ClaimUid, (Eviction, Instant)>>,
    runtime: tokio::runtime::Handle,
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
        let plugin = Plugin {
            client,
            records: Store::open(state.join("claims"))?,
            leaving: Leaving::default(),
            locks: Locks::default(),
            marks: Marks::open(state.join("health.json")),
            driver: Mutex::new(Err(NoDriver::Unavailable("the plugin is starting".into()))),
            inventory: Mutex::default(),
            changed: watch::Sender::new(()),
            registered: watch::Sender::new(false),
            yields: watch::Sender::new(None),
            surroundings: Mutex::default(),
            checks: Mutex::default(),
            activity: Tracker::open(settings.host.run_dir.join("activity.json")),
            loans: Board::open(settings.host.run_dir.join("lending.json")),
            pods: NodePods::default(),
            usage: usage::Counters::open(settings.host.run_dir.join("usage.json")),
            metrics: Metrics::default(),
            evictions: Mutex::default(),
            runtime: tokio::runtime::Handle::current(),
            _owner: owner,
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
        let known = crate::cdi::claims(&self.settings.cdi_dir).into_iter().chain(self.records.damaged());
        known.filter(|uid| self.records.get(uid).is_none()).collect()
    }

    /// Why `gpu` takes no new work, if it does not.
    pub fn unhealthy(&self, gpu: &str) -> Option<String> {
        self.marks.get(gpu).map(|mark| mark.reason).or_else(|| self.inventory.lock().gpus.get(gpu)?.trouble.clone())
    }

    /// Whether `gpu` is away from NVIDIA's driver for a virtual machine, or on its way there or back.
    pub fn is_passed_through(&self, gpu: &str) -> bool {
        self.records.all().iter().any(|record| record.held_on(gpu).any(|device| device.id.part == Part::Vfio))
    }

    /// The failed check for which the node takes no new work, if there is one.
    pub fn blocker(&self) -> Option<Check> {
        self.checks.lock().iter().find(|check| check.level == Level::Error).cloned()
    }

    /// Leaves a warning on each of the claim's pods, in the background.
    pub fn warn_pods(&self, record: &Record, reason: &'static str, message: &str) {
        self.tell_pods(record, true, reason, message);
    }

    /// Leaves an event on each of the claim's pods, in the background.
    pub fn tell_pods(&self, record: &Record, warning: bool, reason: &'static str, message: &str) {
        if warning {
            tracing::warn!(claim = record.name, namespace = record.namespace, reason, "{message}");
        } else {
            tracing::info!(claim = record.name, namespace = record.namespace, reason, "{message}");
        }
        for pod in &record.pods {
            let namespace = record.namespace.clone();
            let api: Api<Event> = Api::namespaced(self.client.clone(), &namespace);
            let notice =
                PodEvent { namespace, pod: pod.clone(), warning, reason, message: message.into(), obstacle: None };
            let now = Timestamp::now();
            let mut event = notice.event(PLUGIN, now);
            // An event's own times are in seconds, and `kubectl gpu suspend` must see a repeated answer as a new one.
            event.metadata.annotations.get_or_insert_default().insert(ANNOTATION_TOLD_AT.into(), now.to_string());
            self.runtime.spawn(async move {
                let name = event.metadata.name.as_deref().unwrap_or_default();
                if let Err(error) = api.patch(name, &PatchParams::apply(PLUGIN).force(), &Patch::Apply(&event)).await {
                    tracing::warn!("writing an event: {error}");
                }
            });
        }
    }

    /// Asks the controller to evict the claim's pods.
    pub fn request_eviction(&self, record: &Record, message: &str, blocked_by: Option<&ClaimUid>) {
        let eviction = Eviction {
            namespace: record.namespace.clone(),
            claim_uid: record.uid.to_string(),
            pods: record.pods.clone(),
            message: message.into(),
            blocked_by_uid: blocked_by.map(ToString::to_string),
        };
        self.evictions.lock().insert(record.uid.clone(), (eviction, Instant::now()));
        self.changed.send_replace(());
    }

    /// Takes back a request for eviction, if there is one.
    pub fn withdraw_eviction(&self, uid: &ClaimUid) {
        self.evictions.lock().remove(uid);
        self.changed.send_replace(());
    }

    /// The requests for eviction that still stand.
    pub fn evictions(&self) -> Vec<Eviction> {
        let mut evictions = self.evictions.lock();
        evictions.retain(|_, (_, since)| since.elapsed() < EVICTION_LIFE);
        evictions.values().map(|(eviction, _)| eviction.clone()).collect()
    }
}
