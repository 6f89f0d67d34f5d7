//! Parses an expression within fixed limits, and refuses every name that cannot be evaluated exactly.
//!
//! The parser, the analyses and the interpreter all recurse. Unoptimized, the parser takes nearly 200 KiB of stack for
//! each level of brackets, so it runs on a thread of its own. For the rest, the limits leave room on a caller's 2 MiB
//! stack. The whole tree is checked, including branches that would never run.

use std::thread;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, MapExpr};

use super::functions::Function;
use super::{device, environment, rewrite, strings};

/// The longest expression, which is also the API server's limit.
pub(super) const MAX_BYTES: usize = 10 * 1024;
/// The deepest nesting of brackets, and the deepest tree once macros are expanded. Each link of a chain such as
/// `a.b.c` or `a + b + c` is a level, but chains of `&&` and `||` are balanced and add few.
pub(super) const MAX_DEPTH: u16 = 32;
/// The most nodes once macros are expanded.
pub(super) const MAX_NODES: usize = 2000;
/// More than twice what the unoptimized parser needs at `MAX_DEPTH`. Only the pages it touches take memory.
const PARSER_STACK_BYTES: usize = 16 << 20;

const TYPE_NAMES: [&str; 11] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "optional_type", "string", "type", "uint"];

pub(super) fn parse(expression: &str) -> Result<IdedExpr, String> {
    if expression.len() > MAX_BYTES {
        return Err(format!("it is longer than {MAX_BYTES} bytes"));
    }
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("cel-parser".to_owned()).stack_size(PARSER_STACK_BYTES);
        let parser = builder.spawn_scoped(scope, || parse_and_check(expression));
        let parser = parser.map_err(|error| format!("no thread could be started to parse it: {error}"))?;
        parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn parse_and_check(expression: &str) -> Result<IdedExpr, String> {
    let parser = environment::shared().parser().max_recursion_depth(MAX_DEPTH).error_recovery_limit(0);
    let tree = parser.parse(expression).map_err(|failure| match failure.errors.first() {
        Some(error) if !failure.errors.iter().any(|error| error.msg.contains("Recursion limit")) => {
            format!("it does not parse at line {}, column {}: {:.200}", error.pos.0, error.pos.1, error.msg)
        }
        _ => too_deep(),
    })?;
    Checker { variables: Vec::new(), nodes: 0 }.check(&tree, 1)?;
    Ok(tree)
}

fn too_deep() -> String {
    format!("it is nested more than {MAX_DEPTH} levels deep")
}

pub(super) fn string_literal(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

pub(super) fn keys_and_values(map: &MapExpr) -> impl Iterator<Item = &IdedExpr> {
    let pairs = map.entries.iter().filter_map(|entry| match &entry.expr {
        EntryExpr::MapEntry(entry) => Some([&entry.key, &entry.value]),
        EntryExpr::StructField(_) => None,
    });
    pairs.flatten()
}

struct Checker<'a> {
    /// The variables that enclosing macros bind.
    variables: Vec<&'a str>,
    nodes: usize,
}

impl<'a> Checker<'a> {
    fn check(&mut self, node: &'a IdedExpr, depth: u16) -> Result<(), String> {
        self.nodes += 1;
        if self.nodes > MAX_NODES {
            return Err(format!("it has more than {MAX_NODES} terms and operators"));
        }
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        match &node.expr {
            Expr::Literal(_) => Ok(()),
            Expr::Ident(name) if self.is_known(name) => Ok(()),
            Expr::Ident(name) => Err(format!("the name {name:.64} is unknown")),
            Expr::Select(select) if self.is_device(&select.operand) && !device::FIELDS.contains(&&*select.field) => {
                Err(format!("device has no field {:.64}, only {}", select.field, device::FIELDS.join(", ")))
            }
            Expr::Select(select) => self.check(&select.operand, depth + 1),
            Expr::List(list) => self.check_all(&list.elements, depth + 1),
            Expr::Map(map) => self.check_all(keys_and_values(map), depth + 1),
            Expr::Call(call) => self.check_call(call, depth),
            Expr::Comprehension(fold) => {
                if [&fold.accu_var, &fold.iter_var].iter().any(|name| name.starts_with('.')) {
                    return Err("a variable's name starts with a dot".to_owned());
                }
                // A bound value ends up one level deeper once it is rewritten.
                let value_depth = if fold.iter_var == rewrite::BIND_ITEM { depth + 2 } else { depth + 1 };
                self.check_all([&fold.iter_range, &fold.accu_init], value_depth)?;
                self.variables.extend([&*fold.accu_var, &fold.iter_var]);
                self.check_all([&fold.loop_cond, &fold.loop_step], depth + 1)?;
                self.variables.pop();
                self.check(&fold.result, depth + 1)?;
                self.variables.pop();
                Ok(())
            }
            Expr::Struct(_) | Expr::Unspecified => Err("it builds a message".to_owned()),
        }
    }

    fn check_all(&mut self, nodes: impl IntoIterator<Item = &'a IdedExpr>, depth: u16) -> Result<(), String> {
        for node in nodes {
            self.check(node, depth)?;
        }
        Ok(())
    }

    fn check_call(&mut self, call: &'a CallExpr, depth: u16) -> Result<(), String> {
        let Some((function, operands)) = Function::resolve(call) else {
            let kind = if call.target.is_some() { "method" } else { "function" };
            let count = call.args.len();
            let plural = if count == 1 { "" } else { "s" };
            return Err(format!("the {kind} {:.64} with {count} argument{plural} is not supported", call.func_name));
        };
        if function.name == "format"
            && let Some(template) = operands.first().and_then(|template| string_literal(template))
        {
            strings::format_clauses(template)?;
        }
        // The argument of these ends up one level deeper once they are rewritten.
        let operand_depth = if matches!(function.name, "or" | "orValue") { depth + 2 } else { depth + 1 };
        self.check_all(operands, operand_depth)
    }

    fn is_known(&self, name: &str) -> bool {
        name == device::VARIABLE || self.variables.contains(&name) || TYPE_NAMES.contains(&name)
    }

    fn is_device(&self, node: &IdedExpr) -> bool {
        matches!(&node.expr, Expr::Ident(name) if name == device::VARIABLE && !self.variables.contains(&&**name))
    }
}
