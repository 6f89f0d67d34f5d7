//! Claims for whole GPUs: isolation, selectors, waiting, and the shipped examples.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, one_of, request, whole};
use tessera_api::names::{CLASS_GPU, DRIVER};

use super::{Scenario, scenario};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, items, text};
use crate::demo::run_examples;
use crate::workloads::{by_controller, collection, container, devices, long_time_slice, pod, pod_of};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(examples_run, "h100:8"),
        scenario!(examples_run, "h100:8", beta),
        scenario!(pods_cannot_open_each_others_gpus, "h100:8"),
        scenario!(specs_are_valid_and_run_no_hook_on_the_node, "h100:8", local_only),
        scenario!(a_ninth_pod_waits_for_one_to_end, "h100:8"),
        scenario!(several_claims_and_a_request_per_container, "h100:8"),
        scenario!(bad_claims_are_explained_and_others_go_on, "h100:8"),
        scenario!(whole_gpus_run_with_the_controller_stopped, "h100:8"),
        scenario!(selectors_pick_on_a_mixed_node, "h100:1,a10g:1,t4:2"),
    ]
}

fn examples_run(cluster: &Cluster) -> Result<()> {
    for pod in run_examples(cluster)? {
        ensure!(by_controller(&cluster.claim_of(&pod)?), "the allocation of {pod} is not the controller's");
    }
    cluster.told("whole-gpu", &["GpuAllocated", "a whole NVIDIA", &devices(&cluster.claim_of("whole-gpu")?)[0]])?;
    let own = cluster.sees("whole-gpu")?;
    let shared = cluster.sees("shared-claim-1")?;
    ensure!(
        own.len() == 1 && shared.len() == 1 && own != shared && shared == cluster.sees("shared-claim-2")?,
        "{own:?} {shared:?}"
    );
    ensure!(cluster.sees_in("mps-containers", "first")? == cluster.sees_in("mps-containers", "second")?);
    let first = cluster.sees_in("mig-pair", "first")?;
    let second = cluster.sees_in("mig-pair", "second")?;
    ensure!(
        first.len() == 2 && first[0] == second[0] && first[1] != second[1] && first[1].contains("1g.10gb"),
        "{first:?} {second:?}"
    );
    Ok(())
}

fn pods_cannot_open_each_others_gpus(cluster: &Cluster) -> Result<()> {
    cluster.submit("a", &whole(1))?;
    cluster.submit_with("b", &whole(1), |pod| {
        pod["spec"]["containers"][0]["securityContext"] = json!({"runAsUser": 1000, "readOnlyRootFilesystem": true})
    })?;
    cluster.api.create(&collection("pods", "none"), &pod("none", json!([])))?;
    let seen_by_a = cluster.sees("a")?;
    let seen_by_b = cluster.sees("b")?;
    ensure!(seen_by_a.len() == 1 && seen_by_b.len() == 1 && seen_by_a != seen_by_b, "{seen_by_a:?} {seen_by_b:?}");
    // A simulated node has no driver behind it, so one that may be opened gives "No such device".
    let open = |pod: &str, owner: &str| {
        let numbers = cluster.exec(owner, "", "stat -c '$((0x%t)) $((0x%T))' /dev/nvidia[0-9]*")?;
        cluster.exec(
            pod,
            "",
            &format!("rm -f /dev/try; mknod /dev/try c {}; cat /dev/try 2>&1 || true", numbers.trim()),
        )
    };
    cluster.running("none")?;
    ensure!(open("a", "a")?.contains("No such device"), "{:?}", open("a", "a"));
    ensure!(open("a", "b")?.contains("not permitted") && open("none", "a")?.contains("not permitted"));
    ensure!(cluster.exec("none", "", "ls /dev /usr/bin /usr/lib64 | grep -c nvidia || true")?.trim() == "0");
    Ok(())
}

