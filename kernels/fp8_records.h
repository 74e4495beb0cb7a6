/* What a copy table holds for an FP8 box, and the arithmetic that both kernels share. Private to
 * the table's builder and the two kernels.
 *
 * A record is a stack of matrices. Each block that it touches is one tile, and tiles are numbered
 * in row-major order. Rows and columns count from the corner of the first block, which may lie
 * outside the box. */
#ifndef KERNELS_FP8_RECORDS_H
#define KERNELS_FP8_RECORDS_H

#include <string.h>

#include "kernels/copy_records.h"
#include "kernels/fp8_types.h"

#define FP8_LARGEST 448.0F
#define FP8_NAN 0x7FU
/* It keeps scales and their reciprocals normal, so flushing subnormals to zero changes no bit. */
#define FP8_LEAST_MAGNITUDE 1e-10F

/* Along the rows or the columns. */
typedef struct fp8_side {
    copy_place step;
    uint64_t tiles;
    uint8_t first;    /* where the box begins in the first tile */
    uint8_t end;      /* where it ends in the last */
    uint8_t read_end; /* where reading ends there */
} fp8_side;

typedef struct fp8_record {
    struct {
        uint64_t tile_end;
        uint64_t first_tile;
    } head;
    copy_place origin;
    copy_place matrix_step;
    fp8_side rows;
    fp8_side columns;
    uint64_t scale; /* the first block's address; the next two are steps in bytes */
    uint64_t scale_row_step;
    uint64_t scale_matrix_step;
    uint32_t digest;
    uint8_t source_type;
    uint8_t pass;
    bool store;
    uint8_t unused[17];
} fp8_record;

/* Rows or columns of one block. */
typedef struct fp8_span {
    int first;
    int end;
} fp8_span;

typedef struct fp8_tile {
    copy_place corner; /* of the block */
    uint64_t scale;
    uint64_t tiles_left; /* in this row of blocks, with this one */
    fp8_span rows;
    fp8_span columns;
    fp8_span read_rows;
    fp8_span read_columns;
} fp8_tile;

COPY_INLINE void fp8_find_spans(const fp8_record *box, const fp8_side *side, uint64_t index,
                                fp8_span *written, fp8_span *read) {
    bool is_last = index + 1 == side->tiles;
    written->first = index == 0 ? side->first : 0;
    written->end = is_last ? side->end : FP8_BLOCK;
    read->first = box->pass == FP8_FUSED ? 0 : written->first;
    read->end = is_last ? side->read_end : FP8_BLOCK;
}

/* `tile` counts from the start of the batch's FP8 tiles. */
COPY_INLINE fp8_tile fp8_find_tile(const fp8_record *box, uint64_t tile, uint64_t source_base,
                                   uint64_t target_base) {
    uint64_t matrix = tile - box->head.first_tile;
    uint64_t column = copy_divide(&matrix, box->columns.tiles);
    uint64_t row = copy_divide(&matrix, box->rows.tiles);
    fp8_tile found;
    found.corner = copy_advance(box->origin, box->matrix_step, matrix);
    found.corner = copy_advance(found.corner, box->rows.step, row * FP8_BLOCK);
    found.corner = copy_advance(found.corner, box->columns.step, column * FP8_BLOCK);
    found.corner.source += source_base;
    found.corner.target += target_base;
    found.scale = source_base + box->scale + matrix * box->scale_matrix_step +
                  row * box->scale_row_step + column * sizeof(float);
    found.tiles_left = box->columns.tiles - column;
    fp8_find_spans(box, &box->rows, row, &found.rows, &found.read_rows);
    fp8_find_spans(box, &box->columns, column, &found.columns, &found.read_columns);
    return found;
}

COPY_INLINE bool fp8_has_values(const fp8_record *box, const uint64_t *digests) {
    return box->store || (digests && box->digest != COPY_NO_DIGEST);
}

COPY_INLINE uint32_t fp8_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

COPY_INLINE float fp8_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

COPY_INLINE float fp8_scale_of(float magnitude) {
    return (magnitude > FP8_LEAST_MAGNITUDE ? magnitude : FP8_LEAST_MAGNITUDE) / FP8_LARGEST;
}

/* As float32 bits: 2^-6, below which e4m3 is subnormal, and the factor 2^20. */
#define FP8_LEAST_NORMAL_BITS (121U << 23)
#define FP8_ROUNDER_BITS (20U << 23)

/* Saturates, and keeps a NaN. Adding 2^20 times the value's power of two rounds it to three bits of
 * fraction, and leaves them in the lowest bits of the sum. */
COPY_INLINE uint32_t fp8_round(float value) {
    uint32_t bits = fp8_bits_of(value);
    uint32_t magnitude = bits & 0x7FFFFFFFU;
    if (magnitude > 0x7F800000U) {
        return FP8_NAN;
    }
    magnitude = (uint32_t)copy_min(magnitude, fp8_bits_of(FP8_LARGEST));
    uint32_t power = magnitude & 0x7F800000U;
    power = power > FP8_LEAST_NORMAL_BITS ? power : FP8_LEAST_NORMAL_BITS;
    float sum = fp8_float_of(magnitude) + fp8_float_of(power + FP8_ROUNDER_BITS);
    uint32_t steps = fp8_bits_of(sum) & 0xFF;
    return (bits >> 24 & 0x80) | (((power - FP8_LEAST_NORMAL_BITS) >> 20) + steps);
}

/* The two parts of a batch, each as a batch of its own. */
COPY_INLINE copy_batch fp8_part_of(copy_batch batch) {
    copy_batch part = {batch.start + batch.size - batch.fp8_size, batch.fp8_size, batch.fp8_tiles,
                       batch.fp8_size, batch.fp8_tiles};
    return part;
}

COPY_INLINE copy_batch fp8_rest_of(copy_batch batch) {
    copy_batch rest = {batch.start, batch.size - batch.fp8_size, batch.tiles - batch.fp8_tiles, 0,
                       0};
    return rest;
}

/* Numbers the record's tiles, and adds it to the open batch. False if memory runs out. */
bool copy_table_add_fp8(copy_table *table, fp8_record record, uint64_t tiles);

#endif
