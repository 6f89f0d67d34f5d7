//! What is made from the table of other stacks' names: the manual's page, and the patterns by which the webhook picks pods.

use itertools::Itertools;
use serde_json::{Value, json};
use tessera_allocator::lint::other_stacks::{Entry, Place, Stack, TABLE, Treatment};

const INTRODUCTION: &str = "# Names of other GPU stacks

`./dev generate` makes this page from the table that Tessera's webhook, `kubectl gpu lint` and `kubectl gpu why` go by. It says what
becomes of each name in a namespace that asks for [translation](migration.md#extended-resources). A `*` stands for any text,
and the first row that has a name counts. Annotations and labels are read from the pod. Only `lint` sees those on its Job
or Deployment, and names them.

A pod gets these warnings only if it asks for a GPU, or would get one without asking. It gets none for an annotation, a label
or a variable that its own scheduler reads. The names were read from NVIDIA's device plugin v0.20.0 and container toolkit
v1.20.0, HAMi v2.10.0, KAI Scheduler v0.17.0 and Volcano v1.15.1. None of those has run beside Tessera.
[NVIDIA's DRA driver](migration.md#from-nvidias-dra-driver) reads nothing from a pod but its claims. The [glossary](glossary.md)
explains the terms.
";

fn row(entry: &Entry) -> String {
    let names = entry.names.iter().map(|name| format!("`{name}`")).join(", ");
    let place = match entry.place {
        Place::Scheduler => "`schedulerName`".into(),
        Place::RuntimeClass => "`runtimeClassName`".into(),
        Place::NodeLabel => "Node selector or affinity".into(),
        other => format!("{other:?}"),
    };
    let treatment = match entry.treatment {
        Treatment::Honoured(meaning) => format!("**Honoured.** {meaning}"),
        Treatment::Warned(warning) => format!("**A warning:** {warning}"),
        Treatment::Unused(reason) => format!("Not needed. {reason}"),
        other => format!("{other:?}"),
    };
    format!("| {names} | {place} | {treatment} |\n")
}

pub fn page() -> String {
    let mut page = INTRODUCTION.to_owned();
    for (stack, entries) in &TABLE.iter().chunk_by(|entry| entry.stack) {
        let title = match stack {
            Stack::DevicePlugin => "NVIDIA's device plugin and container toolkit".into(),
            Stack::Hami => "HAMi".into(),
            Stack::Kai => "KAI Scheduler".into(),
            other => format!("{other:?}"),
        };
        page += &format!("\n## {title}\n\n| Name | Kind | Under Tessera |\n|---|---|---|\n");
        page.extend(entries.map(row));
    }
    page
}

/// Regular expressions for the names by which a pod asks for a GPU, or tries to get one without asking, and for
/// those that rule GPUs out.
pub fn patterns() -> Value {
    let pattern = |place: Place, stacks: &[Stack]| {
        let entries = TABLE.iter().filter(|entry| entry.place == place && stacks.contains(&entry.stack));
        let names =
            entries.filter(|entry| !matches!(entry.treatment, Treatment::Unused(_))).flat_map(|entry| entry.names);
        format!("^({})$", names.map(|name| name.replace('.', "[.]").replace('*', ".*")).join("|"))
    };
    json!({
        "narrowing": format!("^({})$", tessera_api::narrowing::KEYS.join("|").replace('.', "[.]")),
        "resources": pattern(Place::Resource, &[Stack::Volcano]),
        "annotations": pattern(Place::Annotation, &[Stack::DevicePlugin, Stack::Kai]),
        "variables": pattern(Place::Variable, &[Stack::DevicePlugin]),
    })
}
