/* Each rank is a process with a listener and an event loop, as in a producer, and no consumers. */
#include <arpa/inet.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/collective/group.h"
#include "common/control/key.h"
#include "producer/ranks/endpoints.h"
#include "producer/ranks/exchange.h"
#include "tests/common/collective/team.h"
#include "tests/common/shard/holdings.h"
#include "tests/support/isolation.h"

enum {
    RANKS = 3
};

static struct {
    char endpoint[SETTINGS_TEXT_BYTES]; /* rank 0's, with its real port */
    char listening[RANKS][SETTINGS_TEXT_BYTES];
    pid_t processes[RANKS];
    atomic_bool has_restarted;
} * shared;

/* Of the rank that this process is. */
static resources own;
static rank_group ranks[1];
static rank_exchange exchanged;
static manifest held;
static rank_header header;
static span encoded;
static bool changed;
static int64_t accept_timeout = 60 * SECOND;
static bool apart; /* the ranks can share no memory */

static void on_message(void *context, channel_peer from, const message *received, int64_t now) {
    (void)context;
    (void)now;
    (void)received;
    rank_join_receive(&ranks->join, from);
}

static int64_t on_tick(void *context, int64_t now) {
    (void)context;
    return now + SECOND;
}

static void open_rank(member *self, const char *endpoint) {
    expect(!apart || unshare(CLONE_NEWIPC) == 0, "cannot leave the shared memory behind");
    wsync_settings *given = team_settings(self);
    own = (resources){.values = *settings_values(given)};
    wsync_settings_destroy(given);
    snprintf(own.values.endpoint, sizeof(own.values.endpoint), "%s", endpoint);
    snprintf(own.values.key_file, sizeof(own.values.key_file), "key");
    own.values.accept_timeout = accept_timeout;
    channel *listener = NULL;
    exchanged = (rank_exchange){.group = ranks};
    rank_group_init(ranks, &own);
    expect_ok(rank_endpoint_listen(&own.values, &listener, &self->error));
    event_loop_hooks hooks = {.receive = on_message, .tick = on_tick};
    expect_ok(event_loop_start(&own.event_loop, listener, &own.values, hooks, &self->error));
    snprintf(shared->listening[self->rank], SETTINGS_TEXT_BYTES, "%s", channel_endpoint(listener));
    shared->processes[self->rank] = getpid();
    hold(&held, "w", SHAPE(RANKS, 4), BLOCK(self->rank, self->rank + 1, 0, 4));
    header = (rank_header){.version = 1, .held = &held, .manifest_id = 1};
}

static void close_rank(void) {
    event_loop_stop(&own.event_loop);
    rank_group_destroy(ranks);
    rank_exchange_destroy(&exchanged);
    event_loop_destroy(&own.event_loop);
    manifest_destroy(&held);
}

static wsync_status exchange(member *self) {
    return rank_exchange_run(&exchanged, &header, &encoded, &changed, &self->error);
}

static wsync_status agree(member *self) {
    wsync_error outcome = WSYNC_ERROR_INIT;
    return rank_group_agree(ranks, &outcome, NULL, 0, &self->error);
}

/* Rank 0 opens first, since its port may be chosen for it. */
static void open_and_exchange(member *self) {
    if (self->rank == 0) {
        open_rank(self, self->team->endpoint);
        memcpy(shared->endpoint, shared->listening[0], SETTINGS_TEXT_BYTES);
    }
    team_barrier(self);
    if (self->rank != 0) {
        open_rank(self, shared->endpoint);
    }
    expect_ok(exchange(self));
    expect(changed, "the first shard map is not new");
    expect(self->ranks == 1 || rounds_share_memory(&ranks->group->rounds) == !apart,
           "the rounds take the wrong path");
}

static void run(team plan) {
    char folder[] = "/tmp/weightsync-ranks-XXXXXX";
    ck_assert(mkdtemp(folder) != NULL && chdir(folder) == 0);
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    wsync_error error = WSYNC_ERROR_INIT;
    assert_ok(key_create("key", &error));
    plan.ranks = plan.ranks != 0 ? plan.ranks : RANKS;
    plan.unopened = true;
    team_run(plan);
    ck_assert(unlink("key") == 0);
    ck_assert_msg(rmdir(folder) == 0, "the ranks left files in %s", folder);
}

