//! Formats, tables and colour. Colour is written always, and taken out where the output is no terminal.

use std::io::{ErrorKind, Write};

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
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

/// Rows under a header, in columns as wide as they need to be.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = Vec::from_iter(std::iter::once(header.iter().map(|it| paint(BOLD, it)).collect()).chain(rows));
    let width = |cell: &String| anstream::adapter::strip_str(cell).map(|part| part.chars().count()).sum::<usize>();
    let widths = Vec::from_iter(
        (0..header.len()).map(|at| rows.iter().filter_map(|row| row.get(at)).map(width).max().unwrap_or(0)),
    );
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, room)| format!("{cell}{:1$}", "", room + 2 - width(cell)));
        format!("{}\n", String::from_iter(cells).trim_end())
    };
    rows.iter().map(line).collect()
}

/// Such as `3 pods` or `1 pod`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A number of GPUs, to two places at most.
pub fn gpus(number: f64) -> String {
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
    let parsed = text.parse::<k8s_openapi::jiff::SignedDuration>().ok().and_then(|it| it.try_into().ok());
    parsed.ok_or_else(|| "use a time such as 90s, 10m or 2h".into())
}
