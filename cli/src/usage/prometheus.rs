//! Asks a Prometheus, at its URL or through the API server's proxy.

mod address;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use kube::client::Body;
use kube::{Client, Config};
use serde::Deserialize;

use self::address::{Address, HOW_TO_POINT};
use crate::cluster::Connection;

/// Prometheus gives up on a query after two minutes, unless it has been told otherwise, and says so.
const ANSWER_LIMIT: Duration = Duration::from_secs(150);
const HEADER_VARIABLE: &str = "TESSERA_PROMETHEUS_HEADER";
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(next_help_heading = "Prometheus")]
#[group(id = "prometheus-flags")]
pub struct Flags {
    /// Its URL, or NAMESPACE/SERVICE:PORT to reach it through the API server. Without this, the cluster's only one is used
    #[arg(long, env = "TESSERA_PROMETHEUS", value_name = "ADDRESS", hide_env_values = true)]
    prometheus: Option<String>,
    /// A header for each request, such as 'Authorization: Bearer TOKEN'. May be repeated. TESSERA_PROMETHEUS_HEADER adds one more
    #[arg(long, value_name = "HEADER")]
    prometheus_header: Vec<String>,
}

pub struct Prometheus {
    client: Client,
    address: Address,
    headers: HeaderMap,
}

/// A time in seconds since 1970, and a number.
#[derive(Deserialize)]
pub struct Point(pub f64, String);

#[derive(Deserialize)]
pub struct Series {
    #[serde(rename = "metric")]
    pub labels: BTreeMap<String, String>,
    /// The answer of a query at one time.
    pub value: Option<Point>,
    /// The answers of a query at a range of times.
    #[serde(default)]
    pub values: Vec<Point>,
}

#[derive(Default, Deserialize)]
pub struct Data {
    pub result: Vec<Series>,
}

#[derive(Deserialize)]
pub struct Answer {
    #[serde(default)]
    pub data: Data,
    /// Such as that a part of the data could not be reached.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// Why Prometheus or the API server refused.
#[derive(Deserialize)]
struct Refusal {
    #[serde(alias = "message")]
    error: String,
}

impl Point {
    pub fn number(&self) -> anyhow::Result<f64> {
        let number = self.1.parse().ok().filter(|number: &f64| number.is_finite());
        number.with_context(|| format!("Prometheus answers with {:.40} for a number", self.1))
    }
}

/// The error does not repeat the text, which may be a secret.
fn header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let parts =
        text.split_once(':').and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    parts.context("use a name, a colon and a value, as in 'X-Scope-OrgID: gpus'")
}

impl Flags {
    fn headers(&self) -> anyhow::Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        if let Some(text) = std::env::var_os(HEADER_VARIABLE).filter(|text| !text.is_empty()) {
            headers.extend([header(&text.to_string_lossy()).context(HEADER_VARIABLE)?]);
        }
        for text in &self.prometheus_header {
            headers.extend([header(text).context("--prometheus-header")?]);
        }
        Ok(headers)
    }

    pub async fn connect(&self, connection: &Connection) -> anyhow::Result<Prometheus> {
        let headers = self.headers()?;
        let address = match self.prometheus.as_deref().filter(|text| !text.is_empty()) {
            Some(text) => Address::parse(text).context("--prometheus")?,
            None => address::discover(connection).await.map_err(|error| anyhow!("{error:#}.\n{HOW_TO_POINT}"))?,
        };
        let client = match &address {
            Address::Url(url) => {
                let mut config = Config::new(url.clone());
                config.connect_timeout = Some(CONNECT_LIMIT);
                config.read_timeout = connection.read_timeout(ANSWER_LIMIT);
                config.default_retry = false;
                Client::try_from(config).context("--prometheus")?
            }
            Address::Service(_) => {
                ensure!(
                    !headers.contains_key(AUTHORIZATION),
                    "--prometheus-header: the API server does not pass Authorization on; give --prometheus a URL"
                );
                connection.open_with_patience(ANSWER_LIMIT).await?.client
            }
        };
        Ok(Prometheus { client, address, headers })
    }
}

impl Prometheus {
    pub fn name(&self) -> String {
        format!("the Prometheus at {}", self.address)
    }

    fn explain(&self, status: StatusCode, body: &[u8]) -> anyhow::Error {
        let name = self.name();
        let said = serde_json::from_slice(body).map_or(status.to_string(), |refusal: Refusal| refusal.error);
        match (status, &self.address) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Address::Url(_)) => {
                anyhow!("{name} refuses: {said}. Pass what it needs with --prometheus-header")
            }
            (StatusCode::FORBIDDEN, Address::Service(_)) => {
                anyhow!("{said}. Get that right, or give --prometheus a URL, such as that of `kubectl port-forward`")
            }
            (StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY, _) => {
                anyhow!("{name} refuses a query: {said}")
            }
            _ => anyhow!("{name} cannot be asked: {said}.\n{HOW_TO_POINT}"),
        }
    }

    async fn get(&self, endpoint: &str, parameters: &[(&str, String)]) -> anyhow::Result<Answer> {
        let parameters = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let mut request =
            http::Request::get(format!("{}/api/v1/{endpoint}?{parameters}", self.address.path())).body(Body::empty())?;
        request.headers_mut().extend(self.headers.clone());
        let exchange = async {
            let response = self.client.send(request).await?;
            let status = response.status();
            anyhow::Ok((status, response.into_body().collect_bytes().await?))
        };
        let (status, body) = match tokio::time::timeout(ANSWER_LIMIT, exchange).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => bail!("{} does not answer: {}.\n{HOW_TO_POINT}", self.name(), error.root_cause()),
            Err(_) => bail!("{} has not answered a query in {} s", self.name(), ANSWER_LIMIT.as_secs()),
        };
        if !status.is_success() {
            return Err(self.explain(status, &body));
        }
        let answer = serde_json::from_slice(&body);
        answer.map_err(|error| anyhow!("{} does not answer as Prometheus does: {error}.\n{HOW_TO_POINT}", self.address))
    }

    pub async fn at(&self, query: String, time: i64) -> anyhow::Result<Answer> {
        self.get("query", &[("query", query), ("time", time.to_string())]).await
    }

    pub async fn over(&self, query: String, first: i64, last: i64, step: i64) -> anyhow::Result<Answer> {
        let parameters =
            [("query", query), ("start", first.to_string()), ("end", last.to_string()), ("step", step.to_string())];
        self.get("query_range", &parameters).await
    }
}
