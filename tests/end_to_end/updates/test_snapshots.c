/* Publishing without waiting: what arrives, what is skipped, and what it costs. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/waiter.h"
#include "tests/end_to_end/harness/snapshots.h"
#include "tests/support/fake_gpu.h"

static usage usage_of(child_process *self) {
    fixture_do(self, child_process_measure);
    return self->seen.used;
}

static void open_with_model(int index) {
    fixture_open(index);
    catalog_add_model(fixture.items);
}

/* Leaves the version's transfer under way, until engine_read_rest. */
static void start_transfer(child_process *engine, int64_t version) {
    snapshots_take(fixture.trainer, version);
    engine->script.version = version;
    fixture_do(engine, engine_read_first_batch);
}

static void end_transfer(child_process *engine) {
    fixture_post(engine, engine_read_rest);
    fixture_expect_ready(engine, engine->script.version);
}

START_TEST(consumers_get_the_snapshot_though_the_trainer_overwrites_its_tensors) {
    open_with_model(_i);
    catalog_add(fixture.items, "turned", WSYNC_FLOAT32, "33 17")->source_layout = TRANSPOSED;
    catalog_add(fixture.items, "empty", WSYNC_INT8, "0 3");
    item *tied = catalog_add(fixture.items, "first", WSYNC_INT16, "100");
    catalog_add(fixture.items, "second", WSYNC_INT16, "100")->tied_to = tied;
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    trainer->script.delay = 10 * MILLISECOND;
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        snapshots_sync(2 * (int64_t)in);
        snapshots_sync(2 * (int64_t)in + 1);
        ck_assert_uint_eq(trainer->seen.report.bytes,
                          catalog_bytes(fixture.items) + (in == IN_ADD ? 200 : 0));
        if (fixture.taken == GPU_DIRECT) {
            ck_assert_str_eq(engine->seen.transport, "cuda-direct");
        }
    }
}
END_TEST

START_TEST(a_snapshot_of_gpu_tensors_can_be_narrowed_into_host_memory) {
    fixture_open(_i);
    item *weights = catalog_add(fixture.items, "weights", WSYNC_FLOAT32, "70 50");
    weights->castable = true;
    weights->target_dtype = WSYNC_BFLOAT16;
    child_process *trainer = fixture_trainer("snapshot_device=cpu dtype=bfloat16");
    child_process *engine = fixture_engine("");
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        snapshots_sync(in);
    }
    ck_assert_str_eq(engine->seen.transport, "cuda-ipc");
    ck_assert_uint_eq(trainer->seen.report.bytes, UINT64_C(70) * 50 * 2);
}
END_TEST

START_TEST(a_slow_consumer_skips_to_the_newest_and_nothing_is_mapped_again) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    engine->script.out = OUT_NEXT_BATCH;
    usage before[2] = {0};
    for (int64_t first = 0; first < 12; first += 4) {
        start_transfer(engine, first);
        for (int64_t version = first + 1; version < first + 4; version++) {
            snapshots_take(trainer, version);
        }
        snapshots_expect(trainer, first + 1, WSYNC_ERR_SUPERSEDED, "before it was offered");
        snapshots_expect(trainer, first + 2, WSYNC_ERR_SUPERSEDED, "before it was offered");
        end_transfer(engine);
        snapshots_expect(trainer, first, WSYNC_OK, "");
        snapshots_receive(engine, first + 3);
        snapshots_expect(trainer, first + 3, WSYNC_OK, "");
        usage now[] = {usage_of(trainer), usage_of(engine)};
        for (size_t i = 0; i < 2; i++) {
            before[i] = first == 0 ? now[i] : before[i];
            ck_assert_int_eq(now[i].gpu_imports, before[i].gpu_imports);
        }
        ck_assert_int_eq(now[0].host_segment_ids, before[0].host_segment_ids);
        ck_assert_int_eq(now[0].gpu_allocations, before[0].gpu_allocations);
    }
}
END_TEST

START_TEST(with_one_snapshot_the_trainer_waits_for_the_transfer_in_flight) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("snapshots=1");
    child_process *engine = fixture_engine("");
    start_transfer(engine, 1);
    trainer->script.version = 2;
    fixture_post(trainer, trainer_snapshot);
    while (trainer->seen.observations < 2) {
        clock_sleep(MILLISECOND);
    }
    end_transfer(engine);
    fixture_expect(trainer, WSYNC_OK, "");
    /* It does not wait for a consumer that is busy. */
    snapshots_take(trainer, 3);
    snapshots_expect(trainer, 1, WSYNC_OK, "");
    snapshots_expect(trainer, 2, WSYNC_ERR_SUPERSEDED, "0 of 1");
    ck_assert_int_eq(fixture_entry(engine)->outcome, WSYNC_BUSY);
    snapshots_receive(engine, 3);
}
END_TEST

