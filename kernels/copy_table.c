/* Turns boxes into records: drops and merges axes, picks a layout and sizes the tiles. */
#include <stdlib.h>

#include "kernels/copy.h"
#include "kernels/fp8_records.h"

_Static_assert(sizeof(copy_record) == 64, "a record is one cache line");

enum {
    FIRST_CAPACITY = 4096,
    /* Below this, most of a transposed tile would be empty. */
    SHORTEST_TRANSPOSED_SIDE = 16
};

/* Densest in the target first. */
typedef struct axis_list {
    int count;
    copy_axis items[COPY_MAX_DIMS];
} axis_list;

static bool has_digest(const copy_box *box) {
    return box->source_digest != COPY_NO_DIGEST || box->target_digest != COPY_NO_DIGEST;
}

static bool has_work(const copy_box *box) {
    for (int i = 0; i < box->ndim; i++) {
        if (box->shape[i] <= 0) {
            return false;
        }
    }
    return box->store || has_digest(box);
}

static copy_head make_head(const copy_box *box) {
    copy_head head = {.origin = {box->source, box->target, box->position},
                      .source_digest = box->source_digest,
                      .target_digest = box->target_digest,
                      .source_type = (uint8_t)box->source_type,
                      .target_type = (uint8_t)box->target_type,
                      .store = box->store,
                      .shift = box->shift & INT32_MAX};
    if (box->source_type == box->target_type) {
        head.source_type = (uint8_t)(COPY_BITS8 + __builtin_ctz(copy_type_size(box->source_type)));
        head.target_type = head.source_type;
    }
    if (!box->store) {
        head.origin.target = box->position * copy_type_size(box->target_type);
    }
    return head;
}

/* The steps along one dimension. A box that stores nothing uses its positions as the target's
 * strides, so that it is walked in the order that suits the digest. A box with no digest uses the
 * target's strides as its positions, so that they never prevent axes from merging. */
static copy_place step_of(const copy_box *box, int dim) {
    int64_t target = box->store ? box->target_strides[dim] : box->position_strides[dim];
    return (copy_place){(uint64_t)box->source_strides[dim] * copy_type_size(box->source_type),
                        (uint64_t)target * copy_type_size(box->target_type),
                        (uint64_t)(has_digest(box) ? box->position_strides[dim] : target)};
}

/* Axes that run backwards in the target are turned round, which moves the origin. */
static void sort_axes(const copy_box *box, copy_place *origin, axis_list *axes) {
    axes->count = 0;
    for (int dim = box->ndim - 1; dim >= 0; dim--) {
        if (box->shape[dim] == 1) {
            continue;
        }
        copy_axis axis = {.step = step_of(box, dim), .extent = (uint64_t)box->shape[dim]};
        if ((int64_t)axis.step.target < 0) {
            *origin = copy_advance(*origin, axis.step, axis.extent - 1);
            axis.step = (copy_place){-axis.step.source, -axis.step.target, -axis.step.position};
        }
        int at = axes->count++;
        for (; at > 0 && axes->items[at - 1].step.target > axis.step.target; at--) {
            axes->items[at] = axes->items[at - 1];
        }
        axes->items[at] = axis;
    }
}

static bool same_step(copy_place a, copy_place b) {
    return a.source == b.source && a.target == b.target && a.position == b.position;
}

static void merge_axes(axis_list *axes) {
    int kept = 0;
    for (int i = 1; i < axes->count; i++) {
        copy_axis *inner = &axes->items[kept];
        copy_place span = copy_advance((copy_place){0}, inner->step, inner->extent);
        if (same_step(span, axes->items[i].step)) {
            inner->extent *= axes->items[i].extent;
        } else {
            axes->items[++kept] = axes->items[i];
        }
    }
    axes->count = kept + 1;
}

static uint64_t source_distance(const copy_axis *axis) {
    return (int64_t)axis->step.source < 0 ? -axis->step.source : axis->step.source;
}

/* If an axis of rows is denser in the source than the columns are, makes the densest one the first,
 * so that a tile's rows share cache lines. */
static bool promote_densest_rows(axis_list *axes) {
    int best = 0;
    for (int i = 1; i < axes->count; i++) {
        uint64_t distance = source_distance(&axes->items[i]);
        if (distance != 0 && distance < source_distance(&axes->items[best])) {
            best = i;
        }
    }
    copy_axis densest = axes->items[best];
    for (int i = best; i > 1; i--) {
        axes->items[i] = axes->items[i - 1];
        axes->items[i - 1] = densest;
    }
    return best != 0;
}

static uint64_t divide_up(uint64_t number, uint64_t divisor) {
    return (number + divisor - 1) / divisor;
}

