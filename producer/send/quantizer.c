#include "producer/send/quantizer.h"

#include <stdlib.h>

/* Tables grow by this much, so that tensors which nobody has listed seldom outgrow them. */
#define TABLE_STEP (UINT64_C(1) << 20)

void quantizer_release(quantizer *self) {
    block_free(&self->memory[0]);
    block_free(&self->memory[1]);
    block_free(&self->mirror);
    kept_plan_destroy(&self->plan);
    plan_runner_release(&self->runner);
    manifest_destroy(&self->cut);
    blob_destroy(&self->merged);
    *self = (quantizer){.runner = self->runner};
}

/* ---- Measuring ---- */

/* Where the entry's scales lie in their table. */
static byte_range scales_of(const tensor_list *list, uint32_t entry) {
    blocks touched = blocks_touched(manifest_region(&list->sent, entry));
    uint64_t begin = list->origins[entry].scales_offset;
    return (byte_range){begin, begin + blocks_count(&touched) * sizeof(float)};
}

static wsync_status clear_scales(quantizer *self, const tensor_list *list, bool on_gpu,
                                 byte_range range, wsync_error *error) {
    wsync_device device = on_gpu ? self->runner.gpu : WSYNC_CPU;
    memory_block *table = &self->memory[on_gpu];
    if (table->size < list->scale_bytes) {
        /* Packers may still be reading the old table. */
        TRY(plan_runner_drain(&self->runner, error));
        self->plan.is_built = false;
        block_free(table);
        block_free(&self->mirror);
        TRY(block_allocate(table, device, round_up(list->scale_bytes, TABLE_STEP), error));
        self->tables.address[on_gpu] = (uintptr_t)table->data;
    }
    if (on_gpu) {
        plan_runner_follow_caller(&self->runner);
    }
    return device_ops_of(device)->zero(device, table->data + range.begin, range.end - range.begin,
                                       self->runner.stream, error);
}

typedef struct planning {
    const tensor_list *list;
    const scale_tables *tables;
    plan *into;
} planning;

static wsync_status plan_entry(void *context, uint32_t entry, byte_range range,
                               wsync_error *error) {
    const planning *job = context;
    const manifest *sent = &job->list->sent;
    if (sent->entries[entry].original != entry || !tensor_list_quantizes(job->list, entry)) {
        return WSYNC_OK;
    }
    blocks touched;
    plan_copy copy = {.tensors = sent,
                      .tensor = entry,
                      .device = job->list->views[entry].device,
                      .source = tensor_list_side(job->list, entry, job->tables, &touched),
                      .target = plan_side_of_payload(&sent->entries[entry]),
                      .source_digest = COPY_NO_DIGEST,
                      .target_digest = COPY_NO_DIGEST};
    copy.source.fp8.pass = FP8_MEASURE;
    return plan_add(job->into, &copy, range, error);
}

wsync_status quantizer_measure_list(quantizer *self, const tensor_list *list, wsync_error *error) {
    if (self->is_measured || list->scale_bytes == 0) {
        return WSYNC_OK;
    }
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        TRY(list->has_scales[on_gpu]
                ? clear_scales(self, list, on_gpu, (byte_range){0, list->scale_bytes}, error)
                : WSYNC_OK);
    }
    if (!self->plan.is_built || self->planned_list != list->id) {
        self->planned_list = list->id;
        TRY(plan_runner_keep(&self->runner, &self->plan, NULL, &list->sent, plan_entry,
                             &(planning){list, &self->tables, &self->plan.plan}, error));
    }
    self->is_measured = true;
    device_trace_begin("weightsync measure");
    wsync_status status = plan_runner_replay(&self->runner, &self->plan, NULL, 0, error);
    device_trace_end();
    return status;
}

wsync_status quantizer_measure_range(quantizer *self, const tensor_list *list, uint32_t entry,
                                     byte_range range, wsync_error *error) {
    if (range.begin == list->sent.entries[entry].offset) {
        TRY(clear_scales(self, list, list->views[entry].device != WSYNC_CPU, scales_of(list, entry),
                         error));
    }
    planning job = {list, &self->tables, plan_runner_start_once(&self->runner, NULL)};
    TRY(plan_entry(&job, entry, range, error));
    return plan_runner_run_once(&self->runner, NULL, 0, error);
}

/* ---- Finding the blocks that shards cut ---- */

