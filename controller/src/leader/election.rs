//! Decides from successive readings of the Lease whether a replica may take it. Nothing here does I/O.
//!
//! A leader learns only at its next renewal that its Lease was deleted. So a Lease that is missing, or was made anew
//! with no holder, is not free at once: every replica but the leader waits it out, as it would a holder's.

use std::net::IpAddr;
use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;

use super::LEASE;

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Write the Lease with this replica as its holder.
    Take,
    /// Another replica holds it, and was last seen to change it at `renewed`.
    Follow { address: Option<IpAddr>, renewed: Instant },
    /// A replica may still lead on a Lease that is gone.
    Wait,
}

/// The last reading. Both names are `None` if the Lease was missing.
struct Seen {
    uid: Option<String>,
    version: Option<String>,
    since: Instant,
}

pub struct Election {
    identity: String,
    seen: Option<Seen>,
    /// When the Lease was found to be deleted, unless a replica has held it since.
    deleted: Option<Instant>,
}

impl Election {
    pub fn new(identity: String) -> Election {
        Election { identity, seen: None, deleted: None }
    }

    /// Notes a reading, and returns since when the Lease has been like this.
    fn note(&mut self, lease: Option<&Lease>, now: Instant) -> Instant {
        let uid = lease.and_then(|lease| lease.metadata.uid.clone());
        let version = lease.and_then(|lease| lease.metadata.resource_version.clone());
        let is_deleted = match &self.seen {
            Some(seen) if seen.uid == uid && seen.version == version => return seen.since,
            Some(seen) => seen.uid != uid,
            None => lease.is_none(),
        };
        if is_deleted {
            self.deleted = Some(now);
        }
        self.seen = Some(Seen { uid, version, since: now });
        now
    }

    /// `leads` says whether this replica's last renewal still holds.
    pub fn decide(&mut self, lease: Option<&Lease>, leads: bool, now: Instant) -> Decision {
        let unchanged_since = self.note(lease, now);
        let holder = lease.and_then(|lease| lease.spec.as_ref()?.holder_identity.as_deref()).unwrap_or_default();
        if holder.is_empty() {
            let may_be_held = !leads && self.deleted.is_some_and(|deleted| now - deleted < LEASE);
            return if may_be_held { Decision::Wait } else { Decision::Take };
        }
        self.deleted = None;
        if holder == self.identity || now - unchanged_since >= LEASE {
            return Decision::Take;
        }
        let address = holder.rsplit('_').next().and_then(|address| address.parse().ok());
        Decision::Follow { address, renewed: unchanged_since }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    const OWN: &str = "own_10.0.0.1";
    const OTHER: &str = "other_10.0.0.2";

    struct Replica {
        election: Election,
        start: Instant,
        leads: bool,
    }

    impl Replica {
        fn standby() -> Replica {
            Replica { election: Election::new(OWN.into()), start: Instant::now(), leads: false }
        }

        /// A Lease is given as its UID, version and holder.
        fn reads(&mut self, second: u64, lease: Option<(&str, &str, &str)>) -> Decision {
            let lease = lease.map(|(uid, version, holder)| {
                let lease =
                    json!({"metadata": {"uid": uid, "resourceVersion": version}, "spec": {"holderIdentity": holder}});
                serde_json::from_value(lease).unwrap()
            });
            self.election.decide(lease.as_ref(), self.leads, self.start + Duration::from_secs(second))
        }

        fn following(&self, renewed: u64) -> Decision {
            Decision::Follow { address: Some([10, 0, 0, 2].into()), renewed: self.start + Duration::from_secs(renewed) }
        }
    }

    #[test]
    fn the_charts_empty_lease_is_taken_at_once() {
        assert_eq!(Replica::standby().reads(0, Some(("a", "1", ""))), Decision::Take);
    }

    #[test]
    fn a_holder_is_followed_until_it_stops_renewing() {
        let mut replica = Replica::standby();
        assert_eq!(replica.reads(0, Some(("a", "1", OTHER))), replica.following(0));
        assert_eq!(replica.reads(9, Some(("a", "2", OTHER))), replica.following(9));
        assert_eq!(replica.reads(18, Some(("a", "2", OTHER))), replica.following(9));
        assert_eq!(replica.reads(19, Some(("a", "2", OTHER))), Decision::Take);
    }

    #[test]
    fn the_leader_makes_a_deleted_lease_again_at_once() {
        let mut replica = Replica { leads: true, ..Replica::standby() };
        assert_eq!(replica.reads(0, Some(("a", "1", OWN))), Decision::Take);
        assert_eq!(replica.reads(2, None), Decision::Take);
        assert_eq!(replica.reads(4, Some(("b", "3", OTHER))), replica.following(4));
    }

    #[test]
    fn every_other_replica_waits_out_a_deleted_lease() {
        let nothing = None;
        let made_anew = Some(("b", "2", ""));
        let followed = Some(("a", "1", OTHER));
        let held_long_ago = Some(("a", "1", OWN));
        for (before, after) in [(followed, nothing), (followed, made_anew), (held_long_ago, nothing)] {
            let mut replica = Replica::standby();
            replica.reads(0, before);
            assert_eq!(replica.reads(5, after), Decision::Wait);
            assert_eq!(replica.reads(14, after), Decision::Wait);
            assert_eq!(replica.reads(15, after), Decision::Take);
        }
    }

    #[test]
    fn a_new_replica_cannot_know_that_nobody_holds_a_missing_lease() {
        let mut replica = Replica::standby();
        assert_eq!(replica.reads(0, None), Decision::Wait);
        assert_eq!(replica.reads(10, None), Decision::Take);
    }

    #[test]
    fn a_lease_that_is_given_up_is_free_even_soon_after_a_deletion() {
        let mut replica = Replica::standby();
        replica.reads(0, None);
        replica.reads(1, Some(("b", "2", OTHER)));
        assert_eq!(replica.reads(2, Some(("b", "3", ""))), Decision::Take);
    }
}
