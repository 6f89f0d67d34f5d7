//! What admission does to a new pod, short of gating it.
//!
//! The changes are made on the pod's JSON, so fields that this version does not know are kept. Admitting a pod again
//! changes nothing.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{LimitRange, Pod, PodSpec};
use serde::Deserialize;
use serde_json::{Value, json};
use tessera_api::config::ConfigError;
use tessera_api::cuda::Cuda;
use tessera_api::gpunode::Level;
use tessera_api::legacy;
use tessera_api::names::{ANNOTATION_GANG_SIZE, ANNOTATION_GPU, ANNOTATION_PLACEMENT};
use tessera_api::narrowing::Narrowing;
use tessera_api::one_line::{self, OneLine};
use tessera_api::placement::Placement;
use tessera_api::pods;

use super::{keys, old_names, other_stacks};

/// The kubelet's annotation on the copy of a static pod.
const ANNOTATION_MIRROR: &str = "kubernetes.io/config.mirror";
const SCHEDULER: &str = "spec.schedulerName";

/// How many entries of one list of affinity terms or spread constraints are judged. Each may cost a look at every pod.
pub const MAX_JUDGED_TERMS: usize = 16;

/// The settings that bear on the admission of one pod.
#[derive(Clone, Debug)]
pub struct Admission {
    translates: bool,
    shared_replicas: u32,
    schedulers: Vec<String>,
    limit_ranges: Vec<LimitRange>,
}

impl Admission {
    /// `translates` says whether the pod's old resource names become claims, and `schedulers` whose pods Tessera serves.
    pub fn new(translates: bool, shared_replicas: u32, schedulers: &[String]) -> Admission {
        Admission { translates, shared_replicas, schedulers: schedulers.to_vec(), limit_ranges: Vec::new() }
    }

    /// With the LimitRanges of the pod's namespace.
    #[must_use]
    pub fn within(self, limit_ranges: Vec<LimitRange>) -> Admission {
        Admission { limit_ranges, ..self }
    }

    fn serves(&self, spec: &PodSpec) -> bool {
        self.schedulers.iter().any(|scheduler| scheduler == pods::scheduler(spec))
    }
}

/// Rewrites a pod's request in one line, its old resource names and its CUDA version, and returns the warnings for its
/// user. A pod that is refused is left as it was.
pub fn admit(pod: &mut Value, settings: &Admission) -> Result<Vec<String>, ConfigError> {
    let mut warnings = Vec::new();
    for finding in keys(pod) {
        if finding.level == Level::Error {
            return Err(ConfigError { field: finding.field, problem: finding.problem });
        }
        warnings.push(finding.to_string());
    }
    let (annotations, given) = match read(pod) {
        Ok(parts) => parts,
        Err(why) if pod["metadata"]["annotations"].get(ANNOTATION_GPU).is_some() => {
            let problem = format!("Tessera cannot read the pod ({why:.200}); correct it, or write a ResourceClaim");
            return Err(ConfigError::of_annotation(ANNOTATION_GPU, problem));
        }
        Err(why) => {
            warnings.push(format!("Tessera cannot read the pod, and left it as it is: {why:.200}"));
            return Ok(warnings);
        }
    };
    let mut spec = pod["spec"].clone();
    let mut placement = None;
    if annotations.contains_key(ANNOTATION_MIRROR) {
        // The kubelet runs the pod from its file, whatever becomes of this copy.
        if annotations.contains_key(ANNOTATION_GPU) {
            warnings.push(format!("{ANNOTATION_GPU} has no effect on a static pod; use a DaemonSet"));
        }
    } else {
        warnings.extend(rewrite_requests(pod, &annotations, &given, &mut spec, settings)?);
        let has_claims = !pods::items(&spec["resourceClaims"]).is_empty();
        // Any other pod may be served by the stack that it was written for.
        if settings.translates || has_claims {
            let findings = other_stacks::findings("", pod).into_iter();
            // Admission knows which schedulers are served, so the general warning about that field is left out.
            warnings.extend(findings.filter(|finding| finding.field != SCHEDULER).map(|finding| finding.to_string()));
        }
        if has_claims && settings.serves(&given) && !annotations.contains_key(ANNOTATION_PLACEMENT) {
            placement = other_stacks::placement(&annotations);
        }
    }
    if let Some(cuda) = Cuda::needed(&annotations)? {
        pods::require(&mut spec, "matchExpressions", json!(cuda.requirement()));
    }
    if let Some(placement) = placement {
        let word = if placement == Placement::Spread { "spread" } else { "pack" };
        pod["metadata"]["annotations"][ANNOTATION_PLACEMENT] = word.into();
    }
    pod["spec"] = spec;
    Ok(warnings)
}

