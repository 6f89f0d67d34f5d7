//! Works out from a pod, its claims and its events where the pod stands. Nothing here does I/O.

use k8s_openapi::api::core::v1::{ContainerStatus, Event, Pod, PodResourceClaim, PodSpec};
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

use super::verdict::{Verdict, WaitReason};
use crate::holdings::{self, Holding};
use crate::loans::{self, Loans};
use crate::output::count;

/// The reasons of the events about the health of a pod's GPUs.
const HEALTH: [&str; 2] = ["GpuUnhealthy", "GpuRecovered"];
const LENDING: [&str; 7] =
    ["GpuLendable", "GpuNotLendable", "GpuLent", "GpuNotSuspendable", EVENT_SUSPENDED, EVENT_RESTORED, "GpuReturned"];
const EVICTIONS: [&str; 6] =
    ["GpuLoanEnded", "GpuEvicted", "GpuPreempted", "GpuMoved", "GpuReclaiming", "GpuEvictionRefused"];

const NOT_ABOUT_GPUS: &str = "this is not about GPUs; see `kubectl describe pod`.";

/// What has been read about one pod.
pub struct Facts {
    pub pod: Pod,
    /// Each of its claims, if that exists.
    pub claims: Vec<(PodResourceClaim, Option<ResourceClaim>)>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// The templates that exist although no claim has been made from them.
    pub unused_templates: Vec<String>,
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
    /// An [`Obstacle`], or the name of one that only a newer controller knows.
    pub obstacle: Option<String>,
    pub headline: String,
    pub explanation: Vec<String>,
    /// kube-scheduler's own message.
    pub scheduler: Option<String>,
    pub next: Option<String>,
}

impl Answer {
    pub fn says_the_same_as(&self, other: &Answer) -> bool {
        self.headline == other.headline && self.explanation == other.explanation && self.next == other.next
    }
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
fn other_stacks_findings(pod: &Pod) -> Vec<Finding> {
    let pod = serde_json::json!(pod);
    [other_stacks::findings("", &pod), other_stacks::untranslated(&pod)].concat()
}

/// Whether the pod asks for a resource of another stack that is not translated.
pub fn asks_for_unserved_resource(pod: &Pod) -> bool {
    let is_ours = |finding: &Finding| finding.field.contains(legacy::PREFIX);
    other_stacks_findings(pod).iter().any(|finding| finding.field.contains(".resources.") && !is_ours(finding))
}

/// A sentence on a container that has restarted and is not running now.
fn crash_line(container: &ContainerStatus) -> Option<String> {
    let is_down = container.state.as_ref().is_some_and(|state| state.running.is_none());
    if container.restart_count <= 0 || !is_down {
        return None;
    }
    Some(format!("Container {} is down after {}.", container.name, count(container.restart_count as usize, "restart")))
}

/// What to do about a pod that has a node and has not started, given the kubelet's last warning about it.
fn next_step_to_start(warning: Option<&Event>) -> &'static str {
    let message = warning.and_then(|event| event.message.as_deref()).unwrap_or_default();
    // In containerd's words, and in CRI-O's.
    let lacks_runtime =
        ["no runtime for \"nvidia", "runtime handler nvidia"].iter().any(|words| message.contains(words));
    match warning.and_then(|event| event.reason.as_deref()) {
        Some("FailedPrepareDynamicResources") => {
            "the kubelet tries again by itself; if this stays, ask an administrator to run `kubectl gpu doctor`."
        }
        Some(_) if lacks_runtime => {
            "remove spec.runtimeClassName and create the pod again; Tessera needs no container toolkit."
        }
        Some(_) => NOT_ABOUT_GPUS,
        None => "wait for the kubelet.",
    }
}

impl Facts {
    /// The latest event with one of these reasons.
    fn last_event(&self, reasons: &[&str]) -> Option<&Event> {
        self.events.iter().rfind(|event| reasons.contains(&event.reason.as_deref().unwrap_or_default()))
    }

    /// That event's message, as a list of one or none.
    fn last_message(&self, reasons: &[&str]) -> Vec<String> {
        Vec::from_iter(self.last_event(reasons).and_then(|event| event.message.clone()))
    }

