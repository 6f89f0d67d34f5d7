//! The checks of shares that look like small GPUs, and of what goes wrong around them.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Check, number_after};
use crate::decoy;
use crate::probe::{check_churn, check_ways, free_of, numbers};

const SIZE_MIB: u64 = 10240;
const STRATEGIES: [&str; 2] = ["TimeSlicing", "MPS"];
/// A pod's name, its script, and the least MiB that it must get. JAX keeps to three quarters.
const GROWERS: [(&str, &str, u64); 5] = [
    ("pytorch", "$FRAMEWORKS pytorch", 9216),
    ("expandable", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True $FRAMEWORKS pytorch", 9216),
    ("malloc-async", "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync $FRAMEWORKS pytorch", 9216),
    ("cupy", "$FRAMEWORKS cupy", 9216),
    ("jax", "$FRAMEWORKS jax", 7168),
];
const SMI: &str = "echo nvidia-smi $(nvidia-smi --query-gpu=memory.total --format=csv,noheader)";
const MOST_SECONDS_AFTER_A_FAULT: f64 = 30.0;

impl Check<'_> {
    fn viewed(&self, strategy: &str) -> Value {
        self.share(json!({"memory": "10Gi", "strategy": strategy, "view": true}))
    }

    fn check_not_stopped(&self, name: &str) -> Result<()> {
        let events = self.cluster.events(name)?;
        holds!(events.iter().all(|event| !event.contains("GpuMemoryExceeded")), "{name}: {events:?}")
    }

    fn frameworks_in(&self, strategy: &str) -> Result<String> {
        let devices = self.viewed(strategy);
        for (name, script, _) in &GROWERS {
            self.start(name, &devices, script)?;
        }
        self.start("pair", &devices, &format!("{SMI} && $FRAMEWORKS two-processes"))?;
        self.start("features", &devices, "$WORK frameworks && $FRAMEWORKS features")?;

        let mut figures = Vec::new();
        for (name, _, least) in GROWERS {
            let [size, got] = numbers(&self.output(name)?, "saw")?;
            ensure!(size == SIZE_MIB && (least..SIZE_MIB).contains(&got), "{name} saw {size} MiB and got {got}");
            self.check_not_stopped(name)?;
            figures.push(format!("{name} {got}"));
        }
        let log = self.output("pair")?;
        let [beside, held, alone] = numbers(&log, "got")?;
        ensure!(numbers(&log, "nvidia-smi")? == [SIZE_MIB], "{log}");
        ensure!((9216..SIZE_MIB).contains(&alone) && (8192..alone).contains(&(beside + held)), "{log}");
        self.check_not_stopped("pair")?;
        let log = self.output("features")?;
        let features = ["Triton ok", "torch.compile ok", "CUDA graphs ok", "NCCL ok"];
        ensure!(features.iter().all(|words| log.contains(words)), "{log}");
        self.cluster.clear()?;
        Ok(format!("{strategy}: {}, {beside} beside a process with {held}", figures.join(", ")))
    }

    pub fn view_frameworks(&self) -> Result<String> {
        let figures =
            STRATEGIES.into_iter().map(|strategy| self.frameworks_in(strategy)).collect::<Result<Vec<_>>>()?;
        Ok(format!(
            "all saw {SIZE_MIB} MiB, got their own error and went on; Triton, torch.compile, graphs and NCCL ran. MiB:\n{}",
            figures.join("\n")
        ))
    }

    /// Runs `work` with a function that runs `cuda-probe` in a share.
    fn with_probe<T>(
        &self,
        strategy: &str,
        work: impl FnOnce(&dyn Fn(&str) -> Result<String>) -> Result<T>,
    ) -> Result<T> {
        self.cluster.submit("probe", &self.viewed(strategy))?;
        self.cluster.running("probe")?;
        let result = work(&|steps| self.cluster.exec("probe", "", &format!("cuda-probe {steps}")))?;
        self.check_not_stopped("probe")?;
        self.cluster.clear()?;
        Ok(result)
    }

    pub fn view_ways(&self) -> Result<String> {
        let mut free = 0;
        for (strategy, source) in STRATEGIES.into_iter().zip(["by-address", "per-thread"]) {
            self.with_probe(strategy, |probe| {
                for log in [probe("info ways")?, probe(&format!("{source} info ways"))?] {
                    free = free_of(&log, SIZE_MIB)?;
                    check_ways(&log)?;
                }
                check_churn(&probe("forks")?)
            })?;
        }
        Ok(format!(
            "each way to allocate was counted, also with threads and forks; a context took {} MiB",
            SIZE_MIB - free
        ))
    }

    pub fn view_times(&self) -> Result<String> {
        let log = self.with_probe("TimeSlicing", |probe| probe("times=/run/tessera/view/driver/libcuda.so.1"))?;
        ensure!(log.lines().count() > 0, "nothing was timed");
        for line in log.lines() {
            let most = if line.contains("a launch") { 1.02 } else { 1.1 };
            ensure!(number_after(line, ":")? <= most, "{line} is over {most}:\n{log}");
        }
        Ok(format!("beside the bare driver\n{}", log.trim_end()))
    }

    pub fn decoy(&self) -> Result<String> {
        decoy::import_image(self.cluster)?;
        let logs = decoy::check(self.cluster, &self.viewed("TimeSlicing"), &decoy::cases())?;
        for log in &logs {
            free_of(log, SIZE_MIB)?;
        }
        Ok(format!("an image with its own libcuda got the node's in the {} cases that can be helped", logs.len()))
    }

    pub fn mps_fault(&self) -> Result<String> {
        let cluster = self.cluster;
        let devices = self.viewed("MPS");
        cluster.submit_running("idle", &devices, "cuda-probe info wait")?;
        self.start("busy", &devices, "$WORK fill 1024")?;
        cluster.submit("culprit", &devices)?;
        cluster.logged("idle", "nvml:")?;
        cluster.logged("busy", "got")?;
        cluster.running("culprit")?;

        let log = cluster.exec("culprit", "", "cuda-probe stray 2>&1; true")?;
        let start = Instant::now();
        ensure!(log.contains("illegal memory access"), "{log}");
        self.start("new", &devices, "touch /tmp/stop; $WORK fill 1024")?;
        self.output("new").context("the new share")?;
        let seconds = start.elapsed().as_secs_f64();
        for name in ["idle", "busy"] {
            cluster.told(name, &["GpuMpsFault"])?;
        }
        ensure!(seconds <= MOST_SECONDS_AFTER_A_FAULT, "a new share took {seconds:.1} s");
        Ok(format!("an idle and a busy neighbour were told, and a new share had run its kernels after {seconds:.1} s"))
    }
}
