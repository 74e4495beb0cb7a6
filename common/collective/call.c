#include "common/collective/call.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/memory.h"

typedef struct call_label {
    char text[160];
} call_label;

const char *call_name(call_kind kind) {
    static const char *const names[] = {"barrier", "broadcast",  "all_gather", "all_reduce",
                                        "open",    "prepare",    "allocate",   "register",
                                        "free",    "synchronize"};
    return (size_t)kind - 1 < COUNT_OF(names) ? names[kind - 1] : "an unknown call";
}

static call_label describe_tensor(const group_call *call) {
    call_label label = {""};
    unsigned bits = wsync_dtype_bits(call->dtype);
    if (bits != 0) {
        snprintf(label.text, sizeof label.text, " of %" PRIu64 " %s", call->size * 8 / bits,
                 wsync_dtype_name(call->dtype));
    } else if (call->size != 0) {
        snprintf(label.text, sizeof label.text, " of %" PRIu64 " bytes", call->size);
    }
    return label;
}

static call_label describe(const group_call *call) {
    static const char *const operators[] = {" by sum", " by min", " by max"};
    char detail[48] = "";
    if (call->kind == CALL_BROADCAST) {
        snprintf(detail, sizeof detail, " from rank %" PRIu64, call->detail);
    } else if (call->kind == CALL_ALL_GATHER) {
        snprintf(detail, sizeof detail, " in rows of %" PRIu64 " bytes", call->detail);
    } else if (call->kind == CALL_ALL_REDUCE) {
        snprintf(detail, sizeof detail, "%s", operators[call_operator(call)]);
    } else if (call->kind == CALL_FREE) {
        snprintf(detail, sizeof detail, " (buffer %" PRIu64 ")", call->detail);
    }
    call_label label;
    snprintf(label.text, sizeof label.text, "%s%.64s%s%s", call_name(call->kind),
             describe_tensor(call).text, detail, call->on_gpu ? " on a GPU" : "");
    return label;
}

wsync_status call_compare(const group_call *own, int32_t own_rank, const group_call *other,
                          int32_t other_rank, wsync_error *error) {
    if (memcmp(own, other, sizeof *own) == 0) {
        return WSYNC_OK;
    }
    return error_set(error, WSYNC_ERR_MISMATCH, "rank %d called %s, but rank %d called %s",
                     (int)own_rank, describe(own).text, (int)other_rank, describe(other).text);
}

bool call_reduce_type(wsync_dtype dtype, reduce_type *type) {
    static const wsync_dtype dtypes[REDUCE_TYPE_COUNT] = {
        [REDUCE_FLOAT32] = WSYNC_FLOAT32,   [REDUCE_FLOAT16] = WSYNC_FLOAT16,
        [REDUCE_BFLOAT16] = WSYNC_BFLOAT16, [REDUCE_INT32] = WSYNC_INT32,
        [REDUCE_INT64] = WSYNC_INT64,
    };
    for (int i = 0; i < REDUCE_TYPE_COUNT; i++) {
        if (dtypes[i] == dtype) {
            *type = (reduce_type)i;
            return true;
        }
    }
    return false;
}
