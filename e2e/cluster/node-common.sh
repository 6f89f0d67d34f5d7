# shellcheck shell=bash
# What a node of plain processes and a kind node that was built from packages do alike.

# The kubelet rewrites these machine-wide settings, so it gets plain files of the folder $1 in their place.
shield_sysctls() {
  local key
  for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max{keys,bytes}; do
    [ -e "/proc/sys/$key" ] || continue
    cat "/proc/sys/$key" >"$1/${key//\//.}"
    mount --bind "$1/${key//\//.}" "/proc/sys/$key"
  done
}

# Prints containerd's configuration. Usage: containerd_config CNI_PROGRAMS CNI_CONFIGS BASE_SPEC
containerd_config() {
  cat <<X
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/workload:dev"
  enable_cdi = true
  restrict_oom_score_adj = true      # there may be no CAP_SYS_RESOURCE
  disable_hugetlb_controller = true
  disable_apparmor = true
  disable_cgroup = true              # no CPU or memory limits; device filters still apply
  cni = { bin_dir = "$1", conf_dir = "$2" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "$3"
X
}
