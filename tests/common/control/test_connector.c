/* A connector's connection: what it carries, and the loss of its listener. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/identity.h"
#include "common/control/channel.h"
#include "tests/support/suite.h"

static wsync_settings *configured;

static channel *open_end(bool listens) {
    wsync_error error = WSYNC_ERROR_INIT;
    channel *opened = NULL;
    const settings *values = settings_values(configured);
    assert_ok((listens ? channel_listen : channel_connect)(values, "sync", &opened, &error));
    return opened;
}

static void configure(const char *endpoint) {
    wsync_error error = WSYNC_ERROR_INIT;
    if (!configured) {
        assert_ok(wsync_settings_create(WSYNC_ROLE_PRODUCER, &configured, &error));
        assert_ok(wsync_settings_set(configured, "security", "none", &error));
    }
    assert_ok(wsync_settings_set(configured, "endpoint", endpoint, &error));
}

static void close_ends(channel *connector, channel *listener) {
    channel_close(connector);
    channel_close(listener);
    wsync_settings_destroy(configured);
    configured = NULL;
}

/* Reads as an event loop would, and gives whether the connector is connected. */
static bool attend(channel *connector) {
    clock_sleep(MILLISECOND);
    channel_peer from = 0;
    span heard;
    ck_assert(!channel_receive(connector, &from, &heard));
    return channel_is_connected(connector, 0);
}

static void leave_messages_unsent(channel *connector) {
    static const char filler[4096];
    for (int refusals = 0; refusals < 20;) {
        if (channel_send(connector, 0, (span){filler, sizeof filler}) == CHANNEL_FULL) {
            refusals++;
            clock_sleep(MILLISECOND);
        }
    }
}

/* The gap is what a restarted trainer needs to make its CUDA context. */
START_TEST(a_listener_that_comes_back_late_gets_one_connection_that_stays) {
    char name[32];
    snprintf(name, sizeof name, "test-%016" PRIx64, identity_random());
    configure(_i == 0 ? name : "tcp://127.0.0.1:0");
    channel *listener = open_end(true);
    configure(channel_endpoint(listener));
    channel *connector = open_end(false);
    while (!attend(connector)) {
    }
    leave_messages_unsent(connector);
    channel_close(listener);
    while (attend(connector)) {
    }
    for (int64_t end = clock_now() + 400 * MILLISECOND; clock_now() < end;) {
        ck_assert(!attend(connector));
    }
    listener = open_end(true);
    while (!attend(connector)) {
    }
    channel_peer first = 0;
    for (int64_t end = clock_now() + 400 * MILLISECOND; clock_now() < end || first == 0;) {
        ck_assert(attend(connector));
        ck_assert_int_ne(channel_send(connector, 0, span_of_text("?")), CHANNEL_UNREACHABLE);
        channel_peer from = 0;
        for (span heard; channel_receive(listener, &from, &heard);) {
            first = first != 0 ? first : from;
            ck_assert_msg(from == first, "the connector made a second connection");
        }
    }
    close_ends(connector, listener);
}
END_TEST

static span await_message(channel *reader, channel_peer *from) {
    span heard;
    while (!channel_receive(reader, from, &heard)) {
        clock_sleep(MILLISECOND);
    }
    return heard;
}

START_TEST(messages_of_any_number_of_frames_arrive_whole_both_ways) {
    char name[32];
    snprintf(name, sizeof name, "test-%016" PRIx64, identity_random());
    configure(_i == 0 ? name : "tcp://127.0.0.1:0");
    channel *listener = open_end(true);
    configure(channel_endpoint(listener));
    channel *connector = open_end(false);
    while (!attend(connector)) {
    }
    const size_t frame = CHANNEL_REQUEST_FRAME_BYTES;
    const size_t sizes[] = {0, 1, 255, 256, frame - 1, frame, frame + 1, 2 * frame, 50 * frame + 7};
    char *bytes = malloc(51 * frame);
    ck_assert_ptr_nonnull(bytes);
    for (size_t i = 0; i < 51 * frame; i++) {
        bytes[i] = (char)(i % 251);
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        ck_assert_int_eq(channel_send(connector, 0, (span){bytes + i, sizes[i]}), CHANNEL_SENT);
    }
    channel_peer from = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        span heard = await_message(listener, &from);
        ck_assert(span_equals(heard, (span){bytes + i, sizes[i]}));
        ck_assert_int_eq(channel_send(listener, from, heard), CHANNEL_SENT);
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        ck_assert(span_equals(await_message(connector, &from), (span){bytes + i, sizes[i]}));
    }
    free(bytes);
    close_ends(connector, listener);
}
END_TEST

/* Greets the first connection as a peer with another security mechanism, and does not disconnect.
 */
static void greet_wrongly(void *stranger) {
    static const char greeting[64] = "\xff\0\0\0\0\0\0\0\0\x7f\x03\0PLAIN";
    char id[16];
    int size = zmq_recv(stranger, id, sizeof id, 0);
    ck_assert_int_gt(size, 0);
    ck_assert_int_eq(zmq_send(stranger, id, (size_t)size, ZMQ_SNDMORE), size);
    ck_assert_int_eq(zmq_send(stranger, greeting, sizeof greeting, 0), sizeof greeting);
}

/* ZeroMQ itself stops trying after such a greeting. */
START_TEST(a_listener_is_reached_after_one_that_broke_the_protocol) {
    void *context = zmq_ctx_new();
    void *stranger = zmq_socket(context, ZMQ_STREAM);
    char endpoint[64];
    ck_assert_int_eq(zmq_bind(stranger, "tcp://127.0.0.1:*"), 0);
    size_t size = sizeof endpoint;
    ck_assert_int_eq(zmq_getsockopt(stranger, ZMQ_LAST_ENDPOINT, endpoint, &size), 0);
    configure(endpoint);
    channel *connector = open_end(false);
    greet_wrongly(stranger);
    while (channel_check(connector, NULL) == WSYNC_OK) {
        ck_assert(!attend(connector));
    }
    zmq_close(stranger);
    zmq_ctx_term(context);
    channel *listener = open_end(true);
    while (!attend(connector)) {
    }
    ck_assert_int_eq(channel_check(connector, NULL), WSYNC_OK);
    close_ends(connector, listener);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "reconnection");
    tcase_add_loop_test(tests, a_listener_that_comes_back_late_gets_one_connection_that_stays, 0,
                        2);
    tcase_add_test(tests, a_listener_is_reached_after_one_that_broke_the_protocol);
    tcase_add_loop_test(suite_case(suite, "frames"),
                        messages_of_any_number_of_frames_arrive_whole_both_ways, 0, 2);
}
