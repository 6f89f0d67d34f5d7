//! A report as a table for a terminal, and as CSV.

use super::columns;
use super::report::{Figures, Report};
use super::window::formatted;
use crate::output::{BOLD, count, paint, plain, table};

const GAPS_LISTED: usize = 5;

/// The longest gaps and the notes, as sentences.
pub fn warnings(report: &Report) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(mut text) = columns::coverage(report) {
        let mut gaps: Vec<_> = report.gaps.iter().collect();
        gaps.sort_by_key(|gap| -gap.time.seconds());
        let unlisted = gaps.split_off(gaps.len().min(GAPS_LISTED));
        gaps.sort_by_key(|gap| gap.time.since);
        text.push(':');
        for gap in gaps {
            text += &format!("\n  {gap}");
        }
        if !unlisted.is_empty() {
            text += &format!("\n  and {}, which -o json lists", count(unlisted.len(), "shorter gap"));
        }
        warnings.push(text);
    }
    warnings.extend(report.notes.iter().cloned());
    warnings
}

fn rows(report: &Report) -> String {
    if report.rows.is_empty() {
        return format!("{}\n", columns::nothing_held(report));
    }
    let columns = columns::of(report);
    let mut header = vec![report.by.to_uppercase()];
    header.extend(columns.iter().map(|column| column.title.to_uppercase()));
    let names = report.rows.iter().map(|row| plain(&row.name).replace('\n', " ")).chain([paint(BOLD, "TOTAL")]);
    let rows = names.enumerate().map(|(position, name)| {
        let cells = columns.iter().map(|column| column.cells[position].clone());
        [name].into_iter().chain(cells).collect()
    });
    table(&header.iter().map(String::as_str).collect::<Vec<_>>(), rows)
}

pub fn text(report: &Report) -> String {
    let mut text = format!("{}, {}\n{}", columns::title(report), report.window, rows(report));
    let context = columns::context(report);
    if !context.is_empty() {
        text += &format!("\n{}\n", plain(&context.join("\n")));
    }
    for warning in warnings(report) {
        text += &format!("\n{}\n", plain(&warning));
    }
    text
}

/// A spreadsheet takes a cell that starts with one of these for a formula, unless an apostrophe stands before it.
fn as_text(name: &str) -> String {
    let name = plain(name).replace('\n', " ");
    if name.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) {
        format!("'{name}")
    } else {
        name
    }
}

/// What is not known is an empty cell.
fn cells(figures: &Figures) -> [(&'static str, Option<f64>); 13] {
    [
        ("allocated_hours", Some(figures.allocated_hours)),
        ("busy_hours", Some(figures.busy_hours)),
        ("idle_hours", Some(figures.idle_hours)),
        ("unmeasured_hours", Some(figures.unmeasured_hours)),
        ("busy_percent", figures.busy_percent),
        ("borrowed_hours", figures.borrowed_hours),
        ("lent_hours", Some(figures.lent_hours)),
        ("guest_hours", Some(figures.guest_hours)),
        ("pods", Some(figures.pods as f64)),
        ("mean_wait_seconds", figures.mean_wait_seconds),
        ("longest_wait_seconds", figures.longest_wait_seconds),
        ("cost", figures.cost),
        ("idle_cost", figures.idle_cost),
    ]
}

/// It has no row for the total, so that a column can be added up.
pub fn csv(report: &Report) -> anyhow::Result<String> {
    // All but numbers are quoted, or a spreadsheet that splits at semicolons could start a cell within a name.
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    let mut header = vec![report.by.as_str()];
    header.extend(cells(&report.total).map(|(name, _)| name));
    header.extend(["currency", "since", "until", "coverage_percent"]);
    writer.write_record(header)?;
    let time = |seconds| formatted(seconds, "%Y-%m-%dT%H:%M:%SZ");
    for row in &report.rows {
        let mut record = vec![as_text(&row.name)];
        record
            .extend(cells(&row.figures).map(|(_, number)| number.map(|number| number.to_string()).unwrap_or_default()));
        record.push(as_text(report.currency.as_deref().unwrap_or_default()));
        record.extend([time(report.window.since), time(report.window.until), report.coverage_percent.to_string()]);
        writer.write_record(record)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::report::tests::{report, two_days};

    #[test]
    fn the_table_has_the_figures_and_the_gaps() {
        let text = text(&report(&two_days("web"), "namespace", &["2"], None));
        let expected = "\
GPU hours by namespace, 1970-01-01 00:00 to 1970-01-03 00:00 UTC
NAMESPACE  ALLOCATED  BUSY   IDLE   UNMEASURED  USED  BORROWED  LENT  AS GUEST  PODS  MEAN WAIT  MAX WAIT  COST   IDLE COST
web        30.00      20.00  10.00  0.00        67%   9.00      4.00  0.00      2     20s        30s       52.00  12.00
lab        10.00      0.00   0.00   10.00       -     3.00      0.00  0.00      2     20s        30s       20.00  0.00
batch      0.00       0.00   0.00   0.00        -     0.00      0.00  4.00      2     20s        30s       8.00   0.00
TOTAL      40.00      20.00  10.00  10.00       67%   12.00     4.00  4.00      6     20s        30s       80.00  12.00

Away from the gaps the cluster had 48.00 GPU hours, of which 83% were allocated.
Prices of a GPU hour: 2 for NVIDIA H100; 2 for Tesla T4.

Prometheus has data for 50% of the nodes' time. What was used in the gaps may be missing from the figures:
  1970-01-02 00:00 to 1970-01-03 00:00 UTC: no data from any node
";
        assert_eq!(anstream::adapter::strip_str(&text).to_string(), expected);
    }

    #[test]
    fn a_name_is_no_formula_and_no_escape_sequence() {
        for (name, cell) in [
            ("=HYPERLINK(\"x\",1)", "'=HYPERLINK(\"x\",1)"),
            ("+1", "'+1"),
            ("-1", "'-1"),
            ("@SUM(A1)", "'@SUM(A1)"),
            ("\t=1", "' =1"),
            ("a\r\n=1", "a  =1"),
            ("a;=1", "a;=1"),
            ("\u{1b}[2J", " [2J"),
        ] {
            let report = report(&two_days(name), "namespace", &[], None);
            let file = csv(&report).unwrap();
            let record = csv::Reader::from_reader(file.as_bytes()).records().next().unwrap().unwrap();
            assert_eq!(&record[0], cell);
            assert!(file.lines().nth(1).unwrap().starts_with('"'), "{file}");
            assert!(!text(&report).contains("\u{1b}[2J"));
        }
    }
}
