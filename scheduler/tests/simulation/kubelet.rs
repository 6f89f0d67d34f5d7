//! The kubelets and their plugins. A plugin refuses a claim that overlaps one in use, and asks for its pod's eviction.

use std::collections::BTreeSet;
use std::rc::Rc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tessera_api::gpunode::{Eviction, PodRef};
use tessera_api::usage::Usage;
use tessera_scheduler::Key;

use crate::fleet::Machine;
use crate::lending::can_lend;
use crate::objects::{allocated_on, claims_of, device_ids, is_lent, is_reserved_for, is_running, node_of};
use crate::world::{World, trace};

enum Start {
    Possible,
    /// A claim is not allocated on this node for this pod.
    NotAllocated,
    Refused(Eviction),
}

/// The claims of the pods that run on a node.
pub fn prepared_claims(world: &World, node: &str) -> Vec<Rc<ResourceClaim>> {
    let pods = world.api.pods.all();
    let running = pods.iter().filter(|pod| node_of(pod) == Some(node) && is_running(pod));
    running.filter_map(|pod| claims_of(pod)).flatten().filter_map(|key| world.api.claims.get(&key)).collect()
}

fn try_start(world: &World, pod: &Pod, machine: &Machine) -> Start {
    let mut prepared = prepared_claims(world, &machine.name);
    for key in claims_of(pod).unwrap_or_default() {
        let claim = world.api.claims.get(&key);
        let Some(claim) =
            claim.filter(|claim| allocated_on(claim) == Some(&machine.name) && is_reserved_for(claim, pod))
        else {
            return Start::NotAllocated;
        };
        for device in device_ids(&claim) {
            let gpu = machine.gpus.gpus.iter().find(|gpu| gpu.name == device.gpu).expect("a GPU of the node");
            let mut usage = Usage::default();
            for other in prepared.iter().filter(|other| device_ids(other).iter().any(|other| other.gpu == gpu.name)) {
                let fits = if is_lent(&claim) {
                    can_lend(world, other)
                } else if is_lent(other) {
                    world.checker.check_surprise(other);
                    world.plugins.end(world, other);
                    true
                } else {
                    let parts = device_ids(other).into_iter().filter(|other| other.gpu == gpu.name);
                    usage = parts.fold(usage, |usage, other| usage.with(gpu, other.part));
                    usage.admits(gpu, device.part)
                };
                if !fits {
                    return Start::Refused(Eviction {
                        namespace: key.namespace().into(),
                        claim_uid: claim.uid().unwrap_or_default(),
                        pods: vec![PodRef { name: pod.name_any(), uid: pod.uid().unwrap_or_default() }],
                        message: format!("{device} is in use"),
                        blocked_by_uid: other.uid(),
                    });
                }
            }
        }
        prepared.push(claim);
    }
    Start::Possible
}

fn set_eviction(world: &World, machine: &Machine, pod: &Pod, wanted: Option<Eviction>) {
    let is_own = |eviction: &Eviction| Some(&eviction.pods[0].uid) == pod.metadata.uid.as_ref();
    let stored = world.api.gpu_nodes.get(&machine.key()).expect("a GpuNode stays");
    if stored.status.iter().flat_map(|status| &status.evictions).find(|eviction| is_own(eviction)) != wanted.as_ref() {
        trace!(world, "the plugin's request about {}: {wanted:?}", pod.name_any());
        world.api.gpu_nodes.edit(world, &machine.key(), |node| {
            let evictions = &mut node.status.get_or_insert_default().evictions;
            evictions.retain(|eviction| !is_own(eviction));
            evictions.extend(wanted);
        });
    }
}

async fn ask_for_eviction_once_ended(world: Rc<World>, pod: Rc<Pod>) {
    let machine = world.machine(node_of(&pod).expect("the pod is bound"));
    while world.api.pods.get(&Key::of(&pod.metadata)).is_some_and(|stored| stored.metadata.uid == pod.metadata.uid) {
        set_eviction(&world, machine, &pod, world.plugins.eviction_of(&world, &pod));
        world.pause(500..=1_500).await;
    }
    set_eviction(&world, machine, &pod, None);
}

async fn run_pod(world: Rc<World>, pod: Rc<Pod>) {
    let key = Key::of(&pod.metadata);
    let machine = world.machine(node_of(&pod).expect("the pod is bound"));
    let exists = || world.api.pods.get(&key).is_some_and(|stored| stored.metadata.uid == pod.metadata.uid);
    world.pause(10..=1_000).await;
    while exists() {
        match try_start(&world, &pod, machine) {
            Start::Possible => break,
            Start::NotAllocated => set_eviction(&world, machine, &pod, None),
            Start::Refused(eviction) => {
                world.checker.loans.note_refusal(&pod);
                set_eviction(&world, machine, &pod, Some(eviction));
            }
        }
        world.pause(1_000..=5_000).await;
    }
    set_eviction(&world, machine, &pod, None);
    if !exists() {
        return;
    }
    trace!(world, "{key} runs");
    world.api.pods.edit(&world, &key, |pod| pod.status.get_or_insert_default().phase = Some("Running".into()));
    world.checker.check_start(&world, &pod, machine);
    if world.apps.of(&pod).is_opportunistic {
        world.clock.spawn(ask_for_eviction_once_ended(world.clone(), pod.clone()));
    }
    loop {
        world.pause(if world.chance(world.long_runs) { 20_000..=120_000 } else { 500..=10_000 }).await;
        if !exists() || !world.pods_finish.get() {
            return;
        }
        let has_finished = world.owners.finish(&world, &world.apps.of(&pod), &key);
        if has_finished {
            return;
        }
    }
}

async fn follow_pods(world: Rc<World>) {
    let mut watch = world.api.pods.watch(3_000);
    let mut started = BTreeSet::new();
    loop {
        for pod in watch.next(&world).await.into_iter().filter_map(|(_, pod)| pod) {
            if node_of(&pod).is_some() && !started.contains(&pod.uid()) {
                started.insert(pod.uid());
                world.clock.spawn(run_pod(world.clone(), pod));
            }
        }
    }
}

pub fn start(world: &Rc<World>) {
    world.clock.spawn(follow_pods(world.clone()));
}
