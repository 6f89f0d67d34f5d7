//! What the scheduler decides in given situations, through its public API and with a clock that is moved by hand.

mod admission;
mod affinity;
mod bounded_work;
mod delegation;
mod devices;
mod disruption_budgets;
mod explanations;
mod faults;
mod fit;
mod harness;
mod node_filters;
mod objects;
mod placement;
mod preemption;
mod priorities;
mod queue;
mod quotas;
mod reservations;
mod rollouts;
mod spread;
mod volumes;
mod writes;
mod zones;