/* ---- Updates ---- */

static void expect_shard_map(member *self) {
    shard_map found = {0};
    manifest same = {0};
    expect_ok(shard_map_decode(&found, encoded, &self->error));
    expect_ok(shard_map_holdings(&found, (size_t)self->rank, &same, &self->error));
    expect(found.rank_count == (size_t)self->ranks && manifests_are_equal(&same, &held),
           "the shard map has other holdings");
    const shard_map_rank_info *card = &found.rank_infos[self->rank];
    char expected[2 * SETTINGS_TEXT_BYTES];
    const char *listening = shared->listening[self->rank];
    const char *first = self->team->endpoint;
    bool is_anywhere = strstr(listening, "//*:") != NULL;
    snprintf(expected, sizeof(expected), "%.*s%s", is_anywhere ? (int)strlen(first) - 2 : 0, first,
             is_anywhere ? strrchr(listening, ':') : listening);
    expect(strcmp(card->endpoint, expected) == 0, "its card says %s, not %s", card->endpoint,
           expected);
    expect(card->host == identity_of_host() && card->has_gpu == header.has_gpu &&
               (!card->has_gpu || memcmp(card->gpu, header.gpu, sizeof(card->gpu)) == 0),
           "its card has another host or GPU");
    manifest_destroy(&same);
    shard_map_destroy(&found);
}

static void expect_broadcast(member *self, size_t size) {
    blob bytes = {0};
    for (size_t i = 0; i < (self->rank == 0 ? size : 5); i++) {
        expect(blob_append(&bytes, &(char){(char)(i % 101 + (size_t)self->rank)}, 1), "no memory");
    }
    expect_ok(rank_group_broadcast(ranks, &bytes, &self->error));
    expect(bytes.size == size, "%zu bytes came", bytes.size);
    for (size_t i = 0; i < size; i++) {
        expect(bytes.data[i] == (char)(i % 101), "byte %zu differs", i);
    }
    blob_destroy(&bytes);
}

static void publish_and_change(member *self) {
    /* A group that read these would not form. */
    setenv("RANK", "7", 1);
    setenv("WORLD_SIZE", "3", 1);
    setenv("MASTER_ADDR", self->rank == 0 ? "127.0.0.1" : "127.0.0.2", 1);
    setenv("MASTER_PORT", "none", 1);
    open_and_exchange(self);
    expect_shard_map(self);
    expect((ranks->group == NULL) == (self->ranks == 1), "the group is wrong");
    const size_t sizes[] = {0, 1, 1016, 1017, 600000};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        header.version++;
        expect_ok(exchange(self));
        expect(!changed, "nothing has changed");
        expect_broadcast(self, sizes[i]);
    }
    wsync_error outcome = WSYNC_ERROR_INIT;
    int64_t sums[] = {1, -self->rank};
    expect_ok(rank_group_agree(ranks, &outcome, sums, 2, &self->error));
    expect(outcome.status == WSYNC_OK && sums[0] == self->ranks &&
               sums[1] == -self->ranks * (self->ranks - 1) / 2,
           "the sums are wrong");

    if (self->rank == self->ranks - 1) {
        hold(&held, "extra", NULL, BLOCK(0, 2, 0, 2));
        header.manifest_id++;
    }
    expect_ok(exchange(self));
    expect(changed, "one rank's new tensor went unnoticed");
    expect_shard_map(self);
    header.has_gpu = self->rank == 0;
    header.gpu[3] = 9;
    expect_ok(exchange(self));
    expect(changed, "one rank's GPU went unnoticed");
    expect_shard_map(self);
    close_rank();
}

START_TEST(ranks_meet_through_one_endpoint) {
    const char *const endpoints[] = {NULL, "ipc://run.sock", "tcp://127.0.0.1:0"};
    run((team){.body = publish_and_change, .endpoint = endpoints[_i]});
}
END_TEST

START_TEST(one_rank_needs_no_group) {
    run((team){.body = publish_and_change, .ranks = 1});
}
END_TEST

