//! `./dev gpu-check`: Tessera on this machine's first real GPU, with `hardware.readOnly`.
//!
//! It needs a `python3` with PyTorch, Triton, JAX and CuPy. The pods' image is made of this machine's files, less the
//! driver.

mod lending;
mod views;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, one_of, request, share, whole};
use tessera_api::names::CLASS_GPU;

use crate::cluster::local::Local;
use crate::cluster::{self, Cluster, Options, items, text};
use crate::machine::{Machine, Run, eventually, require};
use crate::workloads::{collection, gpu_config, pod};
use crate::{agreement, bench, images};

const IMAGE: &str = "localhost/host-python:dev";
/// CuPy compiles its kernels with what it finds here, unless pip has brought that.
const TOOLKIT: &str = "/usr/local/cuda";

struct Check<'a> {
    cluster: &'a Cluster,
    /// Python's program.
    python: String,
    /// The folder of its environment.
    python_prefix: String,
    /// Selects the first GPU's shares.
    first_gpu: String,
}

/// What `kubectl gpu top` must show of a pod.
struct Load<'a> {
    pod: &'a str,
    is_busy: bool,
    /// It may hold up to a GiB more.
    mib: u64,
}

fn number_after(log: &str, word: &str) -> Result<f64> {
    let number = log.rsplit_once(word).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    number.with_context(|| format!("no number after {word:?} in {log}"))
}

