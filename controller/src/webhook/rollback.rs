//! Refuses Helm's return to the first release while a gang waits or a GPU is lent. That release would start a part of
//! the gang, and would not know that the guest has a GPU.

use std::io::Read;
use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde_json::Value;
use tessera_scheduler::Key;

use super::review::Review;
use crate::Controller;

const MAX_RELEASE_BYTES: u64 = 32 << 20;
const MOST_NAMED: usize = 20;
/// Every later release has this in its manifest, whatever the values.
const MARK_OF_LATER_RELEASES: &str = "gpubudgets.tessera.dev";
const WARNING: &str = "that release of Tessera ignores tessera.dev/gpu, gangs, budgets and loans, so a new pod that asks in one \
                       line starts with no GPU";

#[derive(Deserialize)]
struct Release {
    manifest: String,
}

fn is_of_first_release(secret: &Secret) -> anyhow::Result<bool> {
    let stored = secret.data.as_ref().and_then(|data| data.get("release")).context("the Secret has no release")?;
    let packed = BASE64_STANDARD.decode(&stored.0)?;
    let mut json = Vec::new();
    GzDecoder::new(&packed[..]).take(MAX_RELEASE_BYTES).read_to_end(&mut json)?;
    Ok(!serde_json::from_slice::<Release>(&json)?.manifest.contains(MARK_OF_LATER_RELEASES))
}

/// The refusal has the commands that make the rollback safe.
fn judge(lent_gpus: u32, waiting_members: &[Key]) -> Result<(), String> {
    let mut steps = Vec::new();
    if lent_gpus > 0 {
        steps.push(format!("GPUs that are lent: {lent_gpus}. Run `kubectl gpu resume --all`."));
    }
    if let Some(first) = waiting_members.first() {
        let beside = waiting_members.iter().filter(|member| member.namespace() == first.namespace());
        steps.push(format!(
            "Pods that wait as members of gangs: {}. Suspend or delete their Jobs, or run `kubectl delete pod -n {} {}`.",
            waiting_members.len(),
            first.namespace(),
            Vec::from_iter(beside.take(MOST_NAMED).map(Key::name)).join(" ")
        ));
    }
    if steps.is_empty() {
        return Ok(());
    }
    Err(format!("that release of Tessera knows no gangs or loans, so nothing was changed. {}", steps.join(" ")))
}

pub async fn validate(State(controller): State<Arc<Controller>>, Json(review): Json<Review<Secret>>) -> Json<Value> {
    let request = review.request;
    match is_of_first_release(&request.object) {
        Ok(false) => request.verdict(Ok(()), &[]),
        Ok(true) => {
            let verdict =
                controller.planner.ask(|scheduler, _| judge(scheduler.lent_gpus(), &scheduler.waiting_members()));
            request.verdict(verdict.await, &[WARNING.into()])
        }
        Err(error) => {
            request.verdict(Ok(()), &[format!("Tessera cannot tell whether this release is safe: {error:#}")])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_has_a_command_for_each_cause() {
        assert_eq!(judge(0, &[]), Ok(()));
        let refusal = judge(1, &[Key::new("a", "x"), Key::new("a", "y"), Key::new("b", "z")]).unwrap_err();
        assert!(
            refusal.contains("resume --all") && refusal.contains("gangs: 3.") && refusal.ends_with("-n a x y`."),
            "{refusal}"
        );
    }
}
