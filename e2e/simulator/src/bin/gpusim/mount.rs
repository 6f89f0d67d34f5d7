//! `gpusim sysfs`, which keeps a machine's sysfs mounted until it is told to end.

use std::path::Path;

use anyhow::Context;
use fuser::{Config, MountOption, Session, SessionACL};
use nix::mount::{MntFlags, umount2};
use nix::sys::signal::{SigSet, Signal};
use tessera_simulator::Machine;

use crate::sysfs::Sysfs;

pub fn run(kernel: &Path, mountpoint: &Path) -> anyhow::Result<()> {
    let machine = Machine::open(kernel);
    machine.snapshot()?;
    // Threads inherit the mask, so these signals reach only the one that waits for them.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;

    // A daemon that was killed leaves a mount that answers nothing.
    if mountpoint.metadata().is_err_and(|error| error.raw_os_error() == Some(libc::ENOTCONN)) {
        umount2(mountpoint, MntFlags::MNT_DETACH).context("remove the mount of an earlier daemon")?;
    }
    let mut config = Config::default();
    config.acl = SessionACL::All;
    config.mount_options = vec![MountOption::FSName("gpusim".to_owned()), MountOption::DefaultPermissions];
    let mut session = Session::new(Sysfs::new(machine), mountpoint, &config)
        .with_context(|| format!("mount {}, which needs root and /dev/fuse", mountpoint.display()))?;

    let mut unmounter = session.unmount_callable();
    std::thread::spawn(move || {
        let _ = signals.wait();
        let outcome = unmounter.unmount().inspect_err(|error| eprintln!("unmount: {error}"));
        // A copy of the mount in another namespace would keep the session running.
        std::process::exit(if outcome.is_ok() { 0 } else { 1 });
    });
    session.run().context("serve sysfs")
}
