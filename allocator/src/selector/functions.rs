//! The table of every function and operator that a selector may use.
//!
//! A function without a body is the `cel` crate's. One with a body is registered as a global function under a name
//! that CEL source cannot spell, takes operands of any type, and checks them itself.

use std::cmp::Ordering;

use cel::common::ast::{CallExpr, Expr, operators as op};
use cel::common::functions::Function as Body;
use cel::common::types::Kind;
use cel::common::value::CowVal;
use cel::{ExecutionError, IdedExpr};

use super::call::{Args, Outcome, arg, boolean, int, mismatch};
use super::device::Domains;
use super::growth::Growth::{self, *};
use super::quantity::CelQuantity;
use super::version::CelVersion;
use super::{lists, quantity, strings, version};

pub(super) struct Function {
    pub(super) name: &'static str,
    is_method: bool,
    /// The possible numbers of arguments between the parentheses.
    pub(super) arities: &'static [usize],
    pub(super) growth: Growth,
    pub(super) body: Option<Body>,
}

const fn global(name: &'static str, arities: &'static [usize], growth: Growth) -> Function {
    Function { name, is_method: false, arities, growth, body: None }
}

const fn method(name: &'static str, arities: &'static [usize], growth: Growth) -> Function {
    Function { name, is_method: true, arities, growth, body: None }
}

pub(super) static FUNCTIONS: &[Function] = &[
    // Operators.
    global(op::LOGICAL_AND, &[2], Scalar),
    global(op::LOGICAL_OR, &[2], Scalar),
    global(op::LOGICAL_NOT, &[1], Scalar),
    global(op::NOT_STRICTLY_FALSE, &[1], Scalar),
    global(op::CONDITIONAL, &[3], Same),
    global(op::EQUALS, &[2], Scalar).with(equals),
    global(op::NOT_EQUALS, &[2], Scalar).with(|args| Ok(boolean(!same_value(&args)))),
    global(op::LESS, &[2], Scalar),
    global(op::LESS_EQUALS, &[2], Scalar),
    global(op::GREATER, &[2], Scalar),
    global(op::GREATER_EQUALS, &[2], Scalar),
    global(op::IN, &[2], Scalar),
    global(op::ADD, &[2], Concat),
    global(op::SUBSTRACT, &[2], Scalar),
    global(op::MULTIPLY, &[2], Scalar),
    global(op::DIVIDE, &[2], Scalar),
    global(op::MODULO, &[2], Scalar),
    global(op::NEGATE, &[1], Scalar),
    global(op::INDEX, &[2], Lookup),
    global(op::OPT_INDEX, &[2], Lookup),
    global(op::OPT_SELECT, &[2], Lookup),
    // Sizes and conversions.
    global("size", &[1], Scalar),
    method("size", &[0], Scalar),
    global("bool", &[1], Scalar),
    global("bytes", &[1], Same),
    global("double", &[1], Scalar),
    global("dyn", &[1], Same),
    global("int", &[1], Scalar),
    global("string", &[1], Text).with(strings::string),
    global("type", &[1], Scalar),
    global("uint", &[1], Scalar),
    // Optionals.
    global("optional.of", &[1], Same),
    global("optional.ofNonZeroValue", &[1], Same),
    global("optional.none", &[0], Scalar),
    global("optional.unwrap", &[1], Same).with(lists::unwrap_optionals),
    method("unwrapOpt", &[0], Same).with(lists::unwrap_optionals),
    method("hasValue", &[0], Scalar),
    method("value", &[0], Same),
    method("or", &[1], Same),
    method("orValue", &[1], Same),
    // Strings.
    method("charAt", &[1], Same),
    method("contains", &[1], Scalar),
    method("startsWith", &[1], Scalar),
    method("endsWith", &[1], Scalar),
    method("lowerAscii", &[0], Same),
    method("upperAscii", &[0], Same),
    method("trim", &[0], Same),
    method("substring", &[1, 2], Same),
    method("replace", &[2, 3], Replace),
    method("split", &[1, 2], Split),
    method("join", &[0, 1], Join),
    method("format", &[1], Format).with(strings::format),
    global("strings.quote", &[1], Text),
    // Regular expressions.
    global("matches", &[2], Search).with(strings::matches),
    method("matches", &[1], Search).with(strings::matches),
    method("find", &[1], Search).with(strings::find),
    method("findAll", &[1, 2], SearchAll).with(strings::find_all),
    // Lists and sets. The first two also take strings.
    method("indexOf", &[1, 2], Pairs).with(lists::index_of),
    method("lastIndexOf", &[1, 2], Pairs).with(lists::last_index_of),
    method("isSorted", &[0], Scalar).with(lists::is_sorted),
    method("sum", &[0], Scalar).with(lists::sum),
    method("min", &[0], Element).with(lists::min),
    method("max", &[0], Element).with(lists::max),
    method("first", &[0], Element).with(lists::first),
    method("last", &[0], Element).with(lists::last),
    method("reverse", &[0], Same).with(lists::reverse),
    method("slice", &[2], Same),
    method("flatten", &[0, 1], Flatten),
    method("distinct", &[0], Reorder),
    method("sort", &[0], Reorder),
    method("@sortByAssociatedKeys", &[1], Reorder),
    global("lists.range", &[1], Range),
    global("sets.contains", &[2], Pairs).with(lists::sets_contains),
    global("sets.equivalent", &[2], Pairs).with(lists::sets_equivalent),
    global("sets.intersects", &[2], Pairs).with(lists::sets_intersects),
    // Quantities. Kubernetes documents `sign` as a method and declares it as a global function.
    global("quantity", &[1], Scalar).with(quantity::quantity),
    global("isQuantity", &[1], Scalar).with(quantity::is_quantity),
    global("sign", &[1], Scalar).with(quantity::sign),
    method("sign", &[0], Scalar).with(quantity::sign),
    method("isInteger", &[0], Scalar).with(quantity::is_integer),
    method("asInteger", &[0], Scalar).with(quantity::as_integer),
    method("asApproximateFloat", &[0], Scalar).with(quantity::as_approximate_float),
    method("add", &[1], Scalar).with(quantity::add),
    method("sub", &[1], Scalar).with(quantity::sub),
    // Versions, and the comparisons they share with quantities.
    global("semver", &[1, 2], Same).with(version::semver),
    global("isSemver", &[1, 2], Scalar).with(version::is_semver),
    method("major", &[0], Scalar).with(version::major),
    method("minor", &[0], Scalar).with(version::minor),
    method("patch", &[0], Scalar).with(version::patch),
    method("compareTo", &[1], Scalar).with(|args| Ok(int(compare("compareTo", &args)? as i64))),
    method("isGreaterThan", &[1], Scalar).with(|args| Ok(boolean(compare("isGreaterThan", &args)?.is_gt()))),
    method("isLessThan", &[1], Scalar).with(|args| Ok(boolean(compare("isLessThan", &args)?.is_lt()))),
];

