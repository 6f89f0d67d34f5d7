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
    let (mut kept, mut page) = (Vec::new(), Some(params.limit(PAGE)));
    while let Some(params) = page.take() {
        let list = api.list(&params).await?;
        kept.extend(list.items.into_iter().filter_map(&mut keep));
        page = list.metadata.continue_.filter(|token| !token.is_empty()).map(|token| params.continue_token(&token));
    }
    Ok(kept)
}
