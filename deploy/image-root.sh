#!/usr/bin/env bash
# Lays out the root folder of an image: the programs, and the parts of this machine's glibc that they and NVIDIA's
# libraries need. There is no shell. Usage: image-root.sh DIR PROGRAM...
set -euo pipefail
root=$1
libraries=usr/lib/$(uname -m)-linux-gnu
mkdir -p "$root"/{usr/bin,usr/lib64,"$libraries",etc,tmp,run,var}
chmod 1777 "$root/tmp"
for link in bin lib lib64; do ln -sfn "usr/$link" "$root/$link"; done
ln -sfn ../run "$root/var/run"
# NVML looks for nvidia-persistenced here. The plugin points the other end at the node's.
ln -sfn tessera/persistenced "$root/run/nvidia-persistenced"
cp "${@:2}" "$root/usr/bin/"

linked=$(ldd "$2")
glibc=$(dirname "$(awk '$1 == "libc.so.6" {print $3}' <<<"$linked")")
loader=$(awk '$1 ~ /^\/.*ld-linux/ {print $1}' <<<"$linked")
cp -L "$glibc"/lib{c.so.6,m.so.6,dl.so.2,pthread.so.0,rt.so.1,gcc_s.so.1} "$root/$libraries/"
cp -L "$loader" "$root$loader"
printf 'root:x:0:0::/:/sbin/nologin\nnonroot:x:65532:65532::/:/sbin/nologin\n' >"$root/etc/passwd"
