//! The pods that are in line for a turn, in one line for each team.
//!
//! The team that has borrowed least for its size goes first. Pods outside every budget come after the teams that hold
//! less than their guarantee, and beside the others by priority and age.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cache::budgets::Teams;
use crate::cache::pod::Order;
use crate::snapshot::Accounts;

/// A team's position, or `None` for the pods outside every budget.
pub type Line = Option<u32>;

#[derive(Default)]
pub struct Lines {
    lines: BTreeMap<Line, BTreeSet<Order>>,
    teams: Arc<Teams>,
    /// For each team, what it has borrowed for its size.
    debts: Vec<i64>,
    len: usize,
}

impl Lines {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn follow(&mut self, accounts: &Accounts) {
        self.teams = accounts.teams.clone();
        self.debts.clear();
        self.debts.extend(accounts.all_teams().map(|team| accounts.debt_of(team)));
    }

    /// Returns the line that the pod has joined.
    pub fn insert(&mut self, pod: Order) -> Line {
        let line = self.teams.selecting(pod.key.namespace()).first().copied();
        let is_new = self.lines.entry(line).or_default().insert(pod);
        if is_new {
            self.len += 1;
        }
        line
    }

    pub fn remove(&mut self, line: Line, pod: &Order) {
        let Some(pods) = self.lines.get_mut(&line) else { return };
        let was_in_line = pods.remove(pod);
        if was_in_line {
            self.len -= 1;
        }
    }

    /// The first of all by priority and age.
    pub fn foremost(&self) -> Option<&Order> {
        self.lines.values().filter_map(BTreeSet::first).min()
    }

    /// The pod whose turn it is.
    pub fn next(&self) -> Option<&Order> {
        let debt_of = |team: u32| self.debts.get(team as usize).copied().unwrap_or(0);
        let of_teams = self.lines.iter().filter_map(|(line, pods)| Some((debt_of((*line)?), pods.first()?))).min();
        let outside = self.lines.get(&None).and_then(BTreeSet::first);
        match of_teams {
            Some((debt, pod)) if debt < 0 || outside.is_none_or(|other| pod < other) => Some(pod),
            _ => outside,
        }
    }
}
