//! Takes each kind of object into the cache, and notes what that changes.

mod claims;
mod nodes;
mod pods;
mod storage;
mod teams;

use std::time::Instant;

use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use tessera_api::lending::allows_guests;
use tessera_api::names::LABEL_TRANSLATE;

use crate::Scheduler;
use crate::cache::disruption_budgets::DisruptionBudget;
use crate::cache::labels::Labels;
use crate::changes::Changes;
use crate::object::Key;

/// A kind of object that the scheduler follows. Use [`Scheduler::observe`] and [`Scheduler::forget`].
pub trait Observed {
    fn apply(&self, scheduler: &mut Scheduler, now: Instant);
    fn remove(scheduler: &mut Scheduler, key: &Key, now: Instant);
}

impl Observed for Namespace {
    fn apply(&self, scheduler: &mut Scheduler, now: Instant) {
        let name = self.name_any();
        let translates = self.labels().get(LABEL_TRANSLATE).is_some_and(|value| value == "true");
        scheduler.reconcilers.untranslated.set_namespace(&name, translates, now);
        let cluster = &mut scheduler.cluster;
        let has_new_consent = cluster.admission.lock().set_consent(&name, allows_guests(Some(self.labels())));
        if has_new_consent {
            cluster.news.changes |= Changes::ROOM;
        }
        let old_labels = cluster.cache.namespaces.insert(name, Labels::new(self.labels()));
        if old_labels != Some(Labels::new(self.labels())) {
            cluster.news.changes |= Changes::PODS;
            cluster.has_stale_teams |= !cluster.cache.budgets.is_empty();
        }
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, now: Instant) {
        scheduler.reconcilers.untranslated.set_namespace(key.name(), false, now);
        let cluster = &mut scheduler.cluster;
        cluster.cache.namespaces.remove(key.name());
        cluster.admission.lock().set_consent(key.name(), false);
        cluster.has_stale_teams |= !cluster.cache.budgets.is_empty();
    }
}

impl Observed for ResourceQuota {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let has_changed = scheduler.cluster.quotas.set_quota(&Key::of(&self.metadata), self.spec.as_ref());
        if has_changed {
            scheduler.cluster.news.changes |= Changes::QUOTA;
        }
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        let has_changed = scheduler.cluster.quotas.set_quota(key, None);
        if has_changed {
            scheduler.cluster.news.changes |= Changes::QUOTA;
        }
    }
}

impl Observed for PodDisruptionBudget {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let budget = DisruptionBudget::of(self);
        let has_changed = scheduler.cluster.cache.disruption_budgets.set(&Key::of(&self.metadata), Some(budget));
        if has_changed {
            scheduler.cluster.news.changes |= Changes::DISRUPTIONS;
        }
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        let has_changed = scheduler.cluster.cache.disruption_budgets.set(key, None);
        if has_changed {
            scheduler.cluster.news.changes |= Changes::DISRUPTIONS;
        }
    }
}
