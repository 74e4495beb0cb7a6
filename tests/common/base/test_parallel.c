/* Calls that are spread over threads. */
#include <stdatomic.h>

#include "common/base/parallel.h"
#include "tests/support/suite.h"

enum {
    MOST_CALLS = 1000
};

static atomic_int calls[MOST_CALLS];

static wsync_status count_call(void *context, size_t index, wsync_error *error) {
    const size_t *failing = context;
    calls[index]++;
    return index == *failing ? error_set(error, WSYNC_ERR_DEVICE, "call %zu", index) : WSYNC_OK;
}

START_TEST(each_call_is_made_once) {
    size_t count = (size_t[]){0, 1, 31, MOST_CALLS}[_i];
    ck_assert_int_eq(parallel_for_each(count, count_call, &(size_t){MOST_CALLS}, NULL), WSYNC_OK);
    for (size_t i = 0; i < MOST_CALLS; i++) {
        ck_assert_int_eq(calls[i], i < count);
    }
}
END_TEST

START_TEST(a_failure_on_any_thread_reaches_the_caller) {
    wsync_error error = WSYNC_ERROR_INIT;
    assert_fails(parallel_for_each(MOST_CALLS, count_call, &(size_t){700}, &error),
                 WSYNC_ERR_DEVICE, "call 700");
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "parallel");
    tcase_add_loop_test(tests, each_call_is_made_once, 0, 4);
    tcase_add_test(tests, a_failure_on_any_thread_reaches_the_caller);
}
