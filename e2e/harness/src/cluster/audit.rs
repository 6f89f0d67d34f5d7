//! The API server's audit log of writes to claims' statuses, in a cluster of plain processes.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::text;
use crate::machine::Machine;

/// The API server notes a webhook that it could not call, and so left out, in an annotation that starts like this.
const FAILED_OPEN: &str = "failed-open.validating.webhook.admission.k8s.io/";
const LEDGER_WEBHOOK: &str = "ledger.tessera.dev";
/// The annotation of a write that a standby judged, since it could not reach a leader.
const ADVISORY: &str = "ledger.tessera.dev/advisory";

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

/// Whether the event is of a stored write that no leader checked.
fn is_unchecked(event: &Value) -> bool {
    let mut annotations = event["annotations"].as_object().into_iter().flatten();
    let missed_the_leader =
        annotations.any(|(key, value)| key == ADVISORY || (key.starts_with(FAILED_OPEN) && value == LEDGER_WEBHOOK));
    missed_the_leader && event["responseStatus"]["code"] == 200
}

/// The names of the claims that were allocated with no leader's check.
pub fn unchecked_claims(machine: &Machine) -> Result<BTreeSet<String>> {
    let log = fs::read_to_string(machine.state.join("log/audit.log")).context("reading the audit log")?;
    let mut claims = BTreeSet::new();
    for line in log.lines() {
        let event: Value = serde_json::from_str(line).with_context(|| format!("the audit log has {line}"))?;
        if is_unchecked(&event) {
            claims.insert(text(&event["objectRef"]["name"]).to_owned());
        }
    }
    Ok(claims)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stored_write_that_missed_the_leader_is_unchecked() {
        let event =
            |key: &str, value: &str, code: u16| json!({"annotations": {key: value}, "responseStatus": {"code": code}});
        let failed_open = "failed-open.validating.webhook.admission.k8s.io/round_0_index_0";
        assert!(is_unchecked(&event(failed_open, "ledger.tessera.dev", 200)));
        assert!(is_unchecked(&event("ledger.tessera.dev/advisory", "true", 200)));
        assert!(!is_unchecked(&event(failed_open, "ledger.tessera.dev", 409)));
        assert!(!is_unchecked(&event(failed_open, "policy.example.com", 200)));
        assert!(!is_unchecked(&event("authorization.k8s.io/decision", "allow", 200)));
    }
}
