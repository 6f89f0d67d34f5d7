//! Checks that no ResourceQuota keeps the controller from making a holder claim, which each GPU with shares needs.

use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Amount;
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_api::gpunode::Check;
use tessera_api::quantity::Quantity;

use crate::cluster::{Cluster, code, said};

/// A holder takes one of each of these.
const CHARGED: [&str; 2] =
    ["count/resourceclaims.resource.k8s.io", "gpu.nvidia.com.deviceclass.resource.k8s.io/devices"];

fn units(amount: &Amount) -> anyhow::Result<i64> {
    Ok(amount.0.parse::<Quantity>()?.units())
}

/// The finding for a quota with no room for another holder.
fn judge(quota: &ResourceQuota) -> anyhow::Result<Option<Check>> {
    let spec = quota.spec.clone().unwrap_or_default();
    let scopes = spec.scope_selector.and_then(|selector| selector.match_expressions).unwrap_or_default();
    // A quota with a scope counts no claims.
    if !scopes.is_empty() || !spec.scopes.unwrap_or_default().is_empty() {
        return Ok(None);
    }
    let limits = spec.hard.unwrap_or_default();
    let usage = quota.status.clone().and_then(|status| status.used).unwrap_or_default();
    for resource in CHARGED {
        let Some(limit) = limits.get(resource).map(units).transpose()? else { continue };
        let used = usage.get(resource).map_or(Ok(0), units)?;
        if used >= limit {
            let name = quota.name_any();
            let namespace = quota.namespace().unwrap_or_default();
            return Ok(Some(Check::error(
                "quota",
                format!(
                    "ResourceQuota {name} has no room for another holder claim ({used} of {limit}), so no further GPU \
                     can be shared or sliced"
                ),
                format!(
                    "raise or remove {resource} with `kubectl -n {namespace} edit quota {name}`; allow one for each GPU"
                ),
            )));
        }
    }
    Ok(None)
}

/// Findings only if something is wrong, and none for a user who may not list quotas.
pub async fn check(cluster: &Cluster) -> anyhow::Result<Vec<Check>> {
    let api = cluster.within::<ResourceQuota>(&cluster.own_namespace);
    match tessera_runtime::listing::list(&api, ListParams::default(), Some).await {
        Ok(quotas) => quotas.iter().filter_map(|quota| judge(quota).transpose()).collect(),
        Err(error) if code(&error) == Some(403) => Ok(Vec::new()),
        Err(error) => Err(said(error)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn finding(resource: &str, used: &str, limit: &str, scopes: Value) -> Option<Check> {
        let spec = json!({"hard": {resource: limit}, "scopes": scopes});
        let quota = json!({"metadata": {"name": "q"}, "spec": spec, "status": {"used": {resource: used}}});
        judge(&serde_json::from_value(quota).unwrap()).unwrap()
    }

    #[test]
    fn only_a_full_quota_on_what_holders_take_is_found() {
        for resource in CHARGED {
            assert!(finding(resource, "0", "0", Value::Null).unwrap().fix.contains(resource));
            assert!(finding(resource, "1k", "1000", Value::Null).unwrap().message.contains("1000 of 1000"));
            assert_eq!(finding(resource, "7", "8", Value::Null), None);
            assert_eq!(finding(resource, "0", "0", json!(["Terminating"])), None);
        }
        assert_eq!(finding("pods", "8", "8", Value::Null), None);
    }
}
