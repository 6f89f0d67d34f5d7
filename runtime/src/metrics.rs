//! The metrics endpoint.
//!
//! Each scrape gets a new registry. Gauges are worked out from the program's state at that moment, so a series ends
//! with the pod or node that it is about. Counters and histograms live on, and have labels from closed sets only.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Context;
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::ConstCounter;
pub use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
pub use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::histogram::exponential_buckets;
pub use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

/// The port on which both programs serve metrics, unless told otherwise.
pub const PORT: u16 = 9400;

/// The labels of one series.
pub type Labels = Vec<(&'static str, String)>;
/// The labels and the value of one series.
pub type Series = (Vec<(String, String)>, f64);
/// A histogram for each set of labels.
pub type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// A histogram of seconds, from a millisecond to over an hour.
pub fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 3.0, 15))
}

/// Adds a gauge with these series.
pub fn gauge(registry: &mut Registry, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
    let with_owned_names = |labels: Labels| labels.into_iter().map(|(name, value)| (name.into(), value)).collect();
    gauges(registry, name, help, series.into_iter().map(|(labels, value)| (with_owned_names(labels), value)));
}

/// As [`gauge`], where the names of the labels come from the settings.
pub fn gauges(registry: &mut Registry, name: &str, help: &str, series: impl IntoIterator<Item = Series>) {
    let family = Family::<_, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in series {
        family.get_or_create(&labels).inc_by(value);
    }
    registry.register(name, help, family);
}

/// Adds a counter with these series, whose totals are kept elsewhere.
pub fn counters(registry: &mut Registry, name: &str, help: &str, series: impl IntoIterator<Item = Series>) {
    let family = Family::<_, Counter<f64, AtomicU64>>::default();
    for (labels, total) in series {
        family.get_or_create(&labels).inc_by(total);
    }
    registry.register(name, help, family);
}

/// Adds a counter whose total is kept elsewhere.
pub fn counter(registry: &mut Registry, name: &str, help: &str, total: f64) {
    registry.register(name, help, ConstCounter::new(total));
}

/// What `fill` registers, as a scrape gets it.
pub fn text(fill: impl FnOnce(&mut Registry)) -> String {
    let mut registry = Registry::with_prefix("tessera");
    let mut text = String::new();
    fill(&mut registry);
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}

/// Listens on `port` in the address family of the pod.
pub async fn listen(address: IpAddr, port: u16) -> anyhow::Result<TcpListener> {
    let any = if address.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    TcpListener::bind((any, port)).await.with_context(|| format!("listening on port {port}"))
}

/// Serves `/metrics`, beside the routes of `others`.
pub async fn serve(
    listener: TcpListener,
    others: Router,
    fill: impl Fn(&mut Registry) + Send + Sync + 'static,
) -> anyhow::Result<()> {
    Ok(axum::serve(listener, routes(others, fill)).await?)
}

/// The routes of `others`, and `/metrics`.
pub fn routes(others: Router, fill: impl Fn(&mut Registry) + Send + Sync + 'static) -> Router {
    let fill = Arc::new(fill);
    let scrape = move || async move {
        ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text(&*fill))
    };
    others.route("/metrics", get(scrape))
}
