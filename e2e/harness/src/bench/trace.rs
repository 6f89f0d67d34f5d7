//! Replays Alibaba's GPU trace, and mixes made from it, with `kubectl-gpu simulate`.

use std::fmt::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{mean, targets};
use crate::machine::{Machine, Run};

struct Policy {
    /// The value of `--policy`.
    flag: &'static str,
    name: &'static str,
    colour: &'static str,
}

const POLICIES: [Policy; 4] = [
    Policy { flag: "tessera", name: "Tessera", colour: "#0b6bcb" },
    Policy { flag: "fgd", name: "FGD", colour: "#d9730d" },
    Policy { flag: "best-fit", name: "Best fit", colour: "#6b7280" },
    Policy { flag: "first-fit", name: "First fit", colour: "#b6bcc6" },
];

/// The cells of one line of a CSV file.
type Row = Vec<String>;

/// The cells of a file with no quotes, without its header.
fn rows(path: &Path, header: &str) -> Result<Vec<Row>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    ensure!(text.starts_with(header), "{} does not start with the columns {header}", path.display());
    Ok(text.lines().skip(1).map(|line| line.split(',').map(String::from).collect()).collect())
}

const POD_COLUMNS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec";

fn number(cell: &str) -> f64 {
    cell.parse().unwrap_or(0.0)
}

fn pod_file(pods: &[Row]) -> String {
    let mut text = format!("{POD_COLUMNS}\n");
    for pod in pods {
        text += &pod[..6].join(",");
        text += "\n";
    }
    text
}

/// The pods, with those repeated whose CPUs and GPUs pass `is_repeated`.
fn repeated(pods: &[Row], times: usize, is_repeated: impl Fn(f64, f64) -> bool) -> Vec<Row> {
    let mut mix = Vec::new();
    for pod in pods {
        let cpus = number(&pod[1]) / 1e3;
        let gpus = number(&pod[3]) * number(&pod[4]) / 1e3;
        let copies = if is_repeated(cpus, gpus) { times } else { 1 };
        mix.extend(vec![pod.clone(); copies]);
    }
    mix
}

/// The pods, with a third of those that ask for GPUs tied to the models of one or two random GPUs of the nodes.
fn tied_to_models(nodes: &[Row], pods: &[Row]) -> Vec<Row> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut tied = pods.to_vec();
    let models: Vec<&str> = nodes.iter().flat_map(|node| vec![node[4].as_str(); number(&node[3]) as usize]).collect();
    for pod in tied.iter_mut().filter(|pod| pod[3] != "0") {
        if rng.random_ratio(1, 3) {
            let count = rng.random_range(1..=2);
            pod[5] = models.sample(&mut rng, count).join("|");
        }
    }
    tied
}

/// Each mix by name, as a pod file.
fn mixes(nodes: &[Row], pods: &[Row]) -> Vec<(&'static str, String)> {
    vec![
        ("The trace", pod_file(pods)),
        ("Fractional pods x3", pod_file(&repeated(pods, 3, |_, gpus| gpus > 0.0 && gpus < 1.0))),
        ("Multi-GPU pods x10", pod_file(&repeated(pods, 10, |_, gpus| gpus > 1.0))),
        ("CPU-hungry pods x2", pod_file(&repeated(pods, 2, |cpus, gpus| cpus > 12.0 * gpus))),
        ("A third tied to models", pod_file(&tied_to_models(nodes, pods))),
    ]
}

