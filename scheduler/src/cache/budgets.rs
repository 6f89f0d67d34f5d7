//! GpuBudgets, and the teams that they make of namespaces.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use rustc_hash::FxHashMap;
use tessera_api::gpubudget::{GpuBudget, GpuBudgetStatus};
use tessera_api::models::Models;

use super::labels::Labels;
use super::selector::Selector;

/// A number of GPUs, in whole units so that sums are exact.
pub type Amount = i64;

/// Sevenths and percentages of it are whole.
pub const ONE_GPU: Amount = 1_008_000;

pub fn amount(gpus: f64) -> Amount {
    (gpus * ONE_GPU as f64 + 1e-3) as Amount
}

/// In GPUs, to two places.
pub fn in_gpus(amount: Amount) -> f64 {
    (100.0 * amount as f64 / ONE_GPU as f64).round() / 100.0 + 0.0
}

/// What a valid budget promises.
#[derive(Clone, Debug, PartialEq)]
pub struct Team {
    pub name: String,
    pub guaranteed: Amount,
    pub limit: Option<Amount>,
    pub models: Option<Models>,
}

pub struct Budget {
    /// The error is what is wrong with its spec.
    pub team: Result<Team, String>,
    selector: Option<Selector>,
    /// In seconds.
    created: i64,
    pub generation: i64,
    pub status: Option<GpuBudgetStatus>,
}

/// The valid budgets that select a namespace. A team is known by its position.
#[derive(Debug, Default, PartialEq)]
pub struct Teams {
    /// The oldest first, and those of one second by name.
    pub all: Vec<Team>,
    /// The teams that select each namespace, in that order. The first that counts a model has the namespace's GPUs of
    /// it.
    pub by_namespace: FxHashMap<String, Vec<u32>>,
}

impl Budget {
    pub fn of(budget: &GpuBudget) -> Budget {
        let GpuBudget { metadata, spec, status } = budget;
        let team = spec.check().map_err(|error| error.to_string()).map(|models| Team {
            name: metadata.name.clone().unwrap_or_default(),
            guaranteed: amount(spec.guaranteed),
            limit: spec.limit.map(amount),
            models,
        });
        Budget {
            team,
            selector: Selector::of(Some(&LabelSelector::from(&spec.namespace_selector))),
            created: metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            generation: metadata.generation.unwrap_or(0),
            status: status.clone(),
        }
    }

    /// Whether both make the same team.
    pub fn makes_same_team_as(&self, other: &Budget) -> bool {
        self.team == other.team && self.selector == other.selector && self.created == other.created
    }
}

impl Teams {
    pub fn of(budgets: &BTreeMap<String, Budget>, namespaces: &BTreeMap<String, Labels>) -> Teams {
        let mut by_age = Vec::from_iter(budgets.values());
        by_age.sort_by_key(|budget| budget.created);
        let mut teams = Teams::default();
        for budget in by_age {
            let (Ok(team), Some(selector)) = (&budget.team, &budget.selector) else { continue };
            let selected = Vec::from_iter(namespaces.iter().filter(|(_, labels)| selector.matches(*labels)));
            if selected.is_empty() {
                continue;
            }
            for (namespace, _) in selected {
                teams.by_namespace.entry(namespace.clone()).or_default().push(teams.all.len() as u32);
            }
            teams.all.push(team.clone());
        }
        teams
    }

    pub fn selecting(&self, namespace: &str) -> &[u32] {
        self.by_namespace.get(namespace).map_or(&[], Vec::as_slice)
    }

    pub fn namespaces_of(&self, team: u32) -> impl Iterator<Item = &str> {
        self.by_namespace
            .iter()
            .filter(move |(_, teams)| teams.contains(&team))
            .map(|(namespace, _)| namespace.as_str())
    }
}
