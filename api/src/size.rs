//! How much of a GPU someone asks for, in a word: `2`, `1g.10gb`, `10Gi` or `25%`.

use std::fmt;

use crate::MIB;
use crate::config::{Memory, quoted};
use crate::legacy::{self, Ask, Kind, MAX_COUNT, MAX_MIB};
use crate::quantity::Quantity;
use crate::template::Template;

const SIZES: &str = "use a number of GPUs, a MIG profile such as 1g.10gb, or a share such as 10Gi or 25%";
const UNITS: [&str; 12] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "k", "M", "G", "T", "P", "E"];

/// Whole GPUs, a MIG slice, a share, or a GPU for passthrough.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size(Template);

/// Whether `word` is a number followed by `unit`, such as `10gb`.
fn is_amount(word: &str, unit: &str) -> bool {
    word.strip_suffix(unit).is_some_and(|number| number.parse::<u16>().is_ok_and(|number| number > 0))
}

/// A profile as its resource name has it, if `text` is one such as `1g.10gb`, `1c.3g.40gb` or `1g.10gb+me`.
fn profile(text: &str) -> Option<String> {
    let profile = Vec::from_iter(text.split('+').map(str::trim)).join(".");
    let (sizes, extras) = profile.split_at(profile.find("gb")? + "gb".len());
    let has_sizes = match Vec::from_iter(sizes.split('.'))[..] {
        [slices, memory] => is_amount(slices, "g") && is_amount(memory, "gb"),
        [compute, slices, memory] => is_amount(compute, "c") && is_amount(slices, "g") && is_amount(memory, "gb"),
        _ => false,
    };
    let has_plain_extras = extras.is_empty() || extras.starts_with(['.', '-']);
    (has_sizes && has_plain_extras && legacy::is_profile(&profile)).then_some(profile)
}

/// The memory of a share, or else the fix.
fn memory(text: &str) -> Result<Memory, String> {
    let number = text.trim_end_matches(|character: char| character.is_ascii_alphabetic() || character == '%');
    let unit = &text[number.len()..];
    let number = number.trim_end();
    if unit == "%" {
        return match number.parse::<f64>() {
            Ok(percent) if (0.01..=100.0).contains(&percent) => {
                Ok(Memory::BasisPoints((percent * 100.0).round() as u32))
            }
            _ => Err("use a percentage from 0.01% to 100%, or a number of whole GPUs".into()),
        };
    }
    if number.parse::<Quantity>().is_ok() && matches!(unit, "gb" | "gib" | "mb" | "mib") {
        return Err(format!("for a share, write {number}{}i", unit[..1].to_ascii_uppercase()));
    }
    let unit = UNITS.into_iter().find(|known| known.eq_ignore_ascii_case(unit)).unwrap_or(unit);
    let Ok(bytes) = format!("{number}{unit}").parse::<Quantity>() else { return Err(SIZES.into()) };
    match bytes.units() / MIB as i64 {
        ..1 if unit.is_empty() => Err(SIZES.into()),
        ..1 => Err("a share has at least 1Mi".into()),
        mib if mib > i64::from(MAX_MIB) => Err("no GPU has so much memory; use at most 1Ti".into()),
        mib => Ok(Memory::Mib(mib as u32)),
    }
}

/// What lower-case `text` asks for, or else the fix.
fn ask(text: &str) -> Result<Ask, String> {
    if ["gpu", "whole"].contains(&text) {
        return Ok(Ask { kind: Kind::Whole, count: 1 });
    }
    if let Some(profile) = profile(text) {
        return Ok(Ask { kind: Kind::Slice(profile), count: 1 });
    }
    match text.parse::<u32>() {
        Ok(count @ 1..=MAX_COUNT) => Ok(Ask { kind: Kind::Whole, count }),
        Ok(0) => Err(format!("use 1 to {MAX_COUNT} GPUs, or leave the request out")),
        Ok(count) => Err(format!("{count} GPUs cannot be in one claim; use 1 to {MAX_COUNT}, or a share such as 10Gi")),
        Err(_) => Ok(Ask { kind: Kind::Share(memory(text)?, 0), count: 1 }),
    }
}

