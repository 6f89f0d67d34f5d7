//! Performs the scheduler's effects with the same requests, in the same order, as `controller/src/act`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;

use futures::channel::oneshot;
use futures::lock::Mutex;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use kube::core::ObjectMeta;
use tessera_api::names::{ANNOTATION_GANG_EVICTED, ANNOTATION_GANG_STARTED, LABEL_HOLDER, object_name};
use tessera_scheduler::{
    ClaimWrite, Effect, Evictions, Failure, GpuKey, Holder, Key, Outcome, Serve, Ungate, Version, WriteOutcome, Writer,
};

use crate::api::{self, Error, same_pod};
use crate::disruption::{self, Mode};
use crate::fleet::whole_gpus;
use crate::objects::{SYSTEM, allocation_of, node_of};
use crate::replica::Replica;
use crate::world::{World, trace};

const CONFLICT_RETRIES: usize = 3;

/// What the tasks of one process share.
#[derive(Default)]
pub struct Performer {
    holder_locks: RefCell<BTreeMap<GpuKey, Rc<Mutex<()>>>>,
    /// Closes when the last pod of a sequence has been served.
    sequences: RefCell<BTreeMap<u64, oneshot::Receiver<Infallible>>>,
}

struct Task {
    world: Rc<World>,
    replica: Rc<Replica>,
    /// The pod before this one in its sequence.
    ahead: Option<oneshot::Receiver<Infallible>>,
}

pub fn holder_key(gpu: &GpuKey) -> Key {
    Key::new(SYSTEM, &object_name(&gpu.node, &gpu.gpu))
}

fn current_claim(world: &World, key: &Key) -> Result<Rc<ResourceClaim>, Error> {
    world.api.claims.get(key).ok_or(Error::NotFound)
}

fn unless_gone<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Ok(_) | Err(Error::NotFound) => Ok(()),
        Err(error) => Err(error),
    }
}

impl Task {
    fn report(&self, outcome: Outcome) {
        self.replica.complete(&self.world, outcome);
    }

    /// Sends a request about a copy of `subject`.
    async fn call<S: Clone + 'static, T: 'static>(
        &self,
        subject: &S,
        request: impl FnOnce(&World, &S) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        let subject = subject.clone();
        self.world.call(async move |world| request(world, &subject)).await
    }

    async fn create_holder(&self, gpu: &GpuKey) -> Result<(), Error> {
        let key = holder_key(gpu);
        let metadata = ObjectMeta {
            name: Some(key.name().into()),
            namespace: Some(SYSTEM.into()),
            labels: Some([(LABEL_HOLDER.into(), gpu.gpu.clone())].into()),
            annotations: Some([(LABEL_HOLDER.into(), gpu.node.clone())].into()),
            ..Default::default()
        };
        let create = |world: &World| world.api.claims.put(world, ResourceClaim { metadata, ..Default::default() });
        let holder =
            self.call(&key, |world, key| Ok(world.api.claims.get(key).unwrap_or_else(|| create(world)))).await?;
        if allocation_of(&holder).is_some() {
            return Ok(());
        }
        let allocation = whole_gpus(&gpu.node, &[&gpu.gpu]);
        let allocate = async move |world: &World| {
            let holder = current_claim(world, &key)?;
            if allocation_of(&holder).is_none() {
                api::allocate(world, &Version::of(&holder.metadata), allocation, None, Writer::Tessera).await?;
            }
            Ok(())
        };
        self.world.call(allocate).await
    }

    async fn delete_holder(&self, gpu: &GpuKey) -> Result<(), Error> {
        let key = holder_key(gpu);
        let clear =
            |world: &World, key: &Key| api::deallocate(world, &Version::of(&current_claim(world, key)?.metadata));
        if unless_gone(self.call(&key, clear).await).is_ok() {
            self.report(Outcome::HolderChanged(gpu.clone(), Holder::Unallocated));
        }
        self.call(&key, |world, key| {
            api::delete_claim(world, key);
            Ok(())
        })
        .await
    }

    async fn sync_holder(&self, gpu: &GpuKey) -> Result<(), Error> {
        let lock = self.replica.performer.holder_locks.borrow_mut().entry(gpu.clone()).or_default().clone();
        let _held = lock.lock().await;
        let is_needed = self.replica.scheduler.borrow().needs_holder(gpu);
        let wanted = if is_needed { Holder::Allocated } else { Holder::Missing };
        if self.replica.scheduler.borrow().holder(gpu) != wanted {
            if is_needed {
                self.create_holder(gpu).await?
            } else {
                self.delete_holder(gpu).await?
            }
            self.report(Outcome::HolderChanged(gpu.clone(), wanted));
        }
        Ok(())
    }

