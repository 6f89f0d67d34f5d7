//! Holds one kind of write up in the API server, so that a scenario can act at exactly that step.
//!
//! An admission webhook sends the write to a socket of this process, which never answers.

use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use serde_json::{Value, json};

use super::Cluster;
use crate::machine::eventually;

const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const NAME: &str = "stall";

/// A write in the default namespace, or of an object that has none. `condition` is in CEL.
pub struct Write<'a> {
    pub resource: &'a str,
    pub operation: &'a str,
    pub condition: &'a str,
}

fn webhook(name: &str, port: u16, write: &Write) -> Value {
    json!({
        "name": format!("{name}.example.com"),
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "clientConfig": {"url": format!("https://127.0.0.1:{port}")},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}},
        "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "resources": [write.resource], "operations": [write.operation]}],
        "matchConditions": [{"name": "is-the-step", "expression": write.condition}],
    })
}

impl Cluster {
    /// Runs `cause`, waits for the write, and runs `meanwhile`. The write then fails.
    pub fn stall(
        &self,
        write: &Write,
        cause: impl FnOnce() -> Result<()>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        // A second webhook, whose port is closed, shows when the API server has taken both in.
        let closed_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let probe = Write { resource: "configmaps", operation: "CREATE", condition: "request.dryRun" };
        let webhooks = [webhook("step", listener.local_addr()?.port(), write), webhook("probe", closed_port, &probe)];
        let is_in_force = || {
            self.api
                .create("/api/v1/namespaces/default/configmaps?dryRun=All", &json!({"metadata": {"name": NAME}}))
                .is_err()
        };
        self.api.create(WEBHOOKS, &json!({"metadata": {"name": NAME}, "webhooks": webhooks}))?;
        eventually("the stalling webhook", || holds!(is_in_force()))?;

        cause()?;
        let _open_until_the_end: TcpStream = eventually(write.condition, || Ok(listener.accept()?.0))?;
        meanwhile()?;
        self.api.delete(&format!("{WEBHOOKS}/{NAME}"))?;
        eventually("the stalling webhook to go", || holds!(!is_in_force()))
    }
}
