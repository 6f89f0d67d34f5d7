//! Kubernetes' quantity library.
//!
//! Kubernetes holds a quantity as an integer times a power of ten, and some answers depend on which power the spelling
//! led to: `1.5k` converts to an integer and `1.5Ki` does not. Each value therefore carries that power. A whole number
//! held with a negative power is declined by `isInteger` and `asInteger`.

use std::cmp::Ordering;

use cel::ExecutionError;
use cel::common::types::{CelDouble, CelInt, Type};
use cel::common::value::{CowVal, StaticVal, Val};
use tessera_api::quantity::{Quantity, decimal_exponent};

use super::call::{Args, Outcome, arg, boolean, comparable_value, decline, int, text_arg};

pub(super) const TYPE_NAME: &str = "kubernetes.Quantity";
static TYPE: Type = Type::new_unspecified_type(TYPE_NAME);

/// The power of ten of a quantity that Kubernetes cannot hold in 64 bits as spelled.
const FINEST_SCALE: i32 = -9;

#[derive(Clone, Copy, Debug)]
pub(super) struct CelQuantity {
    value: Quantity,
    scale: i32,
}

impl CelQuantity {
    /// Parses a quantity whose value can be held exactly.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let value = text.parse().ok().filter(|value: &Quantity| !value.is_saturated())?;
        Some(Self { value, scale: spelled_scale(text).unwrap_or(FINEST_SCALE) })
    }

    pub(super) fn compare(&self, other: &Self) -> Ordering {
        self.value.cmp(&other.value)
    }

    fn integer(&self) -> Result<Option<i64>, ExecutionError> {
        let units = self.value.units();
        if Quantity::from_units(units) != self.value {
            Ok(None)
        } else if self.scale >= 0 {
            Ok(Some(units))
        } else {
            Err(decline(format!("whether the quantity {units} counts as an integer depends on its spelling")))
        }
    }
}

/// The power of ten for a spelling short enough to be held in 64 bits.
fn spelled_scale(text: &str) -> Option<i32> {
    let unsigned = text.trim_start_matches(['+', '-']);
    let number_len = unsigned.find(|character: char| character.is_ascii_alphabetic()).unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_len);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = whole.trim_start_matches('0').len().max(1) + fraction.len();
    match ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|binary| *binary == suffix) {
        Some(index) => (fraction.is_empty() && digits + 3 * (index + 1) <= 14).then_some(0),
        None if digits <= 18 => {
            Some(decimal_exponent(suffix)?.saturating_sub(fraction.len() as i32).clamp(FINEST_SCALE, 28))
        }
        None => None,
    }
}

/// Parses an operand, giving `None` only for text that Kubernetes refuses too.
///
/// Kubernetes also takes a number without digits (`Gi`, `+`) and numbers of any length or size.
fn parse_arg(function: &str, args: &[CowVal]) -> Result<Option<CelQuantity>, ExecutionError> {
    let text = text_arg(function, args, 0)?;
    if let Some(quantity) = CelQuantity::parse(text) {
        return Ok(Some(quantity));
    }
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let suffix = unsigned.trim_start_matches(|character: char| character.is_ascii_digit() || character == '.');
    let dots = unsigned[..unsigned.len() - suffix.len()].matches('.').count();
    let exponent = suffix.strip_prefix(['e', 'E']).is_some_and(|exponent| exponent.parse::<i64>().is_ok());
    if !text.is_empty() && dots <= 1 && (exponent || format!("0{suffix}").parse::<Quantity>().is_ok()) {
        return Err(decline(format!("the quantity {text:.64} has no digits, or is too long or too large")));
    }
    Ok(None)
}

pub(super) fn quantity<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let text = text_arg("quantity", &args, 0)?;
    parse_arg("quantity", &args)?.map(CowVal::owned).ok_or_else(|| {
        ExecutionError::function_error("quantity", format!("'{text:.64}' is not a quantity, such as '16Gi' or '500m'"))
    })
}

pub(super) fn is_quantity<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(boolean(parse_arg("isQuantity", &args)?.is_some()))
}

pub(super) fn sign<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(int(arg::<CelQuantity>("sign", &args, 0)?.value.units().signum()))
}

pub(super) fn is_integer<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(boolean(arg::<CelQuantity>("isInteger", &args, 0)?.integer()?.is_some()))
}

pub(super) fn as_integer<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let integer = arg::<CelQuantity>("asInteger", &args, 0)?.integer()?;
    integer.map(int).ok_or_else(|| ExecutionError::function_error("asInteger", "the quantity is not a 64-bit integer"))
}

/// Multiplies in floating point as Kubernetes does, so that the rounding is the same.
pub(super) fn as_approximate_float<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let CelQuantity { value, scale } = *arg("asApproximateFloat", &args, 0)?;
    let mantissa = value.nanos() / 10_i128.pow(scale.abs_diff(FINEST_SCALE));
    let power = 10_i128.pow(scale.unsigned_abs()) as f64;
    Ok(CowVal::owned(CelDouble::from(mantissa as f64 * if scale < 0 { 1.0 / power } else { power })))
}

pub(super) fn add<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    combine("add", &args, Quantity::saturating_add).map(CowVal::owned)
}

pub(super) fn sub<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    combine("sub", &args, Quantity::saturating_sub).map(CowVal::owned)
}

fn combine(
    function: &str,
    args: &[CowVal],
    operation: fn(Quantity, Quantity) -> Quantity,
) -> Result<CelQuantity, ExecutionError> {
    let left: CelQuantity = *arg(function, args, 0)?;
    let right = match arg::<CelInt>(function, args, 1) {
        Ok(units) => CelQuantity { value: Quantity::from_units(*units.inner()), scale: 0 },
        Err(_) => *arg(function, args, 1)?,
    };
    let value = operation(left.value, right.value);
    if value.is_saturated() {
        return Err(decline(format!("the result of {function} is too large")));
    }
    // Past 64 bits Kubernetes switches to big numbers, and never switches back.
    let overflows = [left.value, right.value, value].iter().any(|value| matches!(value.units(), i64::MIN | i64::MAX));
    Ok(CelQuantity { value, scale: if overflows { FINEST_SCALE } else { left.scale.min(right.scale) } })
}

comparable_value!(CelQuantity, TYPE);
