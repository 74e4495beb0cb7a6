#include <stdio.h>

#include "common/protocol/piece_codec.h"
#include "common/shard/source_choice.h"
#include "tests/common/shard/holdings.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;
static manifest held[64];
static shard_map holders;
static source_choice found;

static void clean_up(void) {
    holdings_destroy(held, COUNT_OF(held));
    shard_map_destroy(&holders);
    source_choice_destroy(&found);
}

START_TEST(a_column_slice_comes_from_every_rank_that_has_rows) {
    for (int rank = 0; rank < 4; rank++) {
        hold(&held[rank], "other", NULL, BLOCK(0, 1, 0, 1));
        hold(&held[rank], "w", SHAPE(5, 8),
             BLOCK(SMALLER(2 * rank, 5), SMALLER(2 * rank + 2, 5), 0, 8));
    }
    assert_ok(holdings_decode(&holders, held, 4, &error));
    want wants[] = {{1, BLOCK(2, 2, 0, 8)}, {1, BLOCK(0, 5, 4, 8)}};
    assert_ok(source_choice_build(&found, &holders, wants, 2, NULL, &error));
    ck_assert_uint_eq(found.rank_count, 4);
    ck_assert_uint_eq(source_choice_payload(&found, 3)->count, 0);
    const piece_list *last = &found.ranks[2].shared->first;
    ck_assert(last->pieces.count == 1 && last->held[0] == 1 && last->wants[0] == 1);
    ck_assert(regions_equal(rank_list_region(found.ranks[2], 0), BLOCK(4, 5, 4, 8)));
    ck_assert_uint_eq(last->pieces.bytes, 8);
}
END_TEST

START_TEST(the_nearest_holders_share_the_bytes) {
    want wants[12];
    region whole = BLOCK(0, 4, 0, 4);
    for (uint32_t i = 0; i < COUNT_OF(wants); i++) {
        char name[16];
        snprintf(name, sizeof(name), "t%u", i);
        for (int rank = 0; rank < 4; rank++) {
            hold(&held[rank], name, NULL, whole);
        }
        wants[i] = (want){i, whole};
    }
    assert_ok(holdings_decode(&holders, held, 4, &error));
    const uint8_t distances[][4] = {{0, 0, 0, 0}, {2, 1, 2, 1}, {3, 2, 0, 1}};
    const size_t expected[][4] = {{3, 3, 3, 3}, {0, 6, 0, 6}, {0, 0, 12, 0}};
    for (size_t i = 0; i < COUNT_OF(distances); i++) {
        assert_ok(
            source_choice_build(&found, &holders, wants, COUNT_OF(wants), distances[i], &error));
        for (int rank = 0; rank < 4; rank++) {
            ck_assert_uint_eq(source_choice_payload(&found, (size_t)rank)->count,
                              expected[i][rank]);
        }
    }
}
END_TEST

/* The loop index is the number of replicas. */
START_TEST(what_is_kept_and_sent_does_not_grow_as_tensors_times_ranks) {
    enum {
        TENSORS = 512,
        RANKS = COUNT_OF(held)
    };
    int64_t rows = 256 / (RANKS / _i);
    region parts[] = {BLOCK(0, 256, 8, 16), BLOCK(64, 128, 0, 32)};
    want wants[TENSORS];
    for (uint32_t i = 0; i < TENSORS; i++) {
        char name[16];
        snprintf(name, sizeof(name), "t%u", i);
        for (int64_t rank = 0; rank < RANKS; rank++) {
            int64_t first = rank * rows % 256;
            hold(&held[rank], name, SHAPE(256, 32), BLOCK(first, first + rows, 0, 32));
        }
        wants[i] = (want){i, parts[i % 2]};
    }
    assert_ok(holdings_decode(&holders, held, RANKS, &error));
    assert_ok(source_choice_build(&found, &holders, wants, TENSORS, NULL, &error));
    ck_assert_uint_eq(found.list_count, 2 * (size_t)_i);
    blob encoded[RANKS] = {0};
    size_t kept = 0;
    for (size_t i = 0; i < found.list_count; i++) {
        kept += found.lists[i].first.pieces.count;
        assert_ok(shared_list_encode(&found.lists[i], encoded, &error));
    }
    ck_assert_uint_eq(kept, TENSORS + TENSORS / 2);
    for (size_t rank = 0; rank < RANKS; rank++) {
        ck_assert_uint_le(encoded[rank].size, 32);
        blob_destroy(&encoded[rank]);
    }
}
END_TEST

