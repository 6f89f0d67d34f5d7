//! Reads a whole number as spreadsheets write it: `16000`, `16000.00`, `1.6E+04`, `1,6E+04`, `16,000` or `16 000`.

/// What sets thousands apart in some language, and never a fraction.
const SPACERS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

/// Whether `mark` stands between groups of three digits in `text`.
fn is_grouped(text: &str, mark: char) -> bool {
    let mut groups = text.split(mark);
    let first = groups.next().unwrap_or_default();
    text.contains(mark)
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3)
}

/// How a number sets its thousands apart.
enum Grouping {
    Ungrouped,
    By(char),
    /// Such as `1.000`, which could mean one or a thousand.
    Ambiguous,
}

fn grouping(digits: &str, is_comma_separated: bool) -> Grouping {
    for (mark, other) in [(',', '.'), ('.', ',')] {
        let (whole, has_fraction) = digits.split_once(other).map_or((digits, false), |(whole, _)| (whole, true));
        if !is_grouped(whole, mark) {
            continue;
        }
        // Where commas separate the cells, a point starts the fraction.
        let is_certain = has_fraction || whole.matches(mark).count() > 1 || (is_comma_separated && mark == ',');
        return if is_certain { Grouping::By(mark) } else { Grouping::Ambiguous };
    }
    let whole = digits.split(['.', ',']).next().unwrap_or_default();
    let spacer = SPACERS.into_iter().find(|spacer| is_grouped(&whole.replace(*spacer, "_"), '_'));
    spacer.map_or(Grouping::Ungrouped, Grouping::By)
}

/// `None` unless it is a whole number from 0 to `most`, which is below 2^53.
pub fn whole(text: &str, is_comma_separated: bool, most: u64) -> Option<u64> {
    let grouping = if text.contains(['e', 'E']) { Grouping::Ungrouped } else { grouping(text, is_comma_separated) };
    let plain = match grouping {
        Grouping::Ungrouped => text.to_owned(),
        Grouping::By(mark) => text.replace(mark, ""),
        Grouping::Ambiguous => return None,
    };
    let number: f64 = plain.replace(',', ".").parse().ok()?;
    (number.fract() == 0.0 && (0.0..=most as f64).contains(&number)).then_some(number as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MOST: u64 = 1 << 31;

    #[test]
    fn what_could_mean_two_things_or_is_not_whole_is_refused() {
        for text in [
            "1.000", "953.674", "0.5", "1.5E+00", "-1", "1e400", "nan", "inf", "", "1 6000", "16,00,0", "3E+09",
            "1,2.0",
        ] {
            assert_eq!((whole(text, true, MOST), whole(text, false, MOST)), (None, None), "{text}");
        }
        assert_eq!((whole("16,000", true, MOST), whole("16,000", false, MOST)), (Some(16_000), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn each_way_to_write_a_number_gives_it(number in (0..=MOST, 0..10u32).prop_map(|(large, cut)| large / 10u64.pow(cut))) {
            let digits = number.to_string();
            let groups = Vec::from_iter(digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy));
            let exponent = format!("{:E}", number as f64).replace('E', "E+0");
            for text in [
                digits.clone(),
                format!("{digits}.00"),
                format!("{digits},0"),
                exponent.replace('.', ","),
                exponent,
                groups.join("\u{a0}"),
                groups.join("'"),
                groups.join(",") + ".0",
                groups.join(".") + ",00",
            ] {
                prop_assert_eq!((whole(&text, true, MOST), whole(&text, false, MOST)), (Some(number), Some(number)), "{}", text);
            }
        }
    }
}
