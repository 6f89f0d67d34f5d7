//! The kubelet's gRPC protocols. Protobuf types stay in here.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use tessera_api::names::DRIVER;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::host::cdi;
use crate::plugin::Plugin;
use crate::record::ClaimUid;
use crate::state::metrics::call_labels;
use crate::{prepare, storage};

/// The DRA protocol, with a client for tools that stand in for the kubelet.
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

mod health {
    tonic::include_proto!("v1alpha1");
}

mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The name of the DRA socket in the plugin's folder.
pub const SOCKET: &str = "tessera.sock";
/// The kubelet takes health for stale after 30 s.
const HEALTH_EVERY: Duration = Duration::from_secs(10);
const CHECK_SOCKETS_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Service {
    plugin: Arc<Plugin>,
}

/// A socket's file, removed on drop so that the kubelet sees the plugin go.
struct SocketFile {
    path: PathBuf,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if let Err(error) = storage::remove(&self.path) {
            tracing::warn!("removing the socket {}: {error}", self.path.display());
        }
    }
}

fn listen(path: &Path) -> anyhow::Result<(SocketFile, UnixListenerStream)> {
    storage::remove(path)?;
    let listener = tokio::net::UnixListener::bind(path).with_context(|| format!("listening on {}", path.display()))?;
    Ok((SocketFile { path: path.into() }, UnixListenerStream::new(listener)))
}

/// Serves the kubelet while NVIDIA's DRA driver does not. Both have one name, so the kubelet would send its claims here.
pub(crate) async fn serve(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    // A prepare that came before the first look at the GPUs would fail, and the kubelet is slow to retry.
    if tokio::time::timeout(Duration::from_secs(30), plugin.scanned()).await.is_err() {
        tracing::warn!("the first look at the GPUs is not over; serving the kubelet all the same");
    }
    let mut starts = plugin.yields_kubelet.subscribe();
    let mut stops = plugin.yields_kubelet.subscribe();
    loop {
        starts.wait_for(|yields| *yields == Some(false)).await?;
        tokio::select! {
            result = register(&plugin) => result?,
            _ = stops.wait_for(|yields| *yields == Some(true)) => {}
        }
        plugin.registered.send_replace(false);
    }
}

async fn until_one_is_gone(files: [&SocketFile; 2]) {
    while files.iter().all(|file| file.path.exists()) {
        tokio::time::sleep(CHECK_SOCKETS_EVERY).await;
    }
    tracing::warn!("a socket's file was removed, so the plugin registers again");
}

/// Returns if a socket's file is removed, as by a plugin that ends after this one has started.
async fn register(plugin: &Arc<Plugin>) -> anyhow::Result<()> {
    let service = Service { plugin: plugin.clone() };
    let (dra_file, dra) = listen(&plugin.settings.state_dir().join(SOCKET))?;
    // The kubelet sends the escaped path as the HTTP/2 authority, which h2 accepts only as user info, before an `@`.
    let (registry_file, registry) =
        listen(&plugin.settings.kubelet_dir.join(format!("plugins_registry/{DRIVER}@reg.sock")))?;
    let dra = Server::builder()
        .add_service(dra::dra_plugin_server::DraPluginServer::new(service.clone()))
        .add_service(health::dra_resource_health_server::DraResourceHealthServer::new(service.clone()))
        .serve_with_incoming(dra);
    let registry = Server::builder()
        .add_service(registration::registration_server::RegistrationServer::new(service))
        .serve_with_incoming(registry);
    tokio::select! {
        result = dra => result?,
        result = registry => result?,
        () = until_one_is_gone([&dra_file, &registry_file]) => {}
    }
    Ok(())
}

#[tonic::async_trait]
impl registration::registration_server::Registration for Service {
    async fn get_info(
        &self,
        _: Request<registration::InfoRequest>,
    ) -> Result<Response<registration::PluginInfo>, Status> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.plugin.settings.state_dir().join(SOCKET).display().to_string(),
            supported_versions: vec!["v1.DRAPlugin".into(), "v1alpha1.DRAResourceHealth".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        if status.plugin_registered {
            self.plugin.registered.send_replace(true);
            self.plugin.changed.send_replace(());
            tracing::info!("registered with the kubelet");
        } else {
            tracing::error!("the kubelet refused the plugin: {}", status.error);
        }
        Ok(Response::new(registration::RegistrationStatusResponse {}))
    }
}

