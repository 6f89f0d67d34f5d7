//! GPUs for virtual machines. A pod stands in for the virtual machine's launcher.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{configured, one_of, request, share, whole};
use tessera_api::names::{CLASS_VFIO, CLASS_VGPU};
use tessera_simulator::{Condition, Fault, Spec, Virtualization};

use super::crashes::{Case, SYSFS, kill_at_every_step};
use super::{Scenario, scenario};
use crate::cluster::local::{Local, NodeProcess};
use crate::cluster::{Cluster, items, text};
use crate::machine::eventually;
use crate::{agreement, direct};

const PCI_BUS_ID: &str = "resource.kubernetes.io/pciBusID";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_gpu_goes_from_a_container_to_a_vm_and_back, "a10g:2", local_only),
        scenario!(vgpus_of_each_kind_are_made_and_removed, "t4,a10g,l4", local_only),
        scenario!(a_gpu_that_nvidia_drm_would_never_let_go_is_not_passed_through, "a10g:2", local_only),
        scenario!(a_guests_vgpu_is_a_whole_gpu, "t4"),
    ]
}

/// Waits until each GPU is offered for `wanted`, or is not.
fn offered(cluster: &Cluster, wanted: &str, expected: &[bool]) -> Result<()> {
    eventually(&format!("{wanted} to be offered as {expected:?}"), || {
        let status = cluster.gpu_node(cluster.node())?;
        let found = Vec::from_iter(
            items(&status["gpus"])
                .iter()
                .map(|gpu| items(&gpu["uses"]).contains(&wanted.into()) && gpu["unhealthy"].is_null()),
        );
        holds!(found == expected, "{status}")
    })
}

