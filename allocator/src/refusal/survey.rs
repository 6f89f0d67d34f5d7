//! Asks every node for its verdict, and lets the nearest speak for the fleet.

use std::collections::BTreeMap;

use tessera_api::device_id::Part;

use super::verdict::{Subject, Verdict, rounded};
use super::{Reason, Refusal, gaps};
use crate::budget::{self, Budget, Unfinished, unlimited};
use crate::{Allocator, Node, PodRequest};

/// How near to taking a pod a node is, if the pod accepts it and its GPUs are large enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    HasRoom,
    /// It would have room if other pods ended.
    Occupied,
    OutOfService,
}

/// The verdicts so far. A survey that ran out of budget goes on from the node at which it stopped.
#[derive(Default)]
pub struct Survey {
    only: Option<String>,
    avoid: Vec<String>,
    next_position: usize,
    counts: BTreeMap<Reason, usize>,
    free: f64,
    found_room: bool,
    oversized: bool,
    nearest: Option<(Verdict, String)>,
    /// The nearest of the nodes that the pod accepts.
    accepted: Option<(Verdict, String)>,
}

/// A refusal, and what else the survey showed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    pub refusal: Refusal,
    /// A node has room after all.
    pub found_room: bool,
    /// The claims ask for more devices than a node has, in a way that takes kube-scheduler seconds to refuse.
    pub stalls_kube_scheduler: bool,
    /// The nearest node could offer the kind of device if an administrator turned that on.
    pub is_turned_off: bool,
}

impl Survey {
    /// A survey of all nodes, or of one.
    pub fn new(only: Option<&str>) -> Survey {
        Survey { only: only.map(String::from), ..Default::default() }
    }

    pub(crate) fn avoiding(self, avoid: &[String]) -> Survey {
        Survey { avoid: avoid.to_vec(), ..self }
    }

    fn add(&mut self, node: &Node, verdict: Verdict, is_accepted: bool) {
        *self.counts.entry(verdict.reason).or_insert(0) += 1;
        self.free += verdict.free;
        self.found_room |= verdict.subject == Subject::Room;
        self.oversized |= is_accepted && verdict.subject == Subject::Oversized;
        if is_accepted && self.accepted.as_ref().is_none_or(|(best, _)| verdict.reason > best.reason) {
            self.accepted = Some((verdict.clone(), node.name.clone()));
        }
        let nearness = |verdict: &Verdict| (verdict.reason, verdict.closeness);
        if self.nearest.as_ref().is_none_or(|(best, _)| nearness(&verdict) > nearness(best)) {
            self.nearest = Some((verdict, node.name.clone()));
        }
    }
}

fn standing(verdict: &Verdict) -> Option<Standing> {
    match verdict.reason {
        _ if verdict.subject == Subject::Room => Some(Standing::HasRoom),
        Reason::Busy | Reason::Saved | Reason::NoCpuOrMemory | Reason::GaveUp => Some(Standing::Occupied),
        Reason::Unhealthy if verdict.subject == Subject::UnhealthyOrBusy => Some(Standing::Occupied),
        Reason::Unhealthy => Some(Standing::OutOfService),
        _ => None,
    }
}

impl Allocator {
    /// Takes `survey` to its end. `set_aside` is asked about each node that could hold the pod, and returns true if
    /// the caller has a reason of its own against the node. Such a node is left out of the refusal.
    pub fn survey(
        &mut self,
        survey: &mut Survey,
        pod: &PodRequest,
        set_aside: &mut dyn FnMut(&Node, Standing) -> bool,
        budget: &mut Budget,
    ) -> Result<(), Unfinished> {
        let positions = match &survey.only {
            Some(name) => self.fleet.position_of(name).map_or(0..0, |position| position..position + 1),
            None => 0..self.fleet.positions(),
        };
        for position in positions.start.max(survey.next_position)..positions.end {
            let Some(node) = self.fleet.at(position) else { continue };
            let devices = self.verdicts.of(&mut self.finder, node, pod, budget)?;
            let could_hold = devices.reason > Reason::InvalidConfig;
            let exclusion = pod.rules.check(node).err();
            let verdict = match (&node.offline, exclusion) {
                (Some(why), _) if devices.reason == Reason::NoDevices => Verdict::new(Reason::NoDevices, 1.0, &**why),
                (Some(why), _) if could_hold => Verdict::new(Reason::NodeOffline, 0.0, &**why),
                (_, Some(exclusion)) if could_hold => Verdict::new(Reason::NodeExcluded, 0.0, exclusion.to_string()),
                _ if could_hold && survey.avoid.contains(&node.name) => {
                    let detail = "was tried, and kube-scheduler refused the pod there (see its event)";
                    Verdict::new(Reason::NodeExcluded, 1.0, detail)
                }
                _ => devices,
            };
            let is_set_aside = match standing(&verdict) {
                Some(standing) => {
                    budget.spend(budget::FILTER);
                    set_aside(node, standing)
                }
                None => false,
            };
            if !is_set_aside {
                survey.add(node, verdict, exclusion.is_none());
            }
            survey.next_position = position + 1;
            budget.spend(budget::NODE);
            if position + 1 < positions.end {
                budget.check()?;
            }
        }
        Ok(())
    }

    /// Sums a survey up. `held` lists the parts that are taken on a node, each with its GPU's position.
    pub fn conclude(
        &mut self,
        survey: Survey,
        pod: &PodRequest,
        held: &dyn Fn(&str) -> Vec<(usize, Part)>,
    ) -> Diagnosis {
        let Survey { counts, free, found_room, oversized, nearest, accepted, .. } = survey;
        let mut in_words = |verdict: &Verdict, name: &str| match (verdict.subject, self.fleet.node(name)) {
            (Subject::Claim | Subject::Settings, _) => verdict.detail.to_string(),
            (Subject::Gap, Some(node)) => {
                let offers = unlimited(|budget| self.finder.offers(node, pod, budget));
                format!("node {name} {}, but {}", verdict.detail, gaps::in_the_way(node, &offers, &held(name)))
            }
            _ => format!("node {name} {}", verdict.detail),
        };
        let mut reason = Reason::NoDevices;
        let mut words = String::new();
        if let Some((verdict, node)) = &nearest {
            reason = verdict.reason;
            words = in_words(verdict, node);
            if let Some((other, node)) = accepted
                && reason == Reason::NodeExcluded
                && other.reason < reason
            {
                words += &format!("; where the pod may go, {}", in_words(&other, &node));
            }
            if reason == Reason::Busy && verdict.wanted > 0.0 && free + 1e-6 >= verdict.wanted {
                reason = Reason::Fragmented;
                let joint = if verdict.subject == Subject::Gap { ";" } else { ", and" };
                words += &format!("{joint} {} GPUs' worth is free in all", rounded(free));
            }
        }
        let subject = nearest.map(|(verdict, _)| verdict.subject);
        let waiting_helps = reason.waiting_helps() || subject == Some(Subject::UnhealthyOrBusy);
        Diagnosis {
            found_room,
            stalls_kube_scheduler: oversized && (reason == Reason::GaveUp || reason < Reason::Unhealthy),
            is_turned_off: subject == Some(Subject::Settings),
            refusal: Refusal { reason, nodes: counts, nearest: words, waiting_helps },
        }
    }
}