START_TEST(only_the_settings_give_a_rank_and_its_endpoint) {
    setenv("RANK", "1", 1);
    setenv("WORLD_SIZE", "2", 1);
    wsync_error error = WSYNC_ERROR_INIT;
    channel *listener = NULL;
    settings values = {.rank = -1, .world_size = -1};
    snprintf(values.endpoint, sizeof values.endpoint, "test-%d", (int)getpid());
    assert_ok(rank_endpoint_listen(&values, &listener, &error));
    ck_assert_str_eq(channel_endpoint(listener), values.endpoint);
    channel_close(listener);
    values.world_size = 2;
    assert_fails(rank_endpoint_listen(&values, &listener, &error), WSYNC_ERR_SETTINGS,
                 "needs `rank`");
    values.rank = 2;
    assert_fails(rank_endpoint_listen(&values, &listener, &error), WSYNC_ERR_SETTINGS, "only 2");
    values.rank = 1;
    assert_ok(rank_endpoint_listen(&values, &listener, &error));
    assert_contains(channel_endpoint(listener), "@rank1");
    channel_close(listener);
}
END_TEST

/* ---- Disagreements ---- */

static void disagree(member *self) {
    open_and_exchange(self);
    header.version = self->rank == 2 ? INT64_MIN : 5;
    expect_failure(exchange(self), WSYNC_ERR_MISMATCH,
                   "rank 0 publishes version 5, but rank 2 publishes version -9223372036854775808");
    header.version = 5;
    header.partial = self->rank == 1;
    expect_failure(exchange(self), WSYNC_ERR_MISMATCH,
                   "rank 1 publishes version 5 as a partial update");
    header.partial = false;

    wsync_error failure = WSYNC_ERROR_INIT;
    error_write(&failure, WSYNC_ERR_DEVICE, "no card %d", self->rank);
    header.failure = self->rank > 0 ? &failure : NULL;
    expect_failure(exchange(self), WSYNC_ERR_DEVICE, "producer rank 1: no card 1");
    header.failure = &failure;
    expect_failure(exchange(self), WSYNC_ERR_DEVICE, "producer rank 0: no card 0");
    header.failure = NULL;
    expect_ok(exchange(self));
    expect(!changed, "nothing has changed");

    manifest overlapping = {0};
    hold(&overlapping, "w", SHAPE(RANKS, 4), BLOCK(1, 3, 0, 4));
    if (self->rank == 2) {
        header.held = &overlapping;
        header.manifest_id++;
    }
    for (int attempt = 0; attempt < 2; attempt++) {
        expect_failure(exchange(self), WSYNC_ERR_MISMATCH,
                       "rank 1 holds [1:2, 0:4] of w and rank 2 holds [1:3, 0:4]");
    }
    header.held = &held;
    header.manifest_id = 1;
    expect_ok(exchange(self));
    expect(changed, "the shard map is not new");
    expect_shard_map(self);
    manifest_destroy(&overlapping);
    close_rank();
}

START_TEST(a_disagreement_fails_all_ranks_alike_and_does_not_last) {
    run((team){.body = disagree});
}
END_TEST

static void share_outcomes(member *self) {
    open_and_exchange(self);
    char longest[sizeof(self->error.message) - 8] = "";
    memset(longest, 'x', sizeof(longest) - 1);
    for (int lowest = 0; lowest < RANKS; lowest++) {
        wsync_error outcome = WSYNC_ERROR_INIT;
        if (self->rank >= lowest) {
            error_write(&outcome, self->rank == lowest ? WSYNC_ERR_CORRUPT : WSYNC_ERR_RESOURCE,
                        "%s", self->rank == 0 ? longest : "torn");
        }
        int64_t sum = 2;
        expect_ok(rank_group_agree(ranks, &outcome, &sum, 1, &self->error));
        const char *const expected[] = {longest, "producer rank 1: torn", "producer rank 2: torn"};
        expect(sum == 6 && outcome.status == WSYNC_ERR_CORRUPT &&
                   strcmp(outcome.message, expected[lowest]) == 0,
               "the outcome is %s", outcome.message);
    }
    close_rank();
}

START_TEST(all_take_the_outcome_of_the_lowest_rank_that_failed) {
    run((team){.body = share_outcomes});
}
END_TEST

static void misjudge_size(member *self) {
    self->ranks = self->rank == 0 ? self->team->variant : 2;
    open_rank(self, self->team->endpoint);
    if (self->ranks > 1) {
        expect_failure(exchange(self), WSYNC_ERR_MISMATCH, "rank 1 has world_size 2");
    }
    team_barrier(self);
    close_rank();
}

