#include <stdio.h>
#include <stdlib.h>

#include "tests/common/shard/holdings.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;
static manifest held[64];
static shard_map made;

static void clean_up(void) {
    holdings_destroy(held, COUNT_OF(held));
    shard_map_destroy(&made);
}

static void assert_holdings_come_back(size_t ranks) {
    manifest found = {0};
    ck_assert_uint_eq(made.rank_count, ranks);
    for (size_t rank = 0; rank < ranks; rank++) {
        assert_ok(shard_map_holdings(&made, rank, &found, &error));
        ck_assert_msg(manifests_are_equal(&found, &held[rank]), "rank %zu differs", rank);
    }
    assert_fails(shard_map_holdings(&made, ranks, &found, &error), WSYNC_ERR_INVALID, "no rank");
    manifest_destroy(&found);
}

START_TEST(one_producer_without_shards_keeps_its_indices_and_ties) {
    hold(held, "embed", NULL, BLOCK(0, 8, 0, 4));
    assert_ok(manifest_add(held, span_of_text("step"), WSYNC_INT64, 0, NULL, NO_TENSOR, &error));
    hold_tied(held, "head", 0);
    hold(held, "empty", NULL, BLOCK(0, 0, 0, 4));
    assert_ok(
        manifest_add(held, span_of_text(""), WSYNC_FLOAT4_E2M1FN, 1, SHAPE(6), NO_TENSOR, &error));
    assert_ok(shard_map_of_manifest(&made, held, &error));
    ck_assert(manifests_are_equal(&made.tensors, held));
    ck_assert_str_eq(made.rank_infos[0].endpoint, "");
    assert_holdings_come_back(1);

    manifest_clear(held);
    assert_ok(shard_map_of_manifest(&made, held, &error));
    ck_assert_uint_eq(made.tensors.count, 0);
    assert_holdings_come_back(1);
}
END_TEST

START_TEST(stages_empty_shards_and_idle_ranks_all_come_back) {
    for (int rank = 0; rank < 3; rank++) {
        hold(&held[rank], "b", SHAPE(3, 4),
             BLOCK(SMALLER(2 * rank, 3), SMALLER(2 * rank + 2, 3), 0, 4));
        hold(&held[rank], "a", SHAPE(2, 2), BLOCK(0, 2, 0, 2));
    }
    hold(&held[4], "d", SHAPE(4, 4), BLOCK(2, 4, 0, 4));
    hold(&held[4], "a", SHAPE(2, 2), BLOCK(0, 2, 0, 2));
    hold(&held[4], "d", SHAPE(4, 4), BLOCK(0, 1, 0, 4));
    hold(&held[4], "c", SHAPE(1, 1), BLOCK(0, 1, 0, 1));
    assert_ok(holdings_decode(&made, held, 5, &error));
    assert_holdings_come_back(5);

    ck_assert_uint_eq(made.tensors.count, 4);
    ck_assert(!made.tensors.has_shards);
    for (size_t i = 0; i < 4; i++) {
        ck_assert_int_eq(manifest_name(&made.tensors, i)[0], "bdac"[i]);
    }
    ck_assert(regions_equal(manifest_region(&made.tensors, 0), BLOCK(0, 3, 0, 4)));
    ck_assert_str_eq(made.rank_infos[3].endpoint, "rank-3");
    ck_assert(made.rank_infos[3].host == 4 && made.rank_infos[3].has_gpu &&
              made.rank_infos[3].gpu[15] == 3);
    ck_assert(!made.rank_infos[4].has_gpu);
}
END_TEST

/* Digits stand for experts, which each of two ranks has some of. The third is a later stage. */
START_TEST(the_tensors_follow_the_order_of_every_rank) {
    const char *lists[] = {"a0b2c", "a1b3c", "xy"};
    for (size_t rank = 0; rank < COUNT_OF(lists); rank++) {
        for (const char *name = lists[rank]; *name != '\0'; name++) {
            hold(&held[rank], (char[]){*name, '\0'}, SHAPE(2, 2), BLOCK(0, 2, 0, 2));
        }
    }
    assert_ok(holdings_decode(&made, held, 3, &error));
    assert_holdings_come_back(3);
    ck_assert_uint_eq(made.tensors.count, 9);
    for (size_t i = 0; i < 9; i++) {
        ck_assert_int_eq(manifest_name(&made.tensors, i)[0], "a01b23cxy"[i]);
    }
}
END_TEST

START_TEST(a_tie_counts_only_if_every_holder_has_it) {
    for (int rank = 0; rank < 2; rank++) {
        hold(&held[rank], "embed", SHAPE(4, 4), BLOCK(2 * rank, 2 * rank + 2, 0, 4));
        hold_tied(&held[rank], "always", 0);
    }
    hold_tied(&held[0], "once", 0);
    hold(&held[1], "once", SHAPE(4, 4), BLOCK(2, 4, 0, 4));
    assert_ok(holdings_decode(&made, held, 2, &error));
    assert_holdings_come_back(2);
    ck_assert_uint_eq(made.tensors.entries[1].original, 0);
    ck_assert_uint_eq(made.tensors.entries[2].original, 2);
}
END_TEST

/* The other rank has no head, and a part of the embedding that is a duplicate or else its own. */
START_TEST(a_tie_counts_only_if_both_names_cover_the_same_regions) {
    int lister = _i % 2;
    bool is_duplicate = _i >= 2;
    hold(&held[lister], "embed", SHAPE(4, 4), BLOCK(0, 2, 0, 4));
    hold_tied(&held[lister], "head", 0);
    hold(&held[1 - lister], "embed", SHAPE(4, 4),
         is_duplicate ? BLOCK(0, 2, 0, 4) : BLOCK(2, 4, 0, 4));
    assert_ok(holdings_decode(&made, held, 2, &error));
    assert_holdings_come_back(2);
    ck_assert_uint_eq(made.tensors.entries[1].original, is_duplicate ? 0 : 1);
}
END_TEST

