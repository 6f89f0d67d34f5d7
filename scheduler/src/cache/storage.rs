//! PersistentVolumes, their claims and classes, and what CSI drivers report.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1::{CSINode, CSIStorageCapacity, StorageClass, VolumeAttachment};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tessera_api::quantity;

use super::interner::Interner;
use super::labels::Labels;
use super::nodes::NodeInfo;
use super::selector::Selector;
use crate::index::Index;
use crate::object::Key;

/// The CSI drivers that serve Kubernetes' former built-in disks.
pub const AWS_EBS: &str = "ebs.csi.aws.com";
pub const GCE_PD: &str = "pd.csi.storage.gke.io";
pub const AZURE_DISK: &str = "disk.csi.azure.com";

const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";

/// What a claim and a volume must agree on.
#[derive(Debug, PartialEq, Hash)]
pub struct Traits {
    pub class: String,
    pub access_modes: Vec<String>,
    pub is_block: bool,
    pub attributes_class: String,
}

#[derive(Debug, PartialEq)]
pub enum Binding {
    Bound(Arc<str>),
    /// It names this volume, and Kubernetes has yet to bind the two.
    Naming(Arc<str>),
    /// A volume is being made for it on this node.
    Provisioning(Arc<str>),
    Unbound,
    Lost,
    Deleting,
}

#[derive(Debug, PartialEq)]
pub struct VolumeClaim {
    pub binding: Binding,
    pub traits: Arc<Traits>,
    pub bytes: i64,
    pub selector: Option<Box<Selector>>,
    /// The UID of the object that controls it.
    pub controller: Option<Box<str>>,
}

/// The nodes from which a volume can be reached. Only their labels count.
#[derive(Debug, PartialEq)]
pub struct VolumeAffinity(pub k8s_openapi::api::core::v1::NodeSelector);

impl Hash for VolumeAffinity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for requirement in self.0.node_selector_terms.iter().flat_map(|term| term.match_expressions.iter().flatten()) {
            (&requirement.key, &requirement.values).hash(state);
        }
    }
}

impl VolumeAffinity {
    /// `None` if every node will do.
    fn of(spec: &PersistentVolumeSpec) -> Option<VolumeAffinity> {
        let mut selector = spec.node_affinity.as_ref()?.required.clone()?;
        let has_only_fields = |term: &NodeSelectorTerm| {
            term.match_expressions.iter().flatten().next().is_none()
                && term.match_fields.iter().flatten().next().is_some()
        };
        if selector.node_selector_terms.iter().any(has_only_fields) {
            return None;
        }
        for term in &mut selector.node_selector_terms {
            term.match_fields = None;
        }
        Some(VolumeAffinity(selector))
    }

    /// Labels that every such node has, each with the values that will do.
    pub fn required_labels(&self) -> impl Iterator<Item = (&str, &[String])> {
        let requirements = match &self.0.node_selector_terms[..] {
            [term] => term.match_expressions.as_deref().unwrap_or_default(),
            _ => &[],
        };
        let lists = requirements.iter().filter(|requirement| requirement.operator == "In");
        lists.filter_map(|requirement| Some((requirement.key.as_str(), requirement.values.as_deref()?)))
    }
}

#[derive(Debug, PartialEq)]
pub enum Availability {
    Available,
    /// For this claim, which may not know of it yet.
    Promised(Key),
    Taken,
}

#[derive(Debug, PartialEq)]
pub struct Volume {
    pub availability: Availability,
    pub traits: Arc<Traits>,
    pub bytes: i64,
    pub labels: Arc<Labels>,
    pub affinity: Option<Arc<VolumeAffinity>>,
    /// The CSI driver that attaches it, and a hash of its handle.
    pub attachment: Option<(Arc<String>, u64)>,
}

impl Volume {
    pub fn is_reachable_from(&self, node: &NodeInfo) -> bool {
        self.affinity
            .as_ref()
            .is_none_or(|affinity| tessera_allocator::pod::selects(&affinity.0, "", &node.facts.labels))
    }
}

#[derive(Debug, PartialEq)]
pub struct Class {
    pub waits_for_consumer: bool,
    /// `None` if it makes no volumes.
    pub provisioner: Option<String>,
    pub allowed_topologies: Vec<TopologySelectorTerm>,
}

/// The largest volume of a class that can be made on some nodes.
#[derive(Debug, PartialEq)]
pub struct Capacity {
    pub class: String,
    pub nodes: Selector,
    pub bytes: i64,
}

