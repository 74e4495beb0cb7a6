/* Where a consumer's updates come from: the producer, or with apply = atomic the spare copy. The
 * consumer chooses one when it opens, and all that follows goes through this table.
 *
 * An input has a source for each producer rank that it reads. A source gives its pieces in chunks,
 * which lie either in a ring or in memory where every piece has an address.
 *
 * Only the caller's thread uses an input, without the event loop's lock. */
#ifndef CONSUMER_INPUT_INPUT_H
#define CONSUMER_INPUT_INPUT_H

#include "common/copy/plan_runner.h"
#include "common/tensor/name_sample.h"
#include "common/transport/resources.h"
#include "consumer/input/wants.h"
#include "consumer/machine/machine.h"

#define ANY_SOURCE SIZE_MAX

typedef struct input_source {
    /* Its chunks are ranges of this manifest's payload. Sources may share it, so only source_region
     * says where a piece lies in its tensor. */
    const manifest *pieces;
    rank_list list;        /* that has the pieces; or zeroed */
    size_t like;           /* the first source with the same `pieces` */
    const uint32_t *wants; /* that each piece is part of; NULL if piece i is want i */
    chunk_ring *ring;      /* NULL if `locate` gives addresses; there are then no digests */
    uint64_t layout;       /* changes whenever a plan no longer holds; 0 if none can be kept */
    bool can_lend;         /* a loader may be given a tensor where it lies */
    bool needs_digests;
    span digests; /* after its end: the sender's, one for each piece, or none */
} input_source;

typedef struct input_chunk {
    uint64_t index;
    byte_range range;
    span delta;  /* in place of the bytes; empty if they came */
    bool is_end; /* of its source; it has no bytes, and is not released */
} input_chunk;

/* What an output needs of an input. */
typedef struct input_needs {
    bool wants_shards;
    bool skips_tensors;
    const char
        *against_mapping;      /* static text: why it cannot read the producer's tensors; or NULL */
    const char *against_casts; /* the same, if those are not in the dtypes that are sent */

    const wsync_view *destinations; /* that the uses name; NULL in a load */
    wsync_device device;            /* that a load copies to */
    wsync_stream stream;

    /* NULL if it keeps no copy to apply a delta to. Called for each rank that could send one, with
     * any `route_problem`. Sets *why_full, to NULL if it asks for a delta. */
    wsync_status (*ask_for_delta)(void *context, const char *route_problem, const char **why_full,
                                  wsync_error *error);
    void *context;
} input_needs;

typedef struct input input;

typedef struct input_ops {
    /* Waits for an offer, and takes it. A failure with *is_taken set ends that update. */
    wsync_status (*poll)(input *self, int64_t longest, bool *is_taken, wsync_error *error);

    want_mode (*choose_mode)(const input *self, const input_needs *needs);
    /* Lists the sources, and accepts the update. */
    wsync_status (*open)(input *self, const want_list *wants, const input_needs *needs,
                         wsync_error *error);
    /* Waits for the next chunk of *source, or sets ANY_SOURCE to one that has a chunk or its end.
     * A manifest that did not come with the offer may grow. */
    wsync_status (*next)(input *self, plan_runner *runner, size_t *source, input_chunk *chunk,
                         wsync_error *error);
    /* Where a piece lies, for a source with no ring. */
    plan_side (*locate)(const input *self, size_t source, uint32_t piece);
    /* The next two are both NULL if no producer waits for the chunks. Every read of the source's
     * chunk has been queued on the runner's stream. */
    wsync_status (*release)(input *self, plan_runner *runner, size_t source, wsync_error *error);
    /* Acks the released chunks that the device has finished with. It may wait until that is all. */
    wsync_status (*ack)(input *self, bool waits_for_all, wsync_error *error);
    /* Optional. Asks the producer, and fails if it had gone on without this consumer. */
    wsync_status (*check_not_dropped)(input *self, wsync_error *error);
    /* Optional. Everything has been read and checked, and the device is idle. */
    wsync_status (*finish)(input *self, wsync_error *error);

    /* Waits for whoever must agree, and commits. See consumer_machine_prepare. */
    wsync_status (*commit)(input *self, bool confirms_later, wsync_error *error);
    /* With the lock held, in place of a commit. The device may still be at work. */
    void (*fail)(input *self, const wsync_error *cause);
    /* After either, once the device is idle. `failure` is NULL after a commit. */
    void (*end)(input *self, const wsync_error *failure);
    /* Optional. The machine's state has changed, other than at the end of an update. */
    void (*show_state)(input *self);
} input_ops;

/* The first member of each kind of input, which fills it in. */
struct input {
    const input_ops *ops;
    resources *resources;
    consumer_machine *machine; /* that has the consumer's state; under the event loop's lock */
    const char *transport;

    /* Of the update that was last taken. */
    offer offer;
    const manifest *tensors;
    uint64_t
        manifest_generation; /* the same for the same manifest; 0 if it comes with the chunks */
    bool is_touched;
    input_source *sources; /* once it is open */
    size_t source_count;
};

static inline bool input_has_manifest(const input *self) {
    return self->manifest_generation != 0;
}

static inline uint32_t source_want(const input_source *self, uint32_t piece) {
    return self->wants != NULL ? self->wants[piece] : piece;
}

static inline region source_region(const input_source *self, uint32_t piece) {
    return self->list.shared != NULL ? rank_list_region(self->list, piece)
                                     : manifest_region(self->pieces, piece);
}

/* Runs a statement on the machine with the lock held. */
#define INPUT_LOCKED(self, statement)                                                              \
    do {                                                                                           \
        event_loop_lock(&(self)->resources->event_loop);                                           \
        statement;                                                                                 \
        event_loop_unlock(&(self)->resources->event_loop);                                         \
    } while (0)

/* Whether a producer has welcomed its machine. */
bool input_has_joined(input *self);
/* Around work that takes a while but is sure to end, so that the producer waits for it. */
void input_set_busy(input *self, bool is_busy);
/* Before a write or a batch. From here on, any end but a commit leaves the consumer dirty. */
void input_touch(input *self);
/* What the consumer holds was found to be wrong. */
void input_mark_dirty(input *self);
void input_show_state(input *self);
/* Fails if any tensor is `damaged`. */
WSYNC_MUST_USE wsync_status input_report_damage(const input *self, const name_sample *damaged,
                                                wsync_error *error);
/* Gives the `verdict` on the bytes that were read, unless the consumer had been dropped by then. A
 * producer reuses its memory under a dropped reader, so the drop is then the real failure. */
WSYNC_MUST_USE wsync_status input_confirm_verdict(input *self, wsync_status verdict,
                                                  wsync_error *error);
/* Between steps of the caller's own: acks, shows the producer that the update advances, and fails
 * if the call is cancelled. It does not wait. */
WSYNC_MUST_USE wsync_status input_keep_up(input *self, wsync_error *error);

#endif