    async fn try_write(
        &self,
        write: &ClaimWrite,
        mut claim: Version,
        has_finalizer: bool,
    ) -> Result<Rc<ResourceClaim>, (Error, WriteOutcome)> {
        if !has_finalizer {
            claim = self.call(&claim, api::add_finalizer).await.map_err(|error| (error, WriteOutcome::Failed))?;
        }
        if self.replica.scheduler.borrow().admission().confirm(write).is_err() {
            return Err((Error::Conflict, WriteOutcome::Failed));
        }
        let based_on = claim.number;
        let ClaimWrite { allocation, reserve_for, .. } = write.clone();
        let allocate = async move |world: &World| {
            api::allocate(world, &claim, allocation, reserve_for.as_ref(), Writer::Tessera).await
        };
        self.world.call(allocate).await.map_err(|error| match error {
            Error::NoAnswer => (error, WriteOutcome::Unknown(based_on)),
            _ => (error, WriteOutcome::Failed),
        })
    }

    async fn write(&self, write: &ClaimWrite) -> Result<(), Error> {
        let mut written = self.try_write(write, write.claim.clone(), write.has_finalizer).await;
        for _ in 0..CONFLICT_RETRIES {
            let Err((Error::Conflict, _)) = written else { break };
            let Ok(fresh) = self.call(&write.claim.key, current_claim).await else { break };
            let version = Version::of(&fresh.metadata);
            if version.uid != write.claim.uid || allocation_of(&fresh).is_some() {
                break;
            }
            written = self.try_write(write, version, !fresh.finalizers().is_empty()).await;
        }
        let (result, outcome) = match written {
            Ok(stored) => (Ok(()), WriteOutcome::Stored(Box::new(ResourceClaim::clone(&stored)))),
            Err((error, outcome)) => (Err(error), outcome),
        };
        self.report(Outcome::Written(Box::new(write.clone()), outcome));
        result
    }

    async fn wait_for_the_pod_ahead(&mut self) {
        if let Some(ahead) = self.ahead.take() {
            let Err(_served) = ahead.await;
        }
    }

    async fn allocate(&mut self, serve: &Serve) -> Result<(), Error> {
        for gpu in &serve.holders {
            self.sync_holder(gpu).await?;
        }
        if serve.ungate == Ungate::Never {
            self.wait_for_the_pod_ahead().await;
        }
        for write in &serve.writes {
            self.write(write).await?;
        }
        Ok(())
    }

    async fn serve(&mut self, serve: &Serve) -> Result<(), Error> {
        for write in &serve.writes {
            let Some(mut claim) = self.world.api.claims.get(&write.claim.key).map(Rc::unwrap_or_clone) else {
                continue;
            };
            claim.status.get_or_insert_default().allocation = Some(write.allocation.clone());
            self.world.checker.budgets.note_claim(&self.world, &claim);
        }
        let mut result = self.allocate(serve).await;
        self.wait_for_the_pod_ahead().await;
        let mut ungated = None;
        if serve.ungate == Ungate::Always || (serve.ungate == Ungate::AfterWrites && result.is_ok()) {
            let starts_gang = serve.starts_gang;
            let ungate = move |world: &World, pod: &Version| {
                let mut stored = same_pod(world, pod)?;
                trace!(world, "{} loses its gate", pod.key);
                stored.spec.get_or_insert_default().scheduling_gates = None;
                if starts_gang {
                    stored.annotations_mut().insert(ANNOTATION_GANG_STARTED.into(), pod.uid.to_string());
                }
                Ok(Version::of(&world.api.pods.put(world, stored).metadata).number)
            };
            match self.call(&serve.pod, ungate).await {
                Ok(version) => ungated = Some(version),
                Err(error) => result = result.and(Err(error)),
            }
        }
        let failure = result.as_ref().err().map(|error| match error {
            Error::Conflict | Error::NotFound => Failure::Outdated,
            other => Failure::Refused(format!("{other:?}")),
        });
        self.report(Outcome::Served { ticket: serve.ticket, ungated, failure });
        result
    }

    async fn fence(&self, claim: &Version) -> Result<(), Error> {
        let touch = |world: &World, claim: &Version| Ok(world.api.claims.put(world, api::claim_at(world, claim)?));
        let Err(error) = self.call(claim, touch).await else { return Ok(()) };
        let current = self.call(&claim.key, |world, key| Ok(world.api.claims.get(key))).await?;
        if current.is_some_and(|current| current.metadata.uid.as_deref() == Some(&claim.uid)) {
            return Err(error);
        }
        self.report(Outcome::ClaimGone(claim.clone()));
        Ok(())
    }

    async fn evict(&self, victim: &Version, mode: Mode) -> Result<(), Error> {
        if mode != Mode::DryRun && !self.replica.scheduler.borrow().leads() {
            return Err(Error::Refused("the Lease is lost".into()));
        }
        let world = self.world.clone();
        match self.call(victim, move |_, victim| disruption::evict(&world, victim, mode)).await {
            Ok(()) | Err(Error::NotFound | Error::Conflict) => Ok(()),
            Err(Error::Refused(answer)) => {
                if let Some(node) = same_pod(&self.world, victim).ok().as_ref().and_then(node_of) {
                    self.world.checker.preemptions.note_disturbance(&self.world, node, i32::MAX);
                }
                self.report(Outcome::EvictionRefused(victim.clone(), answer.clone()));
                Err(Error::Refused(answer))
            }
            Err(Error::NoAnswer) => Err(Error::NoAnswer),
        }
    }