/* Sets the head's layout, fills the grid and gives the number of tiles. */
static uint64_t plan_grid(copy_head *head, axis_list *axes, copy_grid *grid) {
    unsigned source_size = copy_type_size(head->source_type);
    unsigned target_size = copy_type_size(head->target_type);
    uint64_t elements = copy_tile_elements(source_size, target_size);
    uint64_t rows = 1;
    for (int i = 1; i < axes->count; i++) {
        rows *= axes->items[i].extent;
    }
    *grid = (copy_grid){.column_step = axes->items[0].step, .plane_rows = rows};
    bool dense_target = grid->column_step.target == target_size;
    uint64_t widest = elements;
    head->layout = COPY_STRIDED;
    if (dense_target && grid->column_step.source == source_size) {
        head->layout = COPY_ROWS;
    } else if (promote_densest_rows(axes)) {
        const copy_axis *down = &axes->items[1];
        widest = elements / copy_min(rows, COPY_TRANSPOSED_ROW_BYTES / source_size);
        if (dense_target && down->step.source == source_size &&
            copy_min(down->extent, head->columns) >= SHORTEST_TRANSPOSED_SIDE) {
            head->layout = COPY_TRANSPOSED;
            grid->plane_rows = down->extent;
            widest = COPY_TRANSPOSED_COLUMNS;
        }
    }
    grid->tile_columns = (uint32_t)copy_min(head->columns, widest);
    grid->tile_rows = head->layout == COPY_TRANSPOSED ? COPY_TRANSPOSED_ROW_BYTES / source_size
                                                      : (uint32_t)(elements / grid->tile_columns);
    grid->column_tiles = divide_up(head->columns, grid->tile_columns);
    grid->row_tiles = divide_up(grid->plane_rows, grid->tile_rows);
    return grid->column_tiles * grid->row_tiles * (rows / grid->plane_rows);
}

/* Writes the box's records, but for their tile numbers, and gives the number of tiles. */
static uint64_t write_records(const copy_box *box, copy_record *records) {
    copy_head *head = &records->head;
    *head = make_head(box);
    unsigned source_size = copy_type_size(head->source_type);
    unsigned target_size = copy_type_size(head->target_type);
    copy_axis single = {.step = {source_size, target_size, 1}, .extent = 1};

    axis_list axes;
    axes.items[0] = single;
    sort_axes(box, &head->origin, &axes);
    merge_axes(&axes);
    head->columns = axes.items[0].extent;
    if (axes.count == 1) {
        if (same_step(axes.items[0].step, single.step)) {
            head->layout = COPY_CONTIGUOUS;
            return divide_up(head->columns, copy_tile_elements(source_size, target_size));
        }
        axes.items[axes.count++] = single;
    }
    uint64_t tiles = plan_grid(head, &axes, &records[1].grid);
    head->axis_count = (uint8_t)(axes.count - 1);
    for (int i = 1; i < axes.count; i++) {
        records[1 + i].axis = axes.items[i];
    }
    return tiles;
}

static bool grow(void **bytes, size_t *capacity, size_t needed) {
    if (*capacity >= needed) {
        return true;
    }
    size_t larger = *capacity ? 2 * *capacity : FIRST_CAPACITY;
    larger = larger > needed ? larger : needed;
    void *moved = realloc(*bytes, larger);
    if (!moved) {
        return false;
    }
    *bytes = moved;
    *capacity = larger;
    return true;
}

/* There is always room for the open batch's FP8 boxes too, so that cutting it cannot fail. */
static bool reserve_box(copy_table *table) {
    return grow(&table->bytes, &table->capacity,
                table->size + table->fp8_size + COPY_MAX_BOX_RECORDS * sizeof(copy_record));
}

bool copy_table_add(copy_table *table, const copy_box *box) {
    if (!has_work(box)) {
        return true;
    }
    if (!reserve_box(table)) {
        return false;
    }
    copy_record *records = (copy_record *)table->bytes + table->size / sizeof(copy_record);
    uint64_t tiles = write_records(box, records);
    records->head.first_tile = table->batch_tiles;
    table->batch_tiles += tiles;
    size_t count = copy_box_records(&records->head);
    for (size_t i = 0; i < count; i++) {
        records[i].head.tile_end = table->batch_tiles;
    }
    table->size += count * sizeof(copy_record);
    return true;
}

bool copy_table_add_fp8(copy_table *table, fp8_record record, uint64_t tiles) {
    if (!reserve_box(table) ||
        !grow(&table->fp8_bytes, &table->fp8_capacity, table->fp8_size + sizeof record)) {
        return false;
    }
    record.head.first_tile = table->fp8_tiles;
    record.head.tile_end = table->fp8_tiles += tiles;
    memcpy((char *)table->fp8_bytes + table->fp8_size, &record, sizeof record);
    table->fp8_size += sizeof record;
    return true;
}

copy_batch copy_table_cut(copy_table *table) {
    if (table->fp8_size > 0) {
        memcpy((char *)table->bytes + table->size, table->fp8_bytes, table->fp8_size);
        table->size += table->fp8_size;
    }
    copy_batch batch = {.start = table->batch_start,
                        .size = table->size - table->batch_start,
                        .tiles = table->batch_tiles + table->fp8_tiles,
                        .fp8_size = table->fp8_size,
                        .fp8_tiles = table->fp8_tiles};
    table->batch_start = table->size;
    table->batch_tiles = table->fp8_tiles = 0;
    table->fp8_size = 0;
    return batch;
}

bool copy_table_add_shifts(copy_table *table, const copy_shift *shifts, size_t count) {
    if (!grow(&table->bytes, &table->capacity, table->size + count * sizeof(*shifts))) {
        return false;
    }
    memcpy((char *)table->bytes + table->size, shifts, count * sizeof(*shifts));
    table->shift_start = table->size;
    table->size += count * sizeof(*shifts);
    return true;
}

void copy_table_clear(copy_table *table) {
    *table = (copy_table){.bytes = table->bytes,
                          .capacity = table->capacity,
                          .fp8_bytes = table->fp8_bytes,
                          .fp8_capacity = table->fp8_capacity};
}

void copy_table_destroy(copy_table *table) {
    free(table->bytes);
    free(table->fp8_bytes);
    *table = (copy_table){0};
}
