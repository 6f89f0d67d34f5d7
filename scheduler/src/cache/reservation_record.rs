//! The Lease that shows a reservation to administrators. Deleting it releases the GPUs.

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::ResourceExt;
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};
use tessera_api::names::{ANNOTATION_RESERVATION, LABEL_RESERVATION};

/// For whom some GPUs of a node are reserved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ReservationRecord {
    /// The Lease's name.
    #[serde(skip)]
    pub name: String,
    pub node: String,
    /// Their device names.
    pub gpus: Vec<String>,
    pub namespace: String,
    pub pod: String,
    /// How long the reservation lasts from the Lease's creation.
    pub seconds: u64,
}

impl ReservationRecord {
    /// `None` if the Lease is no record of a reservation.
    pub fn of(lease: &Lease) -> Option<ReservationRecord> {
        let record = serde_json::from_str(lease.annotations().get(ANNOTATION_RESERVATION)?).ok()?;
        Some(ReservationRecord { name: lease.name_any(), ..record })
    }

    /// A record for an administrator to create. It keeps the GPUs from every pod until it is deleted or expires.
    pub fn by_hand(name: String, node: String, gpus: Vec<String>, seconds: u64) -> ReservationRecord {
        ReservationRecord { name, node, gpus, namespace: String::new(), pod: String::new(), seconds }
    }

    pub fn is_by_hand(&self) -> bool {
        self.pod.is_empty()
    }

    /// The Lease to create in Tessera's namespace.
    pub fn lease(&self) -> Lease {
        Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                labels: Some([(LABEL_RESERVATION.into(), "true".into())].into()),
                annotations: Some([(ANNOTATION_RESERVATION.into(), serde_json::json!(self).to_string())].into()),
                ..Default::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(format!("{}/{}", self.namespace, self.pod)),
                ..Default::default()
            }),
        }
    }
}
