//! Other ways to install than Helm 4's, platforms with rules of their own, and the settings for stricter clusters.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::names::LABEL_PLACEHOLDER;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::machine::{Run, eventually};
use crate::workloads::by_controller;

const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(applied_as_argo_cd_does_it_shows_no_drift, "h100:4", strict, local_only),
        scenario!(helm_3_installs_upgrades_and_uninstalls, "h100:4", strict, local_only),
        scenario!(pods_are_admitted_under_the_rules_of_openshift_and_gke, "h100:4", strict, local_only),
        scenario!(callers_can_be_made_to_authenticate, "h100:4", strict, local_only),
        scenario!(counters_can_be_turned_off, "h100:4", beta),
    ]
}

fn run_a_share(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.submit(name, &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.running(name)?;
    holds!(by_controller(&cluster.claim_of(name)?))
}

fn uninstall(cluster: &Cluster, helm: &str) -> Result<()> {
    cluster.command(helm).args(["uninstall", "tessera", "--wait", "-n", NAMESPACE]).output_of()?;
    eventually("the pods to go", || {
        holds!(cluster.api.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods"))?.is_empty())
    })
}

/// Argo CD renders with no access to the cluster, runs no hook of an uninstall, and leaves Leases out.
fn rendered(cluster: &Cluster, values: &[&str]) -> Result<String> {
    let mut helm = cluster.chart_command("helm3", &["template", "--no-hooks", "--kube-version=1.34.3"], values);
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&helm.env("KUBECONFIG", "/dev/null").output_of()?)?;
    objects.retain(|object| object["kind"] != "Lease");
    Ok(json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
}

/// The paths at which the cluster's object lacks what the manifest says. The API server leaves out what is empty or false.
fn drift(path: &str, wanted: &Value, live: &Value) -> Vec<String> {
    match wanted {
        Value::Object(members) => {
            members.iter().flat_map(|(name, member)| drift(&format!("{path}.{name}"), member, &live[name])).collect()
        }
        Value::Array(all) if all.len() == items(live).len() => {
            all.iter().zip(items(live)).flat_map(|(item, live)| drift(&format!("{path}[]"), item, live)).collect()
        }
        _ if wanted == live || (live.is_null() && (wanted == false || wanted == "")) => Vec::new(),
        _ => vec![format!("{path} is {live}, not {wanted}")],
    }
}

fn applied_as_argo_cd_does_it_shows_no_drift(cluster: &Cluster) -> Result<()> {
    let values = [
        "authentication.metrics=true",
        "flowControl.enabled=true",
        "networkPolicy.enabled=true",
        "networkPolicy.apiServer[0].ipBlock.cidr=203.0.113.1/32",
    ];
    let manifest = rendered(cluster, &values)?;
    let kubectl = |words: &[&str]| cluster.command("kubectl").args(words).args(["-f", "-"]).output_with(&manifest);
    let containers = || {
        let pods = cluster.api.list("/api/v1/pods")?;
        anyhow::Ok(Value::from_iter(
            pods.iter().map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone()),
        ))
    };
    uninstall(cluster, "helm")?;
    kubectl(&["apply"])?;
    cluster.wait_until_serving()?;
    run_a_share(cluster, "first")?;

    let before = containers()?;
    for way in [
        &["apply"][..],
        &["apply"],
        &["apply", "--server-side", "--force-conflicts", "--field-manager=argocd-controller"],
    ] {
        ensure!(rendered(cluster, &values)? == manifest, "the chart does not render the same twice");
        kubectl(way)?;
        let live: Value = kubectl(&["get", "-o", "json"])?.parse()?;
        let differences = drift("", &manifest.parse::<Value>()?["items"], &live["items"]);
        ensure!(differences.is_empty(), "{differences:#?}");
    }
    cluster.says("gpu doctor", &["0 errors, 0 warnings"])?;
    ensure!(manifest.matches("admissions.enforcer/disabled").count() == 2, "AKS would change the webhooks");
    ensure!(containers()? == before, "a container was restarted");
    run_a_share(cluster, "second")?;

    cluster.clear()?;
    eventually("the holders to go", || holds!(cluster.holders()?.is_empty()))?;
    cluster.chart_command("helm", &["install", "--take-ownership", "--force-conflicts"], &values).output_of()?;
    uninstall(cluster, "helm")?;
    cluster.install(&[])
}

fn helm_3_installs_upgrades_and_uninstalls(cluster: &Cluster) -> Result<()> {
    uninstall(cluster, "helm")?;
    cluster.chart_command("helm3", &["install", "--wait"], &[]).output_of()?;
    cluster.wait_until_serving()?;
    run_a_share(cluster, "first")?;
    let container = cluster.running("first")?["status"]["containerStatuses"][0]["containerID"].take();
    cluster.chart_command("helm3", &["upgrade", "--wait"], &["image.tag=next"]).output_of()?;
    cluster.wait_until_serving()?;
    run_a_share(cluster, "second")?;
    ensure!(cluster.running("first")?["status"]["containerStatuses"][0]["containerID"] == container);
    cluster.clear()?;
    uninstall(cluster, "helm3")?;
    cluster.install(&[])
}

/// OpenShift's `restricted-v2` takes no user ID but the namespace's own and nothing of the host. Any other pod's account
/// must be allowed to use `privileged`.
fn impose_security_context_constraints(cluster: &Cluster) -> Result<()> {
    let is_restricted = "!object.spec.?hostPID.orValue(false) && !object.spec.?hostNetwork.orValue(false) \
        && !object.spec.?volumes.orValue([]).exists(volume, has(volume.hostPath)) \
        && object.spec.containers.all(c, !c.?securityContext.?privileged.orValue(false) \
           && c.?securityContext.?runAsUser.orValue(1000680000) == 1000680000)";
    let may_be_privileged = "authorizer.serviceAccount(request.namespace, object.spec.serviceAccountName) \
        .group('security.openshift.io').resource('securitycontextconstraints').namespace(request.namespace) \
        .name('privileged').check('use').allowed()";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
    let validation =
        json!({"expression": format!("({is_restricted}) || {may_be_privileged}"), "message": "no SCC admits it"});
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    cluster.api.create(POLICIES, &json!({"metadata": {"name": "scc"}, "spec": spec}))?;
    let binding = json!({"policyName": "scc", "validationActions": ["Deny"]});
    cluster.api.create(BINDINGS, &json!({"metadata": {"name": "scc"}, "spec": binding}))?;
    Ok(())
}

/// The strict profile has GKE's rule for critical pods.
fn pods_are_admitted_under_the_rules_of_openshift_and_gke(cluster: &Cluster) -> Result<()> {
    let is_refused = |namespace: &str, spec: &Value, words: &str| {
        let pod = json!({"metadata": {"name": "trial"}, "spec": spec});
        let answer = cluster.api.create(&format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), &pod);
        holds!(answer.as_ref().is_err_and(|error| format!("{error:#}").contains(words)), "{answer:?}")
    };
    let critical =
        json!({"containers": [{"name": "main", "image": "none"}], "priorityClassName": "system-node-critical"});
    is_refused("default", &critical, "insufficient quota")?;
    impose_security_context_constraints(cluster)?;
    for name in ["tessera-controller", "tessera-kubelet-plugin", "tessera-mps"] {
        eventually("the constraints", || {
            is_refused(NAMESPACE, &cluster.own_pods(name)?[0]["spec"], "no SCC admits it")
        })?;
    }

    let values = ["podSecurity.openShift=true", "autoscaler.placeholders=true", "imagePullSecrets[0].name=registry"];
    let found_out = cluster
        .chart_command("helm", &["template", "--kube-version=1.34.3", "--api-versions=security.openshift.io/v1"], &[])
        .output_of()?;
    ensure!(
        found_out == cluster.chart_command("helm", &["template", "--kube-version=1.34.3"], &values[..1]).output_of()?
    );
    cluster.install(&values)?;
    cluster.restart_plugins()?;
    cluster.says("gpu doctor --smoke", &["CUDA made a context"])?;
    let events = cluster.api.list(&format!("/api/v1/namespaces/{NAMESPACE}/events"))?;
    let is_of_smoke = |event: &&Value| text(&event["involvedObject"]["name"]).starts_with("tessera-smoke");
    ensure!(
        events.iter().filter(is_of_smoke).any(|event| text(&event["message"]).contains("(registry)")),
        "the smoke pod had no pull secret"
    );

    cluster.submit("all", &whole(4))?;
    cluster.running("all")?;
    cluster.submit("waiting", &share(json!({"memory": "1Gi"}), &[]))?;
    let placeholder = eventually("a placeholder", || {
        cluster
            .api
            .list(&format!("/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={LABEL_PLACEHOLDER}"))?
            .pop()
            .context("none")
    })?;
    ensure!(placeholder["spec"]["imagePullSecrets"] == json!([{"name": "registry"}]));
    cluster.end("all")?;
    cluster.running("waiting")?;
    cluster.clear()?;
    for collection in [BINDINGS, POLICIES] {
        cluster.api.delete(&format!("{collection}/scc"))?;
    }
    Ok(())
}

