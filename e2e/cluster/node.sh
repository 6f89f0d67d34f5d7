#!/usr/bin/env bash
# A real one-node Kubernetes cluster from plain processes, as the first process of private network, mount, PID and
# UTS namespaces. Ending it ends all of it. No link leaves the namespace, and no setting of the machine is written.
#
# It runs in its state folder, with TOOLS, CGROUP, GATES, CONTROLLERS, KUBELET_DIR, POD_SECURITY and PROFILE set. A
# service restarts when it ends, unless hold/NAME exists, and its PID is in pid/NAME. If audit.json exists, it is the
# API server's audit policy, and the log is log/audit.log.
set -euo pipefail
# shellcheck source=e2e/cluster/node-common.sh
source "$(dirname "$0")/node-common.sh"
state=$PWD
export PATH=$TOOLS/bin:$PATH KUBECONFIG=$state/kubeconfig
ip() { busybox ip "$@"; }
mkdir -p log pki cni hold pid var/lib/gpusim var/log
busybox hostname node-1

# The kubelet refuses a loopback address. With the API server on its Service's own address, and webhooks reached by
# their endpoints, nothing needs kube-proxy or iptables.
ip link set lo up
ip link add node0 type bridge
ip addr add 192.0.2.1/24 dev node0
ip addr add 198.51.100.1/32 dev node0
ip link set node0 up

mount --bind var/lib /var/lib
mount --bind var/log /var/log
mount -t tmpfs tmpfs /run
# The plugin makes the device nodes that /dev lacks, and those of simulated GPUs must not reach this machine's.
if [ -d var/lib/gpu-driver ]; then
  mkdir -p dev
  mount -t tmpfs -o mode=755 tmpfs dev
  cp -ax /dev/. dev
  for folder in pts shm; do mount --rbind "/dev/$folder" "dev/$folder"; done
  mount --rbind dev /dev
fi
shield_sysctls pki
mount --make-rshared /

openssl genrsa -out pki/sa.key 2048 2>/dev/null
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=kube-apiserver \
  -addext basicConstraints=critical,CA:FALSE -keyout pki/webhook-client.key -out pki/webhook-client.crt 2>/dev/null
cat >pki/webhooks.kubeconfig <<X
{"apiVersion": "v1", "kind": "Config", "users": [{"name": "tessera-controller.tessera-system.svc",
 "user": {"client-certificate": "$state/pki/webhook-client.crt", "client-key": "$state/pki/webhook-client.key"}}]}
X

# Writes a kubeconfig. Usage: identity FILE USER GROUP
identity() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,$2,$2,$3" >>pki/tokens.csv
  cat >"$1" <<X
{"apiVersion": "v1", "kind": "Config", "current-context": "dev",
 "clusters": [{"name": "dev", "cluster": {"server": "https://192.0.2.1", "certificate-authority": "$state/pki/apiserver.crt"}}],
 "users": [{"name": "$2", "user": {"token": "$token"}}],
 "contexts": [{"name": "dev", "context": {"cluster": "dev", "user": "$2"}}]}
X
  chmod 600 "$1" pki/tokens.csv
}
identity kubeconfig admin system:masters

# In the strict profile each component has its own identity and its default rates, as in a real cluster. Critical pods need
# a quota as on GKE, and owner references are checked as on OpenShift. Otherwise all are administrators, and fast.
if [ "$PROFILE" = strict ]; then
  PATH=$TOOLS/containerd-2/usr/bin:$PATH
  identity scheduler.kubeconfig system:kube-scheduler system:authenticated
  identity manager.kubeconfig system:kube-controller-manager system:authenticated
  identity kubelet.kubeconfig system:node:node-1 system:nodes
  server_flags=(--enable-admission-plugins "NodeRestriction,OwnerReferencesPermissionEnforcement")
  manager_flags=(--use-service-account-credentials)
  kubelet_rates=
  limited='[{resource: pods, matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}]}]'
else
  for name in scheduler manager kubelet; do cp kubeconfig "$name.kubeconfig"; done
  server_flags=()
  manager_flags=(--kube-api-qps 1000 --kube-api-burst 1000)
  kubelet_rates=$'kubeAPIQPS: 500\nkubeAPIBurst: 500'
  limited='[]'
fi

if [ -e audit.json ]; then
  server_flags+=(--audit-policy-file audit.json --audit-log-path log/audit.log --audit-log-maxsize 10000)
fi

service() {
  local name=$1
  shift
  while true; do
    while [ -e "hold/$name" ]; do sleep 0.1; done
    "$@" >>"log/$name.log" 2>&1 &
    echo $! >"pid/$name"
    wait $! 2>/dev/null || true
    rm -f "pid/$name"
    sleep 0.2
  done &
}

cat >admission.yaml <<X
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults: {enforce: $POD_SECURITY}
      exemptions: {namespaces: [default]}
  - name: ResourceQuota
    configuration: {apiVersion: apiserver.config.k8s.io/v1, kind: ResourceQuotaConfiguration, limitedResources: $limited}
X
for kind in Mutating Validating; do
  cat >>admission.yaml <<X
  - name: ${kind}AdmissionWebhook
    configuration:
      {apiVersion: apiserver.config.k8s.io/v1, kind: WebhookAdmissionConfiguration, kubeConfigFile: $state/pki/webhooks.kubeconfig}
X
done
service etcd etcd --data-dir etcd --unsafe-no-fsync --log-level warn
service kube-apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir pki --advertise-address 192.0.2.1 \
  --secure-port 443 --token-auth-file pki/tokens.csv --authorization-mode Node,RBAC --allow-privileged \
  --service-cluster-ip-range 198.51.100.0/24 --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file pki/sa.key --service-account-signing-key-file pki/sa.key --enable-aggregator-routing \
  --kubelet-preferred-address-types InternalIP --feature-gates "$GATES" --admission-control-config-file admission.yaml \
  "${server_flags[@]}" --runtime-config resource.k8s.io/v1alpha3=true # with DRADeviceTaints on, the scheduler waits for this API

cat >cni/pods.conflist <<X
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
 "ipam": {"type": "host-local", "subnet": "203.0.113.0/24", "dataDir": "/run/cni", "routes": [{"dst": "0.0.0.0/0"}]}}]}
X
containerd_config "$TOOLS/cni" "$state/cni" "$state/base-spec.json" >containerd.toml
service containerd "$(dirname "$0")/in-cgroup.sh" "$CGROUP" containerd --config containerd.toml
until ctr -n k8s.io images ls >/dev/null 2>&1; do sleep 0.1; done
for image in images/*.tar; do ctr -n k8s.io images import "$image" >/dev/null; done
until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.2; done

service kube-controller-manager kube-controller-manager --kubeconfig manager.kubeconfig --leader-elect=false --secure-port 0 \
  --feature-gates "$GATES" --service-account-private-key-file pki/sa.key --root-ca-file pki/apiserver.crt \
  --controllers "$CONTROLLERS" "${manager_flags[@]}" --flex-volume-plugin-dir /var/lib/flex
service kube-scheduler kube-scheduler --config scheduler.json --secure-port 0 --feature-gates "$GATES"
cat >kubelet.yaml <<X
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
maxPods: 240
syncFrequency: 5s   # a failed prepare is retried only this often
$kubelet_rates
resolvConf: ""
volumePluginDir: /var/lib/flex
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
X
service kubelet kubelet --kubeconfig kubelet.kubeconfig --config kubelet.yaml --node-ip 192.0.2.1 --feature-gates "$GATES" \
  --root-dir "$KUBELET_DIR"
touch started
wait
