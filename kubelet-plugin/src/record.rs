//! The durable record of each prepared claim.
//!
//! A record says what the claim should have, not what was done, so every step can be repeated. It is one file,
//! `<claim UID>.json`, with a checksum over the stored bytes. A later version may add fields: this one keeps those
//! that it does not know, so that a rollback loses nothing.

mod blank;
mod device_name;
mod lending;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::DeviceAttribute;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use tessera_api::device_id::Part;
use tessera_api::gpunode::PodRef;

use self::blank::{Blank, is_blank};
pub use self::device_name::DeviceName;
pub use self::lending::{Allowance, Lending, Terms};
use crate::storage;

/// The format that this version writes.
pub const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// A claim's UID, checked so that it is safe in a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClaimUid(String);

impl TryFrom<String> for ClaimUid {
    type Error = anyhow::Error;

    fn try_from(uid: String) -> anyhow::Result<Self> {
        ensure!(
            uid.len() == 36 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'),
            "the claim's UID is no UUID"
        );
        Ok(Self(uid))
    }
}

impl std::fmt::Display for ClaimUid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Why a claim that is being prepared has no record.
#[derive(Clone, Copy, PartialEq)]
pub enum ClaimHistory {
    /// It is new on this node, so a MIG instance that stands where it wants its slice is someone else's.
    New,
    /// It was prepared before, and its record was lost.
    RecordLost,
}

/// What one claim should have on this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    pub uid: ClaimUid,
    pub namespace: String,
    pub name: String,
    /// The pods that had reserved the claim when it was last read.
    pub pods: Vec<PodRef>,
    pub devices: Vec<Device>,
    /// For each GPU, the settings to put back after its last user.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub restore: BTreeMap<String, GpuSettings>,
    /// The claim is done with, and what was made for it has yet to be undone.
    #[serde(default)]
    pub releasing: bool,
    /// Whether its containers get the node's driver before any copy in their image. Version 0.1 did not give them that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub driver_first: bool,
    /// The annotation or the resource name by which the pod asked for a share, if it wrote no claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lending: Option<Lending>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// One allocated device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    /// The request's name, without an alternative's.
    pub request: String,
    pub id: DeviceName,
    /// The GPU that was at the address.
    pub gpu_uuid: String,
    pub product_name: String,
    #[serde(default)]
    pub admin_access: bool,
    /// What the GPU must be set to.
    #[serde(default)]
    pub settings: GpuSettings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps: Option<Mps>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm: Option<Vm>,
    /// Whether its containers see the share as the whole GPU.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub view: bool,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// How a device goes to a virtual machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Vm {
    /// The GPU's PCI address.
    pub address: String,
    /// The name of the vGPU's type. Empty for passthrough.
    pub vgpu_type: String,
    pub iommufd: bool,
    pub api_device: bool,
    /// Whether to turn persistence mode on again when the GPU is back.
    pub persistent: bool,
    /// The claim's name in its pod, if it came from a template.
    pub pod_claim: Option<String>,
    /// For the metadata file.
    pub attributes: BTreeMap<String, DeviceAttribute>,
}

/// The MPS daemon through which a device is used, and the limits that the daemon sets for every client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mps {
    pub daemon: String,
    pub threads: Option<u32>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u32>,
}

/// Settings of a whole GPU. One that is absent does not matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<bool>,
    /// NVML's number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_mode: Option<u32>,
    /// nvidia-smi's number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_slice: Option<u32>,
}

impl GpuSettings {
    /// These settings, with the absent ones taken from `other`.
    pub fn or(self, other: GpuSettings) -> GpuSettings {
        GpuSettings {
            mig: self.mig.or(other.mig),
            compute_mode: self.compute_mode.or(other.compute_mode),
            time_slice: self.time_slice.or(other.time_slice),
        }
    }

    /// Those of these settings that `wanted` would change.
    pub fn changed_by(self, wanted: GpuSettings) -> GpuSettings {
        GpuSettings {
            mig: self.mig.filter(|&now| wanted.mig.is_some_and(|new| new != now)),
            compute_mode: self.compute_mode.filter(|&now| wanted.compute_mode.is_some_and(|new| new != now)),
            time_slice: self.time_slice.filter(|&now| wanted.time_slice.is_some_and(|new| new != now)),
        }
    }
}

impl Device {
    /// The profile and the start of its MIG instance, if it is in one.
    pub fn place(&self) -> Option<(u32, u32)> {
        match self.id.part {
            Part::Slice { profile, start } | Part::Static { profile, start, .. } => Some((profile, start)),
            _ => None,
        }
    }
}

impl Record {
    /// What the claim needs `gpu` to be set to.
    pub fn settings_of(&self, gpu: &str) -> GpuSettings {
        self.held_on(gpu).fold(GpuSettings::default(), |all, device| all.or(device.settings))
    }

