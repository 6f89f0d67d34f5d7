//! Where MIG slices lie on their GPU.

use tessera_api::device_id::Part;
use tessera_api::gpunode::Gpu;

/// What has become of one compute slice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column {
    /// With the position of the allocation in its GPU's list.
    Piece(usize),
    Free,
    /// An instance has its memory and does not use it.
    Stranded,
}

/// The first compute slice that a part uses, and how many.
fn compute_span(gpu: &Gpu, part: Part) -> Option<(u32, u32)> {
    match part {
        Part::Slice { start, .. } => Some((start, gpu.profile_of(part)?.compute_slices)),
        Part::Static { profile, start, compute } => {
            let mut instances = gpu.mig.as_ref()?.instances.iter();
            let devices =
                &instances.find(|instance| instance.profile_id == profile && instance.start == start)?.devices;
            let position = devices.iter().position(|device| device.id == compute)?;
            let before: u32 = devices[..position].iter().map(|device| device.compute_slices).sum();
            Some((start + before, devices[position].compute_slices))
        }
        _ => None,
    }
}

/// One column for each compute slice. `None` unless there are parts and all are MIG slices.
pub fn columns(gpu: &Gpu, parts: &[Part]) -> Option<Vec<Column>> {
    if parts.is_empty() {
        return None;
    }
    let mut columns = vec![Column::Free; gpu.mig.as_ref()?.compute_slices() as usize];
    let mut fill = |start: u32, length: u32, with: Column| {
        for column in columns.iter_mut().skip(start as usize).take(length as usize) {
            *column = with;
        }
    };
    for &part in parts {
        let (Part::Slice { start, .. } | Part::Static { start, .. }) = part else { return None };
        let profile = gpu.profile_of(part)?;
        let unused = profile.memory_slices.saturating_sub(profile.compute_slices);
        fill(start.saturating_add(profile.compute_slices), unused, Column::Stranded);
    }
    for (position, &part) in parts.iter().enumerate() {
        let (start, length) = compute_span(gpu, part)?;
        fill(start, length, Column::Piece(position));
    }
    Some(columns)
}
