#include "producer/send/tensor_input.h"

#include <stdlib.h>

#include "common/tensor/view.h"

/* Small enough to stay in the cache between the read and the packing. */
#define WINDOW_BYTES (UINT64_C(2) << 20)
/* Longer than a consumer that is reading this rank usually needs for a chunk. */
#define SHORT_WAIT (20 * MILLISECOND)

void tensor_input_init(tensor_input *self, resources *own, const dtype_rules *rules,
                       rank_update *ranks, chunk_loop *loop) {
    *self = (tensor_input){.own = own, .rules = rules, .ranks = ranks, .loop = loop};
    plan_runner_init(&self->caller, true, &own->values, &own->event_loop.waiter, own->pool);
    self->quantizer.runner = self->duplicates.runner = self->backlog.runner = self->caller;
    self->source.scales = &self->quantizer.tables;
}

void tensor_input_release(tensor_input *self) {
    plan_runner_release(&self->caller);
    chunk_fences_destroy(&self->source.written);
    quantizer_release(&self->quantizer);
    duplicates_release(&self->duplicates);
    backlog_release(&self->backlog);
}

void tensor_input_start(tensor_input *self, tensor_list *list, const tensor_file *file,
                        wsync_stream stream) {
    self->source.list = self->list = list;
    self->source.bytes = self->source.entries = self->entries_taken = 0;
    self->source.is_complete = list->has_data;
    self->file = file;
    self->stream = stream;
    self->views_taken = 0;
    backlog_forget_before(&self->backlog, NO_TENSOR);
}

/* Packing on the GPU is ordered by the stream itself. The host's reads must wait for the stream,
 * and so must consumers that map the tensors; their fence is set now, to pass while they accept. */
wsync_status tensor_input_follow_stream(tensor_input *self, bool is_mappable, wsync_error *error) {
    const tensor_list *list = self->list;
    if (list->given.gpu == WSYNC_CPU && self->stream == NULL) {
        return WSYNC_OK;
    }
    TRY(resources_claim_gpu(self->own, list->given.gpu, self->stream, error));
    if (list->has_host_tensors) {
        return plan_runner_await_caller(&self->caller, self->own->gpu, self->stream, error);
    }
    if (!is_mappable) {
        return WSYNC_OK;
    }
    TRY(plan_runner_use(&self->caller, self->own->gpu, self->stream, error));
    plan_runner_follow_caller(&self->caller);
    return plan_runner_record_fence(&self->caller, &self->source.written, 0, error);
}

/* Each runner makes a new stream wait for its last one, and so for all the packing there too. */
static wsync_status use_stream(tensor_input *self, wsync_error *error) {
    TRY(plan_runner_use(&self->quantizer.runner, self->own->gpu, self->stream, error));
    TRY(plan_runner_use(&self->duplicates.runner, self->own->gpu, self->stream, error));
    return plan_runner_use(&self->backlog.runner, self->own->gpu, self->stream, error);
}

wsync_status tensor_input_prepare(tensor_input *self, bool compares, wsync_error *error) {
    TRY(use_stream(self, error));
    TRY(duplicates_prepare(&self->duplicates, self->list, self->ranks, compares, error));
    TRY(self->list->has_data ? duplicates_compare(&self->duplicates, self->list, self->ranks, error)
                             : WSYNC_OK);
    return quantizer_prepare(&self->quantizer, self->list, self->ranks, self->rules, error);
}

/* ---- Tensors that are added ---- */

wsync_status tensor_input_take(tensor_input *self, const wsync_view *view, wsync_stream stream,
                               wsync_error *error) {
    tensor_list *list = self->list;
    uint32_t entry = self->newest_entry = self->entries_taken;
    TRY(view_check(view, true, error));
    TRY(list->id != 0 ? tensor_list_fill(list, self->views_taken, entry, view, error)
                      : tensor_list_append(list, view, self->rules, error));
    self->views_taken++;
    self->entries_taken += 1 + tensor_list_quantizes(list, entry);
    self->stream = stream;
    return list->sent.entries[entry].bytes > 0
               ? resources_claim_gpu(self->own, view->device, stream, error)
               : WSYNC_OK;
}

