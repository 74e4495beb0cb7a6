#include "tests/shards/troupe.h"

#include <math.h>
#include <stdio.h>

#include "common/base/memory.h"

troupe trainers;

static void dismiss_ranks(void) {
    for (size_t i = 1; i < trainers.count; i++) {
        stage_dismiss(trainers.ranks[i]);
    }
}

TCase *troupe_case(Suite *suite, const char *name) {
    TCase *tests = stage_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, dismiss_ranks);
    return tests;
}

TCase *troupe_gpu_case(Suite *suite, const char *name) {
    TCase *tests = stage_gpu_case(suite, name, 1);
    tcase_add_checked_fixture(tests, NULL, dismiss_ranks);
    return tests;
}

static actor *cast_rank(size_t rank, const char *more) {
    actor *cast = trainers.ranks[rank] = stage_cast_trainer(more);
    snprintf(cast->name, sizeof cast->name, "rank-%d", (int)(rank % MOST_RANKS));
    scene.trainer = trainers.ranks[0];
    return cast;
}

void troupe_cast_ranks(size_t count, const char *more) {
    for (trainers.count = 0; trainers.count < count; trainers.count++) {
        char settings[256];
        snprintf(settings, sizeof settings, "rank=%zu world_size=%zu %s", trainers.count, count,
                 more);
        cast_rank(trainers.count, settings)->script.items = stage_catalog();
    }
}

actor *troupe_cast_engine(const char *more) {
    actor *cast = stage_cast_engine(more);
    cast->script.items = stage_catalog();
    return cast;
}

actor *troupe_recast_rank(size_t rank) {
    actor_script script = trainers.ranks[rank]->script;
    actor *cast = cast_rank(rank, "");
    cast->script = script;
    cast->script.when_observed = NULL;
    cast->script.delay = 0;
    return cast;
}

item *shard_add(catalog *into, const item *whole) {
    item *added = &into->items[into->count++];
    *added = *whole;
    added->whole = whole;
    added->tied_to = NULL;
    return added;
}

void shard_add_parts(catalog *into, int axis, size_t index, size_t parts) {
    for (size_t i = 0; i < scene.items->count; i++) {
        item *added = shard_add(into, &scene.items->items[i]);
        int cut = SMALLER(axis, added->ndim - 1);
        int64_t length = added->shape[cut];
        added->offset[cut] = length * (int64_t)index / (int64_t)parts;
        added->shape[cut] = length * (int64_t)(index + 1) / (int64_t)parts - added->offset[cut];
    }
}

uint64_t shard_bytes(const item *self, wsync_dtype dtype) {
    uint64_t bits = wsync_dtype_bits(dtype);
    for (int d = 0; d < self->ndim; d++) {
        bits *= (uint64_t)self->shape[d];
    }
    return bits / 8;
}

void troupe_open(int index, size_t ranks, const char *more) {
    stage_open(index);
    catalog_add_model(scene.items);
    troupe_cast_ranks(ranks, more);
    for (size_t rank = 0; rank < ranks; rank++) {
        shard_add_parts(trainers.ranks[rank]->script.items, 0, rank, ranks);
    }
    troupe_do(trainer_open);
}

actor *troupe_engine(size_t index, size_t parts, const char *more) {
    actor *engine = troupe_cast_engine(more);
    shard_add_parts(engine->script.items, 1, index, parts);
    stage_do(engine, engine_open);
    return engine;
}

void troupe_post(actor_step *step) {
    for (size_t i = 0; i < trainers.count; i++) {
        if (trainers.ranks[i]->alive) {
            stage_post(trainers.ranks[i], step);
        }
    }
}

void troupe_expect(wsync_status status, const char *text) {
    for (size_t i = 0; i < trainers.count; i++) {
        if (trainers.ranks[i]->alive) {
            stage_expect(trainers.ranks[i], status, text);
        }
    }
}

void troupe_do(actor_step *step) {
    troupe_post(step);
    troupe_expect(WSYNC_OK, "");
}

void troupe_set_version(int64_t version) {
    stage_set_version(version);
    for (size_t i = 0; i < trainers.count; i++) {
        trainers.ranks[i]->script.version = version;
    }
}

void troupe_start_update(int64_t version) {
    troupe_set_version(version);
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_post(scene.engines[i], engine_receive);
    }
    troupe_post(trainer_publish);
}

void troupe_sync(int64_t version) {
    troupe_start_update(version);
    troupe_expect(WSYNC_OK, "");
    for (size_t i = 0; i < scene.engine_count; i++) {
        stage_expect_ready(scene.engines[i], version);
    }
    ck_assert_int_eq(scene.trainer->seen.report.version, version);
    ck_assert_uint_eq(scene.trainer->seen.report.committed + scene.trainer->seen.report.staged,
                      scene.engine_count);
    troupe_expect_one_report();
}

static bool entries_equal(const consumer_entry *a, const consumer_entry *b) {
    return a->outcome == b->outcome && a->status == b->status && a->bytes == b->bytes &&
           strcmp(a->name, b->name) == 0 && strcmp(a->reason, b->reason) == 0 &&
           strcmp(a->transport, b->transport) == 0 && strcmp(a->passed_over, b->passed_over) == 0;
}

static bool reports_equal(const wsync_report *a, const wsync_report *b) {
    return a->version == b->version && a->tensors == b->tensors && a->bytes == b->bytes &&
           a->wire_bytes == b->wire_bytes && a->committed == b->committed &&
           a->consumer_count == b->consumer_count && fabs(a->seconds - b->seconds) < 1e-6;
}

void troupe_expect_one_report(void) {
    const actor_seen *first = &scene.trainer->seen;
    for (size_t rank = 0; rank < trainers.count; rank++) {
        const actor_seen *seen = &trainers.ranks[rank]->seen;
        bool same = seen->has_report && reports_equal(&seen->report, &first->report);
        for (size_t i = 0; same && i < first->report.consumer_count; i++) {
            same = entries_equal(&seen->entries[i], &first->entries[i]);
        }
        ck_assert_msg(same, "rank %zu does not have the report of rank 0", rank);
    }
}
