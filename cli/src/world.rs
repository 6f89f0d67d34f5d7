//! The cluster, read once into the controller's own [`Scheduler`].
//!
//! Objects are read a page at a time, and only what the scheduler makes of them is kept. The kinds that bear on few
//! pods are read only for those pods.

mod storage;

use std::cell::RefCell;
use std::fmt::Debug;
use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::ListParams;
use kube::core::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tessera_allocator::Catalog;
use tessera_api::gpunode::GpuNode;
use tessera_api::names::{DRIVER, LABEL_HEARTBEAT, LABEL_PUBLISHED};
use tessera_scheduler::{Examination, GangKeys, Key, Moves, Observed, ReservationRecord, Scheduler, Settings};

pub use self::storage::Storage;
use crate::cluster::{Cluster, list, list_if_allowed};
use crate::{budgets, heartbeats, holdings, reservations, taint_rules};

/// Whether some kinds of object have been read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    NotNeeded,
    Forbidden,
    Read,
}

/// What the cluster is read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Placing,
    /// Any pod may have to be placed again, so every kind is read.
    Moving,
}

pub struct World {
    pub scheduler: Scheduler,
    pub classes: Catalog,
    pub volumes: Access,
    pub storage: Storage,
    /// Other drivers' ResourceSlices.
    pub other_devices: Access,
    /// What could not be read, and is therefore not judged.
    pub notes: Vec<String>,
    reservations: Vec<ReservationRecord>,
}

/// Feeds one scheduler from listings that run at the same time.
struct Reader<'a> {
    cluster: &'a Cluster,
    purpose: Purpose,
    scheduler: RefCell<Scheduler>,
    notes: RefCell<Vec<String>>,
}

/// Stands in for a node's own ResourceSlices. Those are large, and the scheduler asks only whether all are there, which
/// the plugin reports too.
fn published_slice(node: &str) -> ResourceSlice {
    let labels = [(LABEL_PUBLISHED.into(), "true".into())].into();
    ResourceSlice {
        metadata: ObjectMeta { name: Some(format!("{node}#published")), labels: Some(labels), ..Default::default() },
        spec: ResourceSliceSpec {
            driver: DRIVER.into(),
            pool: ResourcePool { name: node.into(), generation: 1, resource_slice_count: 1 },
            ..Default::default()
        },
    }
}

/// Shows a node's GPUs to the scheduler.
pub fn observe_gpus(scheduler: &mut Scheduler, node: &GpuNode) {
    scheduler.observe(node, Instant::now());
    if node.status.as_ref().is_some_and(|status| !status.slices_were_refused()) {
        scheduler.observe(&published_slice(&node.name_any()), Instant::now());
    }
}

pub fn has_pod_affinity(pod: &Pod) -> bool {
    let affinity = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref());
    affinity.is_some_and(|affinity| affinity.pod_affinity.is_some() || affinity.pod_anti_affinity.is_some())
}

fn classes_of(claim: &ResourceClaim) -> Vec<String> {
    claim.spec.as_ref().and_then(|spec| spec.devices.as_ref()).map(Catalog::classes_of).unwrap_or_default()
}

