//! Writes the status of GpuBudgets.

use kube::api::{Api, Patch};
use serde_json::json;
use tessera_api::gpubudget::{GpuBudget, GpuBudgetStatus};

use crate::Controller;
use crate::request::{self, bounded, params};

pub async fn write_status(controller: &Controller, name: &str, status: &GpuBudgetStatus) -> request::Result<()> {
    let budgets = Api::<GpuBudget>::all(controller.client.clone());
    bounded(budgets.patch_status(name, &params(), &Patch::Merge(json!({"status": status})))).await?;
    Ok(())
}
