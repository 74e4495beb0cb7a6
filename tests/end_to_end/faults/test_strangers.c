/* Junk on the control socket, and other users of the host. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/control/channel_address.h"
#include "common/protocol/message.h"
#include "tests/end_to_end/harness/fixture.h"

enum {
    NOBODY = 65534
};

static wsync_error error = WSYNC_ERROR_INIT;

static void open_and_sync(void) {
    fixture_open(HOST_TO_HOST);
    catalog_add_model(fixture.items);
    fixture_trainer("accept_grace=100ms");
    fixture_engine("");
    fixture_sync(1);
}

/* -1, with errno, if the socket cannot be reached. */
static int connect_plainly(const channel_address *address) {
    struct sockaddr_un target = {.sun_family = AF_UNIX};
    memcpy(target.sun_path, address->path, sizeof target.sun_path);
    int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
    return connect(descriptor, (struct sockaddr *)&target, sizeof target) == 0 ? descriptor : -1;
}

static void send_patiently(channel *stranger, span bytes) {
    while (channel_send(stranger, 0, bytes) != CHANNEL_SENT) {
        clock_sleep(MILLISECOND);
    }
}

START_TEST(junk_and_messages_out_of_turn_do_not_disturb_the_next_update) {
    open_and_sync();
    channel_address address;
    assert_ok(channel_address_parse(fixture.endpoint, "sync", &address, &error));
    int plain = connect_plainly(&address);
    static const char huge_frame[] = "\xff\x7f\xff\xff\xff\xff\xff\xff\xff\0junk";
    ck_assert_int_gt(write(plain, huge_frame, sizeof huge_frame), 0);

    settings values = {.timeout = SECOND};
    memcpy(values.endpoint, fixture.endpoint, sizeof fixture.endpoint);
    channel *stranger = NULL;
    assert_ok(channel_connect(&values, "sync", &stranger, &error));
    send_patiently(stranger, (span){"", 0});
    send_patiently(stranger, span_of_text("\xdd\x7f\xff\xff\xff"));
    blob encoded = {0};
    for (message_type type = 0; type < MESSAGE_TYPE_COUNT; type++) {
        message forged = {.type = type, .update = 2, .index = UINT64_MAX, .timeout = INT64_MIN};
        assert_ok(message_encode(&forged, &encoded, &error));
        send_patiently(stranger, blob_span(&encoded));
    }
    fixture_sync_thrice();
    blob_destroy(&encoded);
    channel_close(stranger);
    close(plain);
}
END_TEST

START_TEST(other_users_reach_neither_the_socket_nor_the_ring) {
    open_and_sync();
    fixture_do(fixture.trainer, child_process_measure);
    ck_assert_int_eq(fixture.trainer->seen.used.host_segments, 1);
    int ring = (int)fixture.trainer->seen.used.host_segment_ids;
    struct shmid_ds segment;
    ck_assert_int_eq(shmctl(ring, IPC_STAT, &segment), 0);
    ck_assert_uint_eq(segment.shm_perm.mode & 0777, 0600);
    channel_address address;
    struct stat facts;
    assert_ok(channel_address_parse(fixture.endpoint, "sync", &address, &error));
    ck_assert_int_eq(stat(address.path, &facts), 0);
    ck_assert_uint_eq(facts.st_mode & 077, 0);

    /* Only root can become another user and try. */
    pid_t stranger = fork();
    if (stranger == 0) {
        _exit(setuid(NOBODY) == 0 && (connect_plainly(&address) >= 0 || errno != EACCES ||
                                      (intptr_t)shmat(ring, NULL, SHM_RDONLY) != -1));
    }
    int status = -1;
    waitpid(stranger, &status, 0);
    ck_assert_int_eq(status, 0);
}
END_TEST

START_TEST(the_ring_does_not_outlive_killed_processes) {
    open_and_sync();
    fixture_do(fixture.trainer, child_process_measure);
    int ring = (int)fixture.trainer->seen.used.host_segment_ids;
    fixture_signal(fixture.engines[0], SIGKILL);
    fixture_signal(fixture.trainer, SIGKILL);
    struct shmid_ds segment;
    ck_assert_int_eq(shmctl(ring, IPC_STAT, &segment), -1);
    fixture_trainer("");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = fixture_case(suite, "cpu");
    tcase_add_test(tests, junk_and_messages_out_of_turn_do_not_disturb_the_next_update);
    tcase_add_test(tests, other_users_reach_neither_the_socket_nor_the_ring);
    tcase_add_test(tests, the_ring_does_not_outlive_killed_processes);
}
