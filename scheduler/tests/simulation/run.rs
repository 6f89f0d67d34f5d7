//! One run: a storm of pods and faults, a rest, and a cluster that must be as good as new once the pods are gone.

use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::LocalPool;
use futures::task::LocalSpawnExt;
use kube::ResourceExt;
use tessera_api::gpunode::GpuNode;
use tessera_scheduler::Key;

use crate::checker::{Tally, rest};
use crate::fleet::Machine;
use crate::objects::{is_holder, is_running, node_of};
use crate::workload::{self, App};
use crate::world::{World, trace};
use crate::{controller_manager, disruption, kube_scheduler, kubelet, lending, owners};

const PODS: u32 = 400;
/// Past this many, users delete a waiting pod for each one that they submit.
const MOST_WAITING: usize = 25;
/// For every late request to land.
const COMING_TO_REST: Duration = Duration::from_secs(45);

fn set_cordon(world: &World, machine: &Machine, is_cordoned: bool) {
    trace!(world, "{} is cordoned: {is_cordoned}", machine.name);
    world.checker.preemptions.note_disturbance(world, &machine.name, i32::MAX);
    world.api.nodes.edit(world, &machine.key(), |node| {
        node.spec.get_or_insert_default().unschedulable = Some(is_cordoned);
    });
}

/// Makes one GPU of the node unhealthy, or none, and the others healthy.
fn set_unhealthy(world: &World, machine: &Machine, unhealthy: Option<&str>) {
    trace!(world, "the unhealthy GPU of {}: {unhealthy:?}", machine.name);
    world.checker.preemptions.note_disturbance(world, &machine.name, i32::MAX);
    world.api.gpu_nodes.edit(world, &machine.key(), |node| {
        for gpu in &mut node.status.get_or_insert_default().gpus {
            gpu.unhealthy = (unhealthy == Some(&gpu.name)).then(|| "XID 79".into());
        }
    });
}

async fn cause_trouble(world: Rc<World>) {
    loop {
        world.pause(1_000..=15_000).await;
        if world.fault_rate.get() == 0 {
            return;
        }
        let machine = world.one_of(&world.machines);
        match world.number(1..=6) {
            1 | 2 => world.replicas.fail_over(&world).await,
            3 => set_cordon(&world, machine, world.chance(30)),
            4 => set_unhealthy(&world, machine, world.chance(40).then_some(&world.one_of(&machine.gpus.gpus).name)),
            5 => {
                trace!(world, "fault: an administrator releases every reservation");
                world.checker.preemptions.note_lost_reservations(&world);
                for lease in world.api.leases.all() {
                    world.api.leases.remove(&world, &Key::of(&lease.metadata));
                }
            }
            _ => {
                trace!(world, "fault: an administrator deletes every holder");
                for holder in world.api.claims.all().iter().filter(|claim| is_holder(claim)) {
                    world.api.claims.remove(&world, &Key::of(&holder.metadata));
                }
            }
        }
    }
}

async fn note_claims(world: Rc<World>) {
    while !world.teams.is_empty() {
        world.clock.sleep(Duration::from_secs(1)).await;
        world.checker.budgets.note_allocated_claims(&world);
    }
}

/// Pods come in bursts. Their names are used again, as those of a StatefulSet are.
async fn submit_pods(world: &World) {
    let apps = Vec::from_iter((0..world.number(3..=12)).map(|number| world.apps.add(App::random(world, number))));
    for app in &apps {
        disruption::create_budget(world, app);
    }
    let gpus: usize = world.machines.iter().map(|machine| machine.gpus.gpus.len()).sum();
    let longest_gap = world.number(30_000..=150_000) / gpus.max(8) as u32;
    let mut submitted = 0;
    while submitted < PODS {
        let app = world.one_of(&apps);
        for _ in 0..world.number(1..=if app.gang.is_some() { 3 } else { 8 }) {
            submitted += world.owners.submit(world, app, &format!("{}-{}", app.name, world.number(1..=60)));
            world.pause(0..=20).await;
            let pods = world.api.pods.all();
            let waiting = Vec::from_iter(pods.iter().filter(|pod| node_of(pod).is_none()));
            if waiting.len() > MOST_WAITING {
                world.owners.delete(world, &Key::of(&world.one_of(&waiting).metadata));
            } else if world.chance(5) && !pods.is_empty() {
                let pod = world.one_of(&pods);
                world.checker.gangs.note_loss(world, pod);
                world.api.pods.remove(world, &Key::of(&pod.metadata));
            }
        }
        if world.chance(10) {
            workload::delete_unused_claims(world);
        }
        world.pause(0..=longest_gap).await;
    }
}

