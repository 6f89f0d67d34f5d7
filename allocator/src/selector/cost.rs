//! A static bound on the work of one evaluation, because the interpreter can be neither metered nor interrupted.
//!
//! Each node gets a [`Shape`], an upper bound on the size of its value, and is charged for the values it reads and
//! builds, once for every turn of the loops around it. That bounds time and memory alike, including values that double
//! through `cel.bind` or `replace`. Device data is taken to be as large as the API server allows.

use cel::IdedExpr;
use cel::common::ast::{ComprehensionExpr, Expr, LiteralValue};

use super::device;
use super::functions::Function;
use super::growth::Growth;
use super::pattern::{MAX_STEPS, Pattern};
use super::syntax::{keys_and_values, string_literal};

/// The most work in one evaluation. A unit is one node, one element, or `BYTES_PER_UNIT` bytes of text.
const MAX_WORK: f64 = 250_000.0;
const BYTES_PER_UNIT: f64 = 32.0;
/// How many steps of a regular expression make a unit.
const STEPS_PER_UNIT: f64 = 16.0;
/// The API server's limits on a device's attributes and capacities, and on the length of any name or value.
const DEVICE_ENTRIES: f64 = 32.0;
const DEVICE_TEXT: f64 = 64.0;
/// The longest text that a number turns into.
const NUMBER_TEXT: f64 = 32.0;

/// Upper bounds at one level of nesting. Floats, because they saturate instead of overflowing.
#[derive(Clone, Copy, Default)]
struct Level {
    bytes: f64,
    items: f64,
}

/// Bounds on a value, then on its elements (keys and values alike), then on theirs. Optionals add no level.
#[derive(Clone, Default)]
struct Shape {
    levels: Vec<Level>,
    /// The value is `device` itself, whose fields have known shapes.
    is_device: bool,
}

impl Shape {
    fn of(levels: Vec<Level>) -> Self {
        Self { levels, is_device: false }
    }

    fn text(bytes: f64) -> Self {
        Self::of(vec![Level { bytes, items: 0.0 }])
    }

    fn list(items: f64, element: &Self) -> Self {
        Self::of([&[Level { bytes: 0.0, items }], &element.levels[..]].concat())
    }

    fn device() -> Self {
        let map = Level { bytes: DEVICE_TEXT, items: DEVICE_ENTRIES };
        let fields = Level { bytes: 0.0, items: device::FIELDS.len() as f64 };
        Self { levels: vec![fields, map, map, Level { bytes: DEVICE_TEXT, items: 0.0 }], is_device: true }
    }

    fn level(&self, depth: usize) -> Level {
        self.levels.get(depth).copied().unwrap_or_default()
    }

    fn element(&self) -> Self {
        Self::of(self.levels.iter().skip(1).copied().collect())
    }

    /// A shape that holds whatever either holds.
    fn union(self, other: &Self) -> Self {
        let larger = |left: Level, right: Level| Level {
            bytes: left.bytes.max(right.bytes),
            items: left.items.max(right.items),
        };
        let depth = self.levels.len().max(other.levels.len());
        Self::of((0..depth).map(|depth| larger(self.level(depth), other.level(depth))).collect())
    }

    /// The work of copying or comparing the value.
    fn weight(&self) -> f64 {
        self.levels.iter().rfold(1.0, |inner, level| 1.0 + level.bytes / BYTES_PER_UNIT + level.items * inner)
    }
}

/// Refuses a tree, already checked for unknown names, that could take more than [`MAX_WORK`].
///
/// Constant regular expressions are compiled to measure them, so an unsupported one is refused here too.
pub(super) fn check(tree: &IdedExpr) -> Result<u64, String> {
    let mut meter = Meter { variables: vec![(device::VARIABLE, Shape::device())], turns: 1.0, work: 0.0 };
    meter.shape(tree)?;
    Ok(meter.work as u64)
}

struct Meter<'a> {
    variables: Vec<(&'a str, Shape)>,
    /// How often the current node can be evaluated.
    turns: f64,
    work: f64,
}

impl<'a> Meter<'a> {
    fn charge(&mut self, work: f64) -> Result<(), String> {
        self.work += self.turns * work;
        if self.work <= MAX_WORK { Ok(()) } else { Err("it could take too much work to evaluate".to_owned()) }
    }

    fn built(&mut self, shape: Shape) -> Result<Shape, String> {
        self.charge(shape.weight())?;
        Ok(shape)
    }

    fn shape(&mut self, node: &'a IdedExpr) -> Result<Shape, String> {
        self.charge(1.0)?;
        match &node.expr {
            Expr::Literal(LiteralValue::String(text)) => Ok(Shape::text(text.inner().len() as f64)),
            Expr::Literal(LiteralValue::Bytes(bytes)) => Ok(Shape::text(bytes.inner().len() as f64)),
            Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => Ok(Shape::default()),
            Expr::Ident(name) => {
                let variable = self.variables.iter().rfind(|(variable, _)| variable == name);
                Ok(variable.map(|(_, shape)| shape.clone()).unwrap_or_default())
            }
            Expr::Select(select) => {
                let operand = self.shape(&select.operand)?;
                match &*select.field {
                    _ if select.test => Ok(Shape::default()),
                    device::ATTRIBUTES | device::CAPACITY if operand.is_device => Ok(operand.element()),
                    _ if operand.is_device => Ok(Shape::text(DEVICE_TEXT)),
                    _ => self.built(operand.element()),
                }
            }
            Expr::List(list) => self.collection(list.elements.iter()),
            Expr::Map(map) => self.collection(keys_and_values(map)),
            Expr::Comprehension(fold) => self.comprehension(fold),
            Expr::Call(call) => match Function::resolve(call) {
                Some((function, operands)) => self.call(function.growth, &operands),
                None => Ok(Shape::default()),
            },
        }
    }

