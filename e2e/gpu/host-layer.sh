#!/usr/bin/env bash
# Writes an image layer with this machine's Python and C compiler, which Triton needs, and with no file of the GPU
# driver and no loader cache. Usage: host-layer.sh FILE
set -euo pipefail
cd /
libraries=usr/lib/$(uname -m)-linux-gnu
shopt -s nullglob
{
  printf '%s\n' bin lib lib64 sbin
  for path in usr/{bin,sbin,include,lib64,libexec/gcc,lib/gcc} usr/lib/python3* etc/{alternatives,passwd} etc/python3*; do
    [ ! -e "$path" ] || find "$path" -size -60M
  done
  find "$libraries" -maxdepth 1 -size -60M
} | grep -vE 'nvidia|libcuda|libnv' | tar --no-recursion --ignore-failed-read -cf "$1" -T -