START_TEST(an_offer_that_was_taken_is_not_withdrawn_for_a_newer_snapshot) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("accept_grace=30");
    child_process *engine = fixture_engine("");
    snapshots_take(trainer, 1);
    engine->script.version = 1;
    fixture_do(engine, engine_poll);
    snapshots_take(trainer, 2);
    clock_sleep(100 * MILLISECOND);
    fixture_post(engine, engine_read);
    fixture_expect_ready(engine, 1);
    snapshots_receive(engine, 2);
}
END_TEST

START_TEST(with_no_consumer_a_delivery_times_out_and_its_snapshot_is_still_served) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("accept_timeout=300ms");
    snapshots_take(trainer, 1);
    snapshots_expect(trainer, 1, WSYNC_ERR_TIMEOUT, "no consumer connected");
    ck_assert_uint_eq(trainer->seen.observations, 0);
    snapshots_receive(fixture_engine(""), 1);
}
END_TEST

START_TEST(a_cancel_ends_the_callers_wait_and_not_the_delivery) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    snapshots_take(trainer, 1);
    fixture_post(trainer, trainer_glance_at_delivery);
    fixture_expect(trainer, WSYNC_ERR_PENDING, "version 1 is still being published");
    fixture_do(trainer, child_process_cancel);
    clock_sleep(2 * WAITER_INTERVAL);
    snapshots_expect(trainer, 1, WSYNC_ERR_CANCELLED, "");
    snapshots_receive(fixture_engine(""), 1);
    snapshots_expect(trainer, 1, WSYNC_OK, "");
}
END_TEST

START_TEST(blocking_publishes_and_snapshots_take_turns) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        snapshots_sync(1);
        fixture_sync(2);
    }
    trainer->script.in = IN_REGISTER;
    trainer->script.partial = true;
    fixture_post(trainer, trainer_snapshot);
    fixture_expect(trainer, WSYNC_ERR_UNSUPPORTED, "must be whole");
    trainer->script.partial = false;
    snapshots_sync(3);
    trainer->script.partial = true;
    fixture_sync(4);
    fixture_do(engine, child_process_close_handle);
    fixture_do(engine, engine_open_handle);
    fixture_do(engine, engine_expect_no_offer);
}
END_TEST

START_TEST(a_partial_update_waits_for_the_snapshot_that_it_builds_on) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    snapshots_take(trainer, 1);
    trainer->script.version = 2;
    trainer->script.partial = true;
    fixture_post(trainer, trainer_publish);
    clock_sleep(100 * MILLISECOND);
    snapshots_receive(engine, 1);
    snapshots_receive(engine, 2);
    fixture_expect(trainer, WSYNC_OK, "");
}
END_TEST

static wsync_status abort_a_snapshot(child_process *self, wsync_error *error) {
    TRY(wsync_producer_begin_snapshot(self->own.producer, NULL, error));
    wsync_producer_abort(self->own.producer, "no weights");
    return WSYNC_OK;
}

START_TEST(a_partial_update_does_not_build_on_the_version_before_a_failed_snapshot) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    snapshots_sync(1);
    fixture_do(trainer, abort_a_snapshot);
    trainer->script.partial = true;
    fixture_start_update(3);
    fixture_expect(engine, WSYNC_ERR_MISMATCH, "needs a full update");
    fixture_expect(trainer, WSYNC_ERR_MISMATCH, "");
}
END_TEST

START_TEST(other_tensors_can_be_registered_during_a_transfer) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    start_transfer(engine, 1);
    trainer->script.items = fixture_catalog();
    catalog_add_vector(trainer->script.items, WSYNC_FLOAT32, 50000);
    fixture_do(trainer, trainer_unregister);
    fixture_do(trainer, trainer_remake_tensors);
    snapshots_take(trainer, 2);
    end_transfer(engine);
    engine->script.items = trainer->script.items;
    fixture_do(engine, engine_remake_tensors);
    snapshots_receive(engine, 2);
}
END_TEST

