use tessera_api::accounting::State;

use super::*;
use crate::usage::columns::context;
use crate::usage::prices::Price;
use crate::usage::read::{Budgets, Use};
use crate::usage::window::{DAY, HOUR, MINUTE};

fn used(namespace: &str, model: &str, label: Option<&str>, hours: &[(State, f64)]) -> (Tenant, Use) {
    let tenant = Tenant { namespace: namespace.into(), model: model.into(), label: label.map(String::from) };
    let gpu_seconds = hours.iter().map(|(state, hours)| (*state, hours * HOUR as f64)).collect();
    (tenant, Use { gpu_seconds, pods: 2.0, wait_seconds: 40.0, longest_wait_seconds: 30.0 })
}

/// A day with no tenants is one without data.
fn day(number: i64, tenants: &[(Tenant, Use)], budgets: Option<Budgets>) -> PeriodData {
    let time = Window { since: number * DAY, until: (number + 1) * DAY };
    let slot = Slot { time, scraped_nodes: tenants.len() as u32, missing_nodes: 0, has_controller: budgets.is_some() };
    PeriodData {
        time,
        slots: vec![slot],
        tenants: tenants.iter().cloned().collect(),
        budgets,
        capacity_seconds: if tenants.is_empty() { 0.0 } else { 2.0 * DAY as f64 },
        warnings: Vec::new(),
    }
}

/// On the first day `first` and `lab` are one team, which borrows 12 hours, and `batch` is a guest. The second has no data.
pub fn two_days(first: &str) -> Vec<PeriodData> {
    let tenants = [
        used(first, "NVIDIA H100", Some("vision"), &[(State::Busy, 20.0), (State::Idle, 6.0), (State::Lent, 4.0)]),
        used("lab", "Tesla T4", None, &[(State::Unmeasured, 10.0)]),
        used("batch", "NVIDIA H100", None, &[(State::Guest, 4.0)]),
    ];
    let in_team = |(tenant, _): &(Tenant, Use)| ((tenant.namespace.clone(), tenant.model.clone()), "research".into());
    let budgets = Budgets {
        counting: tenants[..2].iter().map(in_team).collect(),
        borrowed_seconds: [("research".into(), 12.0 * HOUR as f64)].into(),
    };
    vec![day(0, &tenants, Some(budgets)), day(1, &[], None)]
}

pub fn report(data: &[PeriodData], by: &str, prices: &[&str], namespace: Option<&str>) -> Report {
    let prices: Vec<Price> = prices.iter().map(|price| price.parse().unwrap()).collect();
    let question = Question {
        window: Window { since: 0, until: data.len() as i64 * DAY },
        source: "the Prometheus at monitoring/prometheus:9090",
        grouping: &by.parse().unwrap(),
        namespace,
        namespace_labels: &[("lab".into(), Some("speech".into()))].into(),
        prices: &Prices::of(&prices).unwrap(),
        currency: None,
    };
    Report::of(&question, data)
}

fn column<T>(report: &Report, figure: impl Fn(&Figures) -> T) -> Vec<(&str, T)> {
    report.rows.iter().map(|row| (row.name.as_str(), figure(&row.figures))).collect()
}

#[test]
fn a_lent_hour_is_paid_once_and_by_the_guest() {
    let report = report(&two_days("web"), "namespace", &["h100=3", "1"], None);
    assert_eq!(column(&report, |row| row.allocated_hours), [("web", 30.0), ("lab", 10.0), ("batch", 0.0)]);
    assert_eq!(column(&report, |row| row.cost), [("web", Some(78.0)), ("lab", Some(10.0)), ("batch", Some(12.0))]);
    assert_eq!(report.total.idle_hours, 10.0);
    assert_eq!(report.total.idle_cost, Some(18.0));
    assert_eq!(report.total.busy_percent, Some(66.7));
    assert_eq!(report.total.mean_wait_seconds, Some(20.0));
}

#[test]
fn what_a_team_borrowed_is_shared_out_by_what_each_held() {
    let data = two_days("web");
    let borrowed = |figures: &Figures| figures.borrowed_hours.unwrap();
    assert_eq!(column(&report(&data, "namespace", &[], None), borrowed), [("web", 9.0), ("lab", 3.0), ("batch", 0.0)]);
    assert_eq!(column(&report(&data, "budget", &[], None), borrowed), [("research", 12.0), ("(none)", 0.0)]);
    assert_eq!(column(&report(&data, "model", &[], Some("lab")), borrowed), [("Tesla T4", 3.0)]);
}

#[test]
fn only_what_was_borrowed_in_the_last_hour_of_a_gap_is_left_to_the_next_day() {
    let mut data = two_days("web");
    data[1] = two_days("web").remove(0);
    data[0].tenants.clear();
    let scraped = data[0].slots[0];
    let missed = Slot { scraped_nodes: 0, missing_nodes: 3, ..scraped };
    for (gap_seconds, hours) in [(30 * MINUTE, 24.0), (DAY, 12.5)] {
        let gap = Window { since: DAY - gap_seconds, until: DAY };
        data[0].slots =
            vec![Slot { time: Window { since: 0, until: gap.since }, ..scraped }, Slot { time: gap, ..missed }];
        assert_eq!(report(&data, "budget", &[], None).total.borrowed_hours, Some(hours));
    }
}