impl Reader<'_> {
    /// Shows an object to the scheduler. It returns `None`, so that a listing that calls it keeps nothing.
    fn observe(&self, object: &impl Observed) -> Option<()> {
        self.scheduler.borrow_mut().observe(object, Instant::now());
        None
    }

    /// Notes that `what` is not judged, for want of the right to list `kinds`.
    fn forbidden(&self, kinds: &str, what: &str) -> Access {
        self.notes.borrow_mut().push(format!(
            "Not judged: {what}, since you may not list {kinds}. The ClusterRole tessera-viewer has that right."
        ));
        Access::Forbidden
    }

    /// Reads a kind without which `what` cannot be judged. `look` sees each object first.
    async fn optional<K>(&self, params: ListParams, what: &str, mut look: impl FnMut(&K)) -> anyhow::Result<Access>
    where
        K: Resource<DynamicType = ()> + Observed + Clone + Debug + DeserializeOwned,
    {
        let take = |object: K| {
            look(&object);
            self.observe(&object)
        };
        Ok(match list_if_allowed(&self.cluster.all(), params, take).await? {
            Some(_) => Access::Read,
            None => self.forbidden(&K::plural(&()), what),
        })
    }

    async fn required<K>(&self) -> anyhow::Result<()>
    where
        K: Resource<DynamicType = ()> + Observed + Clone + Debug + DeserializeOwned,
    {
        list(&self.cluster.all(), ListParams::default(), |object: K| self.observe(&object)).await?;
        Ok(())
    }

    /// A holder claim uses no GPU. It is known by its label, since the user may not have named Tessera's namespace.
    async fn claims(&self) -> anyhow::Result<()> {
        let take = |claim: ResourceClaim| {
            let is_holder = holdings::of_claim(&claim).iter().any(|holding| holding.is_holder);
            if is_holder { None } else { self.observe(&claim) }
        };
        list(&self.cluster.all(), ListParams::default(), take).await?;
        Ok(())
    }

    async fn gpus(&self) -> anyhow::Result<()> {
        let take = |node: GpuNode| {
            observe_gpus(&mut self.scheduler.borrow_mut(), &node);
            None::<()>
        };
        list(&self.cluster.all(), ListParams::default(), take).await?;
        Ok(())
    }

    /// Returns whether there are any.
    async fn budgets(&self) -> anyhow::Result<bool> {
        let Some(budgets) = budgets::read(self.cluster).await? else {
            self.forbidden("gpubudgets", "the limits of teams");
            return Ok(false);
        };
        for budget in &budgets {
            self.observe(budget);
        }
        Ok(!budgets.is_empty())
    }

    async fn disruption_budgets(&self) -> anyhow::Result<()> {
        if self.purpose == Purpose::Moving {
            self.optional::<PodDisruptionBudget>(ListParams::default(), "which pods may be evicted", |_| ()).await?;
        }
        Ok(())
    }

    /// The labels of namespaces count only for budgets, and if some pod has an affinity for or against other pods.
    async fn pods_and_namespaces(&self, asking: &[&Pod]) -> anyhow::Result<()> {
        let mut has_affinity = asking.iter().any(|pod| has_pod_affinity(pod));
        let take = |pod: Pod| {
            has_affinity |= has_pod_affinity(&pod);
            self.observe(&pod)
        };
        let alive = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        list(&self.cluster.all(), alive, take).await?;
        let has_budgets = self.budgets().await?;
        if has_budgets {
            self.optional::<Namespace>(ListParams::default(), "the limits of teams", |_| ()).await?;
        } else if has_affinity {
            self.optional::<Namespace>(ListParams::default(), "the namespaceSelector of pod affinity", |_| ()).await?;
        }
        Ok(())
    }

    /// The scheduler notices an expired heartbeat by watching its Lease, and here there is no time for that. So it is
    /// shown only the expired ones, with no renewal time, as a plugin that has stopped leaves them.
    async fn leases(&self) -> anyhow::Result<Vec<ReservationRecord>> {
        let take = |mut heartbeat: Lease| {
            heartbeats::expired_node(&heartbeat)?;
            heartbeat.spec.as_mut()?.renew_time = None;
            self.observe(&heartbeat)
        };
        let leases = self.cluster.within(&self.cluster.own_namespace);
        let (heartbeats, records) = tokio::try_join!(
            list_if_allowed(&leases, ListParams::default().labels(LABEL_HEARTBEAT), take),
            reservations::read(self.cluster),
        )?;
        if heartbeats.is_none() || records.is_none() {
            self.forbidden(&format!("leases in {}", self.cluster.own_namespace), "saved GPUs and silent nodes");
        }
        Ok(records.unwrap_or_default())
    }

    async fn taint_rules(&self) -> anyhow::Result<()> {
        match taint_rules::read(self.cluster).await? {
            Some(rules) => {
                for rule in &rules {
                    self.observe(rule);
                }
            }
            None => {
                self.forbidden("devicetaintrules", "taints on devices");
            }
        }
        Ok(())
    }

    async fn other_devices(&self, classes: &Catalog, claims: &[&ResourceClaim]) -> anyhow::Result<Access> {
        let has_foreign = claims.iter().flat_map(|claim| classes_of(claim)).any(|class| classes.is_foreign(&class));
        if !has_foreign && self.purpose == Purpose::Placing {
            return Ok(Access::NotNeeded);
        }
        let foreign = ListParams::default().fields(&format!("spec.driver!={DRIVER}"));
        self.optional::<ResourceSlice>(foreign, "claims on other drivers", |_| ()).await
    }
}

