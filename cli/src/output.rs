//! Formats, tables and colour. Colour is written always, and taken out where the output is no terminal.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::sync::{Mutex, PoisonError};

use anstyle::{AnsiColor, Style};
use clap::{Args, ValueEnum};
use serde::Serialize;
use tessera_api::gpunode::Level;

pub const BOLD: Style = Style::new().bold();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const RED: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Wide,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct Output {
    /// How to print the answer
    #[arg(short = 'o', long = "output", value_enum, ignore_case = true, default_value = "text")]
    pub format: Format,
}

impl Format {
    /// `value` in this format, or what `text` makes of it. `text` is told whether to be wide.
    pub fn render(self, value: &impl Serialize, text: impl FnOnce(bool) -> String) -> anyhow::Result<String> {
        Ok(match self {
            Format::Text | Format::Wide => text(self == Format::Wide),
            Format::Json => serde_json::to_string_pretty(value)? + "\n",
            Format::Yaml => serde_saphyr::to_string(value)?,
        })
    }

    /// Prints what [`Format::render`] gives.
    pub fn show(self, value: &impl Serialize, text: impl FnOnce(bool) -> String) -> anyhow::Result<()> {
        print(&self.render(value, text)?)
    }
}

/// A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut out = anstream::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// The lines of [`warn_once`].
struct Warnings {
    printed: BTreeSet<String>,
    /// Those that have come up since the last call of [`take_warnings`].
    recent: BTreeSet<String>,
}

impl Warnings {
    const fn new() -> Warnings {
        Warnings { printed: BTreeSet::new(), recent: BTreeSet::new() }
    }

    /// Returns whether the warning has yet to be printed.
    fn note(&mut self, text: &str) -> bool {
        self.recent.insert(warning_line(text));
        self.printed.insert(warning_line(text))
    }

    fn take_recent(&mut self) -> String {
        std::mem::take(&mut self.recent).into_iter().collect()
    }
}

static WARNINGS: Mutex<Warnings> = Mutex::new(Warnings::new());

fn warning_line(text: &str) -> String {
    format!("warning: {}\n", plain(text))
}

pub fn warn(text: &str) {
    eprint!("{}", warning_line(text));
}

/// Prints a warning, but only once, however often `--watch` comes across it.
pub fn warn_once(text: &str) {
    let is_new = WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).note(text);
    if is_new {
        warn(text);
    }
}

/// What [`warn_once`] has come across since the last call.
pub fn take_warnings() -> String {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).take_recent()
}

pub fn paint(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn level(level: Level) -> String {
    match level {
        Level::Ok => paint(GREEN, "ok"),
        Level::Warning => paint(YELLOW, "warning"),
        Level::Error => paint(RED, "error"),
    }
}

/// Text from elsewhere, without the characters that a terminal would act on.
pub fn plain(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n', " ")
}

/// How many characters of a cell show, which leaves out its colour codes.
fn visible_width(cell: &str) -> usize {
    anstream::adapter::strip_str(cell).map(|part| part.chars().count()).sum()
}

/// Rows under a header, in columns as wide as they need to be. Cells beyond the header's last are left out.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut all_rows = vec![Vec::from_iter(header.iter().map(|title| paint(BOLD, title)))];
    all_rows.extend(rows);
    let mut widths = vec![0; header.len()];
    for row in &all_rows {
        for (cell, width) in row.iter().zip(&mut widths) {
            *width = visible_width(cell).max(*width);
        }
    }
    let mut text = String::new();
    for row in &all_rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(&widths) {
            line += cell;
            line += &" ".repeat(width + 2 - visible_width(cell));
        }
        text += line.trim_end();
        text += "\n";
    }
    text
}

/// The words of a model's name in lower case, joined by hyphens.
pub fn hyphenated(name: &str) -> String {
    let words: Vec<&str> =
        name.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    words.join("-").to_lowercase()
}

/// Such as `3 pods` or `1 pod`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A number of GPUs, to two places at most.
pub fn gpus(number: f64) -> String {
    // Adding zero turns -0 into 0.
    format!("{}", (number * 100.0).round() / 100.0 + 0.0)
}

/// Memory, to one place at most.
pub fn memory(mib: u32) -> String {
    if mib < 1024 { format!("{mib}Mi") } else { format!("{}Gi", (f64::from(mib) / 102.4).round() / 10.0) }
}

/// A time as kubectl writes ages.
pub fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// Reads a time such as `90s`, `1h30m` or `0`, for a flag.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    let text = if text.parse::<u32>().is_ok() { format!("{text}s") } else { text.into() };
    let parsed = text.parse::<k8s_openapi::jiff::SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
    parsed.ok_or_else(|| "use a time such as 90s, 10m or 2h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_printed_once_and_stays_on_the_screen_only_while_it_holds() {
        let mut warnings = Warnings::new();
        assert!(warnings.note("no loans") && warnings.note("no taints"));
        assert_eq!(warnings.take_recent(), "warning: no loans\nwarning: no taints\n");
        assert!(!warnings.note("no taints"));
        assert_eq!(warnings.take_recent(), "warning: no taints\n");
        assert_eq!(warnings.take_recent(), "");
    }
}
