/* Peers that fail, die, stop or never come. Nobody hangs, and nobody claims what it lacks. */
#include <signal.h>
#include <stdio.h>

#include "tests/transfer/stage.h"

static void open_with(int index, const char *trainer_settings, size_t engines) {
    stage_open(index);
    catalog_add_model(scene.items);
    stage_trainer(trainer_settings);
    while (scene.engine_count < engines) {
        stage_engine("");
    }
}

/* Each engine is then known to the trainer, so that it waits for all of them. */
static void sync_until_all_are_known(void) {
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_do(scene.engines[i], engine_connect);
    }
    stage_sync(1);
}

START_TEST(a_callback_that_fails_is_reported_and_the_next_update_works) {
    open_with(_i, "", 1);
    actor *engine = scene.engines[0];
    engine->script.out = OUT_LOAD_OWNED;
    engine->script.failing_batch = 2;
    stage_start_update(1);
    stage_expect(engine, WSYNC_ERR_MISMATCH, "the engine refused batch 2");
    stage_expect(scene.trainer, WSYNC_ERR_MISMATCH, "the engine refused batch 2");
    ck_assert_int_eq(stage_entry(engine)->outcome, WSYNC_FAILED);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    engine->script.failing_batch = 0;
    stage_sync_thrice();
}
END_TEST

/* Leaves the last engine in the middle of an update that the others read to its end. */
static actor *hold_up_last_engine(int64_t version) {
    actor *held = scene.engines[scene.engine_count - 1];
    held->script.out = OUT_LOAD_BORROWED;
    stage_set_version(version);
    for (size_t i = 0; i + 1 < scene.engine_count; i++) {
        stage_post(scene.engines[i], engine_receive);
    }
    stage_post(scene.trainer, trainer_publish);
    stage_do(held, engine_read_first_batch);
    return held;
}

static void expect_the_first_two_to_commit(int64_t version, const actor *lost, const char *reason) {
    stage_expect_ready(scene.engines[0], version);
    stage_expect_ready(scene.engines[1], version);
    stage_expect(scene.trainer, WSYNC_OK, "");
    ck_assert_uint_eq(scene.trainer->seen.report.committed, 2);
    ck_assert_int_eq(stage_entry(lost)->outcome, WSYNC_FAILED);
    assert_contains(stage_entry(lost)->reason, reason);
}

START_TEST(a_killed_engine_is_named_and_its_replacement_catches_up) {
    open_with(_i, "consumers=2 accept_grace=60", 3);
    sync_until_all_are_known();
    actor *victim = hold_up_last_engine(2);
    stage_signal(victim, SIGKILL);
    expect_the_first_two_to_commit(2, victim, "died or lost its connection during the transfer");
    victim = stage_engine("");
    sync_until_all_are_known();
    stage_signal(victim, SIGKILL);
    stage_start_update(3);
    expect_the_first_two_to_commit(3, victim, "died or lost its connection");
}
END_TEST

START_TEST(a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes) {
    open_with(_i, "consumers=2 accept_grace=60 timeout=2 accept_timeout=60", 3);
    sync_until_all_are_known();
    actor *sleeper = hold_up_last_engine(2);
    stage_signal(sleeper, SIGSTOP);
    expect_the_first_two_to_commit(2, sleeper, "for 2 s during the transfer");
    stage_signal(sleeper, SIGCONT);
    stage_post(sleeper, engine_read_rest);
    stage_expect(sleeper, WSYNC_ERR_ABORTED, "went on without this consumer");
    ck_assert_int_eq(sleeper->seen.state, WSYNC_DIRTY);
    sync_until_all_are_known();
}
END_TEST

