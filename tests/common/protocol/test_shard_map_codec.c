#include <stdio.h>
#include <stdlib.h>

#include <weightsync/collective.h>

#include "common/shard/source_choice.h"
#include "tests/common/shard/holdings.h"
#include "tests/support/suite.h"

#define BYTES(literal) ((span){literal, sizeof(literal) - 1})

/* Two ranks that hold [0:2] and [2:3] of "w", an int8 [3], as docs/internals/protocol-shards.md
 * spells it. */
#define HEADER(ranks) "\x81\xa5ranks" ranks
#define REGIONS(offset, size) "\xa7regions\xc4\x12\x82\xa6offset\x91" offset "\xa5shape\x91" size
#define COUNTS(entries) "\x82\247classes\x01\247entries" entries
#define CLASS "\x82\245dtype\xa4int8\xa5shape\x91\x03"
#define ENTRY "\x81\xa4name\xa1w"
#define FIRST_RANK "\x81" REGIONS("\x00", "\x02") COUNTS("\x01") CLASS ENTRY
#define LIKE(rank) "\x82\xa4like" rank

static wsync_error error = WSYNC_ERROR_INIT;
static manifest held[3];
static shard_map made;

static void clean_up(void) {
    holdings_destroy(held, COUNT_OF(held));
    shard_map_destroy(&made);
}

START_TEST(the_documented_encoding_is_understood) {
    span encoded = BYTES(HEADER("\x02") FIRST_RANK LIKE("\x01") REGIONS("\x02", "\x01"));
    assert_ok(shard_map_decode(&made, encoded, &error));
    assert_ok(shard_map_holdings(&made, 1, held, &error));
    ck_assert(held->count == 1 && held->entries[0].dtype == WSYNC_INT8);
    ck_assert_str_eq(manifest_name(held, 0), "w");
    ck_assert(regions_equal(manifest_region(held, 0), (region){1, SHAPE(2), SHAPE(1)}));
}
END_TEST

