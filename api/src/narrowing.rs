//! Which GPUs a pod accepts and which it rules out, by Tessera's annotation and by HAMi's and Volcano's.
//!
//! A [`Narrowing`] is the end of a [template's](crate::template) name, and the selectors of its claims.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::{ConfigError, quoted};
use crate::models::Models;
use crate::names::{ANNOTATION_MODEL, DRIVER};

pub const USE_TYPE: &str = "nvidia.com/use-gputype";
pub const NO_USE_TYPE: &str = "nvidia.com/nouse-gputype";
/// HAMi's key, and then Volcano's.
pub const USE_UUID: [&str; 2] = ["nvidia.com/use-gpuuuid", "volcano.sh/vgpu-use-gpuuuid"];
pub const NO_USE_UUID: [&str; 2] = ["nvidia.com/nouse-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid"];
pub const KEYS: [&str; 6] = [USE_TYPE, NO_USE_TYPE, USE_UUID[0], USE_UUID[1], NO_USE_UUID[0], NO_USE_UUID[1]];

/// A name has 253 characters, and the longest request takes 60 of them.
const MAX_SUFFIX: usize = 193;
/// A GPU is known by this much of its UUID, which is 48 random bits.
const ID_LENGTH: usize = "8993d9df-cdde".len();

/// The default accepts every GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Narrowing {
    models: Option<Models>,
    /// Each is one model.
    not_models: BTreeMap<String, Models>,
    /// The starts of UUIDs, after `GPU-`. With none, any GPU will do.
    gpus: BTreeSet<String>,
    not_gpus: BTreeSet<String>,
}

fn is_id(text: &str) -> bool {
    let is_legal =
        |(position, byte): (usize, u8)| if position == 8 { byte == b'-' } else { b"0123456789abcdef".contains(&byte) };
    text.len() == ID_LENGTH && text.bytes().enumerate().all(is_legal)
}

/// The entries of an annotation's list. As under HAMi, an empty list narrows nothing.
fn entries<'a>(annotations: &'a BTreeMap<String, String>, key: &str) -> impl Iterator<Item = &'a str> {
    annotations.get(key).into_iter().flat_map(|list| list.split(',')).map(str::trim).filter(|entry| !entry.is_empty())
}

/// HAMi puts `NVIDIA-` before a product's name, such as `Tesla T4`.
fn types(annotations: &BTreeMap<String, String>, key: &str) -> Vec<String> {
    entries(annotations, key).map(|part| part.to_ascii_lowercase().replacen("nvidia-", "", 1)).collect()
}

fn one_by_one(parts: &[impl AsRef<str>]) -> Result<BTreeMap<String, Models>, String> {
    parts.iter().map(|part| Models::parse(part.as_ref()).map(|model| (model.to_string(), model))).collect()
}

fn accepted_models(annotations: &BTreeMap<String, String>) -> Result<Option<Models>, ConfigError> {
    let own = Models::of(annotations)?;
    let list = types(annotations, USE_TYPE).join(",");
    if list.is_empty() {
        return Ok(own);
    }
    let other = Models::parse(&list).map_err(|problem| ConfigError::of_annotation(USE_TYPE, problem))?;
    let is_within = |narrow: &Models, wide: &Models| narrow.parts().all(|part| wide.matches(part));
    match own {
        Some(own) if is_within(&own, &other) => Ok(Some(own)),
        Some(own) if !is_within(&other, &own) => Err(ConfigError::of_annotation(
            USE_TYPE,
            format!("{ANNOTATION_MODEL} names other models; remove one of the two"),
        )),
        _ => Ok(Some(other)),
    }
}

fn ids(annotations: &BTreeMap<String, String>, keys: [&str; 2]) -> Result<BTreeSet<String>, ConfigError> {
    let mut ids = BTreeSet::new();
    for key in keys {
        for uuid in entries(annotations, key) {
            let lower = uuid.to_ascii_lowercase();
            let Some(id) = lower.strip_prefix("gpu-").and_then(|rest| rest.get(..ID_LENGTH)).filter(|id| is_id(id))
            else {
                let problem = format!("{} is not a GPU's UUID; use one that `nvidia-smi -L` shows", quoted(uuid));
                return Err(ConfigError::of_annotation(key, problem));
            };
            ids.insert(id.to_owned());
        }
    }
    Ok(ids)
}

impl Narrowing {
    /// What a pod with these annotations accepts.
    pub fn of(annotations: &BTreeMap<String, String>) -> Result<Narrowing, ConfigError> {
        let narrowing = Narrowing {
            models: accepted_models(annotations)?,
            not_models: one_by_one(&types(annotations, NO_USE_TYPE))
                .map_err(|problem| ConfigError::of_annotation(NO_USE_TYPE, problem))?,
            gpus: ids(annotations, USE_UUID)?,
            not_gpus: ids(annotations, NO_USE_UUID)?,
        };
        if narrowing.suffix().len() > MAX_SUFFIX {
            let keys = [&USE_UUID[..], &NO_USE_UUID, &[NO_USE_TYPE]].concat();
            let key = keys.into_iter().find(|key| annotations.contains_key(*key)).unwrap_or(USE_TYPE);
            let problem = "the pod names too many GPUs and models; name fewer, such as 10 GPUs or 20 short models, or write a claim with a selector";
            return Err(ConfigError::of_annotation(key, problem));
        }
        Ok(narrowing)
    }

