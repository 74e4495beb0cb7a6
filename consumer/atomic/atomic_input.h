/* The input of a consumer with apply = atomic: the spare copy, which a thread of its own fills from
 * the producer. The ranks of a replica vote on what to take, and on how it ended. */
#ifndef CONSUMER_ATOMIC_ATOMIC_INPUT_H
#define CONSUMER_ATOMIC_ATOMIC_INPUT_H

#include "consumer/input/input.h"
#include "consumer/output/target.h"

/* `own` and `wanted` must outlive the input. Sets *self on failure too. */
WSYNC_MUST_USE wsync_status atomic_input_open(input **self, resources *own,
                                              const wsync_settings *chosen, const target *wanted,
                                              wsync_error *error);
/* Before an open update is aborted for a close: the other ranks will get no vote from this one. */
void atomic_input_leave(input *self, const char *reason);
/* Takes NULL. */
void atomic_input_close(input *self);

/* Between updates, after a bind or a select. */
WSYNC_MUST_USE wsync_status atomic_input_note_target(input *self, wsync_error *error);
void atomic_input_free_memory(input *self);
/* Whether a producer has welcomed the thread. */
bool atomic_input_has_joined(input *self);

#endif
