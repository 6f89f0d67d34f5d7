//! What `why` is asked about: `NAME`, or `KIND/NAME` with the kind spelt as for kubectl.

use std::fmt;

use anyhow::ensure;

use crate::cluster::checked;

/// One of Kubernetes' own kinds of workload, all of which are in version `v1`.
#[derive(Debug, PartialEq)]
pub struct BuiltIn {
    pub group: &'static str,
    pub kind: &'static str,
    short_name: Option<&'static str>,
    /// The kind that stands between it and its pods.
    pub through: Option<&'static str>,
}

static BUILT_IN: [BuiltIn; 7] = [
    BuiltIn { group: "apps", kind: "Deployment", short_name: Some("deploy"), through: Some("ReplicaSet") },
    BuiltIn { group: "apps", kind: "StatefulSet", short_name: Some("sts"), through: None },
    BuiltIn { group: "apps", kind: "DaemonSet", short_name: Some("ds"), through: None },
    BuiltIn { group: "apps", kind: "ReplicaSet", short_name: Some("rs"), through: None },
    BuiltIn { group: "batch", kind: "Job", short_name: None, through: None },
    BuiltIn { group: "batch", kind: "CronJob", short_name: Some("cj"), through: Some("Job") },
    BuiltIn { group: "", kind: "ReplicationController", short_name: Some("rc"), through: None },
];

#[derive(Debug, PartialEq)]
pub struct Workload {
    /// In lower case, singular or plural.
    kind: String,
    /// What followed the kind and a dot: a group, with or without a version before it.
    group: Option<String>,
    pub built_in: Option<&'static BuiltIn>,
    pub name: String,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    Pod(String),
    Workload(Workload),
}

/// Whether `typed` is the kind or its plural, in lower case.
fn spells(typed: &str, kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase();
    matches!(typed.strip_prefix(&kind), Some("" | "s" | "es"))
        || kind.strip_suffix('y').is_some_and(|stem| typed.strip_prefix(stem) == Some("ies"))
}

fn is_group(typed: Option<&str>, group: &str, version: &str) -> bool {
    typed.is_none_or(|typed| {
        typed == group || typed.trim_end_matches('.') == format!("{version}.{group}").trim_end_matches('.')
    })
}

impl Target {
    pub fn parse(text: &str) -> anyhow::Result<Target> {
        let Some((kind, name)) = text.split_once('/') else { return Ok(Target::Pod(checked("POD", text)?.into())) };
        let typed = kind.to_ascii_lowercase();
        if ["po", "pod", "pods"].contains(&typed.as_str()) {
            return Ok(Target::Pod(checked("POD", name)?.into()));
        }
        ensure!(!typed.is_empty() && !name.is_empty(), "give a kind and a name, such as job/train");
        checked("KIND", &typed)?;
        let (kind, group) = typed.split_once('.').map_or((typed.as_str(), None), |(kind, group)| (kind, Some(group)));
        let built_in = BUILT_IN.iter().find(|known| {
            (known.short_name == Some(kind) || spells(kind, known.kind)) && is_group(group, known.group, "v1")
        });
        Ok(Target::Workload(Workload {
            kind: built_in.map_or(kind.into(), |known| known.kind.to_ascii_lowercase()),
            group: built_in.map(|known| known.group).or(group).map(String::from),
            built_in,
            name: checked("NAME", name)?.into(),
        }))
    }
}

impl Workload {
    /// Whether a reference with these fields is to the workload.
    pub fn is(&self, api_version: &str, kind: &str, name: &str) -> bool {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        name == self.name && spells(&self.kind, kind) && is_group(self.group.as_deref(), group, version)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn workload(text: &str) -> Workload {
        match Target::parse(text).unwrap() {
            Target::Workload(workload) => workload,
            Target::Pod(name) => panic!("{name} is a pod"),
        }
    }

    #[test]
    fn kinds_are_spelt_as_for_kubectl() {
        for kind in ["deploy", "deployment", "Deployments", "deployment.apps", "deployments.v1.apps"] {
            assert_eq!(workload(&format!("{kind}/web")).to_string(), "deployment/web");
        }
        for (typed, kind) in
            [("sts", "StatefulSet"), ("cj", "CronJob"), ("jobs.batch", "Job"), ("rc", "ReplicationController")]
        {
            assert_eq!(workload(&format!("{typed}/a")).built_in.unwrap().kind, kind);
        }
        for text in ["a", "po/a", "pod/a", "Pods/a"] {
            assert_eq!(Target::parse(text).unwrap(), Target::Pod("a".into()));
        }
    }

    #[test]
    fn other_kinds_are_known_by_their_references() {
        assert!(workload("rayclusters/a").is("ray.io/v1", "RayCluster", "a"));
        assert!(!workload("rayclusters/a").is("ray.io/v1", "RayCluster", "b"));
        assert!(workload("job.batch.volcano.sh/a").is("batch.volcano.sh/v1alpha1", "Job", "a"));
        assert!(!workload("job/a").is("batch.volcano.sh/v1alpha1", "Job", "a"));
        assert!(workload("rc/a").is("v1", "ReplicationController", "a"));
    }

    #[test]
    fn text_that_is_no_name_is_refused() {
        for text in ["job/", "/a", "job/a/b", "job/../a", "j b/a", "job/a?b"] {
            assert!(Target::parse(text).is_err(), "{text}");
        }
    }
}
