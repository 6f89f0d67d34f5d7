//! The pods of a mix. In the realistic one each belongs to a workload, whose replicas arrive among other pods.

use std::collections::HashMap;

use anyhow::{Context, Result};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::rule::{Constraint, Rule, Strength};
use super::storage::{Storage, VolumeClaim};
use super::{Kind, Mix, weighted, zone_of};
use crate::cluster::hollow;
use crate::workloads::volumes;

const NAME_START: &str = "training-run-";
const NAME_END: &str = "-x7k2p";
/// Numbers of replicas, with their weights. Half of the workloads are single pods, such as jobs and notebooks.
const SIZES: [(u32, u32); 6] = [(1, 50), (2, 20), (3, 12), (4, 10), (6, 5), (8, 3)];

#[derive(Clone, Copy, Debug)]
struct Workload {
    /// That of its first pod.
    number: usize,
    replicas: u32,
    storage: Option<Storage>,
    rule: Option<Rule>,
    /// A node whose zone is the workload's, where its rule needs one.
    home: u32,
}

impl Workload {
    fn name(self) -> String {
        format!("workload-{:07}", self.number)
    }
}

/// One pod of a mix.
#[derive(Clone, Copy, Debug)]
pub struct Replica {
    /// Its place in the order of arrival.
    pub number: usize,
    pub kind: Kind,
    /// `None` in the bare mix.
    workload: Option<Workload>,
    /// The zone of its disk, if it has a bound one.
    disk_zone: Option<&'static str>,
}

/// The workload object that would own a pod.
pub struct Owner {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub name: String,
}

/// The number of the pod that has this name.
pub fn number_of(name: &str) -> Result<usize> {
    let digits = name.strip_prefix(NAME_START).and_then(|rest| rest.strip_suffix(NAME_END));
    Ok(digits.with_context(|| format!("{name} is no pod of a mix"))?.parse()?)
}

impl Replica {
    pub fn bare(number: usize, kind: Kind) -> Replica {
        Replica { number, kind, workload: None, disk_zone: None }
    }

    pub fn name(&self) -> String {
        format!("{NAME_START}{:07}{NAME_END}", self.number)
    }

    pub fn volume_claim(&self) -> Option<VolumeClaim> {
        let workload = self.workload?;
        let storage = workload.storage?;
        let user = if storage == Storage::SharedFiles { workload.name() } else { self.name() };
        Some(VolumeClaim { name: format!("data-{user}"), storage, zone: self.disk_zone })
    }

    /// Its claim, unless an earlier replica has that too.
    pub fn new_volume_claim(&self) -> Option<VolumeClaim> {
        let is_first = self.workload?.number == self.number;
        let claim = self.volume_claim()?;
        (is_first || claim.storage != Storage::SharedFiles).then_some(claim)
    }

    pub fn owner(&self) -> Option<Owner> {
        let workload = self.workload?;
        let (api_version, kind) = match workload.storage {
            _ if workload.replicas == 1 => ("batch/v1", "Job"),
            Some(Storage::BoundDisk | Storage::NewDisk) => ("apps/v1", "StatefulSet"),
            Some(Storage::SharedFiles) | None => ("apps/v1", "ReplicaSet"),
        };
        Some(Owner { api_version, kind, name: workload.name() })
    }

    /// The pod, for hollow nodes. It takes its claim from the template that is named after its kind.
    pub fn pod(&self) -> Value {
        let mut pod = self.kind.pod(&self.name());
        pod["spec"]["nodeSelector"] = hollow::selector();
        pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
        let Some(workload) = self.workload else { return pod };
        pod["metadata"]["labels"]["app"] = workload.name().into();
        if self.owner().is_some_and(|owner| owner.kind == "StatefulSet") {
            pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] = self.name().into();
        }
        if let Some(claim) = self.volume_claim() {
            pod["spec"]["volumes"] = json!([volumes::of_claim(&claim.name)]);
            pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": claim.name, "mountPath": "/data"}]);
        }
        if let Some(rule) = workload.rule {
            rule.add_to(&mut pod["spec"], &workload.name(), zone_of(workload.home));
        }
        pod
    }
}

/// Makes the pods of a mix, one after another.
pub struct Replicas {
    mix: Mix,
    nodes: u32,
    rng: StdRng,
    made: usize,
    /// How many of those have a rule.
    ruled: usize,
    /// By the name of its kind, the workload that still lacks replicas, and how many it has.
    open: HashMap<&'static str, (Workload, u32)>,
}

impl Replicas {
    pub fn new(mix: Mix, nodes: u32, seed: u64) -> Replicas {
        // Kinds are drawn with the seed itself, and these draws must not follow those.
        Replicas { mix, nodes, rng: StdRng::seed_from_u64(!seed), made: 0, ruled: 0, open: HashMap::new() }
    }

    /// A workload with several replicas gets a rule whenever fewer than a third of the pods so far have one.
    fn new_workload(&mut self) -> Workload {
        let replicas = weighted(&mut self.rng, &SIZES);
        let has_rule = replicas > 1 && 3 * self.ruled <= self.made;
        Workload {
            number: self.made,
            replicas,
            storage: Storage::draw(&mut self.rng),
            rule: if has_rule { Some(Rule::draw(&mut self.rng)) } else { None },
            home: self.rng.random_range(0..self.nodes),
        }
    }

    /// A bound disk lies where its pod ran before, which was a place that the pod's rule allowed.
    fn disk_zone(&mut self, workload: Workload, ordinal: u32) -> &'static str {
        zone_of(match workload.rule.map(|rule| rule.constraint) {
            Some(Constraint::SpreadOverZones) => workload.home + ordinal,
            Some(Constraint::ShareAZone | Constraint::InZone) => workload.home,
            Some(Constraint::OnePerNode) | None => self.rng.random_range(0..self.nodes),
        })
    }

    pub fn next(&mut self, kind: Kind) -> Replica {
        let mut replica = Replica::bare(self.made, kind);
        if self.mix == Mix::Realistic {
            let (workload, ordinal) = self.open.remove(kind.name).unwrap_or_else(|| (self.new_workload(), 0));
            if ordinal + 1 < workload.replicas {
                self.open.insert(kind.name, (workload, ordinal + 1));
            }
            if workload.storage == Some(Storage::BoundDisk) {
                replica.disk_zone = Some(self.disk_zone(workload, ordinal));
            }
            replica.workload = Some(workload);
            if workload.rule.is_some() {
                self.ruled += 1;
            }
        }
        self.made += 1;
        replica
    }
}

/// What these pods have, in a sentence.
pub fn describe(pods: &[Replica]) -> String {
    let percent = |has: &dyn Fn(Workload) -> bool| {
        100.0 * pods.iter().filter(|pod| pod.workload.is_some_and(has)).count() as f64 / pods.len() as f64
    };
    let with_storage = |storage| percent(&|workload| workload.storage == Some(storage));
    let with_rule = |strength| percent(&|workload| workload.rule.is_some_and(|rule| rule.strength == strength));
    format!(
        "Of {} pods, {:.0}% share files, {:.0}% have a disk in a zone and {:.0}% a late-binding one; \
         {:.0}% have hard affinity or spread and {:.0}% soft",
        pods.len(),
        with_storage(Storage::SharedFiles),
        with_storage(Storage::BoundDisk),
        with_storage(Storage::NewDisk),
        with_rule(Strength::Hard),
        with_rule(Strength::Soft),
    )
}
