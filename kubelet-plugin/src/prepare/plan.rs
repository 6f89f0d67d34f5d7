//! Turns an allocated claim into a record, and checks it against the others. Nothing here does I/O.

use std::sync::Arc;

use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::config::{Configs, Sharing};
use tessera_api::device_id::{DeviceId, Part, Share, Strategy};
use tessera_api::devices::device;
use tessera_api::gpunode::{Gpu, PodRef};
use tessera_api::names::{ANNOTATION_POD_CLAIM, DRIVER};
use tessera_api::usage::Usage;

use super::Refusal;
use crate::inventory::Inventory;
use crate::nvml::{COMPUTE_DEFAULT, COMPUTE_EXCLUSIVE};
use crate::record::{ClaimUid, Device, GpuSettings, Mps, Record, VERSION, Vm};
use crate::settings::Settings;

/// The pods that have reserved the claim.
pub fn pods_of(claim: &ResourceClaim) -> Vec<PodRef> {
    let consumers = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    consumers
        .filter(|it| it.resource == "pods")
        .map(|it| PodRef { name: it.name.clone(), uid: it.uid.clone() })
        .collect()
}

/// What the GPU must be set to for `part` to be used in this way.
fn settings(part: Part, sharing: Option<&Sharing>, read_only: bool) -> GpuSettings {
    let (strategy, interval) = match (part, sharing) {
        (Part::Slice { .. }, _) => return GpuSettings { mig: Some(true), ..Default::default() },
        (Part::Static { .. } | Part::Vfio | Part::Vgpu { .. }, _) => return GpuSettings::default(),
        (Part::Share(Share { strategy, .. }), _) => (Some(strategy), 0),
        (Part::Whole, Some(Sharing::Mps(_))) => (Some(Strategy::Mps), 0),
        (Part::Whole, Some(Sharing::TimeSlicing(interval))) => (Some(Strategy::TimeSlicing), *interval),
        (Part::Whole, None) => (None, 0),
    };
    // In exclusive mode a process that leaves MPS gets no context at all.
    let mode = |strategy| if strategy == Strategy::Mps { COMPUTE_EXCLUSIVE } else { COMPUTE_DEFAULT };
    let compute_mode = strategy.filter(|_| !read_only).map(mode);
    GpuSettings { mig: Some(false), compute_mode, time_slice: Some(interval).filter(|&interval| interval > 0) }
}

/// The UUID by which a config names the device. A slice made on demand has none yet.
fn uuid_of(gpu: &Gpu, part: Part) -> &str {
    let Part::Static { start, compute, .. } = part else { return &gpu.uuid };
    let instances = gpu.mig.iter().flat_map(|mig| &mig.instances).filter(|instance| instance.start == start);
    instances.flat_map(|instance| &instance.devices).find(|device| device.id == compute).map_or("", |it| &it.uuid)
}

/// What the claim should have on this node.
pub fn record(claim: &ResourceClaim, plugin: &Settings, inventory: &Inventory) -> anyhow::Result<Record> {
    let uid = ClaimUid::try_from(claim.metadata.uid.clone().unwrap_or_default())?;
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let allocation = allocation.context("the claim is not allocated")?;
    let configs = Configs::allocated(allocation.config.as_deref().unwrap_or_default())?;
    let mut devices: Vec<Device> = Vec::new();
    for result in allocation.results.iter().flatten().filter(|result| result.driver == DRIVER) {
        ensure!(result.pool == plugin.node, "the claim's device is on node {}, not on this one", result.pool);
        let id: DeviceId = result.device.parse()?;
        let entry = inventory.gpus.get(&id.gpu).with_context(|| format!("this node has no GPU {}", id.gpu))?;
        let gpu = &entry.observed.gpu;
        let admin_access = result.admin_access == Some(true);
        let sharing = configs.sharing(&result.request, id.part)?.filter(|_| !admin_access);
        let mps = match (id.part, &sharing) {
            (Part::Share(Share { strategy: Strategy::Mps, .. }), _) => {
                Some(Mps { daemon: id.gpu.clone(), threads: None, memory_mib: None })
            }
            (_, Some((group, Sharing::Mps(limits)))) => {
                let daemon = format!("{uid}-{group}");
                let index = devices.iter().filter(|it| it.mps.as_ref().is_some_and(|mps| mps.daemon == daemon)).count();
                let memory_mib = limits.memory_limit(index, uuid_of(gpu, id.part));
                Some(Mps { daemon, threads: limits.thread_limit(), memory_mib })
            }
            _ => None,
        };
        let mut settings = settings(id.part, sharing.as_ref().map(|(_, sharing)| sharing), plugin.read_only);
        if admin_access {
            ensure!(
                !matches!(id.part, Part::Slice { .. }) && !id.part.is_for_vm(),
                "admin access is for whole GPUs; use class gpu.nvidia.com"
            );
            settings = GpuSettings::default();
        }
        ensure!(
            !plugin.read_only || settings.time_slice.is_none(),
            "sharing.timeSlicingConfig.interval: this node's GPUs are read-only (hardware.readOnly); use Default"
        );
        let iommu = configs.iommu(&result.request, id.part)?;
        let vm = id.part.is_for_vm().then(|| Vm {
            address: gpu.pci_bus_id.clone(),
            vgpu_type: gpu.profile_name(id.part).unwrap_or_default().into(),
            iommufd: iommu.prefer_iommufd && gpu.iommufd,
            api_device: iommu.api_device,
            persistent: false,
            pod_claim: claim.annotations().get(ANNOTATION_POD_CLAIM).cloned(),
            attributes: device(&Default::default(), gpu, id.part).attributes.unwrap_or_default(),
        });
        ensure!(
            vm.is_none() || !plugin.read_only,
            "this node's GPUs are read-only (hardware.readOnly), so none goes to a virtual machine"
        );
        ensure!(
            devices.iter().all(|other| other.vm.is_some() == vm.is_some()),
            "spec.devices.requests: devices for a virtual machine and for containers are mixed; use a claim for each"
        );
        devices.push(Device {
            request: result.request.split('/').next().unwrap_or_default().into(),
            id: id.into(),
            gpu_uuid: gpu.uuid.clone(),
            product_name: gpu.product_name.clone(),
            admin_access,
            settings,
            mps,
            vm,
            unknown: Default::default(),
        });
    }
    Ok(Record {
        version: VERSION,
        uid,
        namespace: claim.metadata.namespace.clone().unwrap_or_default(),
        name: claim.metadata.name.clone().unwrap_or_default(),
        pods: pods_of(claim),
        devices,
        restore: Default::default(),
        releasing: false,
        unknown: Default::default(),
    })
}

