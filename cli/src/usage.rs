//! `kubectl gpu usage`: who held which GPUs over some time, and how much of that they used.
//!
//! The plugins count, and Prometheus keeps their counters. The `window` is cut into periods of at most a day, so that no
//! query is large. `read` asks `prometheus` the `queries` for each period, `coverage` finds where data is missing, and
//! `report` adds it all up. `table` and `page` show the report.

mod columns;
mod coverage;
mod grouping;
mod page;
mod prices;
mod prometheus;
mod queries;
mod read;
mod report;
mod table;
mod window;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use tessera_api::accounting::LabelKey;

use self::grouping::{Grouping, NamespaceLabels};
use self::prices::{Price, Prices};
use self::queries::{Matcher, Queries};
use self::report::{Question, Report};
use self::window::{Moment, Window};
use crate::cluster::{Connection, list};
use crate::output::{self, print, warn};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(aliases = ["text", "wide"])]
    Table,
    Csv,
    Json,
    Yaml,
    /// One page with charts, which needs no network
    Html,
}

#[derive(Args)]
#[command(after_help = "It covers all namespaces, unless one is named with -n. Dates and times are in UTC.")]
pub struct Arguments {
    /// Where the report starts: a time ago such as 30d or 12h, a date such as 2026-12-01, or an RFC 3339 time
    #[arg(long, value_name = "TIME", default_value = "30d")]
    since: Moment,
    /// Where it ends, if not now. A date stands for the start of that day
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
    /// What each row stands for: namespace, budget, model or label:KEY
    #[arg(long, value_name = "GROUP", default_value = "namespace")]
    by: Grouping,
    /// The price of one GPU hour: 2.50 for every model, or h100=3.20 for those with that word in their name. May be repeated
    #[arg(long = "price", value_name = "[MODEL=]AMOUNT")]
    prices: Vec<Price>,
    /// What the prices are in, such as USD
    #[arg(long, value_name = "NAME", requires = "prices")]
    currency: Option<String>,
    /// How to print the answer
    #[arg(short = 'o', long = "output", value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    #[command(flatten)]
    prometheus: prometheus::Flags,
    /// Read only the series with this label, where one Prometheus has several clusters. May be repeated
    #[arg(long = "match", value_name = "LABEL=VALUE", help_heading = "Prometheus")]
    matchers: Vec<Matcher>,
}

impl Arguments {
    /// What `--by` can be completed to.
    pub const GROUPINGS: [&str; 4] = grouping::FORMS;
}

async fn namespace_labels(connection: &Connection, key: &LabelKey) -> anyhow::Result<NamespaceLabels> {
    let cluster = connection.open().await?;
    let with_value = |namespace: Namespace| Some((namespace.name_any(), namespace.labels().get(key.as_str()).cloned()));
    Ok(list(&cluster.all(), ListParams::default(), with_value).await?.into_iter().collect())
}

fn show(report: &Report, format: Format) -> anyhow::Result<()> {
    match format {
        Format::Table => print(&table::text(report)),
        Format::Json => output::Format::Json.show(report, |_| String::new()),
        Format::Yaml => output::Format::Yaml.show(report, |_| String::new()),
        Format::Html => print(&page::html(report)),
        Format::Csv => {
            for warning in table::warnings(report) {
                warn(&warning);
            }
            print(&table::csv(report)?)
        }
    }
}

pub async fn run(connection: &Connection, arguments: &Arguments) -> anyhow::Result<()> {
    let window = Window::between(arguments.since, arguments.until, Timestamp::now())?;
    let prices = Prices::of(&arguments.prices)?;
    let namespace = connection.named_namespace()?;
    let prometheus = arguments.prometheus.connect(connection).await?;
    let queries = Queries::new(&arguments.matchers, arguments.by.label_key(), window);
    let periods = read::periods(&prometheus, &queries, window).await?;
    let mut source = prometheus.name();
    for matcher in &arguments.matchers {
        source += &format!(", where {matcher}");
    }
    ensure!(
        periods.iter().any(read::PeriodData::has_nodes),
        "there is nothing from Tessera's plugins for {window} in {source}. Have it scrape them, as docs/metrics.md describes. \
         Plugins count from version 0.2.0 on"
    );

    let mut labels = NamespaceLabels::new();
    let mut warnings: Vec<String> = periods.iter().flat_map(|period| period.warnings.clone()).collect();
    if let Some(key) = arguments.by.label_key()
        && periods.iter().any(read::PeriodData::lacks_label)
    {
        match namespace_labels(connection, key).await.context("The namespaces' labels could not be read") {
            Ok(read) => labels = read,
            Err(error) => warnings.push(format!("{error:#}")),
        }
    }
    let question = Question {
        window,
        source: &source,
        grouping: &arguments.by,
        namespace,
        namespace_labels: &labels,
        prices: &prices,
        currency: arguments.currency.as_deref(),
    };
    let mut report = Report::of(&question, &periods);
    warnings.sort();
    warnings.dedup();
    report.notes.extend(warnings.into_iter().map(|warning| format!("{warning}.")));
    show(&report, arguments.format)
}
