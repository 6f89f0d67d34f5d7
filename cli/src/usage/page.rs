//! A report as one HTML page. It has no script and loads nothing, and `maud` escapes all text in it.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tessera_api::accounting::{NO_VALUE, TOO_MANY_VALUES};

use super::columns::{self, NOT_KNOWN, money, number};
use super::coverage::COMPLETE_PERCENT;
use super::report::{Figures, Period, Report, UNKNOWN};
use super::window::{DAY, HOUR, formatted};

const STYLE: &str = include_str!("page.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
const ROWS_CHARTED: usize = 12;
const SPECIAL_ROWS: [(&str, &str); 3] = [
    (NO_VALUE, "What is in no budget, or lacks the label."),
    (TOO_MANY_VALUES, "What ran on a node that had seen too many values of the label to keep them apart."),
    (UNKNOWN, "What the data does not assign."),
];

/// One colour of a bar.
struct Segment {
    class: &'static str,
    label: &'static str,
    hours: f64,
}

/// Together they are the allocated hours.
fn allocated_segments(figures: &Figures) -> Vec<Segment> {
    vec![
        Segment { class: "busy", label: "Busy", hours: figures.busy_hours },
        Segment { class: "lent", label: "Idle, and lent", hours: figures.lent_hours },
        Segment { class: "idle", label: "Idle", hours: figures.idle_hours - figures.lent_hours },
        Segment { class: "unmeasured", label: "Unmeasured", hours: figures.unmeasured_hours },
    ]
}

fn all_segments(figures: &Figures) -> Vec<Segment> {
    let mut segments = allocated_segments(figures);
    segments.push(Segment { class: "guest", label: "As a guest", hours: figures.guest_hours });
    segments
}

/// `side` is `width` or `height`, and `most` hours fill it.
fn bar(segments: &[Segment], side: &str, most: f64) -> Markup {
    html! {
        @for segment in segments.iter().filter(|segment| segment.hours > 0.0) {
            span class=(segment.class) style=(format!("{side}:{:.2}%", 100.0 * segment.hours / most)) {}
        }
    }
}

fn in_words(segments: &[Segment], total: f64) -> String {
    let used = segments.iter().filter(|segment| segment.hours > 0.0);
    let parts: Vec<String> =
        used.map(|segment| format!("{}: {} h", segment.label, number(segment.hours, total))).collect();
    if parts.is_empty() { "Nothing was held".into() } else { parts.join("; ") }
}

fn legend(segments: &[Segment], has_gaps: bool) -> Markup {
    html! {
        ul.legend {
            @for segment in segments.iter().filter(|segment| segment.hours > 0.0) {
                li { span class=(segment.class) {} (segment.label) }
            }
            @if has_gaps {
                li { span.gap {} "Data is missing" }
            }
        }
    }
}

fn headline(report: &Report) -> Markup {
    let total = &report.total;
    let hours = |hours| number(hours, total.all_hours());
    let currency = report.currency.as_deref().unwrap_or_default();
    let used = if total.unmeasured_hours > 0.0 { "Of the measured, used" } else { "Of those, used" };
    html! {
        dl.headline {
            div { dt { "GPU hours allocated" } dd { (hours(total.allocated_hours)) } }
            div { dt { (used) } dd { (total.busy_percent.map_or(NOT_KNOWN.into(), |percent| format!("{percent:.0}%"))) } }
            div { dt { "GPU hours idle" } dd { (hours(total.idle_hours)) } }
            div { dt { "Of those, lent" } dd { (hours(total.lent_hours)) } }
            @if let (Some(cost), Some(idle_cost)) = (total.cost, total.idle_cost) {
                div { dt { "Cost " (currency) } dd { (money(cost, total)) } }
                div { dt { "Of that, idle" } dd { (money(idle_cost, total)) } }
            }
        }
    }
}

fn period_bar(period: &Period, most: f64) -> Markup {
    let what = match &period.total {
        Some(total) => format!("{}. Data for {}%", in_words(&allocated_segments(total), most), period.coverage_percent),
        None => "No data".into(),
    };
    html! {
        div.period.gap[period.coverage_percent < COMPLETE_PERCENT] title=(format!("{}. {what}", period.time)) {
            @if let Some(total) = &period.total {
                (bar(&allocated_segments(total), "height", most))
            }
        }
    }
}

/// The least round number that is not below `hours`, for the top of a chart.
fn round_above(hours: f64) -> f64 {
    let unit = 10f64.powf(hours.max(0.01).log10().floor()) / 5.0;
    (hours / unit).ceil().max(1.0) * unit
}

fn over_time(report: &Report) -> Markup {
    let (heading, pattern) = match report.window.period_seconds() {
        DAY => ("GPU hours on each day", "%b %-d"),
        HOUR => ("GPU hours in each hour", "%b %-d %H:%M"),
        _ => ("GPU hours in each five minutes", "%H:%M"),
    };
    let periods = &report.periods;
    let most = periods.iter().flat_map(|period| &period.total).map(|total| total.allocated_hours).fold(0.0, f64::max);
    let most = round_above(most);
    let marked = [periods.first(), periods.get(periods.len() / 2), periods.last()];
    html! {
        h2 { (heading) }
        (legend(&allocated_segments(&report.total), periods.iter().any(|period| period.coverage_percent < COMPLETE_PERCENT)))
        div.chart role="img" aria-label=(heading) {
            div.scale { span { (number(most, most)) } span { (number(most / 2.0, most)) } span { "0" } }
            div.periods { @for period in periods { (period_bar(period, most)) } }
            div.times { @for period in marked.into_iter().flatten() { span { (formatted(period.time.since, pattern)) } } }
        }
    }
}

fn by_row(report: &Report) -> Markup {
    let total = report.total.all_hours();
    let most = report.rows.first().map_or(0.0, |row| row.figures.all_hours());
    html! {
        h2 {
            "Who held the most"
            @if report.rows.len() > ROWS_CHARTED { ": " (ROWS_CHARTED) " of " (report.rows.len()) }
        }
        (legend(&all_segments(&report.total), false))
        div.rows {
            @for row in report.rows.iter().take(ROWS_CHARTED) {
                @let segments = all_segments(&row.figures);
                bdi.name { (row.name) }
                div.bar title=(in_words(&segments, total)) { (bar(&segments, "width", most)) }
                span.hours { (number(row.figures.all_hours(), total)) }
            }
        }
    }
}

fn table(report: &Report) -> Markup {
    let columns = columns::of(report);
    let cells = |position: usize| html! { @for column in &columns { td { (column.cells[position]) } } };
    html! {
        h2 { "All figures" }
        div.scroll tabindex="0" {
            table {
                thead { tr { th scope="col" { (report.by) } @for column in &columns { th scope="col" { (column.title) } } } }
                tbody {
                    @for (position, row) in report.rows.iter().enumerate() {
                        tr { th scope="row" { bdi { (row.name) } } (cells(position)) }
                    }
                }
                tfoot { tr { th scope="row" { "Total" } (cells(report.rows.len())) } }
            }
        }
        dl.terms {
            @for column in &columns { dt { (column.title) } dd { (column.meaning) } }
            @for (name, meaning) in SPECIAL_ROWS {
                @if report.rows.iter().any(|row| row.name == name) { dt { (name) } dd { (meaning) } }
            }
            dt { (NOT_KNOWN) } dd { "Not known." }
        }
    }
}

fn warnings(report: &Report) -> Markup {
    html! {
        @if let Some(coverage) = columns::coverage(report) {
            details.warning {
                summary { (coverage) "." }
                ul { @for gap in &report.gaps { li { (gap.to_string()) } } }
            }
        }
        @for note in &report.notes { p.warning { (note) } }
    }
}

pub fn html(report: &Report) -> String {
    let title = columns::title(report);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (title) }
                p.window { (report.window.to_string()) }
                (warnings(report))
                (headline(report))
                @for sentence in columns::context(report) { p.context { (sentence) } }
                (over_time(report))
                @if report.rows.is_empty() {
                    p { (columns::nothing_held(report)) }
                } @else {
                    (by_row(report))
                    (table(report))
                }
                p.window { "Made by kubectl gpu usage, from " (report.source) "." }
            }
        }
    };
    page.into_string() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::report::tests::{report, two_days};

    #[test]
    fn names_stay_text_and_a_day_without_data_has_no_bar() {
        let markup = "\"><script>alert(1)</script>";
        let mut report = report(&two_days(markup), "namespace", &["2"], None);
        report.currency = Some(markup.into());
        report.notes.push(markup.into());
        let page = html(&report);
        assert!(!page.contains("<script") && !page.contains("://"), "{page}");
        assert_eq!(page.matches("&quot;&gt;&lt;script&gt;alert(1)").count(), 5);
        assert!(
            page.contains(r#"class="period gap" title="1970-01-02 00:00 to 1970-01-03 00:00 UTC. No data"></div>"#),
            "{page}"
        );
    }
}
