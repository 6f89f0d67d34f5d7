//! `nvidia-smi`, for the few forms that the product and its examples use.
//!
//! Like the real one, it loads `libnvidia-ml.so.1` by soname whatever it is asked, so it works only where the loader
//! finds the driver's libraries.

use anyhow::{Context, anyhow, bail, ensure};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use tessera_simulator::model::Profile;
use tessera_simulator::{Machine, State};

const USAGE: &str = "usage: nvidia-smi [-L | -r -i GPU | mig -lgipp | compute-policy -i GPU --set-timeslice N \
                     | --query-gpu=memory.total --format=csv,noheader,nounits]";
const TIME_SLICES: [&str; 4] = ["DEFAULT", "SHORT", "MEDIUM", "LONG"];

pub fn run(arguments: &[&str]) -> anyhow::Result<()> {
    if let ["-r" | "--gpu-reset", "-i", index] = arguments {
        let reset = Machine::from_env().reset(index.parse().context("-i takes an index")?);
        return reset.with_context(|| format!("GPU {index} could not be reset"));
    }
    let nvml = Nvml::init().map_err(|error| anyhow!("NVIDIA-SMI has failed to load the driver: {error}"))?;
    let words: Vec<&str> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    match words[..] {
        [] => {
            let cuda = nvml.sys_cuda_driver_version()?;
            println!(
                "Driver Version: {}   CUDA Version: {}.{}",
                nvml.sys_driver_version()?,
                cuda / 1000,
                cuda % 1000 / 10
            );
            println!("GPU  {:<24}  {:<16}  {:>21}  MIG", "Name", "Bus-Id", "Memory-Usage");
            each_gpu(&nvml, print_row)
        }
        ["-L" | "--list-gpus"] => each_gpu(&nvml, print_listing),
        ["--query-gpu", "memory.total", "--format", "csv,noheader,nounits"] => each_gpu(&nvml, print_size),
        ["mig", "-lgipp"] => each_gpu(&nvml, print_placements),
        ["compute-policy", "-i" | "--id", gpu, "--set-timeslice", value]
        | ["compute-policy", "--set-timeslice", value, "-i" | "--id", gpu] => set_time_slice(&nvml, gpu, value),
        _ => bail!(USAGE),
    }
}

/// Prints every GPU that answers, and fails afterwards if one did not.
fn each_gpu(nvml: &Nvml, print: impl Fn(u32, &Device) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let count = nvml.device_count()?;
    ensure!(count > 0, "No devices were found");
    let mut failures = Vec::new();
    for index in 0..count {
        match nvml.device_by_index(index) {
            Ok(device) => print(index, &device)?,
            Err(error) => failures.push(format!("Unable to determine the device handle for GPU{index}: {error}")),
        }
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn print_row(index: u32, gpu: &Device) -> anyhow::Result<()> {
    let memory = gpu.memory_info()?;
    let usage = format!("{}MiB / {}MiB", memory.used >> 20, memory.total >> 20);
    let mig = gpu.mig_mode().map_or("N/A", |mode| if mode.current == 0 { "Disabled" } else { "Enabled" });
    println!("{index:>3}  {:<24}  {}  {usage:>21}  {mig}", gpu.name()?, gpu.pci_info()?.bus_id);
    print_mig_devices(gpu)
}

fn print_size(_index: u32, gpu: &Device) -> anyhow::Result<()> {
    println!("{}", gpu.memory_info()?.total >> 20);
    Ok(())
}

fn print_listing(index: u32, gpu: &Device) -> anyhow::Result<()> {
    println!("GPU {index}: {} (UUID: {})", gpu.name()?, gpu.uuid()?);
    print_mig_devices(gpu)
}

fn print_mig_devices(gpu: &Device) -> anyhow::Result<()> {
    for index in 0..gpu.mig_device_count()? {
        let device = match gpu.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => continue,
            other => other?,
        };
        let name = device.name()?;
        let profile = name.rsplit(' ').next().unwrap_or_default();
        println!("  MIG {profile:<11} Device {index:>2}: (UUID: {})", device.uuid()?);
    }
    Ok(())
}

fn print_placements(index: u32, gpu: &Device) -> anyhow::Result<()> {
    let state = Machine::from_env().snapshot()?;
    let mut profiles: Vec<&Profile> = state.gpus[position(&state, gpu)?].sheet().profiles().collect();
    profiles.sort_by_key(|profile| (profile.slice_count, profile.memory_mib, profile.id));
    for Profile { id, placements, .. } in profiles {
        let starts: Vec<String> = placements.iter().map(|placement| placement.start.to_string()).collect();
        let plural = if starts.len() == 1 { ' ' } else { 's' };
        let size = placements.first().map_or(0, |placement| placement.size);
        println!("GPU {index:>2} Profile ID {id:>2} Placement{plural}: {{{}}}:{size}", starts.join(","));
    }
    Ok(())
}

/// NVML has no public call for the time slice, so this goes to the machine directly.
fn set_time_slice(nvml: &Nvml, name: &str, value: &str) -> anyhow::Result<()> {
    let value = value.parse().ok().filter(|value| *value < TIME_SLICES.len());
    let value: usize = value.context("The time slice must be 0 (default), 1 (short), 2 (medium) or 3 (long)")?;
    let gpu = match name.parse() {
        Ok(index) => nvml.device_by_index(index),
        Err(_) => nvml.device_by_uuid(name),
    };
    let gpu = gpu.with_context(|| format!("Unable to determine the device handle for {name}"))?;
    let machine = Machine::from_env();
    if let Err(error) = machine.begin_call("compute-policy") {
        println!("Failed to set the timeslice policy: {error}");
        // The real one too ends with NVML's return code.
        std::process::exit(error as i32);
    }
    let changed = machine.change(position(&*machine.snapshot()?, &gpu)?, |gpu| {
        gpu.time_slice = value as u32;
        Ok(())
    });
    changed.with_context(|| format!("Failed to set the timeslice policy for {name}"))?;
    println!("Set timeslice policy to {} for GPU {}.", TIME_SLICES[value], gpu.pci_info()?.bus_id);
    Ok(())
}

/// A GPU's index in the machine. NVML's own index counts only visible GPUs.
fn position(state: &State, gpu: &Device) -> anyhow::Result<usize> {
    let uuid = gpu.uuid()?;
    state.gpus.iter().position(|gpu| gpu.uuid == uuid).with_context(|| format!("{uuid} is not a whole GPU"))
}
