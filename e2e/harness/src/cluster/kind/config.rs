//! The configuration that kind creates the cluster from.

use std::path::PathBuf;

use anyhow::Context;
use serde_json::{Map, Value, json};

use super::{Engine, Kind};
use crate::cluster::{DRIVER_DIR, KERNEL_DIR, Options};

/// Reads a list such as `A=true,B=false`.
pub fn feature_gates(list: &str) -> anyhow::Result<Map<String, Value>> {
    let gate = |entry: &str| {
        let (name, on) = entry.split_once('=')?;
        Some((name.trim().to_owned(), Value::Bool(on.trim().parse().ok()?)))
    };
    let entries = list.split(',').filter(|entry| !entry.is_empty());
    entries
        .map(|entry| gate(entry).with_context(|| format!("--feature-gates: {entry:?} is not NAME=true or NAME=false")))
        .collect()
}

fn node(kind: &Kind, name: &str, role: &str) -> Value {
    let state = &kind.machine.state;
    let gpus = kind.folder(name);
    let mount = |from: PathBuf, to: &str| json!({"hostPath": from, "containerPath": to});
    let mut mounts = vec![
        mount(gpus.join("kernel"), KERNEL_DIR),
        mount(gpus.join("root"), DRIVER_DIR),
        // Both node images name this file as containerd's base runtime spec.
        mount(state.join("base-spec.json"), "/etc/containerd/cri-base.json"),
    ];
    if kind.engine == Engine::Private {
        // The node imports these as it boots, because its sandboxes and its control plane run from them.
        let own = super::ARCHIVES
            .map(|archive| mount(state.join("images").join(archive), &format!("/kind/images/{archive}")));
        mounts.extend(own);
        if role == "control-plane" {
            mounts.push(mount(kind.machine.tools.join("kind/control-plane.tar"), "/kind/images/control-plane.tar"));
        }
    }
    json!({"role": role, "image": kind.engine.image(), "extraMounts": mounts})
}

pub fn cluster(kind: &Kind, options: &Options) -> anyhow::Result<Value> {
    let is_private = kind.engine == Engine::Private;
    let mut kubeadm = json!({
        "kind": "ClusterConfiguration",
        "apiServer": {"extraArgs": {"enable-aggregator-routing": "true"}},
        "controllerManager": {"extraArgs": {"leader-elect": "false", "kube-api-qps": "1000", "kube-api-burst": "1000"}},
        "scheduler": {"extraArgs": {"leader-elect": "false"}},
        "etcd": {"local": {"extraArgs": {"unsafe-no-fsync": "true"}}},
    });
    let manager = &mut kubeadm["controllerManager"]["extraArgs"];
    if options.hollow_nodes > 0 {
        // Nothing renews the Leases of hollow nodes, so nothing must mind that.
        manager["controllers"] = "*,bootstrapsigner,tokencleaner,-node-lifecycle-controller".into();
    }
    if options.watchful {
        manager["node-monitor-grace-period"] = "20s".into();
    }
    if is_private {
        // kubeadm picks etcd's flags by this tag.
        kubeadm["etcd"]["local"]["imageTag"] = "3.5.16-0".into();
        kubeadm["imageRepository"] = "localhost".into();
    }
    // A kubelet can hear of its pod before the API server's node authorizer does. It is then refused the pod's claim,
    // and asks again only at its next sync, which by default is over a minute later.
    let kubelet =
        json!({"kind": "KubeletConfiguration", "syncFrequency": "5s", "nodeLeaseDurationSeconds": 16, "maxPods": 240});
    let mut nodes = vec![node(kind, &kind.control_plane(), "control-plane")];
    nodes.extend(kind.workers().iter().map(|name| node(kind, name, "worker")));
    Ok(json!({
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "kind": "Cluster",
        "name": kind.name,
        "featureGates": feature_gates(&options.feature_gates)?,
        // With DRADeviceTaints on, the scheduler waits for this API.
        "runtimeConfig": {"resource.k8s.io/v1alpha3": "true"},
        "networking": if is_private { json!({"disableDefaultCNI": true, "kubeProxyMode": "none"}) } else { json!({}) },
        "kubeadmConfigPatches": [kubeadm.to_string(), kubelet.to_string()],
        "nodes": nodes,
    }))
}
