/* What a capture shows between two network namespaces, when both ends have a GPU and NCCL. */
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/control/key.h"
#include "tests/end_to_end/nccl/fleet.h"

#define TRUSTED "security=trusted-network"
#define ENGINE_ADDRESS "10.77.0.2"

typedef struct scenario {
    const char *trainer;
    const char *engine;
    const char *transport;
    const char *passed_over; /* NULL if the weights go in the clear */
    bool shares_kernel;
} scenario;

static const scenario scenarios[] = {
    {"", "", "tcp", "nccl: it does not encrypt, and the consumer's security is curve", false},
    {TRUSTED, "", "tcp", "nccl: it does not encrypt, and the consumer's security is curve", false},
    {"", TRUSTED, "tcp", "nccl: it does not encrypt, and the producer's security is curve", false},
    {"", "", "shm", "nccl: it does not encrypt", true},
    {TRUSTED, TRUSTED, "nccl", NULL, false},
    {"transport=nccl", "", "nccl", NULL, false},
    {"", "transport=nccl", "nccl", NULL, false},
    {"security=none transport=tcp", "security=none", "tcp", NULL, false},
};

static char folder[] = "/tmp/weightsync-test-XXXXXX";
static char key_file[64];

/* ---- In the child processes ---- */

static wsync_status leave_network(child_process *self, wsync_error *error) {
    (void)self;
    return unshare(CLONE_NEWNET) == 0 ? WSYNC_OK : error_from_errno(error, "unshare");
}

/* A host is known by its boot id, so this covers that with another random file. */
static wsync_status leave_host(child_process *self, wsync_error *error) {
    (void)self;
    bool has_left = unshare(CLONE_NEWNS) == 0 &&
                    mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                    mount(key_file, "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL) == 0;
    return has_left ? WSYNC_OK : error_from_errno(error, "mount");
}

static bool run(const char *command) {
    return system(command) == 0; // NOLINT(cert-env33-c)
}

static wsync_status join_link(child_process *self, wsync_error *error) {
    (void)self;
    return run("ip address add " ENGINE_ADDRESS "/24 dev far && ip link set far up")
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_RESOURCE, "ip failed");
}

static void count_advice(void *context, wsync_log_level level, const char *line) {
    (void)level;
    ((child_process *)context)->seen.warnings += strstr(line, "security = trusted-network") != NULL;
}

static wsync_status watch_log(child_process *self, wsync_error *error) {
    (void)error;
    wsync_set_log_sink(count_advice, self, WSYNC_LOG_WARNING);
    return WSYNC_OK;
}

/* ---- The capture ---- */

static int start_capture(void) {
    int capture = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL));
    int room = 16 << 20;
    struct sockaddr_ll link = {.sll_family = AF_PACKET,
                               .sll_protocol = htons(ETH_P_ALL),
                               .sll_ifindex = (int)if_nametoindex("near")};
    ck_assert_int_eq(setsockopt(capture, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room), 0);
    ck_assert_int_eq(bind(capture, (struct sockaddr *)&link, sizeof link), 0);
    return capture;
}

static blob end_capture(int capture) {
    static char frame[1 << 17];
    blob frames = {0};
    for (ssize_t size = 0; (size = recv(capture, frame, sizeof frame, 0)) > 0;) {
        ck_assert(blob_append(&frames, frame, (size_t)size));
    }
    struct tpacket_stats counts;
    socklen_t size = sizeof counts;
    ck_assert_int_eq(getsockopt(capture, SOL_PACKET, PACKET_STATISTICS, &counts, &size), 0);
    ck_assert_uint_eq(counts.tp_drops, 0);
    close(capture);
    return frames;
}

/* Looks for each of a tensor's random 64-bit values, and gives the percentage that it finds. */
static int64_t percent_seen(span frames, int64_t version) {
    const item *table = catalog_find(fixture.items, "layer.1.table");
    int64_t count = table->shape[0] * table->shape[1];
    int64_t found = 0;
    ck_assert_ptr_nonnull(frames.data);
    for (int64_t i = 0; i < count; i++) {
        uint64_t value = item_value(table, item_seed(table, version), (uint64_t)i, table->dtype);
        found += memmem(frames.data, frames.size, &value, sizeof value) != NULL;
    }
    return (100 * found + count - 1) / count;
}

/* ---- The tests ---- */

