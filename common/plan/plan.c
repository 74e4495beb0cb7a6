#include "common/plan/plan.h"

#include <stdlib.h>

#include "common/tensor/dtype.h"
#include "common/tensor/view.h"

static copy_type type_of(wsync_dtype dtype, bool casts) {
    if (casts) {
        return plan_float_type(dtype);
    }
    unsigned bits = wsync_dtype_bits(dtype);
    return bits == 64   ? COPY_BITS64
           : bits == 32 ? COPY_BITS32
           : bits == 16 ? COPY_BITS16
                        : COPY_BITS8;
}

/* The whole entry as one box, with the sizes in bytes of its elements. */
typedef struct whole_box {
    copy_box box;
    const plan_copy *quantized; /* NULL for a plain copy */
    uint64_t source_size;
    uint64_t target_size;
    uint64_t payload_word_size;
    int64_t steps[COPY_MAX_DIMS]; /* in the payload */
    /* The indices that the target has, on the first `clipped` axes. */
    int clipped;
    int64_t lows[COPY_MAX_DIMS];
    int64_t highs[COPY_MAX_DIMS];
} whole_box;

static bool is_flat(const plan_side *side, region entry) {
    return (side->covers.ndim == 0 || regions_equal(side->covers, entry)) &&
           strides_are_row_major(entry.ndim, entry.shape, side->strides);
}

/* Fills `strides`, and gives the distance in elements from the side's first element to the entry's,
 * modulo 2^64. */
static uint64_t set_strides(int64_t *strides, const plan_side *side, region entry, int64_t scale) {
    region covered = side->covers.ndim > 0 ? side->covers : entry;
    uint64_t skipped = 0;
    int64_t row_major = scale;
    for (int axis = entry.ndim - 1; axis >= 0; axis--) {
        bool steps = side->strides != NULL && covered.shape[axis] > 1;
        strides[axis] = steps ? side->strides[axis] * scale : row_major;
        skipped += (uint64_t)(entry.offset[axis] - covered.offset[axis]) * (uint64_t)strides[axis];
        row_major *= covered.shape[axis];
    }
    return skipped;
}

static void set_axes(whole_box *whole, const plan_copy *copy, region entry, int64_t scale) {
    copy_box *box = &whole->box;
    plan_side all = {
        .covers = {entry.ndim, region_start, manifest_whole_shape(copy->tensors, copy->tensor)}};
    box->ndim = entry.ndim;
    memcpy(box->shape, entry.shape, (size_t)entry.ndim * sizeof(int64_t));
    box->source +=
        set_strides(box->source_strides, &copy->source, entry, scale) * whole->source_size;
    box->target +=
        set_strides(box->target_strides, &copy->target, entry, scale) * whole->target_size;
    box->position = set_strides(box->position_strides, &all, entry, scale);
    (void)set_strides(whole->steps, &(plan_side){0}, entry, scale);
    region covered = copy->target.covers;
    whole->clipped = covered.ndim;
    for (int axis = 0; axis < covered.ndim; axis++) {
        whole->lows[axis] = covered.offset[axis] - entry.offset[axis];
        whole->highs[axis] = whole->lows[axis] + covered.shape[axis];
    }
}

static void set_dims(whole_box *whole, const plan_copy *copy, bool as_bytes) {
    const manifest_entry *entry = &copy->tensors->entries[copy->tensor];
    region part = plan_copy_region(copy);
    copy_box *box = &whole->box;
    int64_t scale = as_bytes ? (int64_t)whole->payload_word_size : 1;
    if (as_bytes) {
        whole->source_size = whole->target_size = whole->payload_word_size = 1;
        box->source_type = box->target_type = COPY_BITS8;
    }
    bool flat = !entry->is_shard && whole->quantized == NULL && is_flat(&copy->source, part) &&
                is_flat(&copy->target, part);
    box->ndim = whole->clipped = 0;
    box->position = 0;
    if (!flat) {
        set_axes(whole, copy, part, scale);
    }
    if (flat || as_bytes) {
        int last = box->ndim++;
        box->shape[last] = flat ? (int64_t)(entry->bytes / whole->payload_word_size) : scale;
        box->source_strides[last] = box->target_strides[last] = box->position_strides[last] = 1;
        whole->steps[last] = 1;
    }
}