START_TEST(a_different_world_size_is_named) {
    run((team){.body = misjudge_size, .ranks = 2, .variant = _i == 0 ? 1 : 3});
}
END_TEST

/* ---- Time ---- */

static void take_time(member *self) {
    bool is_slow = self->rank == self->team->variant;
    clock_sleep(is_slow ? SECOND / 2 : 0);
    open_rank(self, self->team->endpoint);
    expect_ok(exchange(self));
    clock_sleep(is_slow ? 2 * SECOND : 0);
    expect_ok(exchange(self));
    for (int64_t end = clock_now() + 2 * SECOND; is_slow && clock_now() < end;) {
        event_loop_lock(&own.event_loop);
        rank_group_keep_waiting(ranks);
        expect_ok(rank_group_check(ranks, &self->error));
        event_loop_unlock(&own.event_loop);
        clock_sleep(MILLISECOND);
    }
    expect_ok(agree(self));
    close_rank();
}

START_TEST(a_rank_that_is_late_or_at_work_is_waited_for) {
    run((team){.body = take_time, .timeout = "500ms", .variant = _i});
}
END_TEST

static void stay_away(member *self) {
    /* Closing the group that failed can itself take a second. */
    accept_timeout = 2500 * MILLISECOND;
    open_rank(self, self->team->endpoint);
    bool is_absent = self->rank == self->team->variant;
    for (int round = 0; round < 2; round++) {
        team_barrier(self);
        if (!is_absent) {
            expect(exchange(self) != WSYNC_OK && strstr(self->error.message, " did not "), "%s",
                   self->error.message);
        }
        if (self->rank == 0 && !is_absent) {
            expect(strstr(self->error.message, "rank 2 did not come"), "%s", self->error.message);
        }
        team_barrier(self);
        expect_ok(exchange(self));
        expect(changed, "a new group has a new shard map");
    }
    team_barrier(self);
    close_rank();
}

START_TEST(a_rank_that_stays_away_fails_only_that_meeting) {
    run((team){.body = stay_away, .variant = 2 * _i});
}
END_TEST

typedef enum mishap {
    STUCK,
    STOPPED,
    STOPPED_BETWEEN_UPDATES,
    MISHAPS
} mishap;

static void stall(member *self) {
    int victim = self->team->variant / MISHAPS * 2;
    mishap kind = self->team->variant % MISHAPS;
    open_and_exchange(self);
    team_barrier(self);
    if (self->rank == victim && kind != STUCK) {
        raise(SIGSTOP);
    } else if (self->rank != victim) {
        wsync_status status = kind == STOPPED_BETWEEN_UPDATES ? exchange(self) : agree(self);
        char expected[64];
        snprintf(expected, sizeof(expected), "rank %d has made no progress for 1 s", victim);
        expect(status != WSYNC_OK && strstr(self->error.message, expected), "%s",
               self->error.message);
        kill(shared->processes[victim], SIGCONT);
    }
    team_barrier(self);
    expect_ok(exchange(self));
    close_rank();
}

START_TEST(a_stopped_or_stuck_rank_is_given_up_and_may_come_back) {
    run((team){.body = stall, .timeout = "500ms", .variant = _i});
}
END_TEST

/* ---- Deaths ---- */

static void die_in_update(member *self) {
    int victim = self->team->variant;
    open_and_exchange(self);
    team_barrier(self);
    if (self->rank == victim) {
        raise(SIGKILL);
    }
    char expected[32];
    snprintf(expected, sizeof(expected), "rank %d has died", victim);
    while (self->rank == 1 && rank_group_check(ranks, NULL) == WSYNC_OK) {
        clock_sleep(MILLISECOND);
    }
    expect_failure(self->rank == 1 ? rank_group_check(ranks, &self->error) : agree(self),
                   WSYNC_ERR_PEER, expected);
    close_rank();
}

START_TEST(a_dead_rank_fails_the_others_without_a_timeout) {
    run((team){.body = die_in_update,
               .endpoint = "tcp://127.0.0.1:0",
               .timeout = "1000s",
               .variant = 2 * _i,
               .killed = 1U << 2 * _i});
}
END_TEST

