//! Whether a JSON schema still accepts all that a released one did. It serves the chart's values and the CRD.

use serde_json::Value;

use super::Break;
use crate::cluster::items;

/// Keywords that refuse nothing.
const NOTES: [&str; 6] = ["$schema", "$comment", "title", "description", "examples", "deprecated"];

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn types(keyword: &Value) -> Vec<&str> {
    items(keyword).iter().chain([keyword]).filter_map(Value::as_str).collect()
}

/// Whether a keyword with today's value lets through all that it did with the released one, which is null if absent.
fn is_as_lenient(keyword: &str, released: &Value, today: &Value) -> bool {
    let limits = released.as_f64().zip(today.as_f64());
    match keyword {
        _ if released == today => true,
        "type" => {
            let accepted = types(today);
            let is_accepted =
                |name: &&str| accepted.contains(name) || *name == "integer" && accepted.contains(&"number");
            !released.is_null() && types(released).iter().all(is_accepted)
        }
        "minimum" | "minLength" | "minItems" => limits.is_some_and(|(before, now)| now <= before),
        "maximum" | "maxLength" | "maxItems" => limits.is_some_and(|(before, now)| now >= before),
        "uniqueItems" => today == false,
        "additionalProperties" | "x-kubernetes-preserve-unknown-fields" => today == true,
        // A rule that is not understood here may refuse anything.
        _ => NOTES.contains(&keyword),
    }
}

/// `path` names the value that both schemas describe.
pub fn breaks(path: &str, released: &Value, today: &Value) -> Vec<Break> {
    let mut found = Vec::new();
    for (name, field) in members(&released["properties"]) {
        match today["properties"].get(name) {
            Some(kept) => found.extend(breaks(&format!("{path}.{name}"), field, kept)),
            None => found.push(format!("{path}.{name} is gone")),
        }
    }
    if released["nullable"] == true && today["nullable"] != true {
        found.push(format!("{path} may no longer be null"));
    }
    if !keeps_default(&released["default"], &today["default"]) {
        found.push(format!("{path} changed its default from {} to {}", released["default"], today["default"]));
    }
    for (keyword, rule) in members(today) {
        let released_rule = &released[keyword];
        match keyword.as_str() {
            "properties" | "nullable" | "default" => {}
            "items" => found.extend(breaks(&format!("{path}[]"), released_rule, rule)),
            "additionalProperties" if rule.is_object() => {
                if released_rule != false {
                    found.extend(breaks(&format!("{path}.*"), released_rule, rule));
                }
            }
            "required" => {
                let added = items(rule).iter().filter(|name| !items(released_rule).contains(name));
                found.extend(added.map(|name| format!("{path} now requires {name}")));
            }
            "enum" if released_rule.is_array() => {
                let lost = items(released_rule).iter().filter(|value| !items(rule).contains(value));
                found.extend(lost.map(|value| format!("{path} no longer accepts {value}")));
            }
            _ if is_as_lenient(keyword, released_rule, rule) => {}
            _ if released_rule.is_null() => found.push(format!("{path} has the new rule {keyword}: {rule}")),
            _ => found.push(format!("{path} changed its {keyword} from {released_rule} to {rule}")),
        }
    }
    found
}

/// The default of an object may gain the defaults of new fields.
fn keeps_default(released: &Value, today: &Value) -> bool {
    if released.is_object() && today.is_object() {
        members(released).all(|(name, value)| keeps_default(value, &today[name]))
    } else {
        released == today
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn breaks_of_field(released: &Value, today: &Value) -> Vec<Break> {
        let within = |field: &Value| json!({"properties": {"list": {"items": field}}});
        breaks("spec", &within(released), &within(today))
    }

    #[test]
    fn each_narrowing_is_named() {
        for (released, today, expected) in [
            (json!({"properties": {"a": {}}}), json!({"properties": {"b": {}}}), ".a is gone"),
            (json!({"enum": ["A", "B"]}), json!({"enum": ["A", "C"]}), r#" no longer accepts "B""#),
            (json!({}), json!({"enum": ["A"]}), r#" has the new rule enum: ["A"]"#),
            (json!({"type": "number"}), json!({"type": "integer"}), r#" changed its type from "number" to "integer""#),
            (json!({"minimum": 0}), json!({"minimum": 1}), " changed its minimum from 0 to 1"),
            (json!({"maxItems": 64}), json!({"maxItems": 8}), " changed its maxItems from 64 to 8"),
            (json!({}), json!({"pattern": "^/"}), r#" has the new rule pattern: "^/""#),
            (json!({}), json!({"additionalProperties": false}), " has the new rule additionalProperties: false"),
            (json!({}), json!({"additionalProperties": {"minimum": 1}}), ".* has the new rule minimum: 1"),
            (json!({"required": ["a"]}), json!({"required": ["a", "b"]}), r#" now requires "b""#),
            (json!({"nullable": true}), json!({}), " may no longer be null"),
            (json!({"default": false}), json!({"default": true}), " changed its default from false to true"),
        ] {
            assert_eq!(breaks_of_field(&released, &today), [format!("spec.list[]{expected}")]);
        }
    }

    #[test]
    fn additions_and_widenings_break_nothing() {
        for (released, today) in [
            (json!({"properties": {"a": {}}}), json!({"properties": {"a": {}, "b": {"minimum": 1}}})),
            (json!({"enum": ["A"]}), json!({"enum": ["A", "B"], "description": "More"})),
            (json!({"type": "integer"}), json!({"type": ["number", "string"], "nullable": true})),
            (json!({"minimum": 1, "maximum": 8, "pattern": "^/"}), json!({"minimum": 0, "maximum": 9})),
            (json!({"default": {"a": 1}}), json!({"default": {"a": 1, "b": 2}})),
            (json!({"additionalProperties": false}), json!({"additionalProperties": {"type": "string"}})),
        ] {
            assert_eq!(breaks_of_field(&released, &today), [""; 0]);
        }
    }
}
