//! Pods that start together or not at all.

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::core::PartialObjectMeta;
use serde_json::{Value, json};
use tessera_allocator::requests::{request, whole};
use tessera_api::gang::{CoschedulingPodGroup, VolcanoPodGroup};
use tessera_api::names::{ANNOTATION_GANG_SIZE, CLASS_GPU, LABEL_GANG};
use tessera_scheduler::Obstacle::{Gang, GangIncomplete};
use tessera_scheduler::{Effect, Force, Ungate, Writer};

use crate::devices::{claiming, publish_nic, with_nic_class};
use crate::disruption_budgets::allowing;
use crate::harness::Waiting::{Helps, HelpsOnlyIf, IsInVain};
use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

pub fn member_of(gang: &str, size: usize) -> Value {
    merged([labelled(LABEL_GANG, gang), annotated(ANNOTATION_GANG_SIZE, &size.to_string())])
}

fn labelled(label: &str, value: &str) -> Value {
    json!({"metadata": {"labels": {label: value}}})
}

pub fn without_claim() -> Value {
    spec(json!({"resourceClaims": null}))
}

fn ended_at(time: &str) -> Value {
    json!({"metadata": {"managedFields": [{"manager": "kubelet", "subresource": "status", "time": time}]}})
}

fn names(gang: &str, size: usize) -> Vec<String> {
    (0..size).map(|number| format!("{gang}-{number}")).collect()
}

impl Cluster {
    /// Its pods are `GANG-0` and so on. The gang's name may start with a namespace.
    pub fn submit_gang(&mut self, gang: &str, size: usize, devices: &Value, parts: &[Value]) {
        for name in names(gang, size) {
            self.submit(&name, devices.clone(), &[parts, &[member_of(&gang.replace('/', "-"), size)]].concat());
        }
    }

    /// Binds a gang that must have started, and returns its nodes in order.
    #[track_caller]
    pub fn bind_gang(&mut self, gang: &str, size: usize) -> Vec<String> {
        self.settle();
        let mut nodes = Vec::new();
        for name in names(gang, size) {
            assert!(!self.is_gated(&name), "{name} is gated: {}", self.last_message(&name));
            nodes.push(self.bind(&name));
        }
        nodes.sort();
        nodes
    }

    #[track_caller]
    pub fn start_gang(&mut self, gang: &str, size: usize, devices: &Value, parts: &[Value]) -> Vec<String> {
        self.submit_gang(gang, size, devices, parts);
        self.bind_gang(gang, size)
    }

    pub fn finish_gang(&mut self, gang: &str, size: usize) {
        for name in names(gang, size) {
            self.finish(&name);
        }
    }

    #[track_caller]
    pub fn assert_holds_nothing(&self, gang: &str, size: usize) {
        for name in names(gang, size) {
            assert!(self.is_gated(&name) && self.node_of(&name).is_none(), "{name} has started or holds GPUs");
        }
    }
}

#[test]
fn two_gangs_that_arrive_interleaved_start_one_after_the_other() {
    let mut cluster = Cluster::new(&["a", "b"], 2);
    for number in 0..4 {
        assert_eq!(cluster.settle(), NOBODY);
        for gang in ["x", "y"] {
            cluster.submit(&format!("{gang}-{number}"), whole(1), &[member_of(gang, 4)]);
        }
    }
    cluster.bind_gang("x", 4);
    cluster.run(100);
    cluster.assert_holds_nothing("y", 4);
    cluster.assert_explained("y-2", Gang, Helps, "room for 0 of the 4");
    cluster.finish_gang("x", 4);
    cluster.bind_gang("y", 4);
}

#[test]
fn every_claim_is_written_before_any_gate_comes_off() {
    for devices in each_kind() {
        let mut cluster = Cluster::new(&["a", "b"], 2);
        cluster.start_gang("g", 3, &devices, &[]);
        let serves = cluster
            .performed
            .iter()
            .filter_map(|effect| if let Effect::Serve(serve) = effect { Some(serve) } else { None });
        let steps = Vec::from_iter(serves.map(|serve| (serve.writes.len(), serve.ungate != Ungate::Never)));
        assert_eq!(steps, [[(1, false); 3], [(0, true); 3]].concat());
    }
}

