//! Graphs that allocate.
//!
//! The driver takes their memory when they are launched, and no launch passes through this library. So a graph counts
//! from when it is made executable, and that is what fails if it does not fit.

use alloc::vec;
use alloc::vec::Vec;
use core::ffi::{c_char, c_void};
use core::ptr::null_mut;
use core::sync::atomic::Ordering;

use super::{Properties, contexts, pools, share_on};
use crate::driver::{Device, OUT_OF_MEMORY, SUCCESS, Status};
use crate::holdings::{Handle, NO_CONTEXT, ShareIndex};
use crate::lock::with_state;
use crate::queries::{outside_capture, query};
use crate::sizes::{self, GraphMemory, GraphStep};
use crate::state::State;
use crate::state::graphs::{Executable, read};

const CHILD_NODE: u32 = 4;
const ALLOCATION_NODE: u32 = 10;
const FREE_NODE: u32 = 11;

/// A `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub struct Allocation {
    pool: Properties,
    rest_of_pool: [u64; 9],
    access: [u64; 2],
    bytes: u64,
    address: u64,
}

declare! { CUDA:
    fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize);
    fn cuGraphNodeGetType(node: Handle, kind: *mut u32);
    fn cuGraphChildGraphNodeGetGraph(node: Handle, graph: *mut Handle);
    fn cuGraphMemAllocNodeGetParams(node: Handle, allocation: *mut Allocation);
    fn cuGraphMemFreeNodeGetParams(node: Handle, address: *mut u64);
}

/// A node that allocates on a device, or that frees.
enum Node {
    Allocation(Device, Allocation),
    Free(u64),
}

/// Adds the graph's nodes to `found`, as far as the driver describes them.
///
/// # Safety
/// The graph must be live.
unsafe fn memory_nodes(graph: Handle, found: &mut Vec<Node>) -> Option<()> {
    // SAFETY: the array has room for `count` nodes, and each node is the graph's and of the kind that is asked for.
    unsafe {
        let mut count = query(|count| cuGraphGetNodes(graph, null_mut(), count)).filter(|count| *count > 0)?;
        let mut nodes = vec![0; count];
        (cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) == SUCCESS).then_some(())?;
        for node in nodes {
            match query(|kind| cuGraphNodeGetType(node, kind))? {
                CHILD_NODE => drop(memory_nodes(query(|child| cuGraphChildGraphNodeGetGraph(node, child))?, found)),
                FREE_NODE => found.push(Node::Free(query(|address| cuGraphMemFreeNodeGetParams(node, address))?)),
                ALLOCATION_NODE => {
                    let allocation = query(|allocation| cuGraphMemAllocNodeGetParams(node, allocation))?;
                    found.extend(allocation.pool.device().map(|device| Node::Allocation(device, allocation)));
                }
                _ => {}
            }
        }
    }
    Some(())
}

fn needs(state: &mut State, nodes: &[Node]) -> Vec<(ShareIndex, GraphMemory)> {
    let shares = 0..state.shares.len();
    let on_share = |share| {
        let steps = nodes.iter().filter_map(|node| match *node {
            Node::Free(address) => Some(GraphStep::Free { address }),
            Node::Allocation(device, Allocation { address, bytes, .. }) => {
                (share_on(state, device) == Some(share)).then_some(GraphStep::Allocate { address, bytes })
            }
        });
        Some((share, sizes::graph(steps))).filter(|(_, memory)| *memory != GraphMemory::default())
    };
    shares.filter_map(on_share).collect()
}

/// # Safety
/// After a success, `made` must point to the executable form of `graph`.
unsafe fn instantiate(made: *mut Handle, graph: Handle, call: impl FnOnce() -> Status) -> Status {
    let status = call();
    if status != SUCCESS {
        return status;
    }
    let mut nodes = Vec::new();
    // SAFETY: the driver has just accepted the graph.
    let executable = unsafe {
        outside_capture(|| memory_nodes(graph, &mut nodes));
        *made
    };
    let fits = with_state(|state| {
        let needs = needs(state, &nodes);
        if needs.is_empty() {
            return true;
        }
        pools::IN_USE.store(true, Ordering::Relaxed);
        let context = contexts::of_thread(state).map_or(NO_CONTEXT, |(handle, _)| handle);
        state.graphs.insert(executable, Executable { context, needs: needs.clone() });
        needs.iter().all(|(share, _)| {
            read(state, *share);
            state.has_room(*share, 0)
        })
    });
    if fits {
        return SUCCESS;
    }
    // SAFETY: the program does not get the graph, and it has never run.
    unsafe { cuGraphExecDestroy(executable) };
    OUT_OF_MEMORY
}

overrides! { CUDA:
    fn cuGraphInstantiate(made: *mut Handle, graph: Handle, node: *mut Handle, log: *mut c_char, size: usize) = |call| {
        instantiate(made, graph, call)
    };

    fn cuGraphInstantiate_v2(
        made: *mut Handle,
        graph: Handle,
        node: *mut Handle,
        log: *mut c_char,
        size: usize,
    ) = |call| instantiate(made, graph, call);

    fn cuGraphInstantiateWithFlags(made: *mut Handle, graph: Handle, flags: u64) = |call| instantiate(made, graph, call);

    fn cuGraphInstantiateWithParams(made: *mut Handle, graph: Handle, parameters: *mut c_void) = |call| {
        instantiate(made, graph, call)
    };

    fn cuGraphInstantiateWithParams_ptsz(made: *mut Handle, graph: Handle, parameters: *mut c_void) = |call| {
        instantiate(made, graph, call)
    };

    fn cuGraphExecDestroy(executable: Handle) = |call| {
        with_state(|state| state.graphs.remove(&executable));
        pools::recount(call())
    };

    fn cuDeviceGraphMemTrim(device: Device) = |call| pools::recount(call());
}
