/* Reading an update as batches of whole tensors: the calls, and what all ways of filling share. */
#include "consumer/output/load.h"

#include <stdlib.h>

#include "common/tensor/view.h"
#include "consumer/atomic/atomic.h"
#include "consumer/transfer/assembly.h"

#define LARGEST_BATCH_BYTES (UINT64_C(256) << 20)

void loading_destroy(loading *self) {
    free(self->homes);
    free((void *)self->places);
    free(self->views);
    scratch_destroy(&self->scratch);
    *self = (loading){0};
}

static wsync_status choose_device(wsync_update *update, const wsync_load_options *options,
                                  wsync_device *device, wsync_error *error) {
    resources *own = &update->consumer->resources;
    *device = WSYNC_CPU;
    if (options->cpu_only || own->values.device == WSYNC_CPU) {
        return WSYNC_OK;
    }
    bool has_gpu = options->stream != NULL ||
                   (update->offer.has_gpu && device_check(WSYNC_CUDA(0), NULL) == WSYNC_OK);
    if (has_gpu) {
        TRY(resources_claim_current_gpu(own, error));
    }
    *device = own->gpu;
    return WSYNC_OK;
}

uint64_t loading_batch_bytes(const wsync_update *update) {
    uint64_t asked = update->offer.chunk_size;
    return asked > 0 ? SMALLER(asked, LARGEST_BATCH_BYTES) : LARGEST_BATCH_BYTES;
}

static wsync_status start(wsync_update *update, const wsync_load_options *options,
                          wsync_error *error) {
    wsync_consumer *self = update->consumer;
    loading *load = &self->load;
    TRY(reading_check_unread(update, error));
    if (update->offer.manifest != 0 && !update->offer.partial) {
        TRY(selection_check(&self->selection, update->tensors, error));
    }
    TRY(update->offer.manifest != 0 ? reading_check_enough(update, error) : WSYNC_OK);
    TRY(choose_device(update, options, &load->device, error));
    bool borrows = options->allocate == NULL;
    route_needs needs = {
        .against_direct = load->device == WSYNC_CPU ? "tensors are loaded into host memory" : NULL,
        .against_casts = borrows ? "tensors that the producer converts cannot be borrowed" : NULL};
    load->options = *options;
    load->placed = load->handed = load->home_count = load->cursor = 0;
    load->reached = 0;
    load->holds_chunk = false;
    scratch_start(&load->scratch, load->device);
    if (self->atomic != NULL) {
        return WSYNC_OK;
    }
    update->has_digests = self->resources.values.digest;
    if (assembly_is_needed(update, false, self->selection.patterns.count > 0)) {
        needs.against_casts = NULL; /* pieces are always copied */
        TRY(assembly_plan(update, false, error));
        return assembly_accept(update, needs, options->stream, error);
    }
    TRY(reading_open(update, needs, options->stream, error));
    update->has_digests &= update->lead->at.route->mapping == NULL;
    return reading_accept(update, reading_selected_bytes(update), error);
}

wsync_status loading_allocate(wsync_update *update, size_t count, wsync_error *error) {
    loading *load = &update->consumer->load;
    if (count == 0) {
        return WSYNC_OK;
    }
    error_write(error, WSYNC_ERR_OUT_OF_MEMORY, "the allocate callback failed");
    TRY(load->options.allocate(load->options.context, load->views, count, error));
    for (const wsync_view *given = load->views; given < load->views + count; given++) {
        if (view_check(given, true, NULL) != WSYNC_OK) {
            return error_set(error, WSYNC_ERR_OUT_OF_MEMORY,
                             "the allocate callback gave no memory for %s", given->name);
        }
    }
    /* An allocator may hand out memory that work on the stream still uses. */
    plan_runner *unpacker = &update->consumer->plan_runner;
    return load->device == WSYNC_CPU && load->options.stream != NULL
               ? plan_runner_await_caller(unpacker, unpacker->gpu, load->options.stream, error)
               : WSYNC_OK;
}

/* By these a partial update can later be applied to wherever the caller has put the tensors. */
static void note_stream_digests(wsync_update *update) {
    const uint64_t *sums = update->consumer->plan_runner.digests.sums;
    for (uint32_t tensor = 0; tensor < update->tensors->count; tensor++) {
        uint32_t read =
            loading_was_read(update, tensor) ? tensor : update->tensors->entries[tensor].holder;
        if (loading_was_read(update, read)) {
            held_tensors_note_digest(update, tensor, sums[digest_as_received(update, read)]);
        }
    }
}

