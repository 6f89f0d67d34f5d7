//! The empty file of each claim that is mounted into its containers, to tell whose a process is.
//!
//! Each claim has its own, so that a container that has been created cannot start once the file is gone. They are not in
//! the folder of the specs: while a file in that folder is mounted, the runtime does not notice if the folder is replaced.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;

use crate::record::ClaimUid;
use crate::settings::Settings;
use crate::storage;

fn folder(settings: &Settings) -> PathBuf {
    settings.host.run_dir.join("marks")
}

pub fn path(settings: &Settings, uid: &ClaimUid) -> PathBuf {
    folder(settings).join(uid.to_string())
}

/// Makes the claim's mark, unless it is there.
pub fn make(settings: &Settings, uid: &ClaimUid) -> anyhow::Result<()> {
    let mark = path(settings, uid);
    if !mark.exists() {
        fs::create_dir_all(folder(settings)).and_then(|()| fs::write(mark, "")).context("making the claim's mark")?;
    }
    Ok(())
}

pub fn remove(settings: &Settings, uid: &ClaimUid) -> anyhow::Result<()> {
    storage::remove(&path(settings, uid)).context("removing the claim's mark")
}

/// Removes the marks of the claims that are no longer prepared.
pub fn remove_unless(settings: &Settings, is_prepared: impl Fn(&ClaimUid) -> bool) -> anyhow::Result<()> {
    let marked = storage::names_in(&folder(settings)).into_iter().filter_map(|name| ClaimUid::try_from(name).ok());
    for uid in marked.filter(|uid| !is_prepared(uid)) {
        remove(settings, &uid)?;
    }
    Ok(())
}
