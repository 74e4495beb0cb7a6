/* The ranks of a replica are offered a version at the same poll, and end in the same state. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/end_to_end/atomic/steps.h"
#include "tests/end_to_end/shards/sharded_job.h"

enum {
    RANKS = 3
};

static child_process *ranks[RANKS];
static char replica[64] = "gen";

static void start_rank(size_t rank, const char *more) {
    char settings[200];
    snprintf(settings, sizeof settings, "apply=atomic replica=%s rank=%zu world_size=%d %s",
             replica, rank, RANKS, more);
    child_process *cast = ranks[rank] = sharded_job_cast_engine(settings);
    shard_add_parts(cast->script.items, 1, rank, RANKS);
    fixture_do(cast, engine_open);
    fixture_do(cast, engine_bind);
}

static void open_replica(int index, const char *more) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    fixture_trainer("consumers=3");
    for (size_t rank = 0; rank < RANKS; rank++) {
        start_rank(rank, more);
    }
    fixture_sync(1);
}

static void post_to_all(child_process_step *step) {
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_post(fixture.engines[i], step);
    }
}

static void expect_of_all(wsync_status status, const char *text, wsync_state state) {
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_expect(fixture.engines[i], status, text);
        ck_assert_int_eq(fixture.engines[i]->seen.state, state);
    }
}

static void offer_to_all(int64_t version) {
    atomic_publish(version);
    post_to_all(engine_poll);
    expect_of_all(WSYNC_OK, "", WSYNC_READY);
}

START_TEST(each_rank_stages_only_its_shards_and_all_become_ready) {
    /* torchrun's variables would put the ranks elsewhere. */
    setenv("RANK", "7", 1);
    setenv("WORLD_SIZE", "9", 1);
    open_replica(_i, "");
    fixture_sync(2);
    fixture_sync(1);
    for (size_t rank = 0; rank < RANKS; rank++) {
        ck_assert_int_eq(fixture_entry(ranks[rank])->outcome, WSYNC_STAGED);
        ck_assert_uint_le(fixture_entry(ranks[rank])->bytes,
                          catalog_bytes(ranks[rank]->script.items));
    }
}
END_TEST

static int find_free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    ck_assert_int_eq(bind(probe, (struct sockaddr *)&address, size), 0);
    ck_assert_int_eq(getsockname(probe, (struct sockaddr *)&address, &size), 0);
    close(probe);
    return ntohs(address.sin_port);
}

START_TEST(a_replica_that_is_named_by_an_address_meets_there) {
    snprintf(replica, sizeof replica, "tcp://127.0.0.1:%d", find_free_port());
    open_replica(_i, "security=none");
    fixture_sync(2);
}
END_TEST

START_TEST(every_poll_gives_all_ranks_the_same_while_versions_keep_coming) {
    open_replica(_i, "");
    for (int64_t version = 2; version < 40; version++) {
        fixture.trainer->script.version = version;
        fixture_post(fixture.trainer, trainer_publish);
        for (size_t i = 0; i < RANKS; i++) {
            clock_sleep((version * 7 + (int64_t)i * 3) % 10 * 100 * MICROSECOND);
            fixture_post(ranks[(i + (size_t)version) % RANKS], engine_take_any);
        }
        expect_of_all(WSYNC_OK, "", WSYNC_READY);
        for (size_t rank = 1; rank < RANKS; rank++) {
            ck_assert_int_eq(ranks[rank]->seen.held, ranks[0]->seen.held);
        }
        fixture_expect(fixture.trainer, WSYNC_OK, "");
    }
    post_to_all(engine_take_any);
    expect_of_all(WSYNC_OK, "", WSYNC_READY);
    ck_assert_int_eq(ranks[0]->seen.held, 39);
}
END_TEST

static wsync_status note_state(child_process *self, wsync_error *error) {
    (void)error;
    self->seen.state = wsync_consumer_state(self->own.consumer, NULL);
    return WSYNC_OK;
}

START_TEST(no_rank_is_ready_while_a_late_one_serves_the_old_version) {
    open_replica(_i, "");
    offer_to_all(2);
    ranks[0]->script.when_observed = note_state;
    size_t observations = ranks[0]->seen.observations;
    fixture_post(ranks[0], engine_read);
    fixture_post(ranks[1], engine_read);
    while (ranks[0]->seen.observations < observations + 3) {
        clock_sleep(MILLISECOND);
    }
    ck_assert_int_eq(ranks[0]->seen.state, WSYNC_UPDATING);
    atomic_expect_holding(ranks[2], 1);
    fixture_post(ranks[2], engine_read);
    expect_of_all(WSYNC_OK, "", WSYNC_READY);
}
END_TEST