fn allow(cluster: &Cluster, uses: Value) -> Result<NodeProcess> {
    cluster
        .api
        .patch(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", cluster.node()), &json!({"spec": {"uses": uses}}))?;
    Local::find(&cluster.machine)?.mount_sysfs()
}

/// The pod's VFIO nodes, and the attributes in the file that KubeVirt reads.
fn handed(cluster: &Cluster, pod: &str) -> Result<(String, Value)> {
    cluster.running(pod)?;
    let file =
        "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpu/gpu/gpu.nvidia.com-metadata.json";
    let mut metadata: Value = cluster.exec(pod, "", &format!("cat {file}"))?.parse()?;
    ensure!(metadata["kind"] == "DeviceMetadata" && metadata["podClaimName"] == "gpu", "{metadata}");
    let nodes = cluster.exec(
        pod,
        "",
        "find /dev -type c | grep -E 'vfio|iommu|nvidia' | sed 's/[0-9][0-9]*/N/' | sort | xargs",
    )?;
    Ok((nodes.trim().into(), metadata["requests"][0]["devices"][0]["attributes"].take()))
}

fn a_gpu_goes_from_a_container_to_a_vm_and_back(cluster: &Cluster) -> Result<()> {
    let uuids = Vec::from_iter(cluster.gpus()?.gpus.iter().map(|gpu| one_of("uuid", &[&gpu.uuid])));
    cluster.submit("first", &request("gpu.nvidia.com", 1, &[&uuids[0]]))?;
    let seen = cluster.sees("first")?;
    cluster.submit("vm", &request(CLASS_VFIO, 1, &[&uuids[0]]))?;
    cluster.told("vm", &["GpuPending", "no GPU is offered for VFIO"])?;
    let _sysfs = allow(cluster, json!(["Whole", "TimeSlicing", "VFIO"]))?;
    cluster.told("vm", &["GpuPending", "busy"])?;
    cluster.submit_running(
        "beside",
        &share(json!({"memory": "2Gi", "strategy": "TimeSlicing"}), &[]),
        "gpu-load --memory 1Gi &",
    )?;
    cluster.logged("beside", "holding")?;

    cluster.end("first")?;
    let (nodes, attributes) = handed(cluster, "vm")?;
    ensure!(
        nodes == "/dev/vfio/N /dev/vfio/vfio"
            && attributes[PCI_BUS_ID]["string"] == cluster.gpu_node(cluster.node())?["gpus"][0]["pciBusID"],
        "{nodes} {attributes}"
    );
    cluster.submit("again", &request("gpu.nvidia.com", 1, &[&uuids[0]]))?;
    cluster.told("again", &["FailedScheduling", "cannot allocate"])?;
    cluster.restart_plugins()?;
    agreement::settle(cluster)?;
    offered(cluster, "VFIO", &[true, true])?;

    cluster.end("vm")?;
    ensure!(cluster.sees("again")? == seen && cluster.exec("beside", "", "pidof gpu-load").is_ok());
    cluster.clear()?;
    let iommu = json!({"backendPolicy": "PreferIommuFD", "enableAPIDevice": true});
    let config = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig", "iommu": iommu});
    cluster.submit("both", &configured(request(CLASS_VFIO, 2, &[]), config))?;
    ensure!(handed(cluster, "both")?.0 == "/dev/iommu /dev/vfio/devices/vfioN /dev/vfio/devices/vfioN");
    cluster.restart_plugins()?;
    cluster.clear()?;
    agreement::settle(cluster)?;

    let device = format!("{}-vfio", direct::gpu_names(cluster)?[0]);
    let case = Case { name: "passthrough", devices: request(CLASS_VFIO, 1, &[]), device };
    kill_at_every_step(cluster, &[case], &["fsync", "fdatasync", SYSFS], 6)?;
    cluster.clear()
}

fn vgpus_of_each_kind_are_made_and_removed(cluster: &Cluster) -> Result<()> {
    cluster.set_gpus(&Spec { virtualization: Virtualization::Host, ..Spec::parse(cluster.node(), "t4,a10g,l4")? })?;
    offered(cluster, "Whole", &[false; 3])?;
    let _sysfs = allow(cluster, json!(["Whole", "VGPU"]))?;
    let of_type = |name: &str| request(CLASS_VGPU, 1, &[&one_of("profile", &[name])]);
    let pods = [("t4-a", "T4-4Q"), ("t4-b", "T4-4A"), ("a10", "A10-8Q"), ("l4-a", "L4-8Q"), ("l4-b", "L4-8Q")];
    for (pod, name) in pods {
        cluster.submit(pod, &of_type(name))?;
    }
    for (pod, name) in pods {
        let (nodes, attributes) = handed(cluster, pod)?;
        let id_attribute = if name.starts_with("L4") { PCI_BUS_ID } else { "mdevUUID" };
        let named = [PCI_BUS_ID, "mdevUUID"].into_iter().filter(|attribute| !attributes[attribute].is_null());
        ensure!(nodes == "/dev/vfio/N /dev/vfio/vfio" && named.eq([id_attribute]), "{pod}: {nodes} {attributes}");
        let path = if id_attribute == "mdevUUID" { "mdev" } else { "pci" };
        cluster.shell(&format!(
            "test -e {}/sys/bus/{path}/devices/{}/vfio-dev",
            crate::cluster::DRIVER_DIR,
            text(&attributes[id_attribute]["string"])
        ))?;
    }
    let made = || {
        anyhow::Ok(Vec::from_iter(
            cluster.gpus()?.gpus.iter().flat_map(|gpu| &gpu.vgpus).map(|vgpu| vgpu.type_name.clone()),
        ))
    };
    ensure!(
        pods.iter().all(|(_, name)| made().is_ok_and(|made| made.len() == 5 && made.contains(&name.to_string()))),
        "{:?}",
        made()
    );

    // Another size waits until the GPU is empty.
    cluster.submit("larger", &of_type("T4-8Q"))?;
    cluster.told("larger", &["GpuPending", "Waiting can help"])?;
    for pod in ["t4-a", "t4-b"] {
        cluster.end(pod)?;
    }
    handed(cluster, "larger")?;
    cluster.clear()?;
    agreement::settle(cluster)?;

    cluster.fault(Fault::Vgpu { gpu: 0, name: "T4-2Q".into() })?;
    offered(cluster, "VGPU", &[false, true, true])?;
    cluster.fault(Fault::ClearVgpus { gpu: 0 })?;
    offered(cluster, "VGPU", &[true; 3])?;

    let status = cluster.gpu_node(cluster.node())?;
    let cases = [("mdev", 0, "T4-4Q"), ("sr-iov", 2, "L4-4Q")].map(|(name, index, type_name)| {
        let gpu = &status["gpus"][index];
        let vgpu_type = items(&gpu["vgpuTypes"]).iter().find(|vgpu_type| vgpu_type["name"] == type_name);
        let id = &vgpu_type.unwrap_or(&Value::Null)["id"];
        let device = format!("{}-vgpu-{}-{id}-1", text(&gpu["name"]), type_name.to_lowercase());
        Case { name, devices: of_type(type_name), device }
    });
    kill_at_every_step(cluster, &cases, &["fsync", "fdatasync", SYSFS], 3)?;
    cluster.clear()
}

fn a_gpu_that_nvidia_drm_would_never_let_go_is_not_passed_through(cluster: &Cluster) -> Result<()> {
    for (version, is_offered) in [("580.95.05", false), ("580.105.08", true)] {
        cluster.set_gpus(&Spec { driver_version: version.into(), ..Spec::parse(cluster.node(), "a10g:2")? })?;
        Local::find(&cluster.machine)?.impose(&Condition::DrmModeset)?;
        let _sysfs = allow(cluster, json!(["Whole", "VFIO"]))?;
        cluster.submit("vm", &request(CLASS_VFIO, 1, &[]))?;
        if is_offered {
            handed(cluster, "vm")?;
        } else {
            cluster.says("gpu doctor", &["nvidia-drm runs with modeset=1", "580.105"])?;
            cluster.told("vm", &["GpuPending", "no GPU is offered for VFIO"])?;
        }
        cluster.clear()?;
        agreement::settle(cluster)?;
    }
    Ok(())
}

fn a_guests_vgpu_is_a_whole_gpu(cluster: &Cluster) -> Result<()> {
    cluster.set_gpus(&Spec { virtualization: Virtualization::Guest, ..Spec::parse(cluster.node(), "t4")? })?;
    cluster.submit("a", &whole(1))?;
    holds!(
        cluster.sees("a")?[0].contains("GRID T4-16Q")
            && cluster.gpu_node(cluster.node())?["gpus"][0]["uses"] == json!(["Whole"])
    )
}