START_TEST(a_rank_with_empty_shards_does_not_undo_a_tie) {
    int empty = _i;
    hold(&held[empty], "embed", SHAPE(1, 4), BLOCK(1, 1, 0, 4));
    hold(&held[empty], "head", SHAPE(1, 4), BLOCK(1, 1, 0, 4));
    hold(&held[1 - empty], "embed", SHAPE(1, 4), BLOCK(0, 1, 0, 4));
    hold_tied(&held[1 - empty], "head", 0);
    assert_ok(holdings_decode(&made, held, 2, &error));
    assert_holdings_come_back(2);
    ck_assert_uint_eq(made.tensors.entries[1].original, 0);
}
END_TEST

START_TEST(ranks_that_differ_in_dtype_or_shape_are_named) {
    hold(&held[1], "w", SHAPE(4, 4), BLOCK(0, 2, 0, 4));
    hold(&held[2], "w", SHAPE(5, 4), BLOCK(2, 5, 0, 4));
    assert_fails(holdings_decode(&made, held, 3, &error), WSYNC_ERR_MISMATCH,
                 "rank 1 has w as bfloat16 [4, 4], but rank 2 has it as bfloat16 [5, 4]");
    ck_assert_uint_eq(made.rank_count, 0);

    manifest_clear(&held[2]);
    assert_ok(manifest_add(&held[2], span_of_text("w"), WSYNC_FLOAT32, 2, SHAPE(4, 4), NO_TENSOR,
                           &error));
    assert_fails(holdings_decode(&made, held, 3, &error), WSYNC_ERR_MISMATCH,
                 "rank 2 has it as float32 [4, 4]");
}
END_TEST

START_TEST(overlapping_shards_are_named_unless_they_are_identical) {
    hold(&held[0], "w", SHAPE(6, 4), BLOCK(0, 3, 0, 4));
    hold(&held[1], "w", SHAPE(6, 4), BLOCK(0, 3, 0, 4));
    hold(&held[2], "w", SHAPE(6, 4), BLOCK(2, 6, 3, 4));
    assert_ok(holdings_decode(&made, held, 2, &error));
    assert_fails(holdings_decode(&made, held, 3, &error), WSYNC_ERR_MISMATCH,
                 "rank 0 holds [0:3, 0:4] of w and rank 2 holds [2:6, 3:4]");

    hold(&held[0], "w", SHAPE(6, 4), BLOCK(1, 2, 1, 2));
    assert_fails(shard_map_of_manifest(&made, held, &error), WSYNC_ERR_MISMATCH,
                 "holds [1:2, 1:2]");
}
END_TEST

START_TEST(a_further_rank_costs_the_same_however_many_tensors_there_are) {
    size_t costs[2];
    for (int round = 0; round < 2; round++) {
        for (int rank = 0; rank < 64; rank++) {
            manifest_clear(&held[rank]);
            for (int i = 0; i < (round == 0 ? 2 : 500); i++) {
                char name[16];
                snprintf(name, sizeof(name), "t%d", i);
                hold(&held[rank], name, SHAPE(64, 1 + i % 2), BLOCK(rank, rank + 1, 0, 1 + i % 2));
            }
        }
        blob one = holdings_encode(held, 1);
        blob all = holdings_encode(held, 64);
        costs[round] = all.size - one.size;
        blob_destroy(&one);
        blob_destroy(&all);
    }
    ck_assert_uint_eq(costs[0], costs[1]);
    assert_ok(holdings_decode(&made, held, 64, &error));
    ck_assert_uint_eq(made.entry_count, 500);
    assert_holdings_come_back(64);
}
END_TEST

START_TEST(a_card_on_any_address_means_the_host_of_rank_0) {
    const char *const endpoints[] = {"tcp://*:5000", "tcp://*:41000", "tcp://127.0.0.2:42000"};
    const char *const expected[] = {"tcp://[::1]:5000", "tcp://[::1]:41000", endpoints[2]};
    for (size_t rank = 0; rank < COUNT_OF(endpoints); rank++) {
        assert_ok(shard_map_add_rank(&made, (shard_map_rank_info){0}, span_of_text(endpoints[rank]),
                                     NO_RANK, &error));
    }
    assert_ok(shard_map_finish(&made, &error));
    for (size_t rank = 0; rank < COUNT_OF(endpoints); rank++) {
        char endpoint[SETTINGS_TEXT_BYTES];
        shard_map_endpoint(&made, rank, expected[0], endpoint);
        ck_assert_str_eq(endpoint, expected[rank]);
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "shard map");
    tcase_add_checked_fixture(tests, NULL, clean_up);
    tcase_add_test(tests, one_producer_without_shards_keeps_its_indices_and_ties);
    tcase_add_test(tests, stages_empty_shards_and_idle_ranks_all_come_back);
    tcase_add_test(tests, the_tensors_follow_the_order_of_every_rank);
    tcase_add_test(tests, a_tie_counts_only_if_every_holder_has_it);
    tcase_add_loop_test(tests, a_tie_counts_only_if_both_names_cover_the_same_regions, 0, 4);
    tcase_add_loop_test(tests, a_rank_with_empty_shards_does_not_undo_a_tie, 0, 2);
    tcase_add_test(tests, ranks_that_differ_in_dtype_or_shape_are_named);
    tcase_add_test(tests, overlapping_shards_are_named_unless_they_are_identical);
    tcase_add_test(tests, a_further_rank_costs_the_same_however_many_tensors_there_are);
    tcase_add_test(tests, a_card_on_any_address_means_the_host_of_rank_0);
}
