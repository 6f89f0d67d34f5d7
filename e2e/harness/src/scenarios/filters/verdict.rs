//! Offers one pod, and finds out what the controller and kube-scheduler each make of it.

use anyhow::{Result, ensure};
use serde_json::Value;
use tessera_api::names::ANNOTATION_OBSTACLE;

use super::pods::full_name;
use super::provisioner::Provisioner;
use crate::cluster::{Cluster, items, text};
use crate::machine::eventually;
use crate::workloads::history::{FirstAllocation, History};
use crate::workloads::{by_controller, collection, foreign_gate, path};

#[derive(Debug, Default)]
pub enum Tessera {
    #[default]
    Silent,
    Allocated {
        node: String,
    },
    Refused {
        obstacle: String,
        message: String,
    },
    Delegated,
}

/// The strings are the pod's condition `PodScheduled`.
#[derive(Debug, Default)]
pub enum Scheduler {
    #[default]
    Silent,
    Bound {
        node: String,
    },
    FoundNoNode(String),
    /// It found a node, and was kept from allocating the claim or binding a volume there.
    FailedToBind(String),
    /// It erased the controller's allocation, or left the pod unbound until the controller took that back.
    Rejected(String),
}

#[derive(Debug, Default)]
pub struct Verdicts {
    pub tessera: Tessera,
    pub scheduler: Scheduler,
    /// Why they are not final, if they never became so.
    pub unfinished: Option<String>,
}

impl Verdicts {
    /// A delegated pod has kube-scheduler's verdict alone, which cannot be wrong.
    pub fn agree(&self) -> bool {
        match (&self.tessera, &self.scheduler) {
            (Tessera::Allocated { node }, Scheduler::Bound { node: bound }) => node == bound,
            (Tessera::Refused { .. }, Scheduler::FoundNoNode(_)) => true,
            (Tessera::Delegated, Scheduler::Bound { .. } | Scheduler::FoundNoNode(_)) => true,
            _ => false,
        }
    }

    pub fn is_bound(&self) -> bool {
        matches!(self.scheduler, Scheduler::Bound { .. })
    }

    fn are_final(&self) -> bool {
        match (&self.tessera, &self.scheduler) {
            (Tessera::Silent, _) | (_, Scheduler::Silent) => false,
            // kube-scheduler may have tried before it saw the allocation, and then tries again.
            (Tessera::Allocated { .. }, Scheduler::FoundNoNode(_) | Scheduler::FailedToBind(_)) => false,
            _ => true,
        }
    }
}

fn scheduler_verdict(pod: &Value, allocation: Option<&FirstAllocation>) -> Scheduler {
    let conditions = items(&pod["status"]["conditions"]);
    let condition = conditions.iter().find(|condition| condition["type"] == "PodScheduled").unwrap_or(&Value::Null);
    let message = text(&condition["message"]).to_owned();
    if allocation.is_some_and(|allocation| allocation.undone && by_controller(&allocation.claim)) {
        return Scheduler::Rejected(message);
    }
    if let Some(node) = pod["spec"]["nodeName"].as_str() {
        // Until the history reaches the reservation, it may yet show that the allocation was replaced.
        let complete = allocation.is_some_and(|allocation| allocation.reserved);
        return if complete { Scheduler::Bound { node: node.into() } } else { Scheduler::Silent };
    }
    // The reason is `SchedulingGated` until the gate is off, so each of these is from after the controller's verdict.
    match text(&condition["reason"]) {
        "Unschedulable" if !message.contains("waiting for ephemeral volume") => Scheduler::FoundNoNode(message),
        "SchedulerError" if message.contains("PreBind") => Scheduler::FailedToBind(message),
        _ => Scheduler::Silent,
    }
}

/// The names that Kubernetes gives to the claims of the pod's generic ephemeral volumes.
fn ephemeral_claims(pod: &Value) -> Vec<String> {
    let ephemeral = items(&pod["spec"]["volumes"]).iter().filter(|volume| volume["ephemeral"].is_object());
    ephemeral.map(|volume| format!("{}-{}", full_name(pod), text(&volume["name"]))).collect()
}

/// Offers pods to the controller and kube-scheduler, and collects both verdicts.
pub struct Comparison<'a> {
    cluster: &'a Cluster,
    history: History<'a>,
    provisioner: Provisioner,
}

impl<'a> Comparison<'a> {
    pub fn start(cluster: &'a Cluster) -> Result<Self> {
        Ok(Comparison { cluster, history: History::start(cluster)?, provisioner: Provisioner::default() })
    }

    /// A pod is held back until its ephemeral volumes have their claims, so that both judge it with those.
    fn create(&self, pod: &Value) -> Result<()> {
        let api = &self.cluster.api;
        let name = full_name(pod);
        let claims = ephemeral_claims(pod);
        if claims.is_empty() {
            api.create(&collection("pods", &name), pod)?;
            return Ok(());
        }
        let mut held = pod.clone();
        held["spec"]["schedulingGates"] = foreign_gate();
        api.create(&collection("pods", &name), &held)?;
        for claim in claims {
            eventually("an ephemeral volume's claim", || api.get(&path("persistentvolumeclaims", &claim)))?;
        }
        self.cluster.lift_foreign_gate(&name)
    }

    fn verdict_in_events(&self, pod: &Value) -> Result<Tessera> {
        let events = collection("events", &full_name(pod));
        let query = format!("{events}?fieldSelector=involvedObject.uid={}", text(&pod["metadata"]["uid"]));
        let events = self.cluster.api.list(&query)?;
        if let Some(event) = events.iter().find(|event| event["reason"] == "GpuPending") {
            let obstacle = text(&event["metadata"]["annotations"][ANNOTATION_OBSTACLE]).into();
            return Ok(Tessera::Refused { obstacle, message: text(&event["message"]).into() });
        }
        let delegated = events.iter().any(|event| event["reason"] == "GpuLeftToScheduler");
        Ok(if delegated { Tessera::Delegated } else { Tessera::Silent })
    }

    fn current_verdicts(&mut self, name: &str) -> Result<Verdicts> {
        let pod = self.cluster.pod(name)?;
        self.provisioner.serve(self.cluster, &pod)?;
        let allocation = self.history.first_allocation(&pod)?;
        let tessera = match &allocation {
            Some(allocation) if by_controller(&allocation.claim) => {
                Tessera::Allocated { node: allocation.node().into() }
            }
            _ => self.verdict_in_events(&pod)?,
        };
        Ok(Verdicts { tessera, scheduler: scheduler_verdict(&pod, allocation.as_ref()), unfinished: None })
    }

    /// Creates the pod, and waits for both verdicts.
    pub fn offer(&mut self, pod: &Value) -> Result<Verdicts> {
        self.create(pod).map_err(|error| error.context(pod.to_string()))?;
        let mut verdicts = Verdicts::default();
        let waited = eventually("both verdicts", || {
            verdicts = self.current_verdicts(&full_name(pod))?;
            ensure!(verdicts.are_final(), "one is missing, or may still change");
            Ok(())
        });
        if let Err(error) = waited {
            verdicts.unfinished = Some(format!("{error:#}"));
        }
        Ok(verdicts)
    }
}
