//! Reads what Prometheus has for each period.

use std::collections::BTreeMap;
use std::io::IsTerminal;

use anyhow::Context;
use futures::StreamExt;
use tessera_api::accounting::{self, State};

use super::coverage::{self, Slot};
use super::prometheus::{Answer, Prometheus, Series};
use super::queries::{LONGEST_SCRAPE_INTERVAL, Queries};
use super::window::{DAY, MINUTE, Window};

/// Each period asks one query at a time, so this many are under way at once. Prometheus allows 20.
const PERIODS_AT_ONCE: usize = 4;

/// Whose use a series counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tenant {
    pub namespace: String,
    pub model: String,
    /// The value of the label by which the report is grouped, if the plugin recorded that label.
    pub label: Option<String>,
}

/// What one tenant did in one period.
#[derive(Clone, Debug, Default)]
pub struct Use {
    pub gpu_seconds: BTreeMap<State, f64>,
    pub pods: f64,
    pub wait_seconds: f64,
    pub longest_wait_seconds: f64,
}

/// What the controller said in one period.
#[derive(Default)]
pub struct Budgets {
    /// By namespace and model, the budget that counted them for the longest.
    pub counting: BTreeMap<(String, String), String>,
    /// By budget.
    pub borrowed_seconds: BTreeMap<String, f64>,
}

impl Budgets {
    pub fn of(&self, tenant: &Tenant) -> Option<&String> {
        self.counting.get(&(tenant.namespace.clone(), tenant.model.clone()))
    }
}

pub struct PeriodData {
    pub time: Window,
    pub slots: Vec<Slot>,
    pub tenants: BTreeMap<Tenant, Use>,
    /// `None` if there is no data from the controller.
    pub budgets: Option<Budgets>,
    /// The GPU time that the cluster had while the controller was scraped.
    pub capacity_seconds: f64,
    pub warnings: Vec<String>,
}

impl PeriodData {
    pub fn has_nodes(&self) -> bool {
        self.slots.iter().any(|slot| slot.scraped_nodes > 0)
    }

    pub fn has_data(&self) -> bool {
        self.has_nodes() || self.slots.iter().any(Slot::is_of_empty_cluster)
    }

    pub fn lacks_label(&self) -> bool {
        self.tenants.keys().any(|tenant| tenant.label.is_none())
    }
}

fn label(series: &Series, name: &str) -> String {
    series.labels.get(name).cloned().unwrap_or_default()
}

