//! Adds the periods up to a report. Nothing here does I/O.

mod borrowed;
mod capacity;
mod figures;
#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tessera_api::accounting::NO_VALUE;

use self::borrowed::Unreported;
use self::capacity::Capacity;
pub use self::figures::Figures;
use self::figures::Sums;
use super::coverage::{self, Gap, Slot};
use super::grouping::{Grouping, NamespaceLabels};
use super::prices::Prices;
use super::read::{PeriodData, Tenant};
use super::window::Window;

/// The row for what the data does not say, as opposed to what has no budget or label.
pub const UNKNOWN: &str = "(unknown)";

pub struct Question<'a> {
    pub window: Window,
    /// Where the data is from, in words.
    pub source: &'a str,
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
    pub source: String,
    pub by: String,
    pub namespace: Option<String>,
    #[serde(skip)]
    pub has_prices: bool,
    pub currency: Option<String>,
    /// The price of one GPU hour that each model got.
    pub prices: BTreeMap<String, f64>,
    pub coverage_percent: f64,
    /// `None` in a report on one namespace, and if outages leave no period to measure it in.
    pub capacity: Option<Capacity>,
    /// The most GPU hours first.
    pub rows: Vec<Row>,
    pub total: Figures,
    pub periods: Vec<Period>,
    pub gaps: Vec<Gap>,
    pub notes: Vec<String>,
}

impl Question<'_> {
    fn covers(&self, tenant: &Tenant) -> bool {
        self.namespace.is_none_or(|namespace| namespace == tenant.namespace)
    }

    fn price_of(&self, model: &str) -> Option<f64> {
        self.prices.of_model(model).map(|price| price.per_hour)
    }

    fn row_of<'a>(&'a self, tenant: &'a Tenant, period: &'a PeriodData) -> &'a str {
        match self.grouping {
            Grouping::Namespace => &tenant.namespace,
            Grouping::Model => &tenant.model,
            Grouping::Budget => match &period.budgets {
                Some(budgets) => budgets.of(tenant).map_or(NO_VALUE, String::as_str),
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
    fn sums<'a>(&self, period: &'a PeriodData, unreported: &mut Unreported) -> Vec<(&'a Tenant, Sums)> {
        let parts = period.budgets.as_ref().map(|budgets| (budgets, unreported.parts(period, budgets)));
        let borrowed_part = |tenant| {
            let (budgets, parts) = parts.as_ref()?;
            Some(budgets.of(tenant).and_then(|budget| parts.get(budget)).copied().unwrap_or(0.0))
        };
        let tenants = period.tenants.iter().filter(|(tenant, _)| self.covers(tenant));
        tenants
            .map(|(tenant, used)| (tenant, Sums::of(used, borrowed_part(tenant), self.price_of(&tenant.model))))
            .collect()
    }

    fn notes_on_prices(&self, models: &[&str]) -> Vec<String> {
        let mut notes = Vec::new();
        for model in models.iter().filter(|model| self.prices.are_given() && self.price_of(model).is_none()) {
            notes.push(format!("No --price is for {model}, so the rows that had one have no cost."));
        }
        for price in self.prices.unused(models) {
            notes.push(format!("--price {} is used for no model in this report.", price.text));
        }
        notes
    }

    /// `unlabelled` is the use for which the plugins recorded no value of the label.
    fn note_on_label(&self, unlabelled: &Figures, total: &Figures) -> Option<String> {
        let key = self.grouping.label_key()?.as_str();
        let percent = (100.0 * unlabelled.all_hours() / total.all_hours()).round();
        if percent.is_nan() || percent < 1.0 {
            return None;
        }
        let instead = if self.namespace_labels.is_empty() {
            ""
        } else {
            " Those go by the labels that the namespaces have now, in the cluster of the kubeconfig."
        };
        Some(format!(
            "For {percent}% of the GPU hours the label {key} was not recorded.{instead} To record it from now on, add it to \
             the Helm value usage.labels."
        ))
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
        let mut unreported = Unreported::default();
        for period in data {
            let mut of_period = Sums::default();
            for (tenant, sums) in question.sums(period, &mut unreported) {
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
        let models = Vec::from_iter(models);
        let mut notes = question.notes_on_prices(&models);
        notes.extend(question.note_on_label(&unlabelled.figures(has_prices), &total));
        let slots: Vec<Slot> = data.iter().flat_map(|period| period.slots.iter().copied()).collect();
        let gaps = coverage::gaps(&slots);
        Report {
            window: question.window,
            source: question.source.into(),
            by: question.grouping.to_string(),
            namespace: question.namespace.map(String::from),
            has_prices,
            currency: question.currency.map(String::from),
            prices: models.iter().filter_map(|model| Some((model.to_string(), question.price_of(model)?))).collect(),
            coverage_percent: coverage::percent(&slots),
            capacity: if question.namespace.is_none() { Capacity::of(data) } else { None },
            rows,
            total,
            periods,
            gaps,
            notes,
        }
    }
}
