#!/usr/bin/env bash
# Builds the two files that the plugin mounts into users' containers, into `container` of cargo's target folder. They
# must run in any image, so neither may depend on this machine's C library. Arguments are passed to cargo.
set -euo pipefail
cd "$(dirname "$0")/.."
stubs=${CARGO_TARGET_DIR:-$PWD/target}/container/stubs

# The share's library is linked against empty stand-ins, so that it asks for no version of any symbol.
mkdir -p "$stubs"
flags=(-nostdlib "-Wl,-z,nodelete" "-Wl,-Bsymbolic" "-Wl,--no-as-needed")
# The precompiled `alloc` names these, though nothing unwinds.
flags+=("-Wl,--defsym=_Unwind_Resume=0" "-Wl,--defsym=rust_eh_personality=0")
for name in libdl.so.2 libpthread.so.0 libc.so.6; do
  [ -e "$stubs/$name" ] || cc -shared -nostdlib -Wl,-soname,"$name" -x c /dev/null -o "$stubs/$name"
  flags+=("$stubs/$name")
done
cargo rustc --locked --profile container -p tessera-shim --crate-type cdylib "$@" -- "${flags[@]/#/-Clink-arg=}"
cargo rustc --locked --profile container -p tessera-ldconfig "$@" -- -Ctarget-feature=+crt-static
