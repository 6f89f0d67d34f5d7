//! Follows the bindings of a mix's pods on a real control plane.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use tokio::task::JoinHandle;

use super::mix::number_of;
use crate::cluster::Cluster;

#[derive(Clone, Copy)]
pub struct Binding {
    pub at: Instant,
    /// The pod's number.
    pub pod: usize,
}

pub struct Bindings {
    seen: Receiver<Binding>,
    task: JoinHandle<()>,
}

impl Bindings {
    /// Starts to watch the default namespace.
    pub fn watch(cluster: &Cluster) -> Bindings {
        let pods = Api::<PartialObjectMeta<Pod>>::namespaced(cluster.api.client.clone(), "default");
        let bound = watcher(pods, watcher::Config::default().fields("spec.nodeName!="));
        let (sender, seen) = mpsc::channel();
        let task = cluster.api.runtime.spawn(async move {
            let mut bound = bound.default_backoff().applied_objects().boxed();
            let mut known = HashSet::new();
            while let Some(pod) = bound.next().await {
                let pod = match pod.map_err(anyhow::Error::from).and_then(|pod| number_of(&pod.name_any())) {
                    Ok(number) => number,
                    Err(error) => {
                        eprintln!("watching the bindings: {error:#}");
                        continue;
                    }
                };
                let is_new = known.insert(pod);
                if is_new {
                    let Ok(()) = sender.send(Binding { at: Instant::now(), pod }) else { return };
                }
            }
        });
        Bindings { seen, task }
    }

    /// The next binding, or `None` if there is none within `patience`.
    pub fn next(&self, patience: Duration) -> Result<Option<Binding>> {
        match self.seen.recv_timeout(patience) {
            Ok(binding) => Ok(Some(binding)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!("the watch of the bindings has ended"),
        }
    }
}

impl Drop for Bindings {
    fn drop(&mut self) {
        self.task.abort();
    }
}
