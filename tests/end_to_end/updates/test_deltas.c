/* Deltas between real processes: what they save, and every way back to full data. */
#include <signal.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "tests/end_to_end/harness/fixture.h"
#include "tests/end_to_end/harness/place.h"

/* A test's loop index: where the tensors and the base are. */
typedef enum setup {
    ALL_ON_HOST,
    BASE_ON_HOST,
    BASE_ON_GPU,
    REAL_BASE_ON_HOST,
    REAL_BASE_ON_GPU
} setup;

static setup chosen;

static void open_fixture(int index) {
    chosen = (setup)index;
    fixture_open(index == ALL_ON_HOST ? HOST_BY_TCP
                                      : GPU_BY_TCP + (index > BASE_ON_GPU) * REAL_GPU);
}

static child_process *open_trainer(const char *more) {
    char text[256];
    bool on_gpu = chosen == BASE_ON_GPU || chosen == REAL_BASE_ON_GPU;
    snprintf(text, sizeof text, "delta=true delta_device=%s %s", on_gpu ? "cuda" : "cpu", more);
    return fixture_trainer(text);
}

/* Leaves one engine that holds version 1. */
static child_process *open_model(int index, const char *more) {
    open_fixture(index);
    catalog_add_model(fixture.items);
    catalog_drift(fixture.items, 10);
    open_trainer(more);
    child_process *engine = fixture_engine("");
    fixture_sync(1);
    return engine;
}

static void expect_delta(const child_process *engine) {
    const consumer_entry *entry = fixture_entry(engine);
    ck_assert_str_eq(entry->why_full, "");
    ck_assert_uint_gt(entry->bytes, 0);
    ck_assert_uint_lt(entry->bytes, fixture.trainer->seen.report.bytes / 5);
}

static void expect_full(const child_process *engine, const char *reason) {
    assert_contains(fixture_entry(engine)->why_full, reason);
    ck_assert_uint_eq(fixture_entry(engine)->bytes, fixture.trainer->seen.report.bytes);
}

/* Two more updates: the first comes whole, and the second as a delta again. */
static void expect_recovery(const child_process *engine, const char *reason) {
    fixture_sync(10);
    expect_full(engine, reason);
    fixture_sync(11);
    expect_delta(engine);
}

static void add_every_dtype_and_layout(void) {
    for (wsync_dtype dtype = WSYNC_BOOL; dtype <= WSYNC_FLOAT4_E2M1FN; dtype++) {
        bool is_packed = wsync_dtype_bits(dtype) < 8;
        catalog_add_vector(fixture.items, dtype, is_packed ? 1204 : 1201 + 2 * dtype);
    }
    for (layout target = ROW_MAJOR; target < EXPANDED; target++) {
        char name[16];
        snprintf(name, sizeof name, "cube.%d", target);
        item *cube = catalog_add(fixture.items, name, target % 2 ? WSYNC_BFLOAT16 : WSYNC_FLOAT32,
                                 "29 31 23");
        cube->target_layout = target;
        cube->source_layout = (target + 2) % EXPANDED;
    }
    catalog_add(fixture.items, "scalar", WSYNC_INT64, "");
    catalog_add(fixture.items, "empty", WSYNC_FLOAT16, "3 0");
    const item *embed = catalog_add(fixture.items, "embed", WSYNC_BFLOAT16, "90 33");
    catalog_add(fixture.items, "copy", WSYNC_BFLOAT16, "90 33")->tied_to = embed;
    item *head = catalog_add(fixture.items, "head", WSYNC_BFLOAT16, "90 33");
    head->tied_to = embed;
    head->is_tied_in_target = true;
}

START_TEST(every_dtype_and_layout_takes_a_delta_whichever_way_it_comes_in) {
    open_fixture(_i);
    add_every_dtype_and_layout();
    catalog_drift(fixture.items, 10);
    child_process *trainer = open_trainer("chunk_size=50000 slots=2 digest=false");
    child_process *engine = fixture_engine("digest=false");
    trainer->script.delay = engine->script.delay = MILLISECOND;
    fixture_sync(0);
    expect_full(engine, "no version yet");
    for (way_in in = 0; in < WAYS_IN; in++) {
        trainer->script.in = in;
        engine->script.out = in == IN_VIEWS ? OUT_BEGIN_APPLY_COMMIT : OUT_APPLY;
        fixture_sync_thrice();
        expect_delta(engine);
        ck_assert_uint_eq(trainer->seen.report.wire_bytes, fixture_entry(engine)->bytes);
        fixture_do(engine, engine_verify);
    }
}
END_TEST

