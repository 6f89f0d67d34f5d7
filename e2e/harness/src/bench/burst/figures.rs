//! When a burst is over, and what is measured of it.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::bench::bindings::{Binding, Bindings};
use crate::bench::mean;
use crate::bench::mix::Replica;
use crate::cluster::{Cluster, items};
use crate::workloads::collection;

/// A run is over when no pod has been bound for this long, which is more than kube-scheduler's longest backoff.
const QUIET: Duration = Duration::from_secs(12);
/// A run in which no pod is bound for this long is over, whatever kube-scheduler has yet to judge.
const STALLED: Duration = Duration::from_secs(150);
const LONGEST_GAP_SECONDS: f64 = 1.0;

pub struct Figures {
    pub bound: usize,
    /// Of the compute slices asked for.
    pub percent: f64,
    /// Pods bound in a second, from the first binding to nine tenths of them.
    pub rate: f64,
    /// The same without the pauses of over a second.
    pub rate_between_pauses: f64,
    /// For each pause, how many pods had been bound, and its seconds.
    pub pauses: Vec<(usize, f64)>,
}

/// Whether kube-scheduler has bound or refused every pod that has no gate. It can spend many seconds on one that asks
/// for several GPUs.
fn all_judged(cluster: &Cluster) -> Result<bool> {
    let is_judged = |pod: &Value| {
        let is_refused = items(&pod["status"]["conditions"]).iter().any(|entry| entry["reason"] != "SchedulingGated");
        is_refused || !items(&pod["spec"]["schedulingGates"]).is_empty()
    };
    Ok(cluster.api.list(&format!("{}?fieldSelector=spec.nodeName=", collection("pods", "")))?.iter().all(is_judged))
}

impl Figures {
    fn of(bound: &[Binding], pods: &[Replica]) -> Figures {
        let asked: u32 = pods.iter().map(|pod| pod.kind.slices).sum();
        let given: u32 = bound.iter().map(|binding| pods[binding.pod].kind.slices).sum();
        let pairs = bound.windows(2).take(bound.len() * 9 / 10);
        let gaps = Vec::from_iter(pairs.map(|pair| (pair[1].at - pair[0].at).as_secs_f64()));
        let short = Vec::from_iter(gaps.iter().copied().filter(|gap| *gap <= LONGEST_GAP_SECONDS));
        Figures {
            bound: bound.len(),
            percent: 100.0 * f64::from(given) / f64::from(asked),
            rate: 1.0 / mean(&gaps),
            rate_between_pauses: 1.0 / mean(&short),
            pauses: (1..).zip(gaps).filter(|(_, gap)| *gap > LONGEST_GAP_SECONDS).collect(),
        }
    }

    /// Waits until the bindings end or have gone on for `limit`.
    pub fn collect(cluster: &Cluster, bindings: &Bindings, pods: &[Replica], limit: Duration) -> Result<Figures> {
        let first = bindings.next(STALLED)?.context("no pod was bound")?;
        let mut last = first;
        let mut bound = vec![first];
        while bound.len() < pods.len() && first.at.elapsed() <= limit {
            if let Some(binding) = bindings.next(Duration::from_millis(500))? {
                bound.push(binding);
                last = binding;
            } else if last.at.elapsed() > STALLED {
                println!("    No pod was bound for {STALLED:?}, and kube-scheduler has yet to judge some");
                break;
            } else if last.at.elapsed() > QUIET && all_judged(cluster)? {
                break;
            }
        }
        Ok(Figures::of(&bound, pods))
    }
}
