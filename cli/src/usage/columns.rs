//! The columns and the sentences that the table and the page have in common.

use super::coverage::COMPLETE_PERCENT;
use super::report::{Figures, Report};
use crate::output::age;

pub const NOT_KNOWN: &str = "-";

pub struct Column {
    pub title: &'static str,
    pub meaning: &'static str,
    /// One for each row, and then the total.
    pub cells: Vec<String>,
}

/// With a comma between thousands.
fn grouped(value: f64, places: usize) -> String {
    let mut text = format!("{value:.places$}");
    let mut position = text.find('.').unwrap_or(text.len());
    while position > 3 {
        position -= 3;
        text.insert(position, ',');
    }
    text
}

/// With as many places as tell the rows apart, where all of them add up to `total`.
pub fn number(value: f64, total: f64) -> String {
    let places = match total {
        ..1.0 => 3,
        ..100.0 => 2,
        ..1000.0 => 1,
        _ => 0,
    };
    grouped(value, places)
}

/// In whole units, if the report's total is large.
pub fn money(amount: f64, total: &Figures) -> String {
    grouped(amount, if total.cost >= Some(10_000.0) { 0 } else { 2 })
}

pub fn title(report: &Report) -> String {
    let scope = report.namespace.as_ref().map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
    format!("GPU hours{scope} by {}", report.by)
}

/// Sentences on the cluster's capacity and on the prices.
pub fn context(report: &Report) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some(capacity) = &report.capacity {
        let percent = (100.0 * capacity.allocated_hours / capacity.hours).min(100.0);
        let when = if capacity.measured_seconds < report.window.seconds() { "Away from the gaps the" } else { "The" };
        let hours = number(capacity.hours, capacity.hours);
        let bound = if capacity.coverage_percent < COMPLETE_PERCENT { "at least " } else { "" };
        sentences.push(format!("{when} cluster had {hours} GPU hours, of which {bound}{percent:.0}% were allocated."));
    } else if report.namespace.is_none() && !report.gaps.is_empty() {
        sentences.push("There are too many gaps to say what part of the cluster was allocated.".into());
    }
    if !report.prices.is_empty() {
        let currency = report.currency.as_ref().map(|currency| format!(", in {currency}")).unwrap_or_default();
        let prices: Vec<String> = report.prices.iter().map(|(model, price)| format!("{price} for {model}")).collect();
        sentences.push(format!("Prices of a GPU hour{currency}: {}.", prices.join("; ")));
    }
    sentences
}

pub fn nothing_held(report: &Report) -> &'static str {
    match report.namespace {
        Some(_) => "No pod of that namespace held a GPU in the time that has data. Is its name right?",
        None => "No pod held a GPU in the time that has data.",
    }
}

/// What the gaps mean for the figures, if there are any.
pub fn coverage(report: &Report) -> Option<String> {
    if report.gaps.is_empty() {
        return None;
    }
    if report.coverage_percent == 100.0 {
        return Some("Prometheus lacks data from the controller at times, so the borrowed hours may be too low".into());
    }
    Some(format!(
        "Prometheus has data for {}% of the nodes' time. What was used in the gaps may be missing from the figures",
        report.coverage_percent
    ))
}

/// A column that would be empty in most clusters is left out if it is.
pub fn of(report: &Report) -> Vec<Column> {
    let total = &report.total;
    let hours = |hours: f64| Some(number(hours, total.all_hours()));
    let time = |seconds: f64| age(seconds.round() as u64);
    let mut columns = Vec::new();
    let mut add = |title, meaning, cell: &dyn Fn(&Figures) -> Option<String>| {
        let rows = report.rows.iter().map(|row| &row.figures).chain([total]);
        columns.push(Column { title, meaning, cells: rows.map(|row| cell(row).unwrap_or(NOT_KNOWN.into())).collect() });
    };
    add("Allocated", "GPU hours that pods held. A part of a GPU counts by its size.", &|row| {
        hours(row.allocated_hours)
    });
    add("Busy", "Allocated hours in which the pod kept its GPU working.", &|row| hours(row.busy_hours));
    add("Idle", "Allocated hours in which it did not.", &|row| hours(row.idle_hours));
    if total.unmeasured_hours > 0.0 {
        let meaning = "Allocated hours whose use is not known, as for virtual machines.";
        add("Unmeasured", meaning, &|row| hours(row.unmeasured_hours));
    }
    add("Used", "The busy part of the busy and idle hours.", &|row| Some(format!("{:.0}%", row.busy_percent?)));
    add("Borrowed", "Allocated hours beyond what the team's budget guarantees.", &|row| hours(row.borrowed_hours?));
    add("Lent", "Idle hours in which the pod was suspended and another pod had its GPU.", &|row| hours(row.lent_hours));
    if total.guest_hours > 0.0 {
        add("As guest", "Hours on GPUs that others had lent, on top of the allocated ones.", &|row| {
            hours(row.guest_hours)
        });
    }
    add("Pods", "Pods that got their GPUs.", &|row| Some(grouped(row.pods as f64, 0)));
    add("Mean wait", "Their mean time from creation to a node.", &|row| row.mean_wait_seconds.map(time));
    add("Max wait", "The longest such time.", &|row| row.longest_wait_seconds.map(time));
    if report.has_prices {
        add("Cost", "The hours at the given prices. A lent hour is the guest's cost.", &|row| {
            Some(money(row.cost?, total))
        });
        add("Idle cost", "The part of the cost that paid for idle hours.", &|row| Some(money(row.idle_cost?, total)));
    }
    columns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_numbers_are_grouped_and_small_ones_keep_their_places() {
        assert_eq!(
            [number(1_234_567.8, 2e6), number(999.6, 2e6), number(0.0167, 0.5)],
            ["1,234,568", "1,000", "0.017"]
        );
        assert_eq!(grouped(103_451.326, 2), "103,451.33");
    }
}
