//! Plans and applies on a model of one H100 that keeps the driver's rules, and can fail at any step.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tessera_api::fixtures;

use super::*;
use crate::devices::GpuState;
use crate::host::nvml::{COMPUTE_DEFAULT, COMPUTE_EXCLUSIVE, Slice};
use crate::prepare::wanted::check_overlap;
use crate::prepare::wanted::tests::planned;

const PARTS: [&str; 6] =
    ["", "-mps-1024-0", "-timeslice-1024-0", "-mig-3g40gb-9-4", "-mig-4g40gb-5-0", "-mig-1g10gb-19-0"];

#[derive(Clone, Debug, Default, PartialEq)]
struct Hardware {
    mig: bool,
    compute_mode: u32,
    time_slice: u32,
    slices: BTreeSet<(u32, u32)>,
    daemons: BTreeSet<String>,
}

#[derive(Default)]
struct Model {
    hardware: Hardware,
    /// How many more steps succeed.
    steps_left: Option<usize>,
    always_fails: Option<fn(&Step) -> bool>,
    performed: usize,
}

fn gpu() -> Gpu {
    fixtures::h100_node("n", 1).gpus.remove(0)
}

impl Devices for Model {
    fn observe(&mut self, _: &Record) -> anyhow::Result<NodeState> {
        let Hardware { mig, compute_mode, slices, daemons, .. } = self.hardware.clone();
        let Gpu { name, uuid, product_name, .. } = gpu();
        let state = GpuState {
            uuid,
            product_name,
            minor: 0,
            settings: crate::record::GpuSettings { mig: Some(mig), compute_mode: Some(compute_mode), time_slice: None },
            slices: slices.iter().map(|&(profile, start)| Slice { id: 0, profile, start, compute: vec![0] }).collect(),
        };
        Ok(NodeState { gpus: [(name, state)].into(), daemons, ..Default::default() })
    }

    fn perform(&mut self, _: &Record, step: &Step) -> anyhow::Result<()> {
        ensure!(self.steps_left != Some(0) && !self.always_fails.is_some_and(|fails| fails(step)), "it failed");
        self.steps_left = self.steps_left.map(|left| left - 1);
        self.performed += 1;
        let hardware = &mut self.hardware;
        match step.clone() {
            Step::SetMig { enabled, .. } => {
                assert!(hardware.slices.is_empty() && hardware.daemons.is_empty(), "{step} while the GPU is in use");
                hardware.mig = enabled;
            }
            Step::SetComputeMode { mode, .. } => {
                assert!(!hardware.mig, "{step} while MIG is on");
                hardware.compute_mode = mode;
            }
            Step::SetTimeSlice { interval, .. } => hardware.time_slice = interval,
            Step::CreateSlice { profile, start, .. } => {
                assert!(hardware.mig && hardware.slices.insert((profile, start)))
            }
            Step::DestroySlice { profile, start, .. } => assert!(hardware.slices.remove(&(profile, start))),
            Step::StartMps { daemon } => assert!(hardware.daemons.insert(daemon)),
            Step::StopMps { daemon } => {
                hardware.daemons.remove(&daemon);
            }
            _ => bail!("the model has no virtual machines"),
        }
        Ok(())
    }
}

fn with_applier(hardware: &Hardware, test: impl FnOnce(&mut Applier<Model>)) {
    let folder = tempfile::tempdir().unwrap();
    let records = Store::open(folder.path().into()).unwrap();
    let devices = Model { hardware: hardware.clone(), ..Default::default() };
    test(&mut Applier { devices, records: &records, read_only: false });
}

fn prepare(applier: &mut Applier<Model>, record: Record) -> anyhow::Result<Record> {
    let converged = match applier.records.get(&record.uid) {
        Some(stored) => applier.converge(Record::clone(&stored), Origin::Stored(TimeSlices::Unknown)),
        None => applier.converge(record, Origin::New(&[gpu()])),
    };
    converged.map(|converged| converged.record)
}

fn release(applier: &mut Applier<Model>, record: &Record, patience: Patience) -> anyhow::Result<usize> {
    let left_out = applier.release(record, patience)?;
    applier.records.remove(&record.uid).map(|()| left_out.len())
}

