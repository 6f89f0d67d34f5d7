//! What a GPU offers, as the devices that selectors see. Attribute names are NVIDIA's where it has one.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::MIB;
use crate::device_id::{DeviceId, Part, Share, Strategy, slug};
use crate::gpunode::{Driver, Gpu, Use};
use crate::mig::{Capacity, Profile};
use crate::quantity::format_bytes;
use crate::vgpu::MAX_SLOTS;

/// The attributes that differ between nodes with the same hardware.
pub const IDENTITY_ATTRIBUTES: [&str; 2] = ["uuid", "parentUUID"];

/// Stands for every share of a GPU, since selectors see the same device whatever the size.
pub const ANY_SHARE: Part = Part::Share(Share { strategy: Strategy::Mps, memory_mib: 1, compute: 0 });

impl Gpu {
    /// Whether neither the GPU nor any part of it is on offer.
    pub fn is_excluded(&self) -> bool {
        self.uses.is_empty() && self.offered_parts().is_empty()
    }

    /// Every part but shares, as far as it is offered. Smaller MIG
    /// profiles come first, so that kube-scheduler's first fit takes the smallest that will do.
    pub fn offered_parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        if self.uses.contains(&Use::Whole) {
            parts.push(Part::Whole);
        }
        if self.uses.contains(&Use::Vfio) {
            parts.push(Part::Vfio);
        }
        if self.uses.contains(&Use::Vgpu) {
            for vgpu in &self.vgpu_types {
                parts.extend((0..vgpu.max_instances.min(MAX_SLOTS)).map(|slot| Part::Vgpu { kind: vgpu.id, slot }));
            }
        }
        let Some(mig) = &self.mig else { return parts };
        if self.offers_instances {
            for instance in &mig.instances {
                for device in &instance.devices {
                    parts.push(Part::Static {
                        profile: instance.profile_id,
                        start: instance.start,
                        compute: device.id,
                    });
                }
            }
        }
        if self.uses.contains(&Use::Mig) {
            let taken = mig.static_footprint();
            let mut profiles: Vec<&Profile> = mig.profiles.iter().collect();
            profiles.sort_by_key(|profile| {
                (profile.capacity.memory_mib, profile.compute_slices, profile.capacity.ofa_engines, profile.id)
            });
            for profile in profiles {
                // The last placements are the ones that fewest other profiles can use.
                let free = profile.starts.iter().rev().filter(|&&start| mig.footprint(profile, start) & taken == 0);
                parts.extend(free.map(|&start| Part::Slice { profile: profile.id, start }));
            }
        }
        parts
    }

    /// Whether shares of this strategy are offered.
    pub fn offers_shares(&self, strategy: Strategy) -> bool {
        self.uses.contains(&if strategy == Strategy::Mps { Use::Mps } else { Use::TimeSlicing })
    }

    /// The MIG profile of `part`, if it has one.
    pub fn profile_of(&self, part: Part) -> Option<&Profile> {
        match part {
            Part::Slice { profile, .. } | Part::Static { profile, .. } => self.mig.as_ref()?.profile(profile),
            _ => None,
        }
    }

    /// The name of the MIG profile or vGPU type of `part`, if it has one.
    pub fn profile_name(&self, part: Part) -> Option<&str> {
        match part {
            Part::Vgpu { kind, .. } => Some(&self.vgpu_type(kind)?.name),
            _ => Some(&self.profile_of(part)?.name),
        }
    }

    /// The memory of `part`.
    pub fn memory_of(&self, part: Part) -> u32 {
        match part {
            Part::Whole | Part::Vfio => self.memory_mib,
            Part::Share(share) => share.memory_mib,
            Part::Vgpu { kind, .. } => self.vgpu_type(kind).map_or(0, |vgpu| vgpu.memory_mib),
            Part::Slice { .. } | Part::Static { .. } => {
                self.profile_of(part).map_or(0, |profile| profile.capacity.memory_mib)
            }
        }
    }

    /// How much of the GPU `part` is: by compute slices for MIG, by memory for a share or a vGPU.
    pub fn size_of(&self, part: Part) -> f64 {
        match (part, self.profile_of(part), &self.mig) {
            (Part::Share(share), ..) => f64::from(share.memory_mib) / f64::from(self.usable_mib.max(1)),
            (Part::Vgpu { .. }, ..) => self.size_of_vgpu(self.memory_of(part)),
            (_, Some(profile), Some(mig)) => f64::from(profile.compute_slices) / f64::from(mig.compute_slices().max(1)),
            _ => 1.0,
        }
    }

    /// How much of the GPU a vGPU with this much memory is.
    pub fn size_of_vgpu(&self, memory_mib: u32) -> f64 {
        let alike = self.vgpu_types.iter().filter(|vgpu_type| vgpu_type.memory_mib == memory_mib);
        1.0 / f64::from(alike.map(|vgpu_type| vgpu_type.max_instances).max().unwrap_or(1).max(1))
    }

    /// The name under which `part` is allocated.
    pub fn device_id(&self, part: Part) -> DeviceId {
        DeviceId { gpu: self.name.clone(), part, label: self.profile_name(part).map(slug).unwrap_or_default() }
    }

    /// `part` in words, such as `a 1g.10gb slice of NVIDIA H100 80GB HBM3`.
    pub fn describe(&self, part: Part) -> String {
        let model = &self.product_name;
        match (part, self.profile_name(part)) {
            (Part::Vfio, _) => format!("a whole {model}, passed through"),
            (Part::Vgpu { .. }, name) => format!("a vGPU of type {} on {model}", name.unwrap_or("unknown")),
            (Part::Share(share), _) => {
                let compute =
                    if share.compute > 0 { format!(" and {}% compute", share.compute) } else { String::new() };
                format!("{}{compute} of {model} ({})", in_words(share.memory_mib), share.strategy)
            }
            (_, Some(profile)) => format!("a {profile} slice of {model}"),
            (_, None) => format!("a whole {model}"),
        }
    }
}

