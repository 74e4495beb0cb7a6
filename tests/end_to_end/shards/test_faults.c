/* Ranks and engines that die, stop or are busy. Nobody hangs, and nobody claims what it lacks. */
#include <signal.h>

#include "tests/end_to_end/shards/halt.h"

/* A loop index is one of these. */
static const struct {
    path taken;
    size_t victim;
} cases_of_loss[] = {{HOST_TO_HOST, 1}, {HOST_TO_HOST, 0}, {HOST_BY_TCP, 2}, {GPU_DIRECT, 1}};

#define HASTY "timeout=1 accept_timeout=60"

static child_process *open_and_sync(int index, const char *more) {
    sharded_job_open(cases_of_loss[index].taken, 3, more);
    child_process *engine = sharded_job_engine(0, 2, more);
    sharded_job_sync(1);
    return engine;
}

static child_process *victim_of(int index) {
    return trainers.ranks[cases_of_loss[index].victim];
}

static void expect_failure(child_process *awaited) {
    ck_assert_msg(fixture_wait(awaited) != WSYNC_OK, "%s did not fail", awaited->name);
}

static void expect_the_other_ranks_to_fail(int index) {
    char name[] = {'r', 'a', 'n', 'k', ' ', (char)('0' + cases_of_loss[index].victim), '\0'};
    for (size_t rank = 0; rank < trainers.count; rank++) {
        if (rank != cases_of_loss[index].victim) {
            expect_failure(trainers.ranks[rank]);
            assert_contains(trainers.ranks[rank]->seen.error.message, name);
        }
    }
}

static void restart_and_sync(int index) {
    fixture_do(sharded_job_recast_rank(cases_of_loss[index].victim), trainer_open);
    sharded_job_sync(3);
    sharded_job_sync(4);
}

START_TEST(a_rank_that_is_killed_between_updates_is_waited_for_and_rejoins) {
    open_and_sync(_i, "");
    fixture_signal(victim_of(_i), SIGKILL);
    sharded_job_start_update(2);
    child_process *successor = sharded_job_recast_rank(cases_of_loss[_i].victim);
    fixture_do(successor, trainer_open);
    fixture_do(successor, trainer_publish);
    fixture_expect_ready(fixture.engines[0], 2);
    for (size_t rank = 0; rank < trainers.count; rank++) {
        if (trainers.ranks[rank] != successor) {
            fixture_expect(trainers.ranks[rank], WSYNC_OK, "");
        }
    }
    sharded_job_expect_one_report();
}
END_TEST

START_TEST(a_rank_that_is_stopped_between_updates_is_named_and_rejoins) {
    child_process *engine = open_and_sync(_i, HASTY);
    fixture_signal(victim_of(_i), SIGSTOP);
    sharded_job_set_version(2);
    for (size_t rank = 0; rank < trainers.count; rank++) {
        if (rank != cases_of_loss[_i].victim) {
            fixture_post(trainers.ranks[rank], trainer_publish);
        }
    }
    expect_the_other_ranks_to_fail(_i);
    halt_expect_to_hold(engine, 1);
    fixture_signal(victim_of(_i), SIGCONT);
    sharded_job_sync(3);
}
END_TEST

static void signal_during_sending(int index, child_process *engine, int number) {
    halt_start_update(2, engine, engine_load_after_stopping);
    halt_await(engine);
    fixture_signal(victim_of(index), number);
    fixture_signal(engine, SIGCONT);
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
    fixture_signal(victim_of(_i), SIGCONT);
    expect_failure(victim_of(_i));
    sharded_job_sync(3);
}
END_TEST

START_TEST(a_rank_that_is_killed_after_it_has_sent_withdraws_the_commit) {
    child_process *engine = open_and_sync(_i, "");
    halt_start_update(2, engine, engine_apply_uncommitted);
    fixture_expect(engine, WSYNC_OK, "");
    fixture_signal(victim_of(_i), SIGKILL);
    expect_the_other_ranks_to_fail(_i);
    fixture_post(engine, engine_commit);
    expect_failure(engine);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    restart_and_sync(_i);
}
END_TEST

START_TEST(a_rank_that_is_stopped_after_it_has_sent_leaves_the_engine_a_whole_version) {
    child_process *engine = open_and_sync(_i, HASTY);
    halt_start_update(2, engine, engine_apply_uncommitted);
    fixture_expect(engine, WSYNC_OK, "");
    fixture_signal(victim_of(_i), SIGSTOP);
    fixture_do(engine, engine_commit);
    halt_expect_to_hold(engine, 2);
    expect_the_other_ranks_to_fail(_i);
    fixture_signal(victim_of(_i), SIGCONT);
    expect_failure(victim_of(_i));
    sharded_job_sync(3);
}
END_TEST

/* The first two want whole tensors, and so share every ring with the third's load. */
static child_process *open_three_engines(int index, const char *more) {
    sharded_job_open(cases_of_loss[index].taken, 3, more);
    for (size_t i = 0; i < 3; i++) {
        fixture_post(sharded_job_engine(0, 1, ""), engine_connect);
    }
    for (size_t i = 0; i < 3; i++) {
        fixture_expect(fixture.engines[i], WSYNC_OK, "");
    }
    sharded_job_sync(1);
    return fixture.engines[2];
}

static void expect_two_to_commit(const child_process *third, wsync_outcome outcome,
                                 const char *reason) {
    fixture_expect_ready(fixture.engines[0], 2);
    fixture_expect_ready(fixture.engines[1], 2);
    sharded_job_expect(WSYNC_OK, "");
    sharded_job_expect_one_report();
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 2);
    ck_assert_int_eq(fixture_entry(third)->outcome, outcome);
    assert_contains(fixture_entry(third)->reason, reason);
}

START_TEST(a_killed_engine_is_named_and_the_others_commit) {
    child_process *victim = open_three_engines(_i, "consumers=2 accept_grace=60");
    halt_start_update(2, victim, engine_load_after_stopping);
    halt_await(victim);
    fixture_signal(victim, SIGKILL);
    expect_two_to_commit(victim, WSYNC_FAILED, "died or lost its connection");
    sharded_job_sync(3);
}
END_TEST

START_TEST(a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes) {
    child_process *sleeper = open_three_engines(_i, "consumers=2 accept_grace=60 " HASTY);
    halt_start_update(2, sleeper, engine_load_after_stopping);
    halt_await(sleeper);
    expect_two_to_commit(sleeper, WSYNC_FAILED, "for 1 s during the transfer");
    fixture_signal(sleeper, SIGCONT);
    expect_failure(sleeper);
    ck_assert(sleeper->seen.state == WSYNC_DIRTY || sleeper->seen.held == 1);
    fixture_do(sleeper, engine_connect);
    sharded_job_sync(3);
}
END_TEST

START_TEST(a_busy_engine_keeps_its_version_and_takes_the_next) {
    child_process *busy = open_three_engines(_i, "consumers=2 accept_grace=700ms");
    halt_start_update(2, busy, NULL);
    expect_two_to_commit(busy, WSYNC_BUSY, "busy");
    fixture_do(busy, engine_await_withdrawal);
    halt_expect_to_hold(busy, 1);
    sharded_job_sync(3);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *ranks = sharded_job_case(suite, "ranks");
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
    TCase *engines = sharded_job_case(suite, "engines");
    tcase_add_loop_test(engines, a_killed_engine_is_named_and_the_others_commit, 1, 4);
    tcase_add_loop_test(engines, a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes, 1, 3);
    tcase_add_test(engines, a_busy_engine_keeps_its_version_and_takes_the_next);
}
