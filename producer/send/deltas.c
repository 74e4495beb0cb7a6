#include "producer/send/deltas.h"

#include <stdio.h>

#include "producer/send/lanes.h"

static wsync_status add_delta_base(wsync_producer *self, lane *used, wsync_error *error) {
    resources *own = &self->resources;
    /* The consumers that deltas are for have cores of their own. */
    copy_pool_set_alone(own->pool, true);
    event_loop_unlock(&own->event_loop);
    wsync_status status =
        delta_base_create(&used->delta_base, used->route.ring, &used->plan_runner,
                          own->values.delta_device == PLACEMENT_CUDA ? own->gpu : WSYNC_CPU, error);
    event_loop_lock(&own->event_loop);
    return status;
}

/* NULL if it can be patched. */
static const char *find_obstacle(const lane *used, const peer *reader) {
    if (used->delta_base == NULL) {
        return "deltas travel only over tcp";
    }
    if (reader->base == 0) {
        return reader->why_full[0] != '\0' ? reader->why_full : "it did not ask for a delta";
    }
    if (delta_base_is_empty(used->delta_base)) {
        return "the producer has no base, since its last update ended early";
    }
    return !delta_base_holds(used->delta_base, reader->base)
               ? "it missed the update that is the producer's base"
               : NULL;
}

static void give_reason(peer *reader, const char *reason) {
    if (reason != reader->why_full) {
        (void)snprintf(reader->why_full, sizeof(reader->why_full), "%s", reason ? reason : "");
    }
}

static void start_lane(wsync_producer *self, size_t index) {
    producer_machine *machine = &self->machine;
    const lane *used = self->lanes[index];
    delta_base_terms terms = {.first_update = self->first_update,
                              .update = machine->offer.update,
                              .stream = lanes_stream(self, used)};
    for (peer *next = machine->peers; next < machine->peers + machine->peer_count; next++) {
        if (next->phase == PEER_READING && next->lane == index) {
            const char *obstacle = find_obstacle(used, next);
            give_reason(next, obstacle);
            next->is_patched = obstacle == NULL;
            terms.makes_patches |= next->is_patched;
            terms.keeps_chunks |= !next->is_patched;
        }
    }
    if (used->delta_base != NULL) {
        delta_base_start(used->delta_base, terms);
    }
}

wsync_status deltas_start(wsync_producer *self, wsync_error *error) {
    self->first_update = self->first_update != 0 ? self->first_update : self->machine.offer.update;
    for (size_t i = 0; self->resources.values.delta && i < self->lane_count; i++) {
        lane *used = self->lanes[i];
        if (used->has_readers) {
            bool lacks_one =
                transport_ops_of(used->kind)->carries_deltas && used->delta_base == NULL;
            TRY(lacks_one ? add_delta_base(self, used, error) : WSYNC_OK);
            start_lane(self, i);
        }
    }
    return WSYNC_OK;
}

wsync_status deltas_advance(wsync_producer *self, size_t lane_index, bool is_chunk,
                            wsync_error *error) {
    delta_base *kept = self->lanes[lane_index]->delta_base;
    lane_state *state = &self->machine.lanes[lane_index];
    if (kept == NULL) {
        return WSYNC_OK;
    }
    if (!is_chunk) {
        return delta_base_finish(kept, error);
    }
    /* Only this thread changes `announced`. */
    uint64_t chunk = state->announced;
    event_loop_unlock(&self->resources.event_loop);
    device_trace_begin("weightsync delta");
    wsync_status status = delta_base_take(kept, chunk, error);
    device_trace_end();
    event_loop_lock(&self->resources.event_loop);
    self->machine.worked_at = clock_now();
    state->delta_bytes = delta_base_patch(kept, chunk).size;
    return status;
}

void deltas_account(const wsync_producer *self, peer *reader) {
    if (reader->is_patched) {
        const delta_base *kept = self->lanes[reader->lane]->delta_base;
        reader->bytes = SMALLER(reader->bytes, delta_base_bytes_in(kept, reader->acked));
        give_reason(reader, delta_base_why_whole(kept));
    }
}
