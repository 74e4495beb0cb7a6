/* One shared buffer on each rank, all mapped by every rank. */
#ifndef COMMON_COLLECTIVE_BUFFER_SET_H
#define COMMON_COLLECTIVE_BUFFER_SET_H

#include "common/collective/host/rounds.h"

typedef struct buffer_set {
    wsync_shared_buffer shown; /* what the caller gets */
    struct buffer_set *next;
    uint64_t number;
    int32_t rank;
    int32_t ranks;
    bool exported_from_gpu; /* another process maps this rank's GPU memory */
    bool aligned;           /* every rank's starts at a multiple of BUFFER_SET_ALIGNMENT */
    void **pointers;
    shared_buffer buffers[];
} buffer_set;

enum {
    BUFFER_SET_ALIGNMENT = 16
};

/* Collective. `call` gives the size. Shares `data` for CALL_REGISTER, and otherwise new, zeroed
 * memory. If any rank cannot, *made is NULL on all and `outcome` says why; the status is only that
 * of the rounds. No rank returns before all have finished with their devices. */
WSYNC_MUST_USE wsync_status buffer_set_create(buffer_set **made, rounds *shared,
                                              const group_call *call, wsync_device device,
                                              void *data, wsync_error *outcome, wsync_error *error);

/* Unmaps the other ranks' buffers. */
void buffer_set_unmap(buffer_set *self);
/* Frees this rank's too. Takes NULL. */
void buffer_set_destroy(buffer_set *self);

/* The set in the list at `first` in which this rank's buffer, on `device`, holds all of these
 * bytes; NULL if none does. */
const buffer_set *buffer_set_holding(const buffer_set *first, wsync_device device, const void *data,
                                     uint64_t size, uint64_t *offset);

#endif
