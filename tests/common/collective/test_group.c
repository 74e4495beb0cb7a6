/* How ranks find each other, and what a group refuses. */
#include <dirent.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/collective/gpu/nccl_trust.h"
#include "common/collective/group.h"
#include "common/control/key.h"
#include "tests/common/collective/exercise.h"
#include "tests/support/isolation.h"

static wsync_error error = WSYNC_ERROR_INIT;
static char key_file[64];
static int port;

static void set_number(const char *variable, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(variable, text, 1);
}

/* `changes` are keys and values in turn, up to a NULL. */
static wsync_status open_with(member *self, const char *const *changes) {
    wsync_settings *given = team_settings(self);
    for (; *changes; changes += 2) {
        expect_ok(wsync_settings_set(given, changes[0], changes[1], &self->error));
    }
    wsync_status status = wsync_group_open(given, &self->group, &self->error);
    wsync_settings_destroy(given);
    return status;
}
#define OPEN(...) open_with(self, (const char *const[]){__VA_ARGS__, NULL})

static void use(member *self, uint64_t seed) {
    exercise_reduce(self, (reduce_case){WSYNC_FLOAT32, WSYNC_SUM, 5000, .seed = seed});
}

static void use_and_close(member *self, uint64_t seed) {
    use(self, seed);
    wsync_group_close(self->group);
    self->group = NULL;
}

static void name_key_file(void) {
    snprintf(key_file, sizeof key_file, "/tmp/weightsync-test-%d.key", (int)getpid());
    assert_ok(key_create(key_file, &error));
}

static void start_like_torchrun(member *self) {
    bool spans_hosts = self->team->variant;
    set_number("RANK", self->rank);
    set_number("WORLD_SIZE", self->ranks);
    set_number("LOCAL_WORLD_SIZE", spans_hosts ? 1 : self->ranks);
    set_number("MASTER_PORT", port);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    expect_ok(
        OPEN("rank", "auto", "world_size", "auto", "endpoint", "default", "key_file", key_file));
    expect(wsync_group_rank(self->group) == self->rank &&
               wsync_group_world_size(self->group) == self->ranks,
           "the variables were not read");
    expect(spans_hosts == (strstr(self->group->link.rendezvous.values.endpoint, "tcp://") != NULL),
           "it met at %s", self->group->link.rendezvous.values.endpoint);
    use(self, 1);
}

START_TEST(torchruns_variables_are_enough_while_its_port_is_taken) {
    /* Below the ports that the system hands out, so that the one derived from it is free too. */
    int store = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    port = 10000 + getpid() % 10000;
    do {
        address.sin_port = htons((uint16_t)++port);
    } while (bind(store, (struct sockaddr *)&address, sizeof address) != 0);
    ck_assert_int_eq(listen(store, 1), 0);
    name_key_file();
    team_run((team){start_like_torchrun, 3, .unopened = true, .variant = _i});
    unlink(key_file);
    close(store);
}
END_TEST

START_TEST(rank_0_of_a_job_listens_on_all_addresses_only_if_the_masters_is_not_its_own) {
    if (!isolation_enter_network("10.77.0.1") ||
        !isolation_name_hosts("10.77.0.1 trainer twice\n10.77.0.2 twice\n127.0.1.1 debian\n")) {
        printf("skipped: this system allows no namespaces\n");
        return;
    }
    const char *masters[] = {"10.77.0.1", "trainer", "192.168.77.1", "debian", "twice", "unknown"};
    setenv("RESOLV_MULTI", "on", 1);
    setenv("MASTER_PORT", "29500", 1);
    for (size_t i = 0; i < COUNT_OF(masters); i++) {
        setenv("MASTER_ADDR", masters[i], 1);
        rendezvous place;
        assert_ok(
            rendezvous_find(&place, &(settings){.endpoint = "name", .world_size = 2}, &error));
        assert_contains(place.values.endpoint, i < 2 ? masters[i] : "tcp://*:");
    }
}
END_TEST

