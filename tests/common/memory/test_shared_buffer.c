/* One buffer and its ticket, without a group. */
#include <sys/wait.h>
#include <unistd.h>

#include "common/memory/shared_buffer.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/testbed.h"

static wsync_error error = WSYNC_ERROR_INIT;
static shared_buffer made;
static shared_buffer opened;
static blob ticket;

static void make(wsync_device device) {
    assert_ok(shared_buffer_create(&made, device, 4096, &error));
    assert_ok(shared_buffer_ticket(&made, &ticket, &error));
}

static void clean_up(void) {
    shared_buffer_close(&opened);
    shared_buffer_close(&made);
    blob_destroy(&ticket);
}

START_TEST(another_process_writes_through_the_ticket) {
    wsync_device device = testbed_device(_i);
    int ends[2];
    char text[256] = "";
    ck_assert_int_eq(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        ssize_t size = read(ends[0], text, sizeof text);
        assert_ok(shared_buffer_open(&opened, (span){text, (size_t)size}, device, &error));
        testbed_write(device, (char *)opened.data + opened.size - 6, "hello", 6);
        shared_buffer_close(&opened);
        _exit(0);
    }
    make(device);
    ck_assert_int_eq(write(ends[1], ticket.data, ticket.size), ticket.size);
    int status = 0;
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    testbed_read(device, text, (char *)made.data + 4090, 6);
    ck_assert_str_eq(text, "hello");
    clean_up();
}
END_TEST

START_TEST(in_one_process_it_lives_until_its_last_user_closes_it) {
    wsync_device device = testbed_device(_i);
    char text[6] = "";
    make(device);
    testbed_write(device, made.data, "hello", sizeof text);
    assert_ok(shared_buffer_open(&opened, blob_span(&ticket), device, &error));
    ck_assert_ptr_eq(opened.data, made.data);
    shared_buffer_close(&made);
    testbed_read(device, text, opened.data, sizeof text);
    ck_assert_str_eq(text, "hello");
    shared_buffer_close(&opened);
    assert_fails(shared_buffer_open(&opened, blob_span(&ticket), device, &error), WSYNC_ERR_PEER,
                 "no longer exists");
    clean_up();
}
END_TEST

START_TEST(a_ticket_that_is_cut_short_or_for_the_other_memory_is_refused) {
    fake_gpu_install("0");
    make(WSYNC_CPU);
    for (size_t size = 0; size < ticket.size; size++) {
        ck_assert_int_eq(shared_buffer_open(&opened, (span){ticket.data, size}, WSYNC_CPU, &error),
                         WSYNC_ERR_PROTOCOL);
    }
    assert_fails(shared_buffer_open(&opened, blob_span(&ticket), WSYNC_CUDA(0), &error),
                 WSYNC_ERR_MISMATCH, "host memory cannot be mapped for cuda:0");
    clean_up();
}
END_TEST

START_TEST(another_gpu_of_the_process_needs_peer_access) {
    fake_gpu_install("01");
    make(WSYNC_CUDA(1));
    fake_gpu_set_faults((fake_gpu_faults){.refuse_peers = true});
    ck_assert_int_ne(shared_buffer_open(&opened, blob_span(&ticket), WSYNC_CUDA(0), &error),
                     WSYNC_OK);
    fake_gpu_set_faults((fake_gpu_faults){0});
    assert_ok(shared_buffer_open(&opened, blob_span(&ticket), WSYNC_CUDA(0), &error));
    clean_up();
    ck_assert_uint_eq(fake_gpu_count().live_allocations, 0);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "shared buffer");
    TCase *gpu_tests = suite_gpu_case(suite, "gpu", 1);
    testbed_add_test(tests, gpu_tests, another_process_writes_through_the_ticket);
    testbed_add_test(tests, gpu_tests, in_one_process_it_lives_until_its_last_user_closes_it);
    tcase_add_test(tests, a_ticket_that_is_cut_short_or_for_the_other_memory_is_refused);
    tcase_add_test(tests, another_gpu_of_the_process_needs_peer_access);
}
