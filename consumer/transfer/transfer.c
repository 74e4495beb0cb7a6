#include "consumer/transfer/transfer.h"

#include <stdlib.h>

/* ---- Wants and plans ---- */

static wsync_status list_new_tensors(transfer *self, bool are_last, wsync_error *error) {
    want_list *wants = &self->state.wants;
    uint32_t first = (uint32_t)wants->tensor_count;
    TRY(want_list_extend(wants, self->state.input->tensors, error));
    return self->output->ops->list_uses(self->output, wants, first, are_last, error);
}

static wsync_status list_wants(transfer *self, wsync_error *error) {
    input *from = self->state.input;
    want_mode mode = from->ops->choose_mode(from, &self->output->needs);
    wants_basis basis = {self->output->ops, self->output->generation, from->manifest_generation,
                         mode};
    if (input_has_manifest(from) && memcmp(&basis, &self->listed, sizeof(basis)) == 0) {
        return WSYNC_OK;
    }
    self->listed.manifest = 0;
    want_list_reset(&self->state.wants, mode);
    input_set_busy(from, true);
    wsync_status status = list_new_tensors(self, input_has_manifest(from), error);
    input_set_busy(from, false);
    TRY(status);
    self->listed = basis;
    return WSYNC_OK;
}

static wsync_status extend_digests(transfer *self, wsync_error *error) {
    const read_state *state = &self->state;
    size_t count = state->has_digests ? digest_of_want(state, (uint32_t)state->wants.count) : 0;
    return digests_extend(&state->runner->digests, count, error);
}

static wsync_status start_sources(transfer *self, wsync_error *error) {
    read_state *state = &self->state;
    size_t count = state->input->source_count;
    if (!array_reserve(&state->positions, &self->position_capacity, count, sizeof(read_position))) {
        return error_no_memory(error);
    }
    memset(state->positions, 0, count * sizeof(read_position));
    bool must_build = false;
    TRY(source_plans_start(&self->plans, self->output, &must_build, error));
    if (!must_build) {
        return WSYNC_OK;
    }
    input_set_busy(state->input, true);
    device_trace_begin("weightsync plan");
    wsync_status status = source_plans_build(&self->plans, error);
    device_trace_end();
    input_set_busy(state->input, false);
    return status;
}

static void choose_digests(transfer *self) {
    read_state *state = &self->state;
    const input *from = state->input;
    state->has_rings = false;
    bool are_needed = false;
    for (const input_source *next = from->sources; next < from->sources + from->source_count;
         next++) {
        state->has_rings |= next->ring != NULL;
        are_needed |= next->needs_digests;
    }
    state->own_digests = self->output->own_digests;
    state->has_digests =
        are_needed || (self->output->wants_digests && (state->has_rings || state->own_digests > 0));
}

wsync_status transfer_start(transfer *self, output *into, wsync_error *error) {
    read_state *state = &self->state;
    input *from = state->input;
    self->output = into;
    self->ended = 0;
    self->has_chunks = false;
    self->kept_source = ANY_SOURCE;
    TRY(resources_claim_gpu(from->resources, WSYNC_CPU, into->needs.stream, error));
    TRY(list_wants(self, error));
    TRY(from->ops->open(from, &state->wants, &into->needs, error));
    TRY(plan_runner_use(state->runner, from->resources->gpu, into->needs.stream, error));
    choose_digests(self);
    digests_reset(&state->runner->digests);
    TRY(extend_digests(self, error));
    return start_sources(self, error);
}

/* ---- The loop ---- */

/* Makes *source one that has a chunk at hand, or has just ended. */
static wsync_status get_chunk(transfer *self, size_t *source, wsync_error *error) {
    input *from = self->state.input;
    for (size_t i = 0; i < from->source_count; i++) {
        if (self->state.positions[i].holds_chunk && (*source == ANY_SOURCE || *source == i)) {
            *source = i;
            return WSYNC_OK;
        }
    }
    input_chunk chunk;
    TRY(from->ops->next(from, self->state.runner, source, &chunk, error));
    self->state.positions[*source].chunk = chunk;
    self->state.positions[*source].holds_chunk = !chunk.is_end;
    self->ended += chunk.is_end;
    if (input_has_manifest(from)) {
        return WSYNC_OK;
    }
    TRY(list_new_tensors(self, chunk.is_end, error));
    return extend_digests(self, error);
}

