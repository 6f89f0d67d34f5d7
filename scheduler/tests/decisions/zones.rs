//! Room that is kept in each zone, and the choice among zones.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use serde_json::{Value, json};
use tessera_allocator::requests::whole;

use crate::harness::Cluster;
use crate::objects::*;

const REGION: &str = "topology.kubernetes.io/region";
/// Many storage drivers have a label of their own for the zone.
const DISK_ZONE: &str = "topology.disk.example.com/zone";

/// The nodes `first-N` and `second-N`, each in the zone of that name. The first zone's nodes are ahead in every tie.
fn two_zones(nodes_in_each: usize) -> Cluster {
    let mut cluster = Cluster::new(&[], 0);
    for zone in ["first", "second"] {
        for number in 0..nodes_in_each {
            let name = format!("{zone}-{number}");
            cluster.add_gpu_node(&name, &tessera_api::fixtures::h100_node(&name, 8));
            for (label, value) in [(ZONE, zone), (DISK_ZONE, zone), (REGION, "only")] {
                cluster.label_node(&name, label, value);
            }
        }
    }
    cluster
}

fn having(label: &str, values: &[&str]) -> Value {
    json!({"key": label, "operator": "In", "values": values})
}

/// The part of a pod that requires a node to meet one of these expressions.
fn on_any_of(expressions: &[Value]) -> Value {
    let terms = Value::from_iter(expressions.iter().map(|expression| json!({"matchExpressions": [expression]})));
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    spec(json!({"affinity": {"nodeAffinity": required}}))
}

/// Makes a bound volume for nodes with these labels, and returns the part of a pod that mounts it.
fn disk(cluster: &mut Cluster, name: &str, labels: &[(&str, &str)]) -> Value {
    let expressions = Value::from_iter(labels.iter().map(|(label, value)| having(label, &[value])));
    let terms = json!([{"matchExpressions": expressions}]);
    let affinity = spec(json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}));
    cluster.put::<PersistentVolume>(name, merged([volume(""), affinity]));
    cluster.put::<PersistentVolumeClaim>(name, bound_to(name));
    mounting(&[name])
}

#[test]
fn a_zone_keeps_room_for_the_pods_that_are_tied_to_it() {
    let by_selector = |_: &mut Cluster, _: &str| spec(json!({"nodeSelector": {ZONE: "first"}}));
    let by_disk = |cluster: &mut Cluster, name: &str| disk(cluster, name, &[(ZONE, "first")]);
    let by_drivers_label = |cluster: &mut Cluster, name: &str| disk(cluster, name, &[(DISK_ZONE, "first")]);
    let after_region = |cluster: &mut Cluster, name: &str| disk(cluster, name, &[(REGION, "only"), (ZONE, "first")]);
    let by_affinity = |_: &mut Cluster, _: &str| on_any_of(&[having(ZONE, &["first"])]);
    for tie in [by_selector, by_affinity, by_disk, by_drivers_label, after_region] {
        let mut cluster = two_zones(3);
        for number in 0..36 {
            let name = format!("p{number}");
            let ties = if number % 3 == 2 { vec![tie(&mut cluster, &name)] } else { Vec::new() };
            cluster.submit(&name, whole(1), &ties);
            assert_eq!(cluster.settle().len(), 1, "{}", cluster.last_message(&name));
            cluster.bind(&name);
        }
    }
}

#[test]
fn zones_do_not_loosen_the_packing_of_pods_that_can_go_to_any() {
    let bare = |_: &mut Cluster, _: &str| json!({});
    let with_regional_disk = |cluster: &mut Cluster, name: &str| disk(cluster, name, &[(REGION, "only")]);
    let in_either_zone = |_: &mut Cluster, _: &str| on_any_of(&[having(ZONE, &["first", "second"])]);
    let by_either_term = |_: &mut Cluster, _: &str| on_any_of(&[having(ZONE, &["first"]), having(ZONE, &["second"])]);
    for kind in [bare, with_regional_disk, in_either_zone, by_either_term] {
        let mut cluster = two_zones(3);
        let mut used = BTreeSet::new();
        for number in 0..24 {
            let name = format!("p{number}");
            let part = kind(&mut cluster, &name);
            used.insert(cluster.start(&name, whole(1), &[part]));
        }
        assert_eq!(Vec::from_iter(used), ["first-0", "first-1", "first-2"]);
    }
}

#[test]
fn a_pod_finds_its_disk_in_a_large_zone() {
    let mut cluster = two_zones(70);
    for (name, label) in [("by-zone", ZONE), ("by-drivers-label", DISK_ZONE)] {
        let disk = disk(&mut cluster, name, &[(label, "second")]);
        assert_eq!(cluster.start(name, whole(1), &[disk]), "second-0");
    }
}

#[test]
fn a_node_that_moves_to_another_zone_is_found_there() {
    let mut cluster = two_zones(1);
    let spread = [app("web"), spread_over(ZONE, json!({}))];
    assert_eq!(cluster.start("one", whole(1), &spread), "first-0");
    cluster.label_node("first-0", ZONE, "second");
    cluster.label_node("second-0", ZONE, "first");
    assert_eq!(cluster.start("two", whole(1), &spread), "second-0");
}

#[test]
fn a_soft_spread_takes_the_next_best_zone_when_the_best_is_full() {
    let mut cluster = two_zones(1);
    cluster.start("filler", whole(8), &[only_on("first-0")]);
    let spread = [app("web"), spread_over(ZONE, json!({"whenUnsatisfiable": "ScheduleAnyway"}))];
    for name in ["one", "two", "three"] {
        assert_eq!(cluster.start(name, whole(1), &spread), "second-0");
    }
}