impl World {
    /// Reads what it takes to judge these pods, with these unallocated claims.
    pub async fn read(
        cluster: &Cluster,
        pods: &[&Pod],
        claims: &[&ResourceClaim],
        purpose: Purpose,
    ) -> anyhow::Result<World> {
        let mut settings = Settings::new(&cluster.own_namespace);
        if purpose == Purpose::Moving {
            settings.moves = Moves::All;
            settings.gang_keys = GangKeys::AlsoLeaderWorkerSet;
        }
        let reader = Reader { cluster, purpose, scheduler: Scheduler::new(settings).into(), notes: RefCell::default() };
        // The classes say which claims are other drivers'.
        reader.required::<DeviceClass>().await?;
        let classes = reader.scheduler.borrow().admission().classes();
        let ((volumes, storage), other_devices, reservations, ..) = tokio::try_join!(
            storage::read(&reader, pods),
            reader.other_devices(&classes, claims),
            reader.leases(),
            reader.gpus(),
            reader.required::<Node>(),
            reader.claims(),
            reader.pods_and_namespaces(pods),
            reader.taint_rules(),
            reader.disruption_budgets(),
        )?;
        let mut notes = reader.notes.into_inner();
        notes.sort();
        let scheduler = reader.scheduler.into_inner();
        Ok(World { scheduler, classes, volumes, storage, other_devices, notes, reservations })
    }

    /// Whether all of a claim's classes are other drivers'.
    pub fn is_foreign(&self, claim: &ResourceClaim) -> bool {
        classes_of(claim).iter().all(|class| self.classes.is_foreign(class))
    }

    /// Has the scheduler keep off the GPUs that are reserved for any pod but this one.
    pub fn apply_reservations(&mut self, pod: Option<&Key>) {
        for record in reservations::kept_from(&self.reservations, pod) {
            self.scheduler.heed(&record);
        }
    }

    /// What the controller would decide for a pod of the cluster.
    pub fn examine(&mut self, pod: &Key) -> Examination {
        self.apply_reservations(Some(pod));
        self.scheduler.examine(pod)
    }

    /// Nodes with two H100s each, whose names are their hostnames and end in their numbers.
    #[cfg(test)]
    pub fn of_nodes(count: usize, reservations: Vec<ReservationRecord>) -> World {
        use serde_json::{from_value, json};

        let mut scheduler = Scheduler::new(Settings::new("tessera-system"));
        for class in tessera_allocator::requests::standard_classes() {
            scheduler.observe(&class, Instant::now());
        }
        for name in (0..count).map(|number| format!("node-{number}")) {
            let metadata = json!({"name": name, "labels": {"kubernetes.io/hostname": name}});
            let status = json!({"allocatable": {"cpu": "64", "memory": "1Ti", "pods": "110"}});
            let node: Node = from_value(json!({"metadata": metadata, "status": status})).unwrap();
            scheduler.observe(&node, Instant::now());
            let status = tessera_api::fixtures::h100_node(&name, 2);
            observe_gpus(
                &mut scheduler,
                &from_value(json!({"metadata": metadata, "spec": {}, "status": status})).unwrap(),
            );
        }
        World {
            classes: scheduler.admission().classes(),
            scheduler,
            volumes: Access::Read,
            storage: Storage::default(),
            other_devices: Access::Read,
            notes: Vec::new(),
            reservations,
        }
    }
}
