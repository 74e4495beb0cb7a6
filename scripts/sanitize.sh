#!/usr/bin/env bash
# Runs the C tests under AddressSanitizer and UndefinedBehaviorSanitizer, built with no toolkit.
source "$(dirname "$0")/common.sh"

CMAKE_FLAGS+=" -DWEIGHTSYNC_CUDA=OFF -DWEIGHTSYNC_SANITIZE=address,undefined -DWEIGHTSYNC_WERROR=ON"
CMAKE_FLAGS+=" -DCMAKE_C_FLAGS_RELEASE=-O1"
scripts/test-ucx.sh
scripts/build.sh all

export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
# LeakSanitizer misjudges the thread-local memory of a library loaded at run time, as UCX is, and crashes.
export ASAN_OPTIONS=intercept_tls_get_addr=0:${ASAN_OPTIONS:-}
# This build cannot use a GPU, whatever the machine has.
unset WEIGHTSYNC_REQUIRE_GPU
run_c_tests 2
