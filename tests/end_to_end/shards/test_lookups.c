/* A producer that goes by a name. Heartbeats must not wait for a name server, and the name may come
 * to mean another address. */
#include <dlfcn.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

#include "consumer/handle.h"
#include "tests/end_to_end/shards/sharded_job.h"
#include "tests/support/isolation.h"

#define HOST "trainer.test"

static atomic_bool *has_moved; /* shared with the child processes */

/* In the engine's process, once it has joined rank 0. */
static event_loop *_Atomic watched;
static atomic_int lookups;
static atomic_int lookups_under_lock;

static bool can_lock(event_loop *self) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 10;
    return pthread_mutex_timedlock(&self->lock, &deadline) == 0 &&
           pthread_mutex_unlock(&self->lock) == 0;
}

/* Takes the place of the C library's, for ZeroMQ too. HOST is a loopback address, and no other name
 * is known, so no name server is ever asked. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int getaddrinfo(const char *host, const char *port,
                                                       const struct addrinfo *wanted,
                                                       struct addrinfo **found) {
    bool is_ours = host != NULL && strcmp(host, HOST) == 0;
    if (is_ours && watched != NULL) {
        lookups++;
        lookups_under_lock += lookups_under_lock == 0 && !can_lock(watched);
    }
    __typeof__(getaddrinfo) *real = NULL;
    void *symbol = dlsym(RTLD_NEXT, "getaddrinfo");
    memcpy((void *)&real, (const void *)&symbol, sizeof symbol);
    struct addrinfo numeric = wanted != NULL ? *wanted : (struct addrinfo){0};
    numeric.ai_flags |= AI_NUMERICHOST;
    return real(!is_ours ? host : *has_moved ? "127.0.0.2" : "127.0.0.1", port, &numeric, found);
}

static void open_fixture(int port) {
    has_moved =
        mmap(NULL, sizeof *has_moved, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(has_moved != MAP_FAILED);
    fixture_open(HOST_BY_TCP);
    catalog_add_model(fixture.items);
    snprintf(fixture.endpoint, sizeof fixture.endpoint, "tcp://" HOST ":%d", port);
}

static void cast_two_ranks(const char *more) {
    sharded_job_cast_ranks(2, more);
    for (size_t rank = 0; rank < 2; rank++) {
        shard_add_parts(trainers.ranks[rank]->script.items, 0, rank, 2);
    }
}

static wsync_status poll_and_watch(child_process *self, wsync_error *error) {
    TRY(engine_poll(self, error));
    watched = &self->own.consumer->resources.event_loop;
    return WSYNC_OK;
}

static wsync_status check_lookups(child_process *self, wsync_error *error) {
    (void)self;
    watched = NULL;
    if (lookups_under_lock > 0) {
        return error_set(error, WSYNC_ERR_INVALID,
                         "a name was looked up under the event loop's lock");
    }
    /* For rank 1's control connection, and for each rank's stripes. */
    return lookups == 3 ? WSYNC_OK : error_set(error, WSYNC_ERR_INVALID, "%d lookups", lookups);
}

START_TEST(further_connections_share_a_lookup_that_holds_no_lock) {
    open_fixture(0);
    cast_two_ranks("security=none");
    fixture_do(trainers.ranks[0], trainer_open_handle);
    snprintf(fixture.endpoint, sizeof fixture.endpoint, "%s", trainers.ranks[0]->seen.endpoint);
    child_process_script *follower = &trainers.ranks[1]->script;
    snprintf(follower->settings, sizeof follower->settings,
             "endpoint=%s transport=tcp timeout=60 security=none rank=1 world_size=2",
             fixture.endpoint);
    fixture_do(trainers.ranks[1], trainer_open_handle);
    sharded_job_do(trainer_remake_tensors);
    child_process *engine = sharded_job_engine(0, 1, "security=none stripes=4");

    sharded_job_set_version(1);
    sharded_job_post(trainer_publish);
    fixture_do(engine, poll_and_watch);
    fixture_do(engine, engine_read);
    sharded_job_expect(WSYNC_OK, "");
    fixture_do(engine, check_lookups);
}
END_TEST

/* In a network of its own, where the ports are free. */
START_TEST(every_rank_is_found_again_when_the_trainer_restarts_at_another_address) {
    if (!isolation_enter_network("10.77.0.1")) {
        printf("skipped: this system allows no namespaces\n");
        return;
    }
    open_fixture(7000);
    cast_two_ranks("security=none base_port=7100");
    sharded_job_do(trainer_open);
    sharded_job_engine(0, 1, "security=none");
    sharded_job_sync(1);

    for (size_t rank = 0; rank < 2; rank++) {
        fixture_signal(trainers.ranks[rank], SIGKILL);
    }
    *has_moved = true;
    for (size_t rank = 0; rank < 2; rank++) {
        fixture_do(sharded_job_recast_rank(rank), trainer_open);
    }
    sharded_job_sync(2);
    sharded_job_sync(3);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *names = sharded_job_case(suite, "cpu");
    tcase_add_test(names, further_connections_share_a_lookup_that_holds_no_lock);
    tcase_add_test(names, every_rank_is_found_again_when_the_trainer_restarts_at_another_address);
}
