//! Shares that look like small GPUs, and images that bring a driver library of their own.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tessera_allocator::requests::share;

use super::{Scenario, scenario};
use crate::cluster::Cluster;
use crate::decoy::{self, Case, Library};
use crate::machine::eventually;
use crate::probe::{check_churn, check_ways, free_of, numbers};
use crate::workloads::{collection, container, pod, set_script};

const H100_MIB: &str = "81559";
const SIZES: &str = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits; echo $TESSERA_GPU_MEMORY_MIB";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_view_counts_every_way_to_allocate, "h100:2"),
        scenario!(a_claims_processes_draw_on_one_account, "h100:2"),
        scenario!(a_view_goes_to_those_who_ask_and_can_refuse_nothing, "h100:2"),
        scenario!(an_images_own_libcuda_gives_way_to_the_nodes, "h100:2", local_only),
    ]
}

fn viewed(memory: &str, strategy: &str) -> Value {
    share(json!({"memory": memory, "strategy": strategy, "view": true}), &[])
}

fn confine(pod: &mut Value) {
    pod["spec"]["securityContext"] = json!({"runAsUser": 1000});
    pod["spec"]["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true});
}

fn a_view_counts_every_way_to_allocate(cluster: &Cluster) -> Result<()> {
    for (name, strategy) in [("sliced", "TimeSlicing"), ("mps", "MPS")] {
        cluster.submit_with(name, &viewed("4Gi", strategy), confine)?;
    }
    for name in ["sliced", "mps"] {
        cluster.running(name)?;
        ensure!(cluster.exec(name, "", SIZES)? == "4096\n4096\n");
        for source in ["", "by-address", "per-thread"] {
            let log = cluster.exec(name, "", &format!("cuda-probe {source} info ways"))?;
            ensure!((3400..3700).contains(&free_of(&log, 4096)?), "the context is not counted: {log}");
            check_ways(&log)?;
        }
        for step in ["threads", "forks"] {
            check_churn(&cluster.exec(name, "", &format!("cuda-probe {step}"))?)?;
        }
        ensure!(
            cluster.events(name)?.iter().all(|event| !event.contains("GpuMemoryExceeded")),
            "{:?}",
            cluster.events(name)
        );
    }
    Ok(())
}

fn a_claims_processes_draw_on_one_account(cluster: &Cluster) -> Result<()> {
    cluster.submit_with("pair", &viewed("8Gi", "TimeSlicing"), |pod| {
        set_script(pod, "cuda-probe take=4Gi child wait >/tmp/log & echo $! >/tmp/pid");
        let second = container("second", "", json!([{"name": "gpu"}]));
        pod["spec"]["containers"] = json!([pod["spec"]["containers"][0], second]);
        pod["spec"]["containers"][1]["securityContext"] = json!({"runAsUser": 1000});
    })?;
    cluster.submit("other/neighbour", &viewed("8Gi", "TimeSlicing"))?;
    let takes =
        |pod, container| anyhow::Ok(numbers::<1>(&cluster.exec(pod, container, "cuda-probe take=80Gi")?, "took")?[0]);
    ensure!(cluster.sees_in("pair", "main")? == cluster.sees("other/neighbour")?);
    eventually("the first process", || cluster.exec("pair", "main", "grep 'took 4096 MiB' /tmp/log"))?;
    let alone = takes("other/neighbour", "")?;
    let context = 8192 - alone;
    ensure!((400..700).contains(&context), "a share of 8192 MiB beside another gave {alone}");
    let is_beside_the_first = |got: u64| got.abs_diff(alone - 4096 - context) <= 64;
    ensure!(is_beside_the_first(takes("pair", "second")?));

    let accounts = format!("{}/container/accounts", cluster.plugin_dir());
    cluster.shell(&format!("for file in {accounts}/*; do head -c 999 /dev/urandom >$file; done"))?;
    cluster.restart_plugins()?;
    ensure!(is_beside_the_first(takes("pair", "second")?), "what is in an account's file must not matter");

    // Its child lives on.
    cluster.exec("pair", "main", "kill -9 $(cat /tmp/pid)")?;
    eventually("the killed process's part", || holds!(takes("pair", "second")? == alone))?;

    cluster.without_plugins(|| {
        cluster.shell(&format!("chmod 0 {accounts}/*"))?;
        let log = cluster.exec("pair", "second", "cuda-probe take=80Gi 2>&1")?;
        holds!(log.contains("only this process is counted") && numbers(&log, "took")? == [alone], "{log}")
    })?;
    cluster.clear()?;
    eventually("the accounts to go", || holds!(cluster.shell(&format!("ls {accounts}"))?.is_empty()))
}

fn a_view_goes_to_those_who_ask_and_can_refuse_nothing(cluster: &Cluster) -> Result<()> {
    let sees = |name, size: &str, share: &str| {
        cluster.running(name)?;
        let said = cluster.exec(name, "", SIZES)?;
        holds!(said == format!("{size}\n{share}\n"), "{name} sees {said}")
    };
    let ask = |name, annotations: Value, limits: Value| {
        let mut pod = pod(name, Value::Null);
        pod["metadata"]["annotations"] = annotations;
        pod["spec"]["containers"][0]["resources"] = json!({"limits": limits});
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": cluster.node()});
        cluster.api.create(&collection("pods", name), &pod)
    };
    cluster.translate("default", true)?;
    ask("one-line", json!({"tessera.dev/gpu": "10Gi"}), Value::Null)?;
    ask("hami", Value::Null, json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000}))?;
    ask("replica", Value::Null, json!({"nvidia.com/gpu.shared": 1}))?;
    let unspecified = share(json!({"memory": "2Gi", "strategy": "TimeSlicing"}), &[]);
    cluster.submit("before", &unspecified)?;
    sees("one-line", "10240", "10240")?;
    sees("hami", "3000", "3000")?;
    sees("before", H100_MIB, "2048")?;
    cluster.running("replica")?;
    ensure!(cluster.exec("replica", "", SIZES)?.starts_with(H100_MIB));
    cluster.exec("replica", "", "gpu-load --memory 30Gi >/dev/null 2>&1 &")?;
    cluster.told("replica", &["GpuMemoryExceeded", "nvidia.com/gpumem", "TESSERA_GPU_MEMORY_MIB"])?;

    cluster.install(&["shares.view=true", "shares.onOverrun=Report"])?;
    cluster.submit("after", &unspecified)?;
    cluster.submit("declined", &share(json!({"memory": "2Gi", "strategy": "TimeSlicing", "view": false}), &[]))?;
    sees("after", "2048", "2048")?;
    sees("declined", H100_MIB, "2048")?;
    sees("before", H100_MIB, "2048")?;
    let log = cluster.exec("after", "", "cuda-probe take=4Gi info")?;
    holds!(numbers(&log, "took")? == [4096] && free_of(&log, 2048)? == 0, "{log}")
}

fn an_images_own_libcuda_gives_way_to_the_nodes(cluster: &Cluster) -> Result<()> {
    decoy::import_image(cluster)?;
    for log in decoy::check(cluster, &viewed("2Gi", "TimeSlicing"), &decoy::cases())? {
        free_of(&log, 2048)?;
    }
    let plain = share(json!({"memory": "2Gi", "strategy": "TimeSlicing"}), &[]);
    decoy::check(cluster, &plain, &decoy::cases()[..3])?;
    cluster.install(&["kubeletPlugin.driverFirst=false"])?;
    let gets_its_own = Case { pod: "root", security_context: json!({}), library_path: "", expected: Library::Images };
    decoy::check(cluster, &plain, &[gets_its_own])?;
    Ok(())
}
