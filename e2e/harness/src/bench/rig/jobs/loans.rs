//! Owners and guests in the rig. Each owner has a node with one GPU, which comes and goes with it and has its number.

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tessera_api::gpunode::GpuNode;
use tessera_api::names::{ANNOTATION_LENDING, ANNOTATION_OPPORTUNISTIC, LABEL_ALLOW_OPPORTUNISTIC, LABEL_HEARTBEAT};

use super::{JobRig, OWN_NAMESPACE, node_name};
use crate::cluster::text;

const GUESTS: &str = "batch";

impl JobRig {
    pub fn allow_guests(&mut self) -> Result<()> {
        self.rig.show::<Namespace>(json!({"metadata": {"name": GUESTS, "labels": {LABEL_ALLOW_OPPORTUNISTIC: "true"}}}))
    }

    pub fn add_owner(&mut self, job: usize) -> Result<()> {
        self.rig.add_node(job as u32, 1)?;
        self.submit_with(job, "serving", 1, |pod| {
            pod["spec"]["priority"] = 1.into();
            pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node_name(job as u32)});
        })
    }

    pub fn remove_owner(&mut self, job: usize) {
        self.rig.forget::<GpuNode>("", &node_name(job as u32));
        self.rig.forget::<Node>("", &node_name(job as u32));
        self.remove(job);
    }

    pub fn add_guest(&mut self, job: usize) -> Result<()> {
        self.submit_with(job, GUESTS, 1, |pod| {
            let status = json!({"name": "gpu", "resourceClaimName": pod["metadata"]["name"]});
            pod["metadata"]["annotations"] = json!({ANNOTATION_OPPORTUNISTIC: "suspend"});
            pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": "gpu"}]);
            pod["status"]["resourceClaimStatuses"] = json!([status]);
        })
    }

    /// The UID of the job's first claim, and the first device that it was allocated.
    fn allocated(&self, job: usize) -> Result<(&Value, &Value)> {
        let job = self.jobs.get(&job).context("there is no such job")?;
        let claim = &self.members[&job.pods[0]].claim;
        Ok((&claim["metadata"]["uid"], &claim["status"]["allocation"]["devices"]["results"][0]))
    }

    /// The owner whose GPU a guest has got.
    pub fn owner_of(&self, guest: usize) -> Result<usize> {
        let (_, result) = self.allocated(guest)?;
        let is_there =
            |job: &usize| text(&result["device"]).ends_with("-lent") && result["pool"] == node_name(*job as u32);
        self.jobs.keys().copied().find(is_there).with_context(|| format!("{result} is no loan"))
    }

    /// Does what the plugin of the owner's node would.
    pub fn report(&mut self, owner: usize, is_lendable: bool) -> Result<()> {
        let (uid, result) = self.allocated(owner)?;
        let report = if is_lendable { json!({"lendable": {text(&result["device"]): [uid]}}) } else { json!({}) };
        let node = node_name(owner as u32);
        let metadata = json!({
            "name": node, "namespace": OWN_NAMESPACE,
            "labels": {LABEL_HEARTBEAT: "true"}, "annotations": {ANNOTATION_LENDING: report.to_string()},
        });
        let spec = json!({"holderIdentity": node, "renewTime": MicroTime(Timestamp::UNIX_EPOCH)});
        self.rig.show::<Lease>(json!({"metadata": metadata, "spec": spec}))
    }
}
