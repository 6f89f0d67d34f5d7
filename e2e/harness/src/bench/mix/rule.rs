//! The affinity and spread of the realistic mix.

use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::{ZONE_LABEL, weighted};

const HOST_LABEL: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strength {
    Hard,
    Soft,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Constraint {
    /// Topology spread over zones, with a skew of 1.
    SpreadOverZones,
    /// Pod anti-affinity by hostname, between the replicas.
    OnePerNode,
    /// Pod affinity by zone, between the replicas.
    ShareAZone,
    /// Node affinity for one zone.
    InZone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub constraint: Constraint,
    pub strength: Strength,
}

/// Each constraint with its weight as a hard rule and as a soft one. Keeping replicas apart is the commonest.
const WEIGHTS: [(Constraint, u32, u32); 4] = [
    (Constraint::SpreadOverZones, 15, 25),
    (Constraint::OnePerNode, 10, 25),
    (Constraint::ShareAZone, 5, 5),
    (Constraint::InZone, 10, 5),
];

impl Rule {
    pub fn draw(rng: &mut StdRng) -> Rule {
        let (constraint, hard, soft) = weighted(rng, &WEIGHTS.map(|row @ (_, hard, soft)| (row, hard + soft)));
        Rule { constraint, strength: weighted(rng, &[(Strength::Hard, hard), (Strength::Soft, soft)]) }
    }

    fn pod_term(self, selector: &Value, key: &str) -> Value {
        let term = json!({"labelSelector": selector, "topologyKey": key});
        match self.strength {
            Strength::Hard => json!({REQUIRED: [term]}),
            Strength::Soft => json!({PREFERRED: [{"weight": 100, "podAffinityTerm": term}]}),
        }
    }

    fn node_term(self, zone: &str) -> Value {
        let term = json!({"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": [zone]}]});
        match self.strength {
            Strength::Hard => json!({REQUIRED: {"nodeSelectorTerms": [term]}}),
            Strength::Soft => json!({PREFERRED: [{"weight": 100, "preference": term}]}),
        }
    }

    /// Writes the rule into the spec of a pod whose replicas have this value of the label `app`.
    pub fn add_to(self, spec: &mut Value, app: &str, zone: &str) {
        let selector = json!({"matchLabels": {"app": app}});
        match self.constraint {
            Constraint::SpreadOverZones => {
                let otherwise = if self.strength == Strength::Hard { "DoNotSchedule" } else { "ScheduleAnyway" };
                spec["topologySpreadConstraints"] = json!([
                    {"maxSkew": 1, "topologyKey": ZONE_LABEL, "whenUnsatisfiable": otherwise, "labelSelector": selector}
                ]);
            }
            Constraint::OnePerNode => spec["affinity"]["podAntiAffinity"] = self.pod_term(&selector, HOST_LABEL),
            Constraint::ShareAZone => spec["affinity"]["podAffinity"] = self.pod_term(&selector, ZONE_LABEL),
            Constraint::InZone => spec["affinity"]["nodeAffinity"] = self.node_term(zone),
        }
    }
}
