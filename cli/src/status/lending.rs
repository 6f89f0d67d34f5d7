//! The sum of the loans that `status` shows.

use serde::Serialize;
use tessera_api::lending::{Report, Role, Standing, Totals};

use crate::output::{count, gpus};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LendingView {
    /// GPUs that can take a guest, and that have one.
    lendable: usize,
    lent: usize,
    suspended_owners: usize,
    suspended_guests: usize,
    /// Since each node booted.
    #[serde(flatten)]
    totals: Totals,
}

impl LendingView {
    /// `None` if no node has anything to report.
    pub fn of<'a>(reports: impl Iterator<Item = &'a Report>) -> Option<LendingView> {
        let mut sum: Option<LendingView> = None;
        let has_figures = |report: &&Report| !report.pods.is_empty() || report.totals != Totals::default();
        for report in reports.filter(has_figures) {
            let having =
                |role, standing| report.pods.iter().filter(|pod| pod.role == role && pod.standing == standing).count();
            let view = sum.get_or_insert_default();
            view.lendable += report.lendable.len();
            view.lent += having(Role::Guest, Standing::Running);
            view.suspended_owners += having(Role::Owner, Standing::Suspended);
            view.suspended_guests += having(Role::Guest, Standing::Suspended);
            view.totals += report.totals;
        }
        sum
    }

    pub fn text(&self) -> String {
        let Totals { won_seconds, returns, return_seconds, longest_return_seconds, .. } = self.totals;
        let mut text = format!(
            "\nLending: {} lendable and {} lent; {} and {} suspended.\nSince the nodes started, guests have won {} GPU hours.",
            count(self.lendable, "GPU"),
            self.lent,
            count(self.suspended_owners, "owner"),
            count(self.suspended_guests, "guest"),
            gpus(won_seconds / 3600.0)
        );
        if returns > 0 {
            let mean = return_seconds / returns as f64;
            let returns = count(returns as usize, "return");
            text += &format!(" {returns} took {mean:.1} s on average, and {longest_return_seconds:.1} s at most.");
        }
        text + "\n"
    }
}
