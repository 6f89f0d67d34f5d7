//! The chart's DeviceClasses and the usual claims on them, for callers that have no cluster to read them from.

use k8s_openapi::api::resource::v1::DeviceClass;
use serde_json::{Value, json};
use tessera_api::names::{CLASS_GPU, CLASS_MIG, CLASS_SHARED, DRIVER};

use crate::Catalog;

/// The classes for whole GPUs, slices and shares.
pub fn standard_classes() -> [DeviceClass; 3] {
    [(CLASS_GPU, "gpu"), (CLASS_MIG, "mig"), (CLASS_SHARED, "share")].map(|(name, kind)| {
        let expression = format!("device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'");
        let class = json!({"metadata": {"name": name}, "spec": {"selectors": [{"cel": {"expression": expression}}]}});
        serde_json::from_value(class).unwrap_or_default()
    })
}

/// A catalog with those classes.
pub fn standard_catalog() -> Catalog {
    let mut catalog = Catalog::default();
    standard_classes().iter().for_each(|class| catalog.set_class(class));
    catalog
}

/// A claim's `spec.devices` with one request, named `gpu`.
pub fn request(class: &str, count: u32, selectors: &[&str]) -> Value {
    let selectors: Vec<Value> = selectors.iter().map(|expression| json!({"cel": {"expression": expression}})).collect();
    json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": class, "count": count, "selectors": selectors}}]})
}

/// `spec.devices` for whole GPUs.
pub fn whole(count: u32) -> Value {
    request(CLASS_GPU, count, &[])
}

/// A selector that holds where the driver's attribute has one of `values`.
pub fn one_of(attribute: &str, values: &[impl AsRef<str>]) -> String {
    // A JSON list of strings is a CEL one too.
    format!("device.attributes['{DRIVER}'].{attribute} in {}", Value::from_iter(values.iter().map(AsRef::as_ref)))
}

/// `spec.devices` for one slice.
pub fn slice(profile: &str) -> Value {
    request(CLASS_MIG, 1, &[&one_of("profile", &[profile])])
}

/// `spec.devices` for one share, given the fields of its `GpuShare`.
pub fn share(mut fields: Value, selectors: &[&str]) -> Value {
    (fields["apiVersion"], fields["kind"]) = ("tessera.dev/v1alpha1".into(), "GpuShare".into());
    configured(request(CLASS_SHARED, 1, selectors), fields)
}

/// `devices` with one opaque config.
pub fn configured(mut devices: Value, parameters: Value) -> Value {
    devices["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
    devices
}
