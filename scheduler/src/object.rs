//! How objects and GPUs are named.

use std::fmt;
use std::sync::Arc;

use kube::core::ObjectMeta;

/// An object's namespace and name. The namespace of a cluster-scoped object is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Key {
        Key([namespace, "/", name].concat().into())
    }

    pub fn of(metadata: &ObjectMeta) -> Key {
        Key::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.trim_start_matches('/'))
    }
}

/// One object at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    pub key: Key,
    pub uid: Arc<str>,
    /// Its `resourceVersion`, which grows with each write.
    pub number: u64,
}

impl Version {
    pub fn new(key: Key, uid: Arc<str>, number: u64) -> Version {
        Version { key, uid, number }
    }

    pub fn of(metadata: &ObjectMeta) -> Version {
        let number = metadata.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or(0);
        Version::new(Key::of(metadata), metadata.uid.as_deref().unwrap_or_default().into(), number)
    }

    /// The same object at another moment. The two share the memory of their key and UID.
    #[must_use]
    pub fn at(&self, number: u64) -> Version {
        Version { number, ..self.clone() }
    }

    /// Whether this is an earlier moment of the same object.
    pub(crate) fn precedes(&self, other: &Version) -> bool {
        self.uid == other.uid && self.number < other.number
    }
}

/// One GPU of one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct GpuKey {
    pub node: String,
    /// The GPU's device name.
    pub gpu: String,
}

impl GpuKey {
    pub fn new(node: &str, gpu: &str) -> GpuKey {
        GpuKey { node: node.into(), gpu: gpu.into() }
    }
}
