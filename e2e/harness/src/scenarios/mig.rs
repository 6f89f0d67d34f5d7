//! MIG slices, and the policy on what each GPU is used for.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request, share, slice, whole};
use tessera_api::names::{CLASS_GPU, CLASS_MIG};
use tessera_simulator::Fault;

use super::{Scenario, scenario};
use crate::agreement::{self, check_whole};
use crate::cluster::{Cluster, items, text};
use crate::direct::{self, Kubelet};
use crate::machine::eventually;
use crate::workloads::{by_controller, devices};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(seven_slices_fill_one_gpu, "h100:2"),
        scenario!(seven_slices_fill_one_gpu, "h100:2", beta),
        scenario!(seven_slices_fill_one_gpu_with_the_controller_stopped, "h100:2", beta),
        scenario!(a_create_that_fails_halfway_leaks_nothing, "h100:2", local_only),
        scenario!(a_gpu_that_cannot_switch_mode_sends_the_pod_away, "h100:2"),
        scenario!(a_change_of_policy_disturbs_no_pod, "h100:2"),
        scenario!(read_only_changes_nothing, "h100:2"),
        scenario!(an_administrators_instances_are_offered_and_kept, "h100:2"),
        scenario!(a_mixed_node_works_under_one_configuration, "h100:1,a100:2,t4:1"),
        scenario!(a_mixed_node_works_under_one_configuration, "h100:1,a100:2,t4:1", beta),
    ]
}

fn seven_slices(cluster: &Cluster, has_controller: bool) -> Result<()> {
    let names: Vec<String> = (1..=7).map(|number| format!("slice-{number}")).collect();
    for name in &names {
        cluster.submit(name, &slice("1g.10gb"))?;
        // kube-scheduler 1.34.3 can allocate one device twice when it binds pods in quick succession.
        eventually("an allocation", || holds!(has_controller || !devices(&cluster.claim_of(name)?).is_empty()))?;
    }
    let seen: Vec<Vec<String>> = names.iter().map(|name| cluster.sees(name)).collect::<Result<_>>()?;
    ensure!(
        seen.iter().all(|lines| lines.len() == 2 && lines[0] == seen[0][0] && lines[1].contains("1g.10gb")),
        "{seen:#?}"
    );
    ensure!(BTreeSet::from_iter(&seen).len() == 7 && by_controller(&cluster.claim_of("slice-1")?) == has_controller);
    ensure!(cluster.exec("slice-1", "", "ls /dev/nvidia-caps | wc -l")?.trim() == "2");
    let has_counters = cluster.gpu_node(cluster.node())?["partitionable"] == true;
    let expected_holders = if has_counters { 0 } else { 1 };
    ensure!(has_counters != cluster.options.feature_gates.is_empty() && cluster.holders()?.len() == expected_holders);

    cluster.submit("whole", &whole(1))?;
    let other = cluster.sees("whole")?;
    ensure!(other.len() == 1 && other[0] != seen[0][0], "{other:?}");
    cluster.submit("second", &whole(1))?;
    cluster.told("second", &["FailedScheduling"])?;
    for name in &names {
        cluster.end(name)?;
    }
    ensure!(cluster.sees("second")? == seen[0][..1]);
    check_whole(cluster)
}

fn seven_slices_fill_one_gpu(cluster: &Cluster) -> Result<()> {
    seven_slices(cluster, true)
}

fn seven_slices_fill_one_gpu_with_the_controller_stopped(cluster: &Cluster) -> Result<()> {
    cluster.without_controller(|| seven_slices(cluster, false))
}

fn a_create_that_fails_halfway_leaks_nothing(cluster: &Cluster) -> Result<()> {
    let device = format!("{}-mig-2g20gb-14-2", direct::gpu_names(cluster)?[0]);
    let claim = direct::allocate(cluster, "a", cluster.node(), &slice("2g.20gb"), &device)?;
    let kubelet = Kubelet::connect(cluster)?;
    let prepare = || cluster.api.runtime.block_on(kubelet.clone().prepare(&claim));
    let fail = |call: &str| cluster.fault(Fault::Fail { call: call.into(), times: 1 });

    fail("nvmlGpuInstanceCreateComputeInstance")?;
    ensure!(prepare().is_err_and(|error| error.to_string().contains("creating the compute instance")));
    agreement::check_claims(cluster, cluster.node(), &[])?;
    check_whole(cluster)?;

    // If the undoing fails as well, it is retried with no further call.
    fail("nvmlGpuInstanceCreateComputeInstance")?;
    fail("nvmlGpuInstanceDestroy")?;
    ensure!(prepare().is_err());
    agreement::settle(cluster)?;
    check_whole(cluster)?;

    prepare()?;
    agreement::check_claims(cluster, cluster.node(), std::slice::from_ref(&claim))?;
    cluster.api.runtime.block_on(kubelet.clone().unprepare(&claim))?;
    check_whole(cluster)
}

fn wait_for_uses(cluster: &Cluster, expected: Value) -> Result<()> {
    eventually("the GPUs' uses", || {
        let uses =
            Value::from_iter(items(&cluster.gpu_node(cluster.node())?["gpus"]).iter().map(|gpu| gpu["uses"].clone()));
        holds!(uses == expected, "they are {uses}")
    })
}

fn on_gpu(cluster: &Cluster, index: usize) -> Result<String> {
    Ok(one_of("parentUUID", &[&cluster.gpus()?.gpus[index].uuid]))
}

