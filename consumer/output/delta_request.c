#include "consumer/output/delta_request.h"

#include "common/tensor/dtype.h"
#include "common/tensor/name_sample.h"

void delta_request_start(delta_request *self) {
    self->is_reread = false;
}

/* With the lock held. */
static const char *check_version(const delta_request *self, const input *from) {
    const consumer_machine *machine = from->machine;
    wsync_state state = consumer_machine_held_state(machine);
    if (state != WSYNC_READY) {
        return state == WSYNC_EMPTY ? "it holds no version yet" : "it is dirty";
    }
    if (machine->held_epoch != from->offer.epoch) {
        return "it holds another producer's version";
    }
    if (machine->held_epoch != self->epoch || machine->held_update != self->update) {
        return "the version that it holds was not applied to its destinations";
    }
    return NULL;
}

static wsync_status reread(delta_request *self, input *from, target *into, wsync_stream stream,
                           wsync_error *error) {
    self->changed = (wsync_error)WSYNC_ERROR_INIT;
    self->is_reread = true;
    input_set_busy(from, true);
    wsync_status status = target_verify(into, stream, NULL, NULL, &self->changed);
    input_set_busy(from, false);
    return status == WSYNC_OK || status == WSYNC_ERR_CORRUPT ? WSYNC_OK
                                                             : error_copy(error, &self->changed);
}

wsync_status delta_request_decide(delta_request *self, input *from, target *into,
                                  wsync_stream stream, const char *route_problem,
                                  const char **why_full, wsync_error *error) {
    INPUT_LOCKED(from, *why_full = check_version(self, from));
    if (*why_full == NULL) {
        *why_full = self->generation != into->generation
                        ? "its destinations or its selection have changed"
                    : self->obstacle != NULL ? self->obstacle
                                             : route_problem;
    }
    if (*why_full == NULL) {
        TRY(self->is_reread ? WSYNC_OK : reread(self, from, into, stream, error));
        *why_full = self->changed.status == WSYNC_OK ? NULL : self->changed.message;
    }
    return WSYNC_OK;
}

static const char *find_obstacle(const read_state *state, const binding *bound) {
    /* A want's digest is the sum over its ranks, so without one of them no delta to it is checked.
     */
    if (state->lacks_digests) {
        return "a rank of the producer sends no digests, so a delta could not be checked";
    }
    /* Memory that two destinations share would get each difference twice. */
    if (bound->writes_shared) {
        return "some of its destinations overlap";
    }
    if (bound->casts) {
        return "it converts dtypes, so it does not hold the bytes that are sent";
    }
    const input *from = state->input;
    for (const want_use *use = state->wants.uses; use < state->wants.uses + state->wants.use_count;
         use++) {
        /* The memory is reread for this name, and by then must have the other name's delta. */
        if (!bound->assignments[use->destination].stores &&
            (from->source_count > 1 ||
             from->tensors->entries[use->tensor].original != use->tensor)) {
            return "it ties tensors that are sent separately, and may arrive in either order";
        }
        if (!use->takes_all) {
            return "it holds shards of tensors that are sent whole, so it cannot check their "
                   "digests";
        }
        const wsync_view *view = &bound->list.views[use->destination];
        if ((uintptr_t)view->data % dtype_word_bytes(view->dtype) != 0) {
            return "the address of a destination is not a multiple of its element's size";
        }
    }
    return NULL;
}

/* Destinations that share a want were each given the delta, and must have come out alike. */
static wsync_status compare_uses(const read_state *state, wsync_error *error) {
    const want_list *wants = &state->wants;
    const uint64_t *sums = state->runner->digests.sums;
    name_sample damaged = {0};
    for (const want_use *use = wants->uses; use < wants->uses + wants->use_count; use++) {
        const want_use *first = &wants->uses[wants->links[use->want].first_use];
        if (sums[use->destination] != sums[first->destination] && use->takes_all &&
            first->takes_all) {
            name_sample_add(&damaged, manifest_name(state->input->tensors, use->tensor));
        }
    }
    return input_report_damage(state->input, &damaged, error);
}

wsync_status delta_request_record(delta_request *self, const read_state *state, const target *into,
                                  wsync_error *error) {
    const offer *taken = &state->input->offer;
    if (!taken->delta) {
        return WSYNC_OK;
    }
    /* This is known too late only for a rank that has just restarted with other settings. */
    if (self->is_reread && self->changed.status == WSYNC_OK && state->lacks_digests) {
        return error_set(error, WSYNC_ERR_PROTOCOL,
                         "the producer sent no digests, so its delta cannot be checked");
    }
    TRY(self->is_reread ? compare_uses(state, error) : WSYNC_OK);
    self->obstacle = find_obstacle(state, &into->binding);
    self->epoch = taken->epoch;
    self->update = taken->update;
    self->generation = into->generation;
    return WSYNC_OK;
}
