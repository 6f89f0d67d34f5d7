//! Keeps the node's ResourceSlices as they should be.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{Counter, CounterSet, Device, ResourceSlice};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{Api, DeleteParams, PostParams};
use kube::{Client, ResourceExt};
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::names::LABEL_PUBLISHED;
use tessera_api::slices::{Layout, pool, unhealthy_taint};

use crate::settings::Counters;

/// What the API server keeps of a slice.
#[derive(Clone, Copy)]
pub struct Features {
    pub layout: Layout,
    pub taints: bool,
}

impl Features {
    pub const PLAIN: Features = Features { layout: Layout::Plain, taints: false };
}

/// Kubernetes 1.36 turns partitionable devices on. Before 1.36.2 its scheduler panics on a claim for all of them, and in
/// 1.36.2 it reads every node's counters for each node.
fn wants_counters(setting: Counters, git_version: &str) -> bool {
    let release = git_version.split(['-', '+']).next().unwrap_or_default();
    match setting {
        Counters::Auto => !["v1.36.0", "v1.36.1", "v1.36.2"].contains(&release),
        Counters::On => true,
        Counters::Off => false,
    }
}

/// The server drops the fields of a disabled feature without a word, so dry runs show which it keeps.
pub async fn probe(client: &Client, node: &Node, setting: Counters) -> anyhow::Result<Features> {
    let api: Api<ResourceSlice> = Api::all(client.clone());
    let mut counters = pool(node, &GpuNodeStatus::default(), Layout::Plain, false, &BTreeSet::new()).remove(0);
    counters.metadata.name = counters.metadata.name.map(|name| name.replace("tessera-", "probe-"));
    let mut taints = counters.clone();
    let one = [("probe".into(), Counter { value: Quantity("1".into()) })].into();
    counters.spec.shared_counters = Some(vec![CounterSet { name: "probe".into(), counters: one }]);
    taints.spec.devices =
        Some(vec![Device { name: "probe".into(), taints: Some(vec![unhealthy_taint()]), ..Default::default() }]);

    let dry_run = PostParams { dry_run: true, field_manager: None };
    let kept =
        tokio::try_join!(api.create(&dry_run, &counters), api.create(&dry_run, &taints), client.apiserver_version());
    let (counters, taints, version) = kept.context("probing the API server's features")?;
    // EKS and GKE append a plus.
    let minor = version
        .minor
        .trim_end_matches(|character: char| !character.is_ascii_digit())
        .parse()
        .context("reading the server's version")?;
    let has_counters = counters.spec.shared_counters.is_some() && wants_counters(setting, &version.git_version);
    Ok(Features {
        layout: if has_counters { Layout::partitionable(minor) } else { Layout::Plain },
        taints: taints.spec.devices.iter().flatten().any(|device| device.taints.is_some()),
    })
}

#[derive(Debug, PartialEq)]
enum Change {
    Delete(String),
    Create(ResourceSlice),
    Replace(ResourceSlice),
}

/// Whether the specs are equal, apart from the pool's generation and the time that the server adds to each taint.
fn has_same_content(stored: &ResourceSlice, wanted: &ResourceSlice) -> bool {
    let mut spec = stored.spec.clone();
    spec.pool.generation = wanted.spec.pool.generation;
    for device in spec.devices.iter_mut().flatten() {
        for taint in device.taints.iter_mut().flatten() {
            taint.time_added = None;
        }
    }
    spec == wanted.spec
}

/// The writes that turn `existing` into `wanted`. Any change raises the generation of the whole pool, so that no
/// allocator mixes old slices with new ones.
fn changes(existing: &[Arc<ResourceSlice>], wanted: Vec<ResourceSlice>) -> Vec<Change> {
    let existing: Vec<_> = existing.iter().filter(|slice| slice.labels().contains_key(LABEL_PUBLISHED)).collect();
    let stored = |wanted: &ResourceSlice| existing.iter().find(|slice| slice.metadata.name == wanted.metadata.name);
    let generation = existing.iter().map(|slice| slice.spec.pool.generation).max().unwrap_or(0);
    let is_current = |wanted: &ResourceSlice| {
        stored(wanted).is_some_and(|slice| slice.spec.pool.generation == generation && has_same_content(slice, wanted))
    };
    if existing.len() == wanted.len() && wanted.iter().all(is_current) {
        return Vec::new();
    }
    let obsolete = existing.iter().filter(|slice| wanted.iter().all(|kept| kept.metadata.name != slice.metadata.name));
    let mut changes: Vec<Change> = obsolete.map(|slice| Change::Delete(slice.name_any())).collect();
    for mut slice in wanted {
        slice.spec.pool.generation = generation + 1;
        slice.metadata.resource_version = stored(&slice).and_then(|stored| stored.resource_version());
        changes.push(if slice.metadata.resource_version.is_some() {
            Change::Replace(slice)
        } else {
            Change::Create(slice)
        });
    }
    changes
}

pub async fn sync(client: &Client, existing: Vec<Arc<ResourceSlice>>, wanted: Vec<ResourceSlice>) -> kube::Result<()> {
    let api = Api::<ResourceSlice>::all(client.clone());
    let params = PostParams::default();
    for change in changes(&existing, wanted) {
        match change {
            Change::Delete(name) => {
                api.delete(&name, &DeleteParams::default()).await?;
            }
            Change::Create(slice) => {
                api.create(&params, &slice).await?;
            }
            Change::Replace(slice) => {
                api.replace(&slice.name_any(), &params, &slice).await?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tessera_api::fixtures;

    use super::*;

    #[test]
    fn counters_are_off_by_default_where_they_harm_the_scheduler() {
        for (version, expected) in
            [("v1.36.1-eks-4f2d", false), ("v1.36.2+k3s1", false), ("v1.36.10", true), ("v1.35.0", true)]
        {
            assert_eq!(wants_counters(Counters::Auto, version), expected, "{version}");
            assert!(wants_counters(Counters::On, version) && !wants_counters(Counters::Off, version));
        }
    }

    #[test]
    fn a_change_rewrites_the_pool_at_the_next_generation() {
        let slices =
            |gpus| pool(&Node::default(), &fixtures::h100_node("n", gpus), Layout::Inline, false, &BTreeSet::new());
        let mut stored = slices(4);
        for slice in &mut stored {
            slice.spec.pool.generation = 7;
            slice.metadata.resource_version = Some("1".into());
        }
        let stored: Vec<_> = stored.into_iter().map(Arc::new).collect();
        assert_eq!(changes(&stored, slices(4)), []);
        let shrunk = changes(&stored, slices(1));
        assert!(
            matches!(&shrunk[..], [Change::Delete(_), Change::Replace(slice)] if slice.spec.pool.generation == 8),
            "{shrunk:?}"
        );
    }
}
