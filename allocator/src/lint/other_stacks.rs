//! Names what a pod says to the device plugin, HAMi, KAI or Volcano, and Tessera does not do.
//!
//! Admission, `kubectl gpu lint` and `kubectl gpu why` all go by the [`TABLE`], and the manual's page is made from it.

mod mentions;
mod table;
mod workload;

use std::collections::BTreeMap;

use serde_json::Value;
use tessera_api::config::quoted;
use tessera_api::names::{
    ANNOTATION_CONTAINER, ANNOTATION_GPU, ANNOTATION_MODEL, ANNOTATION_PLACEMENT, LABEL_TRANSLATE,
};
use tessera_api::narrowing::{self, Narrowing};
use tessera_api::one_line::template_of;
use tessera_api::placement::Placement;
use tessera_api::pods::{self, items};
use tessera_api::{kai, legacy};

use self::mentions::{Mention, mentions};
use self::table::{CDI, GPU_POLICY, NODE_POLICY, VISIBLE_DEVICES, look_up};
pub use self::table::{Entry, Place, Stack, TABLE, Treatment};
pub use self::workload::of_workload;
use super::Finding;
use super::keys::{CLASS_RESOURCE, OF_ALLOCATION, unquoted};
use super::tiny;

type Annotations = BTreeMap<String, String>;

/// How a pod asks for GPUs.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Not,
    /// By names that Tessera does not translate, or by claims that its author wrote.
    Otherwise,
    /// By what admission makes claims of, or has made them of.
    Translated,
    /// By KAI's annotations, which admission has yet to translate.
    AsUnderKai,
}

fn annotations_of(pod: &Value) -> Annotations {
    let all = pod["metadata"]["annotations"].as_object().into_iter().flatten();
    all.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect()
}

fn way(annotations: &Annotations, spec: &Value) -> Way {
    let names = || pods::containers(spec).flat_map(pods::resource_names);
    let claims = items(&spec["resourceClaims"]);
    if annotations.contains_key(ANNOTATION_GPU)
        || names().any(legacy::asks_for_gpu)
        || claims.iter().any(|claim| template_of(claim).is_some())
    {
        Way::Translated
    } else if !claims.is_empty()
        || names().any(|name| name.starts_with(CLASS_RESOURCE) || look_up(Place::Resource, name).is_some())
    {
        Way::Otherwise
    } else if annotations.contains_key(kai::FRACTION) || annotations.contains_key(kai::MEMORY) {
        Way::AsUnderKai
    } else {
        Way::Not
    }
}

/// The share that a pod asks for by KAI's annotations and in no other way. A bad one is among the [`findings`].
pub fn kai_request(pod: &Value) -> Option<kai::Request> {
    let annotations = annotations_of(pod);
    if way(&annotations, &pod["spec"]) != Way::AsUnderKai {
        return None;
    }
    kai::Request::of(&annotations, &pod["spec"]).ok()?
}

fn policy(text: &str) -> Option<Placement> {
    match text.trim().to_ascii_lowercase().as_str() {
        "binpack" => Some(Placement::Pack),
        "spread" => Some(Placement::Spread),
        _ => None,
    }
}

/// The placement of a pod with these annotations, by Tessera's own or else by HAMi's.
pub fn placement(annotations: &Annotations) -> Option<Placement> {
    let own = annotations.get(ANNOTATION_PLACEMENT).and_then(|text| Placement::parse(text).ok());
    own.or_else(|| [GPU_POLICY, NODE_POLICY].iter().find_map(|key| annotations.get(*key)?.split(',').find_map(policy)))
}

