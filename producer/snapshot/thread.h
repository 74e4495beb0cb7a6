/* The thread that sends snapshots, and serves the last one to consumers that lack it. Only the
 * caller's thread makes these calls, unless one says otherwise.
 *
 * Only the front buffers are ever sent, so consumers keep their mappings and packers their plans.
 * The caller writes there unless the thread needs them, and otherwise to the back, which the thread
 * copies to the front when it is free. */
#ifndef PRODUCER_SNAPSHOT_THREAD_H
#define PRODUCER_SNAPSHOT_THREAD_H

#include "producer/send/send.h"
#include "producer/snapshot/buffers.h"
#include "producer/snapshot/schedule.h"

typedef struct snapshot_thread snapshot_thread;

/* A snapshot that awaits its outcome. */
typedef struct snapshot_job {
    wsync_delivery *delivery; /* NULL if there is no job */
    snapshot_key key;
    uint64_t revision;
    bool is_disjoint;   /* the caller's tensors shared no memory, unless they were tied */
    uint32_t consumers; /* that must commit it */
    bool by_invitation; /* see delivery.h; it then goes to no late consumer by itself */
    buffer_side side;
    wsync_device gpu;
    wsync_error failure; /* why it cannot be sent, which the other ranks must learn */
    bool is_told;        /* the caller has had that failure */
} snapshot_job;

/* What changes when a snapshot has other tensors than the last. */
typedef struct layout_change {
    tensor_list list; /* its id is 0 if nothing changes */
    buffer_segment *unused;
} layout_change;

typedef enum stop_reason {
    STOP_NONE,
    STOP_FOR_PUBLISH,
    STOP_FOR_PARTIAL, /* which builds on the last snapshot, so that one's offer is not withdrawn */
    STOP_FOR_RELEASE,
    STOP_TO_DELIVER, /* a close, which waits for the consumers of the last snapshot */
    STOP_FOR_CLOSE   /* a close that the caller has cancelled */
} stop_reason;

/* The arguments must outlive it. The caller's own waits go by `callers`. */
WSYNC_MUST_USE wsync_status snapshot_thread_create(snapshot_thread **self, resources *own,
                                                   send_state *send,
                                                   const snapshot_buffers *buffers, waiter *callers,
                                                   wsync_error *error);
/* Delivers the last snapshot within `timeout` or gives it up, and ends the thread. */
void snapshot_thread_end(snapshot_thread *self);
/* After that, and once no consumer maps a snapshot. */
void snapshot_thread_destroy(snapshot_thread *self);

/* Gives the thread the use of `own` and `send`. */
WSYNC_MUST_USE wsync_status snapshot_thread_resume(snapshot_thread *self, wsync_error *error);
/* Takes them back, once every snapshot has its outcome and none is being served. */
WSYNC_MUST_USE wsync_status snapshot_thread_stop(snapshot_thread *self, stop_reason reason,
                                                 wsync_error *error);
/* While it is stopped: frees what it holds, once no consumer maps it. */
WSYNC_MUST_USE wsync_status snapshot_thread_release(snapshot_thread *self, wsync_error *error);

/* Waits for buffers that the caller may write. A snapshot that is still in them is superseded. */
WSYNC_MUST_USE wsync_status snapshot_thread_claim_side(snapshot_thread *self, buffer_side *side,
                                                       wsync_error *error);
/* Takes over both, and supersedes any job that it has not begun. */
void snapshot_thread_submit(snapshot_thread *self, const snapshot_job *job, layout_change *change);
/* Any thread: asks for another offer of the last snapshot, which must be one by invitation. Takes
 * over the delivery, and supersedes it if that snapshot is no longer there. */
void snapshot_thread_offer_again(snapshot_thread *self, wsync_delivery *delivery);

#endif
