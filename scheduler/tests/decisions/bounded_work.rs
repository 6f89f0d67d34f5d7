//! No pod, and no number of waiting pods, holds up another.

use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::{one_of, request, share, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::names::{CLASS_GPU, CLASS_MIG};
use tessera_scheduler::Obstacle::Gpus;
use tessera_scheduler::{Effect, Settings, Turn};

use crate::harness::Waiting::IsInVain;
use crate::harness::{Cluster, NOBODY, OWN_NAMESPACE};
use crate::objects::*;

const NODES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

fn separate_slices(count: usize, constraint: &str) -> Value {
    let requests =
        (0..count).map(|number| json!({"name": format!("r{number}"), "exactly": {"deviceClassName": CLASS_MIG}}));
    json!({"requests": Value::from_iter(requests), "constraints": [{constraint: "gpu.nvidia.com/parentUUID"}]})
}

fn by_uuid(uuid: &str) -> Value {
    request(CLASS_GPU, 1, &[&one_of("uuid", &[uuid])])
}

/// Submits a plain pod, and counts the turns until it is served.
fn turns_for_a_bystander(cluster: &mut Cluster) -> usize {
    cluster.submit("bystander", small_share(), &[]);
    for turns in 1..1000 {
        cluster.scheduler.schedule_one(cluster.now);
        let effects = cluster.scheduler.take_effects();
        if cluster.perform(effects).iter().any(|placed| placed.starts_with("bystander@")) {
            return turns;
        }
    }
    panic!("the bystander is not served");
}

fn turns_in(cluster: &mut Cluster, change: impl FnOnce(&mut Cluster)) -> usize {
    let before = cluster.turns;
    change(cluster);
    cluster.settle();
    cluster.turns - before
}

#[test]
fn an_impossible_claim_for_slices_holds_nobody_up_and_is_refused_once() {
    for devices in [separate_slices(8, "matchAttribute"), separate_slices(9, "distinctAttribute")] {
        let mut cluster = Cluster::new(&NODES, 8);
        for (position, node) in NODES.iter().enumerate() {
            let devices = share(json!({"memory": format!("{}Gi", position + 1)}), &[]);
            cluster.start(&format!("on-{node}"), devices, &[only_on(node)]);
        }
        cluster.settle();
        cluster.submit("impossible", devices, &[]);
        let turns = turns_for_a_bystander(&mut cluster);
        assert!(turns <= 16, "{turns} turns");
        assert_eq!(cluster.settle(), NOBODY);
        let pod_event = cluster.last_event("impossible").pod_event;
        assert!(matches!(pod_event.obstacle.as_deref(), Some("TooLarge" | "GaveUp")), "{}", pod_event.message);
        assert_eq!(turns_in(&mut cluster, |cluster| assert_eq!(cluster.run(120), NOBODY)), 0);
        assert_eq!(cluster.events("impossible").len(), 1);
    }
}

#[test]
fn a_backoff_holds_up_only_the_long_searches() {
    let mut cluster = Cluster::new(&NODES, 8);
    cluster.submit("impossible", separate_slices(9, "distinctAttribute"), &[]);
    cluster.submit("costly", by_uuid("GPU-none"), &[]);
    cluster.submit("plain", whole(1), &[]);
    let mut turns = std::iter::repeat_with(|| cluster.scheduler.schedule_ordinary(cluster.now));
    assert_eq!(turns.find(|turn| *turn != Turn::Ordinary), Some(Turn::Idle));
    let effects = cluster.scheduler.take_effects();
    assert_eq!(cluster.perform(effects), ["plain@a"]);
    let mut turns = std::iter::repeat_with(|| cluster.scheduler.schedule_one(cluster.now));
    assert_eq!(turns.find(|turn| *turn != Turn::Ordinary), Some(Turn::Costly));
}

#[test]
fn pods_that_select_a_missing_gpu_cost_nothing_until_the_nodes_change() {
    let mut cluster = Cluster::new(&NODES, 8);
    for number in 0..100 {
        cluster.submit(&format!("p{number}"), by_uuid(&format!("GPU-new{number}-0")), &[]);
    }
    cluster.assert_waits("p99", Gpus(Reason::NoMatch), IsInVain, "GPU-new99-0");
    assert_eq!(turns_in(&mut cluster, |cluster| assert_eq!(cluster.run(120), NOBODY)), 0);
    assert_eq!(turns_for_a_bystander(&mut cluster), 1);
    cluster.settle();
    assert_eq!(turns_in(&mut cluster, |cluster| cluster.finish("bystander")), 0);
    cluster.add_gpu_node("new7", &h100_node("new7", 1));
    assert_eq!(cluster.settle(), ["p7@new7"]);
}

#[test]
fn a_plain_pod_passes_costly_ones_that_have_been_woken() {
    let mut cluster = Cluster::new(&NODES, 8);
    for number in 0..100 {
        cluster.submit(&format!("p{number}"), by_uuid(&format!("GPU-gone-{number}")), &[]);
    }
    cluster.settle();
    cluster.label_node("a", ZONE, "east");
    let turns = turns_for_a_bystander(&mut cluster);
    assert!(turns <= 2, "{turns} turns");
}

#[test]
fn a_selector_with_large_loops_is_evaluated_over_many_turns() {
    let mut cluster = Cluster::new(&["a"], 8);
    let list = Value::from_iter(0..15);
    let loops = format!("{list}.all(a, {list}.all(b, {list}.all(c, a + b + c >= 0)))");
    let selector = format!("{loops} && {}", one_of("uuid", &["GPU-a-7"]));
    cluster.submit("costly", request(CLASS_GPU, 1, &[&selector]), &[]);
    let turns = turns_for_a_bystander(&mut cluster);
    assert!(turns <= 4, "{turns} turns");
    assert_eq!(cluster.settle(), ["costly@a"]);
}

#[test]
fn a_freed_gpu_wakes_one_of_many_equal_pods_and_the_next() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("running", whole(1), &[]);
    for number in 0..200 {
        cluster.submit(&format!("p{number}"), whole(1), &[]);
    }
    cluster.settle();
    let turns = turns_in(&mut cluster, |cluster| cluster.finish("running"));
    assert_eq!(cluster.node_of("p0").as_deref(), Some("a"));
    assert!(turns <= 4, "{turns} turns");
}

