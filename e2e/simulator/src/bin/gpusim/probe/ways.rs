//! Every way in which CUDA hands out memory.

use std::cell::Cell;

use anyhow::{Result, ensure};

use super::memory;
use crate::cuda::{Cuda, at, is_out_of_memory};

const PIECE: u64 = 256 << 20;
/// Nothing is asked for beyond this many pieces more than CUDA calls free.
const PIECES_BEYOND: u64 = 4;
const FLOAT: u64 = 0x20;
/// Pinned memory on device 0, as a `CUmemAllocationProp` and a `CUmemPoolProps` have it.
const ON_DEVICE: [u32; 22] = {
    let mut properties = [0; 22];
    properties[0] = 1;
    properties[2] = 1;
    properties
};

/// What `allocate` gives for 0, 1, 2 and so on, until it is out of memory or has been called `most` times.
pub fn until_refused(most: u64, mut allocate: impl FnMut(u64) -> Result<u64>) -> Result<Vec<u64>> {
    let mut got = Vec::new();
    for number in 0..most {
        match allocate(number) {
            Ok(handle) => got.push(handle),
            Err(error) if is_out_of_memory(&error) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(got)
}

/// Prints what fitted, and what was free before, when it was full and afterwards.
fn try_way(
    cuda: &Cuda,
    name: &str,
    piece: u64,
    allocate: impl FnMut(u64) -> Result<u64>,
    free: impl Fn(u64) -> Result<()>,
) -> Result<()> {
    let (before, _) = memory(cuda)?;
    let got = until_refused((before << 20) / piece + PIECES_BEYOND * (PIECE / piece).max(1), allocate)?;
    let (full, _) = memory(cuda)?;
    for handle in &got {
        free(*handle)?;
    }
    cuda.call("cuCtxSynchronize", &[])?;
    let got = (got.len() as u64 * piece) >> 20;
    println!("way {name}: got {got} of {before} MiB, leaving {full} and then {}", memory(cuda)?.0);
    Ok(())
}

/// Memory whose handle is released as soon as it is mapped.
fn map(cuda: &Cuda) -> Result<u64> {
    let memory = cuda.get("cuMemCreate", &[PIECE, at(&mut { ON_DEVICE }), 0])?;
    let address = cuda.get("cuMemAddressReserve", &[PIECE])?;
    cuda.call("cuMemMap", &[address, PIECE, 0, memory])?;
    cuda.call("cuMemRelease", &[memory])?;
    Ok(address)
}

/// An executable graph that has `pieces` at once, twice over.
fn instantiate(cuda: &Cuda, stream: u64, pieces: u64) -> Result<u64> {
    cuda.call("cuStreamBeginCapture_v2", &[stream, 0])?;
    for _ in 0..2 {
        let addresses = until_refused(pieces, |_| cuda.get("cuMemAllocAsync", &[PIECE, stream]))?;
        ensure!(addresses.len() as u64 == pieces, "an allocation was refused that was only being captured");
        for address in addresses {
            cuda.call("cuMemFreeAsync", &[address, stream])?;
        }
    }
    let mut graph = 0u64;
    cuda.call("cuStreamEndCapture", &[stream, at(&mut graph)])?;
    let executable = cuda.get("cuGraphInstantiateWithFlags", &[graph, 0]);
    cuda.call("cuGraphDestroy", &[graph])?;
    executable
}

fn run_graph(cuda: &Cuda, stream: u64, pieces: u64) -> Result<u64> {
    let executable = instantiate(cuda, stream, pieces)?;
    cuda.call("cuGraphLaunch", &[executable, stream])?;
    cuda.call("cuStreamSynchronize", &[stream])?;
    Ok(executable)
}

/// Runs ever larger graphs. Each replaces the one before it, since the driver has few addresses for graphs.
fn try_graphs(cuda: &Cuda, stream: u64) -> Result<()> {
    let largest = Cell::new(None);
    let replace_largest = |executable| match largest.replace(executable) {
        Some(replaced) => cuda.call("cuGraphExecDestroy", &[replaced]),
        None => Ok(()),
    };
    let grow = |number| {
        let executable = run_graph(cuda, stream, number + 1)?;
        replace_largest(Some(executable))?;
        Ok(executable)
    };
    let end = |_| {
        replace_largest(None)?;
        cuda.call("cuDeviceGraphMemTrim", &[0])
    };
    try_way(cuda, "graph", PIECE, grow, end)
}

pub fn try_all(cuda: &Cuda) -> Result<()> {
    let stream = cuda.get("cuStreamCreate", &[1])?;
    // A module takes memory that no allocation shows.
    cuda.kernel("idle")?;
    let by = |function| move |handle| cuda.call(function, &[handle]);
    let allocate = |bytes| move |_| cuda.get("cuMemAlloc_v2", &[bytes]);
    try_way(cuda, "plain", PIECE, allocate(PIECE), by("cuMemFree_v2"))?;

    let bulk = cuda.get("cuMemAlloc_v2", &[memory(cuda)?.0.saturating_sub(64).max(2) << 20])?;
    try_way(cuda, "small", 256 << 10, allocate(256 << 10), by("cuMemFree_v2"))?;
    cuda.call("cuMemFree_v2", &[bulk])?;

    let pitched = |_| cuda.get("cuMemAllocPitch_v2", &[at(&mut 0u64), 4000, PIECE / 4096, 4]);
    try_way(cuda, "pitched", PIECE, pitched, by("cuMemFree_v2"))?;
    try_way(cuda, "managed", PIECE, |_| cuda.get("cuMemAllocManaged", &[PIECE, 1]), by("cuMemFree_v2"))?;

    let four_floats = FLOAT | 4 << 32;
    let flat = |_| cuda.get("cuArrayCreate_v2", &[at(&mut [4096, 4096, four_floats])]);
    try_way(cuda, "array", PIECE, flat, by("cuArrayDestroy"))?;
    let deep = || [512, 512, 64, four_floats, 0];
    try_way(cuda, "array-3d", PIECE, |_| cuda.get("cuArray3DCreate_v2", &[at(&mut deep())]), by("cuArrayDestroy"))?;
    let mipmapped = |_| cuda.get("cuMipmappedArrayCreate", &[at(&mut deep()), 2]);
    try_way(cuda, "mipmapped", PIECE + PIECE / 8, mipmapped, by("cuMipmappedArrayDestroy"))?;

    try_way(cuda, "virtual", PIECE, |_| map(cuda), |address| cuda.call("cuMemUnmap", &[address, PIECE]))?;

    let to_pool = |address| cuda.call("cuMemFreeAsync", &[address, stream]);
    try_way(cuda, "pool", PIECE, |_| cuda.get("cuMemAllocAsync", &[PIECE, stream]), to_pool)?;
    let pool = cuda.get("cuMemPoolCreate", &[at(&mut { ON_DEVICE })])?;
    try_way(cuda, "own-pool", PIECE, |_| cuda.get("cuMemAllocFromPoolAsync", &[PIECE, pool, stream]), to_pool)?;

    // A pool that keeps what is freed must give it up for a plain allocation.
    cuda.call("cuMemPoolSetAttribute", &[pool, 4, at(&mut { u64::MAX })])?;
    let (free, _) = memory(cuda)?;
    let kept = until_refused((free << 20) / PIECE, |_| cuda.get("cuMemAllocFromPoolAsync", &[PIECE, pool, stream]))?;
    for address in kept {
        to_pool(address)?;
    }
    cuda.call("cuCtxSynchronize", &[])?;
    cuda.call("cuMemFree_v2", &[cuda.get("cuMemAlloc_v2", &[(free / 2) << 20])?])?;
    cuda.call("cuMemPoolDestroy", &[pool])?;

    try_graphs(cuda, stream)?;

    let primary = cuda.get("cuCtxGetCurrent", &[])?;
    let (before, _) = memory(cuda)?;
    let context = cuda.get("cuCtxCreate_v2", &[0, 0])?;
    let cost = before.saturating_sub(memory(cuda)?.0);
    // Neither of these is freed but with its context.
    cuda.get("cuMemAlloc_v2", &[PIECE])?;
    instantiate(cuda, cuda.get("cuStreamCreate", &[1])?, 2)?;
    cuda.call("cuCtxDestroy_v2", &[context])?;
    cuda.call("cuCtxSetCurrent", &[primary])?;
    println!("a context costs {cost} of {before} MiB, and leaves {}", memory(cuda)?.0);
    Ok(())
}
