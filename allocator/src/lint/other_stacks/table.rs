//! What pods say to other GPU stacks, and what Tessera does about each name.
//!
//! It was read from NVIDIA's device plugin v0.20.0 and container toolkit v1.20.0, HAMi v2.10.0, KAI Scheduler v0.17.0 and
//! Volcano v1.15.1. NVIDIA's DRA driver reads nothing from a pod but its claims.

use tessera_api::narrowing::{NO_USE_TYPE, NO_USE_UUID, USE_TYPE, USE_UUID};
use tessera_api::{kai, legacy};

use self::Place::{Annotation, Label, NodeLabel, Resource, RuntimeClass, Scheduler, Variable};
use self::Stack::{DevicePlugin, Hami, Kai, Volcano};
use self::Treatment::{Honoured, Unused, Warned};

pub const GPU_POLICY: &str = "hami.io/gpu-scheduler-policy";
pub const NODE_POLICY: &str = "hami.io/node-scheduler-policy";
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
pub const CDI: &str = "cdi.k8s.io/*";

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Stack {
    DevicePlugin,
    Hami,
    Kai,
    Volcano,
}

/// Where in a pod a name stands.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Place {
    Resource,
    Annotation,
    Label,
    /// In a container's `env`.
    Variable,
    Scheduler,
    RuntimeClass,
    /// As `key=value`, among the labels that the pod's node must have.
    NodeLabel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Treatment {
    /// With what it becomes.
    Honoured(&'static str),
    /// With the warning, which says what to write instead.
    Warned(&'static str),
    /// With the reason why no warning is due.
    Unused(&'static str),
}

#[non_exhaustive]
pub struct Entry {
    pub stack: Stack,
    pub place: Place,
    /// A `*` stands for any text.
    pub names: &'static [&'static str],
    pub treatment: Treatment,
}

const fn entry(stack: Stack, place: Place, names: &'static [&'static str], treatment: Treatment) -> Entry {
    Entry { stack, place, names, treatment }
}

const LEFT_OVER: Treatment =
    Unused("The stack writes it on pods that it has placed, so it is found only in their copies");
const BY_PRIORITY: Treatment =
    Warned("only Volcano reads this; remove it, and say how important the pod is with spec.priorityClassName");
const OTHER_SCHEDULER: Treatment = Warned(
    "Tessera serves this scheduler's pods only if it is in the Helm value controller.schedulers; remove this field, or \
     list the scheduler there if it supports DRA",
);

/// The first entry that has a name is the one that counts.
#[rustfmt::skip]
pub const TABLE: &[Entry] = &[
    entry(DevicePlugin, Resource, &[legacy::GPU], Honoured("That many whole GPUs")),
    entry(DevicePlugin, Resource, &[legacy::REPLICA], Honoured("A time-sliced share on each of that many GPUs, with a quarter of its memory (`translation.sharedReplicas`)")),
    entry(DevicePlugin, Resource, &["nvidia.com/mig-*.shared"], Warned("the container gets a slice of its own, not a replica of one; leave out .shared, or ask for a share with nvidia.com/gpumem")),
    entry(DevicePlugin, Resource, &["nvidia.com/mig-*"], Honoured("That many slices of the profile. `mig-1g.10gb.me` is `1g.10gb+me`")),
    entry(DevicePlugin, RuntimeClass, &["nvidia", "nvidia-*"], Warned("Tessera needs no runtime class, and the pod cannot start on a node without NVIDIA's container toolkit; remove this field")),
    entry(DevicePlugin, Variable, &[VISIBLE_DEVICES], Warned("this chooses no GPU under Tessera; remove it. A container that has none yet asks with the annotation tessera.dev/gpu")),
    entry(DevicePlugin, Annotation, &[CDI], Warned("Tessera publishes no CDI device for a pod to name; remove it, and ask with the annotation tessera.dev/gpu")),
    entry(DevicePlugin, Variable, &["NVIDIA_DRIVER_CAPABILITIES"], Unused("Every container with a GPU gets all of the driver's libraries")),
    entry(DevicePlugin, Variable, &["NVIDIA_DISABLE_REQUIRE"], Unused("No requirement of an image is checked")),
    entry(DevicePlugin, Variable, &["NVIDIA_REQUIRE_*"], Warned("this is not checked; state the CUDA version with the annotation tessera.dev/cuda-version, and the model with tessera.dev/gpu-model")),
    entry(DevicePlugin, Variable, &["NVIDIA_GDS", "NVIDIA_GDRCOPY", "NVIDIA_MOFED"], Warned("this adds no device; remove it, and have the device listed in the Helm value gpus.extraDevices")),
    entry(DevicePlugin, Variable, &["NVIDIA_MIG_*_DEVICES", "NVIDIA_NVSWITCH", "NVIDIA_IMEX_CHANNELS"], Warned("this adds no device; remove it, or use a privileged pod that mounts the device")),
    entry(DevicePlugin, NodeLabel, &["nvidia.com/gpu.product=*-SHARED", "nvidia.com/gpu.product=*-MIG-*"], Warned("no node of Tessera's has this suffix; leave it out, and ask for a share or a slice with the annotation tessera.dev/gpu")),
    entry(DevicePlugin, NodeLabel, &["nvidia.com/mig.strategy=*", "nvidia.com/mig.config=*", "nvidia.com/mig-*", "nvidia.com/gpu.sharing-strategy=*", "nvidia.com/gpu.replicas=*", "nvidia.com/mps.capable=*"], Warned("Tessera does not set this label, since it makes slices and shares on demand; remove it")),

    entry(Hami, Resource, &[legacy::MEMORY], Honoured("A share of that many MiB. With `nvidia.com/gpu: N`, one on each of N GPUs")),
    entry(Hami, Resource, &[legacy::PERCENTAGE], Honoured("The same with that part of the memory. `gpumem` wins if both are given")),
    entry(Hami, Resource, &[legacy::CORES], Honoured("A cap on that share's compute, in percent. With no memory given, the share has all of it")),
    entry(Hami, Resource, &[legacy::PRIORITY], Warned("no share's kernels go before another's, so this is taken out; remove it, and cap the other shares with nvidia.com/gpucores")),
    entry(Hami, Annotation, &[USE_TYPE, NO_USE_TYPE], Honoured("Only GPUs, or no GPUs, whose product name has one of these parts. A pod can ask for 8 models, and rule out about 20")),
    entry(Hami, Annotation, &[USE_UUID[0], NO_USE_UUID[0]], Honoured("Only these GPUs, or none of them. A pod can name 10, and fewer beside models")),
    entry(Hami, Annotation, &["nvidia.com/use*", "nvidia.com/nouse*", "nvidia.com/no-use*"], Warned("this spelling has no effect; write nvidia.com/use-gputype, nouse-gputype, use-gpuuuid or nouse-gpuuuid")),
    entry(Hami, Label, &["hami.io/webhook"], Warned("this does not keep Tessera from translating the pod; remove it, or use a namespace without the label tessera.dev/translate")),
    entry(Hami, Annotation, &[GPU_POLICY, NODE_POLICY], Honoured("`binpack` and `spread` become `tessera.dev/placement`, for the node and the GPU alike. The GPU's policy wins. Any other value gets a warning")),
    entry(Hami, Annotation, &["nvidia.com/numa-bind"], Warned("this has no effect; write a claim with matchAttribute: resource.kubernetes.io/numaNode")),
    entry(Hami, Annotation, &["nvidia.com/vgpu-mode"], Warned("this has no effect; remove it, and ask for a slice by a name such as nvidia.com/mig-1g.10gb if you need MIG")),
    entry(Hami, Annotation, &["hami.io/vgpu-*", "hami.io/bind-*"], LEFT_OVER),
    entry(Hami, Annotation, &["hami.io/*"], Warned("this has no effect; remove it, and choose pack or spread with the annotation tessera.dev/placement")),
    entry(Hami, Variable, &["GPU_CORE_UTILIZATION_POLICY", "CUDA_DEVICE_SM_LIMIT*"], Warned("this has no effect; remove it, and set or leave out nvidia.com/gpucores")),
    entry(Hami, Variable, &["CUDA_DEVICE_MEMORY_LIMIT*", "CUDA_DISABLE_CONTROL", "CUDA_OVERSUBSCRIBE", "ACTIVE_OOM_KILLER"], Warned("this has no effect; remove it, and state all the memory that the container needs in nvidia.com/gpumem")),
    entry(Hami, Variable, &["LIBCUDA_LOG_LEVEL", "CUDA_TASK_PRIORITY"], Unused("Only HAMi's own library reads it")),
    entry(Hami, Scheduler, &["hami-scheduler"], OTHER_SCHEDULER),

    entry(Kai, Annotation, &[kai::FRACTION], Honoured("A share with that part of a GPU's memory, rounded down to a whole percent")),
    entry(Kai, Annotation, &[kai::MEMORY], Honoured("A share of that many MiB")),
    entry(Kai, Annotation, &[kai::DEVICES, kai::CONTAINER], Honoured("On how many GPUs, and for which container")),
    entry(Kai, Annotation, &["mps"], Unused("A share of one GPU uses MPS anyway")),
    entry(Kai, Label, &["kai.scheduler/queue", "runai/queue"], Warned("Tessera has no queues; remove it, and give the namespace a GpuBudget")),
    entry(Kai, Label, &["priorityClassName", "kai.scheduler/preemptibility", "kai.scheduler/task-priority"], Warned("this has no effect; set spec.priorityClassName")),
    entry(Kai, Label, &["kai.scheduler/subgroup-name"], Warned("a gang has no subgroups; remove it, and make one gang of them all with the annotation tessera.dev/gang-size")),
    entry(Kai, Label, &["kai.scheduler/*"], Warned("only KAI Scheduler reads this; remove it, and choose nodes with spec.nodeSelector")),
    entry(Kai, Annotation, &["kai.scheduler/*topology*"], Warned("this has no effect; name the node label that a gang must share in the annotation tessera.dev/same")),
    entry(Kai, Annotation, &["kai.scheduler/numa-placement-*", "received-resource-type", "runai/shared-gpu-configmap"], LEFT_OVER),
    entry(Kai, Annotation, &["kai.scheduler/*", "pod-group-name"], Warned("only KAI Scheduler reads this; remove it, and make a gang with the annotation tessera.dev/gang-size")),
    entry(Kai, Scheduler, &["kai-scheduler"], OTHER_SCHEDULER),

    entry(Volcano, Resource, &["volcano.sh/vgpu-number", "volcano.sh/gpu-number"], Warned("Volcano's names are not translated; write nvidia.com/gpu")),
    entry(Volcano, Resource, &["volcano.sh/vgpu-memory", "volcano.sh/gpu-memory"], Warned("Volcano's names are not translated; write nvidia.com/gpumem, in MiB")),
    entry(Volcano, Resource, &["volcano.sh/vgpu-memory-percentage"], Warned("Volcano's names are not translated; write nvidia.com/gpumem-percentage")),
    entry(Volcano, Resource, &["volcano.sh/vgpu-cores"], Warned("Volcano's names are not translated; write nvidia.com/gpucores")),
    entry(Volcano, Annotation, &[USE_UUID[1], NO_USE_UUID[1]], Honoured("As HAMi's annotations for UUIDs")),
    entry(Volcano, Annotation, &["volcano.sh/vgpu-mode"], Warned("this has no effect; remove it, and ask for a slice by a name such as nvidia.com/mig-1g.10gb if you need MIG")),
    entry(Volcano, Annotation, &["volcano.sh/vgpu-podgroup-policy", "volcano.sh/resource-strategy-*"], Warned("this has no effect; choose pack or spread with the annotation tessera.dev/placement")),
    entry(Volcano, Annotation, &["volcano.sh/network-topology-*", "volcano.sh/task-topology-*"], Warned("this has no effect; name the node label that a gang must share in the annotation tessera.dev/same")),
    entry(Volcano, Annotation, &["scheduling.volcano.sh/queue-*"], Warned("Tessera has no queues; remove it, and give the namespace a GpuBudget")),
    entry(Volcano, Annotation, &["scheduling.volcano.sh/group-*"], Warned("this has no effect; name the PodGroup in the annotation scheduling.k8s.io/group-name, or state tessera.dev/gang-size")),
    entry(Volcano, Annotation, &["volcano.sh/vgpu-*", "volcano.sh/bind-*", "volcano.sh/devices-to-allocate", "volcano.sh/gpu-index", "volcano.sh/predicate-time", "volcano.sh/job-*", "volcano.sh/task-spec", "volcano.sh/task-index", "volcano.sh/queue-name", "volcano.sh/template-uid"], LEFT_OVER),
    entry(Volcano, Annotation, &["volcano.sh/numa-topology-policy"], Warned("this has no effect; write a claim with matchAttribute: resource.kubernetes.io/numaNode")),
    entry(Volcano, Annotation, &["volcano.sh/jdb-*"], Warned("this has no effect; write a PodDisruptionBudget")),
    entry(Volcano, Annotation, &["volcano.sh/preemptable", "volcano.sh/cooldown-time"], BY_PRIORITY),
    entry(Volcano, Label, &["volcano.sh/preemptable", "volcano.sh/cooldown-time"], BY_PRIORITY),
    entry(Volcano, Annotation, &["volcano.sh/*"], Warned("only Volcano reads this; remove it, or leave the pod to Volcano and list that in the Helm value controller.schedulers")),
    entry(Volcano, Scheduler, &["volcano"], OTHER_SCHEDULER),
];

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let Some(name) = name.strip_prefix(start) else { return false };
    match rest.strip_suffix('*') {
        Some(middle) => name.contains(middle),
        None => name.ends_with(rest),
    }
}

/// The entry for a name, and its pattern there.
pub fn look_up(place: Place, name: &str) -> Option<(&'static Entry, &'static str)> {
    let mut entries = TABLE.iter().filter(|entry| entry.place == place);
    entries.find_map(|entry| Some((entry, *entry.names.iter().find(|pattern| matches(pattern, name))?)))
}
