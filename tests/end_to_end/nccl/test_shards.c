/* The nccl transport between several producer ranks and consumers that want different bytes. */
#include <signal.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "tests/end_to_end/nccl/fleet.h"

/* The first `rows` of each of these tensors of the model. */
static catalog *part_of_model(size_t first, size_t end, int64_t rows) {
    catalog *part = fixture_catalog();
    for (size_t i = first; i < end; i++) {
        item *kept = &part->items[part->count++];
        *kept = fixture.items->items[i];
        kept->shape[0] = SMALLER(kept->shape[0], rows);
    }
    return part;
}

static wsync_status open_with_shards(child_process *self, wsync_error *error) {
    TRY(engine_open(self, error));
    for (size_t i = 0; i < self->own.tensors.count; i++) {
        wsync_view *view = &self->own.tensors.views[i];
        view->global_shape = catalog_find(fixture.items, view->name)->shape;
    }
    return WSYNC_OK;
}

static child_process *add_engine_for(catalog *wanted) {
    child_process *self = fixture_cast_engine("");
    self->script.items = wanted;
    self->script.bind_flags = WSYNC_ALLOW_UNEXPECTED;
    fixture_do(fleet_equip(self, open_with_shards), engine_connect);
    return self;
}

START_TEST(engines_that_want_different_bytes_are_each_sent_their_own) {
    fleet_open(_i, "digest=false", 0);
    child_process *victim = add_engine_for(fixture.items);
    add_engine_for(part_of_model(0, fixture.items->count, 90));
    add_engine_for(part_of_model(1, 5, INT64_MAX));
    fleet_sync_thrice();
    uint64_t wanted = 0;
    for (size_t i = 0; i < fixture.engine_count; i++) {
        wanted += catalog_bytes(fixture.engines[i]->script.items);
    }
    ck_assert_uint_eq(fixture.trainer->seen.report.wire_bytes, wanted);
    ck_assert_int_eq(fleet_trainer_spy()->broadcasts, 0);
    ck_assert_int_eq(fleet_trainer_spy()->opens, 1);
    fleet_start_and_hold(2, victim);
    fixture_signal(victim, SIGKILL);
    fleet_expect_commits(2, NULL);
    fleet_sync_thrice();
}
END_TEST

enum {
    STAGES = 3
};

/* The other ranks publish in step with `fixture.trainer`, which is rank 0. */
static void post_to_followers(child_process **ranks, int64_t version) {
    for (int rank = 1; rank < STAGES; rank++) {
        ranks[rank]->script.version = version;
        fixture_post(ranks[rank], trainer_publish);
    }
}

static void expect_followers(child_process **ranks) {
    for (int rank = 1; rank < STAGES; rank++) {
        fixture_expect(ranks[rank], WSYNC_OK, "");
    }
}

static void sync_from_stages(child_process **ranks) {
    for (int64_t turn = 1; turn <= 3; turn++) {
        post_to_followers(ranks, turn % 2);
        fleet_sync(turn % 2);
        expect_followers(ranks);
    }
}

START_TEST(pipeline_stages_each_have_a_communicator_and_all_survive_a_death) {
    fleet_open_fixture(_i);
    catalog_add_vector(fixture.items, WSYNC_INT64, _i == REAL ? 10 << 20 : 5000);
    child_process *ranks[STAGES];
    for (int rank = STAGES - 1; rank >= 0; rank--) {
        char more[128];
        snprintf(more, sizeof more, "transport=nccl accept_grace=60 rank=%d world_size=%d %s", rank,
                 STAGES, _i == REAL ? "chunk_size=16MiB" : "");
        ranks[rank] = fixture_cast_trainer(more);
        size_t first = 2 * (size_t)rank;
        ranks[rank]->script.items =
            part_of_model(first, rank == STAGES - 1 ? fixture.items->count : first + 2, INT64_MAX);
        fleet_equip(ranks[rank], trainer_open);
    }
    child_process *victim = add_engine_for(fixture.items);
    add_engine_for(fixture.items);
    sync_from_stages(ranks);
    ck_assert_int_eq(nccl_spy_of(ranks[2])->sends, 0);

    /* It wants nothing of rank 0, and other bytes than the rest of rank 2. */
    add_engine_for(part_of_model(2, 6, INT64_MAX));
    sync_from_stages(ranks);
    for (int rank = 0; rank < STAGES; rank++) {
        ck_assert_int_eq(nccl_spy_of(ranks[rank])->opens, rank == 0 ? 1 : 2);
    }
    ck_assert_int_gt(nccl_spy_of(ranks[2])->sends, 0);

    post_to_followers(ranks, 7);
    fleet_start_and_hold(7, victim);
    fixture_signal(victim, SIGKILL);
    fleet_expect_commits(7, NULL);
    expect_followers(ranks);
    sync_from_stages(ranks);
    for (int rank = 1; rank < STAGES; rank++) {
        fixture_do(ranks[rank], child_process_close);
    }
}
END_TEST

void add_tests(Suite *suite) {
    const variant both = FAKE_THAT_SEES_DEATHS;
    fleet_add_test(suite, "shards", engines_that_want_different_bytes_are_each_sent_their_own, both,
                   true);
    fleet_add_test(suite, "stages",
                   pipeline_stages_each_have_a_communicator_and_all_survive_a_death, both, true);
}
