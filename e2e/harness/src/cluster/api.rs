//! The API server, as paths and JSON.

use std::path::Path;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;
use tokio::runtime::Runtime;

pub struct Api {
    pub client: Client,
    pub runtime: Runtime,
}

/// The entries of a list that may be absent.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A string that may be absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Whether a pod or a node has the condition `Ready`, and is not being deleted.
pub fn is_ready(object: &Value) -> bool {
    let says_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    object["metadata"]["deletionTimestamp"].is_null() && items(&object["status"]["conditions"]).iter().any(says_ready)
}

impl Api {
    /// The runtime's threads are in the network namespace of the calling thread.
    pub fn connect(kubeconfig: &Path) -> anyhow::Result<Api> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let client = runtime.block_on(async {
            let mut config =
                Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &KubeConfigOptions::default())
                    .await?;
            config.proxy_url = None;
            anyhow::Ok(Client::try_from(config)?)
        })?;
        Ok(Api { client, runtime })
    }

    /// Another server that answers in JSON, such as Prometheus.
    pub fn at(url: &str) -> anyhow::Result<Api> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let config = Config::new(url.parse()?);
        let client = runtime.block_on(async { Client::try_from(config) })?;
        Ok(Api { client, runtime })
    }

    pub async fn send(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Value> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request =
            http::Request::builder().method(method).uri(path).header("content-type", content_type).body(body)?;
        self.client.request(request).await.with_context(|| format!("{method} {path}"))
    }

    pub fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.runtime.block_on(self.send("GET", path, &Value::Null))
    }

    pub fn get_text(&self, path: &str) -> anyhow::Result<String> {
        Ok(self.runtime.block_on(self.client.request_text(http::Request::get(path).body(Vec::new())?))?)
    }

    pub fn list(&self, path: &str) -> anyhow::Result<Vec<Value>> {
        let mut list = self.get(path)?;
        anyhow::ensure!(text(&list["kind"]).ends_with("List"), "{path} is no collection");
        Ok(serde_json::from_value::<Option<_>>(list["items"].take())?.unwrap_or_default())
    }

    pub fn create(&self, path: &str, object: &Value) -> anyhow::Result<Value> {
        self.runtime.block_on(self.send("POST", path, object))
    }

    /// Sends a JSON merge patch.
    pub fn patch(&self, path: &str, patch: &Value) -> anyhow::Result<Value> {
        self.runtime.block_on(self.send("PATCH", path, patch))
    }

    /// Deletes an object or a collection.
    pub fn delete(&self, path: &str) -> anyhow::Result<()> {
        self.runtime.block_on(self.send("DELETE", path, &Value::Null))?;
        Ok(())
    }
}
