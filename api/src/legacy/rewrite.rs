//! Rewrites a pod's spec so that it has claims in place of old resource names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{GPU, Plan, is_device, is_translated};
use crate::pods::{self, CONTAINER_LISTS, items_mut, push, tolerate, unbind};

/// Takes the old names out of a container, and returns them. Those in `kept` stay, with an amount of zero.
fn strip(container: &mut Value, kept: &BTreeSet<String>) -> Vec<String> {
    let mut names = Vec::new();
    for list in ["/resources/limits", "/resources/requests"] {
        if let Some(Value::Object(amounts)) = container.pointer_mut(list) {
            names.extend(amounts.keys().filter(|name| is_translated(name)).cloned());
            amounts.retain(|name, _| !is_translated(name) || kept.contains(name));
            for (name, amount) in amounts {
                if kept.contains(name) {
                    *amount = "0".into();
                }
            }
        }
    }
    names
}

impl Plan {
    /// Carries the plan out on `spec`, the JSON of the spec that it was made for.
    pub fn rewrite(&self, spec: &mut Value) {
        self.rewrite_keeping(spec, &BTreeSet::new());
    }

    /// The same, but the old names in `kept` stay, with an amount of zero.
    pub fn rewrite_keeping(&self, spec: &mut Value, kept: &BTreeSet<String>) {
        // With no claim to make, an amount of memory or a priority would still keep the pod off every node.
        if !pods::containers(spec).flat_map(pods::resource_names).any(is_translated) {
            return;
        }
        // Another webhook may have added a container since an earlier translation.
        let taken = |name: &String| pods::items(&spec["resourceClaims"]).iter().any(|entry| entry["name"] == *name);
        let free = (0..).map(|number| format!("gpu-{number}")).filter(|name| !taken(name));
        let names = Vec::from_iter(free.take(self.claims.len()));
        for (name, ask) in names.iter().zip(&self.claims) {
            push(&mut spec["resourceClaims"], json!({"name": name, "resourceClaimTemplateName": ask.template_name()}));
        }
        let mut tolerated = BTreeSet::from([GPU.to_owned()]);
        let mut users = self.users.iter();
        for list in CONTAINER_LISTS {
            for (container, claims) in items_mut(spec, list).iter_mut().zip(&mut users) {
                tolerated.extend(strip(container, kept).into_iter().filter(|name| is_device(name)));
                for &claim in claims {
                    push(&mut container["resources"]["claims"], json!({"name": names[claim]}));
                }
            }
        }
        if self.claims.is_empty() {
            return;
        }
        for key in tolerated {
            tolerate(spec, &key);
        }
        unbind(spec);
    }
}
