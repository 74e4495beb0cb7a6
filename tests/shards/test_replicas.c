/* The ranks of a replica serve a new version together, or not at all. A loop index is the number of
 * the trainer's ranks. */
#include <signal.h>
#include <stdio.h>

#include "tests/shards/halt.h"

static actor *open_rank(const char *replica, size_t rank) {
    char settings[64];
    snprintf(settings, sizeof settings, "replica=%s rank=%zu world_size=2", replica, rank);
    return troupe_engine(rank, 2, settings);
}

/* Gives the replica's second rank. */
static actor *open_and_sync(int ranks, const char *more) {
    troupe_open(HOST_TO_HOST, (size_t)ranks, more);
    open_rank("a", 0);
    actor *second = open_rank("a", 1);
    troupe_sync(1);
    return second;
}

static void expect_no_commit(wsync_status status, const char *text) {
    troupe_expect(status, text);
    troupe_expect_one_report();
    ck_assert_uint_eq(scene.trainer->seen.report.committed, 0);
}

static wsync_status engine_refuse(actor *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    wsync_update_abort(self->own.update, "not now");
    return WSYNC_OK;
}

static wsync_status engine_abort(actor *self, wsync_error *error) {
    (void)error;
    wsync_update_abort(self->own.update, "finalizing failed");
    return WSYNC_OK;
}

START_TEST(a_rank_that_refuses_leaves_the_replica_its_old_version) {
    actor *second = open_and_sync(_i, "consumers=2");
    halt_start_update(2, second, engine_refuse);
    stage_expect(second, WSYNC_OK, "");
    stage_expect(scene.engines[0], WSYNC_ERR_ABORTED,
                 "rank 1 of replica a (engine-2) failed: not now");
    expect_no_commit(WSYNC_ERR_PEER, "not now");
    halt_expect_to_hold(scene.engines[0], 1);
    halt_expect_to_hold(second, 1);
    troupe_sync(3);
}
END_TEST

START_TEST(a_rank_that_is_absent_leaves_the_replica_its_old_version) {
    actor *second = open_and_sync(_i, "accept_timeout=2");
    halt_start_update(2, second, NULL);
    stage_expect(scene.engines[0], WSYNC_ERR_ABORTED, "rank 1 of replica a did not accept");
    expect_no_commit(WSYNC_ERR_TIMEOUT, "rank 1 of replica a did not accept");
    stage_do(second, engine_await_withdrawal);
    halt_expect_to_hold(scene.engines[0], 1);
    halt_expect_to_hold(second, 1);
    troupe_sync(3);
}
END_TEST

START_TEST(a_rank_that_is_killed_leaves_the_other_dirty_until_it_is_replaced) {
    actor *second = open_and_sync(_i, "consumers=2");
    halt_start_update(2, second, engine_apply_uncommitted);
    stage_expect(second, WSYNC_OK, "");
    stage_signal(second, SIGKILL);
    stage_expect(scene.engines[0], WSYNC_ERR_ABORTED, "rank 1 of replica a (engine-2) failed");
    ck_assert_int_eq(scene.engines[0]->seen.state, WSYNC_DIRTY);
    expect_no_commit(WSYNC_ERR_PEER, "died or lost its connection");
    open_rank("a", 1);
    troupe_sync(3);
}
END_TEST

START_TEST(a_slow_rank_is_waited_for_and_then_both_serve) {
    actor *second = open_and_sync(_i, "consumers=2");
    halt_start_update(2, second, engine_apply_uncommitted);
    stage_expect(second, WSYNC_OK, "");
    clock_sleep(300 * MILLISECOND);
    ck_assert_msg(sem_trywait(&scene.engines[0]->ended) != 0, "the first rank did not wait");
    stage_do(second, engine_commit);
    stage_expect_ready(scene.engines[0], 2);
    halt_expect_to_hold(second, 2);
    troupe_expect(WSYNC_OK, "");
}
END_TEST