    async fn evict_together(&self, evictions: &Evictions) -> Result<(), Error> {
        let Evictions { victims, marks, overridden, .. } = evictions;
        if victims.len() > 1 {
            for victim in victims.iter().filter(|victim| !overridden.contains(victim)) {
                self.evict(victim, Mode::DryRun).await?;
            }
        }
        for pod in marks {
            if !self.replica.scheduler.borrow().leads() {
                return Err(Error::Refused("the Lease is lost".into()));
            }
            let mark = |world: &World, pod: &Version| {
                let mut stored = same_pod(world, pod)?;
                trace!(world, "{} is marked", pod.key);
                stored.annotations_mut().insert(ANNOTATION_GANG_EVICTED.into(), pod.uid.to_string());
                Ok(world.api.pods.put(world, stored))
            };
            unless_gone(self.call(pod, mark).await)?;
        }
        for victim in victims {
            self.evict(victim, if overridden.contains(victim) { Mode::Forced } else { Mode::Real }).await?;
        }
        Ok(())
    }

    async fn perform(&mut self, effect: &Effect) -> Result<(), Error> {
        let changed = |claim: Rc<ResourceClaim>| Outcome::ClaimChanged(Box::new(ResourceClaim::clone(&claim)));
        match effect {
            Effect::Serve(serve) => self.serve(serve).await?,
            Effect::SyncHolder(gpu) => self.sync_holder(gpu).await?,
            Effect::Fence(claim) => self.fence(claim).await?,
            Effect::Unreserve(claim) => self.report(changed(self.call(claim, api::unreserve).await?)),
            Effect::Deallocate(claim) => self.report(changed(self.call(claim, api::deallocate).await?)),
            Effect::Confirm(mismatch) => {
                self.call(&mismatch.claim, api::claim_at).await?;
                self.report(Outcome::Confirmed(mismatch.clone()));
            }
            Effect::Evict(pod) => {
                let evict = |world: &World, pod: &Version| {
                    world.checker.check_eviction(world, &same_pod(world, pod)?);
                    world.api.pods.remove(world, &pod.key);
                    Ok(())
                };
                self.call(pod, evict).await?;
            }
            Effect::EvictTogether(evictions) => {
                match &evictions.preemptor {
                    Some(pod) => self.world.checker.preemptions.check(&self.world, pod, &evictions.victims),
                    None if !evictions.overridden.is_empty() => {
                        self.world.checker.loans.check_end(&self.world, &evictions.victims)
                    }
                    None => self.world.checker.gangs.check_end(&self.world, &evictions.victims),
                }
                self.evict_together(evictions).await?;
            }
            Effect::WriteBudgetStatus(name, status) => {
                self.call(&(Key::new("", name), status.clone()), |world, (key, status)| {
                    world
                        .api
                        .gpu_budgets
                        .edit(world, key, |budget| budget.status = Some(status.clone()))
                        .ok_or(Error::NotFound)
                })
                .await?;
            }
            Effect::CreateRecord(record) => {
                self.call(&record.lease(), |world, lease| {
                    match world.api.leases.get(&Key::new(SYSTEM, &lease.name_any())) {
                        Some(_) => Err(Error::Conflict),
                        None => {
                            let mut lease = lease.clone();
                            lease.metadata.namespace = Some(SYSTEM.into());
                            world.checker.count(|tally| tally.reservations += 1);
                            world.api.leases.put(world, lease);
                            Ok(())
                        }
                    }
                })
                .await?;
            }
            Effect::DeleteRecord(name) => {
                self.call(&Key::new(SYSTEM, name), |world, key| {
                    world.api.leases.remove(world, key);
                    Ok(())
                })
                .await?;
            }
            // kube-controller-manager names a pod's claims all at once here, so only a stale view asks for this.
            Effect::ListClaims(..) => {}
            other => panic!("no pod of the simulation calls for {other:?}"),
        }
        Ok(())
    }
}

fn describe(effect: &Effect) -> String {
    let Effect::Serve(serve) = effect else { return format!("{effect:?}") };
    format!("Serve({}, {} writes, {:?})", serve.pod.key, serve.writes.len(), serve.ungate)
}

pub fn start(world: &Rc<World>, replica: &Rc<Replica>, effect: Effect) {
    trace!(world, "effect {}", describe(&effect));
    let (closes_when_served, place) = oneshot::channel();
    let mut ahead = None;
    if let Effect::Serve(Serve { sequence: Some(sequence), .. }) = &effect {
        ahead = replica.performer.sequences.borrow_mut().insert(*sequence, place);
    }
    let mut task = Task { world: world.clone(), replica: replica.clone(), ahead };
    replica.spawn(world, async move {
        if let Err(error) = task.perform(&effect).await {
            trace!(task.world, "effect {} failed: {error:?}", describe(&effect));
        }
        drop(closes_when_served);
    });
}
