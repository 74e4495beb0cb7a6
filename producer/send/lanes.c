#include "producer/send/lanes.h"

#include <stdlib.h>

#include "common/protocol/piece_codec.h"
#include "producer/send/dispatch.h"

static wsync_status add(wsync_producer *self, transport_kind kind, wsync_error *error) {
    if (self->lane_count == PRODUCER_MOST_LANES) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "consumers want more than %d different sets of pieces",
                         PRODUCER_MOST_LANES - TRANSPORT_COUNT);
    }
    lane *added = calloc(1, sizeof(*added));
    if (added == NULL) {
        return error_no_memory(error);
    }
    resources *own = &self->resources;
    added->kind = kind;
    plan_runner_init(&added->plan_runner, true, &own->values, &own->event_loop.waiter, own->pool);
    self->lanes[self->lane_count++] = added;
    return WSYNC_OK;
}

wsync_status lanes_create(wsync_producer *self, wsync_error *error) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        TRY(add(self, kind, error));
    }
    return WSYNC_OK;
}

void lanes_destroy(wsync_producer *self) {
    for (size_t i = 0; i < self->lane_count; i++) {
        lane_release(self->lanes[i]);
        free(self->lanes[i]);
    }
}

wsync_status lanes_find(wsync_producer *self, transport_kind kind, span wants, size_t *index,
                        wsync_error *error) {
    *index = (size_t)kind;
    if (wants.size == 0 || kind == TRANSPORT_CUDA_DIRECT) {
        return WSYNC_OK;
    }
    if (!self->update.replays) {
        return error_set(error, WSYNC_ERR_PROTOCOL, "this update cannot be cut into pieces");
    }
    const source *listed = self->update.listed;
    size_t vacant = self->lane_count;
    for (*index = TRANSPORT_COUNT; *index < self->lane_count; ++*index) {
        const lane *known = self->lanes[*index];
        if (known->route.generation == 0) {
            vacant = *index;
        } else if (known->kind == kind && known->manifest_id == listed->manifest_id &&
                   span_equals(blob_span(&known->wants), wants)) {
            return WSYNC_OK;
        }
    }
    TRY(vacant == self->lane_count ? add(self, kind, error) : WSYNC_OK);
    lane *made = self->lanes[ *index = vacant];
    made->kind = kind;
    made->manifest_id = listed->manifest_id;
    TRY(piece_list_decode(&made->pieces, &listed->sent, wants, error));
    return blob_assign(&made->wants, wants) ? WSYNC_OK : error_no_memory(error);
}

void lanes_release(wsync_producer *self, unsigned transports) {
    dispatch_dismiss(self, transports);
    for (size_t i = 0; i < self->lane_count; i++) {
        if ((transports >> self->lanes[i]->kind & 1) != 0) {
            lane_release(self->lanes[i]);
        }
    }
}

void lanes_prune(wsync_producer *self) {
    for (size_t i = 0; i < self->lane_count; i++) {
        lane *known = self->lanes[i];
        if (known->route.generation == 0 || (i < TRANSPORT_COUNT && known->was_read) ||
            known->kind == TRANSPORT_CUDA_DIRECT) {
            continue;
        }
        event_loop_lock(&self->resources.event_loop);
        bool is_held = producer_machine_holds(&self->machine, known->kind, known->route.generation);
        event_loop_unlock(&self->resources.event_loop);
        if (!is_held) {
            /* Those who tried a lane and passed it over would only have it made again. */
            self->routes += known->was_read;
            lane_release(known);
        }
    }
}
