//! What the webhooks ask: whether a pod gets the gate, and whether an allocation may be written.
//!
//! This is the only state that they share with the [`Scheduler`](crate::Scheduler). The scheduler locks it to enter a
//! result, and never while it searches, so no webhook waits for planning.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::{PodResourceClaim, PodSpec};
use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim};
use kube::ResourceExt;
use kube::core::ObjectMeta;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use tessera_allocator::Catalog;
use tessera_api::config::Configs;
use tessera_api::device_id::DeviceId;
use tessera_api::models::Models;
use tessera_api::names::{CLASSES, DRIVER, LABEL_PLACEHOLDER};
use tessera_api::pods::is_gated;

use crate::cache::budgets::amount;
use crate::cache::claims::{Held, Tenure};
use crate::cache::pod::{Member, Order};
use crate::effect::ClaimWrite;
use crate::ledger::{HoldState, Ledger};
use crate::object::{Key, Version};
use crate::settings::Settings;
use crate::snapshot::Accounts;

/// Who sent a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Writer {
    /// A Tessera controller, which may have lost its Lease since.
    Tessera,
    Other,
}

/// What a verdict counts for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Force {
    /// This replica leads, and an approval holds the devices.
    Binding,
    /// The write is a dry run, or no leader can be reached.
    Advisory,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Claim,
    Template,
}

/// A waiting pod, as kube-scheduler's allocations for it are judged.
pub(crate) struct Waiting {
    pub order: Order,
    pub is_delegated: bool,
    pub is_in_gang: bool,
    pub models: Option<Models>,
}

/// GPUs of a node that are reserved for one pod.
pub(crate) struct Reserved {
    pub gpus: Vec<String>,
    pub claims: Vec<Key>,
    /// Whether the pod is left to kube-scheduler. That cannot tell such pods' GPUs apart, so they may take each
    /// other's.
    pub is_delegated: bool,
}

/// The leader's queue, as far as admission needs it.
#[derive(Default)]
pub(crate) struct Turns {
    /// By pod UID.
    pub waiting: FxHashMap<Arc<str>, Waiting>,
    /// The first pod that has yet to get its look at what is free.
    pub next: Option<Order>,
    /// Devices have been freed since `next` was set.
    pub is_stale: bool,
    /// By node.
    pub reserved: FxHashMap<Arc<str>, Vec<Reserved>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub ledger: Ledger,
    pub turns: Turns,
    pub classes: Catalog,
    /// The snapshot's, and what has been granted since that was counted.
    pub accounts: Accounts,
    /// The classes of the claims and templates that use none of the chart's.
    unusual: FxHashMap<(Source, Key), Vec<String>>,
    /// The namespaces whose pods may be guests.
    consenting: FxHashSet<String>,
}

/// A handle for the webhooks. Its clones share one state.
#[derive(Clone)]
pub struct Admission {
    settings: Arc<Settings>,
    state: Arc<Mutex<State>>,
}

/// The plugin would refuse a claim with a bad config, after the pod had taken a GPU for nothing.
fn check_config(allocation: &AllocationResult) -> Result<(), String> {
    let Some(devices) = &allocation.devices else { return Ok(()) };
    let configs =
        Configs::allocated(devices.config.as_deref().unwrap_or_default()).map_err(|error| error.to_string())?;
    for result in devices.results.iter().flatten().filter(|result| result.driver == DRIVER) {
        if let Ok(device) = result.device.parse::<DeviceId>() {
            configs.sharing(&result.request, device.part).map_err(|error| error.to_string())?;
        }
    }
    Ok(())
}

impl State {
    /// Notes the classes of a claim or a template, or that it is gone.
    pub fn set_classes(&mut self, source: Source, key: &Key, classes: Option<&[String]>) {
        let is_the_charts = |class: &String| CLASSES.iter().any(|(name, _)| name == class);
        match classes {
            Some(classes) if !classes.iter().any(is_the_charts) => {
                self.unusual.insert((source, key.clone()), classes.to_vec());
            }
            _ => {
                self.unusual.remove(&(source, key.clone()));
            }
        }
    }

