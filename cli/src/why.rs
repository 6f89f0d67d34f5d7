//! `kubectl gpu why`: what keeps a pod from running.
//!
//! The controller's explanation is in the pod's events, so reading pods, events and claims of the namespace is enough.

mod answer;
mod owners;
mod target;
mod verdict;
mod workload;

use anyhow::{Context, ensure};
use clap::Args;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod, PodResourceClaim, PodSpec};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::json;
use tessera_allocator::lint::misspelt_names;
use tessera_api::names::LABEL_TRANSLATE;
use tessera_api::pods::is_gated;
use tessera_scheduler::{Key, Version};

use self::answer::{Answer, Facts, State, asks_for_unserved_resource, old_names};
use self::target::{Target, Workload};
use self::verdict::Verdict;
use crate::cluster::{Cluster, code, list, said};
use crate::loans::Loans;
use crate::output::{BOLD, Format, Output, count, paint, plain, warn};
use crate::world::{Access, Purpose, World};

const MOST_PODS: usize = 50;
/// How many of a group of alike pods are named.
const MOST_NAMES: usize = 5;

#[derive(Args)]
pub struct Arguments {
    /// A pod, or a workload such as job/NAME or deployment/NAME. Without it, every pod that waits and asks for GPUs
    #[arg(value_name = "POD")]
    target: Option<String>,
    #[command(flatten)]
    output: Output,
}

/// Oldest first.
async fn events_of(cluster: &Cluster, pod: &Pod) -> anyhow::Result<Vec<Event>> {
    let namespace = pod.namespace().unwrap_or_default();
    let about = ListParams::default().fields(&format!("involvedObject.uid={}", pod.uid().unwrap_or_default()));
    let mut events: Vec<Event> = list(&cluster.within(&namespace), about, Some).await?;
    // Times are kept in whole seconds, so the versions order the events of one second.
    events.sort_by_key(|event| {
        let last_seen = event.last_timestamp.as_ref().map(|time| time.0);
        (last_seen.or(event.event_time.as_ref().map(|time| time.0)), Version::of(&event.metadata).number)
    });
    Ok(events)
}

/// The claim behind one of the pod's entries, if it exists. One that the user may not read is returned empty.
async fn claim_of(cluster: &Cluster, pod: &Pod, entry: &PodResourceClaim) -> anyhow::Result<Option<ResourceClaim>> {
    let mut statuses = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
    let generated =
        statuses.find(|status| status.name == entry.name).and_then(|status| status.resource_claim_name.as_ref());
    let Some(name) = entry.resource_claim_name.as_ref().or(generated) else { return Ok(None) };
    match cluster.within::<ResourceClaim>(&pod.namespace().unwrap_or_default()).get_opt(name).await {
        Ok(claim) => Ok(claim),
        // Without the right to read claims, the events must do.
        Err(error) if code(&error) == Some(403) => Ok(Some(ResourceClaim::default())),
        Err(error) => Err(said(error)),
    }
}

/// `None` if there is no such object, or the user may not read it.
fn if_visible<T>(answer: kube::Result<T>) -> anyhow::Result<Option<T>> {
    match answer {
        Ok(object) => Ok(Some(object)),
        Err(error) if matches!(code(&error), Some(403 | 404)) => Ok(None),
        Err(error) => Err(said(error)),
    }
}

async fn asks_for_translation(cluster: &Cluster, namespace: &str) -> anyhow::Result<bool> {
    let Some(namespace) = if_visible(cluster.all::<Namespace>().get_metadata(namespace).await)? else {
        return Ok(false);
    };
    Ok(namespace.labels().get(LABEL_TRANSLATE).is_some_and(|value| value == "true"))
}