/* The variant says whether rank 1 is in another network namespace. */
static void ask_for_nccl(member *self) {
    bool is_apart = self->team->variant;
    expect(!is_apart || self->rank == 0 || unshare(CLONE_NEWNET) == 0, "cannot leave the network");
    for (int trusting = 0; trusting <= self->ranks; trusting++) {
        expect_ok(OPEN("security", self->rank < trusting ? "trusted-network" : "curve"));
        bool is_trusted = trusting == self->ranks;
        bool stays_on_host = false;
        rounds *shared = &self->group->rounds;
        if (is_apart && !is_trusted) {
            expect_failure(nccl_trust_agree(shared, false, &stays_on_host, &self->error),
                           WSYNC_ERR_SETTINGS, "set security = trusted-network on every rank");
        } else {
            expect_ok(nccl_trust_agree(shared, false, &stays_on_host, &self->error));
            expect(stays_on_host == !is_trusted, "with %d ranks that trust the network", trusting);
        }
        use_and_close(self, 1);
        team_barrier(self);
    }
}

START_TEST(nccl_may_leave_a_host_only_if_every_rank_trusts_the_network) {
    if (_i == 0 || isolation_allow()) {
        team_run((team){ask_for_nccl, 2, .unopened = true, .variant = _i});
    }
}
END_TEST

static void be_one_of_two_jobs(member *self) {
    int job = self->rank / 2;
    setenv("MASTER_ADDR", "localhost", 1);
    set_number("MASTER_PORT", 29500 + job);
    self->ranks = 2;
    self->rank %= 2;
    expect_ok(OPEN("timeout", "40s"));
    team_barrier(self);
    use(self, (uint64_t)job);
}

START_TEST(two_jobs_with_one_name_do_not_mix) {
    team_run((team){be_one_of_two_jobs, 4, .unopened = true});
}
END_TEST

static void join_a_row_and_a_column(member *self) {
    member lines[2] = {*self, *self};
    for (int i = 0; i < 2; i++) {
        char name[64];
        int line = i ? self->rank % 2 : self->rank / 2;
        snprintf(name, sizeof name, "%s-%d-%d", self->team->endpoint, i, line);
        lines[i].rank = i ? self->rank / 2 : self->rank % 2;
        lines[i].ranks = 2;
        expect(open_with(&lines[i], (const char *const[]){"endpoint", name, NULL}) == WSYNC_OK,
               "%s", lines[i].error.message);
    }
    for (uint64_t round = 0; round < 20; round++) {
        exercise_any(&lines[0], round * 10 + (uint64_t)self->rank / 2, 50000);
        exercise_any(&lines[1], round * 10 + 5 + (uint64_t)self->rank % 2, 50000);
        use(self, round);
    }
    wsync_group_close(lines[0].group);
    wsync_group_close(lines[1].group);
}

START_TEST(a_rank_may_be_in_several_groups) {
    team_run((team){join_a_row_and_a_column, 4, .threads = _i});
}
END_TEST

static int count_entries(const char *folder) {
    DIR *list = opendir(folder);
    int count = 0;
    while (readdir(list)) {
        count++;
    }
    closedir(list);
    return count;
}

static void reopen(member *self) {
    int descriptors = count_entries("/proc/self/fd");
    for (uint64_t round = 0; round < 12; round++) {
        expect_ok(OPEN("timeout", "40s"));
        use(self, round);
        /* So that the others connect while the old group still listens, or before the new one
         * does. */
        clock_sleep(round % 6 == (uint64_t)self->rank ? 30 * MILLISECOND : 0);
        use_and_close(self, round);
    }
    expect(count_entries("/proc/self/fd") == descriptors, "descriptors leak");
}

START_TEST(a_name_can_be_opened_again_at_once) {
    team_run((team){reopen, 3, .unopened = true});
}
END_TEST

