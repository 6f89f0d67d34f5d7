//! The invariants of gangs: none stays in part, and none that is whole is ended.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tessera_api::names::ANNOTATION_GANG_EVICTED;
use tessera_scheduler::{Key, Version};

use super::UNSEEN_FOR;
use crate::api::same_pod;
use crate::objects::{bound_at, gang_of, node_of};
use crate::owners::job_of;
use crate::world::World;

#[derive(Default)]
pub struct Gangs {
    /// The UIDs of the pods whose gang has lost a member to a user or to a node. Tessera leaves such a gang alone.
    lost_a_member: RefCell<BTreeSet<String>>,
}

/// The members of the pod's gang that exist.
pub fn members(world: &World, pod: &Pod) -> Vec<Rc<Pod>> {
    job_of(&world.apps.of(pod), &Key::of(&pod.metadata))
        .iter()
        .filter_map(|member| world.api.pods.get(member))
        .collect()
}

impl Gangs {
    pub fn note_loss(&self, world: &World, pod: &Pod) {
        self.lost_a_member.borrow_mut().extend(members(world, pod).iter().filter_map(|member| member.uid()));
    }

    /// A finding if the pod is on a node, and others of its gang are not.
    pub fn find_in_part(&self, world: &World, pod: &Pod) -> Option<String> {
        let size = world.apps.of(pod).gang?.size as usize;
        let members = members(world, pod);
        let bound = Vec::from_iter(members.iter().filter(|member| node_of(member).is_some()));
        let has_lost_a_member =
            bound.iter().any(|member| self.lost_a_member.borrow().contains(&super::uid(&***member)));
        // Tessera ends no gang against its disruption budget.
        let is_protected = world.apps.of(pod).most_disrupted.is_some_and(|most| (most as usize) < bound.len());
        (node_of(pod).is_some() && bound.len() < size && !has_lost_a_member && !is_protected)
            .then(|| format!("gang {} stays in part", gang_of(&pod.name_any())))
    }

    /// Judges evictions that make room for nobody.
    pub fn check_end(&self, world: &World, victims: &[Version]) {
        world.checker.count(|tally| tally.gangs_ended += 1);
        for victim in victims.iter().filter_map(|victim| same_pod(world, victim).ok()) {
            let size = world.apps.of(&victim).gang.expect("only a gang is ended").size as usize;
            let is_settled = |member: &&Rc<Pod>| {
                bound_at(member).is_some_and(|bound_at| bound_at + UNSEEN_FOR < world.clock.elapsed())
                    && member.metadata.deletion_timestamp.is_none()
                    && !member.annotations().contains_key(ANNOTATION_GANG_EVICTED)
            };
            assert!(
                members(world, &victim).iter().filter(is_settled).count() < size,
                "{} is ended with a whole gang",
                victim.name_any()
            );
        }
    }

    /// All members that start must be in one zone if they ask for that.
    pub fn check_start(&self, world: &World, pod: &Pod) {
        let Some(gang) = world.apps.of(pod).gang else { return };
        world.checker.count(|tally| tally.members_started += 1);
        let members = members(world, pod);
        let staying = members.iter().filter(|member| member.metadata.deletion_timestamp.is_none());
        let zones = BTreeSet::from_iter(staying.filter_map(|member| Some(world.machine(node_of(member)?).zone)));
        assert!(!gang.in_one_zone || zones.len() <= 1, "the gang of {} spans zones", pod.name_any());
    }
}
