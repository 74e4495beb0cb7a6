/* Runs one function on every rank of a group, as processes, as threads or as a mix of both. */
#ifndef TESTS_COMMON_COLLECTIVE_TEAM_H
#define TESTS_COMMON_COLLECTIVE_TEAM_H

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/collective/tuning.h"
#include "tests/support/testbed.h"

typedef struct member {
    const struct team *team;
    int rank;
    int ranks;
    wsync_group *group; /* closed afterwards, unless it is NULL by then */
    wsync_device device;
    wsync_stream stream;
    char *arena;   /* on the device */
    char *staging; /* as many bytes on the host */
    wsync_error error;
} member;

typedef struct team {
    void (*body)(member *self);
    int ranks;
    bool threads;
    wsync_device device;
    bool card_each; /* rank r takes the GPU r places after `device` */
    group_tuning tuning;
    const char *timeout;  /* NULL for one that no test reaches */
    const char *endpoint; /* NULL for a new name */
    uint64_t arena_size;  /* 0 for 4 MiB */
    bool unopened;        /* the body opens what it needs */
    unsigned killed;      /* a bit for each process that must end by SIGKILL */
    int variant;          /* for the body */
    int per_process;      /* without `threads`: how many ranks are threads of each; 0 for one */
    const char *queues;   /* CUDA_DEVICE_MAX_CONNECTIONS; NULL for enough */
} team;

/* Returns once every rank has, and fails the test if any did not. */
void team_run(team plan);

/* The settings that the team opens with, for the caller to change and destroy. */
wsync_settings *team_settings(member *self);

/* A barrier for all ranks that does not use the group. */
void team_barrier(member *self);

/* A free TCP port on the loopback address. */
int team_free_port(void);

/* On the member's stream, and complete on return. */
void member_write(member *self, void *target, const void *bytes, uint64_t size);
void member_read(member *self, void *bytes, const void *source, uint64_t size);

/* A view of one dimension on the member's device, which borrows `count`. */
wsync_view member_vector(const member *self, void *data, wsync_dtype dtype, const int64_t *count);

/* Unlike Check's own, these are silent when they pass, so any process or thread may use them. They
 * need the member in scope as `self`, and the call is given its `error`. */
#define expect(condition, ...)                                                                     \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            team_fail(__FILE__, __LINE__, self->rank, __VA_ARGS__);                                \
        }                                                                                          \
    } while (0)
#define expect_ok(call) expect((call) == WSYNC_OK, "%s: %s", #call, self->error.message)
#define expect_failure(call, expected, text)                                                       \
    do {                                                                                           \
        wsync_status got = (call);                                                                 \
        expect(got == (expected) && strstr(self->error.message, text), "%s gave %s: %s", #call,    \
               wsync_status_name(got), got == WSYNC_OK ? "" : self->error.message);                \
    } while (0)

PRINTF_LIKE(4)
_Noreturn void team_fail(const char *file, int line, int rank, const char *format, ...);

#endif
