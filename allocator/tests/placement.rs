//! What the allocator chooses, and what it says when it cannot.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};
use tessera_allocator::pod::{NodeRules, Resources, ZONE_LABEL};
use tessera_allocator::policy::Policy;
use tessera_allocator::requests::{one_of, request, share, slice, standard_catalog, whole};
use tessera_allocator::{
    Allocator, Catalog, Choice, Node, NodeFilter, Placement, PlacementOptions, PodRequest, Reason, Refusal,
};
use tessera_api::device_id::Part;
use tessera_api::fixtures::h100_node;
use tessera_api::gpunode::GpuNodeStatus;
use tessera_api::names::{CLASS_GPU, CLASS_MIG};

struct Cluster {
    allocator: Allocator,
    catalog: Catalog,
}

impl Cluster {
    fn of(nodes: impl IntoIterator<Item = GpuNodeStatus>) -> Cluster {
        let mut allocator = Allocator::new(Policy::Tessera);
        for (index, status) in nodes.into_iter().enumerate() {
            let name = format!("n{index}");
            allocator.fleet.set_gpus(&name, &status);
            allocator.fleet.update(&name, |node| {
                node.facts.allocatable = Resources { cpu_millis: 192_000, memory_bytes: 1 << 40, pods: 110 };
                node.facts.labels.insert("name".into(), name.clone());
            });
        }
        Cluster { allocator, catalog: standard_catalog() }
    }

    fn h100s(nodes: u32, gpus: u32) -> Cluster {
        Cluster::of((0..nodes).map(|index| h100_node(&format!("n{index}"), gpus)))
    }

    fn pod_with(&mut self, devices: &Value) -> PodRequest {
        let claim = self.catalog.need(&devices.to_string(), None).expect("a valid claim");
        PodRequest {
            needs: vec![claim],
            resources: Resources { cpu_millis: 2000, memory_bytes: 0, pods: 1 },
            ..Default::default()
        }
    }

    fn take(&mut self, pod: &PodRequest) -> Placement {
        let placement = self.allocator.place(pod, &[]).expect("room");
        self.allocator.commit(&placement, pod);
        placement
    }

    fn run(&mut self, devices: &Value) -> Placement {
        let pod = self.pod_with(devices);
        self.take(&pod)
    }

    fn occupy(&mut self, node: &str, gpus: &[usize], part: Part) {
        self.allocator.fleet.update(node, |node| {
            for &gpu in gpus {
                node.take(gpu, part);
            }
        });
    }

    fn refusal(&mut self, devices: &Value) -> Refusal {
        let pod = self.pod_with(devices);
        assert!(self.allocator.place(&pod, &[]).is_none());
        self.allocator.explain(&pod, &[], None)
    }
}

