//! Follows the kinds that a cluster may not serve, or may begin to serve at any time.

use std::time::Duration;

use futures::StreamExt;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, Resource};

use super::{Relay, Watched, cause, retry_later};
use crate::request::{self, bounded};

/// A kind that is installed with its first objects must be seen before those have waited long.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(4);

/// Whether the controller waits to start while a kind that is served cannot be listed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfUnreadable {
    Wait,
    StartWithout,
}

/// The first of the versions that is served. Discovery answers even where the controller may not list the kind.
async fn served<'a, K: Resource>(
    client: &Client,
    versions: &'a [K::DynamicType],
) -> request::Result<Option<&'a K::DynamicType>> {
    for version in versions {
        match bounded(client.list_api_group_resources(&K::api_version(version))).await {
            Ok(list) if list.resources.iter().any(|resource| resource.name == K::plural(version)) => {
                return Ok(Some(version));
            }
            Err(error) if !error.is_not_found() => return Err(error),
            Ok(_) | Err(_) => {}
        }
    }
    Ok(None)
}

impl Relay {
    async fn fail(&mut self, plural: &str, error: &request::Error, if_unreadable: IfUnreadable) {
        if if_unreadable == IfUnreadable::StartWithout {
            self.listing = None;
        }
        retry_later(plural, error).await;
    }
}

/// Returns when the version is no longer served.
async fn follow_version<K: Watched>(relay: &mut Relay, version: &K::DynamicType, if_unreadable: IfUnreadable) {
    let api = Api::<DeserializeGuard<K>>::all_with(relay.controller.client.clone(), version);
    let mut events = watcher(api, Config::default()).boxed();
    while let Some(event) = events.next().await {
        match event.map_err(cause) {
            Ok(event) => relay.pass(event).await,
            Err(error) => {
                relay.fail(&K::plural(version), &error, if_unreadable).await;
                if error.is_not_found() {
                    return;
                }
            }
        }
    }
}

/// `versions` has at least one, and the newest first.
pub(super) async fn follow<K: Watched>(mut relay: Relay, versions: Vec<K::DynamicType>, if_unreadable: IfUnreadable) {
    loop {
        match served::<K>(&relay.controller.client, &versions).await {
            Ok(Some(version)) => follow_version::<K>(&mut relay, version, if_unreadable).await,
            Ok(None) => {
                // An empty listing.
                relay.pass::<K>(Event::Init).await;
                relay.pass::<K>(Event::InitDone).await;
                tokio::time::sleep(LOOK_AGAIN_AFTER).await;
            }
            Err(error) => relay.fail(&K::plural(&versions[0]), &error, if_unreadable).await,
        }
    }
}
