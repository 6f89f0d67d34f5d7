//! kube-scheduler. It binds pods, allocates whole GPUs by itself wherever it sees them free, and erases an allocation
//! on a node that it refuses. It sees claims only through its own watch.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use k8s_openapi::api::resource::v1::{AllocationResult, ResourceClaim};
use tessera_api::pods::is_gated;
use tessera_scheduler::{Key, Version, Writer};

use crate::api::{self, Error};
use crate::fleet::{Machine, whole_gpus};
use crate::objects::{allocated_on, claims_of, consumers, devices_of, is_reserved_for, node_of, spec};
use crate::workload::{Ask, bound_pods};
use crate::world::{World, trace};

const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// An unschedulable pod is tried again after this long, even if nothing has happened.
const RETRY_ANYWAY_AFTER: Duration = Duration::from_secs(300);
/// In milliseconds.
const LONGEST_STALL: u32 = 3_000;

struct Queued {
    pod: Rc<Pod>,
    failures: u32,
    backoff_until: Duration,
    /// The count of helpful events at its last failure.
    failed_at_event: Option<u64>,
}

#[derive(Default)]
struct KubeScheduler {
    queue: RefCell<BTreeMap<Key, Queued>>,
    claims: RefCell<BTreeMap<Key, Rc<ResourceClaim>>>,
    /// How many events there have been that could help an unschedulable pod.
    events: Cell<u64>,
}

/// A claim of the pod at hand, with the allocation to write if it has none.
type Planned = (Rc<ResourceClaim>, Option<AllocationResult>);

impl KubeScheduler {
    fn note_event(&self) {
        self.events.set(self.events.get() + 1);
    }

    /// Keeps the later of what the watch shows and what a write has answered.
    fn note_claim(&self, claim: Rc<ResourceClaim>) {
        let version = Version::of(&claim.metadata);
        let mut claims = self.claims.borrow_mut();
        if claims.get(&version.key).is_none_or(|known| Version::of(&known.metadata).number < version.number) {
            claims.insert(version.key, claim);
        }
    }

    fn note_answer(&self, claim: Rc<ResourceClaim>) {
        if self.claims.borrow().contains_key(&Key::of(&claim.metadata)) {
            self.note_claim(claim);
        }
    }

    async fn watch_claims(self: Rc<Self>, world: Rc<World>) {
        let mut watch = world.api.claims.watch(LONGEST_STALL);
        loop {
            for (key, claim) in watch.next(&world).await {
                match claim {
                    Some(claim) => {
                        self.note_claim(claim);
                        self.note_event();
                    }
                    // Kubernetes 1.34 wakes no pod for this.
                    None => {
                        self.claims.borrow_mut().remove(&key);
                    }
                }
            }
        }
    }

    async fn watch_pods(self: Rc<Self>, world: Rc<World>) {
        let mut watch = world.api.pods.watch(LONGEST_STALL);
        loop {
            for (key, pod) in watch.next(&world).await {
                let mut queue = self.queue.borrow_mut();
                let known = queue.remove(&key);
                let Some(pod) = pod.filter(|pod| node_of(pod).is_none() && !is_gated(spec(pod))) else {
                    self.note_event();
                    continue;
                };
                let fresh =
                    Queued { pod: pod.clone(), failures: 0, backoff_until: Duration::ZERO, failed_at_event: None };
                let is_unchanged =
                    |known: &Queued| known.pod.metadata.uid == pod.metadata.uid && claims_of(&known.pod).is_some();
                queue.insert(
                    key,
                    known.filter(is_unchanged).map_or(fresh, |known| Queued { pod: pod.clone(), ..known }),
                );
            }
        }
    }

    async fn watch_nodes(self: Rc<Self>, world: Rc<World>) {
        let mut nodes = world.api.nodes.watch(LONGEST_STALL);
        loop {
            nodes.next(&world).await;
            self.note_event();
        }
    }

    /// The first free GPUs of the node for each claim that has no allocation.
    fn plan_on(
        &self,
        world: &World,
        machine: &Machine,
        claims: &[Rc<ResourceClaim>],
        asks: &[Ask],
    ) -> Option<Vec<Planned>> {
        let known = self.claims.borrow();
        let published = world.api.gpu_nodes.get(&machine.key())?;
        let mut free = None;
        let find_free = || {
            let on_node = known.values().filter(|claim| allocated_on(claim) == Some(&machine.name));
            let taken = BTreeSet::from_iter(on_node.flat_map(|claim| devices_of(claim)).map(|(_, device)| device));
            let gpus = published.status.iter().flat_map(|status| &status.gpus).filter(|gpu| gpu.unhealthy.is_none());
            Vec::from_iter(gpus.map(|gpu| gpu.name.as_str()).filter(|gpu| !taken.contains(gpu)))
        };
        let planned = claims.iter().zip(asks).map(|(claim, ask)| match (allocated_on(claim), *ask) {
            (Some(node), _) => (node == machine.name).then(|| (claim.clone(), None)),
            (None, Ask::Whole(count)) => {
                let free: &mut Vec<&str> = free.get_or_insert_with(find_free);
                let gpus = free.split_off(free.len().checked_sub(count as usize)?);
                Some((claim.clone(), Some(whole_gpus(&machine.name, &gpus))))
            }
            (None, Ask::Slice(_) | Ask::Share(_)) => None,
        });
        planned.collect()
    }

