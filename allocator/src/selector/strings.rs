//! The string functions that the `cel` crate lacks or answers differently. Indexes count code points.

use std::sync::LazyLock;

use cel::common::types::{CelBool, CelDouble, CelInt, CelList, CelString, CelUInt};
use cel::common::value::{CowVal, Val};
use cel::{Env, ExecutionError};

use super::call::{Args, Outcome, arg, boolean, decline, list, mismatch, optional_int_arg, position, text, text_arg};
use super::pattern::Pattern;

pub(super) fn index_of<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let (offset, starts) = occurrences("indexOf", &args)?;
    Ok(position(starts.into_iter().find(|&start| offset.is_none_or(|offset| start >= offset))))
}

pub(super) fn last_index_of<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let (offset, starts) = occurrences("lastIndexOf", &args)?;
    Ok(position(starts.into_iter().rfind(|&start| offset.is_none_or(|offset| start <= offset))))
}

/// The offset operand, and every index at which the second operand occurs in the first.
fn occurrences(function: &str, args: &[CowVal]) -> Result<(Option<usize>, Vec<usize>), ExecutionError> {
    let haystack = text_arg(function, args, 0)?;
    let needle = text_arg(function, args, 1)?;
    // For an offset outside the string, some releases of cel-go give an error and others -1.
    let inside = |offset: i64| {
        let index = usize::try_from(offset).ok().filter(|&index| index < haystack.chars().count());
        index.ok_or_else(|| decline(format!("the offset {offset} of {function} is outside the string")))
    };
    let offset = optional_int_arg(function, args, 2)?.map(inside).transpose()?;
    let boundaries = haystack.char_indices().map(|(byte, _)| byte).chain([haystack.len()]);
    let starts = boundaries.enumerate().filter(|&(_, byte)| haystack[byte..].starts_with(needle));
    Ok((offset, starts.map(|(index, _)| index).collect()))
}

/// The crate's conversion, except for the doubles that Go writes with an exponent.
pub(super) fn string<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    static STANDARD_LIBRARY: LazyLock<Env> = LazyLock::new(Env::stdlib);
    if let Ok(double) = arg::<CelDouble>("string", &args, 0)
        && *double.inner() != 0.0
        && !(1e-4..1e6).contains(&double.inner().abs())
    {
        return Err(decline("string() is applied to a very large or very small double".to_owned()));
    }
    let convert = STANDARD_LIBRARY.find_overload("string", &args).ok_or_else(|| mismatch("string", &args))?;
    convert(args)
}

/// Splits a format string at its `%s` and `%d` clauses, giving the text before each and the verb, then the rest.
///
/// The crate follows a later specification than Kubernetes for the other clauses.
pub(super) fn format_clauses(template: &str) -> Result<(Vec<(String, char)>, String), String> {
    let mut clauses = Vec::new();
    let mut literal = String::new();
    let mut chars = template.chars();
    while let Some(character) = chars.next() {
        if character != '%' {
            literal.push(character);
            continue;
        }
        match chars.next() {
            Some('%') => literal.push('%'),
            Some(verb @ ('s' | 'd')) => clauses.push((std::mem::take(&mut literal), verb)),
            _ => return Err("format() has a clause other than %s and %d".to_owned()),
        }
    }
    Ok((clauses, literal))
}

pub(super) fn format<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let (clauses, rest) = format_clauses(text_arg("format", &args, 0)?).map_err(decline)?;
    let mut values = arg::<CelList>("format", &args, 1)?.inner().iter();
    let mut output = String::new();
    for (literal, verb) in clauses {
        let value = values.next().ok_or_else(|| ExecutionError::function_error("format", "too few values"))?;
        output += &literal;
        output += &render(&**value, verb)
            .ok_or_else(|| decline(format!("format() applies %{verb} to a {}", value.get_type().name())))?;
    }
    Ok(text(output + &rest))
}

fn render(value: &dyn Val, verb: char) -> Option<String> {
    let integer = value.downcast_ref::<CelInt>().map(|int| int.inner().to_string());
    let integer = integer.or_else(|| value.downcast_ref::<CelUInt>().map(|uint| uint.inner().to_string()));
    if verb == 'd' {
        return integer;
    }
    integer
        .or_else(|| value.downcast_ref::<CelString>().map(|string| string.inner().to_owned()))
        .or_else(|| value.downcast_ref::<CelBool>().map(|flag| flag.inner().to_string()))
}

/// The first matches of the second argument in the first.
fn found(function: &str, args: &[CowVal], limit: usize) -> Result<Vec<String>, ExecutionError> {
    let subject = text_arg(function, args, 0)?;
    let pattern = Pattern::compile(text_arg(function, args, 1)?).map_err(decline)?;
    Ok(pattern.find_all(subject).map_err(decline)?.take(limit).map(String::from).collect())
}

pub(super) fn matches<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(boolean(!found("matches", &args, 1)?.is_empty()))
}

pub(super) fn find<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(text(found("find", &args, 1)?.concat()))
}

/// Successive matches up to the limit, if that is not negative.
pub(super) fn find_all<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let limit = optional_int_arg("findAll", &args, 2)?.and_then(|limit| usize::try_from(limit).ok());
    Ok(list(found("findAll", &args, limit.unwrap_or(usize::MAX))?.into_iter().map(|part| text(part).into_owned())))
}
