/* Peers that fail, die, stop or never come. Nobody hangs, and nobody claims what it lacks. */
#include <signal.h>
#include <stdio.h>

#include "tests/end_to_end/harness/fixture.h"

static void open_with(int index, const char *trainer_settings, size_t engines) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    fixture_trainer(trainer_settings);
    while (fixture.engine_count < engines) {
        fixture_engine("");
    }
}

/* Each engine is then known to the trainer, so that it waits for all of them. */
static void sync_until_all_are_known(void) {
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_do(fixture.engines[i], engine_connect);
    }
    fixture_sync(1);
}

START_TEST(a_callback_that_fails_is_reported_and_the_next_update_works) {
    open_with(_i, "", 1);
    child_process *engine = fixture.engines[0];
    engine->script.out = OUT_LOAD_OWNED;
    engine->script.failing_batch = 2;
    fixture_start_update(1);
    fixture_expect(engine, WSYNC_ERR_MISMATCH, "the engine refused batch 2");
    fixture_expect(fixture.trainer, WSYNC_ERR_MISMATCH, "the engine refused batch 2");
    ck_assert_int_eq(fixture_entry(engine)->outcome, WSYNC_FAILED);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    engine->script.failing_batch = 0;
    fixture_sync_thrice();
}
END_TEST

/* Leaves the last engine in the middle of an update that the others read to its end. */
static child_process *hold_up_last_engine(int64_t version) {
    child_process *held = fixture.engines[fixture.engine_count - 1];
    held->script.out = OUT_LOAD_BORROWED;
    fixture_set_version(version);
    for (size_t i = 0; i + 1 < fixture.engine_count; i++) {
        fixture_post(fixture.engines[i], engine_receive);
    }
    fixture_post(fixture.trainer, trainer_publish);
    fixture_do(held, engine_read_first_batch);
    return held;
}

static void expect_the_first_two_to_commit(int64_t version, const child_process *lost,
                                           const char *reason) {
    fixture_expect_ready(fixture.engines[0], version);
    fixture_expect_ready(fixture.engines[1], version);
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 2);
    ck_assert_int_eq(fixture_entry(lost)->outcome, WSYNC_FAILED);
    assert_contains(fixture_entry(lost)->reason, reason);
}

START_TEST(a_killed_engine_is_named_and_its_replacement_catches_up) {
    open_with(_i, "consumers=2 accept_grace=60", 3);
    sync_until_all_are_known();
    child_process *victim = hold_up_last_engine(2);
    fixture_signal(victim, SIGKILL);
    expect_the_first_two_to_commit(2, victim, "died or lost its connection during the transfer");
    victim = fixture_engine("");
    sync_until_all_are_known();
    fixture_signal(victim, SIGKILL);
    fixture_start_update(3);
    expect_the_first_two_to_commit(3, victim, "died or lost its connection");
}
END_TEST

START_TEST(a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes) {
    open_with(_i, "consumers=2 accept_grace=60 timeout=2 accept_timeout=60", 3);
    sync_until_all_are_known();
    child_process *sleeper = hold_up_last_engine(2);
    fixture_signal(sleeper, SIGSTOP);
    expect_the_first_two_to_commit(2, sleeper, "for 2 s during the transfer");
    fixture_signal(sleeper, SIGCONT);
    fixture_post(sleeper, engine_read_rest);
    fixture_expect(sleeper, WSYNC_ERR_ABORTED, "went on without this consumer");
    ck_assert_int_eq(sleeper->seen.state, WSYNC_DIRTY);
    sync_until_all_are_known();
}
END_TEST

START_TEST(an_engine_that_is_stopped_before_the_offer_is_named_and_takes_the_next) {
    open_with(_i, "consumers=2 accept_grace=60 timeout=2 accept_timeout=60", 3);
    sync_until_all_are_known();
    child_process *sleeper = fixture.engines[--fixture.engine_count];
    fixture_signal(sleeper, SIGSTOP);
    fixture_start_update(2);
    expect_the_first_two_to_commit(2, sleeper, "silent");
    fixture_signal(sleeper, SIGCONT);
    fixture_do(sleeper, engine_check);
    ck_assert_int_eq(sleeper->seen.state, WSYNC_READY);
    ck_assert_int_eq(sleeper->seen.held, 1);
    fixture.engine_count++;
    sync_until_all_are_known();
}
END_TEST

