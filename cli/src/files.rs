//! Reads text as people save it: with a BOM, in UTF-16, and with any line ending.

use std::io::Read;
use std::path::Path;

use anyhow::ensure;

/// The text of a file of at most `max_mib`, or of standard input for `-`. What is no text becomes U+FFFD.
pub fn read_lossy(path: &Path, max_mib: u64) -> anyhow::Result<String> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    source.take((max_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "the file is larger than {max_mib} MiB; split it");
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The same for a file of which no character may be lost.
pub fn read(path: &Path, max_mib: u64) -> anyhow::Result<String> {
    let text = read_lossy(path, max_mib)?;
    ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "the file is not UTF-8; save it as UTF-8");
    Ok(text)
}
