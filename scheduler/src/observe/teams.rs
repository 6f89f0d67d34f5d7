//! What gangs and teams are made of, beside pods: PodGroups, the pods that have succeeded, and GpuBudgets.

use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use tessera_api::gang::{CoschedulingPodGroup, Source, VolcanoPodGroup};
use tessera_api::gpubudget::GpuBudget;

use super::Observed;
use crate::Scheduler;
use crate::cache::budgets::Budget;
use crate::cache::pod::{Member, gang_key};
use crate::object::Key;

/// Only those of pods that have succeeded. They still count towards their gang's size.
impl Observed for PartialObjectMeta<Pod> {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let cluster = &mut scheduler.cluster;
        let is_deleted = self.metadata.deletion_timestamp.is_some();
        let member = if is_deleted { None } else { Member::of(&self.metadata, cluster.settings.gang_keys) };
        // The last write of its status was that of its end.
        let of_status = self.managed_fields().iter().filter(|entry| entry.subresource.as_deref() == Some("status"));
        let ended = of_status.filter_map(|entry| Some(entry.time.as_ref()?.0.as_second())).max().unwrap_or(0);
        cluster.news.gangs.extend(cluster.cache.gangs.set_succeeded(&Key::of(&self.metadata), member, ended));
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        scheduler.cluster.cache.gangs.set_succeeded(key, None, 0);
    }
}

fn set_pod_group(scheduler: &mut Scheduler, key: &Key, source: Source, size: Option<i64>) {
    let cluster = &mut scheduler.cluster;
    let gang = gang_key(key.namespace(), source, key.name());
    let gangs = &mut cluster.cache.gangs;
    if gangs.set_size(&gang, size) {
        cluster.news.pods.extend(gangs.get(&gang).into_iter().flat_map(|gang| &gang.pods).cloned());
    }
}

impl Observed for CoschedulingPodGroup {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        set_pod_group(scheduler, &Key::of(&self.metadata), Source::Coscheduling, Some(self.spec.min_member));
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        set_pod_group(scheduler, key, Source::Coscheduling, None);
    }
}

impl Observed for VolcanoPodGroup {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        set_pod_group(scheduler, &Key::of(&self.metadata), Source::Volcano, Some(self.spec.min_member));
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        set_pod_group(scheduler, key, Source::Volcano, None);
    }
}

impl Observed for GpuBudget {
    fn apply(&self, scheduler: &mut Scheduler, _: Instant) {
        let cluster = &mut scheduler.cluster;
        let budget = Budget::of(self);
        let name = self.name_any();
        cluster.has_stale_teams |=
            cluster.cache.budgets.get(&name).is_none_or(|known| !known.makes_same_team_as(&budget));
        cluster.cache.budgets.insert(name, budget);
    }

    fn remove(scheduler: &mut Scheduler, key: &Key, _: Instant) {
        let cluster = &mut scheduler.cluster;
        cluster.has_stale_teams |= cluster.cache.budgets.remove(key.name()).is_some();
    }
}
