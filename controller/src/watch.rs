//! Feeds the API server's objects to the scheduler.

mod known;
mod optional;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice};
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, CSIStorageCapacity, StorageClass, VolumeAttachment};
use kube::core::{DeserializeGuard, PartialObjectMeta};
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tessera_api::gang::{CoschedulingPodGroup, VolcanoPodGroup};
use tessera_api::gpubudget::GpuBudget;
use tessera_api::gpunode::GpuNode;
use tessera_scheduler::{Observed, TaintRule};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::known::{Change, Known};
use self::optional::IfUnreadable;
pub use crate::compat::Feed;
use crate::{Controller, request};

/// A slice with MIG placements takes most of a megabyte once it is read.
const SLICE_PAGE: u32 = 20;
/// It does not grow, since a leader with a stale view would refuse or repeat allocations.
const RETRY_AFTER: Duration = Duration::from_secs(1);

trait Watched: Observed + Resource + Clone + Debug + DeserializeOwned + Send + 'static {}

impl<K: Observed + Resource + Clone + Debug + DeserializeOwned + Send + 'static> Watched for K {}

type Events<K> = BoxStream<'static, watcher::Result<Event<DeserializeGuard<K>>>>;

/// Passes the events of one kind to the planner.
struct Relay {
    controller: Arc<Controller>,
    known: Known,
    /// Dropped when the first listing is complete.
    listing: Option<oneshot::Sender<()>>,
}

impl Relay {
    async fn pass<K: Watched>(&mut self, event: Event<DeserializeGuard<K>>) {
        let ends_listing = matches!(event, Event::InitDone);
        for change in self.known.changes(event) {
            let planner = &self.controller.planner;
            match change {
                Change::Observed(object) => {
                    planner.observe(move |scheduler, now| scheduler.observe(&object, now)).await
                }
                Change::Gone(key) => planner.observe(move |scheduler, now| scheduler.forget::<K>(&key, now)).await,
            }
        }
        if ends_listing {
            self.listing = None;
        }
    }
}

/// The API server's answer, or what kept it from giving one.
fn cause(error: watcher::Error) -> request::Error {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => kube::Error::Api(status).into(),
        other => kube::Error::Service(other.into()).into(),
    }
}

async fn retry_later(plural: &str, error: &request::Error) {
    tracing::warn!("watching {plural}: {error}");
    tokio::time::sleep(RETRY_AFTER).await;
}

/// The first listings that are under way.
pub(crate) struct Listings(Vec<oneshot::Receiver<()>>);

impl Listings {
    /// Returns once the planner has been sent every object of each.
    pub(crate) async fn listed(self) {
        futures::future::join_all(self.0).await;
    }
}

struct Starter<'a> {
    controller: &'a Arc<Controller>,
    tasks: &'a mut JoinSet<()>,
    listings: Listings,
}

impl Starter<'_> {
    fn relay(&mut self) -> Relay {
        let (listing, listed) = oneshot::channel();
        self.listings.0.push(listed);
        Relay { controller: self.controller.clone(), known: Known::default(), listing: Some(listing) }
    }

    fn relay_all<K: Watched + Resource<DynamicType = ()>>(&mut self, mut events: Events<K>) {
        let mut relay = self.relay();
        self.tasks.spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => relay.pass(event).await,
                    Err(error) => retry_later(&K::plural(&()), &cause(error)).await,
                }
            }
        });
    }

    fn follow<K: Watched + Resource<DynamicType = ()>>(&mut self, api: Api<DeserializeGuard<K>>, config: Config) {
        self.relay_all(watcher::watcher(api, config).boxed());
    }

    /// Only their metadata is sent, which the client would not ask for behind a guard.
    fn follow_succeeded_pods(&mut self) {
        let api = Api::<PartialObjectMeta<Pod>>::all(self.controller.client.clone());
        let guarded = |event| match event {
            Event::Apply(pod) => Event::Apply(DeserializeGuard(Ok(pod))),
            Event::InitApply(pod) => Event::InitApply(DeserializeGuard(Ok(pod))),
            Event::Delete(pod) => Event::Delete(DeserializeGuard(Ok(pod))),
            Event::Init => Event::Init,
            Event::InitDone => Event::InitDone,
        };
        self.relay_all(
            watcher::watcher(api, Config::default().fields("status.phase=Succeeded")).map_ok(guarded).boxed(),
        );
    }

    fn follow_if_served<K: Watched<DynamicType: Send + Sync>>(
        &mut self,
        versions: Vec<K::DynamicType>,
        if_unreadable: IfUnreadable,
    ) {
        let relay = self.relay();
        self.tasks.spawn(optional::follow::<K>(relay, versions, if_unreadable));
    }

    fn follow_all<K: Watched + Resource<DynamicType = ()>>(&mut self) {
        self.follow::<K>(Api::all(self.controller.client.clone()), Config::default());
    }
}

/// Starts every watch.
pub(crate) fn start(controller: &Arc<Controller>, tasks: &mut JoinSet<()>) -> Listings {
    let client = &controller.client;
    let unfinished = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    let mut starter = Starter { controller, tasks, listings: Listings(Vec::new()) };
    starter.follow::<Pod>(Api::all(client.clone()), unfinished);
    starter.follow::<ResourceSlice>(Api::all(client.clone()), Config::default().page_size(SLICE_PAGE));
    starter.follow::<Lease>(controller.own(), Config::default());
    starter.follow_all::<Node>();
    starter.follow_all::<GpuNode>();
    starter.follow_all::<Namespace>();
    starter.follow_all::<ResourceQuota>();
    starter.follow_all::<PodDisruptionBudget>();
    starter.follow_all::<DeviceClass>();
    starter.follow_all::<ResourceClaimTemplate>();
    starter.follow_all::<ResourceClaim>();
    starter.follow_all::<PersistentVolume>();
    starter.follow_all::<PersistentVolumeClaim>();
    starter.follow_all::<StorageClass>();
    starter.follow_all::<CSINode>();
    starter.follow_all::<CSIDriver>();
    starter.follow_all::<CSIStorageCapacity>();
    starter.follow_all::<VolumeAttachment>();
    starter.follow_succeeded_pods();
    starter.follow_if_served::<TaintRule>(TaintRule::VERSIONS.map(String::from).into(), IfUnreadable::Wait);
    starter.follow_if_served::<GpuBudget>(vec![()], IfUnreadable::Wait);
    // Another project's fault must not stop all allocation.
    starter.follow_if_served::<CoschedulingPodGroup>(vec![()], IfUnreadable::StartWithout);
    starter.follow_if_served::<VolcanoPodGroup>(vec![()], IfUnreadable::StartWithout);
    starter.listings
}
