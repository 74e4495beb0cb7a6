/* Engines with apply = atomic in the fixture. */
#ifndef TESTS_END_TO_END_ATOMIC_STEPS_H
#define TESTS_END_TO_END_ATOMIC_STEPS_H

#include "tests/end_to_end/harness/fixture.h"

/* Opens one, and binds its tensors. */
child_process *atomic_engine(const char *more);

/* Publishes with no engine's help; every engine must stage the version. */
void atomic_publish(int64_t version);
/* Every engine then takes the script's version. */
void atomic_receive(void);
void atomic_expect_holding(child_process *engine, int64_t version);

/* Fails if a poll that does not wait offers anything. */
child_process_step engine_find_nothing;
/* Applies whatever a poll that does not wait offers, and compares every byte with the version that
 * the consumer then claims. */
child_process_step engine_take_any;
child_process_step engine_decline;

#endif
