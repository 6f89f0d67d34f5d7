//! What stands in a pod's way, as the controller's event says it or as its code finds it here.

use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use tessera_allocator::Reason;
use tessera_api::names::{ANNOTATION_NEXT_STEP, ANNOTATION_OBSTACLE};
use tessera_scheduler::{Examination, Obstacle};

pub struct WaitReason {
    /// A newer controller may name an obstacle that this program does not know.
    pub obstacle_name: String,
    pub message: String,
    /// What to do, where that is not what the obstacle usually calls for.
    advice: Option<String>,
}

pub enum Verdict {
    Waits(WaitReason),
    /// On this node.
    Fits(String),
    NotOurs,
}

impl WaitReason {
    pub fn of_event(event: &Event) -> Option<WaitReason> {
        Some(WaitReason {
            obstacle_name: event.annotations().get(ANNOTATION_OBSTACLE)?.clone(),
            message: event.message.clone()?,
            advice: event.annotations().get(ANNOTATION_NEXT_STEP).cloned(),
        })
    }

    /// `None` for an unknown name.
    pub fn obstacle(&self) -> Option<Obstacle> {
        serde_json::from_value(self.obstacle_name.as_str().into()).ok()
    }

    pub fn headline(&self) -> String {
        match self.obstacle() {
            Some(Obstacle::Gpus(_)) => format!("is waiting for GPUs ({}).", self.obstacle_name),
            _ => format!("is waiting ({}).", self.obstacle_name),
        }
    }

    pub fn next_step(&self) -> &str {
        match (&self.advice, self.obstacle()) {
            (Some(advice), _) => advice,
            (None, Some(obstacle)) => obstacle.next_step(),
            (None, None) => "go by the message above; a newer kubectl-gpu knows this obstacle.",
        }
    }

    /// Whether kube-scheduler's own message is a part of the answer.
    pub fn is_up_to_scheduler(&self) -> bool {
        matches!(self.obstacle(), Some(Obstacle::Gpus(Reason::Unjudged) | Obstacle::RefusedByScheduler))
    }
}

impl Verdict {
    /// `None` if the pod or its claims have changed since they were first read. `all_foreign` says whether all the
    /// claims that it waited for then are other drivers'.
    pub fn of(examination: Examination, all_foreign: bool) -> Option<Verdict> {
        let waits = |obstacle: Obstacle, message, advice| {
            Some(Verdict::Waits(WaitReason { obstacle_name: obstacle.to_string(), message, advice }))
        };
        match examination {
            Examination::Waits(explanation, _) => {
                waits(explanation.obstacle, explanation.message, explanation.next_step)
            }
            Examination::Delegated(why) => waits(Obstacle::Gpus(Reason::Unjudged), why, None),
            Examination::Fits(placement) => Some(Verdict::Fits(placement.node)),
            Examination::NothingToAllocate if all_foreign => Some(Verdict::NotOurs),
            _ => None,
        }
    }
}