/// Runs one claim's part of a call in a span of its own. A failure becomes that claim's error text.
async fn for_claim<T: Default>(
    plugin: &Plugin,
    call: &'static str,
    claim: &dra::Claim,
    work: impl AsyncFnOnce(ClaimUid) -> anyhow::Result<T>,
) -> (T, String) {
    let span = tracing::info_span!("claim", call, name = claim.name, namespace = claim.namespace, uid = claim.uid);
    let start = Instant::now();
    let result = async { work(claim.uid.clone().try_into()?).await }.instrument(span.clone()).await;
    plugin.metrics.calls.get_or_create(&call_labels(call, result.is_err())).observe(start.elapsed().as_secs_f64());
    let _entered = span.enter();
    match result {
        Ok(value) => {
            tracing::info!("done");
            (value, String::new())
        }
        Err(error) => {
            tracing::warn!("{error:#}");
            (T::default(), format!("{error:#}"))
        }
    }
}

impl Service {
    async fn prepare(&self, claim: dra::Claim) -> (String, dra::NodePrepareResourceResponse) {
        let work = async |uid| {
            let record = prepare::prepare(&self.plugin, &claim.namespace, &claim.name, &uid).await?;
            let devices = record.devices.iter().enumerate().map(|(index, device)| dra::Device {
                request_names: vec![device.request.clone()],
                pool_name: self.plugin.settings.node.clone(),
                device_name: device.id.to_string(),
                cdi_device_ids: vec![cdi::device_id(&uid, index)],
            });
            Ok(devices.collect())
        };
        let (devices, error) = for_claim(&self.plugin, "prepare", &claim, work).await;
        (claim.uid, dra::NodePrepareResourceResponse { devices, error })
    }

    async fn unprepare(&self, claim: dra::Claim) -> (String, dra::NodeUnprepareResourceResponse) {
        let ((), error) = for_claim(&self.plugin, "unprepare", &claim, async |uid| {
            prepare::unprepare_once_unused(&self.plugin, &uid).await
        })
        .await;
        (claim.uid, dra::NodeUnprepareResourceResponse { error })
    }

    /// The health of every prepared device, which is that of its GPU.
    fn health(&self) -> health::NodeWatchResourcesResponse {
        let records = self.plugin.records.all();
        let devices = records.iter().flat_map(|record| &record.devices).map(|device| {
            let why_unhealthy = self.plugin.unhealthy(&device.id.gpu);
            let status =
                if why_unhealthy.is_some() { health::HealthStatus::Unhealthy } else { health::HealthStatus::Healthy };
            let pool_name = self.plugin.settings.node.clone();
            let device_name = device.id.to_string();
            health::DeviceHealth {
                device: Some(health::DeviceIdentifier { pool_name, device_name }),
                health: status.into(),
                last_updated_time: k8s_openapi::jiff::Timestamp::now().as_second(),
                message: why_unhealthy.unwrap_or_default(),
            }
        });
        health::NodeWatchResourcesResponse { devices: devices.collect() }
    }
}

#[tonic::async_trait]
impl dra::dra_plugin_server::DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<dra::NodePrepareResourcesRequest>,
    ) -> Result<Response<dra::NodePrepareResourcesResponse>, Status> {
        let claims = join_all(request.into_inner().claims.into_iter().map(|claim| self.prepare(claim))).await;
        Ok(Response::new(dra::NodePrepareResourcesResponse { claims: claims.into_iter().collect() }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<dra::NodeUnprepareResourcesRequest>,
    ) -> Result<Response<dra::NodeUnprepareResourcesResponse>, Status> {
        let claims = join_all(request.into_inner().claims.into_iter().map(|claim| self.unprepare(claim))).await;
        Ok(Response::new(dra::NodeUnprepareResourcesResponse { claims: claims.into_iter().collect() }))
    }
}

#[tonic::async_trait]
impl health::dra_resource_health_server::DraResourceHealth for Service {
    type NodeWatchResourcesStream = BoxStream<'static, Result<health::NodeWatchResourcesResponse, Status>>;

    async fn node_watch_resources(
        &self,
        _: Request<health::NodeWatchResourcesRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>, Status> {
        let mut changed = self.plugin.changed.subscribe();
        changed.mark_changed();
        let updates = futures::stream::unfold((self.clone(), changed), |(service, mut changed)| async move {
            let _ = tokio::time::timeout(HEALTH_EVERY, changed.changed()).await;
            // The kubelet writes a file for each update, so a burst of changes is sent as one.
            tokio::time::sleep(Duration::from_secs(1)).await;
            changed.mark_unchanged();
            Some((Ok(service.health()), (service, changed)))
        });
        Ok(Response::new(updates.boxed()))
    }
}
