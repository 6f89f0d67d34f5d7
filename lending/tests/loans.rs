//! Loans on a model of a GPU, which panics wherever the driver would lose a process's state.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tessera_lending::model::Model;
use tessera_lending::{Call, Ending, Gate, Intent, Limits, Pace, Role, Step, Wish};

const GIB: u64 = 1 << 30;
const LIMITS: Limits = Limits { longest_return: seconds(15), longest_suspension: seconds(1800) };
const BRIEF: Duration = Duration::from_millis(1);

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn run(model: &mut Model, time: Duration) -> Vec<Step> {
    let end = model.now + time;
    let mut steps = Vec::new();
    while model.now < end {
        steps.extend(model.look());
    }
    steps
}

fn idle_owner(gib: u64) -> Model {
    let mut model = Model::new(80 * GIB, Pace::default(), LIMITS, Duration::ZERO);
    model.ask(Role::Owner, Some(gib * GIB), Duration::ZERO);
    model.wish = Wish::Lend;
    model
}

fn add_guest(model: &mut Model, gib: u64, may_be_suspended: bool) {
    model.add_guest(may_be_suspended);
    model.ask(Role::Guest, Some(gib * GIB), BRIEF);
}

fn lent(owner_gib: u64, guest_gib: u64, may_be_suspended: bool) -> Model {
    let mut model = idle_owner(owner_gib);
    add_guest(&mut model, guest_gib, may_be_suspended);
    run(&mut model, seconds(90));
    assert!(model.guest.as_ref().is_some_and(|guest| guest.can_work()));
    model
}

fn call_as_owner(model: &mut Model, new_bytes: Option<u64>) {
    model.wish = Wish::Stay;
    model.ask(Role::Owner, new_bytes, BRIEF);
}

/// How long the owner waits, and whether the guest is ended.
fn come_back(model: &mut Model, new_bytes: Option<u64>) -> (Duration, Option<Ending>) {
    call_as_owner(model, new_bytes);
    run(model, seconds(120));
    let owner = model.owner.as_ref().expect("an owner");
    assert_eq!((owner.intent, owner.gate), (Intent::Present, Gate::Open));
    (*owner.waits.last().expect("a wait"), model.guest.as_ref().and_then(|guest| guest.ending))
}

#[test]
fn nothing_is_suspended_until_a_guest_wants_the_gpu() {
    assert_eq!(run(&mut idle_owner(20), seconds(600)), []);
}

#[test]
fn an_owner_that_fits_beside_the_guest_waits_only_for_its_restore() {
    let bare = Pace::default().time_for(Call::Restore, 20 * GIB);
    for (may_be_suspended, expected) in [(true, None), (false, Some(Ending::Evicted))] {
        let (wait, ending) = come_back(&mut lent(20, 50, may_be_suspended), None);
        assert!(wait < bare + Duration::from_millis(200), "{wait:?}");
        assert_eq!(ending, expected);
    }
}

#[test]
fn a_guest_that_is_in_the_way_is_suspended_only_if_that_is_quick_enough() {
    let (wait, ending) = come_back(&mut lent(20, 70, true), None);
    assert!(wait < seconds(7) && ending == Some(Ending::TooSlow), "{wait:?} {ending:?}");

    let mut model = Model::new(16 * GIB, Pace::default(), LIMITS, Duration::ZERO);
    model.ask(Role::Owner, Some(6 * GIB), Duration::ZERO);
    model.wish = Wish::Lend;
    add_guest(&mut model, 12, true);
    run(&mut model, seconds(30));
    let (wait, ending) = come_back(&mut model, None);
    assert!(wait > seconds(9) && wait < LIMITS.longest_return && ending.is_none(), "{wait:?} {ending:?}");
    model.wish = Wish::Lend;
    run(&mut model, seconds(30));
    assert!(model.guest.is_some_and(|guest| guest.can_work()));
}

