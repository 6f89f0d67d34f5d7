//! Reads text as people save it: with a BOM, in UTF-16, and with any line ending.

use std::io::Read;
use std::path::Path;

use anyhow::ensure;

/// The text of a file of at most `max_mib`, or of standard input for `-`.
pub fn read(path: &Path, max_mib: u64) -> anyhow::Result<String> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    source.take((max_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "the file is larger than {max_mib} MiB; split it");
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "the file is not UTF-8; save it as UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
