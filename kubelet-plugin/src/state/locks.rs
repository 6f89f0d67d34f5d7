//! One lock for each GPU.
//!
//! NVML calls block and cannot be cancelled. They run on a thread that owns the GPU's lock, so a hung GPU holds one
//! thread, and everyone else who wants that GPU gives up waiting.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::host::nvml::{EventSet, Instance, Meter, Observed};

/// What the plugin keeps open on a GPU, and remembers of it, between operations.
#[derive(Default)]
pub struct Handles {
    pub events: Option<EventSet>,
    pub meter: Option<Meter>,
    /// Its last description, for what is slow to read and fixed.
    pub described: Option<Observed>,
    /// Its MIG instances, and when they were listed.
    pub instances: Option<(Vec<Instance>, Instant)>,
}

#[derive(Clone, Default)]
struct Lock {
    handles: Arc<tokio::sync::Mutex<Handles>>,
    held_since: Arc<Mutex<Option<Instant>>>,
}

/// The lock of one GPU, held.
struct Guard {
    gpu: String,
    handles: OwnedMutexGuard<Handles>,
    lock: Lock,
}

/// The locks of some GPUs, held.
pub struct HeldLocks(Vec<Guard>);

impl HeldLocks {
    /// Closes what is kept open on all of these GPUs.
    pub fn close_all(&mut self) {
        for guard in &mut self.0 {
            *guard.handles = Handles::default();
        }
    }

    /// Has the GPU's MIG instances listed again at the next look.
    pub fn forget_instances(&mut self, gpu: &str) {
        if let Some(handles) = self.handles(gpu) {
            handles.instances = None;
        }
    }

    /// The handles of `gpu`, if its lock is among these.
    pub fn handles(&mut self, gpu: &str) -> Option<&mut Handles> {
        self.0.iter_mut().find(|guard| guard.gpu == gpu).map(|guard| &mut *guard.handles)
    }
}

impl Drop for HeldLocks {
    fn drop(&mut self) {
        for guard in &self.0 {
            *guard.lock.held_since.lock() = None;
        }
    }
}

#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, Lock>>);

impl Locks {
    fn lock(&self, gpu: &str) -> Lock {
        self.0.lock().entry(gpu.to_owned()).or_default().clone()
    }

    /// How long the operation under way on `gpu` has taken so far.
    pub fn busy_for(&self, gpu: &str) -> Duration {
        self.lock(gpu).held_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Runs `work` on another thread under the locks of `gpus`, which must be sorted. After `limit` it returns an
    /// error, and work that has begun goes on.
    pub async fn run<T: Send + 'static>(
        &self,
        gpus: &[String],
        limit: Duration,
        work: impl FnOnce(&mut HeldLocks) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let locked = async {
            let mut held = HeldLocks(Vec::new());
            for gpu in gpus {
                let lock = self.lock(gpu);
                let handles = lock.handles.clone().lock_owned().await;
                held.0.push(Guard { gpu: gpu.clone(), handles, lock });
            }
            for guard in &held.0 {
                *guard.lock.held_since.lock() = Some(Instant::now());
            }
            let span = tracing::Span::current();
            tokio::task::spawn_blocking(move || span.in_scope(|| work(&mut held))).await?
        };
        let late = |_| anyhow!("{} did not answer within {} s; this will be retried", gpus.join(", "), limit.as_secs());
        tokio::time::timeout(limit, locked).await.map_err(late)?
    }
}
