/* Ranks and engines that die, stop or are busy. Nobody hangs, and nobody claims what it lacks. */
#include <signal.h>

#include "tests/shards/halt.h"

/* A loop index is one of these. */
static const struct {
    path taken;
    size_t victim;
} scenes[] = {{HOST_TO_HOST, 1}, {HOST_TO_HOST, 0}, {HOST_BY_TCP, 2}, {GPU_DIRECT, 1}};

#define HASTY "timeout=1 accept_timeout=60"

static actor *open_and_sync(int index, const char *more) {
    troupe_open(scenes[index].taken, 3, more);
    actor *engine = troupe_engine(0, 2, more);
    troupe_sync(1);
    return engine;
}

static actor *victim_of(int index) {
    return trainers.ranks[scenes[index].victim];
}

static void expect_failure(actor *awaited) {
    ck_assert_msg(stage_wait(awaited) != WSYNC_OK, "%s did not fail", awaited->name);
}

static void expect_the_other_ranks_to_fail(int index) {
    char name[] = {'r', 'a', 'n', 'k', ' ', (char)('0' + scenes[index].victim), '\0'};
    for (size_t rank = 0; rank < trainers.count; rank++) {
        if (rank != scenes[index].victim) {
            expect_failure(trainers.ranks[rank]);
            assert_contains(trainers.ranks[rank]->seen.error.message, name);
        }
    }
}

static void restart_and_sync(int index) {
    stage_do(troupe_recast_rank(scenes[index].victim), trainer_open);
    troupe_sync(3);
    troupe_sync(4);
}

START_TEST(a_rank_that_is_killed_between_updates_is_waited_for_and_rejoins) {
    open_and_sync(_i, "");
    stage_signal(victim_of(_i), SIGKILL);
    troupe_start_update(2);
    actor *successor = troupe_recast_rank(scenes[_i].victim);
    stage_do(successor, trainer_open);
    stage_do(successor, trainer_publish);
    stage_expect_ready(scene.engines[0], 2);
    for (size_t rank = 0; rank < trainers.count; rank++) {
        if (trainers.ranks[rank] != successor) {
            stage_expect(trainers.ranks[rank], WSYNC_OK, "");
        }
    }
    troupe_expect_one_report();
}
END_TEST

START_TEST(a_rank_that_is_stopped_between_updates_is_named_and_rejoins) {
    actor *engine = open_and_sync(_i, HASTY);
    stage_signal(victim_of(_i), SIGSTOP);
    troupe_set_version(2);
    for (size_t rank = 0; rank < trainers.count; rank++) {
        if (rank != scenes[_i].victim) {
            stage_post(trainers.ranks[rank], trainer_publish);
        }
    }
    expect_the_other_ranks_to_fail(_i);
    halt_expect_to_hold(engine, 1);
    stage_signal(victim_of(_i), SIGCONT);
    troupe_sync(3);
}
END_TEST

static void signal_during_sending(int index, actor *engine, int number) {
    halt_start_update(2, engine, engine_load_after_stopping);
    halt_await(engine);
    stage_signal(victim_of(index), number);
    stage_signal(engine, SIGCONT);
    expect_failure(engine);
    ck_assert(engine->seen.state == WSYNC_DIRTY ||
              (engine->seen.state == WSYNC_READY && engine->seen.held == 1));
    expect_the_other_ranks_to_fail(index);
}

START_TEST(a_rank_that_is_killed_while_it_sends_fails_the_update_and_rejoins) {
    signal_during_sending(_i, open_and_sync(_i, ""), SIGKILL);
    restart_and_sync(_i);
}
END_TEST

START_TEST(a_rank_that_is_stopped_while_it_sends_fails_the_update_and_rejoins) {
    signal_during_sending(_i, open_and_sync(_i, HASTY), SIGSTOP);
    stage_signal(victim_of(_i), SIGCONT);
    expect_failure(victim_of(_i));
    troupe_sync(3);
}
END_TEST

START_TEST(a_rank_that_is_killed_after_it_has_sent_withdraws_the_commit) {
    actor *engine = open_and_sync(_i, "");
    halt_start_update(2, engine, engine_apply_uncommitted);
    stage_expect(engine, WSYNC_OK, "");
    stage_signal(victim_of(_i), SIGKILL);
    expect_the_other_ranks_to_fail(_i);
    stage_post(engine, engine_commit);
    expect_failure(engine);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    restart_and_sync(_i);
}
END_TEST

