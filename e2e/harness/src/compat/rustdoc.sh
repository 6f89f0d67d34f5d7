#!/usr/bin/env bash
# Runs rustdoc with unstable options allowed, which its JSON output needs. Given to cargo itself, the variable would have
# the build scripts of many dependencies run again, and everything above them rebuilt.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
