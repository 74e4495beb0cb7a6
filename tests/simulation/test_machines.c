/* The two state machines against each other, with no socket, thread or clock. */
#include "consumer/machine/machine.h"
#include "producer/machine/machine.h"
#include "tests/support/suite.h"

enum {
    CONSUMERS = 2,
    MOST_QUEUED = 64,
    GENERATION = 9
};

#define TIMEOUT (10 * SECOND)
#define TICK (100 * MILLISECOND)

typedef struct queue {
    blob messages[MOST_QUEUED];
    size_t count;
} queue;

typedef struct member {
    settings values;
    consumer_machine machine;
    queue inward;
    queue outward;
    bool is_stopped;
} member;

static settings values = {
    .timeout = TIMEOUT, .accept_timeout = 6 * TIMEOUT, .accept_grace = SECOND};
static const acceptance terms = {
    .kind = TRANSPORT_SHM, .generation = GENERATION, .passed_over = ""};
static producer_machine producer;
static offer_rules rules;
static member members[CONSUMERS];
static int64_t now = SECOND;
static wsync_error error = WSYNC_ERROR_INIT;

static channel_result enqueue(queue *self, const message *sent) {
    if (self->count == MOST_QUEUED) {
        return CHANNEL_FULL;
    }
    assert_ok(message_encode(sent, &self->messages[self->count++], &error));
    return CHANNEL_SENT;
}

static channel_result send_down(void *context, channel_peer to, const message *sent) {
    (void)context;
    return enqueue(&members[to - 1].inward, sent);
}

static channel_result send_up(void *context, channel_peer to, const message *sent) {
    (void)to;
    return enqueue(&((member *)context)->outward, sent);
}

/* Handling a message only ever adds to the queues of the other direction. */
static void deliver(void) {
    for (size_t turn = 0; turn < (size_t)4 * CONSUMERS; turn++) {
        member *each = &members[turn % CONSUMERS];
        message received;
        for (size_t i = 0; i < each->outward.count; i++) {
            assert_ok(message_decode(&received, blob_span(&each->outward.messages[i]), &error));
            producer_machine_receive(&producer, turn % CONSUMERS + 1, &received, now);
        }
        each->outward.count = 0;
        for (size_t i = 0; !each->is_stopped && i < each->inward.count; i++) {
            assert_ok(message_decode(&received, blob_span(&each->inward.messages[i]), &error));
            consumer_machine_receive(&each->machine, &received, now);
        }
        each->inward.count *= each->is_stopped;
    }
}

/* Meanwhile the producer's caller is at work, and so is that of `busy` unless it is NULL. */
static void pass_time(int64_t duration, member *busy) {
    for (int64_t end = now + duration; now < end; now += TICK) {
        producer_machine_note_work(&producer, now);
        (void)producer_machine_tick(&producer, now);
        for (member *each = members; each < members + CONSUMERS; each++) {
            consumer_machine_note_work(&each->machine, each == busy ? now : 0);
            if (!each->is_stopped) {
                (void)consumer_machine_tick(&each->machine, now);
            }
        }
        deliver();
    }
}

/* Both consumers accept it, and its one chunk is announced. */
static void offer_to_both(int64_t version) {
    producer_machine_set_packer(&producer, TRANSPORT_SHM, TRANSPORT_SHM, GENERATION);
    assert_ok(
        producer_machine_offer(&producer, &(message){.version = version}, rules, now, &error));
    deliver();
    for (member *each = members; each < members + CONSUMERS; each++) {
        ck_assert(consumer_machine_take(&each->machine));
        consumer_machine_accept(&each->machine, &terms, now);
        consumer_machine_touch(&each->machine, now);
    }
    deliver();
    producer_machine_announce(&producer, TRANSPORT_SHM, 100, 0, (span){0}, now);
    producer_machine_done(&producer, TRANSPORT_SHM, (span){0}, (span){0}, now);
    deliver();
}

/* With `ranks` above 1, the consumers form a replica. */
static void connect_both(int32_t ranks) {
    values.consumers = 1;
    rules = (offer_rules){0};
    producer_machine_init(&producer, &values, 1234, (outbox){send_down, NULL});
    for (size_t i = 0; i < CONSUMERS; i++) {
        member *each = &members[i];
        each->values = (settings){
            .timeout = TIMEOUT, .replica = "gen", .rank = (int32_t)i % ranks, .world_size = ranks};
        consumer_machine_init(&each->machine, &each->values, i + 1, 0, 0, (outbox){send_up, each});
    }
    pass_time(SECOND, NULL);
}

