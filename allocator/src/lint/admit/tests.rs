use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn settings(translates: bool) -> Admission {
    Admission::new(translates, 4, &["default-scheduler".into()])
}

/// A pod whose annotations are given without their domain.
fn pod(annotations: &[(&str, &str)], spec: Value) -> Value {
    let annotations = Value::from_iter(annotations.iter().map(|(name, text)| (format!("tessera.dev/{name}"), *text)));
    json!({"metadata": {"annotations": annotations}, "spec": spec})
}

/// The new spec and the warnings, after checking that a second admission changes nothing.
fn admitted(annotations: &[(&str, &str)], spec: Value) -> (Value, Vec<String>) {
    let mut pod = pod(annotations, spec);
    let warnings = admit(&mut pod, &settings(true)).unwrap();
    for translates in [false, true] {
        let mut again = pod.clone();
        admit(&mut again, &settings(translates)).unwrap();
        assert_eq!(again, pod, "a second call changed the pod");
    }
    (pod["spec"].take(), warnings)
}

fn refusal(annotations: &[(&str, &str)], spec: Value) -> String {
    let given = pod(annotations, spec);
    let mut pod = given.clone();
    let error = admit(&mut pod, &settings(false)).unwrap_err();
    assert_eq!(pod, given);
    error.to_string()
}

fn asking(count: u32) -> Value {
    let amounts = json!({"nvidia.com/gpu": count.to_string(), "cpu": "1"});
    json!({"name": "c", "resources": {"limits": amounts, "requests": amounts}, "future": true})
}

fn three_containers() -> Value {
    json!({"initContainers": [{"name": "setup"}], "containers": [{"name": "main"}, {"name": "log"}], "future": 1})
}

fn users(spec: &Value) -> Vec<&Value> {
    let has_claim = |container: &&Value| container["resources"]["claims"] == json!([{"name": one_line::CLAIM}]);
    pods::containers(spec).filter(has_claim).map(|container| &container["name"]).collect()
}

fn templates(spec: &Value) -> Vec<String> {
    let names = pods::items(&spec["resourceClaims"]).iter().filter_map(one_line::template_of);
    names.map(|template| template.name().replace("tessera-translated.", "")).collect()
}

#[test]
fn old_names_become_claims_and_the_rest_stays() {
    let own = json!([{"name": "gpu-0", "resourceClaimName": "own"}]);
    let (spec, _) =
        admitted(&[], json!({"initContainers": [asking(1)], "containers": [asking(2)], "resourceClaims": own}));
    let resources = |claims: Value| json!({"limits": {"cpu": "1"}, "requests": {"cpu": "1"}, "claims": claims});
    assert_eq!(spec["initContainers"][0]["resources"], resources(json!([{"name": "gpu-1"}])));
    assert_eq!(spec["containers"][0]["resources"], resources(json!([{"name": "gpu-1"}, {"name": "gpu-2"}])));
    assert_eq!(spec["containers"][0]["future"], true);
    assert_eq!(spec["tolerations"][0]["key"], "nvidia.com/gpu");
}

