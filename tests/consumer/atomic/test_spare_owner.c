/* The pure decisions: whose turn it is with the spare, and what follows from the ranks' votes. */
#include "common/base/clock.h"
#include "consumer/atomic/spare_owner.h"
#include "tests/support/suite.h"

static update_id id_of(uint64_t update) {
    return (update_id){1, update};
}

/* Gives the update that is offered, which then ends at once, or 0. */
static uint64_t poll_alone(spare_owner *self, int64_t now) {
    replica_vote vote = {0};
    spare_owner_vote(self, &vote, now);
    poll_verdict verdict = replica_votes_decide_poll(&vote, 1);
    spare_owner_note_verdict(self, &verdict, now);
    spare_owner_end(self, now);
    return verdict.result == POLL_OFFER ? vote.staged.update : 0;
}

/* Each fill takes 7 ms, and the next offer is there at once. The engine's gaps between polls
 * alternate. Gives the most polls in a row that found nothing. */
static int starve(int64_t short_gap, int64_t long_gap) {
    spare_owner spare = {.longest_hold = 30 * SECOND};
    uint64_t update = 0;
    int64_t filled_at = 0;
    int64_t next_poll = 3 * MILLISECOND;
    int misses = 0;
    int most = 0;
    for (int64_t now = MILLISECOND, polls = 0; polls < 60; now += MILLISECOND) {
        if (spare.holder == OWNER_THREAD && now - filled_at >= 7 * MILLISECOND) {
            spare_owner_fill(&spare, FILL_COMPLETE, now);
        }
        filled_at = spare.holder == OWNER_THREAD ? filled_at : now;
        if (!update_id_is_set(spare.asked)) {
            spare_owner_ask(&spare, id_of(++update), now);
        }
        (void)spare_owner_tick(&spare, now);
        if (now >= next_poll) {
            misses = poll_alone(&spare, now) != 0 ? 0 : misses + 1;
            most = misses > most ? misses : most;
            next_poll = now + (polls++ % 2 == 0 ? long_gap : short_gap);
        }
    }
    return most;
}

START_TEST(an_engine_that_polls_at_any_pace_gets_versions) {
    ck_assert_int_le(starve(20 * MILLISECOND, 20 * MILLISECOND), 1);
    ck_assert_int_le(starve(2 * SECOND, 2 * SECOND), 2);
    ck_assert_int_le(starve(MILLISECOND, 3 * SECOND), 14);
}
END_TEST

START_TEST(an_engine_that_stops_polling_holds_the_trainer_up_once_and_briefly) {
    spare_owner spare = {.longest_hold = 30 * SECOND};
    spare_owner_ask(&spare, id_of(1), SECOND);
    ck_assert_uint_eq(poll_alone(&spare, SECOND), 0);
    spare_owner_fill(&spare, FILL_COMPLETE, 2 * SECOND);
    spare_owner_ask(&spare, id_of(2), 2 * SECOND);
    int64_t due = spare_owner_tick(&spare, 2 * SECOND);
    ck_assert_int_eq(spare.holder, OWNER_NOBODY);
    ck_assert_int_eq(due, 2 * SECOND + 100 * MILLISECOND);
    (void)spare_owner_tick(&spare, due);
    ck_assert_int_eq(spare.holder, OWNER_THREAD);
    spare_owner_fill(&spare, FILL_COMPLETE, due);
    spare_owner_ask(&spare, id_of(3), due);
    ck_assert_int_eq(spare.holder, OWNER_THREAD);
}
END_TEST

START_TEST(a_failed_fill_keeps_the_staged_version_only_if_it_wrote_nothing) {
    for (fill_result result = FILL_UNTOUCHED; result <= FILL_DIRTY; result++) {
        spare_owner spare = {.longest_hold = SECOND};
        spare_owner_ask(&spare, id_of(1), 1);
        spare_owner_fill(&spare, FILL_COMPLETE, 2);
        spare_owner_ask(&spare, id_of(2), 3);
        ck_assert_uint_eq(poll_alone(&spare, 4), 0);
        spare_owner_fill(&spare, result, 5);
        ck_assert_uint_eq(poll_alone(&spare, 6), result == FILL_UNTOUCHED);
    }
}
END_TEST

START_TEST(a_rank_gives_up_its_version_for_the_one_that_the_others_are_filling) {
    spare_owner spare = {.longest_hold = SECOND};
    spare_owner_ask(&spare, id_of(1), 1);
    spare_owner_fill(&spare, FILL_COMPLETE, 2);
    for (uint64_t others = 1; others <= 2; others++) {
        replica_vote votes[2] = {{.waits = 1}, {.filling = id_of(others), .waits = 1}};
        spare_owner_vote(&spare, &votes[0], 3);
        spare_owner_ask(&spare, id_of(2), 4);
        ck_assert_int_eq(spare.holder, OWNER_ENGINE);
        poll_verdict verdict = replica_votes_decide_poll(votes, 2);
        ck_assert_int_eq(verdict.result, POLL_AGAIN);
        spare_owner_note_verdict(&spare, &verdict, 5);
        ck_assert_int_eq(spare.holder, others == 1 ? OWNER_NOBODY : OWNER_THREAD);
    }
}
END_TEST

START_TEST(a_poll_offers_only_the_same_update_of_the_same_producer) {
    replica_vote votes[2] = {{.staged = id_of(4)}, {.staged = id_of(4)}};
    ck_assert_int_eq(replica_votes_decide_poll(votes, 2).result, POLL_OFFER);
    votes[1].staged.epoch = 2;
    votes[0].waits = 1;
    ck_assert_int_eq(replica_votes_decide_poll(votes, 2).result, POLL_NOTHING);
    votes[1] = (replica_vote){.status = WSYNC_ERR_MISMATCH};
    ck_assert_int_eq(replica_votes_decide_poll(votes, 2).result, POLL_FAILED);
    ck_assert_uint_eq(replica_votes_decide_poll(votes, 2).failed_rank, 1);
}
END_TEST

START_TEST(an_update_ends_ready_on_all_ranks_or_on_none) {
    replica_vote votes[2] = {{.touched = 1}, {.touched = 1}};
    ck_assert_int_eq(replica_votes_decide_end(votes, 2).result, END_READY);
    votes[1] = (replica_vote){.status = WSYNC_ERR_ABORTED};
    ck_assert_int_eq(replica_votes_decide_end(votes, 2).result, END_DIRTY);
    votes[0].touched = 0;
    ck_assert_int_eq(replica_votes_decide_end(votes, 2).result, END_UNCHANGED);
    ck_assert_int_eq(replica_votes_decide_end(NULL, 2).result, END_DIRTY);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "pure");
    tcase_add_test(tests, an_engine_that_polls_at_any_pace_gets_versions);
    tcase_add_test(tests, an_engine_that_stops_polling_holds_the_trainer_up_once_and_briefly);
    tcase_add_test(tests, a_failed_fill_keeps_the_staged_version_only_if_it_wrote_nothing);
    tcase_add_test(tests, a_rank_gives_up_its_version_for_the_one_that_the_others_are_filling);
    tcase_add_test(tests, a_poll_offers_only_the_same_update_of_the_same_producer);
    tcase_add_test(tests, an_update_ends_ready_on_all_ranks_or_on_none);
}
