//! Plain, pitched, managed and virtual memory, and arrays.

use anyhow::{Result, bail, ensure};

use super::Failure;
use super::driver::{BLOCK, Driver, Handle, Kind, Object, in_blocks};
use crate::nvml::pointers::{In, Out};
use crate::processes;

/// A small allocation gets this much of a block.
const PIECE: u64 = BLOCK / 8;

/// The extents of an array's tile, in elements.
const TILE: [u64; 3] = [64, 128, 1];

/// How a `CUmemAllocationProp` and a `CUmemPoolProps` start.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    pub kind: u32,
    pub handle_types: u32,
    pub location_kind: u32,
    pub device: i32,
}

/// A `CUDA_ARRAY3D_DESCRIPTOR` of floats.
#[derive(Clone, Copy)]
#[repr(C)]
struct Array {
    extents: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

/// A `CUDA_ARRAY_DESCRIPTOR` of floats.
#[derive(Clone, Copy)]
#[repr(C)]
struct FlatArray {
    extents: [u64; 2],
    format: u32,
    channels: u32,
}

fn make_plain(driver: &mut Driver, bytes: u64, span: u64) -> Result<Handle> {
    let (context, device) = driver.current()?;
    driver.make(Object { kind: Kind::Plain, device, context: Some(context), bytes }, span)
}

fn allocate(driver: &mut Driver, bytes: u64) -> Result<Handle> {
    let rounded = in_blocks(bytes)?;
    if bytes > PIECE {
        return make_plain(driver, rounded, rounded);
    }
    let (context, device) = driver.current()?;
    let block = match driver.find(device, |kind| matches!(kind, Kind::Block { made, .. } if made * PIECE < BLOCK)) {
        Some(block) => block,
        None => {
            let kind = Kind::Block { made: 0, live: 0 };
            driver.make(Object { kind, device, context: Some(context), bytes: BLOCK }, BLOCK)?
        }
    };
    let Kind::Block { made, live } = &mut driver.get(block)?.kind else { bail!("a block has changed its kind") };
    *made += 1;
    *live += 1;
    Ok(block + (*made - 1) * PIECE)
}

pub fn free(driver: &mut Driver, address: Handle) -> Result<()> {
    let block = address - address % BLOCK;
    match &mut driver.get(block)?.kind {
        Kind::Block { live: live @ 2.., .. } => *live -= 1,
        Kind::Block { .. } => driver.destroy(block)?,
        Kind::Plain if address == block => driver.destroy(block)?,
        &mut Kind::FromPool { pool, bytes } => {
            if let Kind::Pool { used, .. } = &mut driver.get(pool)?.kind {
                *used -= bytes;
            }
            driver.destroy(block)?;
        }
        _ => bail!(Failure::InvalidValue),
    }
    Ok(())
}

/// An array is padded to whole tiles.
fn make_array(driver: &mut Driver, extents: &[u64], channels: u32, levels: u32) -> Result<Handle> {
    let on_level = |level: u32| {
        let padded = |(axis, extent): (usize, &u64)| (extent >> level).max(1).next_multiple_of(TILE[axis]);
        extents.iter().enumerate().map(padded).fold(4 * u64::from(channels), u64::saturating_mul)
    };
    let bytes = (0..levels.min(32)).map(on_level).fold(0, u64::saturating_add);
    make_plain(driver, in_blocks(bytes)?, 0)
}

fn release(driver: &mut Driver, memory: Handle) -> Result<()> {
    match &mut driver.get(memory)?.kind {
        Kind::Physical { references: 1 } => driver.destroy(memory)?,
        Kind::Physical { references } => *references -= 1,
        _ => bail!(Failure::InvalidValue),
    }
    Ok(())
}

export!(driver;
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let (_, device) = driver.current()?;
        let running = processes::list(driver.machine.kernel())?;
        let on_device = processes::room(&*driver.machine.snapshot()?, &running, &driver.devices[device]);
        let limit = driver.presences.get(&device).and_then(|presence| presence.limit).unwrap_or(u64::MAX);
        free.put(on_device.min(limit.saturating_sub(driver.held(device))))?;
        let (_, memory) = driver.describe(device)?;
        Ok(total.put(memory)?)
    }

    fn cuMemAlloc_v2(out: Out<Handle>, bytes: u64) {
        Ok(out.put(allocate(driver, bytes)?)?)
    }

    fn cuMemAllocPitch_v2(out: Out<Handle>, pitch: Out<u64>, row_bytes: u64, rows: u64, _element_bytes: u32) {
        let row_bytes = row_bytes.next_multiple_of(512);
        pitch.put(row_bytes)?;
        Ok(out.put(allocate(driver, row_bytes.saturating_mul(rows))?)?)
    }

    fn cuMemAllocManaged(out: Out<Handle>, bytes: u64, _flags: u32) {
        driver.has_managed_memory = true;
        Ok(out.put(make_plain(driver, 0, in_blocks(bytes)?)?)?)
    }

    fn cuMemFree_v2(address: Handle) {
        free(driver, address)
    }

    fn cuArrayCreate_v2(out: Out<Handle>, shape: In<FlatArray>) {
        let shape = shape.get()?;
        Ok(out.put(make_array(driver, &shape.extents, shape.channels, 1)?)?)
    }

    fn cuArray3DCreate_v2(out: Out<Handle>, shape: In<Array>) {
        let shape = shape.get()?;
        Ok(out.put(make_array(driver, &shape.extents, shape.channels, 1)?)?)
    }

    fn cuMipmappedArrayCreate(out: Out<Handle>, shape: In<Array>, levels: u32) {
        let shape = shape.get()?;
        Ok(out.put(make_array(driver, &shape.extents, shape.channels, levels)?)?)
    }

    fn cuArrayDestroy(array: Handle) {
        driver.destroy(array)
    }

    fn cuMipmappedArrayDestroy(array: Handle) {
        driver.destroy(array)
    }

    fn cuMemCreate(out: Out<Handle>, bytes: u64, properties: In<Properties>, _flags: u64) {
        ensure!(in_blocks(bytes)? == bytes, Failure::InvalidValue);
        let device = driver.device(properties.get()?.device)?;
        Ok(out.put(driver.make(Object { kind: Kind::Physical { references: 1 }, device, context: None, bytes }, 0)?)?)
    }

    fn cuMemRelease(memory: Handle) {
        release(driver, memory)
    }

    fn cuMemAddressReserve(out: Out<Handle>, bytes: u64, _alignment: u64, _hint: Handle, _flags: u64) {
        Ok(out.put(driver.addresses(in_blocks(bytes)?))?)
    }

    fn cuMemMap(address: Handle, bytes: u64, _offset: u64, memory: Handle, _flags: u64) {
        let Object { kind: Kind::Physical { references }, device, .. } = driver.get(memory)? else {
            bail!(Failure::InvalidValue)
        };
        *references += 1;
        let mapping = Object { kind: Kind::Mapping { of: memory, bytes }, device: *device, context: None, bytes: 0 };
        driver.objects.insert(address, mapping);
        Ok(())
    }

    fn cuMemUnmap(address: Handle, bytes: u64) {
        let mut next = address;
        while next < address + bytes {
            let Kind::Mapping { of, bytes } = driver.get(next)?.kind else { bail!(Failure::InvalidValue) };
            driver.destroy(next)?;
            release(driver, of)?;
            next += bytes;
        }
        Ok(())
    }
);
