#include "tests/end_to_end/rdma/fabric.h"

#include <stdio.h>

#include "tests/end_to_end/shards/sharded_job.h"

int fabric_timeout(void) {
    return (int)suite_number("TEST_RDMA_TIMEOUT", 2);
}

void fabric_add_test(Suite *suite, const char *name, const TTest *test, bool on_gpu) {
    TCase *with_gpu = on_gpu ? sharded_job_gpu_case(suite, name) : NULL;
    if (!real_ucx_is_installed()) {
        return;
    }
    tcase_add_loop_test(sharded_job_case(suite, name), test, HOST_TO_HOST, HOST_TO_HOST + 1);
    if (on_gpu) {
        tcase_add_loop_test(with_gpu, test, REAL_GPU + GPU_BY_IPC, REAL_GPU + GPU_BY_IPC + 1);
    }
}

void fabric_open(int index) {
    real_ucx_enter();
    fixture_open(index);
    catalog_add_model(fixture.items);
}

const char *fabric_settings(const char *more) {
    static char joined[200];
    snprintf(joined, sizeof joined, "transport=rdma accept_timeout=90 rdma_memory=%s %s",
             fixture.is_real ? "cuda" : "auto", more);
    return joined;
}

child_process *fabric_trainer(const char *more) {
    char joined[128];
    snprintf(joined, sizeof joined, "accept_grace=90 %s", more);
    return fixture_trainer(fabric_settings(joined));
}

child_process *fabric_engine(const char *more) {
    child_process *self = fixture_engine(fabric_settings(more));
    fixture_do(self, engine_connect);
    return self;
}

void fabric_sync(int64_t version) {
    fixture_sync(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        ck_assert_str_eq(fixture_entry(fixture.engines[i])->transport, "rdma");
    }
}

void fabric_sync_thrice(void) {
    static int64_t first = 100;
    first += 2;
    fabric_sync(first);
    fabric_sync(first + 1);
    fabric_sync(first);
}
