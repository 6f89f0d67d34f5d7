//! Every version of each pod's GPU claim. Polling would miss an allocation that is erased and made again.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tessera_api::names::ANNOTATION_POD_CLAIM;

use crate::cluster::{Cluster, items, text};

/// How long the watch must be silent before what it has sent so far is used.
const PAUSE: Duration = Duration::from_millis(2);

pub struct History<'a> {
    cluster: &'a Cluster,
    watch: BoxStream<'static, watcher::Result<Event<ResourceClaim>>>,
    /// By the UID of the pod, oldest first.
    versions: HashMap<String, Vec<Value>>,
}

/// What has become of a claim's first allocation.
pub struct FirstAllocation {
    /// The claim as it was just after.
    pub claim: Value,
    /// Whether some later version has another allocation, or none.
    pub undone: bool,
    /// Whether kube-scheduler has reserved the claim, which it does just before it binds.
    pub reserved: bool,
}

impl<'a> History<'a> {
    /// Follows the claims named `gpu` that are made from templates from now on.
    pub fn start(cluster: &'a Cluster) -> Result<Self> {
        let claims = kube::Api::all(cluster.api.client.clone());
        let mut watch = watcher::watcher(claims, watcher::Config::default()).boxed();
        loop {
            let event = cluster.api.runtime.block_on(watch.try_next())?.context("the watch ended")?;
            if matches!(event, Event::InitDone) {
                break;
            }
        }
        Ok(History { cluster, watch, versions: HashMap::new() })
    }

    fn catch_up(&mut self) -> Result<()> {
        let runtime = &self.cluster.api.runtime;
        while let Ok(event) = runtime.block_on(async { tokio::time::timeout(PAUSE, self.watch.try_next()).await }) {
            if let Event::Apply(claim) | Event::InitApply(claim) = event?.context("the watch ended")? {
                let claim = serde_json::to_value(claim)?;
                if claim["metadata"]["annotations"][ANNOTATION_POD_CLAIM] == "gpu" {
                    let pod = text(&claim["metadata"]["ownerReferences"][0]["uid"]);
                    self.versions.entry(pod.into()).or_default().push(claim);
                }
            }
        }
        Ok(())
    }

    /// `None` until the watch has shown an allocation for the pod.
    pub fn first_allocation(&mut self, pod: &Value) -> Result<Option<FirstAllocation>> {
        self.catch_up()?;
        let versions = self.versions.get(text(&pod["metadata"]["uid"])).into_iter().flatten();
        let since: Vec<&Value> = versions.skip_while(|claim| claim["status"]["allocation"].is_null()).collect();
        Ok(since.first().map(|&first| FirstAllocation {
            claim: first.clone(),
            undone: since.iter().any(|claim| claim["status"]["allocation"] != first["status"]["allocation"]),
            reserved: since.iter().any(|claim| !items(&claim["status"]["reservedFor"]).is_empty()),
        }))
    }
}

impl FirstAllocation {
    pub fn node(&self) -> &str {
        text(&self.claim["status"]["allocation"]["devices"]["results"][0]["pool"])
    }
}
