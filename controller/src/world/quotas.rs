//! ResourceQuotas on the resource names from before DRA.
//!
//! Quota admission does not see a name that has been translated. Instead, a translated pod keeps its gate until it
//! fits in every such quota of its namespace. Behind the gate it holds no GPU and brings up no node.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota, ScopedResourceSelectorRequirement};
use tessera_api::legacy::{self, Amounts};
use tessera_api::quantity::Quantity;

use super::{Key, Observed, World};

/// What a pod asks for by the old names, and what scopes select it by.
#[derive(PartialEq)]
pub struct Charge {
    amounts: Amounts,
    priority_class: Option<String>,
    has_deadline: bool,
    /// Whether it has been let in, and so counts.
    admitted: bool,
}

struct Quota {
    /// Each limit's own key, the resource name, and the amount.
    hard: Vec<(String, String, i64)>,
    scopes: Vec<ScopedResourceSelectorRequirement>,
    /// The sum of the admitted charges, unless one has changed since it was taken.
    used: Option<Amounts>,
}

#[derive(Default)]
struct Account {
    quotas: BTreeMap<String, Quota>,
    charges: HashMap<Key, Charge>,
}

/// By namespace.
#[derive(Default)]
pub struct Quotas(HashMap<String, Account>);

impl Charge {
    pub fn new(amounts: Amounts, spec: &PodSpec, admitted: bool) -> Option<Charge> {
        let priority_class = spec.priority_class_name.clone().filter(|name| !name.is_empty());
        let charge = Charge { amounts, priority_class, has_deadline: spec.active_deadline_seconds.is_some(), admitted };
        Some(charge).filter(|it| !it.amounts.is_empty())
    }

    /// A scope that is not judged here selects every pod.
    fn is_in(&self, scope: &ScopedResourceSelectorRequirement) -> bool {
        let listed =
            self.priority_class.as_ref().is_some_and(|name| scope.values.iter().flatten().any(|it| it == name));
        match (scope.scope_name.as_str(), scope.operator.as_str()) {
            ("Terminating", _) => self.has_deadline,
            ("NotTerminating", _) => !self.has_deadline,
            ("PriorityClass", "In") => listed,
            ("PriorityClass", "NotIn") => !listed,
            ("PriorityClass", operator) => self.priority_class.is_some() == (operator == "Exists"),
            _ => true,
        }
    }
}

impl Quotas {
    fn change(&mut self, namespace: &str, change: impl FnOnce(&mut Account)) {
        let account = self.0.entry(namespace.into()).or_default();
        change(account);
        account.quotas.values_mut().for_each(|quota| quota.used = None);
        if account.quotas.is_empty() && account.charges.is_empty() {
            self.0.remove(namespace);
        }
    }

    /// Sets or removes a pod's charge. A pod that was let in stays in.
    pub fn set(&mut self, pod: &Key, charge: Option<Charge>) {
        let known = self.0.get(pod.namespace()).and_then(|account| account.charges.get(pod));
        let charge = charge.map(|it| Charge { admitted: it.admitted || known.is_some_and(|it| it.admitted), ..it });
        if known != charge.as_ref() {
            self.change(pod.namespace(), |account| match charge {
                Some(charge) => drop(account.charges.insert(pod.clone(), charge)),
                None => drop(account.charges.remove(pod)),
            });
        }
    }

    /// Lets the pod in, or says which quota has no room for it.
    pub fn admit(&mut self, pod: &Key, largest_gpu_mib: impl Fn() -> u32) -> Result<(), String> {
        let Some(Account { quotas, charges }) = self.0.get_mut(pod.namespace()) else { return Ok(()) };
        let Some(own) = charges.get(pod).filter(|charge| !charge.admitted) else { return Ok(()) };
        for (name, Quota { hard, scopes, used }) in quotas {
            let selects = |charge: &Charge| scopes.iter().all(|scope| charge.is_in(scope));
            let used = used.get_or_insert_with(|| {
                let mut sum = Amounts::new();
                let counted = charges.values().filter(|it| it.admitted && selects(it)).flat_map(|it| &it.amounts);
                counted.for_each(|(resource, amount)| *sum.entry(resource.clone()).or_default() += amount);
                sum
            });
            for (key, resource, limit) in hard.iter().filter(|_| selects(own)) {
                // With no GPU node a percentage has no size yet. One such pod is let in, so that it brings up a node.
                let is_unsized = |it| legacy::amount_of(it, resource, || 100) > legacy::amount_of(it, resource, || 0);
                if is_unsized(&own.amounts) && is_unsized(used) && largest_gpu_mib() == 0 {
                    return Err(format!(
                        "The pod asks for a part of a GPU, which quota {name} can count only once there is a GPU node. Waiting can help."
                    ));
                }
                let [wanted, used] = [&own.amounts, &*used].map(|it| legacy::amount_of(it, resource, &largest_gpu_mib));
                if wanted > 0 && used + wanted > *limit {
                    let advice = if wanted > *limit {
                        "Waiting will not help; raise the quota or ask for less"
                    } else {
                        "Waiting can help"
                    };
                    return Err(format!(
                        "The pod would exceed quota {name}: it asks for {wanted} of {key}, and {used} of {limit} are in use. {advice}."
                    ));
                }
            }
        }
        self.change(pod.namespace(), |account| {
            account.charges.get_mut(pod).into_iter().for_each(|it| it.admitted = true)
        });
        Ok(())
    }
}

impl Observed for ResourceQuota {
    fn apply(&self, world: &mut World, key: Key, now: Instant) {
        let spec = self.spec.clone().unwrap_or_default();
        let limit = |(key, amount): (String, k8s_openapi::apimachinery::pkg::api::resource::Quantity)| {
            let resource = key.trim_start_matches("requests.").trim_start_matches("limits.").to_owned();
            Some((key, resource, amount.0.parse::<Quantity>().ok()?.units())).filter(|it| legacy::is_translated(&it.1))
        };
        let hard: Vec<_> = spec.hard.into_iter().flatten().filter_map(limit).collect();
        if hard.is_empty() {
            return Self::remove(world, &key, now);
        }
        let named =
            |scope_name| ScopedResourceSelectorRequirement { scope_name, operator: "Exists".into(), values: None };
        let selected = spec.scope_selector.and_then(|it| it.match_expressions).into_iter().flatten();
        let scopes = spec.scopes.into_iter().flatten().map(named).chain(selected).collect();
        world.quotas.change(key.namespace(), |account| {
            _ = account.quotas.insert(key.name().into(), Quota { hard, scopes, used: None })
        });
    }

    fn remove(world: &mut World, key: &Key, _: Instant) {
        world.quotas.change(key.namespace(), |account| _ = account.quotas.remove(key.name()));
    }
}
