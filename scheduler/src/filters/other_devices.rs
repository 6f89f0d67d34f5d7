//! DynamicResources, for a pod's claims on other drivers. kube-scheduler allocates those, so all that is asked here is
//! whether a node has enough matching devices free. Counters and consumable capacity are not added up.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Block, Context};
use crate::cache::claims::{ForeignDevice, Spec};
use crate::cache::nodes::NodeInfo;
use crate::object::Key;
use crate::snapshot::matcher::{Candidate, Matcher, Matches};

/// Past this many steps a node is taken to have the devices, and kube-scheduler has the last word.
const MAX_STEPS: u32 = 2_000;

type Claim<'a> = (&'a Key, &'a Matches);

pub struct OtherDevices<'a> {
    context: Context<'a>,
    claims: Vec<Claim<'a>>,
    /// What kube-scheduler is about to give to pods that Tessera has allocated.
    expected: FxHashSet<&'a ForeignDevice>,
}

/// Looks for devices for some claims on one node.
struct Search<'a, 'b> {
    claims: &'b [Claim<'a>],
    /// For each claim.
    candidates: Vec<Vec<&'a Candidate>>,
    is_taken: &'b dyn Fn(&ForeignDevice) -> bool,
    /// With the position of its claim.
    picks: Vec<(usize, &'a Candidate)>,
    steps: u32,
}

/// Whether two devices of one claim have equal values for each constraint, or different ones where that is `distinct`.
fn meet_constraints(distinct: &[bool], candidate: &Candidate, other: &Candidate) -> bool {
    let values = candidate.values.iter().zip(&other.values);
    distinct.iter().zip(values).all(|(must_differ, values)| match values {
        (Some(own), Some(others)) if *must_differ => own != others,
        (Some(own), Some(others)) => own == others,
        _ => true,
    })
}

impl<'a> Search<'a, '_> {
    /// Whether a claim can have this device beside those that have been picked.
    fn allows(&self, claim: usize, candidate: &Candidate) -> bool {
        let goes_with = |&(others_claim, other): &(usize, &Candidate)| {
            let is_same_claim = others_claim == claim;
            let is_same_request = is_same_claim && other.request == candidate.request;
            if other.device == candidate.device && (candidate.is_exclusive || is_same_request) {
                return false;
            }
            !is_same_claim || meet_constraints(&self.claims[claim].1.distinct, candidate, other)
        };
        let is_taken = candidate.is_exclusive && (self.is_taken)(&candidate.device);
        !candidate.is_tainted && !is_taken && self.picks.iter().all(goes_with)
    }

    /// Meets this request of this claim, and all that follow.
    fn meet(&mut self, claim: usize, request: usize) -> bool {
        let Some((_, matches)) = self.claims.get(claim) else { return true };
        let Some(counts) = matches.counts.get(request) else { return self.meet(claim + 1, 0) };
        counts.iter().enumerate().any(|(alternative, count)| {
            let suits = |candidate: &&Candidate| candidate.request == request && candidate.alternative == alternative;
            let open = Vec::from_iter(self.candidates[claim].iter().copied().filter(suits));
            self.take(claim, request, &open, count.unwrap_or(open.len().max(1)))
        })
    }

    /// Picks `count` of the `open` devices for this request, and meets all requests that follow.
    fn take(&mut self, claim: usize, request: usize, open: &[&'a Candidate], count: usize) -> bool {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return true;
        }
        if count == 0 {
            return self.meet(claim, request + 1);
        }
        for (position, candidate) in open.iter().enumerate().take((open.len() + 1).saturating_sub(count)) {
            if self.allows(claim, candidate) {
                self.picks.push((claim, candidate));
                if self.take(claim, request, &open[position + 1..], count - 1) {
                    return true;
                }
                self.picks.pop();
            }
        }
        false
    }
}

fn find<'a>(
    context: Context<'a>,
    claims: &[Claim<'a>],
    node: &NodeInfo,
    is_taken: &dyn Fn(&ForeignDevice) -> bool,
) -> Option<Vec<&'a ForeignDevice>> {
    let slices = context.cache.foreign_slices.near(&node.name);
    let candidates = claims.iter().map(|(_, matches)| matches.candidates(&slices, node)).collect();
    let mut search = Search { claims, candidates, is_taken, picks: Vec::new(), steps: 0 };
    search.meet(0, 0).then(|| search.picks.iter().map(|(_, candidate)| &candidate.device).collect())
}

impl<'a> OtherDevices<'a> {
    /// `matcher` must have been prepared for the claims. Those that it cannot judge are left out.
    pub fn new(context: Context<'a>, claims: &'a [(Key, Arc<Spec>)], matcher: &'a Matcher) -> OtherDevices<'a> {
        let claims = claims.iter().filter_map(|(key, spec)| Some((key, matcher.get(spec)?))).collect();
        let mut devices = OtherDevices { context, claims, expected: FxHashSet::default() };
        if devices.claims.is_empty() {
            return devices;
        }
        let mut seen: FxHashSet<&Key> = devices.claims.iter().map(|(key, _)| *key).collect();
        for placed in context.pods.unbound() {
            let unallocated = |key: &'a Key| {
                let claim = context.cache.claims.get(key).filter(|claim| claim.reach.is_none())?;
                Some((key, matcher.get(&claim.spec)?))
            };
            let mut claims = Vec::new();
            for (key, matches) in placed.pod.claims.iter().filter_map(unallocated) {
                let is_new = seen.insert(key);
                if is_new {
                    claims.push((key, matches));
                }
            }
            if let Some(node) = context.cache.nodes.get(&placed.node)
                && !claims.is_empty()
                && let Some(picks) = find(context, &claims, node, &|device| devices.is_taken(device))
            {
                devices.expected.extend(picks);
            }
        }
        devices
    }

    fn is_taken(&self, device: &ForeignDevice) -> bool {
        let Context { cache, pods, .. } = self.context;
        let mut holders = cache.claims.foreign_holders.get(device).filter_map(|key| cache.claims.get(key));
        self.expected.contains(device) || holders.any(|claim| !pods.freed_claims.contains(&claim.version.uid))
    }

    pub fn check(&self, node: &NodeInfo) -> Result<(), Block<'a>> {
        let Some(&(first, _)) = self.claims.first() else { return Ok(()) };
        let fits = |claims: &[Claim<'a>], is_taken: &dyn Fn(&ForeignDevice) -> bool| {
            find(self.context, claims, node, is_taken).is_some()
        };
        if fits(&self.claims, &|device| self.is_taken(device)) {
            return Ok(());
        }
        let is_unmet = |claim: &&Claim<'a>| !fits(&[**claim], &|device| self.is_taken(device));
        let claim = self.claims.iter().find(is_unmet).map_or(first, |(key, _)| key);
        Err(if fits(&self.claims, &|_| false) {
            Block::OtherDevicesBusy(claim)
        } else {
            Block::OtherDevicesMissing(claim)
        })
    }
}
