//! The NVML return codes that the simulator gives.

use std::ffi::CStr;
use std::fmt;

use serde::Deserialize;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed NVML call. Discriminants are those of `nvmlReturn_t`, and names those in the recordings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    GpuIsLost = 15,
    ResetRequired = 16,
    InUse = 19,
    InsufficientResources = 23,
    ArgumentVersionMismatch = 25,
    Unknown = 999,
}

const MESSAGES: [(Error, &CStr); 13] = [
    (Error::Uninitialized, c"Uninitialized"),
    (Error::InvalidArgument, c"Invalid Argument"),
    (Error::NotSupported, c"Not Supported"),
    (Error::NoPermission, c"Insufficient Permissions"),
    (Error::NotFound, c"Not Found"),
    (Error::InsufficientSize, c"Insufficient Size"),
    (Error::DriverNotLoaded, c"Driver Not Loaded"),
    (Error::Timeout, c"Timeout"),
    (Error::GpuIsLost, c"GPU is lost"),
    (Error::ResetRequired, c"GPU requires reset"),
    (Error::InUse, c"In use by another client"),
    (Error::InsufficientResources, c"Insufficient Resources"),
    (Error::ArgumentVersionMismatch, c"Argument version mismatch"),
];

/// The `nvmlReturn_t` of an outcome.
pub(crate) fn code(outcome: Result<()>) -> u32 {
    outcome.map_or_else(|error| error as u32, |()| 0)
}

/// What `nvmlErrorString` says of a return code.
pub(crate) fn message(code: u32) -> &'static CStr {
    match MESSAGES.iter().find(|(error, _)| *error as u32 == code) {
        Some((_, text)) => text,
        None if code == 0 => c"Success",
        None => c"Unknown Error",
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&message(*self as u32).to_string_lossy())
    }
}

impl std::error::Error for Error {}

/// A return code has no room for the cause of a failure in the simulator itself, so that goes to standard error.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        eprintln!("gpusim: {error:#}");
        Self::Unknown
    }
}
