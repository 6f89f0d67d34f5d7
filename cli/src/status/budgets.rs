//! The GpuBudgets that `status` shows, with the figures that the controller has written.

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde::Serialize;
use tessera_api::gpubudget::GpuBudget;

use crate::budgets;
use crate::cluster::{Cluster, code, said};
use crate::output::{gpus, plain, table};

#[derive(Serialize)]
pub struct BudgetView {
    name: String,
    guaranteed: f64,
    limit: Option<f64>,
    used: f64,
    borrowed: f64,
    waiting: u32,
    /// The messages of the conditions that need attention.
    problems: Vec<String>,
}

impl BudgetView {
    fn of(budget: GpuBudget) -> BudgetView {
        let name = budget.name_any();
        let problems = match &budget.status {
            Some(status) => status
                .conditions
                .iter()
                .filter(|condition| condition.is_amiss())
                .map(|condition| condition.message.clone())
                .collect(),
            None => vec!["No controller has counted it yet.".into()],
        };
        let status = budget.status.unwrap_or_default();
        BudgetView {
            name,
            guaranteed: budget.spec.guaranteed,
            limit: budget.spec.limit,
            used: status.used,
            borrowed: status.borrowed,
            waiting: status.waiting,
            problems,
        }
    }
}

/// With `-n`, those that select the namespace. A user who may not see that is shown all that they may list.
pub async fn read(cluster: &Cluster) -> anyhow::Result<Vec<BudgetView>> {
    let mut all = budgets::read(cluster).await?.unwrap_or_default();
    if cluster.named_namespace && !all.is_empty() {
        match cluster.all::<Namespace>().get_metadata(&cluster.namespace).await {
            Ok(namespace) => all.retain(|budget| budgets::selects(budget, namespace.labels())),
            Err(error) if code(&error) == Some(404) => all.clear(),
            Err(error) if code(&error) == Some(403) => {}
            Err(error) => return Err(said(error)),
        }
    }
    Ok(all.into_iter().map(BudgetView::of).collect())
}

pub fn text(budgets: &[BudgetView]) -> String {
    if budgets.is_empty() {
        return String::new();
    }
    let row = |budget: &BudgetView| {
        let limit = budget.limit.map_or("none".into(), gpus);
        vec![
            budget.name.clone(),
            gpus(budget.guaranteed),
            limit,
            gpus(budget.used),
            gpus(budget.borrowed),
            budget.waiting.to_string(),
        ]
    };
    let mut text = format!(
        "\n{}",
        table(&["BUDGET", "GUARANTEED", "LIMIT", "USED", "BORROWED", "WAITING PODS"], budgets.iter().map(row))
    );
    for budget in budgets {
        text.extend(budget.problems.iter().map(|problem| format!("Budget {}: {}\n", budget.name, plain(problem))));
    }
    text
}