START_TEST(a_rank_that_is_too_slow_leaves_both_dirty) {
    actor *second = open_and_sync(_i, "consumers=2 timeout=1 accept_timeout=60");
    halt_start_update(2, second, engine_apply_uncommitted);
    stage_expect(second, WSYNC_OK, "");
    stage_expect(scene.engines[0], WSYNC_ERR_ABORTED, "made no progress for 1 s");
    ck_assert_int_ne(stage_wait(scene.trainer), WSYNC_OK);
    for (size_t rank = 1; rank < trainers.count; rank++) {
        stage_expect(trainers.ranks[rank], scene.trainer->seen.error.status, "0 of 2 consumers");
    }
    stage_post(second, engine_commit);
    stage_expect(second, WSYNC_ERR_ABORTED, "went on without this consumer");
    ck_assert(scene.engines[0]->seen.state == WSYNC_DIRTY && second->seen.state == WSYNC_DIRTY);
    troupe_sync(3);
}
END_TEST

START_TEST(of_two_that_claim_one_rank_the_later_is_refused) {
    troupe_open(HOST_TO_HOST, (size_t)_i, "consumers=2");
    actor *twins[] = {open_rank("a", 0), open_rank("a", 0)};
    actor *second = open_rank("a", 1);
    stage_do(second, engine_connect);
    halt_start_update(1, second, NULL);
    size_t refused = 0;
    while (sem_trywait(&twins[refused]->ended) != 0) {
        clock_sleep(MILLISECOND);
        refused = 1 - refused;
    }
    assert_contains(twins[refused]->seen.error.message, "each replica needs a name of its own");
    ck_assert_int_eq(twins[refused]->seen.state, WSYNC_EMPTY);
    stage_post(second, engine_receive);
    stage_expect_ready(second, 1);
    stage_expect_ready(twins[1 - refused], 1);
    troupe_expect(WSYNC_OK, "");
}
END_TEST

START_TEST(one_replica_commits_although_another_fails) {
    troupe_open(HOST_TO_HOST, (size_t)_i, "consumers=2 accept_grace=60");
    for (size_t i = 0; i < 4; i++) {
        stage_post(open_rank(i < 2 ? "a" : "b", i % 2), engine_connect);
    }
    for (size_t i = 0; i < 4; i++) {
        stage_expect(scene.engines[i], WSYNC_OK, "");
    }
    actor *failing = scene.engines[3];
    halt_start_update(1, failing, engine_apply_uncommitted);
    stage_expect(failing, WSYNC_OK, "");
    stage_expect_ready(scene.engines[0], 1);
    stage_expect_ready(scene.engines[1], 1);
    stage_do(failing, engine_abort);
    stage_expect(scene.engines[2], WSYNC_ERR_ABORTED, "finalizing failed");
    ck_assert(scene.engines[2]->seen.state == WSYNC_DIRTY && failing->seen.state == WSYNC_DIRTY);
    troupe_expect(WSYNC_OK, "");
    troupe_expect_one_report();
    ck_assert_uint_eq(scene.trainer->seen.report.committed, 2);
    troupe_sync(2);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = troupe_case(suite, "cpu");
    tcase_add_loop_test(tests, a_rank_that_refuses_leaves_the_replica_its_old_version, 1, 3);
    tcase_add_loop_test(tests, a_rank_that_is_absent_leaves_the_replica_its_old_version, 2, 3);
    tcase_add_loop_test(tests, a_rank_that_is_killed_leaves_the_other_dirty_until_it_is_replaced, 1,
                        3);
    tcase_add_loop_test(tests, a_slow_rank_is_waited_for_and_then_both_serve, 1, 3);
    tcase_add_loop_test(tests, a_rank_that_is_too_slow_leaves_both_dirty, 2, 3);
    tcase_add_loop_test(tests, of_two_that_claim_one_rank_the_later_is_refused, 1, 3);
    tcase_add_loop_test(tests, one_replica_commits_although_another_fails, 1, 3);
}