static void meet_across_namespaces(member *self) {
    bool apart = unshare(CLONE_NEWIPC) == 0 || unshare(CLONE_NEWUSER | CLONE_NEWIPC) == 0;
    if (!apart && self->rank == 0) {
        puts("no IPC namespace is allowed here, so the ranks share memory");
    }
    expect_ok(OPEN("key_file", key_file));
    expect(rounds_share_memory(&self->group->rounds) != apart, "it took the wrong way");
    for (uint64_t seed = 0; seed < 40; seed++) {
        exercise_any(self, seed, 200000);
    }
    const wsync_shared_buffer *buffer = NULL;
    if (apart) {
        expect_failure(wsync_group_shared_buffer(self->group, WSYNC_CPU, 64, &buffer, &self->error),
                       WSYNC_ERR_RESOURCE, "another host");
    }
    use(self, 1);
}

START_TEST(ranks_that_share_no_memory_work_over_tcp) {
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, "tcp://127.0.0.1:%d", team_free_port());
    name_key_file();
    team_run((team){meet_across_namespaces, 3, .endpoint = endpoint, .unopened = true});
    unlink(key_file);
}
END_TEST

static void wait_in_vain(member *self) {
    expect_failure(OPEN("world_size", "4", "accept_timeout", "50ms"), WSYNC_ERR_TIMEOUT,
                   "ranks 1, 2, 3 did not come to endpoint test-");
    expect_failure(OPEN("rank", "1", "world_size", "2", "accept_timeout", "50ms"),
                   WSYNC_ERR_TIMEOUT, "rank 0 did not gather all 2 ranks at endpoint test-");
    expect_failure(OPEN("rank", "2", "world_size", "2"), WSYNC_ERR_SETTINGS,
                   "world_size is only 2");
    expect_failure(OPEN("world_size", "5000"), WSYNC_ERR_SETTINGS, "at most 4096");
    unsetenv("RANK");
    expect_failure(OPEN("rank", "auto", "world_size", "2"), WSYNC_ERR_SETTINGS, "needs `rank`");
    setenv("RANK", "first", 1);
    expect_failure(OPEN("rank", "auto"), WSYNC_ERR_SETTINGS, "RANK must be a whole number");
}

START_TEST(a_group_that_cannot_form_says_why) {
    team_run((team){wait_in_vain, 1, true, .unopened = true});
}
END_TEST

static void miscount(member *self) {
    expect_failure(OPEN("world_size", self->rank == 0 ? "2" : "3"), WSYNC_ERR_MISMATCH,
                   "rank 1 has world_size 3, but rank 0 has world_size 2");
}

static void claim_one_rank_twice(member *self) {
    expect_failure(OPEN("rank", self->rank == 0 ? "0" : "1"), WSYNC_ERR_MISMATCH,
                   "two callers claim rank 1");
}

START_TEST(ranks_that_disagree_on_the_group_all_fail) {
    team_run((team){miscount, 2, .unopened = true});
    team_run((team){claim_one_rank_twice, 3, .unopened = true});
}
END_TEST

static void disturb(member *self) {
    member second = *self;
    if (self->rank == 0) {
        expect(open_with(&second, (const char *const[]){NULL}) == WSYNC_ERR_IN_USE, "%s",
               second.error.message);
    } else {
        static const char forged_death[] = "\x83\xa4kind\x07\xa4rank\x01\xa5"
                                           "state\x02";
        static const char *const junk[] = {"", "\xc1", "\xdf\xff\xff\xff\xff", "\x81\xa4kind\x05",
                                           forged_death};
        channel *stranger = NULL;
        expect_ok(channel_connect(&self->group->link.rendezvous.values, "group", &stranger,
                                  &self->error));
        for (size_t i = 0; i < COUNT_OF(junk); i++) {
            while (channel_send(stranger, 0, span_of_text(junk[i])) != CHANNEL_SENT) {
                clock_sleep(MILLISECOND);
            }
        }
        channel_close(stranger);
        clock_sleep(50 * MILLISECOND);
    }
    use(self, 1);
    use(self, 2);
}

START_TEST(a_second_listener_and_stray_messages_do_no_harm) {
    team_run((team){disturb, 2, .tuning = {.apart = true}});
}
END_TEST

