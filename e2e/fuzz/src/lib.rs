//! One function for each parser that Tessera wrote. It panics if the parser does, or if what was read breaks a rule.
//!
//! The file `seeds/NAME` has an input on each line. They are where the fuzzer starts, and a test replays them.

// In a release build the share's library has no standard library, and nothing can link it.
#![cfg(not(panic = "abort"))]

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use k8s_openapi::api::resource::v1::Device;
use nix::fcntl::{FcntlArg, fcntl};
use serde_json::{Value, json};
use tessera_allocator::policy::Policy;
use tessera_allocator::requests::standard_catalog;
use tessera_allocator::selector::{DeviceView, Selector};
use tessera_allocator::{Allocator, lint};
use tessera_api::device_id::DeviceId;
use tessera_api::gang::Membership;
use tessera_api::gpunode::GpuNode;
use tessera_api::lending::{Command, Report};
use tessera_api::names::DRIVER;
use tessera_api::quantity::Quantity;
use tessera_api::reapply::reapply;
use tessera_api::size::Size;
use tessera_api::template::Template;

/// Returns whether the input was accepted.
pub type Parser = fn(&[u8]) -> bool;

pub const PARSERS: [(&str, Parser); 6] = [
    ("selectors", selectors),
    ("requests", requests),
    ("quantities", quantities),
    ("annotations", annotations),
    ("records", records),
    ("account", account),
];

fn selectors(input: &[u8]) -> bool {
    static DEVICES: LazyLock<Vec<Device>> =
        LazyLock::new(|| tessera_api::devices::samples().into_iter().map(|(_, device)| device).collect());
    let Ok(selector) = Selector::compile(&String::from_utf8_lossy(input)) else { return false };
    // Every device is tried, since any of them may bring out a panic.
    let answers = Vec::from_iter(DEVICES.iter().map(|device| selector.matches(&DeviceView::new(DRIVER, device))));
    answers.iter().any(Result::is_ok)
}

/// A size, a template's name, a device's name, or the `spec.devices` of a claim.
fn requests(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let template = Size::parse(&text).map(|size| size.template()).ok().or_else(|| Template::of_name(&text));
    if let Some(template) = &template {
        assert_eq!(Template::of_name(&template.name()).as_ref(), Some(template));
    }
    let device = text.parse::<DeviceId>();
    if let Ok(device) = &device {
        assert_eq!(device.to_string().parse::<DeviceId>().ok().as_ref(), Some(device));
    }
    let is_claim = text.parse::<Value>().is_ok_and(|devices| {
        lint::object(&json!({"kind": "ResourceClaim", "spec": {"devices": devices}}), &mut standard_catalog())
            .is_empty()
    });
    template.is_some() || device.is_ok() || is_claim
}

fn quantities(input: &[u8]) -> bool {
    let Ok(quantity) = String::from_utf8_lossy(input).parse::<Quantity>() else { return false };
    assert_eq!(quantity.units().signum(), quantity.millis().signum());
    assert_eq!(quantity.saturating_sub(quantity), Quantity::default());
    true
}

/// Pairs such as `key=value;key=value`. With `limit:` or `init:` before it, a key is a resource of a container.
fn annotations(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let pairs = BTreeMap::from_iter(text.split(';').filter_map(|pair| pair.split_once('=')));
    let resources = |prefix: &str| {
        let limits = pairs.iter().filter_map(|(key, amount)| Some((key.strip_prefix(prefix)?, *amount)));
        json!({"limits": BTreeMap::from_iter(limits)})
    };
    let manifest = json!({
        "metadata": {"annotations": pairs, "labels": {"tessera.dev/gang": "a"}},
        "spec": {
            "initContainers": [{"name": "setup", "resources": resources("init:")}],
            "containers": [{"name": "main", "resources": resources("limit:")}],
        },
    });
    let settings = lint::Admission::new(true, 4, &["default-scheduler".into()]);
    let mut pod = manifest.clone();
    if lint::admit(&mut pod, &settings).is_err() {
        assert_eq!(pod, manifest, "a pod that is refused is left as it was");
        return false;
    }
    let mut again = pod.clone();
    lint::admit(&mut again, &settings).expect("a pod that was admitted is admitted again");
    assert_eq!(again, pod);
    reapply(&pod["spec"], &mut manifest["spec"].clone(), 4);
    let is_member =
        serde_json::from_value(pod["metadata"].take()).is_ok_and(|metadata| Membership::of(&metadata, true).is_ok());
    is_member || pairs.values().any(|value| Command::parse(value).is_ok())
}

/// A claim's record with or without its checksum, a GpuNode, or a plugin's report of loans.
fn records(input: &[u8]) -> bool {
    let rewritten = tessera_kubelet_plugin::rewrite_record(input);
    if let Ok(file) = &rewritten {
        assert_eq!(&tessera_kubelet_plugin::rewrite_record(file).expect("what was written is read"), file);
    }
    let is_gpu_node = match serde_json::from_slice::<GpuNode>(input) {
        Ok(GpuNode { status: Some(status), .. }) => Allocator::new(Policy::default()).fleet.set_gpus("node", &status),
        _ => false,
    };
    rewritten.is_ok() || is_gpu_node || serde_json::from_slice::<Report>(input).is_ok()
}

/// The name of an account's file, and after each space a lock that another process has on it, as `start+length`.
fn account(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let mut words = text.split(' ');
    let name = words.next().unwrap_or_default();
    let file = tempfile::NamedTempFile::new().expect("a file can be made");
    for (start, length) in words.filter_map(|word| word.split_once('+')) {
        let Ok(l_start) = start.parse() else { continue };
        let Ok(l_len) = length.parse() else { continue };
        // A lock of an open file counts as another process's.
        let lock = libc::flock { l_type: libc::F_RDLCK as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
        if fcntl(file.as_file(), FcntlArg::F_OFD_SETLK(&lock)).is_err() {
            return false;
        }
    }
    let path = CString::new(file.path().as_os_str().as_bytes()).expect("a path has no NUL");
    tessera_shim::room_in_account(name, &path).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_is_accepted() {
        for (name, parser) in PARSERS {
            let seeds = std::fs::read_to_string(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            assert!(!seeds.is_empty());
            for seed in seeds.lines() {
                assert!(parser(seed.as_bytes()), "{name}: {seed}");
            }
        }
    }
}