fn gpus(placement: &Placement) -> Vec<usize> {
    placement.picks.iter().map(|pick| pick.gpu).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn a_node_is_filled_before_the_next_is_opened() {
    let mut cluster = Cluster::h100s(3, 8);
    let nodes: Vec<String> = (0..17).map(|_| cluster.run(&whole(1)).node).collect();
    assert_eq!(nodes.chunk_by(PartialEq::eq).map(<[_]>::len).collect::<Vec<_>>(), [8, 8, 1]);
}

#[test]
fn seven_small_slices_leave_the_other_gpu_whole() {
    let mut cluster = Cluster::h100s(1, 2);
    let used: BTreeSet<usize> = (0..7).flat_map(|_| gpus(&cluster.run(&slice("1g.10gb")))).collect();
    assert_eq!(used.len(), 1);
    assert!(!used.contains(&gpus(&cluster.run(&whole(1)))[0]));
}

#[test]
fn small_slices_keep_the_largest_placement_free() {
    let mut cluster = Cluster::h100s(1, 1);
    for profile in ["1g.10gb", "2g.20gb", "4g.40gb"] {
        assert!(cluster.run(&slice(profile)).describe(0).contains(profile));
    }
}

#[test]
fn a_capacity_gets_the_smallest_profile_that_has_it() {
    for (least, profile) in [("5Gi", "a 1g.10gb slice"), ("19Gi", "a 1g.20gb slice"), ("20Gi", "a 3g.40gb slice")] {
        let selector = format!("device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('{least}')) >= 0");
        let got = Cluster::h100s(1, 2).run(&request(CLASS_MIG, 1, &[&selector])).describe(0);
        assert!(got.starts_with(profile), "{least}: {got}");
    }
}

#[test]
fn match_attribute_keeps_slices_on_one_gpu() {
    let mut cluster = Cluster::h100s(1, 2);
    cluster.occupy("n0", &[0], Part::Slice { profile: 5, start: 0 });
    let mut devices = request(CLASS_MIG, 4, &[&one_of("profile", &["1g.10gb"])]);
    devices["constraints"] = json!([{"matchAttribute": "gpu.nvidia.com/parentUUID"}]);
    assert_eq!(gpus(&cluster.run(&devices)), [1]);
}

#[test]
fn several_gpus_are_the_best_connected_free_set() {
    let mut bridged = h100_node("n0", 8);
    for (gpu, group) in bridged.gpus.iter_mut().zip([0, 1, 2, 3, 0, 1, 2, 3]) {
        gpu.nvlink_group = Some(group);
    }
    let mut cluster = Cluster::of([bridged]);
    cluster.occupy("n0", &[0, 1], Part::Whole);
    assert_eq!(gpus(&cluster.run(&whole(2))), [2, 6], "NVLink beats a common PCIe root");

    let mut cluster = Cluster::h100s(1, 8);
    cluster.occupy("n0", &[0], Part::Whole);
    assert_eq!(gpus(&cluster.run(&whole(4))), [4, 5, 6, 7], "one NUMA node");
    assert_eq!(gpus(&cluster.run(&whole(2))), [2, 3], "one PCIe root");
}

#[test]
fn a_small_claim_takes_the_gpu_whose_partner_is_gone() {
    let mut cluster = Cluster::h100s(1, 8);
    cluster.occupy("n0", &[6], Part::Whole);
    assert_eq!(gpus(&cluster.run(&whole(1))), [7]);
}

#[test]
fn spread_opens_the_emptiest_node() {
    let mut cluster = Cluster::h100s(3, 2);
    let claim = cluster.catalog.need(&slice("1g.10gb").to_string(), Some("Spread")).unwrap();
    let pod = PodRequest { needs: vec![claim], ..Default::default() };
    let places: BTreeSet<_> =
        (0..6).map(|_| cluster.take(&pod)).map(|placement| (gpus(&placement), placement.node)).collect();
    assert_eq!(places.len(), 6);
}

#[test]
fn first_available_prefers_another_node_to_a_later_entry() {
    let mut cluster = Cluster::h100s(2, 2);
    cluster.occupy("n0", &[0], Part::Whole);
    let entry = |name, count| json!({"name": name, "deviceClassName": CLASS_GPU, "count": count});
    let devices = json!({"requests": [{"name": "gpu", "firstAvailable": [entry("two", 2), entry("one", 1)]}]});
    assert_eq!(
        [(); 2].map(|()| cluster.run(&devices)).map(|placement| (placement.picks.len(), placement.node)),
        [(2, "n1".into()), (1, "n0".into())]
    );
}

#[test]
fn an_alternative_that_matches_nothing_is_not_what_the_pod_needs() {
    let selectors = json!([{"cel": {"expression": one_of("productName", &["other"])}}]);
    let one = json!({"name": "one", "deviceClassName": CLASS_GPU, "selectors": selectors});
    let many = json!({"name": "many", "deviceClassName": CLASS_GPU, "count": 16});
    let refusal = Cluster::h100s(1, 8).refusal(&json!({"requests": [{"name": "gpu", "firstAvailable": [one, many]}]}));
    assert!(refusal.to_string().contains("8 matching GPUs, but the pod needs 16"), "{refusal}");
}

/// Gives each node its zone's penalty, and counts how many it is asked about.
struct ByZone {
    penalties: [Option<i32>; 3],
    asked: Cell<usize>,
}

impl NodeFilter for ByZone {
    fn penalty(&self, node: &Node) -> Option<i32> {
        self.asked.set(self.asked.get() + 1);
        self.least_penalty_in(node.facts.labels.get(ZONE_LABEL).map(String::as_str))
    }

    fn least_penalty_in(&self, zone: Option<&str>) -> Option<i32> {
        self.penalties[zone?.parse::<usize>().expect("a number")]
    }
}

#[test]
fn the_filter_is_not_asked_about_nodes_that_their_zone_rules_out() {
    let mut cluster = Cluster::h100s(30, 2);
    for number in 0..30 {
        cluster.allocator.fleet.update(&format!("n{number}"), |node| {
            node.facts.labels.insert(ZONE_LABEL.into(), (number / 10).to_string());
        });
    }
    let pod = cluster.pod_with(&whole(1));
    for (penalties, best) in [([None, None, Some(0)], "n20"), ([Some(9), Some(5), Some(7)], "n10")] {
        let filter = ByZone { penalties, asked: Cell::new(0) };
        let choice = tessera_allocator::budget::unlimited(|budget| cluster.allocator.choose(&pod, &filter, budget));
        assert!(matches!(choice, Choice::Placed(placement) if placement.node == best));
        assert_eq!(filter.asked.get(), 1);
    }
}

#[test]
fn a_selector_on_the_uuid_tells_equal_nodes_apart() {
    let placement = Cluster::h100s(3, 4).run(&request(CLASS_GPU, 1, &[&one_of("uuid", &["GPU-n2-3"])]));
    assert_eq!((gpus(&placement), placement.node), (vec![3], "n2".into()));
}

#[test]
fn affinity_and_taints_are_honoured() {
    let mut cluster = Cluster::h100s(3, 1);
    let taint = serde_json::from_value(json!({"key": "k", "effect": "NoSchedule"})).unwrap();
    cluster.allocator.fleet.update("n0", |node| node.facts.taints.push(taint));
    let term = json!({"matchExpressions": [{"key": "name", "operator": "In", "values": ["n2"]}]});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}});
    let rules = NodeRules::of_pod(&serde_json::from_value(json!({"containers": [], "affinity": affinity})).unwrap());
    let pod = PodRequest { rules: Arc::new(rules), ..cluster.pod_with(&whole(1)) };
    assert_eq!([(); 2].map(|()| cluster.take(&pod).node), ["n2", "n1"]);
    assert!(cluster.allocator.place(&pod, &[]).is_none());
}