static void start_update(void) {
    connect_both(1);
    offer_to_both(7);
}

static void finish_reading(member *reader) {
    consumer_machine_ack(&reader->machine, now);
    consumer_machine_prepare(&reader->machine, false, now);
    deliver();
}

static uint64_t acked_by_all(void) {
    uint64_t acked = 0;
    ck_assert(producer_machine_readers(&producer, TRANSPORT_SHM, &acked));
    return acked;
}

START_TEST(a_slot_is_free_only_when_the_last_reader_has_acked) {
    for (uint64_t i = 0; i < CONSUMERS; i++) {
        ck_assert_uint_eq(acked_by_all(), 0);
        consumer_machine_ack(&members[i].machine, now);
        deliver();
    }
    ck_assert_uint_eq(acked_by_all(), 1);
    ck_assert_int_eq(members[0].machine.state, WSYNC_UPDATING);
}
END_TEST

START_TEST(a_slow_reader_is_kept_and_a_stuck_one_is_dropped) {
    pass_time(5 * TIMEOUT, &members[0]);
    ck_assert_int_eq(members[1].machine.state, WSYNC_DIRTY);
    assert_contains(producer.peers[1].failure.message, "no progress for 10 s");
    ck_assert(!producer_machine_settled(&producer));
    finish_reading(&members[0]);
    ck_assert(members[0].machine.state == WSYNC_READY && members[0].machine.version == 7);
    ck_assert(producer_machine_settled(&producer));
}
END_TEST

START_TEST(a_dropped_reader_that_has_not_heard_so_gets_no_grant) {
    members[1].is_stopped = true;
    finish_reading(&members[0]);
    pass_time(TIMEOUT + SECOND, NULL);
    members[1].inward.count = 0;
    members[1].is_stopped = false;
    finish_reading(&members[1]);
    ck_assert_int_eq(members[1].machine.state, WSYNC_UPDATING);
    pass_time(3 * TIMEOUT, NULL);
    ck_assert_int_eq(members[1].machine.state, WSYNC_DIRTY);
    ck_assert_int_eq(producer.peers[1].phase, PEER_FAILED);
}
END_TEST

START_TEST(asking_to_commit_with_a_chunk_unread_is_refused) {
    consumer_machine_prepare(&members[0].machine, false, now);
    deliver();
    ck_assert_int_eq(members[0].machine.state, WSYNC_DIRTY);
    ck_assert_int_eq(producer.peers[0].failure.status, WSYNC_ERR_PROTOCOL);
}
END_TEST

START_TEST(a_grant_of_another_epoch_or_update_is_ignored) {
    consumer_machine *asker = &members[0].machine;
    consumer_machine_ack(asker, now);
    consumer_machine_prepare(asker, false, now);
    message grant = {.type = MESSAGE_COMMIT, .epoch = 4321, .update = producer.offer.update};
    consumer_machine_receive(asker, &grant, now);
    grant.epoch = producer.epoch;
    grant.update++;
    consumer_machine_receive(asker, &grant, now);
    ck_assert_int_eq(asker->state, WSYNC_UPDATING);
    deliver();
    ck_assert_int_eq(asker->state, WSYNC_READY);
}
END_TEST

/* Ends the update, and gives both consumers the next offer. */
static void offer_next(message next) {
    ck_assert(producer_machine_settled(&producer));
    producer_machine_close_update(&producer);
    assert_ok(producer_machine_offer(&producer, &next, rules, now, &error));
    deliver();
    for (member *each = members; each < members + CONSUMERS; each++) {
        ck_assert(consumer_machine_take(&each->machine));
    }
}

static void commit_on_the_first_alone(void) {
    consumer_machine_accept(&members[0].machine, &terms, now);
    pass_time(2 * TIMEOUT, NULL);
    producer_machine_announce(&producer, TRANSPORT_SHM, 100, 0, (span){0}, now);
    producer_machine_done(&producer, TRANSPORT_SHM, (span){0}, (span){0}, now);
    deliver();
    finish_reading(&members[0]);
}