#[derive(Default)]
pub struct Storage {
    pub claims: FxHashMap<Key, VolumeClaim>,
    pub volumes: FxHashMap<Arc<str>, Volume>,
    pub classes: FxHashMap<String, Class>,
    /// The CSI drivers that report their capacity.
    pub reporting_drivers: FxHashSet<String>,
    /// By node and driver, the most volumes that can be attached.
    pub limits: FxHashMap<String, BTreeMap<String, usize>>,
    /// By the name of a VolumeAttachment, its node and volume.
    attachments: FxHashMap<String, (Arc<str>, Arc<str>)>,
    attachments_by_node: Index<Arc<str>, String>,
    /// The volumes that are promised to each claim.
    pub promised: Index<Key, Arc<str>>,
    /// By [`bucket`], the available volumes with their sizes, smallest first.
    available: FxHashMap<u64, BTreeSet<(i64, Arc<str>)>>,
    capacities: FxHashMap<Key, Capacity>,
    capacities_by_bucket: Index<u64, Key>,
    /// The node labels that buckets go by.
    bucket_labels: BTreeSet<String>,
    traits: Interner<Traits>,
    labels: Interner<Labels>,
    affinities: Interner<VolumeAffinity>,
    drivers: Interner<String>,
}

/// Volumes and capacities are filed under their class and a label that their nodes must have, so that a node finds its
/// own without a look at all the others.
fn bucket(class: &str, label: Option<(&str, &str)>) -> u64 {
    FxBuildHasher.hash_one((class, label))
}

pub fn handle_hash(handle: &str) -> u64 {
    FxBuildHasher.hash_one(handle)
}

fn bytes(quantity: Option<&Quantity>) -> i64 {
    quantity.and_then(|text| text.0.parse::<quantity::Quantity>().ok()).map_or(0, |amount| amount.units())
}

/// The CSI driver behind a provisioner.
pub fn driver_of(provisioner: &str) -> &str {
    match provisioner {
        "kubernetes.io/aws-ebs" => AWS_EBS,
        "kubernetes.io/gce-pd" => GCE_PD,
        "kubernetes.io/azure-disk" => AZURE_DISK,
        driver => driver,
    }
}

fn attachment(spec: &PersistentVolumeSpec) -> Option<(&str, &str)> {
    let csi = spec.csi.as_ref().map(|source| (source.driver.as_str(), source.volume_handle.as_str()));
    csi.or(spec.aws_elastic_block_store.as_ref().map(|source| (AWS_EBS, source.volume_id.as_str())))
        .or(spec.gce_persistent_disk.as_ref().map(|source| (GCE_PD, source.pd_name.as_str())))
        .or(spec.azure_disk.as_ref().map(|source| (AZURE_DISK, source.disk_uri.as_str())))
}

/// Stores or removes an entry, and returns whether that changed anything.
fn replace<K: Hash + Eq, V: PartialEq>(map: &mut FxHashMap<K, V>, key: K, value: Option<V>) -> bool {
    if map.get(&key) == value.as_ref() {
        return false;
    }
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    true
}

fn binding_of(claim: &PersistentVolumeClaim, volume_name: Option<&str>) -> Binding {
    if claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Lost")) {
        return Binding::Lost;
    }
    if claim.metadata.deletion_timestamp.is_some() {
        return Binding::Deleting;
    }
    let annotations = claim.annotations();
    match (volume_name, annotations.get(SELECTED_NODE)) {
        (None | Some(""), Some(node)) => Binding::Provisioning(node.as_str().into()),
        (None | Some(""), None) => Binding::Unbound,
        (Some(volume), _) if annotations.contains_key(BIND_COMPLETED) => Binding::Bound(volume.into()),
        (Some(volume), _) => Binding::Naming(volume.into()),
    }
}

