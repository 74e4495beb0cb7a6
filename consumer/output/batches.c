#include "consumer/output/batches.h"

#include <stdlib.h>

#include "common/tensor/view.h"

#define ALIGNMENT 256
/* A batch has no more than this, unless one tensor is larger, so that it can be allocated. */
#define LARGEST_BATCH_BYTES (UINT64_C(256) << 20)
#define LARGEST_MAPPED_BATCH_BYTES (UINT64_C(512) << 20)

static const want_list *wants_of(const batches *self) {
    return &self->base.state->wants;
}

static const manifest *tensors_of(const batches *self) {
    return self->base.state->input->tensors;
}

static bool borrows(const batches *self) {
    return self->options.allocate == NULL;
}

static wsync_view view_of(const batches *self, size_t use, tensor_place at) {
    wsync_view view = manifest_view(tensors_of(self), wants_of(self)->uses[use].tensor);
    view.device = self->base.needs.device;
    view.data = at.data;
    view.strides = at.strides;
    return view;
}

/* ---- Giving memory to the wants in [placed, end) ---- */

static wsync_status place_owned(batches *self, size_t end, wsync_error *error) {
    size_t count = 0;
    for (size_t wanted = self->placed; wanted < end; wanted++) {
        FOR_USES(i, wants_of(self), wanted) {
            self->views[count++] = view_of(self, i, (tensor_place){0});
        }
    }
    if (count == 0) {
        return WSYNC_OK;
    }
    error_write(error, WSYNC_ERR_OUT_OF_MEMORY, "the allocate callback failed");
    TRY(self->options.allocate(self->options.context, self->views, count, error));
    const wsync_view *given = self->views;
    for (size_t wanted = self->placed; wanted < end; wanted++) {
        FOR_USES(i, wants_of(self), wanted) {
            if (view_check(given, true, NULL) != WSYNC_OK) {
                return error_set(error, WSYNC_ERR_OUT_OF_MEMORY,
                                 "the allocate callback gave no memory for %s", given->name);
            }
            /* Of a view that the callback has had, only the address is trusted. */
            self->places[i] = (tensor_place){.data = given++->data, .is_copied = true};
        }
    }
    /* An allocator may hand out host memory that work on the stream still uses. */
    plan_runner *runner = self->base.state->runner;
    return self->base.needs.device == WSYNC_CPU && self->options.stream != NULL
               ? plan_runner_await_caller(runner, runner->gpu, self->options.stream, error)
               : WSYNC_OK;
}

/* What a borrowed want needs. */
typedef struct borrowing {
    uint64_t room;     /* 0 if it has no use or no bytes */
    size_t held_until; /* how many uses have been handed over when its last is */
    tensor_place lent; /* where it can be read with no copy; or no data */
} borrowing;

static borrowing borrowing_of(const batches *self, size_t wanted) {
    const read_state *state = self->base.state;
    uint32_t first = state->wants.links[wanted].first_use;
    if (first == NO_TENSOR) {
        return (borrowing){0};
    }
    const want_use *use = &state->wants.uses[first];
    const manifest_entry *entry = &tensors_of(self)->entries[use->tensor];
    borrowing needed = {round_up(entry->bytes, ALIGNMENT),
                        (size_t)(use->next != NO_TENSOR ? use->next : first) + 1,
                        {0}};
    const input_source *from = state->input->sources;
    if (needed.room == 0 || !from->can_lend) {
        return needed;
    }
    if (from->ring == NULL) {
        plan_side found = state->input->ops->locate(state->input, 0, (uint32_t)wanted);
        needed.lent = (tensor_place){(char *)(uintptr_t)found.address, found.strides,
                                     false}; // NOLINT(performance-no-int-to-ptr)
    } else if (from->ring->device == self->base.needs.device &&
               needed.held_until <= self->batch_end) {
        const input_chunk *chunk = &state->positions->chunk;
        needed.lent.data =
            ring_slot(from->ring, chunk->index) + (entry->offset - chunk->range.begin);
    }
    return needed;
}

/* The tensors that must be copied share one block, but for those that a later batch needs. */
static wsync_status place_borrowed(batches *self, size_t end, wsync_error *error) {
    uint64_t shared_bytes = 0;
    for (size_t wanted = self->placed; wanted < end; wanted++) {
        borrowing needed = borrowing_of(self, wanted);
        shared_bytes +=
            needed.lent.data == NULL && needed.held_until <= self->batch_end ? needed.room : 0;
    }
    char *shared = NULL;
    TRY(shared_bytes > 0 ? scratch_take(&self->scratch, shared_bytes, self->handed, self->batch_end,
                                        &shared, error)
                         : WSYNC_OK);
    for (size_t wanted = self->placed; wanted < end; wanted++) {
        borrowing needed = borrowing_of(self, wanted);
        tensor_place at = needed.lent;
        at.is_copied = at.data == NULL && needed.room > 0;
        if (at.is_copied && needed.held_until > self->batch_end) {
            TRY(scratch_take(&self->scratch, needed.room, self->handed, needed.held_until, &at.data,
                             error));
        } else if (at.is_copied) {
            at.data = shared;
            shared += needed.room;
        }
        FOR_USES(i, wants_of(self), wanted) {
            self->places[i] = at;
            at.is_copied = false;
        }
    }
    return WSYNC_OK;
}

