//! Short-lived pods of all kinds on a real kubelet, while parts of the system are killed.
//!
//! The seed fixes the pods and the order of the faults, but not their timing. Kills of the leader and the plugin end
//! partway, so that the rest of the run can show whether memory creeps.

mod mix;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tessera_api::names::LABEL_GANG;

use self::mix::{GPUS, LOAN_PROGRAM, Mix, OWNER, PROGRAM, UNGATED};
use super::witness::{Findings, Witness};
use super::{memory_mib, targets};
use crate::agreement;
use crate::cluster::local::Local;
use crate::cluster::release::CONTROLLER_PROGRAM;
use crate::cluster::{self, Cluster, Options, audit, items, text};
use crate::machine::{Machine, eventually, within};
use crate::workloads::{collection, path};

const PODS: &str = "/api/v1/pods?fieldSelector=metadata.namespace!=tessera-system";
const PROGRAMS: [&str; 2] = [CONTROLLER_PROGRAM, "tessera-kubelet-plugin\0serve"];
const FAULTS: [Fault; 3] = [Fault::LeaderKill, Fault::PluginKill, Fault::ApiServerOutage];
/// The events that show that the full mix did what it is for, with words that they must have.
const FEATURES: [(&str, &str, &str); 4] = [
    ("victims of a priority", "GpuPreempted", "priority"),
    ("victims of a guarantee", "GpuPreempted", "borrowed"),
    ("guests", "GpuLent", ""),
    ("owners that returned", "GpuReturned", ""),
];
const STUCK_AFTER: Duration = Duration::from_secs(600);
/// The part of the run after which nothing more is killed.
const KILLS_UNTIL: f64 = 0.5;
/// The parts of the run at which memory is read. It is read again at the end.
const MEMORY_AT: [f64; 7] = [0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95];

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
    /// How often each kind of fault is injected. 0 for a run that only seeks a double allocation.
    rounds: usize,
    mix: Mix,
}

#[derive(Default)]
struct Report {
    pods: usize,
    claims: usize,
    forced_deletes: usize,
    faults: BTreeMap<Fault, usize>,
    /// The resident MiB of the largest controller and of the plugin, at [`MEMORY_AT`] and at the end.
    memory: Vec<[f64; 2]>,
    findings: Findings,
}

fn inject(cluster: &Cluster, local: &Local, fault: Fault) -> Result<()> {
    // After several outages, Kubernetes' own components back off for minutes before they replace a killed pod.
    within(STUCK_AFTER, "a fault to be injected", || match fault {
        Fault::LeaderKill => cluster.kill_leader(),
        Fault::PluginKill => cluster.kill(
            PROGRAMS[1],
            text(&cluster.own_pods("tessera-kubelet-plugin")?.pop().unwrap_or_default()["metadata"]["name"]),
        ),
        Fault::ApiServerOutage => local.without("kube-apiserver", || {
            std::thread::sleep(Duration::from_secs(2));
            Ok(())
        }),
    })?;
    eventually("the API server", || cluster.api.get_text("/readyz"))?;
    Ok(())
}

/// The resident MiB of the largest process that runs `program`.
fn largest_mib(local: &Local, program: &str) -> Result<f64> {
    let mut largest: f64 = 0.0;
    for pid in local.pids(program) {
        let status = std::fs::read_to_string(local.file(&format!("/proc/{pid}/status")))?;
        largest = largest.max(memory_mib(&status, "VmRSS")?);
    }
    Ok(largest)
}

fn memory(local: &Local) -> Result<[f64; 2]> {
    Ok([largest_mib(local, PROGRAMS[0])?, largest_mib(local, PROGRAMS[1])?])
}

fn name_of(pod: &Value) -> String {
    format!("{}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))
}

fn has_ended(pod: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
}

fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404)
}

/// What the run remembers of a pod.
struct Life {
    since: Instant,
    /// Whether it is deleted by force as soon as it has a container.
    is_doomed: bool,
}

/// Deletes the pods that have ended or are doomed, and fails if one is stuck or has lost its state.
fn reap(cluster: &Cluster, pods: &[Value], lives: &mut HashMap<String, Life>, report: &mut Report) -> Result<()> {
    for pod in pods {
        let name = name_of(pod);
        let life = lives.entry(name.clone()).or_insert(Life { since: Instant::now(), is_doomed: false });
        ensure!(life.since.elapsed() < STUCK_AFTER, "{name} is stuck: {}\n{:#?}", pod["status"], cluster.events(&name));
        let labels = &pod["metadata"]["labels"];
        let is_owner = !labels[OWNER].is_null() && pod["metadata"]["deletionTimestamp"].is_null();
        ensure!(
            !is_owner || pod["status"]["phase"] != "Failed",
            "{name} has lost its state: {:#?}",
            cluster.events(&name)
        );
        // A member that has succeeded counts towards its gang only while its pod exists.
        let is_needed = !labels[LABEL_GANG].is_null()
            && pods
                .iter()
                .any(|other| other["metadata"]["labels"][LABEL_GANG] == labels[LABEL_GANG] && !has_ended(other));
        let is_forced = life.is_doomed && !has_ended(pod) && !items(&pod["status"]["containerStatuses"]).is_empty();
        if is_forced || (has_ended(pod) && !is_needed) {
            match cluster.api.delete(&format!("{}?gracePeriodSeconds=0", path("pods", &name))) {
                Ok(()) if is_forced => report.forced_deletes += 1,
                Ok(()) => {}
                Err(error) if is_not_found(&error) => {}
                Err(error) => eprintln!("{name} will be deleted in the next round: {error:#}"),
            }
        }
    }
    Ok(())
}

