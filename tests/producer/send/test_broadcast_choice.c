#include "producer/send/broadcast_choice.h"
#include "tests/support/suite.h"

#define GB UINT64_C(1000000000)

START_TEST(a_broadcast_needs_three_consumers) {
    broadcast_choice choice = {0};
    ck_assert(!broadcast_choice_next(&choice, 0, 0, 16 * GB));
    ck_assert(!broadcast_choice_next(&choice, 2, 1, 1000 * GB));
    ck_assert(broadcast_choice_next(&choice, 3, 2, GB));
}
END_TEST

START_TEST(consumers_that_keep_changing_read_until_they_have_stopped) {
    broadcast_choice choice = {0};
    for (uint64_t members = 1; members <= 6; members++) {
        ck_assert(broadcast_choice_next(&choice, 4, members, GB) == (members < 4));
    }
    for (int steady = 1; steady <= 10; steady++) {
        ck_assert(broadcast_choice_next(&choice, 4, 6, GB) == (steady >= 8));
    }
}
END_TEST

START_TEST(a_large_fleet_gets_a_broadcast_however_it_changes) {
    broadcast_choice choice = {0};
    for (uint64_t members = 1; members <= 10; members++) {
        ck_assert(broadcast_choice_next(&choice, 64, members, 16 * GB));
    }
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "broadcast");
    tcase_add_test(tests, a_broadcast_needs_three_consumers);
    tcase_add_test(tests, consumers_that_keep_changing_read_until_they_have_stopped);
    tcase_add_test(tests, a_large_fleet_gets_a_broadcast_however_it_changes);
}