#[test]
fn an_incomplete_gang_keeps_its_gates_and_delays_nobody() {
    let mut cluster = Cluster::new(&["a"], 4);
    for name in names("g", 2) {
        cluster.submit(&name, whole(1), &[member_of("g", 3)]);
    }
    assert_eq!(cluster.run(100), NOBODY);
    cluster.assert_holds_nothing("g", 2);
    cluster.assert_explained("g-1", GangIncomplete, HelpsOnlyIf, "starts only with 3 pods, and has 2 ready");
    assert!(cluster.review("g-0", ("a", GPU_0), Writer::Other, Force::Binding).is_err());
    cluster.start("single", whole(4), &[]);
}

#[test]
fn a_gang_that_can_never_fit_is_told_so_and_has_nothing_reserved() {
    let mut cluster = Cluster::new(&["a", "b"], 4);
    cluster.submit_gang("g", 3, &whole(3), &[]);
    cluster.run(100);
    cluster.assert_explained("g-0", Gang, IsInVain, "hold only 2 of the 3");
    cluster.start("single", whole(4), &[]);
}

#[test]
fn a_member_without_gpus_counts_and_must_have_room() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.start_without_gpu("hungry", "a", &[cpus("6")]);
    for name in names("g", 2) {
        cluster.submit(&name, whole(1), &[member_of("g", 3)]);
    }
    cluster.create_pod("launcher", &[member_of("g", 3), without_claim(), cpus("4")]);
    cluster.run(10);
    cluster.assert_holds_nothing("g", 2);
    cluster.assert_explained("g-0", Gang, HelpsOnlyIf, "pod launcher, which needs no GPU");
    cluster.add_node("without-gpus");
    cluster.run(10);
    cluster.bind_gang("g", 2);
    assert!(!cluster.is_gated("launcher"));
}

#[test]
fn a_replacement_starts_alone_beside_members_that_run_or_have_succeeded() {
    for has_succeeded in [true, false] {
        let mut cluster = Cluster::new(&["a"], 4);
        cluster.start_gang("g", 3, &whole(1), &[]);
        if has_succeeded {
            cluster.finish("g-0");
            cluster.put::<PartialObjectMeta<Pod>>("g-0", merged([member_of("g", 3), ended_at("2026-01-01T00:00:00Z")]));
        } else {
            cluster.patch::<Pod>("g-0", ending());
        }
        cluster.finish("g-1");
        cluster.submit("again", whole(1), &[member_of("g", 3)]);
        assert_eq!(cluster.run(5).len(), if has_succeeded { 1 } else { 0 });
        assert_eq!(cluster.is_gated("again"), !has_succeeded);
    }
}

#[test]
fn other_projects_groups_are_gangs() {
    let of_kueue = merged([
        labelled("kueue.x-k8s.io/pod-group-name", "g"),
        annotated("kueue.x-k8s.io/pod-group-total-count", "2"),
    ]);
    for keys in
        [of_kueue, labelled("scheduling.x-k8s.io/pod-group", "g"), annotated("scheduling.k8s.io/group-name", "g")]
    {
        let mut cluster = Cluster::new(&["a"], 2);
        cluster.put::<CoschedulingPodGroup>("g", spec(json!({"minMember": 2})));
        cluster.put::<VolcanoPodGroup>("g", spec(json!({"minMember": 2})));
        cluster.submit("g-0", whole(1), std::slice::from_ref(&keys));
        assert_eq!(cluster.run(60), NOBODY);
        cluster.submit("g-1", whole(1), &[keys]);
        cluster.bind_gang("g", 2);
    }
}

