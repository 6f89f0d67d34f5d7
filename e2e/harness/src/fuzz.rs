//! `./dev fuzz`: runs libFuzzer on each parser of `e2e/fuzz`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::machine::{Machine, Run, require};

/// What makes a program tell libFuzzer which branches it takes, and what it compares.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";
/// An input that takes longer is a hang, and a process that grows larger has run away.
const LIMITS: [&str; 3] = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=8192"];

#[derive(Args)]
pub struct Options {
    /// Only these parsers: selectors, requests, quantities, annotations, records, account.
    parsers: Vec<String>,
    /// For how long each is run.
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

/// With a target named, cargo leaves build scripts and macros without the flags.
fn build(machine: &Machine) -> Result<PathBuf> {
    require(&[("c++", "g++")])?;
    let target = Command::new("rustc").args(["--print", "host-tuple"]).output_of()?;
    let mut cargo = Command::new("cargo");
    cargo.args([
        "build",
        "--locked",
        "--profile=fuzz",
        "-p",
        "tessera-fuzz",
        "--features=libfuzzer",
        "--target",
        target.trim(),
    ]);
    cargo.env("RUSTFLAGS", COVERAGE).current_dir(&machine.repo).shown()?;
    Ok(machine.programs.with_file_name(target.trim()).join("fuzz/tessera-fuzz"))
}

fn fuzz(machine: &Machine, program: &Path, seeds: &Path, seconds: u32) -> Result<()> {
    let name = seeds.file_name().context("the seeds have no name")?;
    let folder = machine.repo.join(".dev/fuzz").join(name);
    fs::create_dir_all(folder.join("corpus"))?;
    for (number, seed) in fs::read_to_string(seeds)?.lines().enumerate() {
        fs::write(folder.join(format!("corpus/seed-{number}")), seed)?;
    }
    let log = folder.join("log");
    let mut fuzzer = Command::new(program);
    // The parsers' own complaints would fill the log.
    fuzzer.args(LIMITS).args([&format!("-max_total_time={seconds}"), "-close_fd_mask=2", "corpus"]);
    let status = fuzzer.env("TESSERA_PARSER", name).current_dir(&folder).stderr(File::create(&log)?).status()?;
    ensure!(
        status.success(),
        "the fuzzer has broken {name}; the input is beside {log}. To see why: TESSERA_PARSER={name} {program} INPUT",
        name = name.display(),
        log = log.display(),
        program = program.display()
    );
    println!(
        "ok      {}: {}",
        name.display(),
        String::from_utf8_lossy(&fs::read(log)?).lines().last().unwrap_or_default()
    );
    Ok(())
}

pub fn run(machine: &Machine, Options { parsers, seconds }: &Options) -> Result<()> {
    let folder = machine.repo.join("e2e/fuzz/seeds");
    let mut chosen = Vec::from_iter(parsers.iter().map(|name| folder.join(name)));
    if chosen.is_empty() {
        chosen = fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    }
    ensure!(chosen.iter().all(|seeds| seeds.is_file()), "name parsers that have seeds in {}", folder.display());
    let program = build(machine)?;
    let mut failures = Vec::new();
    for seeds in &chosen {
        if let Err(failure) = fuzz(machine, &program, seeds, *seconds) {
            failures.push(failure);
        }
    }
    for failure in &failures {
        println!("FAILED  {failure:#}");
    }
    holds!(failures.is_empty(), "{} parsers failed", failures.len())
}
