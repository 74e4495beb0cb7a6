#include "producer/send/tensor_list.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/protocol/message.h"
#include "common/shard/overlaps.h"
#include "common/tensor/view.h"

uint64_t tensor_list_new_id(void) {
    static _Atomic uint64_t last;
    return ++last;
}

static wsync_status add_entry(tensor_list *self, const wsync_view *view, wsync_dtype dtype,
                              uint32_t original, uint32_t index, wsync_error *error) {
    size_t entry = self->sent.count;
    if (!array_reserve(&self->views, &self->view_capacity, entry + 1, sizeof(*view)) ||
        !array_reserve(&self->origins, &self->origin_capacity, entry + 1, sizeof(entry_origin))) {
        return error_no_memory(error);
    }
    wsync_view sent = self->views[entry] = *view;
    sent.dtype = dtype;
    self->origins[entry] = (entry_origin){.view = index};
    TRY(manifest_add_view(&self->sent, span_of_text(view->name), &sent, original, error));
    return self->given.described.has_shards
               ? WSYNC_OK
               : message_encode_entry(&self->sent, entry, &self->encoded, error);
}

/* After the entry of the weights. Tied weights have tied scales. */
static wsync_status add_scales(tensor_list *self, const wsync_view *weights, uint32_t original,
                               uint32_t index, wsync_error *error) {
    size_t entry = self->sent.count - 1;
    blocks touched = blocks_touched(region_of_view(weights));
    self->origins[entry].scales_offset =
        original != NO_TENSOR ? self->origins[original].scales_offset : self->scale_bytes;
    self->scale_bytes += original != NO_TENSOR ? 0 : blocks_count(&touched) * sizeof(float);
    self->has_scales[weights->device != WSYNC_CPU] |= blocks_count(&touched) > 0;

    char name[WSYNC_MAX_NAME_BYTES + sizeof(SCALES_SUFFIX)];
    (void)snprintf(name, sizeof(name), "%s" SCALES_SUFFIX, weights->name);
    if (manifest_find(&self->given.described, span_of_text(name)) != NO_TENSOR) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "%.300s cannot be quantised, because there already is a tensor %.300s",
                         weights->name, name);
    }
    blocks owned = blocks_owned(region_of_view(weights));
    blocks all = blocks_of_shape(weights->ndim, view_whole_shape(weights));
    wsync_view scales = {.name = name,
                         .ndim = weights->ndim,
                         .shape = owned.shape,
                         .global_shape = all.shape,
                         .offset = owned.offset};
    bool is_tied = original != NO_TENSOR && blocks_count(&owned) > 0;
    TRY(add_entry(self, &scales, WSYNC_FLOAT32, is_tied ? original + 1 : NO_TENSOR, index, error));
    self->views[entry + 1] = (wsync_view){.dtype = WSYNC_FLOAT32, .device = weights->device};
    return WSYNC_OK;
}

/* `firsts` is for the names that share the view's memory: one more than the first entry that sends
 * it as floats, and than the first that sends it as FP8, or 0. */
static wsync_status add_view(tensor_list *self, const wsync_view *view, uint32_t index,
                             const dtype_rules *rules, uint32_t firsts[2], wsync_error *error) {
    wsync_dtype dtype = 0;
    TRY(dtype_rules_apply(rules, view, &dtype, error));
    bool quantizes = blocks_are_made(view->dtype, dtype);
    uint32_t *first = &firsts[quantizes];
    bool is_tied = *first != 0 && self->sent.entries[*first - 1].dtype == dtype;
    uint32_t original = is_tied ? *first - 1 : NO_TENSOR;
    *first = *first != 0 ? *first : (uint32_t)self->sent.count + 1;
    TRY(add_entry(self, view, dtype, original, index, error));
    return quantizes ? add_scales(self, view, original, index, error) : WSYNC_OK;
}

static wsync_status add_given(tensor_list *self, const dtype_rules *rules, wsync_error *error) {
    const manifest *given = &self->given.described;
    uint32_t(*firsts)[2] = calloc(given->count + 1, sizeof(*firsts));
    wsync_status status = firsts != NULL ? WSYNC_OK : error_no_memory(error);
    for (uint32_t i = 0; status == WSYNC_OK && i < given->count; i++) {
        status = add_view(self, &self->given.views[i], i, rules, firsts[given->entries[i].original],
                          error);
    }
    free(firsts);
    return status;
}

