//! The annotations by which a pod asks KAI Scheduler for a share. They are put as HAMi's resource names, and translated
//! with those.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::config::{ConfigError, quoted};
use crate::legacy::{self, MAX_COUNT, MAX_MIB};
use crate::pods::{self, CONTAINER_LISTS};

pub const FRACTION: &str = "gpu-fraction";
pub const MEMORY: &str = "gpu-memory";
pub const DEVICES: &str = "gpu-fraction-num-devices";
pub const CONTAINER: &str = "gpu-fraction-container-name";

/// Shares of some GPUs, for one container.
#[derive(Debug, PartialEq)]
pub struct Request {
    container: String,
    limits: [(&'static str, u32); 2],
}

fn refusal(key: &str, text: &str, fix: &str) -> ConfigError {
    ConfigError::of_annotation(key, format!("{} is not allowed; use {fix}", quoted(text)))
}

fn whole_number(key: &str, text: &str, most: u32, unit: &str) -> Result<u32, ConfigError> {
    match text.trim().parse() {
        Ok(number) if (1..=most).contains(&number) => Ok(number),
        _ => Err(refusal(key, text, &format!("a whole number of {unit}, from 1 to {most}"))),
    }
}

/// It is rounded down, so that shares which fill a GPU still fit on one.
fn percentage(text: &str) -> Result<u32, ConfigError> {
    match text.trim().parse::<f64>() {
        Ok(fraction) if (0.01..=1.0).contains(&fraction) => Ok((fraction * 10_000.0).round() as u32 / 100),
        _ => Err(refusal(FRACTION, text, "a fraction from 0.01 to 1")),
    }
}

impl Request {
    /// What a pod with these annotations and the JSON of this spec asks for.
    pub fn of(annotations: &BTreeMap<String, String>, spec: &Value) -> Result<Option<Request>, ConfigError> {
        let size = match (annotations.get(FRACTION), annotations.get(MEMORY)) {
            (None, None) => return Ok(None),
            (Some(fraction), None) => (legacy::PERCENTAGE, percentage(fraction)?),
            (None, Some(mib)) => (legacy::MEMORY, whole_number(MEMORY, mib, MAX_MIB, "MiB")?),
            (Some(_), Some(_)) => {
                return Err(ConfigError::of_annotation(MEMORY, format!("the pod also has {FRACTION}; remove one")));
            }
        };
        let count = annotations.get(DEVICES).map_or(Ok(1), |text| whole_number(DEVICES, text, MAX_COUNT, "GPUs"))?;
        let container = match annotations.get(CONTAINER).map(|name| name.trim()) {
            None => spec["containers"][0]["name"].as_str().unwrap_or_default(),
            Some(name) if pods::containers(spec).any(|container| container["name"] == name) => name,
            Some(name) => return Err(refusal(CONTAINER, name, "the name of one of the pod's containers")),
        };
        Ok(Some(Request { container: container.into(), limits: [(legacy::GPU, count), size] }))
    }

    /// Puts the request into the limits of its container. `spec` is the valid pod spec that it was read from.
    pub fn rewrite(&self, spec: &mut Value) {
        for list in CONTAINER_LISTS {
            let containers = pods::items_mut(spec, list).iter_mut();
            for container in containers.filter(|container| container["name"] == self.container) {
                for (name, amount) in self.limits {
                    container["resources"]["limits"][name] = amount.to_string().into();
                }
            }
        }
    }
}