START_TEST(a_partial_update_needs_its_base_whatever_the_versions_are) {
    finish_reading(&members[0]);
    finish_reading(&members[1]);
    offer_next((message){.version = 7, .revision = 2});
    commit_on_the_first_alone();
    offer_next((message){.version = 8, .revision = 3, .partial = true, .base = 2});
    assert_ok(consumer_machine_check_base(&members[0].machine, &error));
    ck_assert_int_eq(consumer_machine_check_base(&members[1].machine, &error), WSYNC_ERR_MISMATCH);
}
END_TEST

/* Gives the first consumer `next`, and lets it read to the end. The other one declines. */
static void read_on_the_first(message next, uint64_t final_base) {
    finish_reading(&members[0]);
    finish_reading(&members[1]);
    offer_next(next);
    consumer_machine_fail(&members[1].machine, &(wsync_error){.status = WSYNC_ERR_ABORTED});
    consumer_machine_accept(&members[0].machine, &terms, now);
    pass_time(2 * TIMEOUT, NULL);
    producer_machine_set_base(&producer, final_base);
    producer_machine_done(&producer, TRANSPORT_SHM, (span){0}, (span){0}, now);
    deliver();
}

START_TEST(a_base_that_rises_at_the_end_fails_the_update) {
    read_on_the_first((message){.version = 8, .revision = 3, .partial = true}, 2);
    ck_assert_int_eq(consumer_machine_check(&members[0].machine, &error), WSYNC_ERR_MISMATCH);
    ck_assert(producer_machine_settled(&producer));
}
END_TEST

START_TEST(no_commit_is_granted_before_a_read_check_that_began_after_the_last_read) {
    rules.checks_reads = true;
    read_on_the_first((message){.version = 8}, 0);
    ck_assert(!producer_machine_begin_read_check(&producer));
    consumer_machine_prepare(&members[0].machine, false, now);
    deliver();
    producer_machine_pass_read_check(&producer, now);
    pass_time(2 * TIMEOUT, NULL);
    ck_assert_int_eq(members[0].machine.phase, CONSUMER_PREPARED);
    ck_assert(producer_machine_begin_read_check(&producer));
    producer_machine_pass_read_check(&producer, now);
    deliver();
    ck_assert_int_eq(members[0].machine.version, 8);
}
END_TEST

/* Each producer counts its updates from the start, so only the epoch tells the two apart. */
START_TEST(what_is_left_over_from_a_replaced_producer_is_dropped_on_both_sides) {
    uint64_t old_epoch = producer.epoch;
    uint64_t old_update = producer.offer.update;
    producer_machine_destroy(&producer);
    producer_machine_init(&producer, &values, old_epoch + 1, (outbox){send_down, NULL});
    pass_time(TIMEOUT / 2, NULL);
    consumer_machine *reader = &members[0].machine;
    ck_assert_int_eq(reader->state, WSYNC_DIRTY);
    offer_to_both(3);
    ck_assert_uint_eq(producer.offer.update, old_update);

    for (message_type type = MESSAGE_PING; type <= MESSAGE_CHECKED; type++) {
        message stale = {.type = type, .epoch = old_epoch, .update = old_update, .version = 7};
        bool is_for_both = type < MESSAGE_HELLO;
        if (is_for_both || (type >= MESSAGE_WELCOME && type != MESSAGE_RESET)) {
            consumer_machine_receive(reader, &stale, now);
        }
        /* A hello has no epoch, and a stale ping is answered by a reset. */
        if (type != MESSAGE_PING && type != MESSAGE_HELLO && type < MESSAGE_WELCOME) {
            producer_machine_receive(&producer, 1, &stale, now);
        }
    }
    deliver();
    ck_assert_int_eq(reader->state, WSYNC_UPDATING);
    finish_reading(&members[1]);
    ck_assert_uint_eq(acked_by_all(), 0);
    finish_reading(&members[0]);
    ck_assert_int_eq(reader->state, WSYNC_READY);
    ck_assert_int_eq(reader->version, 3);
}
END_TEST

