/* Ranks whose shards or intentions do not fit together. Nothing is written, and all can go on. */
#include "tests/end_to_end/shards/halt.h"

static child_process *open_and_sync(void) {
    sharded_job_open(HOST_TO_HOST, 3, "");
    child_process *engine = sharded_job_engine(0, 2, "");
    sharded_job_sync(1);
    return engine;
}

static item *shard_of(size_t rank, const char *name) {
    return catalog_find(trainers.ranks[rank]->script.items, name);
}

static void remake_ranks(void) {
    sharded_job_do(trainer_unregister);
    sharded_job_do(trainer_remake_tensors);
}

static void mend_and_sync(void) {
    for (size_t rank = 0; rank < trainers.count; rank++) {
        trainers.ranks[rank]->script.items->count = 0;
        trainers.ranks[rank]->script.partial = false;
        shard_add_parts(trainers.ranks[rank]->script.items, 0, rank, trainers.count);
    }
    remake_ranks();
    sharded_job_sync(3);
}

static void expect_no_offer(child_process *engine, wsync_status status, const char *text) {
    sharded_job_post(trainer_publish);
    sharded_job_expect(status, text);
    halt_expect_to_hold(engine, 1);
    mend_and_sync();
}

START_TEST(a_gap_is_named_before_anything_is_written) {
    child_process *engine = open_and_sync();
    shard_of(1, "head")->shape[0] -= 3;
    remake_ranks();
    sharded_job_start_update(2);
    const char *text = "no producer rank holds [63:66, 0:24] of head";
    fixture_expect(engine, WSYNC_ERR_MISMATCH, text);
    sharded_job_expect(WSYNC_ERR_MISMATCH, text);
    sharded_job_expect_one_report();
    halt_expect_to_hold(engine, 1);
    mend_and_sync();
}
END_TEST

START_TEST(a_gap_in_a_tied_name_is_not_filled_from_the_other_name) {
    child_process *engine = open_and_sync();
    for (size_t rank = 0; rank < trainers.count; rank++) {
        shard_of(rank, "head")->tied_to = shard_of(rank, "embed");
    }
    trainers.ranks[1]->script.items->count--; /* the head is the last */
    remake_ranks();
    engine->script.out = (way_out)_i;
    sharded_job_start_update(2);
    const char *text = "no producer rank holds [33:66, 0:";
    fixture_expect(engine, WSYNC_ERR_MISMATCH, text);
    assert_contains(engine->seen.error.message, "of head");
    sharded_job_expect(WSYNC_ERR_MISMATCH, text);
    halt_expect_to_hold(engine, 1);
}
END_TEST

START_TEST(a_gap_that_nobody_wants_is_no_error) {
    open_and_sync();
    shard_of(1, "head")->shape[1] = 24;
    remake_ranks();
    sharded_job_sync(2);
}
END_TEST

START_TEST(shards_that_overlap_are_named_on_every_rank) {
    child_process *engine = open_and_sync();
    shard_of(1, "head")->shape[0] += 1;
    remake_ranks();
    sharded_job_set_version(2);
    expect_no_offer(engine, WSYNC_ERR_MISMATCH,
                    "rank 1 holds [33:67, 0:48] of head and rank 2 holds [66:100, 0:48]");
}
END_TEST

START_TEST(ranks_that_disagree_on_a_shape_are_named) {
    child_process *engine = open_and_sync();
    item *longer = catalog_add(fixture.items, "head", WSYNC_BFLOAT16, "101 48");
    fixture.items->count--;
    shard_of(2, "head")->whole = longer;
    remake_ranks();
    sharded_job_set_version(2);
    expect_no_offer(
        engine, WSYNC_ERR_MISMATCH,
        "rank 0 has head as bfloat16 [100, 48], but rank 2 has it as bfloat16 [101, 48]");
}
END_TEST

START_TEST(a_destination_of_another_whole_shape_is_named) {
    child_process *engine = open_and_sync();
    item *longer = catalog_add(fixture.items, "head", WSYNC_BFLOAT16, "101 48");
    catalog_find(engine->script.items, "head")->whole = longer;
    fixture_do(engine, engine_remake_tensors);
    sharded_job_start_update(2);
    const char *text =
        "head as a shard of bfloat16 [101, 48], but the producer has bfloat16 [100, 48]";
    fixture_expect(engine, WSYNC_ERR_MISMATCH, text);
    sharded_job_expect(WSYNC_ERR_MISMATCH, text);
    engine->script.version = POISON;
    fixture_do(engine, engine_check);
}
END_TEST