/// Periods of five minutes in which a team borrows one GPU. Its node reports so many minutes in each.
fn borrowing(reported_minutes: &[f64]) -> Vec<PeriodData> {
    let period = |(number, minutes): (usize, &f64)| {
        let tenants = [used("web", "Tesla T4", None, &[(State::Busy, minutes / 60.0)])];
        let budgets = Budgets {
            counting: [(("web".into(), "Tesla T4".into()), "research".into())].into(),
            borrowed_seconds: [("research".into(), 5.0 * MINUTE as f64)].into(),
        };
        let since = number as i64 * 5 * MINUTE;
        PeriodData { time: Window { since, until: since + 5 * MINUTE }, ..day(0, &tenants, Some(budgets)) }
    };
    reported_minutes.iter().enumerate().map(period).collect()
}

#[test]
fn borrowed_time_waits_through_several_periods_but_no_longer_than_the_nodes_count() {
    let borrowed = |minutes: &[f64]| report(&borrowing(minutes), "budget", &[], None).total.borrowed_hours;
    assert_eq!(borrowed(&[5.0, 0.0, 0.0, 0.0, 0.0, 25.0]), Some(0.5));
    let after_two_hours = [[0.0; 24].as_slice(), &[600.0]].concat();
    assert_eq!(borrowed(&after_two_hours), Some(figures::rounded(65.0 / 60.0, 6)));
}

#[test]
fn the_allocated_part_of_the_cluster_leaves_out_what_the_nodes_counted_through_a_gap() {
    let tenants = [used("web", "Tesla T4", None, &[(State::Busy, 24.0)])];
    let mut data = Vec::from_iter((0..4).map(|number| day(number, &tenants, Some(Budgets::default()))));
    data[1].slots[0].scraped_nodes = 0;
    data[1].slots[0].has_controller = false;
    data[1].capacity_seconds /= 2.0;
    data[2].tenants = [used("web", "Tesla T4", None, &[(State::Busy, 25.0)])].into();
    let expected = Capacity { measured_seconds: 2 * DAY, hours: 96.0, allocated_hours: 48.0, coverage_percent: 100.0 };
    assert_eq!(report(&data, "namespace", &[], None).capacity, Some(expected));
}

#[test]
fn the_allocated_part_waits_up_to_an_hour_for_the_last_node_to_come_back_from_an_outage() {
    let measured_periods = |scraped_of_two: &[u32]| {
        let mut data = borrowing(&vec![5.0; scraped_of_two.len()]);
        for (period, &scraped_nodes) in data.iter_mut().zip(scraped_of_two) {
            period.slots =
                vec![Slot { time: period.time, scraped_nodes, missing_nodes: 2 - scraped_nodes, has_controller: true }];
        }
        Capacity::of(&data).unwrap().measured_seconds / (5 * MINUTE)
    };
    assert_eq!(measured_periods(&[2, 0, 1, 1, 2, 2]), 2);
    assert_eq!(measured_periods(&[[0].as_slice(), &[1; 15]].concat()), 3);
}

#[test]
fn a_node_that_stays_down_makes_the_allocated_part_a_lower_bound() {
    let tenants = [used("web", "Tesla T4", None, &[(State::Busy, 12.0)])];
    let mut data = Vec::from_iter((0..2).map(|number| day(number, &tenants, Some(Budgets::default()))));
    let sentences = |data: &[PeriodData]| context(&report(data, "namespace", &[], None));
    assert_eq!(sentences(&data), ["The cluster had 96.00 GPU hours, of which 25% were allocated."]);
    for period in &mut data {
        period.slots[0].missing_nodes = 1;
    }
    assert_eq!(sentences(&data), ["The cluster had 96.00 GPU hours, of which at least 25% were allocated."]);
    data[0].slots[0].scraped_nodes = 0;
    assert_eq!(sentences(&data), ["There are too many gaps to say what part of the cluster was allocated."]);
}

#[test]
fn what_is_not_known_is_not_zero() {
    let mut data = two_days("web");
    data[0].budgets = None;
    data[0].slots[0].has_controller = false;
    let report = report(&data, "budget", &["h100=3", "a100=2"], None);
    assert_eq!(column(&report, |row| (row.borrowed_hours, row.cost)), [("(unknown)", (None, None))]);
    assert_eq!(report.periods[1].total, None);
    assert_eq!(report.capacity, None);
    assert_eq!(report.coverage_percent, 50.0);
    assert!(report.notes[0].contains("Tesla T4") && report.notes[1].contains("a100=2"), "{:?}", report.notes);
}

#[test]
fn a_label_that_was_not_recorded_is_taken_from_the_namespace() {
    let report = report(&two_days("web"), "label:team", &[], None);
    assert_eq!(column(&report, Figures::all_hours), [("vision", 30.0), ("speech", 10.0), ("(unknown)", 4.0)]);
    assert!(report.notes[0].starts_with("For 32% of the GPU hours the label team"), "{:?}", report.notes);
}
