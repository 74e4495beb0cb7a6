/* A trainer and engines that have NCCL, fake or real, each behind a spy. On one card each process
 * poses as a host of its own. */
#ifndef TESTS_END_TO_END_NCCL_FLEET_H
#define TESTS_END_TO_END_NCCL_FLEET_H

#include "tests/end_to_end/harness/fixture.h"
#include "tests/end_to_end/harness/nccl_spy.h"

/* The loop index. */
typedef enum variant {
    FAKE,
    FAKE_THAT_SEES_DEATHS,
    REAL
} variant;

TCase *fleet_case(Suite *suite, const char *name, bool on_gpu);
/* Each test is a case of its own, since real NCCL takes seconds to connect. */
void fleet_add_test(Suite *suite, const char *name, const TTest *test, variant last_fake,
                    bool on_gpu);

/* With the usual model, and no process yet. */
void fleet_open_fixture(variant chosen);
/* The same, with a trainer that names nccl and has the settings in `more`. It waits for every
 * engine that is connected, and needs one to commit. */
void fleet_open(variant chosen, const char *more, size_t engines);
/* Another such trainer, not yet open, with chunks that suit that model. */
child_process *fleet_cast_trainer(variant chosen, const char *more);

/* Plants the spy in a process that has been cast, and then runs `open` there. */
child_process *fleet_equip(child_process *self, child_process_step *open);
child_process *fleet_add_engine(const char *more);

/* In a process that has been cast, and has not used NCCL yet. `variables` is such as
 * "NCCL_PROTO=Simple NCCL_ALGO=Ring". */
void fleet_set_variables(child_process *self, const char *variables);

enum {
    FLEET_MOST_RANKS = 16
};

/* A trainer of several ranks, each with an equal run of the fixture's tensors. `variables` is as
 * above. */
void fleet_open_ranks(int count, const char *more, const char *variables);
child_process *fleet_rank(int rank);
/* Rank 0 is the fixture's trainer. These make the others publish in step with it. */
void fleet_post_to_followers(int64_t version);
void fleet_expect_followers(void);

/* The first `rows` of each of these tensors of the fixture. */
catalog *fleet_part_of_model(size_t first, size_t end, int64_t rows);
/* Opens an engine that has been cast, with those as its shards. */
child_process *fleet_open_engine_for(child_process *self, catalog *wanted);

nccl_spy *fleet_trainer_spy(void);
usage fleet_usage_of(child_process *self);

/* Updates that every engine must commit over nccl. */
void fleet_sync(int64_t version);
void fleet_sync_thrice(void);

/* Returns when the process has queued some of the update's chunks, and the others wait for it. */
void fleet_start_and_hold(int64_t version, child_process *engine);
void fleet_expect_loss(const child_process *lost, const char *reason);
/* `except` may be NULL. */
void fleet_expect_commits(int64_t version, const child_process *except);

#endif