    fn last_kubelet_warning(&self) -> Option<&Event> {
        self.events.iter().rfind(|event| {
            event.type_.as_deref() == Some("Warning") && event.reporting_component.as_deref() == Some("kubelet")
        })
    }

    /// Why kube-scheduler has not bound the pod, in its own words.
    fn scheduler_message(&self) -> Option<String> {
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let scheduled = conditions.find(|condition| {
            condition.type_ == "PodScheduled" && condition.reason.as_deref() != Some("SchedulingGated")
        })?;
        scheduled.message.clone()
    }

    /// The same as a part of an explanation.
    fn scheduler_lines(&self) -> Vec<String> {
        Vec::from_iter(self.scheduler_message().map(|message| format!("kube-scheduler says: {message}")))
    }

    fn existing_claims(&self) -> impl Iterator<Item = &ResourceClaim> {
        self.claims.iter().flat_map(|(_, claim)| claim)
    }

    pub fn unallocated(&self) -> impl Iterator<Item = &ResourceClaim> {
        self.existing_claims().filter(|claim| claim.status.as_ref().is_none_or(|status| status.allocation.is_none()))
    }

    /// Says which devices the pod has. The controller's event may be of an allocation that was taken back, so it counts
    /// only if it names the right node.
    fn allocation_lines(&self) -> Vec<String> {
        let holdings = Vec::from_iter(self.existing_claims().flat_map(holdings::of_claim));
        let bound_to = self.pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        let node = bound_to.or(holdings.first().map(|holding| &holding.node));
        let mut messages = self.last_message(&["GpuAllocated"]);
        messages.retain(|message| node.is_some_and(|node| message.starts_with(&format!("Node {node}. "))));
        if !messages.is_empty() {
            return messages;
        }
        let describe =
            |holding: &Holding| format!("Claim {} has {} on {}.", holding.claim, holding.device, holding.node);
        holdings.iter().map(describe).collect()
    }

    /// The controller's latest event on whether the pod gets its GPUs.
    fn last_decision(&self) -> Option<&Event> {
        self.last_event(&["GpuPending", "GpuLeftToScheduler", "GpuAllocated"])
    }

    fn recorded_wait_reason(&self) -> Option<WaitReason> {
        WaitReason::of_event(self.last_decision()?)
    }

    /// Claims on other drivers are allocated only as the pod is bound. One that may not be read has no name.
    fn has_its_gpus(&self) -> bool {
        let was_allocated = self.last_decision().is_some_and(|event| event.reason.as_deref() == Some("GpuAllocated"));
        let may_have_gpus =
            |claim: &ResourceClaim| claim.metadata.name.is_none() || !holdings::of_claim(claim).is_empty();
        self.unallocated().next().is_none() || (was_allocated && self.existing_claims().any(may_have_gpus))
    }

    /// What an answer says, without the names that are this pod's own. Alike pods have the same.
    pub fn gist(&self, answer: &Answer) -> String {
        let mut gist = format!("{} {:?} {:?}", answer.headline, answer.explanation, answer.next);
        let claims = self.existing_claims().filter_map(|claim| claim.metadata.name.as_ref());
        for name in claims.chain([&answer.pod]) {
            gist = gist.replace(name, "");
        }
        gist
    }

