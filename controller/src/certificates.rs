//! The webhooks' certificate: self-signed, kept in a Secret, and renewed with no gap.
//!
//! The Secret holds the newest certificate and the one before. The API server is told to trust both, and replicas
//! go on serving the older one until everyone has had time to learn of the newer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, PostParams};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tessera_api::names::{CONTROLLER, WEBHOOKS};
use time::OffsetDateTime;

use crate::Controller;
use crate::request::bounded;

pub const SECRET: &str = "tessera-webhook-tls";
const SECRET_KEY: &str = "certificates.json";
const DAY: i64 = 86_400;
const LIFE: i64 = 365 * DAY;
const RENEW_AFTER: i64 = 240 * DAY;
const SERVE_AFTER: i64 = 600;
const CHECK_EVERY: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Issued {
    name: String,
    certificate: String,
    key: String,
    /// Seconds since 1970.
    at: i64,
}

/// What a replica serves with, and what it trusts when it forwards to the leader.
pub struct Tls {
    pub server: Arc<ServerConfig>,
    pub client: ClientConfig,
}

/// The TLS configuration in use, which changes as certificates are renewed.
pub struct Current {
    tls: Mutex<Option<Arc<Tls>>>,
    /// Who vouches for the API server. With none, callers are not asked for a certificate.
    authorities: RootCertStore,
}

impl Current {
    pub fn new(client_ca: Option<&str>) -> anyhow::Result<Current> {
        let mut authorities = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(client_ca.unwrap_or_default().as_bytes()) {
            authorities.add(certificate?)?;
        }
        anyhow::ensure!(client_ca.is_none() || !authorities.is_empty(), "this holds no certificate; give one in PEM");
        Ok(Current { tls: Mutex::default(), authorities })
    }

    pub fn get(&self) -> Option<Arc<Tls>> {
        self.tls.lock().clone()
    }

    pub fn authenticates(&self) -> bool {
        !self.authorities.is_empty()
    }
}

/// The name under which the API server knows the webhooks.
pub fn service_name(namespace: &str) -> String {
    format!("{CONTROLLER}.{namespace}.svc")
}

fn issue(name: &str, now: i64) -> anyhow::Result<Issued> {
    let mut params = rcgen::CertificateParams::new([name.to_owned()])?;
    let key = rcgen::KeyPair::generate()?;
    params.distinguished_name.push(rcgen::DnType::CommonName, format!("tessera-{now}"));
    params.not_before = OffsetDateTime::from_unix_timestamp(now - DAY)?;
    params.not_after = OffsetDateTime::from_unix_timestamp(now + LIFE)?;
    Ok(Issued { name: name.into(), certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem(), at: now })
}

/// The certificates to keep, oldest first.
fn renewed(mut stored: Vec<Issued>, name: &str, now: i64) -> anyhow::Result<Vec<Issued>> {
    stored.retain(|entry| {
        entry.name == name
            && now + SERVE_AFTER < entry.at + LIFE
            && tls(std::slice::from_ref(entry), &RootCertStore::empty(), now).is_ok()
    });
    if stored.last().is_none_or(|newest| now - newest.at >= RENEW_AFTER) {
        // Only the newest is kept beside the new one.
        stored = Vec::from_iter(stored.pop());
        stored.push(issue(name, now)?);
    }
    Ok(stored)
}

fn served(issued: &[Issued], now: i64) -> Option<&Issued> {
    issued.iter().rfind(|entry| now - entry.at >= SERVE_AFTER).or(issued.first())
}

/// A standby shows the leader the certificate that it serves with.
fn tls(issued: &[Issued], authorities: &RootCertStore, now: i64) -> anyhow::Result<Tls> {
    let der = |entry: &Issued| CertificateDer::from_pem_slice(entry.certificate.as_bytes());
    let own = served(issued, now).context("there is no certificate")?;
    let key = PrivateKeyDer::from_pem_slice(own.key.as_bytes())?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    for entry in issued {
        roots.add(der(entry)?)?;
    }
    let verifier = if authorities.is_empty() {
        WebPkiClientVerifier::no_client_auth()
    } else {
        let callers = RootCertStore::from_iter(roots.roots.iter().chain(&authorities.roots).cloned());
        // The kubelet's probe has no certificate.
        WebPkiClientVerifier::builder_with_provider(callers.into(), provider.clone()).allow_unauthenticated().build()?
    };
    let server = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let mut server = server.with_client_cert_verifier(verifier).with_single_cert(vec![der(own)?], key.clone_key())?;
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let client = client.with_root_certificates(roots).with_client_auth_cert(vec![der(own)?], key)?;
    Ok(Tls { server: Arc::new(server), client })
}

