/* An update whose NCCL fails is finished over tcp, and later ones pass NCCL over. */
#include <signal.h>
#include <stdio.h>

#include "tests/end_to_end/nccl/fleet.h"

#define TRUSTED "security=trusted-network"

enum {
    FOR_EVER = 1000000
};

static bool is_remote;

/* The linker puts this in the place of identity_of_host, so that `auto` takes nccl on one card. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
uint64_t __wrap_identity_of_host(void);
uint64_t __wrap_identity_of_host(void) {
    return is_remote ? 3 : 1;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static child_process *cast_engine(void) {
    is_remote = true;
    child_process *self = fixture_cast_engine(TRUSTED);
    is_remote = false;
    return self;
}

static void add_engines(size_t count) {
    while (count-- > 0) {
        fixture_do(fleet_equip(cast_engine(), engine_open), engine_connect);
    }
}

static void open_fleet(variant chosen, const char *more, size_t engines) {
    fleet_open_fixture(chosen);
    if (chosen == REAL) {
        catalog_add_vector(fixture.items, WSYNC_INT64, 10 << 20);
    }
    char joined[256];
    snprintf(joined, sizeof joined, TRUSTED " accept_grace=60 slots=3 %s %s",
             chosen == REAL ? "chunk_size=8MiB" : "", more);
    fleet_equip(fixture_cast_trainer(joined), trainer_open);
    add_engines(engines);
}

static void fail_after(child_process *self, int calls) {
    nccl_spy *spy = nccl_spy_of(self);
    spy->failing_call = spy->calls + calls + 1;
    spy->failures = FOR_EVER;
}

static void expect_tcp(const child_process *engine, const char *when, const char *reason) {
    ck_assert_str_eq(fixture_entry(engine)->transport, "tcp");
    ck_assert_str_eq(engine->seen.transport, "tcp");
    assert_contains(fixture_entry(engine)->passed_over, when);
    assert_contains(fixture_entry(engine)->passed_over, reason);
}

#define NOW "nccl: it failed during this update"
#define EARLIER "nccl: it failed in an earlier update"

/* The loop index chooses the ways in and out, whose NCCL fails, at which chunk, and the ring. */
START_TEST(the_same_update_is_finished_whichever_way_it_is_sent_and_read) {
    char more[32];
    snprintf(more, sizeof more, "digest=false slots=%d", 1 + _i % 4);
    open_fleet(FAKE, more, 2);
    child_process *unlucky = fixture.engines[_i / 2 % 2];
    child_process *other = fixture.engines[1 - _i / 2 % 2];
    bool trainer_fails = _i % 2;
    fixture.trainer->script.in = (way_in)(_i % WAYS_IN);
    unlucky->script.out = (way_out)(_i % WAYS_OUT);
    fail_after(trainer_fails ? fixture.trainer : unlucky, _i * 2 / 3);
    fixture_sync(1);
    expect_tcp(unlucky, NOW, "the cable is loose");
    fixture_sync(2);
    expect_tcp(unlucky, EARLIER, "the cable is loose");
    ck_assert_str_eq(fixture_entry(other)->transport, trainer_fails ? "tcp" : "nccl");
}
END_TEST

/* A driver has its engines open new consumers after any failure. */
START_TEST(the_producer_remembers_by_name_what_has_failed) {
    open_fleet(_i, "", 2);
    child_process *unlucky = fixture.engines[0];
    fleet_sync(1);
    fail_after(unlucky, 4);
    fixture_sync(2);
    expect_tcp(unlucky, NOW, "the cable is loose");
    int opens = nccl_spy_of(unlucky)->opens;
    fixture_do(unlucky, child_process_close_handle);
    fixture_do(unlucky, engine_open_handle);
    fixture_do(unlucky, engine_connect);
    fixture_sync(3);
    expect_tcp(unlucky, EARLIER, "the cable is loose");
    ck_assert_int_eq(nccl_spy_of(unlucky)->opens, opens);
    ck_assert_str_eq(fixture_entry(fixture.engines[1])->transport, "nccl");

    /* A consumer that names it still gets it. */
    nccl_spy_of(unlucky)->failures = 0;
    strcat(unlucky->script.settings, " transport=nccl"); // NOLINT: it fits
    fixture_do(unlucky, child_process_close_handle);
    fixture_do(unlucky, engine_open_handle);
    fixture_do(unlucky, engine_connect);
    fleet_sync(4);
    fail_after(unlucky, 4);
    fixture_start_update(5);
    fixture_expect(unlucky, WSYNC_ERR_ABORTED, "the cable is loose");
    fleet_expect_commits(5, unlucky);
}
END_TEST

static void expect_pause(int64_t failing_version, int64_t versions) {
    for (int64_t later = 0; later <= versions; later++) {
        fixture_sync(failing_version + later);
        expect_tcp(fixture.engines[0], later == 0 ? NOW : EARLIER, "the cable is loose");
    }
}

