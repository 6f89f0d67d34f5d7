//! Works out why a pod has no place. The allocator speaks for GPUs, CPU and node rules, and the filters for the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Choice, Diagnosis, Node, Reason, Refusal, Standing, Survey};

use super::{Subject, allocate, rollout};
use crate::cluster::Cluster;
use crate::explanation::{Explanation, Obstacle, Outlook};
use crate::filters::{Block, Filters};
use crate::placeholder::{Placeholder, would_a_node_help};
use crate::queue::{GateAdvice, Report};

/// What a filter has against a node, in words.
struct Blocked {
    obstacle: Obstacle,
    outlook: Outlook,
    fix: Option<&'static str>,
    has_room: bool,
    words: String,
}

impl Blocked {
    fn new(block: &Block, node: &str, has_room: bool) -> Blocked {
        let words = if block.is_about_node() { format!("node {node} {block}") } else { block.to_string() };
        Blocked { obstacle: block.obstacle(), outlook: block.outlook(), fix: block.fix(), has_room, words }
    }

    fn explanation(&self, counts: &str) -> Explanation {
        let Blocked { obstacle, outlook, words, .. } = self;
        let message = format!("{}: {words}.{counts} {outlook}", obstacle.headline());
        let explanation = Explanation::new(*obstacle, message, *outlook == Outlook::Helps);
        match self.fix {
            Some(fix) => explanation.advising(format!("{fix}.")),
            None => explanation,
        }
    }
}

/// The nodes that the filters have ruled out so far.
#[derive(Default)]
struct RuledOut {
    counts: BTreeMap<Obstacle, usize>,
    /// The one that is nearest to taking the pod.
    nearest: Option<Blocked>,
    /// The nodes that could run the pod if they were empty.
    usable: Vec<Arc<str>>,
}

impl RuledOut {
    /// Returns whether a filter is the reason to give for this node. Where GPUs are busy, only a lasting one is.
    fn note_node(&mut self, filters: &Filters, node: &Node, standing: Standing) -> bool {
        let Some(info) = filters.node(&node.name) else { return false };
        let has_room = standing == Standing::HasRoom;
        let block = if has_room { filters.check(info) } else { filters.check_lasting(info) }.err();
        if block.is_none_or(|block| !matches!(block.outlook(), Outlook::Never(_))) {
            self.usable.push(info.name.clone());
        }
        let Some(block) = block else { return false };
        if !has_room && block.outlook() == Outlook::Helps {
            return false;
        }
        *self.counts.entry(block.obstacle()).or_default() += 1;
        if self.nearest.as_ref().is_none_or(|best| (block.outlook(), has_room) > (best.outlook, best.has_room)) {
            self.nearest = Some(Blocked::new(&block, &node.name, has_room));
        }
        true
    }

    /// The sentence that counts all nodes by what is in the way there.
    fn count_nodes(&self, refusal: &Refusal) -> String {
        let by_allocator = refusal.nodes.iter().rev().map(|(reason, count)| (Obstacle::Gpus(*reason), *count));
        let all = Vec::from_iter(self.counts.iter().map(|(obstacle, count)| (*obstacle, *count)).chain(by_allocator));
        let total: usize = all.iter().map(|(_, count)| count).sum();
        let parts = Vec::from_iter(all.iter().map(|(obstacle, count)| format!("{count} {}", obstacle.of_nodes())));
        format!(" GPU nodes: {total} ({}).", parts.join(", "))
    }
}

/// An explanation that may take several turns.
pub struct Progress {
    survey: Survey,
    ruled_out: RuledOut,
    cost: u64,
}

impl Progress {
    pub fn new(subject: Subject) -> Progress {
        let survey = Survey::new(subject.request.tied_to().map(|node| &**node));
        Progress { survey, ruled_out: RuledOut::default(), cost: 0 }
    }

    /// The nodes that could run the pod if they were empty.
    pub fn take_usable(&mut self) -> Vec<Arc<str>> {
        std::mem::take(&mut self.ruled_out.usable)
    }
}

/// For something that keeps a pod off every node.
pub fn of_block(block: &Block) -> Explanation {
    Blocked::new(block, "", false).explanation("")
}

pub fn gave_up() -> Explanation {
    let reason = Reason::GaveUp;
    Explanation::new(Obstacle::Gpus(reason), format!("{}. {}", reason.headline(), reason.advice()), false)
}

pub fn still_searching() -> Explanation {
    let message = "The claims take long to search, so other pods go first. The search goes on. Fewer requests, \
                   constraints or selectors make it easier.";
    Explanation::new(Obstacle::Gpus(Reason::GaveUp), message.into(), true)
}