/* Of entries `first` to `end`, the first that has only a part of some block, or NO_TENSOR. */
static uint32_t first_cutting(const tensor_list *list, uint32_t first, size_t end) {
    const manifest *sent = &list->sent;
    for (uint32_t i = first; sent->has_shards && i < end; i++) {
        if (tensor_list_quantizes(list, i) &&
            blocks_are_cut(manifest_region(sent, i), manifest_whole_shape(sent, i))) {
            return i;
        }
    }
    return NO_TENSOR;
}

wsync_status quantizer_check_mappable(const tensor_list *list, wsync_error *error) {
    uint32_t cut = first_cutting(list, 0, list->sent.count);
    return cut == NO_TENSOR ? WSYNC_OK
                            : error_set(error, WSYNC_ERR_TRANSPORT,
                                        "the shard %s of %.200s cuts an FP8 block of 128 x 128",
                                        region_describe(manifest_region(&list->sent, cut)).text,
                                        manifest_name(&list->sent, cut));
}

static bool is_class_cut(const shard_map *map, size_t index) {
    const shard_map_class *kind = &map->classes[index];
    if (kind->dtype != WSYNC_FLOAT8_E4M3FN || kind->ndim < 2) {
        return false;
    }
    for (uint32_t rank = map->name_lists[kind->name_list].first_rank; rank != NO_RANK;
         rank = map->ranks[rank].next) {
        if (blocks_are_cut(shard_map_region(map, rank, index), map->dims + kind->shape)) {
            return true;
        }
    }
    return false;
}

/* `is_cut` has room for each class. Every rank comes to the same list. */
static wsync_status list_cut(manifest *cut, const shard_map *map, const name_filter *quantized,
                             bool *is_cut, wsync_error *error) {
    for (size_t i = 0; i < map->class_count; i++) {
        is_cut[i] = is_class_cut(map, i);
    }
    for (size_t i = 0; i < map->entry_count; i++) {
        wsync_view whole = manifest_view(&map->tensors, map->entries[i].tensor);
        span name = span_of_text(whole.name);
        if (is_cut[map->entries[i].class_index] && manifest_find(cut, name) == NO_TENSOR &&
            name_filter_matches(quantized, whole.name)) {
            blocks all = blocks_of_shape(whole.ndim, whole.shape);
            TRY(manifest_add(cut, name, WSYNC_FLOAT32, all.ndim, all.shape, NO_TENSOR, error));
        }
    }
    return WSYNC_OK;
}

static wsync_status find_cut(quantizer *self, const rank_update *ranks, const dtype_rules *rules,
                             wsync_error *error) {
    bool may_cut = rules->quantized.patterns.count > 0 && ranks->encoded_map.size > 0;
    if (may_cut && self->map_id == ranks->map_id) {
        return WSYNC_OK;
    }
    self->map_id = 0;
    manifest_clear(&self->cut);
    if (!may_cut) {
        return WSYNC_OK;
    }
    bool *is_cut = calloc(ranks->map.class_count + 1, sizeof(*is_cut));
    wsync_status status = is_cut != NULL
                              ? list_cut(&self->cut, &ranks->map, &rules->quantized, is_cut, error)
                              : error_no_memory(error);
    free(is_cut);
    TRY(status);
    if (!array_reserve(&self->merged.data, &self->merged.capacity, self->cut.payload_bytes, 1)) {
        return error_no_memory(error);
    }
    self->map_id = ranks->map_id;
    return WSYNC_OK;
}

uint32_t quantizer_find_cut(const quantizer *self, const tensor_list *list, uint32_t entry) {
    return self->cut.count > 0 && tensor_list_quantizes(list, entry)
               ? manifest_find(&self->cut, manifest_name_span(&list->sent, entry))
               : NO_TENSOR;
}

/* Ranks that add their tensors agree on each cut one as it comes. A rank that did so at another
 * point of its iterator could wait for one that is in a collective call of the caller's. */
static wsync_status check_order(const quantizer *self, const tensor_list *list,
                                wsync_error *error) {
    uint32_t next = 0;
    uint32_t wrong = NO_TENSOR;
    for (uint32_t i = 0; i < list->sent.count && wrong == NO_TENSOR; i++) {
        uint32_t index = quantizer_find_cut(self, list, i);
        bool repeats = i >= 2 && quantizer_find_cut(self, list, i - 2) == index;
        if (index != NO_TENSOR && !repeats && index != next++) {
            wrong = SMALLER(index, next - 1);
        }
    }
    wrong = wrong == NO_TENSOR && next < self->cut.count ? next : wrong;
    return wrong == NO_TENSOR
               ? WSYNC_OK
               : error_set(
                     error, WSYNC_ERR_UNSUPPORTED,
                     "shards cut the FP8 blocks of %.300s, so the ranks must find its scales "
                     "together as it comes; list such tensors on every rank in the same order, "
                     "each with its shards in a row, or with an empty shard if the rank has none",
                     manifest_name(&self->cut, wrong));
}