/// Refuses `record` if what it wants of `gpu` does not fit beside the other records.
pub fn check_overlap(record: &Record, gpu: &Gpu, others: &[Arc<Record>]) -> Result<(), Refusal> {
    let parts = |record: &Record| record.held_on(&gpu.name).map(|device| device.id.part).collect::<Vec<_>>();
    let others: Vec<_> = others.iter().filter(|it| it.uid != record.uid && !parts(it).is_empty()).collect();
    let mut usage = Usage::of(gpu, others.iter().flat_map(|other| parts(other)));
    for part in parts(record) {
        if !usage.admits(gpu, part) {
            let alone = others.iter().find(|other| !Usage::of(gpu, parts(other)).admits(gpu, part));
            let blocker = alone.or(others.last());
            let holder = match blocker {
                Some(it) if it.namespace == record.namespace => format!("claim {}", it.name),
                Some(it) => format!("a claim of another namespace (UID {})", it.uid),
                None => "this same claim".into(),
            };
            let message = format!("{} overlaps what {holder} has on this node", gpu.device_id(part));
            return Err(Refusal { message, blocked_by: blocker.map(|it| it.uid.clone()) });
        }
        usage = usage.with(gpu, part);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use serde_json::json;
    use tessera_api::fixtures;

    use super::*;
    use crate::inventory::Entry;
    use crate::nvml::Observed;

    fn planned(digit: char, namespace: &str, part: &str, admin: bool) -> Record {
        let matches = Settings::augment_args(clap::Command::new("x")).get_matches_from(["x", "--node=n"]);
        let gpu = fixtures::h100_node("n", 1).gpus.remove(0);
        let device = format!("{}{part}", gpu.name);
        let entry =
            (gpu.name.clone(), Entry { observed: Observed { gpu, ..Default::default() }, ..Default::default() });
        let result = json!({"request": "a/b", "driver": DRIVER, "pool": "n", "device": device, "adminAccess": admin});
        let claim = json!({
            "metadata": {"uid": digit.to_string().repeat(36), "namespace": namespace, "name": "secret-plan"},
            "status": {"allocation": {"devices": {"results": [result]}}},
        });
        let inventory = Inventory { gpus: [entry].into(), ..Default::default() };
        record(&serde_json::from_value(claim).unwrap(), &Settings::from_arg_matches(&matches).unwrap(), &inventory)
            .unwrap()
    }

    #[test]
    fn an_overlap_is_refused_without_naming_another_namespaces_claim() {
        let gpu = &fixtures::h100_node("n", 1).gpus[0];
        let held = [Arc::new(planned('a', "one", "-mig-3g40gb-9-4", false))];
        let check = |namespace, part, admin| check_overlap(&planned('b', namespace, part, admin), gpu, &held);
        assert!(check("two", "-mig-4g40gb-5-0", false).is_ok() && check("two", "", true).is_ok());
        assert!(check("one", "", false).unwrap_err().message.contains("claim secret-plan"));
        let refusal = check("two", "-mig-1g10gb-19-6", false).unwrap_err();
        assert!(!refusal.message.contains("secret-plan") && refusal.blocked_by == Some(held[0].uid.clone()));
    }

    #[test]
    fn shares_of_a_gpu_use_one_daemon_in_exclusive_mode() {
        let device = planned('a', "one", "-mps-1024-0", false).devices.remove(0);
        assert_eq!((device.request.as_str(), device.mps.unwrap().daemon), ("a", device.id.gpu.clone()));
        assert_eq!(
            device.settings,
            GpuSettings { mig: Some(false), compute_mode: Some(COMPUTE_EXCLUSIVE), time_slice: None }
        );
    }
}
