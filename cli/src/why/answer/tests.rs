use serde_json::{Value, json};
use tessera_api::names::{ANNOTATION_NEXT_STEP, ANNOTATION_OBSTACLE, DRIVER};

use super::*;

/// A pod with one unallocated claim, and one event.
fn facts(name: &str, reason: &str, message: &str, annotations: Value) -> Facts {
    let entry = json!({"name": "gpu", "resourceClaimTemplateName": "template"});
    let pod =
        json!({"metadata": {"name": name, "namespace": "ns"}, "spec": {"containers": [], "resourceClaims": [entry]}});
    let claim = json!({"metadata": {"name": format!("{name}-gpu"), "namespace": "ns"}});
    let event =
        json!({"metadata": {"annotations": annotations}, "involvedObject": {}, "reason": reason, "message": message});
    Facts {
        loans: None,
        pod: serde_json::from_value(pod).unwrap(),
        claims: vec![(serde_json::from_value(entry).unwrap(), serde_json::from_value(claim).unwrap())],
        events: vec![serde_json::from_value(event).unwrap()],
        unused_templates: Vec::new(),
        translates: false,
    }
}

fn pending(name: &str, word: &str, message: &str) -> Facts {
    facts(name, "GpuPending", message, json!({ANNOTATION_OBSTACLE: word}))
}

fn allocate(facts: &mut Facts, node: &str) {
    let result = json!({"request": "gpu", "driver": DRIVER, "pool": node, "device": "gpu-0000-1a-00-0"});
    let status = json!({"allocation": {"devices": {"results": [result]}}});
    facts.claims[0].1.as_mut().unwrap().status = serde_json::from_value(status).unwrap();
}

#[test]
fn an_obstacle_brings_its_next_step() {
    for (obstacle, headline) in [
        (Obstacle::Gpus(Reason::Busy), "is waiting for GPUs (Busy)."),
        (Obstacle::TopologySpread, "is waiting (TopologySpread)."),
    ] {
        let answer = pending("a", &obstacle.to_string(), "Waiting can help.").answer(None);
        assert_eq!((answer.state, answer.headline.as_str()), (State::Waiting, headline));
        assert_eq!(answer.next.as_deref(), Some(obstacle.next_step()));
    }
}

#[test]
fn an_unknown_obstacle_is_passed_on() {
    let answer = pending("a", "SomethingNew", "Two are missing.").answer(None);
    assert_eq!((answer.state, answer.obstacle.as_deref()), (State::Waiting, Some("SomethingNew")));
    assert_eq!(answer.explanation, ["Two are missing."]);
}

#[test]
fn a_member_of_a_gang_that_needs_no_gpu_is_told_of_its_gang() {
    let mut facts = pending("launcher", "GangIncomplete", "Two are missing.");
    facts.claims.clear();
    facts.pod.spec = serde_json::from_value(json!({"containers": [], "schedulingGates": [{"name": GATE}]})).unwrap();
    let answer = facts.answer(None);
    assert_eq!((answer.state, answer.obstacle.as_deref()), (State::Waiting, Some("GangIncomplete")));
}

#[test]
fn the_controllers_advice_comes_first() {
    let annotations = json!({ANNOTATION_OBSTACLE: "InvalidConfig", ANNOTATION_NEXT_STEP: "run `helm upgrade`."});
    let answer = facts("a", "GpuPending", "No class.", annotations).answer(None);
    assert_eq!(answer.next.as_deref(), Some("run `helm upgrade`."));
}

#[test]
fn what_keeps_an_allocated_pod_gated_is_told() {
    for word in ["WriteRefused", "ClaimMoving"] {
        let mut facts = pending("a", word, "Denied.");
        allocate(&mut facts, "n");
        assert_eq!(facts.answer(None).obstacle, None);
        facts.pod.spec.as_mut().unwrap().scheduling_gates = serde_json::from_value(json!([{"name": GATE}])).unwrap();
        assert_eq!(facts.answer(None).obstacle.as_deref(), Some(word));
    }
}

