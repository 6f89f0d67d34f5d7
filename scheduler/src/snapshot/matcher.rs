//! Which devices of other drivers match a claim. Each is evaluated once, and again only when its slice changes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::{Device, DeviceClaim, DeviceConstraint, DeviceSubRequest};
use rustc_hash::FxHashMap;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::pod::selects;
use tessera_allocator::selector::{DeviceView, Selector};
use tessera_allocator::taints::keeps_off;
use tessera_allocator::{Catalog, entries_of};

use crate::cache::ClusterCache;
use crate::cache::claims::{ForeignDevice, Spec, foreign_device};
use crate::cache::nodes::NodeInfo;
use crate::cache::slices::ForeignSlice;
use crate::object::Key;

const MAX_CLAIMS: usize = 256;
/// What it costs a budget to read one device.
const UNITS_OF_A_DEVICE: u64 = 200;

/// A device that suits one entry of a request.
pub struct Candidate {
    pub device: ForeignDevice,
    pub request: usize,
    pub alternative: usize,
    /// For each constraint that applies, the value of its attribute.
    pub values: Vec<Option<String>>,
    /// Whether it must be free, and is then taken.
    pub is_exclusive: bool,
    pub is_tainted: bool,
    node: Option<String>,
    node_selector: Option<NodeSelector>,
}

/// An exact request, or one entry of `firstAvailable`.
struct Entry {
    request: usize,
    alternative: usize,
    is_admin: bool,
    selectors: Vec<Arc<Selector>>,
    written: DeviceSubRequest,
    /// For each constraint that applies, its attribute.
    attributes: Vec<Option<String>>,
}

#[derive(Default)]
struct OfSlice {
    stored_at: u64,
    devices_read: usize,
    candidates: Vec<Candidate>,
}

/// One claim, and the devices that match it.
#[derive(Default)]
pub struct Matches {
    /// By request and alternative. `None` stands for all matching devices.
    pub counts: Vec<Vec<Option<usize>>>,
    /// For each constraint, whether its values must differ.
    pub distinct: Vec<bool>,
    entries: Vec<Entry>,
    by_slice: FxHashMap<Key, OfSlice>,
    /// The generation of the slices that `by_slice` is complete for.
    generation: Option<u64>,
}

/// Why only kube-scheduler can judge a claim.
type WhyDelegated = String;

/// The attribute of a constraint, if that applies to this entry of this request.
fn constrained_attribute(constraint: &DeviceConstraint, request: &str, entry: &str) -> Option<String> {
    let names = constraint.requests.as_deref().unwrap_or_default();
    if !names.is_empty() && !names.iter().any(|name| name == entry || name == request) {
        return None;
    }
    constraint.match_attribute.clone().or(constraint.distinct_attribute.clone())
}

impl Matches {
    fn compile(spec: &Spec, catalog: &mut Catalog) -> Result<Matches, WhyDelegated> {
        let claim: DeviceClaim = serde_json::from_str(&spec.devices).map_err(|error| error.to_string())?;
        let constraints = claim.constraints.unwrap_or_default();
        let distinct = constraints.iter().map(|constraint| constraint.distinct_attribute.is_some()).collect();
        let mut matches = Matches { distinct, ..Default::default() };
        for (request, written) in claim.requests.iter().flatten().enumerate() {
            // Such a request is the allocator's to count, in a claim that mixes drivers.
            if entries_of(written).iter().any(|(.., entry)| !catalog.is_foreign(&entry.device_class_name)) {
                matches.counts.push(vec![Some(0)]);
                continue;
            }
            let mut counts = Vec::new();
            for (alternative, (name, is_admin, entry)) in entries_of(written).into_iter().enumerate() {
                let of_class = catalog.class(&entry.device_class_name).and_then(|class| class.selectors.clone());
                let all = of_class.iter().flatten().chain(entry.selectors.iter().flatten());
                let compiled = all.filter_map(|selector| Some(catalog.selector(&selector.cel.as_ref()?.expression)));
                let selectors = compiled.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
                let attributes = constraints
                    .iter()
                    .map(|constraint| constrained_attribute(constraint, &written.name, &name))
                    .collect();
                let wants_all = entry.allocation_mode.as_deref() == Some("All");
                counts.push(if wants_all { None } else { Some(entry.count.unwrap_or(1).max(1) as usize) });
                matches.entries.push(Entry { request, alternative, is_admin, selectors, written: entry, attributes });
            }
            matches.counts.push(counts);
        }
        Ok(matches)
    }

