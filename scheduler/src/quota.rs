//! ResourceQuotas on the resource names from before DRA, as running totals.
//!
//! Quota admission does not see a name that has been translated. Instead, a translated pod keeps its gate until it
//! fits in every such quota of its namespace. Behind the gate it holds no GPU and brings up no node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSpec, ResourceQuotaSpec, ScopedResourceSelectorRequirement};
use rustc_hash::FxHashMap;
use tessera_allocator::Reason;
use tessera_api::legacy::{self, Amounts};
use tessera_api::quantity::Quantity;

use crate::explanation::{Explanation, Obstacle};
use crate::object::Key;

/// What a pod asks for by the old names, and what scopes select it by.
#[derive(PartialEq, Hash)]
pub struct Charge {
    amounts: Amounts,
    priority_class: Option<String>,
    has_deadline: bool,
    /// Whether it has been let in, and so counts.
    admitted: bool,
}

#[derive(PartialEq)]
struct Limit {
    /// As the quota spells it.
    key: String,
    resource: String,
    amount: i64,
}

struct Quota {
    limits: Vec<Limit>,
    scopes: Vec<ScopedResourceSelectorRequirement>,
    /// The sum of the admitted charges that it selects.
    used: Amounts,
}

#[derive(Default)]
struct Account {
    quotas: BTreeMap<String, Quota>,
    charges: FxHashMap<Key, Charge>,
}

/// By namespace.
#[derive(Default)]
pub struct Quotas(FxHashMap<String, Account>);

impl Charge {
    /// `None` if the pod asks for nothing.
    pub fn new(amounts: Amounts, spec: &PodSpec, admitted: bool) -> Option<Charge> {
        if amounts.is_empty() {
            return None;
        }
        let priority_class = spec.priority_class_name.clone().filter(|name| !name.is_empty());
        Some(Charge { amounts, priority_class, has_deadline: spec.active_deadline_seconds.is_some(), admitted })
    }

    /// A scope that is not judged here selects every pod.
    fn is_in(&self, scope: &ScopedResourceSelectorRequirement) -> bool {
        let is_listed = scope.values.iter().flatten().any(|value| Some(value) == self.priority_class.as_ref());
        match (scope.scope_name.as_str(), scope.operator.as_str()) {
            ("Terminating", _) => self.has_deadline,
            ("NotTerminating", _) => !self.has_deadline,
            ("PriorityClass", "In") => is_listed,
            ("PriorityClass", "NotIn") => !is_listed,
            ("PriorityClass", operator) => self.priority_class.is_some() == (operator == "Exists"),
            _ => true,
        }
    }
}

impl Quota {
    /// `None` if it limits none of the old names.
    fn of(spec: &ResourceQuotaSpec) -> Option<Quota> {
        let limits = Vec::from_iter(spec.hard.iter().flatten().filter_map(|(key, amount)| {
            let resource = key.trim_start_matches("requests.").trim_start_matches("limits.");
            // The API server stores no quota whose amount is not a quantity.
            let amount = amount.0.parse::<Quantity>().ok()?.units();
            legacy::is_translated(resource).then(|| Limit { key: key.clone(), resource: resource.into(), amount })
        }));
        let named = spec.scopes.iter().flatten().map(|name| ScopedResourceSelectorRequirement {
            scope_name: name.clone(),
            operator: "Exists".into(),
            values: None,
        });
        let selected = spec.scope_selector.iter().flat_map(|selector| selector.match_expressions.iter().flatten());
        let scopes = named.chain(selected.cloned()).collect();
        (!limits.is_empty()).then_some(Quota { limits, scopes, used: Amounts::new() })
    }

    fn selects(&self, charge: &Charge) -> bool {
        self.scopes.iter().all(|scope| charge.is_in(scope))
    }

    /// Adds a charge to the total, or takes it away if `sign` is -1.
    fn count(&mut self, charge: &Charge, sign: i64) {
        if charge.admitted && self.selects(charge) {
            for (resource, amount) in &charge.amounts {
                let used = self.used.entry(resource.clone()).or_default();
                *used = used.wrapping_add(amount.wrapping_mul(sign));
            }
        }
    }

