//! Works out from a pod, its claims and its events where the pod stands. Nothing here does I/O.

use k8s_openapi::api::core::v1::{Event, Pod, PodResourceClaim, PodSpec};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use serde::Serialize;
use tessera_allocator::Reason;
use tessera_allocator::lint::{Finding, misspelt_names, other_stacks};
use tessera_api::gang::Membership;
use tessera_api::legacy;
use tessera_api::names::{EVENT_RESTORED, EVENT_SUSPENDED, GATE, LABEL_TRANSLATE};
use tessera_api::pods::{has_controller, is_gated};
use tessera_scheduler::Obstacle;

use super::verdict::{Hindrance, Verdict};
use crate::loans::{self, Loans};
use crate::output::count;
use crate::snapshot::{Holding, held};

/// The reasons of the events about the health of a pod's GPUs.
const HEALTH: [&str; 2] = ["GpuUnhealthy", "GpuRecovered"];
const LENDING: [&str; 7] =
    ["GpuLendable", "GpuNotLendable", "GpuLent", "GpuNotSuspendable", EVENT_SUSPENDED, EVENT_RESTORED, "GpuReturned"];
const EVICTIONS: [&str; 6] =
    ["GpuLoanEnded", "GpuEvicted", "GpuPreempted", "GpuMoved", "GpuReclaiming", "GpuEvictionRefused"];

pub struct Facts {
    pub pod: Pod,
    /// Each of its claims, if that exists.
    pub claims: Vec<(PodResourceClaim, Option<ResourceClaim>)>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// The templates that exist although no claim has been made from them.
    pub idle_templates: Vec<String>,
    /// Whether its namespace is known to ask for translation.
    pub translates: bool,
    /// Those of its node, if they may be read.
    pub loans: Option<Loans>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum State {
    Running,
    Ended,
    /// It has a node, which has not started it.
    Starting,
    /// It waits for GPUs.
    Waiting,
    /// It waits for something else.
    Blocked,
    Unexplained,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    pub namespace: String,
    pub pod: String,
    pub state: State,
    /// An [`Obstacle`], or a word of a newer controller's.
    pub obstacle: Option<String>,
    pub headline: String,
    pub explanation: Vec<String>,
    /// kube-scheduler's own message.
    pub scheduler: Option<String>,
    pub next: Option<String>,
}

/// The resource names from before DRA that the pod still has.
pub fn old_names(spec: &PodSpec) -> Vec<String> {
    legacy::plan("spec", spec, 1)
        .unwrap_or_default()
        .amounts()
        .into_keys()
        .filter(|name| legacy::is_device(name))
        .collect()
}

/// What the pod says to other stacks, and Tessera does not do.
fn unheeded(pod: &Pod) -> Vec<Finding> {
    let pod = serde_json::json!(pod);
    [other_stacks::findings("", &pod), other_stacks::untranslated(&pod)].concat()
}

/// Whether the pod asks for a resource of another stack that is not translated.
pub fn asks_in_vain(pod: &Pod) -> bool {
    let is_ours = |finding: &Finding| finding.field.contains(legacy::PREFIX);
    unheeded(pod).iter().any(|finding| finding.field.contains(".resources.") && !is_ours(finding))
}

impl Facts {
    fn event(&self, reasons: &[&str]) -> Option<&Event> {
        self.events.iter().rfind(|it| reasons.contains(&it.reason.as_deref().unwrap_or_default()))
    }

    fn said(&self, reasons: &[&str]) -> Vec<String> {
        Vec::from_iter(self.event(reasons).and_then(|it| it.message.clone()))
    }

    pub fn unallocated(&self) -> impl Iterator<Item = &ResourceClaim> {
        self.claims
            .iter()
            .flat_map(|(_, claim)| claim)
            .filter(|claim| claim.status.as_ref().is_none_or(|status| status.allocation.is_none()))
    }

    /// The event may be of an allocation that was taken back, so it counts only if it names the right node.
    fn got(&self) -> Vec<String> {
        let holdings = Vec::from_iter(self.claims.iter().flat_map(|(_, claim)| claim).flat_map(held));
        let bound_to = self.pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        let node = bound_to.or(holdings.first().map(|holding| &holding.node));
        let mut told = self.said(&["GpuAllocated"]);
        told.retain(|message| node.is_some_and(|node| message.starts_with(&format!("Node {node}. "))));
        if !told.is_empty() {
            return told;
        }
        let describe =
            |holding: &Holding| format!("Claim {} has {} on {}.", holding.claim, holding.device, holding.node);
        holdings.iter().map(describe).collect()
    }

