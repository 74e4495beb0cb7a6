/* Moves a model's weights from a producer to its consumers.
 *
 * One thread at a time may use a producer or a consumer (with its update); only the calls marked
 * "any thread" may overlap another. Handles do not survive fork. Each end works with host memory
 * and at most one GPU. GPU work is queued on the stream that the call is given. */
#ifndef WEIGHTSYNC_WEIGHTSYNC_H
#define WEIGHTSYNC_WEIGHTSYNC_H

#include <weightsync/settings.h>
#include <weightsync/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of a consumer. */
typedef enum wsync_state {
    WSYNC_EMPTY = 0,    /* has never been written */
    WSYNC_READY = 1,    /* holds a whole version */
    WSYNC_UPDATING = 2, /* between accepting an update and its end */
    WSYNC_DIRTY = 3     /* partly overwritten: do not serve until a full update commits */
} wsync_state;

/* ---- Reports ---- */

typedef enum wsync_outcome {
    WSYNC_COMMITTED = 1,
    WSYNC_FAILED = 2,
    WSYNC_BUSY = 3, /* connected, but did not accept in time; it keeps its version */
    WSYNC_STAGED =
        4 /* has it whole in its spare copy (apply = atomic), but does not serve it yet */
} wsync_outcome;

typedef struct wsync_consumer_report {
    size_t struct_size;
    const char *name;
    wsync_outcome outcome;
    wsync_status status;     /* the kind of failure; WSYNC_OK if it committed */
    const char *reason;      /* why it did not commit; "" if it did */
    const char *transport;   /* "" if it never accepted */
    const char *passed_over; /* why each faster transport was not used; "" if there is none */
    uint64_t bytes;          /* that it received, from all the producer's ranks */
    const char *why_full;    /* with `delta`, why it got full data instead; otherwise "" */
    uint64_t loader_tensors; /* what it gave wsync_update_report_loader; otherwise 0 and "" */
    const char *why_loader;
} wsync_consumer_report;

/* Allocated by the library. */
typedef struct wsync_report {
    size_t struct_size;
    int64_t version;
    uint64_t tensors;
    uint64_t bytes; /* of the tensors as sent; tied names count once */
    uint64_t
        wire_bytes; /* sent by all ranks; once for consumers that share a ring or a broadcast */
    double seconds; /* the whole call; the sum of the next three */
    double waiting_seconds;  /* for consumers to connect, map and accept */
    double planning_seconds; /* checking views, building plans and allocating rings */
    double copying_seconds;  /* from the first chunk to the last commit */
    size_t committed;        /* how many of `consumers` committed */
    size_t consumer_count;
    const wsync_consumer_report *const *consumers;
    size_t staged; /* how many staged it instead; they too count towards the `consumers` setting */
} wsync_report;

WSYNC_API void wsync_report_destroy(wsync_report *report);

/* ---- Producer ---- */

typedef struct wsync_producer wsync_producer;

typedef struct wsync_publish_options {
    size_t struct_size;
    int64_t version;     /* any label; it need not rise */
    wsync_stream stream; /* the tensors are read after the work already queued here */
    bool partial; /* only the tensors that changed: commits only where the others are up to date */
    uint32_t consumers; /* in place of the setting of that name, unless 0; rank 0's counts */
    /* Optional; it makes the update one by invitation, which only those get that are named to
     * wsync_producer_invite. It is called once, on rank 0 and the publishing thread, when the
     * tensors have been checked and the ranks have met. `listing` stays the same for as long as the
     * names, dtypes and shapes do, and is 0 if they are not known. It may take as long as it needs,
     * and `accept_timeout` counts from its return. A failure, with its message in `error`, aborts
     * the update. It may make only the calls that are marked "any thread". Not for snapshots. */
    wsync_status (*before_offer)(void *context, uint64_t listing, wsync_error *error);
    void *context;
} wsync_publish_options;
#define WSYNC_PUBLISH_OPTIONS_INIT                                                                 \
    { sizeof(wsync_publish_options), 0, NULL, false, 0, NULL, NULL }

