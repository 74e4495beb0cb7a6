#!/usr/bin/env bash
# Runs the C tests of the threaded parts under ThreadSanitizer, built with no toolkit.
source "$(dirname "$0")/common.sh"

programs=(end_to_end_atomic_faults end_to_end_atomic_replicas end_to_end_atomic_staging
    common_collective_group common_control_connector kernels_copy_edges producer_ranks_rank_group
    end_to_end_faults_peers end_to_end_nccl_faults end_to_end_nccl_members end_to_end_nccl_shards
    end_to_end_nccl_choice end_to_end_nccl_fallback end_to_end_updates_late_joiners
    end_to_end_updates_pages common_memory_read_only common_transport_direct_memory
    end_to_end_updates_snapshots end_to_end_updates_ways end_to_end_rdma_faults)

CMAKE_FLAGS+=" -DWEIGHTSYNC_CUDA=OFF -DWEIGHTSYNC_SANITIZE=thread -DCMAKE_C_FLAGS_RELEASE=-O1"
scripts/test-ucx.sh
scripts/build.sh "${programs[@]}"

# ZeroMQ and its libsodium are not instrumented, so the order that lock-free queues keep cannot be seen.
export TSAN_OPTIONS="halt_on_error=1 die_after_fork=0 suppressions=$PWD/tests/support/races.supp"
unset WEIGHTSYNC_REQUIRE_GPU
run_c_tests 3 -R "^($(IFS='|' && echo "${programs[*]}"))$"
