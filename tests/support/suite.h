/* Every test program defines add_tests. Each test runs in a forked process of its own. */
#ifndef TESTS_SUPPORT_SUITE_H
#define TESTS_SUPPORT_SUITE_H

#include <check.h>
#include <string.h>

#include <weightsync/types.h>

void add_tests(Suite *suite);

/* A case for tests that run anywhere. Choose one with CK_RUN_CASE. */
TCase *suite_case(Suite *suite, const char *name);

/* A case for tests that need real GPUs, tagged "gpu". Without them it is skipped; if it needs only
 * one and WEIGHTSYNC_REQUIRE_GPU=1, the program fails instead. */
TCase *suite_gpu_case(Suite *suite, const char *name, int gpus);

/* Real ones. */
int suite_count_gpus(void);

/* A variable of the environment, by which a run is repeated or made longer. */
uint64_t suite_number(const char *name, uint64_t usual);

/* Both need a wsync_error called `error` in scope, which the call is given. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        wsync_status got = (call);                                                                 \
        ck_assert_msg(got == WSYNC_OK, "%s: %s", #call, error.message);                            \
    } while (0)

#define assert_fails(call, expected, text)                                                         \
    do {                                                                                           \
        wsync_status got = (call);                                                                 \
        ck_assert_msg(got == (expected), "%s gave %s: %s", #call, wsync_status_name(got),          \
                      got == WSYNC_OK ? "" : error.message);                                       \
        assert_contains(error.message, text);                                                      \
    } while (0)

#define assert_contains(text, part)                                                                \
    ck_assert_msg(strstr(text, part) != NULL, "\"%s\" is not in \"%s\"", part, text)

#endif
