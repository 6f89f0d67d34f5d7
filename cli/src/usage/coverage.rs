//! Where Prometheus has data, and where it has gaps. Nothing here does I/O.

use std::fmt;

use serde::Serialize;

use super::window::Window;
use crate::output::count;

/// A period with less data than this counts as one with a gap. It is under 100, since a large cluster always lacks some node.
pub const COMPLETE_PERCENT: f64 = 99.0;

/// What was scraped in a few minutes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub time: Window,
    pub scraped_nodes: u32,
    pub missing_nodes: u32,
    pub has_controller: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Missing {
    AllNodes,
    SomeNodes,
    /// Budgets and what was borrowed are not known then.
    Controller,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gap {
    #[serde(flatten)]
    pub time: Window,
    pub missing: Missing,
    /// If only some nodes were missing, the most that were at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
}

impl Slot {
    /// Whether there was no node to scrape, as when an autoscaler has removed the last.
    pub fn is_of_empty_cluster(&self) -> bool {
        self.has_controller && self.scraped_nodes + self.missing_nodes == 0
    }

    fn gaps(&self) -> Vec<Gap> {
        let gap = |missing, nodes| Gap { time: self.time, missing, nodes };
        if self.scraped_nodes == 0 && !self.is_of_empty_cluster() {
            return vec![gap(Missing::AllNodes, None)];
        }
        let mut gaps = Vec::new();
        if self.missing_nodes > 0 {
            gaps.push(gap(Missing::SomeNodes, Some(self.missing_nodes)));
        }
        if !self.has_controller {
            gaps.push(gap(Missing::Controller, None));
        }
        gaps
    }

    fn covered_seconds(&self) -> f64 {
        if self.is_of_empty_cluster() {
            return self.time.seconds() as f64;
        }
        let nodes = (self.scraped_nodes + self.missing_nodes).max(1);
        self.time.seconds() as f64 * f64::from(self.scraped_nodes) / f64::from(nodes)
    }
}

/// Only the controller says which nodes there are. Without it, there are taken to be as many as it last knew.
pub fn estimate_missing_nodes<'a>(slots: impl Iterator<Item = &'a mut Slot>) {
    let mut nodes = 0;
    for slot in slots {
        if slot.has_controller {
            nodes = slot.scraped_nodes + slot.missing_nodes;
        } else {
            slot.missing_nodes = nodes.saturating_sub(slot.scraped_nodes);
        }
    }
}

/// The gaps of slots that are in order. Those that touch and are of one kind are joined.
pub fn gaps(slots: &[Slot]) -> Vec<Gap> {
    let mut gaps: Vec<Gap> = Vec::new();
    for gap in slots.iter().flat_map(Slot::gaps) {
        match gaps.iter_mut().rfind(|earlier| earlier.missing == gap.missing) {
            Some(earlier) if earlier.time.until == gap.time.since => {
                earlier.time.until = gap.time.until;
                earlier.nodes = earlier.nodes.max(gap.nodes);
            }
            _ => gaps.push(gap),
        }
    }
    gaps
}

/// For how much of the nodes' time there is data, to a tenth. It is 100 only if nothing is missing.
pub fn percent(slots: &[Slot]) -> f64 {
    let seconds: i64 = slots.iter().map(|slot| slot.time.seconds()).sum();
    let covered: f64 = slots.iter().map(Slot::covered_seconds).sum();
    (1000.0 * covered / seconds.max(1) as f64).floor() / 10.0
}

/// Whether, for more than a moment, there is no data from the controller or none from any node.
pub fn has_outage(slots: &[Slot]) -> bool {
    let is_up = |slot: &&Slot| slot.gaps().iter().all(|gap| gap.missing == Missing::SomeNodes);
    100.0 * (slots.iter().filter(is_up).count() as f64) < COMPLETE_PERCENT * slots.len() as f64
}

/// For how many seconds some or all of the nodes were not scraped.
pub fn seconds_lacking_nodes(slots: &[Slot]) -> i64 {
    let lacks_nodes = |slot: &&Slot| slot.gaps().iter().any(|gap| gap.missing != Missing::Controller);
    slots.iter().filter(lacks_nodes).map(|slot| slot.time.seconds()).sum()
}

/// From the first to the last slot with data from the controller.
pub fn time_with_controller(slots: &[Slot]) -> Option<Window> {
    let first = slots.iter().find(|slot| slot.has_controller)?;
    let last = slots.iter().rfind(|slot| slot.has_controller)?;
    Some(Window { since: first.time.since, until: last.time.until })
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.missing {
            Missing::AllNodes => "no data from any node".into(),
            Missing::SomeNodes => format!("no data from up to {}", count(self.nodes.unwrap_or(0) as usize, "node")),
            Missing::Controller => "no data from the controller, which knows the budgets".into(),
        };
        write!(f, "{}: {what}", self.time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One slot of a minute for each number of scraped nodes, of four.
    fn slots(scraped: &[u32]) -> Vec<Slot> {
        let slot = |(minute, scraped_nodes): (i64, &u32)| Slot {
            time: Window { since: 60 * minute, until: 60 * minute + 60 },
            scraped_nodes: *scraped_nodes,
            missing_nodes: 4 - scraped_nodes,
            has_controller: minute != 5,
        };
        (0..).zip(scraped).map(slot).collect()
    }

    #[test]
    fn gaps_are_joined_by_their_kind() {
        let slots = slots(&[0, 0, 4, 3, 1, 4, 0]);
        let texts: Vec<String> = gaps(&slots).iter().map(|gap| gap.to_string().replace("1970-01-01 ", "")).collect();
        let expected = [
            "00:00 to 00:02 UTC: no data from any node",
            "00:03 to 00:05 UTC: no data from up to 3 nodes",
            "00:05 to 00:06 UTC: no data from the controller, which knows the budgets",
            "00:06 to 00:07 UTC: no data from any node",
        ];
        assert_eq!(texts, expected);
        assert_eq!(percent(&slots), 42.8);
    }

    #[test]
    fn a_node_is_missed_without_the_controller_and_an_empty_cluster_has_no_gap() {
        let mut slots = slots(&[4, 4, 4, 4, 4, 2, 0]);
        slots[5].missing_nodes = 0;
        slots[6].missing_nodes = 0;
        estimate_missing_nodes(slots.iter_mut());
        let kinds: Vec<_> = gaps(&slots).iter().map(|gap| (gap.missing, gap.nodes)).collect();
        assert_eq!(kinds, [(Missing::SomeNodes, Some(2)), (Missing::Controller, None)]);
        assert_eq!(percent(&slots), 92.8);
    }

    #[test]
    fn the_smallest_gap_is_not_rounded_away() {
        let mut scraped = vec![4; 9000];
        assert_eq!(percent(&slots(&scraped)), 100.0);
        scraped[7] = 3;
        assert_eq!(percent(&slots(&scraped)), 99.9);
    }
}
