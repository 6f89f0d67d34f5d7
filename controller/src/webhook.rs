//! The HTTPS server of the admission webhooks. Only the one for rollbacks waits for the planner.
//!
//! They fail open, so that nothing waits on a controller that is down. The exception is a pod that asks in one line,
//! which would start without its GPU.

mod checks;
mod ledger;
mod pods;
pub mod probe;
mod review;
mod rollback;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{get, post};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tessera_runtime::metrics::listen;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::Controller;
use crate::certificates::Tls;

/// A review holds two objects, and the API server takes none over 3 MiB.
const MAX_BODY: usize = 7 << 20;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Routers {
    /// For callers whose certificate the handshake has verified.
    for_certified: Router,
    for_strangers: Router,
}

pub async fn serve(controller: Arc<Controller>) -> anyhow::Result<()> {
    let listener = listen(controller.settings.address, controller.settings.port).await?;
    let for_anyone = Router::new().route("/ready", get(|| async { "ok" }));
    let router = for_anyone
        .clone()
        .route("/pods", post(pods::mutate))
        // A replica of an older version lacks these two paths, so during an upgrade it cannot admit such a pod
        // unchanged.
        .route("/one-line", post(pods::mutate))
        .route("/gang", post(pods::mutate))
        .route("/translate", post(pods::translate))
        .route("/reapply", post(pods::keep))
        .route("/check", post(checks::validate))
        .route("/lending", post(checks::validate_lending))
        .route("/untranslated", post(checks::warn_untranslated))
        .route("/rollback", post(rollback::validate))
        .with_state(controller.clone())
        .merge(ledger::routes(controller.clone()))
        .layer(DefaultBodyLimit::max(MAX_BODY));
    let for_strangers = if controller.tls.authenticates() {
        let advice = "the webhooks need a client certificate from the authority in the Helm value authentication.webhookClientCA";
        for_anyone.fallback((StatusCode::UNAUTHORIZED, advice)).with_state(controller.clone())
    } else {
        router.clone()
    };
    let routers = Routers { for_certified: router, for_strangers };
    loop {
        // Running out of file descriptors, or a caller that hangs up, passes.
        let Ok((stream, _)) = listener.accept().await.inspect_err(|error| tracing::warn!("accepting a call: {error}"))
        else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // With no certificate yet the connection is closed, which also fails the readiness probe.
        let Some(tls) = controller.tls.get() else { continue };
        let routers = routers.clone();
        tokio::spawn(async move {
            if let Err(error) = answer_calls(stream, &tls, routers).await {
                tracing::debug!("a caller's connection ended: {error:#}");
            }
        });
    }
}

async fn answer_calls(stream: TcpStream, tls: &Tls, routers: Routers) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = tokio::time::timeout(HANDSHAKE_LIMIT, TlsAcceptor::from(tls.server.clone()).accept(stream)).await??;
    let is_certified = stream.get_ref().1.peer_certificates().is_some();
    let router = if is_certified { routers.for_certified } else { routers.for_strangers };
    let server = auto::Builder::new(TokioExecutor::new());
    server
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .await
        .map_err(anyhow::Error::from_boxed)
}
