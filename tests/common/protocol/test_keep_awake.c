#include "common/protocol/keep_awake.h"
#include "tests/support/suite.h"

enum {
    PEERS = 2 * KEEP_AWAKE_PEERS
};

static keep_awake subject;
static int received[PEERS];
static int64_t now = SECOND;

static channel_result count(void *context, channel_peer to, const message *sent) {
    (void)context;
    ck_assert_int_eq(sent->type, MESSAGE_KEEP_AWAKE);
    received[to]++;
    return CHANNEL_SENT;
}

static void nudge_for(int64_t duration) {
    for (int64_t end = now + duration; now < end; now += KEEP_AWAKE_INTERVAL / 4) {
        keep_awake_send(&subject, (outbox){count, NULL}, MESSAGE_KEEP_AWAKE, now);
    }
}

START_TEST(only_peers_in_updates_are_nudged_and_at_the_interval) {
    keep_awake_note_message(&subject, 1, MESSAGE_HELLO);
    keep_awake_note_message(&subject, 1, MESSAGE_KEEP_AWAKE);
    keep_awake_note_message(&subject, 2, MESSAGE_ACCEPT);
    keep_awake_note_message(&subject, 2, MESSAGE_ACCEPT);
    nudge_for(10 * KEEP_AWAKE_INTERVAL);
    ck_assert_int_eq(received[0] + received[1], 0);
    ck_assert_int_eq(received[2], 10);
}
END_TEST

START_TEST(a_silent_peer_gets_a_bounded_number) {
    keep_awake_note_message(&subject, 0, MESSAGE_OFFER);
    nudge_for(SECOND);
    ck_assert_int_eq(received[0], KEEP_AWAKE_ALLOWANCE);
    keep_awake_note_message(&subject, 0, MESSAGE_PING);
    nudge_for(SECOND);
    ck_assert_int_eq(received[0], KEEP_AWAKE_ALLOWANCE + KEEP_AWAKE_ALLOWANCE);
}
END_TEST

START_TEST(newer_partners_replace_older_ones) {
    for (channel_peer peer = 0; peer < PEERS; peer++) {
        keep_awake_note_message(&subject, peer, MESSAGE_ACCEPT);
    }
    nudge_for(KEEP_AWAKE_INTERVAL);
    for (int peer = 0; peer < PEERS; peer++) {
        ck_assert_int_eq(received[peer], peer >= PEERS - KEEP_AWAKE_PEERS);
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "nudges");
    tcase_add_test(tests, only_peers_in_updates_are_nudged_and_at_the_interval);
    tcase_add_test(tests, a_silent_peer_gets_a_bounded_number);
    tcase_add_test(tests, newer_partners_replace_older_ones);
}
