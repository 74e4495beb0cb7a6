/* Engines that halt at a known point of an update, so that a test can make something go wrong
 * there. */
#ifndef TESTS_END_TO_END_SHARDS_HALT_H
#define TESTS_END_TO_END_SHARDS_HALT_H

#include "tests/end_to_end/shards/sharded_job.h"

/* Loads its whole tensors, but stops its own process once every rank has been accepted and before
 * any chunk is read. halt_await returns when it has. */
child_process_step engine_load_after_stopping;
void halt_await(child_process *engine);

/* Polls, begins and applies. */
child_process_step engine_apply_uncommitted;
child_process_step engine_commit;

/* Posts `step`, if any, to `halted`, engine_receive to the other engines, and trainer_publish. */
void halt_start_update(int64_t version, child_process *halted, child_process_step *step);

/* That it says so, and that its destinations hold that version. */
void halt_expect_to_hold(child_process *engine, int64_t version);

#endif
