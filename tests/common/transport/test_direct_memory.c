/* Where a cuda-direct consumer finds tensors that lie in many allocations and pages. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/transport/transport.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/testbed.h"

#define PATIENCE (60 * SECOND)

enum {
    TENSORS = 150, /* enough for all the threads that share and open allocations */
    PAGES = 6
};

static wsync_error error = WSYNC_ERROR_INIT;
static const int64_t shape[] = {4};
static manifest sent;
static wsync_view held[TENSORS];

static const mapping_ops *direct(void) {
    return transport_ops_of(TRANSPORT_CUDA_DIRECT)->mapping;
}

static void list_tensors(wsync_device gpu) {
    for (size_t i = 0; i < TENSORS; i++) {
        char name[16];
        snprintf(name, sizeof name, "t%zu", i);
        assert_ok(
            manifest_add(&sent, span_of_text(name), WSYNC_INT64, 1, shape, NO_TENSOR, &error));
    }
    for (size_t i = 0; i < TENSORS; i++) {
        held[i] = manifest_view(&sent, i);
        held[i].device = gpu;
    }
}

/* Page 3 is missing. Tensors 1, 2 and 5 each cross the start of the page with that number, and the
 * others have an allocation each. Every tensor ends with its own number. */
static void allocate_tensors(wsync_device gpu) {
    const page_ops *pages = device_gpus()->pages;
    void *range = NULL;
    assert_ok(pages->reserve(gpu, PAGES * pages->unit, &range, &error));
    for (size_t i = 0; i < PAGES; i++) {
        char *page = (char *)range + i * pages->unit;
        assert_ok(i == 3 ? WSYNC_OK : pages->create(gpu, page, pages->unit, &error));
    }
    for (int64_t i = 0; i < TENSORS; i++) {
        char *data = i == 1 || i == 2 || i == 5 ? (char *)range + (uint64_t)i * pages->unit - 16
                                                : testbed_allocate(gpu, 32);
        testbed_write(gpu, data + 24, &i, sizeof i);
        held[i].data = data;
    }
}

static wsync_status share(wsync_device gpu, tensor_mapping **served, blob *ticket) {
    static const settings values = {.timeout = PATIENCE};
    route_request request = {.values = &values, .gpu = gpu, .sent = &sent, .held = held};
    return direct()->share(served, &request, ticket, &error);
}

static void check_in_child(wsync_device gpu, int pipe_end) {
    static char ticket[1 << 16];
    FILE *from = fdopen(pipe_end, "r");
    span given = {ticket, fread(ticket, 1, sizeof ticket, from)};
    tensor_mapping *opened = NULL;
    assert_ok(direct()->open(&opened, given, &sent, (mapper){gpu, PATIENCE, NULL}, &error));
    for (int64_t i = 0; i < TENSORS; i++) {
        int64_t found = -1;
        uintptr_t address = direct()->locate(opened, &sent, (size_t)i).address;
        testbed_read(gpu, &found, (char *)address + 24, sizeof found);
        ck_assert_int_eq(found, i);
    }
    direct()->close(opened);
    ck_assert_uint_eq(fake_gpu_count().live_imports, 0);
    _exit(0);
}

START_TEST(each_tensor_is_found_among_allocations_and_pages_with_gaps) {
    wsync_device gpu = testbed_device(_i);
    list_tensors(gpu);
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        check_in_child(gpu, ends[0]);
    }
    allocate_tensors(gpu);
    tensor_mapping *served = NULL;
    blob ticket = {0};
    assert_ok(share(gpu, &served, &ticket));
    ck_assert_int_eq(write(ends[1], ticket.data, ticket.size), ticket.size);
    close(ends[1]);
    int status = 0;
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    direct()->close(served);
    blob_destroy(&ticket);
}
END_TEST

START_TEST(a_tensor_that_runs_into_a_gap_is_not_shared) {
    wsync_device gpu = testbed_device(_i);
    list_tensors(gpu);
    allocate_tensors(gpu);
    held[2].data = (char *)held[2].data + device_gpus()->pages->unit;
    tensor_mapping *served = NULL;
    blob ticket = {0};
    assert_fails(share(gpu, &served, &ticket), WSYNC_ERR_INVALID, "tensor t2 cannot be shared");
    direct()->close(served);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "direct memory");
    TCase *gpu_tests = suite_gpu_case(suite, "gpu", 1);
    const TTest *all[] = {each_tensor_is_found_among_allocations_and_pages_with_gaps,
                          a_tensor_that_runs_into_a_gap_is_not_shared};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        tcase_add_loop_test(tests, all[i], TESTBED_FAKE_GPU, TESTBED_REAL_GPU);
        tcase_add_loop_test(gpu_tests, all[i], TESTBED_REAL_GPU, TESTBED_REAL_GPU + 1);
    }
}
