//! The CUDA errors that the simulator gives.

use std::fmt;

use crate::error::Error;

/// Discriminants are those of `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    Busy = 46,
    NoDevice = 100,
    InvalidContext = 201,
    OperatingSystem = 304,
    IllegalState = 401,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    ContextDestroyed = 709,
    LaunchFailed = 719,
    NotSupported = 801,
    SystemNotReady = 802,
    MpsConnection = 805,
    MpsServerGone = 806,
    MpsNotReady = 807,
    MpsClientTerminated = 810,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA error {} ({self:?})", *self as u32)
    }
}

impl std::error::Error for Failure {}

/// The `CUresult` that another process has answered with.
#[derive(Debug)]
pub(crate) struct Relayed(pub u32);

impl fmt::Display for Relayed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA error {}", self.0)
    }
}

/// The `CUresult` of an outcome. The cause of a failure in the simulator itself goes to standard error.
pub(crate) fn code(outcome: anyhow::Result<()>) -> u32 {
    let Err(error) = outcome else { return 0 };
    if let Some(Relayed(status)) = error.downcast_ref() {
        return *status;
    }
    match (error.downcast_ref::<Failure>(), error.downcast_ref()) {
        (Some(failure), _) => *failure as u32,
        (_, Some(Error::InvalidArgument)) => Failure::InvalidValue as u32,
        _ => Error::from(error) as u32,
    }
}