fn callers_can_be_made_to_authenticate(cluster: &Cluster) -> Result<()> {
    let authority = |file: &str| {
        anyhow::Ok(format!(
            "authentication.webhookClientCA={}",
            std::fs::read_to_string(cluster.machine.state.join(file))?
        ))
    };
    let ports = "controller.webhookPort=10250,controller.metricsPort=9401,kubeletPlugin.metricsPort=10250";
    cluster.install(&[ports, "authentication.metrics=true", &authority("pki/webhook-client.crt")?])?;
    for number in 0..4 {
        run_a_share(cluster, &format!("share-{number}"))?;
    }
    cluster.says("gpu top", &["share-3"])?;

    let is_unauthorized = |pod: &str, path: &str| {
        let answer = cluster.api.get_text(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{pod}/proxy{path}"));
        holds!(answer.as_ref().is_err_and(|error| format!("{error:#}").contains("401")), "{pod}{path}: {answer:?}")
    };
    for pod in cluster.own_pods("tessera-controller")? {
        let name = text(&pod["metadata"]["name"]);
        is_unauthorized(&format!("https:{name}:10250"), "/ledger")?;
        is_unauthorized(&format!("{name}:9401"), "/metrics")?;
        let log = cluster.kubectl(&["logs", "-n", NAMESPACE, name])?;
        ensure!(!log.contains("forwarding a review"), "{log}");
    }
    let plugin = format!("{}:10250", text(&cluster.own_pods("tessera-kubelet-plugin")?[0]["metadata"]["name"]));
    for path in ["/metrics", tessera_api::activity::PATH] {
        is_unauthorized(&plugin, path)?;
    }
    cluster.clear()?;

    // The API server has no certificate from this one.
    cluster.upgrade(&[&authority("pki/apiserver.crt")?])?;
    eventually("the leader to notice", || {
        let metrics = cluster
            .api
            .get_text(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{}:9400/proxy/metrics", cluster.leader()?))?;
        holds!(
            metrics.lines().any(|line| line.starts_with("tessera_webhooks_reachable") && line.ends_with(" 0.0")),
            "{metrics}"
        )
    })?;
    cluster.says("gpu doctor", &["must have a client certificate"])?;
    cluster.install(&[])
}

fn counters_can_be_turned_off(cluster: &Cluster) -> Result<()> {
    let has_counters =
        || anyhow::Ok(cluster.slices(cluster.node())?.iter().any(|slice| !slice["spec"]["sharedCounters"].is_null()));
    ensure!(has_counters()?);
    cluster.install(&["kubeletPlugin.counters=Off"])?;
    eventually("the counters to go", || holds!(!has_counters()?))?;
    cluster.submit("slice", &tessera_allocator::requests::slice("1g.10gb"))?;
    cluster.running("slice")?;
    Ok(())
}
