/* Consumers that lack the newest snapshot get it with no call from the trainer. */
#include <signal.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/snapshots.h"

static void open_with_model(int index) {
    fixture_open(index);
    catalog_add_model(fixture.items);
}

static wsync_status spoil(child_process *self, wsync_error *error) {
    TRY(oracle_write(&self->own.tensors, POISON, error));
    return engine_verify(self, error);
}

START_TEST(late_restarted_and_dirty_consumers_catch_up_and_others_are_left_alone) {
    open_with_model(_i);
    fixture_trainer("");
    child_process *early = fixture_engine("");
    snapshots_sync(7);
    child_process *late = fixture_engine("");
    snapshots_receive(late, 7);

    fixture_do(late, child_process_close_handle);
    fixture_do(late, engine_remake_tensors);
    fixture_do(late, engine_open_handle);
    snapshots_receive(late, 7);

    fixture_post(late, spoil);
    fixture_expect(late, WSYNC_ERR_CORRUPT, "");
    ck_assert_int_eq(late->seen.state, WSYNC_DIRTY);
    snapshots_receive(late, 7);

    fixture_post(late, engine_expect_no_offer);
    fixture_do(early, engine_expect_no_offer);
    fixture_expect(late, WSYNC_OK, "");
}
END_TEST

START_TEST(a_busy_consumer_finds_the_newest_version_and_holds_up_nobody) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("accept_grace=20ms");
    child_process *quick = fixture_engine("");
    child_process *busy = fixture_engine("");
    fixture_do(busy, engine_connect);
    for (int64_t version = 1; version <= 3; version++) {
        snapshots_take(trainer, version);
        snapshots_receive(quick, version);
        snapshots_expect(trainer, version, WSYNC_OK, "");
        ck_assert_int_eq(fixture_entry(busy)->outcome, WSYNC_BUSY);
    }
    snapshots_receive(fixture_engine(""), 3);
    snapshots_receive(busy, 3);
}
END_TEST

/* Counts in `batches` the offers of the next two seconds. */
static wsync_status refuse_for_a_while(child_process *self, wsync_error *error) {
    self->seen.batches = 0;
    for (int64_t end = clock_now() + 2 * SECOND; clock_now() < end;) {
        wsync_update *update = NULL;
        TRY(wsync_consumer_poll(self->own.consumer, 0.01, &update, error));
        if (update != NULL) {
            self->seen.batches++;
            wsync_update_abort(update, "not now");
        }
    }
    return WSYNC_OK;
}

START_TEST(a_consumer_that_refuses_is_asked_again_ever_more_seldom) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    snapshots_take(trainer, 1);
    fixture_do(engine, refuse_for_a_while);
    ck_assert_uint_le(engine->seen.batches, 3);
    snapshots_expect(trainer, 1, WSYNC_ERR_PEER, "not now");
    /* Another's open offer does not keep it from being asked. */
    fixture_engine("");
    snapshots_receive(engine, 1);
}
END_TEST

static void receive_together(child_process *first, child_process *second, int64_t version) {
    first->script.version = version;
    fixture_post(first, engine_receive);
    snapshots_receive(second, version);
    fixture_expect_ready(first, version);
}

START_TEST(a_replica_catches_up_as_one_once_all_its_ranks_are_there) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("accept_timeout=0");
    snapshots_take(trainer, 1);
    snapshots_expect(trainer, 1, WSYNC_ERR_TIMEOUT, "");
    child_process *first = fixture_engine("replica=a world_size=2 rank=0");
    fixture_do(first, engine_expect_no_offer);
    child_process *second = fixture_engine("replica=a world_size=2 rank=1");
    receive_together(first, second, 1);
    fixture_signal(second, SIGKILL);
    receive_together(first, fixture_engine("replica=a world_size=2 rank=1"), 1);
}
END_TEST

START_TEST(a_replica_that_has_half_taken_a_recalled_offer_still_gets_it) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("accept_grace=30");
    child_process *first = fixture_engine("replica=a world_size=2 rank=0");
    child_process *second = fixture_engine("replica=a world_size=2 rank=1");
    fixture_do(second, engine_connect);
    snapshots_take(trainer, 1);
    first->script.version = 1;
    fixture_do(first, engine_poll);
    snapshots_take(trainer, 2);
    clock_sleep(100 * MILLISECOND);
    fixture_post(first, engine_read);
    snapshots_receive(second, 1);
    fixture_expect_ready(first, 1);
    receive_together(first, second, 2);
}
END_TEST

/* ---- Two ranks, each with half of the tensors ---- */

static child_process *ranks[2];

static void open_ranks(int index, const char *more) {
    fixture_open(index);
    for (int rank = 0; rank < 2; rank++) {
        catalog *own = fixture_catalog();
        catalog_add(fixture.items, rank ? "upper" : "lower", WSYNC_FLOAT32, "60 70");
        catalog_add(own, rank ? "upper" : "lower", WSYNC_FLOAT32, "60 70");
        char text[128];
        snprintf(text, sizeof text, "world_size=2 rank=%d %s", rank, more);
        ranks[rank] = fixture_cast_trainer(text);
        ranks[rank]->script.items = own;
        fixture_do(ranks[rank], trainer_open);
    }
}

static void on_both(child_process_step *step, int64_t version, wsync_status status,
                    const char *text) {
    for (int rank = 0; rank < 2; rank++) {
        ranks[rank]->script.version = version;
        fixture_post(ranks[rank], step);
    }
    fixture_expect(ranks[0], status, text);
    fixture_expect(ranks[1], status, text);
}

static void close_ranks(void) {
    fixture_do(ranks[0], child_process_close);
}