#define expect_refusal(call, text) expect_failure(call, WSYNC_ERR_INVALID, text)

static void pass_bad_arguments(member *self) {
    wsync_group *group = self->group;
    wsync_error *told = &self->error;
    wsync_view good = member_vector(self, self->arena, WSYNC_FLOAT32, (int64_t[]){8});
    wsync_view wide = member_vector(self, self->arena + 256, WSYNC_FLOAT32, (int64_t[]){16});
    wsync_view bad = good;
    if (self->rank == 0) {
        expect_refusal(wsync_group_barrier(NULL, told), "NULL");
        expect_refusal(wsync_group_all_reduce(group, NULL, NULL, WSYNC_SUM, NULL, told), "NULL");
        expect_refusal(wsync_group_all_reduce(group, &good, NULL, 0, NULL, told),
                       "not a reduction");
        expect_refusal(wsync_group_all_reduce(group, &good, &wide, WSYNC_SUM, NULL, told),
                       "must be float32 [8] on cpu, not float32 [16]");
        expect_refusal(wsync_group_broadcast(group, &good, 2, NULL, told), "from 0 to 1, not 2");
        expect_refusal(wsync_group_all_gather(group, &good, &good, 0, NULL, told), "float32 [16]");
        expect_refusal(wsync_group_all_gather(group, &good, &wide, -2, NULL, told), "-1 to 0");
        expect_refusal(wsync_group_all_gather(group, &good, NULL, 0, NULL, told), "output is NULL");
        bad.data = self->arena + 4;
        expect_refusal(wsync_group_all_reduce(group, &good, &bad, WSYNC_SUM, NULL, told),
                       "overlaps");
        bad.data = self->arena + 256 + 32;
        expect_refusal(wsync_group_all_gather(group, &bad, &wide, 0, NULL, told), "overlaps");
        bad.strides = (int64_t[]){2};
        expect_refusal(wsync_group_broadcast(group, &bad, 0, NULL, told), "not contiguous");
        bad = member_vector(self, NULL, WSYNC_FLOAT32, good.shape);
        expect_refusal(wsync_group_broadcast(group, &bad, 0, NULL, told), "data is NULL");
        bad = member_vector(self, self->arena, WSYNC_FLOAT32, (int64_t[]){-1});
        expect_refusal(wsync_group_broadcast(group, &bad, 0, NULL, told), "negative size");
        bad = member_vector(self, self->arena, WSYNC_FLOAT64, good.shape);
        expect_failure(wsync_group_all_reduce(group, &bad, NULL, WSYNC_SUM, NULL, told),
                       WSYNC_ERR_UNSUPPORTED, "not float64");
        expect_failure(wsync_group_prepare(group, WSYNC_CUDA(500), told), WSYNC_ERR_DEVICE,
                       "cannot use cuda:500");
    }
    use(self, 1);
}

START_TEST(bad_arguments_are_refused_and_the_group_goes_on) {
    team_run((team){pass_bad_arguments, .ranks = 2});
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "group");
    tcase_add_loop_test(tests, torchruns_variables_are_enough_while_its_port_is_taken, 0, 2);
    tcase_add_test(tests, two_jobs_with_one_name_do_not_mix);
    tcase_add_test(tests,
                   rank_0_of_a_job_listens_on_all_addresses_only_if_the_masters_is_not_its_own);
    tcase_add_loop_test(tests, nccl_may_leave_a_host_only_if_every_rank_trusts_the_network, 0, 2);
    tcase_add_loop_test(tests, a_rank_may_be_in_several_groups, 0, 2);
    tcase_add_test(tests, a_name_can_be_opened_again_at_once);
    tcase_add_test(tests, ranks_that_share_no_memory_work_over_tcp);
    tcase_add_test(tests, a_group_that_cannot_form_says_why);
    tcase_add_test(tests, ranks_that_disagree_on_the_group_all_fail);
    tcase_add_test(tests, a_second_listener_and_stray_messages_do_no_harm);
    tcase_add_test(tests, bad_arguments_are_refused_and_the_group_goes_on);
}
