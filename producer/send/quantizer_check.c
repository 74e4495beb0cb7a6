/* What the `fp8` setting needs of an update as a whole: that a block which shards cut has one
 * scale. That is the largest of those that its parts would have alone. */
#include <stdlib.h>

#include "common/memory/pinned.h"
#include "producer/producer.h"

static uint32_t first_cut(const source *listed) {
    const manifest *sent = &listed->sent;
    for (uint32_t i = 0; sent->has_shards && i < sent->count; i++) {
        if (source_quantizes(listed, i) &&
            blocks_are_cut(manifest_region(sent, i), manifest_whole_shape(sent, i))) {
            return i;
        }
    }
    return NO_TENSOR;
}

wsync_status quantizer_check_direct(const source *listed, wsync_error *error) {
    uint32_t cut = first_cut(listed);
    return cut == NO_TENSOR ? WSYNC_OK
                            : error_set(error, WSYNC_ERR_TRANSPORT,
                                        "the shard %s of %.200s cuts an FP8 block of 128 x 128",
                                        region_describe(manifest_region(&listed->sent, cut)).text,
                                        manifest_name(&listed->sent, cut));
}

static bool is_class_cut(const shard_map *holders, size_t index) {
    const shard_map_class *kind = &holders->classes[index];
    if (kind->dtype != WSYNC_FLOAT8_E4M3FN || kind->ndim < 2) {
        return false;
    }
    for (uint32_t rank = holders->catalogs[kind->catalog].first_rank; rank != NO_RANK;
         rank = holders->ranks[rank].next) {
        if (blocks_are_cut(shard_map_region(holders, rank, index), holders->dims + kind->shape)) {
            return true;
        }
    }
    return false;
}

/* `is_cut` has room for each class. Every rank comes to the same list. */
static wsync_status list_cut(manifest *cut, const shard_map *holders, const name_filter *quantized,
                             bool *is_cut, wsync_error *error) {
    for (size_t i = 0; i < holders->class_count; i++) {
        is_cut[i] = is_class_cut(holders, i);
    }
    for (size_t i = 0; i < holders->entry_count; i++) {
        wsync_view whole = manifest_view(&holders->tensors, holders->entries[i].tensor);
        span name = span_of_text(whole.name);
        if (is_cut[holders->entries[i].class_index] && manifest_find(cut, name) == NO_TENSOR &&
            name_filter_matches(quantized, whole.name)) {
            blocks all = blocks_of_shape(whole.ndim, whole.shape);
            TRY(manifest_add(cut, name, WSYNC_FLOAT32, all.ndim, all.shape, NO_TENSOR, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status survey(wsync_producer *self, wsync_error *error) {
    quantizer *own = &self->quantizer;
    const shard_map *holders = &self->rank_update.holders;
    uint64_t shard_map_id = self->update.shard_map.size > 0 ? self->rank_update.shard_map_id : 0;
    if (own->surveyed_shard_map == shard_map_id && shard_map_id != 0) {
        return WSYNC_OK;
    }
    own->surveyed_shard_map = 0;
    manifest_clear(&own->cut);
    if (shard_map_id == 0) {
        return WSYNC_OK;
    }
    bool *is_cut = calloc(holders->class_count + 1, sizeof(*is_cut));
    wsync_status status =
        is_cut != NULL ? list_cut(&own->cut, holders, &self->narrowing.quantized, is_cut, error)
                       : error_no_memory(error);
    free(is_cut);
    own->surveyed_shard_map = status == WSYNC_OK ? shard_map_id : 0;
    return status;
}

/* Raises both tables to the larger of the two. Scales are positive, and so ordered as their
 * bits. */
static void level(int32_t *own, const blocks *touched, int32_t *whole, const int64_t *shape) {
    int last = touched->ndim - 1;
    int64_t width = touched->shape[last];
    int64_t count = (int64_t)blocks_count(touched);
    for (int64_t done = 0; done < count; done += width) {
        int64_t start = 0;
        int64_t rest = done;
        int64_t stride = 1;
        for (int axis = last; axis >= 0; stride *= shape[axis--]) {
            start += (touched->offset[axis] + rest % touched->shape[axis]) * stride;
            rest /= touched->shape[axis];
        }
        for (int64_t i = 0; i < width; i++) {
            own[done + i] = whole[start + i] = LARGER(own[done + i], whole[start + i]);
        }
    }
}

static void level_all(quantizer *self, const source *listed) {
    const manifest *sent = &listed->sent;
    char *tables[] = {self->tables.memory[0], self->mirror};
    for (uint32_t i = 0; i < sent->count; i++) {
        uint32_t shared = source_quantizes(listed, i) && sent->entries[i].bytes > 0
                              ? manifest_find(&self->cut, span_of_text(manifest_name(sent, i)))
                              : NO_TENSOR;
        if (shared != NO_TENSOR) {
            blocks touched = blocks_touched(manifest_region(sent, i));
            char *own = tables[listed->views[i].device != WSYNC_CPU] + listed->table_offsets[i];
            level((int32_t *)own, &touched,
                  (int32_t *)(self->merged.data + self->cut.entries[shared].offset),
                  manifest_shape(&self->cut, shared));
        }
    }
}

/* Queues a copy between the GPU's table and its mirror. */
static wsync_status mirror_table(quantizer *self, uint64_t bytes, bool fetches,
                                 wsync_error *error) {
    if (bytes == 0) {
        return WSYNC_OK;
    }
    wsync_device gpu = self->plan_runner.gpu;
    if (self->mirror == NULL) {
        void *memory = NULL;
        TRY(pinned_allocate(gpu, self->room[1], &memory, error));
        self->mirror = memory;
    }
    char *table = self->tables.memory[1];
    plan_runner_follow_caller(&self->plan_runner);
    return device_ops_of(gpu)->copy(gpu, fetches ? self->mirror : table,
                                    fetches ? table : self->mirror, bytes, self->plan_runner.stream,
                                    error);
}

static wsync_status agree_on_scales(wsync_producer *self, wsync_error *error) {
    quantizer *own = &self->quantizer;
    const source *listed = self->update.listed;
    uint64_t bytes = own->cut.payload_bytes;
    if (!array_reserve(&own->merged.data, &own->merged.capacity, bytes, 1)) {
        return error_no_memory(error);
    }
    memset(own->merged.data, 0, bytes);
    /* A rank whose own blocks are whole only keeps the others company. */
    bool shares_blocks = first_cut(listed) != NO_TENSOR;
    if (shares_blocks) {
        TRY(quantizer_measure_listed(self, error));
        TRY(mirror_table(own, listed->table_bytes[1], true, error));
        TRY(plan_runner_drain(&own->plan_runner, error));
        level_all(own, listed);
    }
    TRY(rank_group_take_largest(self->rank_group, (int32_t *)own->merged.data,
                                bytes / sizeof(int32_t), error));
    if (!shares_blocks) {
        return WSYNC_OK;
    }
    level_all(own, listed);
    return mirror_table(own, listed->table_bytes[1], false, error);
}

wsync_status quantizer_prepare(wsync_producer *self, wsync_error *error) {
    self->quantizer.is_measured = false;
    if (self->narrowing.quantized.patterns.count == 0) {
        return WSYNC_OK;
    }
    TRY(survey(self, error));
    return self->quantizer.cut.count > 0 ? agree_on_scales(self, error) : WSYNC_OK;
}
