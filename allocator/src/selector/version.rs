//! Kubernetes' semver library. Versions compare by precedence, so build metadata never matters.

use std::cmp::Ordering;
use std::sync::Arc;

use cel::ExecutionError;
use cel::common::types::{CelBool, Type};
use cel::common::value::{CowVal, StaticVal, Val};
use semver::Version;

use super::call::{Args, Outcome, arg, boolean, comparable_value, int, text_arg};

pub(super) const TYPE_NAME: &str = "kubernetes.Semver";
static TYPE: Type = Type::new_unspecified_type(TYPE_NAME);

#[derive(Clone, Debug)]
pub(super) struct CelVersion(Arc<Version>);

impl CelVersion {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let version = Version::parse(text).ok()?;
        // Kubernetes holds the numbers of a pre-release in 64 bits.
        let too_large = |part: &str| part.len() > 19 && is_digits(part) && part.parse::<u64>().is_err();
        (!version.pre.split('.').any(too_large)).then(|| Self(Arc::new(version)))
    }

    pub(super) fn compare(&self, other: &Self) -> Ordering {
        self.0.cmp_precedence(&other.0)
    }
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Drops a leading `v` and leading zeros, and fills in a missing minor or patch number: `v01.2` becomes `1.2.0`.
fn normalize(text: &str) -> String {
    let mut parts = ["0", "0", "0"].map(str::to_owned);
    for (slot, part) in parts.iter_mut().zip(text.strip_prefix('v').unwrap_or(text).splitn(3, '.')) {
        let trimmed = part.trim_start_matches('0');
        let needs_zero = !trimmed.starts_with(|first: char| first.is_ascii_digit());
        *slot = match part.len() {
            0 | 1 => part.to_owned(),
            _ if needs_zero => format!("0{trimmed}"),
            _ => trimmed.to_owned(),
        };
    }
    parts.join(".")
}

fn parse_arg(function: &str, args: &[CowVal]) -> Result<Option<CelVersion>, ExecutionError> {
    let text = text_arg(function, args, 0)?;
    let lenient = args.len() > 1 && *arg::<CelBool>(function, args, 1)?.inner();
    Ok(if lenient { CelVersion::parse(&normalize(text)) } else { CelVersion::parse(text) })
}

pub(super) fn semver<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let text = text_arg("semver", &args, 0)?;
    parse_arg("semver", &args)?.map(CowVal::owned).ok_or_else(|| {
        ExecutionError::function_error("semver", format!("'{text:.64}' is not a semantic version, such as '8.0.0'"))
    })
}

pub(super) fn is_semver<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(boolean(parse_arg("isSemver", &args)?.is_some()))
}

pub(super) fn major<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(int(arg::<CelVersion>("major", &args, 0)?.0.major.cast_signed()))
}

pub(super) fn minor<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(int(arg::<CelVersion>("minor", &args, 0)?.0.minor.cast_signed()))
}

pub(super) fn patch<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(int(arg::<CelVersion>("patch", &args, 0)?.0.patch.cast_signed()))
}

comparable_value!(CelVersion, TYPE);
