/* How a rank above 0 waits for the consumers that have accepted from rank 0. */
#include "producer/machine/machine.h"
#include "tests/support/suite.h"

enum {
    EPOCH = 7,
    GENERATION = 1,
    FIRST = 1,
    SECOND_CONSUMER = 2,
    NEW_ADDRESS = 3
};

static const settings values = {.rank = 1, .world_size = 2, .timeout = 30 * SECOND};
static const uint64_t consumer_list[] = {FIRST, SECOND_CONSUMER};
static producer_machine machine;
static channel_peer cut_off;
static int64_t now;

static channel_result send_to(void *context, channel_peer to, const message *sent) {
    (void)context;
    (void)sent;
    return to == cut_off ? CHANNEL_UNREACHABLE : CHANNEL_SENT;
}

static void greet(uint64_t consumer, channel_peer address) {
    message hello = {.type = MESSAGE_HELLO,
                     .protocol = PROTOCOL_VERSION,
                     .consumer = consumer,
                     .session = address};
    producer_machine_receive(&machine, address, &hello, now);
}

static void accept_from(channel_peer address) {
    message accept = {.type = MESSAGE_ACCEPT,
                      .epoch = EPOCH,
                      .update = machine.offer.update,
                      .transport = span_of_text("shm"),
                      .generation = GENERATION};
    producer_machine_receive(&machine, address, &accept, now);
}

static void cut(channel_peer address) {
    cut_off = address;
    now += 10 * SECOND;
    (void)producer_machine_tick(&machine, now);
}

static void make_offer(void) {
    offer_rules rules = {.consumer_list = consumer_list,
                         .consumer_list_count = COUNT_OF(consumer_list)};
    producer_machine_set_packer(&machine, TRANSPORT_SHM, TRANSPORT_SHM, GENERATION);
    ck_assert_int_eq(producer_machine_offer(&machine, &(message){.manifest = 1}, rules, now, NULL),
                     WSYNC_OK);
}

static void start(void) {
    cut_off = 0;
    now = 0;
    producer_machine_init(&machine, &values, EPOCH, (outbox){.send = send_to});
    greet(FIRST, FIRST);
    greet(SECOND_CONSUMER, SECOND_CONSUMER);
}

static void finish(void) {
    producer_machine_destroy(&machine);
}

START_TEST(a_consumer_that_is_gone_is_not_waited_for) {
    cut(FIRST);
    make_offer();
    accept_from(SECOND_CONSUMER);
    ck_assert_int_eq(machine.phase, PRODUCER_SENDING);
}
END_TEST

/* It loses its connection before the offer, or after it. */
START_TEST(a_consumer_that_connects_again_does_not_take_the_place_of_another) {
    if (_i == 1) {
        make_offer();
    }
    cut(FIRST);
    greet(FIRST, NEW_ADDRESS);
    if (_i == 0) {
        make_offer();
    }
    accept_from(NEW_ADDRESS);
    ck_assert_int_eq(machine.phase, PRODUCER_OFFERING);
    accept_from(SECOND_CONSUMER);
    ck_assert_int_eq(machine.phase, PRODUCER_SENDING);
    size_t readers = 0;
    for (size_t i = 0; i < machine.peer_count; i++) {
        readers += machine.peers[i].phase == PEER_READING;
    }
    ck_assert_uint_eq(readers, 2);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "consumer_list");
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_test(tests, a_consumer_that_is_gone_is_not_waited_for);
    tcase_add_loop_test(tests, a_consumer_that_connects_again_does_not_take_the_place_of_another, 0,
                        2);
}
