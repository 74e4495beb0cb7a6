#include "producer/source.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/protocol/message.h"
#include "common/shard/overlaps.h"
#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

wsync_status narrowing_apply(const narrowing *self, const wsync_view *view, wsync_dtype *dtype,
                             wsync_error *error) {
    if (self->quantized.patterns.count == 0 || !name_filter_matches(&self->quantized, view->name)) {
        bool converts = self->dtype != 0 && dtype_is_castable(view->dtype) &&
                        !name_filter_matches(&self->spared, view->name);
        *dtype = converts ? self->dtype : view->dtype;
        return WSYNC_OK;
    }
    *dtype = WSYNC_FLOAT8_E4M3FN;
    return dtype_is_castable(view->dtype) && view->ndim >= 2
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_INVALID,
                           "an fp8 pattern matches %.300s, which is %s; only float32, bfloat16 and "
                           "float16 of at least two dimensions can be quantised",
                           view->name, view_describe_whole(view).text);
}

void scales_view_init(scales_view *self, const wsync_view *weights) {
    self->owned = blocks_owned(region_of_view(weights));
    self->all = blocks_of_shape(weights->ndim, view_whole_shape(weights));
    (void)snprintf(self->name, sizeof(self->name), "%s" SCALES_SUFFIX, weights->name);
    self->view = (wsync_view){.struct_size = sizeof(wsync_view),
                              .name = self->name,
                              .dtype = WSYNC_FLOAT32,
                              .device = weights->device,
                              .ndim = weights->ndim,
                              .shape = self->owned.shape,
                              .global_shape = self->all.shape,
                              .offset = self->owned.offset};
}

static wsync_status add_entry(source *self, const wsync_view *view, wsync_dtype dtype,
                              uint32_t holder, wsync_error *error) {
    size_t entry = self->sent.count;
    wsync_view sent = *view;
    sent.dtype = dtype;
    TRY(manifest_add_view(&self->sent, span_of_text(view->name), &sent, holder, error));
    self->views[entry] = *view;
    return self->list.described.has_shards
               ? WSYNC_OK
               : message_encode_entry(&self->sent, entry, &self->encoded, error);
}

/* After the entry of the weights. Tied weights have tied scales. */
static wsync_status add_scales(source *self, const wsync_view *weights, uint32_t holder,
                               wsync_error *error) {
    size_t entry = self->sent.count - 1;
    uint64_t *used = &self->table_bytes[weights->device != WSYNC_CPU];
    blocks touched = blocks_touched(region_of_view(weights));
    self->table_offsets[entry] = holder != NO_TENSOR ? self->table_offsets[holder] : *used;
    *used += holder != NO_TENSOR ? 0 : blocks_count(&touched) * sizeof(float);
    scales_view scales;
    scales_view_init(&scales, weights);
    if (manifest_find(&self->list.described, span_of_text(scales.name)) != NO_TENSOR) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "%.300s cannot be quantised, because there already is a tensor %.300s",
                         weights->name, scales.name);
    }
    bool is_tied = holder != NO_TENSOR && blocks_count(&scales.owned) > 0;
    TRY(add_entry(self, &scales.view, WSYNC_FLOAT32, is_tied ? holder + 1 : NO_TENSOR, error));
    self->views[entry + 1] = (wsync_view){.dtype = WSYNC_FLOAT32, .device = weights->device};
    return WSYNC_OK;
}

/* `entries` has two places for each view: where the elements of that holder are in `sent` as floats
 * and as FP8, plus 1. */
static wsync_status describe_views(source *self, const narrowing *rule, uint32_t *entries,
                                   wsync_error *error) {
    for (uint32_t i = 0; i < self->list.described.count; i++) {
        const wsync_view *view = &self->list.views[i];
        wsync_dtype dtype = 0;
        TRY(narrowing_apply(rule, view, &dtype, error));
        bool quantizes = blocks_are_made(view->dtype, dtype);
        uint32_t *first = &entries[2 * (size_t)self->list.described.entries[i].holder + quantizes];
        bool is_tied = *first != 0 && self->sent.entries[*first - 1].dtype == dtype;
        uint32_t holder = is_tied ? *first - 1 : NO_TENSOR;
        *first = *first != 0 ? *first : (uint32_t)self->sent.count + 1;
        TRY(add_entry(self, view, dtype, holder, error));
        if (quantizes) {
            TRY(add_scales(self, view, holder, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status describe(source *self, const narrowing *rule, wsync_error *error) {
    size_t count = self->list.described.count + 1;
    size_t room = rule->quantized.patterns.count > 0 ? 2 * count : count;
    uint32_t *entries = calloc(2 * count, sizeof(*entries));
    self->views = calloc(room, sizeof(*self->views));
    self->table_offsets = calloc(room, sizeof(*self->table_offsets));
    self->tables = rule->tables;
    wsync_status status = entries != NULL && self->views != NULL && self->table_offsets != NULL
                              ? describe_views(self, rule, entries, error)
                              : error_no_memory(error);
    free(entries);
    return status;
}

wsync_status source_create(source *self, const wsync_view *views, size_t count, bool needs_data,
                           const narrowing *rule, wsync_error *error) {
    TRY(view_list_create(&self->list, views, count, needs_data, error));
    self->has_data = needs_data;
    self->has_host_tensors = view_list_first_on_host(&self->list) != NO_TENSOR;
    overlaps shared = {0};
    wsync_status status = needs_data ? overlaps_find(&shared, &self->list, error) : WSYNC_OK;
    self->is_disjoint = needs_data && shared.is_shared == NULL;
    overlaps_destroy(&shared);
    status = status == WSYNC_OK ? describe(self, rule, error) : status;
    if (status != WSYNC_OK) {
        source_destroy(self);
    }
    return status;
}

void source_destroy(source *self) {
    view_list_destroy(&self->list);
    manifest_destroy(&self->sent);
    free(self->views);
    free(self->table_offsets);
    blob_destroy(&self->encoded);
    *self = (source){0};
}

plan_side source_side(const source *self, size_t entry, blocks *touched) {
    const wsync_view *view = &self->views[entry];
    if (entry > 0 && source_quantizes(self, entry - 1)) {
        *touched = blocks_touched(manifest_region(&self->sent, entry - 1));
        return (plan_side){.address = scale_tables_address(self->tables, view->device) +
                                      self->table_offsets[entry - 1],
                           .dtype = WSYNC_FLOAT32,
                           .covers = blocks_region(touched)};
    }
    plan_side side = plan_side_of_view(view);
    if (source_quantizes(self, entry)) {
        side.fp8.scales =
            scale_tables_address(self->tables, view->device) + self->table_offsets[entry];
        side.fp8.pass = FP8_ENCODE;
    }
    return side;
}
