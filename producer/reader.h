/* Publishing tensors that are not in memory, such as those of a checkpoint on disk. */
#ifndef PRODUCER_READER_H
#define PRODUCER_READER_H

#include <weightsync/weightsync.h>

typedef struct tensor_reader {
    /* Fills `into` with `size` bytes from `offset` of row-major tensor number `tensor`. */
    wsync_status (*read)(void *context, size_t tensor, uint64_t offset, void *into, size_t size,
                         wsync_error *error);
    /* Called after the last read. A failure aborts the update before any consumer can commit. */
    wsync_status (*confirm)(void *context, wsync_error *error);
    void *context;
} tensor_reader;

/* Like wsync_producer_publish_views, for views with no data, read a few MiB at a time. With
 * `device = auto`, the ring is on a GPU if there is one. */
WSYNC_MUST_USE wsync_status producer_publish_reader(wsync_producer *producer,
                                                    const wsync_view *views, size_t count,
                                                    const tensor_reader *reader,
                                                    const wsync_publish_options *options,
                                                    wsync_report **report, wsync_error *error);

/* Whether some consumer lacks the latest update, and can be offered it now. */
bool producer_has_consumer_behind(wsync_producer *self);

/* Offers the latest update again, to those consumers only; the other arguments must be as they were
 * for it. The offer stands for busy ones until `gives_way`, which must not wait, gives true. */
WSYNC_MUST_USE wsync_status producer_catch_up_reader(
    wsync_producer *producer, const wsync_view *views, size_t count, const tensor_reader *reader,
    const wsync_publish_options *options, bool (*gives_way)(void *context), void *context,
    wsync_report **report, wsync_error *error);

#endif