static void note_assembled_digests(wsync_update *update) {
    const wsync_consumer *self = update->consumer;
    for (size_t i = 0; i < self->assembly.use_count; i++) {
        const use *taker = &self->assembly.uses[i];
        held_tensors_note_digest(
            update, taker->tensor,
            self->plan_runner.digests.sums[digest_as_received(update, taker->want)]);
    }
}

static wsync_status finish(wsync_update *update, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    TRY(reading_drain(update, error));
    /* The version counts only once the caller's own copies of it have run. */
    plan_runner_follow_caller(&self->plan_runner);
    TRY(plan_runner_drain(&self->plan_runner, error));
    TRY(update->is_assembled ? assembly_check_digests(update, error)
                             : reading_check_digests(update, loading_was_read, error));
    if (update->offer.manifest == 0 && !update->offer.partial) {
        TRY(selection_check(&self->selection, update->tensors, error));
    }
    binding_forget_digests(&self->binding);
    TRY(reading_finish(update, error));
    if (update->has_digests) {
        (update->is_assembled ? note_assembled_digests : note_stream_digests)(update);
    }
    return WSYNC_OK;
}

static wsync_status advance(wsync_update *update, const wsync_batch **batch, wsync_error *error) {
    wsync_consumer *self = update->consumer;
    if (self->atomic != NULL) {
        return atomic_next_batch(update, batch, error);
    }
    TRY(update->is_assembled ? loading_assemble_batch(update, error)
                             : loading_stream_batch(update, error));
    if (self->load.batch.count == 0) {
        return finish(update, error);
    }
    TRY(plan_runner_drain(&self->plan_runner, error));
    reading_touch(update);
    TRY(reading_tend(update, error));
    *batch = &self->load.batch;
    return WSYNC_OK;
}

static wsync_status next_batch(wsync_update *update, const wsync_load_options *options,
                               const wsync_batch **batch, wsync_error *error) {
    static const wsync_load_options defaults = WSYNC_LOAD_OPTIONS_INIT;
    wsync_consumer *self = update->consumer;
    options = options != NULL ? options : &defaults;
    if (options->struct_size < sizeof(*options)) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "the options must start from WSYNC_LOAD_OPTIONS_INIT");
    }
    if (update->stage != UPDATE_READING) {
        TRY(start(update, options, error));
        return advance(update, batch, error);
    }
    TRY(reading_check(update, error));
    if ((options->allocate == NULL) != (self->load.options.allocate == NULL)) {
        return error_set(error, WSYNC_ERR_INVALID, "the options changed between batches");
    }
    /* What the caller queued on the last stream must not be left behind. */
    if (options->stream != self->load.options.stream) {
        plan_runner_follow_caller(&self->plan_runner);
        TRY(resources_claim_gpu(&self->resources, WSYNC_CPU, options->stream, error));
        TRY(plan_runner_use(&self->plan_runner, self->resources.gpu, options->stream, error));
    }
    self->load.options = *options;
    return advance(update, batch, error);
}

wsync_status wsync_update_next_batch(wsync_update *update, const wsync_load_options *options,
                                     const wsync_batch **batch, wsync_error *error) {
    *batch = NULL;
    device_trace_begin("weightsync load");
    wsync_status status =
        reading_conclude(update, next_batch(update, options, batch, &update->failure), error);
    device_trace_end();
    return status;
}

wsync_status wsync_update_load(wsync_update *update, const wsync_load_options *options,
                               wsync_load_callback callback, void *context, wsync_error *error) {
    if (callback == NULL) {
        return error_set(error, WSYNC_ERR_INVALID, "the callback is NULL");
    }
    for (;;) {
        const wsync_batch *batch = NULL;
        TRY(wsync_update_next_batch(update, options, &batch, error));
        if (batch == NULL) {
            return WSYNC_OK;
        }
        wsync_error told = {sizeof(told), WSYNC_OK, "the load callback failed"};
        wsync_status status = callback(context, batch, &told);
        if (status != WSYNC_OK) {
            /* It is the caller's text, so it is made printable. */
            error_write(&update->failure, status, "%.*s", (int)sizeof(told.message), told.message);
            return reading_conclude(update, status, error);
        }
    }
}
