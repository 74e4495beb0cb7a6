/* Publishing tensors that are at hand only one at a time: those that are added, and a reader's. */
#include <stdlib.h>

#include "common/base/log.h"
#include "common/tensor/view.h"
#include "producer/contents.h"
#include "producer/ranks/rank_update.h"
#include "producer/reader.h"
#include "producer/send/sending.h"
#include "producer/snapshot/background.h"

/* Small enough to stay in the cache between the read and the packing. */
#define PIECE_BYTES (UINT64_C(2) << 20)

static wsync_status push_to_lane(wsync_producer *self, lane *filled, uint32_t tensor,
                                 const wsync_view *view, byte_range part, wsync_error *error) {
    const manifest *tensors = self->update.tensors;
    while (part.begin < part.end) {
        if (!lane_has_free_slot(filled)) {
            TRY(sending_await_slot(self, filled, error));
        }
        if (!filled->has_readers) {
            break;
        }
        /* The chunk may end in the padding before the tensor. */
        uint64_t chunk_end = (filled->sealed + 1) * filled->route.ring->chunk_bytes;
        byte_range piece = byte_range_overlap(part, (byte_range){0, chunk_end});
        TRY(lane_pack(filled, tensors, tensor, view,
                      scale_tables_address(&self->quantizer.tables, view->device), piece, error));
        if (part.end >= chunk_end) {
            TRY(lane_seal(filled, error));
            TRY(sending_tend(self, error));
        }
        part.begin = piece.end;
    }
    return WSYNC_OK;
}

static wsync_status push(wsync_producer *self, uint32_t tensor, const wsync_view *view,
                         byte_range part, wsync_stream stream, wsync_error *error) {
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        lane *filled = self->lanes[kind];
        if (filled->has_readers) {
            TRY(plan_runner_use(&filled->plan_runner, self->resources.gpu, stream, error));
            TRY(push_to_lane(self, filled, tensor, view, part, error));
        }
    }
    return sending_tend(self, error);
}

static wsync_status finish(wsync_producer *self, wsync_error *error) {
    const manifest *tensors = self->update.tensors;
    for (transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        lane *filled = self->lanes[kind];
        if (filled->has_readers) {
            if (filled->sealed < ring_chunk_count(filled->route.ring, tensors->payload_bytes)) {
                TRY(lane_seal(filled, error));
            }
            TRY(lane_close(filled, tensors, error));
        }
    }
    return sending_await_outcomes(self, error);
}

wsync_status wsync_producer_begin(wsync_producer *producer, const wsync_publish_options *options,
                                  wsync_error *error) {
    TRY(rank_update_check_alone(producer, "them one at a time", error));
    TRY(sending_open(producer, options, NULL, error));
    manifest_clear(&producer->added);
    producer->added_entries.size = 0;
    producer->update.tensors = &producer->added;
    producer->update.is_adding = true;
    return WSYNC_OK;
}

/* For views with no data. */
static wsync_status list_ahead(wsync_producer *self, const wsync_view *views, size_t count,
                               wsync_error *error) {
    sending *update = &self->update;
    TRY(producer_list_transient(self, views, count, false, error));
    if (self->transient.sent.has_shards || self->transient.list.has_ties) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "tensors that come one at a time cannot be listed as shards, or with data "
                         "that they share");
    }
    update->listed = &self->transient;
    update->tensors = &self->transient.sent;
    TRY(contents_check(self, error));
    TRY(quantizer_prepare(self, error));
    update->planning = clock_now() - update->started_at;
    return WSYNC_OK;
}

wsync_status wsync_producer_begin_listed(wsync_producer *producer, const wsync_view *views,
                                         size_t count, const wsync_publish_options *options,
                                         wsync_error *error) {
    TRY(wsync_producer_begin(producer, options, error));
    wsync_status status = list_ahead(producer, views, count, &producer->update.failure);
    if (status == WSYNC_OK) {
        return WSYNC_OK;
    }
    (void)sending_end(producer, status);
    return sending_close(producer, NULL, error);
}

static wsync_status check_adding(const wsync_producer *self, wsync_error *error) {
    if (background_is_active(self) || !self->update.is_open || !self->update.is_adding) {
        return error_set(error, WSYNC_ERR_INVALID, "no update has been begun");
    }
    return WSYNC_OK;
}

static wsync_status follow_list(sending *update, const wsync_view *view, wsync_error *error) {
    const view_list *list = &update->listed->list;
    if (update->added == list->described.count) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "%.300s came after the last of the %zu tensors that were listed",
                         view->name, list->described.count);
    }
    const wsync_view *next = &list->views[update->added];
    if (strcmp(view->name, next->name) != 0 || view->dtype != next->dtype ||
        !shapes_equal(view->ndim, view->shape, next->ndim, next->shape)) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "tensor %zu is %.300s as %s, but the list has %.300s as %s there",
                         update->added, view->name, view_describe(view).text, next->name,
                         view_describe(next).text);
    }
    update->added++;
    return WSYNC_OK;
}

