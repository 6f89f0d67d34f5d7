//! `kubectl gpu lint`: the checks of admission, and those that the API server would make, with no cluster.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::Args;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate};
use kube::Resource;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tessera_allocator::Catalog;
use tessera_allocator::lint::{self, Finding};
use tessera_allocator::requests::standard_catalog;
use tessera_api::gpubudget::{GpuBudget, GpuBudgetSpec};
use tessera_api::gpunode::Level;
use tessera_api::legacy;
use tessera_api::pods::containers_at;

use crate::Passed;
use crate::manifests::{self, Manifest, with_quantities_as_text};
use crate::output::{Output, count, level, plain};

const KINDS: [&str; 3] = ["ResourceClaim", "ResourceClaimTemplate", "DeviceClass"];
const API_VERSION: &str = "resource.k8s.io/v1";

#[derive(Args)]
pub struct Arguments {
    /// YAML or JSON files of up to 16 MiB, folders of them, or - for standard input
    #[arg(value_name = "FILE", required_unless_present = "filename")]
    files: Vec<PathBuf>,
    /// The same, by kubectl's flag
    #[arg(short, long, value_name = "FILE", value_delimiter = ',')]
    filename: Vec<PathBuf>,
    /// Read the folders within folders too
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Located {
    file: String,
    line: usize,
    object: String,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Default, Serialize)]
struct Report {
    objects: usize,
    findings: Vec<Located>,
}

impl Report {
    fn count_of(&self, level: Level) -> usize {
        self.findings.iter().filter(|located| located.finding.level == level).count()
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for Located { file, line, object, finding } in &self.findings {
            let message = plain(format!("{object} {finding}").trim_start());
            text += &format!("{file}:{line}: {}: {message}\n", level(finding.level));
        }
        let objects = count(self.objects, "object");
        let errors = count(self.count_of(Level::Error), "error");
        let warnings = count(self.count_of(Level::Warning), "warning");
        text + &format!("{objects} checked: {errors}, {warnings}\n")
    }
}

/// Adds a finding for each field of `given` that was lost when it was read as its type and written back as `kept`.
fn find_unknown_fields(path: &str, given: &Value, kept: &Value, findings: &mut Vec<Finding>) {
    for (key, value) in given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        match kept.get(key) {
            Some(kept) => find_unknown_fields(&format!("{path}.{key}"), value, kept, findings),
            None if key == "deviceClassName" => findings.push(Finding::error(
                format!("{path}.{key}"),
                "unknown field here; move it, and the rest of the request, under `exactly`",
            )),
            None => findings.push(Finding::error(
                format!("{path}.{key:.60}"),
                "unknown field; check its spelling and indentation with `kubectl explain`",
            )),
        }
    }
    if let (Value::Array(given), Value::Array(kept)) = (given, kept) {
        for (index, (value, kept)) in given.iter().zip(kept).enumerate() {
            find_unknown_fields(&format!("{path}[{index}]"), value, kept, findings);
        }
    }
}

/// The fields that type `T` cannot read, or does not have.
fn form<T: DeserializeOwned + Serialize>(object: &Value) -> Vec<Finding> {
    let mut findings = Vec::new();
    match serde_path_to_error::deserialize::<_, T>(object) {
        Ok(typed) => find_unknown_fields("spec", &object["spec"], &serde_json::json!(typed)["spec"], &mut findings),
        Err(error) => findings.push(Finding::error(error.path().to_string(), error.inner().to_string())),
    }
    findings
}

fn of_dra(manifest: &Manifest, catalog: &mut Catalog) -> Vec<Finding> {
    let Some(kind) = KINDS.into_iter().find(|kind| kind.eq_ignore_ascii_case(manifest.kind())) else {
        return Vec::new();
    };
    let mut object = with_quantities_as_text(manifest.object.clone());
    let version = manifest.object["apiVersion"].as_str().unwrap_or_default();
    let mut findings = Vec::new();
    if kind != manifest.kind() {
        findings.push(Finding::error("kind", format!("the API server takes only {kind}")));
    }
    match version {
        // It has the same fields.
        API_VERSION | "resource.k8s.io/v1beta2" => {}
        _ if version.starts_with("resource.k8s.io/") => {
            return vec![Finding::warning(
                "apiVersion",
                format!("{version:.40} is off by default from Kubernetes 1.34, and was not checked; use {API_VERSION}"),
            )];
        }
        _ if version.contains('/') && !version.to_lowercase().starts_with("resource") => return Vec::new(),
        _ => findings.push(Finding::error("apiVersion", format!("use {API_VERSION}"))),
    }
    object["apiVersion"] = API_VERSION.into();
    object["kind"] = kind.into();
    let of_form = match kind {
        "ResourceClaim" => form::<ResourceClaim>(&object),
        "ResourceClaimTemplate" => form::<ResourceClaimTemplate>(&object),
        _ => form::<DeviceClass>(&object),
    };
    findings.extend(if of_form.is_empty() { lint::object(&object, catalog) } else { of_form });
    findings
}

