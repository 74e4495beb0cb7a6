/* The producer's end of the tcp transport. A chunk is cut into parts, which leave from the ring
 * with no copy, in turn over the connections that the consumer has named for this update. */
#include "common/transport/tcp/tcp_sender.h"

#include <stdlib.h>

#include "common/transport/tcp/tcp_part.h"

typedef struct tcp_consumer {
    uint64_t consumer;
    bool is_reading;
    size_t sequence;
    channel_peer control;
    channel_peer stripes[SETTINGS_MAX_STRIPES];
    size_t stripe_count;
    size_t turn;
} tcp_consumer;

struct sender {
    sender_owner owner;
    uint64_t epoch;
    uint64_t update; /* that the consumers are of */
    tcp_consumer *consumers;
    size_t count;
    size_t capacity;
};

static wsync_status create(sender **self, sender_owner owner, wsync_error *error) {
    *self = calloc(1, sizeof(**self));
    if (*self == NULL) {
        return error_no_memory(error);
    }
    (*self)->owner = owner;
    return WSYNC_OK;
}

static void destroy(sender *self) {
    free(self->consumers);
    free(self);
}

/* Adds it if it is new; NULL if memory runs out. Stripes may be named before or after `start`. */
static tcp_consumer *find(sender *self, uint64_t update, uint64_t consumer) {
    self->count = update == self->update ? self->count : 0;
    self->update = update;
    for (size_t i = 0; i < self->count; i++) {
        if (self->consumers[i].consumer == consumer) {
            return &self->consumers[i];
        }
    }
    if (!array_reserve(&self->consumers, &self->capacity, self->count + 1, sizeof(tcp_consumer))) {
        return NULL;
    }
    self->consumers[self->count] = (tcp_consumer){.consumer = consumer};
    return &self->consumers[self->count++];
}

static wsync_status start(sender *self, uint64_t epoch, uint64_t update,
                          const recipient *recipients, size_t count, wsync_error *error) {
    self->epoch = epoch;
    for (size_t i = 0; i < count; i++) {
        tcp_consumer *reader = find(self, update, recipients[i].consumer);
        if (reader == NULL) {
            return error_no_memory(error);
        }
        reader->is_reading = true;
        reader->sequence = recipients[i].sequence;
        reader->control = recipients[i].address;
    }
    return WSYNC_OK;
}

/* A part for a consumer that was dropped may wait in a queue for longer than its ring lasts. */
static void release_ring(void *data, void *held) {
    (void)data;
    shared_buffer_close(&(shared_buffer){.region = held});
}

static channel_result send_part(sender *self, tcp_consumer *reader, const outgoing_chunk *chunk,
                                uint64_t offset, uint64_t size) {
    channel_peer over = reader->stripe_count > 0
                            ? reader->stripes[reader->turn++ % reader->stripe_count]
                            : reader->control;
    event_loop *loop = &self->owner.resources->event_loop;
    message header = {.type = MESSAGE_TRANSPORT,
                      .transport = span_of_text("tcp"),
                      .epoch = self->epoch,
                      .update = self->update};
    if (!event_loop_encode_body(loop, &tcp_part_schema, &(tcp_part){chunk->index, offset},
                                &header.body)) {
        return CHANNEL_FULL;
    }
    channel_bulk load = {chunk->data + offset, size, release_ring,
                         shared_buffer_retain(chunk->ring).region};
    return event_loop_send_bulk(loop, over, &header, load);
}

static void send_chunk(sender *self, const outgoing_chunk *chunk) {
    uint64_t part =
        LARGER(TCP_USUAL_PART_BYTES, round_up(chunk->ring_bytes / TCP_PARTS_IN_RING, 4096));
    for (uint64_t offset = 0; offset < chunk->size; offset += part) {
        for (tcp_consumer *reader = self->consumers; reader < self->consumers + self->count;
             reader++) {
            if (reader->is_reading && reader->sequence == chunk->sequence &&
                send_part(self, reader, chunk, offset, SMALLER(part, chunk->size - offset)) !=
                    CHANNEL_SENT) {
                wsync_error cause = WSYNC_ERROR_INIT;
                error_write(&cause, WSYNC_ERR_PEER, "it died or lost its connection");
                reader->is_reading = false;
                self->owner.lose(self->owner.context, reader->consumer, &cause);
            }
        }
    }
}

static void drop(sender *self, uint64_t consumer, bool finished) {
    (void)finished;
    for (size_t i = 0; i < self->count; i++) {
        self->consumers[i].is_reading &= self->consumers[i].consumer != consumer;
    }
}

static void finish(sender *self) {
    (void)self;
}

static void receive(sender *self, channel_peer from, const message *received) {
    tcp_consumer *reader = find(self, received->update, received->consumer);
    if (reader != NULL && reader->stripe_count < COUNT_OF(reader->stripes)) {
        reader->stripes[reader->stripe_count++] = from;
    }
}

const sender_ops tcp_sender = {.create = create,
                               .destroy = destroy,
                               .start = start,
                               .send = send_chunk,
                               .drop = drop,
                               .finish = finish,
                               .receive = receive};
