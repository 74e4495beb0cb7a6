/* A catalog's tensors in host or GPU memory, among guard bytes, and what they ought to hold. */
#ifndef TESTS_END_TO_END_HARNESS_ORACLE_H
#define TESTS_END_TO_END_HARNESS_ORACLE_H

#include "tests/end_to_end/harness/catalog.h"

enum {
    ORACLE_ARENAS = 3 /* the allocations that tensors are dealt out over */
};

/* A row-major or strided tensor's bytes, relative to its first element. */
typedef struct extent {
    int64_t lowest; /* 0 or less */
    uint64_t size;
} extent;
extent extent_of(const wsync_view *view);

/* The bytes of an element; 1 for the dtypes that are smaller than that. */
size_t oracle_element_bytes(wsync_dtype dtype);

/* Writes the item's values through `view`, whose first element is at host address `first`. */
void oracle_draw(const item *described, int64_t version, const wsync_view *view, char *first);

/* Starts zeroed. */
typedef struct oracle {
    wsync_device device;
    bool is_source;
    const catalog *items; /* must not change, except for `stale` */
    size_t count;
    wsync_view *views;
    int64_t (*strides)[ITEM_MOST_DIMS];
    uint64_t *offsets; /* of each first element in its arena */
    uint64_t arena_bytes;
    char *arenas[ORACLE_ARENAS];
    char *staged; /* on the device: the next contents of all arenas */
    char *image;  /* the same on the host */
} oracle;

/* The tensors start poisoned. */
wsync_status oracle_create(oracle *self, const catalog *items, bool is_source, wsync_device device,
                           wsync_error *error);
void oracle_destroy(oracle *self);

/* Frees the tensors' memory, and then allocates other memory for them: often at the same
 * address. */
wsync_status oracle_reallocate(oracle *self, wsync_error *error);

/* Prepares a version, or POISON, and leaves the tensors alone. */
wsync_status oracle_stage(oracle *self, int64_t version, wsync_error *error);
/* Queues the copy of what was staged into the tensors. */
wsync_status oracle_queue_write(oracle *self, wsync_stream stream, wsync_error *error);
/* Both of those, complete on return. */
wsync_status oracle_write(oracle *self, int64_t version, wsync_error *error);
/* Where the staged copy of a tensor's first element is. */
char *oracle_staged(const oracle *self, size_t index);

/* Compares every byte, guards and gaps too. It reads on a stream that nothing else uses. */
wsync_status oracle_check(oracle *self, int64_t version, wsync_error *error);

#endif
