/* The course of one update, whichever way its tensors go out: open, accept, chunk after chunk,
 * finish. None of these is called with the event loop's lock held. Each public call ends in
 * reading_conclude. */
#ifndef CONSUMER_TRANSFER_READING_H
#define CONSUMER_TRANSFER_READING_H

#include "common/tensor/name_sample.h"
#include "consumer/consumer.h"

/* Fails if the update is over, with the reason. */
WSYNC_MUST_USE wsync_status reading_check(wsync_update *update, wsync_error *error);
/* Also fails if it has been read before, or does not build on what the consumer holds. */
WSYNC_MUST_USE wsync_status reading_check_unread(wsync_update *update, wsync_error *error);

/* Fails for a `call` that a consumer with apply = atomic cannot make. */
WSYNC_MUST_USE wsync_status reading_check_in_place(const wsync_update *update, const char *call,
                                                   wsync_error *error);

static inline bool reading_selects(const wsync_update *update, size_t tensor) {
    return selection_takes(&update->consumer->selection, manifest_name(update->tensors, tensor));
}
/* Whether it is the holder of bytes that are selected under any of their names. */
bool reading_selects_bytes(const wsync_update *update, uint32_t tensor);
/* Tied names count once. */
uint64_t reading_selected_bytes(const wsync_update *update);

/* Fails unless what the consumer takes of the update would leave it with a whole version. Call it
 * before the first write if there is a manifest; otherwise reading_finish does. */
WSYNC_MUST_USE wsync_status reading_check_enough(wsync_update *update, wsync_error *error);

/* For the whole stream of a lone producer: chooses and maps the route. Copies then go on
 * `stream`. */
WSYNC_MUST_USE wsync_status reading_open(wsync_update *update, route_needs needs,
                                         wsync_stream stream, wsync_error *error);
/* `bytes` is how much of the stream will be read. */
WSYNC_MUST_USE wsync_status reading_accept(wsync_update *update, uint64_t bytes,
                                           wsync_error *error);
/* The two parts of reading_open; the second is for each connection. `tensors` is that rank's
 * manifest. */
WSYNC_MUST_USE wsync_status reading_begin(wsync_update *update, wsync_stream stream,
                                          wsync_error *error);
WSYNC_MUST_USE wsync_status reading_choose(wsync_update *update, connection *from,
                                           route_needs needs, const manifest *tensors,
                                           wsync_stream stream, wsync_error *error);

/* Waits for the next chunk of *from, or if that is NULL of any connection that has not ended, and
 * acks earlier ones meanwhile. *range is empty at that connection's end. The update's list of
 * tensors may grow in either case. */
WSYNC_MUST_USE wsync_status reading_next(wsync_update *update, connection **from, byte_range *range,
                                         wsync_error *error);
/* Every read of that chunk has been queued. */
WSYNC_MUST_USE wsync_status reading_mark(wsync_update *update, connection *from,
                                         wsync_error *error);
/* Before a write or a batch. From here on, any end but a commit leaves the consumer dirty. */
void reading_touch(wsync_update *update);
/* Acks what has been read, and shows the producer that the update advances. It does not wait. */
WSYNC_MUST_USE wsync_status reading_tend(wsync_update *update, wsync_error *error);
/* Every write has been queued. */
WSYNC_MUST_USE wsync_status reading_note_queued(const wsync_update *update, wsync_error *error);
/* After the end: waits for the device, the last ack and the digests. */
WSYNC_MUST_USE wsync_status reading_drain(wsync_update *update, wsync_error *error);

/* Among the plan runner's digests: that of a tensor, or in an assembled update of a want. */
static inline uint32_t digest_as_received(const wsync_update *update, uint32_t index) {
    return update->digest_base + index;
}

/* A copy of the tensor from the route, with no target yet. */
plan_copy reading_copy_of(const wsync_update *update, uint32_t tensor, wsync_device device);

/* After the drain: compares what was received with the producer's digests, for each tensor for
 * which `was_read` says so. */
WSYNC_MUST_USE wsync_status reading_check_digests(wsync_update *update,
                                                  bool (*was_read)(const wsync_update *update,
                                                                   uint32_t tensor),
                                                  wsync_error *error);

/* Fails if any tensor is `damaged`. */
WSYNC_MUST_USE wsync_status reading_blame(const wsync_update *update, const name_sample *damaged,
                                          wsync_error *error);

/* The update has been read to its end: commits it, unless it was begun or held. */
WSYNC_MUST_USE wsync_status reading_finish(wsync_update *update, wsync_error *error);
/* `install` is optional; see update_commit_through. */
WSYNC_MUST_USE wsync_status reading_commit(wsync_update *update,
                                           wsync_status (*install)(void *context,
                                                                   wsync_error *error),
                                           void *context, wsync_error *error);

/* Gives `status`. If that is a failure, whose cause must be in the update's `failure`, it ends the
 * update, waits for the device, and copies the cause to `error`. */
wsync_status reading_conclude(wsync_update *update, wsync_status status, wsync_error *error);

#endif
