//! The templates that Tessera makes for translated and one-line pods.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::names::{ANNOTATION_TEMPLATE, CONTROLLER};
use tessera_scheduler::Effect;

use crate::harness::Cluster;

#[test]
fn only_a_shares_template_of_the_first_release_is_deleted_before_its_time() {
    let mut cluster = Cluster::new(&["a"], 1);
    let small = share(json!({"memory": "1Gi"}), &[]);
    for (name, devices, annotations) in [
        ("share-1024mi-0.x1", small.clone(), Value::Null),
        ("share-2048mi-0.x1", small, json!({ANNOTATION_TEMPLATE: "any"})),
        ("gpu.x1", whole(1), Value::Null),
    ] {
        let metadata = json!({"labels": {"app.kubernetes.io/managed-by": CONTROLLER}});
        let spec = json!({"metadata": {"annotations": annotations}, "spec": {"devices": devices}});
        let template = json!({"metadata": metadata, "spec": spec});
        cluster.put::<ResourceClaimTemplate>(&format!("tessera-translated.{name}"), template);
    }
    cluster.run(20);
    let deleted = cluster.performed.iter().filter_map(|effect| match effect {
        Effect::DeleteTemplate(key) => Some(key.name()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(deleted), ["tessera-translated.share-1024mi-0.x1"]);
}

#[test]
fn a_list_of_claims_that_turns_partial_after_the_allocation_is_completed_by_any_leader() {
    for fails_over in [false, true] {
        let mut cluster = Cluster::new(&["a"], 2);
        let names = ["c0", "c1"];
        let entries = names.map(|name| json!({"name": name, "resourceClaimTemplateName": "whole"}));
        cluster.create_pod("p", &[json!({"spec": {"resourceClaims": entries}})]);
        let uid = cluster.get::<Pod>("p")["metadata"]["uid"].clone();
        for name in names {
            cluster.create_claim(name, whole(1));
            let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": uid});
            let annotations = json!({"resource.kubernetes.io/pod-claim-name": name});
            let metadata = json!({"ownerReferences": [owner], "annotations": annotations});
            cluster.patch::<ResourceClaim>(name, json!({"metadata": metadata}));
        }
        let statuses = names.map(|name| json!({"name": name, "resourceClaimName": name}));
        cluster.patch::<Pod>("p", json!({"status": {"resourceClaimStatuses": statuses}}));
        assert_eq!(cluster.settle(), ["c0@a", "c1@a"]);

        cluster.patch::<Pod>("p", json!({"status": {"resourceClaimStatuses": statuses[1..]}}));
        if fails_over {
            cluster.fail_over();
        }
        cluster.run(20);
        let completes = |effect: &Effect| matches!(effect, Effect::ListClaims(_, list) if list.len() == 2);
        assert!(cluster.performed.iter().any(completes), "after a change of leader: {fails_over}");
    }
}

#[test]
fn a_list_of_claims_that_flips_after_the_pod_is_bound_is_completed() {
    let mut cluster = Cluster::new(&["a"], 2);
    let entries = ["c0", "c1"].map(|name| json!({"name": name, "resourceClaimTemplateName": "t"}));
    cluster.put::<Pod>("p", json!({"spec": {"nodeName": "a", "containers": [], "resourceClaims": entries}}));
    for (name, repairs) in [("c0", 0), ("c1", 1)] {
        cluster.patch::<Pod>(
            "p",
            json!({"status": {"resourceClaimStatuses": [{"name": name, "resourceClaimName": name}]}}),
        );
        cluster.run(1);
        let completes = |effect: &&Effect| matches!(effect, Effect::ListClaims(_, list) if list.len() == 2);
        assert_eq!(cluster.performed.iter().filter(completes).count(), repairs);
    }
}