/// Each kind of fault so many times, in rounds of a random order.
fn shuffled_faults(rounds: usize, random: &mut StdRng) -> Vec<Fault> {
    let mut faults = Vec::new();
    for _ in 0..rounds {
        let mut round = FAULTS;
        round.shuffle(random);
        faults.extend(round);
    }
    faults
}

/// Has the webhook that gates pods leave out those with the label [`UNGATED`].
fn exempt_ungated_pods(cluster: &Cluster) -> Result<()> {
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/tessera";
    let mut webhooks = cluster.api.get(path)?["webhooks"].take();
    webhooks[0]["objectSelector"] = json!({"matchExpressions": [{"key": UNGATED, "operator": "DoesNotExist"}]});
    cluster.api.patch(path, &json!({"webhooks": webhooks}))?;
    Ok(())
}

fn play(cluster: &Cluster, plan: &Plan) -> Result<Report> {
    let local = Local::find(&cluster.machine)?;
    let witness = Witness::start(cluster, PROGRAM, LOAN_PROGRAM)?;
    let mut report = Report::default();
    let mut random = StdRng::seed_from_u64(plan.seed * 2);
    let mut faults = shuffled_faults(plan.rounds, &mut StdRng::seed_from_u64(plan.seed * 2 + 1));
    exempt_ungated_pods(cluster)?;
    mix::prepare(cluster, plan.mix)?;

    let mut lives = HashMap::new();
    loop {
        let pods = eventually("the pods", || cluster.api.list(PODS))?;
        lives.retain(|name, _| pods.iter().any(|pod| name_of(pod) == *name));
        reap(cluster, &pods, &mut lives, &mut report)?;
        let has_enough = report.claims >= plan.claims || (plan.rounds == 0 && witness.doubles_so_far() >= 3);
        if has_enough && pods.is_empty() && faults.is_empty() {
            break;
        }
        while !has_enough && lives.len() < plan.pods {
            for pod in mix::next_pods(plan.mix, &format!("pod-{}", report.pods), &mut random) {
                let name = name_of(&pod);
                eventually("a pod to be created", || {
                    cluster
                        .api
                        .create(&collection("pods", &name), &pod)
                        .or_else(|error| cluster.pod(&name).context(error))
                })?;
                let is_doomed =
                    plan.rounds > 0 && pod["metadata"]["labels"][LABEL_GANG].is_null() && random.random_bool(0.1);
                lives.insert(name, Life { since: Instant::now(), is_doomed });
                report.pods += 1;
                report.claims += items(&pod["spec"]["resourceClaims"]).len();
            }
        }
        let progress = report.claims as f64 / plan.claims as f64;
        let total = plan.rounds * FAULTS.len();
        let due = (progress / KILLS_UNTIL * total as f64) as usize;
        let next_fault = if total - faults.len() < due { faults.pop() } else { None };
        if let Some(fault) = next_fault {
            inject(cluster, &local, fault)?;
            *report.faults.entry(fault).or_default() += 1;
            if plan.rounds > 1 && faults.len().is_multiple_of(FAULTS.len()) {
                println!("        {} of {total} faults, after {} claims", total - faults.len(), report.claims);
            }
        }
        if faults.is_empty() && MEMORY_AT.get(report.memory.len()).is_some_and(|due| progress >= *due) {
            report.memory.push(memory(&local)?);
        }
        std::thread::sleep(Duration::from_millis(300));
    }
    report.memory.push(memory(&local)?);
    report.findings = witness.finish();

    check_aftermath(cluster, &report)?;
    Ok(report)
}

