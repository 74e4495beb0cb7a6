/* Turns FP8 boxes into records. Leading dimensions that lie at even steps become one stack, so that
 * stacked experts are one record. */
#include "kernels/fp8.h"
#include "kernels/fp8_records.h"

_Static_assert(sizeof(fp8_record) % sizeof(copy_record) == 0, "the next batch stays aligned");

/* One of the dimensions before the last two. */
typedef struct stack {
    copy_place step;
    uint64_t scale_step;
    uint64_t extent;
} stack;

static bool stores(const fp8_box *box) {
    return box->pass != FP8_MEASURE && box->values.store;
}

static bool digests(const fp8_box *box) {
    return box->pass != FP8_MEASURE && box->values.target_digest != COPY_NO_DIGEST;
}

static bool has_work(const fp8_box *box) {
    for (int dim = 0; dim < box->values.ndim; dim++) {
        if (box->values.shape[dim] <= 0) {
            return false;
        }
    }
    return box->pass != FP8_ENCODE || stores(box) || digests(box);
}

/* Steps that nothing uses are zero, so that they never prevent a merge. */
static copy_place step_of(const fp8_box *box, int dim) {
    const copy_box *values = &box->values;
    return (copy_place){(uint64_t)values->source_strides[dim] * copy_type_size(values->source_type),
                        stores(box) ? (uint64_t)values->target_strides[dim] : 0,
                        digests(box) ? (uint64_t)values->position_strides[dim] : 0};
}

static fp8_side side_of(const fp8_box *box, int dim) {
    int64_t first = box->corner[dim] % FP8_BLOCK;
    int64_t end = first + box->values.shape[dim];
    int64_t tiles = fp8_blocks(end);
    int64_t before_last = (tiles - 1) * FP8_BLOCK;
    int64_t read_end =
        box->pass == FP8_FUSED ? box->tensor_shape[dim] - box->corner[dim] + first : end;
    return (fp8_side){.step = step_of(box, dim),
                      .tiles = (uint64_t)tiles,
                      .first = (uint8_t)first,
                      .end = (uint8_t)(end - before_last),
                      .read_end = (uint8_t)copy_min((uint64_t)(read_end - before_last), FP8_BLOCK)};
}

/* Fills in the record, except for its stack of matrices. */
static fp8_record record_of(const fp8_box *box) {
    const copy_box *values = &box->values;
    int across = values->ndim - 1;
    fp8_record record = {
        .origin = {values->source, stores(box) ? values->target : 0, values->position},
        .rows = side_of(box, across - 1),
        .columns = side_of(box, across),
        .scale_row_step = (uint64_t)fp8_blocks(box->tensor_shape[across]) * sizeof(float),
        .digest = digests(box) ? values->target_digest : COPY_NO_DIGEST,
        .source_type = (uint8_t)values->source_type,
        .pass = (uint8_t)box->pass,
        .store = stores(box)};
    record.origin = copy_advance(record.origin, record.rows.step, -(uint64_t)record.rows.first);
    record.origin =
        copy_advance(record.origin, record.columns.step, -(uint64_t)record.columns.first);
    record.scale = box->scales +
                   (uint64_t)(box->corner[across - 1] / FP8_BLOCK) * record.scale_row_step +
                   (uint64_t)(box->corner[across] / FP8_BLOCK) * sizeof(float);
    return record;
}

static bool continues(const stack *inner, const stack *outer) {
    copy_place span = copy_advance((copy_place){0}, inner->step, inner->extent);
    return memcmp(&span, &outer->step, sizeof span) == 0 &&
           inner->scale_step * inner->extent == outer->scale_step;
}

/* Lists the stacks from the innermost, at least one, and moves the record's scale to the first
 * matrix. */
static int list_stacks(const fp8_box *box, fp8_record *record, stack *stacks) {
    int down = box->values.ndim - 2;
    uint64_t scale_step = (uint64_t)fp8_blocks(box->tensor_shape[down]) * record->scale_row_step;
    int count = 0;
    stacks[0] = (stack){.extent = 1};
    for (int dim = down - 1; dim >= 0; scale_step *= (uint64_t)box->tensor_shape[dim--]) {
        stack next = {step_of(box, dim), scale_step, (uint64_t)box->values.shape[dim]};
        record->scale += (uint64_t)box->corner[dim] * scale_step;
        if (count > 0 && continues(&stacks[count - 1], &next)) {
            stacks[count - 1].extent *= next.extent;
        } else if (next.extent > 1) {
            stacks[count++] = next;
        }
    }
    return count > 0 ? count : 1;
}

bool fp8_table_add(copy_table *table, const fp8_box *box) {
    if (!has_work(box)) {
        return true;
    }
    fp8_record first = record_of(box);
    stack stacks[COPY_MAX_DIMS];
    int count = list_stacks(box, &first, stacks);
    first.matrix_step = stacks[0].step;
    first.scale_matrix_step = stacks[0].scale_step;
    uint64_t tiles = stacks[0].extent * first.rows.tiles * first.columns.tiles;
    for (uint64_t number = 0;; number++) {
        fp8_record record = first;
        uint64_t rest = number;
        for (int i = 1; i < count; i++) {
            uint64_t index = copy_divide(&rest, stacks[i].extent);
            record.origin = copy_advance(record.origin, stacks[i].step, index);
            record.scale += stacks[i].scale_step * index;
        }
        if (rest > 0) {
            return true;
        }
        if (!copy_table_add_fp8(table, record, tiles)) {
            return false;
        }
    }
}
