/* What a consumer has bound and selected, and whether the destinations still hold what was applied.
 */
#ifndef CONSUMER_OUTPUT_TARGET_H
#define CONSUMER_OUTPUT_TARGET_H

#include <weightsync/weightsync.h>

#include "common/copy/plan_runner.h"
#include "common/transport/resources.h"
#include "consumer/input/wants.h"
#include "consumer/output/binding.h"

/* Starts zeroed but for its first two members. */
typedef struct target {
    resources *resources;
    plan_runner *runner;
    binding binding;
    name_filter selection;
    uint64_t generation; /* rises when either of those changes */
    uint64_t binds;      /* rises with every bind, since new memory may have the old addresses */
    kept_plan reread_plan;
} target;

WSYNC_MUST_USE wsync_status target_bind(target *self, const wsync_view *views, size_t count,
                                        uint32_t flags, wsync_error *error);
WSYNC_MUST_USE wsync_status target_select(target *self, const char *const *patterns, size_t count,
                                          wsync_error *error);
/* The destinations are other memory than before, though they may have the same addresses. */
void target_note_new_memory(target *self);

static inline bool target_selects(const target *self, const char *name) {
    return selection_takes(&self->selection, name);
}

/* For a load: adds a use of each selected tensor from `first` on. */
WSYNC_MUST_USE wsync_status target_list_selected(const target *self, const manifest *tensors,
                                                 uint32_t first, want_list *wants,
                                                 wsync_error *error);

/* Before the host touches destinations that work on `stream` may still use. */
WSYNC_MUST_USE wsync_status target_await_caller(target *self, wsync_stream stream,
                                                wsync_error *error);

/* Rereads the destinations. The runner's digest number i is then that of destination i, unless that
 * is tied to an earlier one. */
WSYNC_MUST_USE wsync_status target_take_digests(target *self, wsync_stream stream,
                                                wsync_error *error);
/* Rereads them, and fails with WSYNC_ERR_CORRUPT if any differs from what was last applied.
 * `differs` is optional. */
WSYNC_MUST_USE wsync_status target_verify(target *self, wsync_stream stream,
                                          void (*differs)(void *context, const char *name),
                                          void *context, wsync_error *error);
bool target_has_digests(const target *self);

void target_free_memory(target *self);
void target_destroy(target *self);

#endif
