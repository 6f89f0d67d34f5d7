//! `kubectl gpu` against a cluster, with its output in golden files.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request, share, whole};
use tessera_api::names::{CLASS_GPU, CLASS_MIG};
use tessera_simulator::Fault;

use super::{Scenario, scenario};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::golden::{Transcript, output};
use crate::machine::{Run, eventually};
use crate::workloads::{collection, is_ready, pod, pod_of, set_script};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(status_why_fit_and_top_answer, "h100:4", local_only),
        scenario!(top_lists_each_pod_of_a_claim_on_its_own_device, "h100:4"),
        scenario!(draining_a_gpu_keeps_to_disruption_budgets, "h100:4", local_only),
        scenario!(lint_and_admission_find_the_same_mistakes, "h100:4"),
        scenario!(doctor_names_each_fault_and_its_fix, "h100:4", local_only),
    ]
}

/// A pod with a claim of its own name, so that nothing in the output is random.
fn start(cluster: &Cluster, name: &str, devices: Value, script: &str) -> Result<()> {
    let own = name.rsplit('/').next();
    cluster.api.create(
        &collection("resourceclaims", name),
        &json!({"metadata": {"name": own}, "spec": {"devices": devices}}),
    )?;
    let mut pod = pod(name, json!([{"name": "gpu", "resourceClaimName": own}]));
    set_script(&mut pod, script);
    cluster.api.create(&collection("pods", name), &pod)?;
    Ok(())
}

/// Fills three of four GPUs with busy and idle pods of each kind.
pub fn populate(cluster: &Cluster) -> Result<()> {
    let gpus = cluster.gpus()?.gpus;
    let on = |attribute, index: usize| one_of(attribute, &[&gpus[index].uuid]);
    let slice = |profile| request(CLASS_MIG, 1, &[&one_of("profile", &[profile]), &on("parentUUID", 1)]);
    let load = |memory, percent| format!("gpu-load --memory {memory} --utilization {percent} &");
    for (name, devices, script) in [
        ("notebook", request(CLASS_GPU, 1, &[&on("uuid", 0)]), load("6Gi", 0)),
        ("finetune", slice("4g.40gb"), load("31Gi", 90)),
        ("other/ranker", slice("2g.20gb"), load("3Gi", 0)),
        ("chat", share(json!({"memory": "30Gi", "compute": 60}), &[&on("parentUUID", 2)]), load("28Gi", 45)),
        ("other/embed", share(json!({"memory": "20Gi", "compute": 40}), &[&on("parentUUID", 2)]), load("2Gi", 0)),
    ] {
        start(cluster, name, devices, &script)?;
        cluster.told(name, &["GpuAllocated"])?;
    }
    cluster.says("gpu top -A", &["6Gi/", "90%", "3Gi/", "45%", "2Gi/"])?;
    Ok(())
}