static wsync_status place_wants(batches *self, size_t end, wsync_error *error) {
    const want_list *wants = wants_of(self);
    if (!array_reserve(&self->places, &self->place_capacity, wants->use_count,
                       sizeof(tensor_place)) ||
        !array_reserve(&self->views, &self->view_capacity, wants->use_count, sizeof(wsync_view))) {
        return error_no_memory(error);
    }
    while (self->batch_end < wants->use_count &&
           wants->uses[self->batch_end].want < self->complete) {
        self->batch_end++;
    }
    TRY((borrows(self) ? place_borrowed : place_owned)(self, end, error));
    self->placed = end;
    return WSYNC_OK;
}

/* ---- Where a batch ends ---- */

/* For the whole payload in a ring: a batch is the tensors that end in the chunk at hand. */
static wsync_status place_by_chunk(batches *self, wsync_error *error) {
    const manifest *tensors = tensors_of(self);
    uint64_t chunk_end = self->base.state->positions->chunk.range.end;
    while (self->complete < tensors->count &&
           payload_range_of(&tensors->entries[self->complete]).end <= chunk_end) {
        self->complete++;
    }
    size_t end = LARGER(self->placed, self->complete);
    while (end < tensors->count && tensors->entries[end].offset < chunk_end) {
        end++;
    }
    self->limits->bytes = chunk_end;
    return place_wants(self, end, error);
}

/* It counts every tensor, selected or not. Consumers that share rings must all turn from rank to
 * rank at the same tensors, or each could wait for a slot that the other has yet to read. */
static size_t find_end_by_size(const batches *self) {
    uint64_t asked = self->base.state->input->offer.chunk_size;
    uint64_t most = wants_of(self)->mode == WANT_PAYLOAD ? LARGEST_MAPPED_BATCH_BYTES
                    : asked > 0                          ? SMALLER(asked, LARGEST_BATCH_BYTES)
                                                         : LARGEST_BATCH_BYTES;
    size_t end = self->next_tensor;
    for (uint64_t bytes = 0; end < tensors_of(self)->count; end++) {
        uint64_t size = tensors_of(self)->entries[end].bytes;
        if (bytes > 0 && bytes + size > most) {
            break;
        }
        bytes += size;
    }
    return end;
}

/* Every source has its pieces in the order of the wants, so a batch takes the next stretch of each.
 */
static wsync_status place_by_size(batches *self, wsync_error *error) {
    const want_list *wants = wants_of(self);
    const input *from = self->base.state->input;
    self->next_tensor = find_end_by_size(self);
    while (self->complete < wants->count &&
           wants->wants[self->complete].tensor < self->next_tensor) {
        self->complete++;
    }
    for (size_t i = 0; i < from->source_count; i++) {
        const manifest *pieces = from->sources[i].pieces;
        source_limit *limit = &self->limits[i];
        while (limit->pieces < pieces->count &&
               source_want(&from->sources[i], (uint32_t)limit->pieces) < self->complete) {
            byte_range piece = payload_range_of(&pieces->entries[limit->pieces++]);
            limit->bytes = LARGER(limit->bytes, piece.end);
        }
    }
    return place_wants(self, self->complete, error);
}

/* ---- For the loop ---- */

static bool find_unread(const batches *self, read_step *step) {
    const read_state *state = self->base.state;
    for (size_t i = 0; i < state->input->source_count; i++) {
        if (state->positions[i].reached < self->limits[i].bytes) {
            bool lends = borrows(self) && state->input->sources[i].can_lend;
            *step = (read_step){.source = i, .limit = self->limits[i].bytes, .keeps_chunk = lends};
            return true;
        }
    }
    return false;
}

static void hand_over(batches *self) {
    self->batch = (wsync_batch){sizeof(wsync_batch), self->views, self->batch_end - self->handed};
    for (wsync_view *view = self->views; self->handed < self->batch_end; self->handed++) {
        *view++ = view_of(self, self->handed, self->places[self->handed]);
    }
}

