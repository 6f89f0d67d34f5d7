//! The shape of the JSON that `kubectl gpu` prints: which keys it has, and their types.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Break;

/// By command, such as `status`.
pub type Shapes = BTreeMap<String, Shape>;
/// What was seen at each path, such as `.nodes[].name`.
pub type Shape = BTreeMap<String, BTreeSet<Kind>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Boolean,
    Integer,
    Float,
    String,
    Array,
    Object,
    Null,
    /// One object lacked a key that another at the same path had.
    Absent,
}

impl Kind {
    fn of(value: &Value) -> Kind {
        match value {
            Value::Null => Kind::Null,
            Value::Bool(_) => Kind::Boolean,
            Value::Number(number) if number.is_f64() => Kind::Float,
            Value::Number(_) => Kind::Integer,
            Value::String(_) => Kind::String,
            Value::Array(_) => Kind::Array,
            Value::Object(_) => Kind::Object,
        }
    }

    fn is_a_value(&self) -> bool {
        !matches!(self, Kind::Null | Kind::Absent)
    }
}

/// Adds all the values that were found at `path`, and what is below them.
fn describe(shape: &mut Shape, path: &str, values: &[&Value]) {
    if values.is_empty() {
        return;
    }
    shape.entry(path.to_owned()).or_default().extend(values.iter().map(|value| Kind::of(value)));
    let elements: Vec<&Value> = values.iter().filter_map(|value| value.as_array()).flatten().collect();
    describe(shape, &format!("{path}[]"), &elements);

    let objects: Vec<_> = values.iter().filter_map(|value| value.as_object()).collect();
    let keys: BTreeSet<&String> = objects.iter().flat_map(|object| object.keys()).collect();
    for key in keys {
        let below = format!("{}.{key}", path.trim_end_matches('.'));
        let found: Vec<&Value> = objects.iter().filter_map(|object| object.get(key)).collect();
        describe(shape, &below, &found);
        if found.len() < objects.len() {
            shape.entry(below).or_default().insert(Kind::Absent);
        }
    }
}

/// The shape of several answers of one command together.
pub fn shape_of(answers: &[Value]) -> Shape {
    let mut shape = Shape::new();
    describe(&mut shape, ".", &Vec::from_iter(answers));
    shape
}

/// Whether a program that was written for the released kinds can read today's.
fn is_readable(released: &BTreeSet<Kind>, today: &BTreeSet<Kind>) -> bool {
    if !released.iter().any(Kind::is_a_value) {
        // The release never showed what type this has.
        return released.contains(&Kind::Absent) || !today.contains(&Kind::Absent);
    }
    let is_known = |kind: &Kind| released.contains(kind) || *kind == Kind::Integer && released.contains(&Kind::Float);
    today.iter().any(Kind::is_a_value) && today.iter().all(is_known)
}

fn words(kinds: &BTreeSet<Kind>) -> String {
    kinds.iter().map(|kind| format!("{kind:?}").to_lowercase()).join(" or ")
}

pub fn breaks(released: &Shapes, today: &Shapes) -> Vec<Break> {
    let mut breaks = Vec::new();
    for (command, released_shape) in released {
        for (path, before) in released_shape {
            let place = format!("`kubectl gpu {command} -o json`: {path}");
            match today.get(command).and_then(|shape| shape.get(path)) {
                Some(now) if is_readable(before, now) => {}
                Some(now) => breaks.push(format!("{place} was {}, and is now {}", words(before), words(now))),
                None => breaks.push(format!("{place} is gone")),
            }
        }
    }
    breaks
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn breaks_of(released: &Value, today: &Value) -> Vec<Break> {
        let shapes = |rows: &Value| Shapes::from([("top".into(), shape_of(&[json!({"items": rows})]))]);
        breaks(&shapes(released), &shapes(today))
    }

    #[test]
    fn each_change_of_a_key_is_named() {
        for (released, today, expected) in [
            (json!([{"a": 1}]), json!([{"b": 1}]), "is gone"),
            (json!([{"a": null}]), json!([{}]), "is gone"),
            (json!([{"a": 1}]), json!([{"a": "1"}]), "was integer, and is now string"),
            (json!([{"a": 1}]), json!([{"a": 1.0}]), "was integer, and is now float"),
            (json!([{"a": 1}]), json!([{"a": 1}, {"a": null}]), "was integer, and is now integer or null"),
            (json!([{"a": 1}, {"a": null}]), json!([{"a": null}]), "was integer or null, and is now null"),
            (json!([{"a": 1}]), json!([{"a": 1}, {}]), "was integer, and is now integer or absent"),
        ] {
            assert_eq!(breaks_of(&released, &today), [format!("`kubectl gpu top -o json`: .items[].a {expected}")]);
        }
    }

    #[test]
    fn additions_and_other_values_break_nothing() {
        for (released, today) in [
            (json!([{"a": 1}]), json!([{"a": 2, "b": {"c": true}}])),
            (json!([{"a": 0.5}]), json!([{"a": 1}])),
            (json!([{"a": null}]), json!([{"a": "known now"}])),
            (json!([{"a": "x"}, {"a": null}, {}]), json!([{"a": "y"}])),
        ] {
            assert_eq!(breaks_of(&released, &today), [""; 0]);
        }
    }
}