fn status_why_fit_and_top_answer(cluster: &Cluster) -> Result<()> {
    cluster.install(&["controller.saveAfterSeconds=0"])?;
    populate(cluster)?;
    start(cluster, "train", whole(2), "")?;
    start(cluster, "huge", share(json!({"memory": "100Gi"}), &[]), "")?;
    cluster
        .api
        .create(&collection("pods", "lost"), &pod("lost", json!([{"name": "gpu", "resourceClaimName": "missing"}])))?;
    cluster.kubectl(&[
        "apply",
        "-f",
        &cluster.machine.repo.join("deploy/examples/old-style.yaml").to_string_lossy(),
    ])?;
    for pod in ["train", "huge", "old-style"] {
        cluster.told(pod, &["FailedScheduling"])?;
    }
    for pod in ["train", "huge"] {
        cluster.told(pod, &["GpuPending"])?;
    }

    let mut transcript = Transcript::new(cluster);
    transcript
        .run(&["gpu status", "gpu status -n other -o wide", "gpu status -n other -o yaml", "gpu status node-9"])?
        .compare_with("status")?;
    transcript
        .run(&["gpu top -A", "gpu top --idle -n other", "gpu top chat -o yaml", "gpu top --idle 1h"])?
        .compare_with("top")?;
    transcript.run(&[
        "gpu fit",
        "gpu fit 1g.10gb",
        "gpu fit 10Gi --compute 25 -o json",
        "gpu fit 2 --at-least 1",
        "gpu fit --model t4,",
    ])?;
    transcript
        .run(&["gpu fit -f deploy/examples/mig-pair.yaml", "gpu fit -f deploy/examples/old-style.yaml", "gpu fit ten"])?
        .compare_with("fit")?;

    // This user may read pods and events of one namespace, and nothing else.
    cluster.kubectl(&["create", "role", "tenant", "--verb=get,list", "--resource=pods,events"])?;
    cluster.kubectl(&["create", "rolebinding", "tenant", "--role=tenant", "--user=tenant"])?;
    transcript
        .run(&[
            "gpu why train",
            "gpu why huge --as tenant -o json",
            "gpu why lost",
            "gpu why old-style",
            "gpu why pod/notebook",
            "gpu why nobody",
        ])?
        .compare_with("why")?;
    ensure!(output(cluster, "gpu why train --as tenant")? == output(cluster, "gpu why train")?);
    cluster.says("gpu why -A", &["default/train", "default/huge", "default/lost", "default/old-style"])?;
    cluster.submit_running("crashing", &whole(1), "exit 1;")?;
    cluster.says("gpu why crashing", &["keeps ending", "logs --previous"])?;
    let mut slip = pod("slip", Value::Null);
    slip["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpus": "1"}});
    cluster.api.create(&collection("pods", "slip"), &slip)?;
    cluster.says("gpu why", &["did you mean nvidia.com/gpu?"])?;
    cluster.says("gpu fit 1g.5gb", &["profiles of NVIDIA H100", "1g.10gb, "])?;
    cluster.says("gpu status --as tenant", &["tessera-viewer", "[exit 2]"])?;
    cluster.kubectl(&["create", "clusterrolebinding", "tenant", "--clusterrole=tessera-viewer", "--user=tenant"])?;
    cluster.kubectl(&[
        "create",
        "rolebinding",
        "tenant",
        "-n",
        "tessera-system",
        "--role=tessera-top",
        "--user=tenant",
    ])?;
    for command in ["status", "fit", "top -A", "doctor"] {
        cluster.command("kubectl").arg("gpu").args(command.split(' ')).arg("--as=tenant").output_of()?;
    }
    cluster.kubectl(&["delete", "clusterrolebinding", "tenant"])?;

    transcript
        .run(&[
            "gpu __complete -- d",
            "gpu __complete -- why -n other ",
            "gpu __complete -- top -o j",
            "gpu completion kubectl",
        ])?
        .compare_with("completion")?;
    let kubeconfig = cluster.machine.state.join("kubeconfig");
    let mut bare = cluster.machine.command("kubectl-gpu");
    let status =
        bare.env_remove("KUBECONFIG").args(["status", "--context=dev", "--kubeconfig"]).arg(kubeconfig).output_of()?;
    ensure!(
        status.starts_with("node-1")
            && cluster.command("kubectl-gpu").env("CLICOLOR_FORCE", "1").arg("status").output_of()?.contains('\x1b')
    );
    Ok(())
}

fn top_lists_each_pod_of_a_claim_on_its_own_device(cluster: &Cluster) -> Result<()> {
    let names = ["left", "right"];
    let requests = names.map(|name| json!({"name": name, "exactly": {"deviceClassName": "mig.nvidia.com"}}));
    let claim = json!({"metadata": {"name": "common"}, "spec": {"devices": {"requests": requests}}});
    cluster.api.create(&collection("resourceclaims", "common"), &claim)?;
    for name in names {
        let mut pod = pod(name, json!([{"name": "gpu", "resourceClaimName": "common"}]));
        set_script(&mut pod, "gpu-load --memory 3Gi &");
        pod["spec"]["containers"][0]["resources"]["claims"][0]["request"] = name.into();
        cluster.api.create(&collection("pods", name), &pod)?;
    }
    eventually("one busy row for each pod", || {
        let table: Value = cluster.kubectl(&["gpu", "top", "-o", "json"])?.parse()?;
        let rows = items(&table["items"]);
        ensure!(rows.iter().map(|row| &row["pod"]).eq(&names.map(Value::from)), "{table}");
        let is_busy = |row: &Value| row["activity"]["memoryMiB"] == 3072 && row["activity"]["idleSeconds"].is_null();
        holds!(rows.iter().all(is_busy), "{table}")
    })
}

