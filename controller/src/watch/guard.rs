//! Reads a watched object straight from its JSON.
//!
//! kube's [`DeserializeGuard`] keeps one unreadable object from ending a watch, but builds two copies of every object
//! to do so. Here only an unreadable one pays for that.

use std::borrow::Cow;

use kube::Resource;
use kube::core::{DeserializeGuard, ObjectMeta};
use kube::runtime::watcher::Event;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Clone, Debug)]
pub struct Guarded<K>(DeserializeGuard<K>);

impl<K> Guarded<K> {
    pub fn unwrap_event(event: Event<Guarded<K>>) -> Event<DeserializeGuard<K>> {
        match event {
            Event::Apply(object) => Event::Apply(object.0),
            Event::Delete(object) => Event::Delete(object.0),
            Event::Init => Event::Init,
            Event::InitApply(object) => Event::InitApply(object.0),
            Event::InitDone => Event::InitDone,
        }
    }
}

impl<'de, K: Resource + DeserializeOwned> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        if let Ok(object) = serde_json::from_str(json.get()) {
            return Ok(Guarded(DeserializeGuard(Ok(object))));
        }
        serde_json::from_str(json.get()).map(Guarded).map_err(D::Error::custom)
    }
}

impl<K: Resource> Resource for Guarded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use kube::ResourceExt;
    use kube::core::WatchEvent;

    use super::*;

    #[test]
    fn an_unreadable_object_keeps_its_name_and_its_event() {
        for (spec, is_readable) in [("{}", true), ("1", false)] {
            let line = format!(r#"{{"type":"ADDED","object":{{"metadata":{{"name":"a"}},"spec":{spec}}}}}"#);
            let WatchEvent::<Guarded<Node>>::Added(node) = serde_json::from_str(&line).unwrap() else {
                panic!("{line} is no addition");
            };
            assert_eq!((node.name_any().as_str(), node.0.0.is_ok()), ("a", is_readable));
        }
    }
}
