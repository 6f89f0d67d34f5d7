//! `kubectl gpu simulate`: capacity planning from two CSV files.

mod number;
mod replay;
mod table;
mod trace;

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, ValueEnum};

use self::replay::PlacedPod;
use crate::output::{Format, warn};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Policy {
    /// The controller's.
    Tessera,
    Spread,
    #[value(alias = "firstfit")]
    FirstFit,
    #[value(alias = "bestfit")]
    BestFit,
    /// Fragmentation gradient descent, which reads the whole pod file beforehand.
    Fgd,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Text,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct Arguments {
    /// CSV with the columns sn, cpu_milli, memory_mib, gpu and, optionally, model.
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// CSV with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and, optionally, gpu_spec.
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// Shuffle the pods, then add or drop random ones until they ask for this much of the GPUs: 1.3 or 130%.
    /// Without it, pods are placed in file order.
    #[arg(long, value_name = "X", value_parser = load)]
    load: Option<f64>,
    /// Seeds the draws of --load.
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[arg(long, value_enum, ignore_case = true, default_value = "tessera")]
    policy: Policy,
    /// Write `pod,node,gpus` for each placed pod to this file.
    #[arg(long, value_name = "FILE")]
    placements: Option<PathBuf>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Output,
}

fn load(text: &str) -> Result<f64, String> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let load =
        number.trim().parse::<f64>().ok().map(|number| number / scale).filter(|load| *load > 0.0 && *load <= 10.0);
    load.ok_or_else(|| "use a factor above 0 and up to 10, such as 1.3, or a percentage such as 130%".into())
}

fn write_placements(path: &Path, placements: &[PlacedPod]) -> anyhow::Result<()> {
    let mut file = csv::Writer::from_path(path)?;
    file.write_record(["pod", "node", "gpus"])?;
    for placed in placements {
        let gpus = Vec::from_iter(placed.gpus.iter().map(usize::to_string)).join("|");
        file.write_record([&placed.name, &placed.node, &gpus])?;
    }
    Ok(file.flush()?)
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let nodes = table::read(&arguments.nodes).and_then(|table| trace::nodes(&table));
    let nodes = nodes.with_context(|| arguments.nodes.display().to_string())?;
    let pods = table::read(&arguments.pods).and_then(|table| trace::pods(&table));
    let pods = pods.with_context(|| arguments.pods.display().to_string())?;
    if let Some(warning) = trace::unknown_models(&nodes, &pods) {
        warn(&warning);
    }
    let (report, placements) = replay::replay(&nodes, &pods, arguments.policy, arguments.load, arguments.seed)?;
    if let Some(path) = &arguments.placements {
        write_placements(path, &placements).with_context(|| format!("writing {}", path.display()))?;
    }
    let format = match arguments.output {
        Output::Text => Format::Text,
        Output::Json => Format::Json,
        Output::Yaml => Format::Yaml,
    };
    format.show(&report, |_wide| report.to_string())
}
