//! The names that users, manifests and other programs rely on.

/// The DRA driver's name. It is NVIDIA's, so that existing manifests run.
pub const DRIVER: &str = "gpu.nvidia.com";
/// The DeviceClass of whole GPUs.
pub const CLASS_GPU: &str = "gpu.nvidia.com";
/// The DeviceClass of MIG slices.
pub const CLASS_MIG: &str = "mig.nvidia.com";
/// The DeviceClass of shares.
pub const CLASS_SHARED: &str = "shared.tessera.dev";

/// The scheduling gate that keeps kube-scheduler off a pod until the controller has looked at it.
pub const GATE: &str = "tessera.dev/allocation";
/// Kubernetes' own finalizer. It deallocates only claims that carry this one.
pub const CLAIM_FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// Label on the ResourceSlices that Tessera's plugin published.
pub const LABEL_PUBLISHED: &str = "tessera.dev/published";
/// Label on the Leases that the plugins renew.
pub const LABEL_HEARTBEAT: &str = "tessera.dev/heartbeat";
/// The taint on the devices of a sick GPU.
pub const TAINT_UNHEALTHY: &str = "tessera.dev/unhealthy";
/// Label on holder claims.
pub const LABEL_HOLDER: &str = "tessera.dev/holder";
/// Annotation on a claim or DeviceClass that chooses `pack` or `spread`.
pub const ANNOTATION_PLACEMENT: &str = "tessera.dev/placement";
/// Annotation that the controller changes on a claim to make a write of unknown fate fail.
pub const ANNOTATION_FENCE: &str = "tessera.dev/fence";

/// The controller's name as a field manager and source of events.
pub const CONTROLLER: &str = "tessera-controller";
/// The plugin's name as a field manager and source of events.
pub const PLUGIN: &str = "tessera-kubelet-plugin";

/// Joins `prefix` and `suffix` into an object name, cutting the prefix to fit. The suffix must make the name unique.
pub fn object_name(prefix: &str, suffix: &str) -> String {
    let room = 252usize.saturating_sub(suffix.len());
    let cut: String = prefix.chars().take(room).collect();
    format!("{}.{suffix}", cut.trim_end_matches(['.', '-']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_cut_at_a_legal_place() {
        let name = object_name(&format!("{}.b", "a".repeat(248)), "xyz");
        assert_eq!(name, format!("{}.xyz", "a".repeat(248)));
        assert_eq!(object_name("node", "xyz"), "node.xyz");
    }
}
