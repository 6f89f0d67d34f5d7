//! Says who holds which device now, and in what state. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tessera_api::accounting::{LabelKey, NO_VALUE, State};
use tessera_api::activity::Activity;
use tessera_api::gpunode::Gpu;
use tessera_api::lending::{Participant, Role, Standing};

use super::totals::{Arrival, Holding, Labels, Observation, Tenant};
use crate::record::{Device, Record};
use crate::state::node_pods::Caches;

/// What the plugin knows of its node.
pub struct Node<'a> {
    pub records: &'a [Arc<Record>],
    /// The GPUs that the records hold, by device name.
    pub gpus: BTreeMap<String, Gpu>,
    pub answering_gpus: BTreeSet<String>,
    /// Those of them whose pods have not been measured since the plugin started.
    pub unread_gpus: BTreeSet<String>,
    pub activity: Vec<Activity>,
    pub loans: Vec<Participant>,
    pub caches: Option<Caches>,
    pub label_keys: &'a [LabelKey],
}

fn arrival(pod: &Pod, tenant: Tenant) -> Option<Arrival> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    let scheduled = conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "True")?;
    let scheduled_at = scheduled.last_transition_time.as_ref()?.0.as_second();
    let created_at = pod.metadata.creation_timestamp.as_ref()?.0.as_second();
    Some(Arrival {
        uid: pod.uid()?,
        tenant,
        scheduled_at: scheduled_at as f64,
        waited_seconds: (scheduled_at - created_at).max(0) as f64,
    })
}

