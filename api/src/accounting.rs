//! The metrics from which `kubectl gpu usage` works out who held what. The plugins and the controller serve them.
//!
//! Names are given without the prefix `tessera_`, and those of counters without `_total`.

use serde::{Deserialize, Serialize};

/// 1 for each node whose plugin counts.
pub const COUNTING: &str = "usage_counting";
/// The time for which GPUs were held, by [`State`]. A slice or a share counts by its size.
pub const GPU_SECONDS: &str = "usage_gpu_seconds";
/// The pods that have got their GPUs.
pub const PODS: &str = "usage_pods";
/// The time that those pods took from their creation to their node.
pub const WAIT_SECONDS: &str = "usage_wait_seconds";
/// The longest such time among the pods of the last few minutes.
pub const LONGEST_WAIT_SECONDS: &str = "usage_longest_wait_seconds";
/// 1 for the GpuBudget that counts a namespace's GPUs of one model.
pub const BUDGET: &str = "usage_budget";
/// The GPUs that a team holds beyond its guarantee.
pub const BORROWED_GPUS: &str = "usage_borrowed_gpus";

/// The label that tells one node's counters apart. It starts with the time at which the counter was 0, in seconds since
/// 1970 and ten digits. A counter never starts again under the same ID.
pub const LABEL_ID: &str = "id";
/// The value of a recorded label that neither the pod nor its namespace has. No Kubernetes label can have it.
pub const NO_VALUE: &str = "(none)";
/// The value of the recorded labels on a node that has seen too many different ones.
pub const TOO_MANY_VALUES: &str = "(other)";

/// What a claim's pods were doing with a device that they held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    Busy,
    Idle,
    /// They were suspended, and a guest had the GPU.
    Lent,
    /// Not known, as for a virtual machine or a GPU that does not answer.
    Unmeasured,
    /// They ran as a guest, on a GPU that another pod had lent.
    Guest,
}

impl State {
    const ALL: [State; 5] = [State::Busy, State::Idle, State::Lent, State::Unmeasured, State::Guest];

    /// The value of the label `state`.
    pub fn name(self) -> &'static str {
        match self {
            State::Busy => "busy",
            State::Idle => "idle",
            State::Lent => "lent",
            State::Unmeasured => "unmeasured",
            State::Guest => "guest",
        }
    }

    pub fn named(name: &str) -> Option<State> {
        State::ALL.into_iter().find(|state| state.name() == name)
    }
}

/// The key of a label of pods or namespaces, by which use can be grouped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelKey(String);

impl LabelKey {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The label of the metrics that has this label's value, spelt as kube-state-metrics spells it.
    pub fn in_metrics(&self) -> String {
        format!("label_{}", self.0.replace(['.', '-', '/'], "_"))
    }
}

fn is_name(text: &str, longest: usize) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|character| is_alphanumeric(character) || "-_.".contains(character))
}

impl std::str::FromStr for LabelKey {
    type Err = String;

    fn from_str(key: &str) -> Result<LabelKey, String> {
        let is_valid = match key.split_once('/') {
            Some((prefix, name)) => is_name(prefix, 253) && is_name(name, 63),
            None => is_name(key, 63),
        };
        if is_valid {
            Ok(LabelKey(key.into()))
        } else {
            Err("use the key of a label, such as team or app.kubernetes.io/name".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_keys_of_labels_become_part_of_a_query() {
        assert_eq!(
            "app.kubernetes.io/part-of".parse::<LabelKey>().unwrap().in_metrics(),
            "label_app_kubernetes_io_part_of"
        );
        for key in ["", "a/b/c", "/a", "a)", "a b", "équipe", "-a", &"a".repeat(64)] {
            assert!(key.parse::<LabelKey>().is_err(), "{key}");
        }
    }
}
