/* A few tensors for tests of FP8 transfers: parts of them as a producer holds them, and as they
 * must arrive. A call that fails ends the process. */
#ifndef TESTS_END_TO_END_HARNESS_FP8_MODEL_H
#define TESTS_END_TO_END_HARNESS_FP8_MODEL_H

#include "tests/support/testbed.h"

#define FP8_MODEL_PATTERNS "*.weight,experts"

enum {
    FP8_MODEL_DIMS = 3,
    FP8_MODEL_MOST_PARTS = 40,
    FP8_MODEL_SENT = 13 /* with the scales */
};

typedef enum fp8_kind {
    FP8_SOURCES = 1, /* the floats */
    FP8_VALUES = 2,  /* as they are sent, but for the scales */
    FP8_SCALES = 4
} fp8_kind;

/* Rows or columns from `first` up to `end`, or as many of them as a tensor has. For scales, those
 * of the blocks that these touch. All zeros stands for whole tensors. */
typedef struct fp8_slice {
    bool of_columns;
    int64_t first;
    int64_t end;
} fp8_slice;

/* Starts zeroed, and must not move. */
typedef struct fp8_parts {
    size_t count;
    wsync_view views[FP8_MODEL_MOST_PARTS];
    int64_t dims[FP8_MODEL_MOST_PARTS][4][FP8_MODEL_DIMS];
    char names[FP8_MODEL_MOST_PARTS][32];
} fp8_parts;

/* Adds that slice of every tensor of the `kinds`, with memory of its own, unless it is tied. */
void fp8_parts_add(fp8_parts *self, unsigned kinds, fp8_slice slice, wsync_device device);
void fp8_parts_destroy(fp8_parts *self);

/* Queues a delay, and then the writing of a source's values. */
void fp8_model_write(const wsync_view *view, int64_t version, wsync_stream stream);
/* Compares every byte of a row-major view that was received. */
void fp8_model_check(const wsync_view *view, int64_t version);

#endif
