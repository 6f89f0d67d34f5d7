//! Keeps a claim's devices while a container has them, though the kubelet has unprepared it. The sweep limits that time.
//!
//! Once a minute the kubelet unprepares the claims of pods that were deleted by force, even while their containers start
//! or stop. It is not given an error, since it would then take the call's other claims for prepared too.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::unprepare;
use crate::container_files::marks;
use crate::plugin::Plugin;
use crate::record::ClaimUid;
use crate::{cdi, processes};

/// The claims that the kubelet has unprepared, and that still have their devices. They get no CDI spec.
///
/// After a restart of the plugin, the sweep finds them as claims that no pod uses.
#[derive(Default)]
pub struct Leaving(Mutex<BTreeSet<ClaimUid>>);

impl Leaving {
    pub fn contains(&self, uid: &ClaimUid) -> bool {
        self.0.lock().contains(uid)
    }

    /// For a claim that has been released, or is prepared again.
    pub fn remove(&self, uid: &ClaimUid) {
        self.0.lock().remove(uid);
    }
}

/// Answers the kubelet: the claim is released now, or by the sweep once no container has it.
pub async fn unprepare_once_unused(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<()> {
    if !plugin.records.is_live(uid) {
        return unprepare(plugin, uid).await;
    }
    plugin.leaving.0.lock().insert(uid.clone());
    // With these gone, no container can be created or start after the look at the processes.
    cdi::remove(&plugin.settings.cdi_dir, uid)?;
    marks::remove(&plugin.settings, uid)?;
    if let Some(user) = release_if_unused(plugin, uid).await? {
        tracing::warn!("the claim keeps its devices while {user} runs in a container that has them");
    }
    Ok(())
}

/// Releases a claim that is leaving, or returns a process that still has it.
pub async fn release_if_unused(plugin: &Arc<Plugin>, uid: &ClaimUid) -> anyhow::Result<Option<String>> {
    let claim = uid.clone();
    let user = tokio::task::spawn_blocking(move || processes::user_of(&claim)).await?;
    if user.is_none() && plugin.leaving.contains(uid) {
        unprepare(plugin, uid).await?;
    }
    Ok(user)
}
