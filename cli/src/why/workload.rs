//! Finds the pods of a workload, or what is known about why it has none.

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde_json::Value;

use super::owners::{Kind, Owned, Owners, Reference};
use super::target::Workload;
use crate::cluster::{Cluster, checked, code, list, list_if_allowed, said};
use crate::output::{age, count};

#[derive(Default)]
pub struct Members {
    pub waiting: Vec<Pod>,
    /// How many run or have ended.
    others: usize,
    /// The workload's `spec`, if that could be read.
    spec: Option<Value>,
    /// The last `FailedCreate` event's message, and its age in seconds.
    failure: Option<(String, u64)>,
}

impl Members {
    /// One sentence on the workload, and then what else there is to say.
    pub fn summary(&self, workload: &Workload) -> Vec<String> {
        let pods = count(self.waiting.len() + self.others, "pod");
        let mut lines = vec![match (self.waiting.len(), self.others) {
            (0, 0) => format!("{workload} has no pod."),
            (0, _) => format!("{workload} has {pods}, and none waits."),
            (1, _) => format!("{workload} has {pods}, and 1 waits."),
            (waiting, _) => format!("{workload} has {pods}, and {waiting} wait."),
        }];
        if !self.waiting.is_empty() {
            return lines;
        }
        match &self.spec {
            Some(spec) if spec["suspend"] == true => lines.push("It is suspended.".into()),
            Some(spec) if spec["replicas"] == 0 => lines.push("It is scaled to 0 replicas.".into()),
            _ if self.others > 0 => {
                lines.push("If one of them crashes or has lost its GPU, ask about it: `kubectl gpu why POD`.".into());
            }
            _ => {}
        }
        if let Some((message, seconds)) = &self.failure {
            lines.push(format!("FailedCreate, {} ago: {message}", age(*seconds)));
        }
        lines
    }
}

/// The `spec` of a workload of Kubernetes' own, if the user may read it. Fails if there is no such workload.
async fn spec_of(cluster: &Cluster, workload: &Workload) -> anyhow::Result<Option<Value>> {
    let Some(known) = workload.built_in else { return Ok(None) };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(known.group, "v1", known.kind));
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &cluster.namespace, &resource);
    match api.get_opt(&workload.name).await {
        Ok(Some(object)) => Ok(Some(object.data["spec"].clone())),
        Ok(None) => bail!("there is no {workload} in {}; check the name, or pass -n", cluster.scope()),
        Err(error) if code(&error) == Some(403) => Ok(None),
        Err(error) => Err(said(error)),
    }
}

/// The owners of the namespace's objects of one kind. `None` if the user may not list those.
async fn owned(cluster: &Cluster, Kind { api_version, kind }: &Kind) -> anyhow::Result<Option<Owned>> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    // Anyone can write anything into an owner reference. The core group has no kinds that stand between others.
    if checked("group", group).is_err() || checked("version", version).is_err() {
        return Ok(Some(Owned::new()));
    }
    let served = match cluster.client.list_api_group_resources(api_version).await {
        Ok(served) => served.resources,
        Err(error) if code(&error) == Some(404) => Vec::new(),
        Err(error) => return Err(said(error)),
    };
    let found = served.iter().find(|served| served.kind == *kind && served.namespaced && !served.name.contains('/'));
    let Some(found) = found else { return Ok(Some(Owned::new())) };
    let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), &found.name);
    let api = Api::namespaced_with(cluster.client.clone(), &cluster.namespace, &resource);
    let keep = |object: DynamicObject| Some((object.name_any(), Reference::owners_of(&object.metadata)));
    Ok(list_if_allowed(&api, ListParams::default(), keep).await?.map(Owned::from_iter))
}

/// A pod's owners, with the pod itself only if it waits.
fn member(pod: Pod) -> Option<(Vec<Reference>, Option<Pod>)> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let waits = phase.is_none_or(|phase| phase == "Pending") && pod.metadata.deletion_timestamp.is_none();
    let owners = Reference::owners_of(&pod.metadata);
    Some((owners, if waits { Some(pod) } else { None }))
}

/// A `FailedCreate` event.
struct Failure {
    /// What failed to create a pod.
    object: Reference,
    last_seen: Timestamp,
    message: String,
}

fn failure(event: Event) -> Option<Failure> {
    let involved = event.involved_object;
    let last_seen = event.last_timestamp.map(|time| time.0).or(event.event_time.map(|time| time.0))?;
    let object = Reference::new(&involved.api_version?, &involved.kind?, &involved.name?);
    Some(Failure { object, last_seen, message: event.message? })
}

pub async fn members(cluster: &Cluster, workload: &Workload) -> anyhow::Result<Members> {
    let pods = cluster.within(&cluster.namespace);
    let events = cluster.within(&cluster.namespace);
    let (spec, pods, mut failures) = tokio::try_join!(
        spec_of(cluster, workload),
        list(&pods, ListParams::default(), member),
        list(&events, ListParams::default().fields("reason=FailedCreate"), failure),
    )?;
    let of_pods = pods.iter().flat_map(|(owners, _)| owners);
    let starts = Vec::from_iter(of_pods.chain(failures.iter().map(|failure| &failure.object)).cloned());
    let mut owners = Owners::default();
    while let Some(kind) = owners.next_kind(&starts, workload) {
        let owned = owned(cluster, &kind).await?;
        owners.0.insert(kind, owned);
    }

    let mut members = Members { spec, ..Default::default() };
    for (_, pod) in pods.into_iter().filter(|(own, _)| owners.lead_to(own, workload)) {
        match pod {
            Some(pod) => members.waiting.push(pod),
            None => members.others += 1,
        }
    }
    failures.retain(|failure| owners.lead_to(std::slice::from_ref(&failure.object), workload));
    if let Some(latest) = failures.into_iter().max_by_key(|failure| failure.last_seen) {
        let seconds_ago = (Timestamp::now().as_second() - latest.last_seen.as_second()).max(0).unsigned_abs();
        members.failure = Some((latest.message, seconds_ago));
    }
    let unlisted = match &owners.unlisted()[..] {
        [] => String::new(),
        kinds => format!(", as far as can be seen without the right to list {}", kinds.join(" and ")),
    };
    ensure!(
        members.spec.is_some() || members.failure.is_some() || members.waiting.len() + members.others > 0,
        "no pod in {} belongs to {workload}{unlisted}; check the kind and the name, or pass -n",
        cluster.scope()
    );
    Ok(members)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::why::target::tests::workload;

    #[test]
    fn a_workload_with_no_pod_says_what_is_known() {
        let failure = Some(("exceeded quota".into(), 5));
        let mut members = Members { spec: Some(json!({"suspend": true})), failure, ..Default::default() };
        assert_eq!(
            members.summary(&workload("job/a")),
            ["job/a has no pod.", "It is suspended.", "FailedCreate, 5s ago: exceeded quota"]
        );
        members.others = 2;
        assert_eq!(members.summary(&workload("job/a"))[0], "job/a has 2 pods, and none waits.");
        members.spec = None;
        assert!(members.summary(&workload("job/a"))[1].contains("`kubectl gpu why POD`"));
        members.waiting.push(Pod::default());
        assert_eq!(members.summary(&workload("job/a")), ["job/a has 3 pods, and 1 waits."]);
    }
}
