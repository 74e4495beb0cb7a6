/* Each way in with each way out, on every path: slot reuse, stream order and kept tensors. */
#include "tests/end_to_end/harness/fixture.h"

/* The trainer's stream is held up before it writes each version, and one engine's before each of
 * its reads. Engines compare on another stream as soon as they return. */
START_TEST(every_way_in_reaches_every_way_out_beside_a_slow_engine) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    child_process *trainer = fixture_trainer("consumers=2");
    child_process *quick = fixture_engine("");
    child_process *slow = fixture_engine("");
    trainer->script.delay = 2 * MILLISECOND;
    slow->script.delay = 2 * MILLISECOND;
    slow->script.poisons_first = true;
    for (way_in in = 0; in < WAYS_IN; in++) {
        for (way_out out = 0; out < WAYS_OUT; out++) {
            trainer->script.in = in;
            slow->script.out = out;
            quick->script.out = (out + 1) % WAYS_OUT;
            fixture_sync_thrice();
            ck_assert_uint_eq(trainer->seen.report.tensors, fixture.items->count);
            ck_assert_uint_eq(trainer->seen.report.bytes, catalog_bytes(fixture.items));
        }
    }
}
END_TEST

START_TEST(both_ends_may_be_threads_of_one_process) {
    fixture_open(_i);
    fixture.uses_threads = true;
    catalog_add_model(fixture.items);
    child_process *trainer = fixture_trainer("slots=3");
    child_process *engine = fixture_engine("");
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        engine->script.out = (way_out)in;
        fixture_sync_thrice();
    }
}
END_TEST

START_TEST(a_ring_of_one_slot_works) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    fixture_trainer("slots=1");
    child_process *engine = fixture_engine("");
    for (way_out out = 0; out < WAYS_OUT; out++) {
        engine->script.out = out;
        fixture_sync_thrice();
    }
}
END_TEST

START_TEST(one_update_serves_engines_on_different_transports) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    child_process *trainer = fixture_trainer("consumers=3");
    const char *transports[] = {"cuda-direct", "cuda-ipc", "shm"};
    fixture_engine("");
    fixture_engine("transport=cuda-ipc");
    fixture_engine("transport=shm");
    for (int64_t version = 1; version <= 3; version++) {
        fixture_sync(version % 2);
    }
    for (size_t i = 0; i < 3; i++) {
        ck_assert_str_eq(fixture_entry(fixture.engines[i])->transport, transports[i]);
    }
    ck_assert_uint_eq(trainer->seen.report.wire_bytes, 3 * catalog_bytes(fixture.items));
}
END_TEST

START_TEST(either_side_may_start_first_at_any_version) {
    fixture_open(HOST_TO_HOST);
    catalog_add_model(fixture.items);
    child_process *early = fixture_engine("");
    early->script.version = 500;
    fixture_post(early, engine_receive);
    child_process *trainer = fixture_trainer("consumers=2");
    trainer->script.version = 500;
    fixture_post(trainer, trainer_publish);
    while (trainer->seen.observations < 2) {
        clock_sleep(MILLISECOND);
    }
    child_process *late = fixture_engine("");
    late->script.version = 500;
    fixture_post(late, engine_receive);
    fixture_expect_ready(early, 500);
    fixture_expect_ready(late, 500);
    fixture_expect(trainer, WSYNC_OK, "");
}
END_TEST

void add_tests(Suite *suite) {
    fixture_add_test(suite, every_way_in_reaches_every_way_out_beside_a_slow_engine, 0, REAL_GPU);
    /* ThreadSanitizer cannot see that a message orders the two ends' uses of a slot. */
#ifndef __SANITIZE_THREAD__
    fixture_add_test(suite, both_ends_may_be_threads_of_one_process, 0, GPU_TO_HOST);
#else
    (void)both_ends_may_be_threads_of_one_process;
#endif
    fixture_add_test(suite, a_ring_of_one_slot_works, HOST_TO_HOST, GPU_DIRECT);
    fixture_add_test(suite, one_update_serves_engines_on_different_transports, GPU_DIRECT,
                     GPU_DIRECT + 1);
    tcase_add_test(fixture_case(suite, "host"), either_side_may_start_first_at_any_version);
}
