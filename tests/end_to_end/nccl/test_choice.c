/* Which consumers the handshake admits to NCCL, and what `auto` takes for the others. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "producer/producer.h"
#include "tests/end_to_end/nccl/fleet.h"

static void expect_refusal(child_process *refused, const char *reason) {
    fleet_equip(refused, engine_open);
    fixture_do(refused, engine_connect);
    fixture_start_update(1);
    fixture_expect(refused, WSYNC_ERR_TRANSPORT, reason);
    fleet_expect_commits(1, refused);
    fleet_expect_loss(refused, reason);
    fixture_do(refused, child_process_close_handle);
    fixture_signal(refused, SIGKILL);
}

START_TEST(the_handshake_refuses_what_nccl_would_with_the_remedy) {
    fleet_open(_i, "", 1);
    child_process *refused = fixture_cast_engine("");
    nccl_spy_of(refused)->version_offset = 1;
    expect_refusal(refused, "install the same at both ends");
    fixture.cast_count = 0; /* so it gets the trainer's card */
    refused = fixture_cast_engine("");
    strcpy(nccl_spy_of(refused)->host, fleet_trainer_spy()->host); // NOLINT: of one size
    expect_refusal(refused, "give each process its own NCCL_HOSTID");
    refused = fixture_cast_engine("");
    fleet_set_variables(refused, "NCCL_COMM_BLOCKING=1");
    expect_refusal(refused, "NCCL_COMM_BLOCKING");
    refused = fixture_cast_engine("");
    fleet_set_variables(refused, "NCCL_COMM_ID=127.0.0.1:1");
    expect_refusal(refused, "NCCL_COMM_ID");
    ck_assert_int_eq(fleet_trainer_spy()->opens, 1);
}
END_TEST

/* What vLLM sets in its batch-invariant mode. */
#define PINS "NCCL_MAX_NCHANNELS=1 NCCL_MIN_NCHANNELS=1 NCCL_PROTO=Simple NCCL_NTHREADS=1"

START_TEST(an_engine_that_pins_nccls_settings_is_refused_unless_the_trainer_does_too) {
    fleet_open(_i, "", 1);
    child_process *refused = fixture_cast_engine("");
    fleet_set_variables(refused, PINS);
    expect_refusal(refused,
                   "differ in NCCL_PROTO (Simple against the default), NCCL_MIN_NCHANNELS");

    fixture_dismiss(fixture.engines[--fixture.engine_count]);
    fixture_dismiss(fixture.trainer);
    fleet_set_variables(fleet_cast_trainer(_i, ""), PINS);
    fleet_equip(fixture.trainer, trainer_open);
    fleet_set_variables(fixture_cast_engine(""), PINS " NCCL_PROTO=SIMPLE NCCL_NTHREADS=0x1");
    fleet_equip(fixture.engines[0], engine_open);
    fleet_sync(2);
}
END_TEST

typedef struct difference {
    const char *variables; /* the engine's */
    const char *file;      /* its NCCL_CONF_FILE */
    bool shares_host;
    bool is_mig_slice;
    const char *refusal; /* NULL for none */
} difference;

static const difference differences[] = {
    /* What SGLang sets. */
    {"NCCL_CUMEM_ENABLE=0 NCCL_NVLS_ENABLE=0", "", true, false,
     "NCCL_CUMEM_ENABLE (0 against the default); give both"},
    {"NCCL_CUMEM_ENABLE=0 NCCL_NVLS_ENABLE=0", "", false, false, NULL},
    {"NCCL_CUMEM_ENABLE=1 NCCL_IB_DISABLE=1 NCCL_PROTO=", "", true, false, NULL},
    {"NCCL_IB_DISABLE=1", "", false, false, "NCCL_IB_DISABLE (1 against"},
    {"", "#NCCL_ALGO=Tree\nNCCL_MAX_CTAS=4\nNCCL_MAX_CTAS=8", false, false,
     "in NCCL_MAX_CTAS (4 against"},
    {"NCCL_BUFFSIZE=4194304", "NCCL_BUFFSIZE=65536\n", false, false, NULL},
    {"", "NCCL_COMM_BLOCKING=1\n", false, false, "NCCL_COMM_BLOCKING"},
    {"", "", true, true, "MIG slices of one card"},
};

START_TEST(a_difference_is_refused_only_where_it_matters) {
    const difference *given = &differences[_i];
    char file[] = "/tmp/weightsync-test-XXXXXX";
    int descriptor = mkstemp(file);
    ck_assert_int_eq(write(descriptor, given->file, strlen(given->file)), strlen(given->file));
    close(descriptor);
    fleet_open_fixture(FAKE);
    nccl_spy_of(fixture_cast_trainer(""))->is_mig_slice = given->is_mig_slice;
    fleet_equip(fixture.trainer, trainer_open);
    fixture.cards = "1";
    child_process *engine = fixture_cast_engine("");
    char variables[256];
    snprintf(variables, sizeof variables, "NCCL_CONF_FILE=%s %s", file, given->variables);
    fleet_set_variables(engine, variables);
    nccl_spy *spy = nccl_spy_of(engine);
    snprintf(spy->host, sizeof spy->host, "%s", given->shares_host ? "host-0" : "");
    spy->is_mig_slice = given->is_mig_slice;
    fleet_equip(engine, engine_open);
    fixture_sync(1);
    unlink(file);
    ck_assert_str_eq(fixture_entry(engine)->transport, given->refusal ? "shm" : "nccl");
    assert_contains(fixture_entry(engine)->passed_over, given->refusal ? given->refusal : "");
}
END_TEST

