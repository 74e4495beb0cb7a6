#include "consumer/output/window.h"

static wsync_status list_uses(output *base, want_list *wants, uint32_t first, bool are_last,
                              wsync_error *error) {
    (void)are_last;
    return target_list_selected(((window *)base)->target, base->state->input->tensors, first, wants,
                                error);
}

static wsync_status place(output *base, plan_copy copy, uint32_t wanted, byte_range range,
                          plan *into, wsync_error *error) {
    (void)wanted;
    const window *self = (const window *)base;
    copy.device = WSYNC_CPU;
    copy.target.address += (uintptr_t)self->memory.data - self->passed;
    copy.store = true;
    return plan_add(into, &copy, range, error);
}

static wsync_status pass_tensor(void *context, uint32_t tensor, byte_range range,
                                wsync_error *error) {
    const window *self = context;
    const manifest *tensors = self->base.state->input->tensors;
    byte_range part = byte_range_overlap(range, payload_range_of(&tensors->entries[tensor]));
    if (part.begin == part.end || !target_selects(self->target, manifest_name(tensors, tensor))) {
        return WSYNC_OK;
    }
    return self->sink.write(
        self->sink.context, tensor, part.begin - tensors->entries[tensor].offset,
        self->memory.data + (part.begin - range.begin), part.end - part.begin, error);
}

static wsync_status choose_step(output *base, read_step *step, wsync_error *error) {
    window *self = (window *)base;
    input *from = base->state->input;
    byte_range held = {self->passed, base->state->positions->reached};
    if (held.begin < held.end) {
        TRY(plan_visit(from->tensors, &self->cursor, held, pass_tensor, self, error));
        TRY(input_keep_up(from, error));
    }
    self->passed = held.end;
    step->limit = held.end + WINDOW_BYTES;
    return WSYNC_OK;
}

static const output_ops ops = {.list_uses = list_uses, .place = place, .choose_step = choose_step};

static input_needs needs_of(const target *selecting) {
    return (input_needs){.skips_tensors = selecting->selection.patterns.count > 0,
                         .against_mapping = "tensors are read into host memory"};
}

bool window_fits(const input *from, const target *selecting) {
    input_needs needs = needs_of(selecting);
    return from->ops->choose_mode(from, &needs) == WANT_PAYLOAD;
}

wsync_status window_start(window *self, const read_state *state, const target *selecting,
                          window_sink sink, wsync_error *error) {
    const input *from = state->input;
    const settings *values = &from->resources->values;
    /* It has no tensors to name a GPU, so it takes the producer's if it can see that. */
    if (values->device == DEVICE_AUTO && values->transport == TRANSPORT_AUTO &&
        from->offer.transport == TRANSPORT_AUTO && from->offer.has_gpu) {
        (void)resources_claim_gpu_by_uuid(from->resources, &from->offer.gpu);
    }
    *self = (window){
        .base = {&ops, state, needs_of(selecting), selecting->generation, values->digest, 0},
        .target = selecting,
        .sink = sink,
        .memory = self->memory};
    return self->memory.data == NULL ? block_allocate(&self->memory, WSYNC_CPU, WINDOW_BYTES, error)
                                     : WSYNC_OK;
}

void window_free_memory(window *self) {
    block_free(&self->memory);
}
