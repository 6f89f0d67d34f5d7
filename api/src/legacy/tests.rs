use k8s_openapi::api::core::v1::PodSpec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn spec(inits: &[Value], apps: &[Value]) -> PodSpec {
    let container = |limits: &Value| {
        let named = limits.as_object().unwrap().iter().filter(|(name, _)| *name != "sidecar");
        let named = Value::from_iter(
            named.map(|(name, amount)| (format!("{PREFIX}{name}"), amount.to_string().replace('"', ""))),
        );
        let restart_policy = if limits["sidecar"] == true { Some("Always") } else { None };
        json!({"name": "c", "resources": {"limits": named}, "restartPolicy": restart_policy})
    };
    let inits = Value::from_iter(inits.iter().map(container));
    let apps = Value::from_iter(apps.iter().map(container));
    serde_json::from_value(json!({"initContainers": inits, "containers": apps})).unwrap()
}

fn templates(inits: &[Value], apps: &[Value]) -> Result<Vec<String>, String> {
    let plan = plan("spec", &spec(inits, apps), 4).map_err(|error| error.to_string())?;
    Ok(plan.claims.iter().map(|ask| ask.template_name().replace(TEMPLATE, "")).collect())
}

#[test]
fn each_old_name_has_its_claim() {
    for (limits, expected) in [
        (json!({"gpu": 2}), &["gpu.x2"][..]),
        (json!({"gpu": 0, "gpumem": 100}), &[]),
        (json!({"mig-1g.10gb": 3, "mig-1G.10GB.me": 1}), &["mig-1g.10gb.x3", "mig-1g.10gb.me.x1"]),
        (json!({"mig-1g.10gb.shared": 1}), &["mig-1g.10gb.x1"]),
        (json!({"gpu.shared": 1}), &["replica-4.x1"]),
        (json!({"gpu": 1, "gpumem": "3k", "gpucores": 30, "priority": 1}), &["share-3000mi-30.x1"]),
        (json!({"gpumem-percentage": 25}), &["share-25percent-0.x1"]),
        (json!({"gpu": 2, "gpucores": 50}), &["share-100percent-50.x2"]),
    ] {
        assert_eq!(templates(&[], &[limits]).unwrap(), expected);
    }
}

#[test]
fn bad_amounts_name_the_field_and_the_fix() {
    let error = |limits| templates(&[], &[json!({}), limits]).unwrap_err();
    assert_eq!(
        error(json!({"gpumem": "4Gi"})),
        "spec.containers[1].resources.limits[nvidia.com/gpumem]: 4Gi is not allowed; use a whole number of MiB, up to 1048576"
    );
    assert!(error(json!({"gpu": "500m"})).contains("whole number of GPUs"));
    assert!(error(json!({"mig-small": 1})).contains("not a MIG profile"));
}

#[test]
fn a_percentage_counts_against_a_quota_on_memory() {
    let plan =
        plan("spec", &spec(&[], &[json!({"gpu": 2, "gpumem": 100}), json!({"gpumem-percentage": 50})]), 4).unwrap();
    assert_eq!([MEMORY, GPU].map(|name| amount_of(&plan.amounts(), name, || 8000)), [4200, 3]);
}

#[test]
fn an_init_container_reuses_a_share_of_a_container_that_follows() {
    let mib = |mib: u32| json!({"gpumem": mib});
    for (inits, app, expected) in [
        (vec![mib(1000)], mib(4000), &["share-4000mi-0.x1"][..]),
        (vec![mib(8000)], mib(4000), &["share-8000mi-0.x1"]),
        (vec![mib(8000), mib(100), mib(6000)], json!({"gpumem": 4000, "gpucores": 30}), &["share-8000mi-30.x1"]),
        (vec![mib(1000), mib(2000), mib(500)], json!({}), &["share-2000mi-0.x1"]),
        (vec![mib(1000)], json!({"gpu": 1}), &["gpu.x1"]),
        (
            vec![json!({"gpumem": 1000, "sidecar": true}), mib(8000)],
            mib(4000),
            &["share-1000mi-0.x1", "share-8000mi-0.x1"],
        ),
        (vec![json!({"gpumem-percentage": 50})], mib(4000), &["share-4000mi-0.x1", "share-50percent-0.x1"]),
    ] {
        assert_eq!(templates(&inits, &[app]).unwrap(), expected, "{inits:?}");
    }
}

#[test]
fn the_share_that_grows_is_the_one_that_grows_least() {
    let apps = [json!({"gpumem": 2000}), json!({"gpumem": 40000})];
    assert_eq!(templates(&[json!({"gpumem": 50000})], &apps).unwrap(), ["share-2000mi-0.x1", "share-50000mi-0.x1"]);
}

#[test]
fn a_limit_range_is_checked_before_its_names_are_set_to_zero() {
    let pod = spec(&[json!({"gpu": 1, "sidecar": true}), json!({"gpu": 2})], &[json!({"gpu": 1})]);
    let check = |kind: &str, bound: &str, amount: &str| {
        let range =
            json!({"metadata": {"name": "r"}, "spec": {"limits": [{"type": kind, bound: {GPU: amount, "cpu": "1"}}]}});
        check_limit_ranges(&pod, &[serde_json::from_value(range).unwrap()]).map_err(|error| error.to_string())
    };
    for (kind, bound, amount) in [("Container", "max", "2"), ("Pod", "max", "3"), ("Container", "min", "0")] {
        assert_eq!(check(kind, bound, amount), Ok([GPU.to_owned()].into()));
    }
    assert!(check("Container", "max", "1").unwrap_err().starts_with("spec.initContainers[1].resources.limits"));
    assert!(check("Pod", "max", "2").unwrap_err().contains("for a Pod, not 3"));
    assert!(check("Container", "min", "1").unwrap_err().contains("taken out"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn containers_get_what_the_kubelet_gave(
        inits in prop::collection::vec((0..5u32, any::<bool>()), 0..4),
        apps in prop::collection::vec(0..5u32, 1..4),
    ) {
        let init_limits = Vec::from_iter(inits.iter().map(|(count, sidecar)| json!({"gpu": count, "sidecar": sidecar})));
        let app_limits = Vec::from_iter(apps.iter().map(|count| json!({"gpu": count})));
        let plan = plan("spec", &spec(&init_limits, &app_limits), 4).unwrap();
        let mut running = Vec::new();
        let mut peak = 0;
        for ((count, stays), claims) in inits.iter().copied().chain(apps.iter().map(|&count| (count, true))).zip(&plan.users) {
            let size = |claims: &[usize]| claims.iter().map(|&claim| plan.claims[claim].count).sum::<u32>();
            prop_assert_eq!(size(claims), count);
            prop_assert!(claims.iter().all(|claim| !running.contains(claim)), "two running containers have one GPU");
            peak = peak.max(size(&running) + count);
            if stays {
                running.extend(claims);
            }
        }
        prop_assert_eq!(plan.amounts().get(GPU).copied().unwrap_or(0), i64::from(peak));
    }

    #[test]
    fn a_template_name_has_one_spelling(name in "(gpu|mig-[0-9]g.[0-9]gb|replica-[0-9]{1,2}|share-[0-9]{1,3}(mi|percent)-[0-9]{1,3})\\.x[0-9]{1,2}") {
        let name = format!("{TEMPLATE}{name}");
        prop_assert!(Ask::of_template(&name).is_none_or(|ask| ask.template_name() == name && ask.count > 0));
    }
}
