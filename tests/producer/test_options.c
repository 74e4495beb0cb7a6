/* The options of a publish, as programs of each release pass them. */
#include <stdio.h>

#include <weightsync/weightsync.h>

#include "common/base/identity.h"
#include "tests/support/suite.h"

static wsync_producer *producer;
static wsync_error error = WSYNC_ERROR_INIT;

static void open_producer(void) {
    char endpoint[64];
    (void)snprintf(endpoint, sizeof(endpoint), "options-%llx",
                   (unsigned long long)identity_random());
    wsync_settings *chosen = NULL;
    assert_ok(wsync_settings_create(WSYNC_ROLE_PRODUCER, &chosen, &error));
    assert_ok(wsync_settings_set(chosen, "endpoint", endpoint, &error));
    assert_ok(wsync_settings_set(chosen, "accept_timeout", "0", &error));
    assert_ok(wsync_producer_open(chosen, &producer, &error));
    wsync_settings_destroy(chosen);
}

static void close_producer(void) {
    wsync_producer_close(producer);
}

static wsync_status refuse(void *context, uint64_t listing, wsync_error *told) {
    (void)listing;
    (void)snprintf(told->message, sizeof(told->message), "%s", (const char *)context);
    return WSYNC_ERR_MISMATCH;
}

static wsync_status publish_with(size_t struct_size) {
    static char reason[] = "the engine\nhas no room";
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.struct_size = struct_size;
    options.before_offer = refuse;
    options.context = reason;
    wsync_view byte = WSYNC_VIEW_INIT;
    byte.name = "byte";
    byte.data = reason;
    return wsync_producer_publish_views(producer, &byte, 1, &options, NULL, &error);
}

START_TEST(a_failure_before_the_offer_is_that_of_the_publish) {
    ck_assert_int_eq(publish_with(sizeof(wsync_publish_options)), WSYNC_ERR_MISMATCH);
    ck_assert_str_eq(error.message, "the engine\\x0ahas no room");
}
END_TEST

START_TEST(what_lies_past_the_options_of_the_first_release_is_not_read) {
    ck_assert_int_eq(publish_with(32), WSYNC_ERR_TIMEOUT);
    assert_contains(error.message, "no consumer connected");
    ck_assert_int_eq(publish_with(24), WSYNC_ERR_INVALID);
}
END_TEST

START_TEST(a_snapshot_cannot_be_by_invitation) {
    wsync_publish_options options = WSYNC_PUBLISH_OPTIONS_INIT;
    options.before_offer = refuse;
    ck_assert_int_eq(wsync_producer_snapshot_views(producer, NULL, 0, &options, NULL, &error),
                     WSYNC_ERR_UNSUPPORTED);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "options");
    tcase_add_checked_fixture(tests, open_producer, close_producer);
    tcase_add_test(tests, a_failure_before_the_offer_is_that_of_the_publish);
    tcase_add_test(tests, what_lies_past_the_options_of_the_first_release_is_not_read);
    tcase_add_test(tests, a_snapshot_cannot_be_by_invitation);
}
