//! Where a Prometheus is: as a flag says, or as the cluster's Services show.

use std::fmt;

use anyhow::{Context, bail, ensure};
use http::Uri;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::api::ListParams;

use crate::cluster::{Connection, checked, list_if_allowed};

pub const HOW_TO_POINT: &str = "\
`kubectl gpu usage` reads from a Prometheus that scrapes Tessera. Point at it with one of these, or set TESSERA_PROMETHEUS:
  --prometheus https://prometheus.example.com    its URL
  --prometheus monitoring/prometheus:9090        its namespace, Service and port, reached through the API server
If you have none yet, docs/metrics.md says how to have one scrape Tessera.";

/// The labels of the Services that the Prometheus Operator and the community's chart make.
const SELECTORS: [&str; 2] =
    ["operated-prometheus=true", "app.kubernetes.io/name=prometheus,app.kubernetes.io/component=server"];

#[derive(Debug, PartialEq)]
pub struct ServicePort {
    namespace: String,
    name: String,
    /// Its number or name.
    port: String,
}

#[derive(Debug, PartialEq)]
pub enum Address {
    Url(Uri),
    Service(ServicePort),
}

impl Address {
    /// The error does not repeat a URL, which may hold a password.
    pub fn parse(text: &str) -> anyhow::Result<Address> {
        let text = text.trim().trim_end_matches('/');
        if text.contains("://") {
            let url: Uri = text.parse().context("this is no URL")?;
            ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the URL must start with http:// or https://");
            ensure!(url.query().is_none(), "leave out the part of the URL from the ? on");
            ensure!(!text.contains('@'), "take the password out of the URL, and pass it with --prometheus-header");
            return Ok(Address::Url(url));
        }
        let parts = text.split_once('/').and_then(|(namespace, rest)| Some((namespace, rest.split_once(':')?)));
        let (namespace, (name, port)) =
            parts.context("use a URL such as http://localhost:9090, or NAMESPACE/SERVICE:PORT")?;
        Ok(Address::Service(ServicePort {
            namespace: checked("the namespace", namespace)?.into(),
            name: checked("the Service", name)?.into(),
            port: checked("the port", port)?.into(),
        }))
    }

    /// What stands before the path of each request. The client adds a URL's own path.
    pub fn path(&self) -> String {
        match self {
            Address::Url(_) => String::new(),
            Address::Service(ServicePort { namespace, name, port }) => {
                format!("/api/v1/namespaces/{namespace}/services/{name}:{port}/proxy")
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Url(url) => url.fmt(f),
            Address::Service(ServicePort { namespace, name, port }) => write!(f, "{namespace}/{name}:{port}"),
        }
    }
}

fn first_port(service: Service) -> Option<Address> {
    let port = service.spec.as_ref()?.ports.as_ref()?.first()?.port.to_string();
    Some(Address::Service(ServicePort { namespace: service.namespace()?, name: service.name_any(), port }))
}

/// The cluster's Prometheus, if it has exactly one.
pub async fn discover(connection: &Connection) -> anyhow::Result<Address> {
    let cluster =
        connection.open().await.context("no Prometheus is named, and the cluster cannot be searched for one")?;
    let mut found = Vec::new();
    for selector in SELECTORS {
        let services = list_if_allowed(&cluster.all(), ListParams::default().labels(selector), first_port).await;
        let services = services.context("no Prometheus is named, and the cluster cannot be searched for one")?;
        found.extend(services.context("no Prometheus is named, and you may not list Services to find one")?);
    }
    if found.len() > 1 {
        let names: Vec<String> = found.iter().map(Address::to_string).collect();
        bail!("the cluster has more than one Prometheus: {}", names.join(", "));
    }
    found.pop().context("no Prometheus is named, and none was found in the cluster")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_url_or_a_service() {
        let service = Address::parse("monitoring/prometheus:web").unwrap();
        assert_eq!(service.path(), "/api/v1/namespaces/monitoring/services/prometheus:web/proxy");
        assert_eq!(Address::parse(" https://example.com/prom/ ").unwrap().to_string(), "https://example.com/prom");
        for text in [
            "localhost:9090",
            "a/b",
            "a/../secrets:1",
            "a/b:1/x",
            "ftp://a",
            "http://a/graph?g0=up",
            "http://me:secret@a",
        ] {
            let error = format!("{:#}", Address::parse(text).unwrap_err());
            assert!(!error.contains("me:secret"), "{error}");
        }
    }
}