#[test]
fn another_projects_pod_runs_as_before_if_its_group_is_missing_or_needs_no_gpu() {
    let keys = labelled("scheduling.x-k8s.io/pod-group", "g");
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.submit("p", whole(1), std::slice::from_ref(&keys));
    assert_eq!(cluster.run(11), ["p@a"]);
    assert!(cluster.events("p").iter().any(|event| event.pod_event.message.contains("no PodGroup g")));

    let mut cluster = Cluster::new(&["a"], 2);
    cluster.put::<CoschedulingPodGroup>("g", spec(json!({"minMember": 5})));
    cluster.create_pod("p", &[keys, without_claim(), cpus("100")]);
    cluster.run(15);
    assert!(!cluster.is_gated("p"));
    assert!(!cluster.serves("p")[0].starts_gang, "it could be evicted for the rest of its group");
}

#[test]
fn the_pods_of_an_earlier_gang_of_the_same_name_do_not_count() {
    let mut cluster = Cluster::new(&["a"], 2);
    for name in ["old-0", "old-1"] {
        cluster.put::<PartialObjectMeta<Pod>>(name, merged([member_of("g", 2), ended_at("1970-01-01T00:00:01Z")]));
    }
    cluster.submit("g-0", whole(1), &[member_of("g", 2)]);
    assert_eq!(cluster.run(5), NOBODY);
}

#[test]
fn a_pod_group_counts_a_step_that_has_succeeded_before_its_workers_were_made() {
    let keys = labelled("scheduling.x-k8s.io/pod-group", "g");
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.put::<CoschedulingPodGroup>("g", spec(json!({"minMember": 3})));
    cluster.put::<PartialObjectMeta<Pod>>("initializer", keys.clone());
    for name in names("g", 2) {
        cluster.submit(&name, whole(1), &[keys.clone(), replica("StatefulSet", "1")]);
    }
    cluster.bind_gang("g", 2);
}

#[test]
fn members_beyond_the_size_start_as_there_is_room() {
    let mut cluster = Cluster::new(&["a"], 3);
    for name in names("g", 4) {
        cluster.submit(&name, whole(1), &[member_of("g", 2)]);
    }
    cluster.run(3);
    cluster.bind_gang("g", 3);
    assert!(cluster.is_gated("g-3"));
    cluster.finish("g-0");
    assert_eq!(cluster.run(3), ["g-3@a"]);
}

#[test]
fn a_new_leader_goes_on_after_any_step_of_a_commit() {
    for steps in 0..6 {
        let mut cluster = Cluster::new(&["a", "b", "c"], 1);
        cluster.submit_gang("g", 3, &whole(1), &[]);
        let mut left = steps;
        while left > 0 {
            let effects = Vec::from_iter(cluster.plan(0).into_iter().take(left));
            left -= effects.len();
            cluster.perform(effects);
        }
        cluster.fail_over();
        cluster.run(3);
        assert_eq!(cluster.bind_gang("g", 3), ["a", "b", "c"], "after {steps} steps");
    }
}

#[test]
fn a_gang_that_has_lost_room_during_its_commit_gives_back_the_rest() {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.submit_gang("g", 2, &whole(1), &[]);
    let first = cluster.plan(0).remove(0);
    assert_eq!(cluster.perform(vec![first]), ["g-0@a"]);
    cluster.patch::<Node>("b", spec(json!({"unschedulable": true})));
    cluster.fail_over();
    cluster.run(5);
    cluster.assert_holds_nothing("g", 2);
}

#[test]
fn refused_writes_open_no_gate() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.refusal = Some("denied");
    cluster.submit_gang("g", 2, &whole(1), &[]);
    cluster.run(120);
    cluster.assert_holds_nothing("g", 2);
    cluster.refusal = None;
    cluster.run(125);
    cluster.bind_gang("g", 2);
}

/// kube-scheduler has bound `g-0`, and refuses the node of `g-1`.
fn started_in_part() -> Cluster {
    let mut cluster = Cluster::new(&["a", "b"], 1);
    cluster.submit_gang("g", 2, &whole(1), &[replica("StatefulSet", "1")]);
    cluster.settle();
    cluster.bind("g-0");
    let bound = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    cluster.patch::<Pod>("g-0", json!({"status": {"conditions": [bound]}}));
    let node = cluster.node_of("g-1").expect("a node");
    cluster.patch::<Node>(&node, spec(json!({"unschedulable": true})));
    cluster.patch::<Pod>("g-1", unschedulable("no node"));
    cluster.erase_allocation("g-1");
    cluster
}

