//! What the bodies of library functions share: typed arguments, results and errors.
//!
//! A body gets its operands in order, the receiver first. It may also decline, when it cannot tell what Kubernetes
//! would answer for these values. Declining is an error like any other to the interpreter, so `true || x` stays true.

use std::cell::Cell;

use cel::ExecutionError;
use cel::common::types::{CelBool, CelInt, CelList, CelString};
use cel::common::value::{CowVal, FromVal, Val};

pub(super) type Args<'b, 'v> = Vec<CowVal<'b, 'v>>;
pub(super) type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

thread_local! {
    /// Why a call declined during the evaluation running on this thread. Of two errors `&&` and `||` keep only one,
    /// and a body gets no context, so the reason cannot travel in the error.
    static DECLINED: Cell<Option<String>> = const { Cell::new(None) };
}

/// Runs an evaluation, and tells whether a call in it declined.
pub(super) fn watch_for_decline<T>(evaluate: impl FnOnce() -> T) -> (T, Option<String>) {
    let result = evaluate();
    (result, DECLINED.take())
}

pub(super) fn decline(reason: String) -> ExecutionError {
    DECLINED.set(Some(reason.clone()));
    ExecutionError::InternalError(reason)
}

/// The error for operands of the wrong types.
pub(super) fn mismatch(function: &str, args: &[CowVal]) -> ExecutionError {
    ExecutionError::no_such_overload(function, args.iter().map(|arg| arg.get_type().name().to_owned()).collect())
}

/// The operand at `index`, if it is a `T`.
pub(super) fn arg<'a, 'v, T: FromVal<'a, 'v>>(
    function: &str,
    args: &'a [CowVal<'_, 'v>],
    index: usize,
) -> Result<&'a T, ExecutionError> {
    args.get(index).and_then(|arg| arg.downcast_ref()).ok_or_else(|| mismatch(function, args))
}

pub(super) fn text_arg<'a>(function: &str, args: &'a [CowVal], index: usize) -> Result<&'a str, ExecutionError> {
    arg::<CelString>(function, args, index).map(CelString::inner)
}

/// The integer at `index`, or `None` if the call has fewer operands.
pub(super) fn optional_int_arg(function: &str, args: &[CowVal], index: usize) -> Result<Option<i64>, ExecutionError> {
    if index >= args.len() {
        return Ok(None);
    }
    Ok(Some(*arg::<CelInt>(function, args, index)?.inner()))
}

pub(super) fn boolean<'b, 'v>(value: bool) -> CowVal<'b, 'v> {
    CowVal::owned(CelBool::from(value))
}

pub(super) fn int<'b, 'v>(value: i64) -> CowVal<'b, 'v> {
    CowVal::owned(CelInt::from(value))
}

/// An index, or -1 for none.
pub(super) fn position<'b, 'v>(index: Option<usize>) -> CowVal<'b, 'v> {
    int(index.map_or(-1, |index| index as i64))
}

pub(super) fn text<'b, 'v>(value: String) -> CowVal<'b, 'v> {
    CowVal::owned(CelString::from(value))
}

pub(super) fn list<'b, 'v>(items: impl Iterator<Item = Box<dyn Val + 'v>>) -> CowVal<'b, 'v> {
    CowVal::owned(CelList::from(items.collect::<Vec<_>>()))
}

/// The methods of `Val` that every value of ours has alike.
macro_rules! boxing {
    () => {
        fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
        where
            Self: 'v,
        {
            Box::new(Clone::clone(self))
        }

        fn as_any(&self) -> Option<&dyn std::any::Any> {
            Some(self)
        }
    };
}

/// Makes a type with a `compare` method a CEL value of the type in the static `$cel_type`.
macro_rules! comparable_value {
    ($value:ty, $cel_type:ident) => {
        impl StaticVal for $value {}

        impl Val for $value {
            fn get_type(&self) -> &Type {
                &$cel_type
            }

            fn cel_type() -> &'static Type {
                &$cel_type
            }

            fn equals(&self, other: &dyn Val) -> bool {
                other.downcast_ref::<Self>().is_some_and(|other| self.compare(other).is_eq())
            }

            super::call::boxing!();
        }
    };
}

pub(super) use {boxing, comparable_value};
