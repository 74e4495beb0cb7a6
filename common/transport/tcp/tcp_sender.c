/* The producer's end of the tcp transport. A chunk is cut into parts, which leave from the ring
 * with no copy, in turn over the connections that the consumer has named for this update. */
#include <stdlib.h>

#include "common/transport/tcp/tcp.h"

typedef struct addressee {
    uint64_t consumer;
    bool is_reading;
    size_t lane;
    channel_peer control;
    channel_peer stripes[SETTINGS_MAX_STRIPES];
    size_t stripe_count;
    size_t turn;
} addressee;

struct sender {
    sender_owner owner;
    uint64_t epoch;
    uint64_t update; /* that the addressees are of */
    addressee *addressees;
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
    free(self->addressees);
    free(self);
}

/* Adds it if it is new; NULL if memory runs out. Stripes may be named before or after `start`. */
static addressee *find(sender *self, uint64_t update, uint64_t consumer) {
    self->count = update == self->update ? self->count : 0;
    self->update = update;
    for (size_t i = 0; i < self->count; i++) {
        if (self->addressees[i].consumer == consumer) {
            return &self->addressees[i];
        }
    }
    if (!array_reserve(&self->addressees, &self->capacity, self->count + 1, sizeof(addressee))) {
        return NULL;
    }
    self->addressees[self->count] = (addressee){.consumer = consumer};
    return &self->addressees[self->count++];
}

static wsync_status start(sender *self, uint64_t epoch, uint64_t update,
                          const recipient *recipients, size_t count, wsync_error *error) {
    self->epoch = epoch;
    for (size_t i = 0; i < count; i++) {
        addressee *reader = find(self, update, recipients[i].consumer);
        if (reader == NULL) {
            return error_no_memory(error);
        }
        reader->is_reading = true;
        reader->lane = recipients[i].lane;
        reader->control = recipients[i].address;
    }
    return WSYNC_OK;
}

/* A part for a consumer that was dropped may wait in a queue for longer than its lane lasts. */
static void let_go_of_ring(void *data, void *held) {
    (void)data;
    shared_buffer_close(&(shared_buffer){.region = held});
}

static channel_result send_part(sender *self, addressee *reader, const outgoing_chunk *chunk,
                                uint64_t offset, uint64_t size) {
    channel_peer over = reader->stripe_count > 0
                            ? reader->stripes[reader->turn++ % reader->stripe_count]
                            : reader->control;
    message header = {.type = MESSAGE_PART,
                      .epoch = self->epoch,
                      .update = self->update,
                      .index = chunk->index,
                      .offset = offset};
    channel_load load = {chunk->data + offset, size, let_go_of_ring,
                         shared_buffer_retain(chunk->ring).region};
    return event_loop_send_loaded(&self->owner.resources->event_loop, over, &header, load);
}

static void send_chunk(sender *self, const outgoing_chunk *chunk) {
    uint64_t part =
        LARGER(TCP_USUAL_PART_BYTES, round_up(chunk->ring_bytes / TCP_PARTS_IN_RING, 4096));
    for (uint64_t offset = 0; offset < chunk->size; offset += part) {
        for (addressee *reader = self->addressees; reader < self->addressees + self->count;
             reader++) {
            if (reader->is_reading && reader->lane == chunk->lane &&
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
        self->addressees[i].is_reading &= self->addressees[i].consumer != consumer;
    }
}

static void finish(sender *self) {
    (void)self;
}

static void receive(sender *self, channel_peer from, const message *received) {
    addressee *reader = find(self, received->update, received->consumer);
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
