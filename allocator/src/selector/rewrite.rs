//! Changes to the syntax tree that make the `cel` crate's interpreter behave like Kubernetes'.
//!
//! `cel.bind` expands while parsing, so the analyses see it. The rest happens after them: calls go to the bodies in the
//! function table, `or` and `orValue` evaluate their argument only when it is needed, and an error in a bound value
//! waits for a use of the variable.

use std::mem::take;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, LiteralValue, operators};
use cel::parser::Macro;

use super::binding::{CAPTURE, RAISE};
use super::functions::Function;

/// The variable that holds the receiver of `or` and `orValue`. CEL source cannot spell it.
const RECEIVER: &str = "@receiver";
/// The unused loop variable that marks a comprehension as a `cel.bind`.
pub(super) const BIND_ITEM: &str = "@item";

pub(super) fn bind_macro() -> Macro {
    Macro::receiver("bind", 3, |_, target, args| match (target.as_ref().map(|target| &target.expr), &mut args[..]) {
        (Some(Expr::Ident(namespace)), [IdedExpr { expr: Expr::Ident(name), .. }, value, body])
            if namespace == "cel" =>
        {
            Ok(Some(bind(name, take(value), take(body))))
        }
        _ => Ok(None),
    })
}

/// Rewrites a tree, and returns the expressions that `cel.bind` binds, which are moved out of it.
pub(super) fn apply(tree: &mut IdedExpr) -> Vec<IdedExpr> {
    let mut rewriter = Rewriter::default();
    rewriter.visit(tree);
    rewriter.bound
}

#[derive(Default)]
struct Rewriter {
    /// The variables of the enclosing `cel.bind` calls.
    variables: Vec<String>,
    bound: Vec<IdedExpr>,
}

impl Rewriter {
    fn visit_all<'a>(&mut self, trees: impl IntoIterator<Item = &'a mut IdedExpr>) {
        for tree in trees {
            self.visit(tree);
        }
    }

    fn visit(&mut self, tree: &mut IdedExpr) {
        match &mut tree.expr {
            Expr::Ident(name) if self.variables.contains(name) => *tree = call(RAISE, None, vec![take(tree)]),
            Expr::Call(call) => {
                let Some((function, _)) = Function::resolve(call) else { return };
                // The target of a global function, as in `sets.contains`, is only a part of its name.
                if function.is_method()
                    && let Some(receiver) = &mut call.target
                {
                    self.visit(receiver);
                }
                self.visit_all(&mut call.args);
                if let Some(replacement) = replace(function, call) {
                    *tree = replacement;
                }
            }
            Expr::Comprehension(fold) if fold.iter_var == BIND_ITEM => {
                self.visit(&mut fold.accu_init);
                let index = node(Expr::Literal(LiteralValue::Int((self.bound.len() as i64).into())));
                self.bound.push(std::mem::replace(&mut fold.accu_init, call(CAPTURE, None, vec![index])));
                self.variables.push(fold.accu_var.clone());
                self.visit(&mut fold.result);
                self.variables.pop();
            }
            Expr::Comprehension(fold) => {
                let ComprehensionExpr { iter_range, accu_init, loop_cond, loop_step, result, .. } = &mut **fold;
                self.visit_all([iter_range, accu_init, loop_cond, loop_step, result]);
            }
            Expr::Select(select) => self.visit(&mut select.operand),
            Expr::List(list) => self.visit_all(&mut list.elements),
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.visit(&mut entry.key);
                        self.visit(&mut entry.value);
                    }
                }
            }
            Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
        }
    }
}

fn replace(function: &Function, original: &mut CallExpr) -> Option<IdedExpr> {
    if let Some(name) = function.body_name() {
        let mut operands = take(&mut original.args);
        if function.is_method()
            && let Some(receiver) = original.target.take()
        {
            operands.insert(0, *receiver);
        }
        return Some(call(&name, None, operands));
    }
    let present = match function.name {
        "or" => ident(RECEIVER),
        "orValue" => call("value", Some(ident(RECEIVER)), Vec::new()),
        _ => return None,
    };
    let has_value = call("hasValue", Some(ident(RECEIVER)), Vec::new());
    let choice = call(operators::CONDITIONAL, None, vec![has_value, present, original.args.pop()?]);
    Some(bind(RECEIVER, *original.target.take()?, choice))
}

/// A loop over nothing, whose accumulator is the variable.
fn bind(name: &str, value: IdedExpr, body: IdedExpr) -> IdedExpr {
    node(Expr::Comprehension(Box::new(ComprehensionExpr {
        iter_range: node(Expr::List(ListExpr::default())),
        iter_var: BIND_ITEM.to_owned(),
        iter_var2: None,
        accu_var: name.to_owned(),
        accu_init: value,
        loop_cond: node(Expr::Literal(LiteralValue::Boolean(false.into()))),
        loop_step: node(Expr::Literal(LiteralValue::Null)),
        result: body,
    })))
}

fn call(name: &str, target: Option<IdedExpr>, args: Vec<IdedExpr>) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: name.to_owned(), target: target.map(Box::new), args }))
}

fn ident(name: &str) -> IdedExpr {
    node(Expr::Ident(name.to_owned()))
}

/// Ids only locate parse errors, so new nodes need none.
fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}