async fn facts(cluster: &Cluster, pod: Pod) -> anyhow::Result<Facts> {
    let namespace = pod.namespace().unwrap_or_default();
    let events = events_of(cluster, &pod).await?;
    let mut claims = Vec::new();
    let mut unused_templates = Vec::new();
    for entry in pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten()) {
        let claim = claim_of(cluster, &pod, entry).await?;
        if claim.is_none()
            && let Some(name) = &entry.resource_claim_template_name
            && if_visible(cluster.within::<ResourceClaimTemplate>(&namespace).get_metadata(name).await)?.is_some()
        {
            unused_templates.push(name.clone());
        }
        claims.push((entry.clone(), claim));
    }
    let has_old_names = pod.spec.as_ref().is_some_and(|spec| !old_names(spec).is_empty());
    let translates = has_old_names && asks_for_translation(cluster, &namespace).await?;
    let loans = match pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) {
        Some(node) => Loans::of_node(cluster, node).await?,
        None => None,
    };
    Ok(Facts { pod, claims, events, unused_templates, translates, loans })
}

/// The cluster as the controller sees it. That takes the rights of `fit`.
async fn world_of(cluster: &Cluster, unexplained: &[&Facts]) -> anyhow::Result<World> {
    let pods = Vec::from_iter(unexplained.iter().map(|facts| &facts.pod));
    let claims = Vec::from_iter(unexplained.iter().flat_map(|facts| facts.unallocated()));
    let world = World::read(cluster, &pods, &claims, Purpose::Placing).await?;
    ensure!(world.volumes != Access::Forbidden && world.other_devices != Access::Forbidden, world.notes.join(" "));
    for note in &world.notes {
        warn(note);
    }
    Ok(world)
}

/// The cluster is read only if the controller has left a pod unexplained.
async fn explain(cluster: &Cluster, pods: Vec<Pod>) -> anyhow::Result<Vec<(Facts, Answer)>> {
    let all = futures::future::try_join_all(pods.into_iter().map(|pod| facts(cluster, pod))).await?;
    let is_unexplained = |facts: &Facts| facts.answer(None).state == State::Unexplained;
    let unexplained = Vec::from_iter(all.iter().filter(|facts| is_unexplained(facts)));
    let mut world = None;
    if !unexplained.is_empty() {
        match world_of(cluster, &unexplained).await {
            Ok(read) => world = Some(read),
            Err(error) => warn(&format!("the answer cannot be worked out here: {error:#}")),
        }
    }
    let explain_one = |facts: Facts| {
        let verdict = match &mut world {
            Some(world) if is_unexplained(&facts) => {
                let examination = world.examine(&Key::of(&facts.pod.metadata));
                Verdict::of(examination, facts.unallocated().all(|claim| world.is_foreign(claim)))
            }
            _ => None,
        };
        let answer = facts.answer(verdict);
        (facts, answer)
    };
    Ok(all.into_iter().map(explain_one).collect())
}

fn oldest(mut pods: Vec<Pod>) -> Vec<Pod> {
    pods.sort_by_key(|pod| pod.creation_timestamp());
    if pods.len() > MOST_PODS {
        eprintln!("{} pods wait; these are the oldest {MOST_PODS}.", pods.len());
    }
    pods.truncate(MOST_PODS);
    pods
}

fn text(answer: &Answer, wide: bool) -> String {
    let mut text = paint(BOLD, format!("{}/{} {}", answer.namespace, answer.pod, plain(&answer.headline))) + "\n";
    for paragraph in &answer.explanation {
        // Each of Tessera's sentences gets a line. kube-scheduler's message keeps its own lines.
        let separator = if paragraph.starts_with("kube-scheduler") { "\n" } else { ". " };
        for line in paragraph.split_inclusive(separator) {
            text += &format!("  {}\n", plain(line.trim_end()));
        }
    }
    if wide && let Some(message) = &answer.scheduler {
        text += &format!("  kube-scheduler says: {}\n", plain(message));
    }
    if let Some(next) = &answer.next {
        text += &format!("{} {}\n", paint(BOLD, "Next:"), plain(next));
    }
    text
}

/// Pods whose answers differ only in their own names.
struct Group<'a> {
    gist: String,
    first: &'a Answer,
    /// The names of the other pods.
    others: Vec<&'a str>,
}

