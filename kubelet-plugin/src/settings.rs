//! Flags.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tessera_api::accounting::LabelKey;
use tessera_api::gpunode::Use;

const OCCUPIED_MIB: u32 = 1024;
const MAX_RETURN_SECONDS: u64 = 15;
const MAX_SUSPEND_SECONDS: u64 = 1800;
const CONTAINER_FILES: &str = "/usr/lib/tessera";

/// Where things are on the node. Apart from `host_root`, paths are as the node sees them.
#[derive(Args, Clone, Debug)]
pub struct Host {
    /// Where the node's root folder is mounted.
    #[arg(long, default_value = "/")]
    pub host_root: PathBuf,
    /// The folder that holds the GPU driver. Without it, the usual places are tried.
    #[arg(long)]
    pub driver_root: Option<PathBuf>,
    /// A folder on a tmpfs for MPS sockets and the claims' marks. It must be mounted at the same path.
    #[arg(long, default_value = "/run/tessera")]
    pub run_dir: PathBuf,
}

/// The plugin's flags.
#[derive(Args, Clone, Debug)]
pub struct Settings {
    /// The name of this node.
    #[arg(long, env = "NODE_NAME")]
    pub node: String,
    #[command(flatten)]
    pub host: Host,
    /// The kubelet's folder. Its `plugins` and `plugins_registry` must be mounted at the same paths.
    #[arg(long, default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Where the container runtime looks for CDI specs.
    #[arg(long, default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
    /// The same folder as the node sees it, if it is mounted at another path.
    #[arg(long)]
    pub node_cdi_dir: Option<PathBuf>,
    /// Change no GPU setting, and offer only what works without one.
    #[arg(long)]
    pub read_only: bool,
    /// What GPUs may be used for, unless the GpuNode says otherwise.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "Whole,MIG,MPS,TimeSlicing")]
    pub uses: Vec<Use>,
    /// Only report a share that exceeds its memory; do not stop it.
    #[arg(long)]
    pub report_overruns_only: bool,
    /// XID codes to treat as faults of the GPU, beside the built-in ones.
    #[arg(long, value_delimiter = ',')]
    pub fatal_xids: Vec<u64>,
    /// XID codes never to treat as faults of the GPU.
    #[arg(long, value_delimiter = ',')]
    pub ignored_xids: Vec<u64>,
    /// Seconds without a fault before a GPU that the driver calls sound is offered again.
    #[arg(long, default_value_t = 60)]
    pub quiet_seconds: u64,
    /// Seconds that one operation on a GPU may take before the GPU counts as hung.
    #[arg(long, default_value_t = 60)]
    pub hang_seconds: u64,
    /// Give the node the `nvidia.com/gpu.*` labels that it lacks.
    #[arg(long)]
    pub label_node: bool,
    /// Tell autoscalers to keep the node while it has devices in use that they cannot see.
    #[arg(long)]
    pub protect_carved_node: bool,
    /// This pod's address, which tells the address family of the metrics port.
    #[arg(long, env = "POD_IP", default_value = "0.0.0.0")]
    pub address: IpAddr,
    /// The port of the metrics.
    #[arg(long, default_value_t = tessera_runtime::metrics::PORT)]
    pub metrics_port: u16,
}

/// More of the plugin's flags.
#[derive(Args, Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Give a share a view unless its GpuShare says otherwise.
    #[arg(long)]
    pub(crate) share_view: bool,
    /// Leave a copy of the driver that an image has in its loader cache before the node's.
    #[arg(long)]
    pub(crate) image_driver_first: bool,
    /// The MiB that processes with no claim must hold of a GPU for it to take no new claims. With 0 it always does.
    #[arg(long, default_value_t = OCCUPIED_MIB)]
    pub(crate) occupied_mib: u32,
    /// Further device nodes for every GPU container.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    pub(crate) extra_devices: Vec<Extra>,
    /// The folder that has the share's library and the loader's hook.
    #[arg(long, default_value = CONTAINER_FILES)]
    pub(crate) container_files: PathBuf,
    /// Lend the idle GPUs of pods that agree to it. For this the plugin reads its node's pods, and namespaces.
    #[arg(long)]
    pub(crate) lend: bool,
    /// A guest is ended if to suspend it would keep the GPU's owner waiting for more seconds than this.
    #[arg(long, default_value_t = MAX_RETURN_SECONDS)]
    pub(crate) max_return_seconds: u64,
    /// A guest is evicted once it has been without its GPU for this many seconds.
    #[arg(long, default_value_t = MAX_SUSPEND_SECONDS)]
    pub(crate) max_suspend_seconds: u64,
    /// Whether slices are published with counters where the cluster has partitionable devices.
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub(crate) counters: Counters,
    /// Serve the metrics only to callers that send the token in this file.
    #[arg(long, value_name = "FILE")]
    pub(crate) metrics_token_file: Option<PathBuf>,
    /// Count the use of GPUs by these labels of pods or their namespaces. For this the plugin reads both.
    #[arg(long, value_delimiter = ',', value_name = "KEY")]
    pub(crate) usage_labels: Vec<LabelKey>,
}

/// Devices of another kernel module, which containers get only on request.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Extra {
    /// GPUDirect Storage
    #[value(name = "GDS")]
    Gds,
    #[value(name = "GDRCopy")]
    GdrCopy,
    /// The InfiniBand nodes of Mellanox's driver
    #[value(name = "MOFED")]
    Mofed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum Counters {
    /// Unless this version of kube-scheduler is known to suffer from them
    #[default]
    Auto,
    On,
    Off,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            share_view: false,
            image_driver_first: false,
            occupied_mib: OCCUPIED_MIB,
            extra_devices: Vec::new(),
            container_files: CONTAINER_FILES.into(),
            lend: false,
            max_return_seconds: MAX_RETURN_SECONDS,
            max_suspend_seconds: MAX_SUSPEND_SECONDS,
            counters: Counters::default(),
            metrics_token_file: None,
            usage_labels: Vec::new(),
        }
    }
}

impl Settings {
    /// The folder of the node with Tessera's own files that are mounted into containers.
    pub(crate) fn container_dir(&self) -> PathBuf {
        self.state_dir().join("container")
    }

    /// The plugin's own folder, which survives reboots.
    pub fn state_dir(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(tessera_api::names::DRIVER)
    }
}
