//! Makes up the metrics of a busy fleet's month, as Prometheus would have scraped them once a minute.
//!
//! Each GPU has one job after another. Each job has an `app` label of its own, and so counters of its own, which are
//! served for an hour after its end. Prometheus is down for a day and a half.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tessera_api::accounting::{self, LABEL_ID, NO_VALUE, State};

use super::remote_write::{Series, Writer};
use crate::prometheus::Prometheus;

const MINUTE: i64 = 60;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// The time that one write covers. Prometheus takes no sample that is an hour older than its newest.
const BATCH: i64 = HOUR;
const LONGEST_WAIT_LIFE: i64 = 3 * MINUTE;
const NAMESPACES_OF_A_TEAM: u32 = 25;

struct Team {
    name: &'static str,
    /// Its part of the jobs, and its guarantee as a part of the fleet.
    weight: f64,
    guarantee: f64,
    /// The parts of its time that it is busy, and that it has lent.
    busy: f64,
    lent: f64,
}

const TEAMS: [Team; 6] = [
    Team { name: "pretraining", weight: 0.32, guarantee: 0.25, busy: 0.93, lent: 0.0 },
    Team { name: "serving", weight: 0.25, guarantee: 0.30, busy: 0.52, lent: 0.22 },
    Team { name: "research", weight: 0.18, guarantee: 0.12, busy: 0.66, lent: 0.08 },
    Team { name: "notebooks", weight: 0.12, guarantee: 0.15, busy: 0.14, lent: 0.45 },
    Team { name: "evaluation", weight: 0.08, guarantee: 0.05, busy: 0.78, lent: 0.0 },
    Team { name: "batch", weight: 0.05, guarantee: 0.05, busy: 0.85, lent: 0.0 },
];
/// The team whose pods are the guests.
const GUESTS: usize = 5;

struct Job {
    number: u64,
    node: usize,
    team: usize,
    namespace: u32,
    time: Range<i64>,
    waited_seconds: f64,
}

pub struct Month {
    time: Range<i64>,
    outage: Range<i64>,
    nodes: usize,
}

/// What was used outside the outage.
#[derive(Default)]
pub struct Known {
    pub held_seconds: f64,
    pub busy_seconds: f64,
    pub samples: usize,
}

fn model_of(node: usize) -> &'static str {
    if node % 5 == 4 { "NVIDIA L4" } else { "NVIDIA H100 80GB HBM3" }
}

fn scrapes(time: &Range<i64>) -> impl Iterator<Item = i64> + use<> {
    time.clone().step_by(MINUTE as usize)
}

impl Job {
    fn seconds_within(&self, time: &Range<i64>) -> f64 {
        (self.time.end.min(time.end) - self.time.start.max(time.start)).max(0) as f64
    }

    /// `value` is given the seconds for which the job has run, and the series is served until `end`.
    fn series(
        &self,
        metric: &str,
        state: Option<State>,
        batch: &Range<i64>,
        end: i64,
        value: impl Fn(f64) -> f64,
    ) -> Series {
        let team = TEAMS[if state == Some(State::Guest) { GUESTS } else { self.team }].name;
        let node = format!("node-{}", self.node);
        let namespace = format!("{team}-{}", self.namespace);
        let app = format!("job-{}", self.number % 2000);
        let id = format!("{:010}-{}", self.time.start, self.number);
        let mut labels = vec![
            ("Hostname", node.as_str()),
            ("instance", &node),
            ("job", "tessera"),
            ("modelName", model_of(self.node)),
            ("namespace", &namespace),
            ("label_team", team),
            ("label_project", NO_VALUE),
            ("label_app", &app),
            (LABEL_ID, &id),
        ];
        labels.extend(state.map(|state| ("state", state.name())));
        let times = scrapes(batch).filter(|time| (self.time.start..end).contains(time));
        let samples = times.map(|time| (time, value(self.seconds_within(&(0..time)))));
        Series::new(&format!("tessera_{metric}"), &labels, samples)
    }

    fn all_series(&self, batch: &Range<i64>) -> Vec<Series> {
        let Team { busy, lent, .. } = TEAMS[self.team];
        let end = self.time.end + HOUR;
        let held = format!("{}_total", accounting::GPU_SECONDS);
        let mut series = Vec::new();
        for (state, part) in
            [(State::Busy, busy), (State::Idle, 1.0 - busy - lent), (State::Lent, lent), (State::Guest, lent)]
        {
            if part > 0.0 {
                series.push(self.series(&held, Some(state), batch, end, |seconds| part * seconds));
            }
        }
        let waits_end = self.time.start + HOUR;
        if batch.start < waits_end {
            let waited = |_| self.waited_seconds;
            series.push(self.series(&format!("{}_total", accounting::PODS), None, batch, waits_end, |_| 1.0));
            series.push(self.series(&format!("{}_total", accounting::WAIT_SECONDS), None, batch, waits_end, waited));
            series.push(self.series(
                accounting::LONGEST_WAIT_SECONDS,
                None,
                batch,
                self.time.start + LONGEST_WAIT_LIFE,
                waited,
            ));
        }
        series
    }
}

