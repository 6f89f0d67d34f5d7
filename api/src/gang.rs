//! Which gang a pod belongs to. A gang is a set of pods that start together or not at all.
//!
//! Tessera's own keys come first. Those of other projects are read as their projects mean them, and where such a
//! project makes a group's pods one after another, the group is no gang.

mod pod_groups;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

pub use self::pod_groups::{CoschedulingPodGroup, CoschedulingSpec, VolcanoPodGroup, VolcanoSpec};
use crate::config::{ConfigError, quoted};
use crate::names::{ANNOTATION_GANG_SIZE, ANNOTATION_SAME, LABEL_GANG};

/// The most pods that can be made to start together.
pub const MAX_SIZE: u32 = 4_096;

const KUEUE_NAME: &str = "kueue.x-k8s.io/pod-group-name";
const KUEUE_SIZE: &str = "kueue.x-k8s.io/pod-group-total-count";
/// With this, Kueue admits a group as soon as it has its first pod.
const KUEUE_ONE_BY_ONE: &str = "kueue.x-k8s.io/pod-group-fast-admission";
const COSCHEDULING_NAME: &str = "scheduling.x-k8s.io/pod-group";
const VOLCANO_NAME: &str = "scheduling.k8s.io/group-name";
const LEADER_WORKER_KEY: &str = "leaderworkerset.sigs.k8s.io/group-key";
const LEADER_WORKER_NAME: &str = "leaderworkerset.sigs.k8s.io/name";
const LEADER_WORKER_SIZE: &str = "leaderworkerset.sigs.k8s.io/size";

/// What names a gang. Gangs from different sources never mix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    Label,
    Owner,
    Kueue,
    Coscheduling,
    Volcano,
    LeaderWorkerSet,
}

/// What one pod says of its gang.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Membership {
    pub source: Source,
    /// Tells the gang from the others of its source and namespace.
    pub id: String,
    /// For people.
    pub name: String,
    /// `None` if it stands in the PodGroup that `id` names.
    pub size: Option<u32>,
    /// A node label whose value all members must share.
    pub same: Option<String>,
}

/// Reads a gang's size. The error says what is wrong, and the fix.
pub fn parse_size(text: &str) -> Result<u32, String> {
    match text.trim().parse() {
        Ok(size @ 1..=MAX_SIZE) => Ok(size),
        _ => Err(format!("{} is not a gang's size; use a number of pods from 1 to {MAX_SIZE}", quoted(text))),
    }
}

/// Reads the key of a node label. The error says what is wrong, and the fix.
pub fn parse_label_key(text: &str) -> Result<&str, String> {
    let key = text.trim();
    let is_word = |word: &str, most: usize, marks: &str| {
        word.len() <= most
            && word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.ends_with(|last: char| last.is_ascii_alphanumeric())
            && word.chars().all(|character| character.is_ascii_alphanumeric() || marks.contains(character))
    };
    let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
    if is_word(prefix, 253, "-.") && prefix == prefix.to_ascii_lowercase() && is_word(name, 63, "-_.") {
        Ok(key)
    } else {
        Err(format!("{} is not the key of a label; name one, such as topology.kubernetes.io/zone", quoted(text)))
    }
}

/// The owner that made the pod.
pub fn controller_of(pod: &ObjectMeta) -> Option<&OwnerReference> {
    pod.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

fn value<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    map.as_ref()?.get(key).map(String::as_str).filter(|text| !text.is_empty())
}

impl Membership {
    fn new(source: Source, name: &str, size: Option<u32>) -> Membership {
        Membership { source, id: name.into(), name: name.into(), size, same: None }
    }

    fn by_own_keys(pod: &ObjectMeta, size: &str) -> Result<Membership, String> {
        let size = Some(parse_size(size)?);
        match (value(&pod.labels, LABEL_GANG), controller_of(pod)) {
            (Some(name), _) => Ok(Membership::new(Source::Label, name, size)),
            (None, Some(owner)) => {
                Ok(Membership { id: owner.uid.clone(), ..Membership::new(Source::Owner, &owner.name, size) })
            }
            (None, None) => {
                Err(format!("the pod has no owner to name its gang; give each member the same label {LABEL_GANG}"))
            }
        }
    }

    /// A size that Tessera cannot use makes no gang, so that such a pod runs as it would without Tessera.
    fn by_other_keys(pod: &ObjectMeta, reads_leader_worker_sets: bool) -> Option<Membership> {
        let labels = &pod.labels;
        let annotations = &pod.annotations;
        let size_in = |key| parse_size(value(annotations, key)?).ok();
        if let Some(id) = value(labels, LEADER_WORKER_KEY) {
            if !reads_leader_worker_sets {
                return None;
            }
            let name = value(labels, LEADER_WORKER_NAME).unwrap_or(id);
            let group = Membership::new(Source::LeaderWorkerSet, name, Some(size_in(LEADER_WORKER_SIZE)?));
            return Some(Membership { id: id.into(), ..group });
        }
        if let Some(name) = value(labels, KUEUE_NAME).or(value(annotations, KUEUE_NAME)) {
            if value(annotations, KUEUE_ONE_BY_ONE) == Some("true") {
                return None;
            }
            return Some(Membership::new(Source::Kueue, name, Some(size_in(KUEUE_SIZE)?)));
        }
        if let Some(name) = value(labels, COSCHEDULING_NAME) {
            return Some(Membership::new(Source::Coscheduling, name, None));
        }
        value(annotations, VOLCANO_NAME).map(|name| Membership::new(Source::Volcano, name, None))
    }

