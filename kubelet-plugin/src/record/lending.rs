//! What a record says of a claim whose pod lends or borrows a GPU.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tessera_lending::Intent;

use super::{ClaimUid, Record};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Lending {
    /// Whether its containers call CUDA through a gate. That is settled when the claim is prepared.
    pub has_gate: bool,
    pub terms: Terms,
    pub intent: Intent,
    /// When it was last on the GPU, in seconds since 1970.
    pub left_at: i64,
    /// What each of its processes held on the GPU when it was suspended.
    pub bytes: BTreeMap<u32, u64>,
    /// What a restore is to leave free.
    pub spare_bytes: u64,
    /// For a guest, the claims that were on the GPU when it came.
    pub owners: BTreeSet<ClaimUid>,
    /// Why a guest has been ended.
    pub ending: Option<String>,
    /// The last command that has been taken up.
    pub command: Option<String>,
    /// Whether that was to suspend it, and it has not come back since.
    pub is_told_to_suspend: bool,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// What the pod and its namespace said when they were last read. A loan thus needs no API server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Terms {
    pub suspend_after_seconds: Option<u64>,
    /// Whether it has agreed to be suspended as a guest.
    pub may_be_suspended: bool,
    /// Whether its namespace lacks the consent to guests.
    pub is_barred: bool,
    /// What in the pod keeps it from being suspended, and the fix.
    pub objection: Option<String>,
    /// For how long it may fail its liveness probes.
    pub liveness_seconds: Option<u64>,
    pub memory: Vec<Allowance>,
    pub command: Option<String>,
}

/// The RAM that one container, or the whole pod, has asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Allowance {
    pub container: Option<String>,
    pub request: Option<u64>,
    pub limit: Option<u64>,
}

impl Terms {
    /// Whether the pod has asked for its GPU to be lent, in words that can be read or not.
    pub fn offers_gpu(&self) -> bool {
        self.suspend_after_seconds.is_some() || self.objection.is_some()
    }
}

impl Record {
    pub fn is_guest(&self) -> bool {
        self.devices.iter().any(|device| device.id.is_lent())
    }

    pub fn has_gate(&self) -> bool {
        self.lending.as_ref().is_some_and(|lending| lending.has_gate)
    }

    pub fn intent(&self) -> Intent {
        self.lending.as_ref().map_or(Intent::Present, |lending| lending.intent)
    }

    /// Why it has been ended, if it is such a guest.
    pub fn ending(&self) -> Option<&str> {
        self.lending.as_ref()?.ending.as_deref()
    }
}
