//! The pod that `fit` copies, as it would be once its owner had made it and admission had seen it.

use std::collections::BTreeSet;

use anyhow::Context;
use k8s_openapi::api::core::v1::{Pod, PodResourceClaim, PodSpec};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::ResourceExt;
use serde_json::{Value, json};
use tessera_allocator::lint::{Admission, admit};
use tessera_allocator::requests::of_template;
use tessera_api::template::Template;
use tessera_api::{legacy, pods};

use super::volumes::Declared;
use crate::cluster::{Cluster, checked, said};
use crate::manifests::{Manifest, typed};

const CLAIM: &str = "ResourceClaim";
const TEMPLATE: &str = "ResourceClaimTemplate";

pub struct Candidate {
    /// The request in words.
    pub title: String,
    pub pod: Pod,
    /// Unallocated, and each with the name of the pod's entry for it.
    pub claims: Vec<ResourceClaim>,
    /// The storage that the same file declares.
    pub declared: Declared,
    pub notes: Vec<String>,
}

/// The claim or the template that one of a pod's entries names.
pub struct Source {
    kind: &'static str,
    name: String,
}

impl Source {
    fn of(entry: &PodResourceClaim) -> anyhow::Result<Source> {
        let (kind, name) = match (&entry.resource_claim_name, &entry.resource_claim_template_name) {
            (Some(name), _) => (CLAIM, name.as_str()),
            (None, name) => (TEMPLATE, name.as_deref().unwrap_or_default()),
        };
        Ok(Source { kind, name: checked("spec.resourceClaims", name)?.into() })
    }

    /// Its claim, if Tessera makes the template itself or the file has the object.
    fn find(&self, manifests: &[Manifest]) -> Option<Value> {
        match Template::of_name(&self.name) {
            Some(template) if self.kind == TEMPLATE => Some(json!({"spec": {"devices": of_template(&template)}})),
            _ => manifests.iter().find(|found| found.kind() == self.kind && found.name() == self.name).map(claim_in),
        }
    }

    pub async fn fetch(&self, cluster: &Cluster, namespace: &str) -> anyhow::Result<Value> {
        Ok(match self.kind {
            CLAIM => json!(cluster.within::<ResourceClaim>(namespace).get(&self.name).await.map_err(said)?),
            _ => json!(cluster.within::<ResourceClaimTemplate>(namespace).get(&self.name).await.map_err(said)?.spec),
        })
    }
}

fn claim_in(manifest: &Manifest) -> Value {
    if manifest.kind() == TEMPLATE { manifest.object["spec"].clone() } else { manifest.object.clone() }
}

fn title(manifest: &Manifest) -> String {
    format!("{}/{}", manifest.kind(), manifest.name())
}

fn namespace_of<'a>(manifest: &'a Manifest, default: &'a str) -> anyhow::Result<&'a str> {
    checked("metadata.namespace", manifest.object["metadata"]["namespace"].as_str().unwrap_or(default))
}

/// The API server takes a limit for a missing request, and on the host's network a container's port for the host's.
fn set_defaults(spec: &mut PodSpec) {
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        if let Some(resources) = &mut container.resources {
            for (name, limit) in resources.limits.iter().flatten() {
                resources.requests.get_or_insert_default().entry(name.clone()).or_insert_with(|| limit.clone());
            }
        }
        if spec.host_network == Some(true) {
            for port in container.ports.iter_mut().flatten() {
                port.host_port.get_or_insert(port.container_port);
            }
        }
    }
}

/// The pod that `owner` would make from `template`.
fn pod_of(owner: &Manifest, template: &Value, namespace: &str) -> anyhow::Result<Pod> {
    let given = &template["metadata"];
    // The UID lets the claims of ephemeral volumes name their pod.
    let metadata = json!({
        "name": owner.name(), "namespace": namespace, "uid": "candidate",
        "labels": given["labels"], "annotations": given["annotations"],
    });
    let mut pod: Pod = typed(json!({"metadata": metadata, "spec": template["spec"]}))?;
    if owner.kind() == "Job" {
        for label in ["job-name", "batch.kubernetes.io/job-name"] {
            pod.labels_mut().entry(label.into()).or_insert_with(|| owner.name().into());
        }
    }
    let spec = pod.spec.get_or_insert_default();
    spec.scheduling_gates = None;
    // Each pod of a StatefulSet has claims of its own, as it would with ephemeral volumes.
    for claim in pods::items(&owner.object["spec"]["volumeClaimTemplates"]) {
        let name = &claim["metadata"]["name"];
        let own = json!({"metadata": {"annotations": claim["metadata"]["annotations"]}, "spec": claim["spec"]});
        let volumes = spec.volumes.get_or_insert_default();
        volumes.retain(|volume| *name != volume.name);
        volumes.push(
            typed(json!({"name": name, "ephemeral": {"volumeClaimTemplate": own}})).context("volumeClaimTemplates")?,
        );
    }
    Ok(pod)
}

