use k8s_openapi::api::resource::v1::{DeviceClass, ResourceSlice};
use serde_json::{Value, json};
use tessera_allocator::requests::request;
use tessera_api::fixtures::h100_node;

use super::*;
use crate::manifests::{Manifest, typed};
use crate::reservations::tests::record;

const HOSTNAME: &str = "kubernetes.io/hostname";

/// Three nodes with two GPUs each.
fn world() -> World {
    World::of_nodes(3, Vec::new())
}

/// A workload whose pods ask for one GPU in one line, and have these fields too.
fn workload(kind: &str, mut spec: Value) -> Value {
    spec["containers"] = json!([{"name": "main", "ports": [{"containerPort": 80}]}]);
    let metadata = json!({"labels": {"app": "web"}, "annotations": {"tessera.dev/gpu": "1"}});
    json!({"kind": kind, "metadata": {"name": "web"}, "spec": {"template": {"metadata": metadata, "spec": spec}}})
}

fn deployment(spec: Value) -> Value {
    workload("Deployment", spec)
}

fn try_report(world: World, objects: &[Value]) -> anyhow::Result<Report> {
    let manifests =
        Vec::from_iter(objects.iter().map(|object| Manifest { line: 1, object: object.clone(), repeats_a_key: false }));
    judge(Candidate::of_manifests(&manifests, "default", 4)?.unwrap(), world, 0)
}

fn report(world: World, objects: &[Value]) -> Report {
    try_report(world, objects).unwrap()
}

fn local_volume(name: &str, node: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node]}]});
    let spec = json!({
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "local",
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    });
    json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
}

fn default_class(mode: &str) -> Value {
    let metadata = json!({"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}});
    json!({"kind": "StorageClass", "metadata": metadata, "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": mode})
}

fn volume_claim() -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec})
}

fn with_claimed_volume() -> Value {
    deployment(json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}))
}

#[test]
fn rules_about_other_pods_count() {
    let own = json!({"matchLabels": {"app": "web"}});
    let apart =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": HOSTNAME, "labelSelector": own}]});
    let spread =
        json!({"maxSkew": 1, "topologyKey": "absent", "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own});
    for (spec, fits) in [
        (json!({}), 6),
        (json!({"affinity": {"podAntiAffinity": apart}}), 3),
        (json!({"topologySpreadConstraints": [spread]}), 0),
        (json!({"hostNetwork": true}), 3),
        (json!({"nodeName": "node-1"}), 2),
    ] {
        let report = report(world(), &[deployment(spec.clone())]);
        assert_eq!((report.fits, report.notes), (fits, Vec::new()), "{spec}: {}", report.explanation);
    }
}

#[test]
fn annotations_count() {
    let annotated = |key: &str, value: &str| {
        let mut object = deployment(json!({}));
        object["spec"]["template"]["metadata"]["annotations"][key] = value.into();
        try_report(world(), &[object]).map(|report| report.fits)
    };
    assert_eq!(annotated("tessera.dev/gpu", "1g.10gb").unwrap(), 42);
    assert_eq!(annotated("tessera.dev/gpu-model", "h100").unwrap(), 6);
    assert_eq!(annotated("tessera.dev/gpu-model", "t4").unwrap(), 0);
    assert!(annotated("tessera.dev/placement", "tight").unwrap_err().to_string().contains("tessera.dev/placement"));
}

#[test]
fn reserved_gpus_are_no_room() {
    let gpus = h100_node("node-0", 2).gpus;
    let records = vec![record("node-0", &[&gpus[0].name], "a/one"), record("node-0", &[&gpus[1].name], "a/two")];
    assert_eq!(report(World::of_nodes(3, records), &[deployment(json!({}))]).fits, 4);
}

#[test]
fn a_claim_in_the_file_is_judged() {
    let mut naming = volume_claim();
    naming["spec"]["volumeName"] = "disk".into();
    for claim in [naming, volume_claim()] {
        let objects =
            [with_claimed_volume(), claim, local_volume("disk", "node-2"), default_class("WaitForFirstConsumer")];
        let report = report(world(), &objects);
        assert_eq!((report.nodes, report.notes), ([("node-2".into(), 2)].into(), Vec::new()));
    }
    let missing = report(world(), &[with_claimed_volume()]);
    assert_eq!((missing.fits, missing.obstacle), (0, Obstacle::Volume));
}

#[test]
fn each_pod_of_a_stateful_set_needs_a_volume_of_its_own() {
    let mut set = workload("StatefulSet", json!({}));
    set["spec"]["volumeClaimTemplates"] = json!([volume_claim()]);
    let objects =
        [set, default_class("WaitForFirstConsumer"), local_volume("a", "node-0"), local_volume("b", "node-2")];
    let report = report(world(), &objects);
    assert_eq!(report.nodes, [("node-0".into(), 1), ("node-2".into(), 1)].into());
    assert_eq!(report.obstacle, Obstacle::Volume);
}

#[test]
fn a_volume_that_cannot_be_judged_gets_a_note() {
    let unplaced = report(world(), &[with_claimed_volume(), volume_claim(), default_class("Immediate")]);
    assert_eq!(unplaced.fits, 6);
    assert!(text(&unplaced, false).contains("Note: Not judged: volume data."));

    let mut blind = world();
    blind.volumes = Access::Forbidden;
    blind.notes.push("Not judged: the pod's volumes.".into());
    let unseen = report(blind, &[with_claimed_volume()]);
    assert_eq!((unseen.fits, unseen.notes.len()), (6, 1));
}

/// Only the first two nodes have a NIC, one each.
fn world_with_nics() -> World {
    let mut world = world();
    let selectors = json!([{"cel": {"expression": "device.driver == 'nic.example.com'"}}]);
    let class: DeviceClass = typed(json!({"metadata": {"name": "nic"}, "spec": {"selectors": selectors}})).unwrap();
    world.scheduler.observe(&class, Instant::now());
    world.classes.set_class(&class);
    for node in ["node-0", "node-1"] {
        let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": "nic.example.com", "nodeName": node, "pool": pool, "devices": [{"name": "nic"}]});
        let slice: ResourceSlice = typed(json!({"metadata": {"name": node}, "spec": spec})).unwrap();
        world.scheduler.observe(&slice, Instant::now());
    }
    world
}

fn template(name: &str, devices: Value) -> Value {
    json!({"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": {"spec": {"devices": devices}}})
}

#[test]
fn each_copy_takes_devices_of_the_other_driver() {
    let objects = [
        deployment(json!({"resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "nic"}]})),
        template("nic", request("nic", 1, &[])),
    ];
    let seen = report(world_with_nics(), &objects);
    assert_eq!((seen.fits, seen.obstacle), (2, Obstacle::OtherDevices));

    let mut blind = world_with_nics();
    blind.other_devices = Access::Forbidden;
    assert_eq!(report(blind, &objects).fits, 6);
}

#[test]
fn a_claim_that_is_left_to_kube_scheduler_gets_a_note() {
    let mut mixed = request("gpu.nvidia.com", 1, &[]);
    mixed["requests"].as_array_mut().unwrap().push(json!({"name": "nic", "exactly": {"deviceClassName": "nic"}}));
    let text = text(&report(world_with_nics(), &[template("mixed", mixed)]), false);
    assert!(text.starts_with("Tessera cannot count") && text.contains("only kube-scheduler can tell"), "{text}");
}
