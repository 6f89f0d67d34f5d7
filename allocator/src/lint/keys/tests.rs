use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn found(object: &Value) -> Vec<String> {
    keys(object).iter().map(|finding| format!("{:?} {finding}", finding.level)).collect()
}

fn of_kind(kind: &str, map: &str, name: &str, value: impl Into<Value>) -> Value {
    json!({"kind": kind, "metadata": {map: {name: value.into()}}})
}

fn pod(map: &str, name: &str, value: impl Into<Value>) -> Value {
    let mut pod = of_kind("Pod", map, name, value);
    pod["spec"] = json!({"containers": [{"name": "main"}]});
    pod
}

fn assert_one(object: &Value, start: &str, words: &str) {
    let found = found(object);
    assert!(matches!(&found[..], [one] if one.starts_with(start) && one.contains(words)), "{object}: {found:?}");
}

#[test]
fn keys_in_their_place_pass() {
    let mut translated = pod(ANNOTATIONS, "tessera.dev/placement", "spread");
    translated["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpumem": 10240}});
    let unknown_template = json!({"metadata": {"annotations": {"tessera.dev/gpu": "1"}}});
    for object in [
        translated,
        pod(ANNOTATIONS, "tessera.dev/gpu", "2"),
        pod(ANNOTATIONS, "example.com/gpu", 2),
        pod(LABELS, "tessera.dev/placeholder", "true"),
        of_kind("Namespace", LABELS, "tessera.dev/translate", "true"),
        of_kind("ResourceClaim", ANNOTATIONS, "tessera.dev/holder", "node-1"),
        of_kind("ResourceClaimTemplate", LABELS, "tessera.dev/check", "false"),
        of_kind("Event", ANNOTATIONS, "tessera.dev/obstacle", "Busy"),
        of_kind("Lease", ANNOTATIONS, "tessera.dev/reservation", "{}"),
        of_kind("Node", LABELS, "tessera.dev/hollow", "true"),
        json!({"kind": "Workflow", "spec": {"templates": [unknown_template]}}),
    ] {
        assert_eq!(found(&object), [""; 0]);
    }
}

#[test]
fn the_keys_of_lending_are_checked() {
    let with_gpu = |name, value| {
        let mut pod = pod(ANNOTATIONS, name, value);
        pod["metadata"][ANNOTATIONS][ANNOTATION_GPU] = "1".into();
        pod
    };
    for object in [
        with_gpu(ANNOTATION_SUSPEND_AFTER, "5m"),
        with_gpu(ANNOTATION_OPPORTUNISTIC, "Suspend"),
        of_kind("Namespace", ANNOTATIONS, ANNOTATION_SUSPEND_AFTER, "never"),
        of_kind("Namespace", LABELS, "tessera.dev/allow-opportunistic", "true"),
    ] {
        assert_eq!(found(&object), [""; 0]);
    }
    assert_one(&with_gpu(ANNOTATION_SUSPEND_AFTER, "300"), "Error", "\"5m\"");
    assert_one(&with_gpu(ANNOTATION_OPPORTUNISTIC, "true"), "Error", "\"suspend\" or \"evict\"");
    assert_one(&pod(ANNOTATIONS, ANNOTATION_SUSPEND_AFTER, "5m"), "Warning", "asks for no GPU");
    assert_one(&of_kind("Namespace", LABELS, "tessera.dev/allow-opportunistic", "yes"), "Error", "\"true\"");
    assert_one(&of_kind("Namespace", ANNOTATIONS, "tessera.dev/allow-opportunistic", "true"), "Warning", "labels");
}

#[test]
fn the_keys_of_gangs_are_checked_against_their_pod() {
    for (map, name, value, start, words) in [
        (ANNOTATIONS, "tessera.dev/gang-size", "4", "Error", "the same label tessera.dev/gang"),
        (ANNOTATIONS, "tessera.dev/gang-size", "four", "Error", "from 1 to 4096"),
        (ANNOTATIONS, "tessera.dev/gangsize", "4", "Warning", "did you mean tessera.dev/gang-size?"),
        (LABELS, "tessera.dev/gang-size", "4", "Warning", "move it to metadata.annotations"),
        (LABELS, "tessera.dev/gang", "train", "Warning", "it starts alone"),
        (ANNOTATIONS, "tessera.dev/same", "zone", "Warning", "is in no gang"),
        (ANNOTATIONS, "tessera.dev/movable", "True", "Warning", "nothing would make this pod again"),
    ] {
        assert_one(&pod(map, name, value), start, words);
    }
}

