#!/usr/bin/env bash
# Fetches the programs of a development cluster into DIR/bin and DIR/cni. It installs nothing on the machine.
# Usage: tools.sh DIR [cluster|kind|strict|linters|scenarios|compat].
# The part `kind` goes into DIR/kind, and builds on `cluster`.
set -euo pipefail
dir=$(realpath -m "$1")
part=${2:-cluster}
kubernetes=1.34.3
mkdir -p "$dir/bin" "$dir/cni"

need() { command -v "$1" >/dev/null || { echo "$1 is missing: $2" >&2; exit 1; }; }

conda() { conda_into "$part" "$@"; }

conda_into() {
  need micromamba "it fetches Kubernetes from conda-forge; install it as https://mamba.readthedocs.io describes"
  micromamba create -qy -p "$dir/conda-$1" -c conda-forge "${@:2}"
}

# Sets `apt` to an apt-get that works in `work`, with the packages of the machine's own release, or of Debian 13 if the
# first argument is "newer", or of Debian 14 if it is "newest". Debian 12's containerd has no CDI, that of 14 is version 2,
# and their builds run on 12.
use_release() {
  need apt-get "put these on PATH yourself and name their folder in TESSERA_TOOLS: ${*:2}"
  local mirror release=trixie
  [ "$1" != newest ] || release=forky
  work=$dir/apt-$1
  apt=(apt-get -qq "-oDir::State::Lists=$work/lists" "-oDir::Cache=$work/cache" "-oAPT::Sandbox::User=$(id -un)")
  mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
  if [ "$1" != own ] && grep -q '^VERSION_CODENAME=bookworm' /etc/os-release; then
    # shellcheck disable=SC2016 # apt expands this
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" >"$work/sources.list"
    apt+=("-oDir::Etc::SourceList=$work/sources.list" -oDir::Etc::SourceParts=/dev/null)
  fi
  "${apt[@]}" update
}

# Unpacks packages of a release, without what they depend on, into DIR/debian or the folder `into`.
debs() {
  use_release "$@"
  (cd "$work" && "${apt[@]}" download "${@:2}")
  for deb in "$work"/*.deb; do dpkg -x "$deb" "${into:-$dir/debian}" && rm "$deb"; done
}

# Lays out the root folder of a kind node in $1. Its packages are unpacked and not configured.
node_root() {
  use_release newer
  "${apt[@]}" -oDir::State::status=/dev/null install --download-only --no-install-recommends -y base-files bash dash \
    coreutils findutils grep sed libc-bin mount util-linux hostname procps iproute2 iptables containerd runc
  for deb in "$work"/cache/archives/*.deb; do dpkg -x "$deb" "$1" && rm "$deb"; done
  rm -rf "$1"/usr/share/{doc,info,locale,man} "$1/var/run"
  ln -s /run "$1/var/run"
  for name in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "$1/usr/sbin/$name"; done
  echo 'root:x:0:0::/root:/bin/bash' >"$1/etc/passwd"
  echo 'root:x:0:' >"$1/etc/group"
  mkdir -p "$1"/{kind/manifests,usr/lib/cni}
  cp -L "$dir"/bin/{kubelet,kubeadm,kubectl} "$1/usr/bin"
  cp -L "$dir"/cni/* "$1/usr/lib/cni"
  printf 'v%s' "$kubernetes" >"$1/kind/version"
  echo '{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "standard"}, "provisioner": "none"}' \
    >"$1/kind/manifests/default-storage.yaml"
}

# Writes the archive $1 of one image that holds the control plane, under each name that kind.rs gives kubeadm.
control_plane_image() {
  local image=$1.parts architecture
  "$(dirname "$0")/../../deploy/image-root.sh" "$image/root" "$dir"/bin/{etcd,kube-{apiserver,controller-manager,scheduler}}
  cp -L "$(ldconfig -p | awk '$1 == "libresolv.so.2" && !seen++ {print $NF}')" "$image/root/usr/lib/$(uname -m)-linux-gnu"
  tar -C "$image/root" -cf "$image/layer.tar" .
  architecture=$(dpkg --print-architecture)
  cat >"$image/config.json" <<X
{"architecture": "$architecture", "os": "linux", "config": {"Env": ["PATH=/usr/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$image/layer.tar" | cut -d' ' -f1)"]}}
X
  cat >"$image/manifest.json" <<X
[{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": [
  $(printf '"localhost/kube-%s", ' {apiserver,controller-manager,scheduler}":v$kubernetes") "localhost/etcd:3.5.16-0"]}]
X
  tar -C "$image" -cf "$1" manifest.json config.json layer.tar
  rm -r "$image"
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
    conda kubernetes-{server,client}=$kubernetes kubernetes-helm kubernetes-kind=0.31 cni-plugins strace
    debs own busybox-static runc
    debs newer containerd etcd-server
    link kube-apiserver kube-controller-manager kube-scheduler kubelet kubeadm kubectl helm kind strace
    link etcd containerd containerd-shim-runc-v2 ctr runc busybox
    ln -sf "$dir/conda-cluster/lib/cni"/{bridge,host-local,loopback} "$dir/cni"
    ;;
  kind)
    rm -rf "$dir/kind"
    mkdir -p "$dir"/kind/{bin,root}
    debs newer docker.io docker-cli
    ln -s "$dir"/debian/usr/{bin/docker,sbin/dockerd,sbin/docker-proxy} "$dir/kind/bin"
    node_root "$dir/kind/root"
    PATH=$PATH:/usr/sbin:/sbin control_plane_image "$dir/kind/control-plane.tar"
    ;;
  strict)
    into=$dir/containerd-2 debs newest containerd
    "$dir/containerd-2/usr/bin/containerd" --version | grep -qE ' v?2\.' || { echo "this system has no containerd 2" >&2; exit 1; }
    ;;
  linters)
    conda shellcheck cargo-deny kubernetes-helm=3.19 python=3.12 pip
    "$dir/conda-linters/bin/python" -m pip install -q --root-user-action ignore 'mypy>=1.13' 'nvidia-ml-py>=13.580'
    link shellcheck mypy cargo-deny
    ln -sf "$dir/conda-linters/bin/helm" "$dir/bin/helm3"
    ln -sf "$dir/conda-linters/bin/python" "$dir/bin/tessera-python"
    ;;
  scenarios)
    # Prometheus, and the C libraries of Red Hat's family and of Alpine, for images of their kind.
    conda prometheus libgcc "sysroot_linux-$(uname -m | sed s/x86_//)=2.34"
    debs newer musl promtool
    link prometheus promtool
    mkdir -p "$dir/libc/redhat"
    cp -L "$dir"/conda-scenarios/{*/sysroot/lib64/{ld-linux-*.so.?,lib[cm].so.6},lib/libgcc_s.so.1} "$dir/libc/redhat"
    cp -L "$dir"/debian/usr/lib/*-linux-musl/libc.so "$dir/libc/ld-musl"
    # The oldest C library that NVIDIA's driver runs on.
    conda_into oldest-libc "sysroot_linux-$(uname -m | sed s/x86_//)=2.17"
    ln -sfn "$dir"/conda-oldest-libc/*/sysroot "$dir/libc/oldest"
    ;;
  compat)
    # It must know the rustdoc JSON of the toolchain in use. Optimising it would take far longer than it ever runs.
    nice cargo install cargo-semver-checks --version 0.51.0 --locked --root "$dir" --debug \
      --config profile.dev.debug=false --config 'profile.dev.package."*".opt-level=0'
    ;;
  *) echo "unknown part $part" >&2; exit 1 ;;
esac
touch "$dir/$part.done"
