#include "producer/send/fallback_sender.h"

#include <stdlib.h>

#include "common/base/thread.h"

#define POLL_INTERVAL MILLISECOND

/* Of a packer's ring, for all its readers that have fallen back. */
typedef struct host_copy {
    chunk_ring ring;
    uint64_t holds[SETTINGS_MAX_SLOTS]; /* for each slot: its chunk's index + 1, or 0 */
} host_copy;

typedef struct fallback_reader {
    uint64_t number; /* of its peer */
    uint64_t next;
} fallback_reader;

static event_loop *event_loop_of(const fallback_sender *self) {
    return &self->routes->own->event_loop;
}

static bool has_asked(const peer *member) {
    return member->phase == PEER_READING && member->fallback.is_asked;
}

/* Its status must not be one that would start the fallback again. */
static void give_up(fallback_sender *self, uint64_t consumer, wsync_error cause) {
    error_write(&cause, WSYNC_ERR_PEER, "its transport failed, and so did the fallback: %s",
                cause.message);
    producer_machine_lose(self->routes->machine, consumer, &cause);
    event_loop_wake(event_loop_of(self));
}

/* Without the lock. */
static wsync_status copy_chunk(fallback_sender *self, host_copy *copy, const chunk_ring *ring,
                               uint64_t index, uint64_t size, wsync_error *error) {
    if (copy->ring.buffer.data == NULL) {
        TRY(ring_init(&copy->ring, WSYNC_CPU, ring->chunk_bytes, ring->slots, error));
        TRY(ring_allocate(&copy->ring, error));
    }
    if (ring->device != WSYNC_CPU && self->stream == NULL) {
        TRY(device_gpus()->stream_create(ring->device, &self->stream, error));
    }
    TRY(device_ops_of(ring->device)
            ->copy(ring->device, ring_slot(&copy->ring, index), ring_slot(ring, index), size,
                   self->stream, error));
    TRY(device_wait_for_stream(ring->device, self->stream, self->routes->own->values.timeout, NULL,
                               error));
    copy->holds[index % ring->slots] = index + 1;
    return WSYNC_OK;
}

static wsync_status find_reader(fallback_sender *self, const peer *member, fallback_reader **found,
                                wsync_error *error) {
    for (size_t at = 0; at < self->readers.size; at += sizeof(**found)) {
        *found = (void *)(self->readers.data + at);
        if ((*found)->number == member->number) {
            return WSYNC_OK;
        }
    }
    fallback_reader added = {member->number, member->fallback.first};
    if (!blob_append(&self->readers, &added, sizeof(added))) {
        return error_no_memory(error);
    }
    *found = (void *)(self->readers.data + self->readers.size - sizeof(added));
    return senders_start_fallback(&self->routes->senders, member, error);
}

/* Copies the member's next chunk, or sends it once it is copied. If it sets *has_worked, the peers
 * may have moved. */
static wsync_status serve(fallback_sender *self, const peer *member, bool *has_worked,
                          wsync_error *error) {
    fallback_reader *reader = NULL;
    TRY(find_reader(self, member, &reader, error));
    const packer_state *state = &self->routes->machine->packers[member->packer];
    *has_worked = reader->next < state->announced;
    if (!*has_worked) {
        return WSYNC_OK;
    }
    const chunk_ring *ring = self->routes->packers[member->packer]->route.ring;
    host_copy *copy = &self->copies[member->packer];
    uint64_t index = reader->next;
    uint64_t size = index + 1 == state->announced ? state->last_size : ring->chunk_bytes;
    if (copy->holds[index % ring->slots] == index + 1) {
        reader->next++;
        senders_send_fallback(&self->routes->senders, member,
                              (outgoing_chunk){.index = index - member->fallback.first,
                                               .ring = &copy->ring.buffer,
                                               .data = ring_slot(&copy->ring, index),
                                               .size = size,
                                               .ring_bytes = ring->chunk_bytes * ring->slots});
        return WSYNC_OK;
    }
    event_loop_unlock(event_loop_of(self));
    wsync_status status = copy_chunk(self, copy, ring, index, size, error);
    event_loop_lock(event_loop_of(self));
    return status;
}

/* False if there was nothing to do. */
static bool serve_any(fallback_sender *self) {
    FOR_PEERS(member, self->routes->machine) {
        uint64_t consumer = member->id;
        bool has_worked = false;
        wsync_error cause = WSYNC_ERROR_INIT;
        if (has_asked(member) && serve(self, member, &has_worked, &cause) != WSYNC_OK) {
            give_up(self, consumer, cause);
            return true;
        }
        if (has_worked) {
            return true;
        }
    }
    return false;
}

static void *run(void *context) {
    fallback_sender *self = context;
    event_loop_lock(event_loop_of(self));
    while (!self->is_stopping) {
        if (!serve_any(self)) {
            event_loop_unlock(event_loop_of(self));
            clock_sleep(POLL_INTERVAL);
            event_loop_lock(event_loop_of(self));
        }
    }
    event_loop_unlock(event_loop_of(self));
    return NULL;
}

static wsync_status start(fallback_sender *self, wsync_error *error) {
    self->copies = calloc(PRODUCER_MOST_PACKERS, sizeof(*self->copies));
    if (self->copies == NULL) {
        return error_no_memory(error);
    }
    self->is_running = thread_start(&self->thread, run, self);
    if (!self->is_running) {
        free(self->copies);
        return error_from_errno(error, "cannot start a thread");
    }
    return WSYNC_OK;
}

void fallback_sender_review(fallback_sender *self) {
    const producer_machine *machine = self->routes->machine;
    FOR_PEERS(member, machine) {
        if (!has_asked(member) || self->is_running || machine->phase != PRODUCER_SENDING) {
            continue;
        }
        wsync_error cause = WSYNC_ERROR_INIT;
        if (start(self, &cause) != WSYNC_OK) {
            give_up(self, member->id, cause);
        }
    }
}

void fallback_sender_stop(fallback_sender *self) {
    event_loop_lock(event_loop_of(self));
    bool is_running = self->is_stopping = self->is_running;
    event_loop_unlock(event_loop_of(self));
    if (!is_running) {
        return;
    }
    pthread_join(self->thread, NULL);
    for (size_t i = 0; i < PRODUCER_MOST_PACKERS; i++) {
        ring_close(&self->copies[i].ring);
    }
    free(self->copies);
    blob_destroy(&self->readers);
    if (self->stream != NULL) {
        device_gpus()->stream_destroy(self->routes->own->gpu, self->stream);
    }
    event_loop_lock(event_loop_of(self));
    *self = (fallback_sender){.routes = self->routes};
    event_loop_unlock(event_loop_of(self));
}
