/* Every type of message has a vector, and no vector has lost its type or a field. */
#include <jansson.h>
#include <stdlib.h>

#include "common/protocol/message.h"
#include "common/transport/nccl/nccl_message.h"
#include "common/transport/nccl/nccl_peer_info.h"
#include "tests/support/suite.h"

static wsync_error error = WSYNC_ERROR_INIT;

/* Only ends with GPUs, a relay or wrong bytes begin these, so they were packed from the protocol's
 * pages. */
static const char *const packed_messages[] = {
    /* offer_soon */
    "82a474797065aa6f666665725f736f6f6ea870726f746f636f6c02",
    /* keep_awake */
    "82a474797065aa6b6565705f6177616b65a870726f746f636f6c02",
    /* echo */
    "83a474797065a46563686fa870726f746f636f6c02a675706461746503",
    /* fallback, from a consumer that has 3 chunks */
    "84a474797065a866616c6c6261636ba870726f746f636f6c02a5696e64657803a6726561736f6ea3776879",
    /* relayed, with no consumers */
    "84a474797065a772656c61796564a870726f746f636f6c02a675706461746503a5656e64656402",
    /* invite, of consumer 5 */
    ("84a474797065a6696e76697465a870726f746f636f6c02a3696473c4080500000000000000a7617761697465"
     "64c3"),
    /* drop */
    ("84a474797065a464726f70a870726f746f636f6c02a6726561736f6ea3776879a3696473c408050000000000"
     "0000"),
};

static blob from_hex(const char *hex) {
    blob recorded = {0};
    for (; *hex != '\0'; hex += 2) {
        char byte = (char)strtol((char[]){hex[0], hex[1], '\0'}, NULL, 16);
        ck_assert(blob_append(&recorded, &byte, 1));
    }
    return recorded;
}

static message_type check_message(const char *hex) {
    blob recorded = from_hex(hex);
    message decoded;
    blob again = {0};
    assert_ok(message_decode(&decoded, blob_span(&recorded), &error));
    ck_assert_int_ne(decoded.type, MESSAGE_UNKNOWN);
    assert_ok(message_encode(&decoded, &again, &error));
    ck_assert(span_equals(blob_span(&again), blob_span(&recorded)));
    blob_destroy(&recorded);
    blob_destroy(&again);
    return decoded.type;
}

START_TEST(every_type_has_a_vector_and_each_encodes_again_to_the_same_bytes) {
    json_t *vectors =
        json_load_file(SOURCE_DIR "/tests/protocol/vectors.json", JSON_DECODE_INT_AS_REAL, NULL);
    const char *name = NULL;
    json_t *conversation = NULL;
    bool has_vector[MESSAGE_TYPE_COUNT] = {0};
    json_object_foreach(vectors, name, conversation) {
        for (size_t i = 0; i < json_array_size(conversation); i++) {
            json_t *frames = json_object_get(json_array_get(conversation, i), "frames");
            has_vector[check_message(json_string_value(json_array_get(frames, 0)))] = true;
        }
    }
    json_decref(vectors);
    for (size_t i = 0; i < COUNT_OF(packed_messages); i++) {
        has_vector[check_message(packed_messages[i])] = true;
    }
    for (int type = MESSAGE_UNKNOWN + 1; type < MESSAGE_TYPE_COUNT; type++) {
        ck_assert_msg(has_vector[type],
                      "message type %d has no vector; add one with tests/protocol/record.py", type);
    }
}
END_TEST

START_TEST(the_messages_and_peer_info_of_nccl_keep_their_bytes) {
    ck_assert_int_eq(WSYNC_ERR_TRANSPORT, 12);

    blob packed =
        from_hex("84a776657273696f6ecd5919a4686f737405a3677075c41030313233343536373839616263646566"
                 "aa67656e65726174696f6e09");
    nccl_peer_info peer_info;
    assert_ok(nccl_peer_info_decode(&peer_info, blob_span(&packed), &error));
    ck_assert(peer_info.version == 22809 && peer_info.host == 5 && peer_info.generation == 9);
    ck_assert_mem_eq(peer_info.gpu.bytes, "0123456789abcdef", sizeof(peer_info.gpu));
    blob_destroy(&packed);

    packed = from_hex(
        "89a47479706501aa67656e65726174696f6e09a26964c4026964a472616e6b01a572616e6b73"
        "02ab6d6f73745f626c6f636b7310a5696e64657803a67374617475730ca6726561736f6ea3776879");
    nccl_message sent = {NCCL_JOIN, 9,  span_of_text("id"),  1,     2,     16,
                         3,         12, span_of_text("why"), false, false, 0};
    blob encoded = {0};
    assert_ok(codec_encode(&nccl_message_schema, &sent, &encoded, &error));
    ck_assert(span_equals(blob_span(&encoded), blob_span(&packed)));
    blob_destroy(&encoded);
    blob_destroy(&packed);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *vectors = suite_case(suite, "vectors");
    tcase_add_test(vectors, every_type_has_a_vector_and_each_encodes_again_to_the_same_bytes);
    tcase_add_test(vectors, the_messages_and_peer_info_of_nccl_keep_their_bytes);
}
