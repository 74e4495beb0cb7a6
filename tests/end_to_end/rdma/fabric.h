/* A trainer and engines that name rdma, and use real UCX. */
#ifndef TESTS_END_TO_END_RDMA_FABRIC_H
#define TESTS_END_TO_END_RDMA_FABRIC_H

#include "tests/end_to_end/harness/fixture.h"
#include "tests/support/real_ucx.h"

/* A `timeout`, in seconds, for tests that wait for it. */
int fabric_timeout(void);

/* Each test is a case of its own. `on_gpu` adds one with rings on a real GPU. The loop index is
 * the fixture's. */
void fabric_add_test(Suite *suite, const char *name, const TTest *test, bool on_gpu);

/* Enters, and opens the fixture with the usual model. */
void fabric_open(int index);
/* For either end: names rdma, followed by `more`. Valid until the next call. */
const char *fabric_settings(const char *more);
/* The trainer waits for every engine that is connected, and needs one to commit. */
child_process *fabric_trainer(const char *more);
child_process *fabric_engine(const char *more);

/* Updates that every engine must commit over rdma. */
void fabric_sync(int64_t version);
void fabric_sync_thrice(void);

#endif
