//! Serves the plugin's metrics, and the activity that `kubectl gpu top` reads. Labels are named as DCGM exporter's are.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use tessera_api::MIB;
use tessera_api::activity::{self, Activity};
use tessera_api::gpunode::{Gpu, Level};
use tessera_api::lending::{Report, Role, Standing};
use tessera_runtime::metrics::{self, Labels, Registry, counter, gauge};

use crate::plugin::Plugin;
use crate::state::activity::GpuLoad;
use crate::state::metrics::Metrics;

fn bytes(mib: u32) -> f64 {
    (u64::from(mib) * MIB) as f64
}

/// Registers the series that are about the node's GPUs.
struct GpuSeries<'a> {
    node: &'a str,
    gpus: Vec<Gpu>,
}

impl GpuSeries<'_> {
    fn named(&self, name: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.name == name)
    }

    fn gpu_labels(&self, gpu: &Gpu) -> Labels {
        vec![("Hostname", self.node.into()), ("UUID", gpu.uuid.clone()), ("modelName", gpu.product_name.clone())]
    }

    fn pod_labels(&self, pod: &Activity, gpu: &Gpu) -> Labels {
        let mut labels = self.gpu_labels(gpu);
        labels.extend([("namespace", pod.namespace.clone()), ("pod", pod.pod.clone()), ("claim", pod.claim.clone())]);
        labels.push(("type", pod.device.part.kind().into()));
        labels.extend(pod.instance.map(|id| ("GPU_I_ID", id.to_string())));
        labels.extend(gpu.profile_name(pod.device.part).map(|name| ("GPU_I_PROFILE", name.into())));
        labels
    }

    /// A gauge with a series for each GPU that has a value.
    fn gauge(&self, registry: &mut Registry, name: &str, help: &str, value: impl Fn(&Gpu) -> Option<f64>) {
        gauge(registry, name, help, self.gpus.iter().filter_map(|gpu| Some((self.gpu_labels(gpu), value(gpu)?))));
    }

    fn register_state(&self, plugin: &Plugin, registry: &mut Registry) {
        self.gauge(registry, "gpu_healthy", "Whether the GPU is free of faults", |gpu| {
            let is_reported = plugin.inventory.lock().reported_faulty.contains(&gpu.name);
            Some(f64::from(!is_reported && plugin.unhealthy(&gpu.name).is_none()))
        });
        self.gauge(registry, "gpu_memory_bytes", "The GPU's memory", |gpu| Some(bytes(gpu.memory_mib)));
        self.gauge(registry, "gpu_memory_used_bytes", "The memory that processes hold on it", |gpu| {
            Some(current_load(plugin, &gpu.name)?.used_bytes as f64)
        });
        self.gauge(registry, "gpu_utilization_ratio", "The part of the time in which it works", |gpu| {
            Some(f64::from(current_load(plugin, &gpu.name)?.utilization?) / 100.0)
        });
    }

    fn register_loans(&self, report: &Report, metrics: &Metrics, registry: &mut Registry) {
        self.gauge(registry, "gpu_lendable", "Whether a guest can have the GPU", |gpu| {
            Some(f64::from(report.lendable.contains_key(&gpu.name)))
        });
        self.gauge(registry, "gpu_lent", "Whether a guest runs on it", |gpu| {
            let mut pods = report.pods.iter().filter(|pod| pod.gpu == gpu.name);
            Some(f64::from(pods.any(|pod| pod.role == Role::Guest && pod.standing == Standing::Running)))
        });
        let suspended = report.pods.iter().filter_map(|pod| {
            let mut labels = self.gpu_labels(self.named(&pod.gpu)?);
            labels.extend([
                ("namespace", pod.namespace.clone()),
                ("pod", pod.pod.clone()),
                ("role", pod.role.to_string()),
            ]);
            Some((labels, f64::from(pod.standing == Standing::Suspended)))
        });
        gauge(registry, "pod_suspended", "Whether an owner or a guest is suspended", suspended);
        counter(
            registry,
            "lending_won_seconds",
            "GPU time that guests had from suspended owners",
            report.totals.won_seconds,
        );
        registry.register("lending_return_seconds", "An owner's wait for its GPU", metrics.returns.clone());
        registry.register("lending_guests_ended", "Guests that lost their GPU for good", metrics.guests_ended.clone());
    }

    fn register_pods(&self, pods: &[Activity], registry: &mut Registry) {
        let mut by_pod = |name, help, value: &dyn Fn(&Activity, &Gpu) -> Option<f64>| {
            let series = pods.iter().filter_map(|pod| {
                let gpu = self.named(&pod.device.gpu)?;
                Some((self.pod_labels(pod, gpu), value(pod, gpu)?))
            });
            gauge(registry, name, help, series);
        };
        by_pod("pod_memory_allocated_bytes", "The memory of the pod's device", &|pod, gpu| {
            Some(bytes(gpu.memory_of(pod.device.part)))
        });
        by_pod("pod_memory_used_bytes", "The memory that the pod holds on it", &|pod, _| Some(bytes(pod.memory_mib)));
        by_pod("pod_memory_peak_bytes", "The most that it has held", &|pod, _| Some(bytes(pod.peak_memory_mib)));
        by_pod("pod_utilization_ratio", "The part of the time in which its work runs", &|pod, _| {
            Some(f64::from(pod.utilization?) / 100.0)
        });
        by_pod("pod_idle_seconds", "For how long it has been idle", &|pod, _| {
            Some(pod.idle_seconds.unwrap_or(0) as f64)
        });
    }
}

/// The GPU's last load, unless the GPU is not being read now.
fn current_load(plugin: &Plugin, gpu: &str) -> Option<GpuLoad> {
    let load = plugin.activity.load_of(gpu)?;
    let is_answering = plugin.inventory.lock().is_answering(gpu);
    if is_answering && !plugin.is_passed_through(gpu) { Some(load) } else { None }
}

fn fill(plugin: &Plugin, registry: &mut Registry) {
    let node = &plugin.settings.node;
    registry.register("kubelet_call_seconds", "Preparing or unpreparing one claim", plugin.metrics.calls.clone());
    registry.register("share_overruns", "Times that a share went over its memory", plugin.metrics.overruns.clone());
    plugin.usage.register(node, registry);
    let passed = plugin.checks.all().into_iter().map(|check| {
        let labels = vec![("Hostname", node.clone()), ("check", check.name)];
        (labels, f64::from(check.level == Level::Ok))
    });
    gauge(registry, "node_check_ok", "Whether a check of the node found nothing amiss", passed);

    let gpus = Vec::from_iter(plugin.inventory.lock().gpus.values().map(|entry| entry.observed.gpu.clone()));
    let series = GpuSeries { node, gpus };
    series.register_state(plugin, registry);
    series.register_loans(&plugin.loans.report(), &plugin.metrics, registry);
    series.register_pods(&plugin.activity.all(&plugin.records.all()), registry);
}

pub async fn run(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    let listener = metrics::listen(plugin.settings.address, plugin.settings.metrics_port).await?;
    let shared = plugin.clone();
    let others = Router::new()
        .route(activity::PATH, get(move || async move { Json(shared.activity.all(&shared.records.all())) }));
    let token_file = plugin.options.metrics_token_file.clone();
    let routes = metrics::routes(others, move |registry| fill(&plugin, registry));
    Ok(axum::serve(listener, tessera_runtime::token::guarded(routes, token_file)).await?)
}
