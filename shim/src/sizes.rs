//! What things take on a GPU, as far as a call's arguments tell. Measuring corrects the rest.

use alloc::collections::BTreeMap;

/// The driver hands out memory in blocks of this size.
pub const BLOCK: u64 = 2 << 20;
/// Allocations up to this size share blocks.
pub const SMALL: u64 = BLOCK / 2;
/// What the rows of pitched memory and of arrays are rounded up to.
const ROW: u64 = 512;

const LAYERED: u32 = 0x01;
const CUBEMAP: u32 = 0x04;
/// `SPARSE` and `DEFERRED_MAPPING`. Such an array gets its memory from `cuMemCreate`.
const WITHOUT_MEMORY: u32 = 0x40 | 0x80;

/// A `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Array {
    pub width: u64,
    pub height: u64,
    pub depth: u64,
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

/// A node of a graph that allocates or frees.
pub enum GraphStep {
    Allocate { address: u64, bytes: u64 },
    Free { address: u64 },
}

/// What a graph allocates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GraphMemory {
    /// What is left when it has run.
    pub kept: u64,
    /// The most beyond that, while it runs. The next graph can use this again.
    pub passing: u64,
}

fn rounded_up(bytes: u64, unit: u64) -> u64 {
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

pub fn in_blocks(bytes: u64) -> u64 {
    rounded_up(bytes, BLOCK)
}

pub fn pitched(row_bytes: u64, rows: u64) -> u64 {
    rounded_up(row_bytes, ROW).saturating_mul(rows)
}

/// A context keeps a stack and other room for every thread that the GPU can run.
pub fn context(multiprocessors: u64, threads_on_each: u64) -> u64 {
    in_blocks(multiprocessors * threads_on_each * 2048)
}

/// `format` is a `CUarray_format`.
fn bits_of_element(format: u32, channels: u32) -> u64 {
    let channels = u64::from(channels);
    match format {
        0x01 | 0x08 => 8 * channels,
        0x02 | 0x09 | 0x10 => 16 * channels,
        0x03 | 0x0a | 0x20 => 32 * channels,
        0xc0..=0xc2 | 0xc6..=0xc8 => 8 * channels,
        0xc3..=0xc5 | 0xc9..=0xcb => 16 * channels,
        // Compressed blocks.
        0x91 | 0x92 | 0x97 | 0x98 => 4,
        0x93..=0x9e => 8,
        // Video formats have from 12 to 64.
        _ => 32,
    }
}

/// With `levels` of mipmaps, each half as large as the one before.
pub fn array(shape: Array, levels: u32) -> u64 {
    if shape.flags & WITHOUT_MEMORY != 0 {
        return 0;
    }
    let bits = bits_of_element(shape.format, shape.channels);
    let of_level = |level: u32| {
        let halved = |extent: u64| (extent >> level).max(1);
        let depth = if shape.flags & (LAYERED | CUBEMAP) != 0 { shape.depth.max(1) } else { halved(shape.depth) };
        pitched(halved(shape.width).saturating_mul(bits) / 8, halved(shape.height).saturating_mul(depth))
    };
    let most_levels = u64::BITS - shape.width.max(shape.height).max(shape.depth).leading_zeros();
    (0..levels.min(most_levels).max(1)).map(of_level).fold(0, u64::saturating_add)
}

/// `steps` are in the order in which the nodes were added.
pub fn graph(steps: impl IntoIterator<Item = GraphStep>) -> GraphMemory {
    let mut live = BTreeMap::new();
    let mut now: u64 = 0;
    let mut peak = 0;
    for step in steps {
        match step {
            GraphStep::Allocate { address, bytes } => {
                live.insert(address, bytes);
                now = now.saturating_add(bytes);
                peak = peak.max(now);
            }
            GraphStep::Free { address } => now = now.saturating_sub(live.remove(&address).unwrap_or(0)),
        }
    }
    GraphMemory { kept: now, passing: peak - now }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOATS: Array = Array { width: 1024, height: 1024, depth: 0, format: 0x20, channels: 4, flags: 0 };

    #[test]
    fn an_array_is_its_elements_on_every_level() {
        assert_eq!(array(FLOATS, 1), 16 << 20);
        assert_eq!(array(FLOATS, 2), 20 << 20);
        assert_eq!(array(FLOATS, u32::MAX), array(FLOATS, 11));
        assert_eq!(array(Array { depth: 8, ..FLOATS }, 2), (128 + 16) << 20);
        assert_eq!(array(Array { depth: 8, flags: LAYERED, ..FLOATS }, 2), (128 + 32) << 20);
        assert_eq!(array(Array { flags: 0x40, ..FLOATS }, 1), 0);
    }

    #[test]
    fn no_size_wraps_around() {
        let huge = Array { width: u64::MAX, height: u64::MAX, depth: 2, ..FLOATS };
        assert_eq!([in_blocks(u64::MAX - 1), pitched(1 << 40, 1 << 40), array(huge, 64)], [u64::MAX; 3]);
    }

    #[test]
    fn a_graph_reuses_what_it_frees() {
        let allocate = |address, bytes| GraphStep::Allocate { address, bytes };
        let free = |address| GraphStep::Free { address };
        let steps = [allocate(1, 10), allocate(2, 50), free(2), allocate(2, 40), free(2), free(9)];
        assert_eq!(graph(steps), GraphMemory { kept: 10, passing: 50 });
    }
}
