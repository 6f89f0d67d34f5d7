//! The HTTPS server of the admission webhooks. All of them fail open, so nothing waits on a controller that is down.

mod checks;
mod ledger;
mod pods;
mod review;
mod translate;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tessera_runtime::metrics::listen;
use tokio_rustls::TlsAcceptor;

use crate::Controller;

/// A review holds two objects, and the API server takes none over 3 MiB.
const MAX_BODY: usize = 7 << 20;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

pub async fn serve(controller: Arc<Controller>) -> anyhow::Result<()> {
    let listener = listen(controller.settings.address, controller.settings.port).await?;
    let router = Router::new()
        .route("/ready", get(|| async { "ok" }))
        .route("/pods", post(pods::mutate))
        .route("/translate", post(pods::translate))
        .route("/check", post(checks::validate))
        .with_state(controller.clone())
        .merge(ledger::routes(controller.clone()))
        .layer(DefaultBodyLimit::max(MAX_BODY));
    loop {
        // Running out of file descriptors, or a caller that hangs up, passes.
        let Ok((stream, _)) = listener.accept().await.inspect_err(|error| tracing::warn!("accepting a call: {error}"))
        else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // With no certificate yet the connection is closed, which also fails the readiness probe.
        let Some(tls) = controller.tls.get() else { continue };
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(async move {
            let _ = stream.set_nodelay(true);
            if let Ok(Ok(stream)) =
                tokio::time::timeout(HANDSHAKE_LIMIT, TlsAcceptor::from(tls.server.clone()).accept(stream)).await
            {
                let _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
            }
        });
    }
}