/* Binds the endpoint and returns; consumers connect in the background. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_open(const wsync_settings *settings,
                                                          wsync_producer **producer,
                                                          wsync_error *error);
/* Aborts an open update, gives a snapshot that awaits its outcome up to `timeout` to be delivered,
 * asks consumers to unmap, waits briefly for that, and frees everything. */
WSYNC_API void wsync_producer_close(wsync_producer *producer);

/* The endpoint that consumers should use, with the real port if 0 was asked for. Any thread. */
WSYNC_API const char *wsync_producer_endpoint(const wsync_producer *producer);

/* Makes the current or next wait return WSYNC_ERR_CANCELLED. Any thread, or a signal handler. */
WSYNC_API void wsync_producer_cancel(wsync_producer *producer);

/* Names the tensors that wsync_producer_publish sends. Consumers may map them (cuda-direct), so
 * their memory must stay allocated until an unregister, or a register of other views, succeeds.
 * Only pages from cuMemCreate may be unmapped between publishes, and others mapped in their place.
 * Registering the same views again costs only the comparison. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_register(wsync_producer *producer,
                                                              const wsync_view *views, size_t count,
                                                              wsync_error *error);
/* Returns once no consumer maps the tensors. On failure they are still registered. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_unregister(wsync_producer *producer,
                                                                wsync_error *error);

/* Optional, for a caller that has a millisecond's work to do before it publishes: wakes the
 * consumers that wait in a poll meanwhile. It never waits, and promises them nothing. */
WSYNC_API void wsync_producer_alert(wsync_producer *producer);

/* Sends the registered tensors, and succeeds if at least `consumers` consumers commit. They may be
 * changed again once it returns. `report` is optional; it is set on failure too, or to NULL if the
 * update was never offered, and the caller destroys it. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_publish(wsync_producer *producer,
                                                             const wsync_publish_options *options,
                                                             wsync_report **report,
                                                             wsync_error *error);

/* The same for tensors that need outlive only this call. The plan is kept for the next call with
 * equal views. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_publish_views(
    wsync_producer *producer, const wsync_view *views, size_t count,
    const wsync_publish_options *options, wsync_report **report, wsync_error *error);

/* In place of a publish, for a rank that cannot make it: waits for the other ranks as a publish
 * does, and fails theirs with `reason`. All can then publish again. As after any full publish that
 * failed, a full one must come before a partial one, and that is why one rank alone calls it. */
WSYNC_API void wsync_producer_decline(wsync_producer *producer, const char *reason);

/* One tensor at a time: begin, add each, then finish or abort.
 *
 * When add returns, a host tensor has been read, and the read of a GPU tensor is queued on
 * `stream`, so later work on that stream may overwrite or reuse it. The first add waits for the
 * consumers. After a failed add the update is over: further adds fail at once, and finish returns
 * the same error with the report. Its names are then unknown, so a full update must follow. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_begin(wsync_producer *producer,
                                                           const wsync_publish_options *options,
                                                           wsync_error *error);
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_add(wsync_producer *producer,
                                                         const wsync_view *view,
                                                         wsync_stream stream, wsync_error *error);
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_finish(wsync_producer *producer,
                                                            wsync_report **report,
                                                            wsync_error *error);
WSYNC_API void wsync_producer_abort(wsync_producer *producer, const char *reason);

/* In place of begin, for a caller that knows what it will add: consumers then have the list with
 * the offer. The views need no data. A tensor that is not the next of the list fails the update,
 * and so does a finish before its end. Shards and several ranks need this call. With several ranks
 * it waits for the consumers, in place of the first add, and uses the GPU that the views name. */
WSYNC_API WSYNC_MUST_USE wsync_status
wsync_producer_begin_listed(wsync_producer *producer, const wsync_view *views, size_t count,
                            const wsync_publish_options *options, wsync_error *error);

/* Frees the rings and the snapshots once every consumer has unmapped them. The next update
 * allocates them again. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_release(wsync_producer *producer,
                                                             wsync_error *error);

/* ---- Steering an update ----
 *
 * Any thread may make these calls, also during a publish and in its `before_offer`. Only rank 0 of
 * a producer knows all consumers and decides who takes part, so make them there. */

