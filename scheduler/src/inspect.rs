//! Answers for `kubectl gpu why` and `kubectl gpu fit`, from the code that decides. Neither needs a leader.

mod defragment;

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Volume};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Placement, Refusal};

pub use self::defragment::{Defragmentation, Move};
use crate::Scheduler;
use crate::actions::allocate::{self, Found};
use crate::actions::explain::{self, Progress};
use crate::actions::{self, Subject};
use crate::admission::Reserved;
use crate::cache::pod::PodInfo;
use crate::cache::reservation_record::ReservationRecord;
use crate::cluster::Cluster;
use crate::explanation::Explanation;
use crate::object::{Key, Version};
use crate::request::{Reading, ResolvedRequest};

/// What the controller would decide for a pod now.
#[derive(Clone)]
#[non_exhaustive]
pub enum Examination {
    /// The pod is not known, is bound, or has no claim of Tessera's left to allocate.
    NothingToAllocate,
    /// One of its claims does not exist yet.
    ClaimsMissing,
    Fits(Placement),
    /// Only kube-scheduler can allocate a claim, for the reason given.
    Delegated(String),
    /// With the allocator's own refusal, if the GPUs are what stands in the way.
    Waits(Explanation, Option<Refusal>),
}

/// How many copies of a pod fit.
#[derive(Clone)]
#[non_exhaustive]
pub struct Fit {
    pub placements: Vec<Placement>,
    /// What became of the first copy that has no placement. `None` if all have one.
    pub rest: Option<Examination>,
}

fn decide(cluster: &mut Cluster, pod: &Arc<PodInfo>, budget: &mut Budget) -> Result<Examination, Unfinished> {
    let Some(pending) = &pod.pending else { return Ok(Examination::NothingToAllocate) };
    if !cluster.has_all_claims(pod, pending) {
        return Ok(Examination::ClaimsMissing);
    }
    let mut request = match ResolvedRequest::read(pod, pending, Reading::AsTheyAre, cluster, budget)? {
        Ok(request) => request,
        Err(explanation) => return Ok(Examination::Waits(explanation, None)),
    };
    if let Some(why) = request.delegated {
        return Ok(Examination::Delegated(why));
    }
    if request.pod_request.needs.is_empty() {
        return Ok(Examination::NothingToAllocate);
    }
    request.prepare(pod.key(), cluster, budget)?;
    let subject = Subject { pod, pending, request: &request, refused: &[] };
    if let Found::Placed(placement) = allocate::find(cluster, subject, &[], budget)? {
        return Ok(match request.foreign_delegated {
            Some(why) if placement.is_published() => Examination::Delegated(why),
            _ => Examination::Fits(placement),
        });
    }
    let report = explain::explain(cluster, subject, &mut Progress::new(subject), budget)?;
    Ok(Examination::Waits(report.explanation, report.refusal))
}

fn examine(cluster: &mut Cluster, pod: &Arc<PodInfo>) -> Examination {
    let mut budget = Budget::new(actions::total_budget(cluster));
    decide(cluster, pod, &mut budget).unwrap_or_else(|Unfinished| Examination::Waits(explain::gave_up(), None))
}

/// The claim that Kubernetes would make for a volume, if that is an ephemeral one.
fn ephemeral_claim(volume: &Volume, pod: &Version) -> Option<PersistentVolumeClaim> {
    let template = volume.ephemeral.as_ref()?.volume_claim_template.clone()?;
    let owner = OwnerReference { uid: pod.uid.to_string(), controller: Some(true), ..Default::default() };
    let mut metadata = template.metadata.unwrap_or_default();
    metadata.name = Some(format!("{}-{}", pod.key.name(), volume.name));
    metadata.namespace = Some(pod.key.namespace().into());
    metadata.owner_references = Some(vec![owner]);
    Some(PersistentVolumeClaim { metadata, spec: Some(template.spec), status: None })
}

impl Scheduler {
    /// Keeps the GPUs of a leader's reservation from every pod that is examined.
    pub fn heed(&mut self, record: &ReservationRecord) {
        let reserved = Reserved { gpus: record.gpus.clone(), claims: Vec::new(), is_delegated: false };
        self.cluster.set_reserved(&record.node.as_str().into(), vec![reserved]);
    }

    /// Looks at a pod that has been observed, whatever its place in the queue and its quota.
    pub fn examine(&mut self, pod: &Key) -> Examination {
        self.cluster.sync();
        match self.cluster.cache.pods.get(pod).cloned() {
            Some(pod) => examine(&mut self.cluster, &pod),
            None => Examination::NothingToAllocate,
        }
    }

    /// Makes one copy of a pod, and takes in the claims that are that copy's alone. No real object has a `#` in its
    /// name.
    fn copy(&mut self, pod: &Pod, claims: &[ResourceClaim], number: usize, now: Instant) -> Arc<PodInfo> {
        let numbered = |name: &str| format!("{name}#{number}");
        let mut spec = pod.spec.clone().unwrap_or_default();
        spec.preemption_policy = Some("Never".into());
        for name in spec.resource_claims.iter_mut().flatten().filter_map(|entry| entry.resource_claim_name.as_mut()) {
            if let Some(mut claim) = claims.iter().find(|claim| claim.metadata.name.as_ref() == Some(name)).cloned() {
                *name = numbered(name);
                claim.metadata.name = Some(name.clone());
                claim.metadata.uid = Some(name.clone());
                self.observe(&claim, now);
            }
        }
        let original = Version::of(&pod.metadata);
        let key = Key::new(original.key.namespace(), &numbered(original.key.name()));
        let version = Version { key, ..original };
        for claim in spec.volumes.iter().flatten().filter_map(|volume| ephemeral_claim(volume, &version)) {
            self.observe(&claim, now);
        }
        let cluster = &mut self.cluster;
        Arc::new(cluster.cache.shared.read(pod, &spec, version, &cluster.settings))
    }

    /// Places up to `copies` copies of a pod, each with its own ephemeral volumes and its own copy of the unallocated
    /// `claims`, which the pod must name by `resourceClaimName`. No copy preempts another pod.
    pub fn fit(mut self, pod: &Pod, claims: &[ResourceClaim], copies: usize, now: Instant) -> Fit {
        self.cluster.sync();
        self.cluster.learn_from_bound_pods();
        let mut placements = Vec::new();
        while placements.len() < copies {
            let copy = self.copy(pod, claims, placements.len() + 1, now);
            let cluster = &mut self.cluster;
            match examine(cluster, &copy) {
                Examination::Fits(placement) => {
                    cluster.learn(&copy, &placement.node, &placement.held());
                    cluster.snapshot.place(copy, &placement);
                    placements.push(placement);
                }
                rest => return Fit { placements, rest: Some(rest) },
            }
        }
        Fit { placements, rest: None }
    }
}