/// The pod after admission, and the warnings that its user would get.
fn admitted(pod: &Pod, shared_replicas: u32) -> anyhow::Result<(Pod, Vec<String>)> {
    let spec = pod.spec.clone().unwrap_or_default();
    let scheduler = pods::scheduler(&spec);
    let mut object = json!(pod);
    let mut notes = admit(&mut object, &Admission::new(true, shared_replicas, &[scheduler.into()]))?;
    pods::unbind(&mut object["spec"]);
    if scheduler != "default-scheduler" {
        notes.push(format!("This holds only if scheduler {scheduler} is in the Helm value controller.schedulers."));
    }
    if let Some(class) = &spec.runtime_class_name {
        notes.push(format!("Not judged: any overhead, node selector and tolerations of RuntimeClass {class}."));
    }
    let mut pod: Pod = typed(object)?;
    set_defaults(pod.spec.get_or_insert_default());
    Ok((pod, notes))
}

impl Candidate {
    fn new(title: String, pod: Pod) -> Candidate {
        Candidate { title, pod, claims: Vec::new(), declared: Declared::default(), notes: Vec::new() }
    }

    /// A pod with `spec` for one claim. It tolerates the usual taint of GPU nodes.
    pub fn around(title: String, namespace: &str, mut spec: Value, claim: &Value) -> anyhow::Result<Candidate> {
        spec["tolerations"] = json!([{"key": legacy::GPU, "operator": "Exists"}]);
        spec["resourceClaims"] = json!([{"name": "gpu"}]);
        let pod = typed(json!({"metadata": {"name": "candidate", "namespace": namespace}, "spec": spec}))?;
        let mut candidate = Candidate::new(title, pod);
        candidate.add_claim("gpu", claim)?;
        Ok(candidate)
    }

    /// The first pod of the manifests, or else their first claim. It may still have [`missing_claims`](Self::missing_claims).
    pub fn of_manifests(
        manifests: &[Manifest],
        namespace: &str,
        shared_replicas: u32,
    ) -> anyhow::Result<Option<Candidate>> {
        let first_pod = manifests.iter().find_map(|owner| Some((owner, owner.pods().first()?.1)));
        let Some((owner, template)) = first_pod else {
            let claim = manifests.iter().find(|manifest| [CLAIM, TEMPLATE].contains(&manifest.kind()));
            let around =
                |claim| Candidate::around(title(claim), namespace, json!({"containers": []}), &claim_in(claim));
            return claim.map(around).transpose();
        };
        let namespace = namespace_of(owner, namespace)?;
        let pod = pod_of(owner, template, namespace).with_context(|| title(owner))?;
        let (pod, notes) = admitted(&pod, shared_replicas)?;
        let mut candidate =
            Candidate { declared: Declared::of(manifests, namespace)?, notes, ..Candidate::new(title(owner), pod) };
        if owner.pods().len() > 1 {
            candidate.notes.push(format!("{} has several pod templates, and only the first is counted.", title(owner)));
        }
        // Two entries that name one claim get one set of devices, so only the first is kept.
        let mut named = BTreeSet::new();
        candidate.entries().retain(|entry| match &entry.resource_claim_name {
            Some(name) => named.insert(name.clone()),
            None => true,
        });
        for (entry, source) in candidate.missing_claims()? {
            if let Some(claim) = source.find(manifests) {
                candidate.add_claim(&entry, &claim)?;
            }
        }
        Ok(Some(candidate))
    }

    pub fn namespace(&self) -> &str {
        self.pod.metadata.namespace.as_deref().unwrap_or_default()
    }

    fn entries(&mut self) -> &mut Vec<PodResourceClaim> {
        self.pod.spec.get_or_insert_default().resource_claims.get_or_insert_default()
    }

    /// The entries that have no claim yet, each with where that comes from.
    pub fn missing_claims(&self) -> anyhow::Result<Vec<(String, Source)>> {
        let entries = self.pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten());
        let missing = entries.filter(|entry| !self.claims.iter().any(|claim| claim.name_any() == entry.name));
        missing.map(|entry| Ok((entry.name.clone(), Source::of(entry)?))).collect()
    }

    /// Gives an entry a new claim with the annotations and the spec of `like`.
    pub fn add_claim(&mut self, entry: &str, like: &Value) -> anyhow::Result<()> {
        let metadata =
            json!({"name": entry, "namespace": self.namespace(), "annotations": like["metadata"]["annotations"]});
        let claim = typed(json!({"metadata": metadata, "spec": like["spec"]}));
        self.claims.push(claim.with_context(|| format!("a claim of {}", self.title))?);
        for own in self.entries().iter_mut().filter(|own| own.name == entry) {
            own.resource_claim_name = Some(entry.into());
            own.resource_claim_template_name = None;
        }
        Ok(())
    }

    /// Takes claims away from the pod.
    pub fn drop_claims(&mut self, is_dropped: impl Fn(&ResourceClaim) -> bool) {
        for claim in Vec::from_iter(self.claims.extract_if(.., |claim| is_dropped(claim))) {
            self.entries().retain(|entry| entry.name != claim.name_any());
        }
    }
}
