//! The state of a node, as checks with fixed names carry it.
//!
//! Version 0.1 has it only in the words of `summary`. Those words are still written for its readers, and read where
//! its plugin wrote the status.

use super::{Check, DRIVER_RELEASED, GpuNodeStatus, Level, SLICES_REFUSED};

/// The check that says why no GPU driver could be loaded.
pub const CHECK_NO_DRIVER: &str = "no-driver";
/// The check of a node whose plugin has let go of the driver, so that it can be replaced.
pub const CHECK_DRIVER_RELEASED: &str = "driver-released";
/// The check that says why the API server refuses the node's ResourceSlices.
pub const CHECK_SLICES_REFUSED: &str = "slices-refused";
/// The check that says why no slice can be made on a node whose GPUs have MIG. There is one for each reason.
pub const CHECK_MIG: &str = "mig";
/// The check that says why MPS takes no shares where it is allowed.
pub const CHECK_MPS: &str = "mps";
/// The check that says that the plugin has let go of the node's GPUs, so that a drained one can be reset.
pub const CHECK_PAUSED: &str = "paused";
/// For how long it does so.
pub const PAUSE_AFTER_DRAIN: std::time::Duration = std::time::Duration::from_secs(120);
/// The check that tells of GPU memory which a process with no claim holds. There is one for each such GPU.
pub const CHECK_UNCLAIMED: &str = "unclaimed";
/// The check that tells of a GPU which the driver lists and cannot describe. There is one for each.
pub const CHECK_UNDESCRIBED: &str = "undescribed";

impl Check {
    /// The check for ResourceSlices that were refused. It is no error, which would say that the plugin offers nothing.
    pub fn slices_refused(message: impl Into<String>) -> Check {
        Check::warning(CHECK_SLICES_REFUSED, message, "correct what the message names, such as an admission policy")
    }

    /// Whether it carries a state that the methods of [`GpuNodeStatus`] report.
    pub fn is_state(&self) -> bool {
        [CHECK_NO_DRIVER, CHECK_DRIVER_RELEASED, CHECK_SLICES_REFUSED].contains(&self.name.as_str())
    }
}

impl GpuNodeStatus {
    /// The first check of this name.
    pub fn check(&self, name: &str) -> Option<&Check> {
        self.checks.iter().find(|check| check.name == name)
    }

    /// The summary of a problem.
    pub fn summary_of(problem: &Check) -> String {
        format!("{}; {}", problem.message, problem.fix)
    }

    /// Why the node offers nothing, and the fix. Where no check says so, it is the summary, split at its last semicolon.
    pub fn problem(&self) -> (&str, Option<&str>) {
        let of_driver = self.check(CHECK_NO_DRIVER).or(self.check(CHECK_DRIVER_RELEASED));
        // With no driver and no check for that, the plugin is of version 0.1, and only its summary has the reason.
        let failed = self.checks.iter().find(|check| check.level == Level::Error && !self.driver.version.is_empty());
        match (of_driver.or(failed), self.summary.rsplit_once("; ")) {
            (Some(check), _) => (&check.message, Some(check.fix.as_str()).filter(|fix| !fix.is_empty())),
            (None, Some((message, fix))) => (message, Some(fix)),
            (None, None) => (&self.summary, None),
        }
    }

    /// Whether the plugin has let go of the driver on purpose.
    pub fn driver_is_released(&self) -> bool {
        self.check(CHECK_DRIVER_RELEASED).is_some() || self.summary == DRIVER_RELEASED
    }

    /// Why the API server refuses the node's ResourceSlices, if it does.
    pub fn slices_refusal(&self) -> Option<Check> {
        match self.check(CHECK_SLICES_REFUSED) {
            Some(check) => Some(check.clone()),
            None if self.summary.starts_with(SLICES_REFUSED) => Some(Check::slices_refused(&self.summary)),
            None => None,
        }
    }

    pub fn slices_were_refused(&self) -> bool {
        self.slices_refusal().is_some()
    }

    /// Whether the node offers nothing, for the reason in `summary`.
    pub fn is_withdrawn(&self) -> bool {
        self.driver.version.is_empty() || self.checks.iter().any(|check| check.level == Level::Error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::h100_node;
    use crate::gpunode::Gpu;

    #[test]
    fn a_state_does_not_depend_on_words() {
        let with = |check: Check| GpuNodeStatus { summary: "a; b".into(), checks: vec![check], ..h100_node("n", 1) };
        let refused = with(Check::slices_refused("denied"));
        assert!(refused.slices_were_refused() && !refused.is_withdrawn());
        assert!(with(Check::warning(CHECK_DRIVER_RELEASED, "let go", "")).driver_is_released());
        assert_eq!(with(Check::error("cdi", "off", "set it; restart")).problem(), ("off", Some("set it; restart")));
        assert_eq!(with(Check::error(CHECK_NO_DRIVER, "none", "")).problem(), ("none", None));
        assert!(!with(Check::ok(CHECK_MIG, "off")).slices_were_refused());
    }

    #[test]
    fn the_words_of_version_0_1_keep_their_meaning() {
        let saying = |summary: &str| GpuNodeStatus { summary: summary.into(), ..Default::default() };
        assert!(saying("the API server refused the ResourceSlices: denied").slices_were_refused());
        let released = "the node is cordoned and no GPU is in use, so the plugin has let go of the GPU driver";
        assert!(saying(released).driver_is_released());
        let checks = vec![Check::error("competitor", "another plugin runs", "remove it")];
        let no_driver = GpuNodeStatus { checks, ..saying("no GPU driver found; install it") };
        assert_eq!(no_driver.problem(), ("no GPU driver found", Some("install it")));
        assert_eq!(Gpu { unhealthy: Some("cordoned".into()), ..Default::default() }.fault(), None);
    }
}
