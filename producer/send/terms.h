/* What the caller of one publish asks for, besides its tensors. */
#ifndef PRODUCER_SEND_TERMS_H
#define PRODUCER_SEND_TERMS_H

#include <weightsync/weightsync.h>

/* Finds out whether the tensors have changed while they were read. */
typedef struct read_check {
    wsync_status (*run)(void *context, wsync_error *error); /* NULL for no check */
    void *context;
} read_check;

/* Gives the bytes of tensors that are not in memory, such as those of a checkpoint on disk. */
typedef struct tensor_file {
    /* Fills `into` with `size` bytes from `offset` of row-major tensor number `tensor`. */
    wsync_status (*read)(void *context, size_t tensor, uint64_t offset, void *into, size_t size,
                         wsync_error *error);
    /* Called after the last read. A failure aborts the update before any consumer can commit. */
    wsync_status (*confirm)(void *context, wsync_error *error);
    void *context;
} tensor_file;

/* How long an offer stands when no caller of the library waits for it. Zeroed otherwise. */
typedef struct offer_policy {
    bool catches_up; /* it is the latest update again, for the consumers that lack it */
    bool (*should_withdraw)(void *context); /* called with the event loop's lock held */
    void *context;
} offer_policy;

typedef struct send_terms {
    wsync_publish_options options;
    uint64_t revision;
    read_check read_check;
    offer_policy policy;
    bool is_agreed;          /* the ranks have just chosen together what they send */
    const tensor_file *file; /* NULL unless it gives the tensors' bytes */
} send_terms;

#endif
