//! What all parts of one run share, and the network between them.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::executor::LocalPool;
use futures::future::{Either, select};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::api::{Api, Error};
use crate::checker::Checker;
use crate::clock::Clock;
use crate::fleet::{self, Machine};
use crate::lending::Plugins;
use crate::owners::Owners;
use crate::replica::Replicas;
use crate::teams::{self, Team};
use crate::workload::Apps;

/// How long a client waits for an answer.
const REQUEST_LIMIT: Duration = Duration::from_secs(15);

/// Writes a line to the log of a run that is being replayed.
macro_rules! trace {
    ($world:expr, $($words:tt)*) => {
        if $world.is_traced {
            println!("{:9.3} {}", $world.clock.elapsed().as_secs_f64(), format_args!($($words)*));
        }
    };
}
pub(crate) use trace;

pub struct World {
    pub clock: Clock,
    pub machines: Vec<Machine>,
    pub teams: Vec<Team>,
    /// Whether there are gangs, and pods that are made again.
    pub has_owners: bool,
    /// Whether idle GPUs are lent.
    pub has_loans: bool,
    pub plugins: Plugins,
    /// How many pods in a hundred run for long, which makes others wait and preempt.
    pub long_runs: u32,
    pub apps: Apps,
    pub owners: Owners,
    pub api: Api,
    pub replicas: Replicas,
    pub checker: Checker,
    /// How many requests in a thousand meet a fault.
    pub fault_rate: Cell<u32>,
    /// Whether running pods come to an end by themselves.
    pub pods_finish: Cell<bool>,
    pub is_traced: bool,
    random: RefCell<StdRng>,
}

/// What becomes of one request.
#[derive(Clone, Copy, Debug)]
enum Fault {
    Refused,
    RequestLost,
    AnswerLost,
    /// It reaches the API server late, perhaps after the client has given up.
    Late,
}

impl World {
    pub fn new(seed: u64, is_traced: bool, pool: &LocalPool) -> World {
        let mut random = StdRng::seed_from_u64(seed);
        let machines = fleet::machines(&mut random);
        World {
            clock: Clock::new(pool),
            teams: teams::teams(&machines, &mut random),
            machines,
            has_owners: random.random_bool(0.7),
            long_runs: [10, 30, 60][random.random_range(0..3)],
            has_loans: random.random_bool(0.5),
            plugins: Plugins::default(),
            owners: Owners::default(),
            apps: Apps::default(),
            api: Api::default(),
            replicas: Replicas::default(),
            checker: Checker::default(),
            fault_rate: Cell::new(0),
            pods_finish: Cell::new(true),
            is_traced,
            random: RefCell::new(random),
        }
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> u32 {
        self.random.borrow_mut().random_range(range)
    }

    pub fn chance(&self, percent: u32) -> bool {
        self.number(1..=100) <= percent
    }

    pub fn one_of<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.number(0..=choices.len() as u32 - 1) as usize]
    }

    pub fn millis(&self, range: RangeInclusive<u32>) -> Duration {
        Duration::from_millis(self.number(range).into())
    }

    pub async fn pause(&self, millis: RangeInclusive<u32>) {
        self.clock.sleep(self.millis(millis)).await;
    }

    /// Whether a fault strikes, for one that is this many times rarer than that of a request.
    pub fn strikes(&self, rarity: u32) -> bool {
        self.number(1..=1000 * rarity) <= self.fault_rate.get()
    }

    pub fn machine(&self, name: &str) -> &Machine {
        self.machines.iter().find(|machine| machine.name == name).expect("only the fleet's nodes are named")
    }

    /// The team of a pod or a claim.
    pub fn team(&self, object: &impl kube::Resource) -> Option<&Team> {
        self.teams.iter().find(|team| object.meta().namespace.as_ref() == Some(&team.name))
    }

    /// Sends a request over the network. The server goes on with it whatever becomes of the client.
    pub async fn call<T: 'static>(
        self: &Rc<World>,
        request: impl AsyncFnOnce(&World) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        let faults = [Fault::Refused, Fault::RequestLost, Fault::AnswerLost, Fault::Late];
        let fault = self.strikes(1).then(|| *self.one_of(&faults));
        if let Some(fault) = fault {
            trace!(self, "fault: {fault:?}");
            self.checker.count(|tally| tally.faulty_requests += 1);
        }
        let (sender, receiver) = oneshot::channel();
        let world = self.clone();
        self.clock.spawn(async move {
            world.pause(if let Some(Fault::Late) = fault { 500..=20_000 } else { 1..=15 }).await;
            let answer = match fault {
                Some(Fault::Refused) => Err(Error::Refused("the quota is used up".into())),
                Some(Fault::RequestLost) => Err(Error::NoAnswer),
                Some(Fault::AnswerLost) => request(&world).await.and(Err(Error::NoAnswer)),
                Some(Fault::Late) | None => request(&world).await,
            };
            world.pause(if world.strikes(2) { 100..=3_000 } else { 1..=15 }).await;
            if sender.send(answer).is_err() {
                trace!(world, "an answer came after its client had given up");
            }
        });
        match select(receiver, pin!(self.clock.sleep(REQUEST_LIMIT))).await {
            Either::Left((Ok(answer), _)) => answer,
            _ => Err(Error::NoAnswer),
        }
    }
}