static wsync_status check_list_ended(const sending *update, wsync_error *error) {
    const view_list *list = &update->listed->list;
    if (update->added < list->described.count) {
        return error_set(error, WSYNC_ERR_MISMATCH,
                         "the tensors ended after %zu of the %zu that were listed, before %.300s",
                         update->added, list->described.count, list->views[update->added].name);
    }
    return WSYNC_OK;
}

static wsync_status add_as(wsync_producer *self, const wsync_view *view, wsync_dtype dtype,
                           wsync_stream stream, wsync_error *error) {
    uint32_t tensor = self->update.entries++;
    if (self->update.listed == NULL) {
        TRY(manifest_add(&self->added, span_of_text(view->name), dtype, view->ndim, view->shape,
                         NO_TENSOR, error));
        TRY(message_encode_entry(&self->added, tensor, &self->added_entries, error));
    }
    byte_range whole = payload_range_of(&self->update.tensors->entries[tensor]);
    if (whole.begin < whole.end) {
        TRY(resources_claim_gpu(&self->resources, view->device, stream, error));
    }
    /* Only now is it known whether the tensors are on a GPU. */
    if (!self->update.is_offered) {
        TRY(sending_offer(self, error));
    }
    if (whole.begin < whole.end && view->device == WSYNC_CPU && stream != NULL) {
        TRY(plan_runner_await_caller(&self->lanes[TRANSPORT_CUDA_DIRECT]->plan_runner,
                                     self->resources.gpu, stream, error));
    }
    if (whole.begin < whole.end && blocks_are_made(view->dtype, dtype)) {
        TRY(quantizer_start_one(self, view, stream, error));
        TRY(quantizer_measure_part(self, tensor, view, whole, error));
    }
    return push(self, tensor, view, whole, stream, error);
}

static wsync_status add(wsync_producer *self, const wsync_view *view, wsync_stream stream,
                        wsync_error *error) {
    TRY(view_check(view, true, error));
    if (view_is_shard(view)) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "tensor %.300s is a shard, and shards are planned from a list of all "
                         "tensors, so they cannot be published one at a time",
                         view->name);
    }
    TRY(self->update.listed != NULL ? follow_list(&self->update, view, error) : WSYNC_OK);
    wsync_dtype dtype = 0;
    TRY(narrowing_apply(&self->narrowing, view, &dtype, error));
    TRY(add_as(self, view, dtype, stream, error));
    if (blocks_are_made(view->dtype, dtype)) {
        scales_view scales;
        scales_view_init(&scales, view);
        scales.view.data = self->quantizer.tables.memory[view->device != WSYNC_CPU];
        TRY(add_as(self, &scales.view, WSYNC_FLOAT32, stream, error));
    }
    return sending_has_readers(self) ? WSYNC_OK : sending_await_outcomes(self, error);
}

wsync_status wsync_producer_add(wsync_producer *producer, const wsync_view *view,
                                wsync_stream stream, wsync_error *error) {
    if (background_is_adding(producer)) {
        return background_add(producer, view, stream, error);
    }
    TRY(check_adding(producer, error));
    sending *update = &producer->update;
    if (!update->is_over) {
        wsync_status status = add(producer, view, stream, &update->failure);
        if (status == WSYNC_OK && sending_has_readers(producer)) {
            return WSYNC_OK;
        }
        (void)sending_end(producer, status);
    }
    return error_copy(error, &update->failure);
}

static wsync_status finish_adding(wsync_producer *self, wsync_error *error) {
    TRY(self->update.listed != NULL ? check_list_ended(&self->update, error)
                                    : contents_check(self, error));
    if (!self->update.is_offered) {
        TRY(sending_offer(self, error));
    }
    return finish(self, error);
}

wsync_status wsync_producer_finish(wsync_producer *producer, wsync_report **report,
                                   wsync_error *error) {
    if (report != NULL) {
        *report = NULL;
    }
    TRY(check_adding(producer, error));
    if (!producer->update.is_over) {
        (void)sending_end(producer, finish_adding(producer, &producer->update.failure));
    }
    return sending_close(producer, report, error);
}

void wsync_producer_abort(wsync_producer *producer, const char *reason) {
    sending *update = &producer->update;
    background_abort(producer, reason);
    if (check_adding(producer, NULL) != WSYNC_OK) {
        return;
    }
    if (!update->is_over) {
        (void)sending_end(producer, error_set(&update->failure, WSYNC_ERR_ABORTED, "%s",
                                              reason != NULL ? reason : "no reason given"));
    }
    (void)sending_close(producer, NULL, NULL);
}