fn specs_are_valid_and_run_no_hook_on_the_node(cluster: &Cluster) -> Result<()> {
    cluster.submit("a", &whole(2))?;
    cluster.running("a")?;
    let file = Local::find(&cluster.machine)?
        .file(&format!("/run/cdi/tessera.dev-claim-{}.json", text(&cluster.claim_of("a")?["metadata"]["uid"])));
    ensure!(container_device_interface::spec::read_spec(&file, 0)?.get_devices().len() == 2);
    let spec = std::fs::read_to_string(file)?;
    ensure!(spec.matches("hookName").count() == 1 && spec.contains(r#""hookName":"startContainer""#), "{spec}");
    let files = cluster.exec(
        "a",
        "",
        "ls /usr/lib/*-linux-gnu /usr/lib64 /lib/firmware/nvidia/* /etc/vulkan/icd.d /usr/share/nvidia; env",
    )?;
    for name in [
        "libcuda.so.1",
        "libcuda.so\n",
        "libnvidia-encode.so.1",
        "libGLX_nvidia.so.0",
        "gsp_",
        "nvidia_icd.json",
        "nvoptix.bin",
        "NVIDIA_VISIBLE_DEVICES=void",
    ] {
        ensure!(files.contains(name), "{name} is missing from {files}");
    }
    ensure!(!files.contains("decoy"));
    Ok(())
}

fn a_ninth_pod_waits_for_one_to_end(cluster: &Cluster) -> Result<()> {
    let names: Vec<String> = (1..=8).map(|number| format!("pod-{number}")).collect();
    for name in &names {
        cluster.submit(name, &whole(1))?;
    }
    let seen: Vec<Vec<String>> = names.iter().map(|name| cluster.sees(name)).collect::<Result<_>>()?;
    ensure!(BTreeSet::from_iter(&seen).len() == 8);
    cluster.submit("ninth", &whole(1))?;
    cluster.told("ninth", &["GpuPending", "All matching GPUs are busy", "Waiting can help"])?;
    cluster.told("ninth", &["FailedScheduling"])?;
    cluster.end("pod-3")?;
    ensure!(cluster.sees("ninth")? == seen[2] && by_controller(&cluster.claim_of("ninth")?));
    Ok(())
}

fn several_claims_and_a_request_per_container(cluster: &Cluster) -> Result<()> {
    let entry = |name: &str, count: u32| json!({"name": name, "deviceClassName": CLASS_GPU, "count": count});
    let first = json!({"name": "first", "firstAvailable": [entry("many", 9), entry("few", 2)]});
    let constraint = json!({"matchAttribute": "resource.kubernetes.io/numaNode"});
    cluster.template("pair", &json!({"requests": [first, whole(1)["requests"][0]], "constraints": [constraint]}))?;
    cluster.template("one", &whole(1))?;
    let mut two_containers = pod(
        "a",
        json!([{"name": "pair", "resourceClaimTemplateName": "pair"}, {"name": "one", "resourceClaimTemplateName": "one"}]),
    );
    two_containers["spec"]["containers"] = json!([
        container("first", "", json!([{"name": "pair", "request": "first"}])),
        container("rest", "", json!([{"name": "pair", "request": "gpu"}, {"name": "one"}])),
    ]);
    two_containers["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
    cluster.api.create(&collection("pods", "a"), &two_containers)?;
    let uuids = |container| -> Result<BTreeSet<String>> {
        let lines = cluster.sees_in("a", container)?;
        Ok(lines.iter().filter_map(|line| line.split_once("UUID")).map(|(_, uuid)| uuid.to_owned()).collect())
    };
    let first = uuids("first")?;
    let rest = uuids("rest")?;
    ensure!(first.len() == 2 && rest.len() == 2 && first.is_disjoint(&rest), "{first:?} {rest:?}");

    // Admin access sees every GPU, the busy ones too, and takes none.
    cluster.label_namespace("other", json!({"resource.kubernetes.io/admin-access": "true"}))?;
    let all =
        json!({"name": "gpu", "exactly": {"deviceClassName": CLASS_GPU, "allocationMode": "All", "adminAccess": true}});
    cluster.submit("other/monitor", &json!({"requests": [all]}))?;
    ensure!(cluster.sees("other/monitor")?.len() == 8 && by_controller(&cluster.claim_of("other/monitor")?));
    cluster.submit("b", &whole(4))?;
    ensure!(cluster.sees("b")?.len() == 4);
    Ok(())
}

fn bad_claims_are_explained_and_others_go_on(cluster: &Cluster) -> Result<()> {
    let sharing = |sharing: Value| {
        configured(
            whole(1),
            json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing}),
        )
    };
    cluster.submit("value", &sharing(json!({"strategy": "MSP"})))?;
    cluster.submit("field", &sharing(json!({"stratgy": "MPS"})))?;
    cluster.submit("selector", &request(CLASS_GPU, 1, &["device.attributes['gpu.nvidia.com'].productname == 'x'"]))?;
    cluster.submit("class", &request("gpu.nvidia.con", 1, &[]))?;
    cluster.submit("good", &whole(1))?;
    cluster.told(
        "value",
        &["GpuPending", "spec.devices.config[0].opaque.parameters.sharing.strategy", "MPS, TimeSlicing"],
    )?;
    cluster.told("field", &["GpuPending", "sharing.stratgy: unknown field", "strategy"])?;
    cluster
        .told("selector", &["GpuPending", "requests[0].exactly.selectors[0]", ".productname == 'x'", "productName"])?;
    cluster.told("class", &["GpuPending", "deviceClassName", "gpu.nvidia.con"])?;
    cluster.running("good")?;
    cluster.told("value", &["FailedScheduling", "sharing.strategy"])?;
    ensure!(devices(&cluster.claim_of("value")?).is_empty(), "a claim that cannot be prepared took a GPU");
    Ok(())
}

fn whole_gpus_run_with_the_controller_stopped(cluster: &Cluster) -> Result<()> {
    // The webhooks stay registered, so they must fail open.
    cluster.without_controller(|| {
        cluster.template("one", &whole(1))?;
        cluster.api.create(&collection("pods", "a"), &pod_of("a", "one"))?;
        ensure!(cluster.sees("a")?.len() == 1 && !by_controller(&cluster.claim_of("a")?));
        Ok(())
    })
}

fn selectors_pick_on_a_mixed_node(cluster: &Cluster) -> Result<()> {
    let selectors = [
        format!("device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"),
        one_of("productName", &["Tesla T4"]),
    ];
    let selectors = selectors.map(|expression| json!({"cel": {"expression": expression}}));
    let config = configured(json!({}), long_time_slice())["config"].take();
    cluster.api.create(
        "/apis/resource.k8s.io/v1/deviceclasses",
        &json!({"metadata": {"name": "t4"}, "spec": {"selectors": selectors, "config": config}}),
    )?;
    let cuda =
        |version: &str| format!("!device.attributes['{DRIVER}'].cudaDriverVersion.isLessThan(semver('{version}'))");
    let by_memory = "cel.bind(m, device.capacity['gpu.nvidia.com'].memory, m.isGreaterThan(quantity('20Gi')) && m.isLessThan(quantity('30Gi')))";
    cluster.submit("by-class", &request("t4", 2, &[]))?;
    cluster.submit("by-memory", &request(CLASS_GPU, 1, &[by_memory]))?;
    cluster.submit("too-new", &request(CLASS_GPU, 1, &[&cuda("13.1.0")]))?;
    cluster.submit(
        "by-name",
        &request(
            CLASS_GPU,
            1,
            &[&cuda("13.0.0"), "device.attributes['gpu.nvidia.com'].productName.lowerAscii().matches('.*h100.*')"],
        ),
    )?;
    for (pod, model, count) in [("by-class", "T4", 2), ("by-memory", "A10G", 1), ("by-name", "H100", 1)] {
        let seen = cluster.sees(pod)?;
        ensure!(
            seen.len() == count
                && seen.iter().all(|line| line.contains(model))
                && by_controller(&cluster.claim_of(pod)?),
            "{pod} sees {seen:?}"
        );
    }
    cluster.told("too-new", &["No device matches", "13.1.0", "Waiting will not help"])?;
    ensure!(
        cluster.gpus()?.gpus.iter().map(|gpu| gpu.time_slice).eq([0, 0, 3, 3]),
        "the class's config was not applied"
    );
    ensure!(items(&cluster.gpu_node(cluster.node())?["gpus"]).len() == 4);
    cluster.api.delete("/apis/resource.k8s.io/v1/deviceclasses/t4")
}
