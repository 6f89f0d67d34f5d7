//! Claims that no node of eight H100s can meet, and that take long to refuse.

use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request, whole};
use tessera_api::names::{CLASS_GPU, CLASS_MIG, DRIVER};

#[derive(Clone, Copy)]
enum Shape {
    /// A GPU by a UUID that none has. Every device has to be asked.
    Uuid,
    /// The same after three nested loops, within the limits on a selector's cost.
    LoopsAndUuid,
    /// A model that no node has, after the same loops.
    LoopsAndModel,
    /// Eight requests for slices of one GPU, which holds seven.
    EightOnOneGpu,
    /// Nine requests for slices, each of another GPU.
    NineOnDistinctGpus,
    /// From 9 to 16 whole GPUs. Only these repeat.
    TooManyGpus,
}

/// The shapes of every ten claims.
const SHAPES: [Shape; 10] = [
    Shape::Uuid,
    Shape::EightOnOneGpu,
    Shape::TooManyGpus,
    Shape::Uuid,
    Shape::LoopsAndUuid,
    Shape::NineOnDistinctGpus,
    Shape::Uuid,
    Shape::EightOnOneGpu,
    Shape::TooManyGpus,
    Shape::LoopsAndModel,
];

fn after_loops(condition: &str) -> String {
    let list = Value::from_iter(0..15);
    format!("{list}.all(a, {list}.all(b, {list}.all(c, a + b + c >= 0))) && {condition}")
}

fn slices(count: u32, selector: &str, constraint: &str) -> Value {
    let named = |index| {
        let mut one = request(CLASS_MIG, 1, &[selector])["requests"][0].take();
        one["name"] = format!("slice-{index}").into();
        one
    };
    json!({"requests": Value::from_iter((0..count).map(named)), "constraints": [{constraint: format!("{DRIVER}/parentUUID")}]})
}

/// The `spec.devices` of the claim with this number.
pub fn devices(number: usize) -> Value {
    let no_gpu = one_of("uuid", &[format!("GPU-gone-{number}")]);
    let no_model = one_of("productName", &[format!("gone-{number}")]);
    let every_model = format!("!({no_model})");
    match SHAPES[number % SHAPES.len()] {
        Shape::Uuid => request(CLASS_GPU, 1, &[&no_gpu]),
        Shape::LoopsAndUuid => request(CLASS_GPU, 1, &[&after_loops(&no_gpu)]),
        Shape::LoopsAndModel => request(CLASS_GPU, 1, &[&after_loops(&no_model)]),
        Shape::EightOnOneGpu => slices(8, &every_model, "matchAttribute"),
        Shape::NineOnDistinctGpus => slices(9, &every_model, "distinctAttribute"),
        Shape::TooManyGpus => whole(9 + (number / SHAPES.len() % 8) as u32),
    }
}