/// Why an annotation that is honoured as a rule has not its full effect on this pod.
fn shortfall(key: &str, annotations: &Annotations, spec: &Value, way: Way) -> Option<String> {
    let text = annotations.get(key)?;
    let has_own_claims = items(&spec["resourceClaims"]).iter().any(|claim| template_of(claim).is_none());
    match key {
        GPU_POLICY | NODE_POLICY => match policy(text) {
            chosen @ Some(_) if chosen == placement(annotations) => None,
            Some(_) => Some(format!(
                "one placement holds for node and GPU, and this is not it; set only {ANNOTATION_PLACEMENT}"
            )),
            None => Some(format!(
                "of {}, only binpack or spread has an effect; use one of them, or write a claim with constraints",
                quoted(text)
            )),
        },
        kai::DEVICES | kai::CONTAINER => {
            let has_size = annotations.contains_key(kai::FRACTION) || annotations.contains_key(kai::MEMORY);
            if has_size {
                None
            } else {
                Some(format!("this has no effect by itself; add {}, or remove it", kai::FRACTION))
            }
        }
        kai::FRACTION | kai::MEMORY => {
            let has_own_names = pods::containers(spec).flat_map(pods::resource_names).any(legacy::asks_for_gpu);
            if has_own_names || annotations.contains_key(ANNOTATION_GPU) {
                Some(
                    "this has no effect, since the pod also asks for GPUs in another way; remove one of the two".into(),
                )
            } else if way == Way::Otherwise {
                Some(format!(
                    "this has no effect beside a claim or another stack's names; ask with {ANNOTATION_GPU} instead"
                ))
            } else if key == kai::MEMORY {
                tiny::in_mib(text.trim().parse().ok()?)
            } else {
                None
            }
        }
        _ if way == Way::Otherwise || has_own_claims => Some(format!(
            "this narrows only a request in one line or by nvidia.com/ names; for a claim of your own on GPUs, use \
             {ANNOTATION_MODEL} or a selector"
        )),
        _ => None,
    }
}

/// Whether a container gets GPUs, or any other claim.
fn gets_gpus(container: &Value, annotations: &Annotations, spec: &Value) -> bool {
    let name = container["name"].as_str().unwrap_or_default();
    let is_chosen = |key| match annotations.get(key) {
        Some(list) => list.split(',').any(|chosen| chosen.trim().eq_ignore_ascii_case(name)),
        None => spec["containers"][0]["name"] == name,
    };
    pods::resource_names(container).any(|resource| look_up(Place::Resource, resource).is_some())
        || !items(&container["resources"]["claims"]).is_empty()
        || (annotations.contains_key(ANNOTATION_GPU) && is_chosen(ANNOTATION_CONTAINER))
        || (way(annotations, spec) == Way::AsUnderKai && is_chosen(kai::CONTAINER))
}

/// The warnings for a pod that keeps its old resource names. With `DRAExtendedResource`, kube-scheduler gives it any GPU.
pub fn untranslated(pod: &Value) -> Vec<Finding> {
    let spec = &pod["spec"];
    let has_own_scheduler =
        spec["schedulerName"].as_str().is_some_and(|name| look_up(Place::Scheduler, name).is_some());
    if has_own_scheduler || !pods::containers(spec).flat_map(pods::resource_names).any(legacy::asks_for_gpu) {
        return Vec::new();
    }
    let problem =
        format!("Tessera obeys this only for a pod that it translates; label the namespace {LABEL_TRANSLATE}=true");
    let narrowing = mentions(pod).into_iter().filter(|mention| narrowing::KEYS.contains(&mention.pattern));
    let own = OF_ALLOCATION.into_iter().filter(|key| pod["metadata"]["annotations"].get(key).is_some());
    let fields = narrowing.map(|mention| mention.field).chain(own.map(|key| format!("metadata.annotations[{key}]")));
    fields.map(|field| Finding::warning(field, &problem)).collect()
}

/// Whether the name would get a GPU to a pod that asks for none.
fn bypasses_claims(mention: &Mention) -> bool {
    match mention.pattern {
        VISIBLE_DEVICES => !["", "none", "void"].contains(&mention.value.as_str().unwrap_or("from elsewhere")),
        CDI => mention.value.as_str().is_some_and(|devices| devices.contains("nvidia.com/")),
        _ => false,
    }
}

