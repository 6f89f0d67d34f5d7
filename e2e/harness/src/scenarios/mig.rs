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

fn seven_slices(c: &Cluster, controller: bool) -> Result<()> {
    let names: Vec<String> = (1..=7).map(|number| format!("slice-{number}")).collect();
    for name in &names {
        c.submit(name, &slice("1g.10gb"))?;
        // kube-scheduler 1.34.3 can allocate one device twice when it binds pods in quick succession.
        eventually("an allocation", || holds!(controller || !devices(&c.claim_of(name)?).is_empty()))?;
    }
    let seen: Vec<Vec<String>> = names.iter().map(|name| c.sees(name)).collect::<Result<_>>()?;
    ensure!(seen.iter().all(|it| it.len() == 2 && it[0] == seen[0][0] && it[1].contains("1g.10gb")), "{seen:#?}");
    ensure!(BTreeSet::from_iter(&seen).len() == 7 && by_controller(&c.claim_of("slice-1")?) == controller);
    ensure!(c.exec("slice-1", "", "ls /dev/nvidia-caps | wc -l")?.trim() == "2");
    let published = c.gpu_node(c.node())?["partitionable"] == true;
    ensure!(published != c.options.feature_gates.is_empty() && c.holders()?.len() == usize::from(!published));

    c.submit("whole", &whole(1))?;
    let other = c.sees("whole")?;
    ensure!(other.len() == 1 && other[0] != seen[0][0], "{other:?}");
    c.submit("second", &whole(1))?;
    c.told("second", &["FailedScheduling"])?;
    names.iter().try_for_each(|name| c.end(name))?;
    ensure!(c.sees("second")? == seen[0][..1]);
    check_whole(c)
}

fn seven_slices_fill_one_gpu(c: &Cluster) -> Result<()> {
    seven_slices(c, true)
}

fn seven_slices_fill_one_gpu_with_the_controller_stopped(c: &Cluster) -> Result<()> {
    c.without_controller(|| seven_slices(c, false))
}

fn a_create_that_fails_halfway_leaks_nothing(c: &Cluster) -> Result<()> {
    let device = format!("{}-mig-2g20gb-14-2", direct::gpu_names(c)?[0]);
    let (claim, kubelet) = (direct::allocate(c, "a", c.node(), &slice("2g.20gb"), &device)?, Kubelet::connect(c)?);
    let prepare = || c.api.runtime.block_on(kubelet.clone().prepare(&claim));
    let fail = |call: &str| c.fault(Fault::Fail { call: call.into(), times: 1 });

    fail("nvmlGpuInstanceCreateComputeInstance")?;
    ensure!(prepare().is_err_and(|error| error.to_string().contains("creating the compute instance")));
    agreement::check_claims(c, c.node(), &[]).and_then(|()| check_whole(c))?;

    // If the undoing fails as well, it is retried with no further call.
    fail("nvmlGpuInstanceCreateComputeInstance")?;
    fail("nvmlGpuInstanceDestroy")?;
    ensure!(prepare().is_err());
    agreement::settle(c).and_then(|()| check_whole(c))?;

    prepare()?;
    agreement::check_claims(c, c.node(), std::slice::from_ref(&claim))?;
    c.api.runtime.block_on(kubelet.clone().unprepare(&claim))?;
    check_whole(c)
}

fn uses(c: &Cluster, expected: Value) -> Result<()> {
    eventually("the GPUs' uses", || {
        let uses = Value::from_iter(items(&c.gpu_node(c.node())?["gpus"]).iter().map(|gpu| gpu["uses"].clone()));
        holds!(uses == expected, "they are {uses}")
    })
}

fn on_gpu(c: &Cluster, index: usize) -> Result<String> {
    Ok(one_of("parentUUID", &[&c.gpus()?.gpus[index].uuid]))
}

fn a_gpu_that_cannot_switch_mode_sends_the_pod_away(c: &Cluster) -> Result<()> {
    c.fault(Fault::Busy { gpu: 0 })?;
    c.submit("a", &request(CLASS_MIG, 1, &[&on_gpu(c, 0)?]))?;
    c.told("a", &["GpuEvicted", "MIG mode", "could not be switched on"])?;
    c.gone("a")?;
    ensure!(!c.gpus()?.gpus[0].mig_pending, "the pending mode was left behind");
    uses(c, json!([["Whole", "MPS", "TimeSlicing"], ["Whole", "MIG", "MPS", "TimeSlicing"]]))?;
    c.submit("b", &slice("1g.10gb"))?;
    ensure!(c.sees("b")?[0].contains(&c.gpus()?.gpus[1].uuid));
    Ok(())
}

