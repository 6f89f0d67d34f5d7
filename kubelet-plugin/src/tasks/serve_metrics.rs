//! Serves the plugin's metrics, and the activity that `kubectl gpu top` reads. Labels are named as DCGM exporter's are.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use tessera_api::MIB;
use tessera_api::activity::{self, Activity};
use tessera_api::gpunode::{Gpu, Level};
use tessera_api::lending::{Role, Standing};
use tessera_runtime::metrics::{self, Labels, Registry, counter, gauge};

use crate::plugin::Plugin;

fn bytes(mib: u32) -> f64 {
    (u64::from(mib) * MIB) as f64
}

fn fill(plugin: &Plugin, registry: &mut Registry) {
    registry.register("kubelet_call_seconds", "Preparing or unpreparing one claim", plugin.metrics.calls.clone());
    registry.register("share_overruns", "Times that a share went over its memory", plugin.metrics.overruns.clone());
    plugin.usage.register(&plugin.settings.node, registry);
    let node = || ("Hostname", plugin.settings.node.clone());
    let checks = plugin.checks.all();
    let passed = checks.iter().map(|it| (vec![node(), ("check", it.name.clone())], f64::from(it.level == Level::Ok)));
    gauge(registry, "node_check_ok", "Whether a check of the node found nothing amiss", passed);

    let gpus = Vec::from_iter(plugin.inventory.lock().gpus.values().map(|entry| entry.observed.gpu.clone()));
    let of_gpu = |gpu: &Gpu| vec![node(), ("UUID", gpu.uuid.clone()), ("modelName", gpu.product_name.clone())];
    let mut by_gpu = |name, help, value: &dyn Fn(&Gpu) -> Option<f64>| {
        gauge(registry, name, help, gpus.iter().filter_map(|gpu| Some((of_gpu(gpu), value(gpu)?))));
    };
    let is_silent = |gpu: &Gpu| {
        let inventory = plugin.inventory.lock();
        inventory.is_paused() || inventory.gpus.get(&gpu.name).is_none_or(|entry| entry.trouble.is_some())
    };
    let load = |gpu: &Gpu| {
        plugin.activity.load_of(&gpu.name).filter(|_| !is_silent(gpu) && !plugin.is_passed_through(&gpu.name))
    };
    by_gpu("gpu_healthy", "Whether the GPU is free of faults", &|gpu| {
        let is_reported = plugin.inventory.lock().reported_faulty.contains(&gpu.name);
        Some(f64::from(!is_reported && plugin.unhealthy(&gpu.name).is_none()))
    });
    by_gpu("gpu_memory_bytes", "The GPU's memory", &|gpu| Some(bytes(gpu.memory_mib)));
    by_gpu("gpu_memory_used_bytes", "The memory that processes hold on it", &|gpu| Some(load(gpu)?.used_bytes as f64));
    by_gpu("gpu_utilization_ratio", "The part of the time in which it works", &|gpu| {
        Some(f64::from(load(gpu)?.utilization?) / 100.0)
    });

    let report = plugin.loans.report();
    by_gpu("gpu_lendable", "Whether a guest can have the GPU", &|gpu| {
        Some(f64::from(report.lendable.contains_key(&gpu.name)))
    });
    let has = |gpu: &Gpu, role, standing| {
        report.pods.iter().any(|pod| pod.gpu == gpu.name && pod.role == role && pod.standing == standing)
    };
    by_gpu("gpu_lent", "Whether a guest runs on it", &|gpu| Some(f64::from(has(gpu, Role::Guest, Standing::Running))));
    let suspended = report.pods.iter().filter_map(|pod| {
        let mut labels = of_gpu(gpus.iter().find(|gpu| gpu.name == pod.gpu)?);
        labels.extend([("namespace", pod.namespace.clone()), ("pod", pod.pod.clone()), ("role", pod.role.to_string())]);
        Some((labels, f64::from(pod.standing == Standing::Suspended)))
    });
    gauge(registry, "pod_suspended", "Whether an owner or a guest is suspended", suspended);
    counter(
        registry,
        "lending_won_seconds",
        "GPU time that guests had from suspended owners",
        report.totals.won_seconds,
    );
    registry.register("lending_return_seconds", "An owner's wait for its GPU", plugin.metrics.returns.clone());
    registry.register(
        "lending_guests_ended",
        "Guests that lost their GPU for good",
        plugin.metrics.guests_ended.clone(),
    );

    let mut pods = plugin.activity.all(&plugin.records.all());
    pods.retain(|it| gpus.iter().any(|gpu| gpu.name == it.device.gpu));
    let mut by_pod = |name, help, value: &dyn Fn(&Activity, &Gpu) -> Option<f64>| {
        let series = |it: &Activity| {
            let gpu = gpus.iter().find(|gpu| gpu.name == it.device.gpu)?;
            let mut labels = of_gpu(gpu);
            labels.extend([("namespace", it.namespace.clone()), ("pod", it.pod.clone()), ("claim", it.claim.clone())]);
            labels.push(("type", it.device.part.kind().into()));
            labels.extend(it.instance.map(|id| ("GPU_I_ID", id.to_string())));
            labels.extend(gpu.profile_name(it.device.part).map(|name| ("GPU_I_PROFILE", name.into())));
            Some((labels, value(it, gpu)?))
        };
        gauge(registry, name, help, pods.iter().filter_map(series));
    };
    by_pod("pod_memory_allocated_bytes", "The memory of the pod's device", &|it, gpu| {
        Some(bytes(gpu.memory_of(it.device.part)))
    });
    by_pod("pod_memory_used_bytes", "The memory that the pod holds on it", &|it, _| Some(bytes(it.memory_mib)));
    by_pod("pod_memory_peak_bytes", "The most that it has held", &|it, _| Some(bytes(it.peak_memory_mib)));
    by_pod("pod_utilization_ratio", "The part of the time in which its work runs", &|it, _| {
        Some(f64::from(it.utilization?) / 100.0)
    });
    by_pod("pod_idle_seconds", "For how long it has been idle", &|it, _| Some(it.idle_seconds.unwrap_or(0) as f64));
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