    /// The names of its MPS daemons.
    pub fn daemons(&self) -> BTreeSet<String> {
        self.devices.iter().filter_map(|device| Some(device.mps.as_ref()?.daemon.clone())).collect()
    }

    /// Whether a container can have some of its devices and not others.
    pub fn has_several_requests(&self) -> bool {
        self.devices.iter().any(|device| device.request != self.devices[0].request)
    }

    /// The names of the GPUs that the claim touches, sorted.
    pub fn gpus(&self) -> Vec<String> {
        let mut names: Vec<String> = self.devices.iter().map(|device| device.id.gpu.clone()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// The part of the record that is about some of its GPUs.
    pub fn only_on(&self, is_kept: impl Fn(&str) -> bool) -> Record {
        let mut part = self.clone();
        part.devices.retain(|device| is_kept(&device.id.gpu));
        part.restore.retain(|gpu, _| is_kept(gpu));
        part
    }

    /// The devices that the claim holds on `gpu`. Admin access holds nothing.
    pub fn held_on<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = &'a Device> {
        self.devices.iter().filter(move |device| device.id.gpu == gpu && !device.admin_access)
    }

    /// Whether its devices are for a virtual machine. A claim has only such devices, or none.
    pub fn is_for_vm(&self) -> bool {
        self.devices.iter().any(|device| device.vm.is_some())
    }

    /// Whether a later version prepared it with a kind of device that this one does not know.
    pub fn has_unknown_device(&self) -> bool {
        self.devices.iter().any(|device| device.id.is_unknown())
    }

    /// Whether releasing the claim takes more than removing files.
    pub fn has_effects(&self) -> bool {
        let made = |device: &Device| {
            device.mps.is_some() || device.vm.is_some() || matches!(device.id.part, Part::Slice { .. })
        };
        !self.restore.is_empty() || self.devices.iter().any(made)
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    sha256: String,
    #[serde(borrow)]
    record: &'a RawValue,
}

fn checksum(record: &RawValue) -> String {
    format!("{:x}", Sha256::digest(record.get()))
}

fn encode(record: &Record) -> anyhow::Result<Vec<u8>> {
    let record = serde_json::value::to_raw_value(record)?;
    Ok(serde_json::to_vec(&Envelope { sha256: checksum(&record), record: &record })?)
}

fn decode(bytes: &[u8]) -> anyhow::Result<Record> {
    let envelope: Envelope = serde_json::from_slice(bytes)?;
    ensure!(envelope.sha256 == checksum(envelope.record), "the checksum does not match");
    Ok(serde_json::from_str(envelope.record.get())?)
}

/// The record in the file of the claim with this UID. `None` if the file never got one.
fn read_file(path: &Path, uid: &str) -> anyhow::Result<Option<Record>> {
    ensure!(fs::metadata(path)?.len() <= MAX_BYTES, "it is larger than 1 MiB");
    let content = fs::read(path)?;
    if is_blank(&content) {
        return Ok(None);
    }
    let record = decode(&content)?;
    ensure!(record.uid.0 == uid, "it is about another claim");
    Ok(Some(record))
}

/// For the fuzzer: the file that would be written for a record's file, or for a record with no checksum.
pub fn rewrite(bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
    encode(&decode(bytes).or_else(|error| serde_json::from_slice(bytes).context(error))?)
}

/// All records, in memory and on disk.
pub struct Store {
    folder: PathBuf,
    records: Mutex<BTreeMap<ClaimUid, Arc<Record>>>,
    /// A release takes no GPU's lock, so this keeps a repair from writing a released record back.
    changing: Mutex<()>,
    blank: Mutex<Option<Blank>>,
}

impl Store {
    /// Reads the folder. A file that cannot be read is renamed to `<UID>.damaged`.
    pub fn open(folder: PathBuf) -> anyhow::Result<Store> {
        fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
        let mut records = BTreeMap::new();
        for name in storage::names_in(&folder) {
            let path = folder.join(&name);
            if name.ends_with(".tmp") {
                storage::remove(&path)?;
            }
            let Some(uid) = name.strip_suffix(".json") else { continue };
            match read_file(&path, uid) {
                Ok(None) => storage::remove(&path)?,
                Ok(Some(record)) => {
                    records.insert(record.uid.clone(), Arc::new(record));
                }
                Err(error) => {
                    tracing::warn!("setting the damaged record {name} aside: {error:#}");
                    fs::rename(&path, path.with_extension("damaged"))?;
                }
            }
        }
        Ok(Store { folder, records: Mutex::new(records), changing: Mutex::default(), blank: Mutex::default() })
    }

    fn path(&self, uid: &ClaimUid) -> PathBuf {
        self.folder.join(format!("{uid}.json"))
    }

    /// Whether a record of this claim was set aside.
    pub fn was_damaged(&self, uid: &ClaimUid) -> bool {
        self.path(uid).with_extension("damaged").exists()
    }

    /// The claims whose record was set aside and has not been replaced.
    pub fn damaged(&self) -> Vec<ClaimUid> {
        let names = storage::names_in(&self.folder);
        let uids = names.iter().filter_map(|name| name.strip_suffix(".damaged")?.to_owned().try_into().ok());
        uids.filter(|uid| self.get(uid).is_none()).collect()
    }

    pub fn get(&self, uid: &ClaimUid) -> Option<Arc<Record>> {
        self.records.lock().get(uid).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Record>> {
        self.records.lock().values().cloned().collect()
    }

    /// Makes the file for a claim that has no record. There is one such file at a time, and other claims do without.
    pub fn make_blank(&self, uid: &ClaimUid) -> anyhow::Result<()> {
        if let Some(mut blank) = self.blank.try_lock()
            && blank.is_none()
            && self.get(uid).is_none()
        {
            let made = Blank::create(uid.clone(), &self.folder, &self.path(uid));
            *blank = Some(made.context("making the file for the claim's record")?);
        }
        Ok(())
    }

    fn take_blank(&self, uid: &ClaimUid) -> Option<Blank> {
        // A record that was written meanwhile has taken its place.
        self.blank.lock().take_if(|blank| blank.uid == *uid).filter(|blank| self.get(&blank.uid).is_none())
    }

    /// Removes the claim's file if it got no record.
    pub fn discard_blank(&self, uid: &ClaimUid) -> anyhow::Result<()> {
        let had_blank = self.take_blank(uid).is_some();
        if had_blank {
            storage::remove(&self.path(uid)).context("removing the file for the claim's record")?;
        }
        Ok(())
    }

    /// Returns once `record` is on disk.
    pub fn put(&self, record: &Record) -> anyhow::Result<()> {
        if self.get(&record.uid).as_deref() != Some(record) {
            let content = encode(record)?;
            let written = match self.take_blank(&record.uid) {
                Some(blank) => blank.fill(&content),
                None => storage::replace_durably(&self.path(&record.uid), &content),
            };
            written.context("writing the claim's record")?;
            self.records.lock().insert(record.uid.clone(), Arc::new(record.clone()));
        }
        Ok(())
    }

    /// Whether the claim has a record and has not been released.
    pub fn is_live(&self, uid: &ClaimUid) -> bool {
        self.get(uid).is_some_and(|record| !record.releasing)
    }

    /// As [`Store::put`], unless the claim has been released since its record was read. What is stored of its loan stays.
    pub fn amend(&self, record: &Record) -> anyhow::Result<()> {
        let _changing = self.changing.lock();
        ensure!(self.is_live(&record.uid), "the claim was released meanwhile");
        let lending = self.get(&record.uid).and_then(|stored| stored.lending.clone());
        self.put(&Record { lending, ..record.clone() })
    }

    /// Changes what is known of the claim's loan. The change holds in memory even if it cannot be written, since a full disk
    /// must not keep an owner from its GPU.
    pub fn change_lending(&self, uid: &ClaimUid, change: impl FnOnce(&mut Lending)) -> anyhow::Result<()> {
        let _changing = self.changing.lock();
        let Some(mut record) = self.get(uid).map(Arc::unwrap_or_clone) else { return Ok(()) };
        if record.releasing {
            return Ok(());
        }
        change(record.lending.get_or_insert_default());
        let written = self.put(&record);
        self.records.lock().insert(uid.clone(), Arc::new(record));
        written
    }

    /// Notes which pods use the claim now.
    pub fn set_pods(&self, uid: &ClaimUid, pods: Vec<PodRef>) -> anyhow::Result<()> {
        let _changing = self.changing.lock();
        self.get(uid).map_or(Ok(()), |record| self.put(&Record { pods, ..Record::clone(&record) }))
    }

    /// Ends a claim. Its record goes at once if there is nothing to undo. Otherwise it is marked, and returned.
    pub fn release(&self, uid: &ClaimUid) -> anyhow::Result<Option<Record>> {
        let _changing = self.changing.lock();
        match self.get(uid).filter(|record| record.has_effects()) {
            Some(record) => {
                let record = Record { releasing: true, ..Record::clone(&record) };
                self.put(&record).map(|()| Some(record))
            }
            None => self.remove(uid).map(|()| None),
        }
    }

    /// Removes the record, and a damaged one of the same claim.
    pub fn remove(&self, uid: &ClaimUid) -> anyhow::Result<()> {
        self.take_blank(uid);
        for path in [self.path(uid).with_extension("damaged"), self.path(uid)] {
            storage::remove(&path).context("removing the claim's record")?;
        }
        self.records.lock().remove(uid);
        fs::File::open(&self.folder)?.sync_all().context("syncing the records' folder")
    }
}

#[cfg(test)]
mod tests;
