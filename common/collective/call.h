/* What a rank says that it is doing. Ranks compare these, so that a different call is an error
 * instead of a wrong result. */
#ifndef COMMON_COLLECTIVE_CALL_H
#define COMMON_COLLECTIVE_CALL_H

#include <weightsync/collective.h>

#include "common/base/error.h"
#include "kernels/reduce.h"

typedef enum call_kind {
    CALL_BARRIER = 1,
    CALL_BROADCAST,
    CALL_ALL_GATHER,
    CALL_ALL_REDUCE,
    CALL_OPEN,
    CALL_PREPARE,
    CALL_ALLOCATE,
    CALL_REGISTER,
    CALL_FREE,
    CALL_SYNCHRONIZE
} call_kind;

/* It has no padding, and is compared and sent as bytes. */
typedef struct group_call {
    uint16_t kind;
    uint16_t dtype;
    uint32_t on_gpu;
    uint64_t size;   /* of one rank's input or buffer, in bytes */
    uint64_t detail; /* the source, the bytes in a row, the reduction, or the buffer's number */
} group_call;

/* "all_reduce". */
const char *call_name(call_kind kind);

/* WSYNC_ERR_MISMATCH, with both calls in words, if they differ. */
WSYNC_MUST_USE wsync_status call_compare(const group_call *own, int32_t own_rank,
                                         const group_call *other, int32_t other_rank,
                                         wsync_error *error);

/* False if allreduce does not take the dtype. */
bool call_reduce_type(wsync_dtype dtype, reduce_type *type);

/* Of an allreduce. */
static inline reduce_operator call_operator(const group_call *call) {
    return call->detail == WSYNC_SUM   ? REDUCE_SUM
           : call->detail == WSYNC_MIN ? REDUCE_MIN
                                       : REDUCE_MAX;
}

#endif
