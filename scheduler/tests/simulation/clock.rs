//! Simulated time, and the tasks that run in it. Time passes only when every task waits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::executor::{LocalPool, LocalSpawner};
use futures::task::LocalSpawnExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

pub struct Clock {
    start: Instant,
    elapsed: Cell<Duration>,
    /// By the time at which they end, and then in the order in which they began.
    sleepers: RefCell<BTreeMap<(Duration, u64), oneshot::Sender<()>>>,
    sleeps: Cell<u64>,
    spawner: LocalSpawner,
}

impl Clock {
    pub fn new(pool: &LocalPool) -> Clock {
        Clock {
            start: Instant::now(),
            elapsed: Cell::default(),
            sleepers: RefCell::default(),
            sleeps: Cell::default(),
            spawner: pool.spawner(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed.get()
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    /// The time of day, in whole seconds as the API server records it. A run begins at the Unix epoch.
    pub fn time(&self) -> Time {
        Time(Timestamp::from_second(self.elapsed().as_secs() as i64).expect("a time"))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawner.spawn_local(task).expect("the pool outlives its tasks");
    }

    pub async fn sleep(&self, length: Duration) {
        let (sender, receiver) = oneshot::channel();
        let place = (self.elapsed() + length, self.sleeps.get());
        self.sleeps.set(self.sleeps.get() + 1);
        self.sleepers.borrow_mut().insert(place, sender);
        receiver.await.expect("the clock outlives its sleepers");
    }

    pub async fn sleep_until(&self, time: Duration) {
        if time > self.elapsed() {
            self.sleep(time - self.elapsed()).await;
        }
    }

    /// Moves on to the end of the next sleep that is still awaited.
    pub fn advance(&self) {
        loop {
            let ((time, _), sleeper) = self.sleepers.borrow_mut().pop_first().expect("some task always sleeps");
            if sleeper.send(()).is_ok() {
                return self.elapsed.set(time);
            }
        }
    }
}
