//! Checks that one of the controller's replicas leads. They can all be ready while none does.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use tessera_api::gpunode::Check;
use tessera_api::names::CONTROLLER;

use crate::cluster::{Cluster, said};

/// A leader renews its Lease twice in this time, and a standby takes up one that was given up.
const WATCH_FOR: Duration = Duration::from_secs(5);

/// Who holds the Lease, and when they last renewed it.
fn renewal(lease: Option<&Lease>) -> Option<(&str, Timestamp)> {
    let spec = lease?.spec.as_ref()?;
    let holder = spec.holder_identity.as_deref().filter(|holder| !holder.is_empty())?;
    Some((holder, spec.renew_time.as_ref()?.0))
}

fn was_just_renewed(lease: Option<&Lease>, now: Timestamp) -> bool {
    renewal(lease).is_some_and(|(_, when)| now.duration_since(when).unsigned_abs() < WATCH_FOR)
}

/// What is wrong, given the Lease at the start and at the end of [`WATCH_FOR`]. No clocks are compared, since this
/// machine's may be off.
fn judge(before: Option<&Lease>, after: Option<&Lease>, namespace: &str) -> Option<Check> {
    let logs = format!("see `kubectl -n {namespace} logs -l app.kubernetes.io/name={CONTROLLER}`");
    let (state, fix) = match renewal(after) {
        None if after.is_none() => ("is missing", "run `helm upgrade` with your values, which makes it again".into()),
        None => ("has no holder", logs),
        last if last == renewal(before) => ("is not being renewed", logs),
        Some(_) => return None,
    };
    Some(Check::error("leader", format!("no replica leads, so GPU pods wait: Lease {CONTROLLER} {state}"), fix))
}

/// A finding only if something is wrong.
pub async fn check(cluster: &Cluster) -> anyhow::Result<Option<Check>> {
    let leases = cluster.within::<Lease>(&cluster.own_namespace);
    let before = leases.get_opt(CONTROLLER).await.map_err(said)?;
    if was_just_renewed(before.as_ref(), Timestamp::now()) {
        return Ok(None);
    }
    tokio::time::sleep(WATCH_FOR).await;
    let after = leases.get_opt(CONTROLLER).await.map_err(said)?;
    Ok(judge(before.as_ref(), after.as_ref(), &cluster.own_namespace))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lease(holder: &str, second: u32) -> Lease {
        let spec = json!({"holderIdentity": holder, "renewTime": format!("1970-01-01T00:00:{second:02}.000000Z")});
        serde_json::from_value(json!({"spec": spec})).unwrap()
    }

    #[test]
    fn a_lease_that_nobody_renews_is_an_error() {
        let held = lease("a", 0);
        for (after, state) in
            [(None, "missing"), (Some(&lease("", 2)), "no holder"), (Some(&held), "not being renewed")]
        {
            let check = judge(Some(&held), after, "ns").unwrap();
            assert!(check.message.contains(state), "{check:?}");
        }
    }

    #[test]
    fn a_wrong_clock_or_a_handover_is_none() {
        let held = lease("a", 0);
        assert!(was_just_renewed(Some(&held), Timestamp::from_second(2).unwrap()));
        assert!(!was_just_renewed(Some(&held), Timestamp::from_second(-600).unwrap()));
        assert_eq!(judge(Some(&held), Some(&lease("a", 4)), "ns"), None);
        assert_eq!(judge(None, Some(&held), "ns"), None);
    }
}
