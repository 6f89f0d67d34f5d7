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
    let mut attributes = device
        .vm
        .iter()
        .flat_map(|vm| &vm.attributes)
        .filter(|(name, _)| *name != PCI_BUS_ID)
        .map(|(name, it)| (name.clone(), json!(it)))
        .collect::<Value>();
    match handover {
        Handover::Function(address) => attributes[PCI_BUS_ID] = json!({"string": address}),
        Handover::Mediated(uuid) => attributes["mdevUUID"] = json!({"string": uuid}),
    }
    json!({"driver": DRIVER, "pool": node, "name": device.id, "attributes": attributes})
}

/// Writes the files, and returns for each device the mount of its request's.
pub fn write(settings: &Settings, record: &Record, handovers: &[Handover]) -> anyhow::Result<Vec<Mount>> {
    let folder = folder(settings, &record.uid);
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    let file = |Device { request, vm, .. }: &Device| {
        let pod_claim = vm.as_ref().and_then(|vm| vm.pod_claim.as_ref());
        let (kind, name) = pod_claim.map_or(("resourceclaims", &record.name), |name| ("resourceclaimtemplates", name));
        // Anyone can write the annotation.
        let is_name = |it: &String| {
            it.starts_with(char::is_alphanumeric) && it.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b))
        };
        ensure!(is_name(name) && is_name(request), "the claim's pod-claim-name annotation is not a name; remove it");
        let devices = record.devices.iter().zip(handovers).filter(|(it, _)| it.request == *request);
        let mut content = json!({
            "apiVersion": "metadata.resource.k8s.io/v1alpha1",
            "kind": "DeviceMetadata",
            "metadata": {"name": record.name, "namespace": record.namespace, "uid": record.uid, "generation": 1},
            "requests": [{"name": request, "devices": Value::from_iter(devices.map(|(it, handover)| entry(&settings.node, it, handover)))}],
        });
        pod_claim.into_iter().for_each(|name| content["podClaimName"] = json!(name));
        let first = record.devices.iter().position(|it| it.request == *request).unwrap_or(0);
        let (host, content) = (folder.join(format!("{first}.json")), format!("{content}\n"));
        if fs::read_to_string(&host).ok().as_ref() != Some(&content) {
            storage::replace(&host, content.as_bytes()).context("writing the metadata file")?;
        }
        Ok(Mount { host, container: format!("{IN_CONTAINER}/{kind}/{name}/{request}/{DRIVER}-metadata.json").into() })
    };
    record.devices.iter().map(file).collect()
}

pub fn remove(settings: &Settings, uid: &ClaimUid) -> anyhow::Result<()> {
    match fs::remove_dir_all(folder(settings, uid)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context("removing the metadata files"),
        _ => Ok(()),
    }
}
