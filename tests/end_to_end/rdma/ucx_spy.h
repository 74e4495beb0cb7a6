/* Makes things go wrong at a chosen read of one engine, by standing between it and UCX. */
#ifndef TESTS_END_TO_END_RDMA_UCX_SPY_H
#define TESTS_END_TO_END_RDMA_UCX_SPY_H

#include <stdatomic.h>

#include "tests/end_to_end/harness/child_process.h"

/* Shared with the test. */
typedef struct ucx_spy {
    atomic_int connections; /* so far, like the next */
    atomic_int reads;

    atomic_int faulty_read; /* the number of the read at which the faults below begin;
                             * with 0 the signal comes just before a connection is made */
    atomic_int signal;      /* is sent once to `victim`, with that read unfinished */
    _Atomic pid_t victim;
    atomic_int failures;  /* how many reads fail */
    atomic_bool stalls;   /* no read finishes, until its connection is closed */
    atomic_bool corrupts; /* reads come from the wrong place */
    atomic_bool refuses_keys;
    atomic_bool is_other_release;
} ucx_spy;

/* Before any child process is started. There is one spy. */
ucx_spy *ucx_spy_create(void);
child_process_step ucx_spy_plant;

#endif
