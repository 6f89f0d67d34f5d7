//! The controller's metrics. Only the leader reports the fleet, so that sums over replicas are right.
//! What `kubectl gpu usage` reads comes from every replica, so that a change of leader leaves no gap in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use parking_lot::Mutex;
use tessera_api::accounting;
use tessera_runtime::metrics::{self, Counter, Histogram, Registry, gauge, seconds};
use tessera_scheduler::{BudgetReport, Membership, NodeReport, Obstacle, Scheduler, Waiting};

use crate::Controller;

/// A scrape that the planner does not answer in this time has only the other metrics.
const REPORT_LIMIT: Duration = Duration::from_secs(3);

pub struct Metrics {
    pub waited: Histogram,
    pub writing: Histogram,
    pub planning: Histogram,
    pub refusals: Counter,
    pub evictions: Counter,
    pub preemptions: Counter,
    /// `None` until this replica has tried, as the leader.
    pub webhooks_reachable: Mutex<Option<bool>>,
}

impl Default for Metrics {
    fn default() -> Metrics {
        Metrics {
            waited: seconds(),
            writing: seconds(),
            planning: seconds(),
            refusals: Counter::default(),
            evictions: Counter::default(),
            preemptions: Counter::default(),
            webhooks_reachable: Mutex::default(),
        }
    }
}

/// What only the planner knows.
struct Report {
    scheduler_refusals: u64,
    memberships: Vec<Membership>,
    borrowed_gpus: BTreeMap<String, f64>,
    /// `None` on a standby.
    fleet: Option<Fleet>,
}

struct Fleet {
    nodes: Vec<NodeReport>,
    waiting: BTreeMap<Obstacle, Waiting>,
    budgets: Vec<BudgetReport>,
}

fn report(scheduler: &mut Scheduler, now: Instant) -> Report {
    let fleet = scheduler.leads().then(|| Fleet {
        nodes: scheduler.node_reports(),
        waiting: scheduler.waiting(now),
        budgets: scheduler.budget_reports(),
    });
    Report {
        scheduler_refusals: scheduler.scheduler_refusals(),
        memberships: scheduler.memberships(),
        borrowed_gpus: scheduler.borrowed_gpus(),
        fleet,
    }
}

fn fill_usage(report: &Report, registry: &mut Registry) {
    let memberships = report.memberships.iter().cloned().map(|Membership { namespace, model, budget, .. }| {
        (vec![("namespace", namespace), ("modelName", model), ("budget", budget)], 1.0)
    });
    gauge(registry, accounting::BUDGET, "The GpuBudget that counts a namespace's GPUs of a model", memberships);
    let borrowed = report.borrowed_gpus.iter().map(|(budget, gpus)| (vec![("budget", budget.clone())], *gpus));
    gauge(registry, accounting::BORROWED_GPUS, "The GPUs that a team holds beyond its guarantee", borrowed);
}

fn fill_budgets(budgets: &[BudgetReport], registry: &mut Registry) {
    let mut add = |name, help, value_of: fn(&BudgetReport) -> Option<f64>| {
        let values =
            budgets.iter().filter_map(|budget| Some((vec![("budget", budget.name.clone())], value_of(budget)?)));
        gauge(registry, name, help, values);
    };
    add("budget_guaranteed_gpus", "The GPUs that a GpuBudget guarantees", |budget| Some(budget.guaranteed));
    add("budget_limit_gpus", "Its limit, if it has one", |budget| budget.limit);
    add("budget_used_gpus", "The GPUs that its team holds", |budget| Some(budget.status.used));
    add("budget_borrowed_gpus", "How many of those are beyond its guarantee", |budget| Some(budget.status.borrowed));
    add("budget_waiting_pods", "The pods of its team that wait", |budget| Some(budget.status.waiting.into()));
}

fn fill_fleet(Fleet { nodes, waiting, budgets }: &Fleet, registry: &mut Registry) {
    fill_budgets(budgets, registry);
    let mut capacity = Vec::new();
    for node in nodes {
        for (model, of_model) in &node.models {
            let labels = |state: &str| {
                vec![("Hostname", node.name.clone()), ("modelName", model.clone()), ("state", state.into())]
            };
            capacity.extend(of_model.parts().map(|(state, gpus)| (labels(state), gpus)));
        }
    }
    gauge(registry, "capacity_gpus", "GPU capacity by where it is, in GPUs", capacity);
    let online = nodes.iter().map(|node| (vec![("Hostname", node.name.clone())], f64::from(node.online)));
    gauge(registry, "node_online", "Whether the node can take new claims", online);
    let reason = |obstacle: &Obstacle| vec![("reason", obstacle.to_string())];
    let claims = waiting.iter().map(|(obstacle, waiting)| (reason(obstacle), waiting.claims as f64));
    gauge(registry, "waiting_claims", "Claims that wait, by obstacle", claims);
    let longest = waiting.iter().map(|(obstacle, waiting)| (reason(obstacle), waiting.longest.as_secs_f64()));
    gauge(registry, "longest_wait_seconds", "How long the oldest of those has waited", longest);
}

fn fill(controller: &Controller, report: Option<Report>, registry: &mut Registry) {
    let Metrics { waited, writing, planning, refusals, evictions, preemptions, webhooks_reachable } =
        &controller.metrics;
    registry.register("wait_seconds", "From a pod's arrival to its allocation", waited.clone());
    registry.register("allocation_write_seconds", "Writing one pod's holders and allocations", writing.clone());
    registry.register("planning_seconds", "One pod's turn at the planner", planning.clone());
    registry.register("refused_allocations", "Allocations that the ledger refused", refusals.clone());
    registry.register("evictions", "Pods that the controller evicted", evictions.clone());
    registry.register("preemptions", "Pods that it evicted to make room for another", preemptions.clone());
    let leads = controller.leadership.is_leader();
    gauge(registry, "leader", "Whether this replica leads", [(Vec::new(), f64::from(leads))]);
    let reachable = webhooks_reachable.lock().map(|is_reachable| (Vec::new(), f64::from(is_reachable)));
    gauge(registry, "webhooks_reachable", "Whether the leader's last trial write was reviewed", reachable);
    let Some(report) = report else { return };
    let scheduler_refusals: Counter = Counter::default();
    scheduler_refusals.inc_by(report.scheduler_refusals);
    registry.register("scheduler_refusals", "Nodes that Tessera chose and kube-scheduler refused", scheduler_refusals);
    fill_usage(&report, registry);
    if let Some(fleet) = &report.fleet {
        fill_fleet(fleet, registry);
    }
}

async fn scrape(State(controller): State<Arc<Controller>>) -> impl IntoResponse {
    let report = tokio::time::timeout(REPORT_LIMIT, controller.planner.ask(report)).await;
    let report = report.inspect_err(|late| tracing::warn!("asking the planner for metrics: {late}")).ok();
    let text = metrics::text(|registry| fill(&controller, report, registry));
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

pub async fn serve(controller: Arc<Controller>) -> anyhow::Result<()> {
    let listener = metrics::listen(controller.settings.address, controller.settings.metrics_port).await?;
    let token_file = controller.options.metrics_token_file.clone();
    let routes = Router::new().route("/metrics", get(scrape)).with_state(controller);
    Ok(axum::serve(listener, tessera_runtime::token::guarded(routes, token_file)).await?)
}
