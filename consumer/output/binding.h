/* A consumer's destinations, and which of an update's tensors goes into each. */
#ifndef CONSUMER_OUTPUT_BINDING_H
#define CONSUMER_OUTPUT_BINDING_H

#include "common/shard/overlaps.h"
#include "common/tensor/name_filter.h"

typedef struct assignment {
    uint32_t tensor; /* NO_TENSOR if none is read for this destination */
    /* If not, another name already writes the same memory, and this one must equal it. */
    bool stores;
} assignment;

/* What a destination's memory holds. Tied destinations use their original's. */
typedef struct destination_state {
    uint32_t writer; /* the tensor of the current match; NO_TENSOR for none */
    bool has_digest; /* of what was last applied */
    uint64_t digest;
} destination_state;

/* Whether any of an original's names has a destination. */
typedef enum tie_interest {
    TIE_UNKNOWN,
    TIE_WANTED,
    TIE_UNWANTED
} tie_interest;

/* What an update is matched by. */
typedef struct matching {
    const manifest *tensors;
    const name_filter *selection;
    bool partial;
    bool may_cast;
} matching;

/* Starts zeroed. */
typedef struct binding {
    view_list list; /* its `views` are NULL until something is bound */
    uint32_t flags;
    bool has_host_tensors;
    destination_state *states;
    overlaps overlaps;

    assignment *assignments; /* for each destination */
    uint32_t *firsts; /* for each tensor matched so far, the first destination with its name */
    size_t matched;
    size_t capacity;
    bool casts;
    bool compares;
    bool writes_any;
    bool writes_shared;     /* memory that may be part of another destination too */
    uint64_t skipped_bytes; /* of the update, that are for no destination */
    uint8_t *wanted_ties; /* for each original: a tie_interest, so that its names are walked once */
    size_t tie_capacity;
} binding;

/* On failure it is unchanged. */
WSYNC_MUST_USE wsync_status binding_replace(binding *self, const wsync_view *views, size_t count,
                                            wsync_error *error);

/* Gives whether they differ from the last. */
bool binding_set_flags(binding *self, uint32_t flags);

/* Forgets the match. */
void binding_start(binding *self);
/* Matches the tensors that are new since the last call. If they are the `last`, it also checks that
 * no destination is left out. */
WSYNC_MUST_USE wsync_status binding_match(binding *self, const matching *by, bool last,
                                          wsync_error *error);

/* Walks the destinations that a matched tensor is read for: starts with NO_TENSOR, and gives
 * NO_TENSOR after the last. */
uint32_t binding_next(const binding *self, uint32_t tensor, uint32_t destination);

static inline destination_state *binding_destination_state(const binding *self,
                                                           uint32_t destination) {
    return &self->states[self->list.described.entries[destination].original];
}

static inline bool binding_is_shared(const binding *self, uint32_t destination) {
    return self->overlaps.is_shared != NULL &&
           self->overlaps.is_shared[self->list.described.entries[destination].original];
}

/* After the last match, if the producer's `tensors` share memory only by their ties: fails if two
 * destinations that overlap are not to get the same elements there. */
WSYNC_MUST_USE wsync_status binding_check_overlaps(const binding *self, const manifest *tensors,
                                                   wsync_error *error);

/* Notes what the matched destinations now hold, from `digests`, which has one for each. Fails if
 * names that are tied here were sent different values. */
WSYNC_MUST_USE wsync_status binding_record_digests(binding *self, const manifest *tensors,
                                                   const uint64_t *digests, wsync_error *error);
/* The destinations may no longer hold what was applied. */
void binding_forget_digests(binding *self);
void binding_destroy(binding *self);

/* An empty selection takes every name. */
static inline bool selection_takes(const name_filter *selection, const char *name) {
    return selection->patterns.count == 0 || name_filter_matches(selection, name);
}

/* Fails if a pattern matches none of the tensors. */
WSYNC_MUST_USE wsync_status selection_check(const name_filter *selection, const manifest *tensors,
                                            wsync_error *error);

#endif
