//! The running totals of who has held this node's GPUs. Nothing here does I/O or reads a clock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tessera_api::accounting::{State, TOO_MANY_VALUES};

/// Over a shorter pause, such as a restart of the plugin, each pod is taken to have gone on as it was.
const LONGEST_BRIDGED_SECONDS: f64 = 120.0;
/// A longer one than this is a gap in the data, or a step of the clock, and is not counted.
const LONGEST_COUNTED_SECONDS: f64 = 3600.0;
/// A counter that has stopped growing is served for this long, so that it outlasts an outage of Prometheus.
const COUNTER_LIFE_SECONDS: f64 = 3600.0;
const LONGEST_WAIT_LIFE_SECONDS: f64 = 180.0;
/// A pod that got its node longer ago was there before the counting began, so its wait is not counted now.
const NEW_POD_SECONDS: f64 = 600.0;
/// Past this many totals, new values of a label are counted together. Past twice as many, all values are.
const MOST_TOTALS: usize = 1000;

/// The values of the recorded labels, by their names in the metrics.
pub type Labels = BTreeMap<String, String>;

/// Whose use a total counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    pub namespace: String,
    pub model: String,
    /// Empty if the pod has not been seen.
    pub labels: Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Measure {
    GpuSeconds(State),
    Pods,
    WaitSeconds,
    LongestWaitSeconds,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Total {
    pub id: String,
    pub tenant: Tenant,
    pub measure: Measure,
    pub value: f64,
    changed_at: f64,
}

/// One device that a claim holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holding {
    pub tenant: Tenant,
    /// Its size. `None` while the GPU cannot be described.
    pub gpus: Option<f64>,
    /// `None` for a guest that is without its GPU.
    pub state: Option<State>,
    /// While it is lent, how much of it the guest has. The rest is idle.
    pub lent_part: f64,
    /// Whether the state is only a guess, since the plugin has just started.
    #[serde(skip)]
    pub is_state_stale: bool,
}

/// A pod that has got its GPUs.
pub struct Arrival {
    pub uid: String,
    pub tenant: Tenant,
    pub scheduled_at: f64,
    pub waited_seconds: f64,
}

/// What the node looks like at one moment.
#[derive(Default)]
pub struct Observation {
    /// In seconds since 1970, as all times here.
    pub at: f64,
    /// By claim UID and the device's position.
    pub holdings: BTreeMap<String, Holding>,
    pub arrivals: Vec<Arrival>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    totals: Vec<Total>,
    totals_made: u64,
    /// The time and the holdings of the last observation.
    at: f64,
    holdings: BTreeMap<String, Holding>,
    /// By UID, when each new pod whose wait has been counted got its node.
    counted_pods: BTreeMap<String, f64>,
}

impl Total {
    fn has_expired(&self, now: f64) -> bool {
        let life = match self.measure {
            Measure::LongestWaitSeconds => LONGEST_WAIT_LIFE_SECONDS,
            _ => COUNTER_LIFE_SECONDS,
        };
        now - self.changed_at > life
    }
}

impl Totals {
    pub fn all(&self) -> &[Total] {
        &self.totals
    }

    /// Whether no claim holds anything, and nothing is left to serve.
    pub fn is_empty(&self) -> bool {
        self.totals.is_empty() && self.holdings.is_empty()
    }

    fn position(&self, tenant: &Tenant, measure: Measure) -> Option<usize> {
        self.totals.iter().position(|total| total.measure == measure && total.tenant == *tenant)
    }

    /// The total, which is made if there is none. A new one has been 0 at the time `since`.
    fn total(&mut self, tenant: &Tenant, measure: Measure, since: f64) -> &mut Total {
        let mut tenant = tenant.clone();
        if self.totals.len() >= MOST_TOTALS && self.position(&tenant, measure).is_none() {
            for (label, value) in &mut tenant.labels {
                let is_known = self.totals.iter().any(|total| total.tenant.labels.get(label) == Some(value));
                if !is_known || self.totals.len() >= 2 * MOST_TOTALS {
                    *value = TOO_MANY_VALUES.into();
                }
            }
        }
        let position = match self.position(&tenant, measure) {
            Some(position) => position,
            None => {
                self.totals_made += 1;
                let id = format!("{:010}-{}", since as u64, self.totals_made);
                self.totals.push(Total { id, tenant, measure, value: 0.0, changed_at: since });
                self.totals.len() - 1
            }
        };
        &mut self.totals[position]
    }