    async fn bind(&self, world: &World, pod: &Pod, node: &str, planned: Vec<Planned>) -> Result<(), Error> {
        let identity = Version::of(&pod.metadata);
        for (claim, allocation) in planned {
            let mut version = Version::of(&claim.metadata);
            world.pause(1..=15).await;
            if let Some(allocation) = allocation {
                version = api::add_finalizer(world, &version)?;
                world.pause(1..=15).await;
                self.note_answer(api::allocate(world, &version, allocation, Some(&identity), Writer::Other).await?);
            } else if !is_reserved_for(&claim, pod) {
                let mut claim = api::claim_at(world, &version)?;
                api::reserve(&mut claim, &identity)?;
                self.note_answer(world.api.claims.put(world, claim));
            }
        }
        world.pause(1..=15).await;
        let stored = world.api.pods.get(&identity.key).ok_or(Error::NotFound)?;
        if stored.metadata.uid != pod.metadata.uid || node_of(&stored).is_some() {
            return Err(Error::Conflict);
        }
        trace!(world, "{} is bound to {node}", identity.key);
        let scheduled = PodCondition {
            type_: "PodScheduled".into(),
            status: "True".into(),
            last_transition_time: Some(world.clock.time()),
            ..Default::default()
        };
        world.api.pods.edit(world, &identity.key, |pod| {
            pod.spec.get_or_insert_default().node_name = Some(node.into());
            pod.status.get_or_insert_default().conditions = Some(vec![scheduled]);
        });
        Ok(())
    }

    /// Erases one allocation that only this pod relies on, and marks the pod.
    fn give_up(&self, world: &World, pod: &Pod, claims: &[Rc<ResourceClaim>], refused: &[&str]) -> Result<(), Error> {
        let key = Key::of(&pod.metadata);
        let condition = PodCondition {
            type_: "PodScheduled".into(),
            status: "False".into(),
            reason: Some("Unschedulable".into()),
            message: Some(format!("{} nodes do not pass the filters", refused.len())),
            ..Default::default()
        };
        let conditions = Some(vec![condition]);
        let stored = world.api.pods.get(&key).filter(|stored| stored.metadata.uid == pod.metadata.uid);
        let stored = stored.filter(|stored| node_of(stored).is_none()).ok_or(Error::NotFound)?;
        if stored.status.as_ref().is_none_or(|status| status.conditions != conditions) {
            world.api.pods.edit(world, &key, |pod| pod.status.get_or_insert_default().conditions = conditions);
        }
        let is_erasable = |claim: &&Rc<ResourceClaim>| {
            let own_entries = if is_reserved_for(claim, pod) { 1 } else { 0 };
            allocated_on(claim).is_some() && consumers(claim).len() == own_entries
        };
        if let Some(claim) = claims.iter().find(is_erasable) {
            trace!(world, "kube-scheduler erases an allocation of {key}");
            world.checker.count(|tally| tally.erased += 1);
            let mut claim = api::claim_at(world, &Version::of(&claim.metadata))?;
            claim.status = None;
            claim.metadata.managed_fields = None;
            self.note_answer(world.api.claims.put(world, claim));
        }
        Ok(())
    }

    /// Returns whether the pod is bound. An error is tried again whether or not anything happens.
    async fn schedule(&self, world: &World, pod: &Pod) -> Result<bool, Error> {
        let known = |key: &Key| {
            let claim = self.claims.borrow().get(key).cloned();
            claim.filter(|claim| claim.metadata.deletion_timestamp.is_none())
        };
        let Some(claims) = claims_of(pod).and_then(|keys| keys.iter().map(known).collect::<Option<Vec<_>>>()) else {
            return Ok(false);
        };
        let app = world.apps.of(pod);
        let bound = bound_pods(world);
        let mut refused = Vec::new();
        for machine in &world.machines {
            if !app.may_run_on(world, machine, &bound) {
                refused.push(machine.name.as_str());
            } else if let Some(planned) = self.plan_on(world, machine, &claims, &app.asks) {
                return self.bind(world, pod, &machine.name, planned).await.map(|()| true);
            }
        }
        self.give_up(world, pod, &claims, &refused).map(|()| false)
    }

    fn next_pod(&self, now: Duration) -> Option<Rc<Pod>> {
        let queue = self.queue.borrow();
        let is_due = |queued: &&Queued| {
            let has_news = queued.failed_at_event != Some(self.events.get());
            queued.backoff_until + if has_news { Duration::ZERO } else { RETRY_ANYWAY_AFTER } <= now
        };
        let due = queue.values().filter(is_due);
        due.min_by_key(|queued| (-spec(&queued.pod).priority.unwrap_or(0), queued.backoff_until))
            .map(|queued| queued.pod.clone())
    }

    async fn run(self: Rc<Self>, world: Rc<World>) {
        loop {
            let Some(pod) = self.next_pod(world.clock.elapsed()) else {
                world.pause(1..=200).await;
                continue;
            };
            let events = self.events.get();
            let result = self.schedule(&world, &pod).await;
            let key = Key::of(&pod.metadata);
            let mut queue = self.queue.borrow_mut();
            let Some(queued) = queue.get_mut(&key).filter(|queued| queued.pod.metadata.uid == pod.metadata.uid) else {
                continue;
            };
            if result == Ok(true) {
                queue.remove(&key);
                continue;
            }
            queued.backoff_until =
                world.clock.elapsed() + LONGEST_BACKOFF.min(Duration::from_secs(1 << queued.failures));
            queued.failures = (queued.failures + 1).min(4);
            queued.failed_at_event = result.is_ok().then_some(events);
        }
    }
}

pub fn start(world: &Rc<World>) {
    let scheduler = Rc::new(KubeScheduler::default());
    world.clock.spawn(scheduler.clone().watch_claims(world.clone()));
    world.clock.spawn(scheduler.clone().watch_pods(world.clone()));
    world.clock.spawn(scheduler.clone().watch_nodes(world.clone()));
    world.clock.spawn(scheduler.run(world.clone()));
}
