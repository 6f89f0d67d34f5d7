//! Pods that lend their GPUs (owners), and pods that borrow them (guests).

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::names::{
    ANNOTATION_LENDING, ANNOTATION_OPPORTUNISTIC, ANNOTATION_SUSPEND_AFTER, LABEL_ALLOW_OPPORTUNISTIC,
};

use super::{set_script, split};
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::machine::eventually;

/// The file whose appearance makes a [`NOTEBOOK`] call CUDA.
pub const DEMAND: &str = "/tmp/work";
/// A program that holds memory, and is idle until then.
pub const NOTEBOOK: &str = "gpu-load --memory 2Gi --on-demand /tmp/work";

/// Has the pod run `script` as a user who is not root, on a read-only root.
pub fn confine(pod: &mut Value, script: &str) {
    set_script(pod, script);
    pod["spec"]["volumes"] = json!([{"name": "tmp", "emptyDir": {}}]);
    let container = &mut pod["spec"]["containers"][0];
    container["volumeMounts"] = json!([{"name": "tmp", "mountPath": "/tmp"}]);
    container["securityContext"] =
        json!({"runAsUser": 1000, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
}

pub fn agree_to_lend(pod: &mut Value) {
    pod["metadata"]["annotations"][ANNOTATION_SUSPEND_AFTER] = "1s".into();
}

pub fn agree_to_borrow(pod: &mut Value, departure: &str) {
    pod["metadata"]["annotations"][ANNOTATION_OPPORTUNISTIC] = departure.into();
}

impl Cluster {
    pub fn allow_guests(&self, namespace: &str, on: bool) -> Result<()> {
        let label = if on { Some("true") } else { None };
        self.label_namespace(namespace, json!({LABEL_ALLOW_OPPORTUNISTIC: label}))
    }

    pub fn submit_owner(&self, name: &str, devices: &Value, script: &str) -> Result<()> {
        self.submit_with(name, devices, |pod| {
            confine(pod, script);
            agree_to_lend(pod);
        })
    }

    /// A guest that keeps a whole GPU busy, and holds so much of it.
    pub fn submit_guest(&self, name: &str, departure: &str, memory: &str) -> Result<()> {
        self.submit_with(name, &whole(1), |pod| {
            confine(pod, &format!("gpu-load --memory {memory}; echo ended with $?"));
            agree_to_borrow(pod, departure);
        })
    }

    /// What the first node's plugin reports.
    pub fn loans(&self) -> Result<Value> {
        let lease = self
            .api
            .get(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/{}.plugin", self.node()))?;
        Ok(serde_json::from_str(lease["metadata"]["annotations"][ANNOTATION_LENDING].as_str().unwrap_or("{}"))?)
    }

    /// Waits until the plugin reports that the pod is, for example, `suspended`.
    pub fn stands(&self, name: &str, standing: &str) -> Result<()> {
        eventually(&format!("{name} to be {standing}"), || {
            let report = self.loans()?;
            let own = items(&report["pods"]).iter().find(|pod| pod["pod"] == split(name).1);
            let own = own.with_context(|| format!("the report is {report}, and its events {:?}", self.events(name)))?;
            ensure!(text(&own["standing"]) == standing, "the report is {report}");
            Ok(())
        })
    }

    /// Has a pod call CUDA, and waits until it has finished this round.
    pub fn demand(&self, name: &str, round: u32) -> Result<String> {
        self.exec(name, "", &format!("touch {DEMAND}"))?;
        self.logged(name, &format!("round {round} "))
    }
}