struct Reader<'a> {
    prometheus: &'a Prometheus,
    queries: &'a Queries,
    period: Window,
    slot_seconds: i64,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn series_of(&mut self, answer: Answer) -> Vec<Series> {
        self.warnings.extend(answer.warnings.into_iter().map(|warning| format!("Prometheus says: {warning}")));
        answer.data.result
    }

    async fn numbers(&mut self, query: String, time: i64) -> anyhow::Result<Vec<(Series, f64)>> {
        let answer = self.prometheus.at(query, time).await?;
        let mut numbers = Vec::new();
        for series in self.series_of(answer) {
            let number =
                series.value.as_ref().context("Prometheus answers with a series that has no value")?.number()?;
            numbers.push((series, number.max(0.0)));
        }
        Ok(numbers)
    }

    /// The ends of the period's slots. They are counted back from its end, so the first may be shorter.
    fn slot_ends(&self) -> Vec<i64> {
        let count = (self.period.seconds() + self.slot_seconds - 1) / self.slot_seconds;
        (0..count).rev().map(|later| self.period.until - later * self.slot_seconds).collect()
    }

    /// What a query that counts gives for each slot.
    async fn counts(&mut self, query: String) -> anyhow::Result<Vec<u32>> {
        let ends = self.slot_ends();
        let answer = self.prometheus.over(query, ends[0], self.period.until, self.slot_seconds).await?;
        let mut counts = vec![0; ends.len()];
        for point in self.series_of(answer).iter().flat_map(|series| &series.values) {
            // A query frontend may move the times to multiples of the step.
            let slot = ends.partition_point(|end| (*end as f64) < point.0).min(ends.len() - 1);
            counts[slot] = point.number()? as u32;
        }
        Ok(counts)
    }

    async fn slots(&mut self) -> anyhow::Result<Vec<Slot>> {
        let seconds = self.slot_seconds.max(LONGEST_SCRAPE_INTERVAL);
        let scraped_nodes = self.counts(self.queries.scraped_nodes(seconds)).await?;
        let missing_nodes = self.counts(self.queries.missing_nodes(seconds)).await?;
        let controllers = self.counts(self.queries.scraped_controllers(seconds)).await?;
        let slot = |(position, until): (usize, i64)| Slot {
            time: Window { since: (until - self.slot_seconds).max(self.period.since), until },
            scraped_nodes: scraped_nodes[position],
            missing_nodes: missing_nodes[position],
            has_controller: controllers[position] > 0,
        };
        Ok(self.slot_ends().into_iter().enumerate().map(slot).collect())
    }

    fn tenant(&self, series: &Series) -> Tenant {
        Tenant {
            namespace: label(series, "namespace"),
            model: label(series, "modelName"),
            label: self.queries.label.as_ref().and_then(|name| series.labels.get(name)).cloned(),
        }
    }

    async fn growth(&mut self, counter: &str) -> anyhow::Result<Vec<(Series, f64)>> {
        let mut numbers = self.numbers(self.queries.growth(counter, self.period), self.period.until).await?;
        numbers.retain(|(_, growth)| *growth > 0.0);
        Ok(numbers)
    }

    async fn tenants(&mut self) -> anyhow::Result<BTreeMap<Tenant, Use>> {
        let mut tenants: BTreeMap<Tenant, Use> = BTreeMap::new();
        for (series, seconds) in self.growth(accounting::GPU_SECONDS).await? {
            // A later version may know more states.
            let state = State::named(&label(&series, "state")).unwrap_or(State::Unmeasured);
            *tenants.entry(self.tenant(&series)).or_default().gpu_seconds.entry(state).or_default() += seconds;
        }
        for (series, pods) in self.growth(accounting::PODS).await? {
            tenants.entry(self.tenant(&series)).or_default().pods += pods;
        }
        for (series, seconds) in self.growth(accounting::WAIT_SECONDS).await? {
            tenants.entry(self.tenant(&series)).or_default().wait_seconds += seconds;
        }
        for (series, seconds) in self.numbers(self.queries.longest_waits(self.period), self.period.until).await? {
            if let Some(used) = tenants.get_mut(&self.tenant(&series)) {
                // A wait is served for some minutes, so it may be one of the period before.
                used.longest_wait_seconds = used.longest_wait_seconds.max(seconds.min(used.wait_seconds));
            }
        }
        Ok(tenants)
    }

    /// `time` is the part of the period in which the controller was scraped.
    async fn budgets(&mut self, time: Window) -> anyhow::Result<Budgets> {
        let mut budgets = Budgets::default();
        let mut sightings = self.numbers(self.queries.budgets(self.period), self.period.until).await?;
        sightings.sort_by(|(_, left), (_, right)| left.total_cmp(right));
        for (series, _) in sightings {
            let Tenant { namespace, model, .. } = self.tenant(&series);
            budgets.counting.insert((namespace, model), label(&series, "budget"));
        }
        for (series, seconds) in self.numbers(self.queries.borrowed(time), time.until).await? {
            budgets.borrowed_seconds.insert(label(&series, "budget"), seconds);
        }
        Ok(budgets)
    }

    async fn read(mut self) -> anyhow::Result<PeriodData> {
        let slots = self.slots().await?;
        let mut data = PeriodData {
            time: self.period,
            slots,
            tenants: BTreeMap::new(),
            budgets: None,
            capacity_seconds: 0.0,
            warnings: Vec::new(),
        };
        if data.has_nodes() {
            data.tenants = self.tenants().await?;
        }
        if let Some(time) = coverage::time_with_controller(&data.slots) {
            data.budgets = Some(self.budgets(time).await?);
            let capacity = self.numbers(self.queries.capacity(time), time.until).await?;
            data.capacity_seconds = capacity.iter().map(|(_, seconds)| seconds).sum();
        }
        data.warnings = self.warnings;
        Ok(data)
    }
}

/// Replaces the terminal's last line, since a large fleet's month takes minutes.
fn show_progress(text: &str) {
    if std::io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

pub async fn periods(prometheus: &Prometheus, queries: &Queries, window: Window) -> anyhow::Result<Vec<PeriodData>> {
    let slot_seconds = if window.period_seconds() == DAY { 5 * MINUTE } else { MINUTE };
    let read = |period| Reader { prometheus, queries, period, slot_seconds, warnings: Vec::new() }.read();
    let times = window.periods();
    let mut answers = futures::stream::iter(times.clone()).map(read).buffered(PERIODS_AT_ONCE);
    let mut periods = Vec::new();
    while let Some(answer) = answers.next().await {
        show_progress("");
        periods.push(answer?);
        if periods.len() < times.len() {
            show_progress(&format!("Reading from Prometheus: {}%", 100 * periods.len() / times.len()));
        }
    }
    coverage::estimate_missing_nodes(periods.iter_mut().flat_map(|period| &mut period.slots));
    Ok(periods)
}
