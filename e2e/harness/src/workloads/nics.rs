//! A stand-in for another DRA driver. It has no plugin, so its devices are for hollow nodes.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::cluster::hollow::LABEL;

/// The name of the driver and of its class.
const DRIVER: &str = "nic.example.com";
const CLASSES: &str = "/apis/resource.k8s.io/v1/deviceclasses";

/// Has the driver's DeviceClass exist while `work` runs.
pub fn with_class<T>(cluster: &Cluster, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let selectors = json!([{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]);
    cluster.api.create(CLASSES, &json!({"metadata": {"name": DRIVER}, "spec": {"selectors": selectors}}))?;
    let value = work()?;
    cluster.api.delete(&format!("{CLASSES}/{DRIVER}"))?;
    Ok(value)
}

/// Gives a hollow node one NIC of each of these speeds.
pub fn publish(cluster: &Cluster, node: &str, speeds: &[u32]) -> Result<()> {
    let device = |(index, speed)| json!({"name": format!("nic-{index}"), "attributes": {"speed": {"int": speed}}});
    let slice = json!({
        "metadata": {"name": format!("{node}-nics"), "labels": {LABEL: "true"}},
        "spec": {
            "driver": DRIVER,
            "nodeName": node,
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
            "devices": Value::from_iter(speeds.iter().enumerate().map(device)),
        },
    });
    cluster.api.create("/apis/resource.k8s.io/v1/resourceslices", &slice)?;
    Ok(())
}

/// One entry of a claim's `requests`, for NICs of at least this speed.
pub fn request(count: u32, speed: u32) -> Value {
    let selectors = json!([{"cel": {"expression": format!("device.attributes['{DRIVER}'].speed >= {speed}")}}]);
    json!({"name": "nic", "exactly": {"deviceClassName": DRIVER, "count": count, "selectors": selectors}})
}
