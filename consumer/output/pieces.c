#include "consumer/output/pieces.h"

#include "consumer/transfer/assembly.h"

/* Small enough to stay in the cache between the copy and the sink. */
#define WINDOW_BYTES (UINT64_C(4) << 20)

typedef struct window_reader {
    wsync_update *update;
    piece_sink sink;
    void *context;
    char *window; /* holds the part of the stream that is being visited */
} window_reader;

static wsync_status plan_piece(void *context, uint32_t tensor, byte_range range,
                               wsync_error *error) {
    const window_reader *job = context;
    if (!reading_selects_bytes(job->update, tensor)) {
        return WSYNC_OK;
    }
    plan_copy copy = reading_copy_of(job->update, tensor, WSYNC_CPU);
    copy.target.address += (uintptr_t)job->window - range.begin;
    copy.store = true;
    return plan_add(&job->update->consumer->plan_runner.once, &copy, range, error);
}

static wsync_status hand_piece(void *context, uint32_t tensor, byte_range range,
                               wsync_error *error) {
    const window_reader *job = context;
    const manifest_entry *entry = &job->update->tensors->entries[tensor];
    byte_range part = byte_range_overlap(range, payload_range_of(entry));
    if (part.begin == part.end || !reading_selects(job->update, tensor)) {
        return WSYNC_OK;
    }
    return job->sink(job->context, tensor, part.begin - entry->offset,
                     job->window + (part.begin - range.begin), part.end - part.begin, error);
}

static wsync_status read_chunk(window_reader *job, byte_range chunk, size_t *cursor,
                               wsync_error *error) {
    wsync_update *update = job->update;
    plan_runner *unpacker = &update->consumer->plan_runner;
    for (uint64_t at = chunk.begin; at < chunk.end; at += WINDOW_BYTES) {
        byte_range range = byte_range_overlap(chunk, (byte_range){at, at + WINDOW_BYTES});
        size_t planned = *cursor;
        (void)plan_runner_start_once(unpacker, update->lead->at.route->ring);
        TRY(plan_visit(update->tensors, &planned, range, plan_piece, job, error));
        TRY(plan_runner_run_once(unpacker, update->lead->at.route->ring,
                                 update->lead->at.started - 1, error));
        TRY(plan_visit(update->tensors, cursor, range, hand_piece, job, error));
        TRY(reading_tend(update, error));
    }
    return reading_mark(update, update->lead, error);
}

/* Shards do not arrive in the order of their tensor's bytes, so each tensor is put together
 * first. */
static wsync_status read_assembled(const window_reader *job, wsync_error *error) {
    const manifest *tensors = job->update->tensors;
    wsync_load_options options = WSYNC_LOAD_OPTIONS_INIT;
    options.cpu_only = true;
    for (;;) {
        const wsync_batch *batch = NULL;
        TRY(wsync_update_next_batch(job->update, &options, &batch, NULL));
        if (batch == NULL) {
            return WSYNC_OK;
        }
        for (const wsync_view *view = batch->views; view < batch->views + batch->count; view++) {
            uint32_t tensor = manifest_find(tensors, span_of_text(view->name));
            for (uint64_t at = 0; at < tensors->entries[tensor].bytes; at += WINDOW_BYTES) {
                TRY(job->sink(job->context, tensor, at, (const char *)view->data + at,
                              SMALLER(WINDOW_BYTES, tensors->entries[tensor].bytes - at), error));
                TRY(reading_tend(job->update, error));
            }
        }
    }
}

static wsync_status read_pieces(window_reader *job, wsync_error *error) {
    wsync_update *update = job->update;
    wsync_consumer *self = update->consumer;
    TRY(reading_check_unread(update, error));
    update->is_begun = true;
    if (self->atomic != NULL ||
        assembly_is_needed(update, false, self->selection.patterns.count > 0)) {
        return read_assembled(job, error);
    }
    TRY(update->offer.manifest != 0 ? reading_check_enough(update, error) : WSYNC_OK);
    const settings *values = &self->resources.values;
    if (values->device == DEVICE_AUTO && values->transport == TRANSPORT_AUTO &&
        update->offer.transport == TRANSPORT_AUTO && update->offer.has_gpu) {
        (void)resources_claim_gpu_by_uuid(&self->resources, &update->offer.gpu);
    }
    route_needs needs = {.against_direct = "tensors are read into host memory"};
    update->has_digests = values->digest;
    TRY(reading_open(update, needs, NULL, error));
    scratch_start(&self->load.scratch, WSYNC_CPU);
    TRY(scratch_take(&self->load.scratch, WINDOW_BYTES, 0, 1, &job->window, error));
    TRY(reading_accept(update, reading_selected_bytes(update), error));
    size_t cursor = 0;
    for (;;) {
        byte_range chunk;
        TRY(reading_next(update, &update->lead, &chunk, error));
        if (chunk.begin == chunk.end) {
            break;
        }
        TRY(read_chunk(job, chunk, &cursor, error));
    }
    TRY(reading_drain(update, error));
    TRY(reading_check_digests(update, reading_selects_bytes, error));
    if (!update->offer.partial) {
        TRY(selection_check(&self->selection, update->tensors, error));
    }
    return reading_finish(update, error);
}

wsync_status update_read_pieces(wsync_update *update, piece_sink sink, void *context,
                                wsync_error *error) {
    window_reader job = {.update = update, .sink = sink, .context = context};
    return reading_conclude(update, read_pieces(&job, &update->failure), error);
}
