//! A device's name in a record, which a later version may have written.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use tessera_api::device_id::{BadDeviceName, DeviceId};
use tessera_api::lending::lent_device;

/// A name of an unknown kind of device counts as the whole GPU, and is written back as it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceName {
    name: String,
    id: DeviceId,
}

impl DeviceName {
    /// What the device counts as.
    pub fn known(&self) -> &DeviceId {
        &self.id
    }

    pub fn is_unknown(&self) -> bool {
        self.id.to_string() != self.name && !self.is_lent()
    }

    /// Whether it is a guest's.
    pub fn is_lent(&self) -> bool {
        lent_device(&self.name).is_some()
    }
}

impl Deref for DeviceName {
    type Target = DeviceId;

    fn deref(&self) -> &DeviceId {
        &self.id
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl From<DeviceId> for DeviceName {
    fn from(id: DeviceId) -> DeviceName {
        DeviceName { name: id.to_string(), id }
    }
}

impl TryFrom<String> for DeviceName {
    type Error = BadDeviceName;

    fn try_from(name: String) -> Result<DeviceName, BadDeviceName> {
        match lent_device(&name).or_else(|| DeviceId::of_allocation(&name)) {
            Some(id) => Ok(DeviceName { name, id }),
            None => Err(BadDeviceName(format!("{name:.80}"))),
        }
    }
}

impl From<DeviceName> for String {
    fn from(device: DeviceName) -> String {
        device.name
    }
}