/// Each setter takes `None` for an object that is gone, and returns whether a filter could notice the change.
impl Storage {
    fn read_claim(&mut self, claim: &PersistentVolumeClaim) -> Option<VolumeClaim> {
        let spec = claim.spec.as_ref()?;
        let class = claim.annotations().get(BETA_CLASS).or(spec.storage_class_name.as_ref());
        let controller = claim.owner_references().iter().find(|owner| owner.controller == Some(true));
        Some(VolumeClaim {
            binding: binding_of(claim, spec.volume_name.as_deref()),
            traits: self.traits.intern(Traits {
                class: class.cloned().unwrap_or_default(),
                access_modes: spec.access_modes.clone().unwrap_or_default(),
                is_block: spec.volume_mode.as_deref() == Some("Block"),
                attributes_class: spec.volume_attributes_class_name.clone().unwrap_or_default(),
            }),
            bytes: bytes(spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()?.get("storage"))),
            selector: Selector::of(spec.selector.as_ref()).map(Box::new),
            controller: controller.map(|owner| owner.uid.as_str().into()),
        })
    }

    pub fn set_claim(&mut self, key: &Key, claim: Option<&PersistentVolumeClaim>) -> bool {
        let claim = claim.and_then(|claim| self.read_claim(claim));
        replace(&mut self.claims, key.clone(), claim)
    }

    fn read_volume(&mut self, volume: &PersistentVolume) -> Option<Volume> {
        let spec = volume.spec.as_ref()?;
        let availability = match (&spec.claim_ref, volume.status.as_ref().and_then(|status| status.phase.as_deref())) {
            _ if volume.metadata.deletion_timestamp.is_some() => Availability::Taken,
            (None, Some("Available")) => Availability::Available,
            // A released volume still names the claim that it had, and a new claim may have that name.
            (None, _) | (Some(_), Some("Released" | "Failed")) => Availability::Taken,
            (Some(claim), _) => Availability::Promised(Key::new(
                claim.namespace.as_deref().unwrap_or_default(),
                claim.name.as_deref().unwrap_or_default(),
            )),
        };
        let class = volume.annotations().get(BETA_CLASS).or(spec.storage_class_name.as_ref());
        Some(Volume {
            availability,
            traits: self.traits.intern(Traits {
                class: class.cloned().unwrap_or_default(),
                access_modes: spec.access_modes.clone().unwrap_or_default(),
                is_block: spec.volume_mode.as_deref() == Some("Block"),
                attributes_class: spec.volume_attributes_class_name.clone().unwrap_or_default(),
            }),
            bytes: bytes(spec.capacity.as_ref().and_then(|capacity| capacity.get("storage"))),
            labels: self.labels.intern(Labels::new(volume.labels())),
            affinity: VolumeAffinity::of(spec).map(|affinity| self.affinities.intern(affinity)),
            attachment: attachment(spec)
                .map(|(driver, handle)| (self.drivers.intern(driver.to_owned()), handle_hash(handle))),
        })
    }

    fn index_volume(&mut self, name: &Arc<str>, present: bool) {
        let Some(volume) = self.volumes.get(name) else { return };
        match &volume.availability {
            Availability::Taken => {}
            Availability::Promised(claim) => self.promised.set(claim.clone(), name, present),
            Availability::Available => {
                let class = &volume.traits.class;
                let buckets = match volume.affinity.as_ref().and_then(|affinity| affinity.required_labels().next()) {
                    Some((key, values)) => {
                        self.bucket_labels.insert(key.into());
                        values.iter().map(|value| bucket(class, Some((key, value)))).collect()
                    }
                    None => vec![bucket(class, None)],
                };
                for bucket in buckets {
                    let volumes = self.available.entry(bucket).or_default();
                    if present {
                        volumes.insert((volume.bytes, name.clone()));
                    } else {
                        volumes.remove(&(volume.bytes, name.clone()));
                    }
                    if volumes.is_empty() {
                        self.available.remove(&bucket);
                    }
                }
            }
        }
    }

    pub fn set_volume(&mut self, name: &str, volume: Option<&PersistentVolume>) -> bool {
        let name: Arc<str> = name.into();
        let volume = volume.and_then(|volume| self.read_volume(volume));
        self.index_volume(&name, false);
        let changed = replace(&mut self.volumes, name.clone(), volume);
        self.index_volume(&name, true);
        changed
    }

    pub fn set_class(&mut self, name: &str, class: Option<&StorageClass>) -> bool {
        let class = class.map(|class| Class {
            waits_for_consumer: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            provisioner: Some(class.provisioner.clone())
                .filter(|name| !name.is_empty() && name != "kubernetes.io/no-provisioner"),
            allowed_topologies: class.allowed_topologies.clone().unwrap_or_default(),
        });
        replace(&mut self.classes, name.into(), class)
    }

    pub fn set_driver(&mut self, name: &str, reports_capacity: bool) -> bool {
        if reports_capacity { self.reporting_drivers.insert(name.into()) } else { self.reporting_drivers.remove(name) }
    }

    pub fn set_limits(&mut self, node: &str, drivers: Option<&CSINode>) -> bool {
        let drivers = drivers.iter().flat_map(|node| &node.spec.drivers);
        let limits: BTreeMap<String, usize> = drivers
            .filter_map(|driver| Some((driver.name.clone(), driver.allocatable.as_ref()?.count?.max(0) as usize)))
            .collect();
        replace(&mut self.limits, node.into(), (!limits.is_empty()).then_some(limits))
    }

    pub fn set_attachment(&mut self, name: &str, attachment: Option<&VolumeAttachment>) -> bool {
        let name = name.to_owned();
        let attachment = attachment.and_then(|VolumeAttachment { spec, .. }| {
            Some((Arc::<str>::from(spec.node_name.as_str()), spec.source.persistent_volume_name.as_deref()?.into()))
        });
        if let Some((node, _)) = self.attachments.get(&name) {
            self.attachments_by_node.set(node.clone(), &name, false);
        }
        if let Some((node, _)) = &attachment {
            self.attachments_by_node.set(node.clone(), &name, true);
        }
        replace(&mut self.attachments, name, attachment)
    }

    fn index_capacity(&mut self, key: &Key, present: bool) {
        let Some(capacity) = self.capacities.get(key) else { return };
        let Some((label, values)) = capacity.nodes.required_labels().next() else {
            return self.capacities_by_bucket.set(bucket(&capacity.class, None), key, present);
        };
        self.bucket_labels.insert(label.into());
        for value in values {
            self.capacities_by_bucket.set(bucket(&capacity.class, Some((label, value))), key, present);
        }
    }

    pub fn set_capacity(&mut self, key: &Key, capacity: Option<&CSIStorageCapacity>) -> bool {
        let capacity = capacity.and_then(|capacity| {
            Some(Capacity {
                class: capacity.storage_class_name.clone(),
                nodes: Selector::of(capacity.node_topology.as_ref())?,
                bytes: bytes(capacity.maximum_volume_size.as_ref().or(capacity.capacity.as_ref())),
            })
        });
        self.index_capacity(key, false);
        let changed = replace(&mut self.capacities, key.clone(), capacity);
        self.index_capacity(key, true);
        changed
    }
}

