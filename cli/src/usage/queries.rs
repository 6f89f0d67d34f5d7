//! The PromQL. Each query is about one period, and adds the nodes up in Prometheus. Nothing here does I/O.

use std::str::FromStr;

use tessera_api::accounting::{self, LABEL_ID, LabelKey};

use super::window::{HOUR, MINUTE, Window};

/// Prometheus must scrape at least this often.
pub const LONGEST_SCRAPE_INTERVAL: i64 = 2 * MINUTE;
/// What was used in a gap of up to this length is counted in the period after it.
pub const LONGEST_BRIDGED_GAP: i64 = HOUR;
/// At how many moments of a period the borrowed GPUs are read, and the many more series of the capacity.
const BORROWED_READINGS: i64 = 1440;
const CAPACITY_READINGS: i64 = 288;
const WHOSE: &str = "namespace, modelName";

/// One `--match`, in PromQL.
#[derive(Clone, Debug)]
pub struct Matcher(String);

impl FromStr for Matcher {
    type Err = String;

    fn from_str(text: &str) -> Result<Matcher, String> {
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
                && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
        };
        match text.split_once('=') {
            // A JSON string is a PromQL string.
            Some((name, value)) if is_name(name) && !value.starts_with(['~', '=']) => {
                Ok(Matcher(format!("{name}={}", serde_json::Value::from(value.trim_matches('"')))))
            }
            _ => Err("use a label and its exact value, as in cluster=prod".into()),
        }
    }
}

pub struct Queries {
    matchers: Vec<String>,
    /// The start of the report.
    since: i64,
    /// The label of the metrics by which the report is grouped, if it is.
    pub label: Option<String>,
}

/// A regular expression for the texts that start with ten digits which make a number above `number`.
fn starts_above(number: i64) -> String {
    let digits = format!("{:010}", number.max(0));
    let mut alternatives = Vec::new();
    for (position, digit) in digits.bytes().enumerate().filter(|(_, digit)| *digit < b'9') {
        alternatives.push(format!("{}[{}-9]", &digits[..position], char::from(digit + 1)));
    }
    format!("({}).*", alternatives.join("|"))
}

