//! Deployments and Jobs in the default namespace. Each has the name of the pod that it is given, as does the label
//! `app` of its pods.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::collection;
use crate::cluster::Cluster;
use crate::machine::eventually;

fn template(pod: &Value) -> Value {
    let metadata = &pod["metadata"];
    let labels = json!({"app": metadata["name"]});
    json!({"metadata": {"labels": labels, "annotations": metadata["annotations"]}, "spec": pod["spec"]})
}

impl Cluster {
    pub fn deploy(&self, pod: &Value, replicas: usize) -> Result<()> {
        let name = &pod["metadata"]["name"];
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template(pod)});
        let deployment = json!({"metadata": {"name": name}, "spec": spec});
        self.api.create("/apis/apps/v1/namespaces/default/deployments", &deployment)?;
        Ok(())
    }

    pub fn start_job(&self, pod: &Value) -> Result<()> {
        let mut job = json!({"metadata": {"name": pod["metadata"]["name"]}, "spec": {"template": template(pod)}});
        job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
        self.api.create("/apis/batch/v1/namespaces/default/jobs", &job)?;
        Ok(())
    }

    /// Waits until `count` pods have this value of the label `app`, and returns them.
    pub fn pods_of(&self, app: &str, count: usize) -> Result<Vec<Value>> {
        eventually(&format!("{count} pods of {app}"), || {
            let pods = self.api.list(&format!("{}?labelSelector=app={app}", collection("pods", "")))?;
            ensure!(pods.len() == count, "there are {}", pods.len());
            Ok(pods)
        })
    }
}
