//! Replays the jobs through the scheduler. An evicted job ends after its grace period, and is submitted again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Guarantees, Job, NODES};
use crate::bench::rig::jobs::JobRig;

/// These are in seconds. An evicted job loses this much of its work, or all since its start if that is less.
const MOST_LOST: u64 = 1_800;
const GRACE: u64 = 30;
/// While jobs wait, the scheduler's timers are looked at this long after a change, and then after twice as long each time.
const FIRST_TICK: u64 = 4;
/// With nothing running and nothing to come, a job that waits this long will never start.
const STUCK_AFTER: u64 = 1_000_000;

#[derive(Default)]
pub struct Figures {
    /// By job, the seconds by which it ends later than if it had run from its arrival without a break.
    pub delays: Vec<f64>,
    /// The seconds until their first start, of the jobs that fell within their team's guarantee as they arrived.
    pub waits_within_guarantee: Vec<f64>,
    pub evictions: usize,
    pub lost_gpu_seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Finishes,
    HasLeft,
    Arrives,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Whether it has yet to start for the first time, and has a guarantee for that.
    Waiting {
        is_guaranteed: bool,
    },
    Running {
        since: u64,
    },
}

struct Replay<'a> {
    jobs: &'a [Job],
    guarantees: &'a Guarantees<'a>,
    rig: JobRig,
    events: BTreeSet<(u64, Event, usize)>,
    /// The jobs that have pods, unless those are ending.
    stages: BTreeMap<usize, Stage>,
    /// By job, the seconds of work that are left.
    left: Vec<u64>,
    figures: Figures,
}

impl Replay<'_> {
    /// Beside the team's jobs that run, and those that wait within its guarantee.
    fn fits_in_guarantee(&self, job: &Job) -> bool {
        let counted = self.stages.iter().filter(|(_, stage)| **stage != Stage::Waiting { is_guaranteed: false });
        let own = counted.map(|(position, _)| &self.jobs[*position]).filter(|other| other.team == job.team);
        own.map(|other| other.gpus).sum::<u32>() + job.gpus <= self.guarantees[job.team.as_str()]
    }

    fn apply(&mut self, event: Event, position: usize, now: u64) -> Result<()> {
        let job = &self.jobs[position];
        self.rig.remove(position);
        if event == Event::Finishes {
            self.stages.remove(&position);
            self.figures.delays[position] = (now - job.arrival_s - job.duration_s) as f64;
            return Ok(());
        }
        let is_guaranteed = event == Event::Arrives && self.fits_in_guarantee(job);
        self.stages.insert(position, Stage::Waiting { is_guaranteed });
        self.rig.submit(position, &job.team, job.gpus)
    }

    /// Returns whether a job has started or been evicted.
    fn settle(&mut self, now: u64) -> Result<bool> {
        let changes = self.rig.settle()?;
        for &position in &changes.started {
            let previous = self.stages.insert(position, Stage::Running { since: now });
            if previous == Some(Stage::Waiting { is_guaranteed: true }) {
                self.figures.waits_within_guarantee.push((now - self.jobs[position].arrival_s) as f64);
            }
            self.events.insert((now + self.left[position], Event::Finishes, position));
        }
        for &position in &changes.evicted {
            let Some(Stage::Running { since }) = self.stages.remove(&position) else { continue };
            self.events.remove(&(since + self.left[position], Event::Finishes, position));
            self.events.insert((now + GRACE, Event::HasLeft, position));
            let lost = MOST_LOST.min(now - since);
            self.left[position] -= now - since - lost;
            self.figures.evictions += 1;
            self.figures.lost_gpu_seconds += f64::from(self.jobs[position].gpus) * (lost + GRACE) as f64;
        }
        Ok(!changes.started.is_empty() || !changes.evicted.is_empty())
    }
}

pub fn replay(jobs: &[Job], guarantees: &Guarantees) -> Result<Figures> {
    let mut replay = Replay {
        jobs,
        guarantees,
        rig: JobRig::new(NODES)?,
        events: jobs.iter().enumerate().map(|(position, job)| (job.arrival_s, Event::Arrives, position)).collect(),
        stages: BTreeMap::new(),
        left: jobs.iter().map(|job| job.duration_s).collect(),
        figures: Figures { delays: vec![0.0; jobs.len()], ..Figures::default() },
    };
    for (team, guaranteed) in guarantees {
        replay.rig.add_team(team, *guaranteed)?;
    }
    let mut now = 0;
    let mut tick = FIRST_TICK;
    loop {
        let has_waiting = replay.stages.values().any(|stage| matches!(stage, Stage::Waiting { .. }));
        let next_event = replay.events.first().map(|(time, ..)| *time);
        let next_tick = if has_waiting { Some(now + tick) } else { None };
        let Some(next) = next_event.into_iter().chain(next_tick).min() else {
            return Ok(replay.figures);
        };
        ensure!(next_event.is_some() || tick < STUCK_AFTER, "a job does not start on an empty cluster");
        now = next;
        replay.rig.set_time(Duration::from_secs(now));
        while let Some(&(time, event, position)) = replay.events.first()
            && time == now
        {
            replay.events.pop_first();
            replay.apply(event, position, now)?;
        }
        let has_changed = replay.settle(now)? || next_event == Some(now);
        tick = if has_changed { FIRST_TICK } else { 2 * tick };
    }
}
