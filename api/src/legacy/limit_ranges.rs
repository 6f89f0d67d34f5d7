//! LimitRanges on the old names. Kubernetes checks them after translation, when it is too late, so that is done here.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, LimitRange, LimitRangeItem, PodSpec};

use super::is_translated;
use crate::config::ConfigError;
use crate::pods::containers_at;
use crate::quantity::Quantity;

type Bounds = Option<std::collections::BTreeMap<String, k8s_openapi::apimachinery::pkg::api::resource::Quantity>>;

/// The amounts of old names in a list. The API server has checked their form.
fn old_names(list: &Bounds) -> impl Iterator<Item = (&str, i64)> {
    let entries = list.iter().flatten().filter(|(name, _)| is_translated(name));
    entries.filter_map(|(name, amount)| Some((name.as_str(), amount.0.parse::<Quantity>().ok()?.units())))
}

fn amount(container: &Container, name: &str) -> i64 {
    let mut limits = container.resources.iter().flat_map(|resources| old_names(&resources.limits));
    limits.find(|(other, _)| *other == name).map_or(0, |(_, amount)| amount)
}

/// The most that the pod's containers have at one time.
fn peak(spec: &PodSpec, name: &str) -> i64 {
    let mut running = 0i64;
    let mut peak = 0;
    for container in spec.init_containers.iter().flatten() {
        let with_container = running.saturating_add(amount(container, name));
        peak = peak.max(with_container);
        if container.restart_policy.as_deref() == Some("Always") {
            running = with_container;
        }
    }
    peak.max(spec.containers.iter().fold(running, |sum, container| sum.saturating_add(amount(container, name))))
}

fn check(spec: &PodSpec, range: &str, item: &LimitRangeItem) -> Result<(), ConfigError> {
    let minimums = old_names(&item.min).filter(|(_, least)| *least > 0).map(|(name, _)| ("min", name));
    let ratios = old_names(&item.max_limit_request_ratio).map(|(name, _)| ("maxLimitRequestRatio", name));
    if let Some((bound, name)) = minimums.chain(ratios).next() {
        let problem = format!(
            "LimitRange {range} has a {bound} for {name}, which no translated pod can meet; have it taken out of the LimitRange"
        );
        return Err(ConfigError { field: "spec.containers".into(), problem });
    }
    for (name, most) in old_names(&item.max) {
        let too_much = |field: String, asked: i64| {
            let problem =
                format!("LimitRange {range} allows {most} {name} for a {}, not {asked}; ask for less", item.type_);
            if asked > most { Err(ConfigError { field, problem }) } else { Ok(()) }
        };
        if item.type_ == "Pod" {
            too_much("spec.containers".into(), peak(spec, name))?;
            continue;
        }
        for (field, container) in containers_at("spec", spec) {
            too_much(format!("{field}.resources.limits[{name}]"), amount(container, name))?;
        }
    }
    Ok(())
}

/// Refuses a pod that is outside its namespace's ranges. Otherwise it returns the names that must stay in the pod, with an
/// amount of zero: without them Kubernetes would refuse the pod, or give it a range's default once more.
pub fn check_limit_ranges(spec: &PodSpec, ranges: &[LimitRange]) -> Result<BTreeSet<String>, ConfigError> {
    let mut names = BTreeSet::new();
    for range in ranges {
        let items = range.spec.iter().flat_map(|spec| &spec.limits);
        for item in items.filter(|item| ["Container", "Pod"].contains(&item.type_.as_str())) {
            check(spec, range.metadata.name.as_deref().unwrap_or_default(), item)?;
            let lists = [&item.min, &item.max, &item.default, &item.default_request];
            names.extend(lists.into_iter().flat_map(old_names).map(|(name, _)| name.to_owned()));
        }
    }
    Ok(names)
}
