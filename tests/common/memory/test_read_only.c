/* Buffers that other processes map for reading: who gets them, and what they cannot do. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/memory/page_server.h"
#include "common/memory/page_socket_file.h"
#include "common/memory/shared_buffer.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/testbed.h"

#define PATIENCE (60 * SECOND)

enum {
    BYTES = 4096,
    ANOTHER_USER = 54321,
    REFUSED = 7 /* a child's exit status */
};

static wsync_error error = WSYNC_ERROR_INIT;

/* The child reads the buffer, and then runs `next` on it. Gives the child's status. */
static int read_in_child(wsync_device device, void (*next)(shared_buffer *opened)) {
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        char text[512] = "";
        shared_buffer opened;
        span ticket = {text, (size_t)read(ends[0], text, sizeof text)};
        mapper user = {device, PATIENCE, NULL};
        assert_ok(shared_buffer_open_for_reading(&opened, ticket, user, &error));
        testbed_read(device, text, opened.data, 6);
        ck_assert_str_eq(text, "hello");
        next(&opened);
        _exit(0);
    }
    shared_buffer made;
    blob ticket = {0};
    assert_ok(shared_buffer_create_for_readers(&made, device, BYTES, PATIENCE, &error));
    testbed_write(device, made.data, "hello", 6);
    assert_ok(shared_buffer_ticket(&made, &ticket, &error));
    ck_assert_int_eq(write(ends[1], ticket.data, ticket.size), ticket.size);
    int status = 0;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    char text[6] = "";
    testbed_read(device, text, made.data, sizeof text);
    ck_assert_str_eq(text, "hello");
    shared_buffer_close(&made);
    blob_destroy(&ticket);
    return status;
}

static void exit_refused(int number) {
    (void)number;
    _exit(REFUSED);
}

static void overwrite(shared_buffer *opened) {
    wsync_device device = opened->device;
    (void)signal(SIGSEGV, exit_refused);
    if (device_ops_of(device)->zero(device, opened->data, BYTES, NULL, NULL) != WSYNC_OK ||
        device_wait_for_stream(device, NULL, PATIENCE, NULL, NULL) != WSYNC_OK) {
        _exit(REFUSED);
    }
}

START_TEST(a_write_through_the_mapping_faults) {
    int status = read_in_child(testbed_device(_i), overwrite);
    ck_assert(WIFEXITED(status) && WEXITSTATUS(status) == REFUSED);
}
END_TEST

static void read_by_gpu(shared_buffer *opened) {
    void *mapped = NULL;
    char text[6] = "";
    assert_ok(device_check(WSYNC_CUDA(0), &error));
    assert_ok(shared_buffer_pin(opened, WSYNC_CUDA(0), &mapped, &error));
    void *copy = testbed_allocate(WSYNC_CUDA(0), BYTES);
    testbed_write(WSYNC_CUDA(0), copy, mapped, sizeof text);
    testbed_read(WSYNC_CUDA(0), text, copy, sizeof text);
    ck_assert_str_eq(text, "hello");
}

START_TEST(a_gpu_reads_host_memory_whether_or_not_it_pins_it_read_only) {
    if (_i != TESTBED_REAL_GPU) {
        fake_gpu_install("0");
        fake_gpu_set_faults((fake_gpu_faults){.no_read_only_pins = _i == 0});
    }
    ck_assert_int_eq(read_in_child(WSYNC_CPU, read_by_gpu), 0);
}
END_TEST

/* ---- The server of pages ---- */

static page_range own;
static page_server *server;
static page_range mapped;

static page_key serve(testbed_kind kind, int64_t timeout) {
    wsync_device gpu = testbed_device(kind);
    device_allocation page;
    assert_ok(page_range_allocate(&own, gpu, BYTES, &error));
    assert_ok(device_gpus()->find_allocation(gpu, own.data, &page, &error));
    assert_ok(page_server_start(&server, gpu, &page, 1, timeout, &error));
    return *page_server_key(server);
}

static void clean_up(void) {
    page_range_close(&mapped);
    page_server_stop(server);
    page_range_close(&own);
}

