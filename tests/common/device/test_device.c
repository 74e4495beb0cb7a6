/* What every device promises, on the host, the fake GPU and a real one. */
#include <signal.h>
#include <stdlib.h>

#include "tests/support/fake_gpu.h"
#include "tests/support/testbed.h"

enum {
    BYTES = 8192
};

static wsync_error error = WSYNC_ERROR_INIT;

static void *filled(wsync_device device, uint8_t value) {
    uint8_t bytes[BYTES];
    memset(bytes, value, sizeof bytes);
    void *memory = testbed_allocate(device, BYTES);
    testbed_write(device, memory, bytes, BYTES);
    return memory;
}

static void assert_filled(wsync_device device, const void *memory, uint8_t value) {
    uint8_t bytes[BYTES];
    uint8_t expected[BYTES];
    memset(expected, value, sizeof expected);
    testbed_read(device, bytes, memory, BYTES);
    ck_assert_mem_eq(bytes, expected, BYTES);
}

static copy_batch add_copy(copy_table *table, const void *target, const void *source) {
    copy_box box = {.source = (uintptr_t)source,
                    .target = (uintptr_t)target,
                    .store = true,
                    .source_digest = COPY_NO_DIGEST,
                    .target_digest = COPY_NO_DIGEST,
                    .ndim = 1,
                    .shape = {BYTES},
                    .source_strides = {1},
                    .target_strides = {1},
                    .position_strides = {1}};
    ck_assert(copy_table_add(table, &box));
    return copy_table_cut(table);
}

START_TEST(copies_and_zeroing_run_in_the_order_of_their_stream) {
    wsync_device device = testbed_device(_i);
    void *source = filled(device, 7);
    void *target = filled(device, 1);
    ck_assert_uint_eq((uintptr_t)source % 256, 0);
    testbed_queue_copy(device, NULL, target, source, BYTES);
    assert_ok(device_ops_of(device)->zero(device, source, BYTES, NULL, &error));
    testbed_synchronize(device, NULL);
    assert_filled(device, target, 7);
    assert_filled(device, source, 0);
    testbed_release(device, source);
    testbed_release(device, target);
}
END_TEST

START_TEST(a_table_passed_by_value_may_change_once_the_launch_is_queued) {
    wsync_device device = testbed_device(_i);
    void *source = filled(device, 7);
    void *target = filled(device, 1);
    void *spared = filled(device, 2);
    copy_table table = {0};
    add_copy(&table, spared, source);
    copy_launch launch = {.table = &table, .batch = add_copy(&table, target, source)};
    assert_ok(device_ops_of(device)->launch(device, &launch, NULL, NULL, &error));
    memset(table.bytes, 0xff, table.size);
    copy_table_destroy(&table);
    testbed_synchronize(device, NULL);
    assert_filled(device, target, 7);
    assert_filled(device, spared, 2);
}
END_TEST

START_TEST(a_kernel_reaches_pinned_memory_until_the_last_unpin) {
    wsync_device device = testbed_device(_i);
    const device_ops *ops = device_ops_of(device);
    void *source = filled(device, 7);
    void *host = filled(WSYNC_CPU, 1);
    void *mapped = NULL;
    assert_ok(ops->pin(device, host, BYTES, &mapped, &error));
    assert_ok(ops->pin(device, host, BYTES, &mapped, &error));
    ops->unpin(device, host);

    copy_table table = {0};
    copy_launch launch = {.table = &table, .batch = add_copy(&table, mapped, source)};
    void *uploaded = testbed_allocate(device, table.size);
    testbed_write(device, uploaded, table.bytes, table.size);
    launch.uploaded = uploaded;
    assert_ok(ops->launch(device, &launch, NULL, NULL, &error));
    testbed_synchronize(device, NULL);
    assert_filled(WSYNC_CPU, host, 7);
    ops->unpin(device, host);
    assert_ok(ops->pin(device, host, BYTES, &mapped, &error));
    copy_table_destroy(&table);
}
END_TEST

START_TEST(a_fence_that_was_never_recorded_has_passed) {
    wsync_device device = testbed_device(_i);
    device_fence *fence = NULL;
    assert_ok(device_ops_of(device)->fence_create(device, &fence, &error));
    assert_ok(device_wait(device, fence, 0, NULL, &error));
    device_ops_of(device)->fence_destroy(device, fence);
}
END_TEST

START_TEST(an_impossible_allocation_is_refused_and_the_next_one_works) {
    wsync_device device = testbed_device(_i);
    void *memory = NULL;
    assert_fails(device_ops_of(device)->allocate(device, UINT64_C(1) << 50, &memory, &error),
                 WSYNC_ERR_OUT_OF_MEMORY, "1125899906842624 bytes");
    ck_assert_int_ne(device_ops_of(device)->allocate(device, UINT64_MAX, &memory, NULL), WSYNC_OK);
    assert_filled(device, filled(device, 3), 3);
}
END_TEST