static wsync_status apply_without_committing(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    TRY(engine_bind(self, error));
    TRY(wsync_update_begin(self->own.update, error));
    TRY(wsync_update_apply(self->own.update, self->own.stream, error));
    return engine_check(self, error);
}

static wsync_status commit_update(child_process *self, wsync_error *error) {
    return wsync_update_commit(self->own.update, error);
}

/* Leaves the last of three engines with every byte of an update, and no commit. */
static child_process *hold_last_engine_before_its_commit(int64_t version) {
    fixture_set_version(version);
    fixture_post(fixture.engines[0], engine_receive);
    fixture_post(fixture.engines[1], engine_receive);
    fixture_post(fixture.trainer, trainer_publish);
    fixture_do(fixture.engines[2], apply_without_committing);
    return fixture.engines[2];
}

START_TEST(an_engine_that_is_stopped_or_killed_after_its_last_read_is_named) {
    open_with(_i, "consumers=2 accept_grace=60 timeout=2 accept_timeout=60", 3);
    sync_until_all_are_known();
    child_process *victim = hold_last_engine_before_its_commit(2);
    fixture_signal(victim, SIGSTOP);
    expect_the_first_two_to_commit(2, victim, "for 2 s");
    fixture_signal(victim, SIGCONT);
    fixture_post(victim, commit_update);
    fixture_expect(victim, WSYNC_ERR_ABORTED, "went on without this consumer");
    ck_assert_int_eq(victim->seen.state, WSYNC_DIRTY);
    sync_until_all_are_known();

    fixture_signal(hold_last_engine_before_its_commit(3), SIGKILL);
    expect_the_first_two_to_commit(3, victim, "died or lost its connection");
    fixture_engine("");
    sync_until_all_are_known();
}
END_TEST

START_TEST(a_busy_engine_keeps_its_version_and_takes_the_next) {
    open_with(_i, "accept_grace=500ms", 2);
    child_process *busy = fixture.engines[1];
    sync_until_all_are_known();
    fixture.engine_count--;
    fixture_sync(2);
    fixture.engine_count++;
    ck_assert_int_eq(fixture_entry(busy)->outcome, WSYNC_BUSY);
    fixture_do(busy, engine_check);
    ck_assert_int_eq(busy->seen.state, WSYNC_READY);
    ck_assert_int_eq(busy->seen.held, 1);
    fixture_do(busy, engine_await_withdrawal);
    fixture_sync(3);
}
END_TEST

START_TEST(engines_outlive_a_killed_trainer_and_accept_its_successor) {
    open_with(_i, "", 1);
    fixture_sync(7);
    child_process *engine = hold_up_last_engine(8);
    fixture_signal(fixture.trainer, SIGKILL);
    fixture_post(engine, engine_read_rest);
    fixture_expect(engine, WSYNC_ERR_PEER, fixture.endpoint);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    fixture_trainer("");
    fixture_sync_thrice();
}
END_TEST

START_TEST(unregister_fails_while_a_stopped_engine_maps_the_tensors) {
    open_with(_i, "timeout=2 accept_timeout=60", 1);
    fixture_sync_thrice();
    fixture_signal(fixture.engines[0], SIGSTOP);
    fixture_post(fixture.trainer, trainer_unregister);
    fixture_expect(fixture.trainer, WSYNC_ERR_TIMEOUT, "engine-1 has not unmapped");
    fixture_signal(fixture.engines[0], SIGCONT);
    fixture_do(fixture.trainer, trainer_unregister);
    fixture_do(fixture.engines[0], child_process_measure);
    ck_assert_int_eq(fixture.engines[0]->seen.used.gpu_mappings, 0);
}
END_TEST

