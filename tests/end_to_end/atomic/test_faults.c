/* Whatever becomes of the producer or the transfer, the engine holds one version, whole. */
#include <signal.h>

#include "tests/end_to_end/atomic/steps.h"

static child_process *open_with(int index, const char *trainer_settings,
                                const char *engine_settings) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    fixture_trainer(trainer_settings);
    return atomic_engine(engine_settings);
}

static void expect_old_or_new(child_process *engine, int64_t old, int64_t next) {
    fixture_do(engine, engine_take_any);
    ck_assert_int_eq(engine->seen.state, WSYNC_READY);
    ck_assert_msg(engine->seen.held == old || engine->seen.held == next, "holds version %d",
                  (int)engine->seen.held);
}

/* Gives how long it took. */
static int64_t timed_sync(int64_t version) {
    fixture_sync(version);
    int64_t start = clock_now();
    fixture_sync(version);
    return clock_now() - start;
}

/* The moments are spread over the time that a whole update takes. */
START_TEST(a_trainer_that_is_killed_at_any_moment_leaves_the_old_version_or_the_new) {
    child_process *engine = open_with(_i, "chunk_size=1024", "");
    const int64_t moments = fixture.is_real ? 3 : 8;
    for (int64_t moment = 0; moment < moments; moment++) {
        int64_t duration = timed_sync(2 * moment);
        fixture_set_version(2 * moment + 1);
        fixture_post(fixture.trainer, trainer_publish);
        clock_sleep(duration * (moment + 1) / moments);
        fixture_signal(fixture.trainer, SIGKILL);
        expect_old_or_new(engine, 2 * moment, 2 * moment + 1);
        /* A grant may have been on its way. */
        clock_sleep(20 * MILLISECOND);
        expect_old_or_new(engine, 2 * moment, 2 * moment + 1);
        fixture_trainer("chunk_size=1024");
        atomic_publish(100);
        atomic_receive();
    }
}
END_TEST

START_TEST(a_trainer_that_is_stopped_at_any_moment_leaves_the_old_version_or_the_new) {
    child_process *engine = open_with(_i, "chunk_size=1024", "");
    const int64_t moments = 12;
    for (int64_t moment = 0; moment < moments; moment++) {
        int64_t duration = timed_sync(2 * moment);
        fixture_set_version(2 * moment + 1);
        fixture_post(fixture.trainer, trainer_publish);
        clock_sleep(duration * (moment + 1) / moments);
        fixture_signal(fixture.trainer, SIGSTOP);
        expect_old_or_new(engine, 2 * moment, 2 * moment + 1);
        fixture_signal(fixture.trainer, SIGCONT);
        fixture_expect(fixture.trainer, WSYNC_OK, "");
        expect_old_or_new(engine, 2 * moment + 1, 2 * moment + 1);
    }
}
END_TEST

static void send_half(int64_t version) {
    fixture_set_version(version);
    fixture_do(fixture.trainer, trainer_begin);
    for (size_t i = 0; i < fixture.items->count / 2; i++) {
        fixture_do(fixture.trainer, trainer_add_next);
    }
}

START_TEST(a_version_that_a_failed_one_overwrote_is_never_offered) {
    child_process *engine = open_with(_i, "", "");
    fixture_sync(1);
    atomic_publish(2);
    send_half(3);
    fixture_signal(fixture.trainer, SIGKILL);
    fixture_do(engine, engine_connect);
    fixture_do(engine, engine_find_nothing);
    atomic_expect_holding(engine, 1);
    fixture_trainer("");
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_transfer_that_stalls_times_out_in_the_background) {
    child_process *engine = open_with(_i, "", "timeout=500ms accept_timeout=60");
    fixture_sync(1);
    send_half(2);
    fixture_signal(fixture.trainer, SIGSTOP);
    for (int i = 0; i < 4; i++) {
        fixture_do(engine, engine_connect);
    }
    fixture_signal(fixture.trainer, SIGCONT);
    fixture_post(fixture.trainer, trainer_finish);
    fixture_expect(fixture.trainer, WSYNC_ERR_TIMEOUT, "for 0.5 s");
    fixture_do(engine, engine_find_nothing);
    atomic_expect_holding(engine, 1);
    fixture_sync(3);
}
END_TEST