START_TEST(close_lets_a_transfer_end_but_does_not_wait_for_a_busy_consumer) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    start_transfer(engine, 1);
    snapshots_take(trainer, 2);
    fixture_post(trainer, child_process_close_handle);
    clock_sleep(100 * MILLISECOND);
    end_transfer(engine);
    fixture_expect(trainer, WSYNC_OK, "");
    snapshots_expect(trainer, 1, WSYNC_OK, "");
    snapshots_expect(trainer, 2, WSYNC_ERR_ABORTED, "the producer was closed when 0 of 1");
}
END_TEST

START_TEST(a_consumer_that_dies_in_a_transfer_is_named_in_the_delivery) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    start_transfer(engine, 1);
    fixture_signal(engine, SIGKILL);
    snapshots_expect(trainer, 1, WSYNC_ERR_PEER, engine->name);
    snapshots_receive(fixture_engine(""), 1);
}
END_TEST

static wsync_status use_in_a_child(child_process *self, wsync_error *error) {
    pid_t child = fork();
    if (child == 0) {
        bool refuses =
            wsync_producer_snapshot(self->own.producer, NULL, NULL, NULL) == WSYNC_ERR_INVALID &&
            trainer_await_delivery(self, NULL) == WSYNC_ERR_INVALID;
        wsync_producer_close(self->own.producer);
        _exit(refuses ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0 ? WSYNC_OK : error_set(error, WSYNC_ERR_INVALID, "status %#x", status);
}

START_TEST(a_forked_child_is_refused_and_leaves_the_delivery_alone) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    snapshots_take(trainer, 1);
    fixture_do(trainer, use_in_a_child);
    snapshots_receive(fixture_engine(""), 1);
}
END_TEST

START_TEST(snapshots_take_one_launch_leak_nothing_and_are_freed_by_release) {
    open_with_model(_i);
    child_process *trainer = fixture_trainer("");
    fixture_engine("");
    usage bare = usage_of(trainer);
    snapshots_sync(0);
    snapshots_sync(1);
    usage before = usage_of(trainer);
    const int64_t updates = fixture.is_real ? 50 : 200;
    for (int64_t version = 0; version < updates; version++) {
        snapshots_sync(version);
    }
    usage after = usage_of(trainer);
    ck_assert_int_le(after.threads, before.threads);
    ck_assert_int_le(after.descriptors, before.descriptors);
    ck_assert_int_lt(after.heap_bytes, before.heap_bytes + (128 << 10));
    ck_assert_int_eq(after.host_segment_ids, before.host_segment_ids);
    ck_assert_int_eq(after.gpu_allocations, before.gpu_allocations);
    if (fixture.taken == GPU_DIRECT) {
        ck_assert_int_eq(after.gpu_launches - before.gpu_launches, updates);
    }
    fixture_do(trainer, child_process_release);
    after = usage_of(trainer);
    ck_assert_int_eq(after.host_segments, bare.host_segments);
    ck_assert_int_eq(after.gpu_objects, bare.gpu_objects);
    ck_assert_int_eq(usage_of(fixture.engines[0]).gpu_mappings, 0);
    snapshots_sync(1);
}
END_TEST

static wsync_status count_gpu_bytes(child_process *self, wsync_error *error) {
    (void)error;
    self->seen.used.resident_bytes = (int64_t)fake_gpu_count().live_bytes;
    return WSYNC_OK;
}

static int64_t gpu_bytes_of(child_process *self) {
    fixture_do(self, count_gpu_bytes);
    return self->seen.used.resident_bytes;
}

START_TEST(memory_follows_the_size_of_the_model) {
    fixture_open(GPU_DIRECT);
    child_process *trainer = fixture_trainer("accept_timeout=0");
    trainer->script.in = (way_in)_i;
    int64_t spent = 0;
    for (int64_t round = 1; round <= 4; round++) {
        trainer->script.items = fixture_catalog();
        for (int64_t i = 0; i < 8; i++) {
            catalog_add_vector(trainer->script.items, WSYNC_INT64, round * 30000 + i);
        }
        fixture_do(trainer, trainer_unregister);
        fixture_do(trainer, trainer_remake_tensors);
        int64_t bare = gpu_bytes_of(trainer);
        snapshots_take(trainer, round);
        snapshots_expect(trainer, round, WSYNC_ERR_TIMEOUT, "");
        spent += gpu_bytes_of(trainer) - bare;
        int64_t bytes = (int64_t)catalog_bytes(trainer->script.items);
        ck_assert_int_ge(spent, 2 * bytes);
        ck_assert_int_le(spent, 2 * (bytes + bytes / 4) + (3 << 20));
    }
}
END_TEST

static wsync_status snapshot_on_a_full_gpu(child_process *self, wsync_error *error) {
    TRY(oracle_write(&self->own.tensors, self->script.version, error));
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = self->script.version;
    wsync_producer *producer = self->own.producer;
    fake_gpu_set_faults((fake_gpu_faults){.out_of_memory = true});
    TRY(wsync_producer_begin_snapshot(producer, &options, error));
    wsync_status status = wsync_producer_add(producer, self->own.tensors.views, NULL, error);
    fake_gpu_set_faults((fake_gpu_faults){0});
    wsync_status finished = wsync_producer_finish_snapshot(producer, NULL, error);
    return finished == status ? status : WSYNC_ERR_INVALID;
}

START_TEST(a_full_gpu_fails_the_call_unless_the_host_may_be_used) {
    fixture_open(GPU_DIRECT);
    catalog_add_vector(fixture.items, WSYNC_FLOAT32, 1000);
    child_process *trainer = fixture_trainer(_i ? "snapshot_device=cuda" : "");
    child_process *engine = fixture_engine("");
    fixture_post(trainer, snapshot_on_a_full_gpu);
    if (_i) {
        fixture_expect(trainer, WSYNC_ERR_OUT_OF_MEMORY, "snapshot_device");
        snapshots_take(trainer, 0);
    } else {
        fixture_expect(trainer, WSYNC_OK, "");
    }
    snapshots_receive(engine, 0);
    ck_assert_str_eq(engine->seen.transport, _i ? "cuda-direct" : "cuda-ipc");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = fixture_case(suite, "cpu");
    TCase *on_gpu = fixture_gpu_case(suite, "gpu", 1);
    const TTest *on_any[] = {consumers_get_the_snapshot_though_the_trainer_overwrites_its_tensors,
                             a_slow_consumer_skips_to_the_newest_and_nothing_is_mapped_again,
                             snapshots_take_one_launch_leak_nothing_and_are_freed_by_release,
                             blocking_publishes_and_snapshots_take_turns,
                             other_tensors_can_be_registered_during_a_transfer};
    for (size_t i = 0; i < COUNT_OF(on_any); i++) {
        tcase_add_loop_test(tests, on_any[i], HOST_TO_HOST, i == 0 ? REAL_GPU : HOST_BY_TCP);
        tcase_add_loop_test(tests, on_any[i], GPU_DIRECT, GPU_DIRECT + (i > 0));
        tcase_add_loop_test(on_gpu, on_any[i], REAL_GPU + GPU_DIRECT,
                            REAL_GPU + GPU_DIRECT + (i < 3));
    }
    tcase_add_loop_test(tests, a_snapshot_of_gpu_tensors_can_be_narrowed_into_host_memory,
                        GPU_DIRECT, GPU_DIRECT + 1);
    tcase_add_loop_test(on_gpu, a_snapshot_of_gpu_tensors_can_be_narrowed_into_host_memory,
                        REAL_GPU + GPU_DIRECT, REAL_GPU + GPU_DIRECT + 1);
    tcase_add_test(tests, with_one_snapshot_the_trainer_waits_for_the_transfer_in_flight);
    tcase_add_test(tests, an_offer_that_was_taken_is_not_withdrawn_for_a_newer_snapshot);
    tcase_add_test(tests, with_no_consumer_a_delivery_times_out_and_its_snapshot_is_still_served);
    tcase_add_test(tests, a_cancel_ends_the_callers_wait_and_not_the_delivery);
    tcase_add_test(tests, a_partial_update_waits_for_the_snapshot_that_it_builds_on);
    tcase_add_test(tests, a_partial_update_does_not_build_on_the_version_before_a_failed_snapshot);
    tcase_add_test(tests, close_lets_a_transfer_end_but_does_not_wait_for_a_busy_consumer);
    tcase_add_test(tests, a_consumer_that_dies_in_a_transfer_is_named_in_the_delivery);
    tcase_add_test(tests, a_forked_child_is_refused_and_leaves_the_delivery_alone);
    tcase_add_loop_test(tests, memory_follows_the_size_of_the_model, 0, WAYS_IN);
    tcase_add_loop_test(tests, a_full_gpu_fails_the_call_unless_the_host_may_be_used, 0, 2);
}