typedef enum wsync_connection {
    WSYNC_CONNECTED = 0,
    WSYNC_SILENT = 1, /* for longer than `timeout` */
    WSYNC_LOST = 2
} wsync_connection;

/* A consumer's part in the open update. */
typedef enum wsync_step {
    WSYNC_STEP_NONE = 0,
    WSYNC_STEP_OFFERED = 1,
    WSYNC_STEP_CHECKED =
        2, /* wsync_update_find_unused found nothing, and it has not accepted yet */
    WSYNC_STEP_READING = 3, /* from its accept to its commit */
    WSYNC_STEP_COMMITTED = 4,
    WSYNC_STEP_FAILED = 5
} wsync_step;

typedef struct wsync_consumer_status {
    size_t struct_size;
    uint64_t id; /* random, and the same for the life of its handle */
    const char *name;
    wsync_connection connection;
    wsync_state state; /* WSYNC_UPDATING also from an abort until its answer to that */
    int64_t version;   /* if it is WSYNC_READY */
    wsync_step step;
    const char *error; /* why it last missed an update; "" if it never did */
} wsync_consumer_status;

/* Allocated by the library. */
typedef struct wsync_survey {
    size_t struct_size;
    size_t consumer_count;
    const wsync_consumer_status *const *consumers;
} wsync_survey;

/* What the producer knows of each consumer, without asking any. The caller destroys *survey. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_survey(wsync_producer *producer,
                                                            wsync_survey **survey,
                                                            wsync_error *error);
WSYNC_API void wsync_survey_destroy(wsync_survey *survey);

/* Offers the open update, which must have a `before_offer`, to the consumers with these ids. Once
 * that has returned, sending starts when all that are `awaited` have accepted or failed, and
 * `accept_grace` later if others are undecided. From then on this call does nothing. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_invite(wsync_producer *producer,
                                                            const uint64_t *ids, size_t count,
                                                            bool awaited, wsync_error *error);

/* Fails these consumers and their replicas in the open update, unless they have been granted their
 * commit. If one is waiting in a poll, that poll returns WSYNC_ERR_ABORTED with `reason`. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_drop(wsync_producer *producer,
                                                          const uint64_t *ids, size_t count,
                                                          const char *reason, wsync_error *error);

/* ---- Publishing without waiting ----
 *
 * These calls copy the tensors into memory of the producer's own, and return once the copy is
 * complete. A thread sends that snapshot, and then offers it to every consumer that lacks it, until
 * the next publish of any kind, a release or the close. A snapshot cannot be partial.
 *
 * `delivery` is optional; it is set to NULL on failure, and otherwise the caller destroys it. */

typedef struct wsync_delivery wsync_delivery;

/* Of the registered tensors. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_snapshot(wsync_producer *producer,
                                                              const wsync_publish_options *options,
                                                              wsync_delivery **delivery,
                                                              wsync_error *error);
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_snapshot_views(
    wsync_producer *producer, const wsync_view *views, size_t count,
    const wsync_publish_options *options, wsync_delivery **delivery, wsync_error *error);

/* Around calls of wsync_producer_add, which then never wait for a consumer, and take shards too.
 * A rank that cannot make its snapshot begins and aborts one, which fails that of the others. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_begin_snapshot(
    wsync_producer *producer, const wsync_publish_options *options, wsync_error *error);
WSYNC_API WSYNC_MUST_USE wsync_status wsync_producer_finish_snapshot(wsync_producer *producer,
                                                                     wsync_delivery **delivery,
                                                                     wsync_error *error);

/* Gives what a publish that waits would have, or WSYNC_ERR_SUPERSEDED if a newer version came
 * before enough consumers had accepted, or WSYNC_ERR_PENDING after `seconds`, which may be
 * INFINITY. `report` is optional, and is set as by a publish, but the delivery owns it.
 * wsync_producer_cancel ends the wait; the observer is not called. Any thread, also after the
 * producer is closed. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_delivery_wait(wsync_delivery *delivery, double seconds,
                                                          const wsync_report **report,
                                                          wsync_error *error);
/* Whether a wait would return at once. Any thread. */
WSYNC_API bool wsync_delivery_is_done(wsync_delivery *delivery);
/* The snapshot is sent all the same. NULL is allowed. */
WSYNC_API void wsync_delivery_destroy(wsync_delivery *delivery);

