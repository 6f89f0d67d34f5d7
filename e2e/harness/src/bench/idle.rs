//! Replays a trace of model servers. The real scheduler lends their GPUs to a backlog of guests, and on each GPU the
//! plugin's own decisions run against a model of the driver.

mod gpu;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tessera_lending::Pace;

use self::gpu::{Gpu, SUSPEND_AFTER, Tally};
use super::rig::jobs::JobRig;
use super::{mean, quantile, targets};

/// The fastest and the slowest pace that `./dev gpu-check` has measured, on two machines with an H200.
const FAST: Pace = Pace { checkpoint: 0.39, restore: 0.13 };
const SLOW: Pace = Pace { checkpoint: 0.76, restore: 0.31 };
/// The length of one of the trace's samples.
const SAMPLE_SECONDS: f64 = 57.0;
const BACKLOG: usize = 20;
const GUEST_GIB: [u64; 4] = [10, 20, 40, 70];

#[derive(Deserialize)]
struct PodRow {
    pod: usize,
    first_s: u64,
    last_s: u64,
    gpu_memory_mib: u64,
}

#[derive(Deserialize)]
struct BusyRow {
    pod: usize,
    start_s: u64,
    end_s: u64,
}

#[derive(Clone)]
struct Owner {
    held: Range<Duration>,
    bytes: u64,
    /// In order.
    busy: Vec<Range<Duration>>,
    /// Whether it needs more memory at each return than a guest leaves, so that it waits until that has gone.
    grows: bool,
}

fn rows<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let read = || csv::Reader::from_path(path)?.deserialize().collect::<Result<_, _>>();
    read().with_context(|| format!("reading {}", path.display()))
}

fn read(folder: &Path) -> Result<Vec<Owner>> {
    let span = |start, end| Duration::from_secs(start)..Duration::from_secs(end);
    let mut owners = BTreeMap::new();
    for row in rows::<PodRow>(&folder.join("genai_pods.csv"))? {
        ensure!(
            row.first_s < row.last_s && row.gpu_memory_mib < 79 << 10,
            "pod {} is empty, or too large for an H100",
            row.pod
        );
        owners.insert(
            row.pod,
            Owner {
                held: span(row.first_s, row.last_s),
                bytes: row.gpu_memory_mib << 20,
                busy: Vec::new(),
                grows: false,
            },
        );
    }
    for row in rows::<BusyRow>(&folder.join("genai_busy.csv"))? {
        let owner = owners.get_mut(&row.pod).with_context(|| format!("genai_pods.csv has no pod {}", row.pod))?;
        owner.busy.push(span(row.start_s, row.end_s));
    }
    for owner in owners.values_mut() {
        owner.busy.sort_by_key(|busy| busy.start);
    }
    Ok(owners.into_values().collect())
}

/// Every gap of the trace is a whole number of samples, so no owner returns just as it is being suspended. This lets each
/// stretch of work start anywhere in its first sample.
fn jittered(owners: &[Owner]) -> Vec<Owner> {
    let mut random = StdRng::seed_from_u64(1);
    let mut owners = owners.to_vec();
    for busy in owners.iter_mut().flat_map(|owner| &mut owner.busy) {
        busy.start = (busy.start + Duration::from_secs_f64(random.random_range(0.0..SAMPLE_SECONDS))).min(busy.end);
    }
    owners
}

/// The time that is held, and the part of it that comes after the timeout.
fn held_and_idle(owners: &[Owner]) -> (Duration, Duration) {
    let idle = owners.iter().flat_map(|owner| {
        let starts = std::iter::once(owner.held.start).chain(owner.busy.iter().map(|busy| busy.end));
        let ends = owner.busy.iter().map(|busy| busy.start).chain([owner.held.end]);
        starts.zip(ends).map(|(start, end)| end.saturating_sub(start + SUSPEND_AFTER))
    });
    (owners.iter().map(|owner| owner.held.end - owner.held.start).sum(), idle.sum())
}

