//! Keeps a claim's devices while a container has them, though the kubelet has unprepared it. The sweep limits that time.
//!
//! Once a minute the kubelet unprepares the claims of pods that were deleted by force, even while their containers start
//! or stop. It is not given an error, since it would then take the call's other claims for prepared too.

use std::sync::Arc;

use super::unprepare;
use crate::host::container_files::marks;
use crate::host::{cdi, processes};
use crate::plugin::Plugin;
use crate::record::ClaimUid;

/// Answers the kubelet: the claim is released now, or by the sweep once no container has it.
pub async fn unprepare_once_unused(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<()> {
    if !plugin.records.is_live(uid) {
        return unprepare(plugin, uid).await;
    }
    plugin.deferred_releases.insert(uid);
    // With these gone, no container can be created or start after the look at the processes.
    cdi::remove(&plugin.settings.cdi_dir, uid)?;
    marks::remove(&plugin.settings, uid)?;
    if let Some(user) = release_if_unused(plugin, uid).await? {
        tracing::warn!("the claim keeps its devices while {user} runs in a container that has them");
    }
    Ok(())
}

/// Releases a claim whose release was deferred, or returns a process that still has it.
pub async fn release_if_unused(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<Option<String>> {
    let claim = uid.clone();
    let user = tokio::task::spawn_blocking(move || processes::user_of(&claim)).await?;
    if user.is_none() && plugin.deferred_releases.contains(uid) {
        unprepare(plugin, uid).await?;
    }
    Ok(user)
}
