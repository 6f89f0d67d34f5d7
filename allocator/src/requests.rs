//! The chart's DeviceClasses and the usual claims on them, for callers that have no cluster to read them from.

use k8s_openapi::api::resource::v1::DeviceClass;
use serde_json::{Value, json};
use tessera_api::config::Memory;
use tessera_api::legacy::{Ask, Kind};
use tessera_api::names::{CLASS_GPU, CLASS_MIG, CLASS_SHARED, CLASSES, DRIVER};

use crate::Catalog;

/// The chart's classes.
pub fn standard_classes() -> [DeviceClass; 5] {
    CLASSES.map(|(name, kind)| {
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

/// `spec.devices` for what a container asked for by an old resource name.
pub fn translated(Ask { kind, count }: &Ask) -> Value {
    let mut devices = match kind {
        Kind::Whole => whole(1),
        // A resource name cannot hold the plus of `1g.10gb+me`, and has a dot in its place.
        Kind::Slice(profile) => slice(&profile.replacen("gb.", "gb+", 1)),
        Kind::Replica(of) => {
            share(json!({"memory": format!("{}%", f64::from(10_000 / of) / 100.0), "strategy": "TimeSlicing"}), &[])
        }
        Kind::Share(memory, compute) => {
            let memory = match memory {
                Memory::Mib(mib) => format!("{mib}Mi"),
                Memory::BasisPoints(points) => format!("{}%", points / 100),
            };
            // CUDA talks to one MPS daemon, and each GPU has its own.
            let fields = match (count, compute) {
                (1, 0) => json!({"memory": memory}),
                (1, _) => json!({"memory": memory, "compute": compute}),
                _ => json!({"memory": memory, "strategy": "TimeSlicing"}),
            };
            share(fields, &[])
        }
    };
    devices["requests"][0]["exactly"]["count"] = (*count).into();
    devices
}