fn draining_a_gpu_keeps_to_disruption_budgets(cluster: &Cluster) -> Result<()> {
    let gpus = cluster.gpus()?.gpus;
    let small = |selectors: &[&str]| share(json!({"memory": "1Gi"}), selectors);
    start(cluster, "bare", small(&[&one_of("parentUUID", &[&gpus[0].uuid])]), "")?;
    cluster.running("bare")?;
    let mut transcript = Transcript::new(cluster);
    transcript.run(&[
        "gpu cordon node-1 1",
        "gpu cordon node-1/1",
        &format!("gpu cordon {}", gpus[2].uuid),
        "gpu cordon node-1 3",
        "gpu cordon node-1 4",
    ])?;
    cluster.template("small", &small(&[]))?;
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": pod_of("web", "small")["spec"]});
    let deployment = json!({"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template}});
    cluster.api.create("/apis/apps/v1/namespaces/default/deployments", &deployment)?;
    let web = cluster.pod_labelled("app=web", is_ready)?;
    cluster.kubectl(&["create", "pdb", "web", "--selector=app=web", "--min-available=1"])?;
    start(cluster, "kept-off", whole(1), "")?;
    cluster.told("kept-off", &["GpuPending", "cordoned"])?;
    cluster.end("kept-off")?;

    transcript.run(&["gpu uncordon node-1 1", "gpu drain node-1 0", "gpu drain node-1 0 --force --dry-run"])?;
    cluster.says(
        "gpu drain node-1 0 --force --timeout 1s",
        &["disruption budget", "still on it: default/web", "[exit 1]"],
    )?;
    cluster.gone("bare")?;
    cluster.running(&web)?;
    cluster.kubectl(&["delete", "pdb", "web"])?;
    transcript.run(&["gpu drain node-1 0"])?;
    ensure!(cluster.sees(&cluster.pod_labelled("app=web", is_ready)?)?[0].contains(&gpus[1].uuid));
    transcript
        .run(&["gpu status", "gpu uncordon node-1 0", "gpu uncordon node-1 2", "gpu uncordon node-1 3"])?
        .compare_with("drain")
}

fn lint_and_admission_find_the_same_mistakes(cluster: &Cluster) -> Result<()> {
    let file = "e2e/golden/mistakes.yaml";
    let mut transcript = Transcript::new(cluster);
    transcript.run(&["gpu lint --strict -R deploy/examples", &format!("gpu lint {file}")])?;
    transcript.run(&[&format!("apply --dry-run=server -f {file}"), "gpu lint missing.yaml"])?.compare_with("lint")?;
    cluster.without_controller(|| {
        holds!(!output(cluster, &format!("apply --dry-run=server -f {file}"))?.contains("denied"))
    })
}

fn doctor_names_each_fault_and_its_fix(cluster: &Cluster) -> Result<()> {
    let local = Local::find(&cluster.machine)?;
    let config = cluster.machine.state.join("containerd.toml");
    let mut transcript = Transcript::new(cluster);
    cluster.says("gpu doctor", &["0 errors, 0 warnings"])?;
    transcript.run(&["gpu doctor --smoke"])?;

    let original = fs::read_to_string(&config)?;
    let nvidia = "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.nvidia]\nruntime_type = \"io.containerd.runc.v2\"\n\
                  options = { BinaryName = \"/usr/bin/nvidia-container-runtime\" }\n";
    local.without("containerd", || {
        Ok(fs::write(&config, original.replace("enable_cdi = true", "enable_cdi = false") + nvidia)?)
    })?;
    cluster.fault(Fault::Xid { gpu: 2, code: 79 })?;
    cluster.without_controller(|| {
        cluster.says("gpu doctor", &["CDI off", "NVIDIA_VISIBLE_DEVICES", "XID 79", "it is off"])?;
        transcript.run(&["gpu doctor"])?.compare_with("doctor")?;
        ensure!(
            cluster.devices(cluster.node())?.is_empty()
                && text(&cluster.gpu_node(cluster.node())?["summary"]).contains("enable_cdi")
        );
        cluster.fault(Fault::Recover { gpu: 2 })?;
        local.without("containerd", || Ok(fs::write(&config, &original)?))
    })?;

    let webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/tessera";
    let original = cluster.api.get(webhooks)?["webhooks"].take();
    let mut misdirected = original.clone();
    misdirected[0]["clientConfig"]["service"]["path"] = "/nowhere".into();
    cluster.api.patch(webhooks, &json!({"webhooks": misdirected}))?;
    cluster.says("gpu doctor", &["does not reach"])?;
    cluster.api.patch(webhooks, &json!({"webhooks": original}))?;

    let policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    let bindings = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
    let rule = json!({"apiGroups": ["resource.k8s.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["resourceslices"]});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false", "message": "no slices"}]});
    cluster.api.create(policies, &json!({"metadata": {"name": "deny"}, "spec": policy}))?;
    cluster.api.create(
        bindings,
        &json!({"metadata": {"name": "deny"}, "spec": {"policyName": "deny", "validationActions": ["Deny"]}}),
    )?;
    eventually("the policy to take effect", || {
        let spec = json!({"driver": "other.example", "allNodes": true, "pool": {"name": "p", "resourceSliceCount": 1}});
        let slice = json!({"metadata": {"name": "trial"}, "spec": spec});
        let made = cluster.api.create("/apis/resource.k8s.io/v1/resourceslices?dryRun=All", &slice);
        holds!(made.is_err_and(|error| format!("{error:#}").contains("no slices")))
    })?;
    for pod in cluster.own_pods("tessera-kubelet-plugin")? {
        cluster.api.delete(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{}", text(&pod["metadata"]["name"])))?;
    }
    cluster.says("gpu doctor", &["refused the ResourceSlices", "no slices"])?;
    for collection in [bindings, policies] {
        cluster.api.delete(&format!("{collection}/deny"))?;
    }
    cluster.says("gpu doctor", &["0 errors, 0 warnings"])?;
    Ok(())
}