    /// `None` for a pod that is in no gang.
    pub fn of(pod: &ObjectMeta, reads_leader_worker_sets: bool) -> Result<Option<Membership>, ConfigError> {
        let membership = match pod.annotations.as_ref().and_then(|annotations| annotations.get(ANNOTATION_GANG_SIZE)) {
            Some(size) => Membership::by_own_keys(pod, size)
                .map_err(|problem| ConfigError::of_annotation(ANNOTATION_GANG_SIZE, problem))?,
            None => match Membership::by_other_keys(pod, reads_leader_worker_sets) {
                Some(membership) => membership,
                None => return Ok(None),
            },
        };
        let same = value(&pod.annotations, ANNOTATION_SAME).map(parse_label_key).transpose();
        let same = same.map_err(|problem| ConfigError::of_annotation(ANNOTATION_SAME, problem))?;
        Ok(Some(Membership { same: same.map(String::from), ..membership }))
    }

    /// Whether the pod asks Tessera for the gang, rather than another project.
    pub fn is_by_own_keys(&self) -> bool {
        matches!(self.source, Source::Label | Source::Owner)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(
        labels: Value,
        annotations: Value,
        reads_leader_worker_sets: bool,
    ) -> Option<(Source, String, Option<u32>)> {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "1", "controller": true});
        let pod = json!({"labels": labels, "annotations": annotations, "ownerReferences": [owner]});
        let membership = Membership::of(&serde_json::from_value(pod).unwrap(), reads_leader_worker_sets).unwrap()?;
        Some((membership.source, membership.id, membership.size))
    }

    #[test]
    fn each_projects_keys_name_a_gang() {
        for (labels, annotations, source, id, size) in [
            (json!({}), json!({ANNOTATION_GANG_SIZE: " 4\n"}), Source::Owner, "1", Some(4)),
            (
                json!({LABEL_GANG: "g", KUEUE_NAME: "k"}),
                json!({ANNOTATION_GANG_SIZE: "4"}),
                Source::Label,
                "g",
                Some(4),
            ),
            (json!({KUEUE_NAME: "k"}), json!({KUEUE_SIZE: "3"}), Source::Kueue, "k", Some(3)),
            (json!({}), json!({KUEUE_NAME: "k", KUEUE_SIZE: "3"}), Source::Kueue, "k", Some(3)),
            (json!({COSCHEDULING_NAME: "c"}), json!({}), Source::Coscheduling, "c", None),
            (json!({}), json!({VOLCANO_NAME: "v"}), Source::Volcano, "v", None),
            (json!({LEADER_WORKER_KEY: "h"}), json!({LEADER_WORKER_SIZE: "2"}), Source::LeaderWorkerSet, "h", Some(2)),
        ] {
            assert_eq!(read(labels, annotations, true), Some((source, id.into(), size)));
        }
    }

    #[test]
    fn a_group_whose_pods_may_come_one_after_another_is_no_gang() {
        let of_kueue = json!({KUEUE_NAME: "k", KUEUE_SIZE: "3", LEADER_WORKER_SIZE: "3"});
        assert_eq!(read(json!({LEADER_WORKER_KEY: "h"}), of_kueue, false), None);
        assert_eq!(read(json!({KUEUE_NAME: "k"}), json!({KUEUE_SIZE: "3", KUEUE_ONE_BY_ONE: "true"}), true), None);
        assert_eq!(read(json!({KUEUE_NAME: "k"}), json!({KUEUE_SIZE: "many"}), true), None);
        assert_eq!(read(json!({LABEL_GANG: "g"}), json!({}), true), None);
    }

    #[test]
    fn a_bad_value_is_refused_with_the_fix() {
        for (size, same, labels, words) in [
            ("0", "zone", json!({LABEL_GANG: "g"}), "from 1 to 4096"),
            ("4097", "zone", json!({LABEL_GANG: "g"}), "from 1 to 4096"),
            ("", "zone", json!({LABEL_GANG: "g"}), "from 1 to 4096"),
            ("2", "zone", json!({}), "the same label tessera.dev/gang"),
            ("2", "zone=a", json!({LABEL_GANG: "g"}), "tessera.dev/same"),
            ("2", "a/b/c", json!({LABEL_GANG: "g"}), "not the key of a label"),
        ] {
            let pod = json!({"labels": labels, "annotations": {ANNOTATION_GANG_SIZE: size, ANNOTATION_SAME: same}});
            let error = Membership::of(&serde_json::from_value(pod).unwrap(), false).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
