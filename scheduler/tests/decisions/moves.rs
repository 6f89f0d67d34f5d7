//! Defragmentation: evictions in which every victim fits elsewhere.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};
use tessera_allocator::requests::whole;
use tessera_api::names::ANNOTATION_MOVABLE;
use tessera_scheduler::{Defragmentation, Moves, ReservationRecord, Settings};

use crate::disruption_budgets::allowing;
use crate::harness::{Cluster, NAMESPACE, NOBODY, OWN_NAMESPACE, parse};
use crate::objects::*;

fn movable() -> Value {
    merged([annotated(ANNOTATION_MOVABLE, "true"), replica("Deployment", "1")])
}

/// Nodes `a` and `b` have four GPUs each. Two pods of one GPU run on `a`, and one on `b`.
fn scattered(moves: Moves, parts: &[Value]) -> Cluster {
    let mut settings = Settings::new(OWN_NAMESPACE);
    settings.moves = moves;
    let mut cluster = Cluster::with_settings(&["a", "b"], 4, settings);
    for (name, node) in [("x", "a"), ("y", "a"), ("z", "b")] {
        assert_eq!(cluster.start(name, whole(1), &[parts, &[preferring_node(node)]].concat()), node);
    }
    cluster
}

#[test]
fn the_fewest_movable_pods_make_way_and_start_elsewhere() {
    let mut cluster = scattered(Moves::Movable, &[movable()]);
    cluster.submit("large", whole(4), &[]);
    cluster.settle();
    assert_eq!(cluster.evicted(), ["z"]);
    assert!(cluster.last_message("z").contains("it is movable and fits elsewhere"));
    cluster.submit("replacement", whole(1), &[movable(), preferring_node("b")]);
    assert_eq!(cluster.settle(), ["replacement@a"]);
    cluster.finish("z");
    assert_eq!(cluster.settle(), ["large@b"]);
}

#[test]
fn a_pod_stays_unless_it_agrees_comes_back_and_fits_elsewhere() {
    for parts in [
        vec![replica("Deployment", "1")],
        vec![annotated(ANNOTATION_MOVABLE, "true")],
        vec![movable(), priority(1)],
        vec![movable(), cpus("4")],
    ] {
        let mut cluster = scattered(Moves::Movable, &parts);
        cluster.submit("large", whole(4), &[]);
        cluster.run(20);
        assert_eq!(cluster.evicted(), NOBODY, "{parts:?}");
    }
}

fn defragment(cluster: Cluster, gpus: u32) -> Defragmentation {
    let named = json!({"metadata": {"name": "one", "namespace": NAMESPACE, "uid": "one"}});
    let pod = spec(
        json!({"containers": [{"name": "main"}], "resourceClaims": [{"name": "gpu", "resourceClaimName": "one"}]}),
    );
    let claim = parse(merged([named.clone(), spec(json!({"devices": whole(gpus)}))]));
    cluster.scheduler.defragment(&parse(merged([named, pod])), &[claim], cluster.now)
}

#[test]
fn an_administrator_is_shown_the_moves_for_a_request() {
    let owned = || scattered(Moves::All, &[replica("Deployment", "1"), priority(5)]);
    for (gpus, expected) in [(3, vec![]), (4, vec![("z".to_owned(), "a".to_owned())])] {
        let Defragmentation::Possible(placement, moves) = defragment(owned(), gpus) else {
            panic!("no moves free {gpus}")
        };
        assert_eq!(placement.node, "b");
        assert_eq!(
            Vec::from_iter(moves.into_iter().map(|planned| (planned.pod.key.name().to_owned(), planned.to))),
            expected
        );
    }
    assert!(matches!(defragment(owned(), 5), Defragmentation::Impossible(_)));
    let objecting = scattered(Moves::All, &[replica("Deployment", "1"), annotated(ANNOTATION_MOVABLE, "false")]);
    assert!(matches!(defragment(objecting, 4), Defragmentation::Impossible(_)));
    assert!(matches!(defragment(scattered(Moves::All, &[replica("Job", "1")]), 4), Defragmentation::Impossible(_)));
    let mut protected = owned();
    protected.put::<PodDisruptionBudget>("web", allowing(0));
    assert!(matches!(defragment(protected, 4), Defragmentation::Protected));
}

#[test]
fn gpus_that_an_administrator_reserves_are_kept_from_all_until_the_record_expires() {
    let mut cluster = Cluster::new(&["a"], 1);
    let record = ReservationRecord::by_hand("defrag".into(), "a".into(), vec![GPU_0.into()], 20);
    cluster.put::<Lease>(&format!("{OWN_NAMESPACE}/defrag"), json!(record.lease()));
    cluster.run(2);
    cluster.submit("p", whole(1), &[priority(1_000_000)]);
    assert_eq!(cluster.run(10), NOBODY);
    assert_eq!(cluster.run(15), ["p@a"]);
    assert!(cluster.all::<Lease>().is_empty());
}