static child_process *cast(child_process *(*role)(const char *more), const char *more) {
    char joined[256];
    snprintf(joined, sizeof joined, "key_file=%s %s", key_file, more);
    return role(joined);
}

static void link_to(child_process *engine) {
    char command[128];
    fixture_do(engine, leave_network);
    snprintf(command, sizeof command, "ip link set far netns %d", (int)engine->process);
    ck_assert(run(command));
    fixture_do(engine, join_link);
}

START_TEST(weights_cross_a_link_in_the_clear_only_if_the_user_has_said_so) {
    const scenario *given = &scenarios[_i];
    if (geteuid() != 0 || unshare(CLONE_NEWNET) != 0 ||
        !run("ip link add name near up type veth peer name far && "
             "ip address add 10.77.0.1/24 dev near")) {
        printf("skipped: only root can make a link between namespaces, with ip\n");
        return;
    }
    wsync_error error = WSYNC_ERROR_INIT;
    ck_assert(mkdtemp(folder));
    snprintf(key_file, sizeof key_file, "%s/key", folder);
    assert_ok(key_create(key_file, &error));
    fleet_open_fixture(FAKE);
    strcpy(fixture.endpoint, "tcp://10.77.0.1:7000"); // NOLINT: it fits
    child_process *trainer = cast(fixture_cast_trainer, given->trainer);
    strcpy(fleet_trainer_spy()->wire_address, ENGINE_ADDRESS); // NOLINT: it fits
    fixture.cards = "1";
    child_process *engine = cast(fixture_cast_engine, given->engine);
    link_to(engine);
    if (!given->shares_kernel) {
        fixture_do(engine, leave_host);
    }
    int capture = start_capture();
    fixture_do(fleet_equip(trainer, trainer_open), watch_log);
    fleet_equip(engine, engine_open);
    fixture_sync(1);
    fixture_sync(2);
    blob frames = end_capture(capture);
    unlink(key_file);
    rmdir(folder);

    ck_assert_str_eq(fixture_entry(engine)->transport, given->transport);
    ck_assert(given->shares_kernel || frames.size > 2 * catalog_bytes(fixture.items));
    for (int64_t version = 1; version <= 2; version++) {
        int64_t seen = percent_seen(blob_span(&frames), version);
        ck_assert_msg(given->passed_over ? seen == 0 : seen > 95, "%d%% shows", (int)seen);
    }
    blob_destroy(&frames);
    if (given->passed_over) {
        assert_contains(fixture_entry(engine)->passed_over, given->passed_over);
        assert_contains(fixture_entry(engine)->passed_over, "security = trusted-network");
    }
    ck_assert_uint_eq(trainer->seen.warnings, given->passed_over && !given->shares_kernel);
}
END_TEST

/* The loop index says whether the ends trust the network. */
START_TEST(within_a_host_nccl_is_kept_off_the_fabric_or_passed_over) {
    const char *security = _i ? TRUSTED : "";
    fleet_open_fixture(FAKE);
    fleet_equip(fixture_cast_trainer(security), trainer_open);
    fixture.cards = "1";
    child_process *engine = fleet_add_engine(security);
    fleet_sync(1);
    ck_assert(fleet_trainer_spy()->stays_on_host == !_i &&
              nccl_spy_of(engine)->stays_on_host == !_i);

    fixture_do(engine, child_process_close_handle);
    fleet_set_variables(engine, "NCCL_NET=IB");
    fixture_do(fixture.trainer, child_process_close_handle);
    fleet_set_variables(fixture.trainer, "NCCL_NET=IB");
    fixture_do(fixture.trainer, trainer_open_handle);
    fixture_do(engine, engine_open_handle);
    fixture_sync(2);
    ck_assert_str_eq(fixture_entry(engine)->transport, _i ? "nccl" : "shm");
    assert_contains(fixture_entry(engine)->passed_over, _i ? "" : "NCCL_NET=IB may send it over");
}
END_TEST

void add_tests(Suite *suite) {
    tcase_add_loop_test(fixture_case(suite, "capture"),
                        weights_cross_a_link_in_the_clear_only_if_the_user_has_said_so, 0,
                        COUNT_OF(scenarios));
    tcase_add_loop_test(fixture_case(suite, "host"),
                        within_a_host_nccl_is_kept_off_the_fabric_or_passed_over, 0, 2);
}
