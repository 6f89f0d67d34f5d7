//! The pods of each gang, and the sizes that PodGroups state.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use tessera_api::gang::{MAX_SIZE, Source};

use super::pod::{Member, PodInfo};
use crate::object::Key;

struct Succeeded {
    /// The UID of its controller.
    owner: Option<String>,
    /// In seconds.
    ended: i64,
}

#[derive(Default)]
pub struct Gang {
    /// The members that have not ended and are not being deleted.
    pub pods: BTreeSet<Key>,
    /// How many of those are bound.
    pub bound: usize,
    /// How many of those mark an eviction.
    marks: usize,
    succeeded: BTreeMap<Key, Succeeded>,
    /// When the oldest pod was created, of those that it has had since it last had none. In seconds.
    began: i64,
    /// Whether it has had all its pods on nodes since it last had none there.
    pub was_whole: bool,
}

#[derive(Default)]
pub struct Gangs {
    by_key: FxHashMap<Key, Gang>,
    /// The gangs that have an unbound member, or whose eviction has begun.
    pub unsettled: BTreeSet<Key>,
    /// By pod.
    succeeded_in: FxHashMap<Key, Key>,
    /// By gang, what its PodGroup states.
    sizes: FxHashMap<Key, usize>,
}

impl Gang {
    /// How many members have succeeded. A label may have named an earlier gang, whose pods had another owner or none,
    /// and had ended before this one began.
    pub fn succeeded_beside(&self, member: &Member) -> usize {
        let is_of_this_run = |pod: &Succeeded| {
            member.membership.source != Source::Label
                || (pod.owner.is_some() && pod.owner == member.owner)
                || pod.ended > self.began
        };
        self.succeeded.iter().filter(|(key, pod)| !self.pods.contains(key) && is_of_this_run(pod)).count()
    }

    pub fn is_being_evicted(&self) -> bool {
        self.marks > 0
    }
}

impl Gangs {
    pub fn get(&self, gang: &Key) -> Option<&Gang> {
        self.by_key.get(gang)
    }

    /// `None` while the PodGroup that states it is missing.
    pub fn size_for(&self, member: &Member) -> Option<usize> {
        member.membership.size.map(|size| size as usize).or_else(|| self.sizes.get(&member.gang).copied())
    }

    /// What the pod says of its gang, if that ties it to other pods. A gang of one pod does not.
    pub fn membership_of<'a>(&self, pod: &'a PodInfo) -> Option<&'a Member> {
        let member = pod.gang.as_deref()?;
        (self.size_for(member)? > 1 || member.membership.same.is_some()).then_some(member)
    }

    fn change(&mut self, key: &Key, change: impl FnOnce(&mut Gang)) {
        let gang = self.by_key.entry(key.clone()).or_default();
        change(gang);
        gang.was_whole &= gang.bound > 0;
        if gang.bound < gang.pods.len() || gang.is_being_evicted() {
            self.unsettled.insert(key.clone());
        } else {
            self.unsettled.remove(key);
        }
        if gang.pods.is_empty() && gang.succeeded.is_empty() {
            self.by_key.remove(key);
        }
    }

    /// Counts a pod in, as it is now. Its earlier state is counted out after that.
    pub fn add(&mut self, pod: &PodInfo) {
        let Some(member) = living(pod) else { return };
        self.change(&member.gang, |gang| {
            gang.began = if gang.pods.is_empty() { pod.created } else { gang.began.min(pod.created) };
            gang.pods.insert(pod.key().clone());
            if pod.node.is_some() {
                gang.bound += 1;
            }
            if member.marks_eviction {
                gang.marks += 1;
            }
        });
    }

    /// Counts out the state `old` of a pod, which is now `new`.
    pub fn remove(&mut self, old: &PodInfo, new: Option<&PodInfo>) {
        let Some(member) = living(old) else { return };
        let stays = new.and_then(living).is_some_and(|now| now.gang == member.gang);
        self.change(&member.gang, |gang| {
            if !stays {
                gang.pods.remove(old.key());
            }
            if old.node.is_some() {
                gang.bound -= 1;
            }
            if member.marks_eviction {
                gang.marks -= 1;
            }
        });
    }

    /// Notes if the pod's gang has all its pods on nodes.
    pub fn note_if_whole(&mut self, pod: &PodInfo) {
        if let Some(member) = &pod.gang
            && let Some(size) = self.size_for(member)
            && let Some(gang) = self.by_key.get_mut(&member.gang)
        {
            gang.was_whole |= gang.bound > 0 && gang.bound + gang.succeeded_beside(member) >= size;
        }
    }

    /// Stores or removes a pod that has succeeded at the second `ended`, and returns its gang.
    pub fn set_succeeded(&mut self, pod: &Key, member: Option<Member>, ended: i64) -> Option<Key> {
        if let Some(earlier) = self.succeeded_in.remove(pod) {
            self.change(&earlier, |gang| {
                gang.succeeded.remove(pod);
            });
        }
        let Member { gang: key, owner, .. } = member?;
        self.change(&key, |gang| {
            gang.succeeded.insert(pod.clone(), Succeeded { owner, ended });
        });
        self.succeeded_in.insert(pod.clone(), key.clone());
        Some(key)
    }

    /// Stores or removes a PodGroup's `minMember`, and returns whether that is news. One that is out of range lets each
    /// pod start alone.
    pub fn set_size(&mut self, gang: &Key, size: Option<i64>) -> bool {
        let size = size.map(|size| if (1..=MAX_SIZE.into()).contains(&size) { size as usize } else { 1 });
        let known = match size {
            Some(size) => self.sizes.insert(gang.clone(), size),
            None => self.sizes.remove(gang),
        };
        known != size
    }
}

/// What the pod says of its gang, unless it is being deleted.
fn living(pod: &PodInfo) -> Option<&Member> {
    if pod.deleting { None } else { pod.gang.as_deref() }
}
