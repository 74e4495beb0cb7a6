/* The input is what a relay says of its consumers: pairs of rows and a report, each after a byte of
 * its length. A producer takes them during an update by invitation, and must be able to pass on
 * what it then knows, as a relay above that one would. */
#include "producer/relayed/relayed.h"

#include "producer/ranks/report_codec.h"
#include "producer/relayed/relayed_rows.h"
#include "tests/fuzz/sent.h"
#include "tests/fuzz/target.h"

enum {
    EPOCH = 5,
    RELAY = 1
};

static const settings values = {
    .timeout = SECOND, .accept_timeout = 4 * SECOND, .consumers = 1, .world_size = 1};

static void pass_on_row(void *context, wsync_consumer_status status) {
    REQUIRE(status.connection <= WSYNC_LOST && status.state <= WSYNC_DIRTY &&
            status.step <= WSYNC_STEP_FAILED);
    const wsync_consumer_status *shown = &status;
    blob encoded = {0};
    relayed_rows decoded = {0};
    REQUIRE(relayed_rows_encode(&(wsync_survey){.consumer_count = 1, .consumers = &shown}, &encoded,
                                NULL) == WSYNC_OK);
    REQUIRE(relayed_rows_decode(&decoded, blob_span(&encoded), NULL) == WSYNC_OK);
    REQUIRE(decoded.count == 1 && strcmp(decoded.rows[0].name, status.name) == 0);
    REQUIRE(blob_append(context, &status.id, sizeof(status.id)));
    free(decoded.rows);
    blob_destroy(&encoded);
}

static void pass_on_report(const relayed *behind) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    wsync_report *report = report_create(&(wsync_report){0}, 0);
    wsync_report *decoded = NULL;
    blob encoded = {0};
    relayed_extend_report(behind, &report, &outcome);
    REQUIRE(report_encode(report, &outcome, &encoded, NULL) == WSYNC_OK);
    REQUIRE(report_decode(blob_span(&encoded), &decoded, &outcome, NULL) == WSYNC_OK);
    REQUIRE(report_counted(decoded) == report_counted(report));
    wsync_report_destroy(decoded);
    wsync_report_destroy(report);
    blob_destroy(&encoded);
}

/* A length of 255 takes all the rest, so that a text can outgrow its buffer. */
static span take(span *input) {
    if (input->size == 0) {
        return *input;
    }
    uint8_t length = (uint8_t)input->data[0];
    span taken = {input->data + 1, SMALLER(length < 255 ? length : SIZE_MAX, input->size - 1)};
    *input = (span){taken.data + taken.size, input->size - 1 - taken.size};
    return taken;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static producer_machine producer;
    relayed behind = {.machine = &producer};
    int64_t now = SECOND;
    producer_machine_init(&producer, &values, EPOCH, (outbox){check_sent, NULL});
    message hello = {.type = MESSAGE_HELLO, .protocol = PROTOCOL_VERSION, .consumer = RELAY};
    producer_machine_receive(&producer, RELAY, &hello, now);
    REQUIRE(producer_machine_offer(&producer, &(message){.manifest = 1},
                                   (offer_rules){.by_invitation = true}, now, NULL) == WSYNC_OK);
    for (span input = {(const char *)data, size}; input.size > 0; now += SECOND / 4) {
        message said = {.type = MESSAGE_RELAYED, .epoch = EPOCH, .update = producer.offer.update};
        said.entries = take(&input);
        said.report = take(&input);
        relayed_receive(&behind, RELAY, &said);
        blob ids = {0};
        relayed_survey(&behind, &producer.peers[0], pass_on_row, &ids);
        size_t count = ids.size / sizeof(uint64_t);
        REQUIRE(count == relayed_count(&behind));
        REQUIRE(relayed_invite(&behind, (const void *)ids.data, count, true, now, NULL) ==
                WSYNC_OK);
        blob_destroy(&ids);
        /* The relay sends no ping, so after a few turns it has failed. */
        (void)producer_machine_tick(&producer, now);
        relayed_tick(&behind, now);
        relayed_answer_status(&behind, RELAY, now);
        pass_on_report(&behind);
    }
    relayed_destroy(&behind);
    producer_machine_destroy(&producer);
    return 0;
}
