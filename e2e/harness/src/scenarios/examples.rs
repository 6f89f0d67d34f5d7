//! The examples of a model server, a notebook and Ray. Those of training and of teams are in `gangs` and `teams`.

use anyhow::{Result, ensure};
use tessera_allocator::requests::whole;

use super::{Scenario, scenario};
use crate::cluster::{Cluster, text};
use crate::images::IDLE;
use crate::machine::eventually;
use crate::workloads::loans::NOTEBOOK;
use crate::workloads::{collection, is_ready, path};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(the_example_of_a_notebook_lends_its_gpu, "h100:1"),
        scenario!(the_examples_of_ray_and_vllm_are_placed, "h100:2"),
    ]
}

fn the_example_of_a_notebook_lends_its_gpu(cluster: &Cluster) -> Result<()> {
    let notebook = cluster.example("notebook/notebook.yaml")?;
    cluster.apply_with_stand_in("default", &notebook, &format!("exec {NOTEBOOK}"))?;
    cluster.logged("notebook-0", "holding")?;
    cluster.allow_guests("other", true)?;
    cluster.apply_with_stand_in("other", &cluster.example("notebook/guest.yaml")?, "exec gpu-load --memory 1Gi")?;
    // Or else it would take the example's 15 minutes.
    cluster.says("gpu suspend notebook-0", &["pod default/notebook-0 suspended"])?;
    let guest = eventually("the guest to run", || {
        let pods = cluster.api.list(&collection("pods", "other/"))?;
        ensure!(pods.iter().any(is_ready), "there are {pods:?}");
        Ok(format!("other/{}", text(&pods[0]["metadata"]["name"])))
    })?;
    cluster.logged(&guest, "holding")?;
    cluster.demand("notebook-0", 1)?;
    cluster.stands(&guest, "suspended")
}

fn the_examples_of_ray_and_vllm_are_placed(cluster: &Cluster) -> Result<()> {
    cluster.submit("in-the-way", &whole(1))?;
    cluster.running("in-the-way")?;
    cluster.apply_with_stand_in("default", &cluster.example("ray/cluster.yaml")?, IDLE)?;
    cluster.hindered_by("ray-head", "Gang")?;
    cluster.end("in-the-way")?;
    cluster.running("ray-head")?;
    for worker in ["ray-gpu-0", "ray-gpu-1"] {
        ensure!(cluster.sees(worker)?.len() == 1);
        cluster.api.delete(&path("pods", worker))?;
    }

    cluster.apply_with_stand_in("default", &cluster.example("vllm/server.yaml")?, IDLE)?;
    let server = cluster.pod_labelled("app=vllm", is_ready)?;
    let size = cluster.exec(&server, "", "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits")?;
    holds!(size.trim() == "24576", "the server sees {size} MiB")
}
