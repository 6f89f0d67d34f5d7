//! The price of a GPU hour, by model.

use std::str::FromStr;

use anyhow::ensure;

use crate::output::hyphenated;

const HIGHEST: f64 = 1e9;

/// One `--price`.
#[derive(Clone, Debug)]
pub struct Price {
    /// As it was written.
    pub text: String,
    /// Words of a model's name, joined by hyphens. Empty for every model that has no price of its own.
    words: String,
    pub per_hour: f64,
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Price, String> {
        let (model, amount) = text.rsplit_once('=').unwrap_or(("", text));
        if model.contains(['=', ',']) {
            return Err("give each model a --price of its own".into());
        }
        if text.contains('=') && hyphenated(model).is_empty() {
            return Err("name a model before the =, as in h100=3.20".into());
        }
        let per_hour = amount.trim().parse().ok().filter(|amount| (0.0..=HIGHEST).contains(amount));
        let per_hour = per_hour.ok_or("use a number with a point and no currency, as in 2.50 or h100=3.20")?;
        Ok(Price { text: text.into(), words: hyphenated(model), per_hour })
    }
}

impl Price {
    /// Only whole words count, so that `l4` is not the price of an L40S.
    fn is_for(&self, model: &str) -> bool {
        self.words.is_empty() || format!("-{}-", hyphenated(model)).contains(&format!("-{}-", self.words))
    }
}

pub struct Prices<'a>(&'a [Price]);

impl<'a> Prices<'a> {
    pub fn of(prices: &'a [Price]) -> anyhow::Result<Prices<'a>> {
        for (position, price) in prices.iter().enumerate() {
            for earlier in &prices[..position] {
                ensure!(
                    earlier.words != price.words,
                    "--price: {} and {} are for the same GPUs; keep one",
                    earlier.text,
                    price.text
                );
            }
        }
        Ok(Prices(prices))
    }

    pub fn are_given(&self) -> bool {
        !self.0.is_empty()
    }

    /// Of those that match, the one with the longest name.
    pub fn of_model(&self, model: &str) -> Option<&'a Price> {
        self.0.iter().filter(|price| price.is_for(model)).max_by_key(|price| price.words.len())
    }

    /// The prices for named models that none of these models gets.
    pub fn unused(&self, models: &[&str]) -> Vec<&'a Price> {
        let is_used = |price: &Price| {
            models.iter().filter_map(|model| self.of_model(model)).any(|used| used.words == price.words)
        };
        self.0.iter().filter(|price| !price.words.is_empty() && !is_used(price)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(texts: &[&str]) -> Vec<Price> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn the_longest_name_of_whole_words_counts() {
        let given = parsed(&["H100 NVL=4", "h100=3", "1.5", "l4=0", "a100=2"]);
        let prices = Prices::of(&given).unwrap();
        let models = ["NVIDIA H100 NVL", "NVIDIA H100 80GB HBM3", "NVIDIA L40S", "NVIDIA L4", "NVIDIA A100-SXM4-80GB"];
        assert_eq!(models.map(|model| prices.of_model(model).unwrap().per_hour), [4.0, 3.0, 1.5, 0.0, 2.0]);
        let unused: Vec<&str> =
            prices.unused(&["NVIDIA H100 NVL", "NVIDIA L4"]).iter().map(|price| price.text.as_str()).collect();
        assert_eq!(unused, ["h100=3", "a100=2"]);
    }

    #[test]
    fn unclear_prices_are_refused() {
        for text in ["", "2,50", "$2", "-1", "NaN", "inf", "=2", "h100=", "h100=3,a100=2"] {
            assert!(text.parse::<Price>().is_err(), "{text}");
        }
        assert!(Prices::of(&parsed(&["h100=1", "H100=2"])).is_err());
        assert!(Prices::of(&parsed(&["1", "2"])).is_err());
    }
}
