/* One update into the spare: its layout, and the inner consumer's way of reading. */
#include <stdlib.h>

#include "consumer/atomic/receive_thread.h"
#include "consumer/transfer/reading.h"

void receive_thread_mark_dirty(receive_thread *self) {
    spare_forget(&self->spare);
    consumer_mark_dirty(self->inner);
}

void receive_thread_note_new_memory(receive_thread *self) {
    binding_forget_digests(&self->inner->binding);
    self->inner->binding_generation++;
}

static bool wants_mirror(const receive_thread *self) {
    return self->wanted.destinations.described.count > 0;
}

static wsync_device choose_device(const receive_thread *self) {
    const settings *values = &self->inner->resources.values;
    bool is_for_host = wants_mirror(self) ? self->wanted.destinations.gpu == WSYNC_CPU
                                          : values->device == WSYNC_CPU;
    return values->spare_device == PLACEMENT_CPU || is_for_host ? WSYNC_CPU : self->gpu;
}

/* A spare on the host is filled without the engine's GPU, unless the transport takes one. Whatever
 * GPU the inner consumer ends up with, it must not use the default stream there. */
static wsync_status claim_gpu(receive_thread *self, const offer *taken, wsync_error *error) {
    resources *own = &self->inner->resources;
    transport_kind forced =
        own->values.transport != TRANSPORT_AUTO ? own->values.transport : taken->transport;
    bool must_have_one = forced != TRANSPORT_AUTO && transport_ops_of(forced)->needs_gpus &&
                         taken->has_gpu && own->values.device != WSYNC_CPU;
    TRY(resources_claim_gpu(own, must_have_one ? self->gpu : spare_device(&self->spare), NULL,
                            error));
    if (must_have_one &&
        (forced == TRANSPORT_NCCL || !resources_claim_gpu_by_uuid(own, &taken->gpu))) {
        (void)!resources_claim_current_gpu(own,
                                           NULL); /* if it cannot, choosing the route says why */
    }
    return own->gpu != WSYNC_CPU && self->stream == NULL
               ? device_gpus()->stream_create(own->gpu, &self->stream, error)
               : WSYNC_OK;
}

/* Here, so that the engine does not pause for it. */
static wsync_status pin(receive_thread *self, wsync_error *error) {
    bool is_read_by_gpu = self->spare.is_mirror ? self->wanted.destinations.gpu != WSYNC_CPU
                                                : self->inner->resources.values.device != WSYNC_CPU;
    return is_read_by_gpu && self->gpu != WSYNC_CPU && spare_device(&self->spare) == WSYNC_CPU
               ? arena_pin(&self->spare.on_host, self->gpu, error)
               : WSYNC_OK;
}

static wsync_status select_alike(receive_thread *self, wsync_error *error) {
    const manifest *patterns = &self->wanted.selection.patterns;
    const char **texts = (const char **)calloc(patterns->count + 1, sizeof(*texts));
    if (texts == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < patterns->count; i++) {
        texts[i] = manifest_name(patterns, i);
    }
    wsync_status status = wsync_consumer_select(self->inner, texts, patterns->count, error);
    free((void *)texts);
    return status;
}

static wsync_status bind_spare(receive_thread *self, wsync_error *error) {
    size_t count = self->spare.layout.described.count;
    wsync_view *views = calloc(count + 1, sizeof(*views));
    if (views == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        views[i] = spare_view(&self->spare, i);
    }
    uint32_t flags = self->spare.is_mirror ? self->wanted.flags : 0;
    wsync_status status = wsync_consumer_bind(self->inner, views, count, flags, error);
    free(views);
    return status;
}

/* With no `tensors`, they are placed as they arrive. */
static wsync_status lay_out(receive_thread *self, const manifest *tensors, wsync_error *error) {
    spare *copy = &self->spare;
    bool holds_any = copy->listed.count > 0;
    self->is_laid_out = false;
    spare_start(copy, choose_device(self), wants_mirror(self));
    wsync_status status = select_alike(self, error);
    if (status == WSYNC_OK && tensors != NULL) {
        status = spare_lay_out(copy, tensors, self->wanted.destinations.views,
                               &self->wanted.selection, error);
    }
    if (tensors == NULL || status != WSYNC_OK || spare_finish(copy)) {
        receive_thread_note_new_memory(self);
        if (holds_any) {
            receive_thread_mark_dirty(self);
        }
    }
    TRY(status);
    TRY(tensors != NULL ? bind_spare(self, error) : WSYNC_OK);
    self->is_laid_out = tensors != NULL;
    self->listing = self->inner->listings;
    return WSYNC_OK;
}

/* A partial update goes on top of what the spare holds, so only a full one changes its layout. */
static wsync_status prepare(receive_thread *self, const wsync_update *update, wsync_error *error) {
    const offer *taken = &update->offer;
    bool is_mirror = wants_mirror(self);
    bool is_current =
        self->is_laid_out &&
        (is_mirror || (taken->manifest != 0 && self->listing == self->inner->listings));
    if (taken->partial ? self->spare.listed.count == 0 : !is_current) {
        const manifest *whole = taken->manifest != 0 && !taken->partial ? update->tensors : NULL;
        TRY(lay_out(self, is_mirror ? &self->wanted.destinations.described : whole, error));
    }
    TRY(pin(self, error));
    return claim_gpu(self, taken, error);
}

static wsync_status allocate(void *context, wsync_view *views, size_t count, wsync_error *error) {
    receive_thread *self = context;
    for (size_t i = 0; i < count; i++) {
        TRY(spare_place(&self->spare, &views[i], error));
    }
    return WSYNC_OK;
}

static wsync_status load(receive_thread *self, wsync_update *update, wsync_error *error) {
    wsync_load_options options = WSYNC_LOAD_OPTIONS_INIT;
    options.stream = self->stream;
    options.cpu_only = spare_device(&self->spare) == WSYNC_CPU;
    options.allocate = allocate;
    options.context = self;
    size_t placed = self->spare.layout.described.count;
    self->is_laid_out = false;
    const wsync_batch *batch = NULL;
    wsync_status status = WSYNC_OK;
    do {
        status = wsync_update_next_batch(update, &options, &batch, error);
    } while (batch != NULL);
    if (placed == 0) {
        (void)spare_finish(&self->spare);
    } else {
        self->spare.layouts += self->spare.layout.described.count != placed;
    }
    TRY(status);
    connection_set_note_busy(&self->inner->connections, true);
    status = pin(self, &update->failure);
    connection_set_note_busy(&self->inner->connections, false);
    return reading_conclude(update, status, error);
}

wsync_status receive_thread_fill(receive_thread *self, wsync_update *update, wsync_error *error) {
    wsync_status status = reading_check_unread(update, &update->failure);
    if (status == WSYNC_OK) {
        /* Allocating and pinning a large spare outlasts a producer's accept_grace. */
        connection_set_note_busy(&self->inner->connections, true);
        status = prepare(self, update, &update->failure);
        connection_set_note_busy(&self->inner->connections, false);
    }
    TRY(reading_conclude(update, status, error));
    /* Unlike wsync_update_begin, this leaves the spare whole if nothing is written. */
    update->is_begun = true;
    bool is_bound =
        self->spare.is_mirror || (update->offer.manifest != 0 && !update->offer.partial);
    return is_bound ? wsync_update_apply(update, self->stream, error) : load(self, update, error);
}
