//! The checks of loans. A run in a pod that is suspended must give what a plain process gives that never is.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tessera_allocator::requests::whole;
use tessera_api::names::ANNOTATION_SUSPEND_AFTER;

use super::{Check, number_after};
use crate::machine::eventually;
use crate::workloads::loans::agree_to_borrow;

const OWNER: &str = "pytorch 20 4";
/// It trains on while the owner returns.
const MOVED_GUEST: &str = "pytorch 8 100";
const JAX: &str = "jax 20 3";
/// JAX asks about its streams every five seconds, and must have done so once since its last work.
const JAX_IDLE_TIME: &str = "7s";
const TWO_OF_JAXS_POLLS: Duration = Duration::from_secs(12);
const LARGE_GUEST_GB: u64 = 70;
/// The owner's 20 GB, two contexts, and what a returning owner must find free.
const OWNER_AND_OVERHEAD_GB: u64 = 25;

fn digest(log: &str, round: u32) -> Result<&str> {
    let (_, rest) =
        log.split_once(&format!("round {round} gave ")).with_context(|| format!("no round {round} in {log}"))?;
    rest.split(' ').next().context("no digest")
}

/// Returns how long the round has waited for the GPU.
fn check_round(log: &str, baseline: &str, round: u32) -> Result<f64> {
    ensure!(digest(log, round)? == digest(baseline, round)?, "round {round} differs:\n{log}\n{baseline}");
    number_after(log.lines().find(|line| line.starts_with(&format!("round {round} "))).unwrap_or_default(), "waited")
}

/// This also ends the process's input.
fn output_of(process: Child) -> Result<String> {
    let output = process.wait_with_output()?;
    ensure!(output.status.success(), "a baseline ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

impl Check<'_> {
    fn start_on_host(&self, run: &str, mode: &str) -> Result<Child> {
        let mut python = Command::new(&self.python);
        python.arg("-u").arg(self.cluster.machine.repo.join("e2e/gpu/lending.py")).args(run.split(' ')).arg(mode);
        Ok(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
    }

    fn start_owner(&self, run: &str, idle_time: &str, baseline: &str) -> Result<()> {
        self.cluster.allow_guests("other", true)?;
        self.cluster.submit_with("owner", &whole(1), |pod| {
            self.confine(pod, &format!("$TRAIN {run} on-demand"));
            pod["metadata"]["annotations"][ANNOTATION_SUSPEND_AFTER] = idle_time.into();
        })?;
        check_round(&self.cluster.logged("owner", "round 1 ")?, baseline, 1)?;
        Ok(())
    }

    /// Returns once the guest has finished its first round in the owner's place.
    fn lend_to(&self, name: &str, departure: &str, run: &str) -> Result<()> {
        self.cluster.submit_with(name, &whole(1), |pod| {
            self.confine(pod, &format!("$TRAIN {run} at-once"));
            agree_to_borrow(pod, departure);
        })?;
        self.cluster.stands("owner", "suspended")?;
        self.cluster.stands(name, "running")?;
        self.cluster.logged(name, "round 1 ")?;
        Ok(())
    }

    fn lend_to_a_large_guest(&self, name: &str) -> Result<()> {
        self.lend_to(name, "evict", &format!("pytorch {LARGE_GUEST_GB} 1000000"))
    }

    fn returns(&self) -> Result<u64> {
        self.cluster.loans()?["totals"]["returns"].as_u64().context("the plugin reports no totals")
    }

    fn gpu_gigabytes(&self) -> Result<u64> {
        let status = self.cluster.gpu_node(self.cluster.node())?;
        ensure!(status["gpus"][1].is_null(), "a guest would take a free GPU; run this on a machine with one");
        Ok((status["gpus"][0]["memoryMiB"].as_u64().context("the GPU has no size")? << 20) / 1_000_000_000)
    }

    pub fn lending_pytorch(&self) -> Result<String> {
        let total_gb = self.gpu_gigabytes()?;
        let of_owner = self.start_on_host(OWNER, "baseline")?;
        let of_guest = output_of(self.start_on_host(MOVED_GUEST, "at-once")?)?;
        let baseline = output_of(of_owner)?;
        let bare = number_after(&baseline, "bare restore")?;
        println!("        {}", baseline.lines().last().unwrap_or_default());
        self.start_owner(OWNER, "1s", &baseline)?;

        // Returns whether the owner was quick enough, which counts only where it fits beside the guest.
        let come_back = |round, guest_gb| -> Result<bool> {
            let wait = check_round(&self.cluster.demand("owner", round)?, &baseline, round)?;
            let fits = guest_gb + OWNER_AND_OVERHEAD_GB <= total_gb;
            let place = if fits { "beside" } else { "with no room beside" };
            println!(
                "        {place} a guest of {guest_gb} GB the owner waited {wait:.2} s, {:.2} bare restores",
                wait / bare
            );
            Ok(!fits || wait <= 1.25 * bare + 1.0)
        };
        self.lend_to("other/moved", "suspend", MOVED_GUEST)?;
        let is_quick_beside_small = come_back(2, 8)?;
        self.cluster.told("other/moved", &["GpuSuspended"])?;
        check_round(&self.output("other/moved")?, &of_guest, 100)?;
        println!("        the guest was moved out while it trained, and went on to the baseline's result");

        self.lend_to_a_large_guest("other/large")?;
        let is_quick_beside_large = come_back(3, LARGE_GUEST_GB)?;
        self.cluster.told("other/large", &["GpuLoanEnded"])?;
        if LARGE_GUEST_GB + OWNER_AND_OVERHEAD_GB <= total_gb {
            self.lend_to("other/huge", "suspend", &format!("pytorch {} 1000000", total_gb - 10))?;
            come_back(4, total_gb - 10)?;
        }
        ensure!(
            is_quick_beside_small && is_quick_beside_large,
            "where both fit, the owner waited for more than 1.25 bare restores and a second"
        );
        Ok("an owner of 20 GB was lent and came back, each time with the baseline's results bit for bit".into())
    }

    pub fn lending_jax(&self) -> Result<String> {
        self.gpu_gigabytes()?;
        let baseline = output_of(self.start_on_host(JAX, "at-once")?)?;
        self.start_owner(JAX, JAX_IDLE_TIME, &baseline)?;
        self.lend_to_a_large_guest("other/first")?;
        std::thread::sleep(TWO_OF_JAXS_POLLS);
        let events = self.cluster.events("owner")?;
        ensure!(!events.iter().any(|event| event.starts_with("GpuReturned")), "JAX came back with no work: {events:?}");
        self.cluster.stands("owner", "suspended")?;
        let wait = check_round(&self.cluster.demand("owner", 2)?, &baseline, 2)?;
        println!("        a JAX owner came back after {wait:.2} s");
        self.cluster.told("other/first", &["GpuLoanEnded"])?;

        self.lend_to_a_large_guest("other/second")?;
        let returns_before = self.returns()?;
        let log =
            self.cluster.exec("owner", "", &format!("timeout 120 $TRAIN {JAX} at-once")).context("a new process")?;
        check_round(&log, &baseline, 3).context("a new process")?;
        self.cluster.told("other/second", &["GpuLoanEnded"])?;
        eventually("the new process to count as a return", || holds!(self.returns()? > returns_before))?;
        check_round(&self.cluster.demand("owner", 3)?, &baseline, 3)?;
        Ok("an owner of 20 GB came back by a call and by a new process, with the baseline's results bit for bit".into())
    }
}
