//! The controller's replicas: their watches, their planners, their webhooks, and which of them leads.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::{AbortHandle, Abortable, select};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use kube::Resource;
use tessera_allocator::requests::standard_classes;
use tessera_scheduler::{Force, MinimumRun, Observed, Outcome, Preemption, Scheduler, Settings, Turn, Writer};

use crate::act::{self, Performer};
use crate::api::Api;
use crate::objects::{SYSTEM, spec};
use crate::store::Store;
use crate::world::{World, trace};

const TICK: Duration = Duration::from_millis(250);
/// A new leader waits this long for its watches.
const SETTLE: Duration = Duration::from_millis(500);
/// In milliseconds.
const LONGEST_STALL: u32 = 8_000;
/// That of borrowed work which a disruption budget protects.
pub const GRACE: Duration = Duration::from_secs(15);
pub const MINIMUM_RUN_SECONDS: u32 = 3;

/// One process of the controller.
pub struct Replica {
    pub scheduler: RefCell<Scheduler>,
    pub performer: Performer,
    wake_planner: UnboundedSender<()>,
    tasks: RefCell<Vec<(AbortHandle, Rc<()>)>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Lease {
    #[default]
    Vacant,
    Settling,
    /// By the replica at this position.
    Held(usize),
}

#[derive(Default)]
pub struct Replicas {
    all: RefCell<Vec<Rc<Replica>>>,
    lease: Cell<Lease>,
    /// How many leaders there have been.
    terms: Cell<u32>,
}

impl Replica {
    /// Starts a task that ends with the process.
    pub fn spawn(&self, world: &World, task: impl Future<Output = ()> + 'static) {
        let (handle, registration) = AbortHandle::new_pair();
        let is_running = Rc::new(());
        let mut tasks = self.tasks.borrow_mut();
        tasks.retain(|(_, is_running)| Rc::strong_count(is_running) > 1);
        tasks.push((handle, is_running.clone()));
        world.clock.spawn(async move {
            Abortable::new(task, registration).await.unwrap_or_default();
            drop(is_running);
        });
    }

    fn wake(&self) {
        self.wake_planner.unbounded_send(()).expect("the planner lives as long as its process");
    }

    pub fn complete(&self, world: &World, outcome: Outcome) {
        self.scheduler.borrow_mut().complete(outcome, world.clock.now());
        self.wake();
    }

    fn follow<K: Observed + Resource + Clone + 'static>(self: &Rc<Self>, world: &Rc<World>, store: &Store<K>) {
        for object in store.all() {
            self.scheduler.borrow_mut().observe(&*object, world.clock.now());
        }
        let mut watch = store.watch(LONGEST_STALL);
        let replica = self.clone();
        let shared = world.clone();
        self.spawn(world, async move {
            loop {
                for (key, object) in watch.next(&shared).await {
                    match object {
                        Some(object) => replica.scheduler.borrow_mut().observe(&*object, shared.clock.now()),
                        None => replica.scheduler.borrow_mut().forget::<K>(&key, shared.clock.now()),
                    }
                }
                replica.wake();
            }
        });
    }

    async fn plan(self: Rc<Self>, world: Rc<World>, mut wakes: UnboundedReceiver<()>) {
        loop {
            while wakes.try_recv().is_ok() {}
            let now = world.clock.now();
            if world.replicas.has_other_leader(&self) {
                self.scheduler.borrow_mut().follow(now);
            }
            self.scheduler.borrow_mut().reconcile(now);
            let turn = self.scheduler.borrow_mut().schedule_one(now);
            let effects = self.scheduler.borrow_mut().take_effects();
            for effect in effects {
                act::start(&world, &self, effect);
            }
            while let Some(event) = self.scheduler.borrow_mut().take_event() {
                trace!(world, "{} is told: {}", event.pod_event.pod.name, event.pod_event.message);
                world.checker.note_event(&world, &event);
            }
            if turn == Turn::Idle {
                select(wakes.next(), pin!(world.clock.sleep(TICK))).await;
            }
            // Webhooks and watches go on meanwhile.
            world.pause(0..=2).await;
        }
    }