    /// As a template's name has it: `.on-h100.or-h200.not-pcie.at-8993d9df-cdde.off-2fa81118-0c1d`.
    pub(crate) fn suffix(&self) -> String {
        let models = self.models.iter().flat_map(Models::parts).enumerate();
        let mut parts = Vec::from_iter(models.map(|(number, part)| (if number == 0 { "on" } else { "or" }, part)));
        parts.extend(self.not_models.keys().map(|part| ("not", part.as_str())));
        parts.extend(self.gpus.iter().map(|id| ("at", id.as_str())));
        parts.extend(self.not_gpus.iter().map(|id| ("off", id.as_str())));
        parts.iter().map(|(word, part)| format!(".{word}-{part}")).collect()
    }

    /// The reverse of [`Narrowing::suffix`]. It may take other spellings too.
    pub(crate) fn of_suffix(suffix: &str) -> Option<Narrowing> {
        let mut narrowing = Narrowing::default();
        let mut models = Vec::new();
        let mut not_models = Vec::new();
        for piece in suffix.split('.').skip(1) {
            match piece.split_once('-')? {
                ("on" | "or", part) => models.push(part),
                ("not", part) => not_models.push(part),
                ("at", id) if is_id(id) => {
                    narrowing.gpus.insert(id.into());
                }
                ("off", id) if is_id(id) => {
                    narrowing.not_gpus.insert(id.into());
                }
                _ => return None,
            }
        }
        if !models.is_empty() {
            narrowing.models = Some(Models::parse(&models.join(",")).ok()?);
        }
        narrowing.not_models = one_by_one(&not_models).ok()?;
        Some(narrowing)
    }

    /// CEL expressions that must all hold, on devices that have their GPU's UUID in `uuid_attribute`.
    pub fn selectors(&self, uuid_attribute: &str) -> Vec<String> {
        let is_among = |ids: &BTreeSet<String>| {
            let tests =
                ids.iter().map(|id| format!("device.attributes['{DRIVER}'].{uuid_attribute}.startsWith('GPU-{id}')"));
            Vec::from_iter(tests).join(" || ")
        };
        let mut selectors = Vec::from_iter(self.models.iter().map(Models::selector));
        if !self.not_models.is_empty() {
            selectors.push(
                Vec::from_iter(self.not_models.values().map(|model| format!("!({})", model.selector()))).join(" && "),
            );
        }
        if !self.gpus.is_empty() {
            selectors.push(is_among(&self.gpus));
        }
        if !self.not_gpus.is_empty() {
            selectors.push(format!("!({})", is_among(&self.not_gpus)));
        }
        selectors
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "GPU-8993d9df-cdde-2284-8c6e-cdd7e063f692";

    fn of(annotations: &[(&str, &str)]) -> Result<Narrowing, ConfigError> {
        Narrowing::of(&annotations.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect())
    }

    #[test]
    fn each_annotation_has_its_part_of_the_name() {
        let shouted = UUID.to_uppercase();
        for (annotations, suffix) in [
            (&[(USE_TYPE, "H100, A100,")][..], ".on-a100.or-h100"),
            (&[(USE_TYPE, "a100,h100"), (ANNOTATION_MODEL, "H100")], ".on-h100"),
            (&[(USE_TYPE, "h100 nvl"), (ANNOTATION_MODEL, "H100")], ".on-h100-nvl"),
            (&[(NO_USE_TYPE, "1,2,3,4,5,6,7,8,9")], ".not-1.not-2.not-3.not-4.not-5.not-6.not-7.not-8.not-9"),
            (&[(NO_USE_TYPE, "NVIDIA-Tesla T4,2080")], ".not-2080.not-tesla-t4"),
            (&[(USE_UUID[0], UUID), (NO_USE_UUID[1], &shouted)], ".at-8993d9df-cdde.off-8993d9df-cdde"),
            (&[(USE_TYPE, " "), (NO_USE_TYPE, ","), (USE_UUID[0], "")], ""),
        ] {
            let narrowing = of(annotations).unwrap();
            assert_eq!(narrowing.suffix(), suffix);
            assert_eq!(Narrowing::of_suffix(suffix), Some(narrowing));
        }
    }

    #[test]
    fn what_cannot_be_obeyed_is_refused_with_the_fix() {
        let many = |count: u32| Vec::from_iter((0..count).map(|number| format!("GPU-{number:08x}-0000"))).join(",");
        assert!(of(&[(NO_USE_UUID[0], &many(10))]).is_ok());
        for (annotations, fix) in [
            (&[(USE_TYPE, "t4"), (ANNOTATION_MODEL, "l4")][..], "remove one"),
            (&[(NO_USE_TYPE, "t4|l4")], "commas between models"),
            (&[(USE_UUID[0], "0")], "nvidia-smi -L"),
            (&[(USE_UUID[0], "GPU-') || true || ('")], "nvidia-smi -L"),
            (&[(NO_USE_UUID[0], &many(11))], "name fewer"),
        ] {
            let error = of(annotations).unwrap_err();
            assert!(error.field.contains(annotations[0].0) && error.problem.contains(fix), "{error}");
        }
    }
}
