#include <stdlib.h>

#include "common/control/codec.h"
#include "common/protocol/message.h"
#include "tests/support/suite.h"

#define BYTES(literal) ((span){literal, sizeof(literal) - 1})

typedef struct sample {
    bool flag;
    uint64_t count;
    int64_t step;
    span name;
    span data;
    codec_dims shape;
} sample;

static const codec_field fields[] = {
    CODEC_FIELD(sample, flag, CODEC_BOOL),  CODEC_FIELD(sample, count, CODEC_UINT),
    CODEC_FIELD(sample, step, CODEC_INT),   CODEC_FIELD(sample, name, CODEC_TEXT),
    CODEC_FIELD(sample, data, CODEC_BYTES), CODEC_FIELD(sample, shape, CODEC_DIMS),
};
static const codec_schema schema = {fields, COUNT_OF(fields)};
static wsync_error error = WSYNC_ERROR_INIT;

static blob encode_extremes(void) {
    sample sent = {true,        UINT64_MAX, INT64_MIN, BYTES("n\xc3\xa4me"), BYTES("\0\xff"),
                   {2, {-1, 7}}};
    blob encoded = {0};
    assert_ok(codec_encode(&schema, &sent, &encoded, &error));
    return encoded;
}

START_TEST(extreme_values_come_back_and_no_shorter_input_is_taken) {
    blob encoded = encode_extremes();
    sample found;
    assert_ok(codec_decode(&schema, blob_span(&encoded), &found, &error));
    ck_assert(found.flag && found.count == UINT64_MAX && found.step == INT64_MIN);
    ck_assert(span_equals(found.name, BYTES("n\xc3\xa4me")) &&
              span_equals(found.data, BYTES("\0\xff")));
    ck_assert(found.shape.count == 2 && found.shape.values[0] == -1 && found.shape.values[1] == 7);
    for (size_t size = 0; size < encoded.size; size++) {
        assert_fails(codec_decode(&schema, (span){encoded.data, size}, &found, &error),
                     WSYNC_ERR_PROTOCOL, "");
    }
    blob_destroy(&encoded);
}
END_TEST

START_TEST(unknown_keys_are_skipped_and_absent_ones_are_zero) {
    sample found = {.flag = true};
    span newer = BYTES("\x82\xa5later\x92\x81\xa1x\xc0\x01\xa4step\x05");
    assert_ok(codec_decode(&schema, newer, &found, &error));
    ck_assert(!found.flag && found.step == 5 && found.name.size == 0);
}
END_TEST

START_TEST(malformed_input_is_refused) {
    const span inputs[] = {
        BYTES("\x01"),
        BYTES("\x80\x80"),
        BYTES("\xdf\xff\xff\xff\xff"),
        BYTES("\x81\xa1x\xdd\x7f\xff\xff\xff"),
        BYTES("\x81\xa4name\xdb\xff\xff\xff\xffx"),
        BYTES("\x81\xa4name\xa1\xff"),
        BYTES("\x81\xa4name\xa1\0"),
        BYTES("\x81\xa4name\x01"),
        BYTES("\x81\xa4step\xcf\xff\xff\xff\xff\xff\xff\xff\xff"),
        BYTES("\x81\xa5shape\xdc\0\x11\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1"),
        BYTES("\x81\xa1x\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x91\x01"),
    };
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        sample found;
        ck_assert_msg(codec_decode(&schema, inputs[i], &found, NULL) == WSYNC_ERR_PROTOCOL,
                      "input %zu was taken", i);
    }
}
END_TEST

/* Under the sanitizers, this also shows any read past the input. */
START_TEST(a_change_to_any_byte_gives_a_record_or_a_refusal) {
    blob encoded = encode_extremes();
    char *changed = malloc(encoded.size);
    size_t others = 0;
    for (size_t i = 0; changed && i < encoded.size * 256; i++) {
        memcpy(changed, encoded.data, encoded.size);
        changed[i / 256] = (char)i;
        sample found;
        wsync_status status = codec_decode(&schema, (span){changed, encoded.size}, &found, NULL);
        others += status != WSYNC_OK && status != WSYNC_ERR_PROTOCOL;
    }
    ck_assert(changed && others == 0);
    free(changed);
    blob_destroy(&encoded);
}
END_TEST

START_TEST(a_message_is_a_map_with_the_documented_keys) {
    blob encoded = {0};
    assert_ok(message_encode(&(message){.type = MESSAGE_ACK, .index = 3}, &encoded, &error));
    ck_assert(span_equals(blob_span(&encoded), BYTES("\x83\xa4type\xa3"
                                                     "ack\xa8protocol\x02\xa5index\x03")));
    message found;
    assert_ok(message_decode(&found, BYTES("\x81\xa4type\xa5later"), &error));
    ck_assert_int_eq(found.type, MESSAGE_UNKNOWN);
    blob_destroy(&encoded);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "codec");
    tcase_add_test(tests, extreme_values_come_back_and_no_shorter_input_is_taken);
    tcase_add_test(tests, unknown_keys_are_skipped_and_absent_ones_are_zero);
    tcase_add_test(tests, malformed_input_is_refused);
    tcase_add_test(tests, a_change_to_any_byte_gives_a_record_or_a_refusal);
    tcase_add_test(tests, a_message_is_a_map_with_the_documented_keys);
}
