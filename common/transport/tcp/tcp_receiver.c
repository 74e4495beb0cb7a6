/* A consumer's end of the tcp transport. Parts stay in ZeroMQ's frames as they arrive, in any order
 * and perhaps before their chunk is announced; the caller's threads then copy a chunk's
 * together. */
#include "common/transport/tcp/tcp_receiver.h"

#include <stdlib.h>

#include "common/control/channel_address.h"
#include "common/transport/tcp/tcp_part.h"

#define LONGEST_CONNECT_WAIT (10 * MILLISECOND)

enum {
    USUAL_STRIPES = 8, /* over all producers */
    MOST_HEAPS = 16,
    HEAP_BYTES = 64 << 20 /* glibc's size and alignment for the heaps of a thread */
};

typedef struct part {
    uint64_t offset;
    channel_bulk_frame *bulk_frame;
} part;

/* What has come of the chunk that is bound for one slot. */
typedef struct slot_parts {
    part *parts;
    size_t count;
    size_t capacity;
    uint64_t bytes;
    uint64_t size; /* 0 until the chunk is announced */
} slot_parts;

typedef struct stripe {
    channel_peer socket;
    bool is_named; /* to the producer, for this update */
} stripe;

struct receiver {
    receiver_owner owner;
    stripe stripes[SETTINGS_MAX_STRIPES];
    size_t stripe_count;
    slot_parts taken; /* the caller's, in `collect` */
    copy_table copies;
    channel_bulk_frame *topmost[MOST_HEAPS]; /* the caller's too; see keep_topmost */

    uint64_t epoch;
    uint64_t update;
    slot_parts slots[SETTINGS_MAX_SLOTS];
    uint64_t expected;
    uint64_t arrived;
    uint64_t collected;
    int64_t advanced_at;
    int64_t looked_at;
    wsync_error failure;
};

static event_loop *event_loop_of(const receiver *self) {
    return &self->owner.resources->event_loop;
}

static void empty(slot_parts *self) {
    for (size_t i = 0; i < self->count; i++) {
        channel_bulk_frame_destroy(self->parts[i].bulk_frame);
    }
    *self = (slot_parts){.parts = self->parts, .capacity = self->capacity};
}

static void stop(receiver *self) {
    for (size_t i = 0; i < self->owner.ring->slots; i++) {
        empty(&self->slots[i]);
    }
}

static void destroy(receiver *self) {
    event_loop_lock(event_loop_of(self));
    for (size_t i = 0; i < self->stripe_count; i++) {
        channel_remove_socket(event_loop_of(self)->channel, self->stripes[i].socket);
    }
    event_loop_unlock(event_loop_of(self));
    stop(self);
    for (size_t i = 0; i < self->owner.ring->slots; i++) {
        free(self->slots[i].parts);
    }
    for (size_t i = 0; i < MOST_HEAPS; i++) {
        channel_bulk_frame_destroy(self->topmost[i]);
    }
    free(self->taken.parts);
    copy_table_destroy(&self->copies);
    free(self);
}

/* The producer's ZeroMQ gives a new connection to the thread that has fewest, but counts one only
 * once that thread has woken. So connections that come together share a thread for good. */
static void await_connected(receiver *self, channel_peer socket) {
    int64_t deadline = clock_now() + LONGEST_CONNECT_WAIT;
    while (!channel_is_connected(event_loop_of(self)->channel, socket) && clock_now() < deadline) {
        event_loop_unlock(event_loop_of(self));
        clock_sleep(100 * MICROSECOND);
        event_loop_lock(event_loop_of(self));
    }
}

static wsync_status create(receiver **made, receiver_owner owner, wsync_error *error) {
    receiver *self = calloc(1, sizeof(*self));
    if (self == NULL) {
        return error_no_memory(error);
    }
    self->owner = owner;
    size_t wanted = owner.resources->values.stripes != 0
                        ? owner.resources->values.stripes
                        : LARGER(USUAL_STRIPES / owner.producers, 1);
    char address[SETTINGS_TEXT_BYTES];
    channel_address_look_up(owner.endpoint, address);
    wsync_status status = WSYNC_OK;
    event_loop_lock(event_loop_of(self));
    while (status == WSYNC_OK && self->stripe_count < wanted) {
        if (self->stripe_count > 0) {
            await_connected(self, self->stripes[self->stripe_count - 1].socket);
        }
        status = channel_add_socket(event_loop_of(self)->channel, &owner.resources->values, address,
                                    &self->stripes[self->stripe_count].socket, error);
        self->stripe_count += status == WSYNC_OK;
    }
    event_loop_unlock(event_loop_of(self));
    if (status != WSYNC_OK) {
        destroy(self);
        return status;
    }
    *made = self;
    return WSYNC_OK;
}