START_TEST(ranks_with_different_versions_all_fail) {
    child_process *engine = open_and_sync();
    sharded_job_set_version(2);
    trainers.ranks[2]->script.version = 5;
    expect_no_offer(engine, WSYNC_ERR_MISMATCH, "version 2, but rank 2 publishes version 5");
}
END_TEST

static wsync_status publish_a_shard_past_the_end(child_process *self, wsync_error *error) {
    wsync_view view = self->own.tensors.views[0];
    view.offset = (const int64_t[]){90, 0};
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.version = self->script.version;
    return wsync_producer_publish_views(self->own.producer, &view, 1, &options, NULL, error);
}

START_TEST(one_rank_with_a_bad_view_fails_all_with_its_reason) {
    child_process *engine = open_and_sync();
    sharded_job_set_version(2);
    for (int rank = 0; rank < 3; rank++) {
        fixture_post(trainers.ranks[rank],
                     rank == _i ? publish_a_shard_past_the_end : trainer_publish);
    }
    sharded_job_expect(WSYNC_ERR_INVALID, "the shard [90:123, 0:48] does not lie within");
    assert_contains(trainers.ranks[2]->seen.error.message, _i ? "rank 1" : "rank 0");
    halt_expect_to_hold(engine, 1);
    sharded_job_sync(3);
}
END_TEST

/* Only the embedding, the first tensor, is sent. */
static void make_partial(void) {
    for (size_t rank = 0; rank < trainers.count; rank++) {
        trainers.ranks[rank]->script.items->count = 1;
        trainers.ranks[rank]->script.partial = true;
    }
    remake_ranks();
}

START_TEST(a_partial_update_writes_only_its_tensors_and_needs_the_last_version) {
    sharded_job_open(HOST_TO_HOST, 3, "accept_grace=60");
    child_process *engine = sharded_job_engine(0, 2, "verify=true");
    sharded_job_sync(1);
    child_process *newcomer = sharded_job_engine(1, 2, "");
    fixture_do(newcomer, engine_connect);
    make_partial();
    catalog *wanted = engine->script.items;
    for (size_t i = 1; i < wanted->count; i++) {
        wanted->items[i].stale = 1;
    }
    sharded_job_start_update(2);
    fixture_expect_ready(engine, 2);
    fixture_expect(newcomer, WSYNC_ERR_MISMATCH, "needs a full update");
    sharded_job_expect(WSYNC_OK, "");
    ck_assert_uint_eq(fixture_entry(engine)->bytes, shard_bytes(wanted->items, WSYNC_BFLOAT16));
    fixture_do(engine, engine_verify);
    for (size_t i = 1; i < wanted->count; i++) {
        wanted->items[i].stale = 0;
    }
    mend_and_sync();
}
END_TEST

START_TEST(a_first_update_that_is_partial_fails_on_every_rank) {
    sharded_job_open(HOST_TO_HOST, 3, "");
    sharded_job_engine(0, 2, "");
    make_partial();
    sharded_job_post(trainer_publish);
    for (size_t rank = 0; rank < trainers.count; rank++) {
        ck_assert_int_ne(fixture_wait(trainers.ranks[rank]), WSYNC_OK);
        assert_contains(trainers.ranks[rank]->seen.error.message, "publish a full update first");
    }
    mend_and_sync();
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = sharded_job_case(suite, "cpu");
    tcase_add_test(tests, a_gap_is_named_before_anything_is_written);
    tcase_add_loop_test(tests, a_gap_in_a_tied_name_is_not_filled_from_the_other_name, OUT_APPLY,
                        OUT_LOAD_OWNED + 1);
    tcase_add_test(tests, a_gap_that_nobody_wants_is_no_error);
    tcase_add_test(tests, shards_that_overlap_are_named_on_every_rank);
    tcase_add_test(tests, ranks_that_disagree_on_a_shape_are_named);
    tcase_add_test(tests, a_destination_of_another_whole_shape_is_named);
    tcase_add_test(tests, ranks_with_different_versions_all_fail);
    tcase_add_loop_test(tests, one_rank_with_a_bad_view_fails_all_with_its_reason, 0, 2);
    tcase_add_test(tests, a_partial_update_writes_only_its_tensors_and_needs_the_last_version);
    tcase_add_test(tests, a_first_update_that_is_partial_fails_on_every_rank);
}