START_TEST(two_ranks_send_the_same_snapshot_and_serve_a_late_joiner) {
    open_ranks(_i, "");
    child_process *engine = fixture_engine("");
    on_both(trainer_snapshot, 1, WSYNC_OK, "");
    snapshots_receive(engine, 1);
    on_both(trainer_await_delivery, 1, WSYNC_OK, "");
    ck_assert_uint_eq(ranks[1]->seen.report.committed, 1);

    /* One rank runs ahead. */
    for (int rank = 1; rank >= 0; rank--) {
        for (int64_t version = 2; version <= 4; version++) {
            snapshots_take(ranks[rank], version);
        }
    }
    on_both(trainer_await_delivery, 2, WSYNC_ERR_SUPERSEDED, "");
    on_both(trainer_await_delivery, 3, WSYNC_ERR_SUPERSEDED, "");
    snapshots_receive(engine, 4);
    on_both(trainer_await_delivery, 4, WSYNC_OK, "");

    fixture_do(engine, child_process_close_handle);
    fixture_do(engine, engine_remake_tensors);
    fixture_do(engine, engine_open_handle);
    snapshots_receive(engine, 4);

    engine->script.version = 5;
    fixture_post(engine, engine_receive);
    on_both(trainer_publish, 5, WSYNC_OK, "");
    fixture_expect_ready(engine, 5);
    on_both(trainer_snapshot, 6, WSYNC_OK, "");
    snapshots_receive(engine, 6);
    close_ranks();
}
END_TEST

static wsync_status give_up(child_process *self, wsync_error *error) {
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = self->script.version;
    TRY(wsync_producer_begin_snapshot(self->own.producer, &options, error));
    wsync_producer_abort(self->own.producer, "its weights are gone");
    return WSYNC_OK;
}

START_TEST(a_rank_that_fails_or_restarts_fails_one_version_and_no_more) {
    open_ranks(_i, "");
    child_process *engine = fixture_engine("");
    snapshots_take(ranks[0], 1);
    ranks[1]->script.version = 1;
    fixture_do(ranks[1], give_up);
    snapshots_expect(ranks[0], 1, WSYNC_ERR_ABORTED, "rank 1: its weights are gone");
    on_both(trainer_snapshot, 2, WSYNC_OK, "");
    snapshots_receive(engine, 2);
    fixture_do(ranks[1], child_process_close_handle);
    fixture_do(ranks[1], trainer_open_handle);
    on_both(trainer_snapshot, 3, WSYNC_OK, "");
    snapshots_receive(engine, 3);
    close_ranks();
}
END_TEST

/* Publishes as fast as it can, with pauses that differ between ranks. */
static wsync_status race(child_process *self, wsync_error *error) {
    for (self->script.version = 1; self->script.version <= 150; self->script.version++) {
        TRY(trainer_snapshot(self, error));
        clock_sleep((self->script.version * (self == ranks[0] ? 7 : 11) % 16) * 200 * MICROSECOND);
    }
    return WSYNC_OK;
}

/* Checks every byte of whatever is offered, until the last version. */
static wsync_status follow_race(child_process *self, wsync_error *error) {
    for (self->script.version = 0; self->script.version < 150;) {
        TRY(wsync_consumer_poll(self->own.consumer, WSYNC_ACCEPT_TIMEOUT, &self->own.update,
                                error));
        int64_t offered = wsync_update_version(self->own.update);
        if (offered <= self->script.version) {
            return error_set(error, WSYNC_ERR_INVALID, "was offered an old version");
        }
        self->script.version = offered;
        TRY(engine_read(self, error));
        clock_sleep(offered % 5 * MILLISECOND);
    }
    return WSYNC_OK;
}

START_TEST(ranks_that_race_never_mix_versions_or_fail_a_consumer) {
    open_ranks(_i % 2 ? GPU_DIRECT : HOST_TO_HOST,
               _i / 2 ? "accept_grace=30 snapshots=1" : "accept_grace=30");
    child_process *engine = fixture_engine("");
    on_both(trainer_snapshot, 0, WSYNC_OK, "");
    snapshots_receive(engine, 0);
    fixture_post(engine, follow_race);
    on_both(race, 0, WSYNC_OK, "");
    fixture_expect_ready(engine, 150);
    close_ranks();
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = fixture_case(suite, "cpu");
    TCase *on_gpu = fixture_gpu_case(suite, "gpu", 1);
    const TTest *on_any[] = {late_restarted_and_dirty_consumers_catch_up_and_others_are_left_alone,
                             two_ranks_send_the_same_snapshot_and_serve_a_late_joiner};
    for (size_t i = 0; i < COUNT_OF(on_any); i++) {
        tcase_add_loop_test(tests, on_any[i], HOST_TO_HOST, GPU_BY_TCP);
        tcase_add_loop_test(tests, on_any[i], GPU_DIRECT, GPU_DIRECT + 1);
        tcase_add_loop_test(on_gpu, on_any[i], REAL_GPU + GPU_DIRECT, REAL_GPU + GPU_DIRECT + 1);
    }
    tcase_add_test(tests, a_busy_consumer_finds_the_newest_version_and_holds_up_nobody);
    tcase_add_test(tests, a_consumer_that_refuses_is_asked_again_ever_more_seldom);
    tcase_add_test(tests, a_replica_catches_up_as_one_once_all_its_ranks_are_there);
    tcase_add_test(tests, a_replica_that_has_half_taken_a_recalled_offer_still_gets_it);
    tcase_add_test(tests, a_rank_that_fails_or_restarts_fails_one_version_and_no_more);
    tcase_add_loop_test(tests, ranks_that_race_never_mix_versions_or_fail_a_consumer, 0, 3);
}