/// A scrape job without `honor_labels` moves the workload's namespace to another label. This moves it back.
fn with_own_namespace(query: &str) -> String {
    format!(r#"label_replace({query}, "namespace", "$1", "exported_namespace", "(.+)")"#)
}

/// The sum over `time` of a query's value and the seconds for which it had that. Ask at the end of `time`.
fn integral(query: &str, time: Window, readings: i64) -> String {
    let length = time.seconds();
    let step = (length + readings - 1) / readings;
    // Prometheus 2 would also take a reading at the very start, which belongs to the period before.
    let range_ms = 1000 * length - 1;
    format!("{step} * sum_over_time(({query})[{range_ms}ms:{step}s])")
}

impl std::fmt::Display for Matcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Queries {
    pub fn new(matchers: &[Matcher], label_key: Option<&LabelKey>, window: Window) -> Queries {
        let matchers = matchers.iter().map(|matcher| matcher.0.clone()).collect();
        Queries { matchers, since: window.since, label: label_key.map(LabelKey::in_metrics) }
    }

    fn series(&self, metric: &str, condition: Option<String>) -> String {
        let matchers: Vec<String> = self.matchers.iter().cloned().chain(condition).collect();
        format!("tessera_{metric}{{{}}}", matchers.join(", "))
    }

    fn groups(&self) -> String {
        match &self.label {
            Some(label) => format!("{WHOSE}, state, {label}"),
            None => format!("{WHOSE}, state"),
        }
    }

    /// What a counter of the plugins grew by in the period. Ask at its end.
    ///
    /// `increase` would guess at both ends of each series, and so lose what a short job used, and the time of a plugin's
    /// restart. These counters never start again under one ID, so their growth is their last value less their value at
    /// the start: that of the last scrape before the period, or 0 if the ID says that they are new, or else, after a
    /// gap, their first value in the period.
    pub fn growth(&self, counter: &str, period: Window) -> String {
        let counter = format!("{counter}_total");
        let length = period.seconds();
        let groups = self.groups();
        // A plugin that has restarted is another target with the same counters, and two jobs may scrape one plugin.
        let one_each = |choice: &str, query: String| {
            format!("{choice} by ({groups}, Hostname, {LABEL_ID}) ({})", with_own_namespace(&query))
        };
        // Looking back past the start of the report would count what was used before it.
        let lookback = (period.since - self.since + LONGEST_SCRAPE_INTERVAL).min(LONGEST_BRIDGED_GAP);
        let is_new = starts_above(period.since - lookback);
        let all = self.series(&counter, None);
        let new = self.series(&counter, Some(format!("{LABEL_ID}=~\"{is_new}\"")));
        let old = self.series(&counter, Some(format!("{LABEL_ID}!~\"{is_new}\"")));
        let last = one_each("max", format!("last_over_time({all}[{length}s])"));
        let before = one_each("max", format!("last_over_time({all}[{lookback}s] offset {length}s)"));
        let of_new = one_each("max", format!("last_over_time({new}[{length}s])"));
        let first = one_each("min", format!("min_over_time({old}[{length}s])"));
        format!("sum by ({groups}) ({last} - ({before} or 0 * {of_new} or {first}))")
    }

    /// Ask at the period's end.
    pub fn longest_waits(&self, period: Window) -> String {
        let waits = self.series(accounting::LONGEST_WAIT_SECONDS, None);
        let longest = with_own_namespace(&format!("max_over_time({waits}[{}s])", period.seconds()));
        format!("max by ({}) ({longest})", self.groups())
    }

    /// How often each budget was seen to count a namespace's GPUs of a model. Ask at the period's end.
    pub fn budgets(&self, period: Window) -> String {
        let budgets = self.series(accounting::BUDGET, None);
        let length = period.seconds().max(LONGEST_SCRAPE_INTERVAL);
        format!("sum by ({WHOSE}, budget) ({})", with_own_namespace(&format!("count_over_time({budgets}[{length}s])")))
    }

    /// The GPU seconds that each team held beyond its guarantee. Ask at the end of `time`.
    ///
    /// Prometheus ends a series at the first scrape that fails. While no replica answers, as in a restart, the last value
    /// that one gave holds for a short time.
    pub fn borrowed(&self, time: Window) -> String {
        let borrowed = self.series(accounting::BORROWED_GPUS, None);
        let current = format!("max by (budget) ({borrowed})");
        let last = format!("max by (budget) (last_over_time({borrowed}[{LONGEST_SCRAPE_INTERVAL}s]))");
        integral(&format!("{current} or {last}"), time, BORROWED_READINGS)
    }

    /// The GPU seconds that the cluster had. Ask at the end of `time`.
    pub fn capacity(&self, time: Window) -> String {
        let capacity = self.series("capacity_gpus", None);
        integral(&format!("sum(max by (Hostname, modelName, state) ({capacity}))"), time, CAPACITY_READINGS)
    }

    fn nodes_with(&self, metric: &str, seconds: i64, seconds_ago: i64) -> String {
        let offset = if seconds_ago > 0 { format!(" offset {seconds_ago}s") } else { String::new() };
        format!("group by (Hostname) (last_over_time({}[{seconds}s]{offset}))", self.series(metric, None))
    }

    /// How many nodes were scraped in the last `seconds`.
    pub fn scraped_nodes(&self, seconds: i64) -> String {
        format!("count({})", self.nodes_with(accounting::COUNTING, seconds, 0))
    }

    /// How many nodes were not, although the controller had known them for a while.
    pub fn missing_nodes(&self, seconds: i64) -> String {
        let known = self.nodes_with("node_online", seconds, 0);
        let known_before = self.nodes_with("node_online", LONGEST_SCRAPE_INTERVAL, seconds);
        format!("count(({known} and {known_before}) unless {})", self.nodes_with(accounting::COUNTING, seconds, 0))
    }

    /// How many of the controller's replicas were scraped as the leader in the last `seconds`.
    pub fn scraped_controllers(&self, seconds: i64) -> String {
        format!("count(max_over_time({}[{seconds}s]) == 1)", self.series("leader", None))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_value_to_match_stays_a_string() {
        let matcher: Matcher = r#"cluster=a"} or up{x="\"#.parse().unwrap();
        assert_eq!(matcher.0, r#"cluster="a\"} or up{x=\"\\""#);
        assert_eq!(r#"cluster="prod""#.parse::<Matcher>().unwrap().0, r#"cluster="prod""#);
        for text in ["cluster", "=a", "a b=c", "a}=b", "1a=b", "a=~b.*", "a!=b"] {
            assert!(text.parse::<Matcher>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_id_is_new_if_its_time_is_later(start in 1_000_000_000..3_000_000_000i64, digits in 0..9u32, offset in -9..10i64) {
            let time = start + offset * 10i64.pow(digits);
            let pattern = regex::Regex::new(&format!("^{}$", starts_above(start))).unwrap();
            prop_assert_eq!(pattern.is_match(&format!("{time:010}-7")), time > start);
        }
    }
}
