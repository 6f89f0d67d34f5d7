//! Feeds the API server's objects into the world.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice};
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tessera_api::gpunode::GpuNode;
use tessera_api::names::{LABEL_HEARTBEAT, LABEL_PUBLISHED, LABEL_TRANSLATE};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::Controller;
use crate::world::{Key, Observed, World};

/// A slice with MIG placements takes most of a megabyte once it is read.
const SLICE_PAGE: u32 = 20;

/// Turns one kind's watch events into changes of the world. After a new listing it removes what has gone meanwhile.
#[derive(Default)]
pub struct Feed {
    known: HashSet<Key>,
    unconfirmed: HashSet<Key>,
}

impl Feed {
    /// Returns whether a listing is complete. An object that cannot be read is logged and passed over.
    pub fn event<K: Observed + Resource>(
        &mut self,
        world: &mut World,
        event: Event<DeserializeGuard<K>>,
        now: Instant,
    ) -> bool {
        match event {
            Event::Init => self.unconfirmed.extend(self.known.drain()),
            Event::Apply(object) | Event::InitApply(object) => {
                let key = Key::of(object.meta());
                self.unconfirmed.remove(&key);
                self.known.insert(key.clone());
                match object.0 {
                    Ok(object) => object.apply(world, key, now),
                    Err(error) => tracing::warn!("passing over {key}: {error}"),
                }
            }
            Event::Delete(object) => {
                let key = Key::of(object.meta());
                self.known.remove(&key);
                K::remove(world, &key, now);
            }
            Event::InitDone => {
                std::mem::take(&mut self.unconfirmed).iter().for_each(|key| K::remove(world, key, now));
                return true;
            }
        }
        false
    }
}

fn follow<K>(
    controller: &Arc<Controller>,
    tasks: &mut JoinSet<()>,
    api: Api<DeserializeGuard<K>>,
    config: Config,
) -> oneshot::Receiver<()>
where
    K: Observed + Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (controller, (listed, is_listed)) = (controller.clone(), oneshot::channel());
    tasks.spawn(async move {
        let (mut events, mut feed, mut listed) = (watcher::watcher(api, config).boxed(), Feed::default(), Some(listed));
        while let Some(event) = events.next().await {
            match event.map(|event| controller.update(|world, now| feed.event(world, event, now))) {
                Ok(true) => drop(listed.take()),
                Ok(false) => {}
                Err(error) => {
                    // No growing backoff: a leader with a stale view would refuse or repeat allocations.
                    tracing::warn!("watching {}: {error}", K::plural(&()));
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    });
    is_listed
}

/// Starts every watch, and returns once each has listed its objects.
pub(crate) async fn start(controller: &Arc<Controller>, tasks: &mut JoinSet<()>) {
    let (client, all) = (|| controller.client.clone(), Config::default);
    let leases = Api::namespaced(client(), &controller.settings.release.namespace);
    let listed = [
        follow::<Node>(controller, tasks, Api::all(client()), all()),
        follow::<GpuNode>(controller, tasks, Api::all(client()), all()),
        follow::<ResourceSlice>(
            controller,
            tasks,
            Api::all(client()),
            all().labels(LABEL_PUBLISHED).page_size(SLICE_PAGE),
        ),
        follow::<Lease>(controller, tasks, leases, all().labels(LABEL_HEARTBEAT)),
        follow::<Namespace>(controller, tasks, Api::all(client()), all().labels(&format!("{LABEL_TRANSLATE}=true"))),
        follow::<ResourceQuota>(controller, tasks, Api::all(client()), all()),
        follow::<DeviceClass>(controller, tasks, Api::all(client()), all()),
        follow::<ResourceClaimTemplate>(controller, tasks, Api::all(client()), all()),
        follow::<ResourceClaim>(controller, tasks, Api::all(client()), all()),
        follow::<Pod>(
            controller,
            tasks,
            Api::all(client()),
            all().fields("status.phase!=Succeeded,status.phase!=Failed"),
        ),
    ];
    futures::future::join_all(listed).await;
}
