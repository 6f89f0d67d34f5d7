//! A limit on work, so that a caller can stop a decision and go on with it later.
//!
//! Work is counted and never timed, which keeps decisions repeatable. A unit is about a tenth of a microsecond in a
//! release build. What was worked out before a budget ended is remembered, so asking again makes progress.

/// Looking at one node whose devices need no search.
pub(crate) const NODE: u64 = 3;
/// Asking the caller whether its own filters refuse a node.
pub(crate) const FILTER: u64 = 7;
/// Trying one device in a search.
pub(crate) const STEP: u64 = 4;

/// How much work a call may do.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: u64,
    spent: u64,
    met_costly_work: bool,
}

/// The budget ended before there was an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished;

impl Budget {
    pub fn new(limit: u64) -> Budget {
        Budget { limit, spent: 0, met_costly_work: false }
    }

    pub fn spend(&mut self, units: u64) {
        self.spent = self.spent.saturating_add(units);
    }

    /// Counts the work of a step that had a budget of its own.
    pub fn add(&mut self, other: &Budget) {
        self.spend(other.spent);
        self.met_costly_work |= other.met_costly_work;
    }

    /// Raises the limit.
    pub fn extend(&mut self, units: u64) {
        self.limit = self.limit.saturating_add(units);
    }

    pub fn spent(&self) -> u64 {
        self.spent
    }

    /// Fails once the limit is passed.
    pub fn check(&self) -> Result<(), Unfinished> {
        if self.spent > self.limit { Err(Unfinished) } else { Ok(()) }
    }

    /// Whether the work was of a kind that ordinary claims do not cause: a long search, a selector with large loops, or
    /// one that must be evaluated for every GPU because it reads a UUID.
    pub fn met_costly_work(&self) -> bool {
        self.met_costly_work
    }

    pub(crate) fn note_costly_work(&mut self) {
        self.met_costly_work = true;
    }
}

/// Does `work` to its end.
pub fn unlimited<T>(mut work: impl FnMut(&mut Budget) -> Result<T, Unfinished>) -> T {
    loop {
        if let Ok(value) = work(&mut Budget::new(u64::MAX)) {
            return value;
        }
    }
}
