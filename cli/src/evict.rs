//! Evicts one pod through the API server, which heeds disruption budgets.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, EvictParams, PostParams};
use tessera_api::pods::only_this_pod;

use crate::cluster::code;

/// Succeeds too if the pod has gone, or a later one has its name. A disruption budget refuses with code 429.
pub async fn evict(pods: &Api<Pod>, name: &str, uid: &str, params: &PostParams) -> kube::Result<()> {
    let eviction = EvictParams { delete_options: Some(only_this_pod(uid)), post_options: params.clone() };
    match pods.evict(name, &eviction).await {
        Err(error) if !matches!(code(&error), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}