impl Check<'_> {
    /// Makes `pod` run `script` in the image, as a non-root user on a read-only root. `$WORK` runs `workload.py`,
    /// `$FRAMEWORKS` runs `frameworks.py`, and `$TRAIN` runs `lending.py`.
    fn confine(&self, pod: &mut Value, script: &str) {
        let python = &self.python;
        let prefix = &self.python_prefix;
        let workload = self.cluster.machine.repo.join("e2e/gpu");
        let mut volumes =
            vec![json!({"name": "tmp", "emptyDir": {}}), json!({"name": "work", "hostPath": {"path": workload}})];
        let mut mounts = vec![
            json!({"name": "tmp", "mountPath": "/tmp"}),
            json!({"name": "work", "mountPath": "/check", "readOnly": true}),
        ];
        if prefix != "/usr" {
            volumes.push(json!({"name": "python", "hostPath": {"path": prefix}}));
            mounts.push(json!({"name": "python", "mountPath": prefix, "readOnly": true}));
        }
        if let Ok(toolkit) = Path::new(TOOLKIT).canonicalize() {
            volumes.push(json!({"name": "toolkit", "hostPath": {"path": toolkit}}));
            mounts.push(json!({"name": "toolkit", "mountPath": TOOLKIT, "readOnly": true}));
        }
        let env = [
            ("HOME", "/tmp".into()),
            ("USER", "user".into()),
            ("WORK", format!("{python} -u /check/workload.py")),
            ("TRAIN", format!("{python} -u /check/lending.py")),
            ("FRAMEWORKS", format!("{python} -u /check/frameworks.py")),
        ];
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = IMAGE.into();
        container["command"] = json!(["sh", "-c", format!("{script}; echo ended with $?")]);
        container["volumeMounts"] = mounts.into();
        container["env"] = json!(env.map(|(name, value)| json!({"name": name, "value": value})));
        container["securityContext"] =
            json!({"runAsUser": 1000, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
        pod["spec"]["volumes"] = volumes.into();
        pod["spec"]["restartPolicy"] = "Never".into();
    }

    fn start(&self, name: &str, devices: &Value, script: &str) -> Result<()> {
        self.cluster.submit_with(name, devices, |pod| self.confine(pod, script))
    }

    /// The log of a pod that ended well.
    fn output(&self, name: &str) -> Result<String> {
        let log = self.cluster.logged(name, "ended with")?;
        ensure!(log.contains("ended with 0"), "{name}: {log}");
        Ok(log)
    }

    fn share(&self, fields: Value) -> Value {
        share(fields, &[&self.first_gpu])
    }

    fn frameworks(&self) -> Result<String> {
        self.start("with", &request(CLASS_GPU, 1, &[]), "nvidia-smi -L && $WORK frameworks")?;
        let mut without = pod("without", json!([]));
        self.confine(&mut without, "! ls /dev/nvidia* && ! command -v nvidia-smi && ! $WORK fill 2");
        self.cluster.api.create(&collection("pods", "without"), &without)?;
        ensure!(self.output("without")?.contains("libcuda.so.1: cannot open"));
        let log = self.output("with")?;
        ensure!(
            ["GPU 0:", "CUDA kernel ok", "PyTorch ok", "Triton ok"].iter().all(|words| log.contains(words)),
            "{log}"
        );
        Ok("nvidia-smi, a CUDA kernel, PyTorch and Triton ran; a pod without a claim has no GPU and no driver".into())
    }

    fn memory_limits(&self) -> Result<String> {
        let names = ["a", "b", "other/c", "other/d"];
        let four = self.share(json!({"memory": "4Gi"}));
        for name in names {
            self.start(name, &four, "$WORK fill 12288")?;
        }
        let got = names
            .into_iter()
            .map(|name| number_after(&self.cluster.logged(name, "got")?, "got"))
            .collect::<Result<Vec<_>>>()?;
        ensure!(got.iter().all(|mib| (3072.0..=4096.0).contains(mib)), "the pods got {got:?} MiB");
        self.start("greedy", &four, "$WORK overrun 8192")?;
        let log = self.cluster.logged("greedy", "ended with 137")?;
        // It may be stopped before its first report.
        let event = self.cluster.told("greedy", &["GpuMemoryExceeded"])?;
        let held = number_after(&log, "for").unwrap_or(0.0);
        for name in names {
            self.cluster.exec(name, "", "touch /tmp/stop")?;
        }
        for name in names {
            self.output(name)?;
        }
        ensure!(held < 2.0, "the overrun lasted {held} s");
        Ok(format!(
            "four 4Gi shares asked for 12288 MiB, got {got:?} and finished correctly; a fifth left MPS and was stopped after {held} s ({event})"
        ))
    }

    fn claim_limits(&self) -> Result<String> {
        let sharing = json!({"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": "2Gi"}});
        self.start("a", &configured(whole(1), gpu_config(sharing)), "touch /tmp/stop; $WORK fill 8192")?;
        let got = number_after(&self.output("a")?, "got")?;
        ensure!((1024.0..=2048.0).contains(&got), "it got {got} MiB");
        Ok(format!("under a GpuConfig limit of 2Gi a process got {got} MiB"))
    }

    fn small_kernels(&self) -> Result<String> {
        let total = |strategy: &str| -> Result<f64> {
            let start = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() + 10;
            let names = ["a", "b", "c", "d"];
            let devices = self.share(json!({"memory": "4Gi", "strategy": strategy}));
            for name in names {
                self.start(name, &devices, &format!("$WORK small-kernels {start}"))?;
            }
            let total = names.into_iter().map(|name| number_after(&self.output(name)?, "ran")).sum::<Result<f64>>()?;
            self.cluster.clear()?;
            Ok(total)
        };
        let sliced = total("TimeSlicing")?;
        let mps = total("MPS")?;
        let figures =
            format!("four pods ran {mps} kernels in 3 s under MPS and {sliced} time-sliced, ratio {:.2}", mps / sliced);
        ensure!(mps >= 4.0 * sliced, "{figures}");
        Ok(figures)
    }

    /// Waits until `top` shows these loads, and returns its table.
    fn top_shows(&self, loads: &[Load]) -> Result<String> {
        for load in loads {
            self.cluster.logged(load.pod, &format!("got {}", load.mib))?;
        }
        // What a pod did while it started must have passed.
        std::thread::sleep(Duration::from_secs(7));
        let table = eventually("top", || {
            let rows = self.cluster.kubectl(&["gpu", "top", "-o", "json"])?.parse::<Value>()?;
            let table = self.cluster.kubectl(&["gpu", "top", "-o", "wide"])?;
            for load in loads {
                let row =
                    items(&rows["items"]).iter().find(|row| row["pod"] == load.pod).context("a pod is missing")?;
                let memory = row["activity"]["memoryMiB"].as_u64().unwrap_or(0);
                let is_busy = row["activity"]["idleSeconds"].is_null();
                ensure!((load.mib..load.mib + 1024).contains(&memory) && is_busy == load.is_busy, "{table}");
            }
            Ok(table)
        })?;
        self.cluster.clear()?;
        Ok(table)
    }

    fn top(&self) -> Result<String> {
        let mut tables = String::new();
        for strategy in ["MPS", "TimeSlicing"] {
            let devices = self.share(json!({"memory": "16Gi", "strategy": strategy}));
            self.start("busy", &devices, "$WORK fill 6144")?;
            self.start("idle", &devices, "$WORK hold 2048")?;
            let busy = Load { pod: "busy", is_busy: true, mib: 6144 };
            let idle = Load { pod: "idle", is_busy: false, mib: 2048 };
            tables += &self.top_shows(&[busy, idle])?;
        }
        for (name, script, is_busy) in [("busy", "$WORK fill 4096", true), ("idle", "$WORK hold 4096", false)] {
            self.start(name, &whole(1), script)?;
            tables += &self.top_shows(&[Load { pod: name, is_busy, mib: 4096 }])?;
        }
        Ok(format!(
            "it tells busy pods from idle ones\n{tables}{}",
            self.cluster.kubectl(&["gpu", "doctor", "--smoke"])?
        ))
    }

    fn geometry(&self) -> Result<String> {
        let gpu = self.cluster.gpu_node(self.cluster.node())?["gpus"][0].take();
        if gpu["mig"].is_null() {
            let listed = Command::new("nvidia-smi")
                .args(["mig", "-lgipp", "-i", text(&gpu["uuid"])])
                .output_of()
                .unwrap_or_default();
            ensure!(!listed.contains("Profile ID"), "the plugin found no MIG, and nvidia-smi does");
            return Ok("neither the plugin nor nvidia-smi finds MIG on this GPU".into());
        }
        let listed = Command::new("nvidia-smi").args(["mig", "-lgipp", "-i", text(&gpu["uuid"])]).output_of()?;
        let theirs = listed
            .lines()
            .filter_map(|line| line.split_once("Profile ID"))
            .map(|(_, rest)| rest.replace("Placements", "Placement").replace(' ', ""));
        let ours = items(&gpu["mig"]["profiles"]).iter().map(|profile| {
            format!(
                "{}Placement:{}:{}",
                profile["id"],
                profile["starts"].to_string().replace('[', "{").replace(']', "}"),
                profile["memorySlices"]
            )
        });
        let theirs = BTreeSet::from_iter(theirs);
        let ours = BTreeSet::from_iter(ours);
        ensure!(theirs == ours, "nvidia-smi has {theirs:?}, and the plugin {ours:?}");
        Ok(format!(
            "the plugin's {} MIG profiles and their placements are those of `nvidia-smi mig -lgipp`",
            ours.len()
        ))
    }

    fn prepare_time(&self) -> Result<String> {
        let bench::PrepareTimes { prepare, floor, memory } = bench::prepare_times(self.cluster)?;
        let figures = format!("median prepare {prepare:.2} ms, floor {floor:.2} ms, ratio {:.2}", prepare / floor);
        Ok(format!("{figures}; the plugin's peak memory is {memory:.0} MiB"))
    }
}

