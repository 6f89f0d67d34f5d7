//! The controllers that own pods, and make them again under the same names. Every gang has one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tessera_scheduler::Key;

use crate::objects::{gang_of, is_running};
use crate::workload::{self, App};
use crate::world::World;

/// The pods that their owners want to exist.
#[derive(Default)]
pub struct Owners(RefCell<BTreeMap<Key, Rc<App>>>);

/// The pod and the rest of its gang, whether or not they exist.
pub fn job_of(app: &App, pod: &Key) -> Vec<Key> {
    let Some(gang) = app.gang else { return vec![pod.clone()] };
    (0..gang.size).map(|member| Key::new(pod.namespace(), &format!("{}.{member}", gang_of(pod.name())))).collect()
}

impl Owners {
    /// Returns how many pods the job has. The members of a gang come one by one, and not all at once.
    pub fn submit(&self, world: &World, app: &Rc<App>, name: &str) -> u32 {
        let job = job_of(app, &Key::new(&app.namespace, name));
        for pod in &job {
            if app.is_owned {
                self.0.borrow_mut().insert(pod.clone(), app.clone());
            }
            if app.gang.is_none() || world.chance(80) {
                workload::submit(world, app, pod.name());
            }
        }
        job.len() as u32
    }

    /// Deletes a pod for good, with the rest of its gang.
    pub fn delete(&self, world: &World, pod: &Key) {
        let Some(stored) = world.api.pods.get(pod) else { return };
        for member in job_of(&world.apps.of(&stored), pod) {
            self.0.borrow_mut().remove(&member);
            world.api.pods.remove(world, &member);
        }
    }

    /// A gang does its work only while all of it runs.
    pub fn finish(&self, world: &World, app: &App, pod: &Key) -> bool {
        let is_whole =
            job_of(app, pod).iter().all(|member| world.api.pods.get(member).is_some_and(|member| is_running(&member)));
        if is_whole {
            self.delete(world, pod);
        }
        is_whole
    }

    pub fn delete_all(&self) {
        self.0.borrow_mut().clear();
    }
}

pub async fn keep_pods(world: Rc<World>) {
    loop {
        world.pause(200..=2_000).await;
        for (pod, app) in world.owners.0.borrow().iter() {
            workload::submit(&world, app, pod.name());
        }
    }
}
