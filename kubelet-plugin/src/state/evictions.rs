//! The pods that the controller is asked to evict. The requests reach it in the `GpuNode`'s status.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tessera_api::gpunode::Eviction;
use tokio::sync::watch;

use crate::record::{ClaimUid, Record};

const EVICTION_LIFE: Duration = Duration::from_secs(300);

pub struct Evictions {
    /// Each request, and when it was last made.
    requests: Mutex<BTreeMap<ClaimUid, (Eviction, Instant)>>,
    changed: watch::Sender<()>,
}

impl Evictions {
    /// Each request and each withdrawal signals `changed`.
    pub fn new(changed: watch::Sender<()>) -> Evictions {
        Evictions { requests: Mutex::default(), changed }
    }

    /// Asks the controller to evict the claim's pods.
    pub fn request(&self, record: &Record, message: &str, blocked_by: Option<&ClaimUid>) {
        let eviction = Eviction {
            namespace: record.namespace.clone(),
            claim_uid: record.uid.to_string(),
            pods: record.pods.clone(),
            message: message.into(),
            blocked_by_uid: blocked_by.map(ToString::to_string),
        };
        self.requests.lock().insert(record.uid.clone(), (eviction, Instant::now()));
        self.changed.send_replace(());
    }

    /// Takes back a request for eviction, if there is one.
    pub fn withdraw(&self, uid: &ClaimUid) {
        self.requests.lock().remove(uid);
        self.changed.send_replace(());
    }

    /// The requests for eviction that still stand.
    pub fn pending(&self) -> Vec<Eviction> {
        let mut requests = self.requests.lock();
        requests.retain(|_, (_, since)| since.elapsed() < EVICTION_LIFE);
        requests.values().map(|(eviction, _)| eviction.clone()).collect()
    }
}