/// Puts the bundle into one kind of webhook configuration, unless that has it or is gone.
macro_rules! trust {
    ($kind:ty, $client:expr, $bundle:expr) => {
        let api: Api<$kind> = Api::all($client.clone());
        if let Some(mut configuration) = bounded(api.get_opt(WEBHOOKS)).await? {
            let mut has_changed = false;
            for hook in configuration.webhooks.iter_mut().flatten() {
                let old = hook.client_config.ca_bundle.replace($bundle.clone());
                has_changed |= old.as_ref() != Some(&$bundle);
            }
            if has_changed {
                bounded(api.replace(WEBHOOKS, &PostParams::default(), &configuration)).await?;
            }
        }
    };
}

/// What this replica serves with.
#[derive(Default, PartialEq)]
struct Loaded {
    issued: Vec<Issued>,
    /// When the one that it serves was issued.
    serving: Option<i64>,
}

/// The certificates of the Secret. One that is missing is made from the `loaded` ones, which the API server already
/// trusts.
async fn store(controller: &Controller, loaded: &[Issued], now: i64) -> anyhow::Result<Vec<Issued>> {
    let secrets = controller.own::<Secret>();
    let existing = bounded(secrets.get_opt(SECRET)).await?;
    let exists = existing.is_some();
    let mut secret = existing.unwrap_or_default();
    let data = secret.data.get_or_insert_default();
    let stored: Vec<Issued> = match data.get(SECRET_KEY).map(|bytes| serde_json::from_slice(&bytes.0)) {
        Some(Ok(stored)) => stored,
        Some(Err(error)) => {
            // The error's own text could quote a key.
            tracing::warn!("the Secret {SECRET} is damaged ({:?}), and gets new certificates", error.classify());
            Vec::new()
        }
        None => Vec::new(),
    };
    let kept = if exists { &stored } else { loaded };
    let issued = renewed(kept.to_vec(), &service_name(&controller.settings.release.namespace), now)?;
    if issued == stored {
        return Ok(issued);
    }
    data.insert(SECRET_KEY.into(), ByteString(serde_json::to_vec(&issued)?));
    if exists {
        bounded(secrets.replace(SECRET, &PostParams::default(), &secret)).await?;
        tracing::info!("renewed the webhooks' certificates");
    } else {
        secret.metadata.name = Some(SECRET.into());
        bounded(secrets.create(&PostParams::default(), &secret)).await?;
        tracing::info!("made the missing Secret {SECRET}");
    }
    Ok(issued)
}

async fn refresh(controller: &Controller, loaded: &mut Loaded) -> anyhow::Result<()> {
    let client = &controller.client;
    let now = Timestamp::now().as_second();
    let issued = store(controller, &loaded.issued, now).await?;
    let bundle = ByteString(issued.iter().flat_map(|entry| entry.certificate.bytes()).collect());
    trust!(MutatingWebhookConfiguration, client, bundle);
    trust!(ValidatingWebhookConfiguration, client, bundle);
    let state = Loaded { serving: served(&issued, now).map(|own| own.at), issued };
    if *loaded != state {
        *controller.tls.tls.lock() = Some(Arc::new(tls(&state.issued, &controller.tls.authorities, now)?));
        *loaded = state;
    }
    Ok(())
}

/// Every replica does this. Where two write at once, one gets a conflict and takes the other's certificate.
pub async fn keep(controller: Arc<Controller>) {
    let mut loaded = Loaded::default();
    loop {
        let pause = match refresh(&controller, &mut loaded).await {
            Ok(()) => CHECK_EVERY,
            Err(error) => {
                tracing::warn!("keeping certificates: {error:#}");
                RETRY_AFTER
            }
        };
        tokio::time::sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_certificate_is_trusted_before_it_is_served() {
        let start = 1_800_000_000;
        let first = renewed(Vec::new(), "a.svc", start).unwrap();
        assert_eq!(served(&first, start), Some(&first[0]));
        assert_eq!(renewed(first.clone(), "a.svc", start + RENEW_AFTER - 1).unwrap(), first);

        let due = start + RENEW_AFTER;
        let both = renewed(first.clone(), "a.svc", due).unwrap();
        assert_eq!([served(&both, due), served(&both, due + SERVE_AFTER)], [Some(&first[0]), Some(&both[1])]);
        assert_eq!(renewed(both.clone(), "a.svc", start + LIFE).unwrap(), both[1..]);
    }

    #[test]
    fn a_broken_certificate_is_replaced() {
        let broken = Issued { key: "?".into(), ..issue("a.svc", 0).unwrap() };
        assert!(tls(&renewed(vec![broken], "a.svc", 1).unwrap(), &RootCertStore::empty(), 1).is_ok());
    }
}