#[test]
fn a_pod_for_one_node_stays_for_it_and_another_schedulers_is_left() {
    let (spec, _) = admitted(&[], json!({"containers": [asking(1)], "nodeName": "n"}));
    assert!(spec["nodeName"].is_null() && spec["affinity"].to_string().contains(r#""values":["n"]"#), "{spec}");
    let other = json!({"containers": [asking(1)], "schedulerName": "volcano"});
    let (spec, warnings) = admitted(&[], other.clone());
    assert!(spec == other && warnings[0].contains("controller.schedulers"));
}

#[test]
fn one_line_gives_the_first_container_a_claim() {
    let (spec, warnings) = admitted(&[("gpu", "10Gi"), ("cuda-version", "12.4")], three_containers());
    assert_eq!(users(&spec), ["main"]);
    assert_eq!(templates(&spec), ["share-10240mi-0.x1"]);
    assert_eq!(spec["tolerations"][0]["key"], "nvidia.com/gpu");
    assert_eq!(spec["future"], 1);
    assert!(spec["affinity"].to_string().contains("12039"), "{spec}");
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn a_copy_of_a_pod_follows_its_new_annotations() {
    let (mut ran, _) =
        admitted(&[("gpu", "2"), ("container", "setup, LOG"), ("gpu-model", "H100")], three_containers());
    assert_eq!(users(&ran), ["setup", "log"]);
    assert_eq!(templates(&ran), ["gpu.x2.on-h100"]);
    ran["nodeName"] = "n".into();

    let (copy, _) = admitted(&[("gpu", "1g.10gb")], ran.clone());
    assert_eq!(users(&copy), ["main"]);
    assert_eq!(templates(&copy), ["mig-1g.10gb.x1"]);
    assert!(copy["nodeName"].is_null());

    let (bare, warnings) = admitted(&[], ran);
    assert_eq!(users(&bare), ["setup", "log"]);
    assert!(warnings[0].contains("keeps the claim"), "{warnings:?}");
}

#[test]
fn the_model_narrows_translated_claims() {
    let (spec, _) = admitted(&[("gpu-model", "h200,h100")], json!({"containers": [asking(2)]}));
    assert_eq!(templates(&spec), ["gpu.x2.on-h100.or-h200"]);
    assert_eq!(templates(&admitted(&[("gpu-model", "l4")], spec).0), ["gpu.x2.on-l4"]);
}

/// A pod with these annotations, whose second container has these limits, after two admissions that agree.
fn of_other_stack(annotations: Value, limits: Value) -> (Value, Vec<String>) {
    let containers = json!([{"name": "log"}, {"name": "main", "resources": {"limits": limits}}]);
    let mut pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}});
    let warnings = admit(&mut pod, &settings(true)).unwrap();
    let mut again = pod.clone();
    assert!(admit(&mut again, &settings(true)).unwrap().iter().all(|warning| warnings.contains(warning)));
    assert_eq!(again, pod);
    (pod, warnings)
}

#[test]
fn hamis_and_kais_annotations_keep_their_meaning() {
    let annotations = json!({"nvidia.com/nouse-gputype": "T4", "hami.io/gpu-scheduler-policy": "spread"});
    let (pod, warnings) = of_other_stack(annotations, json!({"nvidia.com/gpumem": "2000"}));
    assert_eq!(templates(&pod["spec"]), ["share-2000mi-0.x1.not-t4"]);
    assert_eq!(pod["metadata"]["annotations"][ANNOTATION_PLACEMENT], "spread");
    assert_eq!(warnings, [""; 0]);

    for (annotations, template, container) in [
        (json!({"gpu-fraction": "0.29"}), "share-29percent-0.x1", 0),
        (json!({"gpu-fraction": "0.125", "gpu-fraction-num-devices": "2"}), "share-12percent-0.x2", 0),
        (json!({"gpu-memory": "2000", "gpu-fraction-container-name": "main"}), "share-2000mi-0.x1", 1),
    ] {
        let (pod, warnings) = of_other_stack(annotations, json!({}));
        assert_eq!(templates(&pod["spec"]), [template]);
        assert_eq!(pod["spec"]["containers"][container]["resources"]["claims"], json!([{"name": "gpu-0"}]));
        assert_eq!(warnings, [""; 0]);
    }
}

#[test]
fn tesseras_annotations_count_on_a_pod_that_asks_as_under_kai() {
    for (key, size) in [("gpu-fraction", "0.5"), ("gpu-memory", "2000")] {
        let (mut pod, warnings) = of_other_stack(json!({key: size, "tessera.dev/placement": "spread"}), json!({}));
        assert_eq!(warnings, [""; 0]);

        pod["metadata"]["annotations"]["tessera.dev/placement"] = "maybe".into();
        pod["spec"] = json!({"containers": [{"name": "main"}]});
        assert_eq!(admit(&mut pod, &settings(true)).unwrap_err().field, "metadata.annotations[tessera.dev/placement]");
    }
}

#[test]
fn a_share_of_no_gpu_leaves_no_name_behind() {
    let (pod, warnings) = of_other_stack(json!({}), json!({"nvidia.com/gpu": "0", "nvidia.com/gpumem": "2000"}));
    assert_eq!(pod["spec"], json!({"containers": [{"name": "log"}, {"name": "main", "resources": {"limits": {}}}]}));
    assert!(matches!(&warnings[..], [one] if one.contains("gpumem]: with nvidia.com/gpu: 0")), "{warnings:?}");
}

#[test]
fn an_init_container_that_adds_a_device_of_another_kind_is_named() {
    let share = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpumem": "2000"}}});
    let (_, warnings) = admitted(&[], json!({"initContainers": [asking(1)], "containers": [share]}));
    assert!(matches!(&warnings[..], [one] if one.starts_with("spec.initContainers[0].resources")), "{warnings:?}");
}

