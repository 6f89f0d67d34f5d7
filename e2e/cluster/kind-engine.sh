#!/usr/bin/env bash
# A Docker engine for kind, as the first process of private network, mount, PID and cgroup namespaces. Ending it ends
# every node. No link leaves the namespace, and no setting of the machine is written.
#
# It runs in its state folder, with TOOLS set, and listens on its own /run/docker.sock.
set -euo pipefail
"$TOOLS/bin/busybox" ip link set lo up
mount -t tmpfs tmpfs /run
# The engine rewrites these machine-wide settings, so it gets plain files in their place.
for key in /proc/sys/kernel/keys/root_max{keys,bytes}; do
  [ -e "$key" ] || continue
  cat "$key" >"/run/${key##*/}"
  mount --bind "/run/${key##*/}" "$key"
done
mount --make-rshared /
# With cgroup v2, only a cgroup that has no process can hand controllers down.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir /sys/fs/cgroup/engine
  echo $$ >/sys/fs/cgroup/engine/cgroup.procs
fi

# The engine's name server needs iptables, which the machine may lack and the node's root folder has.
mkdir /run/bin
printf '#!/bin/bash\nexec %q %q /usr/sbin/iptables "$@"\n' "$(command -v chroot)" "$TOOLS/kind/root" >/run/bin/iptables
chmod +x /run/bin/iptables
echo '{}' >/run/daemon.json
cat >/run/containerd.toml <<X
version = 2
root = "$PWD/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
X

# With no modprobe on PATH the engine loads no kernel module, and with `container` set no AppArmor profile.
export PATH=/run/bin:$TOOLS/kind/bin:$TOOLS/bin container=tessera
containerd --config /run/containerd.toml &
dockerd --config-file /run/daemon.json --data-root "$PWD/docker" --containerd /run/containerd/containerd.sock \
  --host unix:///run/docker.sock --pidfile /run/docker.pid --exec-root /run/docker --exec-opt native.cgroupdriver=cgroupfs \
  --bridge none --iptables=false &
wait -n
