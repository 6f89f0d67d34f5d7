//! DeviceTaintRules, which every Kubernetes release serves under another version.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::ClusterResourceScope;
use k8s_openapi::api::resource::v1::{Device, DeviceSelector, DeviceTaint};
use kube::core::ObjectMeta;
use serde::Deserialize;
use tessera_allocator::selector::DeviceView;
use tessera_allocator::taints::GpuTaint;
use tessera_allocator::{Catalog, Node};
use tessera_api::devices::{ANY_SHARE, device};
use tessera_api::names::DRIVER;

/// A DeviceTaintRule of any version. Its dynamic type is the version to ask for.
#[derive(Clone, Debug, Deserialize)]
pub struct TaintRule {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    /// A rule without one taints nothing.
    device_selector: Option<Selection>,
    taint: DeviceTaint,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selection {
    driver: Option<String>,
    pool: Option<String>,
    device: Option<String>,
    /// Only Kubernetes 1.34 has this field and the next.
    device_class_name: Option<String>,
    selectors: Option<Vec<DeviceSelector>>,
}

impl kube::Resource for TaintRule {
    type DynamicType = String;
    type Scope = ClusterResourceScope;

    fn kind(_: &String) -> Cow<'_, str> {
        "DeviceTaintRule".into()
    }

    fn group(_: &String) -> Cow<'_, str> {
        "resource.k8s.io".into()
    }

    fn version(version: &String) -> Cow<'_, str> {
        version.into()
    }

    fn plural(_: &String) -> Cow<'_, str> {
        "devicetaintrules".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

fn allows(wanted: &Option<String>, actual: &str) -> bool {
    wanted.as_deref().is_none_or(|wanted| wanted == actual)
}

impl TaintRule {
    /// The versions that may be served, newest first.
    pub const VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1alpha3"];

    fn selection_in(&self, driver: &str, pool: &str) -> Option<&Selection> {
        let selection = self.spec.device_selector.as_ref()?;
        (allows(&selection.driver, driver) && allows(&selection.pool, pool)).then_some(selection)
    }

    /// The taint that the rule puts on a device. As in Kubernetes, a selector that fails taints nothing.
    pub(crate) fn taint_on(
        &self,
        driver: &str,
        pool: &str,
        device: &Device,
        catalog: &mut Catalog,
    ) -> Option<&DeviceTaint> {
        let selection = self.selection_in(driver, pool).filter(|selection| allows(&selection.device, &device.name))?;
        let mut selectors = selection.selectors.clone().unwrap_or_default();
        if let Some(class) = &selection.device_class_name {
            selectors.extend(catalog.class(class)?.selectors.iter().flatten().cloned());
        }
        let mut expressions = selectors.iter().filter_map(|selector| selector.cel.as_ref());
        let holds = expressions.all(|cel| {
            let view = DeviceView::new(driver, device);
            catalog.selector(&cel.expression).and_then(|selector| selector.matches(&view)) == Ok(true)
        });
        holds.then_some(&self.spec.taint)
    }
}

/// The taints that `rules` put on a node's GPUs and their parts.
pub fn taints_on(node: &Node, rules: &BTreeMap<String, TaintRule>, catalog: &mut Catalog) -> Vec<GpuTaint> {
    let mut taints = Vec::new();
    for rule in rules.values().filter(|rule| rule.selection_in(DRIVER, &node.name).is_some()) {
        let status = node.status();
        for (position, gpu) in status.gpus.iter().enumerate() {
            let mut taint_on = |part| {
                let taint = rule.taint_on(DRIVER, &node.name, &device(&status.driver, gpu, part), catalog)?;
                Some(GpuTaint::new(position, part, taint.clone()))
            };
            match taint_on(tessera_api::device_id::Part::Whole) {
                Some(on_all_parts) => taints.push(on_all_parts),
                None => taints.extend(gpu.offered_parts().into_iter().chain([ANY_SHARE]).filter_map(taint_on)),
            }
        }
    }
    taints
}