#[test]
fn a_new_process_of_the_owner_waits_until_the_guest_has_left_and_gets_all_the_rest() {
    let mut model = lent(20, 50, true);
    let (wait, ending) = come_back(&mut model, Some(55 * GIB));
    assert!(wait < LIMITS.longest_return && ending == Some(Ending::TooSlow), "{wait:?} {ending:?}");
    assert_eq!(model.owner.map(|owner| owner.processes()), Some(2));
}

#[test]
fn a_guest_whose_call_does_not_end_is_ended() {
    let mut model = lent(20, 10, true);
    model.ask(Role::Guest, None, seconds(3600));
    let (wait, ending) = come_back(&mut model, None);
    assert!(wait <= seconds(16) && ending == Some(Ending::TooSlow), "{wait:?} {ending:?}");
}

#[test]
fn an_owner_is_not_restored_while_a_stranger_has_its_room() {
    let mut model = lent(40, 10, false);
    model.strangers_bytes = 60 * GIB;
    call_as_owner(&mut model, None);
    assert!(!restores(&run(&mut model, seconds(60))));
    model.strangers_bytes = 0;
    come_back(&mut model, None);
}

fn restores(steps: &[Step]) -> bool {
    steps.iter().any(|step| matches!(step, Step::Call(_, Call::Restore, _)))
}

#[test]
fn an_owner_is_not_restored_until_a_stranger_has_stopped_growing() {
    let mut model = lent(20, 10, false);
    call_as_owner(&mut model, None);
    for gib in 1..=30 {
        model.strangers_bytes = gib * GIB;
        assert!(!restores(&run(&mut model, seconds(1))), "beside {gib} GiB");
    }
    come_back(&mut model, None);
}

#[test]
fn an_owner_is_not_restored_into_what_a_stranger_has_only_just_freed() {
    let mut model = lent(20, 10, false);
    call_as_owner(&mut model, None);
    for gib in [65, 1].repeat(10) {
        model.strangers_bytes = gib * GIB;
        assert!(!restores(&run(&mut model, seconds(20))), "beside {gib} GiB");
    }
    come_back(&mut model, None);
}

#[test]
fn a_stranger_whose_memory_comes_and_goes_or_leaks_does_not_keep_an_owner_away() {
    let sizes: [fn(u64) -> u64; 2] = [|second| (1 + second % 2) * GIB, |second| GIB + (second << 20)];
    for size_at in sizes {
        let mut model = lent(20, 10, false);
        call_as_owner(&mut model, None);
        for second in 0..15 {
            model.strangers_bytes = size_at(second);
            run(&mut model, seconds(1));
        }
        assert!(model.owner.is_some_and(|owner| owner.can_work()));
    }
}

#[test]
fn an_owner_comes_back_by_itself_once_no_guest_follows() {
    let mut model = lent(20, 10, true);
    model.guest = None;
    assert_eq!(run(&mut model, seconds(20)), []);
    run(&mut model, seconds(30));
    assert!(model.owner.is_some_and(|owner| owner.can_work() && owner.waits.is_empty()));
}

#[test]
fn a_suspended_guest_goes_on_when_the_owner_ends_and_is_ended_if_it_waits_too_long() {
    let mut model = lent(20, 10, true);
    come_back(&mut model, None);
    let mut ownerless = model.clone();
    ownerless.owner = None;
    run(&mut ownerless, seconds(10));
    assert!(ownerless.guest.is_some_and(|guest| guest.can_work()));
    run(&mut model, LIMITS.longest_suspension);
    assert_eq!(model.guest.and_then(|guest| guest.ending), Some(Ending::SuspendedTooLong));
}

