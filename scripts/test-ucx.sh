#!/usr/bin/env bash
# Installs the UCX that the tests of rdma load, from its makers' wheel: Debian's is too old. It has
# CUDA support and headers, but no verbs.
source "$(dirname "$0")/common.sh"

scripts/setup.sh python
scripts/environment.sh .ucx --no-deps --upgrade --target .ucx/wheel libucx-cu13==1.22.0 </dev/null