/// The report for a pod whose GPUs, CPU or node rules are in the way.
fn by_allocator(diagnosis: Diagnosis, ruled_out: &RuledOut, subject: Subject) -> Report {
    let mut refusal = diagnosis.refusal;
    if let Some(node) = subject.request.tied_to() {
        refusal.nearest += &format!("; the pod must run on {node}, where another of its claims is allocated");
    }
    let reason = refusal.reason;
    let advice = if diagnosis.is_turned_off { "Waiting will not help." } else { refusal.advice() };
    let message = if ruled_out.counts.is_empty() && refusal.nodes.is_empty() {
        refusal.to_string()
    } else {
        format!("{}: {}.{} {advice}", reason.headline(), refusal.nearest, ruled_out.count_nodes(&refusal))
    };
    let mut explanation = Explanation::new(Obstacle::Gpus(reason), message, refusal.waiting_helps);
    if diagnosis.is_turned_off {
        explanation =
            explanation.advising("ask an administrator to change that setting, or ask for another kind of device.");
    }
    Report {
        is_hopeless: ruled_out.counts.is_empty() && !refusal.waiting_helps && reason <= Reason::Unhealthy,
        stalls_kube_scheduler: diagnosis.stalls_kube_scheduler,
        may_reserve: refusal.waiting_helps && reason != Reason::GaveUp && subject.request.tied_to().is_none(),
        refusal: Some(refusal),
        ..Report::new(explanation)
    }
}

/// The report names what is in the way on the node that is nearest to taking the pod.
fn conclude(diagnosis: Diagnosis, ruled_out: &RuledOut, dead_end: Option<Blocked>, subject: Subject) -> Report {
    let refusal = &diagnosis.refusal;
    let could_come_back = matches!(refusal.reason, Reason::Unhealthy | Reason::NodeOffline | Reason::SelectorFailed);
    let is_worth_naming = |blocked: &&Blocked| match blocked.outlook {
        Outlook::Helps => true,
        Outlook::OnlyIf(_) => !refusal.waiting_helps,
        Outlook::Never(_) => !refusal.waiting_helps && !could_come_back,
    };
    match dead_end.as_ref().or(ruled_out.nearest.as_ref().filter(is_worth_naming)) {
        Some(blocked) => Report {
            may_reserve: refusal.waiting_helps && dead_end.is_none() && subject.request.tied_to().is_none(),
            ..Report::new(blocked.explanation(&ruled_out.count_nodes(refusal)))
        },
        None => by_allocator(diagnosis, ruled_out, subject),
    }
}

/// The report for a pod that the budgets keep off every model, or off the devices that it would get.
fn over_budget(cluster: &mut Cluster, subject: Subject, budget: &mut Budget) -> Result<Option<Report>, Unfinished> {
    if !cluster.snapshot.pods.accounts.are_kept() {
        return Ok(None);
    }
    let mut explanation = match subject.filters(&cluster.cache, &mut cluster.snapshot).0 {
        Err(block @ Block::OverBudget(_)) => Some(of_block(&block)),
        _ => None,
    };
    if let Choice::Placed(placement) = allocate::find_free(cluster, subject, budget)?
        && let Err(excess) = cluster.snapshot.check_budgets(subject.pod.key(), &placement)
    {
        explanation = Some(of_block(&Block::OverBudget(excess)));
    }
    // Behind its gate the pod brings up no node.
    Ok(explanation.map(|explanation| Report { gate: GateAdvice::Keep, ..Report::new(explanation) }))
}

pub fn explain(
    cluster: &mut Cluster,
    subject: Subject,
    progress: &mut Progress,
    budget: &mut Budget,
) -> Result<Report, Unfinished> {
    let pod_request = &subject.request.pod_request;
    if let Some(report) = over_budget(cluster, subject, budget)? {
        let suited = cluster.snapshot.allocator.fleet.nodes().filter(|node| pod_request.rules.check(node).is_ok());
        progress.ruled_out.usable = suited.map(|node| node.name.as_str().into()).collect();
        return Ok(report);
    }
    let mut models = None;
    if cluster.settings.placeholders && subject.request.tied_to().is_none() {
        models = cluster.snapshot.allocator.models_for_unpublished_within(pod_request, budget)?;
    }
    let (filters, allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot);
    let filters = match filters {
        Ok(filters) => filters,
        Err(block) => {
            let is_temporary = matches!(block, Block::VolumeClaimUnbound(_));
            let gate = if is_temporary { GateAdvice::KeepUntilOverdue } else { GateAdvice::Release };
            let blocked = of_block(&block);
            let stuck = if blocked.waiting_helps { rollout::explain(cluster, subject, &[]) } else { None };
            return Ok(Report { gate, ..Report::new(stuck.unwrap_or(blocked)) });
        }
    };
    let Progress { survey, ruled_out, cost } = progress;
    let spent_before = budget.spent();
    let surveyed = allocator.survey(
        survey,
        pod_request,
        &mut |node, standing| ruled_out.note_node(&filters, node, standing),
        budget,
    );
    *cost += budget.spent() - spent_before;
    surveyed?;
    let dead_end = filters.spread.dead_end(&ruled_out.usable).map(|block| Blocked::new(&block, "", false));
    drop(filters);

    let snapshot = &mut cluster.snapshot;
    let held = |node: &str| snapshot.pods.on(node).held.iter().map(|held| (held.gpu, held.part)).collect();
    let diagnosis = snapshot.allocator.conclude(std::mem::take(survey), pod_request, &held);
    let mut report = conclude(diagnosis, ruled_out, dead_end, subject);
    if report.explanation.waiting_helps
        && let Some(explanation) = rollout::explain(cluster, subject, &ruled_out.usable)
    {
        report = Report { explanation, refusal: None, ..report };
    }
    if would_a_node_help(&report.explanation) {
        report.placeholder = models.map(|models| Placeholder::new(pod_request, models));
    }
    Ok(Report { cost: *cost, ..report })
}