fn a_gpu_that_cannot_switch_mode_sends_the_pod_away(cluster: &Cluster) -> Result<()> {
    cluster.fault(Fault::Busy { gpu: 0 })?;
    cluster.submit("a", &request(CLASS_MIG, 1, &[&on_gpu(cluster, 0)?]))?;
    cluster.told("a", &["GpuEvicted", "MIG mode", "could not be switched on"])?;
    cluster.gone("a")?;
    ensure!(!cluster.gpus()?.gpus[0].mig_pending, "the pending mode was left behind");
    wait_for_uses(cluster, json!([["Whole", "MPS", "TimeSlicing"], ["Whole", "MIG", "MPS", "TimeSlicing"]]))?;
    cluster.submit("b", &slice("1g.10gb"))?;
    ensure!(cluster.sees("b")?[0].contains(&cluster.gpus()?.gpus[1].uuid));
    Ok(())
}

fn a_change_of_policy_disturbs_no_pod(cluster: &Cluster) -> Result<()> {
    cluster.submit("old", &request(CLASS_MIG, 1, &[&on_gpu(cluster, 0)?]))?;
    let seen = cluster.sees("old")?;
    let gpus = direct::gpu_names(cluster)?;
    let spec = json!({"uses": ["TimeSlicing"], "gpus": [{"gpu": gpus[0], "exclude": true}, {"gpu": "gpu-7"}]});
    cluster.api.patch(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", cluster.node()), &json!({"spec": spec}))?;
    wait_for_uses(cluster, json!([[], ["TimeSlicing"]]))?;
    ensure!(text(&cluster.gpu_node(cluster.node())?["summary"]).contains("spec.gpus[1].gpu matches no GPU"));
    cluster.submit("mps", &share(json!({"memory": "1Gi"}), &[]))?;
    cluster.submit("sliced", &share(json!({"memory": "1Gi", "strategy": "TimeSlicing"}), &[]))?;
    cluster.told("mps", &["GpuPending", "may be used for MPS"])?;
    cluster.running("sliced")?;
    ensure!(cluster.devices(cluster.node())?.is_empty() && cluster.sees("old")? == seen);
    Ok(())
}

fn read_only_changes_nothing(cluster: &Cluster) -> Result<()> {
    cluster.install(&["hardware.readOnly=true", "gpus.uses={Whole,MIG,MPS}"])?;
    wait_for_uses(cluster, json!([["Whole", "MPS"], ["Whole", "MPS"]]))?;
    let changes = cluster.gpus()?.changes;
    cluster.submit("whole", &whole(1))?;
    cluster.submit_running("share", &share(json!({"memory": "2Gi"}), &[]), "gpu-load --memory 1Gi &")?;
    cluster.submit("slice", &slice("1g.10gb"))?;
    cluster.running("whole")?;
    cluster.logged("share", "(MPS")?;
    cluster.told("slice", &["GpuPending", "No device matches"])?;
    cluster.clear()?;
    ensure!(cluster.gpus()?.changes == changes, "a GPU was changed");
    Ok(())
}

fn an_administrators_instances_are_offered_and_kept(cluster: &Cluster) -> Result<()> {
    cluster.fault(Fault::Mig { gpu: 0, on: true })?;
    cluster.fault(Fault::Instance { gpu: 0, profile: "3g.40gb".into(), start: 4 })?;
    let made = cluster.gpus()?.gpus.remove(0).instances;
    cluster.restart_plugins()?;
    wait_for_uses(cluster, json!([["MIG"], ["Whole", "MIG", "MPS", "TimeSlicing"]]))?;
    cluster.submit("theirs", &slice("3g.40gb"))?;
    ensure!(cluster.sees("theirs")?[1].contains(&made[0].compute[0].uuid));
    cluster.submit("beside", &request(CLASS_MIG, 1, &[&on_gpu(cluster, 0)?, &one_of("profile", &["4g.40gb"])]))?;
    ensure!(cluster.sees("beside")?[1].contains("4g.40gb"));
    cluster.clear()?;
    agreement::settle(cluster)?;
    ensure!(cluster.gpus()?.gpus[0].instances == made && cluster.gpus()?.gpus[0].mig_enabled);
    Ok(())
}

fn a_mixed_node_works_under_one_configuration(cluster: &Cluster) -> Result<()> {
    cluster.fault(Fault::Mig { gpu: 2, on: true })?;
    let unsliced = json!(["Whole", "MPS", "TimeSlicing"]);
    wait_for_uses(cluster, json!([["Whole", "MIG", "MPS", "TimeSlicing"], unsliced, ["MIG"], unsliced]))?;
    let model = |name: &str| format!("device.attributes['gpu.nvidia.com'].productName.contains('{name}')");
    let at_least = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('20Gi')) >= 0";
    cluster.submit("h100", &request(CLASS_MIG, 1, &[&model("H100"), at_least]))?;
    cluster.submit("a100-slice", &slice("1g.5gb"))?;
    cluster.submit("a100", &request(CLASS_GPU, 1, &[&model("A100")]))?;
    cluster.submit("t4", &share(json!({"memory": "25%"}), &[&model("T4")]))?;
    for (pod, words) in [("h100", "3g.40gb"), ("a100-slice", "1g.5gb"), ("a100", "A100"), ("t4", "T4")] {
        ensure!(cluster.sees(pod)?.concat().contains(words), "{pod} sees {:?}", cluster.sees(pod));
    }
    cluster.clear()?;
    agreement::settle(cluster)?;
    ensure!(
        cluster.gpus()?.gpus.iter().map(|gpu| gpu.mig_pending).eq([false, false, true, false]),
        "a mode was changed as clean-up"
    );
    Ok(())
}