    /// The controller's last word on the pod.
    fn last_word(&self) -> Option<&Event> {
        self.event(&["GpuPending", "GpuLeftToScheduler", "GpuAllocated"])
    }

    fn told(&self) -> Option<Hindrance> {
        Hindrance::of_event(self.last_word()?)
    }

    /// Claims on other drivers are allocated only as the pod is bound. One that may not be read has no name.
    fn has_its_gpus(&self) -> bool {
        let was_allocated = self.last_word().is_some_and(|event| event.reason.as_deref() == Some("GpuAllocated"));
        let mut claims = self.claims.iter().flat_map(|(_, claim)| claim);
        self.unallocated().next().is_none()
            || (was_allocated && claims.any(|claim| claim.metadata.name.is_none() || !held(claim).is_empty()))
    }

    /// What an answer says, without the names that are this pod's own. Alike pods have the same.
    pub fn gist(&self, answer: &Answer) -> String {
        let mut gist = format!("{} {:?} {:?}", answer.headline, answer.explanation, answer.next);
        let claims = self.claims.iter().flat_map(|(_, claim)| claim).filter_map(|claim| claim.metadata.name.as_ref());
        for name in claims.chain([&answer.pod]) {
            gist = gist.replace(name, "");
        }
        gist
    }

    /// What to do, if one of the pod's GPUs has a fault.
    fn leave_faulty_gpu(&self) -> Option<String> {
        if self.event(&HEALTH)?.reason.as_deref() != Some("GpuUnhealthy") {
            return None;
        }
        let step = if has_controller(&self.pod.metadata) {
            "delete the pod, and its replacement gets a sound GPU"
        } else {
            "delete the pod and create it again, to get a sound GPU"
        };
        Some(format!("{step}; `kubectl gpu drain` takes all pods off the faulty one."))
    }

    /// Events expire, so the plugin's report comes first.
    fn loan(&self) -> Vec<String> {
        let Some(loans) = &self.loans else { return self.said(&LENDING) };
        let holdings = self.claims.iter().flat_map(|(_, claim)| claim).flat_map(held);
        let own = holdings.filter_map(|holding| loans.of(&holding)).take(1);
        own.map(|pod| format!("It {}.", loans::describe(pod))).collect()
    }

    fn on_node(&self, node: &str, answer: Answer) -> Answer {
        let topics: [&[&str]; 3] = [&HEALTH, &["GpuMemoryExceeded", "GpuStateLost"], &EVICTIONS];
        let warnings = topics.map(|reasons| self.said(reasons)).concat();
        let answer = Answer { explanation: [self.got(), self.loan(), warnings].concat(), ..answer };
        let containers = self.pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        let down =
            containers.filter(|it| it.restart_count > 0 && it.state.as_ref().is_some_and(|it| it.running.is_none()));
        let crashes =
            Vec::from_iter(down.map(|it| {
                format!("Container {} is down after {}.", it.name, count(it.restart_count as usize, "restart"))
            }));
        match self.pod.status.as_ref().and_then(|status| status.phase.as_deref()) {
            Some("Running") if !crashes.is_empty() => Answer {
                state: State::Running,
                headline: format!("has its GPUs on {node}, but keeps ending."),
                explanation: [answer.explanation.clone(), crashes].concat(),
                next: self.leave_faulty_gpu().or(Some(
                    "see `kubectl logs --previous`; if CUDA ran out of memory, ask for a larger piece.".into(),
                )),
                ..answer
            },
            Some("Running") => Answer {
                state: State::Running,
                headline: format!("is running on {node}."),
                next: self.leave_faulty_gpu(),
                ..answer
            },
            Some("Succeeded" | "Failed") => Answer { state: State::Ended, headline: "has ended.".into(), ..answer },
            _ => {
                let kubelets = |it: &&Event| {
                    it.type_.as_deref() == Some("Warning") && it.reporting_component.as_deref() == Some("kubelet")
                };
                let trouble = self.events.iter().rfind(kubelets);
                let message = trouble.and_then(|event| event.message.as_deref()).unwrap_or_default();
                // In containerd's words, and in CRI-O's.
                let lacks_runtime =
                    ["no runtime for \"nvidia", "runtime handler nvidia"].iter().any(|words| message.contains(words));
                let next = match trouble.and_then(|it| it.reason.as_deref()) {
                    Some("FailedPrepareDynamicResources") => {
                        "the kubelet tries again by itself; if this stays, ask an administrator to run `kubectl gpu doctor`."
                    }
                    Some(_) if lacks_runtime => {
                        "remove spec.runtimeClassName and create the pod again; Tessera needs no container toolkit."
                    }
                    Some(_) => "this is not about GPUs; see `kubectl describe pod`.",
                    None => "wait for the kubelet.",
                };
                let explanation =
                    answer.explanation.iter().cloned().chain(trouble.and_then(|it| it.message.clone())).collect();
                Answer {
                    state: State::Starting,
                    headline: format!("is starting on {node}."),
                    explanation,
                    next: self.leave_faulty_gpu().or(Some(next.into())),
                    ..answer
                }
            }
        }
    }