START_TEST(a_consumer_that_took_a_predecessors_welcome_joins_again) {
    consumer_machine *joining = &members[0].machine;
    consumer_machine_receive(joining, &(message){.type = MESSAGE_RESET}, now);
    (void)consumer_machine_tick(joining, now);
    message welcome = {.type = MESSAGE_WELCOME,
                       .protocol = PROTOCOL_VERSION,
                       .epoch = producer.epoch + 1,
                       .session = joining->session};
    consumer_machine_receive(joining, &welcome, now);
    deliver();
    ck_assert_uint_eq(joining->epoch, welcome.epoch);
    pass_time(2 * SECOND, NULL);
    ck_assert_uint_eq(members[0].machine.epoch, producer.epoch);
}
END_TEST

/* The first consumer has accepted an update that waits for the second. */
static void offer_until_both_accept(void) {
    finish_reading(&members[0]);
    finish_reading(&members[1]);
    rules.quorum = CONSUMERS;
    offer_next((message){.version = 8});
    consumer_machine_accept(&members[0].machine, &terms, now);
    deliver();
}

START_TEST(a_reader_that_wakes_after_it_was_dropped_is_not_waited_for) {
    offer_until_both_accept();
    members[0].is_stopped = true;
    pass_time(TIMEOUT + SECOND, NULL);
    consumer_machine_accept(&members[1].machine, &terms, now);
    pass_time(SECOND, NULL);
    ck_assert_int_eq(producer.phase, PRODUCER_OFFERING);
    members[0].is_stopped = false;
    pass_time(SECOND, NULL);
    ck_assert_int_eq(producer.phase, PRODUCER_SENDING);
}
END_TEST

static const uint64_t ids[CONSUMERS] = {1, 2};

static void open_by_invitation(int32_t ranks) {
    connect_both(ranks);
    rules.by_invitation = true;
    producer_machine_set_packer(&producer, TRANSPORT_SHM, TRANSPORT_SHM, GENERATION);
    assert_ok(producer_machine_offer(&producer, &(message){.version = 7}, rules, now, &error));
}

static consumer_machine *invite_and_take(size_t index, bool awaited) {
    producer_machine_invite(&producer, &ids[index], 1, awaited, now);
    deliver();
    ck_assert(consumer_machine_take(&members[index].machine));
    return &members[index].machine;
}

static void accept_offer(consumer_machine *taker) {
    consumer_machine_accept(taker, &terms, now);
    deliver();
}

static wsync_step step_of(size_t index) {
    return peer_status(&producer.peers[index]).step;
}

START_TEST(the_offer_lasts_while_the_caller_invites_and_ends_with_the_last_invitee) {
    open_by_invitation(1);
    accept_offer(invite_and_take(0, true));
    pass_time(2 * values.accept_timeout, NULL);
    ck_assert_int_eq(producer.phase, PRODUCER_OFFERING);
    producer_machine_end_inviting(&producer, now);
    ck_assert_int_eq(producer.phase, PRODUCER_SENDING);
    ck_assert_int_eq(step_of(0), WSYNC_STEP_READING);
    ck_assert_int_eq(step_of(1), WSYNC_STEP_NONE);
    ck_assert(!consumer_machine_take(&members[1].machine));
}
END_TEST

/* The second invitee is at work on its offer all along, and is awaited or not. */
START_TEST(an_undecided_invitee_gets_the_grace_or_the_accept_timeout) {
    open_by_invitation(1);
    accept_offer(invite_and_take(0, true));
    (void)invite_and_take(1, _i == 1);
    pass_time(values.accept_timeout, &members[1]);
    producer_machine_end_inviting(&producer, now);
    pass_time((_i == 1 ? values.accept_timeout : values.accept_grace) - TICK, &members[1]);
    ck_assert_int_eq(producer.phase, PRODUCER_OFFERING);
    pass_time(2 * TICK, &members[1]);
    ck_assert_int_eq(producer.phase, PRODUCER_SENDING);
    ck_assert_int_eq(producer.peers[1].phase, PEER_BUSY);
}
END_TEST

START_TEST(a_replica_is_not_waited_for_once_a_rank_is_silent) {
    open_by_invitation(CONSUMERS);
    accept_offer(invite_and_take(0, true));
    (void)invite_and_take(1, true);
    producer_machine_end_inviting(&producer, now);
    members[1].is_stopped = true;
    pass_time(TIMEOUT + SECOND, NULL);
    ck_assert(producer_machine_settled(&producer));
    assert_contains(members[0].machine.outcome.message, "rank 1 of replica gen");
    ck_assert_int_eq(members[0].machine.state, WSYNC_EMPTY);
}
END_TEST

