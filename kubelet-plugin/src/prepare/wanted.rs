//! Turns an allocated claim into a record, and checks it against the others. Nothing here does I/O.

use std::sync::Arc;

use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::config::{Configs, Memory, Sharing};
use tessera_api::device_id::{DeviceId, Part, Share, Strategy};
use tessera_api::devices::device;
use tessera_api::gpunode::{Gpu, PodRef};
use tessera_api::legacy::Kind;
use tessera_api::lending::lent_device;
use tessera_api::names::{ANNOTATION_GPU, ANNOTATION_POD_CLAIM, ANNOTATION_TEMPLATE, DRIVER};
use tessera_api::template::Template;
use tessera_api::usage::Usage;
use tessera_api::{legacy, one_line};

use crate::devices::Refusal;
use crate::host::nvml::{COMPUTE_DEFAULT, COMPUTE_EXCLUSIVE};
use crate::record::{ClaimUid, Device, GpuSettings, Mps, Record, VERSION, Vm};
use crate::settings::{Options, Settings};
use crate::state::inventory::Inventory;

/// The pods that have reserved the claim.
pub fn pods_of(claim: &ResourceClaim) -> Vec<PodRef> {
    let consumers = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    consumers
        .filter(|consumer| consumer.resource == "pods")
        .map(|pod| PodRef { name: pod.name.clone(), uid: pod.uid.clone() })
        .collect()
}

/// What the GPU must be set to for `part` to be used in this way.
fn gpu_settings(part: Part, sharing: Option<&Sharing>, read_only: bool) -> GpuSettings {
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
    let compute_mode = if read_only { None } else { strategy.map(mode) };
    GpuSettings { mig: Some(false), compute_mode, time_slice: Some(interval).filter(|&interval| interval > 0) }
}

/// The UUID by which a config names the device. A slice made on demand has none yet.
fn uuid_of(gpu: &Gpu, part: Part) -> &str {
    let Part::Static { start, compute, .. } = part else { return &gpu.uuid };
    let instances = gpu.mig.iter().flat_map(|mig| &mig.instances).filter(|instance| instance.start == start);
    instances
        .flat_map(|instance| &instance.devices)
        .find(|device| device.id == compute)
        .map_or("", |device| &device.uuid)
}

/// How a pod asked for a share, if it wrote no claim and Tessera made one.
struct TranslatedShare {
    /// The annotation or the resource name.
    asked_by: &'static str,
    /// The device plugin's replicas imply none: they see the whole GPU, and their programs may be tuned to that.
    implies_view: bool,
}

fn translated_share(claim: &ResourceClaim) -> Option<TranslatedShare> {
    let template = Template::of_name(claim.annotations().get(ANNOTATION_TEMPLATE)?)?;
    let is_one_line = claim.annotations().get(ANNOTATION_POD_CLAIM).is_some_and(|name| name == one_line::CLAIM);
    let asked_by = match template.ask()?.kind {
        Kind::Share(..) if is_one_line => ANNOTATION_GPU,
        Kind::Share(Memory::Mib(_), _) => legacy::MEMORY,
        Kind::Share(Memory::BasisPoints(_), _) => legacy::PERCENTAGE,
        Kind::Replica(_) => return Some(TranslatedShare { asked_by: legacy::REPLICA, implies_view: false }),
        Kind::Whole | Kind::Slice(_) => return None,
    };
    Some(TranslatedShare { asked_by, implies_view: true })
}

