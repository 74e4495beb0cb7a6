#include "tests/common/collective/team.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/identity.h"

enum {
    MOST_RANKS = 32
};

static pthread_barrier_t *barrier;

void team_fail(const char *file, int line, int rank, const char *format, ...) {
    char text[1400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    /* Check keeps only one message, and the first failure may not be the one that shows the
     * cause. */
    fprintf(stderr, "%s:%d: rank %d: %s\n", file, line, rank, text);
    ck_abort_msg("%s:%d: rank %d: %s", file, line, rank, text);
    abort();
}

wsync_settings *team_settings(member *self) {
    char rank[16];
    char ranks[16];
    snprintf(rank, sizeof rank, "%d", self->rank);
    snprintf(ranks, sizeof ranks, "%d", self->ranks);
    const char *const values[][2] = {
        {"rank", rank},
        {"world_size", ranks},
        {"endpoint", self->team->endpoint},
        {"timeout", self->team->timeout ? self->team->timeout : "40s"},
        {"accept_timeout", "40s"},
    };
    wsync_settings *made = NULL;
    expect_ok(wsync_settings_create(WSYNC_ROLE_GROUP, &made, &self->error));
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        expect_ok(wsync_settings_set(made, values[i][0], values[i][1], &self->error));
    }
    return made;
}

void team_barrier(member *self) {
    (void)self;
    pthread_barrier_wait(barrier);
}

static void *run_member(void *context) {
    member *self = context;
    const team *plan = self->team;
    self->arena = testbed_allocate(self->device, plan->arena_size);
    self->staging = malloc(plan->arena_size);
    self->stream = testbed_stream_create(self->device);
    if (!plan->unopened) {
        wsync_settings *given = team_settings(self);
        team_barrier(self); /* so that a short timeout does not count the start of CUDA */
        expect_ok(group_open_tuned(given, plan->tuning, &self->group, &self->error));
        wsync_settings_destroy(given);
    }
    plan->body(self);
    wsync_group_close(self->group);
    testbed_stream_destroy(self->device, self->stream);
    testbed_release(self->device, self->arena);
    free(self->staging);
    return NULL;
}

static void run_threads(member *members, int ranks) {
    pthread_t threads[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        member *self = &members[rank];
        expect(pthread_create(&threads[rank], NULL, run_member, self) == 0, "it has no thread");
    }
    for (int rank = 0; rank < ranks; rank++) {
        pthread_join(threads[rank], NULL);
    }
}

static void run_processes(member *members, const team *plan) {
    int each = LARGER(plan->per_process, 1);
    int count = 0;
    pid_t processes[MOST_RANKS];
    for (int first = 0; first < plan->ranks; first += each, count++) {
        processes[count] = fork();
        if (processes[count] == 0) {
            /* NCCL refuses two ranks on one card of one host. */
            char host[32];
            snprintf(host, sizeof host, "test-host-%d", count);
            setenv("NCCL_HOSTID", host, 1);
            setenv("NCCL_SOCKET_IFNAME", "lo", 1);
            if (each == 1) {
                run_member(&members[first]);
            } else {
                run_threads(&members[first], SMALLER(each, plan->ranks - first));
            }
            _exit(EXIT_SUCCESS);
        }
    }
    /* In the order in which they end. On a failure, Check ends the rest. */
    for (int left = count; left > 0; left--) {
        int status = 0;
        pid_t ended = wait(&status);
        int index = 0;
        while (index < count - 1 && processes[index] != ended) {
            index++;
        }
        bool as_planned = plan->killed >> index & 1
                              ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL
                              : status == 0;
        ck_assert_msg(ended > 0 && as_planned, "the process of rank %d ended with status %#x",
                      index * each, status);
    }
}

void team_run(team plan) {
    /* Streams that share one of the driver's queues would wait for each other's kernels. */
    const char *enough = plan.threads || plan.per_process > 1 ? "32" : "4";
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", plan.queues ? plan.queues : enough, 1);
    unsetenv("MASTER_ADDR");
    char name[40];
    snprintf(name, sizeof name, "test-%016" PRIx64, identity_random());
    plan.endpoint = plan.endpoint ? plan.endpoint : name;
    plan.arena_size = plan.arena_size ? plan.arena_size : 4 << 20;

    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    barrier =
        mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(barrier != MAP_FAILED && plan.ranks <= MOST_RANKS);
    pthread_barrier_init(barrier, &shared, (unsigned)plan.ranks);

    member members[MOST_RANKS];
    for (int rank = 0; rank < plan.ranks; rank++) {
        members[rank] = (member){.team = &plan,
                                 .rank = rank,
                                 .ranks = plan.ranks,
                                 .device = plan.device + (plan.card_each ? rank : 0),
                                 .error = WSYNC_ERROR_INIT};
    }
    if (plan.threads) {
        run_threads(members, plan.ranks);
    } else {
        run_processes(members, &plan);
    }
    munmap(barrier, sizeof *barrier);
}

int team_free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    ck_assert(bind(probe, (struct sockaddr *)&address, size) == 0 &&
              getsockname(probe, (struct sockaddr *)&address, &size) == 0);
    close(probe);
    return ntohs(address.sin_port);
}

void member_write(member *self, void *target, const void *bytes, uint64_t size) {
    testbed_queue_copy(self->device, self->stream, target, bytes, size);
    testbed_synchronize(self->device, self->stream);
}

void member_read(member *self, void *bytes, const void *source, uint64_t size) {
    member_write(self, bytes, source, size);
}

wsync_view member_vector(const member *self, void *data, wsync_dtype dtype, const int64_t *count) {
    wsync_view view = WSYNC_VIEW_INIT;
    view.data = data;
    view.dtype = dtype;
    view.device = self->device;
    view.ndim = 1;
    view.shape = count;
    return view;
}
