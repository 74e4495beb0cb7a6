/* A filter of many patterns. The linker sends the library's calls of fnmatch through a counter. */
#include <stdio.h>

#include "common/tensor/name_filter.h"
#include "tests/support/suite.h"

static size_t tries;

int real_fnmatch(const char *pattern, const char *name, int flags) __asm__("__real_fnmatch");
int count_and_match(const char *pattern, const char *name, int flags) __asm__("__wrap_fnmatch");

int count_and_match(const char *pattern, const char *name, int flags) {
    tries++;
    return real_fnmatch(pattern, name, flags);
}

static void add_name(manifest *names, const char *name) {
    wsync_error error = WSYNC_ERROR_INIT;
    assert_ok(manifest_add(names, span_of_text(name), WSYNC_UINT8, 0, NULL, NO_TENSOR, &error));
}

START_TEST(each_name_is_tried_against_a_few_patterns_however_many_there_are) {
    static const char *const around[][2] = {{"model.layers.", ".*"},
                                            {"*.", ".weight"},
                                            {"model.*.", ".*"},
                                            {"[m]odel.layer?.", ".[!b]*"}};
    const size_t count = 2000;
    wsync_error error = WSYNC_ERROR_INIT;
    name_filter filter = {0};
    manifest names = {0};
    for (size_t i = 0; i < count; i++) {
        char text[64];
        snprintf(text, sizeof text, "%s%zu%s", around[_i][0], i, around[_i][1]);
        assert_ok(name_filter_add(&filter, span_of_text(text), &error));
        snprintf(text, sizeof text, "model.layers.%zu.weight", i);
        add_name(&names, text);
    }
    for (size_t i = 0; i < count; i++) {
        ck_assert(name_filter_matches(&filter, manifest_name(&names, i)));
    }
    ck_assert(!name_filter_matches(&filter, "model.layers.2000.weight"));
    ck_assert_ptr_null(name_filter_unused(&filter, &names));
    ck_assert_uint_lt(tries, 50 * count);
    assert_ok(name_filter_add(&filter, span_of_text("*.bias"), &error));
    ck_assert_str_eq(name_filter_unused(&filter, &names), "*.bias");
    name_filter_destroy(&filter);
    manifest_destroy(&names);
}
END_TEST

static void draw_text(char *text, size_t most, const char *alphabet, uint64_t *state) {
    size_t length = 0;
    do {
        *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
        text[length++] = alphabet[(*state >> 33) % strlen(alphabet)];
    } while (length < most && (*state >> 60) > 2);
    text[length] = '\0';
}

START_TEST(a_pattern_among_many_matches_what_it_would_alone) {
    wsync_error error = WSYNC_ERROR_INIT;
    uint64_t state = 1;
    size_t matches = 0;
    for (int round = 0; round < 3000; round++) {
        name_filter filter = {0};
        char pattern[24];
        for (int i = 0; i < 20; i++) {
            snprintf(pattern, sizeof pattern, "other%d*", i);
            assert_ok(name_filter_add(&filter, span_of_text(pattern), &error));
        }
        draw_text(pattern, 7, "aab**?[[]]!^\\-", &state);
        assert_ok(name_filter_add(&filter, span_of_text(pattern), &error));
        for (int i = 0; i < 200; i++) {
            char name[8];
            draw_text(name, 1 + (size_t)i % 4, "aabb[]!\\", &state);
            bool expected = strcmp(pattern, name) == 0 || (strpbrk(pattern, "*?[") != NULL &&
                                                           real_fnmatch(pattern, name, 0) == 0);
            if (name_filter_matches(&filter, name) != expected) {
                ck_abort_msg("%s against %s", pattern, name);
            }
            matches += expected;
        }
        name_filter_destroy(&filter);
    }
    ck_assert_uint_gt(matches, 1000);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "many patterns");
    tcase_add_loop_test(tests, each_name_is_tried_against_a_few_patterns_however_many_there_are, 0,
                        4);
    tcase_add_test(tests, a_pattern_among_many_matches_what_it_would_alone);
}