/* It has begun the update, or has only been offered it. */
START_TEST(a_dropped_consumer_counts_as_updating_until_it_has_answered) {
    open_by_invitation(1);
    producer_machine_invite(&producer, ids, 1, true, now);
    deliver();
    if (_i == 1) {
        ck_assert(consumer_machine_take(&members[0].machine));
        consumer_machine_touch(&members[0].machine, now);
    }
    producer_machine_drop(&producer, ids, 1, "too late", now);
    message crossing = {.type = MESSAGE_PING, .epoch = producer.epoch, .state = WSYNC_EMPTY};
    producer_machine_receive(&producer, 1, &crossing, now);
    ck_assert_int_eq(peer_status(&producer.peers[0]).state, WSYNC_UPDATING);
    deliver();
    ck_assert_int_eq(peer_status(&producer.peers[0]).state, _i == 1 ? WSYNC_DIRTY : WSYNC_EMPTY);
    ck_assert_str_eq(peer_status(&producer.peers[0]).error, "too late");
}
END_TEST

START_TEST(a_drop_does_not_take_back_a_grant) {
    start_update();
    members[0].is_stopped = true;
    finish_reading(&members[0]);
    producer_machine_drop(&producer, ids, CONSUMERS, "too late", now);
    members[0].is_stopped = false;
    deliver();
    ck_assert_int_eq(step_of(0), WSYNC_STEP_COMMITTED);
    ck_assert_int_eq(step_of(1), WSYNC_STEP_FAILED);
    ck_assert_int_eq(members[1].machine.state, WSYNC_DIRTY);
}
END_TEST

static void name_unused(consumer_machine *rank, const char *bits) {
    consumer_machine_name_unused(rank, span_of_text(bits), now);
    deliver();
}

START_TEST(ranks_learn_what_none_uses_once_all_have_asked) {
    open_by_invitation(CONSUMERS);
    consumer_machine *first = invite_and_take(0, true);
    consumer_machine *second = invite_and_take(1, true);
    name_unused(first, "\x06\x01");
    pass_time(2 * values.accept_timeout, &members[1]);
    ck_assert(first->awaits_unused && first->phase == CONSUMER_TAKEN);
    name_unused(second, "\x03\x02\x01");
    ck_assert(!first->awaits_unused &&
              span_equals(blob_span(&first->unused), span_of_text("\x02")));
    ck_assert(span_equals(blob_span(&second->unused), span_of_text("\x02")));
    ck_assert_int_eq(step_of(0), WSYNC_STEP_OFFERED);

    name_unused(first, "\x01");
    name_unused(second, "\x02");
    ck_assert_uint_eq(first->unused.size, 0);
    ck_assert(step_of(0) == WSYNC_STEP_CHECKED && step_of(1) == WSYNC_STEP_CHECKED);
}
END_TEST

static void refuse(consumer_machine *rank) {
    consumer_machine_fail(rank, &(wsync_error){sizeof(wsync_error), WSYNC_ERR_MISMATCH, "no room"});
}

static void idle(consumer_machine *rank) {
    (void)rank;
    pass_time(values.accept_timeout + SECOND, NULL);
}

static void be_dropped(consumer_machine *rank) {
    producer_machine_drop(&producer, &rank->id, 1, "too late", now);
}

static const struct {
    void (*act)(consumer_machine *rank);
    const char *reason;
} desertions[] = {
    {refuse, "rank 1 of replica gen () failed: no room"},
    {be_dropped, "rank 1 of replica gen () failed: too late"},
    {accept_offer, "rank 1 of replica gen went on without looking for unused tensors"},
    {idle, "for rank 1 of replica gen to name its unused tensors"},
};

START_TEST(a_rank_does_not_wait_for_one_that_will_not_ask) {
    open_by_invitation(CONSUMERS);
    consumer_machine *first = invite_and_take(0, true);
    consumer_machine *second = invite_and_take(1, true);
    name_unused(first, "");
    desertions[_i].act(second);
    deliver();
    ck_assert_int_eq(consumer_machine_check(first, &error), WSYNC_ERR_ABORTED);
    assert_contains(error.message, desertions[_i].reason);
    ck_assert_int_eq(first->state, WSYNC_EMPTY);
}
END_TEST