static wsync_status map_by(const page_key *key, int64_t timeout, waiter *cancel) {
    span sizes = {(const char *)&own.size, sizeof own.size};
    return page_range_map(&mapped, key, sizes, (mapper){own.device, timeout, cancel}, &error);
}

START_TEST(the_socket_name_alone_gets_no_page) {
    page_key key = serve(TESTBED_FAKE_GPU, PATIENCE);
    page_key guessed = key;
    guessed.secret[_i] ^= 1;
    assert_fails(map_by(&guessed, PATIENCE, NULL), WSYNC_ERR_RESOURCE, "cannot receive");
    ck_assert_uint_eq(fake_gpu_count().imports, 0);
    assert_ok(map_by(&key, PATIENCE, NULL));
    clean_up();
}
END_TEST

/* Only root can be two users. */
START_TEST(another_user_gets_no_page_even_with_the_key) {
    page_key key = serve(TESTBED_FAKE_GPU, PATIENCE);
    pid_t child = fork();
    if (child == 0 && seteuid(ANOTHER_USER) == 0) {
        assert_fails(map_by(&key, PATIENCE, NULL), WSYNC_ERR_RESOURCE, "another user's");
        /* A listener is known by the user who began to listen. */
        int listener = page_socket_listen(key.name + 1);
        ck_assert_int_eq(seteuid(0), 0);
        ck_assert(listener >= 0 && page_socket_connect(key.name + 1) < 0 && errno == EACCES);
        ck_assert_int_eq(seteuid(ANOTHER_USER), 0);
        ck_assert(page_socket_accept(listener) < 0 && errno == EACCES);
    }
    if (child == 0) {
        _exit(0);
    }
    int status = 0;
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    clean_up();
}
END_TEST

START_TEST(a_page_that_took_the_address_of_the_offered_one_is_not_handed_out) {
    page_key key = serve(_i, PATIENCE);
    device_gpus()->pages->unmap(own.device, own.data, own.size);
    assert_ok(device_gpus()->pages->create(own.device, own.data, own.size, &error));
    assert_fails(map_by(&key, PATIENCE, NULL), WSYNC_ERR_PEER, "has been given back");
    clean_up();
}
END_TEST

/* cuMemUnmap alone would pull the page from under the copy, and end the context. */
START_TEST(closing_pages_waits_for_the_work_that_reads_them) {
    page_key key = serve(_i, PATIENCE);
    wsync_device gpu = own.device;
    char text[6] = "";
    testbed_write(gpu, own.data, "hello", sizeof text);
    assert_ok(map_by(&key, PATIENCE, NULL));
    void *copy = testbed_allocate(gpu, BYTES);
    wsync_stream stream = testbed_stream_create(gpu);
    testbed_queue_delay(gpu, stream, 100 * MILLISECOND);
    testbed_queue_copy(gpu, stream, copy, mapped.data, BYTES);
    page_range_close(&mapped);
    testbed_read(gpu, text, copy, sizeof text);
    ck_assert_str_eq(text, "hello");
    clean_up();
}
END_TEST

START_TEST(sizes_that_are_not_the_pages_are_refused) {
    page_key key = serve(TESTBED_FAKE_GPU, PATIENCE);
    const uint64_t claimed[][2] = {{BYTES, BYTES}, {0, BYTES}, {UINT64_MAX, BYTES}};
    span sizes = {(const char *)claimed[_i], sizeof claimed[_i]};
    ck_assert_int_ne(
        page_range_map(&mapped, &key, sizes, (mapper){own.device, PATIENCE, NULL}, NULL), WSYNC_OK);
    ck_assert_ptr_null(mapped.data);
    clean_up();
}
END_TEST

START_TEST(clients_that_never_ask_are_disconnected_and_keep_nobody_out) {
    page_key key = serve(TESTBED_FAKE_GPU, 100 * MILLISECOND);
    struct pollfd idle[20];
    for (size_t i = 0; i < COUNT_OF(idle); i++) {
        idle[i] = (struct pollfd){page_socket_connect(key.name), POLLIN, 0};
    }
    assert_ok(map_by(&key, PATIENCE, NULL));
    for (size_t i = 0; i < COUNT_OF(idle); i++) {
        char byte = 0;
        ck_assert_int_eq(poll(&idle[i], 1, 60000), 1);
        ck_assert_int_eq(recv(idle[i].fd, &byte, 1, 0), 0);
    }
    clean_up();
}
END_TEST