/* ---- Agreeing on their scales ---- */

/* Raises each scale of a shard, and that of the same block of the whole tensor, to the larger of
 * the two. Scales are positive floats, which are ordered as their bits are. */
static void merge_scales(int32_t *own, const blocks *touched, int32_t *whole,
                         const int64_t *shape) {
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

static void merge_entries(quantizer *self, const tensor_list *list, uint32_t first, uint32_t end) {
    char *tables[] = {self->memory[0].data, self->mirror.data};
    for (uint32_t i = first; i < end; i++) {
        uint32_t index =
            list->sent.entries[i].bytes > 0 ? quantizer_find_cut(self, list, i) : NO_TENSOR;
        if (index != NO_TENSOR) {
            blocks touched = blocks_touched(manifest_region(&list->sent, i));
            char *own = tables[list->views[i].device != WSYNC_CPU] + list->origins[i].scales_offset;
            merge_scales((int32_t *)own, &touched,
                         (int32_t *)(self->merged.data + self->cut.entries[index].offset),
                         manifest_shape(&self->cut, index));
        }
    }
}

/* Queues a copy, to or from the mirror, of the scales that these entries have in the GPU's table.
 */
static wsync_status mirror_scales(quantizer *self, const tensor_list *list, uint32_t first,
                                  uint32_t end, bool fetches, wsync_error *error) {
    byte_range all = {UINT64_MAX, 0};
    for (uint32_t i = first; i < end; i++) {
        if (list->views[i].device != WSYNC_CPU && list->sent.entries[i].bytes > 0 &&
            tensor_list_quantizes(list, i)) {
            byte_range own = scales_of(list, i);
            all = (byte_range){SMALLER(all.begin, own.begin), LARGER(all.end, own.end)};
        }
    }
    if (all.end == 0) {
        return WSYNC_OK;
    }
    wsync_device gpu = self->runner.gpu;
    TRY(block_allocate_pinned(&self->mirror, gpu, self->memory[1].size, error));
    char *table = self->memory[1].data + all.begin;
    char *mirror = self->mirror.data + all.begin;
    plan_runner_follow_caller(&self->runner);
    return device_ops_of(gpu)->copy(gpu, fetches ? mirror : table, fetches ? table : mirror,
                                    all.end - all.begin, self->runner.stream, error);
}

wsync_status quantizer_agree(quantizer *self, const tensor_list *list, uint32_t first, uint32_t end,
                             rank_update *ranks, wsync_error *error) {
    byte_range range =
        list->has_data
            ? (byte_range){0, self->cut.payload_bytes}
            : payload_range_of(&self->cut.entries[quantizer_find_cut(self, list, first)]);
    int32_t *merged = memset(self->merged.data + range.begin, 0, range.end - range.begin);
    /* A rank whose own blocks are whole has nothing to give or learn, but must join the call. */
    bool shares_blocks = first_cutting(list, first, end) != NO_TENSOR;
    if (shares_blocks) {
        TRY(list->has_data ? quantizer_measure_list(self, list, error) : WSYNC_OK);
        TRY(mirror_scales(self, list, first, end, true, error));
        TRY(plan_runner_drain(&self->runner, error));
        merge_entries(self, list, first, end);
    }
    TRY(rank_group_take_largest(&ranks->group, merged, (range.end - range.begin) / sizeof(*merged),
                                error));
    if (!shares_blocks) {
        return WSYNC_OK;
    }
    merge_entries(self, list, first, end);
    return mirror_scales(self, list, first, end, false, error);
}

wsync_status quantizer_prepare(quantizer *self, const tensor_list *list, rank_update *ranks,
                               const dtype_rules *rules, wsync_error *error) {
    self->is_measured = false;
    TRY(find_cut(self, ranks, rules, error));
    if (self->cut.count == 0) {
        return WSYNC_OK;
    }
    return list->has_data ? quantizer_agree(self, list, 0, (uint32_t)list->sent.count, ranks, error)
                          : check_order(self, list, error);
}
