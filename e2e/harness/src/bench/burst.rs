//! A burst of pods on a real control plane with hollow nodes: Tessera beside kube-scheduler alone.
//!
//! Packing is measured with pods arriving one after another through the webhook. Speed is measured on a backlog
//! that was created while nothing allocated, since creating pods takes the same processor as serving them.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::json;
use tessera_api::names::GATE;

use super::mix::{self, KINDS, Kind, SLICES_PER_NODE};
use super::{mean, targets};
use crate::cluster::local::{Local, write_scheduler_config};
use crate::cluster::{self, Cluster, Options, items};
use crate::machine::{Machine, eventually};
use crate::{hollow, workloads};

/// A run is over when no pod has been bound for this long, which is more than kube-scheduler's longest backoff.
const QUIET: Duration = Duration::from_secs(12);
const SPEED_LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Tessera,
    Scheduler(&'static str),
}

const DEFAULT: Contender = Contender::Scheduler("LeastAllocated");

impl Contender {
    fn name(self) -> &'static str {
        match self {
            Contender::Tessera => "Tessera",
            DEFAULT => "kube-scheduler, default scoring",
            Contender::Scheduler(_) => "kube-scheduler, MostAllocated",
        }
    }

    fn install(self, c: &Cluster) -> Result<()> {
        let scoring = if let Contender::Scheduler(scoring) = self { scoring } else { "LeastAllocated" };
        Local::find(&c.machine)?.without("kube-scheduler", || write_scheduler_config(&c.machine, scoring))?;
        c.install(if self == Contender::Tessera { &[] } else { &["controller.replicas=0"] })
    }
}

/// When each pod was bound, and its number.
type Bindings = Arc<Mutex<Vec<(Instant, usize)>>>;

fn watch_bindings(c: &Cluster) -> (Bindings, tokio::task::JoinHandle<()>) {
    let (bindings, mut seen) = (Bindings::default(), HashSet::new());
    let (noted, pods) =
        (bindings.clone(), Api::<kube::core::PartialObjectMeta<Pod>>::namespaced(c.api.client.clone(), "default"));
    let bound = watcher(pods, watcher::Config::default().fields("spec.nodeName!=")).default_backoff().applied_objects();
    let task = c.api.runtime.spawn(bound.for_each(move |pod| {
        let number = pod
            .ok()
            .and_then(|pod| pod.name_any().strip_prefix("pod-")?.parse().ok())
            .filter(|number| seen.insert(*number));
        noted.lock().into_iter().for_each(|mut list| list.extend(number.map(|number| (Instant::now(), number))));
        std::future::ready(())
    }));
    (bindings, task)
}

fn create(c: &Cluster, pods: &[Kind], gated: bool) -> Result<()> {
    KINDS.iter().try_for_each(|kind| c.template(kind.name, &kind.devices()))?;
    let creations = pods.iter().enumerate().map(|(number, kind)| async move {
        let mut pod = kind.pod(&format!("pod-{number}"));
        (pod["spec"]["nodeSelector"], pod["spec"]["terminationGracePeriodSeconds"]) = (hollow::selector(), 0.into());
        pod["spec"]["schedulingGates"] = json!(Vec::from_iter(gated.then(|| json!({"name": GATE}))));
        c.api.send("POST", &workloads::collection("pods", ""), &pod).await.map(drop)
    });
    c.api.runtime.block_on(futures::stream::iter(creations).buffered(2).try_collect())
}

/// Whether kube-scheduler has bound or refused every pod. It can spend many seconds on one that asks for several GPUs.
fn all_judged(c: &Cluster) -> Result<bool> {
    let unbound = c.api.list(&format!("{}?fieldSelector=spec.nodeName=", workloads::collection("pods", "")))?;
    Ok(unbound.iter().all(|pod| items(&pod["status"]["conditions"]).iter().any(|it| it["reason"] != "SchedulingGated")))
}

struct Figures {
    /// Of the compute slices asked for.
    percent: f64,
    /// Pods bound in a second, from the first binding to nine tenths of them.
    rate: f64,
    /// The same without the pauses of over a second.
    rate_between_pauses: f64,
}

