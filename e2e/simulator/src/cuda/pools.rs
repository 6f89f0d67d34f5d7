//! Memory pools. A pool grows in steps, and gives back what lies beyond its threshold only when the program waits.

use anyhow::{Result, bail};

use super::driver::{Driver, Handle, Kind, Object, in_blocks};
use super::memory::{self, Properties};
use super::{Failure, graphs};
use crate::nvml::pointers::{In, Out};

const STEP: u64 = 32 << 20;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const USED: u32 = 7;

fn create(driver: &mut Driver, device: usize, is_default: bool) -> Result<Handle> {
    driver.make(Object { kind: Kind::Pool { used: 0, threshold: 0, is_default }, device, context: None, bytes: 0 }, 0)
}

fn default_of(driver: &mut Driver, device: usize) -> Result<Handle> {
    let known = driver.find(device, |kind| matches!(kind, Kind::Pool { is_default: true, .. }));
    known.map_or_else(|| create(driver, device, true), Ok)
}

fn used_of(driver: &mut Driver, pool: Handle) -> Result<&mut u64> {
    match &mut driver.get(pool)?.kind {
        Kind::Pool { used, .. } => Ok(used),
        _ => bail!(Failure::InvalidValue),
    }
}

fn allocate(driver: &mut Driver, bytes: u64, pool: Option<Handle>, stream: Handle) -> Result<Handle> {
    let span = in_blocks(bytes)?;
    if let Some(&graph) = driver.captures.get(&stream) {
        return graphs::add_allocation(driver, graph, bytes);
    }
    let (_, device) = driver.current()?;
    let pool = pool.map_or_else(|| default_of(driver, device), Ok)?;
    let used = *used_of(driver, pool)? + bytes;
    if used > driver.get(pool)?.bytes {
        driver.resize(pool, used.next_multiple_of(STEP))?;
    }
    *used_of(driver, pool)? = used;
    driver.make(Object { kind: Kind::FromPool { pool, bytes }, device, context: None, bytes: 0 }, span)
}

fn free(driver: &mut Driver, address: Handle, stream: Handle) -> Result<()> {
    match driver.captures.get(&stream) {
        Some(&graph) => graphs::add_node(driver, graph, Kind::FreeNode { address }).map(drop),
        None => memory::free(driver, address),
    }
}

fn trim(driver: &mut Driver, pool: Handle, keep: u64) -> Result<()> {
    let reserved = driver.get(pool)?.bytes;
    let needed = keep.min(reserved).max(*used_of(driver, pool)?);
    driver.resize(pool, needed.next_multiple_of(STEP))
}

pub fn release_beyond_thresholds(driver: &mut Driver) -> Result<()> {
    for (pool, object) in driver.objects.clone() {
        if let Kind::Pool { threshold, .. } = object.kind {
            trim(driver, pool, threshold)?;
        }
    }
    Ok(())
}

export!(driver;
    fn cuDeviceGetMemPool(out: Out<Handle>, ordinal: i32) {
        Ok(out.put(default_of(driver, driver.device(ordinal)?)?)?)
    }

    fn cuMemPoolCreate(out: Out<Handle>, properties: In<Properties>) {
        Ok(out.put(create(driver, driver.device(properties.get()?.device)?, false)?)?)
    }

    fn cuMemPoolDestroy(pool: Handle) {
        driver.destroy(pool)
    }

    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: Out<u64>) {
        graphs::forbid_in_capture(driver)?;
        match attribute {
            RESERVED => Ok(out.put(driver.get(pool)?.bytes)?),
            USED => Ok(out.put(*used_of(driver, pool)?)?),
            _ => bail!(Failure::InvalidValue),
        }
    }

    fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: In<u64>) {
        match &mut driver.get(pool)?.kind {
            Kind::Pool { threshold, .. } if attribute == RELEASE_THRESHOLD => *threshold = value.get()?,
            _ => bail!(Failure::InvalidValue),
        }
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: Handle, keep: u64) {
        trim(driver, pool, keep)
    }

    fn cuMemAllocAsync(out: Out<Handle>, bytes: u64, stream: Handle) {
        Ok(out.put(allocate(driver, bytes, None, stream)?)?)
    }

    fn cuMemAllocAsync_ptsz(out: Out<Handle>, bytes: u64, stream: Handle) {
        Ok(out.put(allocate(driver, bytes, None, stream)?)?)
    }

    fn cuMemAllocFromPoolAsync(out: Out<Handle>, bytes: u64, pool: Handle, stream: Handle) {
        Ok(out.put(allocate(driver, bytes, Some(pool), stream)?)?)
    }

    fn cuMemFreeAsync(address: Handle, stream: Handle) {
        free(driver, address, stream)
    }

    fn cuMemFreeAsync_ptsz(address: Handle, stream: Handle) {
        free(driver, address, stream)
    }
);
