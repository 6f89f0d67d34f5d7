//! Flags.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args};
use k8s_openapi::jiff::Timestamp;
use tessera_scheduler::{FaultEviction, GangKeys, MinimumRun, Preemption, TOPOLOGY_LABELS};

/// Where the chart put things.
#[derive(Args, Clone, Debug)]
pub struct Release {
    /// The namespace of the controller and its holder claims.
    #[arg(long, env = "POD_NAMESPACE")]
    pub namespace: String,
}

/// The controller's flags.
#[derive(Args, Clone, Debug)]
pub struct Settings {
    #[command(flatten)]
    pub release: Release,
    /// This replica's name.
    #[arg(long, env = "POD_NAME")]
    pub pod: String,
    /// The address at which other replicas reach this one.
    #[arg(long, env = "POD_IP")]
    pub address: IpAddr,
    /// The port of the webhooks.
    #[arg(long, default_value_t = 9443)]
    pub port: u16,
    /// The port of the metrics.
    #[arg(long, default_value_t = tessera_runtime::metrics::PORT)]
    pub metrics_port: u16,
    /// Label the namespace so that Pod Security Admission lets the plugin's privileged pods in.
    #[arg(long)]
    pub label_namespace: bool,
    #[command(flatten)]
    pub rules: Rules,
}

/// The flags that decisions depend on.
#[derive(Args, Clone, Debug)]
pub struct Rules {
    /// The schedulers whose pods are served.
    #[arg(long, value_delimiter = ',', default_value = "default-scheduler")]
    pub schedulers: Vec<String>,
    /// Seconds after which a pod's gate comes off if its claims are missing or cannot be written.
    #[arg(long, default_value_t = 30)]
    pub gate_seconds: u64,
    /// Seconds that a pod waits before GPUs are saved for it. 0 saves none.
    #[arg(long, default_value_t = 30)]
    pub save_after_seconds: u64,
    /// Seconds after which saved GPUs are given back if their pod still does not fit.
    #[arg(long, default_value_t = 1800)]
    pub save_for_seconds: u64,
    /// Seconds without a heartbeat after which a node gets no new claims.
    #[arg(long, default_value_t = 30)]
    pub silent_seconds: u64,
    /// How many of `nvidia.com/gpu.shared` make one GPU.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=48))]
    pub shared_replicas: u32,
    /// Keep placeholder pods of this image while pods wait for pieces that autoscalers cannot see.
    #[arg(long, value_name = "IMAGE")]
    pub placeholder_image: Option<String>,
}

/// More flags that decisions depend on. Unlike [`Rules`], this can gain fields.
#[derive(Args, Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Keep the gate on a pod that can never fit if kube-scheduler would take seconds to refuse it.
    #[arg(long, action = ArgAction::Set, default_value_t = Options::default().gate_costly_pods)]
    pub gate_costly_pods: bool,
    /// Which pods are evicted from a GPU that has a fault.
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub health_evict: FaultEviction,
    /// Whether pods are evicted so that one of a higher priority gets their GPUs.
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub preemption: Preemption,
    /// Seconds for which a pod is safe from that after it has got its node.
    #[arg(long, default_value_t = Options::default().minimum_run_seconds)]
    pub minimum_run_seconds: u32,
    /// Warn new pods that their annotations for lending have no effect, since the plugins lend no GPUs.
    #[arg(long)]
    pub lending_is_off: bool,
    /// Take each group of a LeaderWorkerSet for a gang.
    #[arg(long)]
    pub leader_worker_set_gangs: bool,
    /// The node labels that name network domains. An empty value names none.
    #[arg(long, env = "TESSERA_TOPOLOGY_LABELS", value_name = "LABELS", value_delimiter = ',', default_values = TOPOLOGY_LABELS)]
    pub topology_labels: Vec<String>,
    /// Seconds after which borrowed work is deleted although a disruption budget protects it.
    #[arg(long, default_value_t = Options::default().budget_grace_seconds)]
    pub budget_grace_seconds: u32,
    /// This program's image. Placeholder pods of it show autoscalers what waiting gangs lack.
    #[arg(long, env = "TESSERA_IMAGE")]
    pub image: Option<String>,
    /// Whether the class gpu.nvidia.com is made to serve nvidia.com/gpu, or not to. Without this it is left alone.
    #[arg(long, env = "TESSERA_EXTENDED_RESOURCE")]
    pub extended_resource: Option<bool>,
    /// A Secret with which placeholder pods pull that image.
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,
    /// Serve the metrics only to callers that send the token in this file.
    #[arg(long, value_name = "FILE")]
    pub metrics_token_file: Option<PathBuf>,
    /// Answer only those callers of the webhooks that have a client certificate from this authority.
    #[arg(long, value_name = "PEM")]
    pub webhook_client_ca: Option<String>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            gate_costly_pods: true,
            health_evict: FaultEviction::default(),
            preemption: Preemption::default(),
            minimum_run_seconds: 30,
            lending_is_off: false,
            leader_worker_set_gangs: false,
            topology_labels: TOPOLOGY_LABELS.map(String::from).into(),
            budget_grace_seconds: 120,
            image: None,
            extended_resource: None,
            image_pull_secrets: Vec::new(),
            metrics_token_file: None,
            webhook_client_ca: None,
        }
    }
}

impl Rules {
    /// `namespace` is the controller's own.
    pub(crate) fn for_scheduler(&self, namespace: &str, options: &Options) -> tessera_scheduler::Settings {
        let mut settings = tessera_scheduler::Settings::new(namespace);
        settings.schedulers = self.schedulers.clone();
        settings.gate_limit = Duration::from_secs(self.gate_seconds);
        settings.gate_costly_pods = options.gate_costly_pods;
        settings.fault_eviction = options.health_evict;
        settings.preemption = options.preemption;
        settings.minimum_run = Some(MinimumRun::new(options.minimum_run_seconds, Instant::now(), Timestamp::now()));
        settings.reserve_after = Duration::from_secs(self.save_after_seconds);
        settings.reserve_for = Duration::from_secs(self.save_for_seconds);
        settings.heartbeat_limit = Duration::from_secs(self.silent_seconds);
        settings.shared_replicas = self.shared_replicas;
        settings.placeholders = self.placeholder_image.is_some();
        settings.gang_keys =
            if options.leader_worker_set_gangs { GangKeys::AlsoLeaderWorkerSet } else { GangKeys::Usual };
        settings.gang_placeholders = settings.placeholders || options.image.is_some();
        settings.topology_labels = options.topology_labels.iter().filter(|label| !label.is_empty()).cloned().collect();
        settings.reclaim_grace = Duration::from_secs(options.budget_grace_seconds.into());
        settings
    }
}

impl Default for Rules {
    fn default() -> Rules {
        #[derive(clap::Parser)]
        struct Only {
            #[command(flatten)]
            rules: Rules,
        }
        <Only as clap::Parser>::parse_from([""]).rules
    }
}
