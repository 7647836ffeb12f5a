#!/bin/bash
# Usage: node.sh IMAGES.tar, in the cluster's folder, as the first process of new network, mount, cgroup and
# pid namespaces. Runs a one-node cluster until its input ends. Each line of input restarts the API server.
set -euo pipefail
[ $$ = 1 ]
here=$PWD

# The API server answers at its service's address itself, so the node needs no kube-proxy.
ip link set lo up
ip link add uplink type veth peer name far-end
ip address add 10.210.0.1/24 dev uplink
ip address add 10.211.0.1/32 dev uplink
ip link set uplink up
ip link set far-end up

mount -t tmpfs run /run
mount -t tmpfs log /var/log
mount -t tmpfs lib /var/lib
mount --make-rshared /
# Mounted afresh, each hierarchy starts at our own cgroup.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  echo "This rig needs cgroup v1." >&2
  exit 1
fi
mount -t tmpfs cgroups /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  [ -n "$controllers" ] || continue
  folder=/sys/fs/cgroup/${controllers#name=}
  mkdir "$folder"
  [[ $controllers != name=* ]] || controllers=none,$controllers
  mount -t cgroup -o "$controllers" cgroup "$folder"
done </proc/self/cgroup

# The kubelet writes these machine-wide values unless it finds them set. It gets stand-ins.
mkdir sysctl
while read -r name value; do
  echo "$value" >"sysctl/${name//\//.}"
  [ ! -e "/proc/sys/$name" ] || mount --bind "sysctl/${name//\//.}" "/proc/sys/$name"
done <<LIST
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
LIST

serve() {
  kube-apiserver --secure-port=443 --advertise-address=10.210.0.1 --service-cluster-ip-range=10.211.0.0/24 \
    --etcd-servers=http://127.0.0.1:2379 --tls-cert-file=server.crt --tls-private-key-file=server.key \
    --token-auth-file=tokens.csv --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP \
    --service-account-issuer=rig --service-account-key-file=server.key \
    --service-account-signing-key-file=server.key --enable-priority-and-fairness=false \
    </dev/null >>apiserver.log 2>&1 &
  server=$!
}

etcd --data-dir=/var/lib/etcd --unsafe-no-fsync </dev/null >etcd.log 2>&1 &
containerd --config=containerd.toml </dev/null >containerd.log 2>&1 &
serve
load() { ctr --address="$here/containerd.sock" --connect-timeout=60s --namespace=k8s.io images import "$1"; }
{ load "$1" || { sleep 2; load "$1"; }; } </dev/null >import.log 2>&1 &
loading=$!
until curl --silent --fail --noproxy '*' --cacert server.crt https://127.0.0.1/readyz >/dev/null; do sleep 0.3; done
common=(--kubeconfig=inside.json --leader-elect=false --secure-port=0)
kube-scheduler "${common[@]}" </dev/null >scheduler.log 2>&1 &
kube-controller-manager "${common[@]}" --controllers=serviceaccount,resourcequota,nodelifecycle \
  </dev/null >controllers.log 2>&1 &
kubelet --config=kubelet.json --kubeconfig=inside.json --hostname-override=node --node-ip=10.210.0.1 \
  </dev/null >kubelet.log 2>&1 &
wait "$loading"
rm "$1"
echo started

while read -r _; do
  kill -KILL "$server"
  wait "$server" || true
  serve
  echo restarted
done
