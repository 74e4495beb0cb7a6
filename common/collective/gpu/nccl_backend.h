/* What nccl.c asks of NCCL. Only `abort` may wait for another rank, and it finds no other thread
 * using the handle. */
#ifndef COMMON_COLLECTIVE_GPU_NCCL_BACKEND_H
#define COMMON_COLLECTIVE_GPU_NCCL_BACKEND_H

#include "common/base/error.h"
#include "kernels/reduce.h"

/* Names a communicator. The rank that makes it must live until all ranks have opened. */
typedef struct nccl_id {
    char bytes[128];
} nccl_id;

/* One rank's place in a communicator. */
typedef struct nccl_membership {
    nccl_id id;
    int rank;
    int ranks;
    int most_blocks; /* thread blocks in a kernel, the same on all ranks; 0 lets NCCL choose */
    /* NCCL may pass bytes through the network's cards even between ranks of one host. This limits
     * it to sockets there, which stay in the kernel. The same on all ranks. */
    bool stays_on_host;
} nccl_membership;

typedef enum nccl_verb {
    NCCL_CALL_ALL_REDUCE,
    NCCL_CALL_ALL_GATHER,
    NCCL_CALL_BROADCAST, /* of `output`, from `peer` */
    NCCL_CALL_SEND,      /* of `input` */
    NCCL_CALL_RECEIVE    /* into `output` */
} nccl_verb;

/* Sizes are in bytes, and addresses aligned to their elements. */
typedef struct nccl_call {
    nccl_verb verb;
    const void *input;
    void *output;
    uint64_t size;
    int peer;
    reduce_type type; /* these two for an allreduce */
    reduce_operator fold;
} nccl_call;

typedef struct nccl_backend {
    wsync_status (*load)(int *version, wsync_error *error);
    wsync_status (*identify_card)(wsync_device device, uint64_t *card, wsync_error *error);
    wsync_status (*make_id)(wsync_device device, nccl_id *id, wsync_error *error);
    /* These two only begin: `progress` says when the handle is no longer busy. *handle may be set
     * on failure too. */
    wsync_status (*open)(wsync_device device, const nccl_membership *rank_slot, void **handle,
                         wsync_error *error);
    wsync_status (*queue)(wsync_device device, void *handle, const nccl_call *calls, size_t count,
                          wsync_stream stream, bool *is_busy, wsync_error *error);
    wsync_status (*progress)(wsync_device device, void *handle, bool *is_busy, wsync_error *error);
    /* Ends the handle's kernels, and frees it. */
    void (*abort)(wsync_device device, void *handle);

    /* What each may take when all is well. */
    int64_t time_to_connect;
    int64_t time_to_abort;
} nccl_backend;

/* From nccl_cuda.c, or from nccl_no_cuda.c in a build without the toolkit. */
extern const nccl_backend built_in_nccl;

const nccl_backend *nccl_installed(void);
/* Replaces the backend, before any handle is opened. Tests install one that needs no GPU. */
void nccl_install(const nccl_backend *backend);

#endif
