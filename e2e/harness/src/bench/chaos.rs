//! Short-lived pods of all kinds on a real kubelet, while parts of the system are killed.
//!
//! The seed fixes the pods and the order of the faults, but not their timing. Kills of the leader and the plugin end
//! partway, so that the rest of the run can show whether memory creeps.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, slice, whole};

use super::witness::{Findings, Witness};
use super::{memory_mib, targets};
use crate::agreement;
use crate::cluster::local::Local;
use crate::cluster::release::CONTROLLER_PROGRAM;
use crate::cluster::{self, Cluster, Options, items, text};
use crate::machine::{Machine, eventually};
use crate::workloads::{collection, path, pod};

const PODS: &str = "/api/v1/namespaces/default/pods";
const PROGRAM: &str = "sleep\x001.0";
const PROGRAMS: [&str; 2] = [CONTROLLER_PROGRAM, "tessera-kubelet-plugin\0serve"];
const UNGATED: &str = "chaos-ungated";
const STUCK_AFTER: Duration = Duration::from_secs(300);
/// The parts of the run after which nothing more is killed, and at which memory is first read.
const KILLS_UNTIL: f64 = 0.5;
const MEMORY_FROM: f64 = 0.65;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Fault {
    LeaderKill,
    PluginKill,
    ApiServerOutage,
}

struct Plan {
    claims: usize,
    seed: u64,
    /// How many pods exist at a time.
    pods: usize,
    /// How many claims pass between two faults. None for a run that only seeks a double allocation.
    fault_every: Option<usize>,
}

#[derive(Default)]
struct Report {
    pods: usize,
    claims: usize,
    forced_deletes: usize,
    faults: std::collections::BTreeMap<Fault, usize>,
    /// The resident MiB of the largest controller and of the plugin, partway and at the end.
    memory: Vec<[f64; 2]>,
    findings: Findings,
}