static wsync_status describe(whole_box *whole, const plan_copy *copy, wsync_error *error) {
    const manifest_entry *entry = &copy->tensors->entries[copy->tensor];
    whole->quantized = plan_quantizes(copy) ? copy : NULL;
    wsync_dtype target = whole->quantized != NULL ? entry->dtype : copy->target.dtype;
    bool casts = copy->source.dtype != target;
    whole->source_size = dtype_word_bytes(copy->source.dtype);
    whole->target_size = dtype_word_bytes(target);
    whole->payload_word_size = dtype_word_bytes(entry->dtype);
    copy_box *box = &whole->box;
    box->source = copy->source.address;
    box->target = copy->target.address;
    box->source_type = type_of(copy->source.dtype, casts);
    box->target_type = type_of(target, casts && whole->quantized == NULL);
    box->store = copy->store;
    box->shift = 0;
    box->source_digest = copy->source_digest;
    box->target_digest = copy->target_digest;
    /* A view into a file whose header is not padded can be misaligned. It is then copied as
     * bytes. */
    bool misaligned =
        box->source % whole->source_size != 0 || box->target % whole->target_size != 0;
    if (misaligned &&
        (casts || entry->ndim == COPY_MAX_DIMS || whole->payload_word_size != whole->source_size)) {
        return error_set(error, WSYNC_ERR_UNSUPPORTED,
                         "the address of tensor %s is not a multiple of its element's size",
                         manifest_name(copy->tensors, copy->tensor));
    }
    set_dims(whole, copy, misaligned);
    return WSYNC_OK;
}

/* Adds the largest box that starts at element `first` and holds at most `count`: some steps along
 * one axis, and all of every later one. Gives its size before clipping, or 0 if memory runs out. */
static uint64_t add_box(copy_table *table, const whole_box *whole, uint64_t first, uint64_t count) {
    copy_box box = whole->box;
    uint64_t taken = 0;
    bool is_empty = false;
    int64_t corner[COPY_MAX_DIMS];
    for (int axis = 0; axis < box.ndim; axis++) {
        int64_t low = 0;
        int64_t high = box.shape[axis];
        if (taken == 0) {
            uint64_t step = (uint64_t)whole->steps[axis];
            low = (int64_t)(first / step % (uint64_t)high);
            bool spans = first % step == 0 && count >= step;
            high = spans ? SMALLER(high, low + (int64_t)(count / step)) : low + 1;
            taken = spans ? (uint64_t)(high - low) * step : 0;
        }
        if (axis < whole->clipped) {
            low = LARGER(low, whole->lows[axis]);
            high = SMALLER(high, whole->highs[axis]);
        }
        is_empty = is_empty || low >= high;
        corner[axis] = low;
        box.shape[axis] = high - low;
        box.source += (uint64_t)low * (uint64_t)box.source_strides[axis] * whole->source_size;
        box.target += (uint64_t)low * (uint64_t)box.target_strides[axis] * whole->target_size;
        box.position += (uint64_t)low * (uint64_t)box.position_strides[axis];
    }
    bool added = is_empty ||
                 (whole->quantized != NULL ? plan_fp8_add_box(table, whole->quantized, &box, corner)
                                           : copy_table_add(table, &box));
    return added ? taken : 0;
}

/* `part` counts from the tensor's start. */
static bool add_boxes(copy_table *table, const whole_box *whole, byte_range part) {
    uint64_t end = part.end / whole->payload_word_size;
    for (uint64_t first = part.begin / whole->payload_word_size; first < end;) {
        uint64_t taken = add_box(table, whole, first, end - first);
        if (taken == 0) {
            return false;
        }
        first += taken;
    }
    return true;
}

static bool end_step(plan *self, bool on_gpu) {
    plan_step step = {on_gpu, self->open_range,
                      copy_table_cut(on_gpu ? &self->gpu_table : &self->host_table)};
    self->open_range = (byte_range){0, 0};
    if (step.batch.tiles == 0) {
        return true;
    }
    if (!array_reserve(&self->steps, &self->step_capacity, self->step_count + 1, sizeof(step))) {
        return false;
    }
    self->steps[self->step_count++] = step;
    return true;
}

/* A step that goes through the bounce buffer covers neighbouring tensors, so that they reach the
 * GPU in one copy. */
