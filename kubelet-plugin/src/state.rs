//! The parts of what the plugin knows, each with the decisions that need only that part.
//!
//! [`Plugin`](crate::plugin::Plugin) holds them, and none of them knows it.

pub mod activity;
pub mod cache;
pub mod check_results;
pub mod deferred_releases;
pub mod events;
pub mod evictions;
pub mod health;
pub mod inventory;
pub mod loans;
pub mod locks;
pub mod metrics;
pub mod node_objects;
pub mod node_pods;
pub mod unclaimed;
pub mod usage;
