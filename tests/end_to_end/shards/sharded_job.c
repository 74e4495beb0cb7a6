#include "tests/end_to_end/shards/sharded_job.h"

#include <math.h>
#include <stdio.h>

#include "common/base/memory.h"

sharded_job trainers;

static void dismiss_ranks(void) {
    for (size_t i = 1; i < trainers.count; i++) {
        fixture_dismiss(trainers.ranks[i]);
    }
}

TCase *sharded_job_case(Suite *suite, const char *name) {
    TCase *tests = fixture_case(suite, name);
    tcase_add_checked_fixture(tests, NULL, dismiss_ranks);
    return tests;
}

TCase *sharded_job_gpu_case(Suite *suite, const char *name) {
    TCase *tests = fixture_gpu_case(suite, name, 1);
    tcase_add_checked_fixture(tests, NULL, dismiss_ranks);
    return tests;
}

static child_process *cast_rank(size_t rank, const char *more) {
    child_process *cast = trainers.ranks[rank] = fixture_cast_trainer(more);
    snprintf(cast->name, sizeof cast->name, "rank-%d", (int)(rank % MOST_RANKS));
    fixture.trainer = trainers.ranks[0];
    return cast;
}

void sharded_job_cast_ranks(size_t count, const char *more) {
    for (trainers.count = 0; trainers.count < count; trainers.count++) {
        char settings[256];
        snprintf(settings, sizeof settings, "rank=%zu world_size=%zu %s", trainers.count, count,
                 more);
        cast_rank(trainers.count, settings)->script.items = fixture_catalog();
    }
}

child_process *sharded_job_cast_engine(const char *more) {
    child_process *cast = fixture_cast_engine(more);
    cast->script.items = fixture_catalog();
    return cast;
}

child_process *sharded_job_recast_rank(size_t rank) {
    child_process_script script = trainers.ranks[rank]->script;
    child_process *cast = cast_rank(rank, "");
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
    for (size_t i = 0; i < fixture.items->count; i++) {
        item *added = shard_add(into, &fixture.items->items[i]);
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

void sharded_job_open(int index, size_t ranks, const char *more) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    sharded_job_cast_ranks(ranks, more);
    for (size_t rank = 0; rank < ranks; rank++) {
        shard_add_parts(trainers.ranks[rank]->script.items, 0, rank, ranks);
    }
    sharded_job_do(trainer_open);
}

child_process *sharded_job_engine(size_t index, size_t parts, const char *more) {
    child_process *engine = sharded_job_cast_engine(more);
    shard_add_parts(engine->script.items, 1, index, parts);
    fixture_do(engine, engine_open);
    return engine;
}

void sharded_job_post(child_process_step *step) {
    for (size_t i = 0; i < trainers.count; i++) {
        if (trainers.ranks[i]->alive) {
            fixture_post(trainers.ranks[i], step);
        }
    }
}

void sharded_job_expect(wsync_status status, const char *text) {
    for (size_t i = 0; i < trainers.count; i++) {
        if (trainers.ranks[i]->alive) {
            fixture_expect(trainers.ranks[i], status, text);
        }
    }
}

void sharded_job_do(child_process_step *step) {
    sharded_job_post(step);
    sharded_job_expect(WSYNC_OK, "");
}

void sharded_job_set_version(int64_t version) {
    fixture_set_version(version);
    for (size_t i = 0; i < trainers.count; i++) {
        trainers.ranks[i]->script.version = version;
    }
}

void sharded_job_start_update(int64_t version) {
    sharded_job_set_version(version);
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_post(fixture.engines[i], engine_receive);
    }
    sharded_job_post(trainer_publish);
}

void sharded_job_sync(int64_t version) {
    sharded_job_start_update(version);
    sharded_job_expect(WSYNC_OK, "");
    for (size_t i = 0; i < fixture.engine_count; i++) {
        fixture_expect_ready(fixture.engines[i], version);
    }
    ck_assert_int_eq(fixture.trainer->seen.report.version, version);
    ck_assert_uint_eq(fixture.trainer->seen.report.committed + fixture.trainer->seen.report.staged,
                      fixture.engine_count);
    sharded_job_expect_one_report();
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

void sharded_job_expect_one_report(void) {
    const child_process_seen *first = &fixture.trainer->seen;
    for (size_t rank = 0; rank < trainers.count; rank++) {
        const child_process_seen *seen = &trainers.ranks[rank]->seen;
        bool same = seen->has_report && reports_equal(&seen->report, &first->report);
        for (size_t i = 0; same && i < first->report.consumer_count; i++) {
            same = entries_equal(&seen->entries[i], &first->entries[i]);
        }
        ck_assert_msg(same, "rank %zu does not have the report of rank 0", rank);
    }
}
