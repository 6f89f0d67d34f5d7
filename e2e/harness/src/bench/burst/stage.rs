//! Sets a cluster up for one burst after another.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tessera_api::names::GATE;

use crate::bench::mix::storage::{self, Storage};
use crate::bench::mix::{KINDS, Replica, ZONE_LABEL, zone_of};
use crate::cluster::Cluster;
use crate::cluster::local::{Local, write_scheduler_config};
use crate::machine::eventually;
use crate::workloads::{collection, volumes};

const STORAGE_GROUP: &str = "/apis/storage.k8s.io/v1";

/// Who allocates: Tessera, or kube-scheduler with one of its ways of scoring.
#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Tessera,
    Default,
    MostAllocated,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Contender::Tessera => "Tessera",
            Contender::Default => "kube-scheduler, default scoring",
            Contender::MostAllocated => "kube-scheduler, MostAllocated",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gating {
    /// Pods get the gate if Tessera runs.
    ByWebhook,
    /// Pods are created with the gate.
    InSpec,
}

pub struct Stage<'a> {
    pub cluster: &'a Cluster,
    local: Local,
    pub nodes: u32,
    installed: Contender,
    has_workloads: bool,
}

impl<'a> Stage<'a> {
    /// The cluster must be new.
    pub fn new(cluster: &'a Cluster) -> Result<Stage<'a>> {
        let local = Local::find(&cluster.machine)?;
        let nodes = cluster.options.hollow_nodes;
        let stage = Stage { cluster, local, nodes, installed: Contender::Tessera, has_workloads: false };
        stage.post(&format!("{STORAGE_GROUP}/storageclasses"), storage::classes())?;
        stage.post(&format!("{STORAGE_GROUP}/csidrivers"), storage::drivers())?;
        stage.equip_nodes()?;
        Ok(stage)
    }

    fn post(&self, path: &str, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let api = &self.cluster.api;
        let creations = objects.into_iter().map(|object| async move {
            api.send("POST", path, &object).await?;
            Ok(())
        });
        api.runtime.block_on(futures::stream::iter(creations).buffered(2).try_collect())
    }

    /// Gives each node a zone and storage drivers.
    fn equip_nodes(&self) -> Result<()> {
        for number in 0..self.nodes {
            let name = format!("hollow-{number}");
            let zone = json!({"metadata": {"labels": {ZONE_LABEL: zone_of(number)}}});
            self.cluster.api.patch(&format!("/api/v1/nodes/{name}"), &zone)?;
            self.cluster.api.create(&format!("{STORAGE_GROUP}/csinodes"), &storage::csi_node(&name))?;
        }
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        if self.has_workloads {
            // A scheduler in the middle of a long search would carry that into the next run.
            self.local.without("kube-scheduler", || {
                self.cluster.clear()?;
                volumes::remove_all(self.cluster)
            })?;
            self.has_workloads = false;
        }
        Ok(())
    }

    /// Removes the last burst, and has this contender allocate from now on.
    pub fn install(&mut self, contender: Contender) -> Result<()> {
        self.clear()?;
        if contender == self.installed {
            return Ok(());
        }
        let scoring = if contender == Contender::MostAllocated { "MostAllocated" } else { "LeastAllocated" };
        self.local.without("kube-scheduler", || {
            write_scheduler_config(&self.cluster.machine, &self.cluster.options, scoring)
        })?;
        self.installed = contender;
        self.cluster.install(if contender == Contender::Tessera { &[] } else { &["controller.replicas=0"] })
    }

    /// Removes the last burst, and creates the templates and the volumes for these pods.
    pub fn prepare(&mut self, pods: &[Replica]) -> Result<()> {
        self.clear()?;
        self.has_workloads = true;
        for kind in &KINDS {
            self.cluster.template(kind.name, &kind.devices())?;
        }
        let path = collection("persistentvolumeclaims", "");
        let claims = Vec::from_iter(pods.iter().filter_map(Replica::new_volume_claim));
        let with_volumes = Vec::from_iter(claims.iter().filter(|claim| claim.storage != Storage::NewDisk));
        self.post(volumes::VOLUMES, with_volumes.iter().map(|claim| claim.volume("default")))?;
        self.post(&path, claims.iter().map(|claim| claim.object()))?;
        eventually("the volumes to be bound", || {
            let bound =
                self.cluster.api.list(&path)?.iter().filter(|claim| claim["status"]["phase"] == "Bound").count();
            holds!(bound == with_volumes.len(), "{bound} of {} are", with_volumes.len())
        })
    }

    pub fn create(&self, pods: &[Replica], gating: Gating) -> Result<()> {
        let object = |replica: &Replica| {
            let mut pod = replica.pod();
            if gating == Gating::InSpec {
                pod["spec"]["schedulingGates"] = json!([{"name": GATE}]);
            }
            pod
        };
        self.post(&collection("pods", ""), pods.iter().map(object))
    }

    /// Waits until Kubernetes has made every pod's claim.
    pub fn wait_for_claims(&self) -> Result<()> {
        let has_claim = |pod: &Value| !pod["status"]["resourceClaimStatuses"].is_null();
        eventually("the claims", || holds!(self.cluster.api.list(&collection("pods", ""))?.iter().all(has_claim)))
    }

    /// Stops the installed contender while `work` runs. Its argument says how to create pods that wait for the contender.
    pub fn while_stopped<T>(&self, work: impl FnOnce(Gating) -> Result<T>) -> Result<T> {
        if self.installed != Contender::Tessera {
            return self.local.without("kube-scheduler", || work(Gating::ByWebhook));
        }
        self.cluster.scale_controller(0)?;
        let result = work(Gating::InSpec)?;
        self.cluster.scale_controller(2)?;
        Ok(result)
    }
}
