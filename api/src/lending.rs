//! Lending idle GPUs: what pods agree to, the names of lent devices, and what a plugin reports of its loans.
//!
//! An *owner* has a GPU of its own, and agrees that it is lent while it is idle. A *guest* runs on such a GPU.

mod report;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;
use serde::{Deserialize, Serialize};

pub use self::report::{Participant, Report, Role, Standing, Totals};
use crate::config::quoted;
use crate::device_id::{DeviceId, Part, Share, Strategy};
use crate::names::LABEL_ALLOW_OPPORTUNISTIC;

/// The first release of NVIDIA's driver with which a pod is suspended.
pub const FIRST_DRIVER: u32 = 580;
const LENT: &str = "-lent";
const LONGEST_IDLE_TIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Reads `tessera.dev/suspend-after`. `never` gives `None`.
pub fn parse_suspend_after(text: &str) -> Result<Option<Duration>, String> {
    let lower = format!("{:.40}", text.trim()).to_ascii_lowercase();
    if lower == "never" {
        return Ok(None);
    }
    match lower.parse::<SignedDuration>().map(Duration::try_from) {
        Ok(Ok(time)) if (Duration::from_secs(1)..=LONGEST_IDLE_TIME).contains(&time) => Ok(Some(time)),
        _ => Err(format!(
            "{} is not a time from 1s to 720h; use one such as \"5m\" or \"1h30m\", or \"never\"",
            quoted(text)
        )),
    }
}

/// Whether a namespace with these labels has an administrator's consent to guests.
pub fn allows_guests(labels: Option<&BTreeMap<String, String>>) -> bool {
    labels
        .and_then(|labels| labels.get(LABEL_ALLOW_OPPORTUNISTIC))
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// How a guest leaves when the owner returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Departure {
    Suspend,
    Evict,
}

impl Departure {
    /// Reads `tessera.dev/opportunistic`.
    pub fn parse(text: &str) -> Result<Departure, String> {
        match text.trim() {
            word if word.eq_ignore_ascii_case("suspend") => Ok(Departure::Suspend),
            word if word.eq_ignore_ascii_case("evict") => Ok(Departure::Evict),
            _ => Err(format!(
                "{} does not say what happens when the GPU's owner returns; use \"suspend\" or \"evict\"",
                quoted(text)
            )),
        }
    }
}

/// What `kubectl gpu suspend` and `resume` write on a pod. A plugin acts once on each new value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Command {
    Suspend,
    Resume,
}

impl Command {
    /// Reads the first word. Anything may follow it, to tell one command from the next.
    pub fn parse(text: &str) -> Result<Command, String> {
        let word = text.split_whitespace().next().unwrap_or_default();
        let is_named = |command: &Command| command.to_string().eq_ignore_ascii_case(word);
        let command = [Command::Suspend, Command::Resume].into_iter().find(is_named);
        command.ok_or_else(|| format!("{} is no command; use `kubectl gpu suspend` or `resume`", quoted(text)))
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Command::Suspend => "suspend",
            Command::Resume => "resume",
        })
    }
}

/// Whether a process on such a device can be suspended.
pub fn can_be_suspended(part: Part) -> bool {
    matches!(part, Part::Whole | Part::Share(Share { strategy: Strategy::TimeSlicing, .. }))
}

/// The name of a guest's device. Version 0.1 counts it as the whole GPU.
pub fn lent_name(device: &DeviceId) -> String {
    format!("{device}{LENT}")
}

/// The reverse of [`lent_name`].
pub fn lent_device(name: &str) -> Option<DeviceId> {
    name.strip_suffix(LENT)?.parse().ok().filter(|device: &DeviceId| can_be_suspended(device.part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        for (text, seconds) in [("5m", 300), (" 90S\r\n", 90), ("1h30m", 5400), ("2 hours", 7200), ("1.5h", 5400)] {
            assert_eq!(parse_suspend_after(text), Ok(Some(Duration::from_secs(seconds))), "{text}");
        }
        assert_eq!(parse_suspend_after("Never"), Ok(None));
        for text in ["", "5", "0s", "-5m", "500ms", "721h", "true", "soon"] {
            assert!(parse_suspend_after(text).is_err_and(|problem| problem.contains("\"5m\"")), "{text}");
        }
    }

    #[test]
    fn a_lent_device_is_one_that_can_be_suspended_and_counts_as_whole_where_it_is_unknown() {
        for name in ["gpu-0000-65-00-0", "gpu-0000-65-00-0-timeslice-10240-0"] {
            let device: DeviceId = name.parse().expect("a device");
            assert_eq!(lent_device(&lent_name(&device)), Some(device.clone()));
            assert_eq!(lent_device(name), None);
            assert_eq!(DeviceId::of_allocation(&lent_name(&device)).map(|device| device.part), Some(Part::Whole));
        }
        assert_eq!(lent_device("gpu-0000-65-00-0-mps-10240-0-lent"), None);
    }

    #[test]
    fn words_are_read_in_any_letter_case() {
        assert_eq!(Departure::parse(" Suspend"), Ok(Departure::Suspend));
        assert!(Departure::parse("true").is_err_and(|problem| problem.contains("\"evict\"")));
        assert_eq!(Command::parse("RESUME 2026-01-01T00:00:00Z"), Ok(Command::Resume));
        assert!(Command::parse("").is_err());
    }
}
