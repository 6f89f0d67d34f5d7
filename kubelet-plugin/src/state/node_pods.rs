//! Follows this node's pods and the cluster's namespaces, for loans and for the counting of use.

use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::core::PartialObjectMeta;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tessera_api::accounting::LabelKey;
use tokio::sync::watch;

use super::cache;
use crate::record::Record;

const OWN_PREFIX: &str = "tessera.dev/";

/// Of labels and annotations they have only Tessera's own, and the labels that are recorded.
#[derive(Clone)]
pub struct Caches {
    pods: Store<Pod>,
    namespaces: Store<PartialObjectMeta<Namespace>>,
}

#[derive(Default)]
pub struct NodePods {
    caches: OnceLock<Caches>,
    /// Signals that the caches have been filled or have changed.
    pub changed: watch::Sender<()>,
}

/// The names of the pod's ResourceClaims, as far as they have been made.
pub fn claims_of(pod: &Pod) -> impl Iterator<Item = &str> {
    let named = pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten());
    let generated = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let extended = pod.status.iter().flat_map(|status| &status.extended_resource_claim_status);
    let named = named.filter_map(|claim| claim.resource_claim_name.as_deref());
    let generated = generated.filter_map(|claim| claim.resource_claim_name.as_deref());
    named.chain(generated).chain(extended.map(|claim| claim.resource_claim_name.as_str()))
}

impl Caches {
    /// The pods of this node that use the claim.
    pub fn pods_of(&self, record: &Record) -> Vec<Arc<Pod>> {
        let mut pods = self.pods.state();
        pods.retain(|pod| {
            pod.metadata.namespace.as_ref() == Some(&record.namespace)
                && claims_of(pod).any(|claim| claim == record.name)
        });
        pods
    }

    pub fn namespace(&self, name: &str) -> Option<Arc<PartialObjectMeta<Namespace>>> {
        self.namespaces.get(&ObjectRef::new(name))
    }
}

impl NodePods {
    /// `None` until both are complete, and if the plugin may not read them.
    pub fn caches(&self) -> Option<Caches> {
        self.caches.get().cloned()
    }

    fn follow<K>(&self, client: &Client, config: watcher::Config, label_keys: &[LabelKey]) -> Store<K>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    {
        let label_keys = label_keys.to_vec();
        let trim = move |object: &mut K| {
            let is_recorded = |key: &str| label_keys.iter().any(|recorded| recorded.as_str() == key);
            object.meta_mut().managed_fields = None;
            object.annotations_mut().retain(|key, _| key.starts_with(OWN_PREFIX));
            object.labels_mut().retain(|key, _| key.starts_with(OWN_PREFIX) || is_recorded(key));
        };
        cache::follow(watcher(Api::<K>::all(client.clone()), config).modify(trim), self.changed.clone())
    }

    /// Starts the watches, and returns once the caches are complete.
    pub async fn start(&self, client: &Client, node: &str, label_keys: &[LabelKey]) -> anyhow::Result<()> {
        let running_here = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
        let caches = Caches {
            pods: self.follow(client, watcher::Config::default().fields(&running_here), label_keys),
            namespaces: self.follow(client, watcher::Config::default(), label_keys),
        };
        tokio::try_join!(caches.pods.wait_until_ready(), caches.namespaces.wait_until_ready())?;
        self.caches.get_or_init(|| caches);
        self.changed.send_replace(());
        Ok(())
    }
}
