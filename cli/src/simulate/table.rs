//! Reads a CSV file as people save it: with a BOM or in UTF-16, with any line ending, with commas, semicolons or
//! tabs, with a title above the header, and with headers in any letter case.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};

const MAX_MIB: u64 = 256;
/// The header is looked for in this many lines.
const HEADER_WITHIN: usize = 20;
/// Both kinds of file have this column, so it marks the header.
const MARK: &str = "cpu_milli";

pub struct Table {
    header: Vec<String>,
    /// With their line numbers.
    rows: Vec<(usize, csv::StringRecord)>,
    is_comma_separated: bool,
}

/// A column, and its name for messages.
#[derive(Clone, Copy)]
pub struct Column {
    index: usize,
    name: &'static str,
}

pub struct Row<'a> {
    line: usize,
    cells: &'a csv::StringRecord,
    is_comma_separated: bool,
}

fn normalized(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

fn occurrences(text: &str, wanted: u8) -> usize {
    text.bytes().filter(|&byte| byte == wanted).count()
}

pub fn read(path: &Path) -> anyhow::Result<Table> {
    parse(&crate::files::read(path, MAX_MIB)?)
}

pub fn parse(text: &str) -> anyhow::Result<Table> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let found =
        text.split_inclusive('\n').take(HEADER_WITHIN).enumerate().find(|(_, line)| normalized(line).contains(MARK));
    let (skipped, line) = found.with_context(|| format!("line 1: no header with a column {MARK}; add one"))?;
    let delimiter =
        [b'\t', b';', b','].into_iter().max_by_key(|&delimiter| occurrences(line, delimiter)).unwrap_or(b',');
    let body = &text[text.split_inclusive('\n').take(skipped).map(str::len).sum()..];
    let mut builder = csv::ReaderBuilder::new();
    let mut reader = builder.delimiter(delimiter).flexible(true).trim(csv::Trim::All).from_reader(body.as_bytes());
    let header: Vec<String> = reader.headers()?.iter().map(normalized).collect();
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record?;
        // A record's position is that of the blank lines before it.
        let (line, offset) =
            record.position().map_or((0, 0), |position| (position.line() as usize, position.byte() as usize));
        let blank_lines = body.as_bytes()[offset..].iter().take_while(|&&byte| byte == b'\n').count();
        let line = skipped + line + blank_lines;
        // A cell may have several lines, but none that is a whole row.
        let is_row = |text: &str| occurrences(text, delimiter) + 1 >= header.len();
        if let Some(index) = record.iter().position(|cell| cell.lines().skip(1).any(is_row)) {
            bail!("line {line}, column {}: the quote takes in the next rows; close it", index + 1);
        }
        let extra = record.iter().skip(header.len()).any(|cell| !cell.is_empty());
        ensure!(
            !extra,
            "line {line}, column {}: more cells than the header has; quote any that hold the separator",
            header.len() + 1
        );
        if record.iter().any(|cell| !cell.is_empty()) {
            rows.push((line, record));
        }
    }
    Ok(Table { header, rows, is_comma_separated: delimiter == b',' })
}

impl Table {
    /// The column with one of these names, if there is one.
    pub fn optional(&self, names: &[&'static str]) -> anyhow::Result<Option<Column>> {
        let Some(name) = names.iter().find(|name| self.header.iter().any(|title| title == *name)) else {
            return Ok(None);
        };
        let mut found =
            self.header.iter().enumerate().filter(|(_, title)| title == name).map(|(index, _)| Column { index, name });
        let first = found.next();
        ensure!(found.next().is_none(), "the header has two columns {name}; remove one");
        Ok(first)
    }

    pub fn column(&self, names: &[&'static str]) -> anyhow::Result<Column> {
        self.optional(names)?.with_context(|| format!("the header has no column {}; add it", names[0]))
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.rows.iter().map(|(line, cells)| Row { line: *line, cells, is_comma_separated: self.is_comma_separated })
    }
}

impl Row<'_> {
    pub fn text(&self, column: Column) -> &str {
        self.cells.get(column.index).unwrap_or_default()
    }

    pub fn error(&self, column: Column, fix: &str) -> anyhow::Error {
        let value: String = self.text(column).chars().take(40).collect();
        anyhow!("line {}, column {} ({}): {value:?} {fix}", self.line, column.index + 1, column.name)
    }

    /// A whole number up to `most`.
    pub fn number(&self, column: Column, most: u64) -> anyhow::Result<u64> {
        let fix =
            || self.error(column, &format!("is not allowed; use a whole number from 0 to {most}, in plain digits"));
        super::number::whole(self.text(column), self.is_comma_separated, most).ok_or_else(fix)
    }
}
