//! Rewrites a pod's spec so that it has claims in place of old resource names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{GPU, Plan, is_device, is_translated};
use crate::pods::{self, push, tolerate, unbind};

/// Takes the old names out of a container, and returns them. Those in `kept` stay, with an amount of zero.
fn strip(container: &mut Value, kept: &BTreeSet<String>) -> Vec<String> {
    let mut names = Vec::new();
    for list in ["/resources/limits", "/resources/requests"] {
        if let Some(Value::Object(amounts)) = container.pointer_mut(list) {
            names.extend(amounts.keys().filter(|name| is_translated(name)).cloned());
            amounts.retain(|name, _| !is_translated(name) || kept.contains(name));
            amounts.iter_mut().filter(|(name, _)| kept.contains(*name)).for_each(|(_, amount)| *amount = "0".into());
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
        let taken =
            |name: &String| spec["resourceClaims"].as_array().into_iter().flatten().any(|it| it["name"] == *name);
        let free = (0..).map(|number| format!("gpu-{number}")).filter(|name| !taken(name));
        let names = Vec::from_iter(free.take(self.claims.len()));
        for (name, ask) in names.iter().zip(&self.claims) {
            push(&mut spec["resourceClaims"], json!({"name": name, "resourceClaimTemplateName": ask.template_name()}));
        }
        let (mut users, mut tolerated) = (self.users.iter(), BTreeSet::from([GPU.to_owned()]));
        for list in ["initContainers", "containers"] {
            for (container, claims) in
                spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().zip(users.by_ref())
            {
                tolerated.extend(strip(container, kept).into_iter().filter(|name| is_device(name)));
                claims
                    .iter()
                    .for_each(|&claim| push(&mut container["resources"]["claims"], json!({"name": names[claim]})));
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
