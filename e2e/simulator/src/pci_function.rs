//! The kernel drivers that a PCI function can be bound to, and one function's binding.

use serde::{Deserialize, Serialize};

pub(crate) const NVIDIA: &str = "nvidia";
pub(crate) const VFIO: &str = "vfio-pci";
pub(crate) const AUDIO_DRIVER: &str = "snd_hda_intel";
pub(crate) const BRIDGE_DRIVER: &str = "pcieport";
pub(crate) const DRIVERS: [&str; 4] = [NVIDIA, VFIO, AUDIO_DRIVER, BRIDGE_DRIVER];

/// The binding of a PCI function other than the GPU's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    pub driver: Option<String>,
    pub driver_override: Option<String>,
}

impl Function {
    /// Bound to a driver with no override, as a boot leaves it.
    pub(crate) fn bound_to(driver: &str) -> Self {
        Self { driver: Some(driver.to_owned()), driver_override: None }
    }

    pub(crate) fn is_on_nvidia(&self) -> bool {
        self.driver.as_deref() == Some(NVIDIA)
    }
}