START_TEST(the_wire_carries_little_for_small_steps_and_no_more_than_all_for_any) {
    open_fixture(_i);
    item *weight = catalog_add(fixture.items, "weight", WSYNC_BFLOAT16, "1000 1001");
    catalog_drift(fixture.items, 10);
    const wsync_report *report = &open_trainer("chunk_size=auto")->seen.report;
    child_process *engine = fixture_engine("");
    fixture_sync(1);
    fixture_sync(2);
    ck_assert_uint_le(report->wire_bytes, report->bytes * 15 / 1000);
    fixture_sync(2);
    ck_assert_uint_le(report->wire_bytes, 100);
    weight->drift = 0;
    fixture_sync(3);
    expect_full(engine, "too much changed");
    ck_assert_uint_eq(report->wire_bytes, report->bytes);
}
END_TEST

START_TEST(only_the_chunks_and_tiles_that_changed_too_much_go_dense) {
    child_process *engine = open_model(_i, "");
    item *table = catalog_find(fixture.items, "layer.1.table");
    table->drift = 0;
    fixture_sync(2);
    ck_assert_str_eq(fixture_entry(engine)->why_full, "");
    ck_assert_uint_gt(fixture_entry(engine)->bytes, 31 * 33 * 8);
    ck_assert_uint_lt(fixture_entry(engine)->bytes, 31 * 33 * 8 + 2000);
}
END_TEST

START_TEST(one_publish_sends_deltas_to_some_engines_and_tells_why_not_to_the_others) {
    open_fixture(_i);
    catalog_add(fixture.items, "a", WSYNC_FLOAT32, "100 67")->castable = true;
    catalog_add(fixture.items, "b", WSYNC_BFLOAT16, "100 67")->castable = true;
    catalog_drift(fixture.items, 10);
    child_process *trainer = open_trainer("consumers=4 transport=auto");
    child_process *gets_deltas = fixture_engine("");
    child_process *loading = fixture_engine("");
    child_process *near = fixture_engine("transport=shm");
    child_process *casting = fixture_cast_engine("cast=true");
    loading->script.out = OUT_LOAD_BORROWED;
    casting->script.items = fixture_catalog();
    memcpy(casting->script.items, fixture.items, offsetof(catalog, items[2]));
    casting->script.items->items[0].target_dtype = WSYNC_FLOAT16;
    fixture_do(casting, engine_open);
    fixture_sync(1);
    fixture_sync(2);
    fixture_sync(3);
    expect_delta(gets_deltas);
    expect_full(loading, "keeps no copy");
    expect_full(near, "only over tcp");
    expect_full(casting, "converts dtypes");
    ck_assert_uint_eq(trainer->seen.report.wire_bytes,
                      3 * trainer->seen.report.bytes + fixture_entry(gets_deltas)->bytes);
}
END_TEST

START_TEST(an_engine_that_is_new_or_missed_a_version_catches_up_beside_one_that_gets_a_delta) {
    child_process *steady = open_model(_i, "accept_grace=1s");
    child_process *late = fixture_engine("");
    fixture_do(late, engine_connect);
    fixture_sync(2);
    expect_delta(steady);
    expect_full(late, "no version yet");
    fixture.engine_count--;
    fixture_sync(3);
    fixture.engine_count++;
    fixture_do(late, engine_await_withdrawal);
    expect_recovery(late, "missed the update");
    expect_delta(steady);
}
END_TEST

static wsync_status scribble(child_process *self, wsync_error *error) {
    const wsync_view *last = &self->own.tensors.views[self->own.tensors.count - 1];
    return place_copy_now(last->device, (char *)last->data + 1000, "scribble", 8, error);
}

START_TEST(destinations_that_were_changed_replaced_or_left_behind_get_full_data) {
    child_process *engine = open_model(_i, "");
    fixture_do(engine, scribble);
    expect_recovery(engine, "no longer in head");
    engine->script.out = OUT_LOAD_OWNED;
    fixture_sync(2);
    engine->script.out = OUT_APPLY;
    expect_recovery(engine, "was not applied");
    catalog_find(fixture.items, "embed")->target_layout = TRANSPOSED;
    fixture_do(engine, engine_remake_tensors);
    expect_recovery(engine, "destinations or its selection have changed");
    fixture_do(engine, child_process_release);
    fixture_sync(3);
    expect_delta(engine);
}
END_TEST

static wsync_status scribble_once_accepted(child_process *self, wsync_error *error) {
    if (wsync_consumer_state(self->own.consumer, NULL) != WSYNC_UPDATING) {
        return WSYNC_OK;
    }
    TRY(scribble(self, error));
    self->script.when_observed = NULL;
    return WSYNC_OK;
}

