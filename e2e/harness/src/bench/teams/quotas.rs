//! The baseline: no team passes its guarantee. It only counts GPUs, so it loses none to fragmentation, and a job that
//! fits passes those that do not.

use std::collections::BTreeSet;

use super::{Guarantees, Job};

/// At one moment, jobs end before others arrive.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Ends,
    Arrives,
}

/// The seconds that each job waits. `jobs` are in the order of their arrival.
pub fn delays(jobs: &[Job], guarantees: &Guarantees) -> Vec<f64> {
    let mut delays = vec![0.0; jobs.len()];
    for (team, guaranteed) in guarantees {
        let mut free = *guaranteed;
        let mut waiting = Vec::new();
        let own = jobs.iter().enumerate().filter(|(_, job)| job.team == *team);
        let mut events = BTreeSet::from_iter(own.map(|(position, job)| (job.arrival_s, Event::Arrives, position)));
        while let Some((now, event, position)) = events.pop_first() {
            match event {
                Event::Arrives => waiting.push(position),
                Event::Ends => free += jobs[position].gpus,
            }
            if events.first().is_some_and(|(next, ..)| *next == now) {
                continue;
            }
            for position in std::mem::take(&mut waiting) {
                let job = &jobs[position];
                if job.gpus > free {
                    waiting.push(position);
                    continue;
                }
                free -= job.gpus;
                delays[position] = (now - job.arrival_s) as f64;
                events.insert((now + job.duration_s, Event::Ends, position));
            }
        }
    }
    delays
}
