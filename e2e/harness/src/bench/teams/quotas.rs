//! The baseline: no team passes its guarantee. It only counts GPUs, so it loses none to fragmentation, and a job that
//! fits passes those that do not.

use std::collections::BTreeSet;

use super::{Guarantees, Job};

/// The seconds that each job waits. `jobs` are in the order of their arrival.
pub fn delays(jobs: &[Job], guarantees: &Guarantees) -> Vec<f64> {
    let mut delays = vec![0.0; jobs.len()];
    for (team, guaranteed) in guarantees {
        let mut free = *guaranteed;
        let mut waiting = Vec::new();
        // The time, whether the job arrives then rather than ends, and its position.
        let own = jobs.iter().enumerate().filter(|(_, job)| job.team == *team);
        let mut events = BTreeSet::from_iter(own.map(|(position, job)| (job.arrival_s, true, position)));
        while let Some((now, arrives, position)) = events.pop_first() {
            if arrives {
                waiting.push(position);
            } else {
                free += jobs[position].gpus;
            }
            if events.first().is_some_and(|(next, ..)| *next == now) {
                continue;
            }
            waiting.retain(|&position| {
                let job = &jobs[position];
                let Some(left) = free.checked_sub(job.gpus) else { return true };
                free = left;
                delays[position] = (now - job.arrival_s) as f64;
                events.insert((now + job.duration_s, false, position));
                false
            });
        }
    }
    delays
}
