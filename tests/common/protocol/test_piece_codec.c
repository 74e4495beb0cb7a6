#include "common/protocol/piece_codec.h"
#include "tests/common/shard/holdings.h"
#include "tests/support/suite.h"

#define BYTES(literal) ((span){literal, sizeof(literal) - 1})
/* The example in docs/internals/protocol-shards.md. */
#define EXAMPLE "\x07\x00\x00\x80\x01\x40\x00\x10\x04\x00\x01\x01\x80\x01\x01\x00\x20\x02\x06"

static wsync_error error = WSYNC_ERROR_INIT;
static manifest held;
static shared_list sent;
static piece_list found;
static blob encoded;

static void set_up(void) {
    hold(&held, "a", SHAPE(4096, 32), BLOCK(128, 2048, 0, 32));
    hold(&held, "b", SHAPE(4096, 32), BLOCK(128, 2048, 0, 32));
    hold(&held, "c", SHAPE(4096, 32), BLOCK(128, 2048, 0, 32));
    hold(&held, "d", SHAPE(4096, 32), BLOCK(128, 2048, 0, 32));
    hold(&held, "e", SHAPE(4096, 32), BLOCK(128, 2048, 0, 32));
    assert_ok(manifest_add(&held, span_of_text("packed"), WSYNC_FLOAT4_E2M1FN, 1, SHAPE(8),
                           NO_TENSOR, &error));
    assert_ok(shared_list_set_ranks(&sent, (uint32_t[]){0}, 1, &error));
}

static void clean_up(void) {
    manifest_destroy(&held);
    shared_list_destroy(&sent);
    piece_list_destroy(&found);
    blob_destroy(&encoded);
}

static void add(uint32_t entry, region part) {
    uint32_t number = (uint32_t)sent.region_count;
    for (size_t i = 0; i < sent.first.pieces.count && number == sent.region_count; i++) {
        number = regions_equal(manifest_region(&sent.first.pieces, i), part) ? sent.region_of[i]
                                                                             : number;
    }
    if (number == sent.region_count) {
        memcpy(shared_list_add_region(&sent, part.ndim), part.offset,
               (size_t)part.ndim * sizeof(int64_t));
    }
    assert_ok(shared_list_add(&sent, &held, entry, number, part.shape, entry, 0, &error));
}

static void assert_comes_back(void) {
    encoded.size = 0;
    assert_ok(shared_list_encode(&sent, &encoded, &error));
    assert_ok(piece_list_decode(&found, &held, blob_span(&encoded), &error));
    ck_assert(manifests_are_equal(&found.pieces, &sent.first.pieces));
    for (size_t i = 0; i < sent.first.pieces.count; i++) {
        ck_assert_uint_eq(found.held[i], sent.first.held[i]);
    }
}

START_TEST(a_list_has_the_documented_bytes) {
    assert_comes_back();
    ck_assert(span_equals(blob_span(&encoded), BYTES("\x00")));
    add(0, BLOCK(128, 192, 0, 16));
    add(2, BLOCK(128, 192, 0, 16));
    add(1, BLOCK(128, 129, 0, 32));
    add(3, BLOCK(128, 192, 0, 16));
    add(2, BLOCK(128, 129, 0, 32));
    add(4, BLOCK(128, 192, 0, 16));
    add(3, BLOCK(128, 129, 0, 32));
    assert_comes_back();
    ck_assert(span_equals(blob_span(&encoded), BYTES(EXAMPLE)));

    assert_ok(shared_list_encode(&sent, &encoded, &error));
    ck_assert(span_equals(blob_span(&encoded), BYTES(EXAMPLE EXAMPLE)));
}
END_TEST

START_TEST(more_regions_than_the_encoder_remembers_come_back) {
    for (int64_t i = 0; i < 3000; i++) {
        add((uint32_t)(i % 3), BLOCK(128 + i % 1500, 129 + i % 1500, 0, 32));
    }
    add(5, manifest_region(&held, 5));
    assert_comes_back();
}
END_TEST

START_TEST(lists_that_repeat_in_any_way_come_back) {
    for (uint64_t i = 0; i < 3000; i++) {
        uint64_t drawn = hash_mix(i % (1 + hash_mix(i / 50) % 9));
        add((uint32_t)(drawn % 5), BLOCK(128, 129 + (int64_t)(drawn >> 32) % 2, 0, 32));
    }
    assert_comes_back();
    ck_assert_uint_lt(encoded.size, 3000);
}
END_TEST

START_TEST(each_kind_of_damage_is_named) {
    const struct {
        span bytes;
        const char *reason;
    } cases[] = {
        {BYTES(""), "cut short"},
        {BYTES("\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"), "too large"},
        {BYTES("\xff\xff\xff\x7f\x00\x00"), "there are over"},
        {BYTES("\x00\x00"), "bytes follow"},
        {BYTES("\x01\x0c\x00"), "no tensor that this rank holds"},
        {BYTES("\x01\x01\x00"), "no tensor that this rank holds"},
        {BYTES("\x01\x00\x01"), "a repeat begins before"},
        {BYTES("\x02\x0a\x00\x00\x08\x02\x02"), "a repeat begins before"},
        {BYTES("\x02\x0a\x00\x00\x08\x01\x03"), "ends after the last"},
        {BYTES("\x02\x0a\x00\x00\x08\x01\x02"), "no tensor that this rank holds"},
        {BYTES("\x02\x0a\x00\x00\x08\x01\x00"), "no region"},
        {BYTES("\x01\x00\x00\x7f\x02\x00\x01"),
         "[127:129, 0:1] cannot be cut from this rank's [128:2048, 0:32] of a"},
        {BYTES("\x01\x00\x00\x80\x01\x00\x00\x01"), "[128:128, 0:1] cannot"},
        {BYTES("\x01\x00\x00\x80\x01\xff\xff\xff\xff\xff\xff\xff\xff\x7f\x00\x01"),
         "cannot be cut"},
        {BYTES("\x01\x0a\x00\x00\x04"), "[0:4] cannot be cut from this rank's [0:8] of packed"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_fails(piece_list_decode(&found, &held, cases[i].bytes, &error), WSYNC_ERR_PROTOCOL,
                     cases[i].reason);
        ck_assert_uint_eq(found.pieces.count, 0);
    }
}
END_TEST

START_TEST(any_cut_is_refused_and_any_changed_byte_stays_within_what_is_held) {
    char bytes[] = EXAMPLE;
    for (size_t at = 0; at < sizeof(bytes) - 1; at++) {
        ck_assert_int_eq(piece_list_decode(&found, &held, (span){bytes, at}, &error),
                         WSYNC_ERR_PROTOCOL);
        for (int step = 0; step < 256; step++) {
            bytes[at] = (char)(bytes[at] + 1);
            wsync_status status = piece_list_decode(&found, &held, BYTES(bytes), &error);
            ck_assert(status == WSYNC_OK || status == WSYNC_ERR_PROTOCOL);
            for (size_t i = 0; i < found.pieces.count; i++) {
                ck_assert(region_contains(manifest_region(&held, found.held[i]),
                                          manifest_region(&found.pieces, i)));
            }
        }
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "piece_codec");
    tcase_add_checked_fixture(tests, set_up, clean_up);
    tcase_add_test(tests, a_list_has_the_documented_bytes);
    tcase_add_test(tests, more_regions_than_the_encoder_remembers_come_back);
    tcase_add_test(tests, lists_that_repeat_in_any_way_come_back);
    tcase_add_test(tests, each_kind_of_damage_is_named);
    tcase_add_test(tests, any_cut_is_refused_and_any_changed_byte_stays_within_what_is_held);
}
