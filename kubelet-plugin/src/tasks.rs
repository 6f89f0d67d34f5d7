//! The loops that run for as long as the plugin does. They meet only in the plugin's state, and never call each other.

pub mod count_usage;
pub mod gpu_monitor;
pub mod node_checks;
pub mod publish;
pub mod serve_metrics;
pub mod sweep;
