//! Gangs that preempt, and gangs as victims.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use tessera_allocator::requests::whole;
use tessera_api::names::ANNOTATION_GANG_EVICTED;
use tessera_scheduler::Effect;
use tessera_scheduler::Obstacle::Preempting;

use crate::disruption_budgets::allowing;
use crate::gangs::member_of;
use crate::harness::NOBODY;
use crate::harness::Waiting::Helps;
use crate::objects::*;
use crate::priorities::{preempting, urgent};

#[test]
fn a_gang_evicts_only_if_all_of_it_then_fits() {
    for (size, victims) in [(2, &["x", "y"][..]), (3, &[])] {
        let mut cluster = preempting(&["a", "b", "c"], 1);
        cluster.start("x", whole(1), &[]);
        cluster.start("y", whole(1), &[]);
        cluster.start("peer", whole(1), &[urgent()]);
        cluster.submit_gang("g", size, &whole(1), &[urgent()]);
        cluster.run(10);
        assert_eq!(cluster.evicted(), victims);
    }
}

#[test]
fn the_room_is_kept_until_the_last_victim_has_gone_whoever_leads() {
    for fails_over in [false, true] {
        let mut cluster = preempting(&["a", "b", "c"], 1);
        for (name, value) in [("old", 1), ("x", 0), ("y", 0)] {
            cluster.start(name, whole(1), &[priority(value)]);
        }
        cluster.submit_gang("g", 2, &whole(1), &[urgent()]);
        cluster.settle();
        cluster.assert_explained("g-1", Preempting, Helps, "evicting 2 pods of a lower priority on 2 nodes");
        cluster.finish("x");
        if fails_over {
            cluster.fail_over();
        }
        cluster.submit("replacement", whole(1), &[]);
        assert_eq!(cluster.run(10), NOBODY);
        cluster.finish("y");
        cluster.bind_gang("g", 2);
        assert_eq!(cluster.evicted(), ["x", "y"]);
    }
}

#[test]
fn a_gang_goes_whole_and_so_costs_more_than_one_pod() {
    let mut cluster = preempting(&["a", "b", "c"], 1);
    cluster.start("single", whole(1), &[]);
    cluster.start_gang("g", 2, &whole(1), &[]);
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["single"]);
    cluster.submit("q", whole(1), &[urgent()]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["g-0", "g-1", "single"]);
}

#[test]
fn a_gang_loses_only_a_member_that_it_can_spare() {
    let mut cluster = preempting(&["a", "b", "c"], 1);
    for number in 0..3 {
        cluster.submit(&format!("g-{number}"), whole(1), &[member_of("g", 2)]);
    }
    cluster.bind_gang("g", 3);
    cluster.submit("p", whole(1), &[urgent()]);
    cluster.run(5);
    assert_eq!(cluster.evicted().len(), 1);
}

#[test]
fn a_gang_is_a_victim_only_if_its_disruption_budget_lets_all_members_go() {
    for (allowed, victims) in [(1, 0), (2, 2)] {
        let mut cluster = preempting(&["a", "b"], 1);
        cluster.put::<PodDisruptionBudget>("web", allowing(allowed));
        cluster.start_gang("g", 2, &whole(1), &[app("web")]);
        cluster.submit("p", whole(1), &[urgent()]);
        cluster.run(10);
        assert_eq!(cluster.evicted().len(), victims);
    }
}

#[test]
fn a_new_leader_finishes_the_eviction_of_a_gang() {
    let mut cluster = preempting(&["a", "b", "c"], 1);
    cluster.start_gang("g", 3, &whole(1), &[]);
    cluster.submit("p", whole(1), &[urgent()]);
    let evictions = cluster
        .plan(0)
        .into_iter()
        .find_map(|effect| if let Effect::EvictTogether(all) = effect { Some(all) } else { None });
    let evictions = evictions.unwrap();
    let marked = &evictions.marks[0];
    let first = evictions.victims[0].key.to_string();
    cluster.patch::<Pod>(&marked.key.to_string(), annotated(ANNOTATION_GANG_EVICTED, &marked.uid));
    cluster.finish(&first);
    cluster.fail_over();
    cluster.run(3);
    assert_eq!(cluster.evicted().len(), 2);
    assert!(cluster.node_of("p").is_some());
}