impl Size {
    /// Reads a size in any letter case. The error says what is wrong, and the fix.
    pub fn parse(text: &str) -> Result<Size, String> {
        let lower = text.trim().to_ascii_lowercase();
        if lower == "vfio" {
            return Ok(Size(Template::passthrough()));
        }
        match ask(&lower) {
            Ok(ask) => Ok(Size(Template::of_ask(ask))),
            Err(fix) => Err(format!("{} is not a size; {fix}", quoted(text.trim()))),
        }
    }

    /// The template of a claim for this much of a GPU of any model.
    pub fn template(&self) -> Template {
        self.0.clone()
    }

    /// The memory, if this is a share.
    pub fn share(&self) -> Option<Memory> {
        match self.0.ask()?.kind {
            Kind::Share(memory, _) => Some(memory),
            _ => None,
        }
    }
}

/// In words, such as `2 whole GPUs` or `a share of 10Gi`.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.ask() {
            None => f.write_str("a GPU for passthrough"),
            Some(Ask { kind: Kind::Slice(profile), .. }) => write!(f, "a {} slice", profile.replacen("gb.", "gb+", 1)),
            Some(Ask { kind: Kind::Share(memory, _), .. }) => write!(f, "a share of {memory}"),
            Some(Ask { count: 1, .. }) => f.write_str("1 whole GPU"),
            Some(Ask { count, .. }) => write!(f, "{count} whole GPUs"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_form_is_read_in_any_case_and_with_stray_spaces() {
        for (text, words) in [
            (" 2\n", "2 whole GPUs"),
            ("32", "32 whole GPUs"),
            ("Whole", "1 whole GPU"),
            ("1G.10GB", "a 1g.10gb slice"),
            ("1g.10gb + ME", "a 1g.10gb+me slice"),
            ("1c.3g.40gb", "a 1c.3g.40gb slice"),
            ("10 gi", "a share of 10Gi"),
            ("1.5GI", "a share of 1536Mi"),
            ("10G", "a share of 9536Mi"),
            ("25 %", "a share of 25%"),
            ("12.5%", "a share of 12.5%"),
            ("VFIO", "a GPU for passthrough"),
        ] {
            assert_eq!(Size::parse(text).unwrap().to_string(), words);
        }
    }

    #[test]
    fn a_bad_size_is_refused_with_the_fix() {
        for (text, fix) in [
            ("10GB", "write 10Gi"),
            ("512 MiB", "write 512Mi"),
            ("0", "use 1 to 32"),
            ("33", "use 1 to 32"),
            ("101%", "to 100%"),
            ("nan%", SIZES),
            ("4Pi", "at most 1Ti"),
            ("1Ki", "at least 1Mi"),
            ("-1", SIZES),
            ("0.5", SIZES),
            ("1 0", SIZES),
            ("g.gb", SIZES),
            ("1g.10gbx", SIZES),
            ("", SIZES),
        ] {
            let problem = Size::parse(text).unwrap_err();
            assert!(problem.starts_with(&format!("{text:?} is not a size")) && problem.contains(fix), "{problem}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_size_survives_its_templates_name(
            text in "[0-9]{1,3}(\\.[0-9]{1,3})? ?(%|gi|MI|G|GB|)|([0-3]c\\.)?[0-7]g\\.[0-9]{1,2}gb([-+.][a-z.+]{0,4})?|\\PC{0,70}"
        ) {
            match Size::parse(&text) {
                Ok(size) => prop_assert_eq!(Template::of_name(&size.template().name()), Some(size.template())),
                Err(problem) => prop_assert!(problem.contains("is not a size; ") && problem.len() < 400, "{problem}"),
            }
        }
    }
}