    /// The candidates among `slices` that the node can reach.
    pub fn candidates(&self, slices: &[(&Key, &ForeignSlice)], node: &NodeInfo) -> Vec<&Candidate> {
        let reaches = |selector: &Option<NodeSelector>| {
            selector.as_ref().is_none_or(|selector| selects(selector, &node.name, &node.facts.labels))
        };
        let reached = slices.iter().filter(|(_, slice)| reaches(&slice.node_selector));
        let all = reached.filter_map(|(key, _)| self.by_slice.get(*key)).flat_map(|slice| &slice.candidates);
        all.filter(|found| found.node.as_deref().is_none_or(|own| own == &*node.name) && reaches(&found.node_selector))
            .collect()
    }

    fn catch_up(
        &mut self,
        cache: &ClusterCache,
        catalog: &mut Catalog,
        budget: &mut Budget,
    ) -> Result<Result<(), WhyDelegated>, Unfinished> {
        let slices = &cache.foreign_slices;
        if self.generation == Some(slices.generation) {
            return Ok(Ok(()));
        }
        self.by_slice
            .retain(|key, known| slices.by_key.get(key).is_some_and(|slice| slice.stored_at == known.stored_at));
        for (key, slice) in &slices.by_key {
            let known = self
                .by_slice
                .entry(key.clone())
                .or_insert(OfSlice { stored_at: slice.stored_at, ..Default::default() });
            for text in &slice.devices[known.devices_read..] {
                match candidates_of(text, slice, &self.entries, cache, catalog, budget) {
                    Ok(candidates) => known.candidates.extend(candidates),
                    Err(why) => return Ok(Err(why)),
                }
                known.devices_read += 1;
                budget.check()?;
            }
        }
        self.generation = Some(slices.generation);
        Ok(Ok(()))
    }
}

fn attribute(device: &Device, driver: &str, name: &str) -> Option<String> {
    let attributes = device.attributes.as_ref()?;
    let short = name.strip_prefix(driver).and_then(|rest| rest.strip_prefix('/'));
    attributes.get(name).or(short.and_then(|short| attributes.get(short))).map(|value| format!("{value:?}"))
}

/// One candidate for each entry that the device in `text` suits.
fn candidates_of(
    text: &str,
    slice: &ForeignSlice,
    entries: &[Entry],
    cache: &ClusterCache,
    catalog: &mut Catalog,
    budget: &mut Budget,
) -> Result<Vec<Candidate>, WhyDelegated> {
    budget.spend(UNITS_OF_A_DEVICE);
    let device: Device = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let view = DeviceView::new(&slice.driver, &device);
    let mut candidates = Vec::new();
    'entries: for entry in entries {
        for selector in &entry.selectors {
            selector.charge(budget);
            if !selector.matches(&view).map_err(|error| error.to_string())? {
                continue 'entries;
            }
        }
        let value_of = |name: &Option<String>| match name {
            Some(name) => attribute(&device, &slice.driver, name).map(Some),
            None => Some(None),
        };
        let Some(values) = entry.attributes.iter().map(value_of).collect() else { continue };
        let of_rules =
            cache.taint_rules.values().filter_map(|rule| rule.taint_on(&slice.driver, &slice.pool, &device, catalog));
        let mut taints = device.taints.iter().flatten().chain(of_rules);
        let tolerations = entry.written.tolerations.as_deref().unwrap_or_default();
        candidates.push(Candidate {
            device: foreign_device(&slice.driver, &slice.pool, &device.name),
            request: entry.request,
            alternative: entry.alternative,
            values,
            is_exclusive: !entry.is_admin && device.allow_multiple_allocations != Some(true),
            is_tainted: taints.any(|taint| keeps_off(taint, tolerations)),
            node: device.node_name.clone(),
            node_selector: device.node_selector.clone(),
        });
    }
    Ok(candidates)
}

/// The matches of recent claims, by their `spec.devices`.
#[derive(Default)]
pub struct Matcher(FxHashMap<String, Result<Matches, WhyDelegated>>);

impl Matcher {
    /// Forgets everything, for when a class or a taint rule has changed.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Brings the matches of `specs` up to date.
    pub fn prepare(
        &mut self,
        specs: &[&Spec],
        cache: &ClusterCache,
        catalog: &mut Catalog,
        budget: &mut Budget,
    ) -> Result<(), Unfinished> {
        if self.0.len() > MAX_CLAIMS + specs.len() {
            self.clear();
        }
        for spec in specs {
            let known = self.0.entry(spec.devices.clone()).or_insert_with(|| Matches::compile(spec, catalog));
            if let Ok(matches) = known
                && let Err(why) = matches.catch_up(cache, catalog, budget)?
            {
                *known = Err(why);
            }
        }
        Ok(())
    }

    pub fn get(&self, spec: &Spec) -> Option<&Matches> {
        self.0.get(&spec.devices)?.as_ref().ok()
    }

    /// Why only kube-scheduler can judge a claim that has been prepared.
    pub fn why_delegated(&self, spec: &Spec) -> Option<&WhyDelegated> {
        self.0.get(&spec.devices)?.as_ref().err()
    }
}
