//! How long the plugin takes to prepare, called as the kubelet calls it.

use std::time::Instant;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::Value;
use tessera_allocator::requests;
use tessera_kubelet_plugin::storage::replace_durably;
use tessera_simulator::Fault;

use super::{memory_mib, quantile, targets};
use crate::cluster::local::Local;
use crate::cluster::{self, Cluster, Options};
use crate::direct::{self, Kubelet};
use crate::machine::Machine;
use crate::workloads::path;

const ROUNDS: usize = 400;

fn millis(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

pub struct PrepareTimes {
    /// The median milliseconds of a prepare.
    pub prepare: f64,
    /// The same for one claim read and one synced write, which no prepare can beat.
    pub floor: f64,
    /// The plugin's peak memory in MiB.
    pub memory: f64,
}

/// Times prepares and their floor in turns.
pub fn prepare_times(cluster: &Cluster) -> Result<PrepareTimes> {
    let names = direct::gpu_names(cluster)?;
    let claims: Vec<Value> = names
        .iter()
        .map(|gpu| direct::allocate(cluster, gpu, cluster.node(), &requests::whole(1), gpu))
        .collect::<Result<_>>()?;
    let kubelet = Kubelet::connect(cluster)?;
    let runtime = &cluster.api.runtime;
    let local = Local::find(&cluster.machine)?;
    let file = local.file(&cluster.plugin_dir()).join("floor.json");
    let mut prepares = Vec::new();
    let mut floors = Vec::new();
    // The runtime reloads the specs after each change, which must not fall into the next measurement.
    let pause = || std::thread::sleep(std::time::Duration::from_millis(20));
    for (name, claim) in names.iter().zip(&claims).cycle().take(ROUNDS) {
        floors.push(millis(|| {
            Ok(replace_durably(&file, &cluster.api.get_text(&path("resourceclaims", name))?.as_bytes()[..500])?)
        })?);
        std::fs::remove_file(&file)?;
        pause();
        prepares.push(millis(|| runtime.block_on(kubelet.clone().prepare(claim)))?);
        runtime.block_on(kubelet.clone().unprepare(claim))?;
        pause();
    }
    runtime.block_on(try_join_all(claims.iter().map(|claim| kubelet.clone().prepare(claim))))?;
    let pid = local.pids("tessera-kubelet-plugin\0serve").pop().context("the plugin is not running")?;
    let memory = memory_mib(&std::fs::read_to_string(local.file(&format!("/proc/{pid}/status")))?, "VmHWM")?;
    runtime.block_on(try_join_all(claims.iter().map(|claim| kubelet.clone().unprepare(claim))))?;
    Ok(PrepareTimes { prepare: quantile(&prepares, 0.5), floor: quantile(&floors, 0.5), memory })
}

pub fn whole(machine: &Machine) -> Result<()> {
    let PrepareTimes { prepare, floor, memory } = cluster::with(machine, &Options::of(&[]), prepare_times)?;
    println!("Median of {ROUNDS}: prepare {prepare:.2} ms, floor {floor:.2} ms, ratio {:.2}", prepare / floor);
    println!("The plugin's peak resident memory on eight GPUs: {memory:.1} MiB");
    targets(&[
        (prepare <= 1.3 * floor, "a prepare takes at most 1.3 times its floor"),
        (memory < 25.0, "the plugin stays under 25 MiB"),
    ])
}

pub fn slices(machine: &Machine) -> Result<()> {
    let (one, eight) = cluster::with(machine, &Options::of(&[]), |cluster| {
        let devices = direct::gpu_names(cluster)?
            .into_iter()
            .flat_map(|gpu| (0..7).map(move |start| format!("{gpu}-mig-1g10gb-19-{start}")));
        let claims: Vec<Value> = devices
            .map(|device| direct::allocate(cluster, &device, cluster.node(), &requests::slice("1g.10gb"), &device))
            .collect::<Result<_>>()?;
        let kubelet = Kubelet::connect(cluster)?;
        let runtime = &cluster.api.runtime;
        let time = |claims: &[Value]| {
            cluster.fault(Fault::Latency { millis: 100 })?;
            let taken = millis(|| {
                runtime.block_on(try_join_all(claims.iter().map(|claim| kubelet.clone().prepare(claim))))?;
                Ok(())
            })?;
            cluster.fault(Fault::Latency { millis: 0 })?;
            runtime.block_on(try_join_all(claims.iter().map(|claim| kubelet.clone().unprepare(claim))))?;
            anyhow::Ok(taken)
        };
        let mut on_one_gpu = Vec::new();
        let mut on_eight_gpus = Vec::new();
        for _ in 0..3 {
            on_one_gpu.push(time(&claims[..7])?);
            on_eight_gpus.push(time(&claims)?);
        }
        Ok((quantile(&on_one_gpu, 0.5), quantile(&on_eight_gpus, 0.5)))
    })?;
    println!(
        "Median of 3, with 100 ms for each change: 7 slices on one GPU {one:.0} ms, 56 on eight {eight:.0} ms, ratio {:.2}",
        eight / one
    );
    targets(&[(eight <= 1.5 * one, "56 slices take at most 1.5 times what seven take")])
}
