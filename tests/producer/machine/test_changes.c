/* The base of a partial update, from the publishes before it. */
#include "producer/machine/changes.h"
#include "tests/support/suite.h"

static changes known;
static wsync_error error = WSYNC_ERROR_INIT;

static void forget(void) {
    changes_destroy(&known);
}

/* Each letter is a tensor. Gives the base. */
static uint64_t publish_partial(const char *letters, uint64_t manifest_id) {
    manifest tensors = {0};
    for (const char *name = letters; *name != '\0'; name++) {
        assert_ok(manifest_add(&tensors, (span){name, 1}, WSYNC_UINT8, 0, NULL, NO_TENSOR, &error));
    }
    (void)changes_begin(&known, true);
    assert_ok(changes_list(&known, &tensors, manifest_id, &error));
    manifest_destroy(&tensors);
    return changes_base(&known);
}

START_TEST(the_base_is_the_last_change_to_a_tensor_that_is_left_out) {
    ck_assert_uint_eq(changes_begin(&known, false), 1);
    ck_assert_uint_eq(publish_partial("a", _i ? 7 : 0), 1);
    ck_assert_uint_eq(publish_partial("a", _i ? 7 : 0), 1);
    ck_assert_uint_eq(publish_partial("b", _i ? 8 : 0), 3);
    ck_assert_uint_eq(publish_partial("b", _i ? 8 : 0), 3);
    ck_assert_uint_eq(publish_partial("c", 0), 5);
    ck_assert_uint_eq(publish_partial("bc", 0), 3);
    ck_assert_uint_eq(publish_partial("abc", 0), 1);
}
END_TEST

START_TEST(a_full_publish_or_one_with_unknown_names_changes_every_tensor) {
    (void)changes_begin(&known, false);
    ck_assert_uint_eq(publish_partial("a", 7), 1);
    ck_assert_uint_eq(changes_begin(&known, _i), 3);
    ck_assert_uint_eq(publish_partial("a", 7), 3);
    ck_assert_uint_eq(publish_partial("b", 8), 4);
}
END_TEST

START_TEST(tensors_with_no_list_are_expected_to_repeat_those_that_came_with_their_first) {
    (void)changes_begin(&known, false);
    (void)publish_partial("ab", 0);
    (void)changes_begin(&known, true);
    ck_assert_uint_eq(changes_guess_base(&known, span_of_text("a")), 1);
    ck_assert_uint_eq(changes_guess_base(&known, span_of_text("c")), 2);
}
END_TEST

void add_tests(Suite *suite) {
    TCase *tests = suite_case(suite, "changes");
    tcase_add_checked_fixture(tests, NULL, forget);
    tcase_add_loop_test(tests, the_base_is_the_last_change_to_a_tensor_that_is_left_out, 0, 2);
    tcase_add_loop_test(tests, a_full_publish_or_one_with_unknown_names_changes_every_tensor, 0, 2);
    tcase_add_test(tests,
                   tensors_with_no_list_are_expected_to_repeat_those_that_came_with_their_first);
}