/// Nothing is left over, and each node takes a pod that needs all of it.
async fn check_as_good_as_new(world: &World) {
    world.owners.delete_all();
    for budget in world.api.gpu_budgets.all() {
        world.api.gpu_budgets.remove(world, &Key::of(&budget.metadata));
    }
    for pod in world.api.pods.all() {
        world.api.pods.remove(world, &Key::of(&pod.metadata));
    }
    for machine in &world.machines {
        set_cordon(world, machine, false);
        set_unhealthy(world, machine, None);
    }
    world.clock.sleep(Duration::from_secs(20)).await;
    rest::check(world).await;
    for replica in world.replicas.all() {
        for node in replica.scheduler.borrow().node_reports() {
            assert!(node.models.values().all(|gpus| gpus.allocated == 0.0), "leak: a ledger holds on to {}", node.name);
        }
    }
    let mut machines = Vec::from_iter(&world.machines);
    machines.sort_by_key(|machine| std::cmp::Reverse((machine.gpus.gpus.len(), machine.cpus)));
    for machine in machines {
        let app = world.apps.add(App::filling(machine));
        workload::submit(world, &app, &app.name);
    }
    world.clock.sleep(Duration::from_secs(5)).await;
    for pod in world.api.pods.all() {
        assert!(is_running(&pod), "leak: {} does not start on an empty cluster", pod.name_any());
    }
}

async fn play(world: Rc<World>) {
    for machine in &world.machines {
        trace!(
            world,
            "{} in {} has {} GPUs and {} CPUs",
            machine.name,
            machine.zone,
            machine.gpus.gpus.len(),
            machine.cpus
        );
        world.api.nodes.put(&world, machine.node.clone());
        let gpu_node =
            GpuNode { status: Some(machine.gpus.clone()), ..GpuNode::new(&machine.name, Default::default()) };
        world.api.gpu_nodes.put(&world, gpu_node);
    }
    for team in &world.teams {
        trace!(world, "{team:?}");
        world.api.gpu_budgets.put(&world, team.budget());
    }
    world.clock.spawn(owners::keep_pods(world.clone()));
    world.clock.spawn(note_claims(world.clone()));
    controller_manager::start(&world);
    kube_scheduler::start(&world);
    kubelet::start(&world);
    lending::start(&world);
    world.replicas.start(&world).await;

    world.fault_rate.set(*world.one_of(&[5, 20, 60, 120]));
    world.clock.spawn(cause_trouble(world.clone()));
    submit_pods(&world).await;

    trace!(world, "the faults stop, and running pods stay");
    world.fault_rate.set(0);
    world.pods_finish.set(false);
    world.clock.sleep(COMING_TO_REST).await;
    rest::check_that_evictions_end(&world).await;
    rest::check(&world).await;
    trace!(world, "all pods are deleted");
    check_as_good_as_new(&world).await;
}

/// Panics if an invariant does not hold.
pub fn run(seed: u64, is_traced: bool) -> Tally {
    let mut pool = LocalPool::new();
    let world = Rc::new(World::new(seed, is_traced, &pool));
    let mut played = pool.spawner().spawn_local_with_handle(play(world.clone())).expect("the pool is there");
    loop {
        pool.run_until_stalled();
        if (&mut played).now_or_never().is_some() {
            return world.checker.tally.take();
        }
        world.clock.advance();
    }
}