/* ---- Consumer ----
 *
 * With apply = atomic, a thread of the consumer's takes each version into a spare copy of what is
 * bound and selected at that time, or with nothing bound of the selected whole tensors. A poll
 * offers only a complete copy, and reading it needs no producer. In a replica, a poll and the end
 * of an update are then collective: all ranks make the same calls. See docs/internals/atomic.md. */

typedef struct wsync_consumer wsync_consumer;
typedef struct wsync_update wsync_update;

/* Returns at once; the producer may start before or after. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_consumer_open(const wsync_settings *settings,
                                                          wsync_consumer **consumer,
                                                          wsync_error *error);
WSYNC_API void wsync_consumer_close(wsync_consumer *consumer);

/* Makes the current or next wait return WSYNC_ERR_CANCELLED. Any thread, or a signal handler. */
WSYNC_API void wsync_consumer_cancel(wsync_consumer *consumer);

/* `version` is optional, and written only when the state is WSYNC_READY. Any thread. */
WSYNC_API wsync_state wsync_consumer_state(wsync_consumer *consumer, int64_t *version);

/* The transport of the last accepted update, or "". */
WSYNC_API const char *wsync_consumer_transport(const wsync_consumer *consumer);

enum {
    WSYNC_ALLOW_MISSING = 1,    /* a destination that the producer does not send is left alone */
    WSYNC_ALLOW_UNEXPECTED = 2, /* a tensor with no destination is skipped */
    WSYNC_CAST = 4              /* floats are converted, whatever the `cast` setting is */
};

/* Names the destinations that wsync_update_apply writes, in place of any earlier ones. Their memory
 * must be valid during apply and verify. Binding the same views again costs only the comparison,
 * but the next partial update then rereads those that it leaves out. So bind again whenever the
 * memory is new, even at the old addresses. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_consumer_bind(wsync_consumer *consumer,
                                                          const wsync_view *views, size_t count,
                                                          uint32_t flags, wsync_error *error);

/* Takes only the tensors whose name equals one of `patterns` or matches it as a shell pattern;
 * other tensors and destinations are ignored. A pattern that matches nothing fails a full update.
 * A count of 0 selects everything again. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_consumer_select(wsync_consumer *consumer,
                                                            const char *const *patterns,
                                                            size_t count, wsync_error *error);

/* Waits up to `seconds` for an offer, and sets *update to NULL if there is none. With
 * WSYNC_ACCEPT_TIMEOUT it waits for `accept_timeout`, and no offer is WSYNC_ERR_TIMEOUT.
 * Nothing is accepted or written yet. The consumer owns the update, until its next poll. With
 * apply = atomic it fails, once, if staging did for a reason that waiting cannot mend. */
#define WSYNC_ACCEPT_TIMEOUT (-1.0)
WSYNC_API WSYNC_MUST_USE wsync_status wsync_consumer_poll(wsync_consumer *consumer, double seconds,
                                                          wsync_update **update,
                                                          wsync_error *error);

/* Rereads the bound destinations, after the work on `stream`, and compares each with the digest of
 * what was last applied to it. If any differs, it returns WSYNC_ERR_CORRUPT, calls `differs`
 * (optional) with each name, and the consumer becomes dirty. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_consumer_verify(
    wsync_consumer *consumer, wsync_stream stream, void (*differs)(void *context, const char *name),
    void *context, wsync_error *error);

/* Frees the scratch memory that loading took, this consumer's own rings for tcp and nccl, and the
 * spare copy unless a version is in it or on its way there. The next update allocates them again.
 * NCCL's communicators are kept. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_consumer_release(wsync_consumer *consumer,
                                                             wsync_error *error);

/* ---- Updates ----
 *
 * An update is read once: by apply, by load, or by next_batch until its end. Any failure ends it,
 * tells the producer why, and leaves the consumer dirty if anything was written or handed over. */

