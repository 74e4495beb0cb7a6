/* Updates that must not pass for a success. */
#include <stdio.h>

#include "tests/end_to_end/harness/fixture.h"
#include "tests/end_to_end/harness/place.h"

/* The engine has a catalog of its own, which starts equal to the trainer's. */
static catalog *open_apart(int index) {
    fixture_open(index);
    catalog_add_model(fixture.items);
    catalog *wanted = fixture_catalog();
    catalog_add_model(wanted);
    fixture_trainer("");
    child_process *engine = fixture_cast_engine("");
    engine->script.items = wanted;
    fixture_do(engine, engine_open);
    return wanted;
}

static void expect_refusal_before_any_write(const char *text) {
    child_process *engine = fixture.engines[0];
    fixture_do(engine, engine_remake_tensors);
    fixture_start_update(1);
    fixture_expect(engine, WSYNC_ERR_MISMATCH, text);
    fixture_expect(fixture.trainer, WSYNC_ERR_MISMATCH, text);
    assert_contains(fixture.trainer->seen.error.message, engine->name);
    ck_assert_int_eq(engine->seen.state, WSYNC_EMPTY);
    engine->script.version = POISON;
    fixture_do(engine, engine_check);
    engine->script.items->count = 0;
    catalog_add_model(engine->script.items);
}

START_TEST(a_mismatch_is_named_on_both_sides_before_any_write) {
    catalog *wanted = open_apart(_i);
    snprintf(catalog_find(wanted, "head")->name, sizeof wanted->items->name, "haed");
    expect_refusal_before_any_write("does not send haed; the consumer has no destination for head");
    catalog_add(wanted, "extra", WSYNC_FLOAT32, "3");
    expect_refusal_before_any_write("does not send extra");
    wanted->count--;
    expect_refusal_before_any_write("no destination for head");
    catalog_find(wanted, "embed")->dtype = WSYNC_FLOAT16;
    expect_refusal_before_any_write("wants embed as float16 [100, 48], but the producer has "
                                    "bfloat16 [100, 48]; set cast = true");
    catalog_find(wanted, "layer.0.weight")->shape[0] = 67;
    catalog_find(wanted, "layer.0.weight")->shape[1] = 48;
    expect_refusal_before_any_write("wants layer.0.weight as bfloat16 [67, 48]");
    fixture.engines[0]->script.patterns[0] = "layers.*";
    expect_refusal_before_any_write("selects layers.*");
    fixture.engines[0]->script.patterns[0] = NULL;
    fixture_remake();
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_name_that_is_never_added_fails_at_the_end) {
    catalog *wanted = open_apart(_i);
    catalog_add(wanted, "extra", WSYNC_FLOAT32, "3");
    fixture_remake();
    fixture.trainer->script.in = IN_ADD;
    fixture_start_update(1);
    fixture_expect(fixture.engines[0], WSYNC_ERR_MISMATCH, "does not send extra");
    fixture_expect(fixture.trainer, WSYNC_ERR_MISMATCH, "does not send extra");
    ck_assert_int_eq(fixture.engines[0]->seen.state, WSYNC_DIRTY);
}
END_TEST

START_TEST(a_full_update_with_no_tensors_is_not_offered) {
    open_apart(_i);
    fixture.items->count = 0;
    fixture_remake();
    fixture_post(fixture.trainer, trainer_publish);
    fixture_expect(fixture.trainer, WSYNC_ERR_INVALID, "must have some weights");
    ck_assert_uint_eq(fixture.trainer->seen.report.consumer_count, 0);
}
END_TEST

START_TEST(flags_allow_missing_and_unexpected_names) {
    catalog *wanted = open_apart(_i);
    wanted->count--;
    catalog_add(wanted, "extra", WSYNC_FLOAT32, "3")->stale = POISON;
    fixture_remake();
    fixture.engines[0]->script.bind_flags = WSYNC_ALLOW_MISSING | WSYNC_ALLOW_UNEXPECTED;
    fixture_sync_thrice();
}
END_TEST

