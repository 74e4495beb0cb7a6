/* The ends of the nccl transport, given what no honest peer would send. */
#include "common/transport/nccl/nccl_message.h"
#include "common/transport/nccl/nccl_peer_info.h"
#include "common/transport/nccl/nccl_receiver.h"
#include "common/transport/nccl/nccl_sender.h"
#include "common/transport/nccl/nccl_worker.h"
#include "tests/end_to_end/harness/fixture.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/fake_nccl.h"

static resources own;
static wsync_error loss = WSYNC_ERROR_INIT;

static void ignore(void *context, channel_peer from, const message *received, int64_t now) {
    (void)context, (void)from, (void)received, (void)now;
}

static int64_t idle(void *context, int64_t now) {
    (void)context;
    return now + SECOND;
}

/* Nobody connects to it: the tests hand messages straight to its sender. */
static void open_resources(void) {
    wsync_error error = WSYNC_ERROR_INIT;
    fixture_open(GPU_DIRECT);
    fake_gpu_install("0");
    fake_nccl_install(FAKE_NCCL_VERSION);
    wsync_settings *configured = NULL;
    assert_ok(wsync_settings_create(WSYNC_ROLE_PRODUCER, &configured, &error));
    assert_ok(wsync_settings_set(configured, "endpoint", fixture.endpoint, &error));
    assert_ok(wsync_settings_set(configured, "device", "cuda:0", &error));
    assert_ok(resources_init(&own, configured, &error));
    wsync_settings_destroy(configured);
    channel *listener = NULL;
    assert_ok(channel_listen(&own.values, "sync", &listener, &error));
    assert_ok(event_loop_start(&own.event_loop, listener, &own.values,
                               (event_loop_hooks){.receive = ignore, .tick = idle}, &error));
}

static void close_resources(void) {
    resources_destroy(&own);
}

START_TEST(a_malformed_invitation_ends_the_update) {
    static const nccl_id id;
    const span ticket = {id.bytes, sizeof id};
    const nccl_message joins[] = {
        {.type = NCCL_JOIN, .id = {id.bytes, 127}, .rank = 1, .ranks = 2},
        {.type = NCCL_JOIN, .id = ticket, .rank = 0, .ranks = 2},
        {.type = NCCL_JOIN, .id = ticket, .rank = 2, .ranks = 2},
        {.type = NCCL_JOIN, .id = ticket, .rank = 1, .ranks = (UINT64_C(1) << 32) + 2},
        {.type = NCCL_JOIN, .id = ticket, .rank = 1, .ranks = 2, .most_blocks = UINT64_MAX},
    };
    wsync_error error = WSYNC_ERROR_INIT;
    receiver *end = NULL;
    receiver_owner owner = {
        .resources = &own, .socket = 1, .endpoint = "", .ring = &(chunk_ring){.slots = 1}};
    assert_ok(nccl_receiver.create(&end, owner, &error));
    event_loop_lock(&own.event_loop);
    for (size_t i = 0; i < COUNT_OF(joins); i++) {
        uint64_t count = 0;
        nccl_receiver.start(end, 1, i + 1);
        assert_ok(nccl_receiver.arrived(end, clock_now(), &count, &error));
        message envelope = {.type = MESSAGE_TRANSPORT};
        ck_assert(event_loop_encode_body(&own.event_loop, &nccl_message_schema, &joins[i],
                                         &envelope.body));
        nccl_receiver.receive(end, &envelope);
        assert_fails(nccl_receiver.arrived(end, clock_now(), &count, &error), WSYNC_ERR_PROTOCOL,
                     "invitation is malformed");
        nccl_receiver.stop(end);
    }
    event_loop_unlock(&own.event_loop);
    nccl_receiver.destroy(end);
}
END_TEST

static void note_loss(void *context, uint64_t consumer, const wsync_error *cause) {
    (void)context, (void)consumer;
    (void)error_copy(&loss, cause);
}

/* A consumer may show other peer info in its accept than what it was admitted with. */
START_TEST(peer_info_is_checked_at_admission_and_again_at_the_start) {
    wsync_error error = WSYNC_ERROR_INIT;
    sender *end = NULL;
    assert_ok(nccl_sender.create(&end, (sender_owner){&own, note_loss, NULL}, &error));
    nccl_peer_info same_gpu;
    blob encoded = {0};
    assert_ok(nccl_peer_info_own(&same_gpu, own.gpu, &error));
    assert_ok(nccl_peer_info_encode(&same_gpu, &encoded, &error));
    const span peer_info[] = {
        {0}, {"\x80", 1}, {encoded.data, encoded.size - 1}, blob_span(&encoded)};
    event_loop_lock(&own.event_loop);
    for (size_t i = 0; i < COUNT_OF(peer_info); i++) {
        bool is_whole = i + 1 == COUNT_OF(peer_info);
        wsync_status status = is_whole ? WSYNC_ERR_TRANSPORT : WSYNC_ERR_PROTOCOL;
        const char *reason = is_whole ? "two ranks on one GPU" : "peer info is malformed";
        assert_fails(nccl_sender.admit(end, peer_info[i], NULL, 0, &error), status, reason);
        loss.status = WSYNC_OK;
        assert_ok(nccl_sender.start(end, 1, i + 1, &(recipient){1, 7, 0, peer_info[i], false}, 1,
                                    &error));
        assert_fails(error_copy(&error, &loss), status, reason);
    }
    event_loop_unlock(&own.event_loop);
    nccl_sender.destroy(end);
    blob_destroy(&encoded);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "cpu");
    tcase_add_checked_fixture(tests, open_resources, close_resources);
    tcase_add_test(tests, a_malformed_invitation_ends_the_update);
    tcase_add_test(tests, peer_info_is_checked_at_admission_and_again_at_the_start);
}