#[test]
fn an_allocation_on_another_node_is_not_shown() {
    let message = "Node hollow-48. Claim a-gpu got a share.";
    for (node, shown) in [("hollow-48", message), ("hollow-4", "Claim a-gpu has gpu-0000-1a-00-0 on hollow-4.")] {
        let mut facts = facts("a", "GpuAllocated", message, json!({}));
        allocate(&mut facts, node);
        assert_eq!(facts.answer(None).explanation, [shown]);
        facts.pod.spec.as_mut().unwrap().node_name = Some(node.into());
        assert_eq!(facts.answer(None).explanation, [shown]);
    }
}

#[test]
fn alike_pods_are_explained_together() {
    let explained = [("web-1", "Busy"), ("web-2", "Saved"), ("web-3", "Busy")].map(|(name, word)| {
        let facts = pending(name, word, &format!("Claim {name}-gpu has no room."));
        let answer = facts.answer(None);
        (facts, answer)
    });
    let groups = crate::why::text_of_groups(&explained, false);
    assert_eq!(groups.len(), 2);
    assert!(groups[0].contains("ns/web-1") && groups[0].ends_with("The same holds for 1 more pod: web-3.\n"));
    assert!(groups[1].contains("ns/web-2") && !groups[1].contains("The same"));
}

#[test]
fn an_allocation_outdates_the_wait_before_it() {
    let allocated = || facts("a", "GpuAllocated", "Node n.", json!({})).events;
    let mut with_a_nic = pending("a", "Busy", "No room.");
    with_a_nic.claims.push(with_a_nic.claims[0].clone());
    allocate(&mut with_a_nic, "n");
    let mut unreadable = pending("a", "Busy", "No room.");
    unreadable.claims[0].1 = Some(ResourceClaim::default());
    for mut facts in [with_a_nic, unreadable] {
        assert_eq!(facts.answer(None).obstacle.as_deref(), Some("Busy"));
        facts.events.extend(allocated());
        assert_eq!(facts.answer(None).headline, "has its GPUs, and waits for kube-scheduler.");
    }

    let mut taken_back = pending("a", "Busy", "No room.");
    taken_back.events.extend(allocated());
    assert_eq!(taken_back.answer(None).state, State::Unexplained);
}

#[test]
fn a_pod_on_a_faulty_gpu_is_advised_to_leave_it_until_it_recovers() {
    let container = json!({"name": "main", "image": "", "imageID": "", "ready": false, "restartCount": 4, "state": {}});
    for status in [
        json!({"phase": "Pending"}),
        json!({"phase": "Running"}),
        json!({"phase": "Running", "containerStatuses": [container]}),
    ] {
        let mut on_node = facts("a", "GpuUnhealthy", "XID 79", json!({}));
        on_node.pod.spec.as_mut().unwrap().node_name = Some("n".into());
        on_node.pod.status = serde_json::from_value(status).unwrap();
        assert!(on_node.answer(None).next.unwrap().starts_with("delete the pod and create it again"));
        on_node.events.extend(facts("a", "GpuRecovered", "It has recovered.", json!({})).events);
        assert!(on_node.answer(None).next.is_none_or(|next| !next.contains("delete")));
    }
}

#[test]
fn what_a_pod_says_to_another_stack_is_named() {
    let mut volcano = facts("a", "FailedScheduling", "", json!({}));
    let container = json!({"name": "main", "resources": {"limits": {"volcano.sh/vgpu-memory": "2000"}}});
    volcano.pod.spec = serde_json::from_value(json!({"containers": [container]})).unwrap();
    volcano.claims.clear();
    let answer = volcano.answer(None);
    assert!(answer.headline.contains("does not serve") && answer.explanation[0].contains("write nvidia.com/gpumem"));

    let mut classed = facts("a", "FailedCreatePodSandBox", "no runtime for \"nvidia\" is configured", json!({}));
    classed.events[0].type_ = Some("Warning".into());
    classed.events[0].reporting_component = Some("kubelet".into());
    classed.pod.spec.as_mut().unwrap().node_name = Some("n".into());
    assert!(classed.answer(None).next.unwrap().starts_with("remove spec.runtimeClassName"));
}
