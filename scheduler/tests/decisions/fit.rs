//! How many copies of a pod fit.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use tessera_allocator::Reason;
use tessera_allocator::requests::whole;
use tessera_scheduler::{Examination, Obstacle};

use crate::harness::{Cluster, NAMESPACE, parse};
use crate::objects::*;

fn six_nodes() -> Cluster {
    Cluster::new(&["a", "b", "c", "d", "e", "f"], 2)
}

/// How many of twelve copies fit, and what stops the next.
fn fit(cluster: Cluster, devices: Value, part: Value) -> (usize, Option<Obstacle>) {
    let named = json!({"metadata": {"name": "one", "namespace": NAMESPACE, "uid": "one"}});
    let claims = json!([{"name": "gpu", "resourceClaimName": "one"}]);
    let pod = spec(json!({"containers": [{"name": "main"}], "resourceClaims": claims}));
    let pod = parse(merged([named.clone(), pod, app("web"), part]));
    let claim = parse(merged([named, spec(json!({"devices": devices}))]));
    let fit = cluster.scheduler.fit(&pod, &[claim], 12, cluster.now);
    let obstacle = fit.rest.map(|rest| match rest {
        Examination::Waits(explanation, _) => explanation.obstacle,
        _ => panic!("the next copy has no explanation"),
    });
    (fit.placements.len(), obstacle)
}

#[test]
fn copies_take_what_running_pods_have_left() {
    assert_eq!(fit(six_nodes(), whole(1), json!({})), (12, None));
    let mut cluster = six_nodes();
    cluster.start("running", whole(1), &[]);
    assert_eq!(fit(cluster, whole(1), json!({})), (11, Some(Obstacle::Gpus(Reason::Busy))));
}

#[test]
fn copies_with_a_local_volume_fit_only_on_its_node() {
    let mut cluster = six_nodes();
    cluster.put::<PersistentVolume>("disk", local_volume("", "f"));
    cluster.put::<PersistentVolumeClaim>("data", bound_to("disk"));
    assert_eq!(fit(cluster, whole(1), mounting(&["data"])).0, 2);
}

#[test]
fn each_copy_needs_an_ephemeral_volume_of_its_own() {
    let mut cluster = six_nodes();
    let class = json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
    cluster.put::<StorageClass>("local", class);
    for node in ["a", "c", "e"] {
        cluster.put::<PersistentVolume>(node, local_volume("local", node));
    }
    let scratch = json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": volume_claim("local")}});
    assert_eq!(fit(cluster, whole(1), spec(json!({"volumes": [scratch]}))), (3, Some(Obstacle::Volume)));
}

#[test]
fn copies_count_against_each_other() {
    for (part, obstacle) in [
        (away_from(term("web", HOST)), Obstacle::PodAntiAffinity),
        (host_port(80), Obstacle::HostPort),
        (cpus("5"), Obstacle::Gpus(Reason::NoCpuOrMemory)),
        (requesting("ephemeral-storage", "60Gi"), Obstacle::NoResource),
    ] {
        for devices in each_kind() {
            assert_eq!(fit(six_nodes(), devices, part.clone()), (6, Some(obstacle)));
        }
    }
}

#[test]
fn no_copy_fits_with_a_spread_over_a_label_that_no_node_has() {
    for devices in each_kind() {
        assert_eq!(fit(six_nodes(), devices, spread_over("absent", json!({}))), (0, Some(Obstacle::TopologySpread)));
    }
}
