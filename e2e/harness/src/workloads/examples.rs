//! The examples that name real images, with a stand-in for each program. What they ask of Tessera stays as it is.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{collection, volumes};
use crate::cluster::{Cluster, items, text};
use crate::images::WORKLOAD;
use crate::machine::Run;

/// The label of the ConfigMaps that [`Cluster::clear`] removes.
const LABEL: &str = "example.com/example";

/// Has each container run `script`, with no probe, and with no request for CPU and memory that a small node lacks.
fn put_stand_in(template: &mut Value, script: &str) {
    template["spec"]["terminationGracePeriodSeconds"] = 2.into();
    let containers = template["spec"]["containers"].as_array_mut().into_iter().flatten();
    for container in containers.filter_map(Value::as_object_mut) {
        for field in ["args", "startupProbe", "readinessProbe", "livenessProbe", "resources"] {
            container.remove(field);
        }
        container.insert("image".into(), WORKLOAD.into());
        container.insert("command".into(), json!(["sh", "-c", script]));
    }
}

/// The pods that the KubeRay operator would make.
fn pods_of_ray(ray: &Value) -> Vec<Value> {
    let pod = |name: String, template: &Value| {
        let mut pod = template.clone();
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["name"] = format!("{}-{name}", text(&ray["metadata"]["name"])).into();
        pod
    };
    let mut pods = vec![pod("head".into(), &ray["spec"]["headGroupSpec"]["template"])];
    for group in items(&ray["spec"]["workerGroupSpecs"]) {
        for replica in 0..group["replicas"].as_u64().unwrap_or(1) {
            pods.push(pod(format!("{}-{replica}", text(&group["groupName"])), &group["template"]));
        }
    }
    pods
}

fn objects(manifest: &str, script: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for object in serde_saphyr::from_multiple::<Value>(manifest)? {
        if object["kind"] == "RayCluster" {
            objects.extend(pods_of_ray(&object));
        } else {
            objects.push(object);
        }
    }
    for object in &mut objects {
        match text(&object["kind"]) {
            "Pod" => put_stand_in(object, script),
            "Deployment" | "StatefulSet" | "Job" => put_stand_in(&mut object["spec"]["template"], script),
            "ConfigMap" => object["metadata"]["labels"][LABEL] = "true".into(),
            _ => {}
        }
    }
    Ok(objects)
}

impl Cluster {
    /// The text of a file in `deploy/examples`.
    pub fn example(&self, file: &str) -> Result<String> {
        std::fs::read_to_string(self.machine.repo.join("deploy/examples").join(file))
            .with_context(|| format!("reading {file}"))
    }

    /// Applies the manifest with `script` for its programs, and gives each of its claims a volume.
    pub fn apply_with_stand_in(&self, namespace: &str, manifest: &str, script: &str) -> Result<()> {
        let objects = objects(manifest, script)?;
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let arguments = ["apply", "--warnings-as-errors", "-n", namespace, "-f", "-"];
        self.command("kubectl").args(arguments).output_with(&list.to_string())?;
        for claim in objects.iter().filter(|object| object["kind"] == "PersistentVolumeClaim") {
            volumes::provision_folder(self, &format!("{namespace}/{}", text(&claim["metadata"]["name"])))?;
        }
        Ok(())
    }

    pub(super) fn remove_examples(&self, namespace: &str) -> Result<()> {
        self.api.delete(&format!("{}?labelSelector={LABEL}", collection("configmaps", &format!("{namespace}/"))))
    }
}
