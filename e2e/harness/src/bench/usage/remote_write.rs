//! Writes samples into a Prometheus by its remote-write protocol, version 1.

use anyhow::{Result, ensure};
use kube::client::Body;
use prost::Message;

use crate::cluster::Api;

#[derive(Clone, Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Clone, Message)]
struct Sample {
    #[prost(double, tag = "1")]
    value: f64,
    #[prost(int64, tag = "2")]
    milliseconds: i64,
}

#[derive(Clone, Message)]
pub struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
}

#[derive(Message)]
struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

/// Prometheus refuses a request of more than 32 MiB.
const SERIES_IN_A_REQUEST: usize = 5000;

impl Series {
    /// `samples` has seconds since 1970 and values.
    pub fn new(metric: &str, labels: &[(&str, &str)], samples: impl IntoIterator<Item = (i64, f64)>) -> Series {
        let label = |(name, value): &(&str, &str)| Label { name: name.to_string(), value: value.to_string() };
        let mut labels: Vec<Label> = [("__name__", metric)].iter().chain(labels).map(label).collect();
        labels.sort_by(|left, right| left.name.cmp(&right.name));
        let samples = samples.into_iter().map(|(second, value)| Sample { value, milliseconds: 1000 * second });
        Series { labels, samples: samples.collect() }
    }
}

pub struct Writer {
    api: Api,
    pub samples: usize,
}

impl Writer {
    pub fn new(url: &str) -> Result<Writer> {
        Ok(Writer { api: Api::at(url)?, samples: 0 })
    }

    pub fn write(&mut self, mut series: Vec<Series>) -> Result<()> {
        self.samples += series.iter().map(|series| series.samples.len()).sum::<usize>();
        while !series.is_empty() {
            let part = WriteRequest { series: series.split_off(series.len().saturating_sub(SERIES_IN_A_REQUEST)) };
            let body = snap::raw::Encoder::new().compress_vec(&part.encode_to_vec())?;
            let request = http::Request::post("/api/v1/write")
                .header("Content-Type", "application/x-protobuf")
                .header("Content-Encoding", "snappy")
                .body(Body::from(body))?;
            self.api.runtime.block_on(async {
                let response = self.api.client.send(request).await?;
                let status = response.status();
                let answer = response.into_body().collect_bytes().await?;
                ensure!(status.is_success(), "writing to Prometheus: {status}: {}", String::from_utf8_lossy(&answer));
                Ok(())
            })?;
        }
        Ok(())
    }
}
