//! A record's file, made and synced while the claim is still being read from the API server.
//!
//! The record is then written over its spaces. That leaves one block to sync, and no change to the file system's own data.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::ClaimUid;

const SPACES: [u8; 4096] = [b' '; 4096];

pub struct Blank {
    pub uid: ClaimUid,
    file: File,
}

/// Whether a file with this content never got its record.
pub fn is_blank(content: &[u8]) -> bool {
    content == SPACES
}

impl Blank {
    /// The name is taken only once the file is whole, and never from another file.
    pub fn create(uid: ClaimUid, folder: &Path, path: &Path) -> io::Result<Blank> {
        let mut draft = tempfile::Builder::new().suffix(".tmp").tempfile_in(folder)?;
        draft.write_all(&SPACES)?;
        let file = draft.persist_noclobber(path)?;
        file.sync_all()?;
        File::open(folder)?.sync_all()?;
        Ok(Blank { uid, file })
    }

    /// Returns once `record` is on disk. One that a power cut tears is found damaged, and is rebuilt.
    pub fn fill(self, record: &[u8]) -> io::Result<()> {
        self.file.write_all_at(record, 0)?;
        self.file.sync_data()
    }
}