START_TEST(a_rank_that_is_too_late_leaves_all_dirty_until_the_next_version) {
    open_replica(_i, "timeout=1 accept_timeout=60");
    offer_to_all(2);
    fixture_post(ranks[0], engine_read);
    fixture_post(ranks[1], engine_read);
    for (size_t rank = 0; rank < RANKS; rank++) {
        if (rank == 2) {
            fixture_post(ranks[2], engine_read);
        }
        ck_assert_int_ne(fixture_wait(ranks[rank]), WSYNC_OK);
        assert_contains(ranks[rank]->seen.error.message, "rank 2");
        ck_assert_int_eq(ranks[rank]->seen.state, WSYNC_DIRTY);
    }
    fixture_sync(3);
}
END_TEST

START_TEST(one_rank_that_declines_makes_all_dirty_unless_none_has_written) {
    open_replica(_i, "");
    offer_to_all(2);
    post_to_all(engine_decline);
    expect_of_all(WSYNC_OK, "", WSYNC_READY);
    atomic_expect_holding(ranks[1], 1);
    offer_to_all(3);
    fixture_post(ranks[0], engine_read);
    fixture_post(ranks[1], engine_decline);
    fixture_post(ranks[2], engine_read);
    for (size_t rank = 0; rank < RANKS; rank++) {
        fixture_expect(ranks[rank], rank == 1 ? WSYNC_OK : WSYNC_ERR_PEER,
                       rank == 1 ? "" : "rank 1 of replica gen failed: the engine is draining");
        ck_assert_int_eq(ranks[rank]->seen.state, WSYNC_DIRTY);
    }
    fixture_sync(4);
}
END_TEST

START_TEST(a_rank_that_cannot_stage_fails_the_poll_of_all) {
    open_replica(_i, "");
    ranks[1]->script.items->count--;
    fixture_do(ranks[1], engine_remake_tensors);
    fixture_do(ranks[1], engine_bind);
    fixture_start_update(2);
    fixture_expect(ranks[1], WSYNC_ERR_MISMATCH, "no destination for head");
    for (size_t rank = 0; rank < RANKS; rank += 2) {
        fixture_expect(ranks[rank], WSYNC_ERR_PEER, "rank 1 of replica gen failed");
        atomic_expect_holding(ranks[rank], 1);
    }
    ck_assert_int_ne(fixture_wait(fixture.trainer), WSYNC_OK);
    ranks[1]->script.bind_flags = WSYNC_ALLOW_UNEXPECTED;
    fixture_do(ranks[1], engine_bind);
    fixture_sync(3);
}
END_TEST

/* The loop's index is the rank that is killed. */
START_TEST(a_killed_rank_is_named_and_its_replacement_rejoins) {
    open_replica(HOST_TO_HOST, "");
    fixture_signal(ranks[_i], SIGKILL);
    post_to_all(engine_find_nothing);
    expect_of_all(WSYNC_ERR_PEER, "has died", WSYNC_READY);
    start_rank((size_t)_i, "");
    fixture_sync(2);

    offer_to_all(3);
    fixture_signal(ranks[_i], SIGKILL);
    post_to_all(engine_read);
    expect_of_all(WSYNC_ERR_PEER, "has died", WSYNC_DIRTY);
    start_rank((size_t)_i, "");
    fixture_sync(4);
}
END_TEST

static wsync_status cancel_once(child_process *self, wsync_error *error) {
    self->script.when_observed = NULL;
    return child_process_cancel(self, error);
}

START_TEST(a_cancelled_poll_ends_that_of_all_ranks_and_the_next_works) {
    open_replica(_i, "");
    ranks[1]->script.when_observed = cancel_once;
    post_to_all(engine_poll);
    for (size_t rank = 0; rank < RANKS; rank++) {
        fixture_expect(ranks[rank], rank == 1 ? WSYNC_ERR_CANCELLED : WSYNC_ERR_PEER, "cancelled");
    }
    fixture_sync(2);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = fixture_case(suite, "cpu");
    tcase_add_loop_test(tests, each_rank_stages_only_its_shards_and_all_become_ready, 0,
                        GPU_BY_SHM);
    tcase_add_test(tests, a_replica_that_is_named_by_an_address_meets_there);
    tcase_add_test(tests, every_poll_gives_all_ranks_the_same_while_versions_keep_coming);
    tcase_add_test(tests, no_rank_is_ready_while_a_late_one_serves_the_old_version);
    tcase_add_test(tests, a_rank_that_is_too_late_leaves_all_dirty_until_the_next_version);
    tcase_add_test(tests, one_rank_that_declines_makes_all_dirty_unless_none_has_written);
    tcase_add_test(tests, a_rank_that_cannot_stage_fails_the_poll_of_all);
    tcase_add_loop_test(tests, a_killed_rank_is_named_and_its_replacement_rejoins, 0, 2);
    tcase_add_test(tests, a_cancelled_poll_ends_that_of_all_ranks_and_the_next_works);
}
