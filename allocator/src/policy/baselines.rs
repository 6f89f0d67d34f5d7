//! Best fit and FGD as the authors of "Beware of Fragmentation" (USENIX ATC 2023) scored them, whole-number scores
//! included, so that the published figures can be reproduced.

use std::collections::BTreeMap;

use tessera_api::usage::Usage;

use crate::Node;
use crate::pod::Resources;

/// FGD considers the commonest shapes that together make up this part of the workload.
const TYPICAL: f64 = 0.95;
/// The largest node of the authors' cluster, against which their best fit measures what is left.
const MOST_CPU_MILLIS: f64 = 128_000.0;
const MOST_GPUS: f64 = 8.0;

/// A kind of pod, as FGD sees it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub cpu_millis: i64,
    pub gpus: u32,
    /// Thousandths of each GPU.
    pub milli: u32,
    /// The product names that it accepts. Empty for any.
    pub models: Vec<String>,
    /// How many pods have this shape.
    pub pods: u32,
}

/// The commonest shapes, which together make up [`TYPICAL`] of the pods.
pub fn typical(all: Vec<Shape>) -> Vec<Shape> {
    let mut counts: BTreeMap<Shape, u32> = BTreeMap::new();
    for shape in all {
        *counts.entry(Shape { pods: 0, ..shape.clone() }).or_default() += shape.pods;
    }
    let mut shapes: Vec<Shape> = counts.into_iter().map(|(shape, pods)| Shape { pods, ..shape }).collect();
    shapes.sort_by_key(|shape| std::cmp::Reverse(shape.pods));
    let mut missing = TYPICAL * shapes.iter().map(|shape| f64::from(shape.pods)).sum::<f64>();
    let mut typical = Vec::new();
    for shape in shapes {
        if missing <= 0.0 {
            break;
        }
        missing -= f64::from(shape.pods);
        typical.push(shape);
    }
    typical
}

pub fn best_fit(node: &Node, after: &[Usage], taken: Resources) -> i32 {
    let cpu_left = (node.free() - taken).cpu_millis as f64 / MOST_CPU_MILLIS;
    -((100.0 * (1.0 - (cpu_left + node.hardware.total_free(after) / MOST_GPUS) / 2.0)) as i32)
}

/// The free GPU capacity that a typical pod could not use, in GPUs.
fn fragments(shapes: &[Shape], node: &Node, usage: &[Usage], cpu_millis: i64) -> f64 {
    let free: Vec<u32> =
        usage.iter().enumerate().map(|(gpu, taken)| (node.hardware.free(gpu, taken) * 1e3).round() as u32).collect();
    let all: u32 = free.iter().sum();
    let unusable = |shape: &Shape| {
        let model = shape.models.is_empty() || node.gpus().iter().any(|gpu| shape.models.contains(&gpu.product_name));
        let fitting = free.iter().filter(|&&milli| milli >= shape.milli);
        let fits =
            shape.gpus > 0 && model && shape.cpu_millis <= cpu_millis && fitting.clone().count() >= shape.gpus as usize;
        f64::from(if fits { all - fitting.sum::<u32>() } else { all }) * f64::from(shape.pods)
    };
    let pods: f64 = shapes.iter().map(|shape| f64::from(shape.pods)).sum();
    shapes.iter().map(unusable).sum::<f64>() / pods.max(1.0) / 1e3
}

pub fn fgd(shapes: &[Shape], node: &Node, after: &[Usage], taken: Resources) -> i32 {
    let cpu = node.free().cpu_millis;
    let growth = fragments(shapes, node, after, cpu - taken.cpu_millis) - fragments(shapes, node, &node.usage, cpu);
    -((100.0 / (1.0 + growth.exp())) as i32)
}
