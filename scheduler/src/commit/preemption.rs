//! Reserves the room that a pod preempts for, and has its victims evicted.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Commit;
use crate::actions::preempt::{Plan, count_pods};
use crate::cache::pod::PodInfo;
use crate::effect::Effect;
use crate::events::PodEvent;
use crate::explanation::{Explanation, Obstacle, Outlook};
use crate::object::{Key, Version};
use crate::queue::{Changes, Group, State, Workload};
use crate::reservations::Purpose;

/// How often a plan is tried again if nothing changes. A victim may have got stuck, or its eviction lost.
const TRY_AGAIN: Duration = Duration::from_secs(2);

fn explanation(plan: &Plan) -> Explanation {
    let obstacle = Obstacle::Preempting;
    let how = match plan.victims.len() {
        0 => "pods are ending".into(),
        count => format!("Tessera is evicting {}", count_pods(count)),
    };
    let message =
        format!("{}: {how} on node {}, whose GPUs are saved for it. {}", obstacle.words().0, plan.node, Outlook::Helps);
    Explanation::new(obstacle, message, true)
}

/// It names the pod only to a victim of the same namespace.
fn farewell(victim: &Version, pod: &PodInfo, node: &str) -> PodEvent {
    let who = if victim.key.namespace() == pod.key().namespace() {
        format!("pod {}", pod.key().name())
    } else {
        "a pod of another namespace".into()
    };
    let message = format!(
        "Evicting the pod: {who} has the higher priority {}, and needs its place on node {node}.",
        pod.priority
    );
    PodEvent::warning(victim, "GpuPreempted", message)
}

impl Commit<'_> {
    fn keep_room(&mut self, workload: &mut Workload, plan: &Plan, claims: &[Key]) {
        let key = self.pod.key();
        let gpus = BTreeSet::from_iter(plan.devices.iter().map(|device| device.gpu.clone()));
        if self.leader.reservations.renew_plan(key, plan, &gpus) {
            return;
        }
        tracing::info!(pod = %key, node = &*plan.node, victims = plan.victims.len(), "preempting");
        workload.eviction_refusals = 0;
        self.displace_reservations(&plan.node, &gpus);
        let length = self.cluster.settings.reserve_for;
        self.start_reservation(
            plan.node.clone(),
            gpus.into_iter().collect(),
            claims,
            Purpose::Preempting(plan.clone()),
            length,
        );
    }

    fn evict_victims(&mut self, plan: &Plan) {
        let is_there = |victim: &&Version| self.cluster.cache.pod_at(victim).is_some_and(|pod| !pod.deleting);
        let victims = Vec::from_iter(plan.victims.iter().filter(is_there).cloned());
        let cooldown = &mut self.leader.evictions;
        if victims.is_empty() || victims.iter().any(|victim| cooldown.until(&victim.uid, self.now).is_some()) {
            return;
        }
        for victim in &victims {
            cooldown.start(&victim.uid, self.now);
            self.leader.events.record(&victim.key, farewell(victim, self.pod, &plan.node));
        }
        self.leader.effects.push(Effect::Preempt(self.pod.version.clone(), victims));
    }

    /// The pod keeps its gate, if it has one, so that no autoscaler adds a node for it.
    pub(super) fn preempt(mut self, mut workload: Box<Workload>, plan: &Plan, claims: &[Key]) {
        self.keep_room(&mut workload, plan, claims);
        self.evict_victims(plan);
        // No other pod is to take its quota meanwhile.
        self.cluster.quotas.admit(self.pod.key());
        let explanation = explanation(plan);
        self.leader.tell(&mut workload, &self.pod.version, &explanation, self.now);
        workload.waits_for = Some((explanation.obstacle, claims.len()));
        workload.refusal = None;
        workload.gate_from = self.now;
        let group = Group::of_its_own(self.pod.key(), Changes::ROOM | Changes::NODES | Changes::OTHER_DEVICES);
        self.leader.queue.put(workload, State::Unschedulable(group), Some(self.now + TRY_AGAIN));
    }

    /// The pod has its next turn at once.
    pub(super) fn stop_preempting(self, mut workload: Box<Workload>, pause: Duration) {
        tracing::info!(pod = %self.pod.key(), "the room that was being made is of no use");
        workload.preempt_from = Some(self.now + pause);
        self.leader.reservations.end(self.pod.key(), self.cluster);
        self.leader.queue.activate(workload);
    }
}
