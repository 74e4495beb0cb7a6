#include "common/protocol/nudge.h"
#include "tests/support/suite.h"

enum {
    PEERS = 2 * NUDGE_PARTNERS
};

static nudger subject;
static int received[PEERS];
static int64_t now = SECOND;

static channel_result count(void *context, channel_peer to, const message *sent) {
    (void)context;
    ck_assert_int_eq(sent->type, MESSAGE_NUDGE);
    received[to]++;
    return CHANNEL_SENT;
}

static void nudge_for(int64_t duration) {
    for (int64_t end = now + duration; now < end; now += NUDGE_INTERVAL / 4) {
        nudger_send(&subject, (outbox){count, NULL}, MESSAGE_NUDGE, now);
    }
}

START_TEST(only_peers_in_updates_are_nudged_and_at_the_interval) {
    nudger_hear(&subject, 1, MESSAGE_HELLO);
    nudger_hear(&subject, 1, MESSAGE_NUDGE);
    nudger_hear(&subject, 2, MESSAGE_ACCEPT);
    nudger_hear(&subject, 2, MESSAGE_ACCEPT);
    nudge_for(10 * NUDGE_INTERVAL);
    ck_assert_int_eq(received[0] + received[1], 0);
    ck_assert_int_eq(received[2], 10);
}
END_TEST

START_TEST(a_silent_peer_gets_a_bounded_number) {
    nudger_hear(&subject, 0, MESSAGE_OFFER);
    nudge_for(SECOND);
    ck_assert_int_eq(received[0], NUDGE_ALLOWANCE);
    nudger_hear(&subject, 0, MESSAGE_PING);
    nudge_for(SECOND);
    ck_assert_int_eq(received[0], NUDGE_ALLOWANCE + NUDGE_ALLOWANCE);
}
END_TEST

START_TEST(newer_partners_replace_older_ones) {
    for (channel_peer peer = 0; peer < PEERS; peer++) {
        nudger_hear(&subject, peer, MESSAGE_ACCEPT);
    }
    nudge_for(NUDGE_INTERVAL);
    for (int peer = 0; peer < PEERS; peer++) {
        ck_assert_int_eq(received[peer], peer >= PEERS - NUDGE_PARTNERS);
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "nudges");
    tcase_add_test(tests, only_peers_in_updates_are_nudged_and_at_the_interval);
    tcase_add_test(tests, a_silent_peer_gets_a_bounded_number);
    tcase_add_test(tests, newer_partners_replace_older_ones);
}
