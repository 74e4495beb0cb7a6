/* What ranks and engines keep from one update to the next, and rings that engines share. */
#include <stdio.h>

#include "tests/end_to_end/shards/halt.h"

enum {
    HEAP_SLACK = 256 << 10
};

static usage usage_of(child_process *self) {
    fixture_do(self, child_process_measure);
    return self->seen.used;
}

/* ZeroMQ closes sockets in the background. */
static usage usage_once_closed(child_process *self, int64_t descriptors) {
    int64_t deadline = clock_now() + 10 * SECOND;
    while (usage_of(self).descriptors > descriptors && clock_now() < deadline) {
        clock_sleep(10 * MILLISECOND);
    }
    return self->seen.used;
}

static void want_part(child_process *engine, int64_t version) {
    engine->script.items->count = 0;
    /* Now and then it reads only the first rank, and hangs up on the others. */
    if (version % 10 == 5) {
        shard_add_parts(engine->script.items, 0, 0, 4);
    } else {
        shard_add_parts(engine->script.items, 1, (size_t)version % 10 % 3,
                        3 + (size_t)version % 10);
    }
    fixture_do(engine, engine_remake_tensors);
}

START_TEST(an_engine_that_keeps_changing_its_wants_leaves_no_rings_behind) {
    sharded_job_open(_i, 3, "");
    child_process *ends[] = {trainers.ranks[0], trainers.ranks[2], sharded_job_engine(0, 2, "")};
    usage before[3];
    for (int64_t version = 1; version <= 40; version++) {
        want_part(ends[2], version);
        sharded_job_sync(version);
        for (size_t i = 0; i < 3 && version == 10; i++) {
            before[i] = usage_of(ends[i]);
        }
    }
    for (size_t i = 0; i < 3; i++) {
        usage after = usage_once_closed(ends[i], before[i].descriptors);
        ck_assert_int_le(after.host_segments, before[i].host_segments);
        ck_assert_int_le(after.gpu_objects, before[i].gpu_objects);
        ck_assert_int_le(after.gpu_mappings, before[i].gpu_mappings);
        ck_assert_int_le(after.descriptors, before[i].descriptors);
        ck_assert_int_le(after.threads, before[i].threads);
        ck_assert_int_lt(after.heap_bytes, before[i].heap_bytes + HEAP_SLACK);
    }
}
END_TEST

START_TEST(a_steady_update_allocates_and_maps_nothing) {
    sharded_job_open(_i, 2, "consumers=2");
    child_process *ends[] = {trainers.ranks[0], trainers.ranks[1], sharded_job_engine(0, 2, ""),
                             sharded_job_engine(1, 2, "")};
    sharded_job_sync(1);
    usage before[4];
    for (size_t i = 0; i < 4; i++) {
        before[i] = usage_of(ends[i]);
    }
    for (int64_t version = 2; version < 22; version++) {
        sharded_job_sync(version);
    }
    for (size_t i = 0; i < 4; i++) {
        usage after = usage_of(ends[i]);
        ck_assert_int_eq(after.host_segment_ids, before[i].host_segment_ids);
        ck_assert_int_eq(after.gpu_allocations, before[i].gpu_allocations);
        ck_assert_int_eq(after.gpu_imports, before[i].gpu_imports);
        if (_i == GPU_DIRECT) {
            /* One for each rank on an engine, and none on a rank. */
            ck_assert_int_eq(after.gpu_launches - before[i].gpu_launches, i < 2 ? 0 : 2 * 20);
        }
    }
    ck_assert_str_eq(ends[2]->seen.transport, _i == GPU_DIRECT ? "cuda-direct" : "cuda-ipc");
}
END_TEST

START_TEST(replicas_each_send_slices_of_a_large_tensor) {
    fixture_open(_i);
    sharded_job_cast_ranks(2, "consumers=2");
    item *whole = catalog_add(fixture.items, "embed", WSYNC_FLOAT32, "1500 1500");
    for (size_t rank = 0; rank < 2; rank++) {
        shard_add(trainers.ranks[rank]->script.items, whole);
    }
    sharded_job_do(trainer_open);
    sharded_job_engine(1, 2, "");
    sharded_job_engine(0, 1, "")->script.out = OUT_LOAD_BORROWED;
    sharded_job_sync(1);
    ck_assert_uint_eq(fixture_entry(fixture.engines[1])->bytes, catalog_bytes(fixture.items));
}
END_TEST

/* Rank 0 holds the first tensor, rank 2 the second and rank 1 the third, and two fit a batch. If
 * the engines' batches ended at different tensors, one would wait for rank 1's ring while the
 * other, which shares both, waited for rank 2's. */
START_TEST(loads_with_different_selections_share_rings_without_blocking_each_other) {
    fixture_open(HOST_TO_HOST);
    sharded_job_cast_ranks(3, "consumers=2 slots=1 chunk_size=64");
    child_process_script *lead = &trainers.ranks[0]->script;
    size_t used = strlen(lead->settings);
    snprintf(lead->settings + used, sizeof lead->settings - used, " chunk_size=6400");
    const char *names[] = {"only.first", "both.second", "both.third"};
    for (size_t i = 0; i < 3; i++) {
        item *whole = catalog_add(fixture.items, names[i], WSYNC_UINT8, "3000");
        /* Rank 0 lists them all, so that they have this order. */
        shard_add(trainers.ranks[0]->script.items, whole)->shape[0] *= i == 0;
        if (i > 0) {
            shard_add(trainers.ranks[3 - i]->script.items, whole);
        }
    }
    sharded_job_do(trainer_open);
    for (size_t i = 0; i < 2; i++) {
        child_process *engine = sharded_job_engine(0, 1, "");
        engine->script.out = OUT_LOAD_BORROWED;
        engine->script.patterns[0] = i == 0 ? "both.*" : NULL;
        engine->script.items->items[0].stale = i == 0 ? POISON : 0;
    }
    sharded_job_sync(1);
    ck_assert_uint_eq(fixture.trainer->seen.report.wire_bytes, catalog_bytes(fixture.items));
    ck_assert_uint_eq(fixture.engines[0]->seen.batches, fixture.engines[1]->seen.batches);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = sharded_job_case(suite, "cpu");
    tcase_add_loop_test(tests, an_engine_that_keeps_changing_its_wants_leaves_no_rings_behind,
                        HOST_TO_HOST, GPU_BY_SHM);
    tcase_add_loop_test(tests, a_steady_update_allocates_and_maps_nothing, GPU_BY_IPC, GPU_BY_SHM);
    tcase_add_loop_test(tests, replicas_each_send_slices_of_a_large_tensor, HOST_TO_HOST,
                        GPU_BY_SHM);
    tcase_add_test(tests, loads_with_different_selections_share_rings_without_blocking_each_other);
}
