/* The input is messages, each after a byte of its length. Every one goes to the decoders of what it
 * carries, and to both state machines in the middle of an update. */
#include "common/protocol/piece_codec.h"
#include "common/protocol/shard_map_codec.h"
#include "common/shard/source_choice.h"
#include "consumer/machine/machine.h"
#include "producer/machine/machine.h"
#include "tests/fuzz/sent.h"
#include "tests/fuzz/target.h"

enum {
    EPOCH = 5,
    GENERATION = 2
};

static const settings values = {
    .timeout = SECOND, .accept_timeout = 4 * SECOND, .consumers = 1, .world_size = 1};

static void read_shard_map(span encoded) {
    shard_map holders = {0};
    source_choice sourced = {0};
    manifest held = {0};
    wsync_error error = WSYNC_ERROR_INIT;
    if (shard_map_decode(&holders, encoded, &error) == WSYNC_OK && holders.tensors.count > 0) {
        want all = {0, manifest_region(&holders.tensors, 0)};
        wsync_status status = source_choice_build(&sourced, &holders, &all, 1, NULL, &error);
        REQUIRE(status == WSYNC_OK || status == WSYNC_ERR_MISMATCH);
        wsync_status listed = shard_map_holdings(&holders, holders.rank_count - 1, &held, &error);
        REQUIRE(listed == WSYNC_OK || listed == WSYNC_ERR_INVALID);
    }
    manifest_destroy(&held);
    source_choice_destroy(&sourced);
    shard_map_destroy(&holders);
}

static void read_contents(const message *received, manifest *tensors) {
    wsync_error error = WSYNC_ERROR_INIT;
    if (received->shard_map) {
        read_shard_map(received->entries);
    } else if (message_decode_entries(tensors, received->entries, &error) != WSYNC_OK) {
        manifest_clear(tensors);
    }
    piece_list list = {0};
    if (tensors->count > 0 &&
        piece_list_decode(&list, tensors, received->wants, &error) == WSYNC_OK) {
        for (size_t i = 0; i < list.pieces.count; i++) {
            REQUIRE(region_contains(manifest_region(tensors, list.held[i]),
                                    manifest_region(&list.pieces, i)));
        }
    }
    piece_list_destroy(&list);
}

static void drive_producer(producer_machine *self, int64_t now) {
    (void)producer_machine_tick(self, now);
    if (self->phase != PRODUCER_IDLE && producer_machine_settled(self)) {
        producer_machine_close_update(self);
    }
    if (self->phase == PRODUCER_IDLE) {
        producer_machine_set_packer(self, TRANSPORT_TCP, TRANSPORT_TCP, GENERATION);
        REQUIRE(producer_machine_offer(self, &(message){.manifest = 1}, (offer_rules){0}, now,
                                       NULL) == WSYNC_OK);
    }
    for (const peer *asker; (asker = producer_machine_asker(self)) != NULL;) {
        producer_machine_route(self, asker->id, GENERATION, (span){0}, NULL, now);
    }
    if (self->phase == PRODUCER_SENDING && !self->packers[TRANSPORT_TCP].done) {
        producer_machine_announce(self, TRANSPORT_TCP, 64, 0, (span){0}, now);
        producer_machine_done(self, TRANSPORT_TCP, (span){0}, (span){0}, now);
    }
}

static void drive_consumer(consumer_machine *self, int64_t now) {
    (void)consumer_machine_tick(self, now);
    if (self->phase == CONSUMER_IDLE && consumer_machine_take(self)) {
        consumer_machine_attach(self, TRANSPORT_TCP, 0, false, (span){0}, (span){0}, now);
    } else if (self->phase == CONSUMER_TAKEN && !self->answer.awaited) {
        consumer_machine_accept(self, &(acceptance){.kind = TRANSPORT_TCP, .passed_over = ""}, now);
    }
    while (self->phase == CONSUMER_READING && self->done && self->acked < self->announced) {
        consumer_machine_ack(self, now);
    }
    if (self->done) {
        consumer_machine_prepare(self, false, now);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static producer_machine producer;
    static consumer_machine consumer;
    manifest tensors = {0};
    producer_machine_init(&producer, &values, EPOCH, (outbox){check_sent, NULL});
    consumer_machine_init(&consumer, &values, 1, 0, 0, (outbox){check_sent, NULL});
    int64_t now = SECOND;
    for (size_t at = 0; at < size; now += SECOND / 8) {
        span bytes = {(const char *)data + at + 1, SMALLER(data[at], size - at - 1)};
        at += 1 + bytes.size;
        drive_producer(&producer, now);
        drive_consumer(&consumer, now);
        message received;
        if (message_decode(&received, bytes, NULL) == WSYNC_OK) {
            read_contents(&received, &tensors);
            received.epoch = received.epoch != 0 ? EPOCH : 0;
            channel_peer from = 1 + received.protocol % 3;
            received.protocol = received.protocol != 0 ? PROTOCOL_VERSION : 0;
            producer_machine_receive(&producer, from, &received, now);
            consumer_machine_receive(&consumer, &received, now);
        }
    }
    manifest_destroy(&tensors);
    consumer_machine_destroy(&consumer);
    producer_machine_destroy(&producer);
    return 0;
}
