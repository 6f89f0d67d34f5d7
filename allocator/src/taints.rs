//! Taints that DeviceTaintRules put on devices.

use k8s_openapi::api::resource::v1::{DeviceTaint, DeviceToleration};
use tessera_api::device_id::Part;

/// A taint on one device of a node. One on a whole GPU is on every part of it too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GpuTaint {
    /// The GPU's position.
    pub gpu: usize,
    pub part: Part,
    pub taint: DeviceTaint,
}

impl GpuTaint {
    pub fn new(gpu: usize, part: Part, taint: DeviceTaint) -> GpuTaint {
        GpuTaint { gpu, part, taint }
    }

    /// Whether it keeps a request with these tolerations off `part` of the GPU at position `gpu`.
    pub(crate) fn bars(&self, gpu: usize, part: Part, tolerations: &[DeviceToleration]) -> bool {
        let both_shares = matches!((self.part, part), (Part::Share(_), Part::Share(_)));
        let covers = self.gpu == gpu && (self.part == Part::Whole || self.part == part || both_shares);
        covers && keeps_off(&self.taint, tolerations)
    }
}

/// Whether `taint` keeps a request with these tolerations off its device. Other effects than these two only inform.
pub fn keeps_off(taint: &DeviceTaint, tolerations: &[DeviceToleration]) -> bool {
    let tolerates = |toleration: &DeviceToleration| {
        let agrees = |given: &Option<String>, actual: &str| {
            given.as_deref().is_none_or(|given| given.is_empty() || given == actual)
        };
        let same_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
        agrees(&toleration.effect, &taint.effect)
            && agrees(&toleration.key, &taint.key)
            && (toleration.operator.as_deref() == Some("Exists") || same_value)
    };
    ["NoSchedule", "NoExecute"].contains(&taint.effect.as_str()) && !tolerations.iter().any(tolerates)
}