impl Function {
    const fn with(self, body: Body) -> Self {
        Self { body: Some(body), ..self }
    }

    /// The function that a call names, and its operands with the receiver first.
    ///
    /// `sets.contains(a, b)` parses as a method of `sets`; as in Kubernetes, the global function wins.
    pub(super) fn resolve(call: &CallExpr) -> Option<(&'static Self, Vec<&IdedExpr>)> {
        let mut candidates = FUNCTIONS.iter().filter(|function| function.arities.contains(&call.args.len()));
        let target = call.target.as_deref();
        if let Some(IdedExpr { expr: Expr::Ident(namespace), .. }) = target
            && let name = Some((namespace.as_str(), call.func_name.as_str()))
            && let Some(function) = candidates.clone().find(|function| function.name.split_once('.') == name)
        {
            return Some((function, call.args.iter().collect()));
        }
        let function =
            candidates.find(|function| function.name == call.func_name && function.is_method == target.is_some())?;
        Some((function, target.into_iter().chain(&call.args).collect()))
    }

    pub(super) fn is_method(&self) -> bool {
        self.is_method
    }

    /// The name under which the body is registered, if there is one.
    pub(super) fn body_name(&self) -> Option<String> {
        self.body.map(|_| format!("{}{}", if self.is_method { "@." } else { "@" }, self.name))
    }
}

/// `==`. A quantity or version on the left refuses any other type but null, though `!=` calls the two unequal.
fn equals<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    if let [left, right] = &args[..]
        && (left.downcast_ref::<CelQuantity>().is_some() || left.downcast_ref::<CelVersion>().is_some())
        && right.get_type() != left.get_type()
        && right.get_type().kind() != Kind::NullType
    {
        return Err(mismatch("==", &args));
    }
    Ok(boolean(same_value(&args)))
}

fn same_value(args: &[CowVal]) -> bool {
    match args {
        // The crate's maps recognize only their own kind.
        [left, right] if right.downcast_ref::<Domains>().is_some() => right == left,
        [left, right] => left == right,
        _ => false,
    }
}

fn compare(function: &str, args: &[CowVal]) -> Result<Ordering, ExecutionError> {
    match args.first().and_then(|first| first.downcast_ref::<CelQuantity>()) {
        Some(quantity) => Ok(quantity.compare(arg(function, args, 1)?)),
        None => Ok(arg::<CelVersion>(function, args, 0)?.compare(arg(function, args, 1)?)),
    }
}
