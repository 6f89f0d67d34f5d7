//! The models of GPU that a pod accepts, as parts of product names.
//!
//! A part is kept as words of lower-case letters and digits, joined by hyphens. Nothing else gets past
//! [`Models::parse`], so a part can stand as it is in a CEL string and in an object's name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::config::{ConfigError, quoted};
use crate::names::{ANNOTATION_MODEL, DRIVER};

/// These limits keep a template's name within its 253 characters.
const MAX_PARTS: usize = 8;
const MAX_PART_LENGTH: usize = 60;
const MAX_TOTAL_LENGTH: usize = 128;

/// One or more parts of product names. Letter case does not matter, and a space is the same as a hyphen.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Models(BTreeSet<String>);

/// One part in the form in which it is kept. It is empty if `text` has no word.
fn normalized(text: &str) -> Result<String, String> {
    if !text.chars().all(|character| character.is_ascii_alphanumeric() || matches!(character, ' ' | '-')) {
        return Err(format!(
            "{} is not part of a product name; use letters, digits, spaces and hyphens, and commas between models",
            quoted(text)
        ));
    }
    let words = Vec::from_iter(text.split([' ', '-']).filter(|word| !word.is_empty()));
    let part = words.join("-").to_ascii_lowercase();
    if part.len() > MAX_PART_LENGTH {
        return Err(format!("{} is too long; use at most {MAX_PART_LENGTH} characters of the name", quoted(text)));
    }
    Ok(part)
}

impl Models {
    /// Reads a list such as `h100, H200`. The error says what is wrong, and the fix.
    pub fn parse(text: &str) -> Result<Models, String> {
        let mut parts = text.split(',').map(|part| normalized(part.trim())).collect::<Result<BTreeSet<_>, _>>()?;
        parts.remove("");
        if parts.is_empty() {
            return Err("no model is named; use parts of product names, such as \"h100,h200\"".into());
        }
        if parts.len() > MAX_PARTS {
            return Err(format!("{} models are too many; name at most {MAX_PARTS}", parts.len()));
        }
        if parts.iter().map(String::len).sum::<usize>() > MAX_TOTAL_LENGTH {
            return Err(format!("the list is too long; use shorter parts, of {MAX_TOTAL_LENGTH} characters in all"));
        }
        Ok(Models(parts))
    }

    /// What a pod with these annotations accepts. `None` is any model.
    pub fn of(annotations: &BTreeMap<String, String>) -> Result<Option<Models>, ConfigError> {
        let parsed = annotations.get(ANNOTATION_MODEL).map(|text| Models::parse(text)).transpose();
        parsed.map_err(|problem| ConfigError::of_annotation(ANNOTATION_MODEL, problem))
    }

    /// Whether a GPU of this name is one of them.
    pub fn matches(&self, product_name: &str) -> bool {
        let name = product_name.to_ascii_lowercase().replace(' ', "-");
        self.parts().any(|part| name.contains(part))
    }

    /// The test of [`Models::matches`] as a CEL expression on a device.
    pub fn selector(&self) -> String {
        let name = format!("device.attributes['{DRIVER}'].productName");
        let tests = self.parts().map(|part| format!("{name}.lowerAscii().replace(' ', '-').contains('{part}')"));
        format!("has({name}) && ({})", Vec::from_iter(tests).join(" || "))
    }

    /// In alphabetical order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }
}

/// As the annotation takes it: `h100,h200`.
impl fmt::Display for Models {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.parts()).join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn case_order_spaces_and_hyphens_do_not_matter() {
        let models = Models::parse(" H200,a100  SXM4 , h200,\n").unwrap();
        assert_eq!(models.to_string(), "a100-sxm4,h200");
        assert!(models.matches("NVIDIA A100-SXM4-80GB") && models.matches("NVIDIA H200"));
        assert!(!models.matches("NVIDIA A100 80GB PCIe"));
    }

    #[test]
    fn a_bad_list_is_refused_with_the_fix() {
        let long = |letter: &str| letter.repeat(50);
        for (text, words) in [
            (" , -".to_owned(), "such as \"h100,h200\""),
            ("h100|h200".to_owned(), "commas between models"),
            ("it's".to_owned(), "use letters"),
            ("a".repeat(61), "at most 60"),
            ("1,2,3,4,5,6,7,8,9".to_owned(), "at most 8"),
            ([long("a"), long("b"), long("c")].join(","), "128 characters"),
        ] {
            let error = Models::of(&[(ANNOTATION_MODEL.into(), text)].into()).unwrap_err().to_string();
            assert!(
                error.starts_with("metadata.annotations[tessera.dev/gpu-model]") && error.contains(words),
                "{error}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn only_plain_parts_get_through(text in "([a-cA-C0-9 ,-]{1,9}|[a ,'\"\\\\.\n)é]){0,6}") {
            match Models::parse(&text) {
                Ok(models) => {
                    prop_assert!(models.parts().all(|part| part.bytes().all(|byte| b"abc0123456789-".contains(&byte))));
                    prop_assert_eq!(Models::parse(&models.to_string()), Ok(models));
                }
                Err(problem) => prop_assert!(problem.contains("; ") && !problem.contains('\n'), "{problem}"),
            }
        }
    }
}
