//! Requests to the API server: bounded in time, with errors that are fit for a log line or an event.

use std::fmt;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Api, PatchParams};
use kube::core::Status;
use kube::runtime::{controller, watcher};
use kube::{Client, Resource};
use tessera_api::names::CONTROLLER;
use tessera_scheduler::Key;

const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// Below that, so that an API server which drops packets shows as unreachable.
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// A long message quotes a whole spec. Its start names the field, and its end says what is wrong.
const MESSAGE_START: usize = 180;
const MESSAGE_END: usize = 115;
const ELLIPSIS: &str = " ... ";

/// A request that failed. It shows as the API server's message, shortened.
#[derive(Debug)]
pub struct Error(kube::Error);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// For a request that was not sent, since what it was based on is known to have changed.
    pub fn conflict(message: &str) -> Error {
        Error(kube::Error::Api(Status::failure(message, "Conflict").with_code(409).into()))
    }

    fn has_status(&self, test: impl FnOnce(&Status) -> bool) -> bool {
        matches!(&self.0, kube::Error::Api(status) if test(status))
    }

    /// Whether the API server itself said this.
    pub fn is_answer(&self) -> bool {
        matches!(&self.0, kube::Error::Api(_))
    }

    /// Whether the request certainly changed nothing.
    pub fn is_refusal(&self) -> bool {
        self.has_status(|status| (400..500).contains(&status.code))
    }

    /// Whether no connection to the API server could be made.
    pub fn is_unreachable(&self) -> bool {
        let kube::Error::Service(cause) = &self.0 else { return false };
        cause.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
    }

    pub fn is_not_found(&self) -> bool {
        self.has_status(Status::is_not_found)
    }

    pub fn is_conflict(&self) -> bool {
        self.has_status(Status::is_conflict)
    }

    pub fn is_already_exists(&self) -> bool {
        self.has_status(Status::is_already_exists)
    }

    pub fn is_invalid(&self) -> bool {
        self.has_status(Status::is_invalid)
    }

    /// Whether an eviction was refused by a disruption budget, or because the pod has more than one.
    pub fn is_about_disruption_budgets(&self) -> bool {
        self.has_status(|status| {
            let mut causes = status.details.iter().flat_map(|details| &details.causes);
            causes.any(|cause| cause.reason == "DisruptionBudget")
                || (status.code == 500 && status.message.contains("more than one PodDisruptionBudget"))
        })
    }

    /// Whether the object had changed or gone, which its watch will show.
    pub fn is_outdated(&self) -> bool {
        self.has_status(|status| [404, 409].contains(&status.code))
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Error {
        Error(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match &self.0 {
            kube::Error::Api(status) => status.message.clone(),
            other => other.to_string(),
        };
        if message.len() <= MESSAGE_START + ELLIPSIS.len() + MESSAGE_END {
            return f.write_str(&message);
        }
        let start = &message[..message.floor_char_boundary(MESSAGE_START)];
        let end = &message[message.ceil_char_boundary(message.len() - MESSAGE_END)..];
        write!(f, "{start}{ELLIPSIS}{end}")
    }
}

impl std::error::Error for Error {}

/// The second client is for evictions. The first would try again, silently, what a disruption budget has refused.
pub async fn connect() -> anyhow::Result<(Client, Client)> {
    let mut config = kube::Config::infer().await?;
    config.connect_timeout = Some(CONNECT_LIMIT);
    let client = Client::try_from(config.clone())?;
    config.default_retry = false;
    Ok((client, Client::try_from(config)?))
}

/// Bounds a request in time. A timeout layer in the client would not cover the reading of the answer's body.
pub async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(REQUEST_LIMIT, request).await;
    Ok(answer.map_err(|late| kube::Error::Service(late.into()))??)
}

/// Takes it for a success that the object is gone.
pub fn unless_gone<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

/// For the results of a reconciler, which has logged its own errors.
pub fn log_failed_watch<T>(plural: &str, result: std::result::Result<T, controller::Error<Error, watcher::Error>>) {
    if let Err(controller::Error::QueueError(error)) = result {
        tracing::warn!("watching {plural}: {error}");
    }
}

pub fn params() -> PatchParams {
    PatchParams { field_manager: Some(CONTROLLER.into()), ..Default::default() }
}

/// The objects of one kind in the namespace of `key`.
pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(client: &Client, key: &Key) -> Api<K> {
    Api::namespaced(client.clone(), key.namespace())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(message: &str) -> String {
        let error = Error(kube::Error::Api(Status::failure(message, "Invalid").with_code(422).boxed()));
        format!("{:#}", anyhow::Error::new(error).context("writing claim c"))
    }

    #[test]
    fn a_refusal_shows_its_message_once() {
        assert_eq!(shown("exceeded quota"), "writing claim c: exceeded quota");
    }

    #[tokio::test]
    async fn only_a_failed_connection_shows_that_the_server_is_unreachable() {
        let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let client = Client::try_from(kube::Config::new(format!("http://{closed}").parse().unwrap())).unwrap();
        assert!(bounded(client.apiserver_version()).await.unwrap_err().is_unreachable());
        assert!(!Error::conflict("changed").is_unreachable());
    }

    #[test]
    fn a_long_message_keeps_both_ends() {
        let text = shown(&format!("spec: Invalid value: {}: field is immutable", "é".repeat(2000)));
        assert!(text.starts_with("writing claim c: spec: Invalid value") && text.ends_with("field is immutable"));
        assert!(text.len() < 320, "{text}");
    }
}
