#!/usr/bin/env bash
# Runs the C tests, then the Python ones, but for those of packaging and of real engines.
source "$(dirname "$0")/common.sh"

scripts/setup.sh build python network
scripts/test-ucx.sh
scripts/build.sh all
step "C tests" run_c_tests 3

scripts/test-environment.sh
step Prometheus scripts/test-prometheus.sh
WEIGHTSYNC_PROGRAM=$(realpath "$BUILD/bin/weightsync")
export WEIGHTSYNC_PROGRAM
# The environment is installed without bytecode, so each process would compile all of PyTorch.
unset PYTHONDONTWRITEBYTECODE
"$VENV/bin/python" -c 'import torch'
# The tests already fill the cores, and OpenMP's idle threads spin.
export OMP_NUM_THREADS=1

# One run for each folder, because their helper modules share names.
for folder in $(find tests -name 'test_*.py' ! -path 'tests/engines/*' | cut -d/ -f1,2 | sort -u); do
    step "$folder" "$VENV/bin/python" -m pytest --quiet --numprocesses="$(tests_at_once 3)" \
        --dist=loadgroup -m 'not packaging' "$folder"
done
finish
