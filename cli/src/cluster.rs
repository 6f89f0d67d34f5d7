//! The connection to a cluster, chosen as kubectl chooses it.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{Api, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, Resource};
use serde::de::DeserializeOwned;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace to look in
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// Look in all namespaces
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// How long to wait for one answer
    #[arg(long, global = true, value_name = "TIME", value_parser = crate::output::duration)]
    request_timeout: Option<Duration>,
    /// The namespace that Tessera is installed in
    #[arg(long, global = true, env = "TESSERA_NAMESPACE", default_value = "tessera-system", value_name = "NAMESPACE")]
    tessera_namespace: String,
}

pub struct Cluster {
    pub client: Client,
    /// The one that was named, or else the context's.
    pub namespace: String,
    /// Whether it was named, and not overruled by `-A`.
    pub named_namespace: bool,
    pub all_namespaces: bool,
    pub own_namespace: String,
}

/// Refuses text that is no name of an object, since it would become part of a request's path.
pub fn checked<'a>(what: &str, name: &'a str) -> anyhow::Result<&'a str> {
    let legal = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-' || byte == b'.';
    anyhow::ensure!(
        name.starts_with(char::is_alphanumeric) && name.len() <= 253 && name.bytes().all(legal),
        "{what}: {name:.60} is not a name; use lower-case letters, digits, - and ."
    );
    Ok(name)
}

impl Connection {
    /// The namespace that was named, unless `-A` overrules it.
    pub fn named_namespace(&self) -> anyhow::Result<Option<&str>> {
        match &self.namespace {
            Some(namespace) if !self.all_namespaces => checked("--namespace", namespace).map(Some),
            _ => Ok(None),
        }
    }

    /// How long to wait for one answer, which is `usual` unless `--request-timeout` says so. `None` is for ever.
    pub fn read_timeout(&self, usual: Duration) -> Option<Duration> {
        Some(self.request_timeout.unwrap_or(usual)).filter(|timeout| !timeout.is_zero())
    }

    pub async fn open(&self) -> anyhow::Result<Cluster> {
        self.open_with_patience(Duration::from_secs(60)).await
    }

    /// `patience` is how long to wait for one answer, unless `--request-timeout` says so.
    pub async fn open_with_patience(&self, patience: Duration) -> anyhow::Result<Cluster> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let mut config = match &self.kubeconfig {
            Some(path) => {
                let kubeconfig = Kubeconfig::read_from(path).map_err(without_causes).context("--kubeconfig")?;
                Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(without_causes)?
            }
            None if self.context.is_some() => Config::from_kubeconfig(&options).await.map_err(without_causes)?,
            None => Config::infer()
                .await
                .map_err(|_| anyhow!("no kubeconfig could be used; set KUBECONFIG or pass --kubeconfig"))?,
        };
        config.auth_info.impersonate = self.impersonate.clone().or(config.auth_info.impersonate);
        // The client would retry an eviction that a disruption budget refuses, silently and for minutes.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(10));
        config.read_timeout = self.read_timeout(patience);
        Ok(Cluster {
            namespace: checked("--namespace", self.namespace.as_ref().unwrap_or(&config.default_namespace))?.into(),
            named_namespace: self.namespace.is_some() && !self.all_namespaces,
            all_namespaces: self.all_namespaces,
            own_namespace: checked("--tessera-namespace", &self.tessera_namespace)?.into(),
            client: Client::try_from(config).map_err(without_causes)?,
        })
    }
}

/// kube's errors repeat their causes in their own text.
fn without_causes(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("{error}")
}

/// The HTTP status with which the API server refused a request.
pub fn code(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

/// An error of the API's, in its own words.
pub fn said(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message.trim()),
        other => anyhow!("the API server does not answer: {}", anyhow::Error::from(other).root_cause()),
    }
}

/// What `keep` makes of each object that `params` selects.
pub async fn list<K, T>(api: &Api<K>, params: ListParams, keep: impl FnMut(K) -> Option<T>) -> anyhow::Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    tessera_runtime::listing::list(api, params, keep).await.map_err(|error| match code(&error) {
        Some(404) => anyhow!("the cluster has no {}; install Tessera, on Kubernetes 1.34 or later", K::plural(&())),
        Some(403) => anyhow!("{}; the ClusterRole tessera-viewer has the rights for this", said(error)),
        _ => said(error),
    })
}

/// As [`list`], but `None` if the user may not list the kind.
pub async fn list_if_allowed<K, T>(
    api: &Api<K>,
    params: ListParams,
    keep: impl FnMut(K) -> Option<T>,
) -> anyhow::Result<Option<Vec<T>>>
where
    K: Clone + Debug + DeserializeOwned,
{
    match tessera_runtime::listing::list(api, params, keep).await {
        Ok(kept) => Ok(Some(kept)),
        Err(error) if code(&error) == Some(403) => Ok(None),
        Err(error) => Err(said(error)),
    }
}

impl Cluster {
    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// In the namespace, or in all of them with `-A`.
    pub fn scoped<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        if self.all_namespaces { self.all() } else { self.within(&self.namespace) }
    }

    /// The words for that scope.
    pub fn scope(&self) -> String {
        if self.all_namespaces { "any namespace".into() } else { format!("namespace {}", self.namespace) }
    }
}
