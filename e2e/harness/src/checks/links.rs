//! Checks that each relative link of the manual leads to a file, and to a heading of it.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use regex::Regex;

/// The page without its blocks of code.
fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    anchor.retain(|character| character.is_alphanumeric() || matches!(character, '-' | '_'));
    anchor
}

fn leads_somewhere(page: &Path, link: &str) -> Result<bool> {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    if heading.is_empty() || !target.is_file() {
        return Ok(heading.is_empty() && target.exists());
    }
    Ok(prose(&fs::read_to_string(target)?).lines().any(|line| line.starts_with('#') && anchor(line) == heading))
}

/// `pages` has paths in `repo`, one on each line.
pub fn check(repo: &Path, pages: &str) -> Result<()> {
    let relative_link = Regex::new(r"\]\(([^):\s]+)\)")?;
    let mut broken = Vec::new();
    for page in pages.lines() {
        let path = repo.join(page);
        for found in relative_link.captures_iter(&prose(&fs::read_to_string(&path)?)) {
            if !leads_somewhere(&path, &found[1])? {
                broken.push(format!("{page}: {}", &found[1]));
            }
        }
    }
    ensure!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
    Ok(())
}