static void restart(member *self) {
    bool restarts = self->rank == self->team->variant;
    pid_t first_life = restarts ? fork() : 0;
    if (first_life == 0) {
        open_rank(self, self->team->endpoint);
        expect_ok(exchange(self));
        team_barrier(self);
        if (restarts) {
            raise(SIGKILL);
        }
    } else {
        waitpid(first_life, NULL, 0);
    }
    team_barrier(self);
    if (restarts) {
        open_rank(self, self->team->endpoint);
    }
    expect_ok(exchange(self));
    expect(changed, "the restarted rank went unnoticed");
    expect_shard_map(self);
    close_rank();
}

START_TEST(a_restarted_rank_joins_the_next_meeting) {
    char tcp[64];
    snprintf(tcp, sizeof(tcp), "tcp://127.0.0.1:%d", team_free_port());
    run((team){.body = restart, .endpoint = _i < 2 ? "ipc://run" : tcp, .variant = _i % 2});
}
END_TEST

static bool die_after_a_while(void *context, const wsync_progress *progress) {
    (void)progress;
    return ++*(int *)context < 10 || raise(SIGKILL) != 0;
}

static void restart_while_forming(member *self) {
    pid_t first_life = self->rank == 0 ? fork() : -1;
    if (first_life == 0) {
        int calls = 0;
        open_rank(self, self->team->endpoint);
        waiter_init(&own.event_loop.waiter, die_after_a_while, &calls);
        team_fail(__FILE__, __LINE__, 0, "its meeting gave %s", wsync_status_name(exchange(self)));
    } else if (first_life > 0) {
        waitpid(first_life, NULL, 0);
        shared->has_restarted = true;
    }
    /* Rank 1 joins a group that rank 2 never comes to. */
    while (self->rank == 2 && !shared->has_restarted) {
        clock_sleep(MILLISECOND);
    }
    open_rank(self, self->team->endpoint);
    expect_ok(exchange(self));
    close_rank();
}

START_TEST(a_joining_rank_follows_a_restarted_rank_0_to_its_new_port) {
    char tcp[64];
    snprintf(tcp, sizeof(tcp), "tcp://127.0.0.1:%d", team_free_port());
    run((team){.body = restart_while_forming, .endpoint = tcp});
}
END_TEST

/* ---- Giving up ---- */

static bool refuse(void *context, const wsync_progress *progress) {
    (void)context;
    (void)progress;
    return false;
}

static void give_up(member *self) {
    open_rank(self, self->team->endpoint);
    for (int rank = 0; rank < 2; rank++) {
        if (self->rank == rank) {
            event_loop_cancel(&own.event_loop);
            expect_failure(exchange(self), WSYNC_ERR_CANCELLED, "cancelled");
        }
        team_barrier(self);
    }
    expect_ok(exchange(self));
    team_barrier(self);
    if (self->rank == 1) {
        waiter_init(&own.event_loop.waiter, refuse, NULL);
        expect_failure(agree(self), WSYNC_ERR_CANCELLED, "cancelled");
        waiter_init(&own.event_loop.waiter, NULL, NULL);
    } else if (self->rank == 0) {
        expect_failure(agree(self), WSYNC_ERR_PEER, "rank 1 failed: cancelled");
    }
    team_barrier(self);
    expect_ok(exchange(self));
    team_barrier(self);
    if (self->rank == 2) {
        rank_group_fail(ranks,
                        &(wsync_error){.status = WSYNC_ERR_MISMATCH, .message = "bad tensor"});
    } else {
        expect_failure(agree(self), WSYNC_ERR_PEER, "rank 2 failed: bad tensor");
    }
    team_barrier(self);
    close_rank();
}

START_TEST(a_rank_that_is_cancelled_or_fails_tells_the_others) {
    run((team){.body = give_up});
}
END_TEST

/* ---- As on several hosts ---- */

static bool is_possible(bool allowed) {
    if (!allowed) {
        printf("skipped: this system allows no namespaces\n");
    }
    return allowed;
}

START_TEST(a_rank_gives_an_address_that_others_reach) {
    if (is_possible(isolation_enter_network("10.77.0.1"))) {
        run((team){.body = publish_and_change, .endpoint = _i ? "tcp://*:0" : "tcp://10.77.0.1:0"});
    }
}
END_TEST

static bool accepts(const char *host, const char *endpoint) {
    struct sockaddr_in address = {AF_INET,
                                  htons((uint16_t)strtol(strrchr(endpoint, ':') + 1, NULL, 10)),
                                  {inet_addr(host)},
                                  {0}};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bool is_accepted = connect(probe, (struct sockaddr *)&address, sizeof address) == 0;
    close(probe);
    return is_accepted;
}