fn of_budget(manifest: &Manifest) -> Vec<Finding> {
    let version = manifest.object["apiVersion"].as_str().unwrap_or_default();
    if !manifest.kind().eq_ignore_ascii_case(&GpuBudget::kind(&())) {
        return Vec::new();
    }
    for (field, given, wanted) in
        [("kind", manifest.kind(), GpuBudget::kind(&())), ("apiVersion", version, GpuBudget::api_version(&()))]
    {
        if given != wanted {
            return vec![Finding::error(field, format!("use {wanted}"))];
        }
    }
    let mut findings = form::<GpuBudget>(&manifest.object);
    if let Ok(spec) = GpuBudgetSpec::deserialize(&manifest.object["spec"]) {
        findings.extend(spec.check().err().map(Finding::from));
    }
    findings
}

/// A typo such as `limit:` hides a request for a GPU. These are warnings, since a later Kubernetes may know the field.
fn unknown_in_containers(path: &str, given: &Value, spec: &PodSpec) -> Vec<Finding> {
    let kept = serde_json::json!(spec);
    let mut findings = Vec::new();
    for list in ["initContainers", "containers"] {
        find_unknown_fields(&format!("{path}spec.{list}"), &given[list], &kept[list], &mut findings);
    }
    findings.into_iter().map(|finding| Finding::warning(finding.field, finding.problem)).collect()
}

/// What a custom resource has under `spec.containers` need not be a pod's.
fn of_pod(path: &str, pod: &Value, is_custom: bool) -> Vec<Finding> {
    let given = with_quantities_as_text(pod["spec"].clone());
    let spec: PodSpec = match serde_path_to_error::deserialize(&given) {
        Ok(spec) => spec,
        Err(error) => {
            let field = format!("{path}spec.{}", error.path());
            if is_custom {
                return vec![Finding::warning(field, format!("not checked, since it is no pod's: {}", error.inner()))];
            }
            return vec![Finding::error(field, error.inner().to_string())];
        }
    };
    let mut findings = Vec::from_iter(legacy::plan(&format!("{path}spec"), &spec, 1).err().map(Finding::from));
    findings.extend(unknown_in_containers(path, &given, &spec));
    findings.extend(lint::old_names(&format!("{path}spec"), &spec));
    findings.extend(lint::other_stacks::findings(path, pod));
    findings.extend(of_claim_names(path, &spec));
    findings
}

/// Finds containers that name a claim which the pod lacks, and claims that no container names.
fn of_claim_names(path: &str, spec: &PodSpec) -> Vec<Finding> {
    let entries = spec.resource_claims.as_deref().unwrap_or_default();
    let mut findings = Vec::new();
    let mut used = Vec::new();
    for (field, container) in containers_at(&format!("{path}spec"), spec) {
        for claim in container.resources.iter().flat_map(|resources| resources.claims.iter().flatten()) {
            used.push(&claim.name);
            if entries.iter().all(|entry| entry.name != claim.name) {
                let problem = format!("the pod has no claim {:.63}; add it to resourceClaims", claim.name);
                findings.push(Finding::error(format!("{field}.resources.claims"), problem));
            }
        }
    }
    let unused = entries.iter().enumerate().filter(|(_, entry)| !used.contains(&&entry.name));
    findings.extend(unused.map(|(index, _)| {
        Finding::warning(
            format!("{path}spec.resourceClaims[{index}]"),
            "no container gets this claim's devices; name it in resources.claims",
        )
    }));
    findings
}

