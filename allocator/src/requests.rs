//! The chart's DeviceClasses and the usual claims on them, for callers that have no cluster to read them from.

use k8s_openapi::api::resource::v1::DeviceClass;
use serde_json::{Value, json};
use tessera_api::config::Memory;
use tessera_api::legacy::{Ask, Kind};
use tessera_api::names::{CLASS_GPU, CLASS_MIG, CLASS_SHARED, CLASS_VFIO, CLASSES, DRIVER};
use tessera_api::pods::push;
use tessera_api::template::Template;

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
    for class in &standard_classes() {
        catalog.set_class(class);
    }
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
    fields["apiVersion"] = "tessera.dev/v1alpha1".into();
    fields["kind"] = "GpuShare".into();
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
                Memory::BasisPoints(_) => memory.to_string(),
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

/// `spec.devices` of a template that Tessera makes itself.
pub fn of_template(template: &Template) -> Value {
    let mut devices = match template.ask() {
        Some(ask) => translated(ask),
        None => request(CLASS_VFIO, 1, &[]),
    };
    for expression in template.selectors() {
        push(&mut devices["requests"][0]["exactly"]["selectors"], json!({"cel": {"expression": expression}}));
    }
    devices
}

#[cfg(test)]
mod tests {
    use tessera_api::device_id::{Part, Share, Strategy};
    use tessera_api::devices::{IDENTITY_ATTRIBUTES, device};
    use tessera_api::fixtures;
    use tessera_api::models::Models;
    use tessera_api::narrowing::{NO_USE_TYPE, NO_USE_UUID, Narrowing, USE_TYPE, USE_UUID};
    use tessera_api::size::Size;

    use super::*;
    use crate::selector::{DeviceView, Selector};

    #[test]
    fn a_size_becomes_the_claim_that_one_would_write() {
        for (size, devices) in [
            ("2", whole(2)),
            ("1g.10gb+me", slice("1g.10gb+me")),
            ("1g.24gb+me.all", slice("1g.24gb+me.all")),
            ("1g.24gb-me", slice("1g.24gb-me")),
            ("10Gi", share(json!({"memory": "10240Mi"}), &[])),
            ("25%", share(json!({"memory": "25%"}), &[])),
            ("12.5%", share(json!({"memory": "12.5%"}), &[])),
            ("vfio", request(CLASS_VFIO, 1, &[])),
        ] {
            let name = Size::parse(size).unwrap().template().name();
            assert_eq!(of_template(&Template::of_name(&name).unwrap()), devices, "{size}");
        }
    }

    #[test]
    fn a_narrowed_template_takes_only_the_gpus_that_its_pod_accepts() {
        let mut node = fixtures::h100_node("n", 2);
        let uuid = "GPU-8993d9df-cdde-2284-8c6e-cdd7e063f692";
        node.gpus[1].product_name = "Tesla T4".into();
        node.gpus[1].uuid = uuid.into();
        let a_share = Part::Share(Share { memory_mib: 1024, compute: 0, strategy: Strategy::Mps });
        for (key, value, accepted) in [
            (USE_TYPE, "H100", 0),
            (NO_USE_TYPE, "t4", 0),
            (NO_USE_TYPE, "h100,l4", 1),
            (NO_USE_TYPE, "t4,p4,p40,p100,v100,k80,m60,a10,a2,a16,a30,a40,l4,l20,2080,3090,4090,5090,a800,h800", 0),
            (USE_UUID[0], uuid, 1),
            (NO_USE_UUID[0], uuid, 0),
        ] {
            for (size, part) in [("1", Part::Whole), ("1Gi", a_share)] {
                let narrowing = Narrowing::of(&[(key.into(), value.into())].into()).unwrap();
                let template = Size::parse(size).unwrap().template().narrowed(narrowing);
                let selector = Selector::compile(&template.selectors()[0]).unwrap();
                for (index, gpu) in node.gpus.iter().enumerate() {
                    let device = device(&node.driver, gpu, part);
                    assert_eq!(selector.matches(&DeviceView::new(DRIVER, &device)), Ok(index == accepted), "{key}");
                }
            }
        }
    }

    #[test]
    fn the_selector_of_models_agrees_with_their_own_test() {
        let mut node = fixtures::h100_node("n", 1);
        let longest = "a 1,a 2,a 3,a 4,a 5,a 6,a 7,nvidia rtx pro 6000 blackwell server edition";
        for (text, expected) in [("H100", 1), ("a100 sxm4, 80gb-hbm3", 2), ("t4", 0), (longest, 0)] {
            let models = Models::parse(text).unwrap();
            let selector = Selector::compile(&models.selector()).unwrap();
            assert!(!selector.may_read(&IDENTITY_ATTRIBUTES));
            let mut matched = 0;
            for product in ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "Tésla", ""] {
                node.gpus[0].product_name = product.into();
                let device = device(&node.driver, &node.gpus[0], Part::Whole);
                assert_eq!(selector.matches(&DeviceView::new(DRIVER, &device)), Ok(models.matches(product)));
                if models.matches(product) {
                    matched += 1;
                }
            }
            assert_eq!(matched, expected, "{text}");
        }
    }
}
