//! Tessera's release in a development cluster: installing it, reading what it publishes, and stopping its parts.

use std::process::Command;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tessera_api::names::{GATE, LABEL_OUTDATED};
use tessera_simulator::Spec;

use super::local::Local;
use super::{Cluster, DRIVER_DIR, NAMESPACE, is_ready, items, text};
use crate::images::{self, IDLE, WORKLOAD};
use crate::machine::{Run, eventually};

pub const CONTROLLER_PROGRAM: &str = "tessera-controller\0serve";

/// A pod with a claim, which the webhook must give its gate.
fn probe_pod() -> Value {
    let command = json!(["sh", "-c", format!("\n{IDLE}")]);
    let resources = json!({"claims": [{"name": "gpu"}]});
    let spec = json!({
        "containers": [{"name": "main", "image": WORKLOAD, "command": command, "resources": resources}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "probe"}],
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": false,
    });
    json!({"metadata": {"name": "probe"}, "spec": spec})
}

impl Cluster {
    /// Installs or upgrades the chart with the cluster's values and then `values`, and waits until it serves.
    pub fn install(&self, values: &[&str]) -> anyhow::Result<()> {
        self.upgrade(values)?;
        self.wait_until_serving()?;
        self.wait_for_mps_pods()
    }

    /// As [`Cluster::install`], without the harness's own waits.
    pub fn upgrade(&self, values: &[&str]) -> anyhow::Result<()> {
        let mut helm =
            self.chart_command("helm", &["upgrade", "--install", "--create-namespace", "--reset-values"], values);
        helm.args(self.helm_flags()).output_of()?;
        Ok(())
    }

