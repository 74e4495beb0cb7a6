#include "tests/end_to_end/rdma/ucx_spy.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/transport/rdma/ucx_library.h"
#include "tests/support/suite.h"

enum {
    IO_ERROR = -3
};

static ucx_spy *spy;
static ucx_functions real;
static bool is_stalled;

ucx_spy *ucx_spy_create(void) {
    spy = mmap(NULL, sizeof *spy, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(spy != MAP_FAILED);
    return spy;
}

static ucx_result open_endpoint(void *worker, const ucx_endpoint_options *options, void **made) {
    spy->connections++;
    if (spy->faulty_read == 0 && spy->signal != 0) {
        kill(spy->victim, atomic_exchange(&spy->signal, 0));
        clock_sleep(50 * MILLISECOND);
    }
    return real.endpoint_open(worker, options, made);
}

static void *close_endpoint(void *endpoint, const ucx_request_options *options) {
    is_stalled = false;
    return real.endpoint_close(endpoint, options);
}

static ucx_result unpack_key(void *endpoint, const void *packed, void **key) {
    return (ucx_result)(spy->refuses_keys ? IO_ERROR : real.key_unpack(endpoint, packed, key));
}

static void give_version(unsigned *major, unsigned *minor, unsigned *patch) {
    real.version(major, minor, patch);
    *minor += spy->is_other_release;
}

static ucx_result give_result(void *request) {
    return (ucx_result)(is_stalled ? UCX_IN_PROGRESS : real.request_result(request));
}

static void *start_read(void *endpoint, void *target, size_t size, uint64_t source, void *key,
                        const ucx_request_options *options) {
    if (++spy->reads < spy->faulty_read) {
        return real.read(endpoint, target, size, source, key, options);
    }
    if (spy->failures > 0) {
        spy->failures--;
        return (void *)(intptr_t)IO_ERROR; // NOLINT(performance-no-int-to-ptr): as UCX does
    }
    is_stalled = spy->stalls;
    int number = atomic_exchange(&spy->signal, 0);
    /* Another process is hit first, so that it cannot serve the read in time. */
    if (number != 0 && spy->victim != getpid()) {
        kill(spy->victim, number);
        clock_sleep(50 * MILLISECOND);
    }
    size_t shift = spy->corrupts ? 8 : 0;
    void *request = real.read(endpoint, target, size - shift, source + shift, key, options);
    if (number != 0 && spy->victim == getpid()) {
        kill(spy->victim, number);
    }
    return request;
}

wsync_status ucx_spy_plant(child_process *self, wsync_error *error) {
    (void)self;
    TRY(ucx_load(getenv("WEIGHTSYNC_UCX_LIBRARY"), error));
    real = ucx;
    ucx.endpoint_open = open_endpoint;
    ucx.endpoint_close = close_endpoint;
    ucx.key_unpack = unpack_key;
    ucx.request_result = give_result;
    ucx.version = give_version;
    ucx.read = start_read;
    return WSYNC_OK;
}
