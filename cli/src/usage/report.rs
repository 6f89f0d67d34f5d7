//! Adds the periods up to a report. Nothing here does I/O.

mod figures;
#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tessera_api::accounting::NO_VALUE;

pub use self::figures::Figures;
use self::figures::{Sums, held_seconds};
use super::coverage::{self, Gap, Slot};
use super::grouping::{Grouping, NamespaceLabels};
use super::prices::Prices;
use super::read::{Budgets, PeriodData, Tenant};
use super::window::Window;

/// The row for what the data does not say, as opposed to what has no budget or label.
const UNKNOWN: &str = "(unknown)";

pub struct Question<'a> {
    pub window: Window,
    pub grouping: &'a Grouping,
    /// The only one to cover.
    pub namespace: Option<&'a str>,
    /// For the time in which the plugins did not record the label.
    pub namespace_labels: &'a NamespaceLabels,
    pub prices: &'a Prices<'a>,
    pub currency: Option<&'a str>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Period {
    #[serde(flatten)]
    pub time: Window,
    pub coverage_percent: f64,
    /// `None` if there is no data for it.
    pub total: Option<Figures>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    pub window: Window,
    pub by: String,
    pub namespace: Option<String>,
    #[serde(skip)]
    pub has_prices: bool,
    pub currency: Option<String>,
    pub coverage_percent: f64,
    /// The most GPU hours first.
    pub rows: Vec<Row>,
    pub total: Figures,
    pub periods: Vec<Period>,
    pub gaps: Vec<Gap>,
    pub notes: Vec<String>,
}

fn budget_of<'a>(tenant: &Tenant, budgets: &'a Budgets) -> Option<&'a String> {
    budgets.counting.get(&(tenant.namespace.clone(), tenant.model.clone()))
}

/// For each budget, the part of its team's GPU time that was beyond the guarantee. All its tenants have that part.
fn borrowed_parts<'a>(period: &PeriodData, budgets: &'a Budgets) -> BTreeMap<&'a String, f64> {
    let mut held: BTreeMap<&String, f64> = BTreeMap::new();
    for (tenant, used) in &period.tenants {
        if let Some(budget) = budget_of(tenant, budgets) {
            *held.entry(budget).or_default() += held_seconds(used);
        }
    }
    held.retain(|_, seconds| *seconds > 0.0);
    let borrowed = |budget| budgets.borrowed_seconds.get(budget).copied().unwrap_or(0.0);
    held.into_iter().map(|(budget, seconds)| (budget, (borrowed(budget) / seconds).min(1.0))).collect()
}

impl Question<'_> {
    fn covers(&self, tenant: &Tenant) -> bool {
        self.namespace.is_none_or(|namespace| namespace == tenant.namespace)
    }

    fn row_of<'a>(&'a self, tenant: &'a Tenant, period: &'a PeriodData) -> &'a str {
        match self.grouping {
            Grouping::Namespace => &tenant.namespace,
            Grouping::Model => &tenant.model,
            Grouping::Budget => match &period.budgets {
                Some(budgets) => budget_of(tenant, budgets).map_or(NO_VALUE, String::as_str),
                None => UNKNOWN,
            },
            Grouping::Label(_) => match (&tenant.label, self.namespace_labels.get(&tenant.namespace)) {
                (Some(value), _) | (None, Some(Some(value))) => value,
                (None, Some(None)) => NO_VALUE,
                (None, None) => UNKNOWN,
            },
        }
    }

    /// What each tenant that it covers did in the period.
    fn sums<'a>(&self, period: &'a PeriodData) -> Vec<(&'a Tenant, Sums)> {
        let parts = period.budgets.as_ref().map(|budgets| (budgets, borrowed_parts(period, budgets)));
        let borrowed_part = |tenant| {
            let (budgets, parts) = parts.as_ref()?;
            Some(budget_of(tenant, budgets).and_then(|budget| parts.get(budget)).copied().unwrap_or(0.0))
        };
        let tenants = period.tenants.iter().filter(|(tenant, _)| self.covers(tenant));
        tenants
            .map(|(tenant, used)| (tenant, Sums::of(used, borrowed_part(tenant), self.prices.per_hour(&tenant.model))))
            .collect()
    }

    fn notes_on_prices(&self, models: &[&str]) -> Vec<String> {
        let mut notes = Vec::new();
        for model in models.iter().filter(|model| self.prices.are_given() && self.prices.per_hour(model).is_none()) {
            notes.push(format!("No --price is for {model}, so the rows that had one have no cost."));
        }
        for price in self.prices.unused(models) {
            notes.push(format!("--price {} is for no model in this report.", price.text));
        }
        notes
    }

    /// `unlabelled` is the use for which the plugins recorded no value of the label.
    fn note_on_label(&self, unlabelled: &Figures, total: &Figures) -> Option<String> {
        let key = self.grouping.label_key()?.as_str();
        let percent = (100.0 * unlabelled.all_hours() / total.all_hours()).round();
        if percent >= 1.0 {
            Some(format!(
                "For {percent}% of the GPU hours the label {key} was not recorded. Those go by the labels that the namespaces \
                 have now. To record the pods' own from now on, add it to the Helm value usage.labels."
            ))
        } else {
            None
        }
    }
}

impl Report {
    pub fn of(question: &Question, data: &[PeriodData]) -> Report {
        let has_prices = question.prices.are_given();
        let mut by_row: BTreeMap<&str, Sums> = BTreeMap::new();
        let mut total = Sums::default();
        let mut unlabelled = Sums::default();
        let mut models = BTreeSet::new();
        let mut periods = Vec::new();
        for period in data {
            let mut of_period = Sums::default();
            for (tenant, sums) in question.sums(period) {
                by_row.entry(question.row_of(tenant, period)).or_default().add(&sums);
                of_period.add(&sums);
                if tenant.label.is_none() {
                    unlabelled.add(&sums);
                }
                models.insert(tenant.model.as_str());
            }
            total.add(&of_period);
            periods.push(Period {
                time: period.time,
                coverage_percent: coverage::percent(&period.slots),
                total: if period.has_data() { Some(of_period.figures(has_prices)) } else { None },
            });
        }

        let mut rows: Vec<Row> = by_row
            .into_iter()
            .map(|(name, sums)| Row { name: name.into(), figures: sums.figures(has_prices) })
            .collect();
        rows.sort_by(|left, right| right.figures.all_hours().total_cmp(&left.figures.all_hours()));
        let total = total.figures(has_prices);
        let mut notes = question.notes_on_prices(&Vec::from_iter(models));
        notes.extend(question.note_on_label(&unlabelled.figures(has_prices), &total));
        let slots: Vec<Slot> = data.iter().flat_map(|period| period.slots.iter().copied()).collect();
        Report {
            window: question.window,
            by: question.grouping.to_string(),
            namespace: question.namespace.map(String::from),
            has_prices,
            currency: question.currency.map(String::from),
            coverage_percent: coverage::percent(&slots),
            rows,
            total,
            periods,
            gaps: coverage::gaps(&slots),
            notes,
        }
    }
}
