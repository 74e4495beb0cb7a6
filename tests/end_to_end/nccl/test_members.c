/* When the nccl transport keeps its communicator, and when it makes another. */
#include <signal.h>

#include "common/base/memory.h"
#include "tests/end_to_end/nccl/fleet.h"

START_TEST(every_way_in_reaches_every_way_out_by_broadcast_on_one_communicator) {
    fleet_open_fixture(_i);
    child_process *trainer =
        fleet_equip(fixture_cast_trainer("consumers=2 transport=nccl"), trainer_open);
    child_process *quick = fleet_add_engine("");
    child_process *slow = fleet_add_engine("");
    trainer->script.delay = slow->script.delay = 2 * MILLISECOND;
    slow->script.poisons_first = true;
    for (way_in in = 0; in < WAYS_IN; in++) {
        for (way_out out = 0; out < WAYS_OUT; out++) {
            trainer->script.in = in;
            slow->script.out = out;
            quick->script.out = (out + 1) % WAYS_OUT;
            fleet_sync_thrice();
        }
    }
    ck_assert_int_eq(fleet_trainer_spy()->opens, 1);
    ck_assert_int_eq(fleet_trainer_spy()->sends, 0);
    ck_assert_int_eq(nccl_spy_of(slow)->broadcasts, fleet_trainer_spy()->broadcasts);
}
END_TEST

START_TEST(engines_come_and_go_between_updates) {
    fleet_open(_i, "slots=1", 1);
    fleet_sync_thrice();
    child_process *second = fleet_add_engine("");
    fleet_sync_thrice();
    fixture_do(second, child_process_close_handle);
    fixture_signal(second, SIGKILL);
    fleet_sync_thrice();
    ck_assert_int_eq(fleet_trainer_spy()->opens, 3);
    ck_assert_int_eq(fleet_trainer_spy()->sends, 0);
}
END_TEST

/* The first engine's callback fails in the middle of one update, and it takes part in the next. */
static void rebuild_twice(int64_t version) {
    child_process *quitter = fixture.engines[0];
    quitter->script.out = OUT_LOAD_BORROWED;
    quitter->script.failing_batch = 1;
    fixture_start_update(version);
    fixture_expect(quitter, WSYNC_ERR_MISMATCH, "the engine refused batch 1");
    fleet_expect_commits(version, quitter);
    quitter->script.out = OUT_APPLY;
    fleet_sync(version + 1);
}

START_TEST(twenty_rebuilds_leave_memory_descriptors_and_threads_flat) {
    fleet_open_fixture(_i);
    fleet_equip(fixture_cast_trainer("transport=nccl accept_grace=60 slots=2 digest=false"),
                trainer_open);
    child_process *ends[] = {fixture.trainer, fleet_add_engine(""), fleet_add_engine("")};
    fleet_sync(1);
    /* The heap first settles, by some tens of kB, which the real case's allowance covers. */
    for (int round = 0; round < (_i == REAL ? 1 : 15); round++) {
        rebuild_twice(2);
    }
    usage before[] = {fleet_usage_of(ends[0]), fleet_usage_of(ends[1]), fleet_usage_of(ends[2])};
    uint64_t card_bytes = fleet_trainer_spy()->card_bytes;
    int opens = fleet_trainer_spy()->opens;
    for (int64_t version = 4; version < 24; version += 2) {
        rebuild_twice(version);
    }
    ck_assert_int_eq(fleet_trainer_spy()->opens, opens + 20);
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        usage after = fleet_usage_of(ends[i]);
        /* NCCL's own threads come and go; a leak would be one or more for each rebuild. */
        int64_t slack = _i == REAL ? 4 : 0;
        ck_assert_int_le(after.descriptors, before[i].descriptors + slack);
        ck_assert_int_le(after.threads, before[i].threads + slack);
        ck_assert_int_eq(after.host_segments, before[i].host_segments);
        ck_assert_int_eq(after.gpu_objects, before[i].gpu_objects);
        ck_assert_int_lt(after.heap_bytes,
                         before[i].heap_bytes + (_i == REAL ? 16 << 20 : 64 << 10));
        ck_assert_int_lt(after.resident_bytes, before[i].resident_bytes + (64 << 20));
    }
    ck_assert_uint_le(fleet_trainer_spy()->card_bytes, card_bytes + (32 << 20));
}
END_TEST

START_TEST(a_release_at_either_end_frees_the_rings_and_keeps_the_communicator) {
    fleet_open(_i, "digest=false chunk_size=16MiB", 2);
    child_process *ends[] = {fixture.engines[0], fixture.trainer};
    usage before = fleet_usage_of(ends[0]);
    for (int64_t version = 0; version < 4; version++) {
        child_process *end = ends[version % 2];
        fleet_sync(version);
        int64_t in_use = fleet_usage_of(end).gpu_objects;
        fixture_do(end, child_process_release);
        ck_assert_int_lt(fleet_usage_of(end).gpu_objects, in_use);
        ck_assert(_i == REAL || nccl_spy_of(end)->card_bytes < 16 << 20);
    }
    fleet_sync(4);
    ck_assert_int_eq(fleet_trainer_spy()->opens, 1);

    /* What was kept goes with the producer. */
    fixture_do(fixture.trainer, child_process_close_handle);
    fixture_do(ends[0], engine_connect);
    fixture_do(ends[0], child_process_release);
    for (int64_t start = clock_now(); fleet_usage_of(ends[0]).gpu_objects > before.gpu_objects;
         clock_sleep(10 * MILLISECOND)) {
        ck_assert_int_lt(clock_now() - start, 30 * SECOND);
    }
}
END_TEST

void add_tests(Suite *suite) {
    const variant both = FAKE_THAT_SEES_DEATHS;
    fleet_add_test(suite, "ways",
                   every_way_in_reaches_every_way_out_by_broadcast_on_one_communicator, FAKE, true);
    fleet_add_test(suite, "members", engines_come_and_go_between_updates, FAKE, true);
    fleet_add_test(suite, "flat", twenty_rebuilds_leave_memory_descriptors_and_threads_flat, FAKE,
                   true);
    fleet_add_test(suite, "release",
                   a_release_at_either_end_frees_the_rings_and_keeps_the_communicator, both, true);
}