/// The findings for a pod, or a template of pods, at `path`. That ends with a dot unless it is empty.
pub fn findings(path: &str, pod: &Value) -> Vec<Finding> {
    let annotations = annotations_of(pod);
    let spec = &pod["spec"];
    let way = way(&annotations, spec);
    let scheduler = spec["schedulerName"].as_str().and_then(|name| look_up(Place::Scheduler, name));
    let mut findings = Vec::new();
    for mention in mentions(pod) {
        let Entry { stack, place, treatment, .. } = *mention.entry;
        if let Value::Number(_) | Value::Bool(_) = mention.value {
            findings.push(unquoted(mention.field, mention.value));
            continue;
        }
        let is_read_by_its_scheduler = scheduler.is_some_and(|(own, _)| own.stack == stack)
            && ![Place::Resource, Place::Scheduler, Place::NodeLabel].contains(&place);
        let counts = match mention.pattern {
            // Beside a request, `all` is what the pod gets anyway.
            VISIBLE_DEVICES if mention.value == "all" && gets_gpus(mention.container, &annotations, spec) => false,
            VISIBLE_DEVICES | CDI => bypasses_claims(&mention),
            _ => way != Way::Not && !is_read_by_its_scheduler,
        };
        if !counts {
            continue;
        }
        let problem = match treatment {
            Treatment::Warned(warning) => Some(warning.into()),
            Treatment::Honoured(_) if place == Place::Annotation => shortfall(mention.pattern, &annotations, spec, way),
            Treatment::Honoured(_) | Treatment::Unused(_) => None,
        };
        findings.extend(problem.map(|problem| Finding::warning(mention.field, problem)));
    }
    // KAI's keys have no domain, so a value that KAI would refuse may be meant for something else.
    if way == Way::AsUnderKai
        && let Err(error) = kai::Request::of(&annotations, spec)
    {
        findings.push(Finding::warning(error.field, format!("{}. As it is, the pod gets no GPU", error.problem)));
    }
    if matches!(way, Way::Translated | Way::AsUnderKai)
        && let Err(error) = Narrowing::of(&annotations)
        && !error.field.contains(ANNOTATION_MODEL)
    {
        findings.push(error.into());
    }
    findings.into_iter().map(|finding| Finding { field: format!("{path}{}", finding.field), ..finding }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn share() -> Value {
        json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpumem": "2000"}}}]}})
    }

    fn with(mut pod: Value, place: Place, name: &str, value: &str) -> Value {
        match place {
            Place::Resource => pod["spec"]["containers"][0]["resources"]["limits"][name] = "1".into(),
            Place::Annotation => pod["metadata"]["annotations"][name] = value.into(),
            Place::Label => pod["metadata"]["labels"][name] = value.into(),
            Place::Variable => pod["spec"]["containers"][0]["env"] = json!([{"name": name, "value": value}]),
            Place::Scheduler => pod["spec"]["schedulerName"] = name.into(),
            Place::RuntimeClass => pod["spec"]["runtimeClassName"] = name.into(),
            Place::NodeLabel => {
                let (key, value) = name.split_once('=').unwrap_or((name, value));
                pod["spec"]["nodeSelector"][key] = value.into();
            }
        }
        pod
    }

    fn problems(pod: &Value) -> Vec<String> {
        findings("", pod).into_iter().map(|finding| finding.problem).collect()
    }

    #[test]
    fn every_name_of_the_table_is_treated_as_its_entry_says() {
        for entry in TABLE {
            for pattern in entry.names {
                let name = pattern.replace('*', "x");
                assert_eq!(look_up(entry.place, &name).unwrap().1, *pattern, "an earlier entry hides it");
                let found = problems(&with(share(), entry.place, &name, "nvidia.com/gpu=0"));
                match entry.treatment {
                    Treatment::Warned(warning) => {
                        assert!(found == [warning] && warning.contains("; "), "{name}: {found:?}")
                    }
                    Treatment::Unused(_) => assert_eq!(found, [""; 0], "{name}"),
                    // The value is none that it takes.
                    Treatment::Honoured(_) if entry.place == Place::Annotation => {
                        assert_eq!(found.len(), 1, "{name}");
                    }
                    Treatment::Honoured(_) => assert_eq!(found, [""; 0], "{name}"),
                }
            }
        }
    }

    #[test]
    fn a_number_needs_quotes() {
        let mut pod = share();
        pod["metadata"]["annotations"]["nvidia.com/use-gputype"] = 4090.into();
        assert!(matches!(&problems(&pod)[..], [one] if one.ends_with("\"4090\"")));
    }

    #[test]
    fn a_label_that_no_node_has_is_named_where_the_pod_needs_it() {
        for (operator, warnings) in [("In", 1), ("NotIn", 0)] {
            let requirement =
                json!({"key": "nvidia.com/gpu.product", "operator": operator, "values": ["A10", "T4-SHARED"]});
            let mut pod = share();
            pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [{"matchExpressions": [requirement]}]});
            assert_eq!(problems(&pod).len(), warnings, "{operator}");
        }
    }

    #[test]
    fn a_pod_that_rules_out_gpus_and_is_not_translated_is_told() {
        let pod = with(share(), Place::Annotation, "nvidia.com/nouse-gputype", "T4");
        assert!(untranslated(&pod)[0].problem.contains("label the namespace"));
        assert_eq!(untranslated(&with(pod, Place::Scheduler, "hami-scheduler", "")), []);
    }

    #[test]
    fn tesseras_own_annotations_are_not_ignored_in_silence_where_kube_scheduler_allocates() {
        let no_gpu = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "main"}]}});
        let by_old_name = with(no_gpu.clone(), Place::Resource, "nvidia.com/gpu", "");
        let by_class = with(no_gpu, Place::Resource, "deviceclass.resource.kubernetes.io/gpu.nvidia.com", "");
        for (key, value) in OF_ALLOCATION.into_iter().zip(["H100", "spread", "evict"]) {
            let found = untranslated(&with(by_old_name.clone(), Place::Annotation, key, value));
            assert!(matches!(&found[..], [one] if one.field.contains(key)), "{found:?}");
            let found = crate::lint::keys(&with(by_class.clone(), Place::Annotation, key, value));
            assert!(matches!(&found[..], [one] if one.problem.contains("kube-scheduler allocates")), "{found:?}");
        }
    }

    #[test]
    fn a_name_gets_a_warning_only_where_it_loses_its_meaning() {
        let no_gpu = || json!({"spec": {"containers": [{"name": "main"}]}});
        let own_claim =
            json!({"spec": {"containers": [], "resourceClaims": [{"name": "a", "resourceClaimName": "a"}]}});
        let mut mixed = share();
        mixed["spec"]["resourceClaims"] = own_claim["spec"]["resourceClaims"].clone();
        let mut beside = share();
        beside["spec"]["containers"] = json!([{"name": "monitor"}, beside["spec"]["containers"][0]]);
        let by_class = with(no_gpu(), Place::Resource, "deviceclass.resource.kubernetes.io/gpu.nvidia.com", "");
        let under_volcano = with(share(), Place::Scheduler, "volcano", "");
        let spreading = with(share(), Place::Annotation, GPU_POLICY, "Spread");
        for (pod, place, name, value, warnings) in [
            (share(), Place::Annotation, "nvidia.com/nouse-gputype", "T4", 0),
            (own_claim, Place::Annotation, "nvidia.com/nouse-gputype", "T4", 1),
            (mixed, Place::Annotation, "nvidia.com/nouse-gputype", "T4", 1),
            (beside, Place::Variable, VISIBLE_DEVICES, "all", 1),
            (spreading.clone(), Place::Annotation, NODE_POLICY, "spread", 0),
            (spreading, Place::Annotation, NODE_POLICY, "binpack", 1),
            (no_gpu(), Place::Annotation, kai::FRACTION, "0.5", 0),
            (no_gpu(), Place::Annotation, kai::MEMORY, "16GB", 1),
            (no_gpu(), Place::Annotation, kai::MEMORY, "8", 1),
            (by_class, Place::Annotation, "nvidia.com/nouse-gputype", "T4", 1),
            (share(), Place::Annotation, "nvidia.com/nouse-gpuUUID", "GPU-1", 1),
            (share(), Place::NodeLabel, "nvidia.com/gpu.product", "Tesla-T4", 0),
            (no_gpu(), Place::Label, "kai.scheduler/queue", "a", 0),
            (no_gpu(), Place::Variable, VISIBLE_DEVICES, "all", 1),
            (no_gpu(), Place::Variable, VISIBLE_DEVICES, "void", 0),
            (share(), Place::Variable, VISIBLE_DEVICES, "all", 0),
            (no_gpu(), Place::Annotation, "cdi.k8s.io/nic", "example.com/nic=0", 0),
            (under_volcano, Place::Annotation, "volcano.sh/preemptable", "true", 1),
        ] {
            let found = problems(&with(pod, place, name, value));
            assert_eq!(found.len(), warnings, "{name}: {value}: {found:?}");
        }
    }
}
