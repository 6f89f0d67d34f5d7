//! Reads GpuBudgets, and tells which of them select a namespace.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};
use tessera_api::gpubudget::GpuBudget;

use crate::cluster::{Cluster, code, said};

/// `None` if the user may not list them. A cluster with an older Tessera has none.
pub async fn read(cluster: &Cluster) -> anyhow::Result<Option<Vec<GpuBudget>>> {
    match tessera_runtime::listing::list(&cluster.all(), ListParams::default(), Some).await {
        Ok(budgets) => Ok(Some(budgets)),
        Err(error) if code(&error) == Some(404) => Ok(Some(Vec::new())),
        Err(error) if code(&error) == Some(403) => Ok(None),
        Err(error) => Err(said(error)),
    }
}

/// `labels` are a namespace's.
pub fn selects(budget: &GpuBudget, labels: &BTreeMap<String, String>) -> bool {
    Selector::try_from(LabelSelector::from(&budget.spec.namespace_selector))
        .is_ok_and(|selector| selector.matches(labels))
}