/// What the claim should have on this node.
pub fn record(
    claim: &ResourceClaim,
    settings: &Settings,
    options: &Options,
    inventory: &Inventory,
) -> anyhow::Result<Record> {
    let uid = ClaimUid::try_from(claim.metadata.uid.clone().unwrap_or_default())?;
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let allocation = allocation.context("the claim is not allocated")?;
    let configs = Configs::allocated(allocation.config.as_deref().unwrap_or_default())?;
    let translated = translated_share(claim);
    let implies_view = translated.as_ref().is_some_and(|share| share.implies_view);
    let mut devices: Vec<Device> = Vec::new();
    for result in allocation.results.iter().flatten().filter(|result| result.driver == DRIVER) {
        ensure!(result.pool == settings.node, "the claim's device is on node {}, not on this one", result.pool);
        let id: DeviceId = lent_device(&result.device).map_or_else(|| result.device.parse(), Ok)?;
        let entry = inventory.gpus.get(&id.gpu).with_context(|| format!("this node has no GPU {}", id.gpu))?;
        let gpu = &entry.observed.gpu;
        let admin_access = result.admin_access == Some(true);
        let sharing = configs.sharing(&result.request, id.part)?;
        let sharing = if admin_access { None } else { sharing };
        let mps = match (id.part, &sharing) {
            (Part::Share(Share { strategy: Strategy::Mps, .. }), _) => {
                Some(Mps { daemon: id.gpu.clone(), threads: None, memory_mib: None })
            }
            (_, Some((group, Sharing::Mps(limits)))) => {
                let daemon = format!("{uid}-{group}");
                let has_daemon = |earlier: &&Device| earlier.mps.as_ref().is_some_and(|mps| mps.daemon == daemon);
                let index_in_daemon = devices.iter().filter(has_daemon).count();
                let memory_mib = limits.memory_limit(index_in_daemon, uuid_of(gpu, id.part));
                Some(Mps { daemon, threads: limits.thread_limit(), memory_mib })
            }
            _ => None,
        };
        ensure!(
            mps.is_none() || entry.supports_mps(),
            Refusal::new(format!(
                "MPS needs compute capability 7.0, and {} has {}; use TimeSlicing",
                id.gpu, gpu.compute_capability
            ))
        );
        let view = if matches!(id.part, Part::Share(_)) {
            let configured = configs.view(&result.request)?;
            implies_view || configured.unwrap_or(options.share_view)
        } else {
            false
        };
        let mut needed = gpu_settings(id.part, sharing.as_ref().map(|(_, sharing)| sharing), settings.read_only);
        if admin_access {
            ensure!(
                !matches!(id.part, Part::Slice { .. }) && !id.part.is_for_vm(),
                "admin access is for whole GPUs; use class gpu.nvidia.com"
            );
            needed = GpuSettings::default();
        }
        ensure!(
            !settings.read_only || needed.time_slice.is_none(),
            "sharing.timeSlicingConfig.interval: this node's GPUs are read-only (hardware.readOnly); use Default"
        );
        let iommu = configs.iommu(&result.request, id.part)?;
        let vm = if id.part.is_for_vm() {
            Some(Vm {
                address: gpu.pci_bus_id.clone(),
                vgpu_type: gpu.profile_name(id.part).unwrap_or_default().into(),
                iommufd: iommu.prefer_iommufd && gpu.iommufd,
                api_device: iommu.api_device,
                persistent: false,
                pod_claim: claim.annotations().get(ANNOTATION_POD_CLAIM).cloned(),
                attributes: device(&Default::default(), gpu, id.part).attributes.unwrap_or_default(),
            })
        } else {
            None
        };
        ensure!(
            vm.is_none() || !settings.read_only,
            "this node's GPUs are read-only (hardware.readOnly), so none goes to a virtual machine"
        );
        ensure!(
            devices.iter().all(|other| other.vm.is_some() == vm.is_some()),
            "spec.devices.requests: devices for a virtual machine and for containers are mixed; use a claim for each"
        );
        devices.push(Device {
            request: result.request.split('/').next().unwrap_or_default().into(),
            id: result.device.clone().try_into()?,
            gpu_uuid: gpu.uuid.clone(),
            product_name: gpu.product_name.clone(),
            admin_access,
            settings: needed,
            mps,
            vm,
            view,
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
        driver_first: !options.image_driver_first,
        asked_by: translated.map(|share| share.asked_by.into()),
        lending: None,
        unknown: Default::default(),
    })
}

fn overlap(record: &Record, device: DeviceId, blocker: Option<&Arc<Record>>) -> Refusal {
    let holder = match blocker {
        Some(other) if other.namespace == record.namespace => format!("claim {}", other.name),
        Some(other) => format!("a claim of another namespace (UID {})", other.uid),
        None => "this same claim".into(),
    };
    let message = format!("{device} overlaps what {holder} has on this node");
    Refusal { message, blocked_by: blocker.map(|other| other.uid.clone()) }
}

/// Refuses `record` if what it wants of `gpu` does not fit beside the other records.
///
/// A guest stands only beside owners that can be suspended. An ordinary claim stands beside a guest only once that has
/// been ended.
pub fn check_overlap(record: &Record, gpu: &Gpu, others: &[Arc<Record>]) -> Result<(), Refusal> {
    let parts = |record: &Record| record.held_on(&gpu.name).map(|device| device.id.part).collect::<Vec<_>>();
    let mut others: Vec<_> =
        others.iter().filter(|other| other.uid != record.uid && !parts(other).is_empty()).collect();
    if record.is_guest() {
        let blocker = others.into_iter().find(|other| other.is_guest() || !other.has_gate());
        return blocker.map_or(Ok(()), |blocker| Err(overlap(record, gpu.device_id(Part::Whole), Some(blocker))));
    }
    // The claim ends the guest before it gets here, or as soon as it has a record.
    others.retain(|other| !other.is_guest());
    let mut usage = Usage::of(gpu, others.iter().flat_map(|other| parts(other)));
    for part in parts(record) {
        if !usage.admits(gpu, part) {
            let alone = others.iter().find(|other| !Usage::of(gpu, parts(other)).admits(gpu, part));
            return Err(overlap(record, gpu.device_id(part), alone.or(others.last()).copied()));
        }
        usage = usage.with(gpu, part);
    }
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use clap::{Args, FromArgMatches};
    use serde_json::{Value, json};
    use tessera_api::fixtures;

    use super::*;
    use crate::state::inventory::tests::h100;

    fn claim(digit: char, namespace: &str, part: &str, admin: bool) -> Value {
        let device = format!("gpu-0000-10-00-0{part}");
        let result = json!({"request": "a/b", "driver": DRIVER, "pool": "n", "device": device, "adminAccess": admin});
        json!({
            "metadata": {"uid": digit.to_string().repeat(36), "namespace": namespace, "name": "secret-plan"},
            "status": {"allocation": {"devices": {"results": [result]}}},
        })
    }

    fn record_of(claim: Value, options: &Options, inventory: &Inventory) -> anyhow::Result<Record> {
        let matches = Settings::augment_args(clap::Command::new("x")).get_matches_from(["x", "--node=n"]);
        record(&serde_json::from_value(claim)?, &Settings::from_arg_matches(&matches)?, options, inventory)
    }

    /// The record of a claim for a part of the first GPU of a node of H100s.
    pub fn planned(digit: char, namespace: &str, part: &str, admin: bool) -> Record {
        record_of(claim(digit, namespace, part, admin), &Options::default(), &h100()).unwrap()
    }

    #[test]
    fn a_view_comes_from_the_request_then_the_claim_then_the_class_then_the_chart() {
        let has_view = |template: &str, views: &[(&str, Value)], share_view| {
            let mut claim = claim('a', "one", "-mps-1024-0", false);
            claim["metadata"]["annotations"] =
                json!({ANNOTATION_TEMPLATE: format!("tessera-translated.{template}.x1")});
            let config = |(source, view): &(&str, Value)| {
                let parameters = json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuShare", "view": view});
                json!({"source": source, "opaque": {"driver": DRIVER, "parameters": parameters}})
            };
            claim["status"]["allocation"]["devices"]["config"] = views.iter().map(config).collect();
            record_of(claim, &Options { share_view, ..Default::default() }, &h100()).unwrap().devices[0].view
        };
        assert_eq!([false, true].map(|chart| has_view("none", &[], chart)), [false, true]);
        assert_eq!([false, true].map(|chart| has_view("replica-4", &[], chart)), [false, true]);
        assert!(has_view("share-1024mi-0", &[("FromClass", json!(false))], false));
        assert!(has_view("none", &[("FromClass", json!(true)), ("FromClaim", Value::Null)], false));
        assert!(!has_view("none", &[("FromClass", json!(true)), ("FromClaim", json!(false))], true));
    }

    #[test]
    fn mps_is_refused_before_volta() {
        let mut inventory = h100();
        for entry in inventory.gpus.values_mut() {
            entry.observed.gpu.compute_capability = "6.1".into();
        }
        let error = record_of(claim('a', "one", "-mps-1024-0", false), &Options::default(), &inventory).unwrap_err();
        assert!(error.is::<Refusal>() && error.to_string().contains("has 6.1"), "{error}");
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
    fn a_guest_stands_only_beside_owners_that_have_a_gate() {
        let gpu = &fixtures::h100_node("n", 1).gpus[0];
        let guest = planned('a', "one", "-timeslice-1024-0-lent", false);
        assert!(guest.is_guest() && !guest.has_unknown_device() && guest.devices[0].id.part != Part::Whole);
        let beside = |part, has_gate| {
            let lending = Some(crate::record::Lending { has_gate, ..Default::default() });
            check_overlap(&guest, gpu, &[Arc::new(Record { lending, ..planned('b', "two", part, false) })]).is_ok()
        };
        assert_eq!([beside("", true), beside("", false), beside("-lent", true)], [true, false, false]);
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