fn templates() -> [(&'static str, Value); 6] {
    [
        ("whole", whole(1)),
        ("small", slice("1g.10gb")),
        ("medium", slice("2g.20gb")),
        ("large", slice("3g.40gb")),
        ("mps", share(json!({"memory": "3Gi"}), &[])),
        ("time-sliced", share(json!({"memory": "3Gi", "strategy": "TimeSlicing"}), &[])),
    ]
}

/// The templates of a pod's claims, of which it takes the first few. Each list fits on two GPUs.
const SHAPES: [&[&str]; 5] = [
    &["whole", "small", "small"],
    &["small"; 10],
    &["large", "medium", "small", "medium", "small", "small"],
    &["mps"; 12],
    &["time-sliced"; 12],
];

/// A part of the pods skip the gate and ask for one whole GPU, which kube-scheduler can allocate too.
fn next_pod(name: &str, rng: &mut StdRng, ungated_part: f64) -> Value {
    let (ungated, shape) = (rng.random_bool(ungated_part), SHAPES[rng.random_range(0..SHAPES.len())]);
    let templates = if ungated { &["whole"] } else { &shape[..rng.random_range(shape.len() / 2..=shape.len())] };
    let claim = |(index, template)| json!({"name": format!("c{index}"), "resourceClaimTemplateName": template});
    let mut pod = pod(name, Value::from_iter(templates.iter().enumerate().map(claim)));
    pod["metadata"]["labels"] = Value::from_iter(ungated.then_some((UNGATED, "true")));
    pod["spec"]["containers"][0]["command"] = json!(PROGRAM.split('\0').collect::<Vec<_>>());
    (pod["spec"]["restartPolicy"], pod["spec"]["hostNetwork"]) = ("Never".into(), true.into());
    pod
}

fn inject(c: &Cluster, local: &Local, fault: Fault) -> Result<()> {
    eventually("a fault to be injected", || match fault {
        Fault::LeaderKill => c.kill_leader(),
        Fault::PluginKill => c.kill(
            PROGRAMS[1],
            text(&c.own_pods("tessera-kubelet-plugin")?.pop().unwrap_or_default()["metadata"]["name"]),
        ),
        Fault::ApiServerOutage => local.without("kube-apiserver", || {
            std::thread::sleep(Duration::from_secs(2));
            Ok(())
        }),
    })?;
    eventually("the API server", || c.api.get_text("/readyz").map(drop))
}

fn memory(local: &Local) -> Result<[f64; 2]> {
    let of = |pid| memory_mib(&std::fs::read_to_string(local.file(&format!("/proc/{pid}/status")))?, "VmRSS");
    let largest =
        |program| local.pids(program).into_iter().try_fold(0.0, |most: f64, pid| of(pid).map(|it| most.max(it)));
    Ok([largest(PROGRAMS[0])?, largest(PROGRAMS[1])?])
}

fn play(c: &Cluster, plan: &Plan) -> Result<Report> {
    let (local, witness, mut report) = (Local::find(&c.machine)?, Witness::start(c, PROGRAM)?, Report::default());
    let [mut for_pods, mut for_faults] = [0, 1].map(|offset| StdRng::seed_from_u64(plan.seed * 2 + offset));
    let webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/tessera";
    let mut hooks = c.api.get(webhooks)?["webhooks"].take();
    hooks[0]["objectSelector"] = json!({"matchExpressions": [{"key": UNGATED, "operator": "DoesNotExist"}]});
    c.api.patch(webhooks, &json!({"webhooks": hooks}))?;
    templates().iter().try_for_each(|(name, devices)| c.template(name, devices))?;

    let (mut born, mut deck, mut last_fault) = (HashMap::<String, (Instant, bool)>::new(), Vec::new(), 0);
    loop {
        let pods = eventually("the pods", || c.api.list(PODS))?;
        born.retain(|name, _| pods.iter().any(|pod| pod["metadata"]["name"] == *name));
        for pod in &pods {
            let name = text(&pod["metadata"]["name"]);
            let (since, doomed) = born.get(name).copied().unwrap_or((Instant::now(), false));
            ensure!(since.elapsed() < STUCK_AFTER, "{name} is stuck: {}\n{:#?}", pod["status"], c.events(name));
            let (phase, bound) = (text(&pod["status"]["phase"]), !pod["spec"]["nodeName"].is_null());
            let forced = doomed && bound && !items(&pod["status"]["containerStatuses"]).is_empty();
            if (forced || phase == "Succeeded" || phase == "Failed")
                && c.api.delete(&format!("{}?gracePeriodSeconds=0", path("pods", name))).is_ok()
            {
                report.forced_deletes += usize::from(phase != "Succeeded" && phase != "Failed");
            }
        }
        let enough = report.claims >= plan.claims || (plan.fault_every.is_none() && witness.doubles_so_far() >= 3);
        if enough && pods.is_empty() {
            break;
        }
        for _ in (pods.len()..plan.pods).filter(|_| !enough) {
            let name = format!("pod-{}", report.pods);
            let pod = next_pod(&name, &mut for_pods, if plan.fault_every.is_some() { 0.2 } else { 0.7 });
            eventually("a pod to be created", || {
                c.api.create(&collection("pods", &name), &pod).or_else(|_| c.pod(&name))
            })?;
            born.insert(name, (Instant::now(), plan.fault_every.is_some() && for_pods.random_bool(0.1)));
            (report.pods, report.claims) =
                (report.pods + 1, report.claims + items(&pod["spec"]["resourceClaims"]).len());
        }
        let progress = report.claims as f64 / plan.claims as f64;
        if plan.fault_every.is_some_and(|every| report.claims >= last_fault + every)
            && (progress < KILLS_UNTIL || !deck.is_empty())
        {
            if deck.is_empty() {
                deck = vec![Fault::LeaderKill, Fault::PluginKill, Fault::ApiServerOutage];
                deck.shuffle(&mut for_faults);
            }
            if let Some(fault) = deck.pop() {
                inject(c, &local, fault)?;
                *report.faults.entry(fault).or_default() += 1;
            }
            last_fault = report.claims;
        }
        if progress >= MEMORY_FROM && report.memory.is_empty() {
            report.memory.push(memory(&local)?);
        }
        std::thread::sleep(Duration::from_millis(300));
    }
    report.memory.push(memory(&local)?);
    report.findings = witness.finish();

    c.wait_until_serving()?;
    eventually("every claim and holder to go by itself", || {
        let left = c.api.list("/apis/resource.k8s.io/v1/resourceclaims")?;
        holds!(left.is_empty(), "{} remain, such as {}", left.len(), left[0])
    })?;
    agreement::settle(c).and_then(|()| agreement::check_whole(c))?;
    ensure!(
        report.findings.in_two_containers.is_empty(),
        "these were in two containers at once: {:#?}",
        report.findings.in_two_containers
    );
    ensure!(
        report.findings.containers_seen * 2 > report.pods,
        "only {} of {} containers were seen",
        report.findings.containers_seen,
        report.pods
    );
    Ok(report)
}

fn show(Report { pods, claims, forced_deletes, faults, findings, .. }: &Report) {
    println!("        {claims} claims of {pods} pods; {forced_deletes} forced deletes; faults {faults:?}");
    let Findings { double_allocations, containers_seen, .. } = findings;
    println!(
        "        {double_allocations} double allocations; no device in two of the {containers_seen} containers seen; no pod stuck; nothing left"
    );
}

/// The run that is part of `./dev test`: one fault of each kind.
pub fn short_run(c: &Cluster) -> Result<()> {
    let report = play(c, &Plan { claims: 150, seed: 1, pods: 5, fault_every: Some(35) })?;
    show(&report);
    holds!(report.faults.len() == 3, "a kind of fault was not reached")
}

pub fn run(machine: &Machine, claims: usize, seed: u64) -> Result<()> {
    let (with, without) = cluster::with(machine, &Options::of(&["--gpus=h100:16"]), |c| {
        println!("With the ledger's webhook:");
        let with = play(c, &Plan { claims, seed, pods: 16, fault_every: Some((claims / 12).max(35)) }).inspect(show)?;
        c.clear()?;
        println!("Without it, and with no faults, until the third double allocation:");
        c.api.delete("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/tessera")?;
        Ok((with, play(c, &Plan { claims: claims.min(1000), seed, pods: 24, fault_every: None }).inspect(show)?))
    })?;
    let (before, after) = (with.memory[0], with.memory[with.memory.len() - 1]);
    println!(
        "Resident MiB at {:.0}% of the run and at its end: controller {:.1} and {:.1}, plugin {:.1} and {:.1}",
        MEMORY_FROM * 100.0,
        before[0],
        after[0],
        before[1],
        after[1]
    );
    targets(&[
        (before.iter().zip(after).all(|(before, after)| after <= before * 1.1), "memory grows by at most a tenth"),
        (without.findings.double_allocations > 0, "without the webhook, double allocations are seen"),
    ])
}