fn time_sliced(digit: char) -> Record {
    let mut record = planned(digit, "one", "", false);
    record.devices[0].settings.time_slice = Some(3);
    record
}

#[test]
fn a_gpu_that_was_found_with_mig_on_gets_it_back_after_an_mps_share() {
    let found = Hardware { mig: true, ..Default::default() };
    with_applier(&found, |applier| {
        let record = prepare(applier, planned('a', "one", PARTS[1], false)).unwrap();
        assert_eq!((applier.devices.hardware.mig, applier.devices.hardware.compute_mode), (false, COMPUTE_EXCLUSIVE));
        // Version 0.1 switched MIG on first, and got no further.
        applier.devices.hardware = Hardware { mig: true, compute_mode: COMPUTE_EXCLUSIVE, ..Default::default() };
        assert_eq!(release(applier, &record, Patience::TryAgain).unwrap(), 0);
        assert_eq!(applier.devices.hardware, found);
    });
}

#[test]
fn a_setting_that_cannot_be_put_back_is_left_in_the_end_and_a_slice_never() {
    with_applier(&Hardware::default(), |applier| {
        let record = prepare(applier, time_sliced('a')).unwrap();
        applier.devices.always_fails = Some(|_| true);
        assert!(release(applier, &record, Patience::TryAgain).is_err());
        assert_eq!(release(applier, &record, Patience::Exhausted).unwrap(), 1);

        applier.devices.always_fails = Some(Step::frees_device);
        let record = prepare(applier, planned('b', "one", PARTS[3], false)).unwrap();
        let error = release(applier, &record, Patience::Exhausted).unwrap_err();
        assert!(error.downcast_ref::<FailedStep>().unwrap().0.frees_device());
    });
}

#[test]
fn a_read_only_node_is_never_changed() {
    let found = Hardware { compute_mode: COMPUTE_DEFAULT, ..Default::default() };
    with_applier(&found, |applier| {
        applier.read_only = true;
        applier.devices.always_fails = Some(Step::changes_gpu);
        assert!(prepare(applier, planned('a', "one", PARTS[3], false)).unwrap_err().is::<Refusal>());
        let record = prepare(applier, planned('b', "one", PARTS[1], false)).unwrap();
        assert_eq!(release(applier, &record, Patience::TryAgain).unwrap(), 0);
        assert_eq!(applier.devices.hardware, found);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn claims_that_come_and_go_and_are_cut_short_leave_the_gpu_as_it_was_found(
        mig: bool,
        is_exclusive: bool,
        moves in prop::collection::vec((0..=PARTS.len(), 0..4usize), 1..12),
    ) {
        let compute_mode = if is_exclusive { COMPUTE_EXCLUSIVE } else { COMPUTE_DEFAULT };
        let found = Hardware { mig, compute_mode, ..Default::default() };
        with_applier(&found, |applier| {
            for (kind, steps) in moves {
                let digit = char::from(b'0' + kind as u8);
                let wanted = PARTS.get(kind).map_or_else(|| time_sliced(digit), |part| planned(digit, "one", part, false));
                let stored = applier.records.get(&wanted.uid);
                if stored.is_none() && check_overlap(&wanted, &gpu(), &applier.records.all()).is_err() {
                    continue;
                }
                let error_of_attempt = |applier: &mut Applier<Model>| match &stored {
                    Some(record) => release(applier, record, Patience::TryAgain).err(),
                    None => prepare(applier, wanted.clone()).err(),
                };
                applier.devices.steps_left = Some(steps);
                let cut_short = error_of_attempt(applier).is_some();
                applier.devices.steps_left = None;
                if cut_short && let Some(error) = error_of_attempt(applier) {
                    panic!("the second attempt failed: {error:#}");
                }
                let performed = applier.devices.performed;
                for record in applier.records.all() {
                    applier.converge(Record::clone(&record), Origin::Stored(TimeSlices::Set)).unwrap();
                }
                assert_eq!(applier.devices.performed, performed, "a node that matches its records needed steps");
            }
            for record in applier.records.all() {
                release(applier, &record, Patience::TryAgain).unwrap();
            }
            assert_eq!(applier.devices.hardware, found);
        });
    }
}
