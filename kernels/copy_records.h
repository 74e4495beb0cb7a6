/* What a copy table holds, and how a tile's number becomes addresses. Private to the table's
 * builder and the two kernels.
 *
 * A box is rows of columns. Its columns run along the axis that is densest in the target, and its
 * rows are numbered through all other axes. A tile is a rectangle of these. A contiguous box is one
 * record, its head; any other also has a grid and a record for each axis of rows. Every record
 * begins with the box's `tile_end`, so the first record whose `tile_end` exceeds a tile's number is
 * the head of that tile's box. */
#ifndef KERNELS_COPY_RECORDS_H
#define KERNELS_COPY_RECORDS_H

#include "kernels/copy_types.h"

#ifdef __CUDACC__
#define COPY_INLINE static __host__ __device__ __forceinline__
#define COPY_CONSTEXPR constexpr
#else
#define COPY_INLINE static inline __attribute__((always_inline, unused))
#define COPY_CONSTEXPR
#endif

#define COPY_TILE_BYTES 32768         /* at most, in the wider of the two types */
#define COPY_TRANSPOSED_ROW_BYTES 256 /* of the source, down one column of a transposed tile */
#define COPY_TRANSPOSED_COLUMNS 128
#define COPY_MAX_BOX_RECORDS (COPY_MAX_DIMS + 1)

typedef enum copy_layout {
    COPY_CONTIGUOUS, /* one row, dense in source, target and position */
    COPY_ROWS,       /* each row is dense in source and target */
    COPY_TRANSPOSED, /* rows are dense in the target, and columns in the source */
    COPY_STRIDED
} copy_layout;

/* A place, or a step between places. All three wrap modulo 2^64, so steps may be negative. */
typedef struct copy_place {
    uint64_t source; /* bytes */
    uint64_t target;
    uint64_t position; /* elements */
} copy_place;

typedef struct copy_head {
    uint64_t tile_end;
    uint64_t first_tile;
    copy_place origin;
    uint64_t columns;
    uint32_t source_digest;
    uint32_t target_digest;
    uint8_t source_type; /* COPY_BITS* unless the box casts */
    uint8_t target_type;
    uint8_t layout;
    uint8_t axis_count;
    bool store : 1;
    uint32_t shift : 31;
} copy_head;

/* No tile crosses from one plane of rows into the next. */
typedef struct copy_grid {
    uint64_t tile_end;
    copy_place column_step;
    uint64_t plane_rows;
    uint64_t column_tiles;
    uint64_t row_tiles; /* in one plane */
    uint32_t tile_columns;
    uint32_t tile_rows;
} copy_grid;

typedef struct copy_axis {
    uint64_t tile_end;
    copy_place step;
    uint64_t extent;
} copy_axis;

typedef union copy_record {
    copy_head head;
    copy_grid grid;
    copy_axis axis;
} copy_record;

typedef struct copy_tile {
    uint64_t first_row;
    uint64_t first_column;
    uint32_t rows;
    uint32_t columns;
} copy_tile;

COPY_INLINE COPY_CONSTEXPR unsigned copy_type_size(unsigned type) {
    if (type <= COPY_BITS64) {
        return 1U << type;
    }
    return type == COPY_FLOAT32 ? 4 : 2;
}

COPY_INLINE uint64_t copy_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* The elements in a full tile. */
COPY_INLINE COPY_CONSTEXPR uint32_t copy_tile_elements(unsigned source_size, unsigned target_size) {
    return COPY_TILE_BYTES / (source_size > target_size ? source_size : target_size);
}

COPY_INLINE size_t copy_box_records(const copy_head *head) {
    return head->layout == COPY_CONTIGUOUS ? 1 : 2 + (size_t)head->axis_count;
}

COPY_INLINE copy_place copy_advance(copy_place place, copy_place step, uint64_t count) {
    place.source += step.source * count;
    place.target += step.target * count;
    place.position += step.position * count;
    return place;
}

/* Where a box begins in one launch. */
COPY_INLINE copy_place copy_origin(const copy_head *head, uint64_t source_base,
                                   uint64_t target_base, const copy_shift *shifts) {
    copy_place origin = head->origin;
    origin.source += source_base;
    origin.target += target_base;
    if (head->shift != 0) {
        origin.target += shifts[head->shift - 1].target;
        origin.position += shifts[head->shift - 1].position;
    }
    return origin;
}

COPY_INLINE const copy_shift *copy_shifts_at(const void *table_bytes, size_t start) {
    return (const copy_shift *)((const char *)table_bytes + start);
}

/* Leaves the quotient in *number and gives the remainder. Narrow division is much the faster. */
COPY_INLINE uint64_t copy_divide(uint64_t *number, uint64_t divisor) {
    uint64_t whole = *number;
    *number = (whole | divisor) >> 32 ? whole / divisor : (uint32_t)whole / (uint32_t)divisor;
    return whole - *number * divisor;
}

/* For a box that is not contiguous. `tile` counts from the start of the batch. */
COPY_INLINE copy_tile copy_find_tile(const copy_record *box, uint64_t tile) {
    const copy_grid *grid = &box[1].grid;
    uint64_t rest = tile - box->head.first_tile;
    uint64_t column = copy_divide(&rest, grid->column_tiles) * grid->tile_columns;
    uint64_t row = copy_divide(&rest, grid->row_tiles) * grid->tile_rows;
    copy_tile found = {rest * grid->plane_rows + row, column,
                       (uint32_t)copy_min(grid->tile_rows, grid->plane_rows - row),
                       (uint32_t)copy_min(grid->tile_columns, box->head.columns - column)};
    return found;
}

/* Moves a place in row 0 to the same column of `row`. */
COPY_INLINE copy_place copy_find_row(const copy_record *box, copy_place place, uint64_t row) {
    const copy_record *axes = box + 2;
    int last = box->head.axis_count - 1;
    for (int i = 0; i < last; i++) {
        place = copy_advance(place, axes[i].axis.step, copy_divide(&row, axes[i].axis.extent));
    }
    return copy_advance(place, axes[last].axis.step, row);
}

#endif
