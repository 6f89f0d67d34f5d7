//! Label selectors, with what an index needs to know of them.

use std::hash::{Hash, Hasher};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Expression;

use super::labels::Labelled;

#[derive(Clone, Debug, PartialEq)]
pub struct Selector(Vec<Expression>);

impl Hash for Selector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for expression in &self.0 {
            expression.to_string().hash(state);
        }
    }
}

impl Selector {
    /// `None` stands for a selector that matches nothing: one that is absent, or has an unknown operator.
    pub fn of(selector: Option<&LabelSelector>) -> Option<Selector> {
        let selector = kube::core::Selector::try_from(selector?.clone()).ok()?;
        Some(Selector(selector.into_iter().collect()))
    }

    /// Also demands the values that `labels` has for the keys in `same`, and other values for those in `different`.
    pub fn narrowed(mut self, labels: &impl Labelled, same: &[String], different: &[String]) -> Selector {
        let own = |key: &String| Some((key.clone(), labels.label(key)?.to_owned()));
        self.0.extend(same.iter().filter_map(own).map(|(key, value)| Expression::Equal(key, value)));
        self.0.extend(different.iter().filter_map(own).map(|(key, value)| Expression::NotEqual(key, value)));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &impl Labelled) -> bool {
        self.0.iter().all(|expression| match expression {
            Expression::In(key, values) => labels.label(key).is_some_and(|value| values.contains(value)),
            Expression::NotIn(key, values) => labels.label(key).is_none_or(|value| !values.contains(value)),
            Expression::Equal(key, value) => labels.label(key) == Some(value),
            Expression::NotEqual(key, value) => labels.label(key) != Some(value),
            Expression::Exists(key) => labels.label(key).is_some(),
            Expression::DoesNotExist(key) => labels.label(key).is_none(),
        })
    }

    /// Each label that a match must have, with the values that will do.
    pub fn required_labels(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        self.0.iter().filter_map(|expression| match expression {
            Expression::Equal(key, value) => Some((key.as_str(), vec![value.as_str()])),
            Expression::In(key, values) => Some((key.as_str(), values.iter().map(String::as_str).collect())),
            _ => None,
        })
    }
}
