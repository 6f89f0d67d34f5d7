//! Follows owner references up to a workload. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use kube::core::ObjectMeta;

use super::target::Workload;

/// Owner references can form a circle.
const MAX_DEPTH: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub api_version: String,
    pub kind: String,
}

/// An object of the namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub kind: Kind,
    pub name: String,
}

/// The owners of the objects of one kind, by name.
pub type Owned = BTreeMap<String, Vec<Reference>>;

/// The kinds that have been asked for, with `None` for one that cannot be listed.
#[derive(Default)]
pub struct Owners(pub BTreeMap<Kind, Option<Owned>>);

impl Reference {
    pub fn new(api_version: &str, kind: &str, name: &str) -> Reference {
        Reference { kind: Kind { api_version: api_version.into(), kind: kind.into() }, name: name.into() }
    }

    pub fn owners_of(metadata: &ObjectMeta) -> Vec<Reference> {
        let owners = metadata.owner_references.iter().flatten();
        owners.map(|owner| Reference::new(&owner.api_version, &owner.kind, &owner.name)).collect()
    }

    fn is(&self, workload: &Workload) -> bool {
        workload.is(&self.kind.api_version, &self.kind.kind, &self.name)
    }

    /// A Deployment names its ReplicaSets, and a CronJob its Jobs, by its own name and one more word.
    fn is_named_after(&self, workload: &Workload) -> bool {
        workload.built_in.is_some_and(|known| known.through == Some(&self.kind.kind))
            && self.name.rsplit_once('-').is_some_and(|(stem, _)| stem == workload.name)
    }
}

impl Owners {
    /// A kind that may lie between `starts` and the workload, and has not been asked for.
    pub fn next_kind(&self, starts: &[Reference], workload: &Workload) -> Option<Kind> {
        let may_lead_there = |reference: &&Reference| {
            !reference.is(workload) && workload.built_in.is_none_or(|known| known.through == Some(&reference.kind.kind))
        };
        let mut level = BTreeSet::from_iter(starts);
        for _ in 0..MAX_DEPTH {
            level.retain(may_lead_there);
            if let Some(unknown) = level.iter().find(|reference| !self.0.contains_key(&reference.kind)) {
                return Some(unknown.kind.clone());
            }
            level = level.iter().flat_map(|reference| self.of(reference)).collect();
        }
        None
    }

    fn of(&self, object: &Reference) -> &[Reference] {
        self.0.get(&object.kind).and_then(|owned| owned.as_ref()?.get(&object.name)).map_or(&[], Vec::as_slice)
    }

    /// Whether one of `starts` is the workload, or belongs to it.
    pub fn lead_to(&self, starts: &[Reference], workload: &Workload) -> bool {
        let is_unlisted = |reference: &Reference| matches!(self.0.get(&reference.kind), Some(None));
        let mut level = BTreeSet::from_iter(starts);
        for _ in 0..MAX_DEPTH {
            if level
                .iter()
                .any(|object| object.is(workload) || (is_unlisted(object) && object.is_named_after(workload)))
            {
                return true;
            }
            level = level.iter().flat_map(|reference| self.of(reference)).collect();
        }
        false
    }

    /// The kinds that could not be listed.
    pub fn unlisted(&self) -> Vec<&str> {
        self.0.iter().filter(|(_, owned)| owned.is_none()).map(|(kind, _)| kind.kind.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::why::target::tests::workload;

    #[test]
    fn owners_are_read_one_kind_at_a_time_until_the_workload_is_reached() {
        let job = [Reference::new("batch/v1", "Job", "set-workers-0")];
        let set = Reference::new("jobset.x-k8s.io/v1alpha2", "JobSet", "set");
        let mut owners = Owners::default();
        assert_eq!(owners.next_kind(&job, &workload("deployment/set")), None);
        assert_eq!(owners.next_kind(&job, &workload("jobset/set")), Some(job[0].kind.clone()));

        owners.0.insert(job[0].kind.clone(), Some([(job[0].name.clone(), vec![set.clone()])].into()));
        assert_eq!(owners.next_kind(&job, &workload("jobset/set")), None);
        assert_eq!(owners.next_kind(&job, &workload("trainjob/set")), Some(set.kind));
        assert!(owners.lead_to(&job, &workload("jobset/set")));
        assert!(!owners.lead_to(&job, &workload("jobset/other")));
    }

    #[test]
    fn names_stand_in_only_for_a_kind_that_cannot_be_listed() {
        let replicas = [Reference::new("apps/v1", "ReplicaSet", "web-big-5d8f7")];
        let mut owners = Owners([(replicas[0].kind.clone(), None)].into());
        assert!(owners.lead_to(&replicas, &workload("deploy/web-big")));
        assert!(!owners.lead_to(&replicas, &workload("deploy/web")));
        owners.0.insert(replicas[0].kind.clone(), Some(Owned::new()));
        assert!(!owners.lead_to(&replicas, &workload("deploy/web-big")));
    }

    #[test]
    fn a_circle_of_owners_ends() {
        let own = [Reference::new("a/v1", "Loop", "a")];
        let owners = Owners([(own[0].kind.clone(), Some([("a".into(), own.to_vec())].into()))].into());
        assert_eq!(owners.next_kind(&own, &workload("jobset/a")), None);
        assert!(!owners.lead_to(&own, &workload("jobset/a")));
    }
}