START_TEST(replicas_share_one_large_tensor_in_whole_blocks) {
    enum {
        RANKS = 7,
        ROWS = 151936
    };
    region whole = BLOCK(0, ROWS, 0, 4096);
    for (int rank = 0; rank < RANKS; rank++) {
        hold(&held[rank], "embed", NULL, whole);
    }
    assert_ok(holdings_decode(&holders, held, RANKS, &error));
    assert_ok(source_choice_build(&found, &holders, &(want){0, whole}, 1, NULL, &error));
    static uint8_t sources[ROWS];
    for (size_t rank = 0; rank < RANKS; rank++) {
        const manifest *payload = source_choice_payload(&found, rank);
        ck_assert_uint_le(payload->bytes, holders.tensors.bytes / RANKS * 17 / 16);
        for (size_t i = 0; i < payload->count; i++) {
            region part = rank_list_region(found.ranks[rank], i);
            ck_assert(region_contains(whole, part) && part.offset[0] % 128 == 0 &&
                      part.shape[1] == 4096);
            for (int64_t row = 0; row < part.shape[0]; row++) {
                sources[part.offset[0] + row]++;
            }
        }
    }
    ck_assert(sources[0] == 1 && memcmp(sources, sources + 1, ROWS - 1) == 0);
}
END_TEST

START_TEST(a_gap_is_named_only_if_it_is_wanted) {
    hold(&held[0], "w", SHAPE(300, 200), BLOCK(0, 100, 0, 200));
    hold(&held[1], "w", SHAPE(300, 200), BLOCK(100, 300, 0, 50));
    hold(&held[2], "w", SHAPE(300, 200), BLOCK(250, 300, 50, 200));
    hold(&held[2], "w", SHAPE(300, 200), BLOCK(100, 250, 120, 200));
    assert_ok(holdings_decode(&holders, held, 3, &error));
    assert_ok(
        source_choice_build(&found, &holders, &(want){0, BLOCK(0, 300, 0, 50)}, 1, NULL, &error));
    assert_fails(
        source_choice_build(&found, &holders, &(want){0, BLOCK(0, 300, 0, 200)}, 1, NULL, &error),
        WSYNC_ERR_MISMATCH,
        "no producer rank holds [100:250, 50:120] of w, which is bfloat16 [300, 200]");
    ck_assert_uint_eq(found.rank_count, 0);
}
END_TEST

START_TEST(a_want_must_be_a_possible_part_of_its_tensor) {
    assert_ok(manifest_add(held, span_of_text("packed"), WSYNC_FLOAT4_E2M1FN, 2, SHAPE(4, 4),
                           NO_TENSOR, &error));
    assert_ok(shard_map_of_manifest(&holders, held, &error));
    want wants[] = {{0, BLOCK(0, 4, 0, 4)},
                    {0, BLOCK(0, 2, 0, 4)},
                    {0, BLOCK(0, 5, 0, 4)},
                    {0, {1, SHAPE(0), SHAPE(4)}},
                    {1, BLOCK(0, 4, 0, 4)}};
    assert_ok(source_choice_build(&found, &holders, wants, 1, NULL, &error));
    assert_fails(source_choice_build(&found, &holders, wants + 1, 1, NULL, &error),
                 WSYNC_ERR_UNSUPPORTED, "smaller than a byte");
    assert_fails(source_choice_build(&found, &holders, wants + 2, 1, NULL, &error),
                 WSYNC_ERR_MISMATCH, "[0:5, 0:4] does not lie within packed");
    assert_fails(source_choice_build(&found, &holders, wants + 3, 1, NULL, &error),
                 WSYNC_ERR_MISMATCH, "[0:4] does not lie within packed");
    assert_fails(source_choice_build(&found, &holders, wants + 4, 1, NULL, &error),
                 WSYNC_ERR_INVALID, "no tensor 1");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "source choice");
    tcase_add_checked_fixture(tests, NULL, clean_up);
    tcase_add_test(tests, a_column_slice_comes_from_every_rank_that_has_rows);
    tcase_add_test(tests, the_nearest_holders_share_the_bytes);
    tcase_add_loop_test(tests, what_is_kept_and_sent_does_not_grow_as_tensors_times_ranks, 1, 3);
    tcase_add_test(tests, replicas_share_one_large_tensor_in_whole_blocks);
    tcase_add_test(tests, a_gap_is_named_only_if_it_is_wanted);
    tcase_add_test(tests, a_want_must_be_a_possible_part_of_its_tensor);
}
