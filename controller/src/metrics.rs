//! The controller's metrics. Only the leader reports the fleet, so that sums over replicas are right.

use std::sync::Arc;
use std::time::Instant;

use tessera_runtime::metrics::{self, Counter, Histogram, Registry, gauge, seconds};

use crate::Controller;

pub struct Metrics {
    pub waited: Histogram,
    pub writing: Histogram,
    pub planning: Histogram,
    pub refusals: Counter,
    pub evictions: Counter,
}

impl Default for Metrics {
    fn default() -> Metrics {
        Metrics {
            waited: seconds(),
            writing: seconds(),
            planning: seconds(),
            refusals: Counter::default(),
            evictions: Counter::default(),
        }
    }
}

fn fill(controller: &Controller, registry: &mut Registry) {
    let Metrics { waited, writing, planning, refusals, evictions } = &controller.metrics;
    registry.register("wait_seconds", "From a pod's arrival to its allocation", waited.clone());
    registry.register("allocation_write_seconds", "Writing one pod's holders and allocations", writing.clone());
    registry.register("planning_seconds", "One round of decisions", planning.clone());
    registry.register("refused_allocations", "Allocations that the ledger refused", refusals.clone());
    registry.register("evictions", "Pods that the controller evicted", evictions.clone());
    let leads = controller.leadership.is_leader();
    gauge(registry, "leader", "Whether this replica leads", [(Vec::new(), f64::from(leads))]);
    if !leads {
        return;
    }
    let (nodes, waiting) = {
        let world = controller.world.lock();
        (world.node_reports(), world.waiting(Instant::now()))
    };
    let mut capacity = Vec::new();
    for node in &nodes {
        for (model, it) in &node.models {
            let labels = |state: &str| {
                vec![("Hostname", node.name.clone()), ("modelName", model.clone()), ("state", state.into())]
            };
            capacity.extend(it.parts().map(|(state, gpus)| (labels(state), gpus)));
        }
    }
    gauge(registry, "capacity_gpus", "GPU capacity by where it is, in GPUs", capacity);
    let online = nodes.iter().map(|node| (vec![("Hostname", node.name.clone())], f64::from(node.online)));
    gauge(registry, "node_online", "Whether the node can take new claims", online);
    let reason = |reason| vec![("reason", format!("{reason:?}"))];
    gauge(
        registry,
        "waiting_claims",
        "Claims that wait, by obstacle",
        waiting.iter().map(|(it, (claims, _))| (reason(it), *claims as f64)),
    );
    let longest = waiting.iter().map(|(it, (_, longest))| (reason(it), longest.as_secs_f64()));
    gauge(registry, "longest_wait_seconds", "How long the oldest of those has waited", longest);
}

pub async fn serve(controller: Arc<Controller>) -> anyhow::Result<()> {
    let listener = metrics::listen(controller.settings.address, controller.settings.metrics_port).await?;
    metrics::serve(listener, axum::Router::new(), move |registry| fill(&controller, registry)).await
}
