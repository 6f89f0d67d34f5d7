//! Every label and annotation of Tessera's, and where it has an effect.

use tessera_api::config::quoted;
use tessera_api::cuda::Cuda;
use tessera_api::models::Models;
use tessera_api::placement::Placement;
use tessera_api::size::Size;
use tessera_api::{gang, lending, names};

use crate::lint::{Finding, tiny};

pub const DOMAIN: &str = "tessera.dev";

pub const POD: &str = "Pod";
pub const CLAIM: &str = "ResourceClaim";
pub const TEMPLATE: &str = "ResourceClaimTemplate";
const CLASS: &str = "DeviceClass";
const NAMESPACE: &str = "Namespace";

pub const LABELS: &str = "labels";
pub const ANNOTATIONS: &str = "annotations";

pub struct Key {
    pub name: &'static str,
    /// The members of `metadata` in which it may stand.
    pub maps: &'static [&'static str],
    /// The kinds of object on which it has an effect.
    pub kinds: &'static [&'static str],
    /// Whether people write it, so that it may be suggested.
    pub is_for_users: bool,
}

const fn for_users(name: &'static str, maps: &'static [&'static str], kinds: &'static [&'static str]) -> Key {
    Key { name, maps, kinds, is_for_users: true }
}

const fn own(name: &'static str, maps: &'static [&'static str], kinds: &'static [&'static str]) -> Key {
    Key { name, maps, kinds, is_for_users: false }
}

pub const KEYS: &[Key] = &[
    for_users(names::ANNOTATION_GPU, &[ANNOTATIONS], &[POD]),
    for_users(names::ANNOTATION_CONTAINER, &[ANNOTATIONS], &[POD]),
    for_users(names::ANNOTATION_MODEL, &[ANNOTATIONS], &[POD]),
    for_users(names::ANNOTATION_CUDA, &[ANNOTATIONS], &[POD]),
    for_users(names::ANNOTATION_PLACEMENT, &[ANNOTATIONS], &[POD, CLAIM, CLASS]),
    for_users(names::ANNOTATION_GANG_SIZE, &[ANNOTATIONS], &[POD]),
    for_users(names::LABEL_GANG, &[LABELS], &[POD]),
    for_users(names::ANNOTATION_SAME, &[ANNOTATIONS], &[POD]),
    for_users(names::ANNOTATION_MOVABLE, &[ANNOTATIONS], &[POD]),
    for_users(names::ANNOTATION_SUSPEND_AFTER, &[ANNOTATIONS], &[POD, NAMESPACE]),
    for_users(names::ANNOTATION_OPPORTUNISTIC, &[ANNOTATIONS], &[POD]),
    for_users(names::LABEL_ALLOW_OPPORTUNISTIC, &[LABELS], &[NAMESPACE]),
    for_users(names::LABEL_TRANSLATE, &[LABELS], &[NAMESPACE]),
    for_users(names::LABEL_CHECK, &[LABELS], &[CLAIM, TEMPLATE, CLASS]),
    own(names::LABEL_HOLDER, &[LABELS, ANNOTATIONS], &[CLAIM]),
    own(names::ANNOTATION_GANG_STARTED, &[ANNOTATIONS], &[POD]),
    own(names::ANNOTATION_GANG_EVICTED, &[ANNOTATIONS], &[POD]),
    own(names::ANNOTATION_COMMAND, &[ANNOTATIONS], &[POD]),
    own(names::ANNOTATION_LENDING, &[ANNOTATIONS], &["Lease"]),
    own(names::ANNOTATION_FENCE, &[ANNOTATIONS], &[CLAIM]),
    own(names::ANNOTATION_TEMPLATE, &[ANNOTATIONS], &[CLAIM]),
    own(names::LABEL_PLACEHOLDER, &[LABELS], &[POD, CLAIM, TEMPLATE]),
    own(names::ANNOTATION_DRAINED_AT, &[ANNOTATIONS], &["GpuNode"]),
    own(names::ANNOTATION_KEPT, &[ANNOTATIONS], &["GpuNode"]),
    own(names::LABEL_OUTDATED, &[LABELS], &[POD]),
    own(names::LABEL_PUBLISHED, &[LABELS], &["ResourceSlice"]),
    own(names::LABEL_HEARTBEAT, &[LABELS], &["Lease"]),
    own(names::ANNOTATION_RESERVATION, &[LABELS, ANNOTATIONS], &["Lease"]),
    own(names::ANNOTATION_OBSTACLE, &[ANNOTATIONS], &["Event"]),
    own(names::ANNOTATION_NEXT_STEP, &[ANNOTATIONS], &["Event"]),
    own(names::ANNOTATION_TOLD_AT, &[ANNOTATIONS], &["Event"]),
    own(names::LABEL_CUDA, &[LABELS], &["Node"]),
    own("tessera.dev/hollow", &[LABELS], &["Node"]),
];

impl Key {
    /// The name without its domain.
    pub fn short_name(&self) -> &'static str {
        &self.name[DOMAIN.len() + 1..]
    }

    /// What is wrong with `text` as this key's value, which stands in `field`.
    pub fn check_value(&self, field: String, text: &str) -> Option<Finding> {
        let is_flag = ["true", "false"].contains(&text);
        let problem = match self.name {
            names::ANNOTATION_GPU => match Size::parse(text) {
                Ok(size) => return tiny::share(field, size.share()?),
                Err(problem) => problem,
            },
            names::ANNOTATION_MODEL => Models::parse(text).err()?,
            names::ANNOTATION_PLACEMENT => Placement::parse(text).err()?,
            names::ANNOTATION_GANG_SIZE => gang::parse_size(text).err()?,
            names::ANNOTATION_SAME => gang::parse_label_key(text).err()?,
            names::ANNOTATION_SUSPEND_AFTER => lending::parse_suspend_after(text).err()?,
            names::ANNOTATION_OPPORTUNISTIC => lending::Departure::parse(text).err()?,
            names::ANNOTATION_MOVABLE | names::LABEL_ALLOW_OPPORTUNISTIC
                if !["true", "false"].contains(&&*text.trim().to_ascii_lowercase()) =>
            {
                format!("{} has no effect; use \"true\" or \"false\"", quoted(text))
            }
            names::ANNOTATION_CUDA if Cuda::parse(text).is_none() => {
                format!("{} is not a CUDA version; use one such as \"12.4\"", quoted(text))
            }
            names::LABEL_TRANSLATE if !is_flag => format!("{} has no effect; use \"true\" or \"false\"", quoted(text)),
            // The object is checked, as if it had no such label, so it works.
            names::LABEL_CHECK if !is_flag => {
                return Some(Finding::warning(field, format!("{} has no effect; use \"false\"", quoted(text))));
            }
            _ => return None,
        };
        Some(Finding::error(field, problem))
    }
}
