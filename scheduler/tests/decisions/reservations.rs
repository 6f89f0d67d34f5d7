//! GPUs that are reserved for a pod which would otherwise starve.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_scheduler::Obstacle::Gpus;
use tessera_scheduler::{Effect, Force, GpuKey, Holder, ReservationRecord, Settings, Writer};

use crate::harness::Waiting::Helps;
use crate::harness::{Cluster, NOBODY, OWN_NAMESPACE};
use crate::objects::*;

pub fn records(cluster: &Cluster) -> Vec<ReservationRecord> {
    cluster.all::<Lease>().iter().filter_map(ReservationRecord::of).collect()
}

fn holders(cluster: &Cluster) -> usize {
    let is_held = |gpu: &&str| cluster.scheduler.holder(&GpuKey::new("a", gpu)) == Holder::Allocated;
    [GPU_0, GPU_1].into_iter().filter(is_held).count()
}

/// A node whose two GPUs are reserved for `large`. `one` has ended, `two` runs, and `small` waits beside the free GPU.
fn starving(settings: Settings, large: &[Value]) -> Cluster {
    let mut cluster = Cluster::with_settings(&["a"], 2, settings);
    cluster.put::<PersistentVolume>("disk", local_volume("", "a"));
    cluster.put::<PersistentVolumeClaim>("data", bound_to("disk"));
    cluster.start("one", whole(1), &[]);
    cluster.start("two", whole(1), &[]);
    cluster.submit("large", whole(2), large);
    cluster.run(31);
    cluster.finish("one");
    cluster.submit("small", whole(1), &[]);
    assert_eq!(cluster.settle(), NOBODY);
    assert_eq!(holders(&cluster), 1);
    cluster
}

fn defaults() -> Settings {
    Settings::new(OWN_NAMESPACE)
}

#[test]
fn a_large_pod_is_not_starved_by_small_ones() {
    let mut cluster = Cluster::new(&["a"], 2);
    for (name, gpus) in [("one", 1), ("two", 1), ("large", 2)] {
        cluster.submit(name, whole(gpus), &[]);
    }
    assert_eq!(cluster.settle().len(), 2);
    cluster.run(29);
    assert_eq!(records(&cluster), []);
    cluster.run(2);
    assert_eq!(records(&cluster).len(), 1);
    assert_eq!(holders(&cluster), 0, "a GPU that a claim has whole gets no holder");
    cluster.finish("one");
    assert!(matches!(&cluster.plan(0)[..], [Effect::SyncHolder(_)]));
    cluster.submit("small", whole(1), &[]);
    assert_eq!(cluster.run(1), NOBODY);
    let verdict = cluster.review("theirs", ("a", GPU_0), Writer::Other, Force::Binding);
    assert!(verdict.unwrap_err().contains("is being saved"));
    cluster.finish("two");
    assert_eq!(cluster.settle(), ["large@a"]);
}

#[test]
fn both_pods_and_the_administrator_learn_of_a_reservation() {
    let mut cluster = starving(defaults(), &[]);
    cluster.assert_waits("small", Gpus(Reason::Saved), Helps, "node a is saving 2 GPUs");
    assert!(cluster.last_message("large").contains("next on node a, where 2 GPUs are being saved for it"));
    let [record] = &records(&cluster)[..] else { panic!("not one record") };
    assert_eq!((&*record.namespace, &*record.pod, &*record.node, record.seconds), ("ns", "large", "a", 1800));
    assert_eq!(record.gpus, [GPU_0, GPU_1]);
}

#[test]
fn a_pod_with_a_volume_or_a_host_port_gets_the_gpus_that_were_reserved_for_it() {
    for part in [mounting(&["data"]), host_port(80), away_from(term("other", HOST)), spread_over(HOST, json!({}))] {
        let mut cluster = starving(defaults(), &[part]);
        cluster.finish("two");
        assert_eq!(cluster.settle(), ["large@a"]);
        cluster.run(1);
        assert_eq!(holders(&cluster), 0);
        assert_eq!(records(&cluster), []);
    }
}