static wsync_status choose_step(output *base, read_step *step, wsync_error *error) {
    batches *self = (batches *)base;
    const read_state *state = base->state;
    const read_position *first = state->positions;
    bool is_by_chunk = state->wants.mode == WANT_PAYLOAD && state->input->sources->ring != NULL;
    while (!find_unread(self, step)) {
        if (self->handed < self->batch_end) {
            hand_over(self);
            step->pauses = true;
            return WSYNC_OK;
        }
        if (is_by_chunk && !first->chunk.is_end && first->reached == first->chunk.range.end) {
            /* Gets the next chunk, and reads none of it until its tensors have memory. */
            step->limit = first->reached;
            return WSYNC_OK;
        }
        if (self->complete == state->wants.count && (!is_by_chunk || first->chunk.is_end)) {
            return WSYNC_OK;
        }
        TRY((is_by_chunk ? place_by_chunk : place_by_size)(self, error));
    }
    return WSYNC_OK;
}

static wsync_status list_uses(output *base, want_list *wants, uint32_t first, bool are_last,
                              wsync_error *error) {
    (void)are_last;
    return target_list_selected(((batches *)base)->target, base->state->input->tensors, first,
                                wants, error);
}

static wsync_status place(output *base, plan_copy copy, uint32_t wanted, byte_range range,
                          plan *into, wsync_error *error) {
    const batches *self = (const batches *)base;
    const want *whole = &base->state->wants.wants[wanted];
    copy.device = base->needs.device;
    FOR_USES(i, &base->state->wants, wanted) {
        copy.store = self->places[i].is_copied;
        copy.target = (plan_side){.address = (uintptr_t)self->places[i].data,
                                  .dtype = tensors_of(self)->entries[whole->tensor].dtype,
                                  .covers = whole->part};
        TRY(copy.store || copy.target_digest != COPY_NO_DIGEST ? plan_add(into, &copy, range, error)
                                                               : WSYNC_OK);
        copy.target_digest = COPY_NO_DIGEST;
    }
    return WSYNC_OK;
}

static const output_ops ops = {.list_uses = list_uses, .place = place, .choose_step = choose_step};

static wsync_status choose_device(const input *from, const wsync_load_options *options,
                                  wsync_device *device, wsync_error *error) {
    resources *own = from->resources;
    *device = WSYNC_CPU;
    if (options->cpu_only || own->values.device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    if (options->stream != NULL ||
        (from->offer.has_gpu && device_check(WSYNC_CUDA(0), NULL) == WSYNC_OK)) {
        TRY(resources_claim_current_gpu(own, error));
    }
    *device = own->gpu;
    return WSYNC_OK;
}

wsync_status batches_start(batches *self, const read_state *state, const target *selecting,
                           const wsync_load_options *options, wsync_error *error) {
    const input *from = state->input;
    self->target = selecting;
    self->options = *options;
    self->placed = self->complete = self->handed = self->batch_end = self->next_tensor = 0;
    input_needs needs = {.skips_tensors = selecting->selection.patterns.count > 0,
                         .stream = options->stream};
    TRY(choose_device(from, options, &needs.device, error));
    needs.against_mapping =
        needs.device == WSYNC_CPU ? "tensors are loaded into host memory" : NULL;
    /* Pieces are always copied, and that copy can convert them. */
    if (borrows(self) && from->ops->choose_mode(from, &needs) == WANT_PAYLOAD) {
        needs.against_casts = "tensors that the producer converts cannot be borrowed";
    }
    self->base =
        (output){&ops, state, needs, selecting->generation, from->resources->values.digest, 0};
    scratch_start(&self->scratch, needs.device);
    return WSYNC_OK;
}

wsync_status batches_prepare(batches *self, wsync_error *error) {
    size_t count = self->base.state->input->source_count;
    if (!array_reserve(&self->limits, &self->limit_capacity, count, sizeof(source_limit))) {
        return error_no_memory(error);
    }
    memset(self->limits, 0, count * sizeof(source_limit));
    return WSYNC_OK;
}

wsync_status batches_set_options(batches *self, const wsync_load_options *options,
                                 wsync_error *error) {
    if ((options->allocate == NULL) != borrows(self)) {
        return error_set(error, WSYNC_ERR_INVALID, "the options changed between batches");
    }
    /* Work on the new stream must follow what the caller queued on the last. */
    if (options->stream != self->options.stream) {
        resources *own = self->base.state->input->resources;
        plan_runner_follow_caller(self->base.state->runner);
        TRY(resources_claim_gpu(own, WSYNC_CPU, options->stream, error));
        TRY(plan_runner_use(self->base.state->runner, own->gpu, options->stream, error));
    }
    self->options = *options;
    return WSYNC_OK;
}

void batches_free_memory(batches *self) {
    free(self->places);
    free(self->limits);
    free(self->views);
    scratch_destroy(&self->scratch);
    *self = (batches){0};
}
