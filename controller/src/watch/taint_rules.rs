//! Follows DeviceTaintRules, which a cluster serves in one of several versions or not at all.

use std::time::Duration;

use futures::StreamExt;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, Resource};
use tessera_scheduler::TaintRule;

use super::{Relay, cause, retry_later};
use crate::request::{self, bounded};

const PLURAL: &str = "devicetaintrules";
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// The newest version that is served. Discovery answers even where the controller may not list the rules.
async fn served_version(client: &Client) -> request::Result<Option<String>> {
    let groups = bounded(client.list_api_groups()).await?.groups;
    for version in TaintRule::VERSIONS.map(String::from) {
        let api_version = TaintRule::api_version(&version).into_owned();
        if groups.iter().flat_map(|group| &group.versions).any(|served| served.group_version == api_version) {
            let resources = bounded(client.list_api_group_resources(&api_version)).await?.resources;
            if resources.iter().any(|resource| resource.name == PLURAL) {
                return Ok(Some(version));
            }
        }
    }
    Ok(None)
}

/// Returns when the version is no longer served.
async fn follow_version(relay: &mut Relay, version: &String) {
    let api = Api::<DeserializeGuard<TaintRule>>::all_with(relay.controller.client.clone(), version);
    let mut events = watcher(api, Config::default()).boxed();
    while let Some(event) = events.next().await {
        match event.map_err(cause) {
            Ok(event) => relay.pass(event).await,
            Err(error) => {
                retry_later(PLURAL, &error).await;
                if error.is_not_found() {
                    return;
                }
            }
        }
    }
}

pub(super) async fn follow(mut relay: Relay) {
    loop {
        match served_version(&relay.controller.client).await {
            Ok(Some(version)) => follow_version(&mut relay, &version).await,
            Ok(None) => {
                // An empty listing.
                relay.pass::<TaintRule>(Event::Init).await;
                relay.pass::<TaintRule>(Event::InitDone).await;
                tokio::time::sleep(LOOK_AGAIN_AFTER).await;
            }
            Err(error) => retry_later(PLURAL, &error).await,
        }
    }
}