#[test]
fn a_reservation_expires_although_nothing_changes() {
    let mut settings = defaults();
    settings.reserve_for = Duration::from_secs(60);
    let mut cluster = starving(settings, &[mounting(&["data"])]);
    assert_eq!(cluster.run(58), NOBODY);
    assert_eq!(cluster.run(4), ["small@a"]);
    assert_eq!(holders(&cluster), 0);
    assert_eq!(records(&cluster), []);
    assert!(!cluster.last_message("large").contains("being saved for it"));
    cluster.run(55);
    assert_eq!(records(&cluster), [], "others get the GPUs for as long as they were kept from them");
    cluster.run(10);
    assert_eq!(records(&cluster).len(), 1);
}

#[test]
fn deleting_the_lease_releases_the_gpus_and_they_are_not_reserved_again_at_once() {
    let mut cluster = starving(defaults(), &[]);
    let name = records(&cluster).remove(0).name;
    cluster.delete::<Lease>(&format!("{OWN_NAMESPACE}/{name}"));
    assert_eq!(cluster.run(1), ["small@a"]);
    cluster.run(300);
    assert!(records(&cluster).iter().all(|record| record.pod != "large"));
}

#[test]
fn a_reservation_ends_with_its_pod() {
    let mut cluster = starving(defaults(), &[]);
    cluster.finish("large");
    assert_eq!(cluster.settle(), ["small@a"]);
    cluster.run(1);
    assert_eq!(records(&cluster), []);
}

#[test]
fn a_pod_of_higher_priority_takes_a_reserved_gpu() {
    let mut cluster = starving(defaults(), &[]);
    cluster.submit("urgent", whole(1), &[priority(9)]);
    assert_eq!(cluster.settle(), ["urgent@a"]);
    cluster.run(1);
    assert_eq!(records(&cluster), []);
}

#[test]
fn a_reservation_ends_when_its_node_no_longer_suits_the_pod() {
    let mut cluster = starving(defaults(), &[mounting(&["data"])]);
    cluster.patch::<Node>("a", json!({"metadata": {"labels": {HOST: "renamed"}}}));
    assert_eq!(cluster.settle(), ["small@a"]);
}

#[test]
fn a_reservation_ends_when_its_gpus_are_free_and_the_pod_still_does_not_fit() {
    let mut cluster = starving(defaults(), &[cpus("5")]);
    cluster.start_without_gpu("hungry", "a", &[cpus("5")]);
    cluster.finish("two");
    assert_eq!(cluster.settle(), ["small@a"]);
}

#[test]
fn a_new_leader_deletes_the_records_and_holders_of_the_last_one() {
    let mut cluster = starving(defaults(), &[]);
    cluster.finish("small");
    cluster.scheduler.stand_down();
    cluster.scheduler.lead(cluster.now);
    cluster.run(3);
    assert_eq!(records(&cluster), []);
    assert_eq!(holders(&cluster), 0);
}

#[test]
fn gpus_are_reserved_only_on_a_node_that_the_pods_volume_reaches() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.put::<PersistentVolume>("disk", local_volume("", "b"));
    cluster.put::<PersistentVolumeClaim>("data", bound_to("disk"));
    cluster.start("on-a", whole(1), &[only_on("a")]);
    cluster.start("on-b", whole(1), &[only_on("b")]);
    cluster.start("also-on-b", whole(1), &[only_on("b")]);
    cluster.submit("large", whole(2), &[mounting(&["data"])]);
    cluster.run(31);
    assert_eq!(records(&cluster)[0].node, "b");
}

#[test]
fn a_small_fleet_has_one_reservation_and_the_higher_priority_gets_it() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    cluster.start("on-a", whole(1), &[only_on("a")]);
    cluster.start("on-b", whole(1), &[only_on("b")]);
    cluster.submit("first", whole(2), &[]);
    cluster.submit("second", whole(2), &[]);
    let owners = |cluster: &Cluster| Vec::from_iter(records(cluster).into_iter().map(|record| record.pod));
    cluster.run(40);
    assert_eq!(owners(&cluster), ["first"]);
    cluster.submit("urgent", whole(2), &[priority(9)]);
    cluster.run(40);
    assert_eq!(owners(&cluster), ["urgent"]);
}

#[test]
fn nothing_is_reserved_where_that_is_turned_off() {
    let mut settings = defaults();
    settings.reserve_after = Duration::ZERO;
    let mut cluster = Cluster::with_settings(&["a"], 2, settings);
    cluster.start("one", whole(1), &[]);
    cluster.submit("large", whole(2), &[]);
    cluster.run(100);
    assert_eq!(cluster.start("small", whole(1), &[]), "a");
}