START_TEST(a_rank_that_is_stopped_after_it_has_sent_leaves_the_engine_a_whole_version) {
    actor *engine = open_and_sync(_i, HASTY);
    halt_start_update(2, engine, engine_apply_uncommitted);
    stage_expect(engine, WSYNC_OK, "");
    stage_signal(victim_of(_i), SIGSTOP);
    stage_do(engine, engine_commit);
    halt_expect_to_hold(engine, 2);
    expect_the_other_ranks_to_fail(_i);
    stage_signal(victim_of(_i), SIGCONT);
    expect_failure(victim_of(_i));
    troupe_sync(3);
}
END_TEST

/* The first two want whole tensors, and so share every ring with the third's load. */
static actor *open_three_engines(int index, const char *more) {
    troupe_open(scenes[index].taken, 3, more);
    for (size_t i = 0; i < 3; i++) {
        stage_post(troupe_engine(0, 1, ""), engine_connect);
    }
    for (size_t i = 0; i < 3; i++) {
        stage_expect(scene.engines[i], WSYNC_OK, "");
    }
    troupe_sync(1);
    return scene.engines[2];
}

static void expect_two_to_commit(const actor *third, wsync_outcome outcome, const char *reason) {
    stage_expect_ready(scene.engines[0], 2);
    stage_expect_ready(scene.engines[1], 2);
    troupe_expect(WSYNC_OK, "");
    troupe_expect_one_report();
    ck_assert_uint_eq(scene.trainer->seen.report.committed, 2);
    ck_assert_int_eq(stage_entry(third)->outcome, outcome);
    assert_contains(stage_entry(third)->reason, reason);
}

START_TEST(a_killed_engine_is_named_and_the_others_commit) {
    actor *victim = open_three_engines(_i, "consumers=2 accept_grace=60");
    halt_start_update(2, victim, engine_load_after_stopping);
    halt_await(victim);
    stage_signal(victim, SIGKILL);
    expect_two_to_commit(victim, WSYNC_FAILED, "died or lost its connection");
    troupe_sync(3);
}
END_TEST

START_TEST(a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes) {
    actor *sleeper = open_three_engines(_i, "consumers=2 accept_grace=60 " HASTY);
    halt_start_update(2, sleeper, engine_load_after_stopping);
    halt_await(sleeper);
    expect_two_to_commit(sleeper, WSYNC_FAILED, "for 1 s during the transfer");
    stage_signal(sleeper, SIGCONT);
    expect_failure(sleeper);
    ck_assert(sleeper->seen.state == WSYNC_DIRTY || sleeper->seen.held == 1);
    stage_do(sleeper, engine_connect);
    troupe_sync(3);
}
END_TEST

START_TEST(a_busy_engine_keeps_its_version_and_takes_the_next) {
    actor *busy = open_three_engines(_i, "consumers=2 accept_grace=700ms");
    halt_start_update(2, busy, NULL);
    expect_two_to_commit(busy, WSYNC_BUSY, "busy");
    stage_do(busy, engine_await_withdrawal);
    halt_expect_to_hold(busy, 1);
    troupe_sync(3);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *ranks = troupe_case(suite, "ranks");
    tcase_add_loop_test(ranks, a_rank_that_is_killed_between_updates_is_waited_for_and_rejoins, 0,
                        4);
    tcase_add_loop_test(ranks, a_rank_that_is_stopped_between_updates_is_named_and_rejoins, 0, 2);
    tcase_add_loop_test(ranks, a_rank_that_is_killed_while_it_sends_fails_the_update_and_rejoins, 0,
                        4);
    tcase_add_loop_test(ranks, a_rank_that_is_stopped_while_it_sends_fails_the_update_and_rejoins,
                        1, 3);
    tcase_add_loop_test(ranks, a_rank_that_is_killed_after_it_has_sent_withdraws_the_commit, 0, 4);
    tcase_add_test(ranks,
                   a_rank_that_is_stopped_after_it_has_sent_leaves_the_engine_a_whole_version);
    TCase *engines = troupe_case(suite, "engines");
    tcase_add_loop_test(engines, a_killed_engine_is_named_and_the_others_commit, 1, 4);
    tcase_add_loop_test(engines, a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes, 1, 3);
    tcase_add_test(engines, a_busy_engine_keeps_its_version_and_takes_the_next);
}