START_TEST(a_rank_that_has_read_waits_for_a_slow_one_to_ask) {
    connect_both(CONSUMERS);
    offer_to_both(7);
    consumer_machine_ack(&members[0].machine, now);
    name_unused(&members[0].machine, "");
    pass_time(2 * values.accept_timeout, &members[1]);
    consumer_machine_ack(&members[1].machine, now);
    name_unused(&members[1].machine, "");
    for (member *each = members; each < members + CONSUMERS; each++) {
        consumer_machine_prepare(&each->machine, false, now);
    }
    deliver();
    ck_assert(step_of(0) == WSYNC_STEP_COMMITTED && step_of(1) == WSYNC_STEP_COMMITTED);
}
END_TEST

/* Both have the latest update, and the second loses it in a catch-up that only the first commits.
 */
START_TEST(a_rank_whose_spare_is_lost_in_a_catch_up_is_served_again) {
    connect_both(CONSUMERS);
    members[0].values.atomic = members[1].values.atomic = true;
    offer_to_both(7);
    finish_reading(&members[0]);
    finish_reading(&members[1]);
    producer_machine_close_update(&producer);
    consumer_machine_show_engine(&members[0].machine, WSYNC_DIRTY, 0, true);
    pass_time(SECOND, NULL);

    rules.catches_up = true;
    offer_to_both(7);
    finish_reading(&members[1]);
    members[1].is_stopped = true;
    finish_reading(&members[0]);
    consumer_machine_fail(&members[1].machine, &(wsync_error){.status = WSYNC_ERR_TIMEOUT});
    members[1].is_stopped = false;
    deliver();
    ck_assert(producer.peers[0].phase == PEER_COMMITTED && producer.peers[1].phase == PEER_FAILED);
    producer_machine_close_update(&producer);
    pass_time(SECOND, NULL);
    ck_assert(producer_machine_has_consumer_behind(&producer, now));
}
END_TEST

void add_tests(Suite *suite) {
    TCase *steering = suite_case(suite, "steering");
    tcase_add_test(steering,
                   the_offer_lasts_while_the_caller_invites_and_ends_with_the_last_invitee);
    tcase_add_loop_test(steering, an_undecided_invitee_gets_the_grace_or_the_accept_timeout, 0, 2);
    tcase_add_test(steering, a_replica_is_not_waited_for_once_a_rank_is_silent);
    tcase_add_loop_test(steering, a_dropped_consumer_counts_as_updating_until_it_has_answered, 0,
                        2);
    tcase_add_test(steering, a_drop_does_not_take_back_a_grant);
    tcase_add_test(steering, ranks_learn_what_none_uses_once_all_have_asked);
    tcase_add_loop_test(steering, a_rank_does_not_wait_for_one_that_will_not_ask, 0,
                        COUNT_OF(desertions));
    tcase_add_test(steering, a_rank_that_has_read_waits_for_a_slow_one_to_ask);

    tcase_add_test(suite_case(suite, "catch-up"),
                   a_rank_whose_spare_is_lost_in_a_catch_up_is_served_again);

    TCase *tests = suite_case(suite, "machines");
    tcase_add_checked_fixture(tests, start_update, NULL);
    tcase_add_test(tests, a_slot_is_free_only_when_the_last_reader_has_acked);
    tcase_add_test(tests, a_slow_reader_is_kept_and_a_stuck_one_is_dropped);
    tcase_add_test(tests, a_dropped_reader_that_has_not_heard_so_gets_no_grant);
    tcase_add_test(tests, asking_to_commit_with_a_chunk_unread_is_refused);
    tcase_add_test(tests, a_grant_of_another_epoch_or_update_is_ignored);
    tcase_add_test(tests, what_is_left_over_from_a_replaced_producer_is_dropped_on_both_sides);
    tcase_add_test(tests, a_partial_update_needs_its_base_whatever_the_versions_are);
    tcase_add_test(tests, a_base_that_rises_at_the_end_fails_the_update);
    tcase_add_test(tests, a_reader_that_wakes_after_it_was_dropped_is_not_waited_for);
    tcase_add_test(tests, no_commit_is_granted_before_a_read_check_that_began_after_the_last_read);
    tcase_add_test(tests, a_consumer_that_took_a_predecessors_welcome_joins_again);
}