/// Checks that nothing is left of the run, and that no device was in two containers during it.
fn check_aftermath(cluster: &Cluster, report: &Report) -> Result<()> {
    cluster.wait_until_serving()?;
    eventually("every claim and holder to go by itself", || {
        let left = cluster.api.list("/apis/resource.k8s.io/v1/resourceclaims")?;
        holds!(left.is_empty(), "{} remain, such as {}", left.len(), left[0])
    })?;
    agreement::settle(cluster)?;
    agreement::check_whole(cluster)?;
    let used_twice = report.findings.in_two_containers();
    ensure!(used_twice.is_empty(), "these were in two containers at once: {used_twice:#?}");
    ensure!(
        report.findings.containers_seen * 2 > report.pods,
        "only {} of {} containers were seen",
        report.findings.containers_seen,
        report.pods
    );
    Ok(())
}

fn show(Report { pods, claims, forced_deletes, faults, findings, .. }: &Report) {
    println!("        {claims} claims of {pods} pods; {forced_deletes} forced deletes; faults {faults:?}");
    let double_allocations = findings.double_allocations.len();
    let containers_seen = findings.containers_seen;
    println!(
        "        {double_allocations} double allocations; no device in two of the {containers_seen} containers seen; no pod stuck; nothing left"
    );
}

/// The run that is part of `./dev test`: one fault of each kind.
pub fn short_run(cluster: &Cluster) -> Result<()> {
    let report = play(cluster, &Plan { claims: 150, seed: 1, pods: 5, rounds: 1, mix: Mix::Plain { ungated: 0.2 } })?;
    show(&report);
    holds!(report.faults.len() == 3, "a kind of fault was not reached")
}

/// Returns whether each of the [`FEATURES`] was met.
fn show_features(cluster: &Cluster) -> Result<bool> {
    let mut has_all = true;
    for (what, reason, words) in FEATURES {
        let events = cluster.api.list(&format!("/api/v1/events?fieldSelector=reason={reason}"))?;
        let count = events.iter().filter(|event| text(&event["message"]).contains(words)).count();
        println!("        {count} {what}");
        if count == 0 {
            has_all = false;
        }
    }
    Ok(has_all)
}

/// Returns whether each double allocation is of a claim that was written while no leader could be reached.
///
/// Only the plugin can stop those. Any other is a fault of the ledger.
fn show_unchecked(cluster: &Cluster, findings: &Findings) -> Result<bool> {
    let unchecked = audit::unchecked_claims(&cluster.machine)?;
    println!("        {} claims were allocated while no leader could be reached", unchecked.len());
    let mut explains_all = true;
    for claims in &findings.double_allocations {
        let missed = Vec::from_iter(claims.intersection(&unchecked));
        println!("        a double allocation among {claims:?}, of which no leader saw {missed:?}");
        if missed.is_empty() {
            explains_all = false;
        }
    }
    Ok(explains_all)
}

/// The results of a run with the ledger's webhook and of one without it.
struct Runs {
    with: Report,
    /// What [`show_unchecked`] and [`show_features`] found in the first.
    ledger_held: bool,
    has_all_features: bool,
    without: Report,
}

pub fn run(machine: &Machine, claims: usize, rounds: usize, seed: u64) -> Result<()> {
    ensure!(rounds > 0, "--faults: use at least 1");
    let values = "--set=controller.preemption=On,controller.minimumRunSeconds=2,controller.saveAfterSeconds=10";
    let options = Options { audited: true, ..Options::of(&[&format!("--gpus=h100:{GPUS}"), values]) };
    let Runs { with, ledger_held, has_all_features, without } = cluster::with(machine, &options, |cluster| {
        cluster.clear()?;
        println!("With the ledger's webhook:");
        let with = play(cluster, &Plan { claims, seed, pods: 20, rounds, mix: Mix::Full })?;
        show(&with);
        let ledger_held = show_unchecked(cluster, &with.findings)?;
        let has_all_features = show_features(cluster)?;
        cluster.clear()?;
        println!("Without it, and with no faults, until the third double allocation:");
        cluster.api.delete("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/tessera")?;
        let plan = Plan { claims: claims.min(1000), seed, pods: 24, rounds: 0, mix: Mix::Plain { ungated: 0.7 } };
        let without = play(cluster, &plan)?;
        show(&without);
        Ok(Runs { with, ledger_held, has_all_features, without })
    })?;
    let before = with.memory[0];
    let after = with.memory[with.memory.len() - 1];
    println!("Resident MiB from {:.0}% of the run to its end:", MEMORY_AT[0] * 100.0);
    for (position, program) in ["controller", "plugin"].into_iter().enumerate() {
        let readings = Vec::from_iter(with.memory.iter().map(|reading| format!("{:.1}", reading[position])));
        println!("        {program}: {}", readings.join(" "));
    }
    targets(&[
        (ledger_held, "no device is allocated twice where a leader saw both claims"),
        (before.iter().zip(after).all(|(before, after)| after <= before * 1.1), "memory grows by at most a tenth"),
        (has_all_features, "pods are preempted for priorities and guarantees, and GPUs are lent and given back"),
        (!without.findings.double_allocations.is_empty(), "without the webhook, double allocations are seen"),
    ])
}