START_TEST(a_failed_transport_is_tried_again_ever_more_rarely_until_it_works) {
    open_fleet(_i, "", 1);
    fail_after(fixture.engines[0], 0);
    expect_pause(1, 4);
    expect_pause(6, 16);
    nccl_spy_of(fixture.engines[0])->failures = 0;
    fleet_sync(23);
    fail_after(fixture.engines[0], 0);
    expect_pause(24, 4);
    nccl_spy_of(fixture.engines[0])->failures = 0;
    fleet_sync(29);
}
END_TEST

/* Only real NCCL looks for the interface. */
START_TEST(an_engine_with_a_wrong_interface_gets_its_first_update) {
    open_fleet(_i, "", 0);
    child_process *engine = fleet_equip(cast_engine(), engine_open);
    fleet_set_variables(engine, "NCCL_SOCKET_IFNAME=absent");
    fixture_sync(1);
    expect_tcp(engine, NOW, "NCCL");
    fixture_sync(2);
    expect_tcp(engine, EARLIER, "NCCL");
}
END_TEST

/* One engine's NCCL hangs, and what the trainer's abort passes on must not be taken for a chunk. */
START_TEST(a_stall_ends_over_tcp_too) {
    open_fleet(_i, "timeout=1", 2);
    fleet_sync(1);
    nccl_spy *spy = nccl_spy_of(fixture.engines[0]);
    fleet_start_and_hold(2, fixture.engines[0]);
    while (fleet_trainer_spy()->aborts == 0) {
        clock_sleep(10 * MILLISECOND);
    }
    spy->held_call = 0;
    fixture_expect_ready(fixture.engines[1], 2);
    fixture_expect_ready(fixture.engines[0], 2);
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    expect_tcp(fixture.engines[1], NOW, "NCCL moved nothing");
}
END_TEST

START_TEST(a_death_during_the_fallback_commits_nothing_and_blames_no_transport) {
    open_fleet(_i, "", 1);
    child_process *engine = fixture.engines[0];
    fail_after(engine, 0);
    fixture_set_version(1);
    fixture_post(fixture.trainer, trainer_publish);
    fixture_do(engine, engine_read_first_batch);
    fixture_do(engine, child_process_close_handle);
    fixture_expect(fixture.trainer, WSYNC_ERR_PEER, "");
    nccl_spy_of(engine)->failures = 0;
    fixture_do(engine, engine_open_handle);
    fleet_sync(2);

    fail_after(engine, 0);
    fixture_set_version(3);
    fixture_post(fixture.trainer, trainer_publish);
    fixture_do(engine, engine_read_first_batch);
    fixture_signal(fixture.trainer, SIGKILL);
    fixture_post(engine, engine_read_rest);
    fixture_expect(engine, WSYNC_ERR_PEER, fixture.endpoint);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
}
END_TEST

/* A rank that has added its last tensor waits for the others, which wait for the engine. */
START_TEST(one_rank_of_several_falls_back_while_they_add_their_tensors) {
    fleet_open_fixture(_i);
    fixture.items->is_unordered = true;
    fleet_open_ranks(3, TRUSTED " slots=4", "");
    add_engines(2);
    fixture.engines[0]->script.out = OUT_LOAD_OWNED;
    for (int rank = 0; rank < 3; rank++) {
        fleet_rank(rank)->script.in = IN_ADD;
        fleet_rank(rank)->script.lists_ahead = true;
    }
    fail_after(fleet_rank(1), 1);
    fleet_sync(1);
    assert_contains(fixture_entry(fixture.engines[0])->passed_over, "failed from 1 of the");
    int opens = nccl_spy_of(fleet_rank(1))->opens;
    fleet_sync(2);
    assert_contains(fixture_entry(fixture.engines[1])->passed_over, "failed from 1 of the");
    ck_assert_int_eq(nccl_spy_of(fleet_rank(1))->opens, opens);
    ck_assert_int_eq(nccl_spy_of(fleet_rank(2))->opens, 1);
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_loop_test(fixture_case(suite, "ways"),
                        the_same_update_is_finished_whichever_way_it_is_sent_and_read, 0, 10);
    fleet_add_test(suite, "memory", the_producer_remembers_by_name_what_has_failed, FAKE, true);
    tcase_add_loop_test(fleet_case(suite, "interface", true),
                        an_engine_with_a_wrong_interface_gets_its_first_update, REAL, REAL + 1);
    fleet_add_test(suite, "retry",
                   a_failed_transport_is_tried_again_ever_more_rarely_until_it_works, FAKE, false);
    fleet_add_test(suite, "stall", a_stall_ends_over_tcp_too, FAKE, false);
    fleet_add_test(suite, "death",
                   a_death_during_the_fallback_commits_nothing_and_blames_no_transport, FAKE,
                   false);
    fleet_add_test(suite, "ranks", one_rank_of_several_falls_back_while_they_add_their_tensors,
                   FAKE, true);
}