#[test]
fn reserved_gpus_are_the_nearest_to_free_and_go_only_to_their_pod() {
    let mut cluster = Cluster::h100s(2, 4);
    cluster.occupy("n0", &[0, 1, 2, 3], Part::Whole);
    cluster.occupy("n1", &[0, 2, 3], Part::Whole);
    let large = cluster.pod_with(&whole(2));
    let small = cluster.pod_with(&whole(1));
    let reservation = cluster.allocator.choose_saving(&large, &[]).unwrap();
    assert_eq!((reservation.node.as_str(), reservation.members().count(), reservation.gpus & 0b10), ("n1", 2, 0b10));
    cluster.allocator.fleet.update("n1", |node| node.saved = reservation.gpus);
    assert_eq!(cluster.refusal(&whole(1)).reason, Reason::Saved);
    assert!(
        cluster.allocator.place_on("n1", &small, PlacementOptions { saved_gpus: true, resources: false }).is_some()
    );
}

#[test]
fn seven_obstacles_have_seven_explanations() {
    let with = |change: &dyn Fn(&mut Cluster), devices: Value| {
        let mut cluster = Cluster::h100s(1, 2);
        change(&mut cluster);
        cluster.refusal(&devices)
    };
    let mut unhealthy = h100_node("n0", 2);
    unhealthy.gpus[1].unhealthy = Some("XID 79".into());
    let misspelled = request(CLASS_GPU, 1, &[&one_of("productname", &["x"])]);
    let small = Part::Slice { profile: 19, start: 0 };
    let no_cpu =
        |cluster: &mut Cluster| cluster.allocator.fleet.update("n0", |node| node.requested.cpu_millis = 191_000);
    for (refusal, reason, helps, words) in [
        (Cluster::of([]).refusal(&whole(1)), Reason::NoDevices, false, "No node publishes GPUs"),
        (with(&|_| (), misspelled), Reason::SelectorFailed, false, "productName"),
        (with(&|_| (), whole(3)), Reason::TooLarge, false, "2 matching GPUs, but the pod needs 3"),
        (with(&|_| (), share(json!({"memory": "100Gi"}), &[])), Reason::TooLarge, false, "100Gi"),
        (
            with(&|cluster| cluster.occupy("n0", &[0, 1], Part::Whole), whole(1)),
            Reason::Busy,
            true,
            "0 of the 1 free GPUs",
        ),
        (Cluster::of([unhealthy]).refusal(&whole(2)), Reason::Unhealthy, false, "XID 79"),
        (with(&|cluster| cluster.occupy("n0", &[0, 1], small), whole(1)), Reason::Fragmented, true, "1.71 GPUs' worth"),
        (with(&no_cpu, whole(1)), Reason::NoCpuOrMemory, true, "1 of the 2 CPUs"),
    ] {
        assert_eq!((refusal.reason, refusal.waiting_helps), (reason, helps), "{refusal}");
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn the_search_tells_impossible_from_gave_up() {
    let slices = |count: usize, profile: &str| {
        let one = &slice(profile)["requests"][0]["exactly"];
        json!({"requests": Vec::from_iter((0..count).map(|index| json!({"name": format!("r{index}"), "exactly": one})))})
    };
    // Counting settles the first. The second is impossible too, but only by the geometry of 17 separate requests.
    assert_eq!(Cluster::h100s(1, 4).refusal(&slices(29, "1g.10gb")).reason, Reason::TooLarge);
    assert_eq!(Cluster::h100s(1, 4).refusal(&slices(17, "1g.20gb")).reason, Reason::GaveUp);
}