impl Group<'_> {
    fn text(&self, wide: bool) -> String {
        let Group { first, others, .. } = self;
        let mut text = text(first, wide);
        if !others.is_empty() {
            let named = if wide { others.len() } else { others.len().min(MOST_NAMES) };
            let rest = if named < others.len() { " and others" } else { "" };
            text += &format!(
                "The same holds for {}: {}{rest}.\n",
                count(others.len(), "more pod"),
                others[..named].join(", ")
            );
        }
        text
    }
}

/// One answer for each group of alike pods.
fn text_of_groups(explained: &[(Facts, Answer)], wide: bool) -> Vec<String> {
    let mut groups: Vec<Group> = Vec::new();
    for (facts, answer) in explained {
        let gist = facts.gist(answer);
        // All members of a gang get one explanation, which may name one of them.
        let is_alike = |group: &&mut Group| group.gist == gist || group.first.says_the_same_as(answer);
        match groups.iter_mut().find(is_alike) {
            Some(group) => group.others.push(&answer.pod),
            None => groups.push(Group { gist, first: answer, others: Vec::new() }),
        }
    }
    groups.iter().map(|group| group.text(wide)).collect()
}

async fn of_workload(cluster: &Cluster, workload: &Workload, format: Format) -> anyhow::Result<()> {
    ensure!(!cluster.all_namespaces, "{workload} is looked for in one namespace; pass -n instead of -A");
    let members = workload::members(cluster, workload).await?;
    let summary = members.summary(workload);
    let explained = explain(cluster, oldest(members.waiting)).await?;
    let answers = Vec::from_iter(explained.iter().map(|(_, answer)| answer));
    format.show(&json!({"workload": workload.to_string(), "summary": summary, "items": answers}), |wide| {
        let heading = plain(&summary.join("\n  ")) + "\n";
        [vec![heading], text_of_groups(&explained, wide)].concat().join("\n")
    })
}

async fn of_pod(cluster: &Cluster, name: &str, format: Format) -> anyhow::Result<()> {
    let pod = cluster.scoped().get_opt(name).await.map_err(said)?;
    let pod =
        pod.with_context(|| format!("there is no pod {name} in {}; check the name, or pass -n", cluster.scope()))?;
    let (_, answer) = explain(cluster, vec![pod]).await?.remove(0);
    format.show(&answer, |wide| text(&answer, wide))
}

fn wants_gpus(spec: &PodSpec) -> bool {
    spec.resource_claims.is_some()
        || is_gated(spec)
        || !old_names(spec).is_empty()
        || !misspelt_names("", spec).is_empty()
}

pub async fn run(cluster: &Cluster, Arguments { target, output }: &Arguments) -> anyhow::Result<()> {
    let pods = match target.as_deref().map(Target::parse).transpose()? {
        Some(Target::Workload(workload)) => return of_workload(cluster, &workload, output.format).await,
        Some(Target::Pod(name)) if !cluster.all_namespaces => return of_pod(cluster, &name, output.format).await,
        Some(Target::Pod(name)) => {
            let pods =
                list(&cluster.all(), ListParams::default().fields(&format!("metadata.name={name}")), Some).await?;
            ensure!(!pods.is_empty(), "there is no such pod in any namespace");
            pods
        }
        None => {
            let asking = |pod: Pod| {
                (pod.spec.as_ref().is_some_and(wants_gpus) || asks_for_unserved_resource(&pod)).then_some(pod)
            };
            list(&cluster.scoped(), ListParams::default().fields("status.phase=Pending"), asking).await?
        }
    };
    let answers = Vec::from_iter(explain(cluster, oldest(pods)).await?.into_iter().map(|(_, answer)| answer));
    output.format.show(&json!({"items": answers}), |wide| {
        if answers.is_empty() {
            return format!("No pod waits for a GPU in {}.\n", cluster.scope());
        }
        Vec::from_iter(answers.iter().map(|answer| text(answer, wide))).join("\n")
    })
}
