/* A trainer of several ranks in the fixture. The fixture's catalog has the whole tensors, and every
 * child process has a catalog of its own with its shards of them. */
#ifndef TESTS_END_TO_END_SHARDS_SHARDED_JOB_H
#define TESTS_END_TO_END_SHARDS_SHARDED_JOB_H

#include "tests/end_to_end/harness/fixture.h"

enum {
    MOST_RANKS = 5
};

typedef struct sharded_job {
    child_process *ranks[MOST_RANKS]; /* the first is the fixture's trainer */
    size_t count;
} sharded_job;

extern sharded_job trainers;

/* As fixture_case and fixture_gpu_case. */
TCase *sharded_job_case(Suite *suite, const char *name);
TCase *sharded_job_gpu_case(Suite *suite, const char *name);

/* These start child processes with empty catalogs, and open nothing. */
void sharded_job_cast_ranks(size_t count, const char *more);
child_process *sharded_job_cast_engine(const char *more);
/* In place of a rank that was killed, with its settings and catalog. */
child_process *sharded_job_recast_rank(size_t rank);

/* Adds all of `whole` to the catalog; the caller may then narrow its shape and offset. */
item *shard_add(catalog *into, const item *whole);
/* Adds part `index` of `parts` of every tensor, cut along `axis` or else its last. */
void shard_add_parts(catalog *into, int axis, size_t index, size_t parts);
uint64_t shard_bytes(const item *self, wsync_dtype dtype);

/* Opens the fixture with a small model, and ranks that hold its rows. */
void sharded_job_open(int index, size_t ranks, const char *more);
/* Opens an engine that wants part `index` of `parts` of the model's columns. */
child_process *sharded_job_engine(size_t index, size_t parts, const char *more);

void sharded_job_post(child_process_step *step);
/* Of every rank that is alive. */
void sharded_job_expect(wsync_status status, const char *text);
void sharded_job_do(child_process_step *step);
void sharded_job_set_version(int64_t version);
/* Posts engine_receive to every engine, and trainer_publish to every rank. */
void sharded_job_start_update(int64_t version);
/* An update that every engine must commit. */
void sharded_job_sync(int64_t version);
/* That every rank has the report of rank 0. */
void sharded_job_expect_one_report(void);

#endif