START_TEST(the_wait_for_a_server_that_never_answers_ends) {
    (void)serve(TESTBED_FAKE_GPU, PATIENCE);
    page_key mute = {.name = identity_random()};
    ck_assert_int_ge(page_socket_listen(mute.name), 0);
    assert_fails(map_by(&mute, 50 * MILLISECOND, NULL), WSYNC_ERR_TIMEOUT, "sent no page");
    waiter cancelled;
    waiter_init(&cancelled, NULL, NULL);
    atomic_store(&cancelled.cancelled, true);
    ck_assert_int_eq(map_by(&mute, PATIENCE, &cancelled), WSYNC_ERR_CANCELLED);
    clean_up();
}
END_TEST

static bool has_file(uint64_t name) {
    struct sockaddr_un address = page_socket_file_address(name);
    return access(address.sun_path, F_OK) == 0;
}

START_TEST(only_the_old_files_that_nobody_listens_on_are_removed) {
    uint64_t names[] = {identity_random(), identity_random(), identity_random()};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct sockaddr_un address = page_socket_file_address(names[i]);
        int bound = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        ck_assert_int_eq(bind(bound, (struct sockaddr *)&address, sizeof address), 0);
        ck_assert_int_eq(i == 1 ? listen(bound, 1) : close(bound), 0);
        ck_assert(i == 2 || utimes(address.sun_path, (struct timeval[2]){0}) == 0);
    }
    page_key key = serve(TESTBED_FAKE_GPU, PATIENCE);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        ck_assert_int_eq(has_file(names[i]), i != 0);
        page_socket_file_remove(names[i]);
    }
    ck_assert(has_file(key.name));
    clean_up();
    ck_assert(!has_file(key.name));
}
END_TEST

START_TEST(a_container_that_shares_neither_address_is_told_what_to_share) {
    page_key key = serve(TESTBED_FAKE_GPU, PATIENCE);
    page_socket_file_remove(key.name);
    pid_t child = fork();
    if (child == 0) {
        if (isolation_enter_network("10.9.0.1")) {
            assert_fails(map_by(&key, PATIENCE, NULL), WSYNC_ERR_RESOURCE, "/dev/shm or a network");
        }
        _exit(0);
    }
    int status = 0;
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    clean_up();
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "read only");
    TCase *gpu_tests = suite_gpu_case(suite, "gpu", 1);
    testbed_add_test(tests, gpu_tests, a_write_through_the_mapping_faults);
    testbed_add_test(tests, gpu_tests, a_gpu_reads_host_memory_whether_or_not_it_pins_it_read_only);
    const TTest *on_gpus[] = {a_page_that_took_the_address_of_the_offered_one_is_not_handed_out,
                              closing_pages_waits_for_the_work_that_reads_them};
    for (size_t i = 0; i < COUNT_OF(on_gpus); i++) {
        tcase_add_loop_test(tests, on_gpus[i], TESTBED_FAKE_GPU, TESTBED_REAL_GPU);
        tcase_add_loop_test(gpu_tests, on_gpus[i], TESTBED_REAL_GPU, TESTBED_REAL_GPU + 1);
    }
    tcase_add_loop_test(tests, the_socket_name_alone_gets_no_page, 0, 2);
    tcase_add_test(tests, another_user_gets_no_page_even_with_the_key);
    tcase_add_loop_test(tests, sizes_that_are_not_the_pages_are_refused, 0, 3);
    tcase_add_test(tests, clients_that_never_ask_are_disconnected_and_keep_nobody_out);
    tcase_add_test(tests, the_wait_for_a_server_that_never_answers_ends);
    tcase_add_test(tests, only_the_old_files_that_nobody_listens_on_are_removed);
    tcase_add_test(tests, a_container_that_shares_neither_address_is_told_what_to_share);
}
