/* Which consumers the handshake admits to NCCL, and what `auto` takes for the others. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "producer/producer.h"
#include "tests/end_to_end/nccl/fleet.h"

static wsync_status ask_for_blocking(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    return WSYNC_OK;
}

static wsync_status fix_the_address(child_process *self, wsync_error *error) {
    (void)self, (void)error;
    setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
    return WSYNC_OK;
}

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
    refused = fixture_cast_engine("");
    strcpy(nccl_spy_of(refused)->host, fleet_trainer_spy()->host); // NOLINT: of one size
    expect_refusal(refused, "give each process its own NCCL_HOSTID");
    refused = fixture_cast_engine("");
    fixture_do(refused, ask_for_blocking);
    expect_refusal(refused, "NCCL_COMM_BLOCKING");
    refused = fixture_cast_engine("");
    fixture_do(refused, fix_the_address);
    expect_refusal(refused, "NCCL_COMM_ID");
    ck_assert_int_eq(fleet_trainer_spy()->opens, 1);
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
START_TEST(auto_takes_nccl_between_gpus_unless_it_is_refused_or_has_failed) {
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
    child_process *unlucky = fixture.engines[0];
    nccl_spy_of(unlucky)->failures = 1000;
    fixture_start_update(5);
    fixture_expect(unlucky, WSYNC_ERR_ABORTED, "the cable is loose");
    fleet_expect_commits(5, unlucky);
    fixture_sync(6);
    ck_assert_str_eq(fixture_entry(unlucky)->transport, "shm");
    assert_contains(fixture_entry(unlucky)->passed_over, "the cable is loose");
    ck_assert_str_eq(fixture_entry(fixture.engines[1])->transport, "nccl");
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
    fleet_add_test(suite, "auto", auto_takes_nccl_between_gpus_unless_it_is_refused_or_has_failed,
                   FAKE, false);
    fleet_add_test(suite, "passed", a_ring_that_was_passed_over_is_not_made_again_for_every_update,
                   FAKE, false);
    fleet_add_test(suite, "again", a_refused_engine_asks_again_only_when_the_members_change, FAKE,
                   false);
    fleet_add_test(suite, "fleet", one_publish_serves_cuda_ipc_nccl_and_tcp, FAKE, true);
}