    fn collection(&mut self, members: impl Iterator<Item = &'a IdedExpr>) -> Result<Shape, String> {
        let mut count = 0.0;
        let mut element = Shape::default();
        for member in members {
            element = element.union(&self.shape(member)?);
            count += 1.0;
        }
        self.built(Shape::list(count, &element))
    }

    /// Every macro's loop keeps a scalar, or appends at most one element a turn to a list that starts empty.
    fn comprehension(&mut self, fold: &'a ComprehensionExpr) -> Result<Shape, String> {
        let range = self.shape(&fold.iter_range)?;
        let initial = self.shape(&fold.accu_init)?;
        self.charge(initial.weight())?;
        let count = range.level(0).items;
        let outer_turns = self.turns;
        let scope = self.variables.len();

        // A loop over nothing still counts once, so that its shapes stay bounded and its patterns are checked.
        self.turns *= count.max(1.0);
        let item = self.built(range.element())?;
        self.variables.extend([(&*fold.accu_var, initial.clone()), (&*fold.iter_var, item)]);
        self.shape(&fold.loop_cond)?;
        let step = self.shape(&fold.loop_step)?;
        self.turns = outer_turns;

        let accumulated =
            if count == 0.0 { initial } else { Shape::list(count * step.level(0).items, &step.element()) };
        self.variables.truncate(scope);
        self.variables.push((&fold.accu_var, accumulated));
        let result = self.shape(&fold.result)?;
        self.variables.truncate(scope);
        self.built(result)
    }

    fn call(&mut self, growth: Growth, operands: &[&'a IdedExpr]) -> Result<Shape, String> {
        let mut shapes = operands.iter().map(|operand| self.shape(operand)).collect::<Result<Vec<_>, _>>()?;
        let unread = if matches!(growth, Growth::Lookup) { 1 } else { 0 };
        self.charge(shapes.iter().skip(unread).map(Shape::weight).sum())?;
        shapes.resize_with(shapes.len().max(3), Shape::default);
        let (extra_work, result) = estimate(growth, operands, &shapes)?;
        self.charge(extra_work)?;
        self.built(result)
    }
}

/// The work of a call beyond reading its operands and building its result, and the shape of that result.
fn estimate(growth: Growth, operands: &[&IdedExpr], shapes: &[Shape]) -> Result<(f64, Shape), String> {
    let first = &shapes[0];
    let second = &shapes[1];
    let Level { bytes, items } = first.level(0);
    let other = second.level(0);
    let parts = || Shape::list(bytes + 1.0, &Shape::text(bytes));
    let search = || {
        let literal = operands.get(1).and_then(|pattern| string_literal(pattern)).map(Pattern::compile).transpose()?;
        let size = literal.map_or(MAX_STEPS as f64 * other.bytes, |pattern| pattern.size() as f64);
        Ok::<_, String>(other.bytes + (size + 1.0) * (bytes + 1.0) / STEPS_PER_UNIT)
    };
    Ok(match growth {
        Growth::Scalar => (0.0, Shape::default()),
        Growth::Same => (0.0, shapes.iter().fold(Shape::default(), Shape::union)),
        Growth::Element | Growth::Lookup => (0.0, first.element()),
        Growth::Text => (0.0, Shape::text(2.0 * bytes + NUMBER_TEXT)),
        Growth::Concat => {
            let joined = Shape::list(items + other.items, &first.element().union(&second.element()));
            (0.0, joined.union(&Shape::text(bytes + other.bytes)))
        }
        Growth::Replace => (bytes / STEPS_PER_UNIT, Shape::text(bytes + (bytes + 1.0) * shapes[2].level(0).bytes)),
        Growth::Split => (0.0, parts()),
        Growth::Join => (0.0, Shape::text(items * (first.level(1).bytes + other.bytes))),
        Growth::Format => (bytes, Shape::text(bytes + other.items * second.level(1).bytes.max(NUMBER_TEXT))),
        Growth::Flatten => {
            let depths = 1..first.levels.len();
            let element =
                depths.fold(Shape::default(), |all, depth| all.union(&Shape::of(first.levels[depth..].into())));
            let count = first.levels.iter().map(|level| level.items.max(1.0)).product();
            (0.0, Shape::list(count, &element))
        }
        Growth::Range => match operands.first().map(|count| &count.expr) {
            Some(Expr::Literal(LiteralValue::Int(count))) => {
                (0.0, Shape::list(*count.inner().max(&0) as f64, &Shape::default()))
            }
            _ => return Err("the argument of lists.range is not a plain number".to_owned()),
        },
        Growth::Pairs => (2.0 * (items + bytes) * second.weight(), Shape::default()),
        Growth::Reorder => (items * (first.weight() + second.weight()), first.clone()),
        Growth::Search => (search()?, Shape::text(bytes)),
        Growth::SearchAll => (search()? * (bytes + 1.0), parts()),
    })
}