#[test]
fn a_misspelt_key_is_a_warning_with_the_right_one() {
    for (name, words) in [
        ("tessera.dev/gpus", "mean tessera.dev/gpu?"),
        ("tessera.dev/containers", "mean tessera.dev/container?"),
        ("tessera.dev/model", "mean tessera.dev/gpu-model?"),
        ("tessera.dev/gpuModel", "mean tessera.dev/gpu-model?"),
        ("Tessera.dev/GPU", "write tessera.dev/gpu"),
        ("tessera.io/gpu", "mean tessera.dev/gpu?"),
        ("tessera.dev/cuda", "mean tessera.dev/cuda-version?"),
        ("tessera.dev/colour-scheme", "use one of gpu, container"),
    ] {
        assert_one(&pod(ANNOTATIONS, name, "1"), "Warning metadata.annotations[", words);
    }
}

#[test]
fn a_misplaced_key_is_a_warning_with_the_right_place() {
    let template = json!({"spec": {"containers": []}});
    let mut deployment = of_kind("Deployment", LABELS, "tessera.dev/gpu", "1");
    deployment["spec"] = json!({"template": template});
    let job = json!({"metadata": {"annotations": {"tessera.dev/gpu": "1"}}, "spec": {"template": template}});
    let mut claims = of_kind("ResourceClaimTemplate", ANNOTATIONS, "tessera.dev/placement", "pack");
    claims["spec"] = json!({"spec": {}});
    for (object, words) in [
        (pod(LABELS, "tessera.dev/gpu", "1"), "move it to metadata.annotations"),
        (deployment, "move it to spec.template.metadata.annotations"),
        (json!({"kind": "CronJob", "spec": {"jobTemplate": job}}), "to spec.jobTemplate.spec.template.metadata"),
        (claims, "move it to spec.metadata.annotations"),
        (of_kind("ResourceClaim", ANNOTATIONS, "tessera.dev/gpu-model", "l4"), "annotations of a Pod"),
        (pod(LABELS, "tessera.dev/translate", "true"), "labels of a Namespace"),
        (pod(ANNOTATIONS, "tessera.dev/container", "main"), "add the annotation tessera.dev/gpu"),
        (pod(ANNOTATIONS, "tessera.dev/gpu-model", "l4"), "asks for no GPU"),
        (pod(ANNOTATIONS, "tessera.dev/placement", "nonsense"), "asks for no GPU"),
    ] {
        assert_one(&object, "Warning", words);
    }
}

#[test]
fn a_bad_value_is_one_error() {
    for (object, words) in [
        (pod(ANNOTATIONS, "tessera.dev/gpu", "10GB"), "write 10Gi"),
        (pod(ANNOTATIONS, "tessera.dev/gpu", 2), "in quotes: \"2\""),
        (pod(ANNOTATIONS, "tessera.dev/gpu", Value::Null), "\"\" is not a size"),
        (pod(ANNOTATIONS, "tessera.dev/cuda-version", "new"), "such as \"12.4\""),
        (of_kind("DeviceClass", ANNOTATIONS, "tessera.dev/placement", "wide"), "pack or spread"),
        (of_kind("Namespace", LABELS, "tessera.dev/translate", "enabled"), "use \"true\""),
    ] {
        assert_one(&object, "Error metadata.", words);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn no_unknown_key_passes_in_silence(name in "[tT]essera\\.dev/(\\PC{0,100}|[gpuGPU\n]{4})") {
        let found = found(&pod(ANNOTATIONS, &name, "1"));
        prop_assert!(matches!(&found[..], [one] if one.starts_with("Warning") && !one.contains('\n')), "{found:?}");
    }
}
