//! Shares that are too small to run anything. One could be meant, for a program that only reads NVML, so it is a
//! warning.

use k8s_openapi::api::resource::v1::DeviceSubRequest;
use tessera_api::MIB;
use tessera_api::config::Memory;
use tessera_api::quantity::Quantity;

use super::Finding;

/// No CUDA context fits in less.
pub const LEAST_MIB: u32 = 512;
/// The GPU on which a percentage is judged.
const LARGE_GPU_GIB: u32 = 80;

/// The warning for a share of `memory`, if it is tiny.
pub fn share(field: String, memory: Memory) -> Option<Finding> {
    let mib = memory.on(LARGE_GPU_GIB * 1024);
    if mib >= LEAST_MIB {
        return None;
    }
    let amount = match memory {
        Memory::Mib(_) => memory.to_string(),
        Memory::BasisPoints(_) => format!("{memory}, or {mib}Mi of a GPU with {LARGE_GPU_GIB}Gi,"),
    };
    Some(Finding::warning(field, format!("{amount} holds no CUDA context, which takes about 600Mi; ask for more")))
}

/// What is wrong with a size that another stack counts in MiB, if GiB were probably meant.
pub fn in_mib(mib: i64) -> Option<String> {
    let is_tiny = (1..i64::from(LEAST_MIB)).contains(&mib);
    is_tiny.then(|| format!("{mib} MiB holds no CUDA context; for {mib} GiB, write {}", mib * 1024))
}

/// The warning for a share that the request at `path` sizes by `capacity.requests`. A bad amount is reported where the
/// claim is compiled.
pub fn capacity(path: &str, request: &DeviceSubRequest) -> Option<Finding> {
    let amounts = request.capacity.as_ref()?.requests.as_ref()?;
    let (name, amount) = amounts.iter().find(|(name, _)| name.rsplit('/').next() == Some("memory"))?;
    match amount.0.parse::<Quantity>().map(|bytes| u32::try_from(bytes.units() / MIB as i64)) {
        Ok(Ok(mib @ 1..)) => share(format!("{path}.capacity.requests.{name}"), Memory::Mib(mib)),
        _ => None,
    }
}