    fn add(&mut self, tenant: &Tenant, measure: Measure, amount: f64, now: f64) {
        let total = self.total(tenant, measure, self.at.min(now));
        total.value += amount;
        total.changed_at = now;
    }

    /// Counts the time since the last observation for what was held then.
    fn count_time(&mut self, now: f64) {
        let seconds = (now - self.at).max(0.0);
        if seconds > LONGEST_COUNTED_SECONDS {
            return;
        }
        for holding in self.holdings.clone().into_values() {
            let (Some(gpus), Some(state)) = (holding.gpus, holding.state) else { continue };
            let parts = match state {
                // Its owner's time is counted, and nobody can say for how long the guest ran.
                State::Guest if seconds > LONGEST_BRIDGED_SECONDS => Vec::new(),
                _ if seconds > LONGEST_BRIDGED_SECONDS => vec![(State::Unmeasured, 1.0)],
                State::Lent => vec![(State::Lent, holding.lent_part), (State::Idle, 1.0 - holding.lent_part)],
                _ => vec![(state, 1.0)],
            };
            for (state, part) in parts.into_iter().filter(|(_, part)| *part > 0.0) {
                self.add(&holding.tenant, Measure::GpuSeconds(state), part * gpus * seconds, now);
            }
        }
    }

    fn count_wait(&mut self, arrival: &Arrival, now: f64) {
        self.add(&arrival.tenant, Measure::Pods, 1.0, now);
        self.add(&arrival.tenant, Measure::WaitSeconds, arrival.waited_seconds, now);
        let longest = self.total(&arrival.tenant, Measure::LongestWaitSeconds, now);
        if arrival.waited_seconds >= longest.value {
            longest.value = arrival.waited_seconds;
            longest.changed_at = now;
        }
    }

