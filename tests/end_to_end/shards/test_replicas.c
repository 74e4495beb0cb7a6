/* The ranks of a replica serve a new version together, or not at all. A loop index is the number of
 * the trainer's ranks. */
#include <signal.h>
#include <stdio.h>

#include "tests/end_to_end/shards/halt.h"

static child_process *open_rank(const char *replica, size_t rank) {
    char settings[64];
    snprintf(settings, sizeof settings, "replica=%s rank=%zu world_size=2", replica, rank);
    return sharded_job_engine(rank, 2, settings);
}

/* Gives the replica's second rank. */
static child_process *open_and_sync(int ranks, const char *more) {
    sharded_job_open(HOST_TO_HOST, (size_t)ranks, more);
    open_rank("a", 0);
    child_process *second = open_rank("a", 1);
    sharded_job_sync(1);
    return second;
}

static void expect_no_commit(wsync_status status, const char *text) {
    sharded_job_expect(status, text);
    sharded_job_expect_one_report();
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 0);
}

static wsync_status engine_refuse(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    wsync_update_abort(self->own.update, "not now");
    return WSYNC_OK;
}

static wsync_status engine_abort(child_process *self, wsync_error *error) {
    (void)error;
    wsync_update_abort(self->own.update, "finalizing failed");
    return WSYNC_OK;
}

START_TEST(a_rank_that_refuses_leaves_the_replica_its_old_version) {
    child_process *second = open_and_sync(_i, "consumers=2");
    halt_start_update(2, second, engine_refuse);
    fixture_expect(second, WSYNC_OK, "");
    fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED,
                   "rank 1 of replica a (engine-2) failed: not now");
    expect_no_commit(WSYNC_ERR_PEER, "not now");
    halt_expect_to_hold(fixture.engines[0], 1);
    halt_expect_to_hold(second, 1);
    sharded_job_sync(3);
}
END_TEST

START_TEST(a_rank_that_is_absent_leaves_the_replica_its_old_version) {
    child_process *second = open_and_sync(_i, "accept_timeout=2");
    halt_start_update(2, second, NULL);
    fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED, "rank 1 of replica a did not accept");
    expect_no_commit(WSYNC_ERR_TIMEOUT, "rank 1 of replica a did not accept");
    fixture_do(second, engine_await_withdrawal);
    halt_expect_to_hold(fixture.engines[0], 1);
    halt_expect_to_hold(second, 1);
    sharded_job_sync(3);
}
END_TEST

START_TEST(a_rank_that_is_killed_leaves_the_other_dirty_until_it_is_replaced) {
    child_process *second = open_and_sync(_i, "consumers=2");
    halt_start_update(2, second, engine_apply_uncommitted);
    fixture_expect(second, WSYNC_OK, "");
    fixture_signal(second, SIGKILL);
    fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED, "rank 1 of replica a (engine-2) failed");
    ck_assert_int_eq(fixture.engines[0]->seen.state, WSYNC_DIRTY);
    expect_no_commit(WSYNC_ERR_PEER, "died or lost its connection");
    open_rank("a", 1);
    sharded_job_sync(3);
}
END_TEST

START_TEST(a_slow_rank_is_waited_for_and_then_both_serve) {
    child_process *second = open_and_sync(_i, "consumers=2");
    halt_start_update(2, second, engine_apply_uncommitted);
    fixture_expect(second, WSYNC_OK, "");
    clock_sleep(300 * MILLISECOND);
    ck_assert_msg(sem_trywait(&fixture.engines[0]->ended) != 0, "the first rank did not wait");
    fixture_do(second, engine_commit);
    fixture_expect_ready(fixture.engines[0], 2);
    halt_expect_to_hold(second, 2);
    sharded_job_expect(WSYNC_OK, "");
}
END_TEST

START_TEST(a_rank_that_is_too_slow_leaves_both_dirty) {
    child_process *second = open_and_sync(_i, "consumers=2 timeout=1 accept_timeout=60");
    halt_start_update(2, second, engine_apply_uncommitted);
    fixture_expect(second, WSYNC_OK, "");
    fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED, "made no progress for 1 s");
    ck_assert_int_ne(fixture_wait(fixture.trainer), WSYNC_OK);
    for (size_t rank = 1; rank < trainers.count; rank++) {
        fixture_expect(trainers.ranks[rank], fixture.trainer->seen.error.status,
                       "0 of 2 consumers");
    }
    fixture_post(second, engine_commit);
    fixture_expect(second, WSYNC_ERR_ABORTED, "went on without this consumer");
    ck_assert(fixture.engines[0]->seen.state == WSYNC_DIRTY && second->seen.state == WSYNC_DIRTY);
    sharded_job_sync(3);
}
END_TEST

START_TEST(of_two_that_claim_one_rank_the_later_is_refused) {
    sharded_job_open(HOST_TO_HOST, (size_t)_i, "consumers=2");
    child_process *twins[] = {open_rank("a", 0), open_rank("a", 0)};
    child_process *second = open_rank("a", 1);
    fixture_do(second, engine_connect);
    halt_start_update(1, second, NULL);
    size_t refused = 0;
    while (sem_trywait(&twins[refused]->ended) != 0) {
        clock_sleep(MILLISECOND);
        refused = 1 - refused;
    }
    assert_contains(twins[refused]->seen.error.message, "each replica needs a name of its own");
    ck_assert_int_eq(twins[refused]->seen.state, WSYNC_EMPTY);
    fixture_post(second, engine_receive);
    fixture_expect_ready(second, 1);
    fixture_expect_ready(twins[1 - refused], 1);
    sharded_job_expect(WSYNC_OK, "");
}
END_TEST

START_TEST(one_replica_commits_although_another_fails) {
    sharded_job_open(HOST_TO_HOST, (size_t)_i, "consumers=2 accept_grace=60");
    for (size_t i = 0; i < 4; i++) {
        fixture_post(open_rank(i < 2 ? "a" : "b", i % 2), engine_connect);
    }
    for (size_t i = 0; i < 4; i++) {
        fixture_expect(fixture.engines[i], WSYNC_OK, "");
    }
    child_process *failing = fixture.engines[3];
    halt_start_update(1, failing, engine_apply_uncommitted);
    fixture_expect(failing, WSYNC_OK, "");
    fixture_expect_ready(fixture.engines[0], 1);
    fixture_expect_ready(fixture.engines[1], 1);
    fixture_do(failing, engine_abort);
    fixture_expect(fixture.engines[2], WSYNC_ERR_ABORTED, "finalizing failed");
    ck_assert(fixture.engines[2]->seen.state == WSYNC_DIRTY && failing->seen.state == WSYNC_DIRTY);
    sharded_job_expect(WSYNC_OK, "");
    sharded_job_expect_one_report();
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 2);
    sharded_job_sync(2);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = sharded_job_case(suite, "cpu");
    tcase_add_loop_test(tests, a_rank_that_refuses_leaves_the_replica_its_old_version, 1, 3);
    tcase_add_loop_test(tests, a_rank_that_is_absent_leaves_the_replica_its_old_version, 2, 3);
    tcase_add_loop_test(tests, a_rank_that_is_killed_leaves_the_other_dirty_until_it_is_replaced, 1,
                        3);
    tcase_add_loop_test(tests, a_slow_rank_is_waited_for_and_then_both_serve, 1, 3);
    tcase_add_loop_test(tests, a_rank_that_is_too_slow_leaves_both_dirty, 2, 3);
    tcase_add_loop_test(tests, of_two_that_claim_one_rank_the_later_is_refused, 1, 3);
    tcase_add_loop_test(tests, one_replica_commits_although_another_fails, 1, 3);
}