fn import_image(cluster: &Cluster) -> Result<()> {
    let work = tempfile::tempdir_in(&cluster.machine.state)?;
    let archive = work.path().join("image.tar");
    Command::new(cluster.machine.repo.join("e2e/gpu/host-layer.sh")).arg(work.path().join("layer.tar")).output_of()?;
    images::pack(work.path(), &[IMAGE], json!({"Env": ["PATH=/usr/bin:/usr/sbin"]}), &archive)?;
    Local::find(&cluster.machine)?.import(&archive)
}

pub fn run(machine: &Machine, only: &[String]) -> Result<()> {
    require(&[("nvidia-smi", "nvidia-driver"), ("python3", "python3"), ("gcc", "gcc")])?;
    let found = Command::new("python3")
        .args(["-c", "import sys, cupy, jax, torch, triton; print(sys.executable); print(sys.prefix)"])
        .output_of();
    let found =
        found.context("python3 needs PyTorch, Triton, JAX and CuPy: pip install torch 'jax[cuda13]' cupy-cuda13x")?;
    let (python, prefix) = found.trim().split_once('\n').context("python3 gave no paths")?;
    type Step = fn(&Check) -> Result<String>;
    let steps: [(&str, Step); 14] = [
        ("geometry", |check| check.geometry()),
        ("prepare", |check| check.prepare_time()),
        ("frameworks", |check| check.frameworks()),
        ("memory-limits", |check| check.memory_limits()),
        ("claim-limits", |check| check.claim_limits()),
        ("small-kernels", |check| check.small_kernels()),
        ("top", |check| check.top()),
        ("view-frameworks", |check| check.view_frameworks()),
        ("view-ways", |check| check.view_ways()),
        ("view-times", |check| check.view_times()),
        ("lending-pytorch", |check| check.lending_pytorch()),
        ("lending-jax", |check| check.lending_jax()),
        ("decoy", |check| check.decoy()),
        ("mps-fault", |check| check.mps_fault()),
    ];
    cluster::with(machine, &Options::of(&["--gpus=real"]), |cluster| {
        import_image(cluster)?;
        let status = eventually("the GPU", || cluster.gpu_node(cluster.node()))?;
        println!(
            "{}, driver {}: {}",
            text(&status["gpus"][0]["productName"]),
            text(&status["driver"]["version"]),
            text(&status["summary"])
        );
        let check = Check {
            cluster,
            python: python.into(),
            python_prefix: prefix.into(),
            first_gpu: one_of("parentUUID", &[text(&status["gpus"][0]["uuid"])]),
        };
        let mut failed = 0;
        for (name, step) in steps {
            if !only.is_empty() && !only.iter().any(|word| name.contains(word)) {
                continue;
            }
            cluster.clear()?;
            match step(&check) {
                Ok(figures) => println!("ok      {name}: {figures}"),
                Err(error) => {
                    println!("FAILED  {name}: {error:#}");
                    cluster::keep_logs(&cluster.machine);
                    failed += 1;
                }
            }
        }
        cluster.clear()?;
        agreement::settle(cluster)?;
        holds!(failed == 0, "{failed} checks failed")
    })
}
