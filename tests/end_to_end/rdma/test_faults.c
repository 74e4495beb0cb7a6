/* Faults in the middle of a read. Everyone ends within the deadline, and nobody commits what it
 * lacks: the oracle compares every byte of whatever is committed. */
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "tests/end_to_end/rdma/fabric.h"
#include "tests/end_to_end/rdma/ucx_spy.h"

static ucx_spy *spy;
static char waits[64];
static int64_t started_at;

/* Gives the engine with the spy, after a first update. It is the last of the engines. Digests are
 * asked to be off, since rdma must check them anyway. */
static child_process *open_with(int index, size_t engines) {
    fabric_open(index);
    spy = ucx_spy_create();
    snprintf(waits, sizeof waits, "digest=false timeout=%d",
             fixture.is_real ? 3 * fabric_timeout() : fabric_timeout());
    /* Over TCP, UCX aborts a producer that still has answers to send when their reader goes. With
     * one small read at a time there are none. */
    char ring[sizeof waits + 16];
    snprintf(ring, sizeof ring, "%s slots=%d", waits, real_ucx_has_card() ? 4 : 1);
    fabric_trainer(ring);
    while (fixture.engine_count < engines) {
        fabric_engine(waits);
    }
    child_process *watched = fixture.engines[engines - 1];
    fixture_do(watched, ucx_spy_plant);
    fabric_sync(1);
    return watched;
}

/* The seventh chunk reuses a slot, so some have been written by then. */
static void start_faulty_update(int64_t version) {
    spy->faulty_read = spy->reads + 7;
    started_at = clock_now();
    fixture_start_update(version);
}

static void hit_in_a_read(int64_t version, child_process *victim, int number) {
    spy->victim = victim->process;
    spy->signal = number;
    start_faulty_update(version);
    siginfo_t seen;
    ck_assert_int_eq(waitid(P_PID, (id_t)victim->process, &seen, WEXITED | WSTOPPED | WNOWAIT), 0);
    ck_assert_int_eq(seen.si_status, number);
    started_at = clock_now();
    if (number == SIGKILL) {
        fixture_signal(victim, SIGKILL);
    }
}

/* UCX by itself takes 46 s to notice a death on a card, and never notices a stop. The slack is for
 * a busy machine. */
static void expect_deadline_kept(void) {
    ck_assert_int_lt(clock_now() - started_at, (fabric_timeout() + 15) * SECOND);
}

static void expect_first_engine_to_commit(int64_t version, const child_process *lost,
                                          const char *reason) {
    fixture_expect_ready(fixture.engines[0], version);
    fixture_expect(fixture.trainer, WSYNC_OK, "");
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 1);
    ck_assert_int_eq(fixture_entry(lost)->outcome, WSYNC_FAILED);
    assert_contains(fixture_entry(lost)->reason, reason);
    expect_deadline_kept();
}

static void expect_dirty(child_process *engine) {
    ck_assert_int_ne(fixture_wait(engine), WSYNC_OK);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
}

START_TEST(a_killed_engine_costs_the_other_nothing_and_is_replaced) {
    child_process *victim = open_with(_i, 2);
    hit_in_a_read(2, victim, SIGKILL);
    expect_first_engine_to_commit(2, victim, "died or lost its connection");
    fabric_engine(waits);
    fabric_sync_thrice();
}
END_TEST

/* By the time that it wakes, the slots that it was reading hold a later version. */
START_TEST(a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes) {
    child_process *sleeper = open_with(_i, 2);
    hit_in_a_read(2, sleeper, SIGSTOP);
    expect_first_engine_to_commit(2, sleeper, "during the transfer");
    fixture.engine_count--;
    fabric_sync(3);
    fixture.engine_count++;
    fixture_signal(sleeper, SIGCONT);
    expect_dirty(sleeper);
    fixture_do(sleeper, engine_await_withdrawal);
    fabric_sync_thrice();
}
END_TEST

START_TEST(an_engine_outlives_a_killed_trainer_and_reads_its_successor) {
    child_process *engine = open_with(_i, 1);
    hit_in_a_read(2, fixture.trainer, SIGKILL);
    expect_dirty(engine);
    expect_deadline_kept();
    ck_assert_msg(engine->seen.error.status == WSYNC_ERR_PEER, "%s", engine->seen.error.message);
    fabric_trainer(waits);
    fabric_sync_thrice();
}
END_TEST

