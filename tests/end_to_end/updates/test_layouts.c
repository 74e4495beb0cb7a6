/* Dtypes, shapes, strides and sizes against the chunk's, through every path. */
#include <stdio.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/fixture.h"

static void sync_every_way(void) {
    static const way_out outs[WAYS_IN][2] = {
        {OUT_APPLY, OUT_LOAD_BORROWED}, {OUT_LOAD_OWNED, OUT_APPLY}, {OUT_APPLY, OUT_NEXT_BATCH}};
    fixture_remake();
    for (way_in in = 0; in < WAYS_IN; in++) {
        fixture.trainer->script.in = in;
        fixture.engines[0]->script.out = outs[in][0];
        fixture.engines[1]->script.out = outs[in][1];
        fixture_sync_thrice();
    }
    fixture.items->count = 0;
}

static void add_every_dtype(catalog *items) {
    for (wsync_dtype dtype = WSYNC_BOOL; wsync_dtype_name(dtype); dtype++) {
        catalog_add(items, wsync_dtype_name(dtype), dtype, "3 20");
    }
}

static void add_small_tensors_in_every_order(catalog *items) {
    static const wsync_dtype dtypes[] = {WSYNC_UINT8, WSYNC_BFLOAT16, WSYNC_FLOAT32, WSYNC_INT64};
    for (unsigned order = 0; order < 256; order++) {
        unsigned picks[] = {order & 3, order >> 2 & 3, order >> 4 & 3, order >> 6};
        if ((1 << picks[0] | 1 << picks[1] | 1 << picks[2] | 1 << picks[3]) == 15) {
            for (size_t i = 0; i < 4; i++) {
                catalog_add_vector(items, dtypes[picks[i]], picks[i] == 1 ? 3 : 1);
            }
        }
    }
}

static void add_odd_shapes(catalog *items) {
    catalog_add(items, "empty first", WSYNC_FLOAT32, "0");
    catalog_add(items, "scalar", WSYNC_FLOAT64, "");
    catalog_add(items, "one", WSYNC_BFLOAT16, "1");
    catalog_add(items, "hollow", WSYNC_INT64, "2 0 3");
    catalog_add(items, "n\xc3\xa4me %s \"quoted\"\n", WSYNC_INT8, "5");
    catalog_add(items, "empty last", WSYNC_UINT8, "0");
}

static void add_sizes_around(catalog *items, int64_t chunk) {
    const int64_t sizes[] = {chunk - 1, chunk, chunk + 1, 3 * chunk + 7};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        catalog_add_vector(items, WSYNC_UINT8, sizes[i]);
    }
}

static void add_strided(catalog *items, const char *shape) {
    static const wsync_dtype dtypes[] = {WSYNC_BFLOAT16, WSYNC_UINT8, WSYNC_FLOAT32, WSYNC_INT64};
    for (layout source = ROW_MAJOR; source <= EXPANDED; source++) {
        for (layout target = ROW_MAJOR; target < EXPANDED; target++) {
            char name[32];
            snprintf(name, sizeof name, "strided.%zu", items->count);
            item *added = catalog_add(items, name, dtypes[items->count % 4], shape);
            added->source_layout = source;
            added->target_layout = target;
        }
    }
}

START_TEST(every_layout_arrives_exactly) {
    fixture_open(_i);
    fixture_trainer("consumers=2");
    fixture_engine("");
    fixture_engine("");
    add_odd_shapes(fixture.items);
    add_every_dtype(fixture.items);
    add_small_tensors_in_every_order(fixture.items);
    add_sizes_around(fixture.items, 4096);
    sync_every_way();
    add_strided(fixture.items, "19 35");
    add_strided(fixture.items, "3 4 5");
    sync_every_way();
}
END_TEST

START_TEST(chunks_of_100_and_64_bytes_work) {
    fixture_open(_i);
    for (int chunk = 100; chunk >= 64; chunk -= 36) {
        child_process *trainer =
            fixture.trainer ? fixture.trainer : fixture_cast_trainer("consumers=2");
        fixture_do(trainer, child_process_close_handle);
        size_t used = strlen(trainer->script.settings);
        snprintf(trainer->script.settings + used, 32, " chunk_size=%d", chunk);
        fixture_do(trainer, trainer_open);
        while (fixture.engine_count < 2) {
            fixture_engine("");
        }
        add_odd_shapes(fixture.items);
        add_sizes_around(fixture.items, chunk);
        catalog_add(fixture.items, "turned", WSYNC_FLOAT32, "7 9")->source_layout = TRANSPOSED;
        catalog_add(fixture.items, "six bits", WSYNC_FLOAT6_E2M3FN, "200");
        sync_every_way();
    }
}
END_TEST

