//! Checks what is meant to limit teams: GpuBudgets, and ResourceQuotas that cover only some forms of request.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_api::gpubudget::GpuBudget;
use tessera_api::gpunode::Check;
use tessera_api::legacy;
use tessera_api::names::{CLASS_GPU, CLASS_MIG, CLASS_SHARED};

use super::MOST_NAMED;
use crate::budgets;
use crate::cluster::{Cluster, list_if_allowed};
use crate::output::count;

/// Every request becomes a claim on one of these, whatever its form.
const FORMS: [(&str, &str); 3] = [(CLASS_GPU, "whole GPUs"), (CLASS_MIG, "slices"), (CLASS_SHARED, "shares")];

fn key_for(class: &str) -> String {
    format!("{class}.deviceclass.resource.k8s.io/devices")
}

/// What the quotas of one namespace leave open, if they limit GPUs at all. `keys` are what they limit.
fn open_forms(keys: &[String]) -> Option<String> {
    let is_old_name =
        |key: &String| legacy::asks_for_gpu(key.trim_start_matches("requests.").trim_start_matches("limits."));
    let open =
        Vec::from_iter(FORMS.iter().filter(|(class, _)| !keys.contains(&key_for(class))).map(|(_, words)| *words));
    let limits_gpus = open.len() < FORMS.len() || keys.iter().any(is_old_name);
    (limits_gpus && !open.is_empty()).then(|| open.join(", "))
}

/// `limited` are the namespaces that a budget limits.
fn of_quotas(quotas: &[ResourceQuota], limited: &[String]) -> Option<Check> {
    let mut keys: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for quota in quotas {
        let hard = quota.spec.iter().flat_map(|spec| spec.hard.iter().flatten());
        keys.entry(quota.namespace().unwrap_or_default()).or_default().extend(hard.map(|(key, _)| key.clone()));
    }
    keys.retain(|namespace, _| !limited.contains(namespace));
    let open = Vec::from_iter(
        keys.iter().filter_map(|(namespace, keys)| Some(format!("{namespace} ({})", open_forms(keys)?))),
    );
    if open.is_empty() {
        return None;
    }
    let more = if open.len() > MOST_NAMED { ", ..." } else { "" };
    let message = format!(
        "in {}, a ResourceQuota limits some forms of GPU request, and leaves other forms open: {}{more}",
        count(open.len(), "namespace"),
        open[..open.len().min(MOST_NAMED)].join(", ")
    );
    Some(Check::warning(
        "quota",
        message,
        "give the namespace a GpuBudget with a limit, which counts every form in GPUs",
    ))
}

fn of_budget(budget: &GpuBudget) -> impl Iterator<Item = Check> {
    let problems = budget.status.iter().flat_map(|status| &status.conditions).filter(|condition| condition.is_amiss());
    problems.map(|condition| {
        let name = budget.name_any();
        Check::warning(
            "budget",
            format!("GpuBudget {name}: {}", condition.message),
            format!("see `kubectl describe gpubudget {name}`"),
        )
    })
}

/// Findings only if something is wrong, and none about what the user may not list.
pub async fn check(cluster: &Cluster) -> anyhow::Result<Vec<Check>> {
    let Some(budgets) = budgets::read(cluster).await? else { return Ok(Vec::new()) };
    let name_if_limited = |namespace: Namespace| {
        let mut with_limit = budgets.iter().filter(|budget| budget.spec.limit.is_some());
        with_limit.any(|budget| budgets::selects(budget, namespace.labels())).then(|| namespace.name_any())
    };
    let mut checks = Vec::from_iter(budgets.iter().flat_map(of_budget));
    let quotas = list_if_allowed::<ResourceQuota, _>(&cluster.all(), ListParams::default(), Some).await?;
    let limited = list_if_allowed(&cluster.all(), ListParams::default(), name_if_limited).await?;
    if let Some(quotas) = quotas
        && let Some(mut limited) = limited
    {
        limited.push(cluster.own_namespace.clone());
        checks.extend(of_quotas(&quotas, &limited));
    }
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn finding(keys: &[&str], limited: &[String]) -> Option<String> {
        let quota = |key: &&str| json!({"metadata": {"namespace": "ns"}, "spec": {"hard": {*key: "1"}}});
        let quotas = Vec::from_iter(keys.iter().map(|key| serde_json::from_value(quota(key)).unwrap()));
        of_quotas(&quotas, limited).map(|check| check.message)
    }

    #[test]
    fn a_quota_on_some_forms_is_found_unless_a_budget_limits_the_namespace() {
        let [whole, slices, shares] = FORMS.map(|(class, _)| key_for(class));
        for key in ["requests.nvidia.com/gpu", "limits.nvidia.com/gpumem", "requests.nvidia.com/mig-1g.10gb"] {
            assert!(finding(&[key], &[]).unwrap().ends_with("ns (whole GPUs, slices, shares)"));
            assert_eq!(finding(&[key], &["ns".into()]), None);
        }
        assert!(finding(&[&whole], &[]).unwrap().ends_with("ns (slices, shares)"));
        assert_eq!(finding(&[&whole, &slices, &shares, "requests.nvidia.com/gpu"], &[]), None);
        assert_eq!(finding(&["pods"], &[]), None);
    }
}
