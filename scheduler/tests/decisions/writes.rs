//! Writes that fail or get no answer, and allocations that kube-scheduler does not bind.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::json;
use tessera_allocator::requests::whole;
use tessera_api::names::ANNOTATION_POD_CLAIM;
use tessera_scheduler::{Effect, Failure, Force, Obstacle, Outcome, WriteOutcome, Writer};

use crate::harness::Waiting::HelpsOnlyIf;
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

const ANSWER: &str = "exceeded quota: count/resourceclaims";

#[test]
fn a_write_with_no_answer_keeps_its_device() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("first", whole(1), &[]);
    let Some(Effect::Serve(mut serve)) = cluster.plan(0).pop() else { panic!("nothing was served") };
    let write = serve.writes.remove(0);
    let unknown = WriteOutcome::Unknown(write.claim.number);
    cluster.scheduler.complete(Outcome::Written(Box::new(write), unknown), cluster.now);
    let failure = Some(Failure::Refused("no answer".into()));
    cluster.scheduler.complete(Outcome::Served { ticket: serve.ticket, ungated: None, failure }, cluster.now);
    cluster.submit("second", whole(1), &[priority(9)]);
    assert_eq!(cluster.run(5), NOBODY);
    assert!(cluster.performed.iter().any(|effect| matches!(effect, Effect::Fence(_))));
    cluster.patch::<ResourceClaim>("first", json!({}));
    assert_eq!(cluster.settle(), ["second@a"]);
}

#[test]
fn a_pod_that_is_bound_away_from_its_claim_is_evicted_only_once_that_is_confirmed() {
    for is_watch_behind in [false, true] {
        let mut cluster = Cluster::new(&["a", "b"], 1);
        cluster.submit("p", whole(1), &[]);
        assert_eq!(cluster.settle(), ["p@a"]);
        cluster.patch::<Pod>("p", spec(json!({"nodeName": "b"})));
        let effects = cluster.plan(6);
        let [Effect::Confirm(mismatch)] = &effects[..] else { panic!("{effects:?}") };
        assert!(cluster.plan(2).is_empty(), "the claim is read again too soon");
        if is_watch_behind {
            cluster.erase_allocation("p");
        }
        cluster.scheduler.complete(Outcome::Confirmed(mismatch.clone()), cluster.now);
        let is_evicted = cluster.plan(0).iter().any(|effect| matches!(effect, Effect::Evict(_)));
        assert_eq!(is_evicted, !is_watch_behind);
    }
}

#[test]
fn a_write_that_keeps_failing_backs_off_and_the_pod_is_told_the_answer() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a"], 1);
        cluster.refusal = Some(ANSWER);
        cluster.submit("p", devices, &[]);
        cluster.run(1);
        cluster.assert_explained("p", Obstacle::WriteRefused, HelpsOnlyIf, ANSWER);
        cluster.run(59);
        assert!(cluster.serves("p").len() <= 12, "{} tries in a minute", cluster.serves("p").len());
        cluster.assert_explained("p", Obstacle::WriteRefused, HelpsOnlyIf, ANSWER);
        assert!(!cluster.is_gated("p"));
        assert_eq!(cluster.scheduler.scheduler_refusals(), 0);
        cluster.refusal = None;
        assert_eq!(cluster.run(10), ["p@a"]);
    }
}

#[test]
fn a_single_failed_write_is_no_news_and_leaves_the_device_free() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.refusal = Some(ANSWER);
    cluster.submit("failed", whole(1), &[]);
    cluster.settle();
    assert_eq!(cluster.events("failed"), []);
    cluster.refusal = None;
    cluster.submit("next", whole(1), &[priority(9)]);
    assert_eq!(cluster.settle(), ["next@a"]);
}

#[test]
fn no_more_than_24_pods_are_written_at_once_so_an_urgent_one_can_pass() {
    let mut cluster = Cluster::new(&["a"], 8);
    for number in 0..40 {
        cluster.submit(&format!("p{number}"), small_slice(), &[]);
    }
    let effects = cluster.plan(0);
    assert_eq!(effects.iter().filter(|effect| matches!(effect, Effect::Serve(_))).count(), 24);
    cluster.submit("urgent", small_slice(), &[priority(9)]);
    cluster.perform(effects);
    assert_eq!(cluster.settle()[0], "urgent@a");
}

#[test]
fn a_former_leaders_write_of_the_same_devices_holds_them_although_the_leaders_own_fails() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("p", whole(1), &[]);
    let effects = cluster.plan(0);
    assert_eq!(cluster.review("p", ("a", GPU_0), Writer::Tessera, Force::Binding), Ok(()));
    cluster.refusal = Some("conflict");
    cluster.perform(effects);
    cluster.refusal = None;
    cluster.submit("other", whole(1), &[priority(1)]);
    assert_eq!(cluster.settle(), NOBODY);
    cluster.patch::<ResourceClaim>("p", annotated("changed", "by a fence"));
    assert_eq!(cluster.settle(), ["other@a"]);
}

#[test]
fn an_allocation_that_does_not_bind_is_taken_back_and_tried_elsewhere() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.submit("p", whole(1), &[]);
    assert_eq!(cluster.settle(), ["p@a"]);
    assert!(cluster.plan(100).is_empty(), "not without an Unschedulable");
    cluster.patch::<Pod>("p", unschedulable("an extender says no"));
    assert!(matches!(&cluster.plan(1)[..], [Effect::Deallocate(claim)] if claim.key.name() == "p"));
    cluster.erase_allocation("p");
    assert_eq!(cluster.settle(), ["p@b"]);
}

#[test]
fn a_claim_that_was_reserved_for_its_pod_is_unreserved_before_it_is_cleared() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.submit("p", whole(1), &[]);
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
    let metadata = json!({"ownerReferences": [owner], "annotations": {ANNOTATION_POD_CLAIM: "gpu"}});
    cluster.patch::<ResourceClaim>("p", json!({"metadata": metadata}));
    assert_eq!(cluster.settle(), ["p@a"]);
    cluster.patch::<Pod>("p", unschedulable("an extender says no"));
    assert_eq!(cluster.run(20), ["p@b"]);
    assert!(matches!(&cluster.performed[1..3], [Effect::Unreserve(_), Effect::Deallocate(_)]));
}

#[test]
fn a_refused_node_is_avoided_until_all_have_been_tried_however_long_that_takes() {
    let mut cluster = Cluster::new(&["a", "b", "c", "d", "e", "f"], 1);
    cluster.submit("p", small_share(), &[]);
    let mut tried = BTreeSet::new();
    for _ in 0..6 {
        let placed = cluster.run(59);
        assert_eq!(placed.len(), 1);
        tried.extend(placed);
        cluster.erase_allocation("p");
    }
    assert_eq!(tried.len(), 6);
    assert_eq!(cluster.settle(), NOBODY);
    assert_eq!(cluster.last_event("p").pod_event.obstacle, Some(Obstacle::RefusedByScheduler.to_string()));
    assert_eq!(cluster.scheduler.scheduler_refusals(), 6);
    assert_eq!(cluster.run(60).len(), 1);
}
