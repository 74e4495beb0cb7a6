/* The nccl transport between several producer ranks and consumers that want different bytes. */
#include <signal.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "tests/end_to_end/nccl/fleet.h"

static child_process *add_engine_for(catalog *wanted) {
    return fleet_open_engine_for(fixture_cast_engine(""), wanted);
}

START_TEST(engines_that_want_different_bytes_are_each_sent_their_own) {
    fleet_open(_i, "digest=false", 0);
    child_process *victim = add_engine_for(fixture.items);
    add_engine_for(fleet_part_of_model(0, fixture.items->count, 90));
    add_engine_for(fleet_part_of_model(1, 5, INT64_MAX));
    fleet_sync_thrice();
    uint64_t wanted = 0;
    for (size_t i = 0; i < fixture.engine_count; i++) {
        wanted += catalog_bytes(fixture.engines[i]->script.items);
    }
    ck_assert_uint_eq(fixture.trainer->seen.report.wire_bytes, wanted);
    ck_assert_int_eq(fleet_trainer_spy()->broadcasts, 0);
    ck_assert_int_eq(fleet_trainer_spy()->opens, 1);
    fleet_start_and_hold(2, victim);
    fixture_signal(victim, SIGKILL);
    fleet_expect_commits(2, NULL);
    fleet_sync_thrice();
}
END_TEST

START_TEST(pipeline_stages_each_have_a_communicator_and_all_survive_a_death) {
    fleet_open_fixture(_i);
    catalog_add_vector(fixture.items, WSYNC_INT64, _i == REAL ? 10 << 20 : 5000);
    fleet_open_ranks(3, _i == REAL ? "transport=nccl chunk_size=16MiB" : "transport=nccl", "");
    child_process *victim = add_engine_for(fixture.items);
    add_engine_for(fixture.items);
    fleet_sync_thrice();
    ck_assert_int_eq(nccl_spy_of(fleet_rank(2))->sends, 0);

    /* It wants nothing of rank 0, and other bytes than the rest of rank 2. */
    add_engine_for(fleet_part_of_model(2, 6, INT64_MAX));
    fleet_sync_thrice();
    for (int rank = 0; rank < 3; rank++) {
        ck_assert_int_eq(nccl_spy_of(fleet_rank(rank))->opens, rank == 0 ? 1 : 2);
    }
    ck_assert_int_gt(nccl_spy_of(fleet_rank(2))->sends, 0);

    fleet_post_to_followers(7);
    fleet_start_and_hold(7, victim);
    fixture_signal(victim, SIGKILL);
    fleet_expect_commits(7, NULL);
    fleet_expect_followers();
    fleet_sync_thrice();
}
END_TEST

/* Each rank's share is a few chunks, which are larger than NCCL's buffers. */
static void open_with_one_queue(bool is_real, int ranks, const char *more) {
    const char *one_queue = "CUDA_DEVICE_MAX_CONNECTIONS=1";
    fleet_open_fixture(is_real ? REAL : FAKE);
    fixture.items->count = 0;
    fixture.items->is_unordered = true;
    for (int rank = 0; rank < ranks; rank++) {
        catalog_add_vector(fixture.items, WSYNC_INT64, is_real ? 5 << 19 : 9000);
    }
    char joined[128];
    snprintf(joined, sizeof joined, "transport=nccl chunk_size=%s %s", is_real ? "16MiB" : "16KiB",
             more);
    fleet_open_ranks(ranks, joined, one_queue);
    for (int i = 0; i < (is_real ? 2 : 3); i++) {
        child_process *engine = fixture_cast_engine("");
        fleet_set_variables(engine, one_queue);
        fixture_do(fleet_equip(engine, engine_open), engine_connect);
    }
}

/* An engine that loads reads one rank to its end while the
 * next one's ring is full, so an order by chunk and rank would wait for ever. */
static void sync_with_one_queue(bool is_real, int ranks) {
    open_with_one_queue(is_real, ranks, is_real ? "slots=1" : "slots=2");
    fleet_sync(1);
    fixture.engines[0]->script.out = OUT_LOAD_OWNED;
    fleet_sync(2);
    for (int rank = 0; rank < ranks; rank++) {
        ck_assert_int_eq(nccl_spy_of(fleet_rank(rank))->opens, 1);
        ck_assert_int_eq(nccl_spy_of(fleet_rank(rank))->sends, 0);
    }
}

/* In these two, the loop index is the number of ranks. */
START_TEST(engines_post_the_calls_of_many_ranks_in_one_order) {
    sync_with_one_queue(false, _i);
    fixture.engines[1]->script.out = OUT_NEXT_BATCH;
    for (int rank = 0; rank < _i; rank++) {
        fleet_rank(rank)->script.in = IN_ADD;
        fleet_rank(rank)->script.lists_ahead = true;
    }
    fleet_sync(3);

    /* From here on each engine is sent its own bytes. */
    add_engine_for(fleet_part_of_model(1, fixture.items->count, 7000));
    fleet_sync(4);
    ck_assert_int_gt(nccl_spy_of(fleet_rank(1))->sends, 0);
}
END_TEST

START_TEST(one_hardware_queue_serves_many_ranks) {
    sync_with_one_queue(true, _i);
}
END_TEST

/* Its open proposals hold back the other engines' calls, of every rank. */
START_TEST(an_engine_that_is_stopped_costs_the_others_only_the_wait) {
    open_with_one_queue(false, 3, "timeout=2");
    child_process *sleeper = fixture.engines[1];
    fleet_sync(1);
    fleet_post_to_followers(2);
    fleet_start_and_hold(2, sleeper);
    fixture_signal(sleeper, SIGSTOP);
    fleet_expect_commits(2, sleeper);
    fleet_expect_followers();
    fixture_signal(sleeper, SIGKILL);
    fleet_sync(3);
}
END_TEST

void add_tests(Suite *suite) {
    const variant both = FAKE_THAT_SEES_DEATHS;
    fleet_add_test(suite, "shards", engines_that_want_different_bytes_are_each_sent_their_own, both,
                   true);
    fleet_add_test(suite, "stages",
                   pipeline_stages_each_have_a_communicator_and_all_survive_a_death, both, true);
    tcase_add_loop_test(fleet_case(suite, "order", false),
                        engines_post_the_calls_of_many_ranks_in_one_order, 8, 9);
    tcase_add_loop_test(fleet_case(suite, "queue8", true), one_hardware_queue_serves_many_ranks, 8,
                        9);
    tcase_add_loop_test(fleet_case(suite, "queue16", true), one_hardware_queue_serves_many_ranks,
                        16, 17);
    fleet_add_test(suite, "stopped", an_engine_that_is_stopped_costs_the_others_only_the_wait, FAKE,
                   false);
}
