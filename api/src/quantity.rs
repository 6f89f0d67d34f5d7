//! Kubernetes resource quantities, such as `80Gi`, `500m` and `1e3`.
//!
//! A quantity is a whole number of billionths, the finest unit Kubernetes keeps, so parsing and comparison are exact.
//! The spelling is not kept: `1Ki` equals `1024`.

use std::str::FromStr;

const NANOS_PER_UNIT: i128 = 1_000_000_000;
const NANOS_PER_MILLI: i128 = 1_000_000;
/// The longest text that is parsed.
const MAX_TEXT_BYTES: usize = 64;
/// Kubernetes caps a quantity with a binary suffix at the largest 64-bit integer.
const MAX_BINARY_NANOS: i128 = i64::MAX as i128 * NANOS_PER_UNIT;
/// Every other quantity is capped at 10^28 units, which leaves room in an `i128` to add two of them.
const MAX_NANOS: i128 = 10_i128.pow(37);
/// The suffixes for 1024^1 to 1024^6.
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// A Kubernetes quantity, ordered by value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(i128);

/// Text that is not a quantity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a quantity: write a number with an optional suffix, such as \"16Gi\", \"500m\" or \"2\"")]
pub struct QuantityError {
    text: String,
}

impl QuantityError {
    fn new(text: &str) -> Self {
        let shown = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        Self { text: if shown.len() < text.len() { format!("{shown}...") } else { shown.to_owned() } }
    }
}

impl Quantity {
    /// A whole number of units: bytes, devices, percent.
    pub const fn from_units(units: i64) -> Self {
        Self(units as i128 * NANOS_PER_UNIT)
    }

    /// The value in whole units, rounded away from zero as Kubernetes rounds, and saturating.
    pub fn units(self) -> i64 {
        self.count_of(NANOS_PER_UNIT)
    }

    /// The value in thousandths, rounded away from zero as Kubernetes rounds, and saturating.
    pub fn millis(self) -> i64 {
        self.count_of(NANOS_PER_MILLI)
    }

    /// The exact value in billionths.
    pub const fn nanos(self) -> i128 {
        self.0
    }

    /// Whether the magnitude reached the cap of 10^28 units, so that the true value may be larger.
    pub const fn is_saturated(self) -> bool {
        self.0.abs() == MAX_NANOS
    }

    /// The sum, capped in magnitude.
    #[must_use]
    pub fn saturating_add(self, other: Self) -> Self {
        Self((self.0 + other.0).clamp(-MAX_NANOS, MAX_NANOS))
    }

    /// The difference, capped in magnitude.
    #[must_use]
    pub fn saturating_sub(self, other: Self) -> Self {
        self.saturating_add(Self(-other.0))
    }

