//! The price of a GPU hour, by model.

use std::str::FromStr;

use anyhow::ensure;
use tessera_api::models::Models;

const HIGHEST: f64 = 1e9;

/// One `--price`.
#[derive(Clone, Debug)]
pub struct Price {
    /// As it was written.
    pub text: String,
    /// `None` for every model that has no price of its own.
    models: Option<Models>,
    /// How many characters name the models. Where two prices match, the one with more counts.
    precision: usize,
    per_hour: f64,
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Price, String> {
        let (models, amount) = match text.rsplit_once('=') {
            Some((models, amount)) => (Some(models), amount),
            None => (None, text),
        };
        if models.is_some_and(|models| models.contains(['=', ','])) {
            return Err("give each model a --price of its own".into());
        }
        let per_hour = amount.trim().parse().ok().filter(|amount| (0.0..=HIGHEST).contains(amount));
        Ok(Price {
            text: text.into(),
            models: models.map(Models::parse).transpose()?,
            precision: models.map_or(0, |models| models.trim().len()),
            per_hour: per_hour.ok_or("use a number with a point and no currency, as in 2.50 or h100=3.20")?,
        })
    }
}

impl Price {
    fn is_for(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.matches(model))
    }
}

pub struct Prices<'a>(&'a [Price]);

impl<'a> Prices<'a> {
    pub fn of(prices: &'a [Price]) -> anyhow::Result<Prices<'a>> {
        for (position, price) in prices.iter().enumerate() {
            for earlier in &prices[..position] {
                ensure!(
                    earlier.models != price.models,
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

    pub fn per_hour(&self, model: &str) -> Option<f64> {
        self.0
            .iter()
            .filter(|price| price.is_for(model))
            .max_by_key(|price| price.precision)
            .map(|price| price.per_hour)
    }

    /// The prices that name none of these models.
    pub fn unused(&self, models: &[&str]) -> Vec<&'a Price> {
        self.0
            .iter()
            .filter(|price| price.models.is_some() && !models.iter().any(|model| price.is_for(model)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(texts: &[&str]) -> Vec<Price> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn the_most_precise_price_counts() {
        let given = parsed(&["H100 NVL=4", "h100=3", "1.5", "t4=0"]);
        let prices = Prices::of(&given).unwrap();
        let per_hour =
            ["NVIDIA H100 NVL", "NVIDIA H100 80GB HBM3", "NVIDIA L4", "Tesla T4"].map(|model| prices.per_hour(model));
        assert_eq!(per_hour, [Some(4.0), Some(3.0), Some(1.5), Some(0.0)]);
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