#[test]
fn a_disruption_budget_keeps_a_gang_that_has_started_in_part() {
    let mut cluster = started_in_part();
    cluster.put::<PodDisruptionBudget>("web", allowing(0));
    cluster.run(100);
    assert_eq!(cluster.evicted(), NOBODY);
}

#[test]
fn a_gang_that_kube_scheduler_binds_only_in_part_is_ended() {
    let mut cluster = started_in_part();
    cluster.run(30);
    assert_eq!(cluster.evicted(), NOBODY);
    cluster.run(40);
    assert_eq!(cluster.evicted(), ["g-0", "g-1"]);
}

#[test]
fn a_large_gang_is_not_starved_by_a_stream_of_small_pods() {
    let mut cluster = Cluster::new(&["a", "b", "c"], 2);
    for number in 0..6 {
        cluster.start(&format!("small-{number}"), whole(1), &[]);
    }
    cluster.submit_gang("g", 2, &whole(2), &[]);
    cluster.run(35);
    for number in 0..6 {
        cluster.finish(&format!("small-{number}"));
        cluster.submit(&format!("later-{number}"), whole(1), &[]);
        cluster.run(3);
    }
    cluster.bind_gang("g", 2);
    assert_eq!((0..6).filter(|number| cluster.node_of(&format!("later-{number}")).is_some()).count(), 2);
}

#[test]
fn a_waiting_gang_has_a_placeholder_for_each_node_that_it_lacks() {
    let mut cluster = Cluster::new(&["a"], 4);
    cluster.submit_gang("g", 5, &whole(2), &[]);
    cluster.run(3);
    let placeholders = cluster.performed.iter().filter_map(|effect| match effect {
        Effect::CreatePlaceholder(placeholder) => Some((placeholder.gpus, placeholder.avoided.to_vec())),
        _ => None,
    });
    let mut placeholders = Vec::from_iter(placeholders);
    placeholders.sort();
    assert_eq!(placeholders, [(2, vec!["a".to_owned()]), (4, vec!["a".to_owned()])]);
}

#[test]
fn members_that_also_need_a_nic_start_only_when_each_has_one() {
    let mut cluster = with_nic_class();
    publish_nic(&mut cluster, "a", 400);
    for name in names("g", 2) {
        let nic = format!("{name}-nic");
        cluster.create_claim(&nic, request("nic", 1, &[]));
        cluster.submit(&name, whole(1), &[claiming(&[&name, &nic]), member_of("g", 2)]);
    }
    cluster.run(10);
    cluster.assert_holds_nothing("g", 2);
    publish_nic(&mut cluster, "b", 400);
    assert_eq!(cluster.bind_gang("g", 2), ["a", "b"]);
}

#[test]
fn members_with_a_gpu_and_a_nic_in_one_claim_are_pinned_and_their_gpus_kept() {
    let mut cluster = with_nic_class();
    let ask = |name, class, count: u32| json!({"name": name, "exactly": {"deviceClassName": class, "count": count}});
    publish_nic(&mut cluster, "a", 400);
    cluster.submit_gang("g", 2, &json!({"requests": [ask("gpu", CLASS_GPU, 4), ask("nic", "nic", 1)]}), &[]);
    cluster.run(10);
    cluster.assert_holds_nothing("g", 2);
    publish_nic(&mut cluster, "b", 400);
    assert_eq!(cluster.settle(), NOBODY);
    let pinned = |name| {
        let affinity = &cluster.get::<Pod>(name)["spec"]["affinity"]["nodeAffinity"];
        let required = &affinity["requiredDuringSchedulingIgnoredDuringExecution"];
        required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].clone()
    };
    assert_eq!([pinned("g-0"), pinned("g-1")], ["a", "b"]);
    assert!(cluster.get::<ResourceClaim>("g-0")["status"].is_null());
    cluster.submit("other", whole(1), &[]);
    assert_eq!(cluster.run(5), NOBODY);
    assert_eq!(cluster.review("g-0", ("a", GPU_0), Writer::Other, Force::Binding), Ok(()));
}
