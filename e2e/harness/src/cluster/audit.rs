//! The API server's audit log of writes to claims' statuses, in a cluster of plain processes.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::text;
use crate::machine::Machine;

/// The API server notes a webhook that it could not call, and so left out, in an annotation that starts like this.
const FAILED_OPEN: &str = "failed-open.validating.webhook.admission.k8s.io/";

/// Turns the log on for the cluster that starts next.
pub fn write_policy(machine: &Machine) -> Result<()> {
    let statuses = json!({"group": "resource.k8s.io", "resources": ["resourceclaims/status"]});
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "verbs": ["update", "patch"], "resources": [statuses]}],
    });
    Ok(fs::write(machine.state.join("audit.json"), policy.to_string())?)
}

/// The names of the claims whose status was stored although the validating `webhook` could not be called.
pub fn written_without(machine: &Machine, webhook: &str) -> Result<BTreeSet<String>> {
    let log = fs::read_to_string(machine.state.join("log/audit.log")).context("reading the audit log")?;
    let mut claims = BTreeSet::new();
    for line in log.lines() {
        let event: Value = serde_json::from_str(line).with_context(|| format!("the audit log has {line}"))?;
        let mut annotations = event["annotations"].as_object().into_iter().flatten();
        let was_left_out = annotations.any(|(key, value)| key.starts_with(FAILED_OPEN) && value == webhook);
        if was_left_out && event["responseStatus"]["code"] == 200 {
            claims.insert(text(&event["objectRef"]["name"]).to_owned());
        }
    }
    Ok(claims)
}