/// An amount of GPU memory as a quantity, such as `10Gi`.
pub fn in_words(mib: u32) -> String {
    format_bytes(u64::from(mib) * MIB)
}

/// Whether `part` appears in ResourceSlices. The others only the controller can allocate, under a holder claim.
pub fn is_published(part: Part, partitionable: bool) -> bool {
    match part {
        Part::Whole | Part::Static { .. } => true,
        Part::Slice { .. } => partitionable,
        Part::Share(_) | Part::Vfio | Part::Vgpu { .. } => false,
    }
}

/// The strict semver that the API server demands for a version such as `580.65.06` or `8.0`.
pub fn semver(version: &str) -> Option<String> {
    let mut parts = version.split('.').map(|part| part.trim().parse::<u32>().ok());
    let major = parts.next()??;
    let mut next = || parts.next().unwrap_or(Some(0));
    Some(format!("{major}.{}.{}", next()?, next()?))
}

#[derive(Default)]
struct Builder {
    attributes: BTreeMap<String, DeviceAttribute>,
    capacity: BTreeMap<String, DeviceCapacity>,
}

impl Builder {
    fn string(&mut self, name: &str, value: &str) {
        if !value.is_empty() {
            let string = Some(value[..value.floor_char_boundary(64)].to_owned());
            self.attributes.insert(name.into(), DeviceAttribute { string, ..Default::default() });
        }
    }

    fn version(&mut self, name: &str, value: &str) {
        if let version @ Some(_) = semver(value) {
            self.attributes.insert(name.into(), DeviceAttribute { version, ..Default::default() });
        }
    }

    fn int(&mut self, name: &str, value: Option<u32>) {
        if let int @ Some(_) = value.map(i64::from) {
            self.attributes.insert(name.into(), DeviceAttribute { int, ..Default::default() });
        }
    }

    fn capacity(&mut self, name: &str, value: impl ToString) {
        self.capacity.insert(name.into(), DeviceCapacity { value: Quantity(value.to_string()), request_policy: None });
    }

    fn mig(&mut self, profile: &Profile) {
        let Capacity { memory_mib, multiprocessors, copy_engines, decoders, encoders, jpeg_engines, ofa_engines } =
            profile.capacity;
        self.string("profile", &profile.name);
        self.capacity("memory", in_words(memory_mib));
        self.capacity("multiprocessors", multiprocessors);
        self.capacity("copyEngines", copy_engines);
        self.capacity("decoders", decoders);
        self.capacity("encoders", encoders);
        self.capacity("jpegEngines", jpeg_engines);
        self.capacity("ofaEngines", ofa_engines);
    }

    fn static_mig(&mut self, gpu: &Gpu, profile: &Profile, start: u32, compute: u32) {
        let instances = gpu.mig.iter().flat_map(|mig| &mig.instances).filter(|instance| instance.start == start);
        if let Some(device) = instances.flat_map(|instance| &instance.devices).find(|device| device.id == compute) {
            self.string("uuid", &device.uuid);
            self.capacity("multiprocessors", device.multiprocessors);
            if device.compute_slices < profile.compute_slices {
                self.string("profile", &format!("{}c.{}", device.compute_slices, profile.name));
            }
        }
        for slice in start..start + profile.memory_slices.min(16) {
            self.capacity(&format!("memorySlice{slice}"), 1);
        }
    }
}

