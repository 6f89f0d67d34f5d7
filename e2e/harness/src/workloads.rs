//! Pods and claims for scenarios and benchmarks. A name is `namespace/name`, or a name in the default namespace.

mod examples;
pub mod history;
pub mod loans;
pub mod nics;
pub mod owners;
pub mod volumes;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tessera_api::names::{ANNOTATION_OBSTACLE, CONTROLLER, GATE, LABEL_CHECK, LABEL_TRANSLATE};

pub use crate::cluster::is_ready;
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::golden::output;
use crate::images::{IDLE, WORKLOAD};
use crate::machine::eventually;

/// The namespaces that workloads use.
pub const NAMESPACES: [&str; 2] = ["default", "other"];
pub const GPU_BUDGETS: &str = "/apis/tessera.dev/v1alpha1/gpubudgets";

/// The namespace and the object's own name.
fn split(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

/// The path of a collection, such as `pods`, in the namespace of `name`.
pub fn collection(kind: &str, name: &str) -> String {
    let group = if kind.starts_with("resourceclaim") { "/apis/resource.k8s.io/v1" } else { "/api/v1" };
    format!("{group}/namespaces/{}/{kind}", split(name).0)
}

pub fn path(kind: &str, name: &str) -> String {
    format!("{}/{}", collection(kind, name), split(name).1)
}

/// A container that runs `script` and then waits, with these claims.
pub fn container(name: &str, script: &str, claims: Value) -> Value {
    let command = json!(["sh", "-c", format!("{script}\n{IDLE}")]);
    json!({"name": name, "image": WORKLOAD, "command": command, "resources": {"claims": claims}})
}

/// A pod whose one container has all of `claims`.
pub fn pod(name: &str, claims: Value) -> Value {
    let used = Value::from_iter(items(&claims).iter().map(|claim| json!({"name": claim["name"]})));
    let spec = json!({
        "containers": [container("main", "", used)],
        "resourceClaims": claims,
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": false,
    });
    json!({"metadata": {"name": split(name).1}, "spec": spec})
}

/// A pod with one claim, from this template.
pub fn pod_of(name: &str, template: &str) -> Value {
    pod(name, json!([{"name": "gpu", "resourceClaimTemplateName": split(template).1}]))
}

/// Has the pod's first container run `script` before it waits.
pub fn set_script(pod: &mut Value, script: &str) {
    pod["spec"]["containers"][0]["command"][2] = format!("{script}\n{IDLE}").into();
}

/// The parameters of NVIDIA's `GpuConfig` with this `sharing`.
pub fn gpu_config(sharing: Value) -> Value {
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing})
}

pub fn long_time_slice() -> Value {
    gpu_config(json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}))
}

/// A scheduling gate of someone other than Tessera. [`Cluster::lift_foreign_gate`] takes it off.
pub fn foreign_gate() -> Value {
    json!([{"name": "example.com/hold"}])
}

/// The names of the devices that a claim was given.
pub fn devices(claim: &Value) -> Vec<String> {
    items(&claim["status"]["allocation"]["devices"]["results"])
        .iter()
        .map(|result| text(&result["device"]).into())
        .collect()
}

/// Whether the API server says that Tessera's controller wrote the claim's allocation.
pub fn by_controller(claim: &Value) -> bool {
    let wrote =
        |entry: &Value| entry["manager"] == CONTROLLER && !entry["fieldsV1"]["f:status"]["f:allocation"].is_null();
    items(&claim["metadata"]["managedFields"]).iter().any(wrote)
}

impl Cluster {
    /// Creates a ResourceClaimTemplate. Admission does not check it, so that scenarios can see what becomes of a bad
    /// claim that got past admission.
    pub fn template(&self, name: &str, devices: &Value) -> anyhow::Result<()> {
        let metadata = json!({"name": split(name).1, "labels": {LABEL_CHECK: "false"}});
        let template = json!({"metadata": metadata, "spec": {"spec": {"devices": devices}}});
        self.api.create(&collection("resourceclaimtemplates", name), &template)?;
        Ok(())
    }

    /// Creates a template and a pod that uses it, after `adjust` has changed the pod.
    pub fn submit_with(&self, name: &str, devices: &Value, adjust: impl FnOnce(&mut Value)) -> anyhow::Result<()> {
        self.template(name, devices)?;
        let mut pod = pod_of(name, name);
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": self.node()});
        adjust(&mut pod);
        self.api.create(&collection("pods", name), &pod)?;
        Ok(())
    }

    /// Submits a pod for the first node.
    pub fn submit(&self, name: &str, devices: &Value) -> anyhow::Result<()> {
        self.submit_with(name, devices, |_| ())
    }

    pub fn submit_running(&self, name: &str, devices: &Value, script: &str) -> anyhow::Result<()> {
        self.submit_with(name, devices, |pod| set_script(pod, script))
    }

