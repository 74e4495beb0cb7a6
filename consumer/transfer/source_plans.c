#include "consumer/transfer/source_plans.h"

#include <stdlib.h>

#define NO_SOURCE SIZE_MAX

typedef struct source_plan {
    size_t owner;      /* the source that keeps the plan for this one; NO_SOURCE if none is kept */
    size_t next_owner; /* from the first source with these pieces, through all their owners */
    size_t cursor;     /* among the pieces, if no plan is kept */

    kept_plan kept;
    uint64_t wants, layout; /* that it was built for, */
    bool has_digests;       /* and whether with digests */
} source_plan;

/* ---- One piece ---- */

typedef struct planning {
    output *output;
    size_t source;
    plan *into;
    bool is_shared; /* by all ranks of the source's list */
} planning;

static plan_offsets offsets_of(const planning *job, const input_source *from, uint32_t piece) {
    const shared_list *shared = from->list.shared;
    if (!job->is_shared) {
        return (plan_offsets){source_region(from, piece).offset, 1, 0};
    }
    return (plan_offsets){rank_list_region((rank_list){shared, 0}, piece).offset,
                          shared->rank_count, shared->region_of[piece]};
}

static wsync_status plan_piece(void *context, uint32_t piece, byte_range range,
                               wsync_error *error) {
    const planning *job = context;
    const read_state *state = job->output->state;
    const input_source *from = &state->input->sources[job->source];
    uint32_t wanted = source_want(from, piece);
    if (state->wants.links[wanted].first_use == NO_TENSOR) {
        return WSYNC_OK;
    }
    plan_side side = from->ring != NULL
                         ? plan_side_of_payload(&from->pieces->entries[piece])
                         : state->input->ops->locate(state->input, job->source, piece);
    bool is_checked = state->has_digests && from->ring != NULL;
    plan_copy copy = {.tensors = from->pieces,
                      .tensor = piece,
                      .source = side,
                      .target = side,
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = is_checked ? digest_of_want(state, wanted) : COPY_NO_DIGEST,
                      .offsets = offsets_of(job, from, piece)};
    output *out = job->output;
    wsync_status status = out->ops->place(out, copy, wanted, range, job->into, error);
    if (status != WSYNC_OK && from->pieces != state->input->tensors) {
        /* A piece has no name for the message. */
        error_add_context(error, "%.300s",
                          manifest_name(state->input->tensors, state->wants.wants[wanted].tensor));
    }
    return status;
}

/* ---- Which plans are kept ---- */

/* Without a ring, each rank's tensors have addresses of their own. */
static bool can_share(const input_source *from) {
    return from->list.shared != NULL && from->ring != NULL;
}

static bool are_cut_alike(const input_source *a, const input_source *b) {
    return can_share(a) && can_share(b) && a->ring->chunk_bytes == b->ring->chunk_bytes &&
           a->ring->device == b->ring->device;
}

/* Earlier sources have their owners already. */
static size_t find_owner(source_plans *self, size_t source) {
    const input *from = self->output->state->input;
    if (self->output->ops->choose_step != NULL || !input_has_manifest(from) ||
        from->sources[source].layout == 0) {
        return NO_SOURCE;
    }
    size_t tried = from->sources[source].like;
    while (tried != source && !are_cut_alike(&from->sources[tried], &from->sources[source])) {
        size_t *next = &self->all[tried].next_owner;
        *next = *next != NO_SOURCE ? *next : source;
        tried = *next;
    }
    return tried;
}

static bool set_count(source_plans *self, size_t count) {
    while (self->count > count) {
        kept_plan_destroy(&self->all[--self->count].kept);
    }
    if (!array_reserve(&self->all, &self->capacity, count, sizeof(source_plan))) {
        return false;
    }
    while (self->count < count) {
        self->all[self->count++] = (source_plan){0};
    }
    return true;
}

static bool is_stale(const source_plans *self, size_t source) {
    const read_state *state = self->output->state;
    const source_plan *own = &self->all[source];
    return own->owner == source && (!own->kept.is_built || own->wants != state->wants.generation ||
                                    own->layout != state->input->sources[source].layout ||
                                    own->has_digests != state->has_digests);
}

wsync_status source_plans_start(source_plans *self, output *into, bool *must_build,
                                wsync_error *error) {
    self->output = into;
    *must_build = false;
    if (!set_count(self, into->state->input->source_count)) {
        return error_no_memory(error);
    }
    for (size_t source = 0; source < self->count; source++) {
        source_plan *own = &self->all[source];
        own->cursor = 0;
        own->next_owner = NO_SOURCE;
        own->owner = find_owner(self, source);
        if (own->owner != source && own->owner != NO_SOURCE) {
            kept_plan_destroy(&own->kept);
        }
        *must_build |= is_stale(self, source);
    }
    return WSYNC_OK;
}

wsync_status source_plans_build(source_plans *self, wsync_error *error) {
    const read_state *state = self->output->state;
    for (size_t source = 0; source < self->count; source++) {
        if (!is_stale(self, source)) {
            continue;
        }
        const input_source *from = &state->input->sources[source];
        source_plan *own = &self->all[source];
        own->wants = state->wants.generation;
        own->layout = from->layout;
        own->has_digests = state->has_digests;
        planning job = {self->output, source, &own->kept.plan, can_share(from)};
        TRY(plan_runner_keep(state->runner, &own->kept, from->ring, from->pieces, plan_piece, &job,
                             error));
    }
    return WSYNC_OK;
}

wsync_status source_plans_copy(source_plans *self, size_t source, byte_range range,
                               wsync_error *error) {
    const read_state *state = self->output->state;
    const input_source *from = &state->input->sources[source];
    uint64_t chunk = state->positions[source].chunk.index;
    source_plan *own = &self->all[source];
    if (own->owner != NO_SOURCE) {
        return plan_runner_replay_at(state->runner, &self->all[own->owner].kept,
                                     can_share(from) ? from->list.member : 0, from->ring, chunk,
                                     error);
    }
    planning job = {self->output, source, plan_runner_start_once(state->runner, from->ring), false};
    TRY(plan_visit(from->pieces, &own->cursor, range, plan_piece, &job, error));
    return plan_runner_run_once(state->runner, from->ring, chunk, error);
}

void source_plans_destroy(source_plans *self) {
    (void)set_count(self, 0);
    free(self->all);
    *self = (source_plans){0};
}