    /// What to do, if one of the pod's GPUs has a fault.
    fn leave_faulty_gpu(&self) -> Option<String> {
        if self.last_event(&HEALTH)?.reason.as_deref() != Some("GpuUnhealthy") {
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
    fn loan_lines(&self) -> Vec<String> {
        let Some(loans) = &self.loans else { return self.last_message(&LENDING) };
        let participant = self.existing_claims().flat_map(holdings::of_claim).find_map(|holding| loans.of(&holding));
        Vec::from_iter(participant.map(|pod| format!("It {}.", loans::describe(pod))))
    }

    /// `worked_out` stands in for the controller's explanation.
    pub fn answer(&self, worked_out: Option<Verdict>) -> Answer {
        let mut answer = self.diagnose(worked_out);
        let mut findings = other_stacks_findings(&self.pod);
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

    fn new_answer(&self, state: State, headline: &str, explanation: Vec<String>, next: Option<&str>) -> Answer {
        Answer {
            namespace: self.pod.namespace().unwrap_or_default(),
            pod: self.pod.name_any(),
            state,
            obstacle: None,
            headline: headline.into(),
            explanation,
            scheduler: self.scheduler_message(),
            next: next.map(String::from),
        }
    }

    fn blocked(&self, headline: &str, explanation: Vec<String>, next: &str) -> Answer {
        self.new_answer(State::Blocked, headline, explanation, Some(next))
    }

    fn waiting(&self, headline: &str, explanation: Vec<String>, next: &str) -> Answer {
        // The controller's event may give an empty next step.
        let next = if next.is_empty() { None } else { Some(next) };
        self.new_answer(State::Waiting, headline, explanation, next)
    }

    fn waiting_because(&self, reason: WaitReason) -> Answer {
        let mut explanation = vec![reason.message.clone()];
        if reason.is_up_to_scheduler() {
            explanation.extend(self.scheduler_lines());
        }
        let answer = self.waiting(&reason.headline(), explanation, reason.next_step());
        Answer { obstacle: Some(reason.obstacle_name), ..answer }
    }

    fn unexplained(&self, explanation: Vec<String>) -> Answer {
        let next = "ask again in a moment; if this stays, ask an administrator to run `kubectl gpu doctor`.";
        self.new_answer(State::Unexplained, "has not been looked at by Tessera's controller.", explanation, Some(next))
    }

    /// The answer for a pod that is bound.
    fn on_node(&self, node: &str) -> Answer {
        let mut explanation = [
            self.allocation_lines(),
            self.loan_lines(),
            self.last_message(&HEALTH),
            self.last_message(&["GpuMemoryExceeded", "GpuStateLost"]),
            self.last_message(&EVICTIONS),
        ]
        .concat();
        let containers = self.pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        let crashes = Vec::from_iter(containers.filter_map(crash_line));
        let step_for_fault = self.leave_faulty_gpu();
        let step_for_fault = step_for_fault.as_deref();
        match self.pod.status.as_ref().and_then(|status| status.phase.as_deref()) {
            Some("Running") if !crashes.is_empty() => {
                explanation.extend(crashes);
                let headline = format!("has its GPUs on {node}, but keeps ending.");
                let next = step_for_fault
                    .unwrap_or("see `kubectl logs --previous`; if CUDA ran out of memory, ask for more GPU memory.");
                self.new_answer(State::Running, &headline, explanation, Some(next))
            }
            Some("Running") => {
                self.new_answer(State::Running, &format!("is running on {node}."), explanation, step_for_fault)
            }
            Some("Succeeded" | "Failed") => self.new_answer(State::Ended, "has ended.", explanation, None),
            _ => {
                let warning = self.last_kubelet_warning();
                explanation.extend(warning.and_then(|event| event.message.clone()));
                let next = step_for_fault.unwrap_or(next_step_to_start(warning));
                self.new_answer(State::Starting, &format!("is starting on {node}."), explanation, Some(next))
            }
        }
    }

    /// The answer for a pod that still asks for the resource `name` from before DRA.
    fn not_translated(&self, spec: &PodSpec, name: &str) -> Answer {
        let namespace = self.pod.namespace().unwrap_or_default();
        let (cause, next) = match self.last_message(&["GpuNotTranslated"]).pop() {
            Some(message) => (message, "create the pod again, unless its owner does.".into()),
            None if self.translates => (
                "Its namespace asks for translation, but this pod was not translated.".into(),
                "create the pod again; if that does not help, ask an administrator to run `kubectl gpu doctor`.".into(),
            ),
            None => (
                format!("Tessera translates {name} only in namespaces with the label {LABEL_TRANSLATE}=true."),
                format!(
                    "to have Tessera serve it, run `kubectl label namespace {namespace} {LABEL_TRANSLATE}=true`, and create the pod again."
                ),
            ),
        };
        let mut explanation = vec![cause];
        if let Some(scheduler) = &spec.scheduler_name
            && scheduler != "default-scheduler"
        {
            explanation.push(format!("Its scheduler {scheduler} must be in the Helm value controller.schedulers."));
        }
        explanation.extend(self.scheduler_lines());
        self.waiting(&format!("is waiting for {name}."), explanation, &next)
    }

    /// The answer for a pod whose `entry` has no claim.
    fn claim_missing(&self, entry: &PodResourceClaim) -> Answer {
        let template = entry.resource_claim_template_name.as_ref();
        let missing = match &entry.resource_claim_name {
            Some(name) => format!("There is no ResourceClaim {name}."),
            None => format!(
                "No claim has been made from the ResourceClaimTemplate {}.",
                template.map_or("", String::as_str)
            ),
        };
        let cause = self.last_message(&["FailedResourceClaimCreation"]);
        let is_over_quota = cause.iter().any(|message| message.contains("exceeded quota"));
        let reason = if is_over_quota { Reason::Quota } else { Reason::NoClaim };
        let template_exists = template.is_some_and(|name| self.unused_templates.contains(name));
        let next = if template_exists && !is_over_quota {
            "wait, since the template exists and Kubernetes tries again, or create the pod again."
        } else {
            Obstacle::Gpus(reason).next_step()
        };
        let answer = self.waiting(&format!("is waiting for GPUs ({reason:?})."), [vec![missing], cause].concat(), next);
        Answer { obstacle: Some(Obstacle::Gpus(reason).to_string()), ..answer }
    }

    /// Goes through what can keep a pod from running, and answers with the first that holds.
    fn diagnose(&self, worked_out: Option<Verdict>) -> Answer {
        let spec = self.pod.spec.clone().unwrap_or_default();
        if let Some(node) = &spec.node_name {
            return self.on_node(node);
        }
        if let Some(gate) = spec.scheduling_gates.iter().flatten().find(|gate| gate.name != GATE) {
            let explanation =
                vec![format!("It has the scheduling gate {}, and gets GPUs only once that is off.", gate.name)];
            return self.blocked(
                "is held back by another controller.",
                explanation,
                "look at that controller's queue.",
            );
        }
        let misspelt = Vec::from_iter(misspelt_names("spec", &spec).iter().map(ToString::to_string));
        if !misspelt.is_empty() {
            let next = "correct the name and create the pod again.";
            return self.blocked("asks for an unknown resource.", [misspelt, self.scheduler_lines()].concat(), next);
        }
        if asks_for_unserved_resource(&self.pod) {
            let next = "change the names and create the pod again.";
            return self.blocked("asks for GPUs by names that Tessera does not serve.", self.scheduler_lines(), next);
        }
        if let Some(name) = old_names(&spec).first() {
            return self.not_translated(&spec, name);
        }
        // The refused write may be that of a template or of the gate, of which the claims show nothing. A claim that is
        // to move is allocated meanwhile.
        if let Some(reason) = self.recorded_wait_reason()
            && matches!(reason.obstacle(), Some(Obstacle::WriteRefused | Obstacle::ClaimMoving))
            && is_gated(&spec)
        {
            return self.waiting_because(reason);
        }
        if let Some((entry, _)) = self.claims.iter().find(|(_, claim)| claim.is_none()) {
            return self.claim_missing(entry);
        }
        // A member of a gang that needs no GPU, or has its own, waits for the others.
        if is_gated(&spec) && (self.claims.is_empty() || self.has_its_gpus()) {
            if let Some(reason) = self.recorded_wait_reason() {
                return self.waiting_because(reason);
            }
            if Membership::of(&self.pod.metadata, true).is_ok_and(|membership| membership.is_some()) {
                let next = "ask again in a moment; if this stays, ask about the gang's other pods.";
                return self.waiting("waits for the rest of its gang.", self.allocation_lines(), next);
            }
        }
        if self.claims.is_empty() {
            return self.blocked("asks for no GPU.", self.scheduler_lines(), NOT_ABOUT_GPUS);
        }
        if self.has_its_gpus() {
            let explanation = [self.allocation_lines(), self.scheduler_lines()].concat();
            return self.blocked("has its GPUs, and waits for kube-scheduler.", explanation, NOT_ABOUT_GPUS);
        }
        match self.recorded_wait_reason().map(Verdict::Waits).or(worked_out) {
            Some(Verdict::Waits(reason)) => self.waiting_because(reason),
            Some(Verdict::NotOurs) => {
                self.blocked("waits for another driver's devices.", self.scheduler_lines(), NOT_ABOUT_GPUS)
            }
            Some(Verdict::Fits(node)) => {
                self.unexplained([vec![format!("There is room for it on {node}.")], self.scheduler_lines()].concat())
            }
            None => self.unexplained(self.scheduler_lines()),
        }
    }
}

#[cfg(test)]
mod tests;
