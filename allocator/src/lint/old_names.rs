//! Likely mistakes in a pod's old resource names. Each could be meant, so all are warnings.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use tessera_api::legacy::{self, Kind, Plan};
use tessera_api::pods::containers_at;
use tessera_api::quantity::Quantity;

use super::{Finding, tiny};

const SIZES_OF_A_SHARE: [&str; 3] = [legacy::MEMORY, legacy::PERCENTAGE, legacy::CORES];

/// The name that was probably meant. Other plugins have names such as `nvidia.com/pgpu` and `nvidia.com/A10`.
fn meant(name: &str) -> Option<&'static str> {
    let lower = name.to_lowercase();
    let (distance, closest) =
        legacy::NAMES.iter().map(|known| (strsim::damerau_levenshtein(&lower, known), *known)).min()?;
    let is_near = match lower.strip_prefix(legacy::PREFIX) {
        Some(rest) => rest.starts_with('g') && distance <= 3,
        None => distance <= 2,
    };
    (is_near && !legacy::is_translated(name)).then_some(closest)
}

/// The findings for each limit of the pod.
fn each_limit(path: &str, spec: &PodSpec, problem: impl Fn(&str, &str) -> Option<String>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (field, container) in containers_at(path, spec) {
        for (name, amount) in container.resources.iter().flat_map(|resources| resources.limits.iter().flatten()) {
            let field = format!("{field}.resources.limits[{name:.80}]");
            findings.extend(problem(name, &amount.0).map(|problem| Finding::warning(field, problem)));
        }
    }
    findings
}

pub fn misspelt_names(path: &str, spec: &PodSpec) -> Vec<Finding> {
    each_limit(path, spec, |name, _| Some(format!("Tessera does not know this name; did you mean {}?", meant(name)?)))
}

pub fn old_names(path: &str, spec: &PodSpec) -> Vec<Finding> {
    let tiny = each_limit(path, spec, |name, amount| {
        if name == legacy::MEMORY { tiny::in_mib(amount.parse::<Quantity>().ok()?.units()) } else { None }
    });
    // A bad amount is an error of its own.
    let plan = legacy::plan(path, spec, 1).unwrap_or_default();
    let of_plan = [held_for_init(path, spec, &plan), uncapped(path, spec, &plan)].concat();
    [misspelt_names(path, spec), tiny, without_gpus(path, spec), beside_other_kinds(path, spec), of_plan].concat()
}

/// The containers whose cap on compute is not enforced.
fn uncapped(path: &str, spec: &PodSpec, plan: &Plan) -> Vec<Finding> {
    let is_uncapped = |claim: &usize| {
        let ask = &plan.claims[*claim];
        matches!(ask.kind, Kind::Share(_, 1..)) && ask.count > 1
    };
    let problem = "this is not enforced for a container with shares of several GPUs; remove it, or ask for one GPU";
    let users = containers_at(path, spec).zip(&plan.users).filter(|(_, claims)| claims.iter().any(is_uncapped));
    users
        .map(|((field, _), _)| Finding::warning(format!("{field}.resources.limits[{}]", legacy::CORES), problem))
        .collect()
}

/// The containers that ask for a share of no GPU.
fn without_gpus(path: &str, spec: &PodSpec) -> Vec<Finding> {
    let warning = |(field, container): (String, &Container)| {
        let limits = container.resources.as_ref()?.limits.as_ref()?;
        let is_zero = |name: &str| limits.get(name).map(|amount| amount.0.parse() == Ok(Quantity::default()));
        let name = SIZES_OF_A_SHARE.into_iter().find(|name| is_zero(name) == Some(false))?;
        let problem = format!("with {}: 0 the container gets no GPU, and no share; remove one of the two", legacy::GPU);
        let has_zero_gpus = is_zero(legacy::GPU)?;
        has_zero_gpus.then(|| Finding::warning(format!("{field}.resources.limits[{name}]"), problem))
    };
    containers_at(path, spec).filter_map(warning).collect()
}

