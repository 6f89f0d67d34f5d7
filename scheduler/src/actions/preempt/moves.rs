//! Tries whether evicted pods would find room again.

use std::cmp::Reverse;
use std::sync::Arc;

use tessera_allocator::budget::{Budget, Unfinished};
use tessera_allocator::{Choice, Placement};

use crate::actions::Subject;
use crate::cache::pod::PodInfo;
use crate::cluster::Cluster;
use crate::request::{Reading, ResolvedRequest};

/// Where each pod's replacement has room.
pub type Places = Vec<(Arc<PodInfo>, Placement)>;

/// Places the replacement of each pod, which the snapshot must be without. `None` if one has no room. The caller rolls
/// back.
pub fn replace(
    pods: &[Arc<PodInfo>],
    cluster: &mut Cluster,
    budget: &mut Budget,
) -> Result<Option<Places>, Unfinished> {
    let mut requests = Vec::new();
    for pod in pods {
        let Some(pending) = pod.movable.as_deref() else { return Ok(None) };
        match ResolvedRequest::read(pod, pending, Reading::Anew, cluster, budget)? {
            Ok(request) if request.delegated.is_none() && !request.pod_request.needs.is_empty() => {
                requests.push((pod, pending, request))
            }
            _ => return Ok(None),
        }
    }
    // The largest go first.
    requests.sort_by_key(|(.., request)| Reverse(request.pod_request.fewest_devices()));
    let mut places = Vec::new();
    for (pod, pending, mut request) in requests {
        request.prepare(pod.key(), cluster, budget)?;
        let subject = Subject { pod, pending, request: &request, refused: &[] };
        let (Ok(filters), allocator) = subject.filters(&cluster.cache, &mut cluster.snapshot) else { return Ok(None) };
        let Choice::Placed(placement) = allocator.choose(&request.pod_request, &filters, budget)? else {
            return Ok(None);
        };
        drop(filters);
        cluster.snapshot.place(pod.clone(), &placement);
        places.push((pod.clone(), placement));
    }
    Ok(Some(places))
}
