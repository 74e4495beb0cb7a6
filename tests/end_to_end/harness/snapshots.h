/* A trainer that publishes without waiting. */
#ifndef TESTS_END_TO_END_HARNESS_SNAPSHOTS_H
#define TESTS_END_TO_END_HARNESS_SNAPSHOTS_H

#include "tests/end_to_end/harness/fixture.h"

/* Writes the script's version, takes a snapshot by the script's way in, and poisons the tensors. */
child_process_step trainer_snapshot;
/* Wait for the delivery of the script's version, for good or not at all, and take its report. */
child_process_step trainer_await_delivery;
child_process_step trainer_glance_at_delivery;

/* Fails if anything is offered within 0.4 s. */
child_process_step engine_expect_no_offer;

void snapshots_take(child_process *trainer, int64_t version);
void snapshots_expect(child_process *trainer, int64_t version, wsync_status status,
                      const char *text);
/* The engine must be offered this version next, and then hold it. */
void snapshots_receive(child_process *engine, int64_t version);
/* A snapshot that every engine receives, and that is delivered. */
void snapshots_sync(int64_t version);

#endif
