//! Whether devices go beside others' or away from them.

use std::collections::BTreeMap;

use crate::config::ConfigError;
use crate::names::ANNOTATION_PLACEMENT;

/// The value of the annotation `tessera.dev/placement`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    Pack,
    Spread,
}

impl Placement {
    /// Reads `pack` or `spread`, in any letter case.
    pub fn parse(text: &str) -> Result<Placement, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "pack" => Ok(Placement::Pack),
            "spread" => Ok(Placement::Spread),
            _ => Err("not a placement; use pack or spread".into()),
        }
    }

    /// What an object with these annotations chooses.
    pub fn of(annotations: &BTreeMap<String, String>) -> Result<Option<Placement>, ConfigError> {
        let parsed = annotations.get(ANNOTATION_PLACEMENT).map(|text| Placement::parse(text)).transpose();
        parsed.map_err(|problem| ConfigError::of_annotation(ANNOTATION_PLACEMENT, problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_annotation_is_read_or_named() {
        let of = |text: &str| Placement::of(&[(ANNOTATION_PLACEMENT.into(), text.into())].into());
        assert_eq!(of(" Spread"), Ok(Some(Placement::Spread)));
        assert_eq!(of("wide").unwrap_err().field, "metadata.annotations[tessera.dev/placement]");
        assert_eq!(Placement::of(&BTreeMap::new()), Ok(None));
    }
}
