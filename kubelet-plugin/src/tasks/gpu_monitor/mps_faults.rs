//! Gets an MPS server going again after a client's fatal error.
//!
//! Such an error spoils the context of every client, and the server takes no new one until they have all ended. An idle
//! client never notices. So their pods are told and they are killed, and the daemon is replaced if that is not enough.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::share_limits;
use crate::host::mps::{self, Control};
use crate::host::processes::{self, Process};
use crate::plugin::Plugin;
use crate::prepare;
use crate::record::{ClaimUid, Record, Store};

const COMMAND_LIMIT: Duration = Duration::from_secs(2);
const RECOVERY_LIMIT: Duration = Duration::from_secs(5);

/// The records that use an MPS daemon on the GPU.
fn users(store: &Store, gpu: &str) -> Vec<Arc<Record>> {
    let mut records = store.all();
    records.retain(|record| !record.releasing && record.held_on(gpu).any(|device| device.mps.is_some()));
    records
}

fn record_fault_events(plugin: &Plugin, gpu: &str, harmed: &BTreeSet<ClaimUid>, outcome: &str) {
    let message = format!(
        "A program that uses {gpu} through MPS had a fatal GPU error, such as an illegal memory access. That ends the GPU \
         work of all that share the server, and so of this pod. {outcome} To keep pods apart, use time-slicing or MIG."
    );
    for record in users(&plugin.records, gpu).iter().filter(|record| harmed.contains(&record.uid)) {
        plugin.events.record_warning(record, "GpuMpsFault", &message);
    }
}

fn set_fault(plugin: &Plugin, gpu: &str, has_fault: bool) {
    if let Some(entry) = plugin.inventory.lock().gpus.get_mut(gpu)
        && entry.has_mps_fault != has_fault
    {
        entry.has_mps_fault = has_fault;
        plugin.changed.send_replace(());
    }
}

fn faulted_server(control: &Control) -> anyhow::Result<Option<u32>> {
    for server in control.servers()? {
        if control.has_fault(server)? {
            return Ok(Some(server));
        }
    }
    Ok(None)
}

#[derive(PartialEq)]
enum Finding {
    Sound,
    Recovered,
    /// The daemon has been stopped, and must be started again.
    Stopped,
}

/// `harmed` has the claims that are known to have been hit, and may have ended since.
fn recover(plugin: &Plugin, gpu: &str, daemon: &str, mut harmed: BTreeSet<ClaimUid>) -> anyhow::Result<Finding> {
    let driver = plugin.driver()?;
    let run_dir = &plugin.settings.host.run_dir;
    let control = Control { tools: &driver.tools, pipes: mps::pipes(run_dir, daemon), limit: COMMAND_LIMIT };
    let Some(server) = faulted_server(&control)? else { return Ok(Finding::Sound) };
    let clients = control.clients(server)?;
    // Had it recovered meanwhile, the list could have a sound newcomer.
    if !control.has_fault(server)? {
        return Ok(Finding::Sound);
    }
    set_fault(plugin, gpu, true);
    harmed.extend(clients.iter().flat_map(|pid| processes::claims_of(*pid)));
    record_fault_events(plugin, gpu, &harmed, &share_limits::outcome_of(processes::kill(&clients)));
    let start = Instant::now();
    while start.elapsed() < RECOVERY_LIMIT {
        if faulted_server(&control).is_ok_and(|server| server.is_none()) {
            return Ok(Finding::Recovered);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    mps::stop_for_restart(run_dir, daemon).map(|()| Finding::Stopped)
}

/// Checks the GPU's daemons. After a program's fault, `recent_processes` has those that were on the GPU just before.
pub async fn check(plugin: &Arc<Plugin>, gpu: &str, recent_processes: &[Process]) {
    let records = users(&plugin.records, gpu);
    // In a MIG instance a fault stays there, and the event does not say where it was.
    let outside_mig = recent_processes.iter().filter(|process| process.instance.is_none());
    let harmed = BTreeSet::from_iter(outside_mig.flat_map(|process| process.claims.iter().cloned()));
    let daemons = records.iter().flat_map(|record| record.held_on(gpu)).filter_map(|device| device.mps.as_ref());
    let mut has_recorded_events = false;
    let mut is_sound = true;
    for daemon in BTreeSet::from_iter(daemons.map(|mps| mps.daemon.clone())) {
        let user = records.iter().find(|record| record.daemons().contains(&daemon));
        let work = {
            let plugin = plugin.clone();
            let gpu = gpu.to_owned();
            let harmed = harmed.clone();
            move || recover(&plugin, &gpu, &daemon, harmed)
        };
        let outcome = async {
            let finding = tokio::task::spawn_blocking(work).await??;
            if finding != Finding::Sound {
                has_recorded_events = true;
            }
            match user {
                Some(record) if finding == Finding::Stopped => prepare::repair(plugin, record).await,
                _ => Ok(()),
            }
        };
        if let Err(error) = outcome.await {
            // The sweep starts a daemon that has died again, and warns if it cannot.
            tracing::debug!(gpu, "looking after an MPS daemon: {error:#}");
            is_sound = false;
        }
    }
    if !has_recorded_events {
        record_fault_events(plugin, gpu, &harmed, "Its program must start again.");
    }
    if is_sound {
        set_fault(plugin, gpu, false);
    }
}