static wsync_status copy_range(transfer *self, size_t source, byte_range range,
                               wsync_error *error) {
    return self->state.positions[source].chunk.delta.size > 0
               ? self->output->ops->apply_delta(self->output, source, error)
               : source_plans_copy(&self->plans, source, range, error);
}

static bool is_all_read(const transfer *self) {
    const input *from = self->state.input;
    bool is_read = input_has_manifest(from);
    for (size_t i = 0; is_read && i < from->source_count; i++) {
        is_read = self->state.positions[i].reached == from->sources[i].pieces->payload_bytes;
    }
    return is_read;
}

static wsync_status release_chunk(transfer *self, size_t source, wsync_error *error) {
    input *from = self->state.input;
    self->state.positions[source].holds_chunk = false;
    self->has_chunks = true;
    /* Before the last chunk's fence, so that one wait for the GPU covers both. */
    TRY(is_all_read(self) ? plan_runner_fetch_digests(self->state.runner, error) : WSYNC_OK);
    return from->ops->release != NULL ? from->ops->release(from, self->state.runner, source, error)
                                      : WSYNC_OK;
}

static wsync_status take_step(transfer *self, read_step step, wsync_error *error) {
    TRY(get_chunk(self, &step.source, error));
    read_position *at = &self->state.positions[step.source];
    byte_range range = {at->reached, SMALLER(step.limit, at->chunk.range.end)};
    if (at->chunk.is_end) {
        return WSYNC_OK;
    }
    if (range.begin < range.end) {
        device_trace_begin("weightsync unpack");
        wsync_status status = copy_range(self, step.source, range, error);
        device_trace_end();
        TRY(status);
        at->reached = range.end;
    }
    if (at->reached < at->chunk.range.end) {
        return WSYNC_OK;
    }
    self->kept_source = step.keeps_chunk ? step.source : ANY_SOURCE;
    return step.keeps_chunk ? WSYNC_OK : release_chunk(self, step.source, error);
}

wsync_status transfer_run(transfer *self, bool *has_paused, wsync_error *error) {
    output *into = self->output;
    for (;;) {
        read_step step = {.source = ANY_SOURCE, .limit = UINT64_MAX};
        TRY(into->ops->choose_step != NULL ? into->ops->choose_step(into, &step, error) : WSYNC_OK);
        *has_paused = step.pauses;
        if (step.pauses) {
            return WSYNC_OK;
        }
        if (self->kept_source != ANY_SOURCE) {
            /* The caller's reads of what it borrowed are on the stream. */
            plan_runner_follow_caller(self->state.runner);
            TRY(release_chunk(self, self->kept_source, error));
            self->kept_source = ANY_SOURCE;
        }
        if (self->ended == self->state.input->source_count) {
            return WSYNC_OK;
        }
        TRY(take_step(self, step, error));
    }
}

wsync_status transfer_finish(transfer *self, wsync_error *error) {
    read_state *state = &self->state;
    input *from = state->input;
    bool is_all_fenced = self->has_chunks && state->runner->digests.gpu_count == 0;
    TRY(plan_runner_fetch_digests(state->runner, error));
    if (from->ops->ack != NULL) {
        TRY(from->ops->ack(from, true, error));
        /* The last ack has shown that the device is idle, so no further fence is needed. */
        if (is_all_fenced) {
            plan_runner_assume_drained(state->runner);
        }
    }
    TRY(plan_runner_drain(state->runner, error));
    state->lacks_digests = false;
    state->is_all_rings = true;
    for (const input_source *next = from->sources; next < from->sources + from->source_count;
         next++) {
        state->lacks_digests |=
            next->ring != NULL && next->pieces->count > 0 && next->digests.size == 0;
        state->is_all_rings &= next->ring != NULL || next->pieces->count == 0;
    }
    return input_confirm_verdict(from, digest_check_run(&self->check, state, error), error);
}

void transfer_free_memory(transfer *self) {
    source_plans_destroy(&self->plans);
}

void transfer_destroy(transfer *self) {
    transfer_free_memory(self);
    want_list_destroy(&self->state.wants);
    free(self->state.positions);
    digest_check_destroy(&self->check);
}
