//! Writes files so that a reader sees the old content or the new, never a part.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

fn temporary(path: &Path) -> PathBuf {
    path.with_extension("tmp")
}

/// Replaces `path`. The content may be lost in a power cut.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::write(temporary(path), content)?;
    fs::rename(temporary(path), path)
}

/// Replaces `path` and returns once the content and the name are on disk.
pub fn replace_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::create(temporary(path))?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(temporary(path), path)?;
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

/// Removes `path`, and what an interrupted write of it left, if they exist.
pub fn remove(path: &Path) -> io::Result<()> {
    for file in [&temporary(path), path] {
        match fs::remove_file(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other?,
        }
    }
    Ok(())
}

/// The names in a folder, sorted. A folder that cannot be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
