//! Errors in the value of a `cel.bind`.
//!
//! In Kubernetes such an error surfaces only where the variable is used, so a selector may bind an attribute and test
//! for its presence afterwards. The crate would fail the whole binding. Each bound expression is therefore moved out of
//! the tree and evaluated by [`CAPTURE`], which turns an error into a value. Each use goes through [`RAISE`], which
//! turns it back.

use std::sync::Arc;

use cel::common::types::{CelInt, ERROR_TYPE, Type};
use cel::common::value::{CowVal, StaticVal, Val};
use cel::{Context, ExecutionError, FunctionContext, IdedExpr, Value};

use super::call::{Args, Outcome, arg, mismatch};

/// The function that evaluates the bound expression with a given index.
pub(super) const CAPTURE: &str = "@capture";
/// The function that gives back its operand, or the error captured in it.
pub(super) const RAISE: &str = "@raise";

type Closure = Box<dyn for<'b, 'v> Fn(&mut FunctionContext<'b, 'v>) -> Outcome<'b, 'v> + Send + Sync>;

/// Defines [`CAPTURE`] for one selector's bound expressions.
pub(super) fn install(context: &mut Context, expressions: &Arc<[IdedExpr]>) -> Result<(), ExecutionError> {
    if expressions.is_empty() {
        return Ok(());
    }
    let expressions = Arc::clone(expressions);
    let capture: Closure = Box::new(move |call| {
        let index = *arg::<CelInt>(CAPTURE, &call.args, 0)?.inner() as usize;
        let expression = expressions.get(index).ok_or_else(|| mismatch(CAPTURE, &call.args))?;
        Ok(match Value::resolve_val(expression, call.ptx) {
            Ok(value) => CowVal::Owned(value.into_owned()),
            Err(error) => CowVal::owned(Captured(error)),
        })
    });
    context.add_function(CAPTURE, capture).map_err(|error| ExecutionError::InternalError(error.to_string()))
}

pub(super) fn raise<'b, 'v>(mut args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let value = args.pop().ok_or_else(|| mismatch(RAISE, &args))?;
    match value.downcast_ref::<Captured>() {
        Some(Captured(error)) => Err(error.clone()),
        None => Ok(value),
    }
}

#[derive(Clone, Debug)]
struct Captured(ExecutionError);

impl StaticVal for Captured {}

impl Val for Captured {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: Type = ERROR_TYPE;
        &TYPE
    }

    super::call::boxing!();
}