/// Runs `start`, and waits until the bindings end or have gone on for `limit`.
fn measure(c: &Cluster, pods: &[Kind], limit: Duration, start: impl FnOnce() -> Result<()>) -> Result<Figures> {
    let (bindings, task) = watch_bindings(c);
    start()?;
    let bound = loop {
        std::thread::sleep(Duration::from_millis(500));
        let bound = bindings.lock().map(|list| list.clone()).unwrap_or_default();
        let since = |binding: Option<&(Instant, usize)>| binding.map_or(Duration::ZERO, |(when, _)| when.elapsed());
        if bound.len() == pods.len() || since(bound.first()) > limit || (since(bound.last()) > QUIET && all_judged(c)?)
        {
            break bound;
        }
    };
    task.abort();
    let slices = |kinds: &mut dyn Iterator<Item = &Kind>| f64::from(kinds.map(|kind| kind.slices).sum::<u32>());
    let percent = 100.0 * slices(&mut bound.iter().map(|(_, number)| &pods[*number])) / slices(&mut pods.iter());
    let gaps: Vec<f64> =
        bound.windows(2).take(bound.len() * 9 / 10).map(|it| (it[1].0 - it[0].0).as_secs_f64()).collect();
    let short: Vec<f64> = gaps.iter().copied().filter(|gap| *gap <= 1.0).collect();
    // A scheduler in the middle of a long search would carry that into the next run.
    Local::find(&c.machine)?.without("kube-scheduler", || c.clear())?;
    Ok(Figures { percent, rate: 1.0 / mean(&gaps), rate_between_pauses: 1.0 / mean(&short) })
}

fn packing(c: &Cluster) -> Result<f64> {
    println!(
        "16 nodes, seeds 1 to 3: percent of the {} compute slices allocated, and pods bound a second as they arrive",
        16 * SLICES_PER_NODE
    );
    let mut means = Vec::new();
    for contender in [Contender::Tessera, DEFAULT, Contender::Scheduler("MostAllocated")] {
        contender.install(c)?;
        let one = |seed| {
            let pods = mix::fill(16, &mut StdRng::seed_from_u64(seed));
            measure(c, &pods, Duration::MAX, || create(c, &pods, false)).map(|it| (it.percent, it.rate))
        };
        let (percents, rates): (Vec<f64>, Vec<f64>) = (1..=3).map(one).collect::<Result<_>>()?;
        println!("  {:32} {:5.1}% {percents:.1?}  {:5.1} pods/s", contender.name(), mean(&percents), mean(&rates));
        means.push(mean(&percents));
    }
    Ok(means[0])
}

fn speed(c: &Cluster) -> Result<f64> {
    hollow::add_copies(c, 16..64)?;
    let (pods, local) = (mix::fill(64, &mut StdRng::seed_from_u64(1)), Local::find(&c.machine)?);
    println!("64 nodes, a backlog of {} pods, for at most {SPEED_LIMIT:?}:", pods.len());
    let backlog = |gated| {
        create(c, &pods, gated)?;
        let named = |pod: &serde_json::Value| !pod["status"]["resourceClaimStatuses"].is_null();
        eventually("the claims", || holds!(c.api.list(&workloads::collection("pods", ""))?.iter().all(named)))
    };
    let mut rates = Vec::new();
    for contender in [Contender::Tessera, DEFAULT] {
        contender.install(c)?;
        let Figures { percent, rate, rate_between_pauses } = measure(c, &pods, SPEED_LIMIT, || match contender {
            Contender::Tessera => {
                c.scale_controller(0)?;
                backlog(true).and_then(|()| c.scale_controller(2))
            }
            Contender::Scheduler(_) => local.without("kube-scheduler", || backlog(false)),
        })?;
        println!(
            "  {:32} {rate:5.1} pods/s ({rate_between_pauses:.1} between pauses), {percent:.1}% allocated",
            contender.name()
        );
        rates.push(rate);
    }
    println!("  ratio {:.2}", rates[0] / rates[1]);
    Ok(rates[0] / rates[1])
}

pub fn run(machine: &Machine, only: Option<&str>) -> Result<()> {
    let options = Options::of(&["--hollow-nodes=16", "--feature-gates=DRAPartitionableDevices=true"]);
    let results = cluster::with(machine, &options, |c| {
        let mut results = Vec::new();
        if only != Some("speed") {
            results.push((packing(c)? >= 98.5, "at least 98.5% of compute slices are allocated"));
        }
        if only != Some("packing") {
            results.push((speed(c)? >= 5.0, "at least 5 times the default scheduler's pods a second"));
        }
        Ok(results)
    })?;
    targets(&results)
}
