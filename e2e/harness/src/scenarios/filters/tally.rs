//! Counts the verdicts, and decides whether the run passed.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::verdict::{Scheduler, Tessera, Verdicts};

#[derive(Default)]
pub struct Tally {
    pods: usize,
    bound: usize,
    fit_nowhere: usize,
    delegated: usize,
    disagreements: usize,
    obstacles: BTreeMap<String, usize>,
}

fn describe_tessera(verdict: &Tessera) -> String {
    match verdict {
        Tessera::Silent => "said nothing".into(),
        Tessera::Allocated { node } => format!("allocated on {node}"),
        Tessera::Refused { obstacle, message } => format!("refused ({obstacle}): {message}"),
        Tessera::Delegated => "left it to kube-scheduler".into(),
    }
}

fn describe_scheduler(verdict: &Scheduler) -> String {
    match verdict {
        Scheduler::Silent => "said nothing".into(),
        Scheduler::Bound { node } => format!("bound it to {node}"),
        Scheduler::FoundNoNode(message) => format!("found no node: {message}"),
        Scheduler::FailedToBind(message) => format!("found a node, and failed to bind: {message}"),
        Scheduler::Rejected(message) => format!("did not accept the allocation: {message}"),
    }
}

impl Tally {
    /// Prints a disagreement at once.
    pub fn record(&mut self, seed: u64, pod: &Value, verdicts: &Verdicts) {
        self.pods += 1;
        match verdicts.scheduler {
            Scheduler::Bound { .. } => self.bound += 1,
            Scheduler::FoundNoNode(_) => self.fit_nowhere += 1,
            Scheduler::Silent | Scheduler::FailedToBind(_) | Scheduler::Rejected(_) => {}
        }
        match &verdicts.tessera {
            Tessera::Refused { obstacle, .. } => *self.obstacles.entry(obstacle.clone()).or_default() += 1,
            Tessera::Delegated => self.delegated += 1,
            Tessera::Silent | Tessera::Allocated { .. } => {}
        }
        if !verdicts.agree() {
            self.disagreements += 1;
            println!("        they disagree in the cluster of TESSERA_SEED={seed} on {pod}");
            println!("            Tessera {}", describe_tessera(&verdicts.tessera));
            println!("            kube-scheduler {}", describe_scheduler(&verdicts.scheduler));
            if let Some(why) = &verdicts.unfinished {
                println!("            gave up {why}");
            }
        }
    }

    fn percent(&self, count: usize) -> f64 {
        100.0 * count as f64 / self.pods as f64
    }

    pub fn print(&self) {
        let figure = |count| format!("{count} ({:.1}%)", self.percent(count));
        println!(
            "        of {} pods, {} fit, {} fit nowhere, {} were delegated, and they disagree on {}",
            self.pods,
            figure(self.bound),
            figure(self.fit_nowhere),
            figure(self.delegated),
            self.disagreements
        );
        let obstacles = Vec::from_iter(self.obstacles.iter().map(|(obstacle, count)| format!("{obstacle} {count}")));
        println!("        obstacles: {}", obstacles.join(", "));
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.disagreements == 0, "they disagree on {} pods, which are printed above", self.disagreements);
        ensure!(self.percent(self.fit_nowhere) >= 30.0, "fewer than 30% of the pods fit nowhere");
        ensure!(self.percent(self.bound) >= 30.0, "fewer than 30% of the pods fit");
        holds!(self.percent(self.delegated) <= 2.0, "more than 2% of the pods were delegated")
    }
}