#[test]
fn one_line_and_old_names_may_serve_different_containers() {
    let (spec, _) = admitted(&[("gpu", "25%")], json!({"containers": [{"name": "main"}, asking(1)]}));
    assert_eq!(templates(&spec), ["gpu.x1", "share-25percent-0.x1"]);
    assert_eq!(templates(&admitted(&[("gpu", "1")], json!({"containers": [asking(0)]})).0), ["gpu.x1"]);
}

#[test]
fn a_request_that_cannot_work_is_refused_with_the_fix() {
    let one = [("gpu", "1")];
    let old = json!({"containers": [asking(1)]});
    let with = |field: &str, value: Value| json!({"containers": [{"name": "c"}], field: value});
    let taken = json!([{"name": one_line::CLAIM, "resourceClaimName": "own"}]);
    for (refusal, field, fix) in [
        (refusal(&[("gpu", "10GB")], three_containers()), "[tessera.dev/gpu]", "write 10Gi"),
        (refusal(&[("gpu", "1"), ("container", "mian")], three_containers()), "/container]", "setup, main, log"),
        (refusal(&[("gpu", "1"), ("container", " ")], three_containers()), "/container]", "setup, main, log"),
        (refusal(&[("placement", "wide")], old.clone()), "[tessera.dev/placement]", "pack or spread"),
        (refusal(&one, old.clone()), "[tessera.dev/gpu]", "also asks for nvidia.com/gpu; remove"),
        (refusal(&one, admitted(&[], old).0), "[tessera.dev/gpu]", "also asks for claim gpu-0"),
        (refusal(&one, with("schedulerName", "volcano".into())), "spec.schedulerName", "controller.schedulers"),
        (refusal(&one, with("resourceClaims", taken)), "[tessera.dev/gpu]", "rename"),
        (refusal(&one, with("tolerations", 5.into())), "[tessera.dev/gpu]", "cannot read the pod"),
    ] {
        assert!(refusal.contains(field) && refusal.contains(fix), "{refusal}");
    }
}

#[test]
fn a_pod_that_is_left_alone_is_told_why() {
    let unreadable = json!({"containers": [asking(1)], "tolerations": 5});
    let (spec, warnings) = admitted(&[], unreadable.clone());
    assert!(spec == unreadable && warnings[0].contains("cannot read the pod"), "{warnings:?}");

    let mut mirror = pod(&[("gpu", "1")], json!({"containers": [{"name": "c"}], "nodeName": "n"}));
    mirror["metadata"]["annotations"][ANNOTATION_MIRROR] = "hash".into();
    let given = mirror.clone();
    assert!(admit(&mut mirror, &settings(true)).unwrap()[0].contains("static pod"));
    assert_eq!(mirror, given);
}

#[test]
fn slips_are_warnings() {
    assert!(admitted(&[("gpu", "1Mi")], three_containers()).1[0].contains("CUDA context"));
    let (spec, warnings) = admitted(&[("gpus", "1")], three_containers());
    assert!(spec == three_containers() && warnings[0].contains("did you mean tessera.dev/gpu?"), "{warnings:?}");
}

fn any_request() -> impl Strategy<Value = [String; 3]> {
    ["1|2|10Gi|12\\.5%|1g\\.10gb", "(setup|main|log)(,(setup|main|log))?", "h100|l4,t4"]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn an_earlier_request_leaves_no_trace(earlier in any_request(), later in any_request()) {
        let with = |[gpu, container, model]: &[String; 3], spec: Value| {
            admitted(&[("gpu", gpu), ("container", container), ("gpu-model", model)], spec).0
        };
        let fresh = with(&later, three_containers());
        let copy = with(&later, with(&earlier, three_containers()));
        prop_assert_eq!(users(&copy), users(&fresh));
        prop_assert_eq!(&copy["resourceClaims"], &fresh["resourceClaims"]);
        prop_assert_eq!(&copy["tolerations"], &fresh["tolerations"]);
    }
}

#[test]
fn a_list_that_is_too_long_to_judge_is_named() {
    let warnings = |terms: usize| {
        let terms = json!({"requiredDuringSchedulingIgnoredDuringExecution": vec![json!({"topologyKey": "k"}); terms]});
        admitted(&[("gpu", "1")], json!({"containers": [{"name": "main"}], "affinity": {"podAntiAffinity": terms}})).1
    };
    assert!(warnings(MAX_JUDGED_TERMS).is_empty());
    assert!(warnings(MAX_JUDGED_TERMS + 1)[0].starts_with("spec.affinity.podAntiAffinity.requiredDuring"));
}
