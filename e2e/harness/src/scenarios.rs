//! End-to-end scenarios: the real chart on a real control plane, kubelet and containerd, with simulated GPUs.
//!
//! A scenario starts on a node with the GPUs that it names and no workloads. When it ends, the runner checks that
//! everything agrees, removes the workloads, and checks that nothing is left.

mod allocation;
mod answers;
mod cli;
mod contention;
mod crashes;
mod differential;
mod drivers;
mod examples;
mod filters;
mod gangs;
mod health;
mod leftovers;
mod lending;
mod lifecycle;
mod machines;
mod metrics;
mod mig;
mod mps;
mod multi_node;
mod nodes;
mod old_manifests;
mod one_line;
mod order;
mod other_stacks;
mod outages;
mod platforms;
mod priorities;
mod real_pods;
mod recovery;
mod runner;
mod shares;
mod teams;
mod usage;
mod views;
mod whole;

pub use self::runner::run;
use crate::cluster::Cluster;

#[derive(Clone, Copy)]
pub struct Scenario {
    name: &'static str,
    gpus: &'static str,
    /// Whether it runs in the other cluster: with `BETA_GATES`, restricted pods by default, and another kubelet folder.
    beta: bool,
    /// Whether it runs in the strict profile, unless on kind.
    strict: bool,
    /// Whether it reaches into the processes of a local cluster.
    local_only: bool,
    /// Whether it needs both of kind's workers.
    multi_node: bool,
    run: fn(&Cluster) -> anyhow::Result<()>,
}

/// A scenario named after its function.
macro_rules! scenario {
    ($run:path, $gpus:expr $(, $field:ident)*) => {
        $crate::scenarios::Scenario { $($field: true,)* ..$crate::scenarios::Scenario::new(stringify!($run), $gpus, $run) }
    };
}
pub(crate) use scenario;

impl Scenario {
    fn new(name: &'static str, gpus: &'static str, run: fn(&Cluster) -> anyhow::Result<()>) -> Scenario {
        Scenario { name, gpus, beta: false, strict: false, local_only: false, multi_node: false, run }
    }

    /// Whether it needs another local cluster than most.
    fn is_special(&self) -> bool {
        self.beta || self.strict
    }

    fn title(&self) -> String {
        format!("{}{}", self.name, if self.beta { " (with the gates of 1.36)" } else { "" })
    }
}

fn all() -> Vec<Scenario> {
    let lists = [
        whole::all,
        allocation::all,
        filters::all,
        real_pods::all,
        contention::all,
        priorities::all,
        gangs::all,
        teams::all,
        answers::all,
        outages::all,
        one_line::all,
        mig::all,
        shares::all,
        views::all,
        lending::all,
        mps::all,
        differential::all,
        recovery::all,
        health::all,
        old_manifests::all,
        other_stacks::all,
        cli::all,
        metrics::all,
        usage::all,
        examples::all,
        nodes::all,
        drivers::all,
        machines::all,
        crashes::all,
        lifecycle::all,
        platforms::all,
        multi_node::all,
    ];
    lists.into_iter().flat_map(|list| list()).collect()
}