/// Turns what `pod` asks for into claims in `spec`, which is the JSON of `given`, its spec. Returns the warnings.
fn rewrite_requests(
    pod: &Value,
    annotations: &BTreeMap<String, String>,
    given: &PodSpec,
    spec: &mut Value,
    settings: &Admission,
) -> Result<Vec<String>, ConfigError> {
    let is_served = settings.serves(given);
    let request = OneLine::of(annotations, spec)?;
    let mut warnings = Vec::new();
    if settings.translates {
        warnings.extend(translate(pod, given, spec, settings)?);
    }
    match request {
        Some(request) if is_served => request.rewrite(spec),
        Some(_) => return Err(not_served(given, &format!("{ANNOTATION_GPU} would get the pod no GPU"))),
        None => warnings.extend(leftover_claim(spec)),
    }
    if annotations.contains_key(ANNOTATION_GANG_SIZE) {
        if !is_served {
            return Err(not_served(given, &format!("{ANNOTATION_GANG_SIZE} would have no effect")));
        }
        // A pod that is created with a nodeName cannot wait for the others.
        pods::unbind(spec);
    }
    if is_served {
        renew_templates(annotations, spec)?;
        warnings.extend(overlong_lists(spec));
    }
    Ok(warnings)
}

/// The lists of a pod with claims that are too long to be judged whole.
fn overlong_lists(spec: &Value) -> Vec<String> {
    if spec["resourceClaims"].is_null() {
        return Vec::new();
    }
    let mut paths = vec!["/topologySpreadConstraints".to_owned()];
    for kind in ["podAffinity", "podAntiAffinity"] {
        let path = |strength| format!("/affinity/{kind}/{strength}DuringSchedulingIgnoredDuringExecution");
        paths.extend(["required", "preferred"].map(path));
    }
    paths.retain(|path| spec.pointer(path).and_then(Value::as_array).is_some_and(|list| list.len() > MAX_JUDGED_TERMS));
    let warning = |path: &String| {
        let field = path.replace('/', ".");
        format!("spec{field}: Tessera chooses the node by the first {MAX_JUDGED_TERMS} entries only; merge the others")
    };
    paths.iter().map(warning).collect()
}

/// The pod's annotations and its spec.
fn read(pod: &Value) -> Result<(BTreeMap<String, String>, PodSpec), String> {
    let pod = Pod::deserialize(pod).map_err(|error| error.to_string())?;
    Ok((pod.metadata.annotations.unwrap_or_default(), pod.spec.ok_or("it has no spec")?))
}

fn not_served(spec: &PodSpec, consequence: &str) -> ConfigError {
    let problem = format!(
        "Tessera does not serve scheduler {:.63}, so {consequence}; remove this field, or \
         add the scheduler to Tessera's value controller.schedulers",
        pods::scheduler(spec)
    );
    ConfigError { field: SCHEDULER.into(), problem }
}

/// The warning for a copy of a pod that has lost its annotation, but not the claim that was made from it.
fn leftover_claim(spec: &Value) -> Option<String> {
    let mut entries = pods::items(&spec["resourceClaims"]).iter();
    let index = entries.position(|entry| entry["name"] == one_line::CLAIM && one_line::template_of(entry).is_some())?;
    Some(format!(
        "spec.resourceClaims[{index}]: the pod has no annotation {ANNOTATION_GPU}, but keeps the claim that was made \
         from it; if it needs no GPU, remove {} here and from its containers",
        one_line::CLAIM
    ))
}

/// Narrows the claims from Tessera's templates to the GPUs that the pod accepts. If the pod is a copy of one that ran,
/// the claims stem from an earlier admission, and its `nodeName` has to become an affinity too.
fn renew_templates(annotations: &BTreeMap<String, String>, spec: &mut Value) -> Result<(), ConfigError> {
    if pods::items(&spec["resourceClaims"]).iter().any(|entry| one_line::template_of(entry).is_some()) {
        one_line::narrow(spec, &Narrowing::of(annotations)?);
        pods::unbind(spec);
    }
    Ok(())
}

/// Translates `spec`, which is the JSON of `given`, the spec of `pod`. Returns the warnings.
fn translate(pod: &Value, given: &PodSpec, spec: &mut Value, settings: &Admission) -> Result<Vec<String>, ConfigError> {
    let mut translated = spec.clone();
    let mut asking = given.clone();
    if let Some(request) = other_stacks::kai_request(pod) {
        request.rewrite(&mut translated);
        asking = PodSpec::deserialize(&translated)
            .map_err(|error| ConfigError { field: "spec".into(), problem: error.to_string() })?;
    }
    let plan = legacy::plan("spec", &asking, settings.shared_replicas)?;
    let mut warnings = Vec::from_iter(old_names("spec", given).iter().map(ToString::to_string));
    if !settings.serves(given) {
        if !plan.claims.is_empty() {
            warnings.push(format!(
                "GPU resources are not translated for scheduler {}; add it to Tessera's value controller.schedulers",
                pods::scheduler(given)
            ));
        }
        return Ok(warnings);
    }
    plan.rewrite_keeping(&mut translated, &legacy::check_limit_ranges(&asking, &settings.limit_ranges)?);
    *spec = translated;
    Ok(warnings)
}

#[cfg(test)]
mod tests;