WSYNC_API int64_t wsync_update_version(const wsync_update *update);
WSYNC_API bool wsync_update_is_partial(const wsync_update *update);
/* False if the producer adds tensors one at a time: they are then listed as they arrive. */
WSYNC_API bool wsync_update_has_manifest(const wsync_update *update);
/* A number for the list of tensors, which a later update has only if its list is the same. Without
 * a manifest it is 0, until the update has been read to its end and waits for its commit. */
WSYNC_API uint64_t wsync_update_listing(wsync_update *update);
WSYNC_API size_t wsync_update_tensor_count(const wsync_update *update);
/* Describes tensor `index`, with no data. Its pointers are valid until the update is read on. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_tensor(const wsync_update *update, size_t index,
                                                          wsync_view *view, wsync_error *error);

/* Writes the bound destinations after the work on `stream`, and commits. When it returns, the
 * device has finished, so any stream sees the new values. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_apply(wsync_update *update, wsync_stream stream,
                                                         wsync_error *error);

/* Whole tensors in the producer's order, complete when handed over. The array and the descriptions
 * belong to the library until the next batch is asked for. */
typedef struct wsync_batch {
    size_t struct_size;
    const wsync_view *views;
    size_t count;
} wsync_batch;

typedef struct wsync_load_options {
    size_t struct_size;
    wsync_stream stream; /* copies are queued here, and borrowed tensors must be read here */
    bool cpu_only;       /* hand over host memory, whatever the consumer's device */
    /* Sets `data` in each view to row-major memory on the view's device, which stays the caller's.
     * This or a later batch hands each tensor back under its name. If NULL, tensors are borrowed:
     * they are read-only, may be strided, and are valid until the next batch is asked for. */
    wsync_status (*allocate)(void *context, wsync_view *views, size_t count, wsync_error *error);
    void *context;
} wsync_load_options;
#define WSYNC_LOAD_OPTIONS_INIT                                                                    \
    { sizeof(wsync_load_options), NULL, false, NULL, NULL }

/* A failure, with its message in `error`, aborts the update and reaches the producer's report. */
typedef wsync_status (*wsync_load_callback)(void *context, const wsync_batch *batch,
                                            wsync_error *error);

/* Calls `callback` with each batch on this thread, and commits. `options` is optional. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_load(wsync_update *update,
                                                        const wsync_load_options *options,
                                                        wsync_load_callback callback, void *context,
                                                        wsync_error *error);

/* The same as a loop: sets *batch to NULL at the end, and commits then. Pass the same options each
 * time; only the stream may change. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_next_batch(wsync_update *update,
                                                              const wsync_load_options *options,
                                                              const wsync_batch **batch,
                                                              wsync_error *error);

/* After begin, reading the update does not commit it: commit or abort must follow, the first within
 * the producer's `timeout` of the last read. Any end but a commit leaves the consumer dirty. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_begin(wsync_update *update, wsync_error *error);
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_commit(wsync_update *update, wsync_error *error);
/* As after begin, reading does not commit, but this alone does not make the consumer dirty. For
 * `seconds` from now the producer is told that the consumer is at work, so `timeout` does not run.
 * It may be repeated at any point. A poll gives an update again that is only held. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_hold(wsync_update *update, double seconds,
                                                        wsync_error *error);
/* Takes the *count indices of the tensors that this rank does not use, waits until every rank of
 * its replica has called it, and leaves those that no rank uses, in rising order. Call it before
 * the update is read, or after that and before its commit. It writes nothing. Not for a replica
 * with apply = atomic. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_find_unused(wsync_update *update,
                                                               size_t *indices, size_t *count,
                                                               wsync_error *error);
/* Before the commit, for the producer's report: `count` tensors went through the engine's own
 * loader instead of being copied into place. With apply = atomic that report has already been
 * made. */
WSYNC_API WSYNC_MUST_USE wsync_status wsync_update_report_loader(wsync_update *update,
                                                                 uint64_t count, const char *why,
                                                                 wsync_error *error);
/* Ends or declines the update, and gives the producer `reason`. Does nothing if it has ended. */
WSYNC_API void wsync_update_abort(wsync_update *update, const char *reason);

#ifdef __cplusplus
}
#endif
#endif
