use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::OpaqueDeviceConfiguration;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::runtime::RawExtension;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::device_id::{Part, Share, Strategy as Way};

fn share(mut fields: Value) -> Value {
    fields["apiVersion"] = json!("tessera.dev/v1alpha1");
    fields["kind"] = json!("GpuShare");
    fields
}

fn gpu(sharing: Value) -> Value {
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing})
}

fn configs(class: &[Value], claim: &[Value]) -> Configs {
    let mut configs = Configs::default();
    let of_class = class.iter().map(|parameters| (true, parameters));
    let of_claim = claim.iter().map(|parameters| (false, parameters));
    for (from_class, parameters) in of_class.chain(of_claim) {
        let parameters = RawExtension(parameters.clone());
        let opaque = OpaqueDeviceConfiguration { driver: crate::names::DRIVER.into(), parameters };
        configs.add("config".into(), from_class, &["gpu".into()], Some(&opaque)).unwrap();
    }
    configs
}

#[test]
fn errors_name_the_field_and_the_fix() {
    for (parameters, expected) in [
        (json!([]), "p: [] is not allowed; use a map of fields"),
        (json!({"kind": "GpuShare"}), "p.apiVersion: missing; set it to tessera.dev/v1alpha1"),
        (share(json!({"memroy": "1Gi"})), "p.memroy: unknown field; remove it or use one of apiVersion, kind, memory"),
        (share(json!({"memory": 10240})), "p.memory: 10240 is not allowed; use a quantity of at least 1Mi"),
        (share(json!({"memory": "120%"})), "p.memory: \"120%\" is not allowed"),
        (share(json!({"memory": "4Pi"})), "p.memory: 4Pi is too large; use no more than a GPU has"),
        (share(json!({"memory": "8Ei"})), "p.memory: 8Ei is too large"),
        (share(json!({"memory": "-8Ei"})), "p.memory: \"-8Ei\" is not allowed; use a quantity of at least 1Mi"),
        (share(json!({"compute": 50.5})), "p.compute: 50.5 is not allowed; use a whole number"),
        (share(json!({"compute": 0})), "p.compute: 0 is not allowed; use a whole number from 1 to 100"),
        (gpu(json!({"strategy": "MSP"})), "p.sharing.strategy: \"MSP\" is not allowed; use one of MPS, TimeSlicing"),
        (gpu(json!({"strategy": "TimeSlicing", "mpsConfig": {}})), "p.sharing.mpsConfig: does not go with strategy"),
    ] {
        let message = parse("p", &parameters).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn letter_case_and_spaces_do_not_matter() {
    let loose = json!({"apiversion": "tessera.dev/v1alpha1", "Kind": "gpushare", "Memory": " 25 %", "strategy": "mps"});
    assert_eq!(parse("p", &loose), parse("p", &share(json!({"memory": "25%", "strategy": "MPS"}))));
    assert!(parse("p", &loose).is_ok());
}

#[test]
fn a_whole_number_may_be_written_as_a_float() {
    let expected = Config::Share(GpuShare { compute: Some(50), ..Default::default() });
    assert_eq!(parse("p", &share(json!({"compute": 50.0}))), Ok(expected));
}

#[test]
fn a_class_is_the_default_and_the_ceiling_of_a_share() {
    let class = [share(json!({"memory": "50%", "compute": 50}))];
    let granted = |claim: Value| configs(&class, &[share(claim)]).share("gpu", &BTreeMap::new())?.on(80_000);
    assert_eq!(granted(json!({})), Ok(Share { strategy: Way::Mps, memory_mib: 40_000, compute: 50 }));
    assert_eq!(granted(json!({"memory": "1Gi"})).unwrap().memory_mib, 1024);
    assert_eq!(granted(json!({"memory": "60Gi"})).unwrap_err().field, "GpuShare.memory");
    assert_eq!(granted(json!({"compute": 51})).unwrap_err().field, "GpuShare.compute");
    assert_eq!(granted(json!({"strategy": "TimeSlicing"})).unwrap_err().field, "GpuShare.strategy");
}

#[test]
fn a_claim_has_the_last_word_on_a_view() {
    let view = |class: Value, claim: Value| configs(&[share(class)], &[share(claim)]).view("gpu");
    assert_eq!(view(json!({}), json!({"memory": "1Gi"})), Ok(None));
    assert_eq!(view(json!({"view": true}), json!({})), Ok(Some(true)));
    assert_eq!(view(json!({"view": true}), json!({"View": false})), Ok(Some(false)));
    assert_eq!(parse("p", &share(json!({"view": "small"}))).unwrap_err().field, "p.view");
}

#[test]
fn capacity_requests_size_a_share() {
    let capacity = [("memory".into(), Quantity("2Gi".into())), ("compute".into(), Quantity("10".into()))].into();
    let granted = Configs::default().share("gpu", &capacity).unwrap().on(80_000);
    assert_eq!(granted, Ok(Share { strategy: Way::Mps, memory_mib: 2048, compute: 10 }));
}

#[test]
fn a_claim_cannot_lift_or_discard_the_mps_limits_of_its_class() {
    let mps = |threads: u32, memory: &str| {
        let limits = json!({"defaultActiveThreadPercentage": threads, "defaultPinnedDeviceMemoryLimit": memory});
        gpu(json!({"strategy": "MPS", "mpsConfig": limits}))
    };
    let limits = |claim: Value| match configs(&[mps(50, "4Gi")], &[claim]).sharing("gpu", Part::Whole) {
        Ok(Some((_, Sharing::Mps(limits)))) => (limits.thread_limit(), limits.memory_limit(0, "GPU-a")),
        other => panic!("{other:?}"),
    };
    assert_eq!(limits(mps(100, "1Gi")), (Some(50), Some(1024)));
    assert_eq!(limits(gpu(json!({"strategy": "TimeSlicing"}))), (Some(50), Some(4096)));
    assert_eq!(limits(gpu(Value::Null)), (Some(50), Some(4096)));
}

#[test]
fn a_config_that_names_a_request_must_suit_its_device() {
    let error = configs(&[], &[share(json!({"memory": "1Gi"}))]).sharing("gpu", Part::Whole).unwrap_err();
    assert!(error.problem.contains("selects a whole GPU"), "{error}");
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = "(MPS|TimeSlicing|Long|[0-9.e-]{1,12}(Gi|%|)|\\PC{0,70})".prop_map(Value::from);
    let key =
        "(memory|compute|strategy|sharing|mpsConfig|timeSlicingConfig|interval|defaultPerDevicePinnedMemoryLimit)";
    prop_oneof![text, any::<i64>().prop_map(Value::from), Just(Value::Null)]
        .prop_recursive(3, 12, 3, move |inner| prop::collection::btree_map(key, inner, 0..3).prop_map(|map| json!(map)))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn any_input_parses_or_names_a_field(value in any_json()) {
        for parameters in [gpu(value.clone()), share(json!({"memory": value.clone()})), value] {
            if let Err(error) = parse("p", &parameters) {
                prop_assert!(error.field.starts_with('p') && error.problem.len() < 300, "{error}");
            }
        }
    }
}
