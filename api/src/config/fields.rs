//! Reads JSON values so that every error names its field. Letter case does not matter.

use serde_json::Value;

use super::ConfigError;
use crate::MIB;
use crate::quantity::Quantity;

/// A value and where it stands.
pub struct Field<'a> {
    pub path: String,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn error(&self, problem: impl Into<String>) -> ConfigError {
        ConfigError { field: self.path.clone(), problem: problem.into() }
    }

    /// The error for a value that is not `wanted`.
    pub fn expected(&self, wanted: &str) -> ConfigError {
        let text = self.value.to_string();
        self.error(format!("{} is not allowed; use {wanted}", &text[..text.floor_char_boundary(60)]))
    }

    /// The members of an object, without the null ones.
    pub fn members(&self) -> Result<Vec<(&'a str, Field<'a>)>, ConfigError> {
        let object = self.value.as_object().ok_or_else(|| self.expected("a map of fields"))?;
        let member = |(key, value): (&'a String, &'a Value)| {
            let path = format!("{}.{}", self.path, &key[..key.floor_char_boundary(60)]);
            (key.as_str(), Field { path, value })
        };
        Ok(object.iter().filter(|(_, value)| !value.is_null()).map(member).collect())
    }

    /// The members called `names`. Any other member is an error.
    pub fn fields<const N: usize>(&self, names: [&str; N]) -> Result<[Option<Field<'a>>; N], ConfigError> {
        let mut found = [const { None }; N];
        for (key, member) in self.members()? {
            let Some(index) = names.iter().position(|name| name.eq_ignore_ascii_case(key)) else {
                return Err(member.error(format!("unknown field; remove it or use one of {}", names.join(", "))));
            };
            if found[index].is_some() {
                return Err(member.error("given twice; remove one"));
            }
            found[index] = Some(member);
        }
        Ok(found)
    }

    /// The error for a member that must be there.
    pub fn missing(&self, name: &str, fix: &str) -> ConfigError {
        ConfigError { field: format!("{}.{name}", self.path), problem: format!("missing; set it to {fix}") }
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let text = self.value.as_str().unwrap_or_default().trim();
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        chosen.map(|(_, value)| *value).ok_or_else(|| self.expected(&format!("one of {}", names())))
    }

    pub fn flag(&self) -> Result<bool, ConfigError> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    /// A string or a number, as text.
    pub fn text(&self) -> String {
        self.value.as_str().map_or_else(|| self.value.to_string(), |text| text.trim().to_owned())
    }

    /// A whole percentage from `least` to 100, with or without its sign.
    pub fn percent(&self, least: u32) -> Result<u32, ConfigError> {
        // A client that has only floats sends 50.0.
        match self.text().trim_end_matches('%').trim_end().parse::<f64>() {
            Ok(percent) if percent.fract() == 0.0 && (f64::from(least)..=100.0).contains(&percent) => {
                Ok(percent as u32)
            }
            _ => Err(self.expected(&format!("a whole number from {least} to 100"))),
        }
    }

    /// A quantity of at least 1Mi, rounded down to MiB.
    pub fn mebibytes(&self, wanted: &str) -> Result<u32, ConfigError> {
        match self.text().parse::<Quantity>().map(|bytes| bytes.units() / MIB as i64) {
            Ok(mib @ 1..) => u32::try_from(mib).map_err(|_| {
                self.error(format!("{} is too large; use no more than a GPU has, such as 10Gi", self.text()))
            }),
            _ => Err(self.expected(wanted)),
        }
    }
}