START_TEST(an_engine_gives_up_on_a_stopped_trainer_and_reads_again_when_it_wakes) {
    child_process *engine = open_with(_i, 1);
    hit_in_a_read(2, fixture.trainer, SIGSTOP);
    fixture_expect(engine, WSYNC_ERR_TIMEOUT, fixture.endpoint);
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
    expect_deadline_kept();
    fixture_signal(fixture.trainer, SIGCONT);
    ck_assert_int_ne(fixture_wait(fixture.trainer), WSYNC_OK);
    ck_assert_uint_eq(fixture.trainer->seen.report.committed, 0);
    fixture_do(engine, engine_await_withdrawal);
    fabric_sync_thrice();
}
END_TEST

/* The engine closes a connection that the trainer's UCX has never answered. */
START_TEST(an_engine_gives_up_on_a_trainer_that_stops_as_it_connects) {
    child_process *engine = open_with(_i, 1);
    fixture_do(engine, child_process_release);
    spy->victim = fixture.trainer->process;
    spy->signal = SIGSTOP;
    started_at = clock_now();
    fixture_start_update(2);
    fixture_expect(engine, WSYNC_ERR_TRANSPORT, "a first read brought nothing");
    expect_deadline_kept();
    ck_assert_int_eq(engine->seen.state, WSYNC_READY);
    ck_assert_int_eq(engine->seen.held, 1);
    fixture_signal(fixture.trainer, SIGCONT);
    ck_assert_int_ne(fixture_wait(fixture.trainer), WSYNC_OK);
    fabric_sync_thrice();
}
END_TEST

START_TEST(a_read_that_fails_is_tried_again_and_a_lasting_failure_costs_only_its_engine) {
    child_process *unlucky = open_with(_i, 2);
    int connections = spy->connections;
    spy->faulty_read = spy->reads + 7;
    spy->failures = 1;
    fabric_sync(2);
    ck_assert_int_eq(spy->connections, connections + 1);
    spy->failures = 1000;
    start_faulty_update(3);
    expect_dirty(unlucky);
    expect_first_engine_to_commit(3, unlucky, "UCX cannot read");
    spy->failures = 0;
    fabric_sync_thrice();
}
END_TEST

START_TEST(a_stall_with_everyone_alive_is_an_error_and_the_next_update_works) {
    child_process *unlucky = open_with(_i, 2);
    spy->stalls = true;
    start_faulty_update(2);
    expect_dirty(unlucky);
    expect_first_engine_to_commit(2, unlucky, "no read over rdma finished");
    spy->stalls = false;
    fabric_sync_thrice();
}
END_TEST

START_TEST(wrong_bytes_are_caught_even_with_digests_turned_off) {
    child_process *engine = open_with(_i, 1);
    spy->corrupts = true;
    start_faulty_update(2);
    fixture_expect(engine, WSYNC_ERR_CORRUPT, "");
    fixture_expect(fixture.trainer, WSYNC_ERR_CORRUPT, "");
    ck_assert_int_eq(engine->seen.state, WSYNC_DIRTY);
}
END_TEST

void add_tests(Suite *suite) {
    fabric_add_test(suite, "killed engine", a_killed_engine_costs_the_other_nothing_and_is_replaced,
                    true);
    fabric_add_test(suite, "stopped engine",
                    a_stopped_engine_is_dropped_and_cannot_commit_when_it_wakes, false);
    fabric_add_test(suite, "killed trainer",
                    an_engine_outlives_a_killed_trainer_and_reads_its_successor, true);
    fabric_add_test(suite, "stopped trainer",
                    an_engine_gives_up_on_a_stopped_trainer_and_reads_again_when_it_wakes, false);
    fabric_add_test(suite, "connecting", an_engine_gives_up_on_a_trainer_that_stops_as_it_connects,
                    false);
    fabric_add_test(suite, "errors",
                    a_read_that_fails_is_tried_again_and_a_lasting_failure_costs_only_its_engine,
                    false);
    if (!real_ucx_has_card()) {
        fabric_add_test(suite, "stall",
                        a_stall_with_everyone_alive_is_an_error_and_the_next_update_works, false);
        fabric_add_test(suite, "digests", wrong_bytes_are_caught_even_with_digests_turned_off,
                        false);
    }
}