/* Leaves the trainer with some chunks sent, and the last tensor still to add. */
static void begin_adding(child_process *engine, int64_t version) {
    fixture_set_version(version);
    fixture_post(engine, engine_receive);
    fixture_do(fixture.trainer, trainer_begin);
    for (size_t i = 1; i < fixture.items->count; i++) {
        fixture_do(fixture.trainer, trainer_add_next);
    }
}

START_TEST(a_delta_that_gives_anything_but_the_new_version_is_not_committed) {
    child_process *engine = open_model(_i, "");
    engine->script.when_observed = scribble_once_accepted;
    begin_adding(engine, 2);
    while (*(child_process_step *volatile *)&engine->script.when_observed != NULL) {
        clock_sleep(MILLISECOND);
    }
    fixture_post(fixture.trainer, trainer_finish);
    fixture_expect(engine, WSYNC_ERR_CORRUPT, "differ from those sent for head");
    fixture_expect(fixture.trainer, WSYNC_ERR_CORRUPT, "head");
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    expect_recovery(engine, "dirty");
}
END_TEST

static wsync_status abort_update(child_process *self, wsync_error *error) {
    (void)error;
    wsync_producer_abort(self->own.producer, "the step failed");
    return WSYNC_OK;
}

START_TEST(an_update_that_fails_midway_leaves_no_wrong_base) {
    child_process *victim = open_model(_i, "accept_grace=1s");
    child_process *bystander = fixture_engine("");
    fixture_do(bystander, engine_connect);
    fixture_sync(2);
    begin_adding(victim, 3);
    fixture_do(fixture.trainer, abort_update);
    fixture_expect(victim, WSYNC_ERR_ABORTED, "the step failed");
    fixture_do(bystander, engine_await_withdrawal);
    ck_assert_int_eq(bystander->seen.held, 2);
    expect_recovery(bystander, "ended early");
    expect_delta(victim);
}
END_TEST

START_TEST(a_new_or_released_producer_and_other_tensors_start_afresh) {
    child_process *engine = open_model(_i, "");
    fixture_do(fixture.trainer, child_process_release);
    expect_recovery(engine, "another route");
    item first = fixture.items->items[0];
    fixture.items->items[0] = fixture.items->items[5];
    fixture.items->items[5] = first;
    fixture.trainer->script.items = fixture_catalog();
    memcpy(fixture.trainer->script.items, fixture.items, offsetof(catalog, items[6]));
    fixture.items->items[5] = fixture.items->items[0];
    fixture.items->items[0] = first;
    fixture_do(fixture.trainer, trainer_unregister);
    fixture_do(fixture.trainer, trainer_remake_tensors);
    expect_recovery(engine, "not those of the last update");
    fixture_signal(fixture.trainer, SIGKILL);
    open_trainer("");
    expect_recovery(engine, "another producer's version");
}
END_TEST

void add_tests(Suite *suite) {
    const TTest *everywhere[] = {
        every_dtype_and_layout_takes_a_delta_whichever_way_it_comes_in,
        the_wire_carries_little_for_small_steps_and_no_more_than_all_for_any};
    const TTest *others[] = {
        only_the_chunks_and_tiles_that_changed_too_much_go_dense,
        one_publish_sends_deltas_to_some_engines_and_tells_why_not_to_the_others,
        an_engine_that_is_new_or_missed_a_version_catches_up_beside_one_that_gets_a_delta,
        destinations_that_were_changed_replaced_or_left_behind_get_full_data,
        a_delta_that_gives_anything_but_the_new_version_is_not_committed,
        an_update_that_fails_midway_leaves_no_wrong_base,
        a_new_or_released_producer_and_other_tensors_start_afresh};
    TCase *tests = fixture_case(suite, "cpu");
    TCase *gpu_tests = fixture_gpu_case(suite, "gpu", 1);
    for (size_t i = 0; i < COUNT_OF(everywhere); i++) {
        tcase_add_loop_test(tests, everywhere[i], ALL_ON_HOST, BASE_ON_GPU + 1);
        tcase_add_loop_test(gpu_tests, everywhere[i], REAL_BASE_ON_HOST, REAL_BASE_ON_GPU + 1);
    }
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        tcase_add_loop_test(tests, others[i], ALL_ON_HOST, ALL_ON_HOST + 1);
        tcase_add_loop_test(tests, others[i], BASE_ON_GPU, BASE_ON_GPU + 1);
    }
    tcase_add_loop_test(gpu_tests,
                        one_publish_sends_deltas_to_some_engines_and_tells_why_not_to_the_others,
                        REAL_BASE_ON_GPU, REAL_BASE_ON_GPU + 1);
}
