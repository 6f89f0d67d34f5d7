//! The kinds of change that can help a waiting pod. The cluster notes them, and the queue wakes pods by them.

bitflags::bitflags! {
    /// Kinds of change in the cluster.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Changes: u8 {
        /// Something has become free on a GPU node.
        const ROOM = 1;
        /// Something has been taken there. That helps no pod, but changes explanations.
        const TAKEN = 1 << 1;
        /// A GPU node, its GPUs or a DeviceClass.
        const NODES = 1 << 2;
        /// Anything that affinity or spread reads.
        const PODS = 1 << 3;
        const STORAGE = 1 << 4;
        const OTHER_DEVICES = 1 << 5;
        const QUOTA = 1 << 6;
        /// A PodDisruptionBudget. That wakes no pod, but outdates its refusal.
        const DISRUPTIONS = 1 << 7;
    }
}
