//! Says which of the idle pods could lend their GPUs, and what keeps the others from it.

use std::collections::BTreeMap;

use tessera_api::device_id::Part;
use tessera_api::gpunode::{Driver, Gpu, Use};
use tessera_api::lending::{FIRST_DRIVER, can_be_suspended};
use tessera_api::names::ANNOTATION_SUSPEND_AFTER;

use super::Row;
use crate::loans::describe;

const MOST_NAMES: usize = 5;
pub const SWITCHED_OFF: &str = "cannot lend its GPU: lending is switched off; set the Helm value lending.enabled";

/// For a pod that has not agreed, as far as its devices tell. `devices` is how many it has.
pub fn prospect(part: Part, devices: usize, gpu: &Gpu, driver: &Driver) -> String {
    let release = driver.version.split('.').next().and_then(|release| release.parse().ok());
    let why = match part {
        Part::Share(_) if !can_be_suspended(part) => "CUDA cannot suspend an MPS client".into(),
        _ if !can_be_suspended(part) => "CUDA cannot suspend a process on a MIG slice".into(),
        _ if devices > 1 => "only a pod with one device can be suspended".into(),
        _ if release < Some(FIRST_DRIVER) => format!("that takes driver {FIRST_DRIVER} or later"),
        _ if !gpu.uses.contains(&Use::TimeSlicing) => "the GPU's uses lack TimeSlicing".into(),
        _ => return format!("could lend its GPU if it were created with a time in {ANNOTATION_SUSPEND_AFTER}"),
    };
    format!("cannot lend its GPU: {why}")
}

/// One line for each group of pods of which the same is to be said.
pub fn text(rows: &[Row], with_namespaces: bool) -> String {
    let mut groups: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for row in rows.iter().filter(|row| row.idle_seconds().is_some()) {
        let Some(words) = row.lending.as_ref().map(describe).or(row.prospect.clone()) else { continue };
        let name = if with_namespaces { format!("{}/{}", row.namespace, row.pod) } else { row.pod.clone() };
        groups.entry(words).or_default().push(name);
    }
    let line = |(words, mut pods): (String, Vec<String>)| {
        pods.dedup();
        let shown = pods.len().min(MOST_NAMES);
        let more = if shown < pods.len() { format!(" and {} more", pods.len() - shown) } else { String::new() };
        format!("  {}{more}: {words}.\n", pods[..shown].join(", "))
    };
    groups.into_iter().map(line).collect()
}
