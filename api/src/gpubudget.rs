//! The `GpuBudget` resource: how many GPUs a team can count on, and how many it may borrow.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::ConfigError;
use crate::models::Models;

/// The most GPUs that a budget can name.
pub const MAX_GPUS: f64 = 1e6;

/// False if the budget has no effect.
pub const CONDITION_READY: &str = "Ready";
/// True if another budget selects one of its namespaces, for the same models.
pub const CONDITION_OVERLAPPING: &str = "Overlapping";
/// True if more GPUs are guaranteed than the cluster can use.
pub const CONDITION_OVERCOMMITTED: &str = "Overcommitted";

/// A team's GPUs. A slice counts by its compute and a share by its memory.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "tessera.dev", version = "v1alpha1", kind = "GpuBudget", status = "GpuBudgetStatus")]
#[kube(
    derive = "PartialEq",
    doc = "How many GPUs the pods of some namespaces can count on, and how many they may borrow."
)]
#[kube(printcolumn = r#"{"name":"Guaranteed","type":"number","jsonPath":".spec.guaranteed"}"#)]
#[kube(printcolumn = r#"{"name":"Limit","type":"number","jsonPath":".spec.limit"}"#)]
#[kube(printcolumn = r#"{"name":"Used","type":"number","jsonPath":".status.used"}"#)]
#[kube(printcolumn = r#"{"name":"Borrowed","type":"number","jsonPath":".status.borrowed"}"#)]
#[kube(printcolumn = r#"{"name":"Waiting","type":"integer","jsonPath":".status.waiting"}"#)]
#[kube(printcolumn = r#"{"name":"Status","type":"string","jsonPath":".status.summary"}"#)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.limit) || self.limit >= self.guaranteed",
    "fieldPath": ".limit",
    "message": "the limit is below spec.guaranteed; raise it, or leave it out for no limit",
}]))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct GpuBudgetSpec {
    /// The team's namespaces, by their labels. An empty selector selects all.
    pub namespace_selector: NamespaceSelector,
    /// The GPUs that the team gets even if other teams' borrowed work must be evicted.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub guaranteed: f64,
    /// The most GPUs that the team may hold. Without it, the team may borrow every free GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1_000_000))]
    pub limit: Option<f64>,
    /// Parts of product names, such as h100. The budget then counts only GPUs of these models.
    #[serde(default)]
    #[schemars(length(max = 8), inner(length(max = 60), regex(pattern = "^[A-Za-z0-9][A-Za-z0-9 -]*$")))]
    pub models: Vec<String>,
}

/// Kubernetes' label selector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NamespaceSelector {
    #[serde(default)]
    pub match_labels: BTreeMap<String, String>,
    #[serde(default)]
    #[schemars(length(max = 32))]
    pub match_expressions: Vec<Requirement>,
}

/// One test of a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "message": "give values with In and NotIn, and none with Exists and DoesNotExist",
}]))]
#[non_exhaustive]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// What the controller has counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct GpuBudgetStatus {
    /// The GPUs that the team holds.
    pub used: f64,
    /// How many of those are beyond its guarantee.
    pub borrowed: f64,
    /// How many of its pods wait for GPUs.
    pub waiting: u32,
    /// A few words for people.
    pub summary: String,
    pub conditions: Vec<Condition>,
    pub observed_generation: i64,
}

/// Ready, Overlapping or Overcommitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Condition {
    pub r#type: String,
    /// True or False.
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(r#type: &str, holds: bool, reason: &str, message: String) -> Condition {
        let status = if holds { "True" } else { "False" };
        Condition { r#type: r#type.into(), status: status.into(), reason: reason.into(), message }
    }

    /// Whether an administrator should read it.
    pub fn is_amiss(&self) -> bool {
        let holds = self.status == "True";
        if self.r#type == CONDITION_READY { !holds } else { holds }
    }
}

impl From<&NamespaceSelector> for LabelSelector {
    fn from(selector: &NamespaceSelector) -> LabelSelector {
        let expressions = selector.match_expressions.iter().map(|requirement| LabelSelectorRequirement {
            key: requirement.key.clone(),
            operator: format!("{:?}", requirement.operator),
            values: if requirement.values.is_empty() { None } else { Some(requirement.values.clone()) },
        });
        LabelSelector {
            match_labels: Some(selector.match_labels.clone()),
            match_expressions: Some(expressions.collect()),
        }
    }
}

impl GpuBudgetSpec {
    /// Checks the spec, and returns the models that it counts. `None` is all of them.
    pub fn check(&self) -> Result<Option<Models>, ConfigError> {
        let refuse = |field: &str, problem: String| Err(ConfigError { field: format!("spec.{field}"), problem });
        for (field, gpus) in [("guaranteed", Some(self.guaranteed)), ("limit", self.limit)] {
            if let Some(gpus) = gpus.filter(|gpus| !(0.0..=MAX_GPUS).contains(gpus)) {
                return refuse(field, format!("{gpus} is not a number of GPUs; use one from 0 to {MAX_GPUS}"));
            }
        }
        if self.limit.is_some_and(|limit| limit < self.guaranteed) {
            return refuse("limit", "this is below spec.guaranteed; raise it, or leave it out for no limit".into());
        }
        for (position, requirement) in self.namespace_selector.match_expressions.iter().enumerate() {
            let takes_values = matches!(requirement.operator, Operator::In | Operator::NotIn);
            let has_values = !requirement.values.is_empty();
            if takes_values != has_values {
                let problem = "give values with In and NotIn, and none with Exists and DoesNotExist";
                return refuse(&format!("namespaceSelector.matchExpressions[{position}].values"), problem.into());
            }
        }
        if self.models.is_empty() {
            return Ok(None);
        }
        if self.models.iter().any(|model| model.contains(',')) {
            return refuse("models", "an entry has a comma; write a list, such as [h100, h200]".into());
        }
        Models::parse(&self.models.join(",")).map(Some).or_else(|problem| refuse("models", problem))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(field: &str, value: Value) -> Result<Option<Models>, ConfigError> {
        let mut spec = json!({"namespaceSelector": {}, "guaranteed": 2});
        spec[field] = value;
        serde_json::from_value::<GpuBudgetSpec>(spec).unwrap().check()
    }

    #[test]
    fn a_bad_field_is_named() {
        for (field, value) in [
            ("guaranteed", json!(-1)),
            ("limit", json!(1.5)),
            ("limit", json!(1e9)),
            ("models", json!(["h100,h200"])),
            ("models", json!(["h100|h200"])),
            ("namespaceSelector", json!({"matchExpressions": [{"key": "team", "operator": "In"}]})),
        ] {
            let error = check(field, value).unwrap_err();
            assert!(error.field.starts_with(&format!("spec.{field}")), "{error}");
        }
        assert_eq!(check("limit", json!(2)), Ok(None));
        assert!(check("models", json!(["H100"])).unwrap().unwrap().matches("NVIDIA H100 80GB HBM3"));
    }
}
