//! The time that a report covers, and the periods into which it is cut.

use std::fmt;
use std::str::FromStr;

use anyhow::ensure;
use k8s_openapi::jiff::civil::DateTime;
use k8s_openapi::jiff::tz::TimeZone;
use k8s_openapi::jiff::{Span, SpanRelativeTo, Timestamp};
use serde::{Serialize, Serializer};

pub const MINUTE: i64 = 60;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;
const MOST_DAYS: i64 = 400;

/// A point in time, as a flag gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    SecondsAgo(i64),
    At(Timestamp),
}

/// From one time up to another, in seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Window {
    #[serde(serialize_with = "rfc_3339")]
    pub since: i64,
    #[serde(serialize_with = "rfc_3339")]
    pub until: i64,
}

fn timestamp(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap_or_default()
}

fn rfc_3339<S: Serializer>(seconds: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&timestamp(*seconds))
}

/// A time in UTC, by a pattern of `strftime`.
pub fn formatted(seconds: i64, pattern: &str) -> String {
    timestamp(seconds).strftime(pattern).to_string()
}

fn seconds_in(text: &str) -> Option<i64> {
    // Some mean months by it, and some minutes.
    if text.contains('M') {
        return None;
    }
    let span: Span = text.to_lowercase().parse().ok()?;
    let seconds = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.as_secs();
    Some(seconds.abs())
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Moment, String> {
        let text = text.trim();
        if let Ok(time) = text.parse() {
            return Ok(Moment::At(time));
        }
        if let Ok(time) = text.parse::<DateTime>().and_then(|time| TimeZone::UTC.to_timestamp(time))
            // That would drop the name of a time zone.
            && !text.contains('[')
        {
            return Ok(Moment::At(time));
        }
        let advice =
            "use a time ago such as 30d, 2w or 12h, a date such as 2026-12-01, or a time such as 2026-12-01T08:00:00Z";
        seconds_in(text).map(Moment::SecondsAgo).ok_or_else(|| advice.into())
    }
}

impl Moment {
    fn resolved(self, now: i64) -> i64 {
        match self {
            Moment::SecondsAgo(seconds) => now.saturating_sub(seconds),
            Moment::At(time) => time.as_second(),
        }
    }
}

impl Window {
    /// It ends now at the latest.
    pub fn between(since: Moment, until: Option<Moment>, now: Timestamp) -> anyhow::Result<Window> {
        let now = now.as_second();
        let window =
            Window { since: since.resolved(now), until: until.map_or(now, |until| until.resolved(now).min(now)) };
        ensure!(window.since < window.until, "--since must be in the past, and before --until");
        ensure!(window.seconds() <= MOST_DAYS * DAY, "--since: a report covers at most {MOST_DAYS} days; make several");
        Ok(window)
    }

    pub fn seconds(self) -> i64 {
        self.until - self.since
    }

    /// The length of a whole period: one bar of the chart.
    pub fn period_seconds(self) -> i64 {
        match self.seconds() {
            seconds if seconds <= 3 * HOUR => 5 * MINUTE,
            seconds if seconds <= 2 * DAY => HOUR,
            _ => DAY,
        }
    }

    /// They begin at round times, such as midnight, so the first and the last may be shorter.
    pub fn periods(self) -> Vec<Window> {
        let length = self.period_seconds();
        let mut periods = Vec::new();
        let mut since = self.since;
        while since < self.until {
            let until = ((since.div_euclid(length) + 1) * length).min(self.until);
            periods.push(Window { since, until });
            since = until;
        }
        periods
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pattern = "%Y-%m-%d %H:%M";
        write!(f, "{} to {} UTC", formatted(self.since, pattern), formatted(self.until, pattern))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(since: &str, until: Option<&str>) -> anyhow::Result<Window> {
        let now = "2027-01-10T09:30:00Z".parse().unwrap();
        Window::between(since.parse().unwrap(), until.map(|until| until.parse().unwrap()), now)
    }

    #[test]
    fn times_are_read_as_people_write_them() {
        for (since, start) in [
            ("30d", "2026-12-11 09:30"),
            ("30D", "2026-12-11 09:30"),
            ("2w", "2026-12-27 09:30"),
            ("1h30m", "2027-01-10 08:00"),
            ("2026-12-01", "2026-12-01 00:00"),
            ("2026-12-01 08:15", "2026-12-01 08:15"),
            ("2026-12-01T08:00:00+02:00", "2026-12-01 06:00"),
        ] {
            assert_eq!(window(since, None).unwrap().to_string(), format!("{start} to 2027-01-10 09:30 UTC"));
        }
        for text in
            ["", "30", "1mo", "1M", "2026-12-10T00:00[America/New_York]", "yesterday", "2026-13-01", "01/12/2026"]
        {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_window_is_in_the_past_and_of_a_bounded_length() {
        assert_eq!(window("2027-01-01", Some("2027-02-01")).unwrap(), window("2027-01-01", None).unwrap());
        for (since, until) in
            [("1d", Some("2d")), ("2028-01-01", None), ("0s", None), ("401d", None), ("1000000w", None)]
        {
            assert!(window(since, until).is_err(), "{since}");
        }
    }

    #[test]
    fn periods_cover_the_window_and_end_at_midnight() {
        let month = window("30d", None).unwrap();
        let periods = month.periods();
        assert_eq!(periods.len(), 31);
        assert_eq!(periods.iter().map(|period| period.seconds()).sum::<i64>(), month.seconds());
        assert!(periods[1..].iter().all(|period| period.since % DAY == 0));
    }
}
