//! Every resource that a pod requests or a node has, counted as kube-scheduler counts it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use tessera_api::quantity;

use super::Resources;

/// The cap keeps sums over a node's pods from overflowing.
const MAX_AMOUNT: i64 = 1 << 52;

type List = BTreeMap<String, Quantity>;

/// Amounts of resources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Amounts {
    pub resources: Resources,
    /// Ephemeral storage, huge pages and extended resources.
    pub others: BTreeMap<String, i64>,
}

fn requests(requirements: Option<&ResourceRequirements>) -> Option<&List> {
    requirements?.requests.as_ref()
}

/// A running container costs the largest of what it asks for and what it has, unless it can never get the former.
fn of_container(container: &Container, status: Option<&PodStatus>) -> Amounts {
    let wanted = Amounts::listed(requests(container.resources.as_ref()));
    let Some(status) = status else { return wanted };
    let mut containers = [&status.container_statuses, &status.init_container_statuses].into_iter().flatten().flatten();
    let Some(running) = containers.find(|running| running.name == container.name && running.resources.is_some()) else {
        return wanted;
    };
    let has = Amounts::listed(requests(running.resources.as_ref()))
        .combine(&Amounts::listed(running.allocated_resources.as_ref()), i64::max);
    let is_infeasible =
        status.conditions.iter().flatten().any(|condition| {
            condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
        });
    if is_infeasible { has } else { has.combine(&wanted, i64::max) }
}

impl Amounts {
    /// From a resource list, such as a node's `allocatable`.
    pub fn listed(list: Option<&List>) -> Amounts {
        let mut amounts = Amounts::default();
        for (name, text) in list.into_iter().flatten() {
            let amount = text.0.parse::<quantity::Quantity>().unwrap_or_default();
            let units = amount.units().clamp(0, MAX_AMOUNT);
            match name.as_str() {
                "cpu" => amounts.resources.cpu_millis = amount.millis().clamp(0, MAX_AMOUNT),
                "memory" => amounts.resources.memory_bytes = units,
                "pods" => amounts.resources.pods = units,
                _ if units > 0 => {
                    amounts.others.insert(name.clone(), units);
                }
                _ => {}
            }
        }
        amounts
    }

    /// What kube-scheduler charges for a pod.
    pub fn requested_by(spec: &PodSpec, status: Option<&PodStatus>) -> Amounts {
        let mut running = Amounts::default();
        let mut peak = Amounts::default();
        for init in spec.init_containers.iter().flatten() {
            if init.restart_policy.as_deref() == Some("Always") {
                running = running.combine(&of_container(init, status), i64::saturating_add);
            } else {
                let with_sidecars = of_container(init, None).combine(&running, i64::saturating_add);
                peak = peak.combine(&with_sidecars, i64::max);
            }
        }
        for container in &spec.containers {
            running = running.combine(&of_container(container, status), i64::saturating_add);
        }
        let of_pod = Amounts::listed(requests(spec.resources.as_ref()));
        let mut total = running
            .combine(&peak, i64::max)
            .combine(&of_pod, |of_containers, of_pod| if of_pod > 0 { of_pod } else { of_containers })
            .combine(&Amounts::listed(spec.overhead.as_ref()), i64::saturating_add);
        total.resources.pods = 1;
        total
    }

    /// The amount of a resource other than CPU, memory and pods.
    pub fn other(&self, name: &str) -> i64 {
        self.others.get(name).copied().unwrap_or(0)
    }

    /// Joins each amount with the same resource's in `other`. `join` must leave an amount as it is when given 0.
    #[must_use]
    pub fn combine(mut self, other: &Amounts, join: impl Fn(i64, i64) -> i64) -> Amounts {
        self.resources = self.resources.zip(other.resources, &join);
        for (name, amount) in &other.others {
            self.others.insert(name.clone(), join(self.other(name), *amount));
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn asking(name: &str, requests: Value) -> Value {
        json!({"name": name, "resources": {"requests": requests}})
    }

    fn requested(spec: Value, status: Value) -> Amounts {
        Amounts::requested_by(&serde_json::from_value(spec).unwrap(), Some(&serde_json::from_value(status).unwrap()))
    }

    #[test]
    fn sidecars_add_up_and_init_containers_only_peak() {
        let mut sidecar = asking("sidecar", json!({"cpu": "1", "ephemeral-storage": "1Ki"}));
        sidecar["restartPolicy"] = "Always".into();
        let spec = json!({
            "initContainers": [asking("first", json!({"cpu": "4"})), sidecar, asking("late", json!({"cpu": "3500m"}))],
            "containers": [asking("main", json!({"cpu": "2", "memory": "1Gi", "ephemeral-storage": "2Ki"}))],
            "resources": {"requests": {"memory": "3Gi"}},
            "overhead": {"cpu": "100m"},
        });
        let amounts = requested(spec, json!({}));
        assert_eq!(amounts.resources, Resources { cpu_millis: 4600, memory_bytes: 3 << 30, pods: 1 });
        assert_eq!(amounts.other("ephemeral-storage"), 3072);
    }

    #[test]
    fn a_resize_costs_the_larger_side_unless_it_is_infeasible() {
        let cpus = |wanted: &str, conditions: Value| {
            let running = json!({"name": "main", "image": "", "imageID": "", "ready": true, "restartCount": 0,
                "resources": {"requests": {"cpu": "4"}}, "allocatedResources": {"cpu": "3"}});
            let spec = json!({"containers": [asking("main", json!({"cpu": wanted}))]});
            requested(spec, json!({"containerStatuses": [running], "conditions": conditions})).resources.cpu_millis
        };
        let infeasible = json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]);
        assert_eq!([cpus("1", json!([])), cpus("9", json!([])), cpus("9", infeasible)], [4000, 9000, 4000]);
    }
}
