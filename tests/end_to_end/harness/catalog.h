/* Which tensors a transfer test moves, and the value of every element in every version. */
#ifndef TESTS_END_TO_END_HARNESS_CATALOG_H
#define TESTS_END_TO_END_HARNESS_CATALOG_H

#include "common/base/error.h"

enum {
    ITEM_MOST_DIMS = 4,
    CATALOG_MOST_ITEMS = 100000,
    POISON_BYTE = 0xa5
};

/* In place of a version: what memory holds before anything is written to it. */
#define POISON INT64_MIN

typedef enum layout {
    ROW_MAJOR,
    TRANSPOSED, /* the first dimension varies fastest */
    PERMUTED,   /* the second dimension varies slowest, and the first fastest */
    STEPPED,    /* every other element, in each dimension */
    REVERSED,   /* negative strides */
    EXPANDED    /* a stride of 0 in the first dimension; for sources only */
} layout;

typedef struct item {
    char name[48];
    wsync_dtype dtype;
    int ndim;
    int64_t shape[ITEM_MOST_DIMS];
    layout source_layout;
    layout target_layout;
    wsync_dtype target_dtype;   /* 0 for `dtype` */
    bool castable;              /* its values are exact in float32, bfloat16 and float16 */
    const struct item *tied_to; /* an earlier item, whose storage the source shares */
    bool is_tied_in_target;     /* and so does the destination */
    /* It lies to the right of the item before it, in one wider matrix. Both are ROW_MAJOR, and have
     * at least one dimension and elements of one width. */
    bool is_fused;
    const struct item *whole; /* that it is a shard of, in another catalog */
    int64_t offset[ITEM_MOST_DIMS];
    uint32_t drift;  /* see catalog_drift */
    uint64_t steady; /* the seed of what all versions then share */
    int64_t
        stale; /* if not 0, updates skip it: consumers must still hold this version, or POISON */
} item;

/* Starts zeroed. */
typedef struct catalog {
    size_t count;
    item items[CATALOG_MOST_ITEMS];
    bool is_unordered; /* a load may give them in any order */
} catalog;

/* `shape` is text, such as "2 0 3", or "" for a scalar. */
item *catalog_add(catalog *self, const char *name, wsync_dtype dtype, const char *shape);
/* A vector that is named after its place in the catalog. */
item *catalog_add_vector(catalog *self, wsync_dtype dtype, int64_t length);
/* A few tensors of mixed dtypes, about 40 kB in all, named "embed", "layer.N.*" and "head". */
void catalog_add_model(catalog *self);

/* Makes versions alike: each moves this many in 1,000 of the elements, by a step or two, from
 * values that all share. So twice as many differ between two of them. */
void catalog_drift(catalog *self, uint32_t per_mille);

item *catalog_find(catalog *self, const char *name);
/* As the producer holds them, with tied items counted once. */
uint64_t catalog_bytes(const catalog *self);

/* Distinguishes the contents of one item in one version from all others. */
uint64_t item_seed(const item *self, int64_t version);
/* The bits of the element at row-major `position`, as `dtype` holds it. */
uint64_t item_value(const item *self, uint64_t seed, uint64_t position, wsync_dtype dtype);

#endif
