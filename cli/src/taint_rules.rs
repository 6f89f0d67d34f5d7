//! Reads DeviceTaintRules, in whichever version the API server has them.

use kube::Resource;
use kube::api::{Api, ListParams};
use tessera_scheduler::TaintRule;

use crate::cluster::{Cluster, code, list_if_allowed, said};

/// `None` if the user may not list them. Discovery comes first, since such a user is refused even where there is no
/// such kind.
pub async fn read(cluster: &Cluster) -> anyhow::Result<Option<Vec<TaintRule>>> {
    for version in TaintRule::VERSIONS.map(String::from) {
        let served = match cluster.client.list_api_group_resources(&TaintRule::api_version(&version)).await {
            Ok(served) => served.resources,
            Err(error) if code(&error) == Some(404) => continue,
            Err(error) => return Err(said(error)),
        };
        if served.iter().any(|resource| resource.name == TaintRule::plural(&version)) {
            let api = Api::all_with(cluster.client.clone(), &version);
            return list_if_allowed(&api, ListParams::default(), Some).await;
        }
    }
    Ok(Some(Vec::new()))
}