    fn start(world: &Rc<World>) -> Rc<Replica> {
        let mut settings = Settings::new(SYSTEM);
        settings.reserve_after = Duration::from_secs(10);
        settings.reserve_for = Duration::from_secs(90);
        settings.preemption = Preemption::On;
        settings.reclaim_grace = GRACE;
        settings.gang_placeholders = false;
        let began = world.clock.now() - world.clock.elapsed();
        settings.minimum_run = Some(MinimumRun::new(MINIMUM_RUN_SECONDS, began, Timestamp::UNIX_EPOCH));
        let mut scheduler = Scheduler::new(settings);
        for class in standard_classes() {
            scheduler.observe(&class, world.clock.now());
        }
        for slice in world.machines.iter().flat_map(|machine| &machine.slices) {
            scheduler.observe(slice, world.clock.now());
        }
        for namespace in crate::lending::namespaces(world) {
            scheduler.observe(&namespace, world.clock.now());
        }
        let (wake_planner, wakes) = unbounded();
        let scheduler = RefCell::new(scheduler);
        let replica =
            Rc::new(Replica { scheduler, performer: Performer::default(), wake_planner, tasks: RefCell::default() });
        let Api { pods, claims, nodes, gpu_nodes, budgets, gpu_budgets, leases, .. } = &world.api;
        replica.follow(world, nodes);
        replica.follow(world, gpu_nodes);
        replica.follow(world, pods);
        replica.follow(world, claims);
        replica.follow(world, budgets);
        replica.follow(world, gpu_budgets);
        replica.follow(world, leases);
        replica.spawn(world, replica.clone().plan(world.clone(), wakes));
        replica
    }
}

impl Replicas {
    pub async fn start(&self, world: &Rc<World>) {
        self.all.replace(vec![Replica::start(world), Replica::start(world)]);
        self.elect(world).await;
    }

    pub fn all(&self) -> Vec<Rc<Replica>> {
        self.all.borrow().clone()
    }

    fn has_other_leader(&self, replica: &Rc<Replica>) -> bool {
        matches!(self.lease.get(), Lease::Held(position) if !Rc::ptr_eq(&self.all.borrow()[position], replica))
    }

    async fn elect(&self, world: &World) {
        let position = world.number(0..=1) as usize;
        self.lease.set(Lease::Settling);
        world.clock.sleep(SETTLE).await;
        self.terms.set(self.terms.get() + 1);
        trace!(world, "replica {position} leads, in term {}", self.terms.get());
        self.lease.set(Lease::Held(position));
        world.checker.preemptions.note_lost_reservations(world);
        let leader = &self.all()[position];
        leader.scheduler.borrow_mut().lead(world.clock.now());
        leader.wake();
    }

    /// The leader is killed, or loses its Lease and goes on with the requests that it has begun.
    pub async fn fail_over(&self, world: &Rc<World>) {
        let Lease::Held(position) = self.lease.replace(Lease::Vacant) else { return };
        world.checker.count(|tally| tally.failovers += 1);
        let leader = &self.all()[position];
        if world.chance(50) {
            trace!(world, "fault: the leader is killed");
            for (task, _) in leader.tasks.take() {
                task.abort();
            }
            let successor = Replica::start(world);
            self.all.borrow_mut()[position] = successor;
        } else {
            trace!(world, "fault: the leader loses its Lease");
            leader.scheduler.borrow_mut().stand_down();
        }
        world.pause(0..=10_000).await;
        self.elect(world).await;
    }

    /// The webhook for new pods, which fails open unless the pod is in a gang.
    pub fn wants_gate(&self, world: &World, pod: &Pod) -> bool {
        let admission = world.one_of(&self.all()).scheduler.borrow().admission();
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        admission.wants_gate_for_gang(namespace, &pod.metadata, spec(pod))
            || (!world.strikes(1) && admission.wants_gate(namespace, spec(pod)))
    }

    /// The webhook for allocations, which fails open too. Returns the term whose leader has approved, if one has.
    pub fn review(
        &self,
        world: &World,
        claim: &ResourceClaim,
        based_on: u64,
        writer: Writer,
    ) -> Result<Option<u32>, String> {
        if world.strikes(4) {
            return Ok(None);
        }
        let (position, force, term) = match self.lease.get() {
            Lease::Settling => return Err("the controller has only just begun to lead".into()),
            Lease::Vacant => (world.number(0..=1) as usize, Force::Advisory, None),
            Lease::Held(position) => (position, Force::Binding, Some(self.terms.get())),
        };
        let admission = self.all()[position].scheduler.borrow().admission();
        admission.review(claim, based_on, writer, force, world.clock.now())?;
        Ok(term)
    }
}
