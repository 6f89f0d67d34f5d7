#!/bin/bash
# The first process of a kind node whose image was built from packages. It does what kind's own image has systemd,
# kindnet and kube-proxy for. It runs at every boot, with /run empty and /var kept.
set -euo pipefail
# shellcheck source=e2e/cluster/node-common.sh
source /node-common.sh
shield_sysctls /run
mount --make-rshared /

address_of() {
  local address
  until read -r address _ < <(getent ahostsv4 "$1"); do sleep 0.2; done
  echo "$address"
}

# The engine numbers the three nodes from 2, and node N has the pods of 10.244.N.0/24.
own=$(address_of "$HOSTNAME")
for number in 2 3 4; do
  [ "$number" = "${own##*.}" ] || ip route add "10.244.$number.0/24" via "${own%.*}.$number"
done
mkdir -p /etc/cni/net.d /etc/containerd /var/log
cat >/etc/cni/net.d/pods.conflist <<X
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.244.${own##*.}.0/24", "dataDir": "/run/cni"}}]}
X
# `kubernetes` is the one Service whose address works. The API server reaches webhooks by their endpoints.
cluster=${HOSTNAME%-worker*}
iptables -t nat -A PREROUTING -d 10.96.0.1 -p tcp --dport 443 \
  -j DNAT --to-destination "$(address_of "${cluster%-control-plane}-control-plane"):6443"

containerd_config /usr/lib/cni /etc/cni/net.d /etc/containerd/cri-base.json >/etc/containerd/config.toml
containerd >>/var/log/containerd.log 2>&1 &
until ctr -n k8s.io images ls >/dev/null 2>&1; do sleep 0.1; done
# kind waits only 30 s for this line, which the import can outlast. kubeadm then waits minutes for the kubelet.
echo "Reached target Multi-User System"
if [ ! -e /var/lib/imported ]; then
  for image in /kind/images/*.tar; do ctr -n k8s.io images import "$image"; done
  touch /var/lib/imported
fi

# kubeadm expects a kubelet that starts again until it is configured.
while sleep 0.3; do
  [ -e /var/lib/kubelet/config.yaml ] || continue
  read -ra flags < <(sed 's/^[A-Z_]*="//; s/"$//' /var/lib/kubelet/kubeadm-flags.env) || continue
  kubelet --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf --kubeconfig /etc/kubernetes/kubelet.conf \
    --config /var/lib/kubelet/config.yaml "${flags[@]}" --cgroup-driver cgroupfs --cgroups-per-qos=false \
    --cgroup-root= --enforce-node-allocatable= --oom-score-adj 0 >>/var/log/kubelet.log 2>&1 &
  echo $! >/run/kubelet.pid
  wait $! || true
done