/// A loan and a return, with something done to them after each number of steps.
fn at_every_step(disturb: impl Fn(&mut Model)) {
    for (guest_gib, may_be_suspended) in [(10, true), (10, false), (70, true)] {
        for steps_before in 0.. {
            let mut model = idle_owner(15);
            model.ask(Role::Owner, Some(5 * GIB), Duration::ZERO);
            add_guest(&mut model, guest_gib, may_be_suspended);
            let mut steps = 0;
            for phase in 0..2 {
                if phase == 1 {
                    call_as_owner(&mut model, None);
                }
                let end = model.now + seconds(60);
                while model.now < end {
                    let step = model.look();
                    if step.is_some() {
                        steps += 1;
                        if steps == steps_before + 1 {
                            disturb(&mut model);
                        }
                    }
                }
            }
            assert!(model.owner.iter().all(|owner| !owner.is_waiting() && owner.processes() == 2), "{model:?}");
            assert!(model.is_at_rest(), "{model:?}");
            if steps <= steps_before {
                assert!(steps > 20);
                break;
            }
        }
    }
}

#[test]
fn the_plugin_can_be_killed_and_either_pod_deleted_at_every_step() {
    for down_for in [Duration::ZERO, seconds(2), seconds(20)] {
        at_every_step(|model| {
            model.kill_plugin();
            model.pass(down_for);
        });
    }
    at_every_step(|model| model.guest = None);
    at_every_step(|model| model.owner = None);
}

#[test]
fn a_plugin_that_starts_again_leaves_a_loan_as_it_is() {
    let mut model = lent(20, 70, false);
    model.kill_plugin();
    assert!(run(&mut model, seconds(60)).iter().all(|step| matches!(step, Step::Call(Role::Owner, Call::GetState, _))));
}

#[derive(Clone, Debug)]
enum Event {
    Ask(Role, Option<u64>, u64),
    Guest(u64, bool),
    DeleteGuest,
    Wish(Wish),
    KillPlugin(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let role = prop_oneof![Just(Role::Owner), Just(Role::Guest)];
    prop_oneof![
        3 => (role, prop::option::weighted(0.3, 1..40u64), 0..3000u64).prop_map(|(role, gib, millis)| Event::Ask(role, gib, millis)),
        2 => (1..78u64, any::<bool>()).prop_map(|(gib, suspend)| Event::Guest(gib, suspend)),
        1 => Just(Event::DeleteGuest),
        3 => prop::sample::select(vec![Wish::Lend, Wish::Lend, Wish::Suspend, Wish::Stay]).prop_map(Event::Wish),
        2 => (0..5000u64).prop_map(Event::KillPlugin),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Config::default() })]

    #[test]
    fn whatever_happens_the_owner_keeps_its_state_and_gets_its_gpu(
        gib in 1..70u64,
        events in prop::collection::vec((event(), prop_oneof![0..12usize, 0..1500usize]), 1..25),
    ) {
        let mut model = idle_owner(gib);
        for (event, looks) in events {
            match event {
                Event::Ask(role, gib, millis) => {
                    if role == Role::Owner {
                        model.wish = Wish::Stay;
                    }
                    model.ask(role, gib.map(|gib| gib * GIB), Duration::from_millis(millis));
                }
                Event::Guest(gib, may_be_suspended) if model.guest.is_none() => add_guest(&mut model, gib, may_be_suspended),
                Event::Guest(..) => {}
                Event::DeleteGuest => model.guest = None,
                Event::Wish(wish) => model.wish = wish,
                Event::KillPlugin(millis) => {
                    model.kill_plugin();
                    model.pass(Duration::from_millis(millis));
                }
            }
            for _ in 0..looks {
                model.look();
                let is_open = |pod: &Option<tessera_lending::model::Pod>| pod.as_ref().is_some_and(|pod| pod.gate == Gate::Open);
                prop_assert!(!(is_open(&model.owner) && is_open(&model.guest)), "both have the GPU");
            }
        }
        call_as_owner(&mut model, None);
        run(&mut model, seconds(200));
        prop_assert!(model.owner.as_ref().is_some_and(|owner| owner.gate == Gate::Open && !owner.is_waiting()), "{model:?}");
        prop_assert!(model.is_at_rest(), "{model:?}");
    }
}
