//! CEL device selectors, evaluated as Kubernetes 1.34 evaluates them.
//!
//! The `cel` crate parses and interprets. It has no type checker, no cost limit and none of the Kubernetes libraries,
//! so compiling is a pipeline around it:
//!
//! 1. `syntax` parses within fixed limits and refuses any name that is not in the `functions` table.
//! 2. `cost` bounds the work of one evaluation, and `reads` finds the attributes whose values can matter.
//! 3. `rewrite` redirects the calls that the crate lacks or answers differently.
//!
//! An answer is the one Kubernetes gives or it is [`SelectorError::Unsupported`], never a guess. The API server has
//! type-checked every stored selector, so one that it would refuse may get any answer here, but never a panic.

mod binding;
mod call;
mod cost;
mod device;
mod environment;
mod functions;
mod growth;
mod lists;
mod pattern;
mod quantity;
mod reads;
mod rewrite;
mod strings;
mod syntax;
mod version;

#[cfg(test)]
mod limit_tests;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use cel::common::types::CelBool;
use cel::{Context, ExecutionError, IdedExpr, Value};

pub use self::device::DeviceView;
use self::reads::Reads;
use crate::budget::Budget;

/// What an evaluation costs a [`Budget`]: this much to start, and a unit for this much of the bound on its work.
const UNITS_OF_A_CALL: u64 = 20;
const WORK_PER_UNIT: u64 = 8;
/// Only loops within loops come to this much work.
const COSTLY_WORK: u64 = 20_000;

/// Why a selector gives neither "match" nor "no match".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectorError {
    /// Kubernetes may accept the selector, but it cannot be evaluated exactly here. The claim is kube-scheduler's.
    #[error("Tessera cannot evaluate this selector: {0}")]
    Unsupported(String),
    /// The selector looks up an attribute or capacity that the device lacks, or a missing key of a map of its own.
    #[error("no such key: {key}{}", suggestion(.closest))]
    NoSuchKey {
        key: String,
        /// A similar id, or the full path of the same id where it is in the other map or another domain.
        closest: Option<String>,
    },
    /// Any other error in evaluation, or a result that is not a bool.
    #[error("{0}")]
    Failed(String),
}

fn suggestion(closest: &Option<String>) -> String {
    closest.as_ref().map(|name| format!(" (did you mean {name}?)")).unwrap_or_default()
}

/// A compiled selector expression.
pub struct Selector {
    expression: String,
    program: IdedExpr,
    /// The expressions that `cel.bind` binds, which `program` refers to by index.
    bound: Arc<[IdedExpr]>,
    reads: Reads,
    /// The bound on the work of one evaluation.
    work: u64,
}

impl Selector {
    /// Compiles an expression. The only error is [`SelectorError::Unsupported`].
    pub fn compile(expression: &str) -> Result<Self, SelectorError> {
        let mut program = syntax::parse(expression).map_err(SelectorError::Unsupported)?;
        let work = cost::check(&program).map_err(SelectorError::Unsupported)?;
        let reads = Reads::of(&program);
        let bound = rewrite::apply(&mut program).into();
        Ok(Self { expression: expression.to_owned(), program, bound, reads, work })
    }

    /// The text this was compiled from.
    pub fn expression(&self) -> &str {
        &self.expression
    }

    /// Charges one evaluation to `budget`.
    pub fn charge(&self, budget: &mut Budget) {
        budget.spend(UNITS_OF_A_CALL + self.work / WORK_PER_UNIT);
        if self.work > COSTLY_WORK {
            budget.note_costly_work();
        }
    }

    /// Evaluates the selector for one device.
    ///
    /// A few calls are inexact only for certain values, so this too can give [`SelectorError::Unsupported`].
    pub fn matches(&self, device: &DeviceView) -> Result<bool, SelectorError> {
        let mut context = Context::with_env(environment::shared());
        context.set_variable_resolver(device.variables()?);
        binding::install(&mut context, &self.bound).map_err(|error| explain(error, device))?;
        match call::watch_for_decline(|| Value::resolve_val(&self.program, &context)) {
            (Ok(value), _) => value.downcast_ref::<CelBool>().map(|result| *result.inner()).ok_or_else(|| {
                SelectorError::Failed(format!("the result must be a bool, but its type is {}", value.get_type().name()))
            }),
            (Err(_), Some(reason)) => Err(SelectorError::Unsupported(reason)),
            (Err(error), None) => Err(explain(error, device)),
        }
    }

    /// False only if the result cannot depend on the value of an attribute with one of these ids, in any domain.
    ///
    /// The result may still depend on whether such an attribute is present.
    pub fn may_read(&self, attribute_ids: &[&str]) -> bool {
        attribute_ids.iter().any(|id| self.reads.includes(id))
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Selector").field(&self.expression).finish()
    }
}

/// Words an error for the selector's author. The crate's own messages print Rust values.
fn explain(error: ExecutionError, device: &DeviceView) -> SelectorError {
    SelectorError::Failed(match error {
        ExecutionError::NoSuchKey(key) => {
            return SelectorError::NoSuchKey { key: key.to_string(), closest: device.closest(&key) };
        }
        ExecutionError::NoSuchOverload(call) => {
            let types = call.argument_types();
            let advice = if types.iter().any(|name| name == quantity::TYPE_NAME) {
                "; compare quantities like this: q.compareTo(quantity('16Gi')) >= 0"
            } else if types.iter().any(|name| name == version::TYPE_NAME) {
                "; compare versions like this: v.compareTo(semver('1.2.0')) >= 0"
            } else {
                ""
            };
            let function = call.function().trim_matches(['_', '@']);
            format!("no such overload: {function} does not apply to ({}){advice}", types.join(", "))
        }
        ExecutionError::FunctionError { function, message } => format!("{function}: {message}"),
        ExecutionError::UnexpectedType { got, want } => format!("expected {want}, but found {got}"),
        ExecutionError::UnsupportedBinaryOperator(operator, ..) => {
            format!("no such overload: {operator} does not apply to operands of these types")
        }
        ExecutionError::ValuesNotComparable(..) => "the values cannot be compared".to_owned(),
        ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => "division by zero".to_owned(),
        ExecutionError::Overflow(..) => "integer overflow".to_owned(),
        ExecutionError::IndexOutOfBounds(_) => "list index out of range".to_owned(),
        // Kubernetes accepts more key types than the crate does, and lets a repeated key replace the earlier one.
        ExecutionError::UnsupportedKeyType(_) | ExecutionError::DuplicateKey(_) => {
            return SelectorError::Unsupported("a map key is repeated, or is not a string, integer or bool".to_owned());
        }
        other => other.to_string(),
    })
}
