//! The controller's records of GPUs that it reserves for waiting pods.

use std::collections::BTreeMap;

use kube::api::ListParams;
use tessera_api::names::LABEL_RESERVATION;
use tessera_scheduler::{Key, ReservationRecord};

use crate::cluster::{Cluster, list_if_allowed};

/// `None` if the user may not list Leases in Tessera's namespace.
pub async fn read(cluster: &Cluster) -> anyhow::Result<Option<Vec<ReservationRecord>>> {
    let records = ListParams::default().labels(LABEL_RESERVATION);
    list_if_allowed(&cluster.within(&cluster.own_namespace), records, |lease| ReservationRecord::of(&lease)).await
}

/// As `NAMESPACE/POD`, or the command that has made the record.
pub fn pod_of(record: &ReservationRecord) -> String {
    if record.is_by_hand() { "defrag".into() } else { format!("{}/{}", record.namespace, record.pod) }
}

/// One record for each node that has any, with the GPUs that are reserved there for other pods than `pod`.
pub fn kept_from(records: &[ReservationRecord], pod: Option<&Key>) -> Vec<ReservationRecord> {
    let mut by_node = BTreeMap::new();
    for record in records {
        let merged = by_node.entry(&record.node).or_insert_with(|| {
            let mut empty = record.clone();
            empty.gpus.clear();
            empty
        });
        if pod != Some(&Key::new(&record.namespace, &record.pod)) {
            merged.gpus.extend(record.gpus.iter().cloned());
        }
    }
    by_node.into_values().collect()
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn record(node: &str, gpus: &[&str], pod: &str) -> ReservationRecord {
        let (namespace, pod) = pod.split_once('/').unwrap();
        let record = json!({"node": node, "gpus": gpus, "namespace": namespace, "pod": pod, "seconds": 1800});
        serde_json::from_value(record).unwrap()
    }

    #[test]
    fn a_pod_is_kept_from_all_reservations_but_its_own() {
        let records = [record("n", &["0"], "a/one"), record("n", &["1"], "a/two"), record("o", &["2"], "a/one")];
        let gpus = |pod| Vec::from_iter(kept_from(&records, pod).into_iter().map(|record| record.gpus.join(",")));
        assert_eq!(gpus(None), ["0,1", "2"]);
        let one = Key::new("a", "one");
        assert_eq!(
            Vec::from_iter(kept_from(&records, Some(&one)).iter().map(|record| record.gpus.join(","))),
            ["1", ""]
        );
    }
}