static bool add_bounced(plan *self, const whole_box *whole, uint64_t offset, byte_range part) {
    const uint64_t longest_gap = 256;
    while (part.begin < part.end) {
        byte_range *run = &self->open_range;
        byte_range slice = {part.begin, SMALLER(part.end, part.begin + PLAN_BOUNCE_BYTES)};
        if (run->begin == run->end || slice.begin < run->begin ||
            slice.begin > run->end + longest_gap || slice.end - run->begin > PLAN_BOUNCE_BYTES) {
            if (!end_step(self, false)) {
                return false;
            }
            *run = slice;
        }
        run->end = LARGER(run->end, slice.end);
        if (!add_boxes(&self->host_table, whole,
                       (byte_range){slice.begin - offset, slice.end - offset})) {
            return false;
        }
        part.begin = slice.end;
    }
    return true;
}

wsync_status plan_add(plan *self, const plan_copy *copy, byte_range range, wsync_error *error) {
    const manifest_entry *entry = &copy->tensors->entries[copy->tensor];
    byte_range part = byte_range_overlap(range, payload_range_of(entry));
    if (part.begin == part.end) {
        return WSYNC_OK;
    }
    whole_box whole;
    TRY(describe(&whole, copy, error));
    if (copy->offsets.count > 1 && entry->is_shard &&
        !plan_shifts_assign(&self->shifts, copy, whole.target_size, &whole.box)) {
        return error_no_memory(error);
    }
    if (copy->source.fp8.pass == FP8_FUSED &&
        !plan_fp8_fuse(&self->fused, &self->gpu_table, copy,
                       part.end - part.begin == entry->bytes)) {
        return error_no_memory(error);
    }
    bool on_host = copy->device == WSYNC_CPU;
    bool added =
        on_host && self->bounces
            ? add_bounced(self, &whole, entry->offset, part)
            : add_boxes(on_host ? &self->host_table : &self->gpu_table, &whole,
                        (byte_range){part.begin - entry->offset, part.end - entry->offset});
    return added ? WSYNC_OK : error_no_memory(error);
}

wsync_status plan_cut(plan *self, wsync_error *error) {
    /* The GPU's step comes last. A copy from the bounce buffer includes short gaps between host
     * tensors, so it could overwrite a small GPU tensor that lies in one. */
    if (!end_step(self, false) || !end_step(self, true) ||
        !array_reserve(&self->chunk_ends, &self->chunk_capacity, self->chunk_count + 1,
                       sizeof(*self->chunk_ends))) {
        return error_no_memory(error);
    }
    self->chunk_ends[self->chunk_count++] = self->step_count;
    return WSYNC_OK;
}

wsync_status plan_finish(plan *self, wsync_error *error) {
    return plan_shifts_write(&self->shifts, &self->host_table) &&
                   plan_shifts_write(&self->shifts, &self->gpu_table)
               ? WSYNC_OK
               : error_no_memory(error);
}

wsync_status plan_visit(const manifest *tensors, size_t *cursor, byte_range range,
                        plan_visitor visit, void *context, wsync_error *error) {
    for (; *cursor < tensors->count; ++*cursor) {
        const manifest_entry *entry = &tensors->entries[*cursor];
        if (entry->original != *cursor || entry->bytes == 0) {
            continue;
        }
        if (entry->offset >= range.end) {
            break;
        }
        for (uint32_t name = entry->original; name != NO_TENSOR;
             name = tensors->entries[name].next_tied) {
            TRY(visit(context, name, range, error));
        }
        if (entry->offset + entry->bytes > range.end) {
            break;
        }
    }
    return WSYNC_OK;
}

void plan_reset(plan *self, bool bounces) {
    copy_table_clear(&self->host_table);
    copy_table_clear(&self->gpu_table);
    self->bounces = bounces;
    self->step_count = 0;
    self->chunk_count = 0;
    self->fused.count = 0;
    plan_shifts_clear(&self->shifts);
    self->open_range = (byte_range){0, 0};
}

void plan_destroy(plan *self) {
    copy_table_destroy(&self->host_table);
    copy_table_destroy(&self->gpu_table);
    plan_shifts_destroy(&self->shifts);
    free(self->steps);
    free(self->chunk_ends);
    *self = (plan){0};
}