static wsync_status abort_update(child_process *self, wsync_error *error) {
    (void)error;
    wsync_producer_abort(self->own.producer, "the loss is NaN");
    return WSYNC_OK;
}

START_TEST(an_abort_reaches_the_engine_with_its_reason) {
    open_with(_i, "", 1);
    fixture_set_version(1);
    fixture_post(fixture.engines[0], engine_receive);
    fixture_do(fixture.trainer, trainer_begin);
    fixture_do(fixture.trainer, trainer_add_next);
    fixture_do(fixture.trainer, abort_update);
    fixture_expect(fixture.engines[0], WSYNC_ERR_ABORTED, "the loss is NaN");
    ck_assert_int_ne(fixture.engines[0]->seen.state, WSYNC_READY);
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_peer_that_never_comes_is_a_timeout_that_names_the_endpoint) {
    open_with(_i, "timeout=100ms", 0);
    fixture_post(fixture.trainer, trainer_publish);
    fixture_expect(fixture.trainer, WSYNC_ERR_TIMEOUT, fixture.endpoint);
    fixture_do(fixture.trainer, child_process_close_handle);
    child_process *engine = fixture_engine("timeout=100ms");
    fixture_post(engine, engine_poll);
    fixture_expect(engine, WSYNC_ERR_TIMEOUT, fixture.endpoint);
}
END_TEST

START_TEST(every_wait_can_be_cancelled) {
    open_with(_i, "", 0);
    fixture.trainer->script.when_observed = child_process_cancel;
    fixture_post(fixture.trainer, trainer_publish);
    fixture_expect(fixture.trainer, WSYNC_ERR_CANCELLED, "");
    fixture.trainer->script.when_observed = NULL;
    child_process *engine = fixture_engine("");
    engine->script.when_observed = child_process_cancel;
    fixture_post(engine, engine_poll);
    fixture_expect(engine, WSYNC_ERR_CANCELLED, "");
    engine->script.when_observed = NULL;
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_second_trainer_is_refused_and_the_first_is_unharmed) {
    open_with(_i, "", 1);
    fixture_sync(1);
    child_process *first = fixture.trainer;
    child_process *second = fixture_cast_trainer("");
    fixture.trainer = first;
    fixture_post(second, trainer_open);
    fixture_expect(second, WSYNC_ERR_IN_USE, fixture.endpoint);
    fixture_signal(second, SIGKILL);
    fixture_sync_thrice();
}
END_TEST

void add_tests(Suite *suite) {
    fixture_add_test(suite, a_callback_that_fails_is_reported_and_the_next_update_works, 0,
                     GPU_DIRECT);
    fixture_add_test(suite, a_killed_engine_is_named_and_its_replacement_catches_up, 0, GPU_BY_SHM);
    fixture_add_test(suite, a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes, 0,
                     GPU_BY_SHM);
    TCase *edges = fixture_case(suite, "before and after");
    tcase_add_loop_test(edges,
                        an_engine_that_is_stopped_before_the_offer_is_named_and_takes_the_next, 0,
                        GPU_BY_TCP);
    tcase_add_loop_test(edges, an_engine_that_is_stopped_or_killed_after_its_last_read_is_named, 0,
                        GPU_BY_SHM);
    fixture_add_test(suite, engines_outlive_a_killed_trainer_and_accept_its_successor, 0,
                     GPU_BY_SHM);
    fixture_add_test(suite, unregister_fails_while_a_stopped_engine_maps_the_tensors, GPU_DIRECT,
                     GPU_BY_SHM);
    fixture_add_test(suite, a_busy_engine_keeps_its_version_and_takes_the_next, 0, 1);
    fixture_add_test(suite, an_abort_reaches_the_engine_with_its_reason, 0, GPU_DIRECT);
    fixture_add_test(suite, a_peer_that_never_comes_is_a_timeout_that_names_the_endpoint, 0, 1);
    fixture_add_test(suite, every_wait_can_be_cancelled, 0, 1);
    fixture_add_test(suite, a_second_trainer_is_refused_and_the_first_is_unharmed, 0, 1);
}