START_TEST(names_that_do_not_match_fail_the_publish_and_one_poll) {
    child_process *engine = open_with(_i, "", "");
    fixture_sync(1);
    engine->script.items = fixture_catalog();
    catalog_add_model(engine->script.items);
    fixture_do(engine, engine_remake_tensors);
    fixture_sync(2);
    catalog_add(fixture.items, "stranger", WSYNC_FLOAT32, "3");
    fixture_do(fixture.trainer, trainer_unregister);
    fixture_do(fixture.trainer, trainer_remake_tensors);
    fixture_start_update(3);
    fixture_expect(fixture.trainer, WSYNC_ERR_MISMATCH, "no destination for stranger");
    fixture_expect(engine, WSYNC_ERR_MISMATCH, "version 3 was not staged");
    fixture_do(engine, engine_find_nothing);
    atomic_expect_holding(engine, 2);
}
END_TEST

START_TEST(a_load_that_fails_leaves_the_engine_dirty_until_the_next_version) {
    child_process *engine = open_with(_i, "", "");
    engine->script.out = OUT_LOAD_OWNED;
    engine->script.failing_batch = 2;
    fixture_start_update(1);
    fixture_expect(engine, WSYNC_ERR_MISMATCH, "the engine refused batch 2");
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    fixture_do(engine, engine_find_nothing);
    engine->script.failing_batch = 0;
    fixture_sync(2);
}
END_TEST

START_TEST(a_poll_can_time_out_or_be_cancelled_while_staging_goes_on) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    child_process *hasty = atomic_engine("timeout=100ms");
    fixture_post(hasty, engine_poll);
    fixture_expect(hasty, WSYNC_ERR_TIMEOUT, "no producer appeared");
    fixture_signal(hasty, SIGKILL);
    child_process *engine = atomic_engine("");
    fixture_trainer("");
    send_half(1);
    engine->script.when_observed = child_process_cancel;
    fixture_post(engine, engine_poll);
    fixture_expect(engine, WSYNC_ERR_CANCELLED, "");
    engine->script.when_observed = NULL;
    fixture_do(fixture.trainer, trainer_finish);
    atomic_receive();
}
END_TEST

START_TEST(closing_during_a_transfer_tells_the_trainer) {
    child_process *engine = open_with(_i, "", "");
    send_half(1);
    fixture_do(engine, child_process_close_handle);
    fixture_post(fixture.trainer, trainer_finish);
    fixture_expect(fixture.trainer, WSYNC_ERR_PEER, engine->name);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = fixture_case(suite, "cpu");
    const TTest *killed = a_trainer_that_is_killed_at_any_moment_leaves_the_old_version_or_the_new;
    const TTest *stopped =
        a_trainer_that_is_stopped_at_any_moment_leaves_the_old_version_or_the_new;
    tcase_add_loop_test(tests, killed, HOST_TO_HOST, GPU_BY_TCP);
    tcase_add_loop_test(tests, killed, GPU_BY_IPC, GPU_BY_SHM);
    tcase_add_test(tests, stopped);
    tcase_add_loop_test(tests, stopped, GPU_BY_IPC, GPU_BY_SHM);
    tcase_add_test(tests, a_version_that_a_failed_one_overwrote_is_never_offered);
    tcase_add_test(tests, a_transfer_that_stalls_times_out_in_the_background);
    tcase_add_test(tests, names_that_do_not_match_fail_the_publish_and_one_poll);
    tcase_add_test(tests, a_load_that_fails_leaves_the_engine_dirty_until_the_next_version);
    tcase_add_test(tests, a_poll_can_time_out_or_be_cancelled_while_staging_goes_on);
    tcase_add_loop_test(tests, closing_during_a_transfer_tells_the_trainer, 0, GPU_DIRECT);
    tcase_add_loop_test(fixture_gpu_case(suite, "gpu", 1), killed, REAL_GPU + GPU_BY_IPC,
                        REAL_GPU + GPU_BY_IPC + 1);
}