fn of_object(manifest: &Manifest, catalog: &mut Catalog) -> Vec<Finding> {
    let mut findings = of_dra(manifest, catalog);
    // A claim, template or class of the right form has had its keys checked.
    let mut of_keys = lint::keys(&manifest.object);
    of_keys.retain(|of_key| findings.iter().all(|finding| finding.field != of_key.field));
    findings.extend(of_keys);
    findings.extend(of_budget(manifest));
    if manifest.repeats_a_key {
        findings.push(Finding::warning("YAML", "a map has a key twice, and only the last value counts; remove one"));
    }
    if manifest.kind() == "ComputeDomain" {
        let problem = "Tessera has no ComputeDomains; keep the pods that use it on nodes with NVIDIA's DRA driver";
        findings.push(Finding::warning("kind", problem));
    }
    findings.extend(lint::other_stacks::of_workload(&manifest.object));
    findings.extend(manifest.pods().into_iter().flat_map(|(path, pod)| of_pod(&path, pod, manifest.is_custom())));
    findings
}

/// Classes in any of the files serve the claims of all of them.
fn check(files: &[(String, String)]) -> Report {
    let mut report = Report::default();
    let mut catalog = standard_catalog();
    let mut all = Vec::new();
    for (file, text) in files {
        for parsed in manifests::parse(text) {
            if let Ok(manifest) = &parsed
                && manifest.kind() == "DeviceClass"
                && let Ok(class) = serde_json::from_value(manifest.object.clone())
            {
                catalog.set_class(&class);
            }
            all.push((file, parsed));
        }
    }
    let filled = HashSet::<&String>::from_iter(all.iter().map(|(file, _)| *file));
    for (file, _) in files.iter().filter(|(file, _)| !filled.contains(file)) {
        let level = if filled.is_empty() { Level::Error } else { Level::Warning };
        let problem = "it holds no object; check the file, or the command that wrote it".into();
        let finding = Finding { level, field: "input".into(), problem };
        report.findings.push(Located { file: file.clone(), line: 1, object: String::new(), finding });
    }
    for (file, parsed) in all {
        let mut add = |line: usize, object: &str, finding: Finding| {
            report.findings.push(Located { file: file.clone(), line, object: object.into(), finding });
        };
        match parsed {
            Err(error) => add(error.line, "", Finding::error("not YAML", error.message)),
            Ok(manifest) if manifest.kind().is_empty() => {
                add(manifest.line, "", Finding::error("kind", "missing, so this is no Kubernetes object"));
            }
            Ok(manifest) => {
                report.objects += 1;
                let object = format!("{:.60}/{:.253}", manifest.kind(), manifest.name());
                for finding in of_object(&manifest, &mut catalog) {
                    add(manifest.line, &object, finding);
                }
            }
        }
    }
    report
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Passed> {
    let mut files = Vec::new();
    for given in arguments.files.iter().chain(&arguments.filename) {
        for path in manifests::files_in(given, arguments.recursive)? {
            files.push((path.display().to_string(), manifests::text_of(&path)?));
        }
    }
    let report = check(&files);
    arguments.output.format.show(&report, |_wide| report.text())?;
    let fails_on_warnings = arguments.strict && report.count_of(Level::Warning) > 0;
    Ok(report.count_of(Level::Error) == 0 && !fails_on_warnings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(text: &str) -> Vec<String> {
        let report = check(&[("file".into(), text.into())]);
        report.findings.iter().map(|located| format!("{:?} {}", located.finding.level, located.finding)).collect()
    }

    fn pod_with(fields: &str) -> String {
        format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: a}}\nspec:\n  containers: [{{name: main}}]\n  {fields}\n")
    }

    #[test]
    fn what_kubectl_takes_is_read() {
        let json = r#"{"kind": "Pod", "spec": {"containers": [{"name": "a\/b"}]}}"#;
        let aliases = format!("tolerations: [&t {{key: a}}{}]", ", *t".repeat(200));
        for (text, objects) in [
            (pod_with("volumes: [{name: v, configMap: {name: c, defaultMode: 0755}}]"), 1),
            (pod_with("volumes: [{name: v, secret: {defaultMode: 0o400}, emptyDir: {sizeLimit: 1e9}}]"), 1),
            (pod_with("terminationGracePeriodSeconds: 30.0\n  priority: 1_000\n  hostIPC: yes\n  hostPID: Off"), 1),
            (pod_with("nodeSelector: {a: , 5: b}\n  volumes:\n  tolerations: [~]"), 1),
            (pod_with("<<: {restartPolicy: Never}\n..."), 1),
            (pod_with("nodeSelector: {commit: 123e456}"), 1),
            (format!("{json}\nnull\n{json}"), 2),
            (pod_with(&aliases), 1),
            (format!("---\n{0}---# next\n{0}---\n", pod_with("")), 2),
            (r#"{"kind": "PodList", "items": [{"spec": {"containers": []}}]}"#.into(), 1),
            (format!("{json}\n\t{json}{json}"), 3),
            (format!(r#"{{"kind": "List", "items": [{{"kind": "List", "items": [{json}]}}, {json}]}}"#), 2),
        ] {
            assert_eq!(findings(&text), [""; 0], "{text}");
            assert_eq!(check(&[("file".into(), text.clone())]).objects, objects, "{text}");
        }
    }

    #[test]
    fn nothing_is_lost_in_silence() {
        assert!(
            matches!(&findings(&pod_with("priority: 1\n  priority: 2"))[..], [one] if one.starts_with("Warning YAML"))
        );
        for text in ["", "# nothing\n---\n", "{\"kind\": \"List\", \"items\": []}", "kind: List\nitems:"] {
            assert!(matches!(&findings(text)[..], [one] if one.contains("holds no object")), "{text}");
        }
        let beside = check(&[("a".into(), pod_with("")), ("-".into(), String::new())]).findings;
        assert!(matches!(&beside[..], [one] if one.file == "-" && one.finding.level == Level::Warning));
        let after_end = findings(&format!("{0}...\n{0}", pod_with("")));
        assert!(matches!(&after_end[..], [one] if one.contains("---")), "{after_end:?}");
        let typo = findings(&pod_with("initContainers: [{name: a, resources: {limit: {nvidia.com/gpu: 1}}}]"));
        assert!(
            matches!(&typo[..], [one] if one.starts_with("Warning spec.initContainers[0].resources.limit:")),
            "{typo:?}"
        );
    }

    #[test]
    fn containers_of_another_form_are_an_error_only_in_kubernetes_own_kinds() {
        for (version, start) in [("example.com/v1", "Warning spec.containers[0]"), ("v1", "Error spec.containers[0]")] {
            let found = findings(&format!("apiVersion: {version}\nkind: Pod\nspec: {{containers: [web, cache]}}"));
            assert!(matches!(&found[..], [one] if one.starts_with(start)), "{found:?}");
        }
    }

    #[test]
    fn where_the_parser_is_stricter_than_kubectl_the_fix_is_given() {
        for (fields, fix) in [("args: [python, -]", "write \"-\""), ("args: [a]# why", "a space before the #")] {
            let found = findings(&pod_with(fields));
            assert!(matches!(&found[..], [one] if one.contains(fix)), "{found:?}");
        }
    }

    #[test]
    fn a_budget_is_checked() {
        let budget = |spec: &str| {
            findings(&format!(
                "apiVersion: tessera.dev/v1alpha1\nkind: GpuBudget\nmetadata: {{name: a}}\nspec: {{{spec}}}"
            ))
        };
        assert_eq!(budget("namespaceSelector: {matchLabels: {}}, guaranteed: 2, limit: 2.5, models: []"), [""; 0]);
        for (spec, start) in [
            ("namespaceSelector: {}, guaranteed: 2, limit: 1", "Error spec.limit"),
            ("namespaceSelector: {}, guaranteed: 2, limits: 4", "Error spec.limits"),
            ("namespaceSelector: {team: a}, guaranteed: 2", "Error spec.namespaceSelector.team"),
            ("namespaceSelector: {}, guaranteed: many", "Error spec.guaranteed"),
        ] {
            assert!(matches!(&budget(spec)[..], [one] if one.starts_with(start)), "{:?}", budget(spec));
        }
    }

    #[test]
    fn a_workloads_keys_are_checked_where_they_stand() {
        let job = |own: &str, of_pods: &str| {
            findings(&format!(
                "kind: Job\nmetadata: {{annotations: {{{own}}}}}\nspec:\n  template:\n    \
                 metadata: {{annotations: {{{of_pods}}}}}\n    spec: {{containers: [{{name: main}}]}}"
            ))
        };
        assert_eq!(job("", "tessera.dev/gpu: 10Gi"), [""; 0]);
        for (found, start, words) in [
            (job("", "tessera.dev/gpu: 2"), "Error spec.template.metadata.annotations[tessera.dev/gpu]", "\"2\""),
            (job("", "tessera.dev/cuda-version: 12.4"), "Error spec.template.metadata", "in quotes"),
            (job("tessera.dev/gpu: 10Gi", ""), "Warning metadata", "spec.template.metadata.annotations"),
        ] {
            assert!(matches!(&found[..], [one] if one.starts_with(start) && one.contains(words)), "{found:?}");
        }
    }
}
