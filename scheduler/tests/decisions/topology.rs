//! The network domain that a gang takes.

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use tessera_allocator::requests::whole;
use tessera_api::names::{ANNOTATION_SAME, LABEL_CLIQUE};
use tessera_scheduler::Effect;
use tessera_scheduler::Obstacle::Gang;

use crate::gangs::{member_of, without_claim};
use crate::harness::Waiting::{Helps, IsInVain};
use crate::harness::{Cluster, OWN_NAMESPACE};
use crate::objects::*;
use crate::priorities::urgent;

/// A node's name has its zone, its clique, and a number. Clique `ea` has two nodes, `eb` three and `wa` four.
fn racks(gpus: u32) -> Cluster {
    let nodes = ["ea0", "ea1", "eb0", "eb1", "eb2", "wa0", "wa1", "wa2", "wa3"];
    let mut settings = tessera_scheduler::Settings::new(OWN_NAMESPACE);
    settings.preemption = tessera_scheduler::Preemption::On;
    let mut cluster = Cluster::with_settings(&nodes, gpus, settings);
    for node in nodes {
        cluster.label_node(node, ZONE, &node[..1]);
        cluster.label_node(node, LABEL_CLIQUE, &node[..2]);
    }
    cluster
}

fn same(label: &str) -> Value {
    annotated(ANNOTATION_SAME, label)
}

#[test]
fn a_gang_takes_the_narrowest_and_then_the_smallest_domain_that_holds_it() {
    for (size, prefix) in [(2, "ea"), (3, "eb"), (4, "wa"), (5, "e")] {
        let nodes = racks(2).start_gang("g", size, &whole(2), &[]);
        assert!(nodes.iter().all(|node| node.starts_with(prefix)), "{nodes:?}");
    }
    assert_eq!(racks(2).start_gang("g", 7, &whole(2), &[]).len(), 7);
}

#[test]
fn a_gang_that_fits_on_one_node_takes_one() {
    let mut cluster = racks(4);
    cluster.start("first", whole(1), &[]);
    let nodes = cluster.start_gang("g", 4, &whole(1), &[]);
    assert_eq!(nodes.first(), nodes.last());
}

#[test]
fn a_members_own_rules_come_first() {
    let nodes = racks(4).start_gang("g", 3, &whole(1), &[app("web"), away_from(term("web", HOST))]);
    assert_eq!(nodes, ["eb0", "eb1", "eb2"]);
}

#[test]
fn a_required_level_is_waited_for() {
    let mut cluster = racks(1);
    cluster.start("in-the-way", whole(1), &[only_on("wa1")]);
    cluster.submit_gang("g", 4, &whole(1), &[same(LABEL_CLIQUE)]);
    cluster.run(5);
    cluster.assert_explained(
        "g-0",
        Gang,
        Helps,
        "room for 3 of the 4 that wait on nodes that share one nvidia.com/gpu.clique",
    );
    let asks_for_the_clique = |effect: &Effect| {
        let Effect::CreatePlaceholder(placeholder) = effect else { return false };
        placeholder.domain.as_ref().is_some_and(|(label, _)| label == LABEL_CLIQUE)
    };
    assert!(cluster.performed.iter().any(asks_for_the_clique));
    cluster.finish("in-the-way");
    assert_eq!(cluster.bind_gang("g", 4), ["wa0", "wa1", "wa2", "wa3"]);
}

#[test]
fn a_level_that_is_too_small_or_misspelt_is_named() {
    for label in [LABEL_CLIQUE, "topology.kubernetes.io/zome"] {
        let mut cluster = racks(1);
        cluster.submit_gang("g", 5, &whole(1), &[same(label)]);
        cluster.run(5);
        cluster.assert_explained("g-0", Gang, IsInVain, "check the label in tessera.dev/same");
    }
}

#[test]
fn a_replacement_and_a_member_without_gpus_stay_in_the_domain() {
    let mut cluster = racks(1);
    let parts = [member_of("g", 4), same(LABEL_CLIQUE)];
    cluster.create_pod("launcher", &[&parts[..], &[without_claim()]].concat());
    for number in 0..3 {
        cluster.submit(&format!("g-{number}"), whole(1), &parts);
    }
    assert_eq!(cluster.bind_gang("g", 3), ["eb0", "eb1", "eb2"]);
    assert!(cluster.get::<Pod>("launcher")["spec"]["affinity"].to_string().contains(r#""values":["eb"]"#));
    let node = cluster.node_of("g-0").unwrap();
    cluster.finish("g-0");
    assert_eq!(cluster.start("again", whole(1), &parts), node);
}

#[test]
fn victims_are_taken_in_one_domain() {
    let mut cluster = racks(1);
    for (node, value) in [("ea0", 0), ("eb0", 0), ("eb1", 0), ("wa0", 1), ("wa1", 0)] {
        cluster.start(&format!("on-{node}"), whole(1), &[only_on(node), priority(value)]);
    }
    cluster.submit_gang("g", 3, &whole(1), &[same(LABEL_CLIQUE), urgent()]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["on-wa1"]);
}
