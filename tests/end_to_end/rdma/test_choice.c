/* When `auto` takes rdma. Each process poses as a host of its own, and GPUs and NCCL are fake. With
 * no card, UCX uses shared memory, since `auto` refuses it over TCP. */
#include <signal.h>
#include <stdlib.h>

#include "common/base/identity.h"
#include "tests/end_to_end/harness/nccl_spy.h"
#include "tests/end_to_end/rdma/fabric.h"
#include "tests/end_to_end/rdma/ucx_spy.h"
#include "tests/end_to_end/shards/sharded_job.h"

#define TRUSTING "security=trusted-network accept_grace=90 "

static bool is_one_host;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name
uint64_t __wrap_identity_of_host(void);
uint64_t __wrap_identity_of_host(void) {
    return is_one_host ? 1 : identity_of_process();
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void open_fixture(path taken) {
    if (!real_ucx_has_card()) {
        setenv("WEIGHTSYNC_UCX_TRANSPORTS", "sysv", 1);
        setenv("UCX_PROTO_EMULATION_ENABLE", "y", 1);
        setenv("UCX_MM_ERROR_HANDLING", "y", 1);
    }
    fabric_open(taken);
    nccl_spies_reset();
}

static child_process *equip(child_process *self, child_process_step *open) {
    fixture_do(self, nccl_spy_plant);
    fixture_do(self, open);
    return self;
}

static child_process *add_engine(const char *more) {
    child_process *self = equip(fixture_cast_engine(more), engine_open);
    fixture_do(self, engine_connect);
    return self;
}

static void expect_transport(const child_process *engine, const char *name, const char *reason) {
    const consumer_entry *entry = fixture_entry(engine);
    ck_assert_msg(strcmp(entry->transport, name) == 0, "%s took %s; passed over %s", engine->name,
                  entry->transport, entry->passed_over);
    assert_contains(entry->passed_over, reason);
}

START_TEST(it_is_taken_only_where_both_ends_trust_the_network) {
    open_fixture(HOST_TO_HOST);
    fixture_trainer(TRUSTING);
    child_process *trusting = add_engine(TRUSTING);
    child_process *wary = add_engine("");
    fixture_sync(1);
    expect_transport(trusting, "rdma", "");
    expect_transport(wary, "tcp", "rdma: it does not encrypt");
}
END_TEST

START_TEST(trust_is_not_advised_to_a_host_with_no_card) {
    open_fixture(HOST_TO_HOST);
    unsetenv("WEIGHTSYNC_UCX_TRANSPORTS");
    fixture_trainer("");
    child_process *engine = fixture_engine("");
    fixture_sync(1);
    expect_transport(engine, "tcp", "rdma: there is no RDMA card");
}
END_TEST

START_TEST(it_is_never_taken_over_tcp) {
    open_fixture(HOST_TO_HOST);
    fixture_trainer(TRUSTING "ucx_transports=tcp");
    child_process *engines[] = {add_engine(TRUSTING), add_engine(TRUSTING "ucx_transports=all"),
                                add_engine(TRUSTING "ucx_transports=^sm")};
    fixture_sync(1);
    expect_transport(engines[0], "tcp", "at the producer: ucx_transports allows TCP");
    expect_transport(engines[1], "tcp", "rdma: ucx_transports allows TCP");
    expect_transport(engines[2], "tcp", "rdma: ucx_transports allows TCP");
}
END_TEST

START_TEST(on_one_host_shared_memory_is_faster) {
    is_one_host = true;
    open_fixture(HOST_TO_HOST);
    fixture_trainer(TRUSTING);
    child_process *engine = add_engine(TRUSTING);
    fixture_sync(1);
    expect_transport(engine, "shm", "");
}
END_TEST

START_TEST(a_few_engines_and_shards_are_read_and_many_whole_models_are_broadcast) {
    open_fixture(GPU_DIRECT);
    equip(fixture_cast_trainer(TRUSTING), trainer_open);
    add_engine(TRUSTING);
    add_engine(TRUSTING);
    fixture_sync(1);
    expect_transport(fixture.engines[0], "rdma", "");
    expect_transport(fixture.engines[1], "rdma", "");
    add_engine(TRUSTING);
    child_process *half = sharded_job_cast_engine(TRUSTING);
    shard_add_parts(half->script.items, 1, 0, 2);
    fixture_do(equip(half, engine_open), engine_connect);
    fixture_sync(2);
    for (size_t i = 0; i < 3; i++) {
        expect_transport(fixture.engines[i], "nccl", "");
    }
    expect_transport(half, "rdma", "");
}
END_TEST

START_TEST(a_bad_key_another_release_or_a_first_read_that_fails_is_a_reason_to_pass_over_it) {
    open_fixture(HOST_TO_HOST);
    ucx_spy *spy = ucx_spy_create();
    fixture_trainer(TRUSTING);
    const char *reasons[] = {"cannot unpack the key", "cannot read",
                             "install the same at both ends"};
    for (int i = 0; i < 3; i++) {
        child_process *engine = add_engine(TRUSTING);
        fixture_do(engine, ucx_spy_plant);
        spy->refuses_keys = i == 0;
        spy->failures = i == 1 ? 1000 : 0;
        spy->is_other_release = i == 2;
        fixture_sync(i);
        expect_transport(engine, "tcp", reasons[i]);
        fixture_do(engine, child_process_close_handle);
        fixture_signal(engine, SIGKILL);
    }
}
END_TEST

START_TEST(a_first_read_that_times_out_is_not_waited_for_again_with_each_rank) {
    open_fixture(HOST_TO_HOST);
    ucx_spy *spy = ucx_spy_create();
    sharded_job_cast_ranks(3, TRUSTING);
    for (size_t rank = 0; rank < trainers.count; rank++) {
        shard_add_parts(trainers.ranks[rank]->script.items, 0, rank, trainers.count);
    }
    sharded_job_do(trainer_open);
    child_process *engine = sharded_job_engine(0, 1, TRUSTING "timeout=3 accept_timeout=60");
    fixture_do(engine, ucx_spy_plant);
    spy->stalls = true;
    sharded_job_sync(1);
    expect_transport(engine, "tcp", "a first read brought nothing");
    ck_assert_int_eq(spy->connections, 1);
}
END_TEST

START_TEST(an_update_whose_reads_begin_to_fail_is_finished_over_tcp) {
    open_fixture(GPU_TO_HOST);
    ucx_spy *spy = ucx_spy_create();
    fixture_trainer(TRUSTING "slots=2")->script.in = IN_ADD;
    child_process *engine = add_engine(TRUSTING);
    fixture_do(engine, ucx_spy_plant);
    engine->script.out = OUT_NEXT_BATCH;
    fixture_set_version(1);
    fixture_post(fixture.trainer, trainer_publish);
    fixture_do(engine, engine_read_first_batch);
    spy->failures = 1000;
    fixture_post(engine, engine_read_rest);
    fixture_expect_ready(engine, 1);
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    expect_transport(engine, "tcp", "rdma: it failed during this update");
    fixture_sync(2);
    expect_transport(engine, "tcp", "rdma: it failed in an earlier update");
}
END_TEST

void add_tests(Suite *suite) {
    fabric_add_test(suite, "trust", it_is_taken_only_where_both_ends_trust_the_network, false);
    fabric_add_test(suite, "broadcast",
                    a_few_engines_and_shards_are_read_and_many_whole_models_are_broadcast, false);
    if (real_ucx_has_card()) {
        return;
    }
    fabric_add_test(suite, "no card", trust_is_not_advised_to_a_host_with_no_card, false);
    fabric_add_test(suite, "tcp", it_is_never_taken_over_tcp, false);
    fabric_add_test(suite, "midway", an_update_whose_reads_begin_to_fail_is_finished_over_tcp,
                    false);
    fabric_add_test(suite, "ranks",
                    a_first_read_that_times_out_is_not_waited_for_again_with_each_rank, false);
    fabric_add_test(suite, "one host", on_one_host_shared_memory_is_faster, false);
    fabric_add_test(
        suite, "fallback",
        a_bad_key_another_release_or_a_first_read_that_fails_is_a_reason_to_pass_over_it, false);
}
