//! The files from which KubeVirt learns a claim's devices: one for each request, in Kubernetes' `DeviceMetadata` form.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tessera_api::names::DRIVER;

use super::Handover;
use crate::host::cdi::Mount;
use crate::record::{ClaimUid, Device, Record};
use crate::settings::Settings;
use crate::storage;

const IN_CONTAINER: &str = "/var/run/kubernetes.io/dra-device-attributes";
const PCI_BUS_ID: &str = "resource.kubernetes.io/pciBusID";

fn folder(settings: &Settings, uid: &ClaimUid) -> PathBuf {
    settings.host.run_dir.join("metadata").join(uid.to_string())
}

/// A mediated device gets no address, or it could be taken for its parent.
fn entry(node: &str, device: &Device, handover: &Handover) -> Value {
    let stored = device.vm.iter().flat_map(|vm| &vm.attributes).filter(|(name, _)| *name != PCI_BUS_ID);
    let mut attributes: Value = stored.map(|(name, value)| (name.clone(), json!(value))).collect();
    match handover {
        Handover::Function(address) => attributes[PCI_BUS_ID] = json!({"string": address}),
        Handover::Mediated(uuid) => attributes["mdevUUID"] = json!({"string": uuid}),
    }
    json!({"driver": DRIVER, "pool": node, "name": device.id, "attributes": attributes})
}

/// Whether the text is safe as a part of a path.
fn is_name(text: &str) -> bool {
    text.starts_with(char::is_alphanumeric)
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

/// Writes the file of the request that `device` belongs to, and returns its mount.
fn write_file(settings: &Settings, record: &Record, handovers: &[Handover], device: &Device) -> anyhow::Result<Mount> {
    let request = &device.request;
    let pod_claim = device.vm.as_ref().and_then(|vm| vm.pod_claim.as_ref());
    let kind = if pod_claim.is_some() { "resourceclaimtemplates" } else { "resourceclaims" };
    let name = pod_claim.unwrap_or(&record.name);
    // Anyone can write the annotation.
    ensure!(is_name(name) && is_name(request), "the claim's pod-claim-name annotation is not a name; remove it");
    let of_request = record.devices.iter().zip(handovers).filter(|(other, _)| other.request == *request);
    let entries = Value::from_iter(of_request.map(|(other, handover)| entry(&settings.node, other, handover)));
    let mut content = json!({
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": {"name": record.name, "namespace": record.namespace, "uid": record.uid, "generation": 1},
        "requests": [{"name": request, "devices": entries}],
    });
    if let Some(pod_claim) = pod_claim {
        content["podClaimName"] = json!(pod_claim);
    }
    let first = record.devices.iter().position(|other| other.request == *request).unwrap_or(0);
    let host = folder(settings, &record.uid).join(format!("{first}.json"));
    let content = format!("{content}\n");
    if fs::read_to_string(&host).ok().as_ref() != Some(&content) {
        storage::replace(&host, content.as_bytes()).context("writing the metadata file")?;
    }
    Ok(Mount { host, container: format!("{IN_CONTAINER}/{kind}/{name}/{request}/{DRIVER}-metadata.json").into() })
}

/// Writes the files, and returns for each device the mount of its request's file.
pub fn write(settings: &Settings, record: &Record, handovers: &[Handover]) -> anyhow::Result<Vec<Mount>> {
    let folder = folder(settings, &record.uid);
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    record.devices.iter().map(|device| write_file(settings, record, handovers, device)).collect()
}

pub fn remove(settings: &Settings, uid: &ClaimUid) -> anyhow::Result<()> {
    match fs::remove_dir_all(folder(settings, uid)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context("removing the metadata files"),
        _ => Ok(()),
    }
}
