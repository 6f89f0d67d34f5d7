//! The list functions that the `cel` crate lacks: Kubernetes' list library, sets, and lists of optionals.

use std::cmp::Ordering;

use cel::ExecutionError;
use cel::common::types::{CelList, CelOptional, Kind};
use cel::common::value::{CowVal, Val};

use super::call::{Args, Outcome, arg, boolean, decline, int, list, mismatch, position};
use super::strings;

type Items<'v> = [Box<dyn Val + 'v>];

fn items<'a, 'v>(function: &str, args: &'a [CowVal<'_, 'v>], index: usize) -> Result<&'a Items<'v>, ExecutionError> {
    arg::<CelList>(function, args, index).map(CelList::inner)
}

/// Kubernetes passes over a pair that has no order, in a way that differs by function, so such a pair is declined.
fn order(function: &str, left: &dyn Val, right: &dyn Val) -> Result<Ordering, ExecutionError> {
    let comparer = left.as_comparer().ok_or_else(|| mismatch(function, &[CowVal::Borrowed(left)]))?;
    comparer.compare(right).map_err(|_| decline(format!("{function} is applied to values that have no order")))
}

pub(super) fn is_sorted<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let items = items("isSorted", &args, 0)?;
    for (previous, item) in items.first().into_iter().chain(items).zip(items) {
        if order("isSorted", &**previous, &**item)?.is_gt() {
            return Ok(boolean(false));
        }
    }
    Ok(boolean(true))
}

pub(super) fn min<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    extreme("min", args, Ordering::Less)
}

pub(super) fn max<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    extreme("max", args, Ordering::Greater)
}

fn extreme<'b, 'v>(function: &str, args: Args<'b, 'v>, better: Ordering) -> Outcome<'b, 'v> {
    let items = items(function, &args, 0)?;
    let mut best = items.first().ok_or_else(|| ExecutionError::function_error(function, "the list is empty"))?;
    for item in items {
        if order(function, &**item, &**best)? == better {
            best = item;
        }
    }
    Ok(CowVal::Owned(best.clone()))
}

pub(super) fn sum<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let Some((first, rest)) = items("sum", &args, 0)?.split_first() else { return Ok(int(0)) };
    if !matches!(first.get_type().kind(), Kind::Int | Kind::UInt | Kind::Double) {
        return Err(ExecutionError::function_error("sum", "the list must hold numbers"));
    }
    let mut total = first.clone();
    for item in rest {
        total = total.as_adder().ok_or_else(|| mismatch("sum", &args))?.add(&**item)?.into_owned();
    }
    Ok(CowVal::Owned(total))
}

pub(super) fn index_of<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    match (items("indexOf", &args, 0), &args[..]) {
        (Ok(items), [_, wanted]) => Ok(position(items.iter().position(|item| item.equals(&**wanted)))),
        _ => strings::index_of(args),
    }
}

pub(super) fn last_index_of<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    match (items("lastIndexOf", &args, 0), &args[..]) {
        (Ok(items), [_, wanted]) => Ok(position(items.iter().rposition(|item| item.equals(&**wanted)))),
        _ => strings::last_index_of(args),
    }
}

/// Unlike the crate's, this does not take a string.
pub(super) fn reverse<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(list(items("reverse", &args, 0)?.iter().rev().cloned()))
}

pub(super) fn first<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(CelOptional::from(items("first", &args, 0)?.first().cloned())))
}

pub(super) fn last<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(CelOptional::from(items("last", &args, 0)?.last().cloned())))
}

/// The values of the optionals that hold one.
pub(super) fn unwrap_optionals<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let mut values = Vec::new();
    for item in items("unwrapOpt", &args, 0)? {
        let optional = item.downcast_ref::<CelOptional>().ok_or_else(|| mismatch("unwrapOpt", &args))?;
        values.extend(optional.option().map(Val::clone_as_boxed));
    }
    Ok(list(values.into_iter()))
}

pub(super) fn sets_contains<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(boolean(covers(items("sets.contains", &args, 0)?, items("sets.contains", &args, 1)?)))
}

pub(super) fn sets_equivalent<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let left = items("sets.equivalent", &args, 0)?;
    let right = items("sets.equivalent", &args, 1)?;
    Ok(boolean(covers(left, right) && covers(right, left)))
}

pub(super) fn sets_intersects<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let left = items("sets.intersects", &args, 0)?;
    let right = items("sets.intersects", &args, 1)?;
    Ok(boolean(left.iter().any(|item| right.contains(item))))
}

fn covers<'v>(set: &Items<'v>, subset: &Items<'v>) -> bool {
    subset.iter().all(|item| set.contains(item))
}
