#include "tests/end_to_end/nccl/fleet.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "tests/support/fake_gpu.h"

static bool reports_deaths;
static child_process *ranks[FLEET_MOST_RANKS];
static int rank_count;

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

static void prepare(child_process *self) {
    nccl_spy_of(self)->reports_deaths = reports_deaths;
    fixture_do(self, nccl_spy_plant);
    fixture_do(self, refuse_peers);
}

child_process *fleet_equip(child_process *self, child_process_step *open) {
    prepare(self);
    fixture_do(self, open);
    return self;
}

child_process *fleet_add_engine(const char *more) {
    child_process *self = fleet_equip(fixture_cast_engine(more), engine_open);
    fixture_do(self, engine_connect);
    return self;
}

/* Real chunks are larger than NCCL's buffers, so that its kernels do wait for each other. */
child_process *fleet_cast_trainer(variant chosen, const char *more) {
    char joined[256];
    snprintf(joined, sizeof joined,
             "transport=nccl accept_timeout=60 accept_grace=60 slots=3 %s %s",
             chosen == REAL ? "chunk_size=16MiB" : "", more);
    return fixture_cast_trainer(joined);
}

void fleet_open(variant chosen, const char *more, size_t engines) {
    fleet_open_fixture(chosen);
    if (chosen == REAL) {
        catalog_add_vector(fixture.items, WSYNC_INT64, 20 << 20);
    }
    fleet_equip(fleet_cast_trainer(chosen, more), trainer_open);
    while (fixture.engine_count < engines) {
        fleet_add_engine("");
    }
}

static wsync_status set_variables(child_process *self, wsync_error *error) {
    (void)error;
    char text[512];
    snprintf(text, sizeof text, "%s", self->script.variables);
    char *rest = NULL;
    for (char *name = strtok_r(text, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
        char *equals = strchr(name, '=');
        *equals = '\0';
        setenv(name, equals + 1, 1);
    }
    return WSYNC_OK;
}

void fleet_set_variables(child_process *self, const char *variables) {
    snprintf(self->script.variables, sizeof self->script.variables, "%s", variables);
    fixture_do(self, set_variables);
}

catalog *fleet_part_of_model(size_t first, size_t end, int64_t rows) {
    catalog *part = fixture_catalog();
    for (size_t i = first; i < end; i++) {
        item *kept = &part->items[part->count++];
        *kept = fixture.items->items[i];
        kept->shape[0] = SMALLER(kept->shape[0], rows);
    }
    return part;
}

/* They open side by side, since CUDA takes a while to start. */
void fleet_open_ranks(int count, const char *more, const char *variables) {
    size_t tensors = fixture.items->count;
    rank_count = count;
    for (int rank = count - 1; rank >= 0; rank--) {
        char joined[256];
        snprintf(joined, sizeof joined, "accept_grace=60 rank=%d world_size=%d %s", rank, count,
                 more);
        ranks[rank] = fixture_cast_trainer(joined);
        ranks[rank]->script.items =
            fleet_part_of_model(tensors * (size_t)rank / (size_t)count,
                                tensors * ((size_t)rank + 1) / (size_t)count, INT64_MAX);
        fleet_set_variables(ranks[rank], variables);
        prepare(ranks[rank]);
        fixture_post(ranks[rank], trainer_open);
    }
    for (int rank = 0; rank < count; rank++) {
        fixture_expect(ranks[rank], WSYNC_OK, "");
    }
}

child_process *fleet_rank(int rank) {
    return ranks[rank];
}

void fleet_post_to_followers(int64_t version) {
    for (int rank = 1; rank < rank_count; rank++) {
        ranks[rank]->script.version = version;
        fixture_post(ranks[rank], trainer_publish);
    }
}

void fleet_expect_followers(void) {
    for (int rank = 1; rank < rank_count; rank++) {
        fixture_expect(ranks[rank], WSYNC_OK, "");
    }
}

/* Side by side, since real NCCL takes half a second to end each communicator. */
static void close_followers(void) {
    for (int rank = 1; rank < rank_count; rank++) {
        fixture_post(ranks[rank], child_process_close);
    }
    fleet_expect_followers();
}

static wsync_status open_with_shards(child_process *self, wsync_error *error) {
    TRY(engine_open(self, error));
    for (size_t i = 0; i < self->own.tensors.count; i++) {
        wsync_view *view = &self->own.tensors.views[i];
        view->global_shape = catalog_find(fixture.items, view->name)->shape;
    }
    return WSYNC_OK;
}

child_process *fleet_open_engine_for(child_process *self, catalog *wanted) {
    self->script.items = wanted;
    self->script.bind_flags = WSYNC_ALLOW_UNEXPECTED;
    fixture_do(fleet_equip(self, open_with_shards), engine_connect);
    return self;
}

nccl_spy *fleet_trainer_spy(void) {
    return nccl_spy_of(fixture.trainer);
}

void fleet_sync(int64_t version) {
    fleet_post_to_followers(version);
    fixture_sync(version);
    fleet_expect_followers();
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

TCase *fleet_case(Suite *suite, const char *name, bool on_gpu) {
    TCase *tests = on_gpu ? fixture_gpu_case(suite, name, 1) : fixture_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, close_followers);
    return tests;
}

void fleet_add_test(Suite *suite, const char *name, const TTest *test, variant last_fake,
                    bool on_gpu) {
    tcase_add_loop_test(fleet_case(suite, name, false), test, FAKE, last_fake + 1);
    if (on_gpu) {
        tcase_add_loop_test(fleet_case(suite, name, true), test, REAL, REAL + 1);
    }
}