START_TEST(one_publish_serves_cuda_ipc_nccl_and_tcp) {
    fleet_open_fixture(_i);
    fleet_equip(fixture_cast_trainer("consumers=4"), trainer_open);
    const char *transports[] = {"cuda-ipc", "nccl", "nccl", "tcp"};
    for (size_t i = 0; i < COUNT_OF(transports); i++) {
        char more[32];
        snprintf(more, sizeof more, "transport=%s", transports[i]);
        fleet_add_engine(more);
    }
    for (int64_t version = 1; version <= 3; version++) {
        fixture_sync(version % 2);
    }
    for (size_t i = 0; i < COUNT_OF(transports); i++) {
        ck_assert_str_eq(fixture_entry(fixture.engines[i])->transport, transports[i]);
    }
}
END_TEST

/* On cards that cannot map each other's memory. */
START_TEST(auto_takes_nccl_between_gpus_unless_it_is_refused) {
    fleet_open_fixture(_i);
    fleet_equip(fixture_cast_trainer("accept_grace=60"), trainer_open);
    const char *cards[] = {"1", "2", "2", "3"};
    for (size_t i = 0; i < COUNT_OF(cards); i++) {
        fixture.cards = cards[i];
        child_process *engine = fixture_cast_engine("");
        snprintf(nccl_spy_of(engine)->host, sizeof fleet_trainer_spy()->host, "one-host");
        nccl_spy_of(engine)->version_offset = i == 3;
        fixture_do(fleet_equip(engine, engine_open), engine_connect);
        fixture_sync((int64_t)i);
        ck_assert_str_eq(fixture_entry(engine)->transport, i < 2 ? "nccl" : "shm");
    }
    assert_contains(fixture_entry(fixture.engines[2])->passed_over,
                    "and another consumer are both on");
    assert_contains(fixture_entry(fixture.engines[3])->passed_over,
                    "2.28.10, but the producer has 2.28.9");
}
END_TEST

/* The card cannot map the trainer's ring, so the engine tries cuda-ipc in vain. */
START_TEST(a_ring_that_was_passed_over_is_not_made_again_for_every_update) {
    fleet_open_fixture(_i);
    fleet_equip(fixture_cast_trainer(""), trainer_open);
    fixture.cards = "1";
    fleet_add_engine("");
    fleet_sync_thrice();
    int64_t before = fleet_usage_of(fixture.trainer).gpu_allocations;
    fleet_sync_thrice();
    ck_assert_int_eq(fleet_usage_of(fixture.trainer).gpu_allocations, before);
}
END_TEST

static wsync_status count_route_changes(child_process *self, wsync_error *error) {
    (void)error;
    self->seen.held = (int64_t)route_table_changes(send_routes(self->own.producer->send));
    return WSYNC_OK;
}

static int64_t route_changes(void) {
    fixture_do(fixture.trainer, count_route_changes);
    return fixture.trainer->seen.held;
}

START_TEST(a_refused_engine_asks_again_only_when_the_members_change) {
    fleet_open_fixture(_i);
    fleet_equip(fixture_cast_trainer("accept_grace=60"), trainer_open);
    fixture.cards = "1";
    for (int64_t version = 0; version < 2; version++) {
        child_process *engine = fixture_cast_engine("");
        snprintf(nccl_spy_of(engine)->host, sizeof fleet_trainer_spy()->host, "one-host");
        fixture_do(fleet_equip(engine, engine_open), engine_connect);
        fixture_sync(version);
    }
    child_process *first = fixture.engines[0];
    child_process *refused = fixture.engines[1];
    int64_t before = route_changes();
    for (int64_t version = 2; version < 5; version++) {
        fixture_sync(version);
        ck_assert_str_eq(fixture_entry(refused)->transport, "shm");
    }
    ck_assert_int_eq(route_changes(), before);
    fixture_do(first, child_process_close_handle);
    fixture_signal(first, SIGKILL);
    fixture_sync(5);
    fleet_sync(6);
}
END_TEST

void add_tests(Suite *suite) {
    fleet_add_test(suite, "refusals", the_handshake_refuses_what_nccl_would_with_the_remedy, FAKE,
                   true);
    fleet_add_test(suite, "auto", auto_takes_nccl_between_gpus_unless_it_is_refused, FAKE, false);
    fleet_add_test(suite, "passed", a_ring_that_was_passed_over_is_not_made_again_for_every_update,
                   FAKE, false);
    fleet_add_test(suite, "again", a_refused_engine_asks_again_only_when_the_members_change, FAKE,
                   false);
    fleet_add_test(suite, "fleet", one_publish_serves_cuda_ipc_nccl_and_tcp, FAKE, true);
    fleet_add_test(suite, "pins",
                   an_engine_that_pins_nccls_settings_is_refused_unless_the_trainer_does_too, FAKE,
                   true);
    tcase_add_loop_test(fixture_case(suite, "differences"),
                        a_difference_is_refused_only_where_it_matters, 0, COUNT_OF(differences));
}
