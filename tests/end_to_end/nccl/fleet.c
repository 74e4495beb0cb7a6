#include "tests/end_to_end/nccl/fleet.h"

#include <stdio.h>

#include "tests/support/fake_gpu.h"

static bool reports_deaths;

void fleet_open_fixture(variant chosen) {
    fixture_open(GPU_DIRECT + (chosen == REAL ? REAL_GPU : 0));
    nccl_spies_reset();
    reports_deaths = chosen == FAKE_THAT_SEES_DEATHS;
    catalog_add_model(fixture.items);
}

/* Otherwise `auto` would take cuda-ipc between two fake cards. */
static wsync_status refuse_peers(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    fake_gpu_set_faults((fake_gpu_faults){.refuse_peers = true});
    return WSYNC_OK;
}

child_process *fleet_equip(child_process *self, child_process_step *open) {
    nccl_spy_of(self)->reports_deaths = reports_deaths;
    fixture_do(self, nccl_spy_plant);
    fixture_do(self, refuse_peers);
    fixture_do(self, open);
    return self;
}

child_process *fleet_add_engine(const char *more) {
    child_process *self = fleet_equip(fixture_cast_engine(more), engine_open);
    fixture_do(self, engine_connect);
    return self;
}

/* Real chunks are larger than NCCL's buffers, so that its kernels do wait for each other. */
void fleet_open(variant chosen, const char *more, size_t engines) {
    fleet_open_fixture(chosen);
    if (chosen == REAL) {
        catalog_add_vector(fixture.items, WSYNC_INT64, 20 << 20);
    }
    char joined[256];
    snprintf(joined, sizeof joined,
             "transport=nccl accept_timeout=60 accept_grace=60 slots=3 %s %s",
             chosen == REAL ? "chunk_size=16MiB" : "", more);
    fleet_equip(fixture_cast_trainer(joined), trainer_open);
    while (fixture.engine_count < engines) {
        fleet_add_engine("");
    }
}

nccl_spy *fleet_trainer_spy(void) {
    return nccl_spy_of(fixture.trainer);
}

void fleet_sync(int64_t version) {
    fixture_sync(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        ck_assert_str_eq(fixture_entry(fixture.engines[i])->transport, "nccl");
    }
}

void fleet_sync_thrice(void) {
    static int64_t first = 100;
    first += 2;
    fleet_sync(first);
    fleet_sync(first + 1);
    fleet_sync(first);
}

void fleet_start_and_hold(int64_t version, child_process *engine) {
    nccl_spy *spy = nccl_spy_of(engine);
    spy->held_call = spy->calls + 4;
    fixture_start_update(version);
    nccl_spy_await_hold(engine);
    clock_sleep(100 * MILLISECOND);
}

void fleet_expect_loss(const child_process *lost, const char *reason) {
    ck_assert_int_eq(fixture_entry(lost)->outcome, WSYNC_FAILED);
    assert_contains(fixture_entry(lost)->reason, reason);
}

void fleet_expect_commits(int64_t version, const child_process *except) {
    size_t committed = 0;
    for (size_t i = 0; i < fixture.engine_count; i++) {
        if (fixture.engines[i] != except) {
            fixture_expect_ready(fixture.engines[i], version);
            committed++;
        }
    }
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, committed);
}

usage fleet_usage_of(child_process *self) {
    fixture_do(self, nccl_spy_measure);
    return self->seen.used;
}

void fleet_add_test(Suite *suite, const char *name, const TTest *test, variant last_fake,
                    bool on_gpu) {
    tcase_add_loop_test(fixture_case(suite, name), test, FAKE, last_fake + 1);
    if (on_gpu) {
        tcase_add_loop_test(fixture_gpu_case(suite, name, 1), test, REAL, REAL + 1);
    }
}
