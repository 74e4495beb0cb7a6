/* The nccl transport under deaths, stops, stalls and errors. */
#include <signal.h>
#include <stdio.h>

#include "tests/end_to_end/nccl/fleet.h"

/* Without digests, so that nothing but the oracle can notice garbage. */
START_TEST(an_engine_killed_in_a_broadcast_costs_the_other_nothing_and_is_replaced) {
    fleet_open(_i, "digest=false", 2);
    fleet_sync(1);
    for (int64_t version = 2; version < 6; version += 2) {
        child_process *victim = fixture.engines[version == 2 ? 1 : 0];
        fleet_start_and_hold(version, victim);
        fixture_signal(victim, SIGKILL);
        fleet_expect_commits(version, NULL);
        fleet_expect_loss(victim, "died or lost its connection");
        fleet_add_engine("");
        fleet_sync(version + 1);
    }
    ck_assert_int_eq(fleet_trainer_spy()->opens, 5);
}
END_TEST

START_TEST(survivors_each_get_the_chunks_that_they_missed) {
    fleet_open(_i, "digest=false", 4);
    fleet_sync(1);
    child_process *victim = fixture.engines[1];
    fleet_start_and_hold(2, victim);
    fixture_signal(victim, SIGKILL);
    fleet_expect_commits(2, NULL);
    ck_assert_int_gt(fleet_trainer_spy()->sends, 0);
    fleet_sync_thrice();
    ck_assert_int_eq(fleet_trainer_spy()->opens, 2);
}
END_TEST

START_TEST(a_second_death_during_the_rebuild_leaves_the_last_engine_its_update) {
    fleet_open(_i, "digest=false", 3);
    fleet_sync(1);
    child_process *victims[] = {fixture.engines[0], fixture.engines[2]};
    nccl_spy_of(victims[1])->held_open = 2;
    fleet_start_and_hold(2, victims[0]);
    fixture_signal(victims[0], SIGKILL);
    nccl_spy_await_hold(victims[1]);
    fixture_signal(victims[1], SIGKILL);
    fleet_expect_commits(2, NULL);
    fleet_expect_loss(victims[0], "died or lost its connection");
    fleet_expect_loss(victims[1], "died or lost its connection");
    fleet_sync_thrice();
    ck_assert_int_eq(fleet_trainer_spy()->opens, 3);
}
END_TEST

/* The loop index chooses who dies, at which chunk, and the shape of the ring. */
START_TEST(a_death_at_any_chunk_and_rank_leaves_the_rest_exact) {
    char more[64];
    snprintf(more, sizeof more, "digest=false slots=%d", 1 + _i % 4);
    fleet_open(_i % 2, more, 3);
    child_process *victim = fixture.engines[_i % 3];
    fixture.trainer->script.in = (way_in)(_i / 3 % WAYS_IN);
    nccl_spy_of(victim)->held_call = 1 + _i;
    fixture_start_update(1);
    nccl_spy_await_hold(victim);
    fixture_signal(victim, SIGKILL);
    fleet_expect_commits(1, NULL);
    fleet_sync_thrice();
}
END_TEST

START_TEST(a_stopped_engine_is_dropped_and_rejoins_when_it_wakes) {
    fleet_open(_i, "digest=false timeout=3", 0);
    child_process *sleeper = fleet_add_engine("timeout=3 accept_timeout=60");
    fleet_add_engine("timeout=3 accept_timeout=60");
    fleet_sync(1);
    fleet_start_and_hold(2, sleeper);
    fixture_signal(sleeper, SIGSTOP);
    fleet_expect_commits(2, sleeper);
    fleet_expect_loss(sleeper, "for 3 s");
    nccl_spy_of(sleeper)->held_call = 0;
    fixture_signal(sleeper, SIGCONT);
    ck_assert_int_ne(fixture_wait(sleeper), WSYNC_OK);
    ck_assert_int_eq(sleeper->seen.state, WSYNC_DIRTY);
    fixture_do(sleeper, engine_connect);
    fleet_sync_thrice();
}
END_TEST

START_TEST(engines_outlive_a_killed_trainer_and_join_its_successor) {
    fleet_open(_i, "", 2);
    fleet_sync(1);
    fleet_start_and_hold(2, fixture.trainer);
    fixture_signal(fixture.trainer, SIGKILL);
    for (size_t i = 0; i < 2; i++) {
        fixture_expect(fixture.engines[i], WSYNC_ERR_PEER, fixture.endpoint);
        ck_assert_int_eq(fixture.engines[i]->seen.state, WSYNC_DIRTY);
    }
    fleet_equip(fixture_cast_trainer("transport=nccl consumers=2 chunk_size=16MiB"), trainer_open);
    fleet_sync_thrice();
}
END_TEST