START_TEST(a_partial_update_commits_only_on_the_previous_version) {
    catalog *wanted = open_apart(_i);
    fixture_sync(1);
    fixture.items->count = 2;
    for (size_t i = 2; i < wanted->count; i++) {
        wanted->items[i].stale = 1;
    }
    fixture_do(fixture.trainer, trainer_unregister);
    fixture_do(fixture.trainer, trainer_remake_tensors);
    fixture.trainer->script.partial = true;
    fixture_sync(2);
    fixture_do(fixture.engines[0], child_process_close_handle);
    fixture_do(fixture.engines[0], engine_open_handle);
    fixture_start_update(3);
    fixture_expect(fixture.engines[0], WSYNC_ERR_MISMATCH, "needs a full update");
    fixture_expect(fixture.trainer, WSYNC_ERR_MISMATCH, "needs a full update");
}
END_TEST

static wsync_status reallocate(child_process *self, wsync_error *error) {
    return oracle_reallocate(&self->own.tensors, error);
}

START_TEST(replaced_storage_never_gives_the_old_values) {
    open_apart(_i);
    for (int64_t version = 1; version <= 4; version++) {
        fixture_sync(version);
        fixture_do(fixture.trainer, reallocate);
        fixture_do(fixture.engines[0], reallocate);
    }
}
END_TEST

static wsync_status damage_ring(child_process *self, wsync_error *error) {
    return usage_damage_ring(self->script.device, error);
}

START_TEST(bytes_damaged_in_the_ring_leave_the_engine_dirty) {
    open_apart(_i);
    child_process *trainer = fixture.trainer;
    child_process *engine = fixture.engines[0];
    trainer->script.in = IN_ADD;
    for (way_out out = 0; out <= OUT_LOAD_OWNED; out++) {
        engine->script.out = out;
        fixture_set_version(1);
        fixture_post(engine, engine_receive);
        fixture_do(trainer, trainer_begin);
        fixture_do(trainer, trainer_add_next);
        fixture_do(trainer, child_process_finish_stream);
        fixture_do(trainer, damage_ring);
        fixture_post(trainer, trainer_finish);
        fixture_expect(engine, WSYNC_ERR_CORRUPT, "differ from those sent for embed");
        fixture_expect(trainer, WSYNC_ERR_CORRUPT, "embed");
        ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
        fixture_sync(2);
    }
}
END_TEST

static wsync_status flip_a_bit(child_process *self, wsync_error *error) {
    char *place = (char *)self->own.tensors.views[3].data + 1001;
    char byte = 0;
    TRY(place_copy_now(self->script.device, &byte, place, 1, error));
    byte ^= 4;
    return place_copy_now(self->script.device, place, &byte, 1, error);
}

START_TEST(verify_names_the_destination_that_was_changed) {
    open_apart(_i);
    child_process *engine = fixture.engines[0];
    fixture_sync(1);
    fixture_do(engine, engine_verify);
    fixture_do(engine, flip_a_bit);
    fixture_post(engine, engine_verify);
    fixture_expect(engine, WSYNC_ERR_CORRUPT, "layer.1.weight");
    ck_assert_str_eq(engine->seen.differing, "layer.1.weight ");
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    fixture_sync(2);
    fixture_do(engine, engine_verify);
}
END_TEST

void add_tests(Suite *suite) {
    fixture_add_test(suite, a_mismatch_is_named_on_both_sides_before_any_write, 0, GPU_DIRECT);
    fixture_add_test(suite, a_name_that_is_never_added_fails_at_the_end, 0, 1);
    fixture_add_test(suite, a_full_update_with_no_tensors_is_not_offered, 0, 1);
    fixture_add_test(suite, flags_allow_missing_and_unexpected_names, 0, 1);
    fixture_add_test(suite, a_partial_update_commits_only_on_the_previous_version, 0, 1);
    fixture_add_test(suite, replaced_storage_never_gives_the_old_values, 0, GPU_BY_SHM);
    fixture_add_test(suite, bytes_damaged_in_the_ring_leave_the_engine_dirty, 0, GPU_BY_TCP);
    fixture_add_test(suite, bytes_damaged_in_the_ring_leave_the_engine_dirty, GPU_BY_IPC,
                     GPU_DIRECT);
    fixture_add_test(suite, verify_names_the_destination_that_was_changed, 0, GPU_TO_HOST);
}