START_TEST(a_stream_waits_for_a_fence_in_another) {
    wsync_device device = testbed_device(_i);
    const gpu_backend *gpus = device_gpus();
    void *first = filled(device, 7);
    void *second = filled(device, 1);
    void *third = filled(device, 2);
    wsync_stream writer = testbed_stream_create(device);
    wsync_stream reader = testbed_stream_create(device);
    device_fence *written = NULL;
    assert_ok(gpus->ops.fence_create(device, &written, &error));
    testbed_queue_delay(device, writer, 30 * MILLISECOND);
    testbed_queue_copy(device, writer, second, first, BYTES);
    assert_ok(gpus->ops.fence_record(device, written, writer, &error));
    assert_ok(gpus->stream_wait(device, reader, written, &error));
    gpus->ops.fence_destroy(device, written);
    testbed_queue_copy(device, reader, third, second, BYTES);
    testbed_synchronize(device, reader);
    assert_filled(device, third, 7);
}
END_TEST

START_TEST(a_wait_for_a_stuck_stream_times_out_or_is_cancelled) {
    wsync_device device = testbed_device(_i);
    const device_ops *ops = device_ops_of(device);
    device_fence *fence = NULL;
    assert_ok(ops->fence_create(device, &fence, &error));
    testbed_queue_delay(device, NULL, _i == TESTBED_REAL_GPU ? 2 * SECOND : 100 * SECOND);
    assert_ok(ops->fence_record(device, fence, NULL, &error));
    assert_fails(device_wait(device, fence, 70 * MILLISECOND, NULL, &error), WSYNC_ERR_TIMEOUT,
                 "cuda:0 did not finish");
    waiter cancel;
    waiter_init(&cancel, NULL, NULL);
    atomic_store(&cancel.cancelled, true);
    assert_fails(device_wait(device, fence, 60 * SECOND, &cancel, &error), WSYNC_ERR_CANCELLED,
                 "cancelled");
    ops->fence_destroy(device, fence);
}
END_TEST

static bool stop_for_a_while(void *context, const wsync_progress *progress) {
    (void)context, (void)progress;
    clock_sleep(300 * MILLISECOND);
    return true;
}

/* The fake GPU starts its work only after a few queries. */
START_TEST(a_process_that_was_stopped_does_not_blame_the_gpu) {
    wsync_device device = testbed_device(TESTBED_FAKE_GPU);
    const device_ops *ops = device_ops_of(device);
    device_fence *fence = NULL;
    assert_ok(ops->fence_create(device, &fence, &error));
    testbed_queue_delay(device, NULL, 0);
    assert_ok(ops->fence_record(device, fence, NULL, &error));
    waiter stopper;
    waiter_init(&stopper, stop_for_a_while, NULL);
    clock_sleep(WAITER_INTERVAL);
    assert_ok(device_wait(device, fence, 200 * MILLISECOND, &stopper, &error));
    ops->fence_destroy(device, fence);
}
END_TEST

START_TEST(an_allocation_is_found_from_its_middle_and_a_reused_address_has_a_new_id) {
    wsync_device device = testbed_device(_i);
    const gpu_backend *gpus = device_gpus();
    device_allocation before;
    device_allocation after;
    char *memory = testbed_allocate(device, BYTES);
    assert_ok(gpus->find_allocation(device, memory + 100, &before, &error));
    ck_assert_ptr_eq(before.base, memory);
    ck_assert_uint_ge(before.size, BYTES);
    ck_assert(gpus->is_live(&before));
    testbed_release(device, memory);
    ck_assert(!gpus->is_live(&before));
    assert_ok(gpus->find_allocation(device, testbed_allocate(device, BYTES), &after, &error));
    ck_assert_uint_ne(after.id, before.id);
    ck_assert(!gpus->is_live(&before) && gpus->is_live(&after));
    assert_fails(gpus->find_allocation(device, &after, &after, &error), WSYNC_ERR_INVALID,
                 "not in the memory of cuda:0");
}
END_TEST

START_TEST(a_gpu_is_found_by_its_uuid_in_any_order) {
    gpu_uuid uuid;
    wsync_device found = WSYNC_CPU;
    fake_gpu_install("01");
    assert_ok(device_gpus()->describe(WSYNC_CUDA(1), &uuid, NULL, 0, &error));
    ck_assert_str_eq(device_uuid_text(&uuid).text, "GPU-f1f1f1f1-f1f1-f1f1-f1f1-f1f1f1f1f1f1");
    fake_gpu_install("10");
    ck_assert(device_find_gpu(&uuid, &found));
    ck_assert_str_eq(device_name(found).text, "cuda:0");
    fake_gpu_install("0");
    ck_assert(!device_find_gpu(&uuid, &found));
    assert_fails(device_check(WSYNC_CUDA(1), &error), WSYNC_ERR_DEVICE,
                 "cannot use cuda:1: this process sees only 1 GPU");
}
END_TEST

