//! Says what is in the way on a GPU that has enough free for a slice or a share, and still cannot take it.

use std::sync::Arc;

use tessera_api::device_id::{Part, Share};
use tessera_api::gpunode::Gpu;
use tessera_api::usage::{MAX_SHARES, Usage};

use super::verdict::matching;
use crate::Node;
use crate::offers::Offers;

fn in_words(gpu: &Gpu, slice: Part) -> String {
    let profile = gpu.profile_name(slice).unwrap_or("a slice");
    match slice {
        Part::Slice { start, .. } | Part::Static { start, .. } => format!("{profile} at {start}"),
        _ => profile.into(),
    }
}

/// Names the fewest of the slices in `held` whose end would free one of the placements in `wanted`.
fn slices_in_the_way(gpu: &Gpu, wanted: &[Part], held: &[Part]) -> Option<String> {
    let overlapping = |placement: &Part| {
        Vec::from_iter(held.iter().copied().filter(|&slice| !Usage::of(gpu, [slice]).admits(gpu, *placement)))
    };
    let mut ways: Vec<Vec<Part>> = wanted.iter().map(overlapping).collect();
    let fewest = ways.iter().map(Vec::len).min().filter(|&fewest| fewest > 0)?;
    ways.retain(|way| way.len() == fewest);
    for way in &mut ways {
        way.sort();
    }
    ways.sort();
    ways.dedup();
    let listed = |slices: &[Part]| Vec::from_iter(slices.iter().map(|&slice| in_words(gpu, slice))).join(" and ");
    Some(match (fewest, ways.len()) {
        (1, 1) => format!("has the slice {} in the way; ending it makes room", listed(&ways[0])),
        (1, 2) => format!("has the slices {} in the way; ending either makes room", listed(&ways.concat())),
        (1, _) => format!("has the slices {} in the way; ending any of them makes room", listed(&ways.concat())),
        _ => format!("has the slices {} in the way; ending all of them makes room", listed(&ways[0])),
    })
}

fn against_share(usage: &Usage, share: Share) -> Option<String> {
    if usage.shares > 0 && usage.strategy != share.strategy {
        Some(format!("is shared by {}, and the claim asks for {}", usage.strategy, share.strategy))
    } else if usage.share_compute + share.compute > 100 {
        let left = 100u32.saturating_sub(usage.share_compute);
        Some(format!("has {left}% of its compute left, and the claim asks for {}%", share.compute))
    } else if usage.shares >= MAX_SHARES {
        Some(format!("has {MAX_SHARES} shares, which is the most"))
    } else {
        None
    }
}

fn on_gpu(gpu: &Gpu, usage: &Usage, wanted: &[Part], held: &[Part]) -> Option<String> {
    match *wanted.first()? {
        Part::Slice { .. } if usage.slices != 0 => {
            slices_in_the_way(gpu, wanted, held).or(Some("has no free MIG placement for it".into()))
        }
        Part::Share(share) if usage.shares > 0 => against_share(usage, share),
        _ if usage.slices != 0 => Some("is cut into MIG slices".into()),
        _ if usage.shares > 0 => Some(format!("is shared by {}", usage.strategy)),
        _ if usage.vgpus != 0 => Some("has vGPUs of another size".into()),
        _ => None,
    }
}

/// What keeps the first request that has no room on the GPU at `position` off it.
fn on_position(node: &Node, position: usize, offers: &[Arc<Offers>], held: &[(usize, Part)]) -> Option<String> {
    if node.saved & 1 << position != 0 {
        return Some(format!("GPU {position} is being saved for another pod"));
    }
    let gpu = &node.gpus()[position];
    let usage = &node.usage[position];
    let held = Vec::from_iter(held.iter().filter(|(on, _)| *on == position).map(|(_, part)| *part));
    for request in offers.iter().flat_map(|offers| &offers.choices) {
        let candidates = request.iter().flat_map(|choices| &choices.candidates);
        let wanted = Vec::from_iter(candidates.filter(|found| found.gpu == position).map(|found| found.part));
        let has_room = wanted.iter().any(|&part| usage.admits(gpu, part));
        if !has_room && let Some(cause) = on_gpu(gpu, usage, &wanted, &held) {
            return Some(format!("GPU {position} {cause}"));
        }
    }
    None
}

/// What is in the way on the node's emptiest GPU. `held` lists what is taken on the node, by the GPU's position.
pub fn in_the_way(node: &Node, offers: &[Arc<Offers>], held: &[(usize, Part)]) -> String {
    let healthy = matching(offers) & node.hardware.healthy;
    let cause = node.emptiest_of(healthy).and_then(|position| on_position(node, position, offers, held));
    cause.unwrap_or("what is free cannot meet all requests and constraints at once".into())
}