/* The loop index says whether the way to rank 0 appears only after the rank has opened. */
START_TEST(a_rank_listens_only_on_the_address_that_leads_to_rank_0) {
    if (!is_possible(isolation_enter_network(_i ? "192.168.77.1" : "10.77.0.1"))) {
        return;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    own.values = (settings){.endpoint = "tcp://10.77.0.1:5555",
                            .rank = 1,
                            .world_size = 2,
                            .base_port = 7000,
                            .timeout = 60 * SECOND,
                            .security = SECURITY_NONE};
    channel *listener = NULL;
    assert_ok(rank_endpoint_listen(&own.values, &listener, &error));
    event_loop_hooks hooks = {.receive = on_message, .tick = on_tick};
    assert_ok(event_loop_start(&own.event_loop, listener, &own.values, hooks, &error));
    char endpoint[SETTINGS_TEXT_BYTES];
    if (_i) {
        ck_assert(!accepts("192.168.77.1", ":7001"));
        assert_fails(rank_endpoint_advertised(&own, endpoint, &error), WSYNC_ERR_RESOURCE,
                     "cannot reach rank 0 at 10.77.0.1");
        ck_assert(isolation_set_address("10.77.0.1"));
    }
    assert_ok(rank_endpoint_advertised(&own, endpoint, &error));
    ck_assert_str_eq(endpoint, "tcp://10.77.0.1:7001");
    ck_assert(accepts("10.77.0.1", endpoint) && !accepts("127.0.0.1", endpoint));
    event_loop_destroy(&own.event_loop);
}
END_TEST

START_TEST(ranks_that_share_no_memory_behave_the_same) {
    const team plans[] = {
        {.body = publish_and_change, .endpoint = "tcp://127.0.0.1:0"},
        {.body = disagree},
        {.body = take_time, .timeout = "500ms", .variant = 0},
        {.body = take_time, .timeout = "500ms", .variant = 1},
        {.body = stall, .timeout = "500ms", .variant = STOPPED_BETWEEN_UPDATES},
        {.body = stall, .timeout = "500ms", .variant = MISHAPS + STUCK},
        {.body = restart, .endpoint = "ipc://run", .variant = 1},
        {.body = give_up},
    };
    apart = is_possible(isolation_allow());
    if (apart) {
        run(plans[_i]);
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "updates");
    tcase_add_loop_test(tests, ranks_meet_through_one_endpoint, 0, 3);
    tcase_add_test(tests, one_rank_needs_no_group);
    tcase_add_test(tests, only_the_settings_give_a_rank_and_its_endpoint);
    tcase_add_test(tests, a_disagreement_fails_all_ranks_alike_and_does_not_last);
    tcase_add_test(tests, all_take_the_outcome_of_the_lowest_rank_that_failed);
    tcase_add_loop_test(tests, a_different_world_size_is_named, 0, 2);
    tests = suite_case(suite, "time");
    tcase_add_loop_test(tests, a_rank_that_is_late_or_at_work_is_waited_for, 0, 2);
    tcase_add_loop_test(tests, a_rank_that_stays_away_fails_only_that_meeting, 0, 2);
    tcase_add_loop_test(tests, a_stopped_or_stuck_rank_is_given_up_and_may_come_back, 0,
                        2 * MISHAPS);
    tests = suite_case(suite, "deaths");
    tcase_add_loop_test(tests, a_dead_rank_fails_the_others_without_a_timeout, 0, 2);
    tcase_add_loop_test(tests, a_restarted_rank_joins_the_next_meeting, 0, 4);
    tcase_add_test(tests, a_joining_rank_follows_a_restarted_rank_0_to_its_new_port);
    tcase_add_test(tests, a_rank_that_is_cancelled_or_fails_tells_the_others);
    tests = suite_case(suite, "hosts");
    tcase_add_loop_test(tests, a_rank_gives_an_address_that_others_reach, 0, 2);
    tcase_add_loop_test(tests, a_rank_listens_only_on_the_address_that_leads_to_rank_0, 0, 2);
    tcase_add_loop_test(tests, ranks_that_share_no_memory_behave_the_same, 0, 8);
}
