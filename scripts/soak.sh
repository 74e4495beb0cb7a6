#!/usr/bin/env bash
# The long versions of the seeded tests. TEST_SEED chooses other runs.
# docs/internals/testing.md has results.
source "$(dirname "$0")/common.sh"

scripts/build.sh simulation_runs end_to_end_shards_random end_to_end_faults_chaos end_to_end_faults_resources
export CK_TIMEOUT_MULTIPLIER=100

step simulation env TEST_RUNS=1000000 TEST_JOBS="$JOBS" "$BUILD/tests/simulation_runs"
step "random shardings" env TEST_RUNS=2000 "$BUILD/tests/end_to_end_shards_random"
scripts/test-environment.sh
step "random calls" env TEST_SEQUENCES=100000 "$VENV/bin/python" -m pytest --quiet \
    tests/python/end_to_end/test_random_calls.py
step chaos env TEST_FAULTS=170 "$BUILD/tests/end_to_end_faults_chaos"
step leaks env TEST_UPDATES=10000 "$BUILD/tests/end_to_end_faults_resources"
step fuzzing env BUILD="$BUILD-fuzz" scripts/fuzz.sh -max_total_time=600
finish
