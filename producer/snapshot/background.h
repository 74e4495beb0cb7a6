/* Publishing without waiting, as the rest of the producer sees it. Only the caller's thread calls
 * these.
 *
 * From a snapshot until background_stop the background is active: its worker owns the update, the
 * lanes, the rank group and the resources, and the caller only the lists `registered` and
 * `transient`. */
#ifndef PRODUCER_SNAPSHOT_BACKGROUND_H
#define PRODUCER_SNAPSHOT_BACKGROUND_H

#include "producer/producer.h"

typedef enum stop_reason {
    STOP_NONE,
    STOP_FOR_PUBLISH,
    STOP_FOR_PARTIAL, /* which builds on the last snapshot, so that does not give way */
    STOP_FOR_RELEASE,
    STOP_TO_DELIVER, /* a close, which waits for the consumers of the last snapshot */
    STOP_FOR_CLOSE   /* one that the caller has cancelled */
} stop_reason;

bool background_is_active(const wsync_producer *producer);
/* The resources whose GPU and waiter the caller may use. */
resources *background_callers_resources(wsync_producer *producer);

/* Returns once every snapshot has its outcome, and none is served. */
WSYNC_MUST_USE wsync_status background_stop(wsync_producer *producer, stop_reason reason,
                                            wsync_error *error);
/* Stops, and frees the snapshots. */
WSYNC_MUST_USE wsync_status background_release(wsync_producer *producer, wsync_error *error);
/* Delivers the last snapshot within `timeout` or gives it up, and ends the worker. */
void background_end(wsync_producer *producer);
/* After that, once the lanes are gone. */
void background_destroy(wsync_producer *producer);

/* Whether a snapshot has been begun, and neither finished nor aborted. */
bool background_is_adding(const wsync_producer *producer);
WSYNC_MUST_USE wsync_status background_add(wsync_producer *producer, const wsync_view *view,
                                           wsync_stream stream, wsync_error *error);
/* Does nothing unless it is adding. */
void background_abort(wsync_producer *producer, const char *reason);

#endif
