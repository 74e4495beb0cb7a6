/* Stands between a child process and its NCCL, fake or real: counts the calls, and makes some go
 * wrong. */
#ifndef TESTS_END_TO_END_HARNESS_NCCL_SPY_H
#define TESTS_END_TO_END_HARNESS_NCCL_SPY_H

#include "tests/end_to_end/harness/child_process.h"

/* In memory that the child process shares with the test. Calls are numbered from 1; 0 stands for
 * none. */
typedef struct nccl_spy {
    /* Set before it is planted. */
    char host[32]; /* NCCL_HOSTID; "" for one that it shares with no process on its card */
    int version_offset;
    bool is_mig_slice;   /* all such GPUs are parts of one card */
    bool reports_deaths; /* for the fake */
    /* The fake moves its bytes through shared memory. With an IPv4 address here, each call's bytes
     * also go there as they are, as NCCL's would go over its sockets. */
    char wire_address[16];

    _Atomic int held_open; /* these two wait, before NCCL sees them, until they are set to 0 */
    _Atomic int held_call;
    _Atomic bool is_holding;
    _Atomic int failing_call; /* and the next `failures` - 1 fail as a broken connection would */
    _Atomic int failures;

    _Atomic int opens;
    _Atomic int aborts;
    _Atomic int calls;
    _Atomic int broadcasts;
    _Atomic int sends;
    _Atomic bool stays_on_host; /* its last communicator was made to */
    uint64_t card_bytes; /* after nccl_spy_measure: its own on a fake card, and everyone's on a real
                            one */
} nccl_spy;

/* Before any child process starts. */
void nccl_spies_reset(void);
nccl_spy *nccl_spy_of(const child_process *watched);
void nccl_spy_await_hold(const child_process *watched);

/* Before the child process opens its handle. With a host of its own, NCCL lets it share a card. */
child_process_step nccl_spy_plant;
/* Also fills `seen.used`. */
child_process_step nccl_spy_measure;

#endif
