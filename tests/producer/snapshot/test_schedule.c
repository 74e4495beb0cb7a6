/* The steps that the snapshot threads of several ranks choose from their states. */
#include "producer/snapshot/schedule.h"
#include "tests/support/suite.h"

enum {
    RANKS = 3
};

static snapshot_state states[RANKS];

static void give_job(int32_t rank, snapshot_key key) {
    states[rank] = (snapshot_state){.key = key, .has_job = true};
}

static schedule_action action_of(int32_t rank) {
    return schedule_decide(states, RANKS, rank).action;
}

/* The second snapshot has a higher version, the same one, or a lower one. */
START_TEST(a_snapshot_is_sent_once_all_have_it_and_skipped_once_any_is_past_it) {
    snapshot_key first = schedule_next_key(SNAPSHOT_KEY_BEFORE_FIRST, 5);
    snapshot_key second = schedule_next_key(first, 6 - _i);
    give_job(0, first);
    give_job(1, second);
    states[2] = (snapshot_state){0};
    ck_assert_int_eq(action_of(0), SCHEDULE_SKIP);
    ck_assert_int_eq(action_of(1), SCHEDULE_WAIT);
    ck_assert_int_eq(schedule_decide(states, RANKS, 1).lacking_rank, 2);
    ck_assert_int_eq(action_of(2), SCHEDULE_IDLE);
    give_job(0, second);
    give_job(2, second);
    for (int32_t rank = 0; rank < RANKS; rank++) {
        ck_assert_int_eq(action_of(rank), SCHEDULE_SEND);
    }
}
END_TEST

/* A bit of `_i` for each rank that serves, and one more if rank 0 sees a consumer behind. */
START_TEST(idle_ranks_all_catch_up_and_join_the_next_exchange_or_none_does) {
    for (int32_t rank = 0; rank < RANKS; rank++) {
        states[rank] = (snapshot_state){.serves = (uint64_t)(_i >> rank & 1)};
    }
    states[0].sees_consumer_behind = (uint64_t)(_i >> RANKS);
    for (int32_t rank = 0; rank < RANKS; rank++) {
        schedule_step step = schedule_decide(states, RANKS, rank);
        ck_assert_int_eq(step.action, _i == 15 ? SCHEDULE_CATCH_UP : SCHEDULE_IDLE);
        ck_assert_int_eq(step.joins_next_exchange, (_i & 7) == 7);
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "schedule");
    tcase_add_loop_test(tests, a_snapshot_is_sent_once_all_have_it_and_skipped_once_any_is_past_it,
                        0, 3);
    tcase_add_loop_test(tests, idle_ranks_all_catch_up_and_join_the_next_exchange_or_none_does, 0,
                        16);
}