START_TEST(an_engine_that_is_stopped_before_the_offer_is_named_and_takes_the_next) {
    open_with(_i, "consumers=2 accept_grace=60 timeout=2 accept_timeout=60", 3);
    sync_until_all_are_known();
    actor *sleeper = scene.engines[--scene.engine_count];
    stage_signal(sleeper, SIGSTOP);
    stage_start_update(2);
    expect_the_first_two_to_commit(2, sleeper, "silent");
    stage_signal(sleeper, SIGCONT);
    stage_do(sleeper, engine_check);
    ck_assert_int_eq(sleeper->seen.state, WSYNC_READY);
    ck_assert_int_eq(sleeper->seen.held, 1);
    scene.engine_count++;
    sync_until_all_are_known();
}
END_TEST

static wsync_status apply_without_committing(actor *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    TRY(engine_bind(self, error));
    TRY(wsync_update_begin(self->own.update, error));
    TRY(wsync_update_apply(self->own.update, self->own.stream, error));
    return engine_check(self, error);
}

static wsync_status commit_update(actor *self, wsync_error *error) {
    return wsync_update_commit(self->own.update, error);
}

/* Leaves the last of three engines with every byte of an update, and no commit. */
static actor *hold_last_engine_before_its_commit(int64_t version) {
    stage_set_version(version);
    stage_post(scene.engines[0], engine_receive);
    stage_post(scene.engines[1], engine_receive);
    stage_post(scene.trainer, trainer_publish);
    stage_do(scene.engines[2], apply_without_committing);
    return scene.engines[2];
}

START_TEST(an_engine_that_is_stopped_or_killed_after_its_last_read_is_named) {
    open_with(_i, "consumers=2 accept_grace=60 timeout=2 accept_timeout=60", 3);
    sync_until_all_are_known();
    actor *victim = hold_last_engine_before_its_commit(2);
    stage_signal(victim, SIGSTOP);
    expect_the_first_two_to_commit(2, victim, "for 2 s");
    stage_signal(victim, SIGCONT);
    stage_post(victim, commit_update);
    stage_expect(victim, WSYNC_ERR_ABORTED, "went on without this consumer");
    ck_assert_int_eq(victim->seen.state, WSYNC_DIRTY);
    sync_until_all_are_known();

    stage_signal(hold_last_engine_before_its_commit(3), SIGKILL);
    expect_the_first_two_to_commit(3, victim, "died or lost its connection");
    stage_engine("");
    sync_until_all_are_known();
}
END_TEST

START_TEST(a_busy_engine_keeps_its_version_and_takes_the_next) {
    open_with(_i, "accept_grace=500ms", 2);
    actor *busy = scene.engines[1];
    sync_until_all_are_known();
    scene.engine_count--;
    stage_sync(2);
    scene.engine_count++;
    ck_assert_int_eq(stage_entry(busy)->outcome, WSYNC_BUSY);
    stage_do(busy, engine_check);
    ck_assert_int_eq(busy->seen.state, WSYNC_READY);
    ck_assert_int_eq(busy->seen.held, 1);
    stage_do(busy, engine_await_withdrawal);
    stage_sync(3);
}
END_TEST

START_TEST(engines_outlive_a_killed_trainer_and_accept_its_successor) {
    open_with(_i, "", 1);
    stage_sync(7);
    actor *engine = hold_up_last_engine(8);
    stage_signal(scene.trainer, SIGKILL);
    stage_post(engine, engine_read_rest);
    stage_expect(engine, WSYNC_ERR_PEER, scene.endpoint);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    stage_trainer("");
    stage_sync_thrice();
}
END_TEST

START_TEST(unregister_fails_while_a_stopped_engine_maps_the_tensors) {
    open_with(_i, "timeout=2 accept_timeout=60", 1);
    stage_sync_thrice();
    stage_signal(scene.engines[0], SIGSTOP);
    stage_post(scene.trainer, trainer_unregister);
    stage_expect(scene.trainer, WSYNC_ERR_TIMEOUT, "engine-1 has not unmapped");
    stage_signal(scene.engines[0], SIGCONT);
    stage_do(scene.trainer, trainer_unregister);
    stage_do(scene.engines[0], actor_measure);
    ck_assert_int_eq(scene.engines[0]->seen.used.gpu_mappings, 0);
}
END_TEST

