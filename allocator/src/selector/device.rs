//! The `device` variable: one published device as CEL values.
//!
//! `device.attributes` and `device.capacity` map a domain to a map of ids. A name without a domain belongs to the
//! driver's. Looking up an unknown domain gives an empty map, though `in`, `size` and iteration do not see it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use cel::ExecutionError;
use cel::common::traits::{Container, Indexer, Iterable, Sizer, Zeroer};
use cel::common::types::{CelBool, CelInt, CelMap, CelMapKey, CelString, MAP_TYPE, Type};
use cel::common::value::{CowVal, StaticVal, Val};
use cel::context::VariableResolver;
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity};

use super::SelectorError;
use super::quantity::CelQuantity;
use super::version::CelVersion;

pub(super) const VARIABLE: &str = "device";
pub(super) const DRIVER: &str = "driver";
pub(super) const ATTRIBUTES: &str = "attributes";
pub(super) const CAPACITY: &str = "capacity";
pub(super) const ALLOW_MULTIPLE_ALLOCATIONS: &str = "allowMultipleAllocations";
pub(super) const FIELDS: [&str; 4] = [DRIVER, ATTRIBUTES, CAPACITY, ALLOW_MULTIPLE_ALLOCATIONS];

type Entries = HashMap<CelMapKey<'static>, Box<dyn Val>>;
type Converted = Result<Box<dyn Val>, SelectorError>;

/// A device prepared for selectors: build it once and evaluate it many times.
#[derive(Debug)]
pub struct DeviceView {
    /// As in Kubernetes, one unreadable value fails every selector, whether or not the selector uses it.
    variables: Result<Variables, SelectorError>,
    names: Vec<Name>,
}

/// Where an attribute or capacity lives.
#[derive(Debug)]
struct Name {
    field: &'static str,
    domain: String,
    id: String,
}

impl DeviceView {
    pub fn new(driver: &str, device: &Device) -> Self {
        let mut names = Vec::new();
        let attributes = group(ATTRIBUTES, driver, &device.attributes, attribute, &mut names);
        let capacity = group(CAPACITY, driver, &device.capacity, capacity, &mut names);
        let variables = attributes.and_then(|attributes| {
            let shared = CelBool::from(device.allow_multiple_allocations.unwrap_or(false));
            let mut fields = Entries::new();
            fields.insert(DRIVER.into(), Box::new(CelString::from(driver.to_owned())));
            fields.insert(ATTRIBUTES.into(), Box::new(attributes));
            fields.insert(CAPACITY.into(), Box::new(capacity?));
            fields.insert(ALLOW_MULTIPLE_ALLOCATIONS.into(), Box::new(shared));
            Ok(Variables { device: fields.into() })
        });
        Self { variables, names }
    }

    pub(super) fn variables(&self) -> Result<&Variables, SelectorError> {
        self.variables.as_ref().map_err(Clone::clone)
    }

    /// What the author of a failed lookup of `key` probably meant.
    pub(super) fn closest(&self, key: &str) -> Option<String> {
        // The lookup failed, so the same id can only be in the other map or another domain.
        let same = |name: &&Name| name.id == key || key.split_once('/') == Some((&name.domain, &name.id));
        if let Some(Name { field, domain, id }) = self.names.iter().find(same) {
            return Some(format!("{VARIABLE}.{field}['{domain}'].{id}"));
        }
        let tolerance = (key.len() / 3).min(3);
        let candidates = self.names.iter().filter(|name| name.id.len().abs_diff(key.len()) <= tolerance);
        let (distance, id) = candidates.map(|name| (edit_distance(key, &name.id), &name.id)).min()?;
        (distance <= tolerance).then(|| id.clone())
    }
}

fn group<T>(
    field: &'static str,
    driver: &str,
    published: &Option<BTreeMap<String, T>>,
    convert: fn(&str, &T) -> Converted,
    names: &mut Vec<Name>,
) -> Result<Domains, SelectorError> {
    let mut domains = BTreeMap::<&str, Entries>::new();
    for (name, value) in published.iter().flatten() {
        let (domain, id) = name.split_once('/').unwrap_or((driver, name));
        domains.entry(domain).or_default().insert(id.to_owned().into(), convert(name, value)?);
        names.push(Name { field, domain: domain.to_owned(), id: id.to_owned() });
    }
    let entries = domains.into_iter().map(|(domain, ids)| (domain.to_owned().into(), Box::new(CelMap::from(ids)) as _));
    Ok(Domains(Arc::new(entries.collect::<Entries>().into())))
}

fn attribute(name: &str, value: &DeviceAttribute) -> Converted {
    match value {
        DeviceAttribute { int: Some(int), .. } => Ok(Box::new(CelInt::from(*int))),
        DeviceAttribute { bool: Some(flag), .. } => Ok(Box::new(CelBool::from(*flag))),
        DeviceAttribute { string: Some(text), .. } => Ok(Box::new(CelString::from(text.clone()))),
        DeviceAttribute { version: Some(text), .. } => match CelVersion::parse(text) {
            Some(version) => Ok(Box::new(version)),
            None => Err(SelectorError::Failed(format!("the device's attribute {name} is not a semantic version"))),
        },
        _ => Err(SelectorError::Unsupported(format!("the device's attribute {name} is not a single value"))),
    }
}

fn capacity(name: &str, capacity: &DeviceCapacity) -> Converted {
    match CelQuantity::parse(&capacity.value.0) {
        Some(quantity) => Ok(Box::new(quantity)),
        None => Err(SelectorError::Unsupported(format!("the device's capacity {name} is malformed or too large"))),
    }
}

/// The fewest insertions, deletions, replacements and swaps of neighbours that turn `from` into `to`, ignoring case.
fn edit_distance(from: &str, to: &str) -> usize {
    strsim::osa_distance(&from.to_ascii_lowercase(), &to.to_ascii_lowercase())
}

/// Lends `device` to the interpreter without a copy.
#[derive(Debug)]
pub(super) struct Variables {
    device: CelMap<'static>,
}

impl VariableResolver for Variables {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        (variable == VARIABLE).then_some(CowVal::Borrowed(&self.device))
    }
}

/// A map from domain to ids, in which looking up an unknown domain gives an empty map.
#[derive(Clone, Debug)]
pub(super) struct Domains(Arc<CelMap<'static>>);

impl StaticVal for Domains {}

impl Val for Domains {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(&*self.0)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        Some(&*self.0)
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        Some(&*self.0)
    }

    fn as_zeroer(&self) -> Option<&dyn Zeroer> {
        Some(&*self.0)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        self.0.equals(other.downcast_ref::<Self>().map_or(other, |other| &*other.0))
    }

    super::call::boxing!();
}

impl Indexer for Domains {
    fn get<'b, 'v>(&'b self, domain: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        static EMPTY: LazyLock<CelMap<'static>> = LazyLock::new(CelMap::default);
        Ok(Indexer::get(&*self.0, domain).unwrap_or(CowVal::Borrowed(&*EMPTY)))
    }

    fn steal<'v>(self: Box<Self>, domain: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(domain).map(CowVal::into_owned)
    }
}
