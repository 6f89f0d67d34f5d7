//! The part of the demo in which an idle GPU is lent, and comes back.

use anyhow::Result;
use tessera_allocator::requests::whole;

use crate::cluster::{Cluster, items};
use crate::machine::Run;
use crate::workloads::loans::NOTEBOOK;

pub fn show(cluster: &Cluster) -> Result<()> {
    cluster.clear()?;
    cluster.allow_guests("other", true)?;
    let others = items(&cluster.gpu_node(cluster.node())?["gpus"]).len() as u32 - 1;
    cluster.submit_running("training", &whole(others), "gpu-load --memory 1Gi")?;
    cluster.submit_owner("notebook", &whole(1), NOTEBOOK)?;
    cluster.running("training")?;
    cluster.logged("notebook", "holding")?;
    println!("\nEvery GPU of {} is taken. The notebook is idle, and has agreed to lend its own.", cluster.node());
    println!("An opportunistic pod comes:\n");
    cluster.submit_guest("other/batch", "suspend", "1Gi")?;
    cluster.logged("other/batch", "holding")?;
    cluster.stands("other/batch", "running")?;
    cluster.command("kubectl").args(["gpu", "status", cluster.node()]).shown()?;
    println!("\nThe notebook calls CUDA again:\n");
    cluster.demand("notebook", 1)?;
    println!("notebook  {}", cluster.told("notebook", &["GpuReturned"])?);
    println!("batch     {}", cluster.told("other/batch", &["GpuSuspended"])?);
    Ok(())
}
