//! What a plugin says of its owners and guests, in an annotation of the Lease that is its heartbeat.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::names::ANNOTATION_LENDING;

/// One node's report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Report {
    /// By device name, the GPUs that can take a guest, each with the sorted UIDs of its owners' claims.
    pub lendable: BTreeMap<String, Vec<String>>,
    pub pods: Vec<Participant>,
    pub totals: Totals,
    /// Whether the plugin has been told to lend nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_switched_off: bool,
}

/// What has happened since the node booted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Totals {
    /// The time for which guests ran in the place of a suspended owner.
    pub won_seconds: f64,
    /// How often an owner has waited for its GPU, and for how long in all and at most.
    pub returns: u64,
    pub return_seconds: f64,
    pub longest_return_seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    #[default]
    Owner,
    Guest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Standing {
    /// It has the GPU.
    #[default]
    Running,
    /// An owner that has the GPU, and has been idle for long enough.
    Lendable,
    Suspending,
    Suspended,
    Restoring,
    /// A guest that has nothing to suspend, and waits for the GPU.
    Waiting,
    /// A guest that is being evicted.
    Ended,
    /// A state of a later version.
    #[serde(other)]
    Unknown,
}

/// An owner or a guest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Participant {
    /// The device name of the whole GPU.
    pub gpu: String,
    pub namespace: String,
    pub pod: String,
    pub claim: String,
    pub role: Role,
    pub standing: Standing,
    /// Why it cannot be suspended, and the fix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hindrance: Option<String>,
    /// How long an owner must be idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspend_after_seconds: Option<u64>,
    /// How long it waited for its GPU the last time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_return_seconds: Option<f64>,
}

impl Report {
    /// A Lease without the annotation has an empty one.
    pub fn of(heartbeat: &Lease) -> serde_json::Result<Report> {
        heartbeat.annotations().get(ANNOTATION_LENDING).map_or(Ok(Report::default()), |text| serde_json::from_str(text))
    }
}

impl Totals {
    pub fn add_return(&mut self, seconds: f64) {
        self.returns += 1;
        self.return_seconds += seconds;
        self.longest_return_seconds = self.longest_return_seconds.max(seconds);
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Totals) {
        self.won_seconds += other.won_seconds;
        self.returns += other.returns;
        self.return_seconds += other.return_seconds;
        self.longest_return_seconds = self.longest_return_seconds.max(other.longest_return_seconds);
    }
}

impl Participant {
    /// Whether it is an owner that does not have its GPU now.
    pub fn is_away(&self) -> bool {
        self.role == Role::Owner
            && matches!(self.standing, Standing::Suspending | Standing::Suspended | Standing::Restoring)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_ascii_lowercase())
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_ascii_lowercase())
    }
}