    pub fn pod(&self, name: &str) -> anyhow::Result<Value> {
        self.api.get(&path("pods", name))
    }

    /// Waits until the pod runs.
    pub fn running(&self, name: &str) -> anyhow::Result<Value> {
        eventually(&format!("pod {name} to run"), || {
            let pod = self.pod(name)?;
            ensure!(is_ready(&pod), "its events: {:?}", self.events(name)?);
            Ok(pod)
        })
    }

    /// Waits until the pod is bound, and returns its node.
    pub fn bound(&self, name: &str) -> anyhow::Result<String> {
        eventually(&format!("pod {name} to be bound"), || {
            let pod = self.pod(name)?;
            ensure!(pod["spec"]["nodeName"].is_string(), "its events: {:?}", self.events(name)?);
            Ok(text(&pod["spec"]["nodeName"]).into())
        })
    }

    /// Leaves the pod with no scheduling gate but Tessera's.
    pub fn lift_foreign_gate(&self, name: &str) -> anyhow::Result<()> {
        self.api.patch(&path("pods", name), &json!({"spec": {"schedulingGates": [{"name": GATE}]}}))?;
        Ok(())
    }

    /// Waits until the pod no longer exists.
    pub fn gone(&self, name: &str) -> anyhow::Result<()> {
        let query = format!("{}?fieldSelector=metadata.name={}", collection("pods", name), split(name).1);
        eventually(&format!("pod {name} to go"), || {
            holds!(self.api.list(&query)?.is_empty(), "its events: {:?}", self.events(name)?)
        })
    }

    /// Deletes the pod, and does not wait.
    pub fn end(&self, name: &str) -> anyhow::Result<()> {
        self.api.delete(&path("pods", name))
    }

    /// The pod's first claim.
    pub fn claim_of(&self, name: &str) -> anyhow::Result<Value> {
        let pod = self.pod(name)?;
        let claim = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str();
        let claim = claim
            .or(pod["spec"]["resourceClaims"][0]["resourceClaimName"].as_str())
            .context("the pod has no claim yet")?;
        self.api.get(&format!("{}/{claim}", collection("resourceclaims", name)))
    }

    /// Runs a script in a container of the pod, or in its first if `container` is empty.
    pub fn exec(&self, name: &str, container: &str, script: &str) -> anyhow::Result<String> {
        let (namespace, name) = split(name);
        self.kubectl(&["exec", "-n", namespace, name, "-c", container, "--", "sh", "-c", script])
    }

    /// Waits until the pod runs, and returns the lines of `nvidia-smi -L` in one of its containers.
    pub fn sees_in(&self, name: &str, container: &str) -> anyhow::Result<Vec<String>> {
        self.running(name)?;
        Ok(self.exec(name, container, "nvidia-smi -L")?.lines().map(|line| line.trim().to_owned()).collect())
    }

    /// As [`Cluster::sees_in`], for the pod's first container.
    pub fn sees(&self, name: &str) -> anyhow::Result<Vec<String>> {
        self.sees_in(name, "")
    }

    /// Waits until the pod's log has `words`, and returns the log.
    pub fn logged(&self, name: &str, words: &str) -> anyhow::Result<String> {
        eventually(&format!("{words:?} in the log of {name}"), || {
            let log = self
                .api
                .get_text(&format!("{}/log", path("pods", name)))
                .with_context(|| format!("{:?}", self.events(name)))?;
            ensure!(log.contains(words), "it has: {log}");
            Ok(log)
        })
    }

    /// The pod's events, as `Reason: message`.
    pub fn events(&self, name: &str) -> anyhow::Result<Vec<String>> {
        let events = self.api.list(&format!(
            "{}?fieldSelector=involvedObject.name={}",
            collection("events", name),
            split(name).1
        ))?;
        Ok(events.iter().map(|event| format!("{}: {}", text(&event["reason"]), text(&event["message"]))).collect())
    }

    /// Waits for one event of the pod that has all of `words`, and returns it.
    pub fn told(&self, name: &str, words: &[&str]) -> anyhow::Result<String> {
        eventually(&format!("an event with {words:?} on {name}"), || {
            let events = self.events(name)?;
            events
                .iter()
                .find(|event| words.iter().all(|word| event.contains(word)))
                .cloned()
                .with_context(|| format!("it has {events:#?}"))
        })
    }

    /// Waits for an event that says that the pod waits for this obstacle, and returns its message.
    pub fn hindered_by(&self, name: &str, obstacle: &str) -> anyhow::Result<String> {
        let query = format!("{}?fieldSelector=involvedObject.name={}", collection("events", name), split(name).1);
        eventually(&format!("{name} to be told of the obstacle {obstacle}"), || {
            let events = self.api.list(&query)?;
            match events.iter().find(|event| event["metadata"]["annotations"][ANNOTATION_OBSTACLE] == obstacle) {
                Some(event) => Ok(text(&event["message"]).into()),
                None => anyhow::bail!("it has {:#?}", self.events(name)?),
            }
        })
    }