    /// `worked_out` stands in for the controller's explanation.
    pub fn answer(&self, worked_out: Option<Verdict>) -> Answer {
        let mut answer = self.standing(worked_out);
        let mut findings = unheeded(&self.pod);
        // A pod that has claims and a node was served, whatever its scheduler.
        let is_served = !self.claims.is_empty() && self.pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some());
        findings.retain(|finding| !(is_served && finding.field == "spec.schedulerName"));
        answer.explanation.extend(findings.iter().map(|finding| format!("{finding}.")));
        if other_stacks::kai_request(&serde_json::json!(self.pod)).is_some() {
            answer.explanation.push(format!(
                "Tessera gives it no GPU: KAI's annotations count only for new pods in a namespace with the label {LABEL_TRANSLATE}=true."
            ));
        }
        answer
    }

    fn standing(&self, worked_out: Option<Verdict>) -> Answer {
        let (spec, namespace) = (self.pod.spec.clone().unwrap_or_default(), self.pod.namespace().unwrap_or_default());
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let scheduler = conditions
            .find(|it| it.type_ == "PodScheduled" && it.reason.as_deref() != Some("SchedulingGated"))
            .and_then(|it| it.message.clone());
        let answer = |state, headline: &str, explanation: Vec<String>, next: &str| Answer {
            namespace: namespace.clone(),
            pod: self.pod.name_any(),
            state,
            obstacle: None,
            headline: headline.into(),
            explanation,
            scheduler: scheduler.clone(),
            next: Some(next.to_owned()).filter(|it| !it.is_empty()),
        };
        let of_scheduler = || Vec::from_iter(scheduler.iter().map(|it| format!("kube-scheduler says: {it}")));
        let waiting = |reason: Reason, message: Vec<String>, next: &str| Answer {
            obstacle: Some(Obstacle::Gpus(reason).to_string()),
            ..answer(State::Waiting, &format!("is waiting for GPUs ({reason:?})."), message, next)
        };
        let hindered = |hindrance: Hindrance| {
            let mut explanation = vec![hindrance.message.clone()];
            if hindrance.is_up_to_scheduler() {
                explanation.extend(of_scheduler());
            }
            Answer {
                obstacle: Some(hindrance.word.clone()),
                ..answer(State::Waiting, &hindrance.headline(), explanation, hindrance.next_step())
            }
        };
        if let Some(node) = &spec.node_name {
            return self.on_node(node, answer(State::Starting, "", Vec::new(), ""));
        }
        if let Some(gate) = spec.scheduling_gates.iter().flatten().find(|gate| gate.name != GATE) {
            let explanation =
                vec![format!("It has the scheduling gate {}, and gets GPUs only once that is off.", gate.name)];
            return answer(
                State::Blocked,
                "is held back by another controller.",
                explanation,
                "look at that controller's queue.",
            );
        }
        let slips = Vec::from_iter(misspelt_names("spec", &spec).iter().map(ToString::to_string));
        if !slips.is_empty() {
            let next = "correct the name and create the pod again.";
            return answer(State::Blocked, "asks for an unknown resource.", [slips, of_scheduler()].concat(), next);
        }
        if asks_in_vain(&self.pod) {
            let next = "change the names and create the pod again.";
            return answer(State::Blocked, "asks for GPUs by names that Tessera does not serve.", of_scheduler(), next);
        }
        if let Some(name) = old_names(&spec).first() {
            let (cause, next) = match self.said(&["GpuNotTranslated"]).pop() {
                Some(missed) => (missed, "create the pod again, unless its owner does.".into()),
                None if self.translates => (
                    "Its namespace asks for translation, but this pod was not translated.".into(),
                    "create the pod again; if that does not help, ask an administrator to run `kubectl gpu doctor`."
                        .into(),
                ),
                None => (
                    format!("Tessera translates {name} only in namespaces with the label {LABEL_TRANSLATE}=true."),
                    format!(
                        "to have Tessera serve it, run `kubectl label namespace {namespace} {LABEL_TRANSLATE}=true`, and create the pod again."
                    ),
                ),
            };
            let own = spec.scheduler_name.iter().filter(|it| *it != "default-scheduler");
            let listed = own.map(|it| format!("Its scheduler {it} must be in the Helm value controller.schedulers."));
            let explanation = [vec![cause], listed.collect(), of_scheduler()];
            return answer(State::Waiting, &format!("is waiting for {name}."), explanation.concat(), &next);
        }
        // The refused write may be that of a template or of the gate, of which the claims show nothing. A claim that is
        // to move is allocated meanwhile.
        if let Some(hindrance) = self.told()
            && matches!(hindrance.obstacle(), Some(Obstacle::WriteRefused | Obstacle::ClaimMoving))
            && is_gated(&spec)
        {
            return hindered(hindrance);
        }
        if let Some((entry, _)) = self.claims.iter().find(|(_, claim)| claim.is_none()) {
            let missing = match (&entry.resource_claim_name, &entry.resource_claim_template_name) {
                (Some(name), _) => format!("There is no ResourceClaim {name}."),
                (_, name) => format!(
                    "No claim has been made from the ResourceClaimTemplate {}.",
                    name.as_deref().unwrap_or_default()
                ),
            };
            let cause = self.said(&["FailedResourceClaimCreation"]);
            let reason =
                if cause.iter().any(|it| it.contains("exceeded quota")) { Reason::Quota } else { Reason::NoClaim };
            let exists = entry.resource_claim_template_name.iter().any(|name| self.idle_templates.contains(name));
            if exists && reason == Reason::NoClaim {
                let next = "wait, since the template exists and Kubernetes tries again, or create the pod again.";
                return waiting(reason, [vec![missing], cause].concat(), next);
            }
            return waiting(reason, [vec![missing], cause].concat(), Obstacle::Gpus(reason).next_step());
        }
        let not_gpus = "this is not about GPUs; see `kubectl describe pod`.";
        // A member of a gang that needs no GPU, or has its own, waits for the others.
        if is_gated(&spec) && (self.claims.is_empty() || self.has_its_gpus()) {
            if let Some(hindrance) = self.told() {
                return hindered(hindrance);
            }
            if Membership::of(&self.pod.metadata, true).is_ok_and(|membership| membership.is_some()) {
                let next = "ask again in a moment; if this stays, ask about the gang's other pods.";
                return answer(State::Waiting, "waits for the rest of its gang.", self.got(), next);
            }
        }
        if self.claims.is_empty() {
            return answer(State::Blocked, "asks for no GPU.", of_scheduler(), not_gpus);
        }
        if self.has_its_gpus() {
            return answer(
                State::Blocked,
                "has its GPUs, and waits for kube-scheduler.",
                [self.got(), of_scheduler()].concat(),
                not_gpus,
            );
        }
        let unexplained = |explanation| {
            answer(
                State::Unexplained,
                "has not been looked at by Tessera's controller.",
                explanation,
                "ask again in a moment; if this stays, ask an administrator to run `kubectl gpu doctor`.",
            )
        };
        match self.told().map(Verdict::Waits).or(worked_out) {
            Some(Verdict::Waits(hindrance)) => hindered(hindrance),
            Some(Verdict::NotOurs) => {
                answer(State::Blocked, "waits for another driver's devices.", of_scheduler(), not_gpus)
            }
            Some(Verdict::Fits(node)) => {
                unexplained([vec![format!("There is room for it on {node}.")], of_scheduler()].concat())
            }
            None => unexplained(of_scheduler()),
        }
    }
}

#[cfg(test)]
mod tests;
