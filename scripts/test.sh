#!/usr/bin/env bash
# Runs every test: the C programs, then the Python ones.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python network
scripts/test-ucx.sh
scripts/build.sh all
step "C tests" run_c_tests

scripts/test-environment.sh
step Prometheus scripts/test-prometheus.sh
WEIGHTSYNC_PROGRAM=$(realpath "$BUILD/bin/weightsync")
export WEIGHTSYNC_PROGRAM
# One run for each folder, because their helper modules share names.
for folder in tests/cli tests/network tests/package tests/protocol tests/python; do
    step "$folder" "$VENV/bin/python" -m pytest --quiet "$folder"
done
finish
