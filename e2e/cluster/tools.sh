#!/usr/bin/env bash
# Fetches the programs of a development cluster into DIR/bin and DIR/cni. It installs nothing on the machine.
# Usage: tools.sh DIR [cluster|linters]
set -euo pipefail
dir=$(realpath -m "$1")
part=${2:-cluster}
mkdir -p "$dir/bin" "$dir/cni"

need() { command -v "$1" >/dev/null || { echo "$1 is missing: $2" >&2; exit 1; }; }

conda() {
  need micromamba "it fetches Kubernetes from conda-forge; install it as https://mamba.readthedocs.io describes"
  micromamba create -qy -p "$dir/conda-$part" -c conda-forge "$@"
}

# Unpacks packages of the machine's own release, or of Debian 13 if the first argument is "newer". Debian 12's
# containerd has no CDI, and the builds of Debian 13 run on 12.
debs() {
  need apt-get "put these on PATH yourself and name their folder in TESSERA_TOOLS: ${*:2}"
  local work=$dir/apt-$1 mirror
  local apt=(apt-get -qq "-oDir::State::Lists=$work/lists" "-oDir::Cache=$work/cache" "-oAPT::Sandbox::User=$(id -un)")
  mkdir -p "$work/lists/partial" "$work/cache"
  if [ "$1" = newer ] && grep -q '^VERSION_CODENAME=bookworm' /etc/os-release; then
    # shellcheck disable=SC2016 # apt expands this
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
    echo "$mirror" >"$dir/mirror"
    apt+=("-oDir::Etc::SourceList=$work/sources.list" -oDir::Etc::SourceParts=/dev/null)
  fi
  (cd "$work" && "${apt[@]}" update && "${apt[@]}" download "${@:2}")
  for deb in "$work"/*.deb; do dpkg -x "$deb" "$dir/debian" && rm "$deb"; done
}

link() {
  local name found
  for name; do
    found=$(find "$dir/conda-$part/bin" "$dir"/debian/{,usr/}{bin,sbin} -maxdepth 1 -name "$name" 2>/dev/null | sed -n 1p || true)
    ln -sf "${found:?$name was not in any package}" "$dir/bin/$name"
  done
}

case $part in
  cluster)
    conda kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-helm kubernetes-kind cni-plugins strace
    debs own busybox-static runc
    debs newer containerd etcd-server
    link kube-apiserver kube-controller-manager kube-scheduler kubelet kubeadm kubectl helm kind strace
    link etcd containerd containerd-shim-runc-v2 ctr runc busybox
    ln -sf "$dir/conda-cluster/lib/cni"/{bridge,host-local,loopback} "$dir/cni"
    ;;
  linters)
    conda shellcheck python=3.12 pip
    "$dir/conda-linters/bin/python" -m pip install -q --root-user-action ignore 'mypy>=1.13' 'nvidia-ml-py>=13.580'
    link shellcheck mypy
    ln -sf "$dir/conda-linters/bin/python" "$dir/bin/tessera-python"
    ;;
  *) echo "unknown part $part" >&2; exit 1 ;;
esac
touch "$dir/$part.done"
