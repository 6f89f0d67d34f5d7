//! The counters and histograms that outlive a scrape. Gauges are worked out anew by the task `serve_metrics`.

use tessera_runtime::metrics::{Counter, Histogram, Histograms, Labels, seconds};

pub struct Metrics {
    pub calls: Histograms,
    pub overruns: Counter,
    /// How long owners have waited for their GPUs.
    pub returns: Histogram,
    pub guests_ended: Counter,
}

impl Default for Metrics {
    /// Every series exists from the start, so that a rate sees the first failure.
    fn default() -> Metrics {
        let calls = Histograms::new_with_constructor(seconds);
        for call in ["prepare", "unprepare"] {
            for failed in [false, true] {
                drop(calls.get_or_create(&call_labels(call, failed)));
            }
        }
        Metrics { calls, overruns: Counter::default(), returns: seconds(), guests_ended: Counter::default() }
    }
}

pub fn call_labels(call: &str, failed: bool) -> Labels {
    vec![("call", call.into()), ("result", if failed { "error" } else { "ok" }.into())]
}