/// `part` of `gpu` as it is published, or as it would be.
pub fn device(driver: &Driver, gpu: &Gpu, part: Part) -> Device {
    let mut builder = Builder::default();
    builder.string("productName", &gpu.product_name);
    builder.string("brand", &gpu.brand);
    builder.string("architecture", &gpu.architecture);
    builder.string("addressingMode", gpu.addressing_mode.as_deref().unwrap_or_default());
    builder.version("cudaComputeCapability", &gpu.compute_capability);
    builder.version("driverVersion", &driver.version);
    builder.version("cudaDriverVersion", &driver.cuda_version);
    builder.string("resource.kubernetes.io/pciBusID", &gpu.pci_bus_id);
    builder.string("resource.kubernetes.io/pcieRoot", gpu.pcie_root.as_deref().unwrap_or_default());
    builder.int("resource.kubernetes.io/numaNode", gpu.numa_node);
    builder.string("tessera.dev/rawDriverVersion", &driver.version);
    builder.int("tessera.dev/nvlinkGroup", gpu.nvlink_group);
    builder.string(if matches!(part, Part::Whole | Part::Vfio) { "uuid" } else { "parentUUID" }, &gpu.uuid);
    builder.string("type", part.kind());
    match part {
        // A GPU that uses the node's memory has no figure of its own.
        Part::Whole if gpu.memory_mib == 0 => {}
        Part::Whole => builder.capacity("memory", in_words(gpu.memory_mib)),
        Part::Vfio => {
            builder.string("vendorID", "0x10de");
            builder.string("deviceID", gpu.pci_device_id.as_deref().unwrap_or_default());
            builder
                .attributes
                .insert("iommuFDEnabled".into(), DeviceAttribute { bool: Some(gpu.iommufd), ..Default::default() });
            builder.capacity("addressableMemory", in_words(gpu.memory_mib));
            builder.capacity("memory", in_words(gpu.memory_mib));
        }
        Part::Vgpu { .. } => {
            builder.string("profile", gpu.profile_name(part).unwrap_or_default());
            builder.capacity("memory", in_words(gpu.memory_of(part)));
        }
        Part::Share(_) => {
            builder.capacity("memory", in_words(gpu.usable_mib));
            builder.capacity("compute", 100);
        }
        Part::Slice { .. } | Part::Static { .. } => {}
    }
    if let Some(profile) = gpu.profile_of(part) {
        builder.mig(profile);
        if let Part::Static { start, compute, .. } = part {
            builder.static_mig(gpu, profile, start, compute);
        }
    }
    let name = gpu.device_id(part).to_string();
    Device { name, attributes: Some(builder.attributes), capacity: Some(builder.capacity), ..Default::default() }
}

/// One device of each kind, with every attribute and capacity that such a device can have.
pub fn samples() -> Vec<(Part, Device)> {
    let node = crate::fixtures::every_kind();
    let mut parts = node.gpus[0].offered_parts();
    parts.push(ANY_SHARE);
    parts.dedup_by_key(|part| std::mem::discriminant(part));
    parts.into_iter().map(|part| (part, device(&node.driver, &node.gpus[0], part))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;
    use crate::mig::{MigDevice, StaticInstance};

    #[test]
    fn versions_become_strict_semver() {
        for (raw, strict) in [
            ("535.104.05", Some("535.104.5")),
            ("580.142", Some("580.142.0")),
            ("1.2.3.4", Some("1.2.3")),
            ("", None),
            ("1.x", None),
        ] {
            assert_eq!(semver(raw).as_deref(), strict, "{raw}");
        }
    }

    #[test]
    fn an_administrators_instance_is_offered_and_takes_its_room() {
        let mut node = fixtures::h100_node("n", 1);
        let gpu = &mut node.gpus[0];
        gpu.uses = vec![Use::Mig];
        let devices = vec![MigDevice { id: 0, uuid: "MIG-a".into(), compute_slices: 1, multiprocessors: 16 }];
        gpu.mig.as_mut().unwrap().instances.push(StaticInstance { profile_id: 5, start: 0, devices });
        let parts = gpu.offered_parts();
        assert_eq!(parts[0], Part::Static { profile: 5, start: 0, compute: 0 });
        assert!(parts[1..].iter().all(|part| matches!(part, Part::Slice { start: 4.., .. })), "{parts:?}");
        let attributes = device(&node.driver, gpu, parts[0]).attributes.unwrap();
        assert_eq!(attributes["profile"].string.as_deref(), Some("1c.4g.40gb"));
        assert_eq!(attributes["uuid"].string.as_deref(), Some("MIG-a"));
    }
}
