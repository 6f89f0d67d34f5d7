//! `--watch`: shows the status again whenever it has changed.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;

use crate::output::{Format, take_warnings, warn};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The pause is this many times as long as a reading took, so that a large cluster is not read all the time.
const PAUSE_FACTOR: u32 = 10;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(PartialEq)]
struct Reading {
    status: String,
    warnings: String,
}

/// Whether each status replaces the last on the screen, which also clears the warnings that were printed.
fn redraws(format: Format) -> bool {
    matches!(format, Format::Text | Format::Wide) && std::io::stdout().is_terminal()
}

fn show(format: Format, Reading { status, warnings }: &Reading) -> std::io::Result<()> {
    let time = Timestamp::now().strftime("%H:%M:%S UTC");
    let text = match format {
        Format::Json => status.into(),
        Format::Yaml => format!("---\n{status}"),
        Format::Text | Format::Wide if redraws(format) => {
            // Past the stream that takes colours out, since this is needed with NO_COLOR too.
            write!(std::io::stdout(), "{CLEAR_SCREEN}")?;
            format!("{status}\n{warnings}Last changed at {time}. Press Ctrl-C to stop.\n")
        }
        Format::Text | Format::Wide => format!("--- {time}\n{status}"),
    };
    let mut out = anstream::stdout();
    out.write_all(text.as_bytes())?;
    out.flush()
}

/// Runs until it is interrupted or nobody reads its output. Only a failure of the first reading ends it.
pub async fn run(format: Format, read: impl AsyncFn() -> anyhow::Result<String>) -> anyhow::Result<()> {
    let mut shown: Option<Result<Reading, String>> = None;
    loop {
        let began = Instant::now();
        let status = read().await;
        let warnings = if redraws(format) { take_warnings() } else { String::new() };
        let reading = match status {
            Ok(status) => Ok(Reading { status, warnings }),
            Err(error) if shown.is_none() => return Err(error),
            Err(error) => Err(format!("{error:#}")),
        };
        if shown.as_ref() != Some(&reading) {
            match &reading {
                Ok(reading) => match show(format, reading) {
                    Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
                    written => written?,
                },
                Err(error) => warn(&format!("the status above may be out of date, and is read again: {error}")),
            }
        }
        shown = Some(reading);
        tokio::time::sleep((began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}
