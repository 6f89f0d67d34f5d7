#!/usr/bin/env bash
# Runs a command in a cgroup NAME below the caller's own, with the hierarchies rooted there, so that every container
# that it starts nests under it. Usage: in-cgroup.sh NAME COMMAND...
set -euo pipefail
unified() { [ "$(stat -fc %T /sys/fs/cgroup)" = cgroup2fs ]; }

if [ "$1" != --rooted ]; then
  while IFS=: read -r _ controllers path; do
    if unified; then
      own=/sys/fs/cgroup$path
    elif [ -n "$controllers" ]; then
      own=/sys/fs/cgroup/${controllers#name=}$path
    else
      continue
    fi
    mkdir -p "$own/$1"
    if [ "$controllers" = cpuset ]; then
      cat "$own/cpuset.cpus" >"$own/$1/cpuset.cpus"
      cat "$own/cpuset.mems" >"$own/$1/cpuset.mems"
    fi
    echo $$ >"$own/$1/cgroup.procs"
  done <<<"$(cat /proc/self/cgroup)"
  exec unshare --cgroup --mount --propagation unchanged "$0" --rooted "${@:2}"
fi

mount --make-rprivate /sys
if unified; then
  umount /sys/fs/cgroup
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
  umount -R /sys/fs/cgroup
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    [ -n "$controllers" ] || continue
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
  done </proc/self/cgroup
fi
exec "${@:2}"
