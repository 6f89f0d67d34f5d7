//! The CUDA version that a pod needs, and that a driver runs.
//!
//! A node's label holds the version as one number, so that a pod's need becomes a node affinity that kube-scheduler
//! and autoscalers keep to as well.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1::NodeSelectorRequirement;

use crate::config::ConfigError;
use crate::names::{ANNOTATION_CUDA, LABEL_CUDA};

/// A version as CUDA's headers write it: 12040 is 12.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cuda(pub u32);

impl Cuda {
    /// Reads `12`, `12.4` or `12.4.1`. A driver runs every update of a version, so a third number is ignored.
    pub fn parse(text: &str) -> Option<Cuda> {
        let numbers = text.trim().trim_start_matches(['v', 'V']).split('.').map(|number| number.parse().ok());
        match numbers.collect::<Option<Vec<u32>>>()?[..] {
            [major @ 1..100] => Some(Cuda(major * 1000)),
            [major @ 1..100, minor @ 0..100] | [major @ 1..100, minor @ 0..100, _] => {
                Some(Cuda(major * 1000 + minor * 10))
            }
            _ => None,
        }
    }

    /// What a pod with these annotations needs.
    pub fn needed(annotations: &BTreeMap<String, String>) -> Result<Option<Cuda>, ConfigError> {
        let bad = |text: &String| ConfigError {
            field: format!("metadata.annotations[{ANNOTATION_CUDA}]"),
            problem: format!("\"{text:.20}\" is not a CUDA version; use one such as \"12.4\""),
        };
        annotations.get(ANNOTATION_CUDA).map(|text| Cuda::parse(text).ok_or_else(|| bad(text))).transpose()
    }

    /// What holds for the nodes that run this version.
    pub fn requirement(self) -> NodeSelectorRequirement {
        NodeSelectorRequirement {
            key: LABEL_CUDA.into(),
            operator: "Gt".into(),
            values: Some(vec![(self.0 - 1).to_string()]),
        }
    }
}

impl fmt::Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_ordered_by_number_not_by_text() {
        assert!(Cuda::parse("12.10") > Cuda::parse("12.9.1") && Cuda::parse(" v13") > Cuda::parse("12.10"));
        assert_eq!(Cuda::parse("12.4.1").unwrap().to_string(), "12.4");
        assert_eq!(["", "0", "12.", "12.x", "1204", "1.2.3.4"].map(Cuda::parse), [None; 6]);
    }
}