/* Lets the packers read what has been taken. A tensor whose FP8 blocks are cut must wait for its
 * last shard on this rank, and then for the other ranks, since its scales depend on them all. */
static wsync_status make_readable(tensor_input *self, wsync_error *error) {
    const tensor_list *list = self->list;
    uint32_t end = self->entries_taken;
    uint32_t cut = quantizer_find_cut(&self->quantizer, list, self->newest_entry);
    if (cut != NO_TENSOR) {
        if (end < list->sent.count && quantizer_find_cut(&self->quantizer, list, end) == cut) {
            return WSYNC_OK;
        }
        atomic_store(&self->awaits_ranks, true);
        wsync_status status =
            quantizer_agree(&self->quantizer, list, self->source.entries, end, self->ranks, error);
        atomic_store(&self->awaits_ranks, false);
        TRY(status);
    }
    self->source.entries = end;
    self->source.bytes = payload_range_of(&list->sent.entries[end - 1]).end;
    return WSYNC_OK;
}

/* A full ring may stay full because its consumer is reading another rank, and that rank may be in a
 * collective call of the caller's, which needs this one to return. So one of several ranks never
 * waits for good: it keeps a copy of the tensor. Past the backlog's allowance it first waits much
 * longer, so that a consumer which is merely slow does not make it copy the whole model. */
static slot_wait choose_wait_limit(const tensor_input *self, uint64_t bytes) {
    if (self->own->values.world_size == 1) {
        return (slot_wait){0};
    }
    return backlog_has_room(&self->backlog, bytes)
               ? (slot_wait){SHORT_WAIT, 0}
               : (slot_wait){self->own->values.timeout / 8, clock_now()};
}

static wsync_status pack_added(tensor_input *self, wsync_error *error) {
    tensor_list *list = self->list;
    uint32_t entry = self->newest_entry;
    byte_range range = payload_range_of(&list->sent.entries[entry]);
    bool has_bytes = range.begin < range.end;
    if (has_bytes && list->views[entry].device == WSYNC_CPU && self->stream != NULL) {
        TRY(plan_runner_await_caller(&self->caller, self->own->gpu, self->stream, error));
    }
    if (has_bytes && tensor_list_quantizes(list, entry)) {
        TRY(quantizer_measure_range(&self->quantizer, list, entry, range, error));
    }
    TRY(duplicates_add(&self->duplicates, list, entry, error));
    TRY(make_readable(self, error));
    uint64_t bytes = list->id != 0 ? list->given.described.entries[self->views_taken - 1].bytes : 0;
    TRY(chunk_loop_pack(self->loop, self->stream, choose_wait_limit(self, bytes), error));
    uint32_t oldest = chunk_loop_oldest_needed(self->loop);
    backlog_forget_before(&self->backlog, oldest);
    return has_bytes && oldest <= entry ? backlog_keep(&self->backlog, list, entry, error)
                                        : WSYNC_OK;
}

wsync_status tensor_input_check_end(const tensor_input *self, wsync_error *error) {
    const view_list *given = &self->list->given;
    if (self->views_taken < given->described.count) {
        return error_set(
            error, WSYNC_ERR_MISMATCH,
            "the tensors ended after %zu of the %zu that were listed, before %.300s" LIST_REMEDY,
            self->views_taken, given->described.count, given->views[self->views_taken].name);
    }
    return WSYNC_OK;
}

wsync_status tensor_input_await_ranks(tensor_input *self, wsync_error *error) {
    /* The other ranks may need a consumer to move on, which first needs all that this rank has. */
    TRY(chunk_loop_flush(self->loop, error));
    atomic_store(&self->awaits_ranks, true);
    wsync_status status = duplicates_compare(&self->duplicates, self->list, self->ranks, error);
    status = status == WSYNC_OK ? rank_update_end_adding(self->ranks, error) : status;
    atomic_store(&self->awaits_ranks, false);
    return status;
}