/// Bars of the capacity that stays unallocated, so that they can start at zero.
fn chart(results: &[(&str, Vec<f64>)]) -> Result<String> {
    let left = 170.0;
    let scale = 42.0;
    let height = 70 + 76 * results.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="13" fill="#1f2937">"##
    );
    writeln!(svg, "\n<rect width=\"760\" height=\"{height}\" fill=\"#fff\"/>")?;
    writeln!(
        svg,
        r#"<text x="12" y="24" font-size="15" font-weight="bold">GPU capacity left stranded at 130% load (less is better)</text>"#
    )?;
    for (index, Policy { name, colour, .. }) in POLICIES.iter().enumerate() {
        let x = left + 100.0 * index as f64;
        writeln!(
            svg,
            r#"<rect x="{x}" y="38" width="12" height="12" fill="{colour}"/><text x="{}" y="49">{name}</text>"#,
            x + 17.0
        )?;
    }
    for (row, (mix, percents)) in results.iter().enumerate() {
        let top = 66 + 76 * row;
        writeln!(svg, r#"<text x="{}" y="{}" text-anchor="end">{mix}</text>"#, left - 10.0, top + 35)?;
        for (index, (percent, Policy { colour, .. })) in percents.iter().zip(POLICIES).enumerate() {
            let stranded = 100.0 - percent;
            let y = top + 15 * index;
            write!(svg, r#"<rect x="{left}" y="{y}" width="{:.1}" height="13" fill="{colour}"/>"#, stranded * scale)?;
            writeln!(
                svg,
                r#"<text x="{:.1}" y="{}" font-size="11">{stranded:.1}%</text>"#,
                left + stranded * scale + 5.0,
                y + 11
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}

/// The percent of the GPU capacity that one replay allocates.
fn replay(machine: &Machine, node_file: &Path, pod_file: &Path, policy: &Policy, seed: u32) -> Result<f64> {
    let mut command = machine.command("kubectl-gpu");
    command.args(["simulate", "--load=1.3", "-o=json", "--policy", policy.flag, "--seed", &seed.to_string()]);
    command.arg("--nodes").arg(node_file).arg("--pods").arg(pod_file);
    let report: serde_json::Value = serde_json::from_str(&command.output_of()?)?;
    report["allocatedPercent"].as_f64().context("the report has no percentage")
}

/// Whether the first of the policies' percentages, which is Tessera's, is above all others.
fn tessera_leads(percents: &[f64]) -> bool {
    percents[1..].iter().all(|other| percents[0] > *other)
}

pub fn run(machine: &Machine, folder: &Path, svg: Option<&Path>) -> Result<()> {
    let node_file = folder.join("openb_node_list_gpu_node.csv");
    let nodes = rows(&node_file, "sn,cpu_milli,memory_mib,gpu,model")?;
    let pods = rows(&folder.join("openb_pod_list_default.csv"), POD_COLUMNS)?;
    let pod_file = tempfile::NamedTempFile::new()?;
    let mut results = Vec::new();
    let mut seconds = Vec::new();
    println!(
        "Percent of GPU capacity allocated at 130% load, mean of seeds 0 to 9\n{:24}{}",
        "",
        POLICIES.map(|policy| format!("{:>10}", policy.name)).concat()
    );
    for (mix, content) in mixes(&nodes, &pods) {
        std::fs::write(&pod_file, content)?;
        let mut percents = Vec::new();
        for policy in &POLICIES {
            let mut by_seed = Vec::new();
            for seed in 0..10 {
                let start = Instant::now();
                by_seed.push(replay(machine, &node_file, pod_file.path(), policy, seed)?);
                if results.is_empty() && policy.flag == "tessera" {
                    seconds.push(start.elapsed().as_secs_f64());
                }
            }
            percents.push(mean(&by_seed));
        }
        println!("{mix:24}{}", percents.iter().map(|percent| format!("{percent:10.2}")).collect::<String>());
        results.push((mix, percents));
    }
    println!("One replay of the trace under Tessera takes {:.1} s", mean(&seconds));
    if let Some(path) = svg {
        std::fs::write(path, chart(&results)?)?;
    }
    let (_, trace) = &results[0];
    targets(&[
        (trace[0] >= 95.6, "at least 95.6% on the trace"),
        (
            (trace[1] - 95.39).abs() <= 0.3 && (trace[2] - 93.08).abs() <= 0.3,
            "FGD and best fit are within 0.3 of the published 95.39 and 93.08",
        ),
        (results.iter().all(|(_, percents)| tessera_leads(percents)), "Tessera leads on every mix"),
    ])
}
