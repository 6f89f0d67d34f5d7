//! The figures of one row, and the sums that they come from.

use serde::Serialize;
use tessera_api::accounting::State;

use crate::usage::read::Use;
use crate::usage::window::HOUR;

/// Hours are GPU hours. `None` stands for what is not known.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    /// The sum of the next three.
    pub allocated_hours: f64,
    pub busy_hours: f64,
    pub idle_hours: f64,
    pub unmeasured_hours: f64,
    /// The busy part of the hours that were measured.
    pub busy_percent: Option<f64>,
    /// The allocated hours that were beyond a team's guarantee.
    pub borrowed_hours: Option<f64>,
    /// The idle hours in which a guest had the GPU.
    pub lent_hours: f64,
    /// The hours on GPUs that others had lent. They are not among the allocated ones.
    pub guest_hours: f64,
    /// The pods that got their GPUs.
    pub pods: u64,
    pub mean_wait_seconds: Option<f64>,
    pub longest_wait_seconds: Option<f64>,
    /// A lent hour is the guest's cost, and not the owner's.
    pub cost: Option<f64>,
    pub idle_cost: Option<f64>,
}

#[derive(Clone, Default)]
pub struct Sums {
    busy_hours: f64,
    /// Without the lent ones.
    idle_hours: f64,
    lent_hours: f64,
    unmeasured_hours: f64,
    guest_hours: f64,
    borrowed_hours: Option<f64>,
    pods: f64,
    wait_seconds: f64,
    longest_wait_seconds: f64,
    cost: f64,
    idle_cost: f64,
    lacks_a_price: bool,
}

pub fn rounded(number: f64, places: i32) -> f64 {
    (number * 10f64.powi(places)).round() / 10f64.powi(places)
}

/// The GPU time that counts against a budget.
pub fn held_seconds(used: &Use) -> f64 {
    used.gpu_seconds.iter().filter(|(state, _)| **state != State::Guest).map(|(_, seconds)| seconds).sum()
}

impl Figures {
    pub fn all_hours(&self) -> f64 {
        self.allocated_hours + self.guest_hours
    }
}

impl Sums {
    pub fn of(used: &Use, borrowed_part: Option<f64>, price: Option<f64>) -> Sums {
        let hours = |state| used.gpu_seconds.get(&state).map_or(0.0, |seconds| seconds / HOUR as f64);
        let paid_hours = hours(State::Busy) + hours(State::Idle) + hours(State::Unmeasured) + hours(State::Guest);
        Sums {
            busy_hours: hours(State::Busy),
            idle_hours: hours(State::Idle),
            lent_hours: hours(State::Lent),
            unmeasured_hours: hours(State::Unmeasured),
            guest_hours: hours(State::Guest),
            borrowed_hours: borrowed_part.map(|part| part * held_seconds(used) / HOUR as f64),
            pods: used.pods,
            wait_seconds: used.wait_seconds,
            longest_wait_seconds: used.longest_wait_seconds,
            cost: price.unwrap_or(0.0) * paid_hours,
            idle_cost: price.unwrap_or(0.0) * hours(State::Idle),
            lacks_a_price: price.is_none(),
        }
    }

    pub fn add(&mut self, other: &Sums) {
        self.busy_hours += other.busy_hours;
        self.idle_hours += other.idle_hours;
        self.lent_hours += other.lent_hours;
        self.unmeasured_hours += other.unmeasured_hours;
        self.guest_hours += other.guest_hours;
        if let Some(hours) = other.borrowed_hours {
            *self.borrowed_hours.get_or_insert(0.0) += hours;
        }
        self.pods += other.pods;
        self.wait_seconds += other.wait_seconds;
        self.longest_wait_seconds = self.longest_wait_seconds.max(other.longest_wait_seconds);
        self.cost += other.cost;
        self.idle_cost += other.idle_cost;
        self.lacks_a_price |= other.lacks_a_price;
    }

    pub fn figures(&self, has_prices: bool) -> Figures {
        let hours = |hours: f64| rounded(hours, 6);
        let idle_hours = self.idle_hours + self.lent_hours;
        let measured_hours = self.busy_hours + idle_hours;
        let mut figures = Figures {
            allocated_hours: hours(measured_hours + self.unmeasured_hours),
            busy_hours: hours(self.busy_hours),
            idle_hours: hours(idle_hours),
            unmeasured_hours: hours(self.unmeasured_hours),
            busy_percent: None,
            borrowed_hours: self.borrowed_hours.map(hours),
            lent_hours: hours(self.lent_hours),
            guest_hours: hours(self.guest_hours),
            pods: self.pods.round() as u64,
            mean_wait_seconds: None,
            longest_wait_seconds: None,
            cost: None,
            idle_cost: None,
        };
        if measured_hours > 0.0 {
            figures.busy_percent = Some(rounded(100.0 * self.busy_hours / measured_hours, 1));
        }
        if figures.pods > 0 {
            let mean = self.wait_seconds / self.pods;
            figures.mean_wait_seconds = Some(rounded(mean, 1));
            // The longest wait is lost if the node is not scraped for some minutes after it, but the sum is not.
            figures.longest_wait_seconds = Some(self.longest_wait_seconds.max(mean).round());
        }
        if has_prices && !self.lacks_a_price {
            figures.cost = Some(rounded(self.cost, 4));
            figures.idle_cost = Some(rounded(self.idle_cost, 4));
        }
        figures
    }
}
