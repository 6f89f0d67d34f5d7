//! The webhook's verdicts, and the holds and holders that keep a device from being given twice.

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::json;
use tessera_allocator::requests::whole;
use tessera_api::fixtures::h100_node;
use tessera_api::names::{ANNOTATION_MODEL, DRIVER};
use tessera_scheduler::Force::{Advisory, Binding};
use tessera_scheduler::Writer::{Other, Tessera};
use tessera_scheduler::{Effect, GpuKey, Holder};

use crate::harness::{Cluster, NOBODY};
use crate::objects::*;

const FIRST: (&str, &str) = ("a", GPU_0);

#[test]
fn an_approval_holds_the_device_until_a_later_version_settles_it() {
    let mut cluster = Cluster::new(&["a"], 1);
    assert_eq!(cluster.review("dry-run", FIRST, Other, Advisory), Ok(()));
    assert_eq!(cluster.review("theirs", FIRST, Other, Binding), Ok(()));
    assert_eq!(cluster.review("second", FIRST, Other, Binding), Err(format!("{GPU_0} on a is taken")));
    cluster.submit("ours", whole(1), &[]);
    assert_eq!(cluster.settle(), NOBODY);
    assert!(matches!(&cluster.plan(20)[..], [Effect::Fence(claim)] if claim.key.name() == "theirs"));
    cluster.put::<ResourceClaim>("theirs", json!({}));
    assert_eq!(cluster.settle(), ["ours@a"]);
}

#[test]
fn a_deposed_leader_does_not_keep_an_approval_for_good() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.create_claim("theirs", whole(1));
    cluster.create_claim("next", whole(1));
    assert_eq!(cluster.review("theirs", FIRST, Other, Binding), Ok(()));
    cluster.scheduler.stand_down();
    assert!(cluster.review("next", FIRST, Other, Advisory).is_err());
    cluster.run(4);
    cluster.scheduler.follow(cluster.now);
    assert_eq!(cluster.review("next", FIRST, Other, Advisory), Ok(()));
}

#[test]
fn a_leader_that_comes_back_after_an_outage_still_knows_what_it_approved() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.create_claim("theirs", whole(1));
    assert_eq!(cluster.review("theirs", FIRST, Other, Binding), Ok(()));
    cluster.scheduler.stand_down();
    cluster.submit("ours", whole(1), &[]);
    cluster.run(30);
    cluster.scheduler.lead(cluster.now);
    assert_eq!(cluster.run(2), NOBODY);
    assert!(cluster.performed.iter().any(|effect| matches!(effect, Effect::Fence(_))));
}

#[test]
fn a_deposed_leaders_write_is_refused() {
    let mut cluster = Cluster::new(&["a"], 1);
    assert!(cluster.review("stale", FIRST, Tessera, Binding).is_err());
    cluster.submit("planned", whole(1), &[]);
    cluster.plan(0);
    assert_eq!(cluster.review("planned", FIRST, Tessera, Binding), Ok(()));
    assert!(cluster.review("planned", FIRST, Tessera, Advisory).is_err());
    assert!(cluster.review("planned", FIRST, Other, Binding).is_err());
    cluster.scheduler.stand_down();
    assert!(cluster.review("planned", FIRST, Tessera, Binding).is_err());
}

#[test]
fn a_planned_write_is_not_confirmed_once_another_has_its_gpu() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("planned", small_share(), &[]);
    let effects = cluster.plan(0);
    let [Effect::Serve(serve)] = &effects[..] else { panic!("{effects:?}") };
    assert_eq!(cluster.scheduler.admission().confirm(&serve.writes[0]), Ok(()));
    let results = json!([{"request": "gpu", "driver": DRIVER, "pool": "a", "device": GPU_0}]);
    cluster.put::<ResourceClaim>("theirs", json!({"status": {"allocation": {"devices": {"results": results}}}}));
    assert!(cluster.scheduler.admission().confirm(&serve.writes[0]).unwrap_err().ends_with("is taken"));
}

#[test]
fn a_standby_plans_nothing() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.scheduler.stand_down();
    cluster.submit("p", whole(1), &[]);
    assert_eq!(cluster.review("theirs", FIRST, Other, Advisory), Ok(()));
    assert!(cluster.plan(60).is_empty());
    assert_eq!(cluster.turns, 0);
    cluster.scheduler.lead(cluster.now);
    assert_eq!(cluster.settle(), ["p@a"]);
}

#[test]
fn a_review_gives_no_turn_and_denies_a_write_that_would_pass_the_queue() {
    let mut cluster = Cluster::new(&["a"], 2);
    cluster.submit("ahead", whole(1), &[priority(9)]);
    cluster.scheduler.reconcile(cluster.now);
    let verdict = cluster.review("theirs", ("a", GPU_1), Other, Binding);
    assert!(verdict.unwrap_err().contains("has yet to look"));
    assert!(cluster.scheduler.take_effects().is_empty());
    assert_eq!(cluster.settle(), ["ahead@a"]);
    assert_eq!(cluster.review("theirs", ("a", GPU_1), Other, Binding), Ok(()));
}

#[test]
fn kube_scheduler_cannot_take_a_freed_gpu_before_the_pod_that_is_ahead() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.start("running", whole(1), &[]);
    cluster.submit("ahead", whole(1), &[]);
    cluster.submit("behind", whole(1), &[]);
    cluster.settle();
    cluster.finish("running");
    assert!(cluster.review("behind", FIRST, Other, Binding).is_err());
    assert_eq!(cluster.settle(), ["ahead@a"]);
}

#[test]
fn kube_scheduler_cannot_give_a_pod_a_model_that_it_rules_out() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("p", whole(1), &[annotated(ANNOTATION_MODEL, "t4")]);
    assert_eq!(cluster.settle(), NOBODY);
    assert!(cluster.review("p", FIRST, Other, Binding).unwrap_err().contains("the pod asks for t4"));
}

#[test]
fn a_share_or_a_slice_needs_a_holder_until_it_ends() {
    for devices in [small_share(), small_slice()] {
        let mut cluster = Cluster::new(&["a"], 1);
        let gpu = GpuKey::new("a", GPU_0);
        cluster.start("p", devices, &[]);
        assert_eq!(cluster.serves("p")[0].holders, std::slice::from_ref(&gpu));
        assert_eq!(cluster.scheduler.holder(&gpu), Holder::Allocated);
        cluster.finish("p");
        assert!(matches!(&cluster.plan(0)[..], [Effect::SyncHolder(synced)] if *synced == gpu));
        assert!(!cluster.scheduler.needs_holder(&gpu));
    }
}

#[test]
fn a_pod_whose_own_claim_lacks_its_model_keeps_its_gate_until_that_model_is_there() {
    let mut cluster = Cluster::new(&["a"], 1);
    cluster.submit("p", whole(1), &[annotated(ANNOTATION_MODEL, "t4")]);
    assert_eq!(cluster.run(120), NOBODY);
    assert!(cluster.is_gated("p"));
    assert!(cluster.last_message("p").contains("kube-scheduler does not know its tessera.dev/gpu-model"));
    let mut status = h100_node("b", 1);
    status.gpus[0].product_name = "Tesla T4".into();
    cluster.add_gpu_node("b", &status);
    assert_eq!(cluster.settle(), ["p@b"]);
    assert!(!cluster.is_gated("p"));
}
