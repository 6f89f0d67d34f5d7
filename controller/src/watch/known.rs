//! Turns one kind's watch events into changes. After a new listing it finds what has gone meanwhile.

use kube::Resource;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;
use rustc_hash::FxHashSet;
use tessera_scheduler::Key;

#[derive(Debug, PartialEq)]
pub enum Change<K> {
    Observed(K),
    Gone(Key),
}

/// The objects that exist.
#[derive(Default)]
pub struct Known {
    confirmed: FxHashSet<Key>,
    /// Those that the listing under way has yet to show.
    unconfirmed: FxHashSet<Key>,
}

impl Known {
    /// An object that cannot be read is logged and passed over.
    pub fn changes<K: Resource>(&mut self, event: Event<DeserializeGuard<K>>) -> Vec<Change<K>> {
        match event {
            Event::Init => {
                self.unconfirmed.extend(self.confirmed.drain());
                Vec::new()
            }
            Event::Apply(object) | Event::InitApply(object) => {
                let key = Key::of(object.meta());
                self.unconfirmed.remove(&key);
                self.confirmed.insert(key.clone());
                match object.0 {
                    Ok(object) => vec![Change::Observed(object)],
                    Err(error) => {
                        tracing::warn!("passing over {key}: {error}");
                        Vec::new()
                    }
                }
            }
            Event::Delete(object) => {
                let key = Key::of(object.meta());
                self.confirmed.remove(&key);
                vec![Change::Gone(key)]
            }
            Event::InitDone => std::mem::take(&mut self.unconfirmed).into_iter().map(Change::Gone).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use serde_json::{Value, json};

    use super::*;

    fn node(name: &str, spec: Value) -> DeserializeGuard<Node> {
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    #[test]
    fn a_new_listing_removes_only_what_it_lacks() {
        let mut known = Known::default();
        for name in ["stays", "unreadable", "goes"] {
            assert!(matches!(known.changes(Event::Apply(node(name, json!({}))))[..], [Change::Observed(_)]));
        }
        assert_eq!(known.changes::<Node>(Event::Init), []);
        known.changes(Event::InitApply(node("stays", json!({}))));
        assert_eq!(known.changes(Event::InitApply(node("unreadable", json!(1)))), []);
        assert_eq!(known.changes::<Node>(Event::InitDone), [Change::Gone(Key::new("", "goes"))]);
    }
}