/* ---- Tensors that a file gives ---- */

static wsync_status pack_until(tensor_input *self, uint64_t end, wsync_error *error) {
    self->source.bytes = end;
    return chunk_loop_pack(self->loop, NULL, (slot_wait){0}, error);
}

static wsync_status read_entry(tensor_input *self, uint32_t entry, char *window, bool measures,
                               wsync_error *error) {
    tensor_list *list = self->list;
    uint32_t index = list->origins[entry].view;
    const manifest_entry *sent = &list->sent.entries[entry];
    uint64_t bytes = list->given.described.entries[index].bytes;
    uint64_t read_bits = wsync_dtype_bits(list->views[entry].dtype);
    uint64_t sent_bits = wsync_dtype_bits(sent->dtype);
    for (uint64_t at = 0; at < bytes && chunk_loop_has_readers(self->loop); at += WINDOW_BYTES) {
        uint64_t size = SMALLER(WINDOW_BYTES, bytes - at);
        TRY(self->file->read(self->file->context, index, at, window, size, error));
        /* Where the tensor would start, if all of it lay around the window. */
        list->views[entry].data =
            (void *)((uintptr_t)window - at); /* NOLINT(performance-no-int-to-ptr) */
        byte_range range = {sent->offset + at * sent_bits / read_bits,
                            sent->offset + (at + size) * sent_bits / read_bits};
        TRY(measures ? quantizer_measure_range(&self->quantizer, list, entry, range, error)
                     : WSYNC_OK);
        TRY(measures ? chunk_loop_poll(self->loop, error) : pack_until(self, range.end, error));
    }
    return WSYNC_OK;
}

/* A quantised tensor is read twice, since a row of its blocks may be far larger than the window. */
static wsync_status read_entries(tensor_input *self, char *window, wsync_error *error) {
    tensor_list *list = self->list;
    for (uint32_t entry = 0; entry < list->sent.count; entry++) {
        bool quantizes = tensor_list_quantizes(list, entry);
        list->views[entry].device = list->views[entry + quantizes].device = WSYNC_CPU;
        list->views[entry].strides = NULL;
        TRY(quantizes ? read_entry(self, entry, window, true, error) : WSYNC_OK);
        TRY(read_entry(self, entry, window, false, error));
        if (quantizes) {
            TRY(pack_until(self, payload_range_of(&list->sent.entries[++entry]).end, error));
        }
    }
    return chunk_loop_has_readers(self->loop) ? self->file->confirm(self->file->context, error)
                                              : WSYNC_OK;
}

/* ---- All three ways ---- */

wsync_status tensor_input_pack(tensor_input *self, wsync_error *error) {
    TRY(use_stream(self, error));
    if (self->list->has_data) {
        return chunk_loop_packs(self->loop)
                   ? quantizer_measure_list(&self->quantizer, self->list, error)
                   : WSYNC_OK;
    }
    if (self->file == NULL) {
        return pack_added(self, error);
    }
    char *window = aligned_alloc(256, WINDOW_BYTES);
    wsync_status status =
        window != NULL ? read_entries(self, window, error) : error_no_memory(error);
    free(window);
    return status;
}

wsync_status tensor_input_finish(tensor_input *self, wsync_error *error) {
    self->source.is_complete = true;
    return chunk_loop_pack(self->loop, self->stream, (slot_wait){0}, error);
}

void tensor_input_stop(tensor_input *self) {
    plan_runner_assume_drained(&self->caller);
    plan_runner_drain_after_failure(&self->quantizer.runner);
    plan_runner_drain_after_failure(&self->duplicates.runner);
    plan_runner_drain_after_failure(&self->backlog.runner);
    backlog_trim(&self->backlog);
}