START_TEST(a_partial_update_with_no_tensors_sends_no_chunk) {
    fixture_open(_i);
    catalog_add(fixture.items, "bias", WSYNC_FLOAT32, "3");
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("");
    fixture_sync(1);
    fixture_do(trainer, child_process_measure);
    int64_t launches = trainer->seen.used.gpu_launches;
    fixture.items->count = 0;
    fixture_remake();
    trainer->script.partial = true;
    for (way_in in = 0; in < WAYS_IN; in++) {
        for (way_out out = 0; out < WAYS_OUT; out++) {
            trainer->script.in = in;
            engine->script.out = out;
            fixture_sync(in * 10 + out);
            ck_assert_uint_eq(trainer->seen.report.wire_bytes, 0);
            ck_assert_uint_eq(engine->seen.batches, 0);
        }
    }
    fixture_do(trainer, child_process_measure);
    ck_assert_int_eq(trainer->seen.used.gpu_launches, launches);
}
END_TEST

START_TEST(tied_names_travel_once_and_each_can_be_had_alone) {
    fixture_open(_i);
    catalog_add_model(fixture.items);
    uint64_t with_head = catalog_bytes(fixture.items);
    catalog_find(fixture.items, "head")->tied_to = catalog_find(fixture.items, "embed");
    uint64_t head_bytes = with_head - catalog_bytes(fixture.items);
    catalog *head_only = fixture_catalog();
    *catalog_add(head_only, "", WSYNC_BOOL, "") = *catalog_find(fixture.items, "head");
    child_process *trainer = fixture_trainer("consumers=2");
    child_process *whole = fixture_engine("");
    child_process *picky = fixture_cast_engine("");
    picky->script.items = head_only;
    picky->script.patterns[0] = "h*";
    fixture_do(picky, engine_open);
    for (way_out out = 0; out < WAYS_OUT; out++) {
        whole->script.out = picky->script.out = out;
        fixture_sync_thrice();
        ck_assert_uint_eq(trainer->seen.report.wire_bytes,
                          catalog_bytes(fixture.items) + (fixture_is_by_tcp() ? head_bytes : 0));
    }
}
END_TEST

START_TEST(a_borrowed_tied_name_outlasts_the_split_tensor_before_it) {
    fixture_open(_i);
    const item *original = catalog_add(fixture.items, "first", WSYNC_FLOAT32, "16");
    catalog_add(fixture.items, "split", WSYNC_FLOAT32, "5000");
    catalog_add(fixture.items, "last", WSYNC_FLOAT32, "16")->tied_to = original;
    fixture_trainer("");
    fixture_engine("")->script.out = OUT_LOAD_BORROWED;
    fixture_sync_thrice();
}
END_TEST

static void add_castable(const char *name, wsync_dtype from, wsync_dtype to, layout source) {
    item *added = catalog_add(fixture.items, name, from, "37 53");
    added->castable = true;
    added->target_dtype = to;
    added->source_layout = source;
}

START_TEST(cast_converts_to_each_destination) {
    fixture_open(_i);
    add_castable("narrowed", WSYNC_FLOAT32, WSYNC_BFLOAT16, ROW_MAJOR);
    add_castable("halved", WSYNC_FLOAT32, WSYNC_FLOAT16, TRANSPOSED);
    add_castable("widened", WSYNC_BFLOAT16, WSYNC_FLOAT32, STEPPED);
    add_castable("sideways", WSYNC_FLOAT16, WSYNC_BFLOAT16, ROW_MAJOR);
    child_process *trainer = fixture_trainer("");
    child_process *engine = fixture_engine("cast=true verify=true");
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        fixture_sync_thrice();
        fixture_do(engine, engine_verify);
    }
}
END_TEST

START_TEST(dtype_narrows_floats_before_the_ring_but_spares_the_named) {
    fixture_open(_i);
    add_castable("weight", WSYNC_FLOAT32, WSYNC_BFLOAT16, TRANSPOSED);
    add_castable("final.norm", WSYNC_FLOAT32, WSYNC_FLOAT32, ROW_MAJOR);
    catalog_add(fixture.items, "table", WSYNC_INT64, "10");
    child_process *trainer = fixture_trainer("dtype=bfloat16 keep_dtype=*norm*");
    child_process *engine = fixture_engine("");
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        engine->script.out = in == IN_VIEWS ? OUT_LOAD_OWNED : OUT_APPLY;
        fixture_sync_thrice();
        ck_assert_uint_eq(trainer->seen.report.wire_bytes, 37 * 53 * (2 + 4) + 10 * 8);
    }
}
END_TEST

void add_tests(Suite *suite) {
    fixture_add_test(suite, every_layout_arrives_exactly, 0, REAL_GPU);
    fixture_add_test(suite, chunks_of_100_and_64_bytes_work, 0, GPU_DIRECT);
    fixture_add_test(suite, a_partial_update_with_no_tensors_sends_no_chunk, 0, GPU_BY_SHM);
    fixture_add_test(suite, tied_names_travel_once_and_each_can_be_had_alone, 0, GPU_BY_SHM);
    fixture_add_test(suite, a_borrowed_tied_name_outlasts_the_split_tensor_before_it, 0, REAL_GPU);
    fixture_add_test(suite, cast_converts_to_each_destination, 0, GPU_BY_SHM);
    fixture_add_test(suite, dtype_narrows_floats_before_the_ring_but_spares_the_named, 0,
                     GPU_BY_SHM);
}
