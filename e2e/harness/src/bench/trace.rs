//! Replays Alibaba's GPU trace, and mixes made from it, with `kubectl-gpu simulate`.

use std::fmt::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{mean, targets};
use crate::machine::{Machine, Run};

/// The flag, the name and the colour of each policy.
const POLICIES: [[&str; 3]; 4] = [
    ["tessera", "Tessera", "#0b6bcb"],
    ["fgd", "FGD", "#d9730d"],
    ["best-fit", "Best fit", "#6b7280"],
    ["first-fit", "First fit", "#b6bcc6"],
];

/// The cells of a file with no quotes, without its header.
fn rows(path: &Path, header: &str) -> Result<Vec<Vec<String>>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    ensure!(text.starts_with(header), "{} does not start with the columns {header}", path.display());
    Ok(text.lines().skip(1).map(|line| line.split(',').map(String::from).collect()).collect())
}

const POD_COLUMNS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec";

/// Each mix as a pod file.
fn mixes(nodes: &[Vec<String>], pods: &[Vec<String>]) -> Vec<(&'static str, String)> {
    let number = |cell: &String| cell.parse::<f64>().unwrap_or(0.0);
    let file = |pods: Vec<Vec<String>>| {
        pods.iter().fold(format!("{POD_COLUMNS}\n"), |text, pod| text + &pod[..6].join(",") + "\n")
    };
    let repeated = |times: usize, test: &dyn Fn(f64, f64) -> bool| {
        let copies = |pod: &Vec<String>| {
            if test(number(&pod[1]) / 1e3, number(&pod[3]) * number(&pod[4]) / 1e3) { times } else { 1 }
        };
        file(pods.iter().flat_map(|pod| vec![pod.clone(); copies(pod)]).collect())
    };
    let (mut rng, mut tied) = (StdRng::seed_from_u64(0), pods.to_vec());
    let gpus: Vec<&str> = nodes.iter().flat_map(|node| vec![node[4].as_str(); number(&node[3]) as usize]).collect();
    for pod in tied.iter_mut().filter(|pod| pod[3] != "0") {
        if rng.random_ratio(1, 3) {
            let count = rng.random_range(1..=2);
            pod[5] = gpus.sample(&mut rng, count).copied().collect::<Vec<_>>().join("|");
        }
    }
    vec![
        ("The trace", file(pods.to_vec())),
        ("Fractional pods x3", repeated(3, &|_, gpus| gpus > 0.0 && gpus < 1.0)),
        ("Multi-GPU pods x10", repeated(10, &|_, gpus| gpus > 1.0)),
        ("CPU-hungry pods x2", repeated(2, &|cpus, gpus| cpus > 12.0 * gpus)),
        ("A third tied to models", file(tied)),
    ]
}

/// Bars of the capacity that stays unallocated, so that they can start at zero.
fn chart(results: &[(&str, Vec<f64>)]) -> Result<String> {
    let (left, scale, height) = (170.0, 42.0, 70 + 76 * results.len());
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="13" fill="#1f2937">"##
    );
    writeln!(svg, "\n<rect width=\"760\" height=\"{height}\" fill=\"#fff\"/>")?;
    writeln!(
        svg,
        r#"<text x="12" y="24" font-size="15" font-weight="bold">GPU capacity left stranded at 130% load (less is better)</text>"#
    )?;
    for (index, [_, name, colour]) in POLICIES.iter().enumerate() {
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
        for (index, (percent, [.., colour])) in percents.iter().zip(POLICIES).enumerate() {
            let (stranded, y) = (100.0 - percent, top + 15 * index);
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

pub fn run(machine: &Machine, folder: &Path, svg: Option<&Path>) -> Result<()> {
    let node_file = folder.join("openb_node_list_gpu_node.csv");
    let (nodes, pods) = (
        rows(&node_file, "sn,cpu_milli,memory_mib,gpu,model")?,
        rows(&folder.join("openb_pod_list_default.csv"), POD_COLUMNS)?,
    );
    let (pod_file, mut results, mut seconds) = (tempfile::NamedTempFile::new()?, Vec::new(), Vec::new());
    println!(
        "Percent of GPU capacity allocated at 130% load, mean of seeds 0 to 9\n{:24}{}",
        "",
        POLICIES.map(|it| format!("{:>10}", it[1])).concat()
    );
    for (mix, content) in mixes(&nodes, &pods) {
        std::fs::write(&pod_file, content)?;
        let mut replay = |policy: &str, seed: u32| {
            let (mut command, start) = (machine.command("kubectl-gpu"), Instant::now());
            command
                .args(["simulate", "--load=1.3", "-o=json", "--policy", policy, "--seed", &seed.to_string(), "--nodes"])
                .arg(&node_file);
            let report: serde_json::Value =
                serde_json::from_str(&command.arg("--pods").arg(pod_file.path()).output_of()?)?;
            seconds.extend((results.is_empty() && policy == "tessera").then(|| start.elapsed().as_secs_f64()));
            report["allocatedPercent"].as_f64().context("the report has no percentage")
        };
        let mut of_policy = |policy| Ok(mean(&(0..10).map(|seed| replay(policy, seed)).collect::<Result<Vec<_>>>()?));
        let percents = POLICIES.iter().map(|it| of_policy(it[0])).collect::<Result<Vec<f64>>>()?;
        println!("{mix:24}{}", percents.iter().map(|percent| format!("{percent:10.2}")).collect::<String>());
        results.push((mix, percents));
    }
    println!("One replay of the trace under Tessera takes {:.1} s", mean(&seconds));
    svg.map_or(Ok(()), |path| anyhow::Ok(std::fs::write(path, chart(&results)?)?))?;
    let trace = &results[0].1;
    targets(&[
        (trace[0] >= 95.6, "at least 95.6% on the trace"),
        (
            (trace[1] - 95.39).abs() <= 0.3 && (trace[2] - 93.08).abs() <= 0.3,
            "FGD and best fit are within 0.3 of the published 95.39 and 93.08",
        ),
        (results.iter().all(|(_, it)| it[1..].iter().all(|other| it[0] > *other)), "Tessera leads on every mix"),
    ])
}