impl Node<'_> {
    fn runs_as_guest(&self, gpu: &str) -> impl Iterator<Item = &Participant> {
        self.loans
            .iter()
            .filter(move |pod| pod.gpu == gpu && pod.role == Role::Guest && pod.standing == Standing::Running)
    }

    fn state(&self, record: &Record, device: &Device) -> Option<State> {
        let gpu = &device.id.gpu;
        let is_of_claim = |pod: &Participant| pod.namespace == record.namespace && pod.claim == record.name;
        if record.is_guest() {
            return self.runs_as_guest(gpu).any(is_of_claim).then_some(State::Guest);
        }
        let is_suspended = self.loans.iter().any(|pod| is_of_claim(pod) && pod.is_away());
        let is_busy = self.activity.iter().any(|activity| {
            activity.namespace == record.namespace
                && activity.claim == record.name
                && activity.device == *device.id.known()
                && activity.idle_seconds.is_none()
        });
        Some(if is_suspended && self.runs_as_guest(gpu).next().is_some() {
            State::Lent
        } else if device.id.part.is_for_vm() || !self.answering_gpus.contains(gpu) {
            State::Unmeasured
        } else if is_busy && !is_suspended {
            State::Busy
        } else {
            State::Idle
        })
    }

    /// How much of what its owners hold of a GPU its guest has.
    fn lent_part(&self, gpu: &Gpu) -> f64 {
        let mut of_guest = 0.0;
        let mut of_owners = 0.0;
        for record in self.records.iter().filter(|record| !record.releasing) {
            let size: f64 = record.held_on(&gpu.name).map(|device| gpu.size_of(device.id.part)).sum();
            if record.is_guest() {
                of_guest += size;
            } else {
                of_owners += size;
            }
        }
        if of_guest < of_owners { of_guest / of_owners } else { 1.0 }
    }

    /// A pod's own label comes before that of its namespace.
    fn labels(&self, pod: &Pod) -> Option<Labels> {
        let namespace = self.caches.as_ref()?.namespace(pod.metadata.namespace.as_ref()?)?;
        let value = |key: &LabelKey| {
            let mut values =
                [pod.labels(), namespace.labels()].into_iter().filter_map(|labels| labels.get(key.as_str()));
            values.find(|value| !value.is_empty()).map_or(NO_VALUE, String::as_str).to_owned()
        };
        Some(self.label_keys.iter().map(|key| (key.in_metrics(), value(key))).collect())
    }

    fn tenant(&self, record: &Record, device: &Device, pod: Option<&Pod>) -> Tenant {
        Tenant {
            namespace: record.namespace.clone(),
            model: device.product_name.clone(),
            labels: pod.and_then(|pod| self.labels(pod)).unwrap_or_default(),
        }
    }

    pub fn observe(&self, now: Timestamp) -> Observation {
        let mut observation = Observation { at: now.as_duration().as_secs_f64(), ..Observation::default() };
        for record in self.records.iter().filter(|record| !record.releasing) {
            let devices: Vec<&Device> = record.devices.iter().filter(|device| !device.admin_access).collect();
            let Some(first_device) = devices.first() else { continue };
            let pods = self.caches.as_ref().map(|caches| caches.pods_of(record)).unwrap_or_default();
            // A claim that pods share counts once, for the oldest of them.
            let oldest = pods.iter().map(Arc::as_ref).min_by_key(|pod| (pod.creation_timestamp(), pod.name_any()));
            // A claim can have two equal shares of one GPU, so their names do not tell them apart.
            for (position, device) in devices.iter().enumerate() {
                let holding = Holding {
                    tenant: self.tenant(record, device, oldest),
                    gpus: self.gpus.get(&device.id.gpu).map(|gpu| gpu.size_of(device.id.part)),
                    state: self.state(record, device),
                    lent_part: self.gpus.get(&device.id.gpu).map_or(1.0, |gpu| self.lent_part(gpu)),
                    is_state_stale: self.unread_gpus.contains(&device.id.gpu),
                };
                observation.holdings.insert(format!("{}/{position}", record.uid), holding);
            }
            for pod in &pods {
                observation.arrivals.extend(arrival(pod, self.tenant(record, first_device, Some(pod))));
            }
        }
        observation
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tessera_api::fixtures::h100_node;

    use super::*;

    fn record(name: char, devices: &[serde_json::Value]) -> Arc<Record> {
        let uid = name.to_string().repeat(36);
        let record = json!({"version": 1, "uid": uid, "namespace": "", "name": name, "pods": [], "devices": devices});
        Arc::new(serde_json::from_value(record).unwrap())
    }

    fn device(id: &str, admin_access: bool) -> serde_json::Value {
        json!({"request": "gpu", "id": id, "gpuUuid": "", "productName": "H100", "adminAccess": admin_access})
    }

    fn loan(gpu: &str, claim: char, role: Role, standing: Standing) -> Participant {
        serde_json::from_value(json!({"gpu": gpu, "claim": claim, "role": role, "standing": standing})).unwrap()
    }

    /// The holdings on a node whose one GPU answers or not.
    fn holdings(records: &[Arc<Record>], loans: Vec<Participant>, gpu: &Gpu, answers: bool) -> Vec<Holding> {
        let node = Node {
            records,
            gpus: [(gpu.name.clone(), gpu.clone())].into(),
            answering_gpus: if answers { [gpu.name.clone()].into() } else { BTreeSet::new() },
            unread_gpus: BTreeSet::new(),
            activity: Vec::new(),
            loans,
            caches: None,
            label_keys: &[],
        };
        node.observe(Timestamp::UNIX_EPOCH).holdings.into_values().collect()
    }

    fn states(records: &[Arc<Record>], loans: Vec<Participant>, gpu: &Gpu, answers: bool) -> Vec<Option<State>> {
        holdings(records, loans, gpu, answers).iter().map(|holding| holding.state).collect()
    }

    #[test]
    fn an_owner_lends_as_much_as_its_guest_has() {
        let gpu = h100_node("n", 1).gpus.remove(0);
        let guest = device(&format!("{}-timeslice-10240-0-lent", gpu.name), false);
        let holdings =
            holdings(&[record('a', &[device(&gpu.name, false)]), record('b', &[guest])], Vec::new(), &gpu, true);
        assert!(holdings[0].lent_part < 0.2);
        assert_eq!(Some(holdings[0].lent_part), holdings[1].gpus);
    }

    #[test]
    fn a_gpu_is_lent_only_while_its_guest_runs() {
        let gpu = h100_node("n", 1).gpus.remove(0);
        let records =
            [record('a', &[device(&gpu.name, false)]), record('b', &[device(&format!("{}-lent", gpu.name), false)])];
        let with = |owner, guest| {
            let loans = vec![loan(&gpu.name, 'a', Role::Owner, owner), loan(&gpu.name, 'b', Role::Guest, guest)];
            states(&records, loans, &gpu, true)
        };
        assert_eq!(with(Standing::Suspended, Standing::Running), [Some(State::Lent), Some(State::Guest)]);
        assert_eq!(with(Standing::Suspended, Standing::Waiting), [Some(State::Idle), None]);
        assert_eq!(with(Standing::Running, Standing::Suspended), [Some(State::Idle), None]);
    }

    #[test]
    fn equal_shares_of_one_claim_both_count() {
        let gpu = h100_node("n", 1).gpus.remove(0);
        let share = device(&format!("{}-mps-10240-0", gpu.name), false);
        assert_eq!(states(&[record('a', &[share.clone(), share])], Vec::new(), &gpu, true).len(), 2);
    }

    #[test]
    fn what_cannot_be_measured_is_not_called_idle_and_admin_access_holds_nothing() {
        let gpu = h100_node("n", 1).gpus.remove(0);
        let states_of = |id: &str, admin_access, answers| {
            states(&[record('a', &[device(id, admin_access)])], Vec::new(), &gpu, answers)
        };
        assert_eq!(states_of(&gpu.name, false, false), [Some(State::Unmeasured)]);
        assert_eq!(states_of(&format!("{}-vfio", gpu.name), false, true), [Some(State::Unmeasured)]);
        assert_eq!(states_of(&gpu.name, true, true), []);
    }
}