typedef struct piece_reading {
    const tensor_reader *reader;
    uint32_t tensor; /* the reader's */
    uint32_t entry;  /* the update's */
    char *piece;
} piece_reading;

static wsync_status read_tensor(wsync_producer *self, const piece_reading *job, bool measures,
                                wsync_error *error) {
    const source *listed = self->update.listed;
    const tensor_reader *reader = job->reader;
    uint32_t tensor = job->tensor;
    char *piece = job->piece;
    const manifest_entry *sent = &listed->sent.entries[job->entry];
    uint64_t bytes = listed->list.described.entries[tensor].bytes;
    wsync_view view = listed->list.views[tensor];
    uint64_t read_bits = wsync_dtype_bits(view.dtype);
    uint64_t sent_bits = wsync_dtype_bits(sent->dtype);
    for (uint64_t at = 0; at < bytes && sending_has_readers(self); at += PIECE_BYTES) {
        uint64_t size = SMALLER(PIECE_BYTES, bytes - at);
        TRY(reader->read(reader->context, tensor, at, piece, size, error));
        /* Where the tensor would start, if all of it lay around the piece. */
        view.data = (void *)((uintptr_t)piece - at); /* NOLINT(performance-no-int-to-ptr) */
        byte_range part = {sent->offset + at * sent_bits / read_bits,
                           sent->offset + (at + size) * sent_bits / read_bits};
        TRY(measures ? quantizer_measure_part(self, job->entry, &view, part, error)
                     : push(self, job->entry, &view, part, NULL, error));
        TRY(measures ? sending_tend(self, error) : WSYNC_OK);
    }
    return WSYNC_OK;
}

/* It is read twice, since a row of blocks may be far larger than a piece. */
static wsync_status read_quantized(wsync_producer *self, const piece_reading *job,
                                   wsync_error *error) {
    const source *listed = self->update.listed;
    const wsync_view *weights = &listed->views[job->entry];
    TRY(quantizer_start_one(self, weights, NULL, error));
    TRY(read_tensor(self, job, true, error));
    TRY(read_tensor(self, job, false, error));
    wsync_view scales = manifest_view(&listed->sent, job->entry + 1);
    scales.data = self->quantizer.tables.memory[0];
    return push(self, job->entry + 1, &scales,
                payload_range_of(&listed->sent.entries[job->entry + 1]), NULL, error);
}

static wsync_status send_read(wsync_producer *self, const wsync_view *views, size_t count,
                              const tensor_reader *reader, char *piece, wsync_error *error) {
    sending *update = &self->update;
    TRY(rank_update_check_alone(self, "a checkpoint", error));
    TRY(list_ahead(self, views, count, error));
    transport_kind forced = self->resources.values.transport;
    if (self->resources.values.device == DEVICE_AUTO &&
        (forced == TRANSPORT_AUTO || transport_ops_of(forced)->needs_gpus) &&
        resources_claim_current_gpu(&self->resources, NULL) != WSYNC_OK) {
        log_write(WSYNC_LOG_DEBUG, "there is no GPU for the ring");
    }
    TRY(sending_offer(self, error));
    /* That offer may have stood for hours. */
    TRY(self->offer_policy.catches_up ? reader->confirm(reader->context, error) : WSYNC_OK);
    for (uint32_t tensor = 0, entry = 0; tensor < count; tensor++, entry++) {
        piece_reading job = {reader, tensor, entry, piece};
        bool quantizes = source_quantizes(update->listed, entry);
        TRY(quantizes ? read_quantized(self, &job, error) : read_tensor(self, &job, false, error));
        entry += quantizes;
    }
    if (sending_has_readers(self)) {
        TRY(reader->confirm(reader->context, error));
    }
    return finish(self, error);
}

wsync_status producer_publish_reader(wsync_producer *producer, const wsync_view *views,
                                     size_t count, const tensor_reader *reader,
                                     const wsync_publish_options *options, wsync_report **report,
                                     wsync_error *error) {
    TRY(sending_open(producer, options, report, error));
    wsync_error *failure = &producer->update.failure;
    char *piece = aligned_alloc(256, PIECE_BYTES);
    do {
        (void)sending_end(producer, piece != NULL
                                        ? send_read(producer, views, count, reader, piece, failure)
                                        : error_no_memory(failure));
    } while (sending_resume(producer));
    free(piece);
    return sending_close(producer, report, error);
}

wsync_status producer_catch_up_reader(wsync_producer *producer, const wsync_view *views,
                                      size_t count, const tensor_reader *reader,
                                      const wsync_publish_options *options,
                                      bool (*gives_way)(void *context), void *context,
                                      wsync_report **report, wsync_error *error) {
    producer->offer_policy = (offer_policy){true, gives_way, context};
    wsync_status status =
        producer_publish_reader(producer, views, count, reader, options, report, error);
    producer->offer_policy = (offer_policy){0};
    return status;
}