/// The containers that seem to size a slice or a replica, and so ask for a share beside it.
fn beside_other_kinds(path: &str, spec: &PodSpec) -> Vec<Finding> {
    let warning = |(field, container): (String, &Container)| {
        let limits =
            container.resources.as_ref()?.limits.as_ref().filter(|limits| !limits.contains_key(legacy::GPU))?;
        let asked = limits.iter().filter(|(_, amount)| amount.0.parse() != Ok(Quantity::default()));
        let asked = Vec::from_iter(asked.map(|(name, _)| name.as_str()));
        let size = SIZES_OF_A_SHARE.into_iter().find(|name| asked.contains(name))?;
        let other = asked.iter().find(|name| legacy::is_device(name))?;
        let problem = format!("this does not limit {other:.80}, but asks for a share beside it; remove one of the two");
        Some(Finding::warning(format!("{field}.resources.limits[{size}]"), problem))
    };
    containers_at(path, spec).filter_map(warning).collect()
}

/// The init containers whose devices are held beside those of another kind, although the two are never used together.
fn held_for_init(path: &str, spec: &PodSpec, plan: &Plan) -> Vec<Finding> {
    let first_app = spec.init_containers.as_ref().map_or(0, Vec::len);
    let kinds = |users: &[Vec<usize>]| Vec::from_iter(users.iter().flatten().map(|&claim| &plan.claims[claim].kind));
    let of_apps = kinds(plan.users.get(first_app..).unwrap_or_default());
    let mut findings = Vec::new();
    for ((field, container), claims) in containers_at(path, spec).zip(&plan.users).take(first_app) {
        let is_apart = claims.iter().any(|&claim| !of_apps.contains(&&plan.claims[claim].kind));
        if is_apart && !of_apps.is_empty() && container.restart_policy.is_none() {
            let problem =
                "the pod holds this beside its other GPUs for as long as it runs; ask as an app container does";
            findings.push(Finding::warning(format!("{field}.resources"), problem));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn problems(name: &str, amount: &str) -> Vec<String> {
        let spec = json!({"containers": [{"name": "c", "resources": {"limits": {name: amount}}}]});
        Vec::from_iter(
            old_names("spec", &serde_json::from_value(spec).unwrap()).into_iter().map(|finding| finding.problem),
        )
    }

    #[test]
    fn a_cap_on_shares_of_several_gpus_is_named() {
        for (gpus, warnings) in [("1", 0), ("2", 1)] {
            let limits = json!({legacy::GPU: gpus, legacy::MEMORY: "3000", legacy::CORES: "30"});
            let spec = json!({"containers": [{"name": "c", "resources": {"limits": limits}}]});
            assert_eq!(old_names("spec", &serde_json::from_value(spec).unwrap()).len(), warnings);
        }
    }

    #[test]
    fn a_size_beside_a_slice_or_a_replica_is_named() {
        for (limits, warnings) in [
            (json!({legacy::REPLICA: "1", legacy::MEMORY: "3000"}), 1),
            (json!({"nvidia.com/mig-1g.10gb": "1", legacy::CORES: "30"}), 1),
            (json!({"nvidia.com/mig-1g.10gb": "0", legacy::MEMORY: "3000"}), 0),
            (json!({"nvidia.com/mig-1g.10gb": "1", legacy::MEMORY: "3000", legacy::GPU: "1"}), 0),
        ] {
            let spec = json!({"containers": [{"name": "c", "resources": {"limits": limits}}]});
            assert_eq!(old_names("spec", &serde_json::from_value(spec).unwrap()).len(), warnings, "{limits}");
        }
    }

    #[test]
    fn slips_are_named_and_other_plugins_names_are_left() {
        for (name, amount, words) in [
            ("nvidia.com/gpus", "1", "mean nvidia.com/gpu?"),
            ("nvidia.com/GPU", "1", "mean nvidia.com/gpu?"),
            ("nvida.com/gpu", "1", "mean nvidia.com/gpu?"),
            ("nvidia.com/gpu-mem", "3000", "mean nvidia.com/gpumem?"),
            ("nvidia.com/gpumem", "10", "write 10240"),
        ] {
            assert!(matches!(&problems(name, amount)[..], [one] if one.contains(words)), "{name}");
        }
        for name in ["nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/pgpu", "nvidia.com/A10", "amd.com/gpu", "cpu"] {
            assert_eq!(problems(name, "1000"), [""; 0], "{name}");
        }
    }
}
