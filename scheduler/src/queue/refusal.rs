//! Why a pod was refused, as the queue remembers it until something changes.

use std::sync::Arc;
use std::time::Instant;

use tessera_allocator::Refusal;

use crate::changes::Changes;
use crate::explanation::Explanation;
use crate::object::Version;
use crate::placeholder::Placeholder;

/// What becomes of a refused pod's gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateAdvice {
    /// Without it, autoscalers see the pod and kube-scheduler can preempt for it.
    Release,
    /// The obstacle is likely to go within seconds, and kube-scheduler might then be first.
    KeepUntilOverdue,
    Keep,
}

/// An explanation, and what follows from it.
pub struct Report {
    pub explanation: Explanation,
    /// The allocator's own refusal, if that is what the explanation says.
    pub refusal: Option<Refusal>,
    /// Only a change of the GPU nodes or of a class can help.
    pub is_hopeless: bool,
    pub stalls_kube_scheduler: bool,
    pub may_reserve: bool,
    pub gate: GateAdvice,
    pub placeholder: Option<Placeholder>,
    /// When it ceases to be true, even if nothing changes.
    pub good_until: Option<Instant>,
    /// The end of the message that is about evicting others.
    pub about_victims: String,
    /// The pods on borrowed GPUs whose grace is to begin.
    pub to_warn: Vec<Version>,
    /// The work that it took.
    pub cost: u64,
}

impl Report {
    pub fn new(explanation: Explanation) -> Report {
        Report {
            explanation,
            refusal: None,
            is_hopeless: false,
            stalls_kube_scheduler: false,
            may_reserve: false,
            gate: GateAdvice::Release,
            placeholder: None,
            good_until: None,
            about_victims: String::new(),
            to_warn: Vec::new(),
            cost: 0,
        }
    }

    pub fn add_about_victims(&mut self, words: &str) {
        self.explanation.message += words;
        self.about_victims += words;
    }

    /// Has it cease to be true by then at the latest.
    pub fn expire_by(&mut self, time: Option<Instant>) {
        self.good_until = self.good_until.into_iter().chain(time).min();
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.good_until.is_some_and(|until| until <= now)
    }
}

/// The last refusal that was worked out for a pod.
#[derive(Clone)]
pub struct Refused {
    pub report: Arc<Report>,
    /// Of all that the pod asked for.
    pub signature: u64,
    /// The queue's generation for [`Refused::depends_on`].
    pub generation: u64,
    /// Whatever changes, it is good enough until then.
    pub fresh_until: Instant,
}

impl Refused {
    pub fn depends_on(report: &Report) -> Changes {
        if report.is_hopeless { Changes::NODES } else { Changes::all() }
    }
}
