//! Names what a Job, a Deployment or the like says to another stack outside its pods' templates. Admission sees only pods.

use serde_json::{Value, json};
use tessera_api::kai;

use super::mentions::mentions;
use super::table::{Place, Treatment, look_up};
use super::{Way, annotations_of, way};
use crate::lint::Finding;
use crate::lint::keys::sites::{Site, sites};

/// The scheduler that a workload gives to pods which name none.
fn scheduler_of(workload: &Value) -> Option<&str> {
    let is_volcanos = workload["apiVersion"].as_str().is_some_and(|version| version.starts_with("batch.volcano.sh/"));
    let default = if is_volcanos { Some("volcano") } else { None };
    workload["spec"]["schedulerName"].as_str().or(default)
}

fn of_owner(owner: &Site, pods: &[&Site]) -> Vec<Finding> {
    let outline = json!({"metadata": owner.object["metadata"], "spec": {"schedulerName": scheduler_of(owner.object)}});
    let said = mentions(&outline);
    if said.is_empty() {
        return Vec::new();
    }
    let asks_itself = said.iter().any(|mention| [kai::FRACTION, kai::MEMORY].contains(&mention.pattern));
    let asks = |pod: &Value| asks_itself || way(&annotations_of(pod), &pod["spec"]) != Way::Not;
    let Some(pod) = pods.iter().find(|pod| owner.contains(pod) && asks(pod.object)) else { return Vec::new() };
    let scheduler = pod.object["spec"]["schedulerName"].as_str().or(scheduler_of(owner.object));
    let own_stack = scheduler.and_then(|name| look_up(Place::Scheduler, name)).map(|(entry, _)| entry.stack);
    let said_by_pod = mentions(pod.object);

    let mut findings = Vec::new();
    for mention in said {
        let is_read_by_its_scheduler =
            own_stack == Some(mention.entry.stack) && mention.entry.place != Place::Scheduler;
        if is_read_by_its_scheduler || said_by_pod.iter().any(|other| other.field == mention.field) {
            continue;
        }
        let problem = match mention.entry.treatment {
            Treatment::Honoured(_) => format!("this has no effect here; move it to {}metadata.annotations", pod.path),
            Treatment::Warned(warning) => warning.into(),
            Treatment::Unused(_) => continue,
        };
        findings.push(Finding::warning(format!("{}{}", owner.path, mention.field), problem));
    }
    findings
}

/// The findings for whatever in `object` has pods that ask for GPUs, and is no pod itself.
pub fn of_workload(object: &Value) -> Vec<Finding> {
    let sites = sites(object);
    let (pods, owners): (Vec<_>, Vec<_>) = sites.iter().partition(|site| site.object["spec"]["containers"].is_array());
    owners.into_iter().flat_map(|owner| of_owner(owner, &pods)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(resource: &str) -> Value {
        json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {resource: "1"}}}]}})
    }

    fn found(workload: &Value) -> Vec<String> {
        of_workload(workload).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_name_on_the_workload_is_not_lost() {
        for (map, key, resource, words) in [
            ("labels", "kai.scheduler/queue", "nvidia.com/gpu", Some("GpuBudget")),
            ("labels", "kai.scheduler/queue", "cpu", None),
            ("annotations", "scheduling.volcano.sh/group-min-member", "nvidia.com/gpu", Some("gang-size")),
            ("annotations", "nvidia.com/nouse-gputype", "nvidia.com/gpu", Some("to spec.template.metadata")),
            ("annotations", "gpu-fraction", "cpu", Some("to spec.template.metadata")),
        ] {
            let mut job = json!({"metadata": {map: {key: "1"}}, "spec": {"template": template(resource)}});
            match words {
                Some(words) => assert!(matches!(&found(&job)[..], [one] if one.contains(words)), "{key}"),
                None => assert_eq!(found(&job), [""; 0], "{key}"),
            }
            job["spec"]["template"]["metadata"] = job["metadata"].clone();
            assert_eq!(found(&job), [""; 0], "the pod's own findings cover {key}");
        }
    }

    #[test]
    fn a_job_of_volcanos_is_told_about_its_scheduler_only() {
        let job = json!({
            "apiVersion": "batch.volcano.sh/v1alpha1",
            "metadata": {"annotations": {"volcano.sh/preemptable": "true"}},
            "spec": {"tasks": [{"template": template("nvidia.com/gpu")}]},
        });
        assert!(matches!(&found(&job)[..], [one] if one.starts_with("spec.schedulerName")), "{:?}", found(&job));
    }
}