    pub fn observe(&mut self, observation: Observation) {
        let Observation { at: now, mut holdings, arrivals } = observation;
        self.count_time(now);
        self.at = now;
        self.totals.retain(|total| !total.has_expired(now));

        // What cannot be seen just now, as after a restart, has not changed.
        for (key, holding) in &mut holdings {
            let Some(before) = self.holdings.remove(key) else { continue };
            holding.gpus = holding.gpus.or(before.gpus);
            if holding.is_state_stale {
                holding.state = before.state;
                holding.lent_part = before.lent_part;
            }
            if holding.tenant.labels.is_empty() {
                holding.tenant.labels = before.tenant.labels;
            }
        }
        self.holdings = holdings;

        let is_new = |scheduled_at: f64| now - scheduled_at <= NEW_POD_SECONDS;
        self.counted_pods.retain(|_, scheduled_at| is_new(*scheduled_at));
        for arrival in arrivals {
            if is_new(arrival.scheduled_at) && !self.counted_pods.contains_key(&arrival.uid) {
                self.count_wait(&arrival, now);
                self.counted_pods.insert(arrival.uid, arrival.scheduled_at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: f64 = 1_800_000_000.0;

    fn tenant(team: &str) -> Tenant {
        Tenant { labels: [("label_team".into(), team.into())].into(), ..Tenant::default() }
    }

    fn holding(second: u32, tenant: Tenant, gpus: Option<f64>, state: State) -> Observation {
        let holdings =
            [("claim".into(), Holding { tenant, gpus, state: Some(state), lent_part: 0.25, is_state_stale: false })]
                .into();
        Observation { holdings, ..nothing(second) }
    }

    fn half(second: u32, state: State) -> Observation {
        holding(second, tenant("a"), Some(0.5), state)
    }

    fn nothing(second: u32) -> Observation {
        Observation { at: START + f64::from(second), ..Observation::default() }
    }

    fn after(observations: impl IntoIterator<Item = Observation>) -> Totals {
        let mut totals = Totals::default();
        for observation in observations {
            totals.observe(observation);
            // The plugin may restart at any time.
            totals = serde_json::from_slice(&serde_json::to_vec(&totals).unwrap()).unwrap();
        }
        totals
    }

    fn values(totals: &Totals) -> Vec<(Measure, f64)> {
        totals.all().iter().map(|total| (total.measure, total.value)).collect()
    }

    #[test]
    fn time_counts_by_size_and_state_until_the_claim_ends() {
        let totals = after([half(0, State::Busy), half(10, State::Idle), nothing(14), nothing(50)]);
        let expected = [(Measure::GpuSeconds(State::Busy), 5.0), (Measure::GpuSeconds(State::Idle), 2.0)];
        assert_eq!(values(&totals), expected);
    }

    #[test]
    fn a_long_pause_is_held_but_neither_busy_nor_idle() {
        let totals = after([half(0, State::Busy), half(1000, State::Busy)]);
        assert_eq!(values(&totals), [(Measure::GpuSeconds(State::Unmeasured), 500.0)]);
        assert!(after([half(0, State::Guest), nothing(1000)]).is_empty());
        assert!(after([half(0, State::Busy), nothing(4000)]).is_empty());
    }

    #[test]
    fn what_a_guest_leaves_of_a_lent_device_is_idle() {
        let expected = [(Measure::GpuSeconds(State::Lent), 1.0), (Measure::GpuSeconds(State::Idle), 3.0)];
        assert_eq!(values(&after([half(0, State::Lent), nothing(8)])), expected);
    }

    #[test]
    fn a_clock_that_is_set_back_takes_nothing_away() {
        let totals = after([half(100, State::Busy), half(110, State::Busy), half(0, State::Busy), nothing(2)]);
        assert_eq!(values(&totals), [(Measure::GpuSeconds(State::Busy), 6.0)]);
    }

    #[test]
    fn what_cannot_be_seen_after_a_restart_stays_as_it_was() {
        let mut unseen = holding(4, Tenant::default(), None, State::Idle);
        unseen.holdings.get_mut("claim").unwrap().is_state_stale = true;
        let totals = after([half(0, State::Busy), unseen, nothing(8)]);
        assert_eq!(values(&totals), [(Measure::GpuSeconds(State::Busy), 4.0)]);
        assert_eq!(totals.all()[0].tenant, tenant("a"));
    }

    #[test]
    fn a_counter_that_has_expired_comes_back_under_another_id() {
        let mut totals = after([half(0, State::Busy), nothing(2), nothing(3000)]);
        assert_eq!(totals.all()[0].id, "1800000000-1");
        totals.observe(half(4000, State::Busy));
        totals.observe(nothing(4002));
        assert_eq!(values(&totals), [(Measure::GpuSeconds(State::Busy), 1.0)]);
        assert_eq!(totals.all()[0].id, "1800004000-2");
    }

    #[test]
    fn each_new_pod_has_its_wait_counted_once() {
        let pods = |second| {
            let arrival = |(uid, age, waited_seconds): (&str, f64, f64)| Arrival {
                uid: uid.into(),
                tenant: tenant("a"),
                scheduled_at: START - age,
                waited_seconds,
            };
            let arrivals = [("slow", 1.0, 30.0), ("quick", 1.0, 2.0), ("old", 9000.0, 99.0)].map(arrival).into();
            Observation { arrivals, ..nothing(second) }
        };
        let counters = [(Measure::Pods, 2.0), (Measure::WaitSeconds, 32.0)];
        assert_eq!(
            values(&after([pods(0), pods(1)])),
            [&counters[..], &[(Measure::LongestWaitSeconds, 30.0)]].concat()
        );
        assert_eq!(values(&after([pods(0), nothing(1), pods(300)])), counters);
    }

    #[test]
    fn ever_new_values_of_a_label_make_no_more_series_and_lose_no_time() {
        let mut totals = Totals::default();
        for second in 0..=2000 {
            let mut tenant = tenant("a");
            tenant.labels.insert("label_app".into(), second.to_string());
            totals.observe(holding(second, tenant, Some(1.0), State::Busy));
        }
        assert!(totals.all().iter().all(|total| total.tenant.labels["label_team"] == "a"));
        assert_eq!(totals.all().len(), MOST_TOTALS + 1);
        assert_eq!(totals.all().iter().map(|total| total.value).sum::<f64>(), 2000.0);
    }
}