wsync_status tensor_list_create(tensor_list *self, const wsync_view *views, size_t count,
                                bool needs_data, const dtype_rules *rules, wsync_error *error) {
    TRY(view_list_create(&self->given, views, count, needs_data, error));
    self->id = self->manifest_id = tensor_list_new_id();
    self->has_data = needs_data;
    self->has_host_tensors = view_list_first_on_host(&self->given) != NO_TENSOR;
    overlaps shared = {0};
    wsync_status status = needs_data ? overlaps_find(&shared, &self->given, error) : WSYNC_OK;
    self->is_disjoint = needs_data && shared.is_shared == NULL;
    overlaps_destroy(&shared);
    status = status == WSYNC_OK ? add_given(self, rules, error) : status;
    if (status != WSYNC_OK) {
        tensor_list_destroy(self);
    }
    return status;
}

void tensor_list_destroy(tensor_list *self) {
    view_list_destroy(&self->given);
    manifest_destroy(&self->sent);
    free(self->views);
    free(self->origins);
    blob_destroy(&self->encoded);
    *self = (tensor_list){0};
}

static wsync_status refuse_unlisted(size_t index, const wsync_view *view, const wsync_view *listed,
                                    wsync_error *error) {
    if (!view_is_shard(view) && !view_is_shard(listed)) {
        return error_set(
            error, WSYNC_ERR_MISMATCH,
            "tensor %zu is %.300s as %s, but the list has %.300s as %s there" LIST_REMEDY, index,
            view->name, view_describe(view).text, listed->name, view_describe(listed).text);
    }
    return error_set(
        error, WSYNC_ERR_MISMATCH,
        "tensor %zu is %s of %.300s as %s, but the list has %s of %.300s as %s there" LIST_REMEDY,
        index, region_describe(region_of_view(view)).text, view->name,
        view_describe_whole(view).text, region_describe(region_of_view(listed)).text, listed->name,
        view_describe_whole(listed).text);
}

wsync_status tensor_list_fill(tensor_list *self, size_t index, uint32_t entry,
                              const wsync_view *view, wsync_error *error) {
    if (index == self->given.described.count) {
        return error_set(
            error, WSYNC_ERR_MISMATCH,
            "%.300s came after the last of the %zu tensors that were listed" LIST_REMEDY,
            view->name, index);
    }
    wsync_view *listed = &self->views[entry];
    if (strcmp(view->name, listed->name) != 0 || view->dtype != listed->dtype ||
        !regions_equal(region_of_view(view), region_of_view(listed)) ||
        !shapes_equal(view->ndim, view_whole_shape(view), view->ndim, view_whole_shape(listed))) {
        return refuse_unlisted(index, view, listed, error);
    }
    listed->data = view->data;
    listed->strides = view->strides;
    listed->device = listed[tensor_list_quantizes(self, entry)].device = view->device;
    return WSYNC_OK;
}

wsync_status tensor_list_append(tensor_list *self, const wsync_view *view, const dtype_rules *rules,
                                wsync_error *error) {
    if (view_is_shard(view)) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "tensor %.300s is a shard, and shards are planned from a list of all "
                         "tensors; start the update with wsync_producer_begin_listed",
                         view->name);
    }
    self->scale_bytes = 0;
    return add_view(self, view, 0, rules, (uint32_t[2]){0}, error);
}

void tensor_list_clear(tensor_list *self) {
    manifest_clear(&self->sent);
    self->encoded.size = 0;
}

plan_side tensor_list_side(const tensor_list *self, size_t entry, const scale_tables *tables,
                           blocks *touched) {
    const wsync_view *view = &self->views[entry];
    uint64_t table = tables->address[view->device != WSYNC_CPU];
    if (entry > 0 && tensor_list_quantizes(self, entry - 1)) {
        *touched = blocks_touched(manifest_region(&self->sent, entry - 1));
        return (plan_side){.address = table + self->origins[entry - 1].scales_offset,
                           .dtype = WSYNC_FLOAT32,
                           .covers = blocks_region(touched)};
    }
    plan_side side = plan_side_of_view(view);
    if (tensor_list_quantizes(self, entry)) {
        side.fp8 =
            (plan_fp8){.scales = table + self->origins[entry].scales_offset, .pass = FP8_ENCODE};
    }
    return side;
}