#[test]
fn changes_that_cannot_help_give_a_refused_pod_no_turn() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.add_node("cpu-only");
    cluster.start("running", whole(1), &[]);
    cluster.submit("p", whole(1), &[]);
    cluster.settle();
    let turns = turns_in(&mut cluster, |cluster| {
        cluster.patch::<Node>("a", annotated("note", "new"));
        cluster.start_without_gpu("here", "a", &[cpus("1")]);
        cluster.start_without_gpu("elsewhere", "cpu-only", &[]);
        cluster.settle();
        cluster.finish("elsewhere");
    });
    assert_eq!(turns, 0);
}

#[test]
fn a_pod_that_would_stall_kube_scheduler_keeps_its_gate_until_a_node_suits_it() {
    let mut cluster = Cluster::new(&["a"], 8);
    cluster.submit("nine", whole(9), &[]);
    cluster.assert_waits("nine", Gpus(Reason::TooLarge), IsInVain, "the pod needs 9");
    assert!(cluster.last_message("nine").contains("keeps its scheduling gate"));
    cluster.run(120);
    assert!(!cluster.performed.iter().any(|effect| matches!(effect, Effect::Serve(_))));
    cluster.add_gpu_node("large", &h100_node("large", 16));
    assert_eq!(cluster.settle(), ["nine@large"]);
    assert!(!cluster.is_gated("nine"));
}

#[test]
fn a_pod_that_is_too_large_but_quick_to_refuse_is_shown_to_autoscalers() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.submit("four", whole(4), &[]);
    cluster.assert_waits("four", Gpus(Reason::TooLarge), IsInVain, "the pod needs 4");
    assert!(!cluster.is_gated("four"));
}

#[test]
fn an_administrator_can_have_costly_pods_shown_to_autoscalers() {
    let mut settings = Settings::new(OWN_NAMESPACE);
    settings.gate_costly_pods = false;
    let mut cluster = Cluster::with_settings(&["a"], 8, settings);
    cluster.submit("nine", whole(9), &[]);
    cluster.settle();
    assert!(!cluster.is_gated("nine"));
}