    /// Why these charges, which it selects, do not fit together within one of its limits.
    fn refusal(
        &self,
        name: &str,
        limit: &Limit,
        charges: &[&Charge],
        largest_gpu_mib: &dyn Fn() -> u32,
    ) -> Option<Explanation> {
        let explain = |message, helps| Explanation::new(Obstacle::Gpus(Reason::Quota), message, helps);
        let Limit { key, resource, amount: limit } = limit;
        let asker = if charges.len() > 1 { "gang" } else { "pod" };
        // With no GPU node a percentage has no size yet. One such pod is let in, so that it brings up a node.
        let has_percentage =
            |amounts| legacy::amount_of(amounts, resource, || 100) > legacy::amount_of(amounts, resource, || 0);
        let percentages = charges.iter().filter(|charge| has_percentage(&charge.amounts)).count();
        let allowed_percentages = if has_percentage(&self.used) { 0 } else { 1 };
        if percentages > allowed_percentages && largest_gpu_mib() == 0 {
            let why = format!("which quota {name} can count only once there is a GPU node");
            return Some(explain(format!("The {asker} asks for a part of a GPU, {why}. Waiting can help."), true));
        }
        let amounts = charges.iter().map(|charge| legacy::amount_of(&charge.amounts, resource, largest_gpu_mib));
        let wanted = amounts.fold(0, i64::saturating_add);
        let used = legacy::amount_of(&self.used, resource, largest_gpu_mib);
        if wanted > 0 && used.saturating_add(wanted) > *limit {
            let figures = format!("it asks for {wanted} of {key}, and {used} of {limit} are in use");
            let message = format!("The {asker} would exceed quota {name}: {figures}.");
            if wanted <= *limit {
                return Some(explain(format!("{message} Waiting can help."), true));
            }
            let message = format!("{message} Waiting will not help; raise the quota or ask for less.");
            let next_step = format!("ask for a higher quota, or create the {asker} with a smaller request.");
            return Some(explain(message, false).advising(next_step));
        }
        None
    }
}

impl Quotas {
    fn change(&mut self, namespace: &str, change: impl FnOnce(&mut Account) -> bool) -> bool {
        let account = self.0.entry(namespace.into()).or_default();
        let result = change(account);
        if account.quotas.is_empty() && account.charges.is_empty() {
            self.0.remove(namespace);
        }
        result
    }

    /// Stores or removes a quota, and returns whether that changed any limit.
    pub fn set_quota(&mut self, key: &Key, spec: Option<&ResourceQuotaSpec>) -> bool {
        self.change(key.namespace(), |account| {
            let Some(mut quota) = spec.and_then(Quota::of) else { return account.quotas.remove(key.name()).is_some() };
            let old = account.quotas.get(key.name());
            if old.is_some_and(|old| old.limits == quota.limits && old.scopes == quota.scopes) {
                return false;
            }
            for charge in account.charges.values() {
                quota.count(charge, 1);
            }
            account.quotas.insert(key.name().into(), quota);
            true
        })
    }

    fn charge_of(&self, pod: &Key) -> Option<&Charge> {
        self.0.get(pod.namespace())?.charges.get(pod)
    }

    /// Sets or removes a pod's charge, and returns whether a quota may have more room. A pod that was let in stays in.
    pub fn set_charge(&mut self, pod: &Key, mut charge: Option<Charge>) -> bool {
        let known = self.charge_of(pod);
        if let (Some(charge), Some(known)) = (&mut charge, known) {
            charge.admitted |= known.admitted;
        }
        if known == charge.as_ref() {
            return false;
        }
        self.change(pod.namespace(), |account| {
            let old = account.charges.remove(pod);
            for quota in account.quotas.values_mut() {
                if let Some(old) = &old {
                    quota.count(old, -1);
                }
                if let Some(new) = &charge {
                    quota.count(new, 1);
                }
            }
            account.charges.extend(charge.map(|charge| (pod.clone(), charge)));
            !account.quotas.is_empty() && old.is_some_and(|old| old.admitted)
        })
    }

    /// The pod's charge, if a quota has yet to let it in.
    pub fn awaiting(&self, pod: &Key) -> Option<&Charge> {
        let account = self.0.get(pod.namespace())?;
        let charge = account.charges.get(pod)?;
        (!charge.admitted && account.quotas.values().any(|quota| quota.selects(charge))).then_some(charge)
    }

    /// Says which quota has no room for the pod.
    pub fn check(&self, pod: &Key, largest_gpu_mib: &dyn Fn() -> u32) -> Result<(), Explanation> {
        self.check_together(&[pod], largest_gpu_mib)
    }

    /// Says which quota has no room for all of these pods together. They are of one namespace.
    pub fn check_together(&self, pods: &[&Key], largest_gpu_mib: &dyn Fn() -> u32) -> Result<(), Explanation> {
        let Some(account) = pods.first().and_then(|pod| self.0.get(pod.namespace())) else { return Ok(()) };
        let mut refusals = Vec::new();
        for (name, quota) in &account.quotas {
            let awaiting = pods.iter().filter_map(|pod| self.awaiting(pod));
            let charges = Vec::from_iter(awaiting.filter(|charge| quota.selects(charge)));
            refusals
                .extend(quota.limits.iter().filter_map(|limit| quota.refusal(name, limit, &charges, largest_gpu_mib)));
        }
        // A limit that they can never keep to is the one to name.
        match refusals.into_iter().min_by_key(|refusal| refusal.waiting_helps) {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    /// Lets the pod in, so that it counts.
    pub fn admit(&mut self, pod: &Key) {
        if let Some(Account { quotas, charges }) = self.0.get_mut(pod.namespace())
            && let Some(charge) = charges.get_mut(pod)
            && !charge.admitted
        {
            charge.admitted = true;
            for quota in quotas.values_mut() {
                quota.count(charge, 1);
            }
        }
    }
}
