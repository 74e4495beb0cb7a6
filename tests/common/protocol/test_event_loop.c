/* An event loop whose peer speaks and then closes. A loop index of 0 makes the event loop the
 * listener. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/identity.h"
#include "common/protocol/event_loop.h"
#include "tests/support/suite.h"

typedef struct end {
    event_loop post;
    channel_peer other;
    message_type heard;
} end;

static void note(void *context, channel_peer from, const message *received, int64_t now) {
    (void)now;
    end *self = context;
    self->other = from;
    self->heard = received->type;
}

static int64_t idle(void *context, int64_t now) {
    (void)context;
    return now + SECOND;
}

/* With no thread, so that it reads only when the test says. */
static void open_end(end *self, const settings *values, bool listens) {
    wsync_error error = WSYNC_ERROR_INIT;
    channel *opened = NULL;
    assert_ok((listens ? channel_listen : channel_connect)(values, "sync", &opened, &error));
    event_loop_hooks hooks = {.receive = note, .tick = idle, .context = self};
    assert_ok(event_loop_start(&self->post, opened, values, hooks, &error));
    event_loop_stop(&self->post);
}

static channel_result say(end *self, message_type type) {
    outbox out = event_loop_outbox(&self->post);
    return out.send(out.context, self->other, &(message){.type = type});
}

static void connect_ends(end *listener, end *connector) {
    wsync_error error = WSYNC_ERROR_INIT;
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, "test-%016" PRIx64, identity_random());
    wsync_settings *configured = NULL;
    assert_ok(wsync_settings_create(WSYNC_ROLE_PRODUCER, &configured, &error));
    assert_ok(wsync_settings_set(configured, "endpoint", endpoint, &error));
    open_end(listener, settings_values(configured), true);
    open_end(connector, settings_values(configured), false);
    wsync_settings_destroy(configured);
    while (say(connector, MESSAGE_PING) != CHANNEL_SENT) {
        clock_sleep(MILLISECOND);
    }
    while (listener->heard != MESSAGE_PING) {
        clock_sleep(MILLISECOND);
        event_loop_deliver(&listener->post);
    }
}

START_TEST(a_peer_is_unreachable_only_once_its_last_message_is_read) {
    end ends[2] = {0};
    connect_ends(&ends[0], &ends[1]);
    end *stayer = &ends[_i];
    end *leaver = &ends[1 - _i];
    ck_assert_int_eq(say(leaver, MESSAGE_COMMITTED), CHANNEL_SENT);
    event_loop_destroy(&leaver->post);
    while (channel_send(stayer->post.channel, stayer->other, span_of_text("?")) !=
           CHANNEL_UNREACHABLE) {
        clock_sleep(MILLISECOND);
    }
    ck_assert_int_eq(say(stayer, MESSAGE_PING), CHANNEL_SENT);
    event_loop_deliver(&stayer->post);
    ck_assert_int_eq(stayer->heard, MESSAGE_COMMITTED);
    ck_assert_int_eq(say(stayer, MESSAGE_PING), CHANNEL_UNREACHABLE);
    event_loop_destroy(&stayer->post);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "departures");
    tcase_add_loop_test(tests, a_peer_is_unreachable_only_once_its_last_message_is_read, 0, 2);
}