impl Month {
    /// The 30 days up to the last midnight.
    pub fn before(now: Timestamp, nodes: usize) -> Month {
        let end = now.as_second() / DAY * DAY;
        Month { time: end - 30 * DAY..end, outage: end - 12 * DAY - 6 * HOUR..end - 11 * DAY + 6 * HOUR, nodes }
    }

    /// The flags that ask for it.
    pub fn flags(&self) -> [String; 2] {
        let time = |second| Timestamp::from_second(second).unwrap_or_default();
        [format!("--since={}", time(self.time.start)), format!("--until={}", time(self.time.end))]
    }

    /// Jobs run for up to 16 hours. A GPU waits longer for the next one at weekends.
    fn jobs(&self) -> Vec<Job> {
        let mut random = StdRng::seed_from_u64(1);
        let mut jobs = Vec::new();
        for gpu in 0..8 * self.nodes {
            let mut start = self.time.start + random.random_range(0..HOUR);
            while start < self.time.end {
                let mut draw: f64 = random.random();
                let mut team = 0;
                while team + 1 < TEAMS.len() && draw >= TEAMS[team].weight {
                    draw -= TEAMS[team].weight;
                    team += 1;
                }
                let end = start + random.random_range(MINUTE..16 * HOUR);
                jobs.push(Job {
                    number: jobs.len() as u64,
                    node: gpu / 8,
                    team,
                    namespace: random.random_range(0..NAMESPACES_OF_A_TEAM),
                    time: start..end,
                    waited_seconds: (random.random::<f64>().powi(6) * TEAMS[team].weight * 9000.0).round(),
                });
                // 1970 began on a Thursday.
                let is_weekend = matches!(end / DAY % 7, 2 | 3);
                start = end + random.random_range(0..if is_weekend { 7 * HOUR } else { HOUR });
            }
        }
        jobs
    }

    fn steady_series(&self, batch: &Range<i64>, held_by_team: &BTreeMap<usize, f64>) -> Vec<Series> {
        let steady = |metric: &str, labels: &[(&str, &str)], value| {
            Series::new(&format!("tessera_{metric}"), labels, scrapes(batch).map(|time| (time, value)))
        };
        let mut series = Vec::new();
        for number in 0..self.nodes {
            let node = format!("node-{number}");
            for (state, gpus) in
                [("allocated", 7.0), ("free", 1.0), ("fragmented", 0.0), ("stranded", 0.0), ("unavailable", 0.0)]
            {
                series.push(steady(
                    "capacity_gpus",
                    &[("Hostname", &node), ("modelName", model_of(number)), ("state", state)],
                    gpus,
                ));
            }
            series.push(steady(accounting::COUNTING, &[("Hostname", &node)], 1.0));
            series.push(steady("node_online", &[("Hostname", &node)], 1.0));
        }
        for (replica, leads) in [("controller-0", 1.0), ("controller-1", 0.0)] {
            series.push(steady("leader", &[("instance", replica)], leads));
            for (position, team) in TEAMS.iter().enumerate() {
                let held = held_by_team.get(&position).map_or(0.0, |seconds| seconds / BATCH as f64);
                let borrowed = (held - team.guarantee * 8.0 * self.nodes as f64).max(0.0);
                series.push(steady(
                    accounting::BORROWED_GPUS,
                    &[("instance", replica), ("budget", team.name)],
                    borrowed,
                ));
                for namespace in (0..NAMESPACES_OF_A_TEAM).map(|number| format!("{}-{number}", team.name)) {
                    for model in [model_of(0), model_of(4)] {
                        let labels = [
                            ("instance", replica),
                            ("budget", team.name),
                            ("namespace", &namespace),
                            ("modelName", model),
                        ];
                        series.push(steady(accounting::BUDGET, &labels, 1.0));
                    }
                }
            }
        }
        series
    }

    pub fn write(&self, prometheus: &Prometheus) -> Result<Known> {
        let jobs = self.jobs();
        let mut writer = Writer::new(&prometheus.url())?;
        let mut known = Known::default();
        for start in self.time.clone().step_by(BATCH as usize).filter(|start| !self.outage.contains(start)) {
            // The scrapes fall between full minutes.
            let batch = start + 7..start + BATCH;
            let mut series = Vec::new();
            let mut held_by_team: BTreeMap<usize, f64> = BTreeMap::new();
            for job in jobs.iter().filter(|job| job.time.start < batch.end && batch.start < job.time.end + HOUR) {
                let seconds = job.seconds_within(&(start..batch.end));
                *held_by_team.entry(job.team).or_default() += seconds;
                known.held_seconds += seconds;
                known.busy_seconds += seconds * TEAMS[job.team].busy;
                series.extend(job.all_series(&batch));
            }
            series.extend(self.steady_series(&batch, &held_by_team));
            writer.write(series)?;
        }
        known.samples = writer.samples;
        Ok(known)
    }
}
