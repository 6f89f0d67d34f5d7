//! Reads values that a later version may have written, so that a downgrade does not make a `GpuNode` unreadable.

use serde::{Deserialize, Deserializer};

use super::{Level, Use};

#[derive(Deserialize)]
#[serde(untagged)]
enum Named<T> {
    Known(T),
    Unknown(#[expect(dead_code, reason = "it only makes sure that the value is text")] String),
}

impl<T> Named<T> {
    fn known(self) -> Option<T> {
        match self {
            Named::Known(value) => Some(value),
            Named::Unknown(_) => None,
        }
    }
}

fn known_uses(uses: Vec<Named<Use>>) -> Vec<Use> {
    uses.into_iter().filter_map(Named::known).collect()
}

/// An unknown use allows nothing.
pub fn uses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Use>, D::Error> {
    Vec::deserialize(deserializer).map(known_uses)
}

/// A list of only unknown uses is an empty list, not an absent one, which would allow the fleet's uses.
pub fn optional_uses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Use>>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(known_uses))
}

/// An unknown level is shown, and withdraws nothing. A plugin that withdraws its node also empties its GPUs' uses.
pub fn level<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Level, D::Error> {
    Ok(Named::deserialize(deserializer)?.known().unwrap_or(Level::Warning))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::gpunode::GpuNode;

    #[test]
    fn a_later_versions_values_do_not_hide_the_node() {
        let spec =
            json!({"uses": ["Lent", "MIG"], "gpus": [{"gpu": "a", "uses": ["Lent"]}, {"gpu": "b", "uses": null}]});
        let status =
            json!({"gpus": [{"uses": ["Whole", "Lent"]}], "checks": [{"level": "Notice"}, {"level": "Error"}]});
        let text = json!({"metadata": {}, "spec": spec, "status": status}).to_string();
        let node: GpuNode = serde_json::from_str(&text).unwrap();
        assert_eq!(node.spec.uses, Some(vec![Use::Mig]));
        assert_eq!(node.spec.gpus[0].uses, Some(Vec::new()));
        assert_eq!(node.spec.gpus[1].uses, None);
        let status = node.status.unwrap();
        assert_eq!(status.gpus[0].uses, [Use::Whole]);
        assert_eq!(Vec::from_iter(status.checks.iter().map(|check| check.level)), [Level::Warning, Level::Error]);
    }
}
