//! Graphs that allocate and free. Their memory is taken at a launch, and kept until it is trimmed.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};

use super::Failure;
use super::driver::{Driver, Handle, Kind, Object, in_blocks};
use super::memory::Properties;
use crate::nvml::pointers::{InOut, Out};

/// A `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Allocation {
    pool: Properties,
    unused: [u64; 11],
    bytes: u64,
    address: Handle,
}

fn make(driver: &mut Driver, kind: Kind) -> Result<Handle> {
    let (_, device) = driver.current()?;
    driver.make(Object { kind, device, context: None, bytes: 0 }, 0)
}

fn nodes_of(driver: &mut Driver, graph: Handle) -> Result<&mut Vec<Handle>> {
    match &mut driver.get(graph)?.kind {
        Kind::Graph { nodes } => Ok(nodes),
        _ => bail!(Failure::InvalidValue),
    }
}

/// An allocation's address is its node's handle.
pub fn add_node(driver: &mut Driver, graph: Handle, kind: Kind) -> Result<Handle> {
    let node = make(driver, kind)?;
    nodes_of(driver, graph)?.push(node);
    Ok(node)
}

/// The most that the graph has allocated at once.
fn peak_of(driver: &mut Driver, graph: Handle) -> Result<u64> {
    let mut allocated = 0;
    let mut peak = 0;
    for node in nodes_of(driver, graph)?.clone() {
        match driver.get(node)?.kind {
            Kind::AllocationNode { bytes } => allocated += in_blocks(bytes)?,
            Kind::FreeNode { address } => {
                if let Kind::AllocationNode { bytes } = driver.get(address)?.kind {
                    allocated -= in_blocks(bytes)?;
                }
            }
            _ => {}
        }
        peak = peak.max(allocated);
    }
    Ok(peak)
}

/// Each graph keeps addresses for its peak, and all graphs together have addresses for twice the GPU's memory.
pub fn add_allocation(driver: &mut Driver, graph: Handle, bytes: u64) -> Result<Handle> {
    let (_, device) = driver.current()?;
    let (_, memory) = driver.describe(device)?;
    let node = add_node(driver, graph, Kind::AllocationNode { bytes })?;
    let mut addresses = peak_of(driver, graph)?;
    for object in driver.objects.values().filter(|object| object.device == device) {
        if let Kind::Executable { peak } = object.kind {
            addresses += peak;
        }
    }
    if addresses > 2 * memory {
        nodes_of(driver, graph)?.pop();
        driver.destroy(node)?;
        bail!(Failure::OutOfMemory);
    }
    Ok(node)
}

fn memory_of(driver: &mut Driver, device: usize) -> Result<Handle> {
    let known = driver.find(device, |kind| *kind == Kind::GraphMemory);
    known.map_or_else(|| driver.make(Object { kind: Kind::GraphMemory, device, context: None, bytes: 0 }, 0), Ok)
}

const RELAXED: u32 = 2;

thread_local! {
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// Fails, and spoils the capture, if one is under way and the thread has not asked for such calls to be allowed.
pub fn forbid_in_capture(driver: &mut Driver) -> Result<()> {
    if driver.captures.is_empty() || CAPTURE_MODE.get() == RELAXED {
        return Ok(());
    }
    driver.is_capture_spoiled = true;
    bail!(Failure::CaptureUnsupported)
}

export!(driver;
    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) {
        let graph = make(driver, Kind::Graph { nodes: Vec::new() })?;
        driver.captures.insert(stream, graph);
        Ok(())
    }

    fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) {
        let graph = driver.captures.remove(&stream).context(Failure::InvalidValue)?;
        ensure!(!std::mem::take(&mut driver.is_capture_spoiled), Failure::CaptureInvalidated);
        Ok(out.put(graph)?)
    }

    fn cuStreamIsCapturing(stream: Handle, out: Out<u32>) {
        Ok(out.put(driver.captures.contains_key(&stream).into())?)
    }

    fn cuStreamIsCapturing_ptsz(stream: Handle, out: Out<u32>) {
        Ok(out.put(driver.captures.contains_key(&stream).into())?)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: InOut<u32>) {
        Ok(mode.put(CAPTURE_MODE.replace(mode.get()?))?)
    }

    fn cuGraphGetNodes(graph: Handle, out: Out<Handle>, count: InOut<usize>) {
        let nodes = nodes_of(driver, graph)?;
        if !out.is_null() {
            out.put_all(&nodes[..nodes.len().min(count.get()?)])?;
        }
        Ok(count.put(nodes.len())?)
    }

    fn cuGraphNodeGetType(node: Handle, out: Out<u32>) {
        Ok(out.put(if matches!(driver.get(node)?.kind, Kind::AllocationNode { .. }) { 10 } else { 11 })?)
    }

    fn cuGraphMemAllocNodeGetParams(node: Handle, out: Out<Allocation>) {
        let Object { kind: Kind::AllocationNode { bytes }, device, .. } = *driver.get(node)? else {
            bail!(Failure::InvalidValue)
        };
        let pool = Properties { kind: 1, handle_types: 0, location_kind: 1, device: device as i32 };
        Ok(out.put(Allocation { pool, unused: [0; 11], bytes, address: node })?)
    }

    fn cuGraphMemFreeNodeGetParams(node: Handle, out: Out<Handle>) {
        let Kind::FreeNode { address } = driver.get(node)?.kind else { bail!(Failure::InvalidValue) };
        Ok(out.put(address)?)
    }

    fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) {
        let peak = peak_of(driver, graph)?;
        Ok(out.put(make(driver, Kind::Executable { peak })?)?)
    }

    fn cuGraphLaunch(executable: Handle, _stream: Handle) {
        let Object { kind: Kind::Executable { peak }, device, .. } = *driver.get(executable)? else {
            bail!(Failure::InvalidValue)
        };
        let memory = memory_of(driver, device)?;
        let bytes = peak.max(driver.get(memory)?.bytes);
        driver.resize(memory, bytes)
    }

    fn cuGraphExecDestroy(executable: Handle) {
        driver.destroy(executable)
    }

    fn cuGraphDestroy(graph: Handle) {
        driver.destroy(graph)
    }

    fn cuDeviceGetGraphMemAttribute(ordinal: i32, _attribute: u32, out: Out<u64>) {
        let memory = memory_of(driver, driver.device(ordinal)?)?;
        Ok(out.put(driver.get(memory)?.bytes)?)
    }

    fn cuDeviceGraphMemTrim(ordinal: i32) {
        let memory = memory_of(driver, driver.device(ordinal)?)?;
        driver.resize(memory, 0)
    }
);
