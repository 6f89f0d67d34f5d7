//! Finds the attributes whose values a selector can depend on.
//!
//! The analysis follows `device`, `device.attributes` and the maps of single domains through field selection,
//! indexing, optionals, conditionals and `cel.bind`. A constant key into a domain's map reads that id. `has` and `in`
//! read no value. Any other use of one of these maps counts as reading every attribute.

use cel::IdedExpr;
use cel::common::ast::{ComprehensionExpr, Expr, operators as op};
use rustc_hash::FxHashSet;

use super::device;
use super::functions::Function;
use super::syntax::{keys_and_values, string_literal};

#[derive(Default)]
pub(super) struct Reads {
    ids: FxHashSet<String>,
    everything: bool,
}

impl Reads {
    pub(super) fn of(tree: &IdedExpr) -> Self {
        let mut tracer = Tracer { variables: vec![(device::VARIABLE, Holds::Device)], reads: Self::default() };
        tracer.consume(tree);
        tracer.reads
    }

    pub(super) fn includes(&self, id: &str) -> bool {
        self.everything || self.ids.contains(id)
    }
}

/// What a value may be, inside an optional or not.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Device,
    Attributes,
    Domain,
    /// Nothing but data that is already recorded as read, or that is not an attribute.
    Other,
}

struct Tracer<'a> {
    variables: Vec<(&'a str, Holds)>,
    reads: Reads,
}

impl<'a> Tracer<'a> {
    /// Traces a value that is used in a way the analysis does not follow.
    fn consume(&mut self, node: &'a IdedExpr) {
        let holds = self.trace(node);
        self.reads.everything |= holds != Holds::Other;
    }

    fn consume_all(&mut self, nodes: impl IntoIterator<Item = &'a IdedExpr>) {
        for node in nodes {
            self.consume(node);
        }
    }

    fn trace(&mut self, node: &'a IdedExpr) -> Holds {
        match &node.expr {
            Expr::Ident(name) => {
                let variable = self.variables.iter().rfind(|(variable, _)| variable == name);
                return variable.map_or(Holds::Other, |(_, holds)| *holds);
            }
            Expr::Select(select) if select.test => {
                self.trace(&select.operand);
            }
            Expr::Select(select) => return self.look_up(&select.operand, Some(&select.field)),
            Expr::Comprehension(fold) => return self.comprehension(fold),
            Expr::Call(call) => match Function::resolve(call) {
                Some((function, operands)) => return self.call(function.name, &operands),
                None => self.reads.everything = true,
            },
            Expr::List(list) => self.consume_all(&list.elements),
            Expr::Map(map) => self.consume_all(keys_and_values(map)),
            Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
        }
        Holds::Other
    }

    /// Traces a lookup of a constant key, or of a computed one.
    fn look_up(&mut self, map: &'a IdedExpr, key: Option<&str>) -> Holds {
        match (self.trace(map), key) {
            (Holds::Device, Some(device::ATTRIBUTES)) => return Holds::Attributes,
            (Holds::Attributes, _) => return Holds::Domain,
            (Holds::Domain, Some(id)) => {
                self.reads.ids.insert(id.to_owned());
            }
            (Holds::Device | Holds::Domain, None) => self.reads.everything = true,
            (Holds::Device, Some(_)) | (Holds::Other, _) => {}
        }
        Holds::Other
    }

    fn call(&mut self, function: &str, operands: &[&'a IdedExpr]) -> Holds {
        match (function, operands) {
            (op::INDEX | op::OPT_INDEX | op::OPT_SELECT, [map, key]) => {
                self.consume(key);
                return self.look_up(map, string_literal(key));
            }
            (op::CONDITIONAL, [condition, if_true, if_false]) => {
                self.consume(condition);
                return self.either(if_true, if_false);
            }
            ("or" | "orValue", [optional, fallback]) => return self.either(optional, fallback),
            ("value" | "dyn" | "optional.of", [inner]) => return self.trace(inner),
            ("hasValue", [optional]) => {
                self.trace(optional);
            }
            (op::IN, [key, map]) => {
                self.consume(key);
                self.trace(map);
            }
            _ => self.consume_all(operands.iter().copied()),
        }
        Holds::Other
    }

    fn either(&mut self, left: &'a IdedExpr, right: &'a IdedExpr) -> Holds {
        match (self.trace(left), self.trace(right)) {
            (holds, Holds::Other) | (Holds::Other, holds) => holds,
            (left, right) => {
                self.reads.everything |= left != right;
                left
            }
        }
    }

    /// A binding is a loop over an empty list, and keeps its value in the accumulator. Its step never runs.
    fn comprehension(&mut self, fold: &'a ComprehensionExpr) -> Holds {
        self.consume(&fold.iter_range);
        let initial = self.trace(&fold.accu_init);
        self.variables.extend([(&*fold.accu_var, initial), (&*fold.iter_var, Holds::Other)]);
        self.consume(&fold.loop_cond);
        // The step of a binding that the crate expands is the variable itself, which is not a use of it.
        if !matches!(&fold.loop_step.expr, Expr::Ident(name) if *name == fold.accu_var) {
            self.consume(&fold.loop_step);
        }
        self.variables.pop();
        let result = self.trace(&fold.result);
        self.variables.pop();
        result
    }
}