START_TEST(each_kind_of_damage_is_named) {
    const struct {
        span bytes;
        const char *reason;
    } cases[] = {
        {BYTES("\x80"), "no ranks"},
        {BYTES(HEADER("\x01") FIRST_RANK "\x80"), "bytes follow"},
        {BYTES(HEADER("\xcf\xff\xff\xff\xff\xff\xff\xff\xff") FIRST_RANK), "cut short"},
        {BYTES(HEADER("\x02") FIRST_RANK LIKE("\x02") REGIONS("\x02", "\x01")), "no earlier rank"},
        {BYTES(HEADER("\x02") FIRST_RANK LIKE("\x01") REGIONS("\x02", "\x02")), "[2:4] does not"},
        {BYTES(HEADER("\x02") FIRST_RANK LIKE("\x01") REGIONS("\xff", "\x01")), "[-1:0] does not"},
        {BYTES(HEADER("\x02") FIRST_RANK "\x81\xa4like\x01"), "rank 1 lacks a region"},
        {BYTES(HEADER("\x01") "\x81" REGIONS("\x00", "\x02") "\x80"), "fits no class"},
        {BYTES(HEADER("\x01") "\x81\xa3gpu\xc4\x01x\x80"), "UUID has 1 bytes"},
        {BYTES(HEADER("\x01") "\x80" COUNTS("\x01") "\x81\245dtype\xa1x"), "not a dtype"},
        {BYTES(HEADER("\x01") "\x80" COUNTS("\x01") CLASS "\x81\245class\x01"), "has no class"},
        {BYTES(HEADER("\x01") "\x80" COUNTS("\x01") CLASS "\x81\xa4tied\x01"), "is tied to"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_fails(shard_map_decode(&made, cases[i].bytes, &error), WSYNC_ERR_PROTOCOL,
                     cases[i].reason);
        ck_assert(made.rank_count == 0 && made.tensors.count == 0);
    }
}
END_TEST

/* What is taken must be safe to plan from. */
static void use_if_taken(span encoded) {
    wsync_status status = shard_map_decode(&made, encoded, &error);
    if (status != WSYNC_OK && status != WSYNC_ERR_PROTOCOL && status != WSYNC_ERR_MISMATCH) {
        ck_abort_msg("%s", error.message);
    }
    source_choice found = {0};
    for (uint32_t tensor = 0; tensor < made.tensors.count; tensor++) {
        want all = {tensor, manifest_region(&made.tensors, tensor)};
        status = source_choice_build(&found, &made, &all, 1, NULL, &error);
        uint64_t bytes = 0;
        for (size_t rank = 0; rank < found.rank_count; rank++) {
            bytes += source_choice_payload(&found, rank)->bytes;
        }
        if (status != WSYNC_ERR_MISMATCH && bytes != made.tensors.entries[tensor].bytes) {
            ck_abort_msg("a tensor is not covered: %s", error.message);
        }
    }
    source_choice_destroy(&found);
}

START_TEST(any_cut_is_refused_and_any_changed_byte_is_harmless) {
    for (int rank = 0; rank < 2; rank++) {
        hold(&held[rank], "w", SHAPE(400, 4), BLOCK(200 * rank, 200 * rank + 200, 0, 4));
        hold_tied(&held[rank], "t", 0);
    }
    hold(&held[2], "w", SHAPE(400, 4), BLOCK(0, 200, 0, 4));
    hold(&held[2], "v", NULL, (region){0});
    blob encoded = holdings_encode(held, 3);
    for (size_t at = 0; at < encoded.size; at++) {
        ck_assert_int_eq(shard_map_decode(&made, (span){encoded.data, at}, &error),
                         WSYNC_ERR_PROTOCOL);
        for (int step = 0; step < 256; step++) {
            encoded.data[at] = (char)(encoded.data[at] + 1);
            use_if_taken(blob_span(&encoded));
        }
    }
    assert_ok(shard_map_decode(&made, blob_span(&encoded), &error));
    blob_destroy(&encoded);
}
END_TEST

/* The first rank holds `held`, and the others the same. */
static wsync_status decode_replicas(size_t ranks) {
    blob encoded = {0};
    blob name_list = {0};
    blob regions = {0};
    shard_map_rank_info info = {0};
    assert_ok(shard_map_encode_holdings(held, &name_list, &regions, &error));
    assert_ok(shard_map_encode_header(ranks, &encoded, &error));
    assert_ok(shard_map_encode_rank(&info, NO_RANK, blob_span(&regions), &encoded, &error));
    ck_assert(blob_append(&encoded, name_list.data, name_list.size));
    for (size_t rank = 1; rank < ranks; rank++) {
        assert_ok(shard_map_encode_rank(&info, 0, blob_span(&regions), &encoded, &error));
    }
    wsync_status status = shard_map_decode(&made, blob_span(&encoded), &error);
    blob_destroy(&encoded);
    blob_destroy(&name_list);
    blob_destroy(&regions);
    return status;
}

START_TEST(a_small_shard_map_cannot_ask_for_much_work) {
    assert_ok(decode_replicas(WSYNC_MAX_RANKS));
    assert_fails(decode_replicas(WSYNC_MAX_RANKS + 1), WSYNC_ERR_PROTOCOL, "more than 4096 ranks");

    for (int i = 0; i <= SHARD_MAP_MAX_HOLDERS / WSYNC_MAX_RANKS; i++) {
        hold(held, "w", SHAPE(2, 2), BLOCK(0, 1, 0, 2));
    }
    assert_fails(decode_replicas(WSYNC_MAX_RANKS), WSYNC_ERR_PROTOCOL, "ways of dividing");

    for (int i = 0; i <= SHARD_MAP_MAX_SHARDS / WSYNC_MAX_RANKS; i++) {
        hold(held, "w", SHAPE(2, 2), BLOCK(0, 1, 0, 2));
    }
    assert_fails(decode_replicas(WSYNC_MAX_RANKS), WSYNC_ERR_PROTOCOL, "shards in all");

    /* Strips along each axis, so that neither sorts them apart. */
    manifest_clear(held);
    const int64_t strips = 17000;
    for (int64_t i = 0; i < strips; i++) {
        hold(held, "w", SHAPE(2 * strips, strips), BLOCK(i, i + 1, 0, strips));
        hold(held, "w", SHAPE(2 * strips, strips), BLOCK(strips, 2 * strips, i, i + 1));
    }
    assert_fails(decode_replicas(1), WSYNC_ERR_PROTOCOL, "too many shards side by side");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "shard_map_codec");
    tcase_add_checked_fixture(tests, NULL, clean_up);
    tcase_add_test(tests, the_documented_encoding_is_understood);
    tcase_add_test(tests, each_kind_of_damage_is_named);
    tcase_add_test(tests, any_cut_is_refused_and_any_changed_byte_is_harmless);
    tcase_add_test(tests, a_small_shard_map_cannot_ask_for_much_work);
}
