//! Passes every new allocation of our devices through the leader's ledger.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::post;
use axum::{Json, Router};
use http_body_util::{BodyExt, Full};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use k8s_openapi::api::resource::v1::ResourceClaim;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tessera_api::names::CONTROLLER;
use tessera_scheduler::{Force, Version, Writer};

use super::review::Review;
use crate::Controller;
use crate::certificates::{Tls, service_name};

const FORWARD_LIMIT: Duration = Duration::from_secs(2);

type Forwarder = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

struct Ledger {
    controller: Arc<Controller>,
    /// With the certificates that it was made for.
    forwarder: Mutex<Option<(Arc<Tls>, Forwarder)>>,
}

type Answer = Result<Json<Value>, (StatusCode, String)>;

impl Ledger {
    fn forwarder(&self) -> anyhow::Result<Forwarder> {
        let tls = self.controller.tls.get().context("there is no certificate yet")?;
        let mut cached = self.forwarder.lock();
        if let Some((_, client)) = cached.as_ref().filter(|(made_for, _)| Arc::ptr_eq(made_for, &tls)) {
            return Ok(client.clone());
        }
        let name = FixedServerNameResolver::new(service_name(&self.controller.settings.release.namespace).try_into()?);
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls.client.clone()).https_only();
        let client = Client::builder(TokioExecutor::new())
            .build(connector.with_server_name_resolver(name).enable_http1().wrap_connector(tcp));
        *cached = Some((tls, client.clone()));
        Ok(client)
    }

    async fn forward(&self, leader: SocketAddr, body: Bytes) -> anyhow::Result<Value> {
        let request = http::Request::post(format!("https://{leader}/ledger/forwarded"))
            .header(header::CONTENT_TYPE, "application/json");
        let response = self.forwarder()?.request(request.body(Full::new(body))?).await?;
        Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?)
    }

    /// What this replica's verdict counts for. A new leader gives none until it has seen what the last one approved.
    fn force(&self, is_dry_run: bool) -> Result<Force, String> {
        let leadership = &self.controller.leadership;
        if !leadership.is_leader() {
            return Ok(Force::Advisory);
        }
        if leadership.settled_term().is_none_or(|term| self.controller.planner.term() != Some(term)) {
            return Err("Tessera's controller has only just begun to lead; try again".into());
        }
        Ok(if is_dry_run { Force::Advisory } else { Force::Binding })
    }

    /// A replica that does not lead still refuses what its own cache shows to be taken, and every controller's write.
    fn judge(&self, body: &[u8]) -> Answer {
        let Review::<ResourceClaim> { request } =
            serde_json::from_slice(body).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
        let controller = &self.controller;
        let own = format!("system:serviceaccount:{}:{CONTROLLER}", controller.settings.release.namespace);
        let writer = if request.user_info.username.as_ref() == Some(&own) { Writer::Tessera } else { Writer::Other };
        let based_on = request.old_object.as_ref().map_or(0, |old| Version::of(&old.metadata).number);
        let force = self.force(request.dry_run);
        let is_advisory = force == Ok(Force::Advisory);
        let verdict = force
            .and_then(|force| controller.admission.review(&request.object, based_on, writer, force, Instant::now()));
        if let Err(why) = &verdict {
            controller.metrics.refusals.inc();
            tracing::info!(
                claim = request.object.metadata.name,
                namespace = request.namespace,
                "refused an allocation: {why}"
            );
        }
        let mut answer = request.verdict(verdict, &[]);
        if is_advisory {
            // The API server's audit log then shows which allocations the ledger did not hold.
            answer["response"]["auditAnnotations"] = json!({"advisory": "true"});
        }
        Ok(answer)
    }
}

async fn review(State(ledger): State<Arc<Ledger>>, body: Bytes) -> Answer {
    if let Some(address) = ledger.controller.leadership.other() {
        let forwarded = ledger.forward(SocketAddr::new(address, ledger.controller.settings.port), body.clone());
        match tokio::time::timeout(FORWARD_LIMIT, forwarded).await.context("no answer").flatten() {
            Ok(answer) => return Ok(Json(answer)),
            Err(error) => tracing::warn!("forwarding a review to the leader: {error:#}"),
        }
    }
    ledger.judge(&body)
}

pub fn routes(controller: Arc<Controller>) -> Router {
    Router::new()
        .route("/ledger", post(review))
        .route(
            "/ledger/forwarded",
            post(|State(ledger): State<Arc<Ledger>>, body: Bytes| async move { ledger.judge(&body) }),
        )
        .with_state(Arc::new(Ledger { controller, forwarder: Mutex::default() }))
}
