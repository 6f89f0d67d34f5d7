//! Judges what `cuda-probe` prints. The scenarios and `./dev gpu-check` hold both kinds of GPU to the same.

use anyhow::{Context, Result, ensure};

const WAYS: [&str; 11] =
    ["plain", "small", "pitched", "managed", "array", "array-3d", "mipmapped", "virtual", "pool", "own-pool", "graph"];
/// The largest piece that it asks for, and what the driver may add to it.
const PIECE_MIB: u64 = 288 + 64;
/// What the driver may keep of a way's memory for its own use.
const KEPT_MIB: u64 = 64;

/// The whole numbers in the last line of `log` that starts with `start`, after those words.
pub fn numbers<const N: usize>(log: &str, start: &str) -> Result<[u64; N]> {
    let line = log.lines().rev().find_map(|line| line.strip_prefix(start));
    let line = line.with_context(|| format!("no line starts with {start:?} in {log}"))?;
    let found = Vec::from_iter(line.split([' ', ',']).filter_map(|word| word.parse().ok()));
    found.try_into().ok().with_context(|| format!("there are not {N} numbers in {line:?}"))
}

/// Checks that the step `info` saw a GPU of this size through CUDA and NVML, and returns the MiB that were free.
pub fn free_of(log: &str, size_mib: u64) -> Result<u64> {
    let [free, total, of_device] = numbers(log, "cuda:")?;
    let [free_in_nvml, used, total_in_nvml] = numbers(log, "nvml:")?;
    ensure!([total, of_device, total_in_nvml] == [size_mib; 3], "the size is not {size_mib}: {log}");
    ensure!(free.abs_diff(free_in_nvml) <= KEPT_MIB && size_mib.abs_diff(free_in_nvml + used) <= 1, "{log}");
    Ok(free)
}

/// Checks that in the step `ways` each way filled what was free and no more, was counted, and was given back.
pub fn check_ways(log: &str) -> Result<()> {
    for way in WAYS {
        let [got, before, when_full, after] = numbers(log, &format!("way {way}:"))?;
        ensure!(got <= before && got + PIECE_MIB >= before, "{way} got too much or too little: {log}");
        ensure!(when_full <= before - got + 2, "{way} was not counted: {log}");
        ensure!(after + KEPT_MIB >= before, "{way} was not given back: {log}");
    }
    let [cost, before, after] = numbers(log, "a context costs")?;
    holds!(cost >= 100 && after + KEPT_MIB >= before, "a context was not counted, or not given back: {log}")
}

/// Checks that the step `threads` or `forks` left as much free as it found.
pub fn check_churn(log: &str) -> Result<()> {
    let [_threads, _forks, after, before] = numbers(log, "after")?;
    holds!(after.abs_diff(before) <= KEPT_MIB, "{log}")
}