    /// For an upgrade or a rollback.
    pub fn helm_flags(&self) -> &'static [&'static str] {
        if self.options.strict { &["--wait", "--timeout=150s"] } else { &["--force-conflicts"] }
    }

    /// A command of `helm` or `helm3` on the release and the chart, with the cluster's values and then `values`.
    pub fn chart_command(&self, program: &str, words: &[&str], values: &[&str]) -> Command {
        let mut helm = self.command(program);
        helm.args(words).args(["-n", NAMESPACE, "tessera"]).arg(self.machine.repo.join("deploy/helm/tessera"));
        let driver = if self.options.is_real() {
            "hardware.readOnly=true".into()
        } else {
            format!("nvidiaDriverRoot={DRIVER_DIR}")
        };
        let kubelet = format!("kubeletPlugin.kubeletDir={}", self.options.kubelet_dir);
        let own = [format!("image.repository={}", images::TESSERA), "image.tag=dev".into(), driver, kubelet];
        for value in own.iter().chain(&self.options.set).map(String::as_str).chain(values.iter().copied()) {
            helm.args(["--set", value]);
        }
        helm
    }

    /// Waits until the controller has replaced the MPS supervisors that it can.
    pub fn wait_for_mps_pods(&self) -> anyhow::Result<()> {
        eventually("the MPS supervisors", || {
            let claims = self.api.list("/apis/resource.k8s.io/v1/resourceclaims")?;
            if self.own_pods("tessera-controller")?.is_empty() || !claims.is_empty() {
                return Ok(());
            }
            let set = self.api.get(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/tessera-mps"))?;
            let status = &set["status"];
            ensure!(status["observedGeneration"] == set["metadata"]["generation"]);
            ensure!(status["updatedNumberScheduled"] == status["desiredNumberScheduled"], "{status}");
            let pods = self.own_pods("tessera-mps")?;
            let is_current = |pod: &Value| is_ready(pod) && pod["metadata"]["labels"][LABEL_OUTDATED].is_null();
            holds!(status["desiredNumberScheduled"] == pods.len() && pods.iter().all(is_current), "one is outdated")
        })
    }

    /// Waits until the chart's pods are those that it asks for, the webhook answers, and each node's GPUs are listed.
    pub fn wait_until_serving(&self) -> anyhow::Result<()> {
        let replicas = eventually("Tessera's pods", || self.check_rolled_out())?;
        for node in &self.nodes {
            eventually("the node's GPUs", || self.check_gpus_published(node))?;
        }
        eventually("the webhook", || {
            let admitted = self.api.create("/api/v1/namespaces/default/pods?dryRun=All", &probe_pod())?;
            ensure!(replicas == 0 || admitted["spec"]["schedulingGates"][0]["name"] == GATE, "the pod got no gate");
            Ok(())
        })
    }

    /// Checks that the chart's pods are all current and ready, and returns the number of the controller's replicas.
    fn check_rolled_out(&self) -> anyhow::Result<u64> {
        let deployment =
            self.api.get(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/tessera-controller"))?;
        let plugins =
            self.api.get(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/tessera-kubelet-plugin"))?;
        let number = |value: &Value| value.as_u64().unwrap_or(0);
        let replicas = number(&deployment["spec"]["replicas"]);
        let nodes = number(&plugins["status"]["desiredNumberScheduled"]);
        for workload in [&deployment, &plugins] {
            ensure!(workload["status"]["observedGeneration"] == workload["metadata"]["generation"]);
        }
        ensure!(number(&deployment["status"]["updatedReplicas"]) == replicas);
        ensure!(number(&plugins["status"]["updatedNumberScheduled"]) == nodes);
        let pods = self
            .api
            .list(&format!("/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/part-of=tessera"))?;
        if let Some(pod) = pods.iter().find(|pod| !is_ready(pod)) {
            anyhow::bail!("{} is not ready: {}", pod["metadata"]["name"], pod["status"]);
        }
        // Each node has a plugin and an MPS supervisor.
        ensure!(nodes > 0 && pods.len() as u64 == replicas + 2 * nodes, "there are {} pods", pods.len());
        Ok(replicas)
    }

    /// Checks that the node's plugin has written its `GpuNode`, its ResourceSlices and its heartbeat.
    fn check_gpus_published(&self, node: &str) -> anyhow::Result<()> {
        let status = self.gpu_node(node)?;
        ensure!(status["driver"]["version"] != "" && !items(&status["gpus"]).is_empty(), "{}", status["summary"]);
        ensure!(!self.slices(node)?.is_empty(), "{}", status["summary"]);
        let lease =
            self.api.get(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/{node}.plugin"))?;
        ensure!(!lease["spec"]["renewTime"].is_null(), "the plugin has no heartbeat");
        Ok(())
    }

    /// The status of a node's `GpuNode`.
    pub fn gpu_node(&self, node: &str) -> anyhow::Result<Value> {
        Ok(self.api.get(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{node}"))?["status"].take())
    }

    pub fn slices(&self, node: &str) -> anyhow::Result<Vec<Value>> {
        self.api.list(&format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName={node}"))
    }

    /// The devices that a node publishes.
    pub fn devices(&self, node: &str) -> anyhow::Result<Vec<Value>> {
        Ok(self.slices(node)?.iter().flat_map(|slice| items(&slice["spec"]["devices"])).cloned().collect())
    }

    /// Tessera's pods of one kind, such as `tessera-controller`.
    pub fn own_pods(&self, name: &str) -> anyhow::Result<Vec<Value>> {
        self.api.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/name={name}"))
    }

    /// Replaces the plugin's pods, and waits for the new ones.
    pub fn restart_plugins(&self) -> anyhow::Result<()> {
        self.api.delete(&format!(
            "/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/name=tessera-kubelet-plugin"
        ))?;
        self.wait_until_serving()
    }

    /// Stops the plugins while `work` runs, and starts them again.
    pub fn without_plugins<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        // No node has the label `paused`.
        let select_nodes = |value: Value| {
            let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {"paused": value}}}}});
            self.api.patch(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/tessera-kubelet-plugin"), &patch)
        };
        select_nodes("true".into())?;
        eventually("the plugins to stop", || holds!(self.own_pods("tessera-kubelet-plugin")?.is_empty()))?;
        let result = work();
        select_nodes(Value::Null)?;
        let value = result?;
        self.wait_until_serving()?;
        Ok(value)
    }

    /// Gives a node other GPUs, as on a new machine.
    pub fn set_gpus(&self, spec: &Spec) -> anyhow::Result<()> {
        self.without_plugins(|| {
            self.backend.install_gpus(spec)?;
            let stored = format!("{0}/health.json {0}/claims", self.plugin_dir());
            let of_this_boot = "/var/run/cdi/tessera* /run/tessera/activity.json /run/tessera/lending.json";
            self.backend.shell(&spec.node, &format!("rm -rf {stored} {of_this_boot}"))?;
            let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases");
            self.api.delete(&format!("{leases}?fieldSelector=metadata.name={}.plugin", spec.node))?;
            self.api
                .delete(&format!("/apis/tessera.dev/v1alpha1/gpunodes?fieldSelector=metadata.name={}", spec.node))?;
            self.api
                .delete(&format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName={}", spec.node))
        })
    }

    /// Sets the controller's replicas. For 0 it waits until they have gone.
    pub fn scale_controller(&self, replicas: u32) -> anyhow::Result<()> {
        let path = format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/tessera-controller/scale");
        self.api.patch(&path, &json!({"spec": {"replicas": replicas}}))?;
        eventually("the controller to stop", || holds!(replicas > 0 || self.own_pods("tessera-controller")?.is_empty()))
    }

    /// Stops the controller while `work` runs, and starts it again.
    pub fn without_controller<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.scale_controller(0)?;
        let result = work();
        self.scale_controller(2)?;
        let value = result?;
        self.wait_until_serving()?;
        Ok(value)
    }

    /// Kills a program of one of Tessera's pods on a local cluster, and has the pod replaced, since restarts back off for
    /// minutes. The words of `program` are separated by NULs.
    pub fn kill(&self, program: &str, pod: &str) -> anyhow::Result<()> {
        let local = Local::find(&self.machine)?;
        let is_in_pod = |pid: &u32| {
            let environment = std::fs::read(local.file(&format!("/proc/{pid}/environ")));
            environment.is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&format!("HOSTNAME={pod}\0")))
        };
        let pid = local.pids(program).into_iter().find(is_in_pod).with_context(|| format!("{pod} is not running"))?;
        self.shell(&format!("kill -9 {pid}"))?;
        self.api.delete(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{pod}"))
    }

    pub fn kill_leader(&self) -> anyhow::Result<()> {
        self.kill(CONTROLLER_PROGRAM, &self.leader()?)
    }

    /// The name of the controller's leading pod.
    pub fn leader(&self) -> anyhow::Result<String> {
        let lease =
            self.api.get(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/tessera-controller"))?;
        let (pod, _) = text(&lease["spec"]["holderIdentity"]).split_once('_').context("there is no leader")?;
        Ok(pod.into())
    }
}
