//! The nodes and clusters that people have: driver containers, other images, other plugins, autoscalers.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{share, whole};
use tessera_api::fixtures::h100_node;
use tessera_api::names::{DRIVER, LABEL_PLACEHOLDER};

use super::{Scenario, scenario};
use crate::cluster::local::Local;
use crate::cluster::{Cluster, NAMESPACE, hollow, items, text};
use crate::images;
use crate::machine::{Run, eventually};

const KEEP: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(libraries_load_in_each_style_of_image, "h100:2", local_only),
        scenario!(a_node_is_left_to_another_plugin_until_that_has_gone, "h100:2", local_only),
        scenario!(a_driver_container_comes_30_seconds_late, "h100:2", local_only),
        scenario!(autoscalers_see_shares_and_nodes_get_labels, "h100:2"),
        scenario!(classes_of_another_release_are_left_to_it, "h100:2"),
        scenario!(the_chart_runs_under_pod_security_in_another_kubelet_folder, "h100:8", beta, local_only),
    ]
}

fn summary_has(cluster: &Cluster, words: &str) -> Result<()> {
    eventually(&format!("the node to say {words:?}"), || {
        let status = cluster.gpu_node(cluster.node())?;
        holds!(text(&status["summary"]).contains(words), "it says {}", status["summary"])
    })
}

fn libraries_load_in_each_style_of_image(cluster: &Cluster) -> Result<()> {
    let libc = cluster.machine.tools.join("libc");
    let multiarch = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    // Red Hat's loader looks in /lib64 alone.
    let red_hat = |root: &Path| {
        fs::remove_dir_all(root.join(&multiarch))?;
        for library in fs::read_dir(libc.join("redhat"))?.flatten() {
            fs::copy(library.path(), root.join("usr/lib64").join(library.file_name()))?;
        }
        anyhow::Ok(())
    };
    let debian = |root: &Path| {
        std::process::Command::new("/sbin/ldconfig").arg("-r").arg(root).output_of()?;
        Ok(())
    };
    let musl = |root: &Path| {
        fs::copy(libc.join("ld-musl"), root.join("usr/bin/ld-musl"))?;
        Ok(())
    };
    type Finish<'a> = &'a dyn Fn(&Path) -> Result<()>;
    let styles: [(&str, Finish, &str); 4] = [
        ("debian", &debian, "-linux-gnu/"),
        ("red-hat", &red_hat, "/lib64/"),
        ("distroless", &|_| Ok(()), "-linux-gnu/"),
        ("musl", &musl, "/usr/local/lib/"),
    ];
    let folder = tempfile::tempdir()?;
    let libraries = ["libcuda.so.1", "libnvidia-ml.so.1"];
    for (style, finish, _) in styles {
        let image = format!("localhost/{style}:dev");
        let archive = folder.path().join(style);
        images::build(
            &cluster.machine,
            &["/usr/bin/true".into()],
            &[&image],
            json!({"Env": ["PATH=/usr/bin"]}),
            &archive,
            finish,
        )?;
        Local::find(&cluster.machine)?.import(&archive)?;
        cluster.submit_with(style, &share(json!({"memory": "1Gi", "strategy": "TimeSlicing"}), &[]), |pod| {
            let container = &mut pod["spec"]["containers"][0];
            // musl finds the libraries, but they need glibc to run.
            let command = if style == "musl" {
                json!(["ld-musl", "--list", "/usr/bin/true"])
            } else {
                json!(["nvidia-smi", "-L"])
            };
            container["image"] = image.into();
            container["command"] = command;
            container["env"] =
                json!([{"name": "LD_PRELOAD", "value": libraries.join(" ")}, {"name": "LD_DEBUG", "value": "libs"}]);
            container["securityContext"] = json!({"runAsUser": 1000, "readOnlyRootFilesystem": true});
            pod["spec"]["restartPolicy"] = "Never".into();
        })?;
    }
    for (style, _, found_in) in styles {
        let last_words = if style == "musl" { "libnvidia-ml.so.1 =>" } else { "GPU 0: NVIDIA" };
        let loaded = if style == "musl" { "=>" } else { "calling init:" };
        let log = cluster.logged(style, last_words)?;
        for library in libraries {
            ensure!(
                log.lines().any(|line| line.contains(loaded) && line.contains(&format!("{found_in}{library}"))),
                "{style}: {log}"
            );
        }
    }
    cluster.clear()
}

