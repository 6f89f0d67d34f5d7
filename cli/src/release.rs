//! `kubectl gpu release`: ends the reservations on a node, by deleting their Leases.

use anyhow::{Context, bail, ensure};
use clap::Args;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, ListParams};
use tessera_api::gpunode::GpuNode;
use tessera_scheduler::ReservationRecord;

use crate::cluster::{Cluster, checked, code, said};
use crate::output::{age, count, plain, print};
use crate::reservations;

#[derive(Args)]
pub struct Arguments {
    /// The node on which `kubectl gpu status` shows saved GPUs
    #[arg(value_name = "NODE")]
    node: String,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

fn released(record: &ReservationRecord, dry_run: bool) -> String {
    let pod = reservations::pod_of(record);
    let gpus = count(record.gpus.len(), "GPU");
    let mut text =
        format!("{}: released {gpus} saved for {pod}{}\n", record.node, if dry_run { " (dry run)" } else { "" });
    if !record.is_by_hand() {
        let pause = age(record.seconds);
        text += &format!("{pod} may not reserve GPUs again for {pause} (the Helm value controller.saveForSeconds).\n");
    }
    plain(&text)
}

/// Tells a wrong namespace or a misspelt node from one with no reservation, for a user who may.
async fn report_none(cluster: &Cluster, node: &str) -> anyhow::Result<()> {
    let own_leases = cluster.within::<Lease>(&cluster.own_namespace);
    ensure!(
        !own_leases.list_metadata(&ListParams::default().limit(1)).await.map_err(said)?.items.is_empty(),
        "Tessera does not run in namespace {}; name its namespace with --tessera-namespace",
        cluster.own_namespace
    );
    match cluster.all::<GpuNode>().get_metadata_opt(node).await {
        Ok(None) => bail!("there is no GPU node {node}; see `kubectl get gpunodes`"),
        Err(error) if code(&error) != Some(403) => Err(said(error)),
        Ok(Some(_)) | Err(_) => {
            print(&format!("No GPU of {node} is saved for a pod, so there is nothing to release.\n"))
        }
    }
}

pub async fn run(cluster: &Cluster, Arguments { node, dry_run }: &Arguments) -> anyhow::Result<()> {
    let node = checked("NODE", node)?;
    let mut records = reservations::read(cluster).await?.with_context(|| {
        format!("releasing GPUs takes the rights to list and delete Leases in namespace {}", cluster.own_namespace)
    })?;
    records.retain(|record| record.node == node);
    if records.is_empty() {
        return report_none(cluster, node).await;
    }
    let leases = cluster.within::<Lease>(&cluster.own_namespace);
    for record in &records {
        match leases.delete(&record.name, &DeleteParams { dry_run: *dry_run, ..Default::default() }).await {
            Ok(_) => print(&released(record, *dry_run))?,
            Err(error) if code(&error) == Some(404) => {
                print(&plain(&format!(
                    "{node}: the reservation for {} has just ended\n",
                    reservations::pod_of(record)
                )))?;
            }
            Err(error) => return Err(said(error)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reservations::tests::record;

    #[test]
    fn a_release_says_for_whom_the_gpus_were_and_what_follows() {
        let record = record("n", &["0", "1"], "a/large");
        assert_eq!(
            released(&record, false),
            "n: released 2 GPUs saved for a/large\n\
             a/large may not reserve GPUs again for 30m (the Helm value controller.saveForSeconds).\n"
        );
        assert!(released(&record, true).contains("a/large (dry run)\n"));
    }
}
