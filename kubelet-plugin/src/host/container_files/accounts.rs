//! The account of each share that has a view: an empty file, on which the share's library keeps locks.
//!
//! Its name in a container tells that library the GPU, the size, and whether to refuse what does not fit.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, bail};
use tessera_api::device_id::Part;

use super::VIEW;
use crate::host::cdi::Mount;
use crate::record::{ClaimUid, Device};
use crate::settings::Settings;
use crate::storage;

fn folder(settings: &Settings) -> PathBuf {
    settings.container_dir().join("accounts")
}

/// Makes the account of the claim's device at `position`, unless it is there, and returns its mount.
pub fn open(settings: &Settings, uid: &ClaimUid, position: usize, device: &Device) -> anyhow::Result<Mount> {
    let Part::Share(share) = device.id.part else { bail!("{} is no share", device.id) };
    let name = format!("{uid}.{position}");
    let host = folder(settings).join(&name);
    let make = || {
        if !host.exists() {
            fs::create_dir_all(folder(settings))?;
            fs::write(&host, "")?;
        }
        fs::set_permissions(&host, Permissions::from_mode(0o444))
    };
    make().context("making the share's account")?;
    let mode = if settings.report_overruns_only { "report" } else { "enforce" };
    let container = format!("{VIEW}/accounts/{}.{}.{mode}.{name}", device.gpu_uuid, share.memory_mib);
    Ok(Mount { host, container: container.into() })
}

/// Removes the accounts of the claims that are no longer prepared.
pub fn remove_unless(settings: &Settings, is_prepared: impl Fn(&ClaimUid) -> bool) -> anyhow::Result<()> {
    for name in storage::names_in(&folder(settings)) {
        let uid = name.split('.').next().and_then(|uid| ClaimUid::try_from(uid.to_owned()).ok());
        if uid.is_none_or(|uid| !is_prepared(&uid)) {
            fs::remove_file(folder(settings).join(&name)).with_context(|| format!("removing the account {name}"))?;
        }
    }
    Ok(())
}
