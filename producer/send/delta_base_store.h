/* The memory of a base, and which tensors lie in it. It grows as chunks come, since the size of a
 * stream of added tensors is known only at its end. */
#ifndef PRODUCER_SEND_DELTA_BASE_STORE_H
#define PRODUCER_SEND_DELTA_BASE_STORE_H

#include "common/device/device.h"
#include "common/tensor/manifest.h"

/* Starts zeroed but for its first two members. */
typedef struct delta_base_store {
    wsync_device place;
    uint64_t chunk_stride;
    char **slabs;
    size_t slab_count;
    size_t slab_capacity;

    uint64_t *prints; /* a hash of each entry's name, dtype and place */
    size_t print_count;
    size_t print_capacity;
    size_t noted;         /* entries of the new stream, whose prints have replaced the old ones */
    uint64_t alike_until; /* where the first that differs lies; UINT64_MAX if none does */
} delta_base_store;

/* A new stream begins. */
void delta_base_store_start(delta_base_store *self);
/* Takes in the entries that are new since the last call. */
WSYNC_MUST_USE wsync_status delta_base_store_note(delta_base_store *self, const manifest *stream,
                                                  wsync_error *error);
void delta_base_store_finish(delta_base_store *self);

/* Where a chunk is kept. Memory that is new holds anything. */
WSYNC_MUST_USE wsync_status delta_base_store_chunk(delta_base_store *self, uint64_t chunk,
                                                   char **data, wsync_error *error);
void delta_base_store_destroy(delta_base_store *self);

#endif