    /// Waits until `kubectl` answers `command` with all of `words`, and returns the answer.
    pub fn says(&self, command: &str, words: &[&str]) -> anyhow::Result<String> {
        eventually(&format!("`{command}` to say {words:?}"), || {
            let said = output(self, command)?;
            ensure!(words.iter().all(|word| said.contains(word)), "it says: {said}");
            Ok(said)
        })
    }

    /// What `kubectl` prints, warnings and errors included, for `command -f` with this pod.
    pub fn answer_for_pod(&self, command: &str, mut pod: Value) -> anyhow::Result<String> {
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        let file = tempfile::Builder::new().suffix(".json").tempfile()?;
        std::fs::write(&file, pod.to_string())?;
        output(self, &format!("{command} -f {}", file.path().display()))
    }

    /// Creates a ResourceQuota, and waits until it is enforced.
    pub fn set_quota(&self, name: &str, hard: Value) -> anyhow::Result<()> {
        let quota = json!({"metadata": {"name": split(name).1}, "spec": {"hard": hard}});
        self.api.create(&collection("resourcequotas", name), &quota)?;
        eventually("the quota to be counted", || {
            holds!(self.api.get(&path("resourcequotas", name))?["status"]["used"].is_object())
        })
    }

    /// Deletes a collection, and waits until it is empty.
    pub fn delete_all(&self, collection: &str) -> anyhow::Result<()> {
        eventually(&format!("{collection} to go"), || {
            self.api.delete(collection)?;
            let left = self.api.list(collection)?;
            holds!(left.is_empty(), "{} remain, such as {}", left.len(), left[0])
        })
    }

    /// The GPUs that have holder claims.
    pub fn holders(&self) -> anyhow::Result<Vec<String>> {
        Ok(self
            .api
            .list(&format!("/apis/resource.k8s.io/v1/namespaces/{NAMESPACE}/resourceclaims"))?
            .iter()
            .flat_map(devices)
            .collect())
    }

    /// A label whose value is null is taken away.
    pub fn label_namespace(&self, namespace: &str, labels: Value) -> anyhow::Result<()> {
        self.api.patch(&format!("/api/v1/namespaces/{namespace}"), &json!({"metadata": {"labels": labels}}))?;
        Ok(())
    }

    /// Gives a namespace the label for translation, or takes it away.
    pub fn translate(&self, namespace: &str, on: bool) -> anyhow::Result<()> {
        let label = if on { Some("true") } else { None };
        self.label_namespace(namespace, json!({LABEL_TRANSLATE: label}))
    }

    /// Waits until a pod with this label exists and passes `test`, and returns its name.
    pub fn pod_labelled(&self, label: &str, test: impl Fn(&Value) -> bool) -> anyhow::Result<String> {
        eventually(&format!("a pod with {label}"), || {
            let pods = self.api.list(&format!("{}?labelSelector={label}", collection("pods", "")))?;
            let pod = pods.iter().find(|pod| test(pod)).with_context(|| format!("there are {pods:?}"))?;
            Ok(text(&pod["metadata"]["name"]).into())
        })
    }

    /// Removes all workloads, and waits until they have gone. Creates their namespaces if need be.
    pub fn clear(&self) -> anyhow::Result<()> {
        for namespace in NAMESPACES {
            let name = format!("{namespace}/");
            if self.api.get(&format!("/api/v1/namespaces/{namespace}")).is_err() {
                let labels = json!({"pod-security.kubernetes.io/enforce": "privileged"});
                self.api.create("/api/v1/namespaces", &json!({"metadata": {"name": namespace, "labels": labels}}))?;
                eventually("a service account", || self.api.get(&path("serviceaccounts", &format!("{name}default"))))?;
            }
            self.translate(namespace, false)?;
            self.allow_guests(namespace, false)?;
            self.remove_examples(namespace)?;
            for (group, kind) in [
                ("apis/apps", "deployments"),
                ("apis/apps", "statefulsets"),
                ("apis/batch", "jobs"),
                ("apis/policy", "poddisruptionbudgets"),
                ("api", "resourcequotas"),
            ] {
                self.api.delete(&format!("/{group}/v1/namespaces/{namespace}/{kind}?propagationPolicy=Background"))?;
            }
            for kind in ["pods", "resourceclaims", "resourceclaimtemplates"] {
                self.delete_all(&collection(kind, &name))?;
            }
            self.api.delete(&collection("events", &name))?;
        }
        // A released chart has no such kind.
        if self.api.get(GPU_BUDGETS).is_ok() {
            self.api.delete(GPU_BUDGETS)?;
        }
        Ok(())
    }
}