/* Anew for each update, so that the producer need not follow which connections still stand. Until
 * it has heard of one, it sends parts over the control connection. */
static void name_stripes(receiver *self) {
    outbox out = event_loop_outbox(event_loop_of(self));
    message naming = {.type = MESSAGE_TRANSPORT,
                      .transport = span_of_text("tcp"),
                      .epoch = self->epoch,
                      .update = self->update,
                      .consumer = self->owner.consumer};
    for (stripe *next = self->stripes; next < self->stripes + self->stripe_count; next++) {
        next->is_named =
            next->is_named || out.send(out.context, next->socket, &naming) == CHANNEL_SENT;
    }
}

static void start(receiver *self, uint64_t epoch, uint64_t update) {
    self->epoch = epoch;
    self->update = update;
    self->expected = self->arrived = self->collected = 0;
    self->failure = (wsync_error)WSYNC_ERROR_INIT;
    for (size_t i = 0; i < self->stripe_count; i++) {
        self->stripes[i].is_named = false;
    }
    name_stripes(self);
}

static slot_parts *slot_parts_of(receiver *self, uint64_t index) {
    return &self->slots[index % self->owner.ring->slots];
}

static void expect(receiver *self, uint64_t index, uint64_t size) {
    slot_parts_of(self, index)->size = size;
    if (self->expected++ == self->arrived) {
        self->advanced_at = clock_now();
    }
}

static wsync_status refuse_parts(wsync_error *error) {
    return error_set(error, WSYNC_ERR_PROTOCOL, "the producer's parts do not fit its chunks");
}

static wsync_status keep(receiver *self, span body, wsync_error *error) {
    tcp_part header;
    TRY(codec_decode(&tcp_part_schema, body, &header, error));
    slot_parts *filled = slot_parts_of(self, header.index);
    if (header.index < self->arrived || header.index - self->collected >= self->owner.ring->slots ||
        filled->count == 2 * TCP_PARTS_IN_RING) {
        return refuse_parts(error);
    }
    channel_bulk_frame *bulk_frame =
        array_reserve(&filled->parts, &filled->capacity, filled->count + 1, sizeof(part))
            ? channel_take_bulk_frame(event_loop_of(self)->channel)
            : NULL;
    if (bulk_frame == NULL) {
        return error_no_memory(error);
    }
    filled->parts[filled->count++] = (part){header.offset, bulk_frame};
    filled->bytes += channel_bulk_frame_bytes(bulk_frame).size;
    return filled->bytes <= self->owner.ring->chunk_bytes ? WSYNC_OK : refuse_parts(error);
}

static void receive(receiver *self, const message *received) {
    if (self->failure.status == WSYNC_OK) {
        self->advanced_at = clock_now();
        (void)keep(self, received->body, &self->failure);
    }
}

/* On a slow link no part may be whole for a long time, since the stripes share it. */
static void note_partial_parts(receiver *self, int64_t now) {
    for (size_t i = 0; i <= self->stripe_count; i++) {
        channel_peer socket = i < self->stripe_count ? self->stripes[i].socket : self->owner.socket;
        int64_t progress_at = channel_socket_progress(event_loop_of(self)->channel, socket, now);
        self->advanced_at = LARGER(self->advanced_at, progress_at);
    }
}