    /// Notes whether a namespace's pods may be guests, and returns whether that is new.
    pub fn set_consent(&mut self, namespace: &str, has_consent: bool) -> bool {
        if has_consent { self.consenting.insert(namespace.into()) } else { self.consenting.remove(namespace) }
    }

    /// Whether the budgets let a claim have these devices. If so, and if that is binding, they are counted.
    pub fn charge(&mut self, claim: &Key, held: &Held, force: Force) -> Result<(), String> {
        if held.tenure == Tenure::Lent {
            return Ok(());
        }
        let Some(view) = self.ledger.nodes.get(&held.node) else { return Ok(()) };
        let charges = Vec::from_iter(held.devices.iter().filter_map(|device| {
            let position = view.gpus.iter().position(|gpu| gpu.name == device.gpu)?;
            let size = amount(view.gpus.size_of(position, device.part));
            self.accounts.charge(claim.namespace(), &view.gpus[position].product_name, size)
        }));
        self.accounts.check_all(&charges, &[]).map_err(|excess| excess.to_string())?;
        if force == Force::Binding {
            for charge in charges {
                self.accounts.count(charge, 1);
            }
        }
        Ok(())
    }

    /// Pods that are ahead in the queue get the first look at whatever has just become free.
    fn check_turn(&self, pod: Option<&Waiting>) -> Result<(), String> {
        let Turns { waiting, next, is_stale, .. } = &self.turns;
        // kube-scheduler knows neither a pod's gang nor whose team is next.
        if pod.is_some_and(|pod| !pod.is_delegated && (pod.is_in_gang || self.accounts.are_kept())) {
            return Err("Tessera's controller allocates this pod, with its gang or in its team's turn".into());
        }
        let is_ahead = |next: &Order| match pod {
            Some(pod) => *next <= pod.order,
            None => next.priority <= Reverse(0),
        };
        if (*is_stale && !waiting.is_empty()) || next.as_ref().is_some_and(is_ahead) {
            return Err("Tessera's controller has yet to look at this pod, or at one that is ahead of it".into());
        }
        Ok(())
    }

    /// The devices must not be reserved for another pod, and must be of a model that the pod accepts.
    fn check_reservations_and_model(&self, claim: &Key, pod: Option<&Waiting>, held: &Held) -> Result<(), String> {
        let node = &held.node;
        let is_delegated = pod.is_some_and(|pod| pod.is_delegated);
        for device in &held.devices {
            let keeps_off = |reserved: &Reserved| {
                reserved.gpus.contains(&device.gpu)
                    && !reserved.claims.contains(claim)
                    && !(reserved.is_delegated && is_delegated)
            };
            if self.turns.reserved.get(node).into_iter().flatten().any(keeps_off) {
                return Err(format!("{} on {node} is being saved for a pod that is ahead in the queue", device.gpu));
            }
            let gpu = self.ledger.nodes.get(node).and_then(|view| view.gpus.iter().find(|gpu| gpu.name == device.gpu));
            if let Some(models) = pod.and_then(|pod| pod.models.as_ref())
                && let Some(gpu) = gpu
                && !models.matches(&gpu.product_name)
            {
                return Err(format!(
                    "{} on {node} is of the model {}, and the pod asks for {models}",
                    gpu.name, gpu.product_name
                ));
            }
        }
        Ok(())
    }
}

