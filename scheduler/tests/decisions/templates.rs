//! The templates that Tessera makes for translated and one-line pods.

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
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
