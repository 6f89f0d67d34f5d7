//! Likely mistakes in a pod's old resource names. Each could be meant, so all are warnings.

use k8s_openapi::api::core::v1::PodSpec;
use tessera_api::legacy;
use tessera_api::quantity::Quantity;

use super::Finding;
use super::tiny::LEAST_MIB;

/// The name that was probably meant. Other plugins have names such as `nvidia.com/pgpu` and `nvidia.com/A10`.
fn meant(name: &str) -> Option<&'static str> {
    let lower = name.to_lowercase();
    let (distance, closest) = legacy::NAMES.iter().map(|it| (strsim::damerau_levenshtein(&lower, it), *it)).min()?;
    let is_near = match lower.strip_prefix(legacy::PREFIX) {
        Some(rest) => rest.starts_with('g') && distance <= 3,
        None => distance <= 2,
    };
    Some(closest).filter(|_| is_near && !legacy::is_translated(name))
}

/// The findings for each limit of the pod whose spec is at `path`.
fn each_limit(path: &str, spec: &PodSpec, problem: impl Fn(&str, &str) -> Option<String>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let lists =
        [("initContainers", spec.init_containers.as_deref().unwrap_or_default()), ("containers", &spec.containers)];
    for (list, containers) in lists {
        for (at, container) in containers.iter().enumerate() {
            for (name, amount) in container.resources.iter().flat_map(|it| it.limits.iter().flatten()) {
                let field = format!("{path}.{list}[{at}].resources.limits[{name:.80}]");
                findings.extend(problem(name, &amount.0).map(|problem| Finding::warning(field, problem)));
            }
        }
    }
    findings
}

pub fn misspelt_names(path: &str, spec: &PodSpec) -> Vec<Finding> {
    each_limit(path, spec, |name, _| Some(format!("Tessera does not know this name; did you mean {}?", meant(name)?)))
}

pub fn old_names(path: &str, spec: &PodSpec) -> Vec<Finding> {
    let tiny = each_limit(path, spec, |name, amount| {
        let mib = amount.parse::<Quantity>().ok()?.units();
        (name == legacy::MEMORY && (1..i64::from(LEAST_MIB)).contains(&mib))
            .then(|| format!("{mib} MiB holds no CUDA context; for {mib} GiB, write {}", mib * 1024))
    });
    [misspelt_names(path, spec), tiny].concat()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn problems(name: &str, amount: &str) -> Vec<String> {
        let spec = json!({"containers": [{"name": "c", "resources": {"limits": {name: amount}}}]});
        Vec::from_iter(old_names("spec", &serde_json::from_value(spec).unwrap()).into_iter().map(|it| it.problem))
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
