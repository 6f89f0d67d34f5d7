//! `kubectl gpu why`: what keeps a pod from running.
//!
//! The controller's explanation is in the pod's events, so reading pods, events and claims of the namespace is enough.

mod answer;

use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod, PodSpec};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::ResourceExt;
use kube::api::{ListParams, PartialObjectMeta};
use tessera_allocator::lint::misspelt_names;
use tessera_allocator::pod::{NodeRules, Resources};
use tessera_allocator::{Allocator, Catalog, Demand, Problem};
use tessera_api::names::{ANNOTATION_PLACEMENT, LABEL_TRANSLATE};

use self::answer::{Answer, Facts, State, Verdict, old_names};
use crate::cluster::{Cluster, checked, list, said};
use crate::output::{BOLD, Output, paint, plain};
use crate::snapshot::{self, Snapshot};

const MOST_PODS: usize = 50;

#[derive(Args)]
pub struct Arguments {
    /// Without it, every pod that waits and asks for GPUs
    pod: Option<String>,
    #[command(flatten)]
    output: Output,
}

async fn facts(cluster: &Cluster, pod: Pod) -> anyhow::Result<Facts> {
    let namespace = pod.namespace().unwrap_or_default();
    let about = ListParams::default().fields(&format!("involvedObject.uid={}", pod.uid().unwrap_or_default()));
    let mut events: Vec<Event> = list(&cluster.within(&namespace), about, Some).await?;
    events
        .sort_by_key(|it| it.last_timestamp.as_ref().map(|time| time.0).or(it.event_time.as_ref().map(|time| time.0)));
    let (mut claims, mut idle_templates) = (Vec::new(), Vec::new());
    for entry in pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten()) {
        let mut statuses = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
        let name = entry
            .resource_claim_name
            .clone()
            .or_else(|| statuses.find(|it| it.name == entry.name)?.resource_claim_name.clone());
        let claim = match name {
            // Without the right to read claims, the events must do.
            Some(name) => {
                cluster.within::<ResourceClaim>(&namespace).get_opt(&name).await.unwrap_or(Some(Default::default()))
            }
            None => None,
        };
        if let Some(name) = entry.resource_claim_template_name.as_ref().filter(|_| claim.is_none()) {
            let template = cluster.within::<ResourceClaimTemplate>(&namespace).get_metadata(name).await;
            idle_templates.extend(template.is_ok().then(|| name.clone()));
        }
        claims.push((entry.clone(), claim));
    }
    let has_label = |it: PartialObjectMeta<Namespace>| it.labels().get(LABEL_TRANSLATE).is_some_and(|it| it == "true");
    let translates = pod.spec.as_ref().is_some_and(|spec| !old_names(spec).is_empty())
        && cluster.all().get_metadata(&namespace).await.is_ok_and(has_label);
    Ok(Facts { pod, claims, events, idle_templates, translates })
}

/// Runs the allocator here, for a pod that no controller has explained.
fn work_out(allocator: &mut Allocator, catalog: &mut Catalog, facts: &Facts) -> Option<Verdict> {
    let mut needs = Vec::new();
    for claim in facts.unallocated() {
        let devices = serde_json::to_string(&claim.spec.as_ref().and_then(|spec| spec.devices.as_ref())).ok()?;
        match catalog.need(&devices, claim.annotations().get(ANNOTATION_PLACEMENT).map(String::as_str)) {
            Err(Problem::NotOurs) => {}
            need => needs.push(need.ok()?),
        }
    }
    if needs.is_empty() {
        return Some(Verdict::NotOurs);
    }
    let spec = facts.pod.spec.as_ref()?;
    let demand =
        Demand { needs, resources: Resources::of_pod(spec), rules: Arc::new(NodeRules::of(&facts.pod.metadata, spec)) };
    let refusal = allocator.place(&demand, &[]).is_none().then(|| allocator.explain(&demand, &[], None))?;
    Some(Verdict::Refused(refusal.reason, refusal.to_string()))
}

/// The cluster is read only if a pod is unexplained. That takes the rights of `status`, and may fail.
async fn explain(cluster: &Cluster, pods: impl IntoIterator<Item = Pod>) -> anyhow::Result<Vec<Answer>> {
    let all = futures::future::try_join_all(pods.into_iter().map(|pod| facts(cluster, pod))).await?;
    let is_unexplained = |facts: &Facts| facts.answer(None).state == State::Unexplained;
    let mut world = match all.iter().any(is_unexplained) {
        true => tokio::try_join!(Snapshot::read(cluster), snapshot::catalog(cluster)).ok(),
        false => None,
    };
    let answer = |facts: &Facts| {
        let world = world.as_mut().filter(|_| is_unexplained(facts));
        facts.answer(world.and_then(|(snapshot, catalog)| work_out(&mut snapshot.allocator, catalog, facts)))
    };
    Ok(all.iter().map(answer).collect())
}

fn text(answer: &Answer, wide: bool) -> String {
    let mut text = paint(BOLD, format!("{}/{} {}", answer.namespace, answer.pod, answer.headline)) + "\n";
    text.extend(
        answer
            .explanation
            .iter()
            .flat_map(|it| it.split_inclusive(if it.starts_with("kube-scheduler") { "\n" } else { ". " }))
            .map(|it| format!("  {}\n", plain(it.trim_end()))),
    );
    text.extend(answer.scheduler.iter().filter(|_| wide).map(|it| format!("  kube-scheduler says: {}\n", plain(it))));
    text.extend(answer.next.iter().map(|it| format!("{} {it}\n", paint(BOLD, "Next:"))));
    text
}

pub async fn run(cluster: &Cluster, Arguments { pod, output }: &Arguments) -> anyhow::Result<()> {
    let name =
        pod.as_ref().map(|it| checked("POD", it.trim_start_matches("pods/").trim_start_matches("pod/"))).transpose()?;
    if let Some(name) = name.filter(|_| !cluster.all_namespaces) {
        let pod = cluster.scoped().get_opt(name).await.map_err(said)?;
        let pod =
            pod.with_context(|| format!("there is no pod {name} in {}; check the name, or pass -n", cluster.scope()))?;
        let answer = explain(cluster, [pod]).await?.remove(0);
        return output.format.show(&answer, |wide| text(&answer, wide));
    }
    let selected = ListParams::default()
        .fields(&name.map_or("status.phase=Pending".into(), |name| format!("metadata.name={name}")));
    let wants_gpus =
        |it: &PodSpec| it.resource_claims.is_some() || !old_names(it).is_empty() || !misspelt_names("", it).is_empty();
    let asks = |pod: &Pod| name.is_some() || pod.spec.as_ref().is_some_and(wants_gpus);
    let mut pods = list(&cluster.scoped(), selected, |pod| Some(pod).filter(asks)).await?;
    anyhow::ensure!(name.is_none() || !pods.is_empty(), "there is no such pod in any namespace");
    pods.sort_by_key(|pod| pod.creation_timestamp());
    if pods.len() > MOST_PODS {
        eprintln!("{} pods wait; these are the oldest {MOST_PODS}.", pods.len());
    }
    let answers = explain(cluster, pods.into_iter().take(MOST_PODS)).await?;
    output.format.show(&serde_json::json!({"items": answers}), |wide| match answers.is_empty() {
        true => format!("No pod waits for a GPU in {}.\n", cluster.scope()),
        false => Vec::from_iter(answers.iter().map(|it| text(it, wide))).join("\n"),
    })
}
