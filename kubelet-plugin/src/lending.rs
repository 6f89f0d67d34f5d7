//! Lends the GPUs of idle owners to guests, and gives them back.
//!
//! `pods` follows what pods agree to, and enters their `terms` in the claims' records. A claim that can be suspended gets
//! a `gate` when it is prepared. Each GPU that has such a claim has a `lender`, a thread that takes the steps which
//! [`tessera_lending`] decides. It needs only the records, the gates and the driver, which it calls through a `helper`.
//! The lenders and the rest of the plugin meet at the [`Board`](crate::state::loans::Board).

mod calls;
mod gate;
mod helper;
mod hindrance;
mod lender;
mod pods;
mod ram;
mod terms;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use tessera_lending::{Gate, Intent};
use tokio::time::sleep;

pub use self::gate::remove_unless as remove_gates_unless;
pub use self::helper::answer_checkpoint_calls;
use self::lender::Lender;
use crate::devices::Refusal;
use crate::host::cdi::Mount;
use crate::host::selinux;
use crate::plugin::Plugin;
use crate::record::{ClaimHistory, Lending, Record, Store};
use crate::state::loans::Arrival;

const LOOK_FOR_GPUS_EVERY: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(10);
/// The kubelet waits 45 s for a prepare.
const MAKE_WAY_LIMIT: Duration = Duration::from_secs(25);
/// The plugin's pod has 180 s to stop.
const STOP_LIMIT: Duration = Duration::from_secs(170);

fn gpus_of(record: &Record) -> impl Iterator<Item = String> {
    record.devices.iter().filter(|device| !device.admin_access).map(|device| device.id.gpu.clone())
}

/// The GPUs of the claims that pass the test.
fn gpus_with(store: &Store, test: impl Fn(&Record) -> bool) -> BTreeSet<String> {
    let records = store.all();
    records.iter().filter(|record| !record.releasing && test(record)).flat_map(|record| gpus_of(record)).collect()
}

async fn keep_lenders(plugin: &Arc<Plugin>) -> anyhow::Result<()> {
    let mut lenders: BTreeMap<String, JoinHandle<()>> = BTreeMap::new();
    plugin.scanned().await;
    loop {
        for (gpu, thread) in lenders.extract_if(.., |_, thread| thread.is_finished()) {
            ensure!(thread.join().is_ok(), "the lender of {gpu} has panicked");
        }
        for gpu in gpus_with(&plugin.records, |record| record.lending.is_some()) {
            if let Entry::Vacant(slot) = lenders.entry(gpu.clone()) {
                let lender = Lender::new(plugin.clone(), gpu);
                slot.insert(std::thread::Builder::new().name("lender".into()).spawn(|| lender.run())?);
            }
        }
        sleep(LOOK_FOR_GPUS_EVERY).await;
    }
}

/// Loans that are on record are seen through even if lending has been switched off.
pub async fn run(plugin: Arc<Plugin>) -> anyhow::Result<()> {
    tokio::try_join!(keep_lenders(&plugin), pods::follow(&plugin))?;
    Ok(())
}

/// What a claim that has no record starts with. `None` if its pod takes no part.
pub async fn for_new_record(plugin: &Plugin, record: &Record, history: ClaimHistory) -> Option<Lending> {
    let terms = pods::terms_of_new(plugin, record).await;
    let had_gate = gate::exists(&plugin.settings, &record.uid);
    if !record.is_guest() && !terms.offers_gpu() && !had_gate {
        return None;
    }
    let can_have_gate = record.is_guest() || terms.objection.is_none();
    let (has_gate, intent) = match history {
        ClaimHistory::New if record.is_guest() => (true, Intent::Away),
        // Its record was lost, and its processes may be in any state.
        _ if had_gate => (true, Intent::Returning),
        ClaimHistory::New => (can_have_gate && hindrance::of_claim(plugin, record).is_none(), Intent::Present),
        ClaimHistory::RecordLost => (record.is_guest(), Intent::Present),
    };
    let left_at = Timestamp::now().as_second();
    Some(Lending { has_gate, intent, left_at, command: terms.command.clone(), terms, ..Default::default() })
}

/// Makes the gate of a claim that is about to get its record, under the lock of its GPU.
pub fn enter(plugin: &Plugin, record: &mut Record) -> anyhow::Result<()> {
    if !record.has_gate() {
        return Ok(());
    }
    if !record.is_guest() {
        gate_mount(plugin, record)?;
        return Ok(());
    }
    if let Some(hindrance) = hindrance::of_claim(plugin, record) {
        bail!(Refusal::new(format!("it cannot be a guest: {hindrance}")));
    }
    let gpus = record.gpus();
    let others = plugin.records.all();
    let owners = others.iter().filter(|other| gpus_of(other).any(|gpu| gpus.contains(&gpu)));
    record.lending.get_or_insert_default().owners = owners.map(|owner| owner.uid.clone()).collect();
    make_gate(plugin, record, Gate::Closed)
}

fn make_gate(plugin: &Plugin, record: &Record, state: Gate) -> anyhow::Result<()> {
    let folder = gate::folder(&plugin.settings);
    std::fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    selinux::open_to_containers(&plugin.driver()?.root, &folder);
    gate::create(&plugin.settings, &record.uid, state)
}

/// After a reboot an owner gets an open gate. A guest gets none, and is ended.
pub fn gate_mount(plugin: &Plugin, record: &Record) -> anyhow::Result<Mount> {
    if !gate::exists(&plugin.settings, &record.uid) {
        ensure!(!record.is_guest(), Refusal::new(lender::REBOOTED.into()));
        make_gate(plugin, record, Gate::Open)?;
    }
    Ok(gate::mount(&plugin.settings, &record.uid))
}

async fn until_returned(plugin: &Plugin, arrival: &Arrival<'_>, limit: Duration) -> bool {
    let start = Instant::now();
    while !arrival.is_clear_on(&gpus_with(&plugin.records, Record::has_gate)) {
        if start.elapsed() > limit {
            return false;
        }
        sleep(POLL).await;
    }
    true
}

/// Ends the guests on an ordinary claim's GPUs and restores their owners. No loan starts until the result is dropped.
pub async fn make_way<'a>(plugin: &'a Plugin, record: &Record) -> anyhow::Result<Arrival<'a>> {
    let arrival = plugin.loans.announce(if record.is_guest() { BTreeSet::new() } else { gpus_of(record).collect() });
    let is_returned = until_returned(plugin, &arrival, MAKE_WAY_LIMIT).await;
    ensure!(is_returned, "the GPU is lent, and is still being taken back; this will be retried");
    Ok(arrival)
}

/// Gives every owner its GPU back before the plugin stops. With no plugin, a suspended owner would wait for good.
pub async fn restore_owners(plugin: &Plugin) {
    plugin.loans.begin_stopping();
    let start = Instant::now();
    let has_absent_owner =
        || !gpus_with(&plugin.records, |record| !record.is_guest() && record.intent() != Intent::Present).is_empty();
    while (has_absent_owner() || !plugin.loans.are_all_returned()) && start.elapsed() < STOP_LIMIT {
        sleep(POLL).await;
    }
    if let Err(error) = plugin.loans.save() {
        tracing::warn!("saving the totals of loans: {error:#}");
    }
}