static wsync_status abort_update(actor *self, wsync_error *error) {
    (void)error;
    wsync_producer_abort(self->own.producer, "the loss is NaN");
    return WSYNC_OK;
}

START_TEST(an_abort_reaches_the_engine_with_its_reason) {
    open_with(_i, "", 1);
    stage_set_version(1);
    stage_post(scene.engines[0], engine_receive);
    stage_do(scene.trainer, trainer_begin);
    stage_do(scene.trainer, trainer_add_next);
    stage_do(scene.trainer, abort_update);
    stage_expect(scene.engines[0], WSYNC_ERR_ABORTED, "the loss is NaN");
    ck_assert_int_ne(scene.engines[0]->seen.state, WSYNC_READY);
    stage_sync_thrice();
}
END_TEST

START_TEST(a_peer_that_never_comes_is_a_timeout_that_names_the_endpoint) {
    open_with(_i, "timeout=100ms", 0);
    stage_post(scene.trainer, trainer_publish);
    stage_expect(scene.trainer, WSYNC_ERR_TIMEOUT, scene.endpoint);
    stage_do(scene.trainer, actor_close_handle);
    actor *engine = stage_engine("timeout=100ms");
    stage_post(engine, engine_poll);
    stage_expect(engine, WSYNC_ERR_TIMEOUT, scene.endpoint);
}
END_TEST

START_TEST(every_wait_can_be_cancelled) {
    open_with(_i, "", 0);
    scene.trainer->script.when_observed = actor_cancel;
    stage_post(scene.trainer, trainer_publish);
    stage_expect(scene.trainer, WSYNC_ERR_CANCELLED, "");
    scene.trainer->script.when_observed = NULL;
    actor *engine = stage_engine("");
    engine->script.when_observed = actor_cancel;
    stage_post(engine, engine_poll);
    stage_expect(engine, WSYNC_ERR_CANCELLED, "");
    engine->script.when_observed = NULL;
    stage_sync_thrice();
}
END_TEST

START_TEST(a_second_trainer_is_refused_and_the_first_is_unharmed) {
    open_with(_i, "", 1);
    stage_sync(1);
    actor *first = scene.trainer;
    actor *second = stage_cast_trainer("");
    scene.trainer = first;
    stage_post(second, trainer_open);
    stage_expect(second, WSYNC_ERR_IN_USE, scene.endpoint);
    stage_signal(second, SIGKILL);
    stage_sync_thrice();
}
END_TEST

void add_tests(Suite *suite) {
    stage_add_test(suite, a_callback_that_fails_is_reported_and_the_next_update_works, 0,
                   GPU_DIRECT);
    stage_add_test(suite, a_killed_engine_is_named_and_its_replacement_catches_up, 0, GPU_BY_SHM);
    stage_add_test(suite, a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes, 0,
                   GPU_BY_SHM);
    TCase *edges = stage_case(suite, "before and after");
    tcase_add_loop_test(edges,
                        an_engine_that_is_stopped_before_the_offer_is_named_and_takes_the_next, 0,
                        GPU_BY_TCP);
    tcase_add_loop_test(edges, an_engine_that_is_stopped_or_killed_after_its_last_read_is_named, 0,
                        GPU_BY_SHM);
    stage_add_test(suite, engines_outlive_a_killed_trainer_and_accept_its_successor, 0, GPU_BY_SHM);
    stage_add_test(suite, unregister_fails_while_a_stopped_engine_maps_the_tensors, GPU_DIRECT,
                   GPU_BY_SHM);
    stage_add_test(suite, a_busy_engine_keeps_its_version_and_takes_the_next, 0, 1);
    stage_add_test(suite, an_abort_reaches_the_engine_with_its_reason, 0, GPU_DIRECT);
    stage_add_test(suite, a_peer_that_never_comes_is_a_timeout_that_names_the_endpoint, 0, 1);
    stage_add_test(suite, every_wait_can_be_cancelled, 0, 1);
    stage_add_test(suite, a_second_trainer_is_refused_and_the_first_is_unharmed, 0, 1);
}