START_TEST(a_passing_error_is_retried_and_a_lasting_one_costs_only_its_engine) {
    fleet_open(_i, "digest=false", 2);
    child_process *ends[] = {fixture.trainer, fixture.engines[0]};
    for (int i = 0; i < 2; i++) {
        nccl_spy *spy = nccl_spy_of(ends[i]);
        spy->failing_call = spy->calls + 5;
        spy->failures = 1;
        fleet_sync(1 + i);
        ck_assert_int_eq(fleet_trainer_spy()->opens, 2 + i);
    }
    nccl_spy_of(ends[1])->failures = 1000;
    fixture_start_update(3);
    fixture_expect(ends[1], WSYNC_ERR_ABORTED, "the cable is loose");
    fleet_expect_commits(3, ends[1]);
    fleet_expect_loss(ends[1], "the cable is loose");
}
END_TEST

START_TEST(a_stall_with_everyone_alive_is_an_error_and_the_next_update_works) {
    fleet_open(_i, "timeout=1", 2);
    nccl_spy *spy = nccl_spy_of(fixture.engines[0]);
    const char *reasons[] = {"NCCL did not connect the ranks", "NCCL moved nothing"};
    for (int i = 0; i < 2; i++) {
        *(i == 0 ? &spy->held_open : &spy->held_call) = i == 0 ? 1 : spy->calls + 2;
        fixture_start_update(1);
        fixture_expect(fixture.trainer, WSYNC_ERR_TIMEOUT, reasons[i]);
        spy->held_open = spy->held_call = 0;
        fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED, reasons[i]);
        fixture_expect(fixture.engines[1], WSYNC_ERR_ABORTED, reasons[i]);
        fleet_sync_thrice();
    }
}
END_TEST

static wsync_status damage_ring(child_process *self, wsync_error *error) {
    return usage_damage_ring(self->script.device, error);
}

START_TEST(wrong_bytes_are_caught_even_with_digests_turned_off) {
    fleet_open(_i, "digest=false", 0);
    child_process *engine = fleet_add_engine("digest=false");
    fixture_set_version(1);
    fixture_post(engine, engine_receive);
    fixture_do(fixture.trainer, trainer_begin);
    fixture_do(fixture.trainer, trainer_add_next);
    fixture_do(fixture.trainer, child_process_finish_stream);
    fixture_do(fixture.trainer, damage_ring);
    fixture_post(fixture.trainer, trainer_finish);
    fixture_expect(engine, WSYNC_ERR_CORRUPT, "embed");
    fixture_expect(fixture.trainer, WSYNC_ERR_CORRUPT, "embed");
}
END_TEST

START_TEST(an_engine_gives_up_on_a_stopped_trainer) {
    fleet_open(_i, "", 0);
    child_process *engine = fleet_add_engine("timeout=1 accept_timeout=60");
    fleet_sync(1);
    fleet_start_and_hold(2, fixture.trainer);
    fixture_signal(fixture.trainer, SIGSTOP);
    fixture_expect(engine, WSYNC_ERR_TIMEOUT, fixture.endpoint);
    fixture_signal(fixture.trainer, SIGKILL);
    fixture_do(engine, child_process_close);
}
END_TEST

void add_tests(Suite *suite) {
    const variant both = FAKE_THAT_SEES_DEATHS;
    fleet_add_test(suite, "killed",
                   an_engine_killed_in_a_broadcast_costs_the_other_nothing_and_is_replaced, both,
                   true);
    fleet_add_test(suite, "missed", survivors_each_get_the_chunks_that_they_missed, both, true);
    fleet_add_test(suite, "rebuild",
                   a_second_death_during_the_rebuild_leaves_the_last_engine_its_update, both, true);
    tcase_add_loop_test(fixture_case(suite, "anywhere"),
                        a_death_at_any_chunk_and_rank_leaves_the_rest_exact, 0, 10);
    fleet_add_test(suite, "stopped", a_stopped_engine_is_dropped_and_rejoins_when_it_wakes, FAKE,
                   true);
    fleet_add_test(suite, "trainer", engines_outlive_a_killed_trainer_and_join_its_successor, both,
                   true);
    fleet_add_test(suite, "errors",
                   a_passing_error_is_retried_and_a_lasting_one_costs_only_its_engine, FAKE, false);
    fleet_add_test(suite, "stall",
                   a_stall_with_everyone_alive_is_an_error_and_the_next_update_works, FAKE, false);
    fleet_add_test(suite, "digests", wrong_bytes_are_caught_even_with_digests_turned_off, FAKE,
                   false);
    fleet_add_test(suite, "wait_limit", an_engine_gives_up_on_a_stopped_trainer, FAKE, false);
}