START_TEST(without_a_visible_gpu_the_host_works_and_cuda_says_why_not) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_ok(device_check(WSYNC_CPU, &error));
    assert_fails(device_check(WSYNC_CUDA(0), &error), WSYNC_ERR_DEVICE, "cannot use cuda:0: ");
    assert_fails(device_check(-3, &error), WSYNC_ERR_INVALID, "not a device");
    device_trace_begin("range");
    device_trace_end();
}
END_TEST

START_TEST(a_host_handle_opens_only_the_memory_that_it_was_made_for) {
    const device_ops *ops = device_ops_of(WSYNC_CPU);
    void *memory = filled(WSYNC_CPU, 7);
    void *opened = NULL;
    device_handle handle;
    assert_ok(ops->export_memory(WSYNC_CPU, memory, &handle, &error));
    assert_fails(ops->import_memory(WSYNC_CPU, &handle, BYTES + 1, &opened, &error),
                 WSYNC_ERR_PROTOCOL, "8192 bytes, not 8193");
    device_handle same_id_elsewhere = handle;
    same_id_elsewhere.bytes[0] ^= 1;
    assert_fails(ops->import_memory(WSYNC_CPU, &same_id_elsewhere, BYTES, &opened, &error),
                 WSYNC_ERR_RESOURCE, "another IPC namespace");
    assert_ok(ops->import_memory(WSYNC_CPU, &handle, BYTES, &opened, &error));
    ops->release(WSYNC_CPU, memory);
    assert_filled(WSYNC_CPU, opened, 7);
    ops->close_import(WSYNC_CPU, opened);
    assert_fails(ops->import_memory(WSYNC_CPU, &handle, BYTES, &opened, &error), WSYNC_ERR_RESOURCE,
                 "not here");
}
END_TEST

START_TEST(the_fake_gpu_shows_a_missing_fence) {
    wsync_device device = testbed_device(TESTBED_FAKE_GPU);
    void *target = testbed_allocate(device, BYTES);
    wsync_stream stream = testbed_stream_create(device);
    testbed_queue_copy(device, stream, target, filled(device, 7), BYTES);
    assert_filled(device, target, FAKE_GPU_POISON);
    testbed_synchronize(device, stream);
    assert_filled(device, target, 7);
}
END_TEST

START_TEST(the_host_cannot_touch_the_memory_of_the_fake_gpu) {
    volatile char *memory = testbed_allocate(testbed_device(TESTBED_FAKE_GPU), BYTES);
    signal(SIGSEGV, SIG_DFL);
    *memory = 1;
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "device");
    TCase *gpu_tests = suite_gpu_case(suite, "device on a GPU", 1);
    testbed_add_test(tests, gpu_tests, copies_and_zeroing_run_in_the_order_of_their_stream);
    testbed_add_test(tests, gpu_tests,
                     a_table_passed_by_value_may_change_once_the_launch_is_queued);
    testbed_add_test(tests, gpu_tests, a_kernel_reaches_pinned_memory_until_the_last_unpin);
    testbed_add_test(tests, gpu_tests, a_fence_that_was_never_recorded_has_passed);
    testbed_add_test(tests, gpu_tests, an_impossible_allocation_is_refused_and_the_next_one_works);
    tcase_add_test(tests, a_process_that_was_stopped_does_not_blame_the_gpu);
    for (int kind = TESTBED_FAKE_GPU; kind <= TESTBED_REAL_GPU; kind++) {
        TCase *chosen = kind == TESTBED_FAKE_GPU ? tests : gpu_tests;
        tcase_add_loop_test(chosen, a_stream_waits_for_a_fence_in_another, kind, kind + 1);
        tcase_add_loop_test(chosen, a_wait_for_a_stuck_stream_times_out_or_is_cancelled, kind,
                            kind + 1);
        tcase_add_loop_test(
            chosen, an_allocation_is_found_from_its_middle_and_a_reused_address_has_a_new_id, kind,
            kind + 1);
    }
    tcase_add_test(tests, a_gpu_is_found_by_its_uuid_in_any_order);
    tcase_add_test(tests, without_a_visible_gpu_the_host_works_and_cuda_says_why_not);
    tcase_add_test(tests, a_host_handle_opens_only_the_memory_that_it_was_made_for);
    tcase_add_test(tests, the_fake_gpu_shows_a_missing_fence);
    tcase_add_test_raise_signal(tests, the_host_cannot_touch_the_memory_of_the_fake_gpu, SIGSEGV);
}