impl Admission {
    pub(crate) fn new(settings: Arc<Settings>) -> Admission {
        Admission { settings, state: Arc::default() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// A catalog of the cluster's classes.
    pub fn classes(&self) -> Catalog {
        self.lock().classes.with_same_classes()
    }

    /// Whether a new pod should get the gate. Claims and templates that are not known yet count as Tessera's.
    pub fn wants_gate(&self, namespace: &str, spec: &PodSpec) -> bool {
        let state = self.lock();
        let may_be_ours = |entry: &PodResourceClaim| {
            let classes = match (&entry.resource_claim_name, &entry.resource_claim_template_name) {
                (Some(name), _) => state.unusual.get(&(Source::Claim, Key::new(namespace, name))),
                (_, Some(name)) => state.unusual.get(&(Source::Template, Key::new(namespace, name))),
                _ => None,
            };
            classes.is_none_or(|classes| classes.iter().any(|class| !state.classes.is_foreign(class)))
        };
        namespace != self.settings.namespace
            && self.settings.serves(spec)
            && !is_gated(spec)
            && spec.resource_claims.iter().flatten().any(may_be_ours)
    }

    /// Whether a new pod should get the gate as a member of a gang, even if it has no claim and nobody leads.
    pub fn wants_gate_for_gang(&self, namespace: &str, metadata: &ObjectMeta, spec: &PodSpec) -> bool {
        namespace != self.settings.namespace
            && self.settings.serves(spec)
            && !is_gated(spec)
            && Member::of(metadata, self.settings.gang_keys).is_some()
    }

    /// Whether an administrator has let this namespace's pods run on lent GPUs.
    pub fn allows_guests(&self, namespace: &str) -> bool {
        self.lock().consenting.contains(namespace)
    }

    /// Whether the cluster has a GpuBudget that selects a namespace.
    pub fn has_budgets(&self) -> bool {
        self.lock().accounts.are_kept()
    }

    /// Whether the devices of a planned write are still free. While the webhook is out of reach, kube-scheduler may
    /// have allocated one of them since the decision.
    pub fn confirm(&self, write: &ClaimWrite) -> Result<(), String> {
        let Some(held) = Held::of(&write.allocation) else { return Ok(()) };
        self.lock().ledger.check(&write.claim.uid, &held)
    }

    /// Judges a write that gives `claim` an allocation, and that is based on the version `based_on` of the claim.
    pub fn review(
        &self,
        claim: &ResourceClaim,
        based_on: u64,
        writer: Writer,
        force: Force,
        now: Instant,
    ) -> Result<(), String> {
        let Some(status) = &claim.status else { return Ok(()) };
        let Some(allocation) = &status.allocation else { return Ok(()) };
        let version = Version::of(&claim.metadata).at(based_on);
        if version.key.namespace() == self.settings.namespace && claim.labels().contains_key(LABEL_PLACEHOLDER) {
            return Err("a placeholder only stands in for other pods, and gets no GPU".into());
        }
        let Some(held) = Held::of(allocation) else { return Ok(()) };
        let is_assumed = |state: HoldState| matches!(state, HoldState::Assumed(_));
        if writer == Writer::Tessera {
            let ledger = &mut self.lock().ledger;
            if force != Force::Binding || !ledger.holds_exactly(&version.uid, &held, is_assumed) {
                return Err("the allocation is not the leading controller's".into());
            }
            ledger.note_passed(version);
            return Ok(());
        }
        if held.tenure == Tenure::Lent {
            return Err("only Tessera's controller lends GPUs".into());
        }
        check_config(allocation)?;

        let mut state = self.lock();
        if state.ledger.holds_of(&version.uid).iter().any(|(hold, _)| is_assumed(*hold)) {
            return Err("Tessera's controller is allocating this claim".into());
        }
        let pod = status.reserved_for.iter().flatten().find_map(|pod| state.turns.waiting.get(pod.uid.as_str()));
        state.check_reservations_and_model(&version.key, pod, &held)?;
        state.ledger.check(&version.uid, &held)?;
        if force == Force::Binding {
            state.check_turn(pod)?;
        }
        // A claim that has an approval has been charged for it.
        if state.ledger.holds_of(&version.uid).is_empty() {
            state.charge(&version.key, &held, force)?;
        }
        if force == Force::Binding {
            let approved = HoldState::Approved(based_on);
            if !state.ledger.holds_exactly(&version.uid, &held, |hold| hold == approved) {
                state.ledger.enter(&version, approved, held, now);
            }
        }
        Ok(())
    }
}