fn a_change_of_policy_disturbs_no_pod(c: &Cluster) -> Result<()> {
    c.submit("old", &request(CLASS_MIG, 1, &[&on_gpu(c, 0)?]))?;
    let (seen, gpus) = (c.sees("old")?, direct::gpu_names(c)?);
    let spec = json!({"uses": ["TimeSlicing"], "gpus": [{"gpu": gpus[0], "exclude": true}, {"gpu": "gpu-7"}]});
    c.api.patch(&format!("/apis/tessera.dev/v1alpha1/gpunodes/{}", c.node()), &json!({"spec": spec}))?;
    uses(c, json!([[], ["TimeSlicing"]]))?;
    ensure!(text(&c.gpu_node(c.node())?["summary"]).contains("spec.gpus[1].gpu matches no GPU"));
    c.submit("mps", &share(json!({"memory": "1Gi"}), &[]))?;
    c.submit("sliced", &share(json!({"memory": "1Gi", "strategy": "TimeSlicing"}), &[]))?;
    c.told("mps", &["GpuPending", "may be used for MPS"])?;
    c.running("sliced")?;
    ensure!(c.devices(c.node())?.is_empty() && c.sees("old")? == seen);
    Ok(())
}

fn read_only_changes_nothing(c: &Cluster) -> Result<()> {
    c.install(&["hardware.readOnly=true", "gpus.uses={Whole,MIG,MPS}"])?;
    uses(c, json!([["Whole", "MPS"], ["Whole", "MPS"]]))?;
    let changes = c.gpus()?.changes;
    c.submit("whole", &whole(1))?;
    c.submit_running("share", &share(json!({"memory": "2Gi"}), &[]), "gpu-load --memory 1Gi &")?;
    c.submit("slice", &slice("1g.10gb"))?;
    c.running("whole")?;
    c.logged("share", "(MPS")?;
    c.told("slice", &["GpuPending", "No device matches"])?;
    c.clear()?;
    ensure!(c.gpus()?.changes == changes, "a GPU was changed");
    Ok(())
}

fn an_administrators_instances_are_offered_and_kept(c: &Cluster) -> Result<()> {
    c.fault(Fault::Mig { gpu: 0, on: true })?;
    c.fault(Fault::Instance { gpu: 0, profile: "3g.40gb".into(), start: 4 })?;
    let made = c.gpus()?.gpus.remove(0).instances;
    c.restart_plugins()?;
    uses(c, json!([["MIG"], ["Whole", "MIG", "MPS", "TimeSlicing"]]))?;
    c.submit("theirs", &slice("3g.40gb"))?;
    ensure!(c.sees("theirs")?[1].contains(&made[0].compute[0].uuid));
    c.submit("beside", &request(CLASS_MIG, 1, &[&on_gpu(c, 0)?, &one_of("profile", &["4g.40gb"])]))?;
    ensure!(c.sees("beside")?[1].contains("4g.40gb"));
    c.clear()?;
    agreement::settle(c)?;
    ensure!(c.gpus()?.gpus[0].instances == made && c.gpus()?.gpus[0].mig_enabled);
    Ok(())
}

fn a_mixed_node_works_under_one_configuration(c: &Cluster) -> Result<()> {
    c.fault(Fault::Mig { gpu: 2, on: true })?;
    let unsliced = json!(["Whole", "MPS", "TimeSlicing"]);
    uses(c, json!([["Whole", "MIG", "MPS", "TimeSlicing"], unsliced, ["MIG"], unsliced]))?;
    let model = |name: &str| format!("device.attributes['gpu.nvidia.com'].productName.contains('{name}')");
    let at_least = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('20Gi')) >= 0";
    c.submit("h100", &request(CLASS_MIG, 1, &[&model("H100"), at_least]))?;
    c.submit("a100-slice", &slice("1g.5gb"))?;
    c.submit("a100", &request(CLASS_GPU, 1, &[&model("A100")]))?;
    c.submit("t4", &share(json!({"memory": "25%"}), &[&model("T4")]))?;
    for (pod, words) in [("h100", "3g.40gb"), ("a100-slice", "1g.5gb"), ("a100", "A100"), ("t4", "T4")] {
        ensure!(c.sees(pod)?.concat().contains(words), "{pod} sees {:?}", c.sees(pod));
    }
    c.clear()?;
    agreement::settle(c)?;
    ensure!(
        c.gpus()?.gpus.iter().map(|gpu| gpu.mig_pending).eq([false, false, true, false]),
        "a mode was changed as clean-up"
    );
    Ok(())
}