fn a_node_is_left_to_another_plugin_until_that_has_gone(cluster: &Cluster) -> Result<()> {
    let local = Local::find(&cluster.machine)?;
    let status = format!("/api/v1/nodes/{}/status", cluster.node());
    let withdrawn = |words| {
        summary_has(cluster, words)?;
        eventually("the slices to go", || holds!(cluster.devices(cluster.node())?.is_empty()))
    };
    cluster.submit("before", &whole(1))?;
    cluster.running("before")?;

    // What the kubelet reports for a device plugin.
    let advertise = |count: Value| {
        cluster.api.patch(
            &status,
            &json!({"status": {"capacity": {"nvidia.com/gpu": count}, "allocatable": {"nvidia.com/gpu": count}}}),
        )
    };
    advertise("2".into())?;
    withdrawn("a device plugin hands out this node's GPUs as nvidia.com/gpu")?;
    cluster.submit("during", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.told("during", &["GpuPending", "a device plugin hands out"])?;

    // NVIDIA's DRA driver is known by its socket, and then by the spec of a claim that it prepared.
    let registry = local.file(&format!("{}/plugins_registry", cluster.options.kubelet_dir));
    let theirs = registry.join(format!("{DRIVER}-reg.sock"));
    let ours = registry.join(format!("{DRIVER}@reg.sock"));
    let listener = UnixListener::bind(&theirs)?;
    let spec = local.file("/run/cdi/k8s.gpu.nvidia.com-claim_1.yaml");
    fs::write(&spec, "")?;
    advertise(Value::Null)?;
    withdrawn("NVIDIA's DRA driver hands out")?;
    eventually("the plugin to leave the kubelet to it", || holds!(!ours.exists()))?;
    drop(listener);
    withdrawn("still have GPUs from another plugin")?;
    ensure!(cluster.claim_of("during")?["status"]["allocation"].is_null() && cluster.sees("before")?.len() == 1);
    fs::remove_file(theirs)?;
    fs::remove_file(spec)?;
    cluster.running("during")?;
    Ok(())
}

fn a_driver_container_comes_30_seconds_late(cluster: &Cluster) -> Result<()> {
    cluster.upgrade(&["nvidiaDriverRoot="])?;
    summary_has(cluster, "under /run/nvidia/driver, /, ")?;
    cluster.submit("early", &whole(1))?;
    cluster.told("early", &["GpuPending", "no GPU driver found"])?;
    let plugin = || {
        let mut pod = cluster.own_pods("tessera-kubelet-plugin")?.pop().context("there is no plugin")?;
        anyhow::Ok(pod["status"]["containerStatuses"][0].take())
    };
    let before = plugin()?;
    std::thread::sleep(Duration::from_secs(30));
    Local::find(&cluster.machine)?.mount_as_gpu_operator()?;
    ensure!(
        cluster.sees("early")?.len() == 1
            && cluster.shell("cat /run/cdi/tessera*")?.contains("\"/run/nvidia/driver/usr/lib")
    );
    ensure!(plugin()?["containerID"] == before["containerID"] && before["restartCount"] == 0, "the plugin restarted");
    cluster.clear()?;
    cluster.shell("umount -l /run/nvidia/driver")?;
    cluster.install(&[])
}

fn autoscalers_see_shares_and_nodes_get_labels(cluster: &Cluster) -> Result<()> {
    cluster.kubectl(&["label", "node", cluster.node(), "nvidia.com/gpu.family=theirs"])?;
    cluster.install(&["autoscaler.placeholders=true", "nodeLabels.enabled=true"])?;
    let metadata = || anyhow::Ok(cluster.api.get(&format!("/api/v1/nodes/{}", cluster.node()))?["metadata"].take());
    let placeholders =
        || cluster.api.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={LABEL_PLACEHOLDER}"));
    let large = share(json!({"memory": "60Gi"}), &[]);
    let names = ["a", "b"];
    for name in names {
        cluster.submit(name, &large)?;
    }
    for name in names {
        cluster.running(name)?;
    }
    eventually("the node's marks", || {
        let labels = metadata()?["labels"].take();
        let annotations = metadata()?["annotations"].take();
        let got = ["product", "count", "memory", "family"].map(|name| text(&labels[format!("nvidia.com/gpu.{name}")]));
        holds!(
            got == ["NVIDIA-H100-80GB-HBM3", "2", "81559", "theirs"] && annotations[KEEP] == "true",
            "{labels} {annotations}"
        )
    })?;

    // A pod for a whole GPU is one that autoscalers see by themselves.
    cluster.submit("whole", &whole(1))?;
    cluster.submit_with("waiting", &large, |pod| {
        pod["spec"]["nodeSelector"] = Value::Null;
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    })?;
    let placeholder = eventually("an unschedulable placeholder", || {
        let [pod] = &placeholders()?[..] else { anyhow::bail!("there is not exactly one") };
        ensure!(
            items(&pod["status"]["conditions"]).iter().any(|condition| condition["reason"] == "Unschedulable"),
            "{}",
            pod["status"]
        );
        Ok(pod.clone())
    })?;
    let claim = cluster.api.get(&format!(
        "/apis/resource.k8s.io/v1/namespaces/{NAMESPACE}/resourceclaims/{}",
        text(&placeholder["metadata"]["name"])
    ))?;
    ensure!(placeholder["spec"]["priority"] == -5 && claim["spec"].to_string().contains("H100"), "{claim}");

    // The node that an autoscaler would add has one GPU, which the placeholder must not take.
    hollow::add(cluster, "hollow-0", &h100_node("hollow-0", 1))?;
    eventually("the pod to get the new node", || {
        holds!(cluster.pod("waiting")?["spec"]["nodeName"] == "hollow-0" && placeholders()?.is_empty())
    })?;
    cluster.clear()?;
    eventually("the node to be let go", || holds!(metadata()?["annotations"][KEEP].is_null()))?;

    // The labels outlast the setting.
    cluster.install(&[])?;
    let labels = metadata()?["labels"].take();
    for name in labels.as_object().context("the node has no labels")?.keys() {
        if name.starts_with("nvidia.com/") {
            cluster.kubectl(&["label", "node", cluster.node(), &format!("{name}-")])?;
        }
    }
    Ok(())
}

fn classes_of_another_release_are_left_to_it(cluster: &Cluster) -> Result<()> {
    let path = "/apis/resource.k8s.io/v1/deviceclasses/mig.nvidia.com";
    let spec = cluster.api.get(path)?["spec"].take();
    cluster.install(&["deviceClasses.skip={mig.nvidia.com}"])?;
    let metadata = json!({"name": "mig.nvidia.com", "annotations": {"meta.helm.sh/release-name": "nvidia"}});
    cluster.api.create("/apis/resource.k8s.io/v1/deviceclasses", &json!({"metadata": metadata, "spec": spec}))?;
    cluster.install(&[])?;
    ensure!(cluster.api.get(path)?["metadata"]["annotations"]["meta.helm.sh/release-name"] == "nvidia");
    cluster.api.delete(path)?;
    cluster.install(&[])?;
    cluster.api.get(path)?;
    Ok(())
}

fn the_chart_runs_under_pod_security_in_another_kubelet_folder(cluster: &Cluster) -> Result<()> {
    let refused = cluster.kubectl(&["run", "root", "-n", "kube-public", "--image=none", "--dry-run=server"]);
    ensure!(refused.as_ref().is_err_and(|error| error.to_string().contains("violates PodSecurity")), "{refused:?}");
    cluster.submit("a", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.running("a")?;
    holds!(cluster.shell("test ! -e /var/lib/kubelet/plugins; ls /var/lib/k0s/kubelet/plugins")?.trim() == DRIVER)
}