static wsync_status arrived(receiver *self, int64_t now, uint64_t *count, wsync_error *error) {
    if (self->failure.status != WSYNC_OK) {
        return error_copy(error, &self->failure);
    }
    name_stripes(self);
    while (self->arrived < self->expected &&
           slot_parts_of(self, self->arrived)->bytes >= slot_parts_of(self, self->arrived)->size) {
        self->arrived++;
    }
    *count = self->arrived;
    int64_t timeout = self->owner.resources->values.timeout;
    /* This process may itself have been stopped. */
    self->advanced_at = now - self->looked_at > timeout / 2 ? now : self->advanced_at;
    self->looked_at = now;
    if (self->arrived < self->expected && now - self->advanced_at > timeout / 4) {
        note_partial_parts(self, now);
    }
    if (self->arrived < self->expected && now - self->advanced_at > timeout) {
        return error_set(error, WSYNC_ERR_TIMEOUT, "nothing arrived over tcp for %g s",
                         clock_seconds(timeout));
    }
    return WSYNC_OK;
}

static int by_offset(const void *a, const void *b) {
    uint64_t first = ((const part *)a)->offset;
    uint64_t second = ((const part *)b)->offset;
    return (first > second) - (first < second);
}

static wsync_status copy_parts(receiver *self, char *slot, wsync_error *error) {
    slot_parts *taken = &self->taken;
    if (taken->bytes != taken->size || taken->count == 0) {
        return refuse_parts(error);
    }
    qsort(taken->parts, taken->count, sizeof(part), by_offset);
    copy_table_clear(&self->copies);
    uint64_t filled = 0;
    for (const part *next = taken->parts; next < taken->parts + taken->count; next++) {
        span bytes = channel_bulk_frame_bytes(next->bulk_frame);
        copy_box box = {.source = (uintptr_t)bytes.data,
                        .target = (uintptr_t)slot + filled,
                        .source_type = COPY_BITS8,
                        .target_type = COPY_BITS8,
                        .store = true,
                        .source_digest = COPY_NO_DIGEST,
                        .target_digest = COPY_NO_DIGEST,
                        .ndim = 1,
                        .shape = {(int64_t)bytes.size},
                        .source_strides = {1},
                        .target_strides = {1},
                        .position_strides = {1}};
        if (next->offset != filled || bytes.size == 0) {
            return refuse_parts(error);
        }
        if (!copy_table_add(&self->copies, &box)) {
            return error_no_memory(error);
        }
        filled += bytes.size;
    }
    copy_launch launch = {.table = &self->copies, .batch = copy_table_cut(&self->copies)};
    copy_on_cpu(&launch, self->owner.resources->pool);
    return WSYNC_OK;
}

static uintptr_t address_of(channel_bulk_frame *frame) {
    return (uintptr_t)channel_bulk_frame_bytes(frame).data;
}

/* ZeroMQ takes each frame from malloc, and glibc gives the free top of a heap back to the kernel,
 * so most parts would arrive in pages that must be faulted in and zeroed. While the topmost frame
 * of a heap is kept, the pages below it are used again. Gives the frame to free, or NULL. */
static channel_bulk_frame *keep_topmost(receiver *self, channel_bulk_frame *frame) {
    for (channel_bulk_frame **kept = self->topmost; kept < self->topmost + MOST_HEAPS; kept++) {
        channel_bulk_frame *earlier = *kept;
        if (earlier == NULL || address_of(earlier) / HEAP_BYTES == address_of(frame) / HEAP_BYTES) {
            bool is_higher = earlier == NULL || address_of(frame) > address_of(earlier);
            *kept = is_higher ? frame : earlier;
            return is_higher ? earlier : frame;
        }
    }
    return frame;
}

static wsync_status collect(receiver *self, uint64_t index, wsync_error *error) {
    event_loop_lock(event_loop_of(self));
    slot_parts spare = self->taken;
    self->taken = *slot_parts_of(self, index);
    *slot_parts_of(self, index) = spare;
    self->collected++;
    event_loop_unlock(event_loop_of(self));
    wsync_status status = copy_parts(self, ring_slot(self->owner.ring, index), error);
    for (part *next = self->taken.parts; next < self->taken.parts + self->taken.count; next++) {
        if (channel_bulk_frame_bytes(next->bulk_frame).size >= TCP_USUAL_PART_BYTES) {
            next->bulk_frame = keep_topmost(self, next->bulk_frame);
        }
    }
    empty(&self->taken);
    return status;
}

const receiver_ops tcp_receiver = {.create = create,
                                   .destroy = destroy,
                                   .start = start,
                                   .expect = expect,
                                   .arrived = arrived,
                                   .collect = collect,
                                   .stop = stop,
                                   .receive = receive};