impl Storage {
    fn buckets(&self, class: &str, node: &NodeInfo) -> impl Iterator<Item = u64> {
        let labels = self.bucket_labels.iter().filter_map(|key| Some((key.as_str(), node.label(key)?)));
        labels.map(Some).chain([None]).map(move |label| bucket(class, label))
    }

    /// The smallest available volume of at least `bytes` that the node can reach and that passes `suits`.
    pub fn smallest_available(
        &self,
        class: &str,
        bytes: i64,
        node: &NodeInfo,
        suits: impl Fn(&Arc<str>, &Volume) -> bool,
    ) -> Option<&Arc<str>> {
        let will_do = |name: &Arc<str>| {
            self.volumes.get(name).is_some_and(|volume| suits(name, volume) && volume.is_reachable_from(node))
        };
        let buckets = self.buckets(class, node).filter_map(|bucket| self.available.get(&bucket));
        let smallest =
            buckets.filter_map(|volumes| volumes.range((bytes, Arc::default())..).find(|(_, name)| will_do(name)));
        smallest.min().map(|(_, name)| name)
    }

    /// Whether a driver has reported room on the node for a volume of this class and size.
    pub fn has_capacity(&self, class: &str, bytes: i64, node: &NodeInfo) -> bool {
        let keys = self.buckets(class, node).flat_map(|bucket| self.capacities_by_bucket.get(&bucket));
        keys.filter_map(|key| self.capacities.get(key)).any(|capacity| {
            capacity.class == class && capacity.bytes >= bytes && capacity.nodes.matches(&node.facts.labels)
        })
    }

    /// The volumes that VolumeAttachments tie to a node.
    pub fn attached_to(&self, node: &str) -> impl Iterator<Item = &Volume> {
        self.attachments_by_node.get(node).filter_map(|name| self.volumes.get(&self.attachments.get(name)?.1))
    }

    pub fn attachment_count(&self, node: &str) -> usize {
        self.attachments_by_node.count(node)
    }
}
