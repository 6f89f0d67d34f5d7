//! Where the lenders post the state of their GPUs, and find what the rest of the plugin asks of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tessera_api::lending::{Participant, Report, Standing, Totals};
use tokio::sync::watch;

use crate::host::ram_census::Census;
use crate::storage;

/// An annotation has 256 KiB.
const MOST_PODS: usize = 256;
const CENSUS_LIFE: Duration = Duration::from_secs(3);

/// One GPU, as its lender last saw it.
#[derive(Clone, Default, PartialEq)]
pub struct Posting {
    /// The UIDs of its owners' claims, if it can take a guest.
    pub lendable: Option<Vec<String>>,
    pub pods: Vec<Participant>,
    /// What is on its way from the GPU into the node's RAM.
    pub incoming_bytes: u64,
    /// The [`Requests::version`] that the lender has seen.
    pub version: u64,
    /// Whether its owners have all of it.
    pub is_returned: bool,
    /// Whether it has a guest that could still use it.
    pub has_guest: bool,
}

/// What is asked of one lender.
#[derive(Clone, Copy, Default)]
pub struct Requests {
    /// Grows with each request, and with each change of a record that a lender should see at once.
    pub version: u64,
    /// Whether an ordinary claim is being prepared on the GPU.
    pub has_arrival: bool,
    pub stopping_for: Option<Duration>,
    /// Whether the records have the pods' current terms.
    pub has_current_terms: bool,
    /// What the other GPUs are moving into the node's RAM.
    pub incoming_bytes: u64,
}

#[derive(Default)]
struct State {
    postings: BTreeMap<String, Posting>,
    totals: Totals,
    version: u64,
    /// The GPUs of each arrival, by the version that announced it.
    arrivals: BTreeMap<u64, BTreeSet<String>>,
    /// When the plugin was told to stop, and the version that said so.
    stopping: Option<(Instant, u64)>,
    has_current_terms: bool,
}

pub struct Board {
    path: PathBuf,
    state: Mutex<State>,
    requested: Condvar,
    report_changed: watch::Sender<()>,
    census: Mutex<Option<(Arc<Census>, Instant)>>,
}

/// An ordinary claim that is being prepared.
pub struct Arrival<'a> {
    board: &'a Board,
    version: u64,
    gpus: BTreeSet<String>,
}

impl Arrival<'_> {
    /// Whether the way is clear on those of its GPUs that are among `gated`.
    pub fn is_clear_on(&self, gated: &BTreeSet<String>) -> bool {
        let state = self.board.state.lock();
        let is_clear = |posting: &Posting| posting.version >= self.version && posting.is_returned && !posting.has_guest;
        self.gpus.intersection(gated).all(|gpu| state.postings.get(gpu).is_some_and(is_clear))
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        self.board.request(|state| {
            state.arrivals.remove(&self.version);
        });
    }
}

impl Board {
    /// The totals are kept in the run folder, so they outlive the plugin but not the node's boot.
    pub fn open(path: PathBuf) -> Board {
        let totals = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Board {
            path,
            state: Mutex::new(State { totals: totals.unwrap_or_default(), ..Default::default() }),
            requested: Condvar::new(),
            report_changed: watch::Sender::new(()),
            census: Mutex::default(),
        }
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let totals = self.state.lock().totals;
        if totals != Totals::default() {
            storage::replace(&self.path, &serde_json::to_vec(&totals)?)?;
        }
        Ok(())
    }

    fn request(&self, change: impl FnOnce(&mut State)) -> u64 {
        let mut state = self.state.lock();
        state.version += 1;
        change(&mut state);
        self.requested.notify_all();
        state.version
    }

    /// Has the lenders look at the records again.
    pub fn wake(&self) {
        self.request(|_| ());
    }

    pub fn announce(&self, gpus: BTreeSet<String>) -> Arrival<'_> {
        let version = self.request(|state| {
            state.arrivals.insert(state.version, gpus.clone());
        });
        Arrival { board: self, version, gpus }
    }

    pub fn begin_stopping(&self) {
        self.request(|state| state.stopping = Some((Instant::now(), state.version)));
    }

    pub fn note_current_terms(&self) {
        self.request(|state| state.has_current_terms = true);
    }

    /// Whether every lender knows that the plugin stops, and has given its GPU back.
    pub fn are_all_returned(&self) -> bool {
        let state = self.state.lock();
        let version = state.stopping.map_or(0, |(_, version)| version);
        state.postings.values().all(|posting| posting.version >= version && posting.is_returned)
    }

    pub fn requests_for(&self, gpu: &str) -> Requests {
        let state = self.state.lock();
        let others = state.postings.iter().filter(|(name, _)| *name != gpu);
        Requests {
            version: state.version,
            has_arrival: state.arrivals.values().any(|gpus| gpus.contains(gpu)),
            stopping_for: state.stopping.map(|(since, _)| since.elapsed()),
            has_current_terms: state.has_current_terms,
            incoming_bytes: others.map(|(_, posting)| posting.incoming_bytes).sum(),
        }
    }

    /// Waits for at most this long, and says whether there is a request after `version`.
    pub fn wait_for_request(&self, version: u64, limit: Duration) -> bool {
        let mut state = self.state.lock();
        self.requested.wait_while_for(&mut state, |state| state.version == version, limit);
        state.version != version
    }

    /// With `None` the GPU has no lender any more.
    pub fn post(&self, gpu: &str, posting: Option<Posting>) {
        let mut state = self.state.lock();
        let before = state.postings.remove(gpu).unwrap_or_default();
        let after = posting.clone().unwrap_or_default();
        state.postings.extend(posting.map(|posting| (gpu.into(), posting)));
        if before.lendable != after.lendable || before.pods != after.pods {
            self.report_changed.send_replace(());
        }
    }

    pub fn count(&self, change: impl FnOnce(&mut Totals)) {
        change(&mut self.state.lock().totals);
    }

    /// Signals a change in the report, other than in its totals.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.report_changed.subscribe()
    }

    pub fn report(&self) -> Report {
        let state = self.state.lock();
        let mut report = Report::default();
        report.totals = state.totals;
        for (gpu, posting) in &state.postings {
            report.lendable.extend(posting.lendable.clone().map(|owners| (gpu.clone(), owners)));
            report.pods.extend(posting.pods.iter().cloned());
        }
        report.pods.sort_by_key(|pod| pod.standing == Standing::Running);
        report.pods.truncate(MOST_PODS);
        report
    }

    /// One census serves all lenders for a while, since it reads every process of the node.
    pub fn census(&self) -> Arc<Census> {
        let mut census = self.census.lock();
        census.take_if(|(_, taken)| taken.elapsed() > CENSUS_LIFE);
        census.get_or_insert_with(|| (Arc::new(Census::take()), Instant::now())).0.clone()
    }

    pub fn forget_census(&self) {
        self.census.lock().take();
    }
}