fn replay(owners: &[Owner], pace: Pace) -> Result<Tally> {
    let mut rig = JobRig::new(0)?;
    rig.allow_guests()?;
    let mut gpus: BTreeMap<usize, Gpu> = BTreeMap::new();
    let mut tally = Tally::default();
    let mut guests = owners.len()..;
    let mut waiting = 0;
    let end = owners.iter().map(|owner| owner.held.end.as_secs()).max().unwrap_or(0);
    for now in (0..=end).map(Duration::from_secs) {
        rig.set_time(now);
        let mut has_changed = false;
        for (number, owner) in owners.iter().enumerate() {
            if owner.held.start == now {
                rig.add_owner(number)?;
                gpus.insert(number, Gpu::new(owner, pace));
                has_changed = true;
            }
            let Some(gpu) = gpus.get_mut(&number) else { continue };
            if let Some(guest) = gpu.advance_to(now, &mut tally) {
                rig.remove(guest);
                has_changed = true;
            }
            if owner.held.end == now {
                if let Some(guest) = gpus.remove(&number).and_then(|gpu| gpu.finish(&mut tally)) {
                    rig.remove(guest);
                }
                rig.remove_owner(number);
            } else if let Some(is_lendable) = gpu.take_lendable_change() {
                rig.report(number, is_lendable)?;
                has_changed = true;
            }
        }
        while has_changed {
            for guest in guests.by_ref().take(BACKLOG - waiting) {
                rig.add_guest(guest)?;
            }
            let mut started = rig.settle()?.started;
            started.retain(|job| *job >= owners.len());
            for &guest in &started {
                let gpu = gpus.get_mut(&rig.owner_of(guest)?).context("a guest has no GPU")?;
                gpu.add_guest(guest, GUEST_GIB[guest % GUEST_GIB.len()] << 30);
            }
            waiting = BACKLOG - started.len();
            has_changed = !started.is_empty();
        }
    }
    Ok(tally)
}

/// Returns the guests' part of the idle time, and the part of the returns that took under 15 s.
fn show(title: &str, owners: &[Owner], pace: Pace) -> Result<(f64, f64)> {
    let tally = replay(owners, pace)?;
    let (held, idle) = held_and_idle(owners);
    let percent = |part: Duration, whole: Duration| 100.0 * part.div_duration_f64(whole);
    let waits = Vec::from_iter(tally.waits.iter().map(Duration::as_secs_f64));
    let quick = waits.iter().filter(|wait| **wait < 15.0).count() as f64 / waits.len().max(1) as f64;
    let stretches: usize = owners.iter().map(|owner| owner.busy.len()).sum();
    let busy: Duration = owners.iter().flat_map(|owner| &owner.busy).map(|busy| busy.end - busy.start).sum();
    println!("{title} ({:.2} s for each GiB out, {:.2} s in)", pace.checkpoint, pace.restore);
    println!(
        "  Guests ran for {:.0} of {:.0} held hours: {:.1}%, which is {:.1}% of the {:.1}% that is idle past five minutes",
        tally.won.as_secs_f64() / 3600.0,
        held.as_secs_f64() / 3600.0,
        percent(tally.won, held),
        percent(tally.won, idle),
        percent(idle, held)
    );
    println!(
        "  {} guests finished and {} were evicted, which had had {:.1}% of that time",
        tally.finished,
        tally.evicted,
        percent(tally.of_evicted, tally.won)
    );
    println!(
        "  Owners waited at {} of {stretches} starts of work: {:.1} s on average, {:.1} s at the 99th percentile, {:.1} s at most; {:.2}% under 15 s",
        waits.len(),
        mean(&waits),
        quantile(&waits, 0.99),
        quantile(&waits, 1.0),
        100.0 * quick
    );
    println!(
        "  That is {:.2}% of their busy time. They were suspended for {:.1}% of the held time, with {:.1} GiB each in RAM on average",
        percent(tally.waits.iter().sum(), busy),
        percent(tally.suspended, held),
        tally.gib_seconds_in_ram / tally.suspended.as_secs_f64()
    );
    Ok((tally.won.div_duration_f64(idle), quick))
}

pub fn run(folder: &Path) -> Result<()> {
    let owners = read(folder)?;
    let (won, quick) = show("The trace at the fast pace", &owners, FAST)?;
    show("The trace at the middle pace", &owners, Pace::default())?;
    show("The trace at the slow pace", &owners, SLOW)?;
    show("With starts anywhere in a sample, at the fast pace", &jittered(&owners), FAST)?;
    show("With starts anywhere in a sample, at the slow pace", &jittered(&owners), SLOW)?;
    let growing = Vec::from_iter(owners.iter().map(|owner| Owner { grows: true, ..owner.clone() }));
    show("With owners that need the whole GPU at each return, at the fast pace", &growing, FAST)?;
    targets(&[
        (won >= 0.85, "on the trace at the fast pace, guests get at least 85% of the idle time"),
        (quick >= 0.99, "and 99% of returns take under 15 s"),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_get_an_idle_hour_but_for_the_timeout_and_the_moves() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let busy = vec![minutes(0)..minutes(5), minutes(65)..minutes(70)];
        let owners = [Owner { held: minutes(0)..minutes(70), bytes: 30 << 30, busy, grows: false }];
        assert_eq!(held_and_idle(&owners), (minutes(70), minutes(55)));
        let tally = replay(&owners, FAST).unwrap();
        assert!((minutes(53)..minutes(55)).contains(&tally.won), "{:?}", tally.won);
        assert!(matches!(tally.waits[..], [wait] if wait < Duration::from_secs(6)), "{:?}", tally.waits);
        assert_eq!(tally.finished, 1);
    }
}
