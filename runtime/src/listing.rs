//! Reads a collection a page at a time, so that only what is kept of it takes memory.

use std::fmt::Debug;

use kube::api::{Api, ListParams};
use serde::de::DeserializeOwned;

const PAGE: u32 = 500;

/// What `keep` makes of each object that `params` selects.
pub async fn list<K, T>(api: &Api<K>, params: ListParams, mut keep: impl FnMut(K) -> Option<T>) -> kube::Result<Vec<T>>
where
    K: Clone + Debug + DeserializeOwned,
{
    let mut kept = Vec::new();
    let mut params = params.limit(PAGE);
    loop {
        let page = api.list(&params).await?;
        kept.extend(page.items.into_iter().filter_map(&mut keep));
        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => params = params.continue_token(&token),
            _ => return Ok(kept),
        }
    }
}
