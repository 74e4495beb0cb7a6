/* What updates allocate, map and launch, and that nothing grows. */
#include "tests/end_to_end/harness/snapshots.h"

enum {
    HEAP_SLACK = 256 << 10,
    RESIDENT_SLACK = 2 << 20
};

static usage usage_of(child_process *self) {
    fixture_do(self, child_process_measure);
    return self->seen.used;
}

static void assert_flat(const usage *before, const usage *after) {
    ck_assert_int_le(after->descriptors, before->descriptors);
    ck_assert_int_le(after->threads, before->threads);
    ck_assert_int_eq(after->host_segments, before->host_segments);
    ck_assert_int_eq(after->gpu_objects, before->gpu_objects);
    ck_assert_int_eq(after->gpu_mappings, before->gpu_mappings);
    ck_assert_int_lt(after->heap_bytes, before->heap_bytes + HEAP_SLACK);
    /* Sanitizers hold freed memory back, and CUDA's driver has pools of its own. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    if (!fixture.is_real) {
        ck_assert_int_lt(after->resident_bytes, before->resident_bytes + RESIDENT_SLACK);
    }
#endif
}

START_TEST(many_updates_use_one_ring_and_leak_nothing) {
    int64_t updates = (int64_t)suite_number("TEST_UPDATES", 1000);
    fixture_open(_i);
    catalog_add_vector(fixture.items, WSYNC_FLOAT32, 1500);
    child_process *ends[] = {fixture_trainer(""), fixture_engine("")};
    fixture_sync_thrice();
    usage before[] = {usage_of(ends[0]), usage_of(ends[1])};
    for (int64_t version = 0; version < updates; version++) {
        fixture_sync(version);
    }
    for (size_t i = 0; i < 2; i++) {
        usage after = usage_of(ends[i]);
        assert_flat(&before[i], &after);
        ck_assert_int_eq(after.host_segment_ids, before[i].host_segment_ids);
        ck_assert_int_eq(after.gpu_allocations, before[i].gpu_allocations);
        ck_assert_int_eq(after.gpu_imports, before[i].gpu_imports);
    }
}
END_TEST

START_TEST(many_snapshots_into_a_spare_leak_nothing) {
    int64_t updates = (int64_t)suite_number("TEST_UPDATES", 1000);
    fixture_open(_i);
    catalog_add_vector(fixture.items, WSYNC_FLOAT32, 1500);
    child_process *ends[] = {fixture_trainer(""), fixture_engine("apply=atomic")};
    fixture_do(ends[1], engine_bind);
    for (int64_t version = 0; version < 3; version++) {
        snapshots_sync(version);
    }
    usage before[] = {usage_of(ends[0]), usage_of(ends[1])};
    for (int64_t version = 0; version < updates; version++) {
        snapshots_sync(version);
    }
    for (size_t i = 0; i < 2; i++) {
        usage after = usage_of(ends[i]);
        assert_flat(&before[i], &after);
    }
}
END_TEST

START_TEST(opening_and_closing_a_hundred_times_leaks_nothing) {
    fixture_open(_i);
    catalog_add_vector(fixture.items, WSYNC_FLOAT32, 1500);
    child_process *ends[] = {fixture_trainer(""), fixture_engine("")};
    usage before[2] = {0};
    for (int64_t cycle = 0; cycle < 100; cycle++) {
        fixture_sync(cycle);
        fixture_do(ends[cycle % 2], child_process_close_handle);
        fixture_do(ends[1 - cycle % 2], child_process_close_handle);
        for (size_t i = 0; i < 2 && (cycle == 3 || cycle == 99); i++) {
            usage now = usage_of(ends[i]);
            before[i] = cycle == 3 ? now : before[i];
            assert_flat(&before[i], &now);
        }
        fixture_do(ends[0], trainer_open_handle);
        fixture_do(ends[1], engine_open_handle);
    }
}
END_TEST

START_TEST(many_tensors_take_one_launch_a_chunk_and_few_mappings) {
    fixture_open(_i);
    child_process *trainer = fixture_trainer("chunk_size=1MiB");
    child_process *engine = fixture_engine("");
    for (size_t count = 10000; count <= 100000; count *= 10) {
        while (fixture.items->count < count) {
            catalog_add_vector(fixture.items, WSYNC_BFLOAT16, 16);
        }
        fixture_remake();
        usage before[] = {usage_of(trainer), usage_of(engine)};
        fixture_sync_thrice();
        usage after[] = {usage_of(trainer), usage_of(engine)};
        int64_t chunks = fixture.taken == GPU_DIRECT ? 1 : (int64_t)(count * 32 >> 20) + 1;
        int64_t unpacks = fixture.taken <= HOST_BY_TCP ? 0 : 3 * chunks;
        ck_assert_int_eq(after[0].gpu_launches - before[0].gpu_launches,
                         fixture.taken == GPU_DIRECT ? 0 : unpacks);
        ck_assert_int_eq(after[1].gpu_launches - before[1].gpu_launches, unpacks);
        ck_assert_int_le(after[1].gpu_mappings, ORACLE_ARENAS);
    }
}
END_TEST

START_TEST(release_frees_the_ring_and_the_next_update_takes_it_again) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    child_process *ends[] = {fixture_trainer(""), fixture_engine("")};
    ends[0]->script.in = IN_VIEWS;
    usage before[] = {usage_of(ends[0]), usage_of(ends[1])};
    for (int round = 0; round < 2; round++) {
        fixture_sync_thrice();
        for (size_t i = 0; i < 2; i++) {
            fixture_do(ends[i], child_process_release);
            usage after = usage_of(ends[i]);
            ck_assert_int_eq(after.host_segments, before[i].host_segments);
            ck_assert_int_eq(after.gpu_objects, before[i].gpu_objects);
            ck_assert_int_eq(after.gpu_mappings, 0);
        }
    }
}
END_TEST

START_TEST(an_engine_alone_can_release_its_own_ring) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    fixture_trainer("");
    child_process *engine = fixture_engine("");
    usage before = usage_of(engine);
    for (int round = 0; round < 2; round++) {
        fixture_sync_thrice();
        fixture_do(engine, child_process_release);
        usage after = usage_of(engine);
        ck_assert_int_eq(after.host_segments, before.host_segments);
        ck_assert_int_eq(after.gpu_objects, before.gpu_objects);
    }
}
END_TEST

void add_tests(Suite *suite) {
    fixture_add_test(suite, many_updates_use_one_ring_and_leak_nothing, 0, GPU_BY_SHM);
    tcase_add_loop_test(fixture_case(suite, "background"), many_snapshots_into_a_spare_leak_nothing,
                        0, GPU_BY_TCP);
    fixture_add_test(suite, opening_and_closing_a_hundred_times_leaks_nothing, 0, GPU_DIRECT);
    fixture_add_test(suite, many_tensors_take_one_launch_a_chunk_and_few_mappings, 0, GPU_BY_SHM);
    fixture_add_test(suite, release_frees_the_ring_and_the_next_update_takes_it_again, 0,
                     GPU_DIRECT);
    fixture_add_test(suite, an_engine_alone_can_release_its_own_ring, HOST_BY_TCP, GPU_BY_IPC);
}