    fn count_of(self, step: i128) -> i64 {
        let count = self.0 / step + (self.0 % step).signum();
        i64::try_from(count).unwrap_or(if count < 0 { i64::MIN } else { i64::MAX })
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    /// Parses `[sign] digits [. digits] [suffix]`, where one of the two runs of digits may be empty.
    fn from_str(text: &str) -> Result<Self, QuantityError> {
        parse(text).ok_or_else(|| QuantityError::new(text))
    }
}

fn parse(text: &str) -> Option<Quantity> {
    if text.len() > MAX_TEXT_BYTES {
        return None;
    }
    let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
    let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
    // The mantissa can be wider than any integer type, so it is held as decimal digits, lowest first.
    let mut digits: Vec<u32> = whole.bytes().chain(fraction.bytes()).rev().map(|byte| u32::from(byte - b'0')).collect();
    if digits.is_empty() {
        return None;
    }
    let (exponent, cap) = match BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        Some(index) => {
            for _ in 0..=index {
                multiply_by_1024(&mut digits);
            }
            (0, MAX_BINARY_NANOS)
        }
        None => (decimal_exponent(suffix)?, MAX_NANOS),
    };
    let nanos = shift_rounding_up(&digits, i64::from(exponent) + 9 - fraction.len() as i64).min(cap);
    Some(Quantity(if text.starts_with('-') { -nanos } else { nanos }))
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The power of ten that a decimal suffix (`k`, `m`, `e3`, or none) stands for.
pub fn decimal_exponent(suffix: &str) -> Option<i32> {
    Some(match suffix {
        "n" => -9,
        "u" => -6,
        "m" => -3,
        "" => 0,
        "k" => 3,
        "M" => 6,
        "G" => 9,
        "T" => 12,
        "P" => 15,
        "E" => 18,
        _ => suffix.strip_prefix(['e', 'E'])?.parse().ok()?,
    })
}

fn multiply_by_1024(digits: &mut Vec<u32>) {
    let mut carry = 0;
    for digit in digits.iter_mut() {
        carry += *digit * 1024;
        *digit = carry % 10;
        carry /= 10;
    }
    while carry > 0 {
        digits.push(carry % 10);
        carry /= 10;
    }
}

/// `digits` times 10^`shift`, rounded up and saturating.
fn shift_rounding_up(digits: &[u32], shift: i64) -> i128 {
    let (dropped, kept) = digits.split_at((-shift).clamp(0, digits.len() as i64) as usize);
    let value = kept.iter().rev().fold(0_i128, |value, &digit| value.saturating_mul(10).saturating_add(digit.into()));
    let scale = 10_i128.saturating_pow(shift.clamp(0, 39) as u32);
    let rounded_down = value.saturating_mul(scale);
    if dropped.iter().any(|&digit| digit != 0) { rounded_down.saturating_add(1) } else { rounded_down }
}

/// Writes a byte count with the largest binary suffix that divides it: `80Gi`, `81559Mi`, `123`.
pub fn format_bytes(bytes: u64) -> String {
    match bytes.trailing_zeros() / 10 {
        power if power == 0 || bytes == 0 => bytes.to_string(),
        power => format!("{}{}", bytes >> (10 * power), BINARY_SUFFIXES[power as usize - 1]),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn quantity(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn parses_every_form() {
        for (text, nanos) in [
            ("0", 0),
            ("-0", 0),
            ("+007", 7 * NANOS_PER_UNIT),
            ("1.", NANOS_PER_UNIT),
            (".5", 500_000_000),
            ("-1.5k", -1500 * NANOS_PER_UNIT),
            ("3n", 3),
            ("3u", 3000),
            ("250m", 250_000_000),
            ("1E", 10_i128.pow(27)),
            ("1E2", 100 * NANOS_PER_UNIT),
            ("1e+2", 100 * NANOS_PER_UNIT),
            ("12e-3", 12_000_000),
            ("80Gi", (80 << 30) * NANOS_PER_UNIT),
            ("1.5Ki", 1536 * NANOS_PER_UNIT),
            ("0.0009765625Ki", NANOS_PER_UNIT),
            ("0.1n", 1),
            ("-0.1n", -1),
            ("1.000000000000000000000000000000000000000000000000001", NANOS_PER_UNIT + 1),
            ("1e-2147483648", 1),
            ("0e2147483647", 0),
            ("9Ei", MAX_BINARY_NANOS),
            ("-9Ei", -MAX_BINARY_NANOS),
            ("1e2147483647", MAX_NANOS),
        ] {
            assert_eq!(quantity(text).nanos(), nanos, "{text}");
        }
    }

    #[test]
    fn refuses_other_text() {
        for text in ["", "+", ".", "Gi", "1K", "1ki", "1GB", "1 Gi", " 1", "1e", "1e1.5", "1.2.3", "--1", "1é"] {
            let message = text.parse::<Quantity>().unwrap_err().to_string();
            assert!(message.starts_with(&format!("{text:?} is not")) && message.contains("16Gi"), "{message}");
        }
        assert!("1".repeat(64).parse::<Quantity>().is_ok());
        assert!("1".repeat(65).parse::<Quantity>().is_err());
        assert!("€".repeat(1000).parse::<Quantity>().unwrap_err().to_string().len() < 200);
    }

    #[test]
    fn rounds_away_from_zero_and_saturates() {
        for (text, units, millis) in [
            ("2", 2, 2000),
            ("1001u", 1, 2),
            ("-1500m", -2, -1500),
            ("1e30", i64::MAX, i64::MAX),
            ("-1e30", i64::MIN, i64::MIN),
        ] {
            assert_eq!((quantity(text).units(), quantity(text).millis()), (units, millis), "{text}");
        }
        assert_eq!(quantity("1Gi").saturating_sub(quantity("512Mi")), quantity("0.5Gi"));
        assert!(quantity("9e27").saturating_add(quantity("9e27")).is_saturated());
        assert!(!quantity("9e27").is_saturated());
    }

    #[test]
    fn formats_bytes() {
        for (bytes, text) in [(0, "0"), (123, "123"), (80 << 30, "80Gi"), (81559 << 20, "81559Mi"), (1 << 63, "8Ei")] {
            assert_eq!(format_bytes(bytes), text);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn formatted_bytes_parse_back(count in 0_i64..1 << 20, shift in 0..43) {
            let bytes = count << shift;
            prop_assert_eq!(quantity(&format_bytes(bytes as u64)), Quantity::from_units(bytes));
        }

        #[test]
        fn spellings_of_a_value_agree(millis in 0..i64::MAX) {
            let value = quantity(&format!("{millis}m"));
            prop_assert_eq!(value.millis(), millis);
            prop_assert_eq!(value, quantity(&format!("{millis}e-3")));
            prop_assert_eq!(value, quantity(&format!("{}.{:03}", millis / 1000, millis % 1000)));
        }

        #[test]
        fn any_text_is_refused_or_within_the_cap(text in r"[-+]?[0-9]{0,40}\.?[0-9]{0,30}(Ei|k|[eE]-?[0-9]{1,11}|.)?") {
            prop_assert!(text.parse::<Quantity>().unwrap_or_default().nanos().abs() <= MAX_NANOS);
        }
    }
}
