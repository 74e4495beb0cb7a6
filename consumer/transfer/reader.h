/* The course of each update that an input offers: poll, read it into one of the outputs, commit. It
 * is all of a consumer but the choice of input, so the thread that fills a spare copy has one too.
 *
 * The calls that read or commit end the update if they fail. None needs the event loop's lock. */
#ifndef CONSUMER_TRANSFER_READER_H
#define CONSUMER_TRANSFER_READER_H

#include "consumer/output/batches.h"
#include "consumer/output/destinations.h"
#include "consumer/output/held_tensors.h"
#include "consumer/output/window.h"
#include "consumer/transfer/transfer.h"

typedef enum update_stage {
    UPDATE_OVER, /* committed or failed, and nothing of it is still running */
    UPDATE_UNREAD,
    UPDATE_READING,
    UPDATE_READ /* to its end; it waits for the caller's commit */
} update_stage;

/* A step of the caller's own, whose failure ends the update. */
typedef struct reader_hook {
    wsync_status (*run)(void *context, wsync_error *error); /* NULL for none */
    void *context;
} reader_hook;

typedef struct reader {
    input *input;
    bool fills_spare;
    plan_runner runner;
    target target;
    held_tensors held;
    transfer transfer;
    destinations destinations;
    batches batches;
    window window;

    /* Of the current update. */
    update_stage stage;
    bool is_begun; /* the caller has begun it, and commits it */
    bool is_held;  /* the caller has asked for time, and commits it */
    bool applies;
    bool owner_confirms; /* a commit whose hook has passed; see consumer_machine_confirm */
    wsync_error failure;
} reader;

/* `self` must be zeroed. `from` must outlive it, but need not be open yet. */
void reader_init(reader *self, input *from, bool fills_spare);
/* Between updates. It can be used again. */
void reader_free_memory(reader *self);
/* Takes one that is still zeroed. */
void reader_destroy(reader *self);

/* Fails after a fork, and between the batches of an update. */
WSYNC_MUST_USE wsync_status reader_check_idle(const reader *self, wsync_error *error);
/* Fails if the update is over, with the reason. While it is unread, it also fails if it does not
 * build on what the consumer holds. This does not end it. */
WSYNC_MUST_USE wsync_status reader_check(reader *self, wsync_error *error);
/* Fails only if it is over. */
WSYNC_MUST_USE wsync_status reader_check_open(reader *self, wsync_error *error);

/* Gives an unread update again, and aborts any other. */
WSYNC_MUST_USE wsync_status reader_poll(reader *self, int64_t longest, bool *is_offered,
                                        wsync_error *error);

/* As wsync_update_begin, and as wsync_update_hold once its arguments are checked. */
WSYNC_MUST_USE wsync_status reader_begin(reader *self, wsync_error *error);
void reader_hold(reader *self, int64_t duration);
/* Leaves the commit to the caller, as those do, but the consumer is whole until a chunk comes. */
void reader_defer_commit(reader *self);

/* The hook runs once the host's writes are done and a GPU's are queued. */
WSYNC_MUST_USE wsync_status reader_apply(reader *self, wsync_stream stream, reader_hook queued,
                                         wsync_error *error);
/* *batch is NULL at the end. */
WSYNC_MUST_USE wsync_status reader_next_batch(reader *self, const wsync_load_options *options,
                                              const wsync_batch **batch, wsync_error *error);
/* Passes every selected byte to the sink, and leaves the commit to the caller. */
WSYNC_MUST_USE wsync_status reader_read_bytes(reader *self, window_sink sink, wsync_error *error);

/* The hook runs between the grant and its confirmation to the producer. */
WSYNC_MUST_USE wsync_status reader_commit(reader *self, reader_hook install, wsync_error *error);

/* Gives `status`. A failure, whose cause must be in `failure`, ends the update, waits for the
 * device, and is copied to `error`. */
wsync_status reader_conclude(reader *self, wsync_status status, wsync_error *error);
/* Ends the update, unless it is over. */
void reader_abort(reader *self, const char *reason);

#endif
